"""GGUF exports in llama.cpp's server, which each test starts for itself on the loopback interface."""

import http.client
import json
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import gguf
import numpy as np
import pytest

from plait.data.chat import encode_chat, for_chat
from plait.formats.export import export
from plait.formats.loading import open_model
from tests.formats.models import (
    AWKWARD,
    FAMILIES,
    HINDI,
    PROMPT,
    TEXT,
    VARIANTS,
    adapter_run,
    assert_greedy,
    logits,
    random_model,
    tokenizer_of,
)

EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
GREEDY = {"temperature": 0, "return_tokens": True, "cache_prompt": False}
CHAT = [{"role": role, "content": text} for role, text in [("user", "Who?"), ("assistant", "Me."), ("user", "So")]]


@pytest.fixture
def serve(llama_server, tmp_path):
    """`serve(checkpoint)` exports it, and gives a function that posts to the server."""

    def start(checkpoint, dtype="f32", flags=(), name="model.gguf"):
        export(checkpoint, tmp_path / name, "gguf", dtype)
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        command = [llama_server, "-m", tmp_path / name, "--port", str(port), "-c", "256", "-t", "1", *EXACT, *flags]
        log = cleanup.enter_context((tmp_path / "log").open("w"))
        server = cleanup.enter_context(subprocess.Popen([*command, "--host", "127.0.0.1"], stdout=log, stderr=log))
        cleanup.callback(server.kill)

        def post(path, **body):
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
                connection.request("POST", path, json.dumps(body))
                return json.load(connection.getresponse())

        deadline = time.monotonic() + 120
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                if "tokens" in post("/tokenize", content="a"):
                    return post
            time.sleep(0.05)
        pytest.fail((tmp_path / "log").read_text(errors="replace"))

    with ExitStack() as cleanup:
        yield start


def assert_same_ids(post, tokenizer):
    for text in [*AWKWARD, TEXT[:10_000], *[HINDI] * (tokenizer.kind != "char")]:
        assert post("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode_prompt(text)
    assert post("/detokenize", tokens=tokenizer.encode(AWKWARD[2]))["content"].removeprefix(" ") == AWKWARD[2]


def assert_same_continuation(post, checkpoint):
    answer = post("/completion", prompt=PROMPT, n_predict=16, n_probs=1, **GREEDY)
    assert_greedy(checkpoint, checkpoint.tokenizer.encode_prompt(PROMPT), answer["tokens"])
    return answer


def rounded(model, dtype):
    def read(name, slot):
        stored = "q8_0" if dtype == "q4_0" and model.table[name].per_token else dtype
        weight, kind = model.read(name, slot), gguf.GGMLQuantizationType[stored.upper()]
        return gguf.dequantize(gguf.quantize(weight, kind), kind) if weight.ndim == 2 else weight

    return replace(model, read=read)


def readable(model):
    """Shrinks the rows of lone bytes, since the server leaves ids that are no whole character out of its answer."""
    table = model.read("embedding" if model.config.model.tie_embeddings else "head", "value")
    broken = [id for id, piece in enumerate(model.tokenizer.pieces) if not piece.isascii()]
    table[model.vocabulary.to_rows(broken)] *= 0.1
    return model


@pytest.mark.parametrize("kind", ["bpe", "byte", "char", "sentencepiece", "marks", "llama 3", "qwen", "gemma"])
def test_ids_and_greedy_text(kind, serve):
    model = readable(random_model(kind, tie_embeddings=False))
    post = serve(model)
    assert_same_ids(post, model.tokenizer)
    answer = assert_same_continuation(post, model)
    spell = model.tokenizer.decoder(model.tokenizer.encode(PROMPT))
    assert answer["content"] == "".join(
        spell(id) for id in answer["tokens"] if id not in model.tokenizer.specials.values()
    )


@pytest.mark.parametrize(
    ("keys", "dtype", "tolerance"),
    [
        (VARIANTS["grouped"], "f32", 1e-4),
        (VARIANTS["compacted"], "f32", 1e-4),
        ({"spare_rows": 5}, "f32", 1e-4),
        ({}, "f16", 5e-3),
        ({}, "bf16", 4e-2),
        ({}, "q8_0", 8e-2),
        ({}, "q4_0", 8e-2),
    ],
)
def test_log_probabilities(keys, dtype, tolerance, serve):
    """llama.cpp rounds the activations to the weights' type too, which is what the tolerances allow for."""
    model = readable(random_model(**keys))
    assert_same_probabilities(serve(model, dtype), rounded(model, dtype), tolerance)


def assert_same_probabilities(post, model, tolerance):
    ids = model.tokenizer.encode(PROMPT)
    (first,) = post("/completion", prompt=ids, n_predict=1, n_probs=50, **GREEDY)["completion_probabilities"]
    theirs = {token["id"]: token["logprob"] for token in first["top_logprobs"]}
    last = logits(model, ids)[-1].astype(np.float64)
    ours = last - np.logaddexp.reduce(last)
    np.testing.assert_allclose(list(theirs.values()), ours[list(theirs)], rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", ["bpe", "char", "sentencepiece"])
def test_a_chat_is_prompted_and_stopped_as_in_plait(kind, serve):
    tokenizer = for_chat(tokenizer_of(kind))
    post = serve(random_model(tokenizer))
    prompt = post("/apply-template", messages=CHAT)["prompt"]
    assert post("/tokenize", content=prompt, add_special=True)["tokens"] == encode_chat(tokenizer, CHAT)
    for stop in tokenizer.stops:
        answer = post("/completion", prompt=prompt, n_predict=5, logit_bias=[[stop, 100.0]], **GREEDY)
        assert (answer["tokens"], answer["stop_type"]) == ([stop], "eos")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_with_its_adapter_merged_and_apart(family, serve, tmp_path):
    """llama.cpp looks GELU up in a table of fp16 values."""
    base = readable(random_model(**FAMILIES[family] | {"tie_embeddings": False}))
    base.save(tmp_path / "base.safetensors")
    tuned = adapter_run(tmp_path / "base.safetensors", tmp_path / "run")
    export(tuned, tmp_path / "adapter.gguf", adapter=True)
    for post in (serve(tuned, name="delphi-3.gguf"), serve(base, flags=["--lora", tmp_path / "adapter.gguf"])):
        assert_same_probabilities(post, tuned, 5e-3 if family == "gemma3_text" else 1e-4)
        assert_same_continuation(post, tuned)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_with_no_space_after_its_markers(opening, serve, tmp_path):
    template = opening + "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}\n{% endfor %}"
    export(random_model(replace(tokenizer_of("sentencepiece"), chat_template=template)), tmp_path / "hf")
    settings = tmp_path / "hf" / "tokenizer_config.json"
    changed = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>"}
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | changed))
    post = serve(model := open_model(str(tmp_path / "hf")))
    prompt = post("/apply-template", messages=CHAT)["prompt"]
    assert post("/tokenize", content=prompt, add_special=True)["tokens"] == encode_chat(model.tokenizer, CHAT)


def test_smollm(smollm, serve):
    post = serve(smollm)
    assert_same_ids(post, smollm.tokenizer)
    assert_same_continuation(post, smollm)
