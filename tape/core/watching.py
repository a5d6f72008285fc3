"""The mark of an op, and the one way in which tools see what happens on a tape."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Watcher:
    """What `tape.watcher` may hold. A subclass overrides what it wants to see."""

    def call(self, function: Callable[..., Any], g: Any, args: Any, kwargs: Any) -> Any:
        """Run a function that is marked as an op."""
        return function(g, *args, **kwargs)

    def recorded(self, entry: Any) -> Any:
        """See the entry of any op, marked or not, and return the one to keep."""
        return entry

    def before_backward(self, tape: Any, output: Any, dy: Any) -> None:
        """Raise if the backward pass should not start."""


def op(function: F) -> F:
    """Mark `function(g, ...)` as a pure op: its results depend on its arguments alone.

    Any op runs on a graph and has higher derivatives. `tape.compile` runs an op's Python only once,
    and so takes only the marked ones.

    >>> @tape.op
    ... def square(g, x):
    ...     (x,) = g.operands(x)
    ...     return g.record("square", x.data**2, (x,), lambda dy: x.accumulate(2 * x.data * dy))
    >>> tape.compile(square, backward=False)(3.0).item()
    9.0
    """
    if not callable(function):
        raise TypeError(f"tape.op: takes a function of (g, ...), not {type(function).__name__}")

    @functools.wraps(function)
    def marked(g: Any, *args: Any, **kwargs: Any) -> Any:
        if g.watcher is not None:
            return g.watcher.call(function, g, args, kwargs)
        if kwargs or not 0 < len(args) < 3:
            return function(g, *args, **kwargs)
        # Python makes these two calls much more quickly than the general one.
        return function(g, args[0], args[1]) if len(args) == 2 else function(g, args[0])

    marked.is_op = True  # type: ignore[attr-defined]
    return cast(F, marked)
