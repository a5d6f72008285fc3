"""The function to check, and how it is run: in float64, with the same noise each time."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from tape import trees
from tape.callers import positional_names
from tape.checking.clipping import Clipped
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
    """`fn(g, *inputs)` as a function of the `tensors` to check, which start at `point`.

    The inputs are taken apart into `leaves`. Floats among them are `made` into tensors, but for
    those whose numbers are in `settings`.
    """

    def __init__(
        self, fn: Callable[..., object], inputs: Sequence[object], params: Params | None,
        seed: int, promotion: Promotion, settings: frozenset[int] = frozenset(),
    ) -> None:  # fmt: skip
        if not callable(fn):
            raise TypeError(f"gradcheck: fn must be a function of (g, *inputs), not {fn!r}")
        self.fn, self.seed, self.promotion, self.settings = fn, seed, promotion, settings
        names = dict(enumerate(positional_names(fn.forward if isinstance(fn, Module) else fn)[1:]))
        found = [leaves_of(x, names.get(i, f"inputs[{i}]")) for i, x in enumerate(inputs)]
        self.labels = [label for one in found for label, _ in one]
        self.leaves = [x for one in found for _, x in one]
        self._inputs, self._params = inputs, list(_named_tensors(params, strict=True))
        self.given = [x if i in settings else _argument(x) for i, x in enumerate(self.leaves)]
        self.made = {
            x: i for i, x in enumerate(self.given)
            if isinstance(x, Tensor) and not isinstance(self.leaves[i], Tensor)
        }  # fmt: skip
        self.names: dict[Tensor, str] = {}
        self.tensors, self.point = list[Tensor](), list[Array]()
        for label, leaf in zip(self.labels, self.given, strict=True):
            for name, x in _named_tensors(leaf, label):
                self._add(name, x)
        for name, x in self._params:
            self._add(name, x)
        self.output_names: list[str] = []
        self.padding: dict[tuple[object, ...], Array] = {}  # as the first run gave it
        self.clipped: dict[int, list[Clipped]] = {}  # likewise, by the op's place on the tape
        self.weights: dict[int, tuple[object, Tensor]] = {}  # see `weight`
        self._has_run = False

    def _add(self, name: str, x: Tensor) -> None:
        if not x.is_leaf:
            cure = "Pass the tensors that it was computed from"
            raise ValueError(f"gradcheck: params must be leaves, unlike {name}. {cure}")
        self.promotion.add(x)
        if x.requires_grad and np.isfinite(x.data).any() and x not in self.names:
            # A path such as `head.weight` says more than the tensor's own `weight`.
            self.names[x] = name if name.endswith(f".{x.name}") else x.name or name
            self.tensors.append(x)
            self.point.append(x.data)

    def weight(self, name: str, original: object, values: Array) -> Tensor:
        """The tensor that stands for a weight of foreign code. The first run has it checked."""
        if id(original) in self.weights:
            return self.weights[id(original)][1]
        x = Tensor(values, dtype=float, requires_grad=not self._has_run)
        if not self._has_run:
            self.weights[id(original)] = original, x
            self._add(name, x)
        return x

    def varied(
        self, changes: Mapping[int, object], settings: frozenset[int] | None = None
    ) -> Problem:
        """The same function, with new values for some leaves or with other settings."""
        self._move_to(self.point)
        inputs = self._rebuilt([changes.get(i, x) for i, x in enumerate(self.leaves)])
        settings = self.settings if settings is None else settings
        other = Problem(self.fn, inputs, (), self.seed, self.promotion, settings)
        other._params = self._params
        for name, x in self._params:
            other._add(name, x)
        return other

    def arguments(self) -> list[object]:
        """The inputs of one run. Containers are new, so that no run sees what another put there."""
        return self._rebuilt(self.given)

    def _rebuilt(self, leaves: list[object]) -> list[object]:
        rest = iter(leaves)
        return [rebuilt(x, rest) for x in self._inputs]

    def _move_to(self, point: list[Array]) -> None:
        for x, values in zip(self.tensors, point, strict=True):
            x.data = np.array(values)
            gradients.forget(x)

    def run(self, g: Float64Graph, point: list[Array]) -> list[Tensor]:
        """The tensors that the function returns at `point`, recorded on `g`."""
        self._move_to(point)
        with g:
            outputs = self.outputs_in(self.fn(g, *self.arguments()))
        self._has_run = True
        return outputs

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


def leaves_of(tree: object, name: str) -> list[tuple[str, Any]]:
    """What nested tuples, lists and dicts hold, with names such as `state[0]` and `params.W`."""
    leaves, structure = trees.flatten(tree, is_one_array)
    steps = [
        [f".{k}" if kind is dict else f"[{k}]" for kind, k in p] for p in trees.paths(structure)
    ]
    return [("".join([name, *path]).lstrip("."), x) for path, x in zip(steps, leaves, strict=True)]


def rebuilt(tree: object, leaves: Iterator[object]) -> Any:
    """A container like `tree` around copies of the next of these leaves, or just the next leaf."""
    if not isinstance(tree, dict | list | tuple) or is_one_array(tree):
        return next(leaves)
    copies = (x.copy() if isinstance(x, np.ndarray | list) else x for x in leaves)
    if not isinstance(tree, dict):
        return trees.rebuild(trees.flatten(tree, is_one_array)[1], copies)
    new = copy.copy(tree)  # which keeps its class
    new.update({key: rebuilt(part, copies) for key, part in tree.items()})
    return new


def _argument(x: Any) -> object:
    """Floats become a new leaf. All else stays as it is."""
    if isinstance(x, Tensor):
        return x if x.is_leaf else Tensor(x.data, dtype=float, name=x.name)
    is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)  # PyTorch's or JAX's
    values = x.tolist() if is_foreign else x
    is_data = isinstance(values, float | complex | list | tuple | np.ndarray | np.generic)
    is_inexact = is_data and np.size(values) and np.asarray(values).dtype.kind in "fc"
    return Tensor(values, dtype=float) if is_inexact else x


def is_one_array(x: object) -> bool:
    """As `[1.0, 2.0]` is, and a state (h, c) is not."""
    return checks.is_one_array(x, lambda entry: isinstance(entry, Number | np.bool_))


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
