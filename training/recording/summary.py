"""A run's first and last words: what will run, and what came of it."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from plait.configs.keys import Values
from plait.configs.options import Sampling
from plait.data.preview import printable
from plait.formats.export import exportable
from plait.formats.loading import load_weights, open_model
from plait.model import table
from plait.ops.interface import Ops
from plait.training.planning.budget import clamp, step_tokens
from plait.training.planning.memory import estimate, in_units
from plait.training.recording.folder import Line, read_metrics
from plait.training.recording.report import command, say, say_table
from plait.training.run import Progress, Run

SAMPLE_WORK = 2e9  # parameters times tokens
SAMPLE_TOKENS_RANGE = (24, 200)
OVERFIT = 0.01  # the share by which the held-out loss has to be above its lowest


def introduce(run: Run, folder: Path, origin: str, chosen: Values) -> None:
    config, corpus, ops, ranks = run.config, run.corpus, run.weights.ops, run.ranks
    model, optim, sequences = config.model, config.optim, step_tokens(config) // config.model.seq_len
    shape = [f"dim {model.dim}", f"{model.layers} layers", f"{model.heads} heads"]
    shape += [f"{model.mhc.streams} streams"] * (model.mhc.streams > 1)
    shape += [f"{model.mhc.loops} loops"] * (model.mhc.loops > 1)
    memory = estimate(ops, config, corpus.vocabulary.rows, ranks).total
    held_out = "none" if corpus.held_out is None else f"{len(corpus.held_out):,}"
    ranked = f", {ranks.count} ranks" * (ranks.count > 1)
    rows = {
        "Run": str(folder),
        "From": origin,
        "Device": f"{ops.device} ({ops.describe()}), {ops.precision}{ranked}; about {in_units(memory)} of memory",
        "Model": f"{table.count(model, corpus.vocabulary.rows):,} parameters; {', '.join(shape)}",
        "Data": f"{len(corpus.train):,} tokens, and {held_out} held out; a vocabulary of {corpus.vocabulary.size:,}",
        "Plan": f"{'about ' * (run.progress.minutes is not None)}{run.steps:,} steps of {sequences} x {model.seq_len} "
        f"tokens ({run.steps * sequences / run.batches.count:,.2f} epochs); {optim.name}, lr {optim.lr:g}",
        "Chosen": ", ".join(f"{name} {value}" for name, value in chosen.items()),
        "Exports": ", ".join(exportable(model, corpus.tokenizer)),
    }
    say_table(rows)
    for note in [*corpus.notes, *run.batches.notes]:
        say(note)
    if (ranks.count - 1) * run.optimize.rows >= sequences:
        say(f"A step of {sequences} sequences leaves some of the {ranks.count} ranks idle. Raise train.batch_size.")


def say_stopped(folder: Path, step: int, ranks: int) -> None:
    launcher = f"mpiexec -n {ranks} " * (ranks > 1)
    say(f"Stopped after step {step:,}, and saved. To go on:\n  {launcher}{command('train', '--resume', folder)}")


def conclude(folder: Path, progress: Progress, ops: Ops, question: list[int]) -> None:
    """Call this once the run is let go of: the sample's copy of the weights takes its place in memory."""
    from plait.model.decoder import Decoder
    from plait.model.generation import Generator

    gc.collect()
    say(f"Took {progress.step:,} steps in {tqdm.format_interval(progress.seconds)}. {outcome(read_metrics(folder))}")
    model = open_model(str(folder))
    tokens = int(clamp(SAMPLE_WORK / table.count(model.config.model, model.vocabulary.rows), *SAMPLE_TOKENS_RANGE))
    prompt, settings = question or [model.tokenizer.start], Sampling(tokens=tokens, seed=model.config.seed)
    decoder = Decoder(load_weights(model, ops), 1, len(prompt) + tokens)
    drawn = Generator(decoder, model.tokenizer, model.vocabulary, settings).stream(prompt)
    text = model.tokenizer.decode(question) + "".join(drawn)
    say("A sample:\n")
    with suppress(OSError):
        print(printable(text.strip()), flush=True)
    next_command = command("chat" if model.tokenizer.chat_template else "sample", folder)
    say(f"\nThe model and its curves are in {folder}. Next, try:\n  {next_command}")


def outcome(lines: Sequence[Line]) -> str:
    """The held-out loss at the end, and a remark if the model has begun to overfit."""
    scored = [line for line in lines if "val_loss" in line]
    if not scored:
        return "No data was held out, so there is no held-out loss."
    last, best = scored[-1], min(scored, key=lambda line: line["val_loss"])
    text = f"Held-out loss {last['val_loss']:.4f}, or {last['val_bits_per_byte']:.3f} bits per byte."
    if best["step"] == 0 < last["step"]:
        text += f"\nThat is no better than the {best['val_loss']:.4f} before training. Try a lower optim.lr."
    elif last["val_loss"] - best["val_loss"] > OVERFIT * abs(best["val_loss"]):
        text += (
            f"\nThe model has begun to overfit: that loss was lowest at step {best['step']:,} "
            f"({best['val_loss']:.4f}), which best.safetensors keeps.\n"
            "More data, more model.dropout, a smaller model or a shorter run would help."
        )
    return text
