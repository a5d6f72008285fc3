"""What a gradient check found, as data and as text."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from tape.callers import SourceLine, as_traceback, some_of
from tape.viewing.columns import TextTable
from tape.viewing.labels import escaped

# The kinds of finding in which the op itself is at fault.
_MISTAKES = frozenset({
    "sign", "factor", "missing", "ignores dy", "wrong", "not finite", "at a kink",
    "assigns", "not added", "overwrites", "unlisted", "rebound", "shape", "raises",
})  # fmt: skip
_HEADINGS = {"cut": "The gradient is cut at", "not finite": "The gradient stops being finite in"}
_COLUMNS = ["input", "shape", "worst", "analytic", "numeric", "abs error", "rel error", ""]
_MOST_LISTED = 5


@dataclass(frozen=True)
class Finding:
    """One reason for a failure.

    `kind` is a word or two for programs to test, such as "sign" or "cut", and `message` has all the
    evidence, a piece on each line. `op` is the op's name, and `position` its place in `list(g)`.
    `file` and `line` point at the innermost of the user's `places`. If the op gives wrong values
    and a pattern explains them, `cause` is the line of the message that says so.
    """

    kind: str
    message: str
    op: str | None = None
    position: int | None = None
    places: tuple[SourceLine, ...] = ()  # the user's lines, innermost first
    repeats: tuple[int, ...] = ()  # other positions of the same op and line that fail too
    cause: str = ""

    @property
    def file(self) -> str | None:
        return self.places[0].file if self.places else None

    @property
    def line(self) -> int | None:
        return self.places[0].line if self.places else None

    def __str__(self) -> str:
        lines = []
        if self.op is not None:
            usual = "Wrong backward in" if self.kind in _MISTAKES else "At"
            where = "" if self.position is None else f", entry {self.position} of the tape"
            where += f" (and {some_of(self.repeats, _MOST_LISTED)})" if self.repeats else ""
            lines.append(f"{_HEADINGS.get(self.kind, usual)} {escaped(self.op)}{where}:")
        indent = "  " if lines else ""
        for piece in self.message.split("\n"):
            text = re.sub(r"(?<=[\d:],) (?=[\d:])", "\xa0", escaped(piece))  # keeps an index whole
            lines += textwrap.wrap(text, 96, initial_indent=indent, subsequent_indent=indent)
        return "\n".join(lines).replace("\xa0", " ") + as_traceback(self.places)


@dataclass(frozen=True)
class Row:
    """One checked tensor, and its worst entry. An `index` of None stands for a direction.

    If `output` names an entry of a result, the numbers are that entry's derivative alone.
    """

    name: str
    shape: tuple[int, ...]
    method: str  # "entries" or "directions"
    entries: int
    index: tuple[int, ...] | None
    analytic: float
    numeric: float
    status: str
    kinks: int
    unresolved: int
    output: str | None = None
    order: int = 1

    @property
    def absolute_error(self) -> float:
        return abs(self.analytic - self.numeric)

    @property
    def relative_error(self) -> float:
        error = self.absolute_error
        return error / max(abs(self.analytic), abs(self.numeric)) if error > 0 else error

    def _cells(self) -> list[str]:
        worst = "many" if self.index is None else str(list(self.index))
        if self.output is not None:
            worst = escaped(f"∂{self.output}/∂{self.name}{worst * bool(self.index)}")
        return [
            escaped(self.name) + " (2nd)" * (self.order == 2), str(self.shape), worst,
            f"{self.analytic:.7g}", f"{self.numeric:.7g}",
            f"{self.absolute_error:.1e}", f"{self.relative_error:.1e}", self.status,
        ]  # fmt: skip


@dataclass(frozen=True, repr=False)
class Report:
    """A row for each checked tensor, and the findings that made the check fail, if it did."""

    rows: tuple[Row, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return bool(self.rows) and not self.findings

    @property
    def guilty(self) -> tuple[Finding, ...]:
        """The findings in which an op's backward is at fault, last on the tape first."""
        return tuple(finding for finding in self.findings if finding.kind in _MISTAKES)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        parts = ["gradcheck passed" if self.passed else "gradcheck failed"]
        parts += map(str, self.findings[:_MOST_LISTED])
        if len(self.findings) > _MOST_LISTED:
            parts.append(f"... and {len(self.findings) - _MOST_LISTED} more in `report.findings`.")
        if self.rows:
            cells = [_COLUMNS, *[row._cells() for row in self.rows]]
            parts.append(TextTable("", cells, "<<<>>>><").text())
        if self.notes:
            parts.append("\n".join(textwrap.fill(escaped(note), 96) for note in self.notes))
        return "\n\n".join(parts)


def listed(names: Sequence[object]) -> str:
    """As in "a, b and c". A long list is cut short."""
    if not 1 < len(names) <= 8:
        return some_of(names, 8)
    return f"{', '.join(map(str, names[:-1]))} and {names[-1]}"


class GradientError(AssertionError):
    """A gradient check did not pass. `report` holds all that it found."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
