"""Rows of text laid out as a table, for a terminal or a notebook."""

import html
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple


class TextTable(NamedTuple):
    """A caption and rows, of which the first is the heading. A row of one cell is a remark."""

    caption: str
    rows: Sequence[Sequence[str]]
    alignment: str  # "<" or ">" for each column

    def text(self) -> str:
        full = [row for row in self.rows if len(row) > 1]
        widths = [max(map(_width, column)) for column in zip(*full, strict=True)]
        lines = [self.caption] if self.caption else []
        for row in self.rows:
            cells = map(_padded, row, widths, self.alignment) if len(row) > 1 else row
            lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)

    def html(self) -> str:
        # The classes stop a notebook from reading "$...$" in a name as mathematics.
        lines = ['<table class="tex2jax_ignore mathjax_ignore">']
        lines.append(f"<caption>{html.escape(self.caption)}</caption>")
        for index, row in enumerate(self.rows):
            tag = "td" if index else "th"
            span = f' colspan="{len(self.alignment)}"' if len(row) == 1 else ""
            sides = ["left" if side == "<" else "right" for side in self.alignment]
            cells = [
                f'<{tag}{span} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides if len(row) > 1 else ["center"], strict=True)
            ]
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join([*lines, "</table>"])


def _width(text: str) -> int:
    """The columns that a terminal gives to this text."""
    spacing = [c for c in text if not unicodedata.combining(c)]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _padded(text: str, width: int, side: str) -> str:
    gap = " " * (width - _width(text))
    return text + gap if side == "<" else gap + text
