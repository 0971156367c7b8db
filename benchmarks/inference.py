"""Times `sample`, `chat` and `eval` beside llama.cpp and transformers, on the same weights, text and threads."""

import argparse
import itertools
import json
import lzma
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.published import SIZES
from benchmarks.training import PLAIT, run

AUSTEN = Path(__file__).parent.parent / "data" / "corpora" / "austen.txt.xz"
UNTRAINED = (  # the novels give a vocabulary of only about 18,600, so more layers make up the 15M parameters
    "stories15m --data bundled:austen --data.tokenizer bpe --data.compact false --model.layers 10 "
    "--model.seq_len 2048 --train.steps 0 --train.batch_size 1"
)
DTYPES = {"fp32": ("f32", "f32"), "bf16": ("bf16", "bf16"), "int8": ("bf16", "q8_0")}  # of the two exports
SAMPLING = "--temperature 0.8 --top-k 40 --seed 0 --device cpu"  # as in benchmarks.inference_peers


def timed(command: list[Any], stdin: str = "") -> dict[str, Any]:
    """The object that a command prints, and how long its whole process took."""
    started = time.perf_counter()
    output, _ = run([str(word) for word in command], stdin)
    return json.loads(output) | {"process_seconds": time.perf_counter() - started}


def peer(*arguments: Any) -> dict[str, Any]:
    return timed([sys.executable, "-m", "benchmarks.inference_peers", *arguments])


def export(model: str, precision: str, folder: Path) -> tuple[Path, Path]:
    """A Hugging Face folder, which plait reads too, and a GGUF file."""
    if model == "15m":
        model = str(folder / "run")
        run([*PLAIT, "train", *UNTRAINED.split(), "--out", model])
    elif model in SIZES:
        run([sys.executable, "-m", "benchmarks.published", model, model := str(folder / "source")])
    paths = folder / "hf", folder / "model.gguf"
    for path, dtype in zip(paths, DTYPES[precision], strict=True):
        run([*PLAIT, "export", model, str(path), "--dtype", dtype])
    return paths


def compare_sampling(command: str, hf: Path, gguf: Path, prompt: str, args: argparse.Namespace) -> None:
    found: dict[str, list[dict[str, Any]]] = {name: [] for name in ("plait", *args.peers)}
    for _ in range(args.rounds):
        flags = [*SAMPLING.split(), "--tokens", args.tokens, "--json", *hardware(args)]
        flags += ["--prompt", prompt, "--stop", "false"] if command == "sample" else []
        found["plait"].append(ours := timed([*PLAIT, command, hf, *flags], stdin=" ".join(prompt.split())))
        for name in args.peers:
            path, ids = gguf if name == "llama.cpp" else hf, json.dumps(ours["prompt_ids"])
            found[name].append(peer(name, path, ids, "--tokens", ours["decode_tokens"] + 1, *hardware(args)))
    for part in ("prompt", "decode"):
        rates = {
            name: statistics.median(r[f"{part}_tokens"] / r[f"{part}_seconds"] for r in runs)
            for name, runs in found.items()
        }
        row(f"`{command}`: {part}, {ours[f'{part}_tokens']} tokens", rates)


def compare_scoring(hf: Path, text: str, args: argparse.Namespace) -> None:
    """Scoring alone, and as whole processes."""
    file = hf.parent / "text.txt"
    file.write_text(text, encoding="utf-8")
    flags, ours, theirs = ["--seq-len", args.seq_len, *hardware(args)], [], []
    for _ in range(args.rounds):
        ours.append(timed([*PLAIT, "eval", hf, file, "--json", "--device", "cpu", *flags]))
        runs = [peer(mode, hf, file, "--batch", size, *flags) for mode in args.modes for size in args.batches]
        theirs.append(runs[0] | {key: min(run[key] for run in runs) for key in ("seconds", "process_seconds")})
    if abs(ours[0]["loss"] - theirs[0]["loss"]) > 0.02 * theirs[0]["loss"]:
        sys.exit(f"The losses differ: {ours[0]['loss']} and {theirs[0]['loss']}")
    tokens, sides = ours[0]["tokens"], {"plait": ours, "transformers": theirs}
    for part, key in (("scoring", "seconds"), ("whole command", "process_seconds")):
        rates = {name: tokens / statistics.median(r[key] for r in runs) for name, runs in sides.items()}
        row(f"`eval`: {part}, {tokens:,} tokens", rates)


def hardware(args: argparse.Namespace) -> list[Any]:
    return ["--precision", args.precision, "--threads", args.threads]


def row(task: str, rates: dict[str, float]) -> None:
    cells = [
        f"{rates[name]:,.0f} ({rates['plait'] / rates[name]:.2f}×)" if name in rates else ""
        for name in ("llama.cpp", "transformers")
    ]
    print(f"| {task} | {rates['plait']:,.0f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a MODEL, `15m` for an untrained one, or a size in benchmarks.published")
    parser.add_argument("--precision", default="fp32", choices=DTYPES)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--commands", nargs="*", default=["sample", "chat"])
    parser.add_argument("--peers", nargs="*", default=["llama.cpp", "transformers"], help="for sampling")
    parser.add_argument("--prompts", nargs="*", type=int, default=[100, 4000], help="lengths in characters")
    parser.add_argument("--tokens", type=int, default=200, help="to draw after each prompt")
    parser.add_argument("--texts", nargs="*", type=int, default=[8000, 60_000], help="lengths to score, in characters")
    parser.add_argument("--seq-len", type=int, default=512, help="for scoring")
    parser.add_argument("--modes", nargs="+", default=["eager", "compile"], help="of transformers; the fastest counts")
    parser.add_argument("--batches", nargs="+", type=int, default=[2], help="its batch sizes, likewise")
    parser.add_argument("--rounds", type=int, default=3, help="alternations; each side's median counts")
    args = parser.parse_args()
    text = lzma.decompress(AUSTEN.read_bytes()).decode()[1000:]
    print("| tokens/s | plait | llama.cpp (plait's ratio) | transformers (plait's ratio) |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        hf, gguf = export(args.model, args.precision, Path(folder))
        for command, length in itertools.product(args.commands, args.prompts):
            compare_sampling(command, hf, gguf, text[:length], args)
        for length in args.texts:
            compare_scoring(hf, text[:length], args)


if __name__ == "__main__":
    main()
