"""RoPE, attention with segments, and the key/value cache."""

import numpy as np
import pytest

from plait.ops.interface import Heads, Layout
from tests import reference
from tests.ops.harness import sizes

every_shape = sizes(
    "batch, length, query, kv, size",
    [
        *[(5, 7, 3, 3, 2), (2, 17, 6, 2, 10), (2, 64, 2, 2, 64), (3, 65, 2, 1, 40)],
        *[(2, 100, 5, 1, 16), (1, 300, 2, 1, 48), (2, 257, 1, 1, 32), (1, 33, 2, 2, 128)],
    ],
    [(4, 1024, 6, 2, 64), (1, 2049, 4, 2, 128), (64, 256, 6, 6, 48), (3, 1001, 5, 1, 40)],
)


def positions(batch, length, past=0):
    return np.tile(np.arange(past, past + length), batch)


def tolerance(rig, length):
    """MLX's fused RoPE holds its angles in fp32, so at the large sizes their rounding outweighs all else."""
    return max(rig.tolerance, length * 2.0**-24) if rig.ops.device == "metal" and length > 512 else rig.tolerance


def random_qkv(rig, heads, tokens):
    return rig.normal((heads.query + 2 * heads.kv) * heads.size, tokens)


def embedded(rig, array, layout, places):
    """An operand made the way that decoding makes one, since with a cache its storage may depend on the layout."""
    tokens = np.arange(array.shape[1], dtype=np.int32).reshape(layout.batch, layout.length)
    return rig.ops.embed(rig.weight(array.T, trainable=False), rig.ops.input(tokens), places)


def check_rope(rig, layout, past=0):
    heads, places = layout.heads, rig.ops.places(layout)
    w = rig.matrix((heads.query + 2 * heads.kv) * heads.size, heads.query * heads.size)
    x = rig.rounded(rig.normal(heads.query * heads.size, layout.batch * layout.length))
    expected = reference.rope(rig.host(w) @ x, positions(layout.batch, layout.length, past), heads)
    rig.close(
        rig.ops.linear_rope(w, embedded(rig, x, layout, places), places),
        expected,
        tolerance=tolerance(rig, layout.length),
    )


@every_shape
def test_linear_rope(rig, batch, length, query, kv, size):
    check_rope(rig, Layout(batch, length, Heads(query, kv, size, 5000.0)))


@sizes("batch, length, past", [(1, 1, 0), (1, 1, 70), (3, 1, 9), (2, 5, 62), (1, 64, 3)])
def test_linear_rope_after_a_past(rig, ops, batch, length, past):
    check_rope(rig, Layout(batch, length, Heads(6, 2, 10, 1e4), past=ops.input(np.int32([past])), capacity=99), past)


@pytest.mark.parametrize("segments", [False, True], ids=["whole", "segments"])
@every_shape
def test_attention(rig, ops, batch, length, query, kv, size, segments):
    heads, turns = Heads(query, kv, size, 5000.0), positions(batch, length)
    starts = rig.starts(batch, length) if segments else np.zeros((batch, length), np.int32)
    places = ops.places(Layout(batch, length, heads, ops.input(starts) if segments else None))
    qkv, dy = rig.operand(random_qkv(rig, heads, len(turns))), rig.operand(rig.normal(query * size, len(turns)))
    y, saved = ops.attention(qkv, places, None)
    dproduct = ops.attention_backward(dy, qkv, y, saved, places)
    product = rig.exact(reference.rope(rig.host(qkv), -turns, heads))

    def formula(product):
        return reference.attention(reference.rope(product, turns, heads), starts, heads)

    rig.check(formula, [product], y, dy, [dproduct], tolerance(rig, length))


def test_attention_with_scores_that_would_overflow(rig, ops):
    """Powers of two keep the scores, multiples of 1,024, exact in either precision."""
    heads, starts = Heads(2, 1, 16, 1e4), rig.starts(2, 150)
    qkv = rig.operand(64 * np.sign(random_qkv(rig, heads, starts.size)))
    y, _ = ops.attention(qkv, ops.places(Layout(*starts.shape, heads, ops.input(starts))), None)
    rig.close(y, reference.attention(rig.host(qkv), starts, heads))


@pytest.mark.parametrize("chunks", [[1] * 5, [3, 1, 5, 2], [64, 1, 1, 64, 3], [255, 1, 1, 7]], ids=str)
@sizes("batch, query, kv, size", [(1, 6, 2, 10), (3, 2, 2, 2), (1, 2, 1, 64), (2, 3, 1, 40)], [(32, 12, 4, 64)])
def test_cache(rig, ops, batch, query, kv, size, chunks):
    """The second round writes over the first, whose keys must then be out of sight."""
    heads, length = Heads(query, kv, size, 1e4), sum(chunks)
    cache = ops.cache(batch, length, heads)
    for _ in range(2):
        qkv = rig.rounded(random_qkv(rig, heads, batch * length))
        expected = reference.attention(qkv.astype(np.float64), np.zeros((batch, length), int), heads)
        for past, count in zip(np.cumsum([0, *chunks[:-1]]), chunks, strict=True):
            columns = (np.arange(batch)[:, None] * length + np.arange(past, past + count)).ravel()
            layout = Layout(batch, count, heads, past=ops.input(np.int32([past])), capacity=length)
            places = ops.places(layout)
            y, _ = ops.attention(embedded(rig, qkv[:, columns], layout, places), places, cache)
            rig.close(y, expected[:, columns], f"{count} after {past}")
