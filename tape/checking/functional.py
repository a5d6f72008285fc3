"""Gradients and Jacobians as functions of plain arrays, for SciPy's optimizers and the like."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tape import arrays
from tape.core import Operand, Tensor, _wrap
from tape.graph import Graph
from tape.kernels import Array
from tape.ops import checks

Positions = int | tuple[int, ...]


def value_and_grad(
    fn: Callable[..., Tensor],
    argnums: Positions = 0,
    *,
    training: bool = False,
    rng: np.random.Generator | None = None,
) -> Callable[..., tuple[float, Any]]:
    """Turn the scalar `fn(g, x, ...)` into a function of `(x, ...)` that gives (value, gradient).

    `argnums` picks the argument to differentiate by; a tuple of them gives a tuple of gradients.
    All else is constant, so no tensor's `.grad` changes. Dropout is off unless `training`.

    >>> tape.value_and_grad(lambda g, x: g.sum(x * x))([1, 2])
    (5.0, array([2., 4.]))
    """
    return _Function("value_and_grad", fn, argnums, training, rng).value_and_grad


def grad(
    fn: Callable[..., Tensor],
    argnums: Positions = 0,
    *,
    training: bool = False,
    rng: np.random.Generator | None = None,
) -> Callable[..., Any]:
    """As `value_and_grad`, for the gradient alone.

    >>> tape.grad(lambda g, x, scale: scale * x**3)(2.0, 0.5)
    array(6.)
    """
    return _Function("grad", fn, argnums, training, rng).grad


def jacobian(
    fn: Callable[..., Tensor],
    *inputs: Any,
    argnums: Positions = 0,
    training: bool = False,
    rng: np.random.Generator | None = None,
) -> Any:
    """The Jacobian of `y = fn(g, *inputs)`, of shape `y.shape + x.shape`; see `value_and_grad`.

    It takes a forward and a backward pass for each entry of y. Without `inputs`, the result is a
    function that takes them.

    >>> tape.jacobian(lambda g, x: x * x[0], [2, 3]).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    function = _Function("jacobian", fn, argnums, training, rng).jacobian
    return function(*inputs) if inputs else function


class _Selective(Graph):
    """A graph to which every leaf but the chosen ones is a constant."""

    def __init__(self, chosen: list[Tensor], training: bool, rng: np.random.Generator | None):
        super().__init__(training=training, rng=rng)
        self.chosen = chosen
        self._ids = {id(x) for x in chosen}

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        return super().operands(*map(self._as_operand, values))

    def _as_operand(self, x: Operand) -> Operand:
        if isinstance(x, Tensor) and x._origin is None and id(x) not in self._ids:
            return _wrap(x.data.astype(self.chosen[0].dtype, copy=False), False, self._pass)
        return x


class _Function:
    """`fn`, and the choice of what to differentiate by. `caller` starts each error."""

    def __init__(
        self, caller: str, fn: Callable[..., Tensor], argnums: Positions, training: bool,
        rng: np.random.Generator | None,
    ) -> None:  # fmt: skip
        if not callable(fn):
            raise TypeError(f"{caller}: fn must be a function of (g, *inputs), not {fn!r}")
        self._caller, self._fn, self._training, self._rng = caller, fn, training, rng
        self._is_one = not isinstance(argnums, tuple | list)
        given: Any = [argnums] if self._is_one else argnums
        self._positions = [checks.whole_number(caller, "argnums", i, least=0) for i in given]
        if not self._positions or len(set(self._positions)) < len(self._positions):
            raise ValueError(f"{caller}: argnums must name some arguments, each once: {argnums}")

    def grad(self, *args: Any, **kwargs: Any) -> Any:
        return self.value_and_grad(*args, **kwargs)[1]

    def value_and_grad(self, *args: Any, **kwargs: Any) -> tuple[float, Any]:
        g, y = self._forward(args, kwargs, self._rng)
        if y.size != 1:
            raise ValueError(
                f"{self._caller}: fn returned shape {y.shape}, and not a scalar; "
                "reduce it with g.sum or g.mean, or use tape.jacobian"
            )
        g.backward(g.reshape(y, ()))
        return y.item(), self._packed([x.grad for x in g.chosen])

    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        rng = self._rng or np.random.default_rng()
        forward = functools.partial(self._forward, args, kwargs)
        start = copy.deepcopy(rng)  # every row must see the same noise
        g, first = forward(rng)
        blocks = [np.zeros(first.shape + x.shape, x.dtype) for x in g.chosen]
        for index in np.ndindex(first.shape):
            g, y = forward(copy.deepcopy(start))
            if not np.array_equal(y.data, first.data, equal_nan=True):
                raise ValueError(
                    "jacobian: fn is not deterministic, so its rows would not belong together. "
                    "Draw random numbers from `g.rng`, and keep no state between calls"
                )
            g.backward(g.index(y, index))
            for block, x in zip(blocks, g.chosen, strict=True):
                block[index] = x.grad
        return self._packed(blocks)

    def _forward(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], rng: np.random.Generator | None
    ) -> tuple[_Selective, Tensor]:
        if max(self._positions) >= len(args):
            raise TypeError(
                f"{self._caller}: cannot differentiate by argument {max(self._positions)}, "
                f"counting from 0 after g, as the call has only {len(args)} by position"
            )
        values = [arrays.real(args[i]) for i in self._positions]
        dtype = np.float32 if all(x.dtype == np.float32 for x in values) else np.float64
        leaves = {i: Tensor(x, dtype=dtype) for i, x in zip(self._positions, values, strict=True)}
        with _Selective(list(leaves.values()), self._training, rng) as g:
            y = self._fn(g, *[leaves.get(i, x) for i, x in enumerate(args)], **kwargs)
        if not isinstance(y, Tensor):
            raise TypeError(f"{self._caller}: fn must return one Tensor, not {type(y).__name__}")
        if not g.operands(y)[0].requires_grad:
            raise ValueError(
                f"{self._caller}: the tape does not lead from the argument to what fn returned. "
                "Compute with the tensor that fn is given, and not with its `.data`"
            )
        return g, y

    def _packed(self, gradients: list[Array]) -> Any:
        return gradients[0] if self._is_one else tuple(gradients)
