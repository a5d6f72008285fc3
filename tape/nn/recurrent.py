"""`Recurrent`: any cell, run over a sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape import trees
from tape.compiler.function import Compiled
from tape.compiler.scanning import safely_padded
from tape.core import Operand, Tensor, op
from tape.graph import Graph
from tape.kernels import Array
from tape.nn.inputs import batch_axes, real_steps, swapped
from tape.nn.module import Module
from tape.ops import checks
from tape.ops.indexing import as_padding
from tape.state.members import first_tensor
from tape.tracing import arange, as_array, is_traced

Cell = Callable[..., tuple[Tensor, Any]]  # its state may have any form
Context = dict[str, object]  # the keyword arguments that each step gets
Order = slice | tuple[Array, ...]


class Recurrent(Module):
    """Runs `h, state = cell(g, x[t], state)` for each step, and returns all h and the last state.

    It is called as `layer(g, x, state=None, lengths=None, **context)`. The further keyword
    arguments go to the cell at each step as they are, and tensors among them get gradients.

    x is (T, B, features) or (T, features). If it holds integers, they are ids, (T, B) or (T,), and
    the cell gets them as integers. With `batch_first`, a batch's x and h are (B, T, ...).

    The state has the cell's own form: a tensor, or nested tuples, lists and dicts of them, with the
    batch axis first. `lengths` holds B integers from 0 to T. Later steps are padding: their outputs
    are 0, and what they hold affects no result and no gradient. An example of length 0 keeps its
    state, for which None is zeros. `reverse` reads each example from its last step to its first.

    A cell from `tape.compile` is recorded once for any length, and the whole loop is one entry.

    >>> layer = tape.nn.Recurrent(tape.nn.DeltaRNNCell(3, 4))
    >>> y, h = layer(Graph(), np.ones((10, 2, 3)), lengths=[10, 7])
    >>> y.shape, h.shape
    ((10, 2, 4), (2, 4))
    >>> def add_row(g, token, total, table):
    ...     total = g.lookup(table, token) + total
    ...     return total, total
    >>> tape.nn.Recurrent(add_row)(Graph(), [1, 0, 1], 0, table=[[1], [10]])[0].data.tolist()
    [[10.0], [11.0], [21.0]]
    """

    def __init__(self, cell: Cell, reverse: bool = False, *, batch_first: bool = False) -> None:
        if isinstance(cell, type) or not callable(cell):
            raise TypeError(f"Recurrent: takes a cell, such as GRUCell(3, 4), not {cell!r}")
        self.cell, self.reverse = cell, checks.flag("Recurrent", "reverse", reverse)
        self.batch_first = checks.flag("Recurrent", "batch_first", batch_first)

    def forward(
        self, g: Graph, x: Operand, state: Any = None, lengths: ArrayLike | None = None,
        **context: object,
    ) -> tuple[Tensor, Any]:  # fmt: skip
        steps = self._features_or_ids(g, x)
        axes = _time_and_batch(steps)
        swaps = self.batch_first and len(axes) == 2
        if not axes or axes[swaps] == 0:
            both = batch_axes(self.batch_first)
            raise ValueError(
                f"Recurrent: x has shape {steps.shape}, but it must be ({both}, features) or "
                f"(time, features), or ids ({both}) or (time,), with at least one step"
            )
        y, state = self._run(g, swapped(g, steps) if swaps else steps, state, lengths, context)
        if swaps and y.shape[1:2] != axes[:1]:
            raise ValueError(
                "Recurrent: with batch_first, a cell's output must have the batch axis first, "
                f"but it has shape {y.shape[1:]} for a batch of {axes[0]}"
            )
        return swapped(g, y) if swaps else y, state

    def _features_or_ids(self, g: Graph, x: Operand) -> Tensor | Array:
        if not isinstance(x, Tensor) and as_array(x).dtype.kind in "iu":
            return checks.integers("Recurrent", "id", x)
        weight = first_tensor(self)
        return g.operands(x, *[] if weight is None else [weight])[0]  # a constant takes its dtype

    def _run(
        self, g: Graph, x: Any, state: Any, lengths: ArrayLike | None, context: Context
    ) -> tuple[Tensor, Any]:
        """The loop, over a tensor or ids with time first."""
        valid, order = _schedule(g, lengths, x, self.reverse)
        if isinstance(self.cell, Compiled):
            result = self.cell.run_over_time(g, _step, x, (state, context), valid, order)
            if result is not None:
                return result
        if valid is not None and isinstance(x, Tensor):
            x = _select(g, valid, x, _padding(g, g.stop_gradient(x), valid))
        elif valid is not None:
            x = safely_padded(x, valid)
        if self.reverse:
            x = _at(g, x, order)
        y, state = _loop(self.cell, g, x, valid, state, context)
        y = y if valid is None else _select(g, valid, y)
        return g.index(y, order) if self.reverse else y, state


def _loop(
    cell: Cell, g: Graph, x: Tensor | Array, valid: Array | None, state: object, context: Context
) -> tuple[Tensor, Any]:
    def step(state: object, x: Tensor | Array, valid: Array | None = None) -> tuple[Tensor, object]:
        return _step(cell, g, x, valid, state, context)

    sequences = [x] if valid is None else [x, valid]
    if g.watcher is not None and (result := g.watcher.loop(g, step, sequences, state)):
        return result
    outputs, all_start = [], valid is None or (not is_traced(valid) and valid[0].all())
    for t in range(len(x)):
        mask = None if valid is None or (t == 0 and all_start) else valid[t]
        y, state = _step(cell, g, _at(g, x, t), mask, state, context)
        outputs.append(y)
    return g.stack(outputs), state


def _time_and_batch(x: Tensor | Array) -> tuple[int, ...]:
    """The sizes of those two axes, or of time alone. Ids have no axis of features."""
    return x.shape[: -1 if isinstance(x, Tensor) else None][:2]


def _at(g: Graph, x: Tensor | Array, key: int | Order) -> Any:
    return g.index(x, key) if isinstance(x, Tensor) else x[key]


@op
def _padding(g: Graph, constant: Tensor, valid: Array) -> Tensor:
    return as_padding(g, safely_padded(g.data_of(constant), valid))


def _step(
    cell: Cell, g: Graph, x: Tensor | Array, valid: Array | None, state: object, context: Context
) -> tuple[Tensor, object]:
    """One call of the cell. An example that is not `valid` keeps its state."""
    result = cell(g, x, state, **context)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("Recurrent: a cell must return a pair, (output, state)")
    y, new = result
    if valid is None:
        return y, new
    _require_batch_first(y, valid)
    return y, _select_state(g, valid, new, state)


def _schedule(
    g: Graph, lengths: ArrayLike | None, x: Tensor | Array, reverse: bool
) -> tuple[Array | None, Order]:
    """Which steps are no padding, (T, B) or (T,); and the index that puts x in reading order."""
    T, batch = x.shape[0], _time_and_batch(x)[1:]
    if lengths is None:
        return None, np.s_[:: -1 if reverse else 1]
    valid = real_steps(g, "Recurrent", lengths, T, batch)
    if not reverse:
        return valid, np.s_[:]
    steps = arange(T).reshape(T, *[1] * len(batch))
    return valid, (np.where(valid, valid.sum(0) - 1 - steps, steps), *map(arange, batch))


def _select_state(g: Graph, valid: Array, new: object, old: object) -> object:
    """`_select` for each part of a state. A dict's parts are paired by key."""
    now = _by_keys(new)
    before = dict.fromkeys(now) if old is None else _by_keys(old)
    if now.keys() != before.keys():
        raise ValueError("Recurrent: with lengths, a cell's state must have one form at every step")
    parts = (None if x is None else _select(g, valid, x, before[keys]) for keys, x in now.items())
    return trees.mapped(lambda _: next(parts), new)


def _by_keys(state: object) -> dict[tuple[object, ...], Tensor | None]:
    parts, structure = trees.flatten(state)
    keys = [tuple(key for _, key in path) for path in trees.paths(structure)]
    return dict(zip(keys, parts, strict=True))


def _select(g: Graph, valid: Array, new: Tensor, old: Operand | None = None) -> Tensor:
    """`new` where `valid`, which covers its first axes, and `old` or else 0 elsewhere."""
    _require_batch_first(new, valid)
    valid = valid.reshape(valid.shape + (1,) * (new.ndim - valid.ndim))
    return g.where(valid, new, 0 if old is None else old)


def _require_batch_first(new: object, valid: Array) -> None:
    if not isinstance(new, Tensor) or new.shape[: valid.ndim] != valid.shape:
        found = f"one of shape {new.shape}" if isinstance(new, Tensor) else type(new).__name__
        raise ValueError(
            "Recurrent: with lengths, a cell's output and state must be tensors that have the "
            f"batch axis first, or tuples of them, not {found}"
        )
