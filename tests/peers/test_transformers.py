"""Exports in transformers, and its models in plait."""

import numpy as np
import pytest
import torch
import transformers
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from plait.configs.schema import Config
from plait.data.batches import Batch
from plait.data.chat import encode_chat, for_chat
from plait.formats.export import export
from plait.formats.loading import inherit, load_weights, open_model
from plait.model.parameters import Parameters
from plait.ops.types import ROUTER_EPS, Router
from plait.training.scoring.evaluation import Scorer
from plait.training.update.step import Step
from tests.formats.models import (
    AWKWARD,
    PROMPT,
    TEXT,
    VARIANTS,
    assert_greedy,
    assert_same_weights,
    cpu,
    logits,
    random_model,
    tokenizer_of,
)

KINDS = ["bpe", "byte", "char", "sentencepiece", "marks", "qwen", "gemma"]
STOCK = dict.fromkeys(["plain", "untied", "grouped", "compacted"], "llama") | {"biased": "qwen2"}
CHAT = [{"role": role, "content": text} for role, text in [("user", "Who?"), ("assistant", "Me."), ("user", "So")]]


def exported(checkpoint, folder, dtype="f32"):
    export(checkpoint, folder, "hf", dtype)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values())
    return model, transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def batch_of(ids):
    ids = np.array(ids, np.int32, ndmin=2)
    return Batch(ids[:, :-1].copy(), ids[:, 1:].copy(), np.ones(ids[:, 1:].shape, np.float32), None)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_at_every_position_and_cached_generation(variant, tmp_path):
    ours = random_model(**VARIANTS[variant])
    model, tokenizer = exported(ours, tmp_path)
    assert model.config.model_type == STOCK.get(variant, "plait")
    ids = tokenizer(PROMPT + AWKWARD[2]).input_ids
    np.testing.assert_allclose(their_logits(model, ids), logits(ours, ids), rtol=0, atol=1e-4)

    prompts = [PROMPT, "She"]
    padded = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    drawn = model.generate(**padded, max_new_tokens=12, do_sample=False, eos_token_id=[])[:, -12:]
    for prompt, row in zip(prompts, drawn.tolist(), strict=True):
        assert_greedy(ours, ours.tokenizer.encode_prompt(prompt), row)


def test_a_model_with_routers_does_not_load_without_its_code(tmp_path):
    export(random_model(**VARIANTS["mhc"]), tmp_path, "hf")
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_half_precision(dtype, tmp_path):
    ours = random_model(**VARIANTS["looped mhc"])
    model, _ = exported(ours, tmp_path, dtype)
    assert model.dtype == {"bf16": torch.bfloat16, "f16": torch.float16}[dtype]
    ids = ours.tokenizer.encode(PROMPT)
    expected = logits(ours, ids)
    assert np.linalg.norm(their_logits(model, ids) - expected) < 8 * torch.finfo(model.dtype).eps * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize("kind", KINDS)
def test_ids_chat_template_and_stops(kind, tmp_path):
    ours = for_chat(tokenizer_of(kind))
    model, tokenizer = exported(random_model(ours), tmp_path)
    for text in [*AWKWARD, TEXT[:3000]]:
        assert tokenizer(text).input_ids == ours.encode_prompt(text)
    assert tokenizer.decode(ours.encode(AWKWARD[2])) == AWKWARD[2]
    assert tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids == encode_chat(ours, CHAT)
    assert model.generation_config.eos_token_id == list(ours.stops)
    assert kind == "gemma" or ours.specials["<|im_end|>"] in ours.stops


@pytest.mark.parametrize("trust", [None, True])
def test_a_qwen2_keeps_a_tokenizer_that_is_not_qwens(trust, tmp_path):
    ours, text = random_model(qkv_bias=True), TEXT[:3000] + "cafe\u0301"
    export(ours, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=trust)
    assert theirs(text).input_ids == ours.tokenizer.encode(text) == open_model(str(tmp_path)).tokenizer.encode(text)


def test_a_model_with_no_tokenizer_reads_numbers(tmp_path):
    model, tokenizer = exported(random_model("ids"), tmp_path)
    assert model.generate(**tokenizer("7 42", return_tensors="pt"), max_new_tokens=1)[0, :2].tolist() == [7, 42]


@pytest.mark.parametrize("tied", [True, False])
def test_a_compacted_model_gives_dropped_tokens_the_same_probabilities(tied, tmp_path):
    ours = random_model(compact=True, tie_embeddings=tied)
    ids, vocabulary = ours.tokenizer.encode(AWKWARD[2].upper()), ours.vocabulary
    assert np.isin(ids, vocabulary.kept).mean() < 0.5
    scores = Scorer(load_weights(ours, cpu()), vocabulary)(batch_of(vocabulary.to_rows(ids)))
    theirs = torch.tensor(their_logits(exported(ours, tmp_path)[0], ids)).log_softmax(-1)
    np.testing.assert_allclose(scores.log_probabilities[0], theirs[range(len(ids) - 1), ids[1:]], rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", ["plain", "untied", "grouped", "gelu", "looped mhc", "every switch"])
def test_ten_adamw_steps(variant, tmp_path):
    ours = random_model(**VARIANTS[variant], seq_len=24)
    model, _ = exported(ours, tmp_path)
    config = Config.of(ours.config.flat(), {"train.batch_size": 3, "optim.name": "adamw", "optim.clip": 1.0})
    optim, lr = config.optim, 1e-3
    weights = Parameters(cpu(), config.model, ours.vocabulary.rows, trainable=True)
    inherit(weights, ours, ours.vocabulary)
    step = Step(weights, config, ours.vocabulary)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(1, 0.0), (2, optim.weight_decay)]
    ]
    optimizer = torch.optim.AdamW(groups, lr, optim.betas, optim.eps)
    for number, ids in enumerate(np.reshape(ours.tokenizer.encode(TEXT)[:750], (10, 3, 25)), start=1):
        optimizer.zero_grad()
        loss = model(torch.tensor(ids), labels=torch.tensor(ids), use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        optimizer.step()
        assert tuple(step(batch_of(ids), number, lr)) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize(("streams", "iters"), [(2, 20), (3, 1), (4, 20)])
def test_routing_coefficients_are_deepseeks(streams, iters):
    ours, name, ops = random_model(**{"mhc.streams": streams}), "layers.0.attention", cpu()
    weights, dim = load_weights(ours, ops), ours.config.model.dim
    x = np.random.default_rng(1).normal(0, 3, (37, streams, dim)).astype(np.float32)
    router = Router(weights[f"{name}.router.weight"], weights[f"{name}.router.bias"], streams, iters, 1.0)
    _, routing = ops.route(ops.activation(x.reshape(37, -1).T.copy(), True), router, weights[f"{name}.norm"], 1e-5)
    pre, post, mix = np.split(ops.numpy(routing.coefficients).T, [streams, 2 * streams], axis=1)

    settings = {"hc_mult": streams, "hc_sinkhorn_iters": iters, "hc_eps": 0.0, "rms_norm_eps": ROUTER_EPS}
    theirs = DeepseekV4HyperConnection(transformers.DeepseekV4Config(hidden_size=dim, **settings))
    state = {"fn": ours.full(f"{name}.router.weight"), "base": ours.full(f"{name}.router.bias"), "scale": np.ones(3)}
    theirs.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    their_post, their_mix, collapsed = (part[0].detach() for part in theirs(torch.tensor(x[None])))
    np.testing.assert_allclose(post, their_post, rtol=0, atol=1e-5)
    np.testing.assert_allclose(mix, their_mix.flatten(1), rtol=0, atol=1e-5)
    np.testing.assert_allclose(np.einsum("ts,tsd->td", pre, x), collapsed, rtol=0, atol=1e-5 * np.abs(x).max())


@pytest.mark.parametrize("variant", ["grouped", "untied", "looped mhc"])
def test_what_transformers_saves_in_shards_opens_in_plait(variant, tmp_path):
    ours = random_model(**VARIANTS[variant])
    model, tokenizer = exported(ours, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs", max_shard_size="200KB")
    tokenizer.save_pretrained(tmp_path / "theirs")
    assert (tmp_path / "theirs" / "model.safetensors.index.json").exists()
    assert_same_weights(open_model(str(tmp_path / "theirs")), ours)


def test_smollm_has_its_loss_and_exports_unchanged(smollm, tmp_path):
    text = TEXT[2000:2400] + AWKWARD[2]
    ids = transformers.AutoTokenizer.from_pretrained(smollm.source)(text).input_ids
    assert smollm.tokenizer.encode_prompt(text) == ids
    original = transformers.AutoModelForCausalLM.from_pretrained(smollm.source, dtype=torch.float32)
    with torch.no_grad():
        loss = original(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    scores = Scorer(load_weights(smollm, cpu()), smollm.vocabulary)(batch_of(ids))
    assert -scores.log_probabilities.mean() == pytest.approx(loss, abs=1e-3)

    again, tokenizer = exported(smollm, tmp_path)
    assert tokenizer(text).input_ids == ids
    np.testing.assert_allclose(their_logits(again, ids), their_logits(original, ids), rtol=0, atol=1e-4)
