"""Between plait's weights and the pieces that other formats keep them in. Both ways follow the table of weights."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from plait.configs.errors import UserError
from plait.formats.checkpoint import Checkpoint, split_rows
from plait.formats.tensors import Lazy
from plait.model.table import Parameter, Piece, table


def export_pieces(checkpoint: Checkpoint, dtype: str, halves: bool, gain_offset: float = 0.0) -> dict[str, Lazy]:
    """The pieces of the weights that train, over the full vocabulary, by their names in transformers.

    With `halves`, queries and keys come in the order of transformers. A gain is stored less `gain_offset`.
    """
    model = checkpoint.config.model
    parameters = table(model, checkpoint.vocabulary.size, checkpoint.rank)

    @lru_cache(maxsize=1)  # a weight's pieces are usually written one after another
    def split(name: str) -> list[np.ndarray]:
        array = checkpoint.full(name)
        if not np.isfinite(array).all():
            raise UserError(
                f"The weight {name} holds NaN or infinity, so the model is damaged or its training diverged. "
                "Export an earlier checkpoint."
            )
        return split_rows(array - gain_offset if is_gain(parameters[name]) else array, parameters[name])

    def make(name: str, index: int) -> np.ndarray:
        array = split(name)[index]
        return (
            reordered(array, (model.head_dim // 2, 2)) if halves and parameters[name].pieces[index].rotated else array
        )

    return {
        piece.name: Lazy(piece_shape(piece, parameter), partial(make, name, index), dtype)
        for name, parameter in parameters.items()
        if parameter.trains
        for index, piece in enumerate(parameter.pieces)
    }


def import_weight(
    parameter: Parameter, read: Callable[[Piece], np.ndarray], head_size: int, gain_offset: float = 0.0
) -> np.ndarray:
    """From its pieces as transformers has them. A matrix in bfloat16 stays so, and all else becomes fp32."""
    parts = [
        reordered(read(piece), (2, head_size // 2)) if piece.rotated else read(piece) for piece in parameter.pieces
    ]
    if not (parameter.columns and all(part.dtype.name == "bfloat16" for part in parts)):
        parts = [part.astype(np.float32, copy=False) for part in parts]
    array = np.concatenate(parts) if len(parts) > 1 else parts[0]
    return array + gain_offset if is_gain(parameter) else array


def reordered(array: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Transposes each head's rows, seen as this grid.

    plait's RoPE turns a head's channels 2i and 2i + 1 together, and transformers' its channels i and i + size/2.
    """
    return array.reshape(-1, *grid, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def piece_shape(piece: Piece, parameter: Parameter) -> tuple[int, ...]:
    return (int(piece.rows), *parameter.shape[1:])


def is_gain(parameter: Parameter) -> bool:
    return parameter.columns is None and parameter.mean == 1
