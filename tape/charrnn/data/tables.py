"""Cells from a table, as spreadsheets and scripts save it: CSV, TSV or JSON Lines."""

import csv
import io
import itertools
import json
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tape.charrnn.data import reading

_SUFFIXES = {".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson"}
_ABOVE_HEADER = 50  # rows of titles and notes
_LONGEST_CELL = 2**31 - 1  # the most that `csv` takes on every platform
_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_JSON_ARRAY = re.compile(r'\s*\[\s*[\[{"]')
_DELIMITED = re.compile(r"\S[,;\t]\S")  # in prose a space would follow
_NO_HEADER = "if the table has no header, pass --no-header and number the columns from 1"

Rows = Iterator[tuple[int, list[str]]]  # each with the line on which it starts


class _Row(NamedTuple):
    cells: list[str]
    delimiter: str
    line: int
    end: int  # an offset in the text

    @property
    def width(self) -> int:
        """Up to the last cell that is filled: a header may leave an index column unnamed."""
        return max((i for i, cell in enumerate(self.cells, 1) if cell), default=0)


def are_tables(files: list[str]) -> bool:
    return bool(files) and all(Path(file).suffix.lower() in _SUFFIXES for file in files)


def looks_like_table(name: str, text: str) -> bool:
    lines = text[: reading.PIECE].splitlines()[:_ABOVE_HEADER]
    delimited = sum(bool(_DELIMITED.search(line)) for line in lines)
    return are_tables([name]) or bool(_JSON.match(text)) or delimited > max(len(lines) / 2, 1)


def is_read_by(name: str, text: str, column: str) -> bool:
    """Whether this is a table for that column, and not a list that may hold the column's name."""
    if are_tables([name]) or _JSON.match(text):
        return True
    above, header, below = _header(text, [column])
    is_placed = not any(row.width for row in above) or _usual_width([header, *below]) > 1
    return is_placed and _folded(column) in map(_folded, header.cells)


def cells(
    name: str, text: str, columns: list[str], no_header: bool = False, trusted: bool = False
) -> Rows:
    """The cells of these columns, row by row. With `no_header` the columns are numbers, from 1.

    A table that can be read in two ways is refused, unless it is `trusted`: the caller then has a
    digest of the right reading.
    """
    if _JSON_ARRAY.match(text):
        raise ValueError(f"{name} is a JSON array; save it as JSON Lines, one object to a line")
    if _JSON.match(text) if no_header else text.lstrip().startswith("{"):
        if no_header:
            raise ValueError(f"{name} is JSON Lines, whose columns have names: drop --no-header")
        yield from _json_cells(name, text, columns)
        return
    if no_header:
        delimiter, width = _shape(name, text)
        places = [_numbered_place(name, width, column) for column in columns]
        start, count, names = 0, width, None
    else:
        above, header, below = _header(text, columns)
        if not header.width:
            raise ValueError(f"{name} has no header row that names its columns")
        places = [_place(name, header.cells, column, f"; {_NO_HEADER}") for column in columns]
        if not trusted:
            _require_header(name, above, header, below, places)
        delimiter, width, start = header.delimiter, header.width, header.end
        count, names = len(header.cells), header.cells
    body, first = text[start:], text.count("\n", 0, start) + 1
    # Scripts write tabs, or a single column, without caring for quotes.
    is_loose = delimiter == "\t" and (width > 1 or not name.lower().endswith(".csv"))
    quoted = not is_loose or _is_quoted(body)
    try:
        for line, row in _rows(io.StringIO(body), delimiter, first, quoted):
            if is_loose and not trusted:
                _require_unjoined(name, line, row, width)
            if any(row[count:]):
                raise ValueError(
                    f"{name}, line {line}: there are more cells than the table's {count} "
                    f"columns; put quotes around a cell that holds {delimiter!r}"
                )
            if width == 1 or row != names:  # the header comes again where files were joined
                yield line, [row[place] if place < len(row) else "" for place in places]
    except csv.Error as error:
        raise ValueError(f"{name}, {error}") from None


def _require_header(
    name: str, above: list[_Row], header: _Row, below: list[_Row], places: list[int]
) -> None:
    """Refuse a header that may be a row of data, or that has such rows above it."""
    for cell in (header.cells[place] for place in places):
        if cell in map(str, range(1, len(header.cells) + 1)):
            raise ValueError(
                f"{name}, line {header.line}: {cell!r} may be a column's name, or data; "
                f"{_NO_HEADER}, or else give that column a name that is not a number"
            )
    if header.delimiter == "\t" and header.width > 1:
        for row in [*above, header]:
            _require_unjoined(name, row.line, row.cells, header.width)
    filled = [row for row in below if row.width]
    has_gaps = any(not row.width and row.line < filled[-1].line for row in below if filled)
    is_apart = bool(above) and not above[-1].width and not has_gaps
    counts = [len(row.cells) for row in filled or [header]]
    is_wide = header.width > 1 and statistics.median_high(counts) > 1
    notes = [row for row in above if row.width]
    for row in notes:
        is_title = sum(map(bool, row.cells)) == 1 and (is_wide or (is_apart and len(notes) == 1))
        is_narrow = row.width < header.width if is_apart else len(row.cells) < min(counts)
        if not (is_title or is_narrow):
            raise ValueError(
                f"{name}: line {header.line} names the column, but line {row.line} above it may "
                f"be data or the header ({listed(row.cells)}); {_NO_HEADER}, or else remove "
                "what is above the header"
            )


def _require_unjoined(name: str, line: int, row: list[str], width: int) -> None:
    """Two stray quotes can pair up, and then swallow the rows between them."""
    if any("\n" in cell and (width == 1 or "\t" in cell) for cell in row):
        raise ValueError(
            f"{name}, line {line}: quotes join several lines into one cell. If they are rows of "
            "their own, put quotes around each cell that has one, and double those within it; "
            "if they are one cell, save the table as a .csv file"
        )


def _shape(name: str, text: str) -> tuple[str, int]:
    """The delimiter and the number of columns of a table that has no header to show them."""
    widths, even = {}, []
    for delimiter in "\t,;":
        rows = itertools.islice(_top(text.lstrip("\n"), delimiter), _ABOVE_HEADER)
        counts = [len(row.cells) for row in rows if row.width] or [1]
        if (width := statistics.median_high(counts)) > 1:
            widths[delimiter] = width
            even += [delimiter] * (len(set(counts)) == 1)
    if not widths:
        return "," if name.lower().endswith(".csv") else "\t", 1
    if "\t" in widths:  # cells hold commas and semicolons, but seldom tabs
        return "\t", widths["\t"]
    if len(fitting := even or list(widths)) > 1:
        raise ValueError(
            f"{name}: its cells may be parted by commas or by semicolons; add a header row, or "
            "save it with tabs"
        )
    return fitting[0], widths[fitting[0]]


def _numbered_place(name: str, width: int, column: str) -> int:
    numbers = [str(number) for number in range(1, width + 1)]
    if column not in numbers:
        raise ValueError(
            f"{name} has no column {column!r}; with --no-header they are numbered from 1 to {width}"
        )
    return numbers.index(column)


def _rows(file: io.StringIO, delimiter: str, first: int, quoted: bool = True) -> Rows:
    reader = csv.reader(
        file, delimiter=delimiter, skipinitialspace=True, strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )  # fmt: skip
    while True:
        line, limit = first + reader.line_num, csv.field_size_limit(_LONGEST_CELL)
        try:
            row = next(reader, None)
        except csv.Error:
            raise csv.Error(
                f"line {line}: a quote is left open or out of place; put quotes around the whole "
                "cell, and double those within it"
            ) from None
        finally:
            csv.field_size_limit(limit)  # it belongs to the whole process
        if row is None:
            return
        yield line, [cell.strip() for cell in row]


def _top(text: str, delimiter: str) -> Iterator[_Row]:
    """The first rows. One with a stray quote, as a title may have, is taken as it stands."""
    file, line, start = io.StringIO(text), 1, 0
    while start < len(text):
        try:
            _, row = next(_rows(file, delimiter, line))
        except csv.Error:
            file.seek(start)
            row = [cell.strip() for cell in file.readline().split(delimiter)]
        yield _Row(row, delimiter, line, file.tell())
        line, start = line + text.count("\n", start, file.tell()), file.tell()


def _header(text: str, columns: list[str]) -> tuple[list[_Row], _Row, list[_Row]]:
    """The first rows, parted at the header, with the delimiter that suits them best."""
    wanted, candidates = set(map(_folded, columns)), []
    for delimiter in "\t,;":
        rows = list(itertools.islice(_top(text or "\n", delimiter), _ABOVE_HEADER))
        named = [
            {one: i for i, one in enumerate(map(_folded, row.cells)) if one in wanted}
            for row in rows
        ]
        at = _header_among(rows, named)
        header, below = rows[at], rows[at + 1 :]
        misfits = sum(row.width > len(header.cells) for row in below)
        rank = len(named[at]), header.width, -misfits, -at
        candidates.append((rank, (rows[:at], header, below)))
    return max(candidates, key=lambda one: one[0])[1]


def _header_among(rows: list[_Row], named: list[dict[str, int]]) -> int:
    """The first row that names the most columns, unless it is a title over a wider table.

    `named` has, for each row, the places of the columns that it names.
    """
    if not any(named):  # the likeliest, so that an error can list its cells
        half = _usual_width(rows) / 2
        return next((i for i, row in enumerate(rows) if row.width > half), 0)
    most = max(map(len, named))
    at, *others = (i for i, places in enumerate(named) if len(places) == most)
    for i in others:
        is_widest = all(row.width < rows[i].width for row in rows[at:i])
        may_be_title = sum(map(bool, rows[at].cells)) == 1 or named[i] != named[at]
        if is_widest and may_be_title and _usual_width(rows[i:]) > rows[at].width:
            at = i
    return at


def _usual_width(rows: list[_Row]) -> int:
    return statistics.median_high([row.width for row in rows if row.width] or [0])


def _is_quoted(text: str) -> bool:
    """Whether the quotes among tabs pair up."""
    try:
        for _ in _rows(io.StringIO(text), "\t", 1) if '"' in text else ():
            pass
    except csv.Error:
        return False
    return True


def _folded(name: str) -> str:
    return " ".join("".join(reading.clean([name])).split()).casefold()


def _place(name: str, header: list[str], column: str, cure: str = "") -> int:
    found = [i for i, one in enumerate(header) if one == column]
    found = found or [i for i, one in enumerate(header) if _folded(one) == _folded(column)]
    if len(found) != 1:
        problem = f"{len(found)} columns called" if found else "no column"
        names = listed(header)
        raise ValueError(f"{name} has {problem} {column!r}; its columns are {names}{cure}")
    return found[0]


def listed(names: Iterable[str], most: int = 30) -> str:
    shown = [repr(one[:40]) for one in names if one]
    return ", ".join(shown[:most]) + f" and {len(shown) - most:,} more" * (len(shown) > most)


def _json_cells(name: str, text: str, columns: list[str]) -> Rows:
    keys: dict[str, str] = {}  # all that occur, and how each folds
    folded = list(map(_folded, columns))
    for number, line in enumerate(io.StringIO(text), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_int=str, parse_float=str)
            keys |= {key: _folded(key) for key in record.keys() - keys.keys()}
        except (ValueError, AttributeError, RecursionError):
            raise ValueError(f"{name}, line {number}: this is not one JSON object") from None
        values = [
            record.get(column, next((record[key] for key in record if keys[key] == same), None))
            for column, same in zip(columns, folded, strict=True)
        ]
        if any(isinstance(value, list | dict) for value in values):
            raise ValueError(f"{name}, line {number}: a cell must be text, not a list or an object")
        yield number, [_as_text(value) for value in values]
    for column, same in zip(columns, folded, strict=True):
        if same not in keys.values():
            _place(name, sorted(keys), column)


def _as_text(value: str | bool | None) -> str:
    """Escapes in JSON can spell what the file's own cleaning did not see, and half an emoji."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value)
    whole = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return "".join(reading.clean([whole])).strip()
