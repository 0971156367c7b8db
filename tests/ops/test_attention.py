"""RoPE, attention with segments, and the key/value cache."""

import numpy as np
import pytest

from plait.ops.types import Layout, Product
from tests import reference
from tests.ops.harness import heads_of, sizes

every_shape = sizes(
    "batch, length, query, kv, size",
    [
        *[(5, 7, 3, 3, 2), (2, 17, 6, 2, 10), (2, 64, 2, 2, 64), (3, 65, 2, 1, 40)],
        *[(2, 100, 5, 1, 16), (1, 300, 2, 1, 48), (2, 257, 1, 1, 32), (1, 33, 2, 2, 128)],
    ],
    [(4, 1024, 6, 2, 64), (1, 2049, 4, 2, 128), (64, 256, 6, 6, 48), (3, 1001, 5, 1, 40)],
)


def positions(batch, length, past=0):
    return (np.zeros(batch, int)[:, None] + np.reshape(past, (-1, 1)) + np.arange(length)).ravel()


def tolerance(rig, length):
    """MLX's fused RoPE holds its angles in fp32, so at the large sizes their rounding outweighs all else."""
    return max(rig.tolerance, length * 2.0**-24) if rig.ops.device == "metal" and length > 512 else rig.tolerance


def random_qkv(rig, heads, tokens):
    return rig.normal((heads.query + 2 * heads.kv) * heads.size, tokens)


def embedded(rig, array, layout):
    """An operand made the way that decoding makes one, since with a cache its storage may depend on the layout."""
    tokens = np.arange(array.shape[1], dtype=np.int32).reshape(layout.batch, layout.length)
    return rig.ops.embed(rig.weight(array.T, trainable=False), rig.ops.input(tokens), layout)


def check_rope(rig, ops, layout, heads, past=0):
    w = rig.matrix((heads.query + 2 * heads.kv) * heads.size, heads.query * heads.size)
    x = rig.rounded(rig.normal(heads.query * heads.size, layout.batch * layout.length))
    expected = reference.rope(rig.host(w) @ x, positions(layout.batch, layout.length, past), heads)
    found = ops.multiply_rotate(Product(w, embedded(rig, x, layout)), ops.positions(layout, heads))
    rig.close(found, expected, tolerance=tolerance(rig, layout.length))


@every_shape
def test_rope(rig, either, batch, length, query, kv, size):
    check_rope(rig, either, Layout(batch, length), heads_of(query, kv, size, 5000.0))


@sizes("batch, length, past", [(1, 1, 0), (1, 1, 70), (3, 1, 9), (2, 5, 62), (1, 64, 3), (20, 1, 5)])
def test_rope_after_each_sequences_own_past(rig, either, batch, length, past):
    pasts = past + np.arange(batch, dtype=np.int32)
    check_rope(rig, either, Layout(batch, length, past=rig.ops.input(pasts), capacity=99), heads_of(6, 2, 10), pasts)


@pytest.mark.parametrize("segments, window", [(False, None), (True, None), (False, 70), (True, 5)], ids=str)
@every_shape
def test_attention(rig, ops, batch, length, query, kv, size, segments, window):
    heads, turns = heads_of(query, kv, size, 5000.0, window and 0.7 * size**-0.5, window), positions(batch, length)
    starts = rig.starts(batch, length) if segments else np.zeros((batch, length), np.int32)
    where = ops.positions(Layout(batch, length, ops.input(starts) if segments else None), heads)
    qkv, dy = rig.operand(random_qkv(rig, heads, len(turns))), rig.operand(rig.normal(query * size, len(turns)))
    y, saved = ops.attention(qkv, where, None)
    dproduct = ops.attention_backward(dy, qkv, y, saved, where)
    product = rig.fp32(reference.rope(rig.host(qkv), -turns, heads))

    def formula(product):
        return reference.attention(reference.rope(product, turns, heads), starts, heads)

    rig.check(formula, [product], y, dy, [dproduct], tolerance(rig, length))


def test_attention_with_scores_that_would_overflow(rig, ops):
    """Powers of two keep the scores, multiples of 1,024, exact in either precision."""
    heads, starts = heads_of(2, 1, 16, 1e4), rig.starts(2, 150)
    qkv = rig.operand(64 * np.sign(random_qkv(rig, heads, starts.size)))
    y, _ = ops.attention(qkv, ops.positions(Layout(*starts.shape, ops.input(starts)), heads), None)
    rig.close(y, reference.attention(rig.host(qkv), starts, heads))


@pytest.mark.parametrize("chunks", [[1] * 5, [3, 1, 5, 2], [64, 1, 1, 64, 3], [255, 1, 1, 7]], ids=str)
@sizes("batch, query, kv, size", [(1, 6, 2, 10), (3, 2, 2, 2), (1, 2, 1, 64), (2, 3, 1, 40)], [(32, 12, 4, 64)])
def test_cache(rig, ops, batch, query, kv, size, chunks):
    """The second round writes over the first, whose keys must then be out of sight."""
    heads, length = heads_of(query, kv, size, window=40 if batch == 3 else None), sum(chunks)
    cache = ops.cache(batch, length, heads)
    for _ in range(2):
        qkv = rig.rounded(random_qkv(rig, heads, batch * length))
        expected = reference.attention(qkv.astype(np.float64), np.zeros((batch, length), int), heads)
        for past, count in zip(np.cumsum([0, *chunks[:-1]]), chunks, strict=True):
            columns = (np.arange(batch)[:, None] * length + np.arange(past, past + count)).ravel()
            layout = Layout(batch, count, past=ops.input(np.int32([past] * batch)), capacity=length)
            y, _ = ops.attention(embedded(rig, qkv[:, columns], layout), ops.positions(layout, heads), cache)
            rig.close(y, expected[:, columns], f"{count} after {past}")
