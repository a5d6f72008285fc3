"""`Recurrent`: any cell, run over a sequence."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape import trees
from tape.core import Operand, Tensor
from tape.graph import Graph
from tape.nn.module import Module, members
from tape.ops import checks
from tape.ops.checks import shape_of


class Recurrent(Module):
    """Runs `h, state = cell(g, x[t], state)` for each step, and returns all h and the last state.

    x is (T, B, features) or (T, features). The state has the cell's own form: a tensor, or nested
    tuples, lists and dicts of them, with the batch axis first. `lengths` holds B integers from 1
    to T. Later steps are padding: their outputs are 0, and what they hold affects no result and no
    gradient.

    >>> layer = tape.nn.Recurrent(tape.nn.DeltaRNNCell(3, 4))
    >>> y, h = layer(Graph(), np.ones((10, 2, 3)), lengths=[10, 7])
    >>> y.shape, h.shape
    ((10, 2, 4), (2, 4))
    """

    def __init__(self, cell: Callable[..., tuple[Tensor, Any]]) -> None:
        if isinstance(cell, type) or not callable(cell):
            raise TypeError(f"Recurrent: takes a cell, such as GRUCell(3, 4), not {cell!r}")
        self.cell = cell

    def forward(
        self, g: Graph, x: Operand, state: Any = None, lengths: ArrayLike | None = None
    ) -> tuple[Tensor, Any]:
        weights = (w for _, w in members(self, results=True) if isinstance(w, Tensor))
        x = g.operands(x, *islice(weights, 1))[0]  # a constant takes the cell's dtype
        if x.ndim < 2 or len(x) == 0:
            raise ValueError(
                f"Recurrent: x has shape {x.shape}, but it must be (time, batch, features) or "
                "(time, features), with at least one step"
            )
        valid = None if lengths is None else _valid_steps(g, lengths, x)
        if valid is not None:
            # The cell still runs on padding, and a NaN there would reach its weights' gradients
            # as 0·NaN. It may not be safe on zeros either, so it gets the example's first step.
            x = _select(g, valid, x, g.stop_gradient(g.index(x, 0)))
        outputs = []
        for t in range(len(x)):
            result = self.cell(g, g.index(x, t), state)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise TypeError("Recurrent: a cell must return a pair, (output, state)")
            outputs.append(result[0])
            if valid is None or t == 0:  # every example has a first step
                state = result[1]
            else:
                state = _select_state(g, g.index(valid, t), result[1], state)
        y = g.stack(outputs)
        return y if valid is None else _select(g, valid, y, 0), state


def _valid_steps(g: Graph, lengths: Any, x: Tensor) -> Tensor:
    """(T, B), or (T,) for one example: zero at padding, and positive before it."""
    T, batch = len(x), x.shape[1:-1][:1]
    if shape_of(lengths) not in ([batch] if batch else [(), (1,)]):
        raise ValueError(
            f"Recurrent: lengths has shape {shape_of(lengths)}, but x of shape {x.shape} "
            "needs one length for each example"
        )
    g.check_values(partial(checks.require_lengths, "Recurrent", T), lengths)
    steps = np.arange(T, dtype=x.dtype)
    return g.relu(g.sub(lengths, steps[:, None] if batch else steps))


def _select_state(g: Graph, valid: Tensor, new: Any, old: Any) -> Any:
    """`_select` for each part of a state. A dict's parts are paired by key."""
    now, before = _by_keys(new), _by_keys(old)
    if now.keys() != before.keys():
        raise ValueError("Recurrent: with lengths, a cell's state must have one form at every step")
    parts = (_select(g, valid, part, before[keys]) for keys, part in now.items())
    return trees.mapped(lambda _: next(parts), new)


def _by_keys(state: Any) -> dict[tuple[Any, ...], Any]:
    parts, structure = trees.flatten(state)
    keys = [tuple(key for _, key in path) for path in trees.paths(structure)]
    return dict(zip(keys, parts, strict=True))


def _select(g: Graph, valid: Tensor, new: Any, old: Any) -> Any:
    """`new` where `valid`, which covers its first axes, and `old` elsewhere."""
    if new is None:
        return None
    if not isinstance(new, Tensor) or new.shape[: valid.ndim] != valid.shape:
        found = f"one of shape {new.shape}" if isinstance(new, Tensor) else type(new).__name__
        raise ValueError(
            "Recurrent: with lengths, a cell's output and state must be tensors that have the "
            f"batch axis first, or tuples of them, not {found}"
        )
    return g.where(g.reshape(valid, valid.shape + (1,) * (new.ndim - valid.ndim)), new, old)
