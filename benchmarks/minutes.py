"""What `--minutes` gives with no config: the bits per byte on all that was held out, and the command's seconds."""

import argparse
import json
import tempfile
import time

from benchmarks.training import PLAIT, run


def cell(file: str, minutes: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run([*PLAIT, "train", "--data", file, "--minutes", minutes, "--out", folder])
        seconds = time.perf_counter() - began
        return f"{json.loads(run([*PLAIT, 'eval', folder, '--json'])[0])['bits_per_byte']:.3f} in {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--minutes", nargs="+", default=["0.25", "1"])
    args = parser.parse_args()
    print(f"| text | {' | '.join(f'`--minutes {each}`' for each in args.minutes)} |")
    print("| --- " * (1 + len(args.minutes)) + "|")
    for file in args.files:
        print(f"| {file} | {' | '.join(cell(file, each) for each in args.minutes)} |", flush=True)


if __name__ == "__main__":
    main()
