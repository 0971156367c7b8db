"""Times presets as whole processes on a text, with its last tenth held out, and scores all that was held out.

Flags that this script does not know go to `plait train`.
"""

import argparse
import json
import tempfile
import time

from benchmarks.training import PLAIT, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--presets", nargs="+", default=["char-sprint", "char-minute"])
    parser.add_argument("--seeds", nargs="+", default=["101", "102", "103"])
    args, extra = parser.parse_known_args()
    print("| preset | seed | seconds | held-out loss |\n" + "| --- " * 4 + "|")
    for preset in args.presets:
        train = [*PLAIT, "train", preset, "--data", args.text, *extra]
        with tempfile.TemporaryDirectory() as folder:
            run([*train, "--train.steps", "1", "--out", f"{folder}/warm"])  # fills the caches
            for seed in args.seeds:
                began = time.perf_counter()
                run([*train, "--seed", seed, "--out", f"{folder}/{seed}"])
                seconds = time.perf_counter() - began
                loss = json.loads(run([*PLAIT, "eval", f"{folder}/{seed}", "--json"])[0])["loss"]
                print(f"| {preset} | {seed} | {seconds:.1f} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
