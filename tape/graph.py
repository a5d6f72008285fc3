"""`Graph`: the plain graph, with `lazy=`, `debug=` and the ways to look inside it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tape.core import Entry
from tape.lazy.watcher import Lazy
from tape.plain_graph import PlainGraph
from tape.recorder.symbolic_graph import SymbolicGraph
from tape.viewing import diagrams, listing, page, stepping
from tape.viewing.debugging import Debugger


class Graph(PlainGraph):
    """Records ops as they run, so that `backward` can replay them. Make one for each step.

    `record=False` keeps nothing, for inference. `training` (by default as `record`) switches
    dropout and noise on, and they draw from `rng`. `debug=True` stops at the first op that makes
    a NaN, and shows where. `lazy=True` puts small ops off until a value is
    needed, and then runs them together. Inside `with graph:`, operators record on it.

    >>> x = Tensor(3.0)
    >>> with Graph() as g:
    ...     y = x * x + g.tanh(x - 3)
    >>> g.backward(y)
    >>> float(x.grad)
    7.0
    """

    _lazy: Lazy | None = None

    def __init__(
        self,
        *,
        record: bool = True,
        training: bool | None = None,
        rng: np.random.Generator | None = None,
        debug: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(record=record, training=training, rng=rng)
        if debug:
            self.watcher = Debugger()
        elif lazy:
            self.watcher = self._lazy = Lazy(self._pass, self._entries, Recorder)

    def __iter__(self) -> Iterator[Entry]:
        return super().__iter__() if self._lazy is None else self._lazy.entries(self)

    def __len__(self) -> int:
        return super().__len__() if self._lazy is None else self._lazy.count()

    # Looking inside
    __repr__ = listing.as_text
    _repr_html_ = listing.as_html
    backward_steps = stepping.backward_steps
    to_dot = diagrams.to_dot
    to_mermaid = diagrams.to_mermaid
    to_html = page.to_html


class Recorder(SymbolicGraph, Graph):
    """The graph that a user's function is handed while it is recorded."""

    stands_for = Graph
