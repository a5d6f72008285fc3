"""`Items`: a list of texts, such as names, titles or essays, each perhaps with a label."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Annotated

from tape.charrnn.data import tables
from tape.charrnn.data.reading import PIECE
from tape.charrnn.data.text import Text
from tape.charrnn.options import Option

END = "\n"
BREAK = "\u2028"  # stands for a line break inside an item
LONG = 2000  # characters, above which an item is read in pieces
MOST_LABELS, LONGEST_LABEL = 100_000, 200  # labels, characters
_FENCE = re.compile(r"```+ ?[\w+-]*")  # as Markdown has around a block of code
_LINES_AT_ONCE = PIECE // 16

Lines = Annotated[bool, Option("items are whole lines, as in a list of names")]
Column = Annotated[
    str | int | None, Option("items are this column of a table: CSV, TSV or JSON Lines")
]
LabelColumn = Annotated[str | int | None, Option("and their labels this one")]
NoHeader = Annotated[bool, Option("the table has no header, and its columns are numbers, from 1")]


@dataclass(frozen=True)
class Layout:
    """Where a text's items are. With nothing set, it is one long text."""

    lines: bool = False
    column: str | int | None = None
    label_column: str | int | None = None
    no_header: bool = False

    @property
    def is_list(self) -> bool:
        return self.lines or self.no_header or (self.column, self.label_column) != (None, None)


class Items(Text):
    """A text that has one item to a line. `labels` has one for each of `texts`; "" is none."""

    def __init__(self, texts: list[str], labels: list[str], source: Text, layout: Layout) -> None:
        starts = range(0, len(texts), _LINES_AT_ONCE)
        pieces = (END.join(texts[i : i + _LINES_AT_ONCE]) + END for i in starts)
        super().__init__(pieces, source.name, source.raw, source.encoding)
        self.texts, self.labels, self.files, self.layout = texts, labels, source.files, layout
        self.folders = source.folders

    @property
    def digest(self) -> str:
        if not any(self.labels):
            return super().digest
        return hashlib.sha256(json.dumps([super().digest, self.labels]).encode()).hexdigest()

    def select(self, kept: Collection[object]) -> "Items":
        texts, labels = list(compress(self.texts, kept)), list(compress(self.labels, kept))
        return Items(texts, labels, self, self.layout)


def as_items(text: Text, layout: Layout, trial: int = 0) -> Items:
    """A text's lines, or the cells of a column (see `tables.cells`). Blank ones are left out."""
    column = None if layout.column is None else str(layout.column)
    label_column = None if layout.label_column is None else str(layout.label_column)
    if layout.no_header and column is None:
        raise ValueError("--no-header needs --column, with the number of the items' column")
    if label_column is not None and column is None:
        raise ValueError("--label-column needs --column, which says where the items are")
    if column is not None and text.raw:
        raise ValueError("a table is read as characters, so --column cannot go with --bytes")
    texts, labels, known = [], [], {"": ""}
    columns = [one for one in (column, label_column) if one is not None]
    for name, part in text.parts():
        if not trial:
            _refuse_fence(name, part)
        if columns:
            rows = tables.cells(name, part, columns, layout.no_header, trial)
        else:
            rows = _lines(part, text.raw)
        for line, (item, *label) in rows:
            if item:
                texts.append(item.replace(END, BREAK))
                labels.append(_label(f"{name}, line {line}", label[0], known) if label else "")
    if not texts:
        raise ValueError(f"{text.name} has no items" + f" in the column {column!r}" * bool(columns))
    return Items(texts, labels, text, Layout(True, column, label_column, layout.no_header))


def for_model(text: Text, layout: Layout, learnt: Layout) -> Items:
    """Items for a model that has `learnt` from items so laid out.

    A table is read by the model's column unless another is named, and as lines only if they are
    asked for. A column's number says nothing about another table.
    """
    if layout.column is None and not layout.lines and not layout.no_header:
        column = None if learnt.no_header else learnt.column
        if column is not None and any(tables.is_read_by(*one, str(column)) for one in text.parts()):
            layout = replace(layout, column=column)
        elif name := _table_in(text):
            raise ValueError(
                f"{name} looks like a table: pass --column NAME (or --no-header --column NUMBER) "
                "to read one column, or --lines if each whole line is an item"
            )
    return as_items(text, layout)


def _table_in(text: Text) -> str | None:
    """The name of a file that looks like a table."""
    if tables.are_tables(text.files):
        return text.name
    return next((name for name, part in text.parts() if tables.looks_like_table(name, part)), None)


def _refuse_fence(name: str, text: str) -> None:
    """What is pasted from a chat or a web page often has a fence as its first and last lines."""
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    for at in start, text.rfind(END, 0, end) + 1:
        if _FENCE.fullmatch(line := text[at : at + 80].partition(END)[0].strip()):
            number = text.count(END, 0, at) + 1
            raise ValueError(
                f"{name}, line {number}: {line} is a code fence, not data; remove the fences and "
                "whatever is outside them"
            )


def _lines(text: str, raw: bool) -> Iterator[tuple[int, list[str]]]:
    blanks = " \t\r" if raw else None
    return ((number, [line.strip(blanks)]) for number, line in enumerate(text.split(END), 1))


def _label(place: str, label: str, known: dict[str, str]) -> str:
    if label not in known and (len(known) > MOST_LABELS or len(label) > LONGEST_LABEL):
        raise ValueError(
            f"{place}: there may be {MOST_LABELS:,} different labels of up to {LONGEST_LABEL} "
            f"characters, and {label[:40]!r} is beyond that. Is --label-column the right column?"
        )
    return known.setdefault(label, label)


def spelled(item: str, raw: bool) -> str | bytes:
    """An item as a user sees it."""
    return item.encode("latin-1") if raw else item.replace(BREAK, END)


def hint(text: Text) -> str | None:
    """For a text that looks like a table or a list, and is about to be read as something else."""
    table = "hint: this looks like a table; --column NAME learns the cells of one column"
    if isinstance(text, Items):
        return table if text.layout.column is None and _table_in(text) else None
    start = next(text.pieces())
    if tables.are_tables(text.files) or tables.looks_like_table("", start):
        return table
    lines = start.split(END)[:-1]
    odd = sum(not line.strip() or line[0].isspace() or len(line) > 140 for line in lines)
    runs_on = sum(line[:1].islower() and " " in line for line in lines) > 0.3 * len(lines)
    is_wrapped = runs_on and sum(map(len, lines)) > 45 * len(lines)
    if len(lines) >= 20 and odd <= 0.02 * len(lines) and not is_wrapped:
        return "hint: this looks like a list; --lines learns each line as an item of its own"
    return None
