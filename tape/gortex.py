"""gortex's model file: `{"name": {"Rows": r, "Columns": c, "W": [r·c numbers]}, ...}`.

Matrices are stored row after row, and a vector has one column. An embedding table is declared as
size × vocabulary but stored id after id. Nothing in the file marks one, so callers name them.
"""

import json
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Operand, Tensor
from tape.core import arrays as conversions
from tape.files import atomic_write
from tape.kernels import Array
from tape.nn.module import Module

__all__ = ["load", "save"]


def load(path: str | os.PathLike[str], tables: Iterable[str] | None = None) -> dict[str, Array]:
    """Read float32 arrays: `tables` as (vocabulary, size), and other single columns as vectors."""
    try:
        entries = _parse(Path(path).read_bytes())
        chosen = _tables(tables, entries)
        arrays = {name: _decode(name, entry, name in chosen) for name, entry in entries.items()}
        if tables is None:
            _require_no_matrix(arrays)
        return arrays
    except ValueError as error:
        raise ValueError(f"gortex.load: {path}: {error}") from None


def save(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Operand] | Module,
    tables: Iterable[str] | None = None,
) -> None:
    """Write vectors and matrices, or a module's, as float32. A failed save keeps the old file."""
    named = arrays.state_dict() if isinstance(arrays, Module) else arrays
    if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
        raise TypeError("gortex.save: takes a module, or a mapping of names (text) to arrays")
    try:
        chosen = _tables(tables, named)
        values = {name: x.data if isinstance(x, Tensor) else x for name, x in named.items()}
        entries = [_encode(name, values[name], name in chosen) for name in sorted(values)]
        if tables is None:
            _require_no_matrix(values)
    except (TypeError, ValueError) as error:
        raise type(error)(f"gortex.save: {error}") from None
    with atomic_write(path) as file:
        file.write(f"{{{','.join(entries)}}}\n".encode())


def _parse(content: bytes) -> dict[str, object]:
    try:  # given bytes, json detects UTF-8, UTF-16 and a byte-order mark
        entries = json.loads(content, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"this is not JSON, or it is cut short ({error})") from None
    if not isinstance(entries, dict):
        raise ValueError("a gortex model is one JSON object, of matrices by name")
    return entries


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the name {name!r} occurs {count} times")
    return dict(pairs)


def _tables(tables: Iterable[str] | None, named: Mapping[str, object]) -> list[str]:
    chosen = [tables] if isinstance(tables, str) else [] if tables is None else list(tables)
    for name in chosen:
        if name not in named:
            raise ValueError(f"there is no table {name!r} among {reprlib.repr(list(named))}")
    return chosen


def _require_no_matrix(named: Mapping[str, ArrayLike]) -> None:
    """Any of them might be a table, which the order of a matrix would scramble."""
    if matrices := [name for name, a in named.items() if np.ndim(a) == 2 and min(np.shape(a)) > 1]:
        raise ValueError(
            "gortex stores an embedding table in another order than a matrix; say which of "
            f"{reprlib.repr(matrices)} are tables with tables=[...], or pass tables=[] for none"
        )


def _decode(name: str, entry: object, is_table: bool) -> Array:
    if not isinstance(entry, dict) or not {"Rows", "Columns", "W"} <= entry.keys():
        raise ValueError(f"{name!r} must be an object with Rows, Columns and W")
    rows, columns, values = _count(name, entry, "Rows"), _count(name, entry, "Columns"), entry["W"]
    if not isinstance(values, list) or not set(map(type, values)) <= {int, float}:
        raise ValueError(f"W of {name!r} must be a flat list of numbers")
    if len(values) != rows * columns:
        raise ValueError(f"{name!r} is {rows} × {columns}, but its W has {len(values)} numbers")
    shape = (columns, rows) if is_table else (rows,) if columns == 1 else (rows, columns)
    return _float32(name, values).reshape(shape)


def _count(name: str, entry: dict[str, object], key: str) -> int:
    count = entry[key]  # some tools write 3.0
    if not (type(count) is int or type(count) is float) or count < 0 or count % 1 != 0:
        raise ValueError(f"{key} of {name!r} must be a count, not {reprlib.repr(count)}")
    return int(count)


def _encode(name: str, value: ArrayLike, is_table: bool) -> str:
    try:
        given = conversions.real(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name!r}: {error}") from None
    if given.ndim > 2 or (is_table and given.ndim != 2):
        needed = "(vocabulary, size)" if is_table else "a vector or a matrix"
        raise ValueError(f"{name!r} has shape {given.shape}, but it must be {needed}")
    rows, columns = given.shape[::-1] if is_table else (*given.shape, 1, 1)[:2]
    with np.printoptions(legacy=False):  # str is then the shortest text that reads back the same
        numbers = ",".join(map(str, _float32(name, given).flat))
    return f'{json.dumps(name)}:{{"Rows":{rows},"Columns":{columns},"W":[{numbers}]}}'


def _float32(name: str, values: ArrayLike) -> Array:
    """gortex holds float32, and its JSON has no way to write NaN or infinity."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(values, np.float32)
        if np.isfinite(array).all():
            return array
    except OverflowError:  # an integer beyond even float64
        pass
    raise ValueError(f"{name!r} holds NaN, infinity or a number too large for float32")
