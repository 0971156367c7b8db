"""Models of published sizes with random weights, as Hugging Face folders.

`python -m benchmarks.published NAME FOLDER` writes one, with a tokenizer of single bytes.
"""

import sys
from pathlib import Path

KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
KEYS += ("intermediate_size", "vocab_size")
SIZES = {
    "smollm2-135m": ("llama", 576, 30, 9, 3, 64, 1536, 49152),
    "smollm2-360m": ("llama", 960, 32, 15, 5, 64, 2560, 49152),
    "gemma3-270m": ("gemma3_text", 640, 18, 4, 1, 256, 2048, 262144),
    "qwen2.5-0.5b": ("qwen2", 896, 24, 14, 2, 64, 4864, 151936),
    "qwen3-0.6b": ("qwen3", 1024, 28, 16, 8, 128, 3072, 151936),
    "llama3.2-1b": ("llama", 2048, 16, 32, 8, 64, 8192, 128256),
}
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
OTHERS = {
    "gemma3-270m": {"sliding_window": 512},
    "llama3.2-1b": {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 8192}},
}


def write(name: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    from plait.data.trained import plain_bytes

    kind, *sizes = SIZES[name]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain_bytes().backend, eos_token="<|endoftext|>")
    keys = dict(zip(KEYS, sizes, strict=True)) | OTHERS.get(name, {}) | {"eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(kind, **keys, tie_word_embeddings=True, max_position_embeddings=32768)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    draws = (0.02 * torch.randn(1_000_003)).bfloat16()  # repeating these is far quicker than drawing every weight
    for weight in model.parameters():
        values = draws.repeat(weight.numel() // len(draws) + 1)[: weight.numel()].view_as(weight)
        weight.data.copy_(values + (weight.ndim == 1 and kind != "gemma3_text"))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
