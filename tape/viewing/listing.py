"""`print(g)`: the entries, with their shapes and the norms of their values and gradients."""

from tape.core import Tape, Tensor
from tape.viewing import labels
from tape.viewing.columns import TextTable
from tape.viewing.labels import counted, norm, number, printable

_MOST_ROWS = 60
_ROWS_AT_EACH_END = 20
_MOST_INPUTS = 8
_HEADING = "#", "name", "op", "inputs", "shape", "|value|", "|grad|"


def as_text(tape: Tape) -> str:
    """A table with a row for each leaf and result. A long tape shows its two ends.

    >>> g = Graph()
    >>> g.backward(g.sum(g.mul(Tensor([3, 4], name="x"), 2)))
    >>> print(g)
    Graph: 2 entries, after backward
    #  name  op    inputs  shape  |value|  |grad|
       x     leaf          (2,)         5   2.828
    0  v0    mul   x, 2    (2,)        10   1.414
    1  v1    sum   v0      ()          14       1
    """
    return _table(tape).text()


def as_html(tape: Tape) -> str:
    """The same table, for a notebook."""
    return _table(tape).html()


def _table(tape: Tape) -> TextTable:
    state = "after backward" if tape.finished else "before backward"
    caption = f"Graph: {counted(len(tape), 'entry', 'entries')}, "
    caption += state if tape.recording else "not recording"
    entries = list(tape)
    names = labels.label_tensors(entries)
    makers = {y: position for position, entry in enumerate(entries) for y in entry.outputs}

    def row(x: Tensor) -> tuple[str, ...]:
        dx = labels.gradient(x)
        measures = str(x.shape), number(norm(x.data)), "-" if dx is None else number(norm(dx))
        if x not in makers:
            return "", names[x], labels.kind_of_input(x), "", *measures
        entry = entries[makers[x]]
        inputs = [names[one] for one in entry.inputs]
        if len(inputs) > _MOST_INPUTS:
            inputs[2:] = [f"... ({len(inputs):,} in all)"]
        return str(makers[x]), names[x], printable(entry.name), ", ".join(inputs), *measures

    tensors, end = [x for x in names if not labels.is_number(x)], _ROWS_AT_EACH_END
    if len(tensors) <= _MOST_ROWS:
        rows = [row(x) for x in tensors]
    else:
        remark = f"... {len(tensors) - 2 * end:,} rows left out ..."
        rows = [*map(row, tensors[:end]), (remark,), *map(row, tensors[-end:])]
    return TextTable(caption, [_HEADING, *rows] if rows else [], "><<<<>>")
