"""Ops made of functions that were written for NumPy, PyTorch or JAX.

Each keeps its author's gradient, so `gradcheck` judges that. PyTorch and JAX are imported only when
an op is made for them.
"""

import contextlib
import functools
import importlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape import trees
from tape.callers import SourceLine, name_of, positional_names
from tape.checking.log import AdaptedBackward
from tape.core import Tensor
from tape.derivatives.inner import InnerGraph
from tape.graph import Graph
from tape.kernels import Array
from tape.tracing import Traced, Untraceable

Function = Callable[..., Any]
Gradients = Iterable[tuple[int, ArrayLike | None]]  # each with the position of its argument


def numpy_op(forward: Function, backward: Function, *, name: str | None = None) -> Function:
    """An op of a pair: `forward(*arrays) -> (y, cache)`, and `backward(dy, cache) -> dx`.

    For several inputs, `backward` returns a tuple with a gradient or None for each. Ids, settings
    and constants may be left out of it. If y is a tuple of arrays, so is dy.

    >>> square = tape.checking.numpy_op(lambda x: (x * x, x), lambda dy, x: 2 * x * dy)
    >>> tape.gradcheck(square, [0.5, -1.0]).passed
    True
    """
    _require_functions("numpy_op", forward, backward)
    source = _Source(name or name_of(forward), forward, backward)

    def op(g: Graph, *args: object, **settings: object) -> Tensor | tuple[Tensor, ...]:
        tensors = _operands(g, args)
        result = forward(*_filled(args, {i: x.data for i, x in tensors.items()}), **settings)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"{source.name}: forward must return a pair, (y, cache)")
        y, cache = result

        def gradients(*dys: Array) -> Gradients:
            dxs = _several(backward(dys if type(y) is tuple else dys[0], cache))
            given = [i for i in tensors if isinstance(args[i], Tensor)]
            wanted = [i for i in tensors if tensors[i].requires_grad]
            for positions in range(len(args)), tensors, given, wanted:
                if len(positions) == len(dxs):
                    return zip(positions, dxs, strict=True)
            raise ValueError(
                f"backward must return a gradient for each of {len(tensors)} inputs, and it "
                f"returns {len(dxs)}. Pass data that has none as Tensor(x, requires_grad=False)"
            )

        return source.record(g, _own_copies(y), tensors, gradients, cache)

    return source.named(op)


def torch_op(fn: Function, *, name: str | None = None) -> Function:
    """An op of a function of PyTorch's tensors, such as `MyFunction.apply`, with its gradient."""
    _require_functions("torch_op", fn)
    library = _Torch()
    return _library_op(library, fn, library.source(fn, name))


def jax_op(fn: Function, *, name: str | None = None) -> Function:
    """An op of a function of JAX's arrays, such as a `jax.custom_vjp`, with its gradient."""
    _require_functions("jax_op", fn)
    library = _Jax()
    return _library_op(library, fn, library.source(fn, name))


class _Source:
    """What an op shows of the user's code: its name, its arguments and its backward's line."""

    def __init__(self, name: str, forward: Function, backward: Function | None) -> None:
        self.name, self.backward = name, backward
        self._forward, self._arguments = forward, positional_names(forward)
        own = backward and inspect.unwrap(backward)
        code = own.__code__ if isinstance(own, FunctionType | MethodType) else None
        self._places = (SourceLine(code.co_filename, code.co_firstlineno),) if code else ()

    def named(self, op: Function) -> Function:
        graph = inspect.Parameter("graph", inspect.Parameter.POSITIONAL_ONLY)
        with contextlib.suppress(TypeError, ValueError):  # a built-in function has no signature
            parameters = [graph, *inspect.signature(self._forward).parameters.values()]
            op.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        op.__name__ = op.__qualname__ = self.name
        return op

    def record(
        self, g: Graph, y: Array | tuple[Array, ...], tensors: dict[int, Tensor],
        gradients: Callable[..., Gradients], cache: object = None,
    ) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
        def closure(*dys: Array) -> None:
            for i, dx in gradients(*dys):
                if dx is not None and i in tensors:
                    tensors[i].accumulate(dx)

        inputs = {name: tensors[i] for i, name in enumerate(self._arguments) if i in tensors}
        backward = AdaptedBackward(closure, {"the cache": cache, **inputs}, self._places)
        return g.record(self.name, y, tuple(tensors.values()), backward)


class _Torch:
    title = "PyTorch"
    float64_errors = RuntimeError, ValueError  # such as a module with float32 weights raises

    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")

    def source(self, fn: Function, name: str | None) -> _Source:
        base = self.torch.autograd.Function
        rule = _rule_in(fn, lambda x: isinstance(x, type) and issubclass(x, base))
        forward = fn.forward if isinstance(fn, self.torch.nn.Module) else fn
        if rule and fn == rule.apply:
            takes_context = rule.setup_context is base.setup_context
            forward = functools.partial(rule.forward, None) if takes_context else rule.forward
        return _Source(name or name_of(rule or fn), forward, rule and rule.backward)

    def precision(self, is_double: bool) -> Any:
        """A block in which the library can differentiate in this precision."""
        return self.torch.enable_grad()

    def theirs(self, x: Array) -> object:
        x = np.require(x, requirements=["C", "W"])  # mostly no copy, so that a write to it is seen
        return self.torch.from_numpy(x)

    def ours(self, x: Any) -> Array:
        if not self.torch.is_tensor(x):
            raise TypeError(f"torch_op: fn must return tensors, not {type(x).__name__}")
        return np.array(x.detach().cpu().numpy())

    def vjp(self, fn: Function, xs: Sequence[Any], again: bool = False) -> tuple[object, Function]:
        """fn(*xs), and a function from its dys to the gradients. Those may be None, for zeros."""
        xs = [x if x.requires_grad else x.detach().requires_grad_() for x in xs]
        result = fn(*xs)

        def pull(dys: Sequence[object]) -> list[object]:
            ys = _several(result)
            kept = [i for i, y in enumerate(ys) if y.requires_grad]
            dxs = self.torch.autograd.grad(
                [ys[i] for i in kept], xs, [dys[i] for i in kept],
                retain_graph=True, create_graph=again, allow_unused=True,
            ) if kept else [None] * len(xs)  # fmt: skip
            pairs = zip(xs, dxs, strict=True)
            return [x.new_zeros(x.shape) if again and dx is None else dx for x, dx in pairs]

        return result, pull


class _Jax:
    title = "JAX"
    float64_errors = ()  # it promotes what is in float32

    def __init__(self) -> None:
        self.jax = importlib.import_module("jax")

    def source(self, fn: Function, name: str | None) -> _Source:
        rule = _rule_in(fn, lambda x: isinstance(x, self.jax.custom_vjp))
        return _Source(name or name_of(rule or fn), fn, rule and rule.bwd)

    def precision(self, is_double: bool) -> Any:
        home = self.jax if hasattr(self.jax, "enable_x64") else self.jax.experimental  # by version
        return home.enable_x64(True) if is_double else contextlib.nullcontext()

    def theirs(self, x: Array) -> object:
        return self.jax.numpy.array(x)

    def ours(self, x: object) -> Array:
        return np.array(x)

    def vjp(
        self, fn: Function, xs: Sequence[object], again: bool = False
    ) -> tuple[object, Function]:
        def floats(*xs: object) -> list[object]:
            return [1.0 * y for y in _several(fn(*xs))]

        def pull(dys: Sequence[Any]) -> object:  # not sooner, as JAX is slow to trace
            ys, back = self.jax.vjp(floats, *xs)
            return back([dy.astype(y.dtype) for y, dy in zip(ys, dys, strict=True)])

        return fn(*xs), pull


def _library_op(library: _Torch | _Jax, fn: Function, source: _Source) -> Function:
    """On an inner graph, the op's backward pass is a second such op, on the outer graph.

    A function that fails in float64 is tried in float32, unless it has worked in float64 before.
    """
    takes_float64 = False

    def op(g: Graph, *args: object, **settings: object) -> Tensor | tuple[Tensor, ...]:
        nonlocal takes_float64
        tensors = _operands(g, args)
        varying = [i for i, x in tensors.items() if x.requires_grad]
        is_double = any(x.dtype == np.float64 for x in tensors.values())
        trace, outer = None, None
        if isinstance(g, InnerGraph):
            trace, outer = g.trace, weakref.proxy(g.outer)
            if trace.depth > 1:
                raise Untraceable(f"{library.title} inside two transforms", source.name)

        def plain(x: Array, dtype: type | None = None) -> Array:
            return np.asarray(x if trace is None else trace.array(x), dtype)

        def arguments(dtype: type | None) -> list[object]:
            given = _filled(args, {i: plain(x.data, dtype) for i, x in tensors.items()})
            return [library.theirs(x) if isinstance(x, np.ndarray) else x for x in given]

        def bound(*xs: object) -> object:
            y = fn(*_filled(given, dict(zip(varying, xs, strict=True))), **settings)
            return tuple(trees.flatten(y)[0]) if isinstance(y, tuple | list) else y

        with library.precision(is_double):
            try:
                given = arguments(None)
                result, pull = library.vjp(bound, [given[i] for i in varying])
                takes_float64 |= is_double
            except library.float64_errors:
                if takes_float64 or not is_double:
                    raise
                given = arguments(np.float32)
                result, pull = library.vjp(bound, [given[i] for i in varying])
            ys = tuple(library.ours(y) for y in _several(result))

        def gradients(*dys: Array) -> Gradients:
            with library.precision(is_double):
                if trace is not None and trace.is_recording:
                    second = _backward_op(library, source, bound, [given[i] for i in varying], ys)
                    values = map(trace.outer_value, [*[tensors[i].data for i in varying], *dys])
                    return zip(varying, map(trace.traced, second(outer, *values)), strict=True)
                dxs = zip(varying, pull([library.theirs(plain(dy)) for dy in dys]), strict=True)
                return [(i, library.ours(dx)) for i, dx in dxs if dx is not None]

        return source.record(g, ys if isinstance(result, tuple) else ys[0], tensors, gradients)

    return source.named(op)


def _backward_op(
    library: _Torch | _Jax, source: _Source, fn: Function, xs: list[object], ys: tuple[Array, ...]
) -> Function:
    """The backward pass as an op of `(*xs, *dys)`, once a trial has shown that it serves."""

    def gradient(*values: object) -> tuple[object, ...]:
        return tuple(library.vjp(fn, values[: len(xs)], again=True)[1](values[len(xs) :]))

    lack = f"{source.name} has no second derivative"
    refusal = f"{lack}: {library.title} cannot differentiate its backward"
    pairs = zip(ys, _several(fn(*xs)), strict=True)
    if not all(np.allclose(y, library.ours(again), equal_nan=True) for y, again in pairs):
        raise TypeError(f"{lack}: it gives another result in each call")
    ramps = [np.arange(1, y.size + 1, dtype=np.result_type(y, "f")).reshape(y.shape) for y in ys]
    try:
        dxs, pull = library.vjp(gradient, [*xs, *map(library.theirs, ramps)])
        by_dy = pull(dxs)[len(xs) :]
    except Exception as error:
        raise TypeError(f"{refusal}. {type(error).__name__}: {error}") from error
    if all(one is None for one in by_dy) and any(library.ours(dx).any() for dx in _several(dxs)):
        raise TypeError(f"{refusal}, which is `once_differentiable`, or leaves it for NumPy")
    second = _Source(f"{source.name}.backward", gradient, source.backward)
    return _library_op(library, gradient, second)


def _operands(g: Graph, args: Sequence[Any]) -> dict[int, Tensor]:
    """By position, the tensors and the arrays of floats. Ids and settings are neither."""

    def is_operand(x: object) -> bool:
        if isinstance(x, list):
            return bool(x) and np.asarray(x).dtype.kind == "f"
        return isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.dtype.kind == "f")

    found = {i: x for i, x in enumerate(args) if is_operand(x)}
    return dict(zip(found, g.operands(*found.values()), strict=True))


def _filled(args: Sequence[object], values: dict[int, object]) -> list[object]:
    return [values.get(i, np.array(x) if type(x) is list else x) for i, x in enumerate(args)]


def _several(x: object) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def _own_copies(y: object) -> Any:
    """A forward pass may return its input, or a view of it, or a plain number."""
    if type(y) is tuple:
        return tuple(map(_own_copies, y))
    return y.copy() if isinstance(y, np.ndarray | np.generic | Traced) else np.array(y, float)


def _rule_in(fn: Function, is_rule: Callable[[object], bool]) -> Any:
    """The `autograd.Function` or `custom_vjp` that `fn` is, or the one that a lambda calls."""
    found = [fn.__self__ if inspect.ismethod(fn) else fn]
    if inspect.isfunction(fn) and fn.__name__ == "<lambda>":
        variables = inspect.getclosurevars(fn)
        found = [*variables.nonlocals.values(), *variables.globals.values()]
    rules = list(filter(is_rule, found))
    return rules[0] if len(rules) == 1 else None


def _require_functions(caller: str, *functions: object) -> None:
    for one in functions:
        if not callable(one):
            raise TypeError(f"{caller}: takes a function, not {type(one).__name__}")
