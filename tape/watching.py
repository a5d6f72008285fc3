"""A graph that sees each op call, for tools such as the profiler and the compiler."""

import functools
from collections.abc import Callable
from typing import Any

from tape import ops
from tape.graph import Graph

_OPS = frozenset(ops.__all__)


class WatchedGraph(Graph):
    """Sends every `g.op(...)` through `around`, those inside a composed op too."""

    def around(self, name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the op called `name`. Subclasses do their work before and after."""
        return op(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        return functools.partial(self.around, name, found) if name in _OPS else found
