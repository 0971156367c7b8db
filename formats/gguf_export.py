"""Writing GGUF, for llama.cpp and what is built on it. Its `llama` pairs the channels of RoPE as plait does."""

from pathlib import Path

import gguf
import numpy as np

from plait.data.tokenizer import BYTE_PIECE, Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.formats.gguf_vocabulary import gguf_vocabulary
from plait.formats.llama import llama_tensors
from plait.formats.tensors import write_tensors


def write_gguf(checkpoint: Checkpoint, path: Path, dtype: str) -> None:
    model, size = checkpoint.config.model, checkpoint.vocabulary.size
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(model.seq_len)
    writer.add_embedding_length(model.dim)
    writer.add_block_count(model.layers)
    writer.add_feed_forward_length(model.hidden)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_rope_dimension_count(model.head_dim)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_layer_norm_rms_eps(model.norm_eps)
    writer.add_vocab_size(size)
    add_tokenizer(writer, checkpoint.tokenizer, size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.layers)
    tensors = []
    for name, tensor in llama_tensors(checkpoint).items():
        tensors.append(stored := tensor._replace(dtype=dtype if len(tensor.shape) == 2 else "f32"))
        kind = gguf.GGMLQuantizationType[stored.dtype.upper()]
        length = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind)))
        writer.add_tensor_info(str(names.get_name(name, [".weight"])), tensor.shape, np.dtype("f4"), length, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:
        write_tensors(file, tensors, writer.data_alignment)


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """`size` is the model's, which may have rows beyond the tokenizer's ids."""
    vocabulary = gguf_vocabulary(tokenizer)
    assert vocabulary, "checked by gguf_vocabulary.obstacles"
    added = tokenizer.backend.get_added_tokens_decoder()
    spellings = [tokenizer.spelling(id) for id in range(size)]

    def token_type(id: int) -> gguf.TokenType:
        if id in added:
            return gguf.TokenType.CONTROL if added[id].special else gguf.TokenType.USER_DEFINED
        if vocabulary.model == "llama" and BYTE_PIECE.fullmatch(spellings[id]):
            return gguf.TokenType.BYTE
        return gguf.TokenType.NORMAL if spellings[id] else gguf.TokenType.UNUSED

    if vocabulary.model == "llama":
        spellings = [spelling if id in added else spelling.replace(" ", "▁") for id, spelling in enumerate(spellings)]
        writer.add_token_scores([*vocabulary.scores, *[0.0] * (size - tokenizer.size)])
        writer.add_add_space_prefix(tokenizer.kind != "char")
    else:
        writer.add_token_merges(vocabulary.merges)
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
