"""What is to be checked: a function, its arguments, and a repeatable way to run it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tape import trees
from tape.checking.promotion import Promotion
from tape.core import Operand, Tensor, gradients
from tape.graph import Graph
from tape.kernels import Array

_NUMBERS = int, float, complex, np.number


class Float64Graph(Graph):
    """A graph that works in float64, and draws the same noise as every other of its problem."""

    def __init__(self, problem: Problem, *, check_domains: bool = False) -> None:
        super().__init__(rng=np.random.default_rng(problem.seed))
        self._promotion, self._check_domains = problem.promotion, check_domains

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        for x in values:
            self._promotion.add(x)
        return super().operands(*values)

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        for x in inputs:
            self._promotion.add(x)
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
        self, fn: Callable[..., Any], inputs: tuple[Any, ...], params: Any, seed: int,
        promotion: Promotion,
    ) -> None:  # fmt: skip
        if not callable(fn):
            raise TypeError(f"gradcheck: fn must be a function of (g, *inputs), not {fn!r}")
        self.fn, self.seed, self.promotion = fn, seed, promotion
        self.arguments = [trees.mapped(_argument, x, _is_one_array) for x in inputs]
        found = [
            pair
            for name, x in zip(_argument_names(fn, len(inputs)), self.arguments, strict=True)
            for pair in _named_tensors(x, name)
        ]
        found += _parameters(params)
        names: dict[Tensor, str] = {}
        for name, x in found:
            promotion.add(x)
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

    def run(self, g: Float64Graph, point: list[Array]) -> list[Tensor]:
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
    """Floats become a new leaf. All else stays as it is."""
    if isinstance(x, Tensor):
        return x if x.is_leaf else Tensor(x.data, dtype=float, name=x.name)
    is_data = isinstance(x, float | complex | list | tuple | np.ndarray | np.generic)
    is_inexact = is_data and np.size(x) and np.asarray(x).dtype.kind in "fc"
    return Tensor(x, dtype=float) if is_inexact else x


def _is_one_array(x: Any) -> bool:
    """Whether a container spells one array, as `[1.0, 2.0]` does and a state (h, c) does not."""
    leaves, _ = trees.flatten(x, lambda part: isinstance(part, dict))
    try:
        return all(isinstance(one, _NUMBERS) for one in leaves) and np.ndim(x) > 0
    except ValueError:  # it is ragged
        return False


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(fn, "forward", fn)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][1 : count + 1]
    return named + [f"inputs[{i}]" for i in range(len(named), count)]


def _named_tensors(tree: Any, root: str, strict: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The tensors inside modules and containers. If `strict`, there must be nothing else."""
    leaves, structure = trees.flatten(tree, lambda x: hasattr(x, "parameters"))
    for x, path in zip(leaves, trees.paths(structure), strict=True):
        name = root
        for kind, key in path:
            dot = "." if name else ""
            name = f"{name}{dot}{key}" if kind is dict else f"{name or 'params'}[{key}]"
        if isinstance(x, Tensor):
            yield name, x
        elif hasattr(x, "named_parameters"):
            yield from _named_tensors(dict(x.named_parameters()), name, strict)
        elif hasattr(x, "parameters"):
            yield from _named_tensors(list(x.parameters()), name, strict)
        elif isinstance(x, Mapping):
            yield from _named_tensors(dict(x), name, strict)
        elif strict and isinstance(x, Iterable) and not isinstance(x, str | bytes | np.ndarray):
            yield from _named_tensors(list(x), name, strict)
        elif strict:
            raise TypeError(
                "gradcheck: params takes a module, or a list or mapping of tensors and modules, "
                f"not {type(x).__name__}. Pass plain arrays as inputs"
            )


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
