"""Cells from a table, as spreadsheets and scripts save it: CSV, TSV or JSON Lines."""

import contextlib
import csv
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tape.charrnn import reading

_SUFFIXES = {".csv", ".tsv", ".tab", ".jsonl", ".ndjson"}
_ABOVE_HEADER = 50  # rows of titles and notes

Rows = Iterator[tuple[int, list[str]]]  # each with the line on which it starts


def are_tables(files: list[str]) -> bool:
    return bool(files) and all(Path(file).suffix.lower() in _SUFFIXES for file in files)


def cells(name: str, text: str, columns: list[str]) -> Rows:
    """The cells of these columns, row by row."""
    if text.lstrip().startswith("{"):
        yield from _json_cells(name, text, columns)
        return
    dialect, position, header = _header(name, text, columns)
    places = [_place(name, header, column) for column in columns]
    try:
        for line, row in itertools.islice(_rows(text, dialect), position + 1, None):
            if any(row[len(header) :]):
                raise ValueError(
                    f"{name}, line {line}: there are more cells than the header's {len(header)}; "
                    f"put quotes around a cell that holds {dialect['delimiter']!r}"
                )
            if row != header:  # which comes again where files were joined
                yield line, [row[place] if place < len(row) else "" for place in places]
    except csv.Error as error:
        raise ValueError(f"{name}, {error}") from None


def _rows(text: str, dialect: dict[str, Any]) -> Rows:
    reader, line = csv.reader(io.StringIO(text), skipinitialspace=True, **dialect), 1
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: a quote is left open or out of place ({error})") from None


def _header(name: str, text: str, columns: list[str]) -> tuple[dict[str, Any], int, list[str]]:
    """The dialect, and the place and cells of the row that looks most like the header."""
    dialects: list[dict[str, Any]] = [{"delimiter": one, "strict": True} for one in ",;\t"]
    wanted, candidates = {_folded(column) for column in columns}, []
    for dialect in dialects:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):  # reading on from the header will name the line
            rows += (row for _, row in itertools.islice(_rows(text, dialect), _ABOVE_HEADER))
        for position, row in enumerate(rows):
            named, width = wanted & set(map(_folded, row)), sum(map(bool, row))
            misfits = sum(any(later[len(row) :]) for later in rows[position:])
            candidates.append(((len(named), width, -misfits, -position), dialect, position, row))
    if not candidates or not (best := max(candidates, key=lambda one: one[0]))[0][1]:
        raise ValueError(f"{name} has no header row that names its columns")
    _, dialect, position, header = best
    if dialect["delimiter"] == "\t" and len(header) > 1 and not _is_quoted(text, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # scripts write tabs without caring for quotes
    return dialect, position, header


def _is_quoted(text: str, dialect: dict[str, Any]) -> bool:
    try:
        return all(True for _ in _rows(text, dialect))
    except csv.Error:
        return False


def _folded(name: str) -> str:
    return " ".join("".join(reading.clean([name])).split()).casefold()


def _place(name: str, header: list[str], column: str) -> int:
    found = [i for i, one in enumerate(header) if one == column]
    found = found or [i for i, one in enumerate(header) if _folded(one) == _folded(column)]
    if len(found) != 1:
        problem = f"{len(found)} columns called" if found else "no column"
        raise ValueError(f"{name} has {problem} {column!r}; its columns are {listed(header)}")
    return found[0]


def listed(names: list[str], most: int = 30) -> str:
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
