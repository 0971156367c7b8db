"""One peer's timing for benchmarks.inference, as JSON. Generation is warmed up first.

llama.cpp is `pip install llama-cpp-python`, which compiles it for this processor.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

TEMPERATURE, TOP_K = 0.8, 40


def time_generation(generate: Callable[[int], list[float]], prompt: list[int], tokens: int) -> dict[str, float]:
    """`generate` draws some tokens after the prompt, and gives the time of each."""
    generate(2)
    started = time.perf_counter()
    times = generate(tokens)
    return {
        "prompt_tokens": len(prompt),
        "prompt_seconds": times[0] - started,
        "decode_tokens": len(times) - 1,
        "decode_seconds": times[-1] - times[0],
    }


def llama_cpp(args: argparse.Namespace) -> dict[str, float]:
    from llama_cpp import Llama

    prompt, threads = json.loads(args.input), {"n_threads": args.threads, "n_threads_batch": args.threads}

    def attempt(flash: bool) -> dict[str, float]:
        model = Llama(args.model, n_ctx=len(prompt) + args.tokens, flash_attn=flash, verbose=False, **threads)

        def generate(tokens: int) -> list[float]:
            model.reset()  # or it would reuse the prompt
            drawn = model.generate(prompt, temp=TEMPERATURE, top_k=TOP_K, top_p=1.0, min_p=0.0)
            return [time.perf_counter() for _ in itertools.islice(drawn, tokens)]

        return time_generation(generate, prompt, args.tokens)

    plain, flash = attempt(False), attempt(True)
    return {name: min(plain[name], flash[name]) for name in plain}


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForCausalLM

    from benchmarks.peer import keep_freed_memory

    keep_freed_memory()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    dtype = torch.float32 if args.precision == "fp32" else torch.bfloat16
    return torch, AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).eval()


def transformers_generation(args: argparse.Namespace) -> dict[str, float]:
    (torch, model), prompt = load(args), json.loads(args.input)

    def generate(tokens: int) -> list[float]:
        times: list[float] = []
        streamer = SimpleNamespace(put=lambda ids: times.append(time.perf_counter()), end=lambda: None)
        settings = {"do_sample": True, "temperature": TEMPERATURE, "top_k": TOP_K, "streamer": streamer}
        model.generate(torch.tensor([prompt]), min_new_tokens=tokens, max_new_tokens=tokens, **settings)
        return times[1:]  # the streamer is given the prompt first

    return time_generation(generate, prompt, args.tokens)


def transformers_scoring(args: argparse.Namespace) -> dict[str, float]:
    """The windows of `plait eval`, padded to whole batches. The seconds leave out the first batch's warming up."""
    from transformers import AutoTokenizer

    (torch, model), text = load(args), Path(args.input).read_text(encoding="utf-8")
    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model).encode(text, add_special_tokens=False))
    functional, padding = torch.nn.functional, (0, -(len(ids) - 1) % (args.batch * args.seq_len))
    tokens = functional.pad(ids[:-1], padding).view(-1, args.seq_len)
    targets = functional.pad(ids[1:], padding, value=-100).view(-1, args.seq_len)

    def nats(tokens: Any, targets: Any) -> Any:
        logits = model(tokens, use_cache=False).logits.float()
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    score = torch.compile(nats, dynamic=False) if args.peer == "compile" else nats
    total, times = 0.0, []
    for batch in zip(tokens.split(args.batch), targets.split(args.batch), strict=True):
        total += score(*batch).item()
        times.append(time.perf_counter())
    token_seconds = (times[-1] - times[0]) / tokens[args.batch :].numel()
    return {"loss": total / (len(ids) - 1), "seconds": token_seconds * (len(ids) - 1)}


PEERS = {
    "llama.cpp": llama_cpp,
    "transformers": transformers_generation,
    "eager": transformers_scoring,
    "compile": transformers_scoring,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("model")
    parser.add_argument("input", help="the prompt's ids as JSON, or the file to score")
    parser.add_argument("--precision")
    for name in ("--threads", "--tokens", "--seq-len", "--batch"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    print(json.dumps(PEERS[args.peer](args)))


if __name__ == "__main__":
    main()
