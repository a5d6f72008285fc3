"""The function to check, and how it is run: in float64, with the same noise each time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from tape import trees
from tape.callers import positional_names
from tape.core import Operand, Tensor, gradients, lending, validation
from tape.core.fields import attributes
from tape.core.writes import Backward
from tape.graph import Graph
from tape.kernels import Array
from tape.nn import Module
from tape.ops import checks
from tape.ops.indexing import is_padding
from tape.optim.parameters import HasParameters, Params

T = TypeVar("T")


class Problem:
    """`fn(g, *inputs)` as a function of the `tensors` to check, which start at `point`."""

    def __init__(
        self, fn: Callable[..., object], inputs: tuple[object, ...], params: Params | None,
        seed: int, promotion: Promotion,
    ) -> None:  # fmt: skip
        if not callable(fn):
            raise TypeError(f"gradcheck: fn must be a function of (g, *inputs), not {fn!r}")
        self.fn, self.seed, self.promotion = fn, seed, promotion
        self.arguments = [trees.mapped(_argument, x, _is_one_array) for x in inputs]
        names = dict(enumerate(positional_names(fn.forward if isinstance(fn, Module) else fn)[1:]))
        given = {names.get(i, f"inputs[{i}]"): x for i, x in enumerate(self.arguments)}
        self.names: dict[Tensor, str] = {}
        for name, x in [*_named_tensors(given), *_named_tensors(params, strict=True)]:
            if not x.is_leaf:
                cure = "Pass the tensors that it was computed from"
                raise ValueError(f"gradcheck: params must be leaves, unlike {name}. {cure}")
            promotion.add(x)
            if x.requires_grad and np.isfinite(x.data).any():
                # A path such as `head.weight` says more than the tensor's own `weight`.
                self.names.setdefault(x, name if name.endswith(f".{x.name}") else x.name or name)
        if not self.names:
            raise ValueError(
                "gradcheck: there is nothing to check. Pass float inputs, or a model as `params=`; "
                "integers, frozen tensors and arrays without a finite entry have no gradient"
            )
        self.tensors, self.point = list(self.names), [x.data for x in self.names]
        self.output_names: list[str] = []
        self.padding: dict[tuple[object, ...], Array] = {}  # as the first run gave it

    def run(self, g: Float64Graph, point: list[Array]) -> list[Tensor]:
        """The tensors that the function returns at `point`, recorded on `g`."""
        for x, values in zip(self.tensors, point, strict=True):
            x.data = np.array(values)
            gradients.forget(x)
        with g:
            return self.outputs_in(self.fn(g, *self.arguments))

    def outputs_in(self, result: object) -> list[Tensor]:
        named = list(_named_tensors(result, "" if isinstance(result, dict) else "y"))
        if not named:
            raise TypeError(
                "gradcheck: fn must return a Tensor or a tuple of them, and it returned "
                f"{type(result).__name__}. Return the op's result, and not its `.data`"
            )
        self.output_names = [name for name, _ in named]
        return [y for _, y in named]


class Promotion:
    """Until `undo`, each leaf that was added has float64 values and a copy of its gradient."""

    def __init__(self) -> None:
        # Weakly held, since a function may make new leaves in each of thousands of evaluations.
        self._saved: dict[int, tuple[weakref.ref[Tensor], dict[str, object]]] = {}

    def add(self, x: object) -> None:
        """Promote `x`, if it is a leaf that has not been yet."""
        key = id(x)
        if isinstance(x, Tensor) and x.is_leaf and key not in self._saved:
            lending.set_aside(x)
            self._saved[key] = weakref.ref(x, lambda _: self._forget(key)), attributes(x)
            x.data, grad = x.data.astype(np.float64, "C"), gradients.stored(x)
            gradients.forget(x)
            if grad is not None and grad.shape == x.shape and grad.any():  # a closure may read it
                x.grad = grad

    def undo(self) -> None:
        for key, (reference, state) in self._saved.copy().items():
            if (x := reference()) is not None:
                for name, value in state.items():
                    setattr(x, name, value)
            self._forget(key)

    def _forget(self, key: int) -> None:
        self._saved.pop(key, None)
        lending.take_back(key)


class Float64Graph(Graph):
    """A graph that works in float64, and draws the same noise as every other of its problem."""

    def __init__(self, problem: Problem, *, check_domains: bool = False) -> None:
        super().__init__(rng=np.random.default_rng(problem.seed))
        validation.ignore_writes(self)
        self.problem, self._check_domains, self._paddings = problem, check_domains, 0

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        for x in values:
            self.problem.promotion.add(x)
        return super().operands(*values)

    def record(self, name: str, value: Any, inputs: tuple[Tensor, ...], backward: Backward) -> Any:
        for x in validation.listed(name, inputs):
            self.problem.promotion.add(x)
        if is_padding(backward):  # which is not to learn, so no nudge may move it
            self._paddings += 1
            value = self.problem.padding.setdefault((self._paddings, value.shape), value).copy()
        result = super().record(name, value, inputs, backward)
        for y in as_tuple(result):
            if y.requires_grad and y.dtype != np.float64:
                y.array = y.array.astype(np.float64)
        return result

    def check_values(self, rule: Callable[..., object], *values: Operand) -> None:
        """Only the user's own values must obey the rule: nudged probabilities do not sum to 1."""
        if self._check_domains:
            super().check_values(rule, *values)


def as_tuple(result: T | tuple[T, ...]) -> tuple[T, ...]:
    """What an op records or `record` returns, which is one value or a tuple of them."""
    return result if isinstance(result, tuple) else (result,)


def _argument(x: Any) -> object:
    """Floats become a new leaf. All else stays as it is."""
    if isinstance(x, Tensor):
        return x if x.is_leaf else Tensor(x.data, dtype=float, name=x.name)
    is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)  # PyTorch's or JAX's
    values = x.tolist() if is_foreign else x
    is_data = isinstance(values, float | complex | list | tuple | np.ndarray | np.generic)
    is_inexact = is_data and np.size(values) and np.asarray(values).dtype.kind in "fc"
    return Tensor(values, dtype=float) if is_inexact else x


def _is_one_array(x: object) -> bool:
    """As `[1.0, 2.0]` is, and a state (h, c) is not."""
    return checks.is_one_array(x, lambda entry: isinstance(entry, Number))


def _named_tensors(x: object, path: str = "", strict: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The tensors inside models and containers. If `strict`, there must be nothing else."""
    if isinstance(x, Tensor):
        yield path or "params", x
    elif isinstance(x, Module | Mapping):
        for key, part in (x.named_parameters() if isinstance(x, Module) else x).items():
            yield from _named_tensors(part, f"{path}.{key}" if path else str(key), strict)
    elif isinstance(x, list | tuple):
        for i, part in enumerate(x):
            yield from _named_tensors(part, f"{path or 'params'}[{i}]", strict)
    elif isinstance(x, HasParameters):
        yield from _named_tensors(list(x.parameters()), path, strict)
    elif strict and isinstance(x, Iterable) and not isinstance(x, str | bytes | np.ndarray):
        yield from _named_tensors(list(x), path, strict)
    elif strict and (path or x is not None):
        raise TypeError(
            "gradcheck: params takes a module, or a list or mapping of tensors and modules, "
            f"not {type(x).__name__}. Pass plain arrays as inputs"
        )
