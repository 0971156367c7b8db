"""Which models llama.cpp runs as plait does. It implements less of each family than transformers."""

from plait.configs.schema import ModelConfig
from plait.formats.dtypes import BLOCK, QUANTISED
from plait.formats.families import FAMILIES, LLAMA, Family
from plait.formats.fit import nearest
from plait.formats.hf_config import window_period


def choose_family(model: ModelConfig, dtype: str = "f32") -> tuple[Family, list[str]]:
    """The family to write, and what stands in the way."""
    if model.qk_norm:  # then the queries' gain takes up any scale
        model = model.changed({"score_scale": None})
    family, found = nearest(model, FAMILIES)
    period, queries, scaling = window_period(model), model.heads * model.head_dim, model.rope_scaling
    if not found:
        if period != 1 and family.gguf != "gemma3":
            found.append(f"model.window is {model.window}, and llama.cpp's {family.gguf} has no window")
        elif not period:
            found.append(f"model.full_layers is {model.full_layers}, and llama.cpp needs them to be every nth layer")
        if scaling.original_context and scaling.factor != 1 and family is not LLAMA:
            found.append(f"model.rope_scaling is Llama 3's, and llama.cpp's {family.gguf} scales only linearly")
        if queries != model.dim and family.gguf == "qwen2":
            found.append(f"model.head_size is {model.head_dim}, and llama.cpp's qwen2 has only dim / heads")
    widths = {"model.dim": model.dim, "model.hidden": model.hidden}
    if queries != model.dim:
        widths["model.heads × model.head_size"] = queries
    for name, width in widths.items():
        if dtype in QUANTISED and width % BLOCK:
            found.append(f"{name} is {width}, and {dtype} needs a multiple of {BLOCK}; try --dtype f16")
    return family, found
