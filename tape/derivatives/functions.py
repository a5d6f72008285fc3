"""Derivatives as functions: of arrays, as SciPy's optimizers want, or of tensors on a graph.

Given arrays, a first derivative comes from a plain tape, which any op runs on. Given a graph first,
it comes from an inner graph, and can be differentiated again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from tape import tracing, trees
from tape.core import Operand, Tensor, arrays
from tape.core.operators import entered
from tape.derivatives.nested import InnerGraph, reporting
from tape.graph import Graph
from tape.kernels import Array
from tape.ops import checks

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
    return _Function("value_and_grad", fn, argnums, training, rng).value_and_grad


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
    return _Function("grad", fn, argnums, training, rng).grad


def jacobian(
    fn: Callable[..., Tensor],
    *inputs: object,
    argnums: Positions = 0,
    training: bool | None = None,
    rng: Generator | None = None,
) -> Any:
    """The Jacobian of `y = fn(g, *inputs)`, of shape `y.shape + x.shape`; see `value_and_grad`.

    It takes a backward pass for each entry of y. Without `inputs`, the result is a function that
    takes them.

    >>> tape.jacobian(lambda g, x: x * x[0], [2, 3]).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    function = _Function("jacobian", fn, argnums, training, rng).jacobian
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
    first = _Function("hessian", fn, position).grad
    return _Function("hessian", first, position, training, rng).jacobian


def hvp(
    fn: Callable[..., Tensor], *, training: bool | None = None, rng: Generator | None = None
) -> Callable[..., Any]:
    """A function of `(x, v, ...)` that gives the Hessian of `fn(g, x, ...)` times v, in x's form.

    It costs a few gradients, and never makes the Hessian.

    >>> tape.hvp(lambda g, x: x[0] ** 2 * x[1])([1, 3], [1, 0]).tolist()
    [6.0, 2.0]
    """
    first = _Function("hvp", fn, 0).grad

    def along(g: Graph, x: object, v: object, *args: object, **kwargs: object) -> Tensor:
        return _inner_product(g, _paired("hvp", first(g, x, *args, **kwargs), v))

    return _Function("hvp", along, 0, training, rng).grad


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
    function = _Function("jvp", fn, tuple(range(len(primals))), training, rng)
    if g is None:
        base = _Selective(function.leaves(primals), training, rng)
        results = jvp(fn, function.filled(primals, base.chosen), tangents, g=base)
        return trees.mapped(lambda y: y.data, results)  # type: ignore[no-any-return]

    # A backward pass is linear in dy, so its own derivative by dy is the forward derivative.
    middle = InnerGraph(g, training, rng)
    inner, xs, y = function.forward_inside(middle, primals, {})
    outputs, structure = trees.flatten(y)
    if not outputs or not all(isinstance(one, Tensor) for one in outputs):
        raise TypeError(f"jvp: fn must return a Tensor or several, not {type(y).__name__}")
    outputs = [inner.operands(one)[0] for one in outputs]
    function.require_reached(any(map(inner.is_varying, outputs)))
    dys = [middle.argument(g.operands(np.ones(one.shape, one.dtype))[0]) for one in outputs]
    dxs = inner.gradients(list(zip(outputs, dys, strict=True)), xs)
    total = _inner_product(middle, _paired("jvp", function.gathered(primals, dxs), tuple(tangents)))
    slopes = middle.gradients([(total, np.ones((), total.dtype))], dys)
    values = [middle.outer_tensor(inner.outer_tensor(one)) for one in outputs]
    inner.close()
    middle.close()
    return trees.rebuild(structure, iter(values)), trees.rebuild(structure, iter(slopes))


def _paired(caller: str, gradients: Any, directions: Any) -> list[tuple[Tensor, Operand]]:
    """Each tensor, with the part of `directions` that is in its place."""
    pairs, (tensors, structure) = [], trees.flatten(gradients)
    for dx, path in zip(tensors, trees.paths(structure), strict=True):
        v, x = directions, gradients
        for _, key in path:
            fits = hasattr(v, "__len__") and len(v) == len(x)
            if not fits or (isinstance(x, dict) and x.keys() != set(v)):
                raise ValueError(f"{caller}: the direction must have the form of the argument")
            v, x = v[key], x[key]
        if checks.shape_of(v) != dx.shape:
            raise ValueError(
                f"{caller}: an argument has shape {dx.shape}, its direction {checks.shape_of(v)}"
            )
        pairs.append((dx, v))
    return pairs


def _inner_product(g: Graph, pairs: list[tuple[Tensor, Operand]]) -> Tensor:
    return g.sum(g.stack([g.vdot(dx, v) for dx, v in pairs]))


def _is_one_array(x: object) -> bool:
    """As `[1.0, 2.0]` is, and a list of arrays of one shape."""
    return checks.is_one_array(x, lambda entry: not isinstance(entry, Tensor | dict))


class _Selective(Graph):
    """A graph to which every leaf but the `chosen` ones, made from these values, is a constant."""

    def __init__(self, values: list[Operand], training: bool | None, rng: Generator | None) -> None:
        super().__init__(training=bool(training), rng=rng)
        given = [arrays.real(self.data_of(x)) for x in values]
        self.dtype = np.float32 if all(x.dtype == np.float32 for x in given) else np.float64
        self.chosen = dict.fromkeys(Tensor(x, dtype=self.dtype) for x in given)
        self._enclosing = [g for g in entered.get() if isinstance(g, _Selective)]

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        return super().operands(*map(self._as_operand, values))

    def _as_operand(self, x: Operand) -> Operand:
        if isinstance(x, Tensor) and x.is_leaf and x not in self.chosen:
            if any(x in g.chosen for g in self._enclosing):
                raise TypeError(
                    "grad: an inner derivative uses the outer one's argument, and arrays as a "
                    "result would cut its gradient. Pass the graph first, as in "
                    "`tape.grad(f)(g, x)`, or use `x.data`"
                )
            return self.constant(x, self.dtype)
        return x


def _operand(g: Graph, x: Operand) -> Tensor:
    """Python's numbers take the dtype in which an enclosing derivative works."""
    base = g
    while isinstance(base, InnerGraph):
        base = base.outer
    if isinstance(base, _Selective) and arrays.own_dtype(x) is None:
        return g.operands(arrays.floats(x, base.dtype))[0]
    return g.operands(x)[0]


class _Function:
    """`fn`, and the choice of what to differentiate by. `caller` starts each error."""

    def __init__(
        self, caller: str, fn: Callable[..., object], argnums: Positions,
        training: bool | None = None, rng: Generator | None = None,
    ) -> None:  # fmt: skip
        if not callable(fn):
            raise TypeError(f"{caller}: fn must be a function of (g, *inputs), not {fn!r}")
        self._caller, self._fn, self._training, self._rng = caller, fn, training, rng
        self._is_one = not isinstance(argnums, tuple | list)
        given = argnums if isinstance(argnums, tuple | list) else [argnums]
        self._positions = [checks.whole_number(caller, "argnums", i, least=0) for i in given]
        if not self._positions or len(set(self._positions)) < len(self._positions):
            raise ValueError(f"{caller}: argnums must name some arguments, each once: {argnums}")

    def grad(self, /, *args: object, **kwargs: object) -> Any:
        return self.value_and_grad(*args, **kwargs)[1]

    def value_and_grad(self, /, *args: object, **kwargs: object) -> tuple[Any, Any]:
        if args and isinstance(args[0], Graph):
            inner, xs, y = self.forward_inside(args[0], args[1:], kwargs)
            y = self._checked(inner, y, scalar=True)
            dxs = inner.gradients([(y, np.ones(y.shape, y.dtype))], xs)
            inner.close()
            return inner.outer_tensor(y), self.gathered(args[1:], dxs)
        g, y = self._forward(args, kwargs, self._rng, scalar=True)
        g.backward(g.reshape(y, ()))
        return y.item(), self.gathered(args, [x.grad for x in g.chosen])

    def jacobian(self, /, *args: object, **kwargs: object) -> Any:
        if args and isinstance(args[0], Graph):
            return self._jacobian_on(args[0], args[1:], kwargs)
        rng = self._rng or np.random.default_rng()
        start = copy.deepcopy(rng)  # every row must see the same noise
        g, first = self._forward(args, kwargs, rng)
        blocks = [np.zeros(first.shape + x.shape, x.dtype) for x in g.chosen]
        for index in np.ndindex(first.shape):
            g, y = self._forward(args, kwargs, copy.deepcopy(start))
            if not np.array_equal(y.data, first.data, equal_nan=True):
                raise ValueError(
                    f"{self._caller}: fn is not deterministic, so its rows would not belong "
                    "together. Draw random numbers from `g.rng`, and keep no state between calls"
                )
            g.backward(g.index(y, index))
            for block, x in zip(blocks, g.chosen, strict=True):
                block[index] = x.grad
        return self.gathered(args, blocks)

    def _jacobian_on(self, g: Graph, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        inner, xs, y = self.forward_inside(g, args, kwargs)
        y = self._checked(inner, y)
        units = (np.eye(1, y.size, i, y.dtype).reshape(y.shape) for i in range(y.size))
        columns = zip(*[inner.gradients([(y, dy)], xs) for dy in units], strict=True)
        inner.close()
        blocks = [g.reshape(g.stack(rows), y.shape + rows[0].shape) for rows in columns]
        return self.gathered(args, blocks)

    def forward_inside(
        self, g: Graph, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[InnerGraph, list[Tensor], object]:
        """Run `fn` on a graph inside `g`: that graph, the arguments' stand-ins, and the result."""
        inner = InnerGraph(g, self._training, self._rng)
        xs = [inner.argument(_operand(g, x)) for x in self.leaves(args)]
        with inner, reporting(self._caller):
            return inner, xs, self._fn(inner, *self.filled(args, xs), **kwargs)

    def _forward(
        self,
        args: Sequence[object],
        kwargs: dict[str, object],
        rng: Generator | None,
        scalar: bool = False,
    ) -> tuple[_Selective, Tensor]:
        leaves = self.leaves(args)
        wanted = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
        is_inside = len(entered.get()) > 1
        if any(map(tracing.is_traced, leaves)) or any(is_inside or not x.is_leaf for x in wanted):
            raise TypeError(
                f"{self._caller}: got a value from a graph, and arrays as a result would cut its "
                f"gradient. Pass the graph first, as in `tape.{self._caller}(f)(g, x)`, or `x.data`"
            )
        with _Selective(leaves, self._training, rng) as g:
            y = self._fn(g, *self.filled(args, g.chosen), **kwargs)
        return g, self._checked(g, y, scalar)

    def _checked(self, g: Graph, y: object, scalar: bool = False) -> Tensor:
        if not isinstance(y, Tensor):
            raise TypeError(f"{self._caller}: fn must return one Tensor, not {type(y).__name__}")
        (y,) = g.operands(y)
        self.require_reached(g.is_varying(y) if isinstance(g, InnerGraph) else y.requires_grad)
        if scalar and y.size != 1:
            raise ValueError(
                f"{self._caller}: fn returned shape {y.shape}, and not a scalar; "
                "reduce it with g.sum or g.mean, or use tape.jacobian"
            )
        return y

    def require_reached(self, is_reached: bool) -> None:
        if not is_reached:
            raise ValueError(
                f"{self._caller}: the tape does not lead from the argument to what fn returned. "
                "Compute with the tensor that fn is given, and not with its `.data`"
            )

    def _chosen(self, args: Sequence[object]) -> list[tuple[list[Operand], trees.Structure]]:
        if max(self._positions) >= len(args):
            raise TypeError(
                f"{self._caller}: cannot differentiate by argument {max(self._positions)}, "
                f"counting from 0 after g, as the call has only {len(args)} by position"
            )
        return [trees.flatten(args[i], _is_one_array) for i in self._positions]

    def leaves(self, args: Sequence[object]) -> list[Operand]:
        """The arrays and tensors to differentiate by."""
        return [x for leaves, _ in self._chosen(args) for x in leaves]

    def _rebuilt(self, args: Sequence[object], values: Iterable[object]) -> list[object]:
        rest = iter(values)
        return [trees.rebuild(structure, rest) for _, structure in self._chosen(args)]

    def filled(self, args: Sequence[object], values: Iterable[object]) -> list[object]:
        """The arguments, with these values in place of `leaves`."""
        new = dict(zip(self._positions, self._rebuilt(args, values), strict=True))
        return [new.get(i, x) for i, x in enumerate(args)]

    def gathered(self, args: Sequence[object], gradients: Iterable[object]) -> Any:
        """A gradient for each of `leaves`, in the form of the chosen arguments."""
        found = self._rebuilt(args, gradients)
        return found[0] if self._is_one else tuple(found)
