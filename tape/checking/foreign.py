"""What the adapters share: handing tensors to code that knows none, and recording its gradient."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tape.callers import SourceLine, positional_names
from tape.checking.log import AdaptedBackward, NoGradient
from tape.checking.problem import Float64Graph, Problem, is_one_array, leaves_of, rebuilt
from tape.checking.report import listed
from tape.core import Tensor
from tape.derivatives.inner import InnerGraph
from tape.graph import Graph
from tape.kernels import Array

T = TypeVar("T")
Function = Callable[..., Any]
Gradients = Iterable[tuple[int, ArrayLike | None]]  # each with the number of its tensor


class Arguments:
    """Those of one call, and the `tensors` among them by their numbers as leaves.

    An array of floats is a tensor. A container without tensors is a setting, and is passed on as
    it is, so that the function may keep things in it.
    """

    def __init__(self, g: Graph, args: Sequence[Any], names: Sequence[str]) -> None:
        self.args, self.names, self._leaves = args, list[str](), list[Any]()
        self._spans, found = list[range](), {}
        for i, arg in enumerate(args):
            unnamed = f"x{i}" if len(args) > 1 else "x"
            leaves = leaves_of(arg, names[i] if i < len(names) else unnamed)
            self._spans.append(range(len(self.names), len(self.names) + len(leaves)))
            is_open = _depth(arg) == 0 or any(isinstance(x, Tensor) for _, x in leaves)
            for k, (name, x) in enumerate(leaves, len(self.names)):
                self.names.append(name)
                self._leaves.append(x)
                if is_open and (isinstance(x, Tensor) or _is_floats(x)):
                    found[k] = x
        self.tensors = dict(zip(found, g.operands(*found.values()), strict=True))

    def filled(self, values: Mapping[int, object], convert: Function = lambda x: x) -> list[object]:
        """The arguments with these values for the tensors. Arrays of ids are converted."""

        def leaf(k: int) -> object:
            x = np.array(self._leaves[k]) if _is_list(self._leaves[k]) else self._leaves[k]
            return values[k] if k in values else convert(x) if isinstance(x, np.ndarray) else x

        return [
            rebuilt(arg, map(leaf, span)) if _depth(arg) == 0 or self._held(i) else arg
            for i, (arg, span) in enumerate(zip(self.args, self._spans, strict=True))
        ]

    def is_container(self, position: int) -> bool:
        return _depth(self.args[position]) > 0

    def is_one_gradient(self, dxs: object, position: int) -> bool:
        """Whether `dxs` is for that argument alone, and not a tuple for several."""
        arg = self.args[position]
        if not isinstance(dxs, tuple | list) or not isinstance(arg, tuple | list):
            return not isinstance(dxs, tuple | list)
        return _depth(dxs) == _depth(arg) > 0 and (len(dxs) == len(arg) or type(dxs) is list)

    def owners(self, dxs: object) -> dict[int, object]:
        """The gradients by their argument's position. Those that need none may be left out."""
        everything = range(len(self.args))
        first = next(filter(self._held, everything), 0)
        several: Any = (dxs,) if self.is_one_gradient(dxs, first) else dxs
        numbers = [i for i, x in enumerate(self.args) if _is_number(x)]
        dicts = [i for i, x in enumerate(self.args) if isinstance(x, dict)]
        optional = numbers if any(isinstance(dx, dict) for dx in several) else numbers + dicts
        floats = [i for i in everything if self._held(i) or i in numbers]
        given = [i for i in floats if not _is_floats(self.args[i])]
        wanted = [i for i in floats if any(self.tensors[k].requires_grad for k in self._held(i))]
        for dropped in range(len(optional) + 1):  # dicts first, and then numbers from the last
            for positions in everything, floats, given, wanted:
                kept = [i for i in positions if i not in optional[len(optional) - dropped :]]
                if len(kept) == len(several):
                    return dict(zip(kept, several, strict=True))
        raise NoGradient(
            f"there must be a gradient for each of {len(set(floats) - set(optional))} inputs, and "
            f"there are {len(several)}. Pass data that has none as Tensor(x, requires_grad=False)"
        )

    def matched(self, op: str, owners: Mapping[int, object]) -> dict[int, Any]:
        """Those gradients by their tensor's number. It raises if one that wants it has none."""
        declined = [i for i, dx in owners.items() if dx is None and isinstance(self.args[i], dict)]
        owners = {i: dx for i, dx in owners.items() if i not in declined}
        left = [k for i in range(len(self.args)) if i not in owners for k in self._held(i)]
        if left := [k for k in left if self.tensors[k].requires_grad]:
            raise NoGradient(
                f"{op}: it gives no gradient for {listed([self.names[k] for k in left])}. Pass a "
                "plain array or number there, or a tensor with requires_grad=False",
                [self.tensors[k] for k in left],
            )
        found: dict[int, Any] = {}
        for i, dx in owners.items():
            if self._held(i):
                found.update(zip(self._spans[i], in_order(op, self.args[i], dx), strict=True))
        return found

    def _held(self, position: int) -> list[int]:
        return [k for k in self._spans[position] if k in self.tensors]


def in_order(op: str, tree: Any, dxs: Any) -> Iterator[Any]:
    """For each leaf of `tree` its gradient, or None. They come in a container of the same form."""
    if _depth(tree) == 0 == _depth(dxs):
        yield dxs
    elif dxs is None:
        yield from [None] * len(leaves_of(tree, ""))
    elif isinstance(tree, dict) and isinstance(dxs, dict):
        if strays := [repr(key) for key in dxs if key not in tree]:
            keys = listed(list(map(repr, tree)))
            raise ValueError(
                f"{op}: the gradients' keys must be among {keys}, unlike {listed(strays)}"
            )
        for key, part in tree.items():
            yield from in_order(op, part, dxs.get(key))
    elif _depth(tree) and isinstance(dxs, tuple | list) and len(dxs) == len(tree):
        for part, dx in zip(tree.values() if isinstance(tree, dict) else tree, dxs, strict=True):
            yield from in_order(op, part, dx)
    else:
        forms = f"{_form(tree)} needs gradients in that form, and they come as {_form(dxs)}"
        raise ValueError(f"{op}: {forms}")


class Source:
    """What an op shows of the user's code: its name, its arguments and its backward's line."""

    def __init__(
        self, name: str, forward: Function, backward: Function | None, dy: str = "dy"
    ) -> None:
        self.name, self.backward, self._dy = name, backward, dy
        self._forward, self._arguments = forward, positional_names(forward)
        own = backward and inspect.unwrap(backward)
        code = own.__code__ if isinstance(own, FunctionType | MethodType) else None
        self._places = (SourceLine(code.co_filename, code.co_firstlineno),) if code else ()
        self._takes_float64 = False

    def named(self, op: Function) -> Function:
        graph = inspect.Parameter("graph", inspect.Parameter.POSITIONAL_ONLY)
        with contextlib.suppress(TypeError, ValueError):  # a built-in function has no signature
            parameters = [graph, *inspect.signature(self._forward).parameters.values()]
            op.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        op.__name__ = op.__qualname__ = self.name
        return op

    def arguments(self, g: Graph, args: Sequence[object], weights: object = None) -> Arguments:
        """Any `weights` come first, and go by their own names."""
        if weights is None:
            return Arguments(g, args, self._arguments)
        name = "" if isinstance(weights, dict) else "weights"
        return Arguments(g, [weights, *args], [name, *self._arguments])

    def run(self, call: Arguments, forward: Callable[[type | None], T]) -> T:
        """`forward(None)`, or `forward(np.float32)` for code that has never worked in float64."""
        is_double = any(x.dtype == np.float64 for x in call.tensors.values())
        try:
            result = forward(None)
        except Exception:  # each library, and each `assert`, refuses a dtype in its own way
            if is_double and not self._takes_float64:
                with contextlib.suppress(Exception):  # then the dtype was not the trouble
                    return forward(np.float32)
            raise
        self._takes_float64 |= is_double
        return result

    def record(
        self, g: Graph, y: Array | tuple[Array, ...], call: Arguments,
        gradients: Callable[..., Gradients], saved: Mapping[str, object],
    ) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
        tensors = call.tensors

        def closure(*dys: Array) -> None:
            for k, dx in gradients(*dys):
                if dx is not None and k in tensors:
                    tensors[k].accumulate(dx)

        inputs = {call.names[k]: x for k, x in tensors.items()}
        backward = AdaptedBackward(closure, {**saved, **inputs}, self._places, self._dy)
        return g.record(self.name, y, tuple(tensors.values()), backward)


def problem_of(g: object) -> Problem | None:
    """The check that is running on this graph, if one is."""
    while isinstance(g, InnerGraph):
        g = g.outer
    return g.problem if isinstance(g, Float64Graph) else None


def require_functions(caller: str, *functions: object) -> None:
    for one in functions:
        if not callable(one):
            raise TypeError(f"{caller}: takes a function, not {type(one).__name__}")


def _depth(x: Any) -> int:
    """How many containers lie around the first leaf."""
    if not isinstance(x, dict | list | tuple) or is_one_array(x):
        return 0
    return 1 + _depth(next(iter(x.values() if isinstance(x, dict) else x), None))


def _form(x: Any) -> str:
    return f"a {type(x).__name__} of {len(x)}" if _depth(x) else "one array"


def _is_list(x: object) -> bool:
    return type(x) is list and bool(x)


def _is_floats(x: Any) -> bool:
    is_array = isinstance(x, np.ndarray) or (_is_list(x) and is_one_array(x))
    return is_array and np.asarray(x).dtype.kind == "f"


def _is_number(x: object) -> bool:
    return isinstance(x, float | np.floating) or (isinstance(x, Tensor) and x.shape == ())
