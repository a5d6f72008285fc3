"""Compiling, unasked and without a word, a call that keeps coming back.

The transforms use it for calls on arrays, where tracing costs many times what the arithmetic does.
As with `tape.compile`, the Python is skipped only while its guard shows that it would do the same.
"""

import contextlib
import functools
import math
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tape import trees
from tape.compiler.function import Compiled
from tape.core import locks
from tape.graph import Graph, Recorder
from tape.recorder.guard import purity
from tape.recorder.guard.builder import Guard
from tape.recorder.refusal import Refusal
from tape.state.wrappers import Wrapper

PATIENCE = 3  # calls that run their Python before the next is recorded
_MOST = 16  # calls that are remembered
_MOST_PARTS = 64  # of a container that is compared by what it holds
_MOST_NODES, _MOST_BYTES = 30_000, 1 << 27  # of a program; a larger one would not pay for itself


class _Quiet(Compiled[Any]):
    def _require_worthwhile(self, g: Recorder, guard: Guard) -> None:
        super()._require_worthwhile(g, guard)
        nodes = g.program.nodes
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in nodes)
        if len(nodes) > _MOST_NODES or size > _MOST_BYTES:
            raise Refusal("is too large")

    def _run_python(self, *_: object) -> object:
        return NotImplemented


class _Seen:
    """Until it is compiled, it keeps no tensor, array or module alive."""

    def __init__(self, held: list[object]) -> None:
        self.held, self.count = held, 0
        self.compiled: _Quiet | None = None


_seen: dict[Hashable, _Seen] = {}  # last used last
_lock = locks.new_lock()


def call(
    fn: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object],
    recorder: Callable[[bool, bool], Recorder],
) -> Any:  # fmt: skip
    """What `fn(g, *args, **kwargs)` gives in inference, or else `NotImplemented`."""
    if "raise" in np.geterr().values():  # which a plan would not
        return NotImplemented
    held: list[object] = []
    leaves, structure = trees.flatten((args, kwargs))
    forms = [(type(x), getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves]
    identity = _identity(fn, held, {})
    key = identity, structure, repr(forms)
    with _lock:
        seen = _seen[key] = _seen.pop(key, _Seen(held))
        if len(_seen) > _MOST:
            del _seen[next(iter(_seen))]
        compiled = seen.compiled
        earlier = fn if compiled is None else compiled._fn
        if earlier is not fn and _identity(earlier, [], {}) != identity:
            compiled, seen.count = None, 0  # a variable of the earlier closure has been set since
        seen.count += 1
        if compiled is None and seen.count > PATIENCE:
            compiled = _Quiet(fn, Graph(record=False), False, False, recorder)
        seen.compiled = compiled
    with contextlib.suppress(Exception):  # it has no effects, so the Python may have the last word
        if compiled is not None:
            return compiled(*args, **kwargs)
    return NotImplemented


def _identity(x: Any, held: list[object], visited: dict[int, tuple[int, object]]) -> object:
    """What is equal for two functions that are made of the same code and the very same objects.

    So a `lambda` that is written inside a loop counts as one function. Numbers in the result stand
    for objects, and stay theirs for as long as `held` is kept.
    """
    kind: Any = type(x)
    parts = None
    if purity.is_constant(kind) and kind not in (object, types.CodeType):
        return kind, repr(x)
    if kind is types.FunctionType:
        cells = []
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                cells.append(cell.cell_contents)
        parts = x.__code__, id(x.__globals__), x.__defaults__, x.__kwdefaults__, vars(x), *cells
    elif kind is types.MethodType:
        parts = x.__func__, x.__self__
    elif issubclass(kind, Wrapper):
        parts = x.__wrapped__, x.settings
    elif kind is functools.partial:
        parts = x.func, x.args, x.keywords
    elif (kind in (list, dict) or issubclass(kind, tuple)) and len(x) <= _MOST_PARTS:
        parts = (*x, *x.values()) if kind is dict else x
    if parts is not None:
        if id(x) in visited:
            return "again", visited[id(x)][0]
        visited[id(x)] = len(visited), x
        return kind, *[_identity(part, held, visited) for part in parts]
    held.append(weakref.ref(x) if kind.__weakrefoffset__ else x)  # one for as long as x lives
    return id(held[-1])
