"""What is to be checked: a function, its arguments, and a repeatable way to run it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tape.checking.loans import Loans
from tape.core import Operand, Tensor, gradients
from tape.graph import Graph
from tape.kernels import Array


class Probe(Graph):
    """A graph that works in float64, and draws the same noise as every other of its problem."""

    def __init__(self, problem: Problem, *, check_domains: bool = False) -> None:
        super().__init__(rng=np.random.default_rng(problem.seed))
        self._loans, self._check_domains = problem.loans, check_domains

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        for x in values:
            self._loans.borrow(x)
        return super().operands(*values)

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        for x in inputs:
            self._loans.borrow(x)
        result = super().record(name, value, inputs, backward)
        for y in as_tuple(result):
            if y.requires_grad and y.data.dtype != np.float64:
                y.data = y.data.astype(np.float64)
        return result

    def check_values(self, rule: Any, *values: Any) -> None:
        """Only the user's own values must obey the rule: nudged probabilities do not sum to 1."""
        if self._check_domains:
            super().check_values(rule, *values)


class Problem:
    """`fn(g, *inputs)` as a function of the `tensors` to check, which start at `point`."""

    def __init__(
        self, fn: Callable[..., Any], inputs: tuple[Any, ...], params: Any, seed: int, loans: Loans
    ) -> None:
        if not callable(fn):
            raise TypeError(f"gradcheck: fn must be a function of (g, *inputs), not {fn!r}")
        self.fn, self.seed, self.loans = fn, seed, loans
        self.arguments = [_argument(x) for x in inputs]
        found = [
            pair
            for name, x in zip(_argument_names(fn, len(inputs)), self.arguments, strict=True)
            for pair in _named_tensors(x, name)
        ]
        found += _parameters(params)
        names: dict[Tensor, str] = {}
        for name, x in found:
            loans.borrow(x)
            if x.requires_grad and np.isfinite(x.data).any():
                # A path such as `head.weight` says more than the tensor's own `weight`.
                names.setdefault(x, name if name.endswith(f".{x.name}") else x.name or name)
        if not names:
            raise ValueError(
                "gradcheck: there is nothing to check. Pass float inputs, or a model as `params=`; "
                "integers, frozen tensors and arrays without a finite entry have no gradient"
            )
        self.tensors, self.names = list(names), list(names.values())
        self.point = [x.data for x in self.tensors]

    def run(self, g: Probe, point: list[Array]) -> list[Tensor]:
        """The tensors that the function returns at `point`, recorded on `g`."""
        for x, values in zip(self.tensors, point, strict=True):
            x.data = np.array(values)
            gradients.forget(x)
        with g:
            result = self.fn(g, *self.arguments)
        outputs = [y for _, y in _named_tensors(result, "")]
        if not outputs:
            raise TypeError(
                "gradcheck: fn must return a Tensor or a tuple of them, and it returned "
                f"{type(result).__name__}. Return the op's result, and not its `.data`"
            )
        return outputs


def as_tuple(result: Any) -> tuple[Any, ...]:
    """What an op records or `record` returns, which is one value or a tuple of them."""
    return result if type(result) is tuple else (result,)


def _argument(x: Any) -> Any:
    """Floats become a new leaf, also inside a state such as (h, c). All else stays as it is."""
    if isinstance(x, Tensor):
        return x if x.is_leaf else Tensor(x.data, dtype=float, name=x.name)
    if isinstance(x, dict):
        return {key: _argument(one) for key, one in x.items()}
    if isinstance(x, list | tuple) and not _is_numbers(x):
        parts = [_argument(one) for one in x]
        return type(x)(*parts) if hasattr(x, "_fields") else type(x)(parts)
    is_data = isinstance(x, float | complex | list | tuple | np.ndarray | np.generic)
    return Tensor(x, dtype=float) if is_data and np.size(x) and _is_inexact(x) else x


def _is_inexact(x: Any) -> bool:
    return np.asarray(x).dtype.kind in "fc"


def _is_numbers(x: Any) -> bool:
    """Whether `x` spells one array: a number, or nested lists of them that are not ragged."""
    if not isinstance(x, list | tuple):
        return isinstance(x, int | float | complex | np.number)
    return all(map(_is_numbers, x)) and len({np.shape(one) for one in x}) <= 1


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(fn, "forward", fn)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][1 : count + 1]
    return named + [f"inputs[{i}]" for i in range(len(named), count)]


def _named_tensors(x: Any, name: str, strict: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The tensors inside modules, mappings, lists and tuples."""
    if isinstance(x, Tensor):
        yield name, x
    elif hasattr(x, "named_parameters"):
        yield from _named_tensors(dict(x.named_parameters()), name, strict)
    elif hasattr(x, "parameters"):
        yield from _named_tensors(list(x.parameters()), name, strict)
    elif isinstance(x, Mapping):
        for key, one in x.items():
            yield from _named_tensors(one, f"{name}.{key}" if name else str(key), strict)
    elif isinstance(x, list | tuple) or (strict and _is_collection(x)):
        for i, one in enumerate(x):
            yield from _named_tensors(one, f"{name or 'params'}[{i}]", strict)
    elif strict:
        raise TypeError(
            "gradcheck: params takes a module, or a list or mapping of tensors and modules, "
            f"not {type(x).__name__}. Pass plain arrays as inputs"
        )


def _is_collection(x: Any) -> bool:
    return hasattr(x, "__iter__") and not isinstance(x, str | bytes | np.ndarray)


def _parameters(params: Any) -> list[tuple[str, Tensor]]:
    given = () if params is None else params
    found = [(name or "params", x) for name, x in _named_tensors(given, "", strict=True)]
    for name, x in found:
        if not x.is_leaf:
            raise ValueError(
                f"gradcheck: {name} is an op's result, and params must be leaves. "
                "Pass the tensors that it was computed from"
            )
    return found
