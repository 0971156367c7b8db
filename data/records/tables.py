"""The rows of CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from plait.configs.errors import UserError
from plait.data.files import contents
from plait.data.files.contents import File
from plait.data.records.fields import field_name

TOP = 30  # lines among which the header is looked for
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)  # Excel's
QUOTED = re.compile(r'"(?:[^"]|"")*"')


class Header(NamedTuple):
    line: int
    delimiter: str
    spaced: bool  # as in "prompt, completion"
    names: list[str]  # "" for a column with none

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def table_rows(file: File, encoding: str, fits: Callable[[list[str]], bool]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line. An empty cell is None. `fits` says whether some names make a record."""
    csv.field_size_limit(contents.LONGEST)
    if not (header := _header(file, encoding, fits)):
        return
    delimiter, first = header.delimiter, header.line
    literal = file.suffix == ".tsv" and delimiter == "\t" and _quotes_are_text(file, encoding, header)
    lines = (line + "\n" for line in islice(contents.lines(file, encoding), first - 1, None))
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=header.spaced, quoting=quoting, strict=True)
    line = first
    try:
        heading = next(rows)
        names = [field_name(cell) for cell in heading]
        if repeated := _first_repeated(names):
            raise UserError(f"{file}, line {line}: the header names {repeated!r} twice.")
        line = first + rows.line_num
        for row in rows:
            if "".join(row[len(names) :]).strip():
                raise csv.Error(f"the row has {len(row)} cells, and the header ({contents.listing(names)}) fewer")
            if "".join(row).strip() and not (row == heading and len(row) > 1):  # joined files repeat the header
                record = {name: cell or None for name, cell in zip(names, row, strict=False) if name}
                if delimiter == ";" and (weight := record.get("weight")):  # semicolons go with decimal commas
                    record["weight"] = weight.replace(",", ".")
                yield line, record
            line = first + rows.line_num
    except csv.Error as error:
        raise UserError(
            f"{file}, line {line}: {error}. The first row must name the columns, and a cell that holds "
            f'{delimiter!r}, a quote or a line break goes in quotes, with each quote inside doubled ("").'
        ) from None


def _header(file: File, encoding: str, fits: Callable[[list[str]], bool]) -> Header | None:
    """The first row, unless that is a title: narrower than a row below it which fits, or parted from it by a blank."""
    delimiters = "\t,;" if file.suffix == ".tsv" else ",;\t"
    rows: list[Header] = []
    filled = ((number, line) for number, line in enumerate(contents.lines(file, encoding), 1) if line.strip(",;\t "))
    for number, line in islice(filled, TOP):
        if not rows and (given := SEPARATOR_LINE.fullmatch(line)):
            delimiters = given[1]
            continue
        unquoted = re.sub('"[^"]*"', "", line)
        delimiter = max(delimiters, key=unquoted.count)
        spaced = 0 < unquoted.count(delimiter) == unquoted.count(delimiter + " ")
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
            rows.append(Header(number, delimiter, spaced, list(map(field_name, cells))))

    def under_titles(place: int) -> bool:
        row, above = rows[place], rows[:place]
        return all(title.width < row.width for title in above) or above[-1].line < row.line - 1

    possible = [row for place, row in enumerate(rows) if under_titles(place)]
    fitting = [row for row in possible if fits(row.names)]
    if fitting:
        return max(fitting, key=lambda row: row.width)
    return next((row for row in possible if row.width > 1), rows[0] if rows else None)  # for the message


def _quotes_are_text(file: File, encoding: str, header: Header) -> bool:
    """Many TSV files have no quoting. In those, each line is a whole row, and some quote does not enclose a cell."""
    tabs, stray = len(header.names) - 1, False
    for line in islice(contents.lines(file, encoding), header.line, None):
        if line.strip() and (not tabs or line.count("\t") < tabs or line.rstrip("\t").count("\t") > tabs):
            return False
        if not stray and '"' in line:
            stray = any('"' in cell and not QUOTED.fullmatch(cell) for cell in line.split("\t"))
    return stray


def _first_repeated(names: list[str]) -> str:
    last = {name: place for place, name in enumerate(names)}
    return next((name for place, name in enumerate(names) if name and last[name] != place), "")
