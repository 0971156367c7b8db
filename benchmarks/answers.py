"""Fine-tunes with no flags but --init and --data, and judges each model by its answers.

Flags that this script does not know go to `plait train`. `--llama-cpp` needs llama-cpp-python.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import plait
from benchmarks import tasks
from benchmarks.training import PLAIT, run
from plait.training.scoring.answers import comparable

TESTED = 50
REPLY_TOKENS = 64

Chat = Callable[[str], str]


def in_llama_cpp(model: plait.Model, folder: Path) -> Chat:
    from llama_cpp import Llama

    llama = Llama(str(model.export(folder / "model.gguf", dtype="q8_0", force=True)), n_threads=2, verbose=False)

    def chat(text: str) -> str:
        messages = [{"role": "user", "content": text}]
        reply = llama.create_chat_completion(messages, temperature=0, max_tokens=REPLY_TOKENS)
        return reply["choices"][0]["message"]["content"]

    return chat


def known_to(model: plait.Model) -> set[str]:
    return tasks.known([model.chat(text, temperature=0, tokens=REPLY_TOKENS) for text in tasks.QUESTIONS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", help=f"{', '.join(tasks.TASKS)}, or TRAIN,TEST for two files of your own")
    parser.add_argument("--init", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=300)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--llama-cpp", action="store_true", help="also judge the q8_0 export")
    args, extra = parser.parse_known_args()
    before = known_to(plait.load(args.init, threads=args.threads))
    print(f"| task | seconds | exact | kept of {len(before)} | exact in q8_0 | kept in q8_0 |\n" + "| --- " * 6 + "|")
    for task in args.tasks:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            train, test = task.split(",") if "," in task else tasks.write_task(task, folder, args.records, TESTED)
            flags = ["--init", args.init, "--data", train, "--threads", args.threads, "--out", folder / "run", *extra]
            began = time.perf_counter()
            run([*PLAIT, "train", *map(str, flags)])
            seconds, model = time.perf_counter() - began, plait.load(folder / "run", threads=args.threads)
            found = model.evaluate(test, generate=True)
            cells = [task, f"{seconds:.0f}", f"{found['exact_match']:.0%}", len(known_to(model) & before)]
            if args.llama_cpp:
                chat, answers = in_llama_cpp(model, folder), found["answers"]
                right = sum(comparable(chat(each["prompt"])) == comparable(each["expected"]) for each in answers)
                cells += [f"{right / len(answers):.0%}", len(tasks.known(list(map(chat, tasks.QUESTIONS))) & before)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
