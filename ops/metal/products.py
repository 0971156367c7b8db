"""Products with weights, and the activations."""

import mlx.core as mx

from plait.ops.activations import Activation
from plait.ops.interface import Ops
from plait.ops.metal.weights import Weight
from plait.ops.types import Product


class Products(Ops):
    dtype: mx.Dtype  # the compute type

    def multiply(self, product: Product) -> mx.array:
        def right(weight: Weight) -> mx.array:
            return weight.operand if product.transposed else weight.operand.T

        y = product.x @ right(product.weight)
        if product.adapter and product.low is not None:
            y = mx.addmm(y, product.low, right(product.adapter))
        return y + product.bias.operand if product.bias else y

    def add_gradient(self, weight: Weight, dy: mx.array, x: mx.array | None) -> None:
        if x is None:
            weight.add_gradient(dy.astype(mx.float32).sum(0))
            return
        width, blocks = weight.spec.shape[1], []
        for rows, columns in weight.spec.diagonal():
            block = dy[:, rows].T @ x[:, columns]
            blocks.append(
                mx.pad(block, [(0, 0), (columns.start, width - columns.stop)]) if weight.spec.blocks else block
            )
        weight.add_gradient(mx.concatenate(blocks))

    def activate(self, x: mx.array, activation: Activation) -> mx.array:
        return activation.forward(x.astype(mx.float32), mx).astype(self.dtype)

    def activate_backward(self, dy: mx.array, x: mx.array, activation: Activation) -> mx.array:
        x = mx.depends(x, [dy])  # or MLX would share the forward pass's intermediate values, and so keep them
        return activation.backward(dy.astype(mx.float32), x.astype(mx.float32), mx).astype(self.dtype)
