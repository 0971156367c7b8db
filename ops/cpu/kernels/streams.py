"""mHC. A panel's n streams lie one after another, D channels each, and one task is one panel."""

from plait.ops.cpu.functions import exp, log, maximum, rsqrt, sigmoid
from plait.ops.cpu.kernels.residual import AHEAD, Residual, norm_factors, normalise
from plait.ops.cpu.language import In, Out, Own, Pointer, Vec, helper
from plait.ops.cpu.matrices import product
from plait.ops.cpu.tensors import Scratch, Tensor, matrix
from plait.ops.cpu.vector import at, lane_sum, lanes, prefetch, splat
from plait.ops.cpu.weights import Weight
from plait.ops.types import ROUTER_EPS, Dropout, Router, Routing


@helper
def blend(streams: Pointer, dim: int, factors: Pointer, stride: int, c: int) -> Vec:
    """Channel c of Σ factor_s·stream_s."""
    total = factors[0] * streams[c]
    for channel in range(c + dim, len(streams), dim):
        factors += stride
        total += factors[0] * streams[channel]
    return total


@helper
def line(n: int, turn: int, index: int) -> range:
    """Where row `index` of an n×n matrix lies or, on odd turns, that column."""
    return range(index, n * n, n) if turn % 2 else range(index * n, index * n + n, 1)


@helper
def sinkhorn(history: Pointer, logits: Pointer, n: int, iters: int) -> None:
    """The matrix after each of 2·iters turns, one after another. The logits are overwritten.

    The first round works on logs. After it no row or column is tiny, and plain division does the same.
    """
    for turn in range(2 * iters):
        before, after = history + (turn - 1) * n * n, history + turn * n * n
        for index in range(n):
            total = splat(logits, 0.0)
            if turn < 2:
                largest = splat(logits, -3e38)
                for i in line(n, turn, index):
                    largest = maximum(largest, logits[i])
                for i in line(n, turn, index):
                    after[i] = exp(logits[i] - largest)
                    total += after[i]
                log_total, before = log(total), after
                for i in line(n, turn, index):
                    logits[i] = logits[i] - largest - log_total
            else:
                for i in line(n, turn, index):
                    total += before[i]
            share = 1 / total
            for i in line(n, turn, index):
                after[i] = before[i] * share


@helper
def sinkhorn_backward(d: Pointer, history: Pointer, n: int, iters: int) -> None:
    """The mix's gradient becomes its logits'. Each turn is a log-softmax, which gives d - softmax·Σd."""
    for i in range(n * n):
        d[i] *= history[(2 * iters - 1) * n * n + i]
    for turn in range(2 * iters - 1, -1, -1):
        for index in range(n):
            total = splat(d, 0.0)
            for i in line(n, turn, index):
                total += d[i]
            for i in line(n, turn, index):
                d[i] -= history[turn * n * n + i] * total


@helper
def sublayer_input(u: Pointer, streams: Pointer, pre: Pointer, scale: float) -> Vec:
    """Fills u, and returns its sum of squares."""
    squares = splat(u, 0.0)
    for c in range(len(u)):
        value = scale * blend(streams, len(u), pre, 1, c)
        u[c] = value
        squares += value * value
    return squares


def route(
    task: int, streams: In, w: In, bias: In, gain: In, normed: Out, coefficients: Out, saved: Out,
    z: Own, history: Own, u: Own, n: int, iters: int, scale: float, eps: float,
) -> None:  # fmt: skip
    """Saves the logits without their bias, and then the streams' inverse RMS."""
    streams, coefficients, saved = at(streams, task), at(coefficients, task), at(saved, task)
    squares = splat(z, 0.0)
    for c in range(len(streams)):
        prefetch(streams, c + AHEAD)
        squares += streams[c] * streams[c]
    r = rsqrt(squares / len(streams) + ROUTER_EPS)
    product(z, w, streams, len(z), lanes(z), len(streams), False)
    saved[len(z)] = r
    for i in range(len(z)):
        saved[i] = z[i] * r
        z[i] = saved[i] + bias[i]
    for i in range(2 * n):
        coefficients[i] = sigmoid(z[i]) * (1 if i < n else 2)
    sinkhorn(history, z + 2 * n, n, iters)
    for i in range(n * n):
        coefficients[2 * n + i] = history[(2 * iters - 1) * n * n + i]
    normalise(at(normed, task), u, sublayer_input(u, streams, coefficients, scale), gain, eps)


def route_backward(
    task: int, dnormed: In, dcoefficients: In, dmerged: Out, streams: In, coefficients: In, saved: In,
    w: In, bias: In, gain: In, dw: Out, dbias: Out, dgain: Out,
    dz: Own, history: Own, u: Own, mixed: Own, n: int, iters: int, scale: float, eps: float,
) -> None:  # fmt: skip
    """dmerged is overwritten with the streams' gradient. dw, dbias and dgain have a row for each panel."""
    dnormed, dmerged, streams = at(dnormed, task), at(dmerged, task), at(streams, task)
    coefficients, saved, dim, count = at(coefficients, task), at(saved, task), len(u), len(dz)
    for i in range(count):
        dz[i] = saved[i] + bias[i]
    sinkhorn(history, dz + 2 * n, n, iters)
    for i in range(count):
        dz[i] = at(dcoefficients, task)[i]

    # Through the sublayer's norm; u becomes the gradient of Σ pre·r
    sublayer_input(u, streams, coefficients, scale)
    r, along = norm_factors(dnormed, u, gain, eps)
    for c in range(dim):
        at(dgain, task)[c] = lane_sum(dnormed[c] * u[c] * r)
        u[c] = scale * r * (gain[c] * dnormed[c] - u[c] * along)
    for s in range(n):
        dz[s] = inner(u, streams + s * dim, dim)

    # Through the sigmoids and the iteration, to the gradient of w·x
    for i in range(2 * n):
        dz[i] *= coefficients[i] * (1 - coefficients[i] * (1.0 if i < n else 0.5))
    sinkhorn_backward(dz + 2 * n, history, n, iters)
    shrink, r = splat(u, 0.0), saved[count]
    for i in range(count):
        at(dbias, task)[i] = lane_sum(dz[i])
        shrink += dz[i] * saved[i] * (r * r / len(streams))
        dz[i] *= r

    for c in range(dim):
        for s in range(n):
            prefetch(dmerged, s * dim + c + AHEAD)
            mixed[s] = blend(dmerged, dim, coefficients + (2 * n + s), n, c)
        for s in range(n):
            channel = s * dim + c
            x = streams[channel]
            total = mixed[s] + coefficients[s] * u[c] - shrink * x
            for i in range(count):
                total += at(w, i)[channel] * dz[i]
                at(dw, task)[i * len(w) + channel] = lane_sum(dz[i] * x)
            dmerged[channel] = total


@helper
def inner(x: Pointer, y: Pointer, channels: int) -> Vec:
    total = splat(x, 0.0)
    for c in range(channels):
        prefetch(y, c + AHEAD)
        total += x[c] * y[c]
    return total


def merge(task: int, streams: In, y: In, scale: float, coefficients: In, merged: Out, n: int) -> None:
    streams, y, coefficients, merged = at(streams, task), at(y, task), at(coefficients, task), at(merged, task)
    for c in range(len(y)):
        for s in range(n):
            prefetch(streams, s * len(y) + c + AHEAD)
            prefetch(merged, s * len(y) + c + AHEAD)
            kept = blend(streams, len(y), coefficients + (2 + s) * n, 1, c)
            merged[s * len(y) + c] = kept + coefficients[n + s] * (scale * y[c])


def merge_backward(
    task: int, dmerged: In, streams: In, y: In, scale: float, coefficients: In, dy: Out, d: Out, n: int
) -> None:
    dmerged, streams, y, dy, d = at(dmerged, task), at(streams, task), at(y, task), at(dy, task), at(d, task)
    dim, post = len(y), at(coefficients, task) + n
    for i in range(n):
        d[n + i] = scale * inner(y, dmerged + i * dim, dim)
        for j in range(n):
            d[(2 + i) * n + j] = inner(dmerged + i * dim, streams + j * dim, dim)
    for c in range(0, dim, 2):
        dy[c] = blend(dmerged, dim, post, 1, c), blend(dmerged, dim, post, 1, c + 1)


def router_scratch(streams: Tensor, router: Router) -> list[Scratch]:
    n = router.streams
    widths = n * (n + 2), 2 * router.iters * n * n, streams.width // n
    return [Scratch("f32", streams.lanes, 1, width) for width in widths]


class Streams(Residual):
    def route(self, streams: Tensor, router: Router, gain: Weight, eps: float) -> tuple[Tensor, Routing]:
        n = router.streams
        normed = streams.like(self.kind, streams.width // n)
        routing = Routing(streams.like(channels=n * (n + 2)), streams.like(channels=n * (n + 2) + 1))
        weights = router.weight.value, router.bias.value, gain.value
        settings = n, router.iters, float(router.pre_scale), float(eps)
        self.launch(
            route, streams.count, streams, *weights, normed, *routing, *router_scratch(streams, router), *settings
        )
        return normed, routing

    def route_backward(
        self,
        dnormed: Tensor,
        dcoefficients: Tensor,
        dmerged: Tensor,
        streams: Tensor,
        routing: Routing,
        router: Router,
        gain: Weight,
        eps: float,
    ) -> Tensor:
        weights = router.weight, router.bias, gain
        values = [weight.value for weight in weights]
        partials = [matrix("f32", streams.count, value.count * value.width) for value in values]
        scratch = *router_scratch(streams, router), Scratch("f32", streams.lanes, 1, router.streams)
        settings = router.streams, router.iters, float(router.pre_scale), float(eps)
        args = dnormed, dcoefficients, dmerged, streams, *routing, *values, *partials, *scratch, *settings
        self.launch(route_backward, streams.count, *args)
        for weight, partial in zip(weights, partials, strict=True):
            self.add_rows(weight, partial)
        return dmerged

    def merge(self, streams: Tensor, y: Tensor, routing: Routing, dropout: Dropout | None) -> Tensor:
        merged, kept = streams.like(), self.dropout(y, dropout)
        self.launch(merge, streams.count, streams, *kept, routing.coefficients, merged, streams.width // y.width)
        return merged

    def merge_backward(
        self, dmerged: Tensor, streams: Tensor, y: Tensor, routing: Routing, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        dy, d = y.like(), routing.coefficients.like()
        args = dmerged, streams, *self.dropout(y, dropout), routing.coefficients, dy, d, streams.width // y.width
        self.launch(merge_backward, streams.count, *args)
        return self.dropout_backward(dy, dropout), d
