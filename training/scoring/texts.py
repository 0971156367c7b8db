"""Scoring whole files, or all of a run's held-out data: the work of `plait eval`."""

import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plait.configs.errors import UserError
from plait.configs.schema import DataConfig
from plait.configs.terminal import is_watched, say
from plait.data import corpus as corpora
from plait.data.batches import Batch, Batches
from plait.data.splits import Records, Split
from plait.data.tokenizer import Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.model.parameters import Parameters
from plait.training.hardware.ranks import Ranks
from plait.training.planning.tuning import BETA
from plait.training.recording.folder import read_files
from plait.training.recording.progress import Bar
from plait.training.scoring.answers import answer, exact_match
from plait.training.scoring.evaluation import Scorer, Scores, Totals
from plait.training.scoring.reference import reference_of
from plait.training.update.preferences import Tally

PACKED_WINDOW = 512  # at least, since short records fill a longer window better


def score(
    checkpoint: Checkpoint,
    weights: Parameters,
    files: list[str],
    data: DataConfig,
    seq_len: int | None,
    listed: bool,
    generate: bool,
) -> dict[str, Any]:
    """The figures of `plait eval --json`, if `listed` those of each token, and if `generate` the answers."""
    split, tokenizer, notes = corpora.read(data, files, checkpoint.tokenizer) if files else held_out(checkpoint, data)
    records = split if isinstance(split, Records) else None
    questions = list(records.questions()) if generate and records else []
    if generate and not questions:
        raise UserError(
            "--generate needs records with a prompt and a good answer, and these have none. "
            "For fields with other names, give --data.prompt and --data.completion."
        )
    window = min(seq_len or default_window(checkpoint, split, own=not files), len(split))
    batches = Batches(split, checkpoint.vocabulary, window)
    for note in [*notes, *batches.notes]:
        say(note)
    scorer, totals = Scorer(weights, checkpoint.vocabulary), Totals()
    beta, agreed = checkpoint.config.train.preference_beta or BETA, dict[int, int]()
    tally = Tally(records, reference_of(checkpoint, weights), beta) if records and records.has_bad_answers else None
    size = max(weights.ops.pass_tokens // window, 1)
    count, tokens = math.ceil(len(batches.windows.all()) / size), list[dict[str, Any]]()
    started = time.perf_counter()
    for padded, padded_ids in Bar(batches.evaluation(size), "scoring", count, leave=False, disable=not is_watched()):
        batch, ids = trimmed(padded, padded_ids, weights.ops.token_multiple)
        scores = scorer(batch)
        totals = totals.plus(Totals.of(batch, scores.log_probabilities, checkpoint.tokenizer.byte_counts[ids]))
        tokens += per_token(checkpoint, batch, ids, scores) if listed else ()
        agreed.update(agreements(batch, checkpoint.vocabulary.first_ids[scores.likeliest] == ids) if generate else ())
        if tally:
            tally.add(batch, scores.log_probabilities)
    if not (totals.tokens or tally):
        raise UserError("There is nothing to score: every record has weight 0.")
    if not math.isfinite(totals.loss):
        raise UserError(f"The loss is {totals.loss}: the weights are damaged, or the training diverged.")
    found: dict[str, Any] = {
        "loss": totals.loss,
        "perplexity": math.exp(min(totals.loss, math.log(sys.float_info.max))),
        "bits_per_byte": totals.bits_per_byte,
        "tokens": int(totals.tokens),
    }
    found |= tally.figures(Ranks()) if tally else {}
    if questions:
        known = [agreed.get(question.record, 0) for question in questions]
        answers = answer(weights, tokenizer, checkpoint.vocabulary, questions, known)
        found |= {"exact_match": exact_match(answers), "answers": [each._asdict() for each in answers]}
    return found | {"seconds": time.perf_counter() - started} | ({"per_token": tokens} if listed else {})


def agreements(batch: Batch, is_likeliest: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each record, and how far into its last answer greedy decoding would go. So far it need not be decoded."""
    assert batch.records is not None
    for record in np.unique(batch.records[batch.weights > 0]).tolist():
        inside = batch.records == record
        first = np.flatnonzero(batch.weights[inside] == 0).max(initial=-1) + 1
        yield record, int(np.append(is_likeliest[inside][first:], False).argmin())


def held_out(checkpoint: Checkpoint, data: DataConfig) -> tuple[Split, Tokenizer, list[str]]:
    """A run's own, its tokenizer, and notes for the user."""
    corpus, notes, file = None, [], Path(checkpoint.source)
    if data.path:
        known, fingerprint = (checkpoint.tokenizer, checkpoint.vocabulary), checkpoint.progress.get("fingerprint", "")
        try:
            corpus = corpora.reopen(data, *known, fingerprint, read_files(file.parent), file.stat().st_mtime)
        except corpora.DataChanged:
            corpus = corpora.prepare(data, *known)
        if corpus.fingerprint != fingerprint:
            notes = ["The data or its split has changed since the run, so the model may have trained on some of this."]
    if corpus is None or corpus.held_out is None:
        raise UserError(f"{checkpoint.source} has no held-out data. Name a file to score: plait eval MODEL FILE")
    return corpus.held_out, checkpoint.tokenizer, notes


def default_window(checkpoint: Checkpoint, split: Split, own: bool) -> int:
    """The model's context, but a run's `own` held-out data is cut as training cut it."""
    model = checkpoint.config.model
    if own:
        return model.seq_len
    if isinstance(split, Records):  # they do not see each other, so a window need only hold one, or a pair
        return min(model.context, max(2 * int(split.lengths.max()), PACKED_WINDOW))
    return model.context


def trimmed(batch: Batch, ids: np.ndarray, multiple: int) -> tuple[Batch, np.ndarray]:
    """Without the sequences and the positions that are only padding, which can be most of a last batch."""
    rows, columns = batch.weights.nonzero()
    if not len(rows):
        return batch, ids
    part = slice(rows.max() + 1), slice((columns.max() // multiple + 1) * multiple)
    return batch.part(part), ids[part]


def per_token(checkpoint: Checkpoint, batch: Batch, ids: np.ndarray, scores: Scores) -> Iterator[dict[str, Any]]:
    counted, pieces = batch.weights != 0, checkpoint.tokenizer.pieces

    def text(id: int) -> str:
        return pieces[id].decode(errors="backslashreplace") if id < len(pieces) else ""

    likeliest = checkpoint.vocabulary.first_ids[scores.likeliest[counted]].tolist()
    for id, log_p, best in zip(
        ids[counted].tolist(), scores.log_probabilities[counted].tolist(), likeliest, strict=True
    ):
        yield {"id": id, "token": text(id), "log_probability": log_p, "likeliest_id": best, "likeliest": text(best)}
