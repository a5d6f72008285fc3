"""The mark of an op, and the one way in which tools see what happens on a tape."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar, cast

from tape import habits
from tape.kernels import Array

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Args = Sequence[Any]
Kwargs = dict[str, Any]


class Watcher:
    """What `tape.watcher` may hold. A subclass overrides what it wants to see."""

    inspects = True  # whether it must also see the ops inside a compiled function

    def call(self, function: Function, g: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run a function that is marked as an op."""
        return function(g, *args, **kwargs)

    def call_unary(self, function: Function, g: Any, x: Any) -> Any:
        return self.call(function, g, (x,), {})

    def call_binary(self, function: Function, g: Any, a: Any, b: Any) -> Any:
        return self.call(function, g, (a, b), {})

    def call_composite(self, function: Function, g: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run a function that is marked as a composite. Most tools want to see its ops."""
        return function(g, *args, **kwargs)

    def loop(self, g: Any, step: Function, sequences: Args, state: Any) -> tuple[Any, Any] | None:
        """Take over `y, state = step(state, *entries)` along the first axis of the sequences.

        Returns each y, stacked, and the last state. None leaves the loop to the caller.
        """
        return None

    def recorded(self, entry: Any) -> Any:
        """See the entry of any op, marked or not, and return the one to keep."""
        return entry

    def before_backward(self, tape: Any, output: Any, dy: Array) -> None:
        """Raise if the backward pass should not start."""

    def repeatably(self) -> AbstractContextManager[None]:
        """Inside this block, the same calls give the same entries, and none is left for later."""
        return nullcontext()


class Watched(Protocol):
    watcher: Watcher | None


def is_inspected(tape: Watched) -> bool:
    return tape.watcher is not None and tape.watcher.inspects


def _explain(function: Function, g: object, kwargs: Kwargs, habit: str = "ops.tanh(x)") -> None:
    """After a call has failed: raise if a habit from PyTorch is the cause."""
    if not hasattr(g, "watcher"):
        raise habits.missing_graph(function.__name__, g, habit) from None
    habits.explain_keywords(function, kwargs)


class _LeftOut:
    """The default of an op's last operand, so that a call without `g` gets as far as `_explain`."""

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("the op's last operand is missing")


_LEFT_OUT = _LeftOut()


def composite(function: F) -> F:
    """Mark one of our pure functions of ops, such as a loss: a lazy graph logs it as one call."""

    @functools.wraps(function)
    def marked(g: Any, *args: object, **kwargs: object) -> object:
        try:
            if g.watcher is None:
                return function(g, *args, **kwargs)
            return g.watcher.call_composite(function, g, args, kwargs)
        except (TypeError, AttributeError):
            _explain(function, g, kwargs, "losses.mse(x, y)")
            raise

    return cast(F, marked)


def op(function: F) -> F:
    """Mark `function(g, ...)` as a pure op: its results depend on its arguments alone.

    Any op runs on a graph and has higher derivatives. A marked one may read its inputs' `.data`
    and still be compiled, put off or exported. If it turns out not to be pure, its Python runs.

    >>> @tape.op
    ... def square(g, x):
    ...     (x,) = g.operands(x)
    ...     return g.record("square", x.data**2, (x,), lambda dy: x.accumulate(2 * x.data * dy))
    >>> tape.compile(square, backward=False)(3.0).item()
    9.0
    """
    if not callable(function):
        raise TypeError(f"tape.op: takes a function of (g, ...), not {type(function).__name__}")

    def marked(g: Watched, *args: object, **kwargs: object) -> object:
        try:
            if g.watcher is None:
                return function(g, *args, **kwargs)
            return g.watcher.call(function, g, args, kwargs)
        except (TypeError, AttributeError):
            _explain(function, g, kwargs)
            raise

    return _as_op(marked, function)


def unary_op(function: F) -> F:
    """`op` for a function of just `(g, x)`. Python takes a third of the time without `*args`."""

    def marked(g: Watched, x: object = _LEFT_OUT) -> object:
        try:
            return function(g, x) if g.watcher is None else g.watcher.call_unary(function, g, x)
        except AttributeError:
            _explain(function, g, {})
            raise

    return _as_op(marked, function)


def binary_op(function: F, explain: Callable[[str, Any, Any], object] | None = None) -> F:
    """Likewise for `(g, a, b)`. After a `ValueError`, `explain(name, a, b)` may raise a better."""

    def marked(g: Watched, a: object, b: object = _LEFT_OUT) -> object:
        try:
            if g.watcher is None:
                return function(g, a, b)
            return g.watcher.call_binary(function, g, a, b)
        except AttributeError:
            _explain(function, g, {})
            raise
        except ValueError:
            if explain:
                explain(function.__name__, a, b)
            raise

    return _as_op(marked, function)


def _as_op(marked: Callable[..., object], function: F) -> F:
    vars(marked)["is_op"] = True
    return cast(F, functools.wraps(function)(marked))
