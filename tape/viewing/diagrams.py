"""The tape as text for Graphviz and for Mermaid. Names only ever go inside quoted labels."""

import re
from collections.abc import Iterator

from tape.core import Tape, Tensor
from tape.viewing.labels import gradient, is_number, norm, number
from tape.viewing.part import MOST_ENTRIES, Box, Part, choose_part

_FILLS = {"op": "#ffffff", "leaf": "#dbeafe", "constant": "#f1f5f9", "earlier": "#fef3c7"}
_MOST_MERMAID_ARROWS, _MOST_MERMAID_CHARACTERS = 500, 50_000  # Mermaid refuses more
# Any character not known to be harmless, and a first one that would start a Markdown list.
_MERMAID_SYNTAX = re.compile(r"[^\w .,=()+-]|_|^(?: |[-+](?= )|\d(?=\d*[.)] ))")


def to_dot(tape: Tape, *, start: int = 0, limit: int = MOST_ENTRIES) -> str:
    """Graphviz text that draws up to `limit` entries from `start`, with the gradients so far.

    >>> g = Graph()
    >>> y = g.exp(Tensor(0.0, name="x"))
    >>> print(g.to_dot())
    digraph tape {
    ...
      n0 -> n1;
    }
    """
    part = choose_part(tape, start, limit)
    lines = [
        "rankdir=LR;",
        'node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];',
        'edge [color="#64748b", fontname="Helvetica", fontsize=9];',
    ]
    if part.notes:
        lines.append(f"label={_dot_label(part.notes)};")
    for index, box in enumerate(part.boxes):
        label = _dot_label(_text(box, part))
        lines.append(f'n{index} [label={label}, fillcolor="{_FILLS[box.kind]}"];')
    for source, target, which in _arrows(part):
        label = f" [label={_dot_label([which])}]" if which else ""
        lines.append(f"n{source} -> n{target}{label};")
    return "\n  ".join(["digraph tape {", *lines]) + "\n}\n"


def to_mermaid(tape: Tape, *, start: int = 0, limit: int = MOST_ENTRIES) -> str:
    """Mermaid text that draws up to `limit` entries from `start`, with the gradients so far.

    >>> g = Graph()
    >>> y = g.exp(Tensor(0.0, name="x"))
    >>> print(g.to_mermaid())
    flowchart LR
      n0("x = 0"):::leaf
      n1("exp<br>v0 = 1")
      n0 --> n1
    ...
    """
    part = choose_part(tape, start, limit, _MOST_MERMAID_ARROWS)
    lines = [f"note[{_mermaid_label(part.notes)}]"] if part.notes else []
    for index, box in enumerate(part.boxes):
        style = "" if box.kind == "op" else f":::{box.kind}"
        lines.append(f"n{index}({_mermaid_label(_text(box, part))}){style}")
    for source, target, which in _arrows(part):
        label = f"|{_mermaid_label([which])}|" if which else ""
        lines.append(f"n{source} -->{label} n{target}")
    for kind in sorted({box.kind for box in part.boxes} - {"op"}):
        lines.append(f"classDef {kind} fill:{_FILLS[kind]},color:#0f172a")
    text = "\n  ".join(["flowchart LR", *lines]) + "\n"
    size = len(text.encode("utf-16-le")) // 2  # as JavaScript counts
    fitting = max(1, len(part.entries) * _MOST_MERMAID_CHARACTERS // size)
    return to_mermaid(tape, start=start, limit=fitting) if fitting < len(part.entries) else text


def _text(box: Box, part: Part) -> list[str]:
    lines = [box.title] if box.kind == "op" else []
    for x in box.outputs:
        label, dx = part.labels[x], gradient(x)
        if is_number(x):
            lines.append(label)
        elif x.ndim == 0:
            lines.append(f"{label} = {number(x.item())}")
        else:
            lines.append(f"{label} {x.shape}, norm {number(norm(x.data))}")
        if dx is not None:
            lines.append(f"grad norm {number(norm(dx))}" if x.ndim else f"grad {number(float(dx))}")
    return lines


def _arrows(part: Part) -> Iterator[tuple[int, int, str]]:
    """From box to box, with the tensor's label where the first box has several."""
    homes: dict[Tensor, int] = {}
    for target, box in enumerate(part.boxes):
        for x in box.inputs:
            yield homes[x], target, part.labels[x] if len(part.boxes[homes[x]].outputs) > 1 else ""
        homes.update(dict.fromkeys(box.outputs, target))


def _dot_label(lines: list[str]) -> str:
    # Graphviz reads escapes such as \N, and HTML entities, even inside quotes.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'


def _mermaid_label(lines: list[str]) -> str:
    # Inside quotes Mermaid still reads HTML, Markdown, icons and mathematics, but not in a
    # character that is given by its number.
    def escaped(line: str) -> str:
        return _MERMAID_SYNTAX.sub(lambda found: f"#{ord(found[0][0])};", line)

    return '"' + "<br>".join(map(escaped, lines)) + '"'
