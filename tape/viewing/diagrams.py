"""The tape as text for Graphviz and for Mermaid. Names only ever go inside quoted labels."""

import bisect
import re

from tape.core import Tape, Tensor
from tape.viewing.labels import gradient, is_number, label_tensors, norm, number, printable
from tape.viewing.part import Part, choose_part

_Box = tuple[str, list[str]]  # its kind, and its lines of text
_Arrow = tuple[int, int, str]  # from box to box, with the tensor's label if the first has several

_FILLS = {"op": "#ffffff", "leaf": "#dbeafe", "constant": "#f1f5f9", "earlier": "#fef3c7"}
_MOST_MERMAID_ARROWS, _MOST_MERMAID_CHARACTERS = 500, 50_000  # Mermaid refuses more
# Any character not known to be harmless, and a first one that would start a Markdown list.
_MERMAID_SYNTAX = re.compile(r"[^\w .,=()+-]|_|^(?: |[-+](?= )|\d(?=\d*[.)] ))")


def to_dot(tape: Tape, *, start: int = 0, limit: int = 100) -> str:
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
    boxes, arrows = _boxes_and_arrows(part, label_tensors(tape))
    lines = [
        "rankdir=LR;",
        'node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];',
        'edge [color="#64748b", fontname="Helvetica", fontsize=9];',
    ]
    if part.notes:
        lines.append(f"label={_dot_label(part.notes)};")
    for index, (kind, text) in enumerate(boxes):
        lines.append(f'n{index} [label={_dot_label(text)}, fillcolor="{_FILLS[kind]}"];')
    for source, target, which in arrows:
        label = f" [label={_dot_label([which])}]" if which else ""
        lines.append(f"n{source} -> n{target}{label};")
    return "\n  ".join(["digraph tape {", *lines]) + "\n}\n"


def to_mermaid(tape: Tape, *, start: int = 0, limit: int = 100) -> str:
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
    labels = label_tensors(tape)

    def draw(count: int) -> str:
        return _mermaid(choose_part(tape, start, count), labels)

    text = draw(limit := min(limit, _MOST_MERMAID_ARROWS))  # each entry has an arrow
    if _is_too_large(text):
        fitting = bisect.bisect(range(1, limit), False, key=lambda n: _is_too_large(draw(n)))
        return draw(max(1, fitting))
    return text


def _mermaid(part: Part, labels: dict[Tensor, str]) -> str:
    boxes, arrows = _boxes_and_arrows(part, labels)
    lines = [f"note[{_mermaid_label(part.notes)}]"] if part.notes else []
    for index, (kind, text) in enumerate(boxes):
        style = "" if kind == "op" else f":::{kind}"
        lines.append(f"n{index}({_mermaid_label(text)}){style}")
    for source, target, which in arrows:
        label = f"|{_mermaid_label([which])}|" if which else ""
        lines.append(f"n{source} -->{label} n{target}")
    for kind in sorted({kind for kind, _ in boxes} - {"op"}):
        lines.append(f"classDef {kind} fill:{_FILLS[kind]},color:#0f172a")
    return "\n  ".join(["flowchart LR", *lines]) + "\n"


def _is_too_large(text: str) -> bool:
    characters = len(text.encode("utf-16-le")) // 2  # as JavaScript counts
    return characters > _MOST_MERMAID_CHARACTERS or text.count("-->") > _MOST_MERMAID_ARROWS


def _boxes_and_arrows(part: Part, labels: dict[Tensor, str]) -> tuple[list[_Box], list[_Arrow]]:
    """A box for each entry with its results, and one for each tensor that comes from outside."""
    boxes: list[_Box] = []
    arrows: list[_Arrow] = []
    homes: dict[Tensor, int] = {}
    siblings: dict[Tensor, str] = {}  # the labels of the results that share a box
    for entry in part.entries.values():
        for x in entry.inputs:
            if x not in homes:
                homes[x] = len(boxes)
                boxes.append((part.kinds[x], _lines(x, labels[x])))
        arrows += [(homes[x], len(boxes), siblings.get(x, "")) for x in entry.inputs]
        homes |= dict.fromkeys(entry.outputs, len(boxes))
        siblings |= {y: labels[y] for y in entry.outputs if len(entry.outputs) > 1}
        results = [line for y in entry.outputs for line in _lines(y, labels[y])]
        boxes.append(("op", [printable(entry.name), *results]))
    return boxes, arrows


def _lines(x: Tensor, label: str) -> list[str]:
    if x.ndim:
        label += f" {x.shape}, norm {number(norm(x.data))}"
    elif not is_number(x):
        label += f" = {number(x.item())}"
    if (dx := gradient(x)) is None:
        return [label]
    return [label, f"grad norm {number(norm(dx))}" if x.ndim else f"grad {number(float(dx))}"]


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
