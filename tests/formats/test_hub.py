"""Models from a stand-in for the hub, on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from plait.configs.errors import UserError
from plait.data.chat import for_chat
from plait.formats.export import export
from plait.formats.loading import open_model
from tests.formats.models import adapter_run, assert_same_weights, random_model, tokenizer_of

NAME, FIRST, SECOND = "someone/tiny", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server.hub, self.path.partition("?")[0].split("/")
        hub.requests += 1
        commit = next((part for part in parts if part in hub.commits), hub.main)
        files = {path.name: path.read_bytes() for path in hub.commits[commit].iterdir()}
        if "resolve" in parts:
            body = files[parts[-1]]
        elif "tree" in parts:
            listed = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            body = json.dumps(listed).encode()
        else:
            body = json.dumps({"id": NAME, "sha": commit}).encode()
        status, code = hub.refusal if "resolve" in parts or hub.refusal[1] != "GatedRepo" else (200, "")
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = random_model(for_chat(tokenizer_of("bpe")))
    export(model, tmp_path / FIRST)
    state = SimpleNamespace(model=model, commits={FIRST: tmp_path / FIRST}, main=FIRST, refusal=(200, ""), requests=0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, address = state, f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield state
        server.shutdown()


@pytest.mark.parametrize("cached", [["tokenizer.json"], ["tokenizer.json", "model.safetensors"]])
def test_a_partly_filled_cache_is_completed_and_then_asks_no_one(hub, cached, monkeypatch):
    for name in ("config.json", *cached):
        huggingface_hub.hf_hub_download(NAME, name)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match="cache on this machine lacks"):
            open_model(NAME)
    assert open_model(NAME).tokenizer.chat_template == hub.model.tokenizer.chat_template
    requests = hub.requests
    assert_same_weights(open_model(NAME), hub.model)
    assert hub.requests == requests


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [((403, "GatedRepo"), "Ask for access"), ((404, "RepoNotFound"), "spelling"), ((403, ""), "Check the connection")],
)
def test_a_refusal_says_what_to_do(hub, refusal, advice):
    hub.refusal = refusal
    with pytest.raises(UserError, match=f"{advice}.*HF_TOKEN"):
        open_model(NAME)


def test_an_adapter_keeps_to_the_revision_that_it_was_trained_on(hub, tmp_path):
    expected = adapter_run(NAME, tmp_path / "run").merged()
    export(random_model(dim=48), tmp_path / SECOND)
    hub.commits[SECOND], hub.main = tmp_path / SECOND, SECOND
    huggingface_hub.snapshot_download(NAME)
    assert open_model(NAME).config.model.dim == 48
    assert_same_weights(open_model(str(tmp_path / "run")).merged(), expected)
    export(open_model(str(tmp_path / "run")), tmp_path / "peft", adapter=True)
    settings = json.loads((tmp_path / "peft" / "adapter_config.json").read_bytes())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, FIRST)
