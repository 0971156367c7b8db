"""Score a model on files, or on all of its run's held-out data."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.options import EvalOptions, model_parser
from plait.configs.schema import Config

if TYPE_CHECKING:
    import numpy as np

    from plait.data.batches import Batch
    from plait.data.splits import Split
    from plait.formats.checkpoint import Checkpoint
    from plait.training.scoring.evaluation import Scores

READING = ("data.documents", "data.text", "data.prompt", "data.completion", "data.encoding")
COLUMNS = ("id", "token", "log_probability", "likeliest_id", "likeliest")


def main(argv: list[str]) -> None:
    parser = model_parser("eval", __doc__, EvalOptions, more="[FILE ...] ")
    parser.add_argument("files", nargs="*", metavar="FILE", help="read as the run's data was, unless flags differ")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--per-token", action="store_true", help="list log-probabilities and the likeliest tokens")
    parser.add_keys({name: field for name, field in Config.fields().items() if name in READING})
    arguments = parser.parse_args(argv)
    reading = {name: arguments.values.pop(name) for name in READING if name in arguments.values}
    options = EvalOptions.build(arguments.values)

    from tqdm import tqdm

    from plait.data.batches import Batches
    from plait.formats.loading import open_model
    from plait.scripts.loading import load
    from plait.training.scoring.evaluation import Scorer, Totals

    checkpoint = open_model(arguments.model)
    split = read(checkpoint, arguments.files, reading)
    seq_len = min(options.seq_len or checkpoint.config.model.seq_len, len(split))
    batches = Batches(split, checkpoint.vocabulary, seq_len)
    say(batches.notes)
    scorer, totals = Scorer(load(checkpoint, options), checkpoint.vocabulary), Totals()
    size = max(scorer.ops.pass_tokens // seq_len, 1)
    rows: list[tuple[Any, ...]] = []
    count = math.ceil(len(batches.windows.all()) / size)
    started = time.perf_counter()
    for padded, padded_ids in tqdm(batches.evaluation(size), "scoring", count, leave=False, disable=None):
        batch, ids = trimmed(padded, padded_ids, scorer.ops.token_multiple)
        scores = scorer(batch)
        totals = totals.plus(Totals.of(batch, scores.log_probabilities, checkpoint.tokenizer.byte_counts[ids]))
        if arguments.per_token:
            rows += per_token(checkpoint, batch, ids, scores)
    if not totals.tokens:
        raise UserError("There is nothing to score: every record has weight 0.")
    if not math.isfinite(totals.loss):
        raise UserError(f"The loss is {totals.loss}: the weights are damaged, or the training diverged.")
    summary = {
        "loss": totals.loss,
        "perplexity": math.exp(min(totals.loss, math.log(sys.float_info.max))),
        "bits_per_byte": totals.bits_per_byte,
        "tokens": int(totals.tokens),
        "seconds": time.perf_counter() - started,
    }
    (print_json if arguments.json else print_table)(summary, rows)


def read(checkpoint: Checkpoint, files: list[str], reading: Values) -> Split:
    """The files, or else the run's held-out data."""
    from plait.data import corpus

    data = checkpoint.config.changed(reading).data
    if files:
        split, notes = corpus.read(data, files, checkpoint.tokenizer)
        say(notes)
        return split
    prepared = corpus.prepare(data, checkpoint.tokenizer, checkpoint.vocabulary) if data.path else None
    if prepared is None or prepared.held_out is None:
        raise UserError(f"{checkpoint.source} has no held-out data. Name a file to score: plait eval MODEL FILE")
    if prepared.fingerprint != checkpoint.progress.get("fingerprint"):
        say(["The data has changed since the run, so the model may have trained on what is now held out."])
    return prepared.held_out


def trimmed(batch: Batch, ids: np.ndarray, multiple: int) -> tuple[Batch, np.ndarray]:
    """Without the sequences and the positions that are only padding, which can be most of a last batch."""
    rows, columns = batch.weights.nonzero()
    if not len(rows):
        return batch, ids
    part = slice(rows.max() + 1), slice((columns.max() // multiple + 1) * multiple)
    arrays = {name: array[part].copy() for name, array in batch._asdict().items() if array is not None}
    return batch._replace(**arrays), ids[part]


def per_token(checkpoint: Checkpoint, batch: Batch, ids: np.ndarray, scores: Scores) -> Iterator[tuple[Any, ...]]:
    """COLUMNS for each counted target."""
    counted, pieces = batch.weights != 0, checkpoint.tokenizer.pieces

    def text(id: int) -> str:
        return pieces[id].decode(errors="backslashreplace") if id < len(pieces) else ""

    likeliest = checkpoint.vocabulary.first_ids[scores.likeliest[counted]]
    for id, log_p, best in zip(ids[counted], scores.log_probabilities[counted], likeliest, strict=True):
        yield int(id), text(id), float(log_p), int(best), text(best)


def print_json(summary: Values, rows: list[tuple[Any, ...]]) -> None:
    print(json.dumps(summary | ({"per_token": [dict(zip(COLUMNS, row, strict=True)) for row in rows]} if rows else {})))


def print_table(summary: Values, rows: list[tuple[Any, ...]]) -> None:
    if rows:
        print(*COLUMNS, sep="\t")
    for id, token, log_p, best_id, best in rows:
        print(f"{id}\t{token!r}\t{log_p:.6f}\t{best_id}\t{best!r}")
    line = "loss {loss:.4f}, perplexity {perplexity:,.2f}, {bits_per_byte:.4f} bits per byte, over {tokens:,} tokens"
    print(line.format_map(summary))


def say(notes: list[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)
