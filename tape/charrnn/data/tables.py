"""Cells from a table, as spreadsheets and scripts save it: CSV, TSV or JSON Lines."""

import csv
import io
import json
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tape.charrnn.data import reading

_SUFFIXES = {".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson"}
_TOP = 50  # rows among which the header is
_LONGEST_CELL = 2**31 - 1  # the most that `csv` takes on every platform
_LONGEST_NAME = 500  # characters that a message shows
_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_JSON_ARRAY = re.compile(r'\s*\[\s*[\[{"]')
_SPACED = re.compile(r'"[^"\n]*" "')  # R parts quoted cells by spaces, unless it is told otherwise
_ROW_NAME = re.compile(r'".*"\n"[^"\n]+"([ \t,;])|.*\n\d+\t')  # under a header: quoted, or a number
_DELIMITED = re.compile(r"\S[,;\t]\S")  # in prose a space would follow
_NO_HEADER = "if the table has no header, pass --no-header and number the columns from 1"

Rows = Iterator[tuple[int, list[str]]]  # each with the line on which it starts


class _Row(NamedTuple):
    cells: list[str]
    line: int
    end: int  # an offset in the text

    @property
    def width(self) -> int:
        """Up to the last cell that is filled."""
        return max((i for i, cell in enumerate(self.cells, 1) if cell), default=0)


def are_tables(files: list[str]) -> bool:
    return bool(files) and all(Path(file).suffix.lower() in _SUFFIXES for file in files)


def looks_like_table(name: str, text: str) -> bool:
    """This decides no reading. It is for a hint, or for an error that asks the user."""
    lines = text[: reading.PIECE].splitlines()[:_TOP]
    delimited = sum(bool(_DELIMITED.search(line)) for line in lines)
    return are_tables([name]) or bool(_JSON.match(text)) or delimited > max(len(lines) / 2, 1)


def is_read_by(name: str, text: str, column: str) -> bool:
    """Whether this is a table for that column, and not a list that may hold the column's name."""
    if are_tables([name]) or _JSON.match(text):
        return True
    _, above, header, below = _header(_mended(text), [column])
    is_placed = not any(row.width for row in above) or _usual_count([header, *below]) > 1
    return is_placed and _folded(column) in map(_folded, header.cells)


def cells(
    name: str, text: str, columns: list[str], no_header: bool = False, trial: int = 0
) -> Rows:
    """The cells of these columns, row by row. With `no_header` the columns are numbers, from 1.

    A table that can be read in several ways is refused. A caller that has a digest of the right
    reading can try each of them, as `trial` 1, 2 and so on.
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
        names, start = [str(number) for number in range(1, width + 1)], 0
        places = [_place(name, names, one, f", numbered from 1 to {width}") for one in columns]
    else:
        text = text if trial else _mended(text)
        delimiter, above, header, below = _header(text, columns, max(trial - 1, 0))
        names, width, start = header.cells, header.width, header.end
        if not width:
            raise ValueError(f"{name} has no header row that names its columns")
        if _folded(columns[0]) not in map(_folded, names) and '\n{"' in text:
            next(_json_cells(name, text, columns))  # its error names the line above the JSON
        places = [_place(name, names, one, f"; {_NO_HEADER}") for one in columns]
        if not trial:
            _require_header(name, above, header, below, places)
    body, first = text[start:], text.count("\n", 0, start) + 1
    # Scripts write tabs, or a single column, without caring for quotes.
    is_loose = delimiter == "\t" and (width > 1 or not name.lower().endswith(".csv"))
    try:
        for line, row in _rows(io.StringIO(body), delimiter, first, not is_loose or _pair_up(body)):
            if is_loose and not trial:
                _require_unjoined(name, line, row, width)
            if any(row[len(names) :]):
                raise ValueError(
                    f"{name}, line {line}: there are more cells than the table's {len(names)} "
                    f"columns; put quotes around a cell that holds {delimiter!r}, or give every "
                    "column a name in the header, even one of row names"
                )
            if no_header or width == 1 or row != names:  # joined files repeat the header
                yield line, [row[place] if place < len(row) else "" for place in places]
    except csv.Error as error:
        raise ValueError(f"{name}, {error}") from None


def _mended(text: str) -> str:
    """With a header that has as many cells as the rows, if it is known why it has not."""
    if found := _ROW_NAME.match(text):  # R gives its row names no header, and writes \" for a quote
        delimiter, doubled = found[1] or "\t", text.replace('\\"', '""') if found[1] else text
        header, *rows = (row for row in _top(doubled, delimiter) if row.line == 1 or row.width)
        sizes = {max([row.width for row in rows], default=0), *(len(row.cells) for row in rows)}
        if sizes == {header.width + 1} and header.cells[-1]:
            return f'""{delimiter}{doubled}'
    if re.match(r"[^,;\t\n]+,\n", text) and _usual_count(_top(text, ",")[1:]) == 1:
        return text.replace(",\n", "\n")  # one column, with a stray comma after its name
    return text


def _header(
    text: str, columns: list[str], nth: int = 0
) -> tuple[str, list[_Row], _Row, list[_Row]]:
    """The delimiter, and the first rows parted at the header.

    That is the first row that names the columns and is as wide as the table. `nth` passes over so
    many likelier rows.
    """
    wanted, ranked = set(map(_folded, columns)), []
    for delimiter in " " if _SPACED.match(text) else "\t,;":
        usual = _usual_count(rows := _top(text, delimiter))
        for at, row in enumerate(rows):
            named = len(wanted.intersection(map(_folded, row.cells)))
            count = len(row.cells) if named else 2 * row.width - 1  # for an error, half will do
            rank = named, min(count, usual), -at
            ranked.append((rank, (delimiter, rows[:at], row, rows[at + 1 :])))
    return sorted(ranked, key=lambda one: one[0], reverse=True)[nth % len(ranked)][1]


def _require_header(
    name: str, above: list[_Row], header: _Row, below: list[_Row], places: list[int]
) -> None:
    """Refuse a header that may be a title or a row of data, or that has such rows above it."""
    for cell in (header.cells[place] for place in places):
        if cell in map(str, range(1, len(header.cells) + 1)):
            raise ValueError(
                f"{name}, line {header.line}: {cell!r} may be a column's name, or data; "
                f"{_NO_HEADER}, or else give that column a name that is not a number"
            )
    is_wide, (at, *_) = _usual_count(below or [header]) > 1, places
    for row in below if is_wide and sum(map(bool, header.cells)) == 1 else ():
        others = row.cells[:at] + row.cells[at + 1 :] if below[0].width else row.cells
        if row.width > 1 and _folded(header.cells[at]) in map(_folded, others):
            raise ValueError(
                f"{name}: lines {header.line} and {row.line} both name the column; remove the "
                "first if it is a title, or else give every column a name in it"
            )
    is_wide &= header.width > 1
    filled = [bool(row.width) for row in [*above, header, *below[:1]]]
    is_apart = filled == [True, False, True, True]  # one line, and a blank one that is no habit
    for row in above:
        is_title = sum(map(bool, row.cells)) == 1 and (is_wide or is_apart)
        if row.width and not (is_title or (is_wide and len(row.cells) < len(header.cells))):
            raise ValueError(
                f"{name}: line {header.line} names the column, but line {row.line} above it may "
                f"be data or the header ({listed(row.cells)}); {_NO_HEADER}, or else remove "
                "what is above the header"
            )
    for row in [*above, header]:
        _require_unjoined(name, row.line, row.cells, 2)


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
    tabs, commas, semicolons = (_usual_count(_top(text.lstrip("\n"), one)) for one in "\t,;")
    if tabs > 1 or commas == semicolons == 1:  # cells hold commas and semicolons, but seldom tabs
        return "," if tabs == 1 and name.lower().endswith(".csv") else "\t", tabs
    if min(commas, semicolons) > 1:
        raise ValueError(
            f"{name}: its cells may be parted by commas or by semicolons; add a header row in "
            "place of --no-header, or save it with tabs"
        )
    return "," if commas > 1 else ";", max(commas, semicolons)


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


def _top(text: str, delimiter: str) -> list[_Row]:
    """The first rows. One with a stray quote, as a title may have, is taken as it stands."""
    file, line, start, rows = io.StringIO(text or "\n"), 1, 0, list[_Row]()
    while start < max(len(text), 1) and len(rows) < _TOP:
        try:
            _, row = next(_rows(file, delimiter, line))
        except csv.Error:
            file.seek(start)
            row = [cell.strip() for cell in file.readline().split(delimiter)]
        rows.append(_Row(row, line, file.tell()))
        line, start = line + text.count("\n", start, file.tell()), file.tell()
    return rows


def _usual_count(rows: list[_Row]) -> int:
    return statistics.median_high([len(row.cells) for row in rows if row.width] or [1])


def _pair_up(text: str) -> bool:
    """Whether the quotes among tabs do."""
    try:
        return '"' not in text or all(_rows(io.StringIO(text), "\t", 1))
    except csv.Error:
        return False


def _folded(name: str) -> str:
    return " ".join("".join(reading.clean([name])).split()).casefold()


def _place(name: str, header: list[str], column: str, cure: str = "") -> int:
    found = [i for i, one in enumerate(header) if one == column]
    found = found or [i for i, one in enumerate(header) if _folded(one) == _folded(column)]
    if len(found) != 1:
        problem = f"{len(found)} columns called" if found else "no column"
        names = listed(" ".join(one.split()) for one in header)  # in a form that can be typed
        raise ValueError(f"{name} has {problem} {column!r}; its columns are {names}{cure}")
    return found[0]


def listed(names: Iterable[str], most: int = 30) -> str:
    shown = [repr(one[:_LONGEST_NAME]) + "..." * (len(one) > _LONGEST_NAME) for one in names if one]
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
