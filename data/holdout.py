"""Which part of the data is held out. The choice depends on neither the seed nor the tokenizer."""

import random
from collections.abc import Iterable, Iterator

from plait.data.documents import Piece


def at_the_end(pieces: Iterable[Piece], characters: int, fraction: float) -> Iterator[tuple[Piece, bool]]:
    """Each piece, and whether it is held out. The piece at the boundary becomes two."""
    left = training_share(characters, fraction)
    for piece in pieces:
        if 0 < left < len(piece.text):
            yield Piece(piece.text[:left], piece.continued), False
            yield Piece(piece.text[left:], True, piece.closed), True
        else:
            yield piece, left <= 0
        left -= len(piece.text)


def at_random(pieces: Iterable[Piece], documents: int, fraction: float) -> Iterator[tuple[Piece, bool]]:
    """Whole documents: one from each of equal stretches, so that a sorted file is sampled from end to end."""
    count = min(max(round(documents * fraction), 1), documents - 1)
    draw = random.Random(0).random  # the one method whose draws Python never changes
    edges = ((i * documents // count, (i + 1) * documents // count) for i in range(count))
    chosen = (first + int(draw() * (end - first)) for first, end in edges)
    number, held = -1, next(chosen, documents)
    for piece in pieces:
        number += not piece.continued
        if number > held:
            held = next(chosen, documents)
        yield piece, number == held


def training_share(total: int, fraction: float) -> int:
    return int(total * (1 - fraction))
