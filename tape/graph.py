"""`Graph`: the plain graph, with `lazy=`, `debug=` and the ways to look inside it."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Entry, Tensor
from tape.lazy.watcher import Lazy
from tape.plain_graph import PlainGraph
from tape.recorder.symbolic_graph import SymbolicGraph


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
            from tape.viewing.debugging import Debugger

            self.watcher = Debugger()
        elif lazy:
            self.watcher = self._lazy = Lazy(self._pass, self._entries, Recorder)

    def __iter__(self) -> Iterator[Entry]:
        return super().__iter__() if self._lazy is None else self._lazy.entries(self)

    def __len__(self) -> int:
        return super().__len__() if self._lazy is None else self._lazy.count()

    # Looking inside. The viewers stand above the graph, and are imported when they are used.

    def __repr__(self) -> str:
        from tape.viewing import listing

        return listing.as_text(self)

    def _repr_html_(self) -> str:
        from tape.viewing import listing

        return listing.as_html(self)

    def backward_steps(
        self, output: Tensor | None = None, grad: ArrayLike | None = None
    ) -> Iterator[Entry]:
        """`backward` as a loop, which yields each entry just after its closure has run."""
        from tape.viewing import stepping

        return stepping.backward_steps(self, output, grad)

    def to_dot(self, *, start: int = 0, limit: int = 100) -> str:
        """Graphviz text that draws up to `limit` entries from `start`."""
        from tape.viewing import diagrams

        return diagrams.to_dot(self, start=start, limit=limit)

    def to_mermaid(self, *, start: int = 0, limit: int = 100) -> str:
        """Mermaid text that draws up to `limit` entries from `start`."""
        from tape.viewing import diagrams

        return diagrams.to_mermaid(self, start=start, limit=limit)

    def to_html(
        self, path: str | os.PathLike[str] | None = None, *, output: Tensor | None = None,
        grad: ArrayLike | None = None, start: int = 0, limit: int | None = None,
    ) -> str:  # fmt: skip
        """A page that steps forward and backward through the tape, also written to `path`."""
        from tape.viewing import page

        return page.to_html(self, path, output=output, grad=grad, start=start, limit=limit)


class Recorder(SymbolicGraph, Graph):
    """The graph that a user's function is handed while it is recorded."""

    stands_for = Graph
