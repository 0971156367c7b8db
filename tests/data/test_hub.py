"""hf://datasets, against a stand-in for the hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from plait.configs.errors import UserError
from tests.data.helpers import prepare, text

COMMIT = "1" * 40
FILES = ["README.md", "load.py", "logo.png", "data/train-0.jsonl", "data/validation-0.jsonl", "data/test-0.jsonl"]
FILES += ["data/train-0.csv"]


class Hub(BaseHTTPRequestHandler):
    """It has one data set, whose files each hold their own name."""

    def do_GET(self):
        path, server = unquote(urlsplit(self.path).path), self.server
        name = path.removeprefix(f"/datasets/us/birds/resolve/{COMMIT}/")
        answers = {
            "/api/datasets/us/birds/revision/main": {"id": "us/birds", "sha": COMMIT, "cardData": server.card},
            f"/api/datasets/us/birds/tree/{COMMIT}": [
                {"type": "file", "path": name, "size": 1, "oid": "0"} for name in server.files
            ],
            **{name: name for name in server.files},
        }
        body = json.dumps(answers.get(name)).encode()
        self.send_response(200 if name in answers else 404)
        for header in {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": COMMIT,
        }.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            server.fetched += [name] * (name in server.files)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.card, server.fetched = FILES, {}, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):  # what HF_ENDPOINT sets as the library is imported
            monkeypatch.setattr(constants, name, getattr(constants, name).replace(constants.ENDPOINT, endpoint))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_what_is_read_is_fetched_and_only_once(hub, monkeypatch):
    prepared = prepare("hf://datasets/us/birds", val_fraction=0.1)
    assert [text(prepared), text(prepared, "held_out")] == hub.fetched == FILES[3:5]
    assert {entry["path"] for entry in prepared.files} == {f"hf://datasets/us/birds/{name}" for name in FILES}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare("hf://datasets/us/birds", val_fraction=0.1).fingerprint == prepared.fingerprint
    assert len(hub.fetched) == 2


@pytest.mark.parametrize("glob", ["data/test-0.jsonl", "data/test*", "**/test-*.jsonl"])
def test_a_glob(hub, glob):
    assert [text(prepare(f"hf://datasets/us/birds/{glob}"))] == hub.fetched == ["data/test-0.jsonl"]


def test_subsets_are_not_mixed(hub):
    hub.files = ["en/train.jsonl", "fr/train.jsonl"]
    subsets = [
        {"config_name": name, "data_files": [{"split": "train", "path": f"{name}/train*"}]} for name in ("en", "fr")
    ]
    hub.card = {"configs": subsets}
    with pytest.raises(UserError, match=r"subsets: en, fr.*'hf://datasets/us/birds/en'"):
        prepare("hf://datasets/us/birds")
    assert text(prepare("hf://datasets/us/birds/en")) == "en/train.jsonl"
    subsets[1]["default"] = True
    assert text(prepare("hf://datasets/us/birds")) == "fr/train.jsonl"


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("us/birds", "OWNER/NAME"),
        ("datasets/us/bats", "did not give the data set us/bats"),
        ("datasets/us/birds/x", "no file"),
    ],
)
def test_a_wrong_address(hub, address, message):
    with pytest.raises(UserError, match=message):
        prepare("hf://" + address)
