"""Write a model as a Hugging Face folder, as GGUF for llama.cpp and Ollama, or for llama2.c."""

import shlex
from pathlib import Path

from plait.configs.flags import Parser
from plait.configs.terminal import say


def main(argv: list[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_argument(
        "model", metavar="MODEL", help="a run, a checkpoint, a Hugging Face or PEFT folder, or a hub id"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a folder, or a file that ends in .gguf or .bin")
    parser.add_argument("--format", choices=("hf", "gguf", "llama2c"), help="default: by OUT's ending, else hf")
    parser.add_argument("--dtype", choices=("f32", "bf16", "f16", "q8_0", "q4_0"), default="f32", help="default: f32")
    parser.add_argument("--adapter", action="store_true", help="write a LoRA adapter alone, for PEFT or llama.cpp")
    parser.add_argument("--force", action="store_true", help="replace an earlier export")
    args = parser.parse_args(argv)

    from plait.formats.export import export, format_of  # only now, so that --help answers at once
    from plait.formats.loading import open_model

    checkpoint = open_model(args.model)
    say(f"Loaded {checkpoint.describe()}")
    format = args.format or format_of(args.out)
    written = export(checkpoint, args.out.expanduser(), format, args.dtype, args.force, args.adapter)
    say(f"Wrote {' and '.join(map(str, written))} ({format}, {args.dtype})")
    if format == "gguf" and not args.adapter:
        say(f"For Ollama:\n  {shlex.join(['ollama', 'create', written[0].stem, '-f', written[1].as_posix()])}")
