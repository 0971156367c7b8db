"""A folder's tokenizer gives the ids that transformers gives."""

import json

import pytest
import transformers

from plait.data.chat import encode_chat, render
from plait.data.pretrained import load_tokenizer
from tests.data.test_tokenizer import model_file
from tests.formats.models import AWKWARD, TEXT, tokenizer_of

TEXTS = [*AWKWARD, TEXT[:2000], "a</s>b </s> c<unk>d<tool>e", " leading", "cafe\u0301 1234      x"]
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}{{ pad_token }}\n{% endfor %}"
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}, {"role": "user", "content": "So"}]
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def both(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode_prompt(text) == theirs(text).input_ids
    return ours, theirs


@pytest.mark.parametrize("settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_file_under_its_class(settings, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_of("sentencepiece").definition.encode())
    both(tmp_path, "llama", **LLAMA, **settings)


@pytest.mark.parametrize("settings", [{"add_bos_token": False}, {"add_bos_token": True, "legacy": True}, {}])
def test_a_folder_with_only_a_model_file(settings, tmp_path):
    options = {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "split_digits": True}
    model_file(tmp_path, model_type="bpe", normalization_rule_name="identity", **options)
    added = {"added_tokens_decoder": {"600": {"content": "<tool>", "special": True, "normalized": False}}}
    template = "{{ bos_token }}" + TEMPLATE
    ours, theirs = both(tmp_path, "llama", **LLAMA, **settings, **added, pad_token="<pad>", chat_template=template)
    assert encode_chat(ours, CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True).input_ids


@pytest.mark.parametrize(
    ("model_type", "kind", "name"),
    [
        ("qwen2", "bpe", "PreTrainedTokenizerFast"),
        ("qwen3", "qwen", "Qwen2Tokenizer"),
        ("gemma3_text", "gemma", "GemmaTokenizer"),
    ],
)
def test_each_familys_own(model_type, kind, name, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_of(kind).definition.encode())
    ours, theirs = both(tmp_path, model_type, tokenizer_class=name)
    for ids in map(ours.encode, TEXTS):
        assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("tools", [None, [{"name": "sum"}]])
def test_a_template_for_tools_is_taken_when_there_are_tools(tools, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_of("sentencepiece").definition.encode())
    named = {"default": f"\n{TEMPLATE}end\n", "tool_use": "  {% if tools %}{{ tools[0].name }}{% endif %}."}
    templates = [{"name": name, "template": template} for name, template in named.items()]
    ours, theirs = both(tmp_path, "llama", **LLAMA, pad_token="<unk>", chat_template=templates)
    assert render(ours, CHAT, variables={"tools": tools}) == theirs.apply_chat_template(CHAT, tools, tokenize=False)
