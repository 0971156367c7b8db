"""Which part of the data is held out. The choice depends on neither the seed nor the tokenizer.

The choice is an array of *cuts*: for each document, how many of its characters are trained on. Copies of a document
form a *group*, which is chosen as one.
"""

import random
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from plait.data.pieces import Piece

WHOLE = np.iinfo(np.int64).max  # the cut of a document that is all trained on
MANY, LARGEST_SHARE = 20, 0.25  # with fewer files of plain text, or a larger one, the end is held out
NEAR = 1.3  # the factor by which the held-out share may miss
SHORT = 200  # characters; documents this short are not cut in two
LINE = 32  # characters; shorter lines recur by chance


def choose(documents: np.ndarray, fraction: float, examples: bool, units: bool) -> tuple[np.ndarray, list[str]]:
    """The cuts, and notes for the user. `examples` cannot be cut, and `units` (lines, records) had better not be."""
    sizes, notes = documents["size"].view(np.int64), []
    group, weights = _groups(documents["prompt"], sizes)
    if examples and weights.min() > max(2 * fraction, 1 / 3) * sizes.sum():
        by_text = _groups(documents["whole"], sizes)
        if len(by_text[1]) > 2 * len(weights) or len(weights) == 1 < len(by_text[1]):
            group, weights = by_text
            notes.append("The records have too few different prompts to hold any out, so only their answers differ.")
    if len(weights) < len(sizes):
        copies = len(sizes) - len(weights)
        notes.append(f"{copies:,} of {len(sizes):,} documents repeat another or its prompt, and stay on its side.")

    whole = examples or (units and len(sizes) > 1 and sizes.max() < SHORT)
    many = len(weights) >= MANY and weights.max() <= LARGEST_SHARE * sizes.sum()
    if whole and len(weights) == 1:
        return np.full(len(sizes), WHOLE), ["Nothing is held out, as there is only one distinct document."]
    if whole or many or (units and len(weights) > 1):
        held = _at_random(weights, fraction)
        if whole or _is_near(weights[held].sum(), fraction * weights.sum()):
            return np.where(held, 0, WHOLE)[group], notes
    return _at_the_end(sizes, group, weights, fraction), notes


def apply(pieces: Iterable[Piece], cuts: np.ndarray) -> Iterator[tuple[Piece, bool]]:
    """Each piece, and whether it is held out. The piece at a cut becomes two."""
    following = chain.from_iterable(cuts[first : first + 4096].tolist() for first in range(0, len(cuts), 4096))
    left, begun, any_held = 0, False, False  # whether this document, and whether any, has reached the held-out side
    for piece in pieces:
        if not piece.continued:
            left, begun = next(following, WHOLE), False
        if 0 < left < len(piece.text):
            yield Piece(piece.text[:left], piece.continued), False
            piece, left = Piece(piece.text[left:], True, piece.closed), 0
        if left > 0:
            yield piece, False
        else:
            yield piece._replace(continued=False) if piece.continued and any_held and not begun else piece, True
            begun = any_held = True
        left -= len(piece.text)


def training_share(total: int, fraction: float) -> int:
    return int(total * (1 - fraction))


def repeated_documents(train: np.ndarray, held_out: np.ndarray) -> list[str]:
    """A note, if the held-out files overlap the training files."""
    same, asked = (int(np.isin(held_out[key], train[key]).sum()) for key in ("whole", "prompt"))
    if not asked:
        return []
    prompts = f", and {asked - same:,} more have their prompt there" if asked > same else ""
    return [
        f"Overlap: {same:,} of the {len(held_out):,} held-out documents are also in the training data{prompts}. "
        "The held-out loss will look better than it is."
    ]


def repeated_lines(pieces: Iterable[tuple[Piece, bool]]) -> list[str]:
    """The same for long texts, which are compared line by line."""
    lines: tuple[set[int], set[int]] = set(), set()
    for piece, held in pieces:
        lines[held].update(hash(line) for line in piece.text.split("\n") if len(line) >= LINE)
    share = len(lines[0] & lines[1]) / max(len(lines[1]), 1)
    note = f"Overlap: {share:.0%} of the held-out lines are also in the training data."
    return [f"{note} The held-out loss will look better than it is."] if share >= 0.05 else []


def _groups(keys: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each document's group, numbered in order of appearance, and each group's characters."""
    order = keys.argsort(kind="stable").astype(np.int32)
    ordered = keys[order]
    new = np.append(True, ordered[1:] != ordered[:-1])
    del ordered
    is_first = np.zeros(len(keys), bool)
    is_first[order[new]] = True
    group = np.empty(len(keys), np.int32)
    group[order] = (is_first.cumsum(dtype=np.int32) - 1)[order[new]][new.cumsum(dtype=np.int32) - 1]
    return group, np.bincount(group, sizes).astype(np.int64)


def _is_near(size: int, target: float) -> bool:
    return target / NEAR <= size <= target * NEAR


def _at_random(weights: np.ndarray, fraction: float) -> np.ndarray:
    """Whether each group is held out: one from each of equal stretches, so that a sorted file is sampled throughout.

    If unequal sizes make that too much or too little, those that fit are kept, and others fill up.
    """
    groups, target = len(weights), fraction * weights.sum()
    count = min(max(round(groups * fraction), 1), groups - 1)
    draw = random.Random(0).random  # the one method whose draws Python never changes
    edges = ((i * groups // count, (i + 1) * groups // count) for i in range(count))
    chosen = np.fromiter((first + int(draw() * (end - first)) for first, end in edges), np.int64)
    if not _is_near(drawn := weights[chosen].sum(), target):
        shuffled = np.random.RandomState(0).permutation(groups)
        first = np.isin(shuffled, chosen)
        fitting: list[int] = []
        total = 0
        for number in chain(shuffled[first], shuffled[~first]):
            if total >= target or len(fitting) == groups - 1:
                break
            if total + weights[number] <= 1.1 * target:
                fitting.append(number)
                total += weights[number]
        smallest = weights.argmin()
        other, total = (fitting, total) if fitting else ([smallest], weights[smallest])
        shares = np.array([total, drawn, target]) / weights.sum()
        odds = np.log((shares + 1e-9) / (1 - shares + 1e-9))  # by which 99% is further from 10% than 0.5% is
        if NEAR * abs(odds[0] - odds[2]) < abs(odds[1] - odds[2]):
            chosen = np.array(other)
    held = np.zeros(groups, bool)
    held[chosen] = True
    return held


def _at_the_end(sizes: np.ndarray, group: np.ndarray, weights: np.ndarray, fraction: float) -> np.ndarray:
    """The copies of the document at the boundary are all cut at the same place."""
    left = (training_share(int(weights.sum()), fraction) - (weights.cumsum() - weights))[group]
    copies = np.bincount(group)[group]
    return np.where(left <= 0, 0, np.where(left > weights[group], WHOLE, left // copies))
