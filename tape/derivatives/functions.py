"""Derivatives as functions: of arrays, as SciPy's optimizers want, or of tensors on a graph.

Given a graph first, a derivative comes from an inner graph, and can be differentiated again. Given
arrays, a first derivative can always come from a plain tape, which any op runs on.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, overload

import numpy as np

from tape import trees
from tape.core import Operand, Tensor, arrays
from tape.derivatives import on_arrays, pullbacks
from tape.derivatives.inner import InnerGraph
from tape.derivatives.linear import Linearized
from tape.derivatives.nested import reporting
from tape.derivatives.on_arrays import Selective
from tape.derivatives.pullbacks import in_order
from tape.graph import Graph
from tape.kernels import Array
from tape.ops import checks
from tape.tracing.trace import DType

_FEW_ROWS = 16  # of a Jacobian, up to which a plain backward pass for each is quicker than tracing

Positions = int | tuple[int, ...]
Generator = np.random.Generator
OnGraph = TypeVar("OnGraph", covariant=True)
OnArrays = TypeVar("OnArrays", covariant=True)


class Derivative(Protocol[OnGraph, OnArrays]):
    """What it returns depends on whether it is given a graph first.

    A gradient has the form of its argument, which may be any nest, and so its type is left open.
    """

    @overload
    def __call__(self, g: Graph, /, *args: object, **kwargs: object) -> OnGraph: ...
    @overload
    def __call__(self, /, *args: object, **kwargs: object) -> OnArrays: ...


def value_and_grad(
    fn: Callable[..., Tensor],
    argnums: Positions = 0,
    *,
    training: bool | None = None,
    rng: Generator | None = None,
) -> Derivative[tuple[Tensor, Any], tuple[float, Any]]:
    """Turn the scalar `fn(g, x, ...)` into a function of `(x, ...)` that gives (value, gradient).

    `argnums` picks the argument to differentiate by; a tuple of them gives a tuple of gradients.
    An argument may be a dict, or a tuple or list of tensors, and its gradient has the same form.
    All else is constant, so no tensor's `.grad` changes. Dropout is off unless `training`.

    Called as `(g, x, ...)`, it records on g and returns tensors, through which gradients reach x
    and whatever `fn` closes over. It then follows `g.training` and `g.rng` unless given its own.

    >>> tape.value_and_grad(lambda g, x: g.sum(x * x))([1, 2])
    (5.0, array([2., 4.]))
    """
    return _function("value_and_grad", fn, argnums, training, rng).value_and_grad


def grad(
    fn: Callable[..., Tensor],
    argnums: Positions = 0,
    *,
    training: bool | None = None,
    rng: Generator | None = None,
) -> Callable[..., Any]:
    """As `value_and_grad`, for the gradient alone.

    >>> tape.grad(tape.grad(lambda g, x, scale: scale * x**3))(2.0, 0.5)
    array(6.)
    """
    return _function("grad", fn, argnums, training, rng).grad


def jacobian(
    fn: Callable[..., Tensor],
    *inputs: object,
    argnums: Positions = 0,
    training: bool | None = None,
    rng: Generator | None = None,
) -> Any:
    """The Jacobian of `y = fn(g, *inputs)`, of shape `y.shape + x.shape`; see `value_and_grad`.

    It works out many rows at once, or many columns if x is smaller than y, in chunks of bounded
    memory. Without `inputs`, the result is a function that takes them.

    >>> tape.jacobian(lambda g, x: x * x[0], [2, 3]).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    function = _function("jacobian", fn, argnums, training, rng).jacobian
    return function(*inputs) if inputs else function


def hessian(
    fn: Callable[..., Tensor],
    argnums: int = 0,
    *,
    training: bool | None = None,
    rng: Generator | None = None,
) -> Derivative[Tensor, Array]:
    """The second derivatives of the scalar `fn(g, x, ...)` by one array: `x.shape + x.shape`.

    >>> tape.hessian(lambda g, x: x[0] ** 2 * x[1])([1, 3]).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    position = checks.whole_number("hessian", "argnums", argnums, least=0)
    first = _function("hessian", fn, position).grad
    return _function("hessian", first, position, training, rng).jacobian


def hvp(
    fn: Callable[..., Tensor], *, training: bool | None = None, rng: Generator | None = None
) -> Callable[..., Any]:
    """A function of `(x, v, ...)` that gives the Hessian of `fn(g, x, ...)` times v, in x's form.

    It costs a few gradients, and never makes the Hessian.

    >>> tape.hvp(lambda g, x: x[0] ** 2 * x[1])([1, 3], [1, 0]).tolist()
    [6.0, 2.0]
    """
    first = _function("hvp", fn, 0).grad

    def along(g: Graph, x: object, v: object, *args: object, **kwargs: object) -> Tensor:
        dxs = first(g, x, *args, **kwargs)
        pairs = zip(trees.flatten(dxs)[0], in_order("hvp", "direction", v, dxs), strict=True)
        return g.sum(g.stack([g.vdot(dx, part) for dx, part in pairs]))

    return _function("hvp", along, 0, training, rng).hvp


def vjp(
    fn: Callable[..., object],
    *primals: object,
    training: bool | None = None,
    rng: Generator | None = None,
    g: Graph | None = None,
) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """y = fn(g, *primals), and a *pullback*, which turns a gradient of y into those of the primals.

    `pullback(dy)` gives a tuple, with a gradient in the form of each primal. It may be called any
    number of times, and `fn` runs only once. If `fn` returns several tensors, dy has their form.
    The results are arrays, or tensors of a graph that is passed before the primals, or as `g=`.

    >>> y, pullback = tape.vjp(lambda g, a, b: a * b, [1.0, 2.0], 3.0)
    >>> y.tolist(), pullback([1, 0]), pullback([1, 1])[1]
    ([3.0, 6.0], (array([3., 0.]), array(1.)), array(3.))
    """
    if primals and isinstance(primals[0], Graph):
        g, primals = primals[0], primals[1:]
    if not primals:
        raise TypeError("vjp: it needs the arguments to differentiate by, as in `vjp(fn, x)`")
    function = _function("vjp", fn, tuple(range(len(primals))), training, rng)
    forms = tuple(structure for _, structure in function.chosen(primals))
    if g is None:
        base, y = function.on_plain_tape(primals, {}, rng)
        return pullbacks.on_plain_tape(base, y, (tuple, None, forms))
    return pullbacks.on_graph(g, *function.linearized(g, primals, {}), (tuple, None, forms))


def jvp(
    fn: Callable[..., object],
    primals: Sequence[object],
    tangents: Sequence[object],
    *,
    training: bool | None = None,
    rng: Generator | None = None,
    g: Graph | None = None,
) -> tuple[Any, Any]:
    """y = fn(g, *primals), and how fast y changes as the primals move along `tangents`.

    `fn` may return several tensors. The results are arrays, or tensors of `g` if that is given.

    >>> tape.jvp(lambda g, a, b: a * b, (2.0, 5.0), (1.0, 0.0))
    (array(10.), array(5.))
    """
    if not (type(primals) in (tuple, list) and type(tangents) in (tuple, list) and primals):
        raise TypeError("jvp: primals and tangents must be tuples: for one argument, write `(x,)`")
    function = _function("jvp", fn, tuple(range(len(primals))), training, rng)
    if g is not None:
        return function.jvp(g, tuple(primals), tuple(tangents))
    args, dtype = function.as_arrays(primals)
    y, dy = on_arrays.run(function.jvp, (tuple(args), tuple(tangents)), {}, dtype)
    return y, dy


def _is_one_array(x: object) -> bool:
    """As `[1.0, 2.0]` is, and a list of arrays of one shape."""
    return checks.is_one_array(x, lambda entry: not isinstance(entry, Tensor | dict))


def _is_rounding_of(a: Array, b: Array) -> bool:
    error = 256 * np.finfo(b.dtype).eps * np.abs(b).max(initial=0, where=np.isfinite(b))
    return a.shape == b.shape and np.allclose(a, b, 0, error, equal_nan=True)


def _function(
    caller: str, fn: Callable[..., object], argnums: Positions, training: bool | None = None,
    rng: Generator | None = None,
) -> _Function:  # fmt: skip
    if not callable(fn):
        raise TypeError(f"{caller}: fn must be a function of (g, *inputs), not {fn!r}")
    given = argnums if isinstance(argnums, tuple | list) else [argnums]
    positions = tuple(checks.whole_number(caller, "argnums", i, least=0) for i in given)
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(f"{caller}: argnums must name some arguments, each once: {argnums}")
    return _Function(caller, fn, positions, given is not argnums, training, rng)


class _Function(NamedTuple):
    """`fn`, and the choice of what to differentiate by. `caller` starts each error."""

    caller: str
    fn: Callable[..., object]
    positions: tuple[int, ...]
    is_one: bool  # whether the result is a gradient, and not a tuple of them
    training: bool | None
    rng: Generator | None

    def grad(self, /, *args: object, **kwargs: object) -> Any:
        return self.value_and_grad(*args, **kwargs)[1]

    def value_and_grad(self, /, *args: object, **kwargs: object) -> tuple[Any, Any]:
        if args and isinstance(g := args[0], Graph):
            linear, result = self.linearized(g, args[1:], kwargs)
            y = self._one(result, scalar=True)
            dxs = linear.inner.gradients([(linear.ys[0], np.ones(y.shape, y.dtype))], linear.xs)
            return y, self._gathered(args[1:], dxs)
        base, result = self.on_plain_tape(args, kwargs, self.rng)
        y = self._one(result, scalar=True)
        base.backward(base.reshape(y, ()))
        return y.item(), self._gathered(args, [x.grad for x in base.chosen])

    def hvp(self, /, *args: object, **kwargs: object) -> Any:
        """As `grad`, but `fn` takes a gradient itself, and so is worth compiling."""
        if args and isinstance(args[0], Graph):
            return self.grad(*args, **kwargs)
        given, dtype = self.as_arrays(args)
        return on_arrays.run(self.grad, given, kwargs, dtype, lambda: self.grad(*given, **kwargs))

    def jvp(self, g: Graph, primals: Sequence[object], tangents: object) -> tuple[Any, Any]:
        linear, y = self.linearized(g, primals, {})
        dxs = in_order("jvp", "direction", tangents, self._gathered(primals, linear.xs))
        return y, trees.rebuild(trees.flatten(y)[1], iter(linear.pushed_forward(g, dxs)))

    def jacobian(self, /, *args: object, **kwargs: object) -> Any:
        if args and isinstance(g := args[0], Graph):
            return self._value_and_jacobian(g, *args[1:], **kwargs)[1]
        given, dtype = self.as_arrays(args)
        plainly = functools.partial(self._jacobian_of_arrays, given, kwargs, dtype)
        return on_arrays.run(self.jacobian, given, kwargs, dtype, plainly)

    def _value_and_jacobian(self, g: Graph, /, *args: object, **kwargs: object) -> Any:
        linear, result = self.linearized(g, args, kwargs)
        return self._one(result), self._gathered(args, linear.jacobians(g))

    def _jacobian_of_arrays(
        self, args: list[object], kwargs: dict[str, object], dtype: DType
    ) -> Any:
        rng = self.rng or np.random.default_rng()
        twin = self._replace(rng=copy.deepcopy(rng))  # so that `rng` moves on by one run
        g, result = self.on_plain_tape(args, kwargs, rng)
        y = self._one(result)
        if y.size > _FEW_ROWS:
            with contextlib.suppress(Exception):  # fn is right, so some op of it cannot be traced
                again, found = on_arrays.once(twin._value_and_jacobian, args, kwargs, dtype)
                if _is_rounding_of(again, y.array):  # or else fn has a state, which has moved on
                    return found
        g.close()
        blocks = [np.zeros(y.shape + x.shape, x.dtype) for x in g.chosen]
        for i, index in enumerate(np.ndindex(y.shape)):
            rows = g.pulled_back([(y, np.eye(1, y.size, i, y.dtype).reshape(y.shape))])
            for block, row in zip(blocks, rows, strict=True):
                block[index] = row
        return self._gathered(args, blocks)

    def linearized(
        self, g: Graph, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[Linearized, Any]:
        """Run `fn` on a graph inside `g`. The second result is what it returned, on `g`."""
        inner = InnerGraph(g, self.training, self.rng)
        xs = [inner.argument(on_arrays.operand(g, x)) for x in self._leaves(args)]
        with inner, reporting(self.caller):
            result = self._tensors(inner, self.fn(inner, *self._filled(args, xs), **kwargs))
        inner.close()
        linear = Linearized(inner, xs, trees.flatten(result)[0])
        return linear, trees.mapped(inner.outer_tensor, result)

    def on_plain_tape(
        self, args: Sequence[object], kwargs: dict[str, object], rng: Generator | None
    ) -> tuple[Selective, Any]:
        values, dtype = self._values(args)
        with Selective(dtype, self.training, rng) as g:
            return g, self._tensors(g, self.fn(g, *self._filled(args, g.choose(values)), **kwargs))

    def _tensors(self, g: Graph, result: object) -> Any:
        """What `fn` returned, as operands of its graph."""
        ys, structure = trees.flatten(result)
        if not ys or not all(isinstance(y, Tensor) for y in ys):
            several = self.caller in ("jvp", "vjp")
            wanted = "a Tensor or several" if several else "one Tensor"
            raise TypeError(f"{self.caller}: fn must return {wanted}, not {type(result).__name__}")
        ys = [g.operands(y)[0] for y in ys]
        if not any(g.is_varying(y) if isinstance(g, InnerGraph) else y.requires_grad for y in ys):
            raise ValueError(
                f"{self.caller}: the tape does not lead from the argument to what fn returned. "
                "Compute with the tensor that fn is given, and not with its `.data`"
            )
        return trees.rebuild(structure, iter(ys))

    def _one(self, y: object, scalar: bool = False) -> Tensor:
        if not isinstance(y, Tensor):
            raise TypeError(f"{self.caller}: fn must return one Tensor, not {type(y).__name__}")
        if scalar and y.size != 1:
            raise ValueError(
                f"{self.caller}: fn returned shape {y.shape}, and not a scalar; "
                "reduce it with g.sum or g.mean, or use tape.jacobian"
            )
        return y

    def chosen(self, args: Sequence[object]) -> list[tuple[list[Operand], trees.Structure]]:
        if max(self.positions) >= len(args):
            raise TypeError(
                f"{self.caller}: cannot differentiate by argument {max(self.positions)}, "
                f"counting from 0 after g, as the call has only {len(args)} by position"
            )
        return [trees.flatten(args[i], _is_one_array) for i in self.positions]

    def _leaves(self, args: Sequence[object]) -> list[Operand]:
        """The arrays and tensors to differentiate by."""
        return [x for leaves, _ in self.chosen(args) for x in leaves]

    def _values(self, args: Sequence[object]) -> tuple[list[Array], DType]:
        """Those as arrays, and the dtype to work in."""
        values = list(map(arrays.real, on_arrays.values_of(self.caller, self._leaves(args))))
        is_single = all(x.dtype == np.float32 for x in values)
        return values, arrays.FLOAT32 if is_single else arrays.FLOAT64

    def as_arrays(self, args: Sequence[object]) -> tuple[list[object], DType]:
        """The arguments, with constants in that dtype for those to differentiate by."""
        values, dtype = self._values(args)
        constants = [Tensor(x, dtype=dtype, requires_grad=False) for x in values]
        return self._filled(args, constants), dtype

    def _rebuilt(self, args: Sequence[object], values: Iterable[object]) -> list[object]:
        rest = iter(values)
        return [trees.rebuild(structure, rest) for _, structure in self.chosen(args)]

    def _filled(self, args: Sequence[object], values: Iterable[object]) -> list[object]:
        """The arguments, with these values in place of the `_leaves`."""
        new = dict(zip(self.positions, self._rebuilt(args, values), strict=True))
        return [new.get(i, x) for i, x in enumerate(args)]

    def _gathered(self, args: Sequence[object], gradients: Iterable[object]) -> Any:
        """A gradient for each of the `_leaves`, in the form of the chosen arguments."""
        found = self._rebuilt(args, gradients)
        return found[0] if self.is_one else tuple(found)
