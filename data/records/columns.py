"""The rows of Parquet and Arrow files, a few at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from plait.configs.errors import UserError
from plait.data.files.contents import BLOCK, File, expands_too_far, largest_expansion

ROWS = 512  # decoded at a time, at most
ARROW_FILE = b"ARROW1"  # the start of a file that is not in the stream format


def column_rows(file: File) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its number."""
    if file.compression:
        raise UserError(f"{file} is compressed once more, and is read in place. Decompress it first.")
    number = 1
    try:
        with file.path.open("rb") as opened:  # pyarrow itself opens only names in UTF-8
            for batch in _parquet(file, opened) if file.suffix in (".parquet", ".pq") else _arrow(opened):
                columns = [
                    _values(column, name) for column, name in zip(batch.columns, batch.schema.names, strict=True)
                ]
                names = batch.schema.names
                rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
                yield from enumerate(rows, number)
                number += len(rows)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {file}: {error}") from None
    pa.default_memory_pool().release_unused()


def _parquet(file: File, opened: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """With a buffer, a row group is read page by page, so that its size does not matter."""
    table = pq.ParquetFile(opened, buffer_size=BLOCK, pre_buffer=False)
    size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
    if size > largest_expansion(file):
        raise expands_too_far(file)
    rows = min(ROWS, 1 + 2 * BLOCK * table.metadata.num_rows // max(size, 1))
    for group in range(table.num_row_groups):
        yield from table.iter_batches(rows, [group], use_threads=False)


def _arrow(opened: IO[bytes]) -> Iterator[pa.RecordBatch]:
    is_file = opened.read(len(ARROW_FILE)) == ARROW_FILE
    opened.seek(0)
    reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(opened)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        yield from (batch.slice(first, ROWS) for first in range(0, len(batch), ROWS))


def _values(column: pa.Array, name: str) -> list[Any]:
    """As JSON would hold them."""
    if pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type):
        column = column.cast(pa.string())
    values = column.to_pylist()
    if pa.types.is_floating(column.type):
        return [None if value != value else value for value in values]
    return _without_nulls(values) if name == "tools" or "tool_calls" in str(column.type) else values


def _without_nulls(value: Any) -> Any:
    """A column has one type, so each tool's arguments are padded with those of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
