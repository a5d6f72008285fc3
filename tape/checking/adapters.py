"""Ops made of functions that were written for NumPy, PyTorch or JAX.

Each keeps its author's gradient, so `gradcheck` judges that. PyTorch and JAX are imported only when
an op is made for them.
"""

import contextlib
import functools
import importlib
import inspect
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tape import trees
from tape.core import Tensor
from tape.derivatives.nested import InnerGraph
from tape.graph import Graph
from tape.kernels import Array
from tape.tracing import Untraceable

Function = Callable[..., Any]


def numpy_op(forward: Function, backward: Function, *, name: str | None = None) -> Function:
    """An op of a pair: `forward(*arrays) -> (y, cache)`, and `backward(dy, cache) -> dx`.

    For several inputs, `backward` returns a tuple with a gradient or None for each. Ids, settings
    and constants may be left out of it. If y is a tuple of arrays, so is dy.

    >>> square = tape.checking.numpy_op(lambda x: (x * x, x), lambda dy, x: 2 * x * dy)
    >>> tape.gradcheck(square, [0.5, -1.0]).passed
    True
    """
    name = _name("numpy_op", name, forward, backward)

    def op(g: Graph, *args: Any, **settings: Any) -> Any:
        tensors = _operands(g, args)
        result = forward(*_filled(args, {i: x.data for i, x in tensors.items()}), **settings)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"{name}: forward must return a pair, (y, cache)")
        y, cache = result

        def closure(*dys: Array) -> None:
            dxs = _several(backward(dys if type(y) is tuple else dys[0], cache))
            given = [i for i in tensors if isinstance(args[i], Tensor)]
            wanted = [i for i in tensors if tensors[i].requires_grad]
            choices = range(len(args)), list(tensors), given, wanted
            if (slots := next((c for c in choices if len(c) == len(dxs)), None)) is None:
                raise ValueError(
                    f"backward must return a gradient for each of {len(tensors)} inputs, and it "
                    f"returns {len(dxs)}. Pass data that has none as Tensor(x, requires_grad=False)"
                )
            for i, dx in zip(slots, dxs, strict=True):
                if dx is not None and i in tensors:
                    tensors[i].accumulate(dx)

        _describe(closure, backward, op, tensors)
        return g.record(name, _own_copies(y), tuple(tensors.values()), closure)

    return _like(forward, op, name)


def torch_op(fn: Function, *, name: str | None = None) -> Function:
    """An op of a function of PyTorch's tensors, such as `MyFunction.apply`, with its gradient."""
    return _library_op(_Torch(), fn, _name("torch_op", name, fn))


def jax_op(fn: Function, *, name: str | None = None) -> Function:
    """An op of a function of JAX's arrays, such as a `jax.custom_vjp`, with its gradient."""
    return _library_op(_Jax(), fn, _name("jax_op", name, fn))


class _Torch:
    title = "PyTorch"

    def __init__(self) -> None:
        self.torch: Any = importlib.import_module("torch")

    def precision(self, is_double: bool) -> Any:
        """A block in which the library can differentiate in this precision."""
        return self.torch.enable_grad()

    def theirs(self, x: Array, varies: bool = False) -> Any:
        x = np.require(x, requirements=["C", "W"])  # mostly no copy, so that a write to it is seen
        return self.torch.from_numpy(x).requires_grad_(varies)

    def ours(self, x: Any) -> Array:
        if not self.torch.is_tensor(x):
            raise TypeError(f"torch_op: fn must return tensors, not {type(x).__name__}")
        return np.array(x.detach().cpu().numpy())

    def call(self, fn: Function, args: Sequence[Any]) -> Any:
        """In float32, if fn refuses float64, as a module with float32 weights does."""
        try:
            return fn(*args)
        except (RuntimeError, ValueError) as error:
            if not re.search("double|float64", str(error), re.IGNORECASE):
                raise
        return fn(*[x.float() if getattr(x, "dtype", 0) == self.torch.double else x for x in args])

    def vjp(self, fn: Function, xs: Sequence[Any], again: bool = False) -> tuple[Any, Function]:
        """fn(*xs), and a function from its dys to the gradients. Those may be None, for zeros."""
        result = fn(*xs)

        def pull(dys: Sequence[Any]) -> Any:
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

    def __init__(self) -> None:
        self.jax: Any = importlib.import_module("jax")

    def precision(self, is_double: bool) -> Any:
        home = self.jax if hasattr(self.jax, "enable_x64") else self.jax.experimental
        return home.enable_x64(True) if is_double else contextlib.nullcontext()

    def theirs(self, x: Array, varies: bool = False) -> Any:
        return self.jax.numpy.array(x)

    def ours(self, x: Any) -> Array:
        return np.array(x)

    def call(self, fn: Function, args: Sequence[Any]) -> Any:
        return fn(*args)

    def vjp(self, fn: Function, xs: Sequence[Any], again: bool = False) -> tuple[Any, Function]:
        def floats(*xs: Any) -> list[Any]:
            return [1.0 * y for y in _several(fn(*xs))]

        def pull(dys: Sequence[Any]) -> Any:  # not sooner, as JAX is slow to trace
            ys, back = self.jax.vjp(floats, *xs)
            return back([dy.astype(y.dtype) for y, dy in zip(ys, dys, strict=True)])

        return fn(*xs), pull


def _library_op(
    library: _Torch | _Jax, fn: Function, name: str, source: Any = None, all_vary: bool = False
) -> Function:
    """On an inner graph, the op's backward pass is a second such op, on the outer graph."""
    rule = _custom_rule(fn)
    source = source or getattr(rule, "backward", None) or getattr(rule, "bwd", None)

    def op(g: Graph, *args: Any, **settings: Any) -> Any:
        tensors = _operands(g, args)
        varying = {i: x for i, x in tensors.items() if x.requires_grad or all_vary}
        is_double = any(x.dtype == np.float64 for x in tensors.values())
        trace, outer = None, None
        if isinstance(g, InnerGraph):
            trace, outer = g.trace, weakref.proxy(g.outer)
            if trace.depth > 1:
                raise Untraceable(f"{library.title} inside two transforms", name)

        def plain(x: Any) -> Array:
            return np.asarray(x if trace is None else trace.array(x))

        def bound(*xs: Any) -> Any:
            given = _filled(fixed, dict(zip(varying, xs, strict=True)))
            y = library.call(functools.partial(fn, **settings), given)
            return tuple(trees.flatten(y)[0]) if isinstance(y, tuple | list) else y

        with library.precision(is_double):
            given = _filled(args, {i: plain(x.data) for i, x in tensors.items()})
            fixed = [library.theirs(x) if isinstance(x, np.ndarray) else x for x in given]
            xs = [library.theirs(given[i], varies=True) for i in varying]
            result, pull = library.vjp(bound, xs)
            ys = tuple(library.ours(y) for y in _several(result))

        def closure(*dys: Array) -> None:
            dxs: list[Any]
            with library.precision(is_double):
                if trace is not None and trace.is_recording:
                    gradient = _differentiable_backward(library, name, bound, xs, ys)
                    second = _library_op(library, gradient, f"{name}.backward", source, True)
                    values = map(trace.outer_value, [*[x.data for x in varying.values()], *dys])
                    dxs = [trace.traced(dx) for dx in second(outer, *values)]
                else:
                    found = pull([library.theirs(plain(dy)) for dy in dys])
                    dxs = [None if dx is None else library.ours(dx) for dx in found]
            for x, dx in zip(varying.values(), dxs, strict=True):
                if dx is not None:
                    x.accumulate(dx)

        _describe(closure, source, op, tensors)
        value = ys if isinstance(result, tuple | list) else ys[0]
        return g.record(name, value, tuple(tensors.values()), closure)

    if getattr(fn, "__self__", None) is not rule or rule is None:
        return _like(getattr(fn, "forward", fn), op, name)
    return _like(rule.forward, op, name)


def _differentiable_backward(
    library: _Torch | _Jax, name: str, fn: Function, xs: list[Any], ys: tuple[Array, ...]
) -> Function:
    """The backward pass as a function of `(*xs, *dys)`, once a trial has shown that it serves."""

    def gradient(*values: Any) -> Any:
        return tuple(library.vjp(fn, values[: len(xs)], again=True)[1](values[len(xs) :]))

    refusal = f"{name} has no second derivative: {library.title} cannot differentiate its backward"
    pairs = zip(ys, _several(fn(*xs)), strict=True)
    if not all(np.allclose(y, library.ours(again), equal_nan=True) for y, again in pairs):
        raise TypeError(f"{name} has no second derivative: it gives another result in each call")
    ramps = [np.arange(1, y.size + 1, dtype=np.result_type(y, "f")).reshape(y.shape) for y in ys]
    try:
        dxs, pull = library.vjp(gradient, [*xs, *[library.theirs(dy, True) for dy in ramps]])
        by_dy = pull(dxs)[len(xs) :]
    except Exception as error:
        raise TypeError(f"{refusal}. {type(error).__name__}: {error}") from error
    if all(one is None for one in by_dy) and any(library.ours(dx).any() for dx in dxs):
        raise TypeError(f"{refusal}, which is `once_differentiable`, or leaves it for NumPy")
    return gradient


def _operands(g: Graph, args: Sequence[Any]) -> dict[int, Tensor]:
    """By position, the tensors and the arrays of floats. Ids and settings are neither."""

    def is_operand(x: Any) -> bool:
        if isinstance(x, list):
            return bool(x) and np.asarray(x).dtype.kind == "f"
        return isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.dtype.kind == "f")

    found = {i: x for i, x in enumerate(args) if is_operand(x)}
    return dict(zip(found, g.operands(*found.values()), strict=True))


def _filled(args: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    return [values.get(i, np.array(x) if type(x) is list else x) for i, x in enumerate(args)]


def _several(x: Any) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def _own_copies(y: Any) -> Any:
    """A forward pass may return its input, or a view of it, or a plain number."""
    if type(y) is tuple:
        return tuple(map(_own_copies, y))
    return y.copy() if hasattr(y, "dtype") else np.array(y, float)


def _custom_rule(fn: Any) -> Any:
    """The `autograd.Function` or `custom_vjp` that `fn` is, or the one that a lambda calls."""
    found = [getattr(fn, "__self__", None), fn]
    if getattr(fn, "__name__", "") == "<lambda>" and inspect.isfunction(fn):
        variables = inspect.getclosurevars(fn)
        found = [*variables.nonlocals.values(), *variables.globals.values()]
    rules = [x for x in found if hasattr(x, "defvjp") or hasattr(x, "setup_context")]
    return rules[0] if len(rules) == 1 else None


def _name(caller: str, name: str | None, fn: Any, *others: Any) -> str:
    for one in (fn, *others):
        if not callable(one):
            raise TypeError(f"{caller}: takes a function, not {type(one).__name__}")
    fn = _custom_rule(fn) or getattr(fn, "func", fn)  # the latter, for a `partial`
    if inspect.ismethod(fn) and fn.__name__ == "forward":
        fn = fn.__self__
    return name or str(getattr(fn, "__name__", type(fn).__name__))


def _like(fn: Any, op: Any, name: str) -> Function:
    """The op, with this name and with fn's names for its arguments."""
    parameters = [inspect.Parameter("graph", inspect.Parameter.POSITIONAL_ONLY)]
    with contextlib.suppress(TypeError, ValueError):  # a built-in function has no signature
        parameters += [p for p in inspect.signature(fn).parameters.values() if p.name != "ctx"]
        op.__signature__ = inspect.Signature(parameters)
    op.__name__ = op.__qualname__ = name
    op.names = [p.name for p in parameters[1:] if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return op  # type: ignore[no-any-return]


def _describe(closure: Any, source: Any, op: Any, tensors: dict[int, Tensor]) -> None:
    """Tell the checker where the user's own backward is, and what they call the inputs."""
    closure.source = source
    closure.inputs = {name: tensors[i] for i, name in enumerate(op.names) if i in tensors}
