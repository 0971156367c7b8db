"""A run's first and last words: what will run, and what came of it."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from plait.configs.keys import Values
from plait.configs.terminal import say
from plait.formats.export import exportable
from plait.model import table
from plait.training.planning.budget import step_tokens
from plait.training.planning.memory import estimate, in_units
from plait.training.recording.folder import Line, lowest, read_metrics
from plait.training.run import Run
from plait.training.scoring.validator import Validator

OVERFIT = 0.01  # the share by which the held-out loss has to be above its lowest


def introduce(run: Run, validator: Validator, folder: Path) -> None:
    config, corpus, ops, ranks = run.config, run.corpus, run.weights.ops, run.ranks
    model, optim, sequences = config.model, config.optim, step_tokens(config) // config.model.seq_len
    shape = [f"dim {model.dim}", f"{model.layers} layers", f"{model.heads} heads"]
    shape += [f"{model.mhc.streams} streams"] * (model.mhc.streams > 1)
    shape += [f"{model.mhc.loops} loops"] * (model.mhc.loops > 1) + [f"a context of {model.context:,}"]
    memory = estimate(ops, config, corpus.vocabulary.rows, ranks, run.weights.storage).total
    ranked = f", {ranks.count} ranks" * (ranks.count > 1)
    epochs = run.steps * sequences * (1 - config.train.rehearsal) / run.batches.count
    rows = {
        "Run": str(folder),
        "From": run.origin,
        "Device": f"{ops.device} ({ops.describe()}), {ops.precision}{ranked}; about {in_units(memory)} of memory",
        "Model": f"{table.count(model, corpus.vocabulary.rows):,} parameters; {', '.join(shape)}",
        "Tunes": what_trains(run) if config.init else "",
        "Data": f"{len(corpus.train):,} tokens, and {held_out(validator)}; a vocabulary of {corpus.vocabulary.size:,}",
        "Plan": f"{'about ' * (run.progress.minutes is not None)}{run.steps:,} steps of {sequences} x {model.seq_len} "
        f"tokens ({epochs:,.2f} epochs); {optim.name}, lr {optim.lr:g}",
        "Chosen": listed(run.chosen),
        "Exports": ", ".join(exportable(model, corpus.tokenizer)) or "none",
    }
    say("\n".join(f"{name:<9}{text}" for name, text in rows.items() if text))
    for note in [
        *corpus.notes,
        *run.batches.notes,
        *(validator.held_out.notes if validator.held_out else []),
        *run.remarks,
    ]:
        say(note)
    if (ranks.count - 1) * run.optimize.rows >= sequences:
        say(f"A step of {sequences} sequences leaves some of the {ranks.count} ranks idle. Raise train.batch_size.")


def what_trains(run: Run) -> str:
    if not (rank := run.config.lora.rank):
        return "every weight"
    size = sum(each.size for each in run.weights.table.values() if each.trains)
    routers = " and the routers" * (run.config.model.mhc.streams > 1)
    return f"LoRA adapters of rank {rank}{routers}, {size:,} parameters; the rest is frozen"


def held_out(validator: Validator) -> str:
    """Only the tokens that the loss counts."""
    if not (validator.held_out and validator.scored):
        return "none held out"
    whole = validator.held_out.counted
    return f"{whole:,} held out" + f", of which training scores {validator.scored:,}" * (validator.scored < whole)


def saving_memory(savings: Values) -> list[str]:
    return [f"To fit the memory, plait set {listed(savings)}. The steps are the same, only slower."] * bool(savings)


def listed(keys: Values) -> str:
    words = {name: value if isinstance(value, tuple) else [value] for name, value in keys.items()}
    return ", ".join(" ".join(map(str, [name, *value])).lower() for name, value in words.items())


def command(*words: str | Path) -> str:
    """A plait command, as it can be typed where this one was."""
    program = sys.argv[0] if Path(sys.argv[0]).stem == "plait" and not shutil.which("plait") else "plait"
    return shlex.join(word.as_posix() if isinstance(word, Path) else word for word in (Path(program), *words))


def say_stopped(step: int, way_on: str) -> None:
    say(f"Stopped after step {step:,}, and saved. To go on:\n  {way_on}")


def say_finished(folder: Path, run: Run) -> None:
    took = f"Took {run.progress.step:,} steps in {tqdm.format_interval(run.progress.seconds)}."
    say(f"{took} {outcome(read_metrics(folder))}\n{run.afterword}".strip())


def outcome(lines: Sequence[Line]) -> str:
    """The held-out loss at the end, and a remark if the model has begun to overfit."""
    scored = [line for line in lines if "val_loss" in line]
    if not scored:
        return "No data was held out, so there is no held-out loss."
    first, last, best = scored[0], scored[-1], lowest(scored) or scored[0]
    text = f"Held-out loss {last['val_loss']:.4f}, or {last['val_bits_per_byte']:.3f} bits per byte."
    if "val_preference_accuracy" in last:
        text += (
            f"\nOf the held-out bad answers, {last['val_preference_accuracy']:.0%} have lost ground to the good ones."
        )
    if first["step"] == 0 < last["step"] and first["val_loss"] <= best["val_loss"]:
        text += f"\nThat is no better than the {first['val_loss']:.4f} before training. Try a lower optim.lr."
    elif last["val_loss"] - best["val_loss"] > OVERFIT * abs(best["val_loss"]):
        text += (
            f"\nThe model has begun to overfit: that loss was lowest at step {best['step']:,} "
            f"({best['val_loss']:.4f}), which best.safetensors keeps.\n"
            "More data, more model.dropout, a smaller model or a shorter run would help."
        )
    return text
