"""Writing GGUF, for llama.cpp and what is built on it."""

import math
from pathlib import Path

import gguf
import numpy as np

from plait.configs.schema import ModelConfig
from plait.data.sentencepiece import SPACE, merges, scores
from plait.data.tokenizer import BYTE_PIECE, Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.formats.families import LLAMA, Family
from plait.formats.gguf_limits import choose_family
from plait.formats.gguf_vocabulary import for_llama_cpp, gguf_vocabulary
from plait.formats.hf_config import window_period
from plait.formats.pieces import export_pieces
from plait.formats.tensors import Lazy, write_tensors
from plait.model.rope import slowing

NAME = "plait"  # llama.cpp changes a tokenizer's rules if the model's name has "phi-3" or the like in it
IDLE_MERGE = "<none> <none>"  # llama.cpp insists on a merge, and nothing ever makes this one's halves
TABLES = ("token_embd.weight", "output.weight")  # in a q4_0 file these are q8_0, as the head loses most by rounding
ENDINGS = {
    ".lora_A.weight": ".weight.lora_a",
    ".lora_B.weight": ".weight.lora_b",
    ".weight": ".weight",
    ".bias": ".bias",
}
GEMMA_27B_LAYERS = 62


def write_gguf(checkpoint: Checkpoint, path: Path, dtype: str) -> None:
    model, size = checkpoint.config.model, checkpoint.vocabulary.size
    family, _ = choose_family(model)
    writer, tensors = gguf.GGUFWriter(path, family.gguf), gguf_tensors(checkpoint, family, dtype)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.dim)
    writer.add_block_count(model.layers)
    writer.add_feed_forward_length(model.hidden)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_dim)
    writer.add_value_length(model.head_dim)
    writer.add_rope_dimension_count(model.head_dim)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_layer_norm_rms_eps(model.norm_eps)
    writer.add_vocab_size(size)
    if model.rope_scaling.factor != 1 and model.rope_scaling.original_context:
        tensors["rope_freqs.weight"] = Lazy((model.head_dim // 2,), lambda: slowing(model))
    elif model.rope_scaling.factor != 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(model.rope_scaling.factor)
    if model.window and (period := window_period(model)) and period > 1:
        writer.add_sliding_window(model.window)
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(model.window_rope_theta or model.rope_theta)
    for name in (f"blk.{layer}.attn_q_norm.weight" for layer in range(model.layers) if model.qk_norm):
        tensors[name] = scaled(tensors[name], query_scale(model, family))
    add_tokenizer(writer, checkpoint.tokenizer, size)
    write_file(writer, path, tensors)


def write_adapter(checkpoint: Checkpoint, path: Path, dtype: str) -> None:
    family, _ = choose_family(checkpoint.config.model)
    writer = gguf.GGUFWriter(path, family.gguf)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, checkpoint.adapter_scale * checkpoint.rank)
    write_file(writer, path, gguf_tensors(checkpoint, family, dtype))


def gguf_tensors(checkpoint: Checkpoint, family: Family, dtype: str) -> dict[str, Lazy]:
    """By llama.cpp's names. Only its llama pairs the channels of RoPE as plait does. Vectors stay in f32."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.gguf)
    modules = gguf.get_tensor_name_map(architecture, checkpoint.config.model.layers)
    tensors = {}
    for name, tensor in export_pieces(checkpoint, dtype, halves=family is not LLAMA).items():
        ending = next(filter(name.endswith, ENDINGS))
        theirs = modules[name.removesuffix(ending)] + ENDINGS[ending]
        stored = "f32" if len(tensor.shape) == 1 else "q8_0" if dtype == "q4_0" and theirs in TABLES else dtype
        tensors[theirs] = tensor._replace(dtype=stored)
    return tensors


def query_scale(model: ModelConfig, family: Family) -> float:
    """What turns the scale that llama.cpp gives the scores into the model's."""
    is_27b = family.gguf == "gemma3" and model.layers == GEMMA_27B_LAYERS
    return (model.score_scale or model.head_dim**-0.5) * math.sqrt(
        model.dim // model.heads if is_27b else model.head_dim
    )


def scaled(tensor: Lazy, factor: float) -> Lazy:
    return tensor._replace(make=lambda: tensor.make() * factor)


def write_file(writer: gguf.GGUFWriter, path: Path, tensors: dict[str, Lazy]) -> None:
    writer.add_name(NAME)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[tensor.dtype.upper()]
        length = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), length, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:
        write_tensors(file, tensors.values(), writer.data_alignment)


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """`size` is the model's, which may have rows beyond the tokenizer's ids."""
    vocabulary = gguf_vocabulary(tokenizer)
    assert vocabulary, "checked by gguf_vocabulary.obstacles"
    tokenizer = for_llama_cpp(tokenizer)
    added, by_score = tokenizer.added, vocabulary.model == "llama"
    spellings = [tokenizer.spelling(id) for id in range(size)]

    def token_type(id: int) -> gguf.TokenType:
        if id in added and added[id].special:
            return gguf.TokenType.CONTROL
        if id in added and not (by_score and SPACE in spellings[id]):  # Gemma's runs of spaces must print as such
            return gguf.TokenType.USER_DEFINED
        if by_score and BYTE_PIECE.fullmatch(spellings[id]):
            return gguf.TokenType.BYTE
        return gguf.TokenType.NORMAL if spellings[id] else gguf.TokenType.UNUSED

    if by_score:
        spellings = [spelling if id in added else spelling.replace(" ", SPACE) for id, spelling in enumerate(spellings)]
        writer.add_token_scores(scores(tokenizer) + [0.0] * (size - tokenizer.size))
        writer.add_add_space_prefix(vocabulary.space_prefix)
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges(tokenizer)] or [IDLE_MERGE])
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list([spelling or f"[unused {id}]" for id, spelling in enumerate(spellings)])
    writer.add_token_types([token_type(id) for id in range(size)])
    writer.add_bos_token_id(tokenizer.start if tokenizer.bos is None else tokenizer.bos)
    writer.add_add_bos_token(tokenizer.bos is not None)
    writer.add_add_eos_token(False)
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, id in zip(adders, tokenizer.stops, strict=False):
        add(id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
