"""What `plait train --preview` prints."""

from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np

from plait.configs.terminal import printable
from plait.data.batches import Batches
from plait.data.corpus import Corpus
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary

EXAMPLES = 4


def preview(corpus: Corpus, seq_len: int) -> str:
    """A few examples, decoded from real batches."""
    batches = Batches(corpus.train, Vocabulary.full(corpus.vocabulary.size), seq_len)
    held_out = Batches(corpus.held_out, corpus.vocabulary, seq_len, held_out=True).notes if corpus.held_out else []
    shown = [*batches.notes, *held_out, "The loss counts the tokens inside [[ ]]."]
    for number, (ids, weights) in enumerate(islice(_examples(batches), EXAMPLES), 1):
        counted = weights[weights != 0]
        weight = f" with weight {counted[0]:g}" if counted[0] != 1 else ""
        title = f"--- Example {number}: {len(ids):,} tokens, {len(counted):,} counted{weight}"
        shown.append(f"{title}\n{_marked(corpus.tokenizer, ids, weights)}")
    return "\n\n".join(shown)


def _examples(batches: Batches) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids and weights of each record or window, up to its last counted token."""
    for batch, _ in batches.evaluation(size=1, limit=EXAMPLES):
        starts = np.zeros(batches.seq_len, int) if batch.starts is None else batch.starts[0]
        for first in np.unique(starts[batch.weights[0] != 0]):
            end = np.flatnonzero((starts == first) & (batch.weights[0] != 0))[-1] + 1
            yield (
                np.append(batch.tokens[0, first], batch.targets[0, first:end]),
                np.append(0, batch.weights[0, first:end]),
            )


def _marked(tokenizer: Tokenizer, ids: np.ndarray, weights: np.ndarray) -> str:
    decode, text = tokenizer.decoder(), ""
    for counted, run in groupby(zip(ids.tolist(), weights != 0, strict=True), key=lambda pair: pair[1]):
        words = "".join(decode(id) for id, _ in run)
        text += f"[[{words}]]" if counted else words
    return printable(text)
