"""Running the function to check: in float64, with the same noise each time, and written down."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from tape import trees
from tape.callers import Place, is_built_in, stack
from tape.checking.report import Finding
from tape.core import Operand, Tensor, gradients, lending, validation
from tape.core.fields import attributes
from tape.graph import Graph
from tape.kernels import Array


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
        given = dict(zip(_argument_names(fn, len(inputs)), self.arguments, strict=True))
        names: dict[Tensor, str] = {}
        for name, x in [*_named_tensors(given, ""), *_named_tensors(params, "", strict=True)]:
            if not x.is_leaf:
                cure = "Pass the tensors that it was computed from"
                raise ValueError(f"gradcheck: params must be leaves, unlike {name}. {cure}")
            promotion.add(x)
            if x.requires_grad and np.isfinite(x.data).any():
                # A path such as `head.weight` says more than the tensor's own `weight`.
                names.setdefault(x, name if name.endswith(f".{x.name}") else x.name or name)
        if not names:
            raise ValueError(
                "gradcheck: there is nothing to check. Pass float inputs, or a model as `params=`; "
                "integers, frozen tensors and arrays without a finite entry have no gradient"
            )
        self.named, self.tensors, self.names = names, list(names), list(names.values())
        self.point = [x.data for x in self.tensors]
        self.output_names: list[str] = []
        self.padding: dict[tuple[object, ...], Array] = {}  # as each lookup first gave it

    def run(self, g: Float64Graph, point: list[Array]) -> list[Tensor]:
        """The tensors that the function returns at `point`, recorded on `g`."""
        for x, values in zip(self.tensors, point, strict=True):
            x.data = np.array(values)
            gradients.forget(x)
        with g:
            return self.outputs_in(self.fn(g, *self.arguments))

    def outputs_in(self, result: Any) -> list[Tensor]:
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
        self._saved: dict[int, tuple[weakref.ref[Tensor], dict[str, Any]]] = {}

    def add(self, x: object) -> None:
        """Promote `x`, if it is a leaf that has not been yet."""
        key = id(x)
        if isinstance(x, Tensor) and x.is_leaf and key not in self._saved:
            lending.set_aside(x)
            self._saved[key] = weakref.ref(x, lambda _: self._forget(key)), attributes(x)
            # Clearing the gradient must not empty a saved list, as of a sparse gradient's rows.
            _set(x, {k: v.copy() for k, v in attributes(x).items() if type(v) is list})
            x.data, grad = x.data.astype(np.float64, "C"), gradients.stored(x)
            gradients.forget(x)
            if grad is not None and grad.shape == x.shape and grad.any():  # a closure may read it
                x.grad = grad

    def undo(self) -> None:
        while self._saved:
            reference, state = self._saved[key := next(iter(self._saved))]
            if (x := reference()) is not None:
                _set(x, state)
            self._forget(key)

    def _forget(self, key: int) -> None:
        self._saved.pop(key, None)
        lending.take_back(key)


def _set(x: Tensor, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(x, name, value)


class Float64Graph(Graph):
    """A graph that works in float64, and draws the same noise as every other of its problem."""

    def __init__(self, problem: Problem, *, check_domains: bool = False) -> None:
        super().__init__(rng=np.random.default_rng(problem.seed))
        validation.ignore_writes(self)
        self.problem, self._check_domains, self._padded = problem, check_domains, 0

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        for x in values:
            self.problem.promotion.add(x)
        return super().operands(*values)

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        for x in validation.listed(name, inputs):
            self.problem.promotion.add(x)
        if name == "padding":  # an embedding's row that is not to learn, so no nudge may move it
            self._padded += 1
            value = self.problem.padding.setdefault((self._padded, value.shape), value).copy()
        result = super().record(name, value, inputs, backward)
        for y in as_tuple(result):
            if y.requires_grad and y.dtype != np.float64:
                y.array = y.array.astype(np.float64)
        return result

    def check_values(self, rule: Any, *values: Any) -> None:
        """Only the user's own values must obey the rule: nudged probabilities do not sum to 1."""
        if self._check_domains:
            super().check_values(rule, *values)


class Closure:
    """An op's backward, and its `variables` as they were when the op was recorded."""

    def __init__(self, backward: Any) -> None:
        self.function = backward
        names = getattr(getattr(backward, "__code__", None), "co_freevars", ())
        self._cells = dict(zip(names, getattr(backward, "__closure__", None) or (), strict=False))
        self.variables = self._read()
        self.is_users = backward is not None and not is_built_in(backward)

    def _read(self) -> dict[str, Any]:
        found = {}
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
        return found

    def tensors(self) -> dict[Tensor, str]:
        """Those that it refers to by name. An adapter says what its user calls the inputs."""
        named = getattr(self.function, "inputs", self.variables)
        return {x: name for name, x in named.items() if isinstance(x, Tensor)}

    def rebound(self) -> list[str]:
        """The variables that have had another value bound to them since."""
        now = self._read()
        return [name for name, x in self.variables.items() if now.get(name) is not x]

    def restore(self) -> None:
        for name, x in self.variables.items():
            self._cells[name].cell_contents = x


class BackwardError(Exception):
    """A closure has raised this one's cause. The `args` are its call and its rebound variables."""


@dataclass(eq=False)
class Call:
    """One `record`. Values go by number: the checked tensors first, then each result in turn."""

    name: str
    index: int  # among all calls
    position: int | None  # on the tape, which omits ops on constants alone
    places: tuple[Place, ...]  # the user's lines, innermost first
    inputs: list[int | None]  # None for a leaf that is not checked, or for plain data
    constants: dict[int, Array]  # by slot, the inputs that the tape does not trace to a checked one
    varying: dict[int, int]  # for each other input, the `operands` calls made until it is read
    outputs: list[int]
    epsilon: float  # of the dtype in which the op seems to work
    shapes: list[tuple[int, ...]]  # of the inputs
    names: list[str | None]  # what the closure calls them
    unlisted: dict[int, str] | None  # other values that a user's op holds; None for a built-in

    @property
    def site(self) -> tuple[object, ...]:
        """The same for each pass of a loop."""
        return self.name, self.places

    def run(self, closure: Closure, *dys: Array) -> None:
        """Call a closure of this op, so that an error in it names the op."""
        rebound = closure.rebound()
        try:
            closure.function(*dys)
        except MemoryError:
            raise
        except Exception as error:
            raise BackwardError(self, rebound) from error

    def finding(self, kind: str, message: str) -> Finding:
        return Finding(kind, message, self.name, self.position, self.places)

    def slot(self, number: int) -> str:
        """How to speak of one of the inputs."""
        return self.input(self.inputs.index(number))

    def input(self, slot: int) -> str:
        name = self.names[slot]
        return "its input" + f" {slot}" * (len(self.inputs) > 1) + f" ({name})" * bool(name)


class RunLog(Float64Graph):
    """Runs the function at `point`, and keeps its `calls` and a copy of all their `values`."""

    def __init__(self, problem: Problem, point: list[Array]) -> None:
        super().__init__(problem)
        self.calls: list[Call] = []
        self.tensors, self.values = list(problem.tensors), list(point)
        self.live = set(range(len(point)))  # what the tape traces to a checked tensor
        self.overwritten: Finding | None = None
        self._numbers = {x: number for number, x in enumerate(self.tensors)}
        self.number = self._numbers.get
        self._asked: list[tuple[Tensor, ...]] = []  # the `operands` calls since the last `record`
        self.outputs = problem.run(self, point)
        self.results = [y.data.astype(np.float64) for y in self.outputs]
        self._notice_write(tuple(self.tensors), None)

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        tensors = super().operands(*values)
        self._notice_write(tensors, None)
        self._asked.append(tensors)
        return tensors

    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        position, closure = len(self), Closure(backward)
        result = super().record(name, value, inputs, lambda *dys: call.run(closure, *dys))
        outputs, first = as_tuple(result), len(self.tensors)
        numbers = [self.number(x) for x in inputs]
        varying, constants = {}, {}
        for slot, (number, x) in enumerate(zip(numbers, inputs, strict=True)):
            if number in self.live:
                asks = [i + 1 for i, ask in enumerate(self._asked) if any(x is one for one in ask)]
                varying[number] = max(asks, default=0)
            else:
                constants[slot] = x.data
        coarse = any(getattr(y, "dtype", None) == np.float32 for y in as_tuple(value))
        if closure.is_users or hasattr(backward, "source"):  # it may round to float32 on the way
            kept = [x for x in trees.flatten(closure.variables)[0] if type(x) is np.ndarray]
            kept = [x for x in kept if x.dtype == np.float32]
            is_fine = not all(_fits(self.values[i], np.float32) for i in varying)
            kept += [y.data for y in outputs if is_fine and _fits(y.data, np.float32)]
            coarse = coarse or not all(_fits(x, np.float16) for x in kept)  # as a mask does
        held, unlisted = closure.tensors(), None
        if closure.is_users:
            asked = {x: self.problem.named.get(x, "a tensor") for ask in self._asked for x in ask}
            others = {self.number(x): label for x, label in (asked | held).items()}
            unlisted = {i: others[i] for i in self.live.intersection(others) if i not in numbers}
            for x in held:  # the closure may add to its gradient
                self.problem.promotion.add(x)
        call: Call = Call(
            name, len(self.calls), position if len(self) > position else None,
            _user_lines(backward),
            numbers, constants, varying, list(range(first, first + len(outputs))),
            float(np.finfo(np.float32 if coarse else np.float64).eps),
            [x.shape for x in inputs], [held.get(x) for x in inputs], unlisted,
        )  # fmt: skip
        self._notice_write(tuple(inputs), call)
        self.calls.append(call)
        self.tensors += outputs
        self.values += [y.data.copy() for y in outputs]
        self._numbers.update(zip(outputs, call.outputs, strict=True))
        self.live.update(call.outputs if varying else ())
        self._asked = []
        return result

    def _notice_write(self, tensors: tuple[Tensor, ...], call: Call | None) -> None:
        """Closures read recorded values, so after a write any of them may seem wrong."""
        for x in tensors:
            number = self.number(x)
            if self.overwritten or number not in self.live or same(x.data, self.values[number]):
                continue
            cure = "Earlier closures still need the old values: write to a copy."
            if call is not None and call.varying[number]:
                message = f"Its forward pass overwrites {call.slot(number)}. {cure}"
                self.overwritten = call.finding("overwrites", message)
            else:
                message = f"Something wrote to the `.data` of a tensor of shape {x.shape}. {cure}"
                self.overwritten = Finding("written", message, places=_user_lines())


def same(a: Array, b: Array) -> bool:
    """Whether two arrays are equal, with NaN equal to itself."""
    return a.shape == b.shape and bool((a == b).all() or np.array_equal(a, b, equal_nan=True))


def _fits(x: Array, dtype: type) -> bool:
    return same(x, x.astype(dtype))


def _user_lines(backward: Any = None) -> tuple[Place, ...]:
    """The innermost lines of the function under test, or else the one that called `gradcheck`."""
    own = getattr(getattr(backward, "source", None), "__code__", None)  # as an adapter notes it
    places = [Place(own.co_filename, own.co_firstlineno)] if own else []
    most = 3
    for frame, place in stack():
        most = 1 + bool(own) if frame.f_code is Problem.run.__code__ else most
        if len(places) >= most:
            break
        if place:
            places.append(place)
    return tuple(places)


def as_tuple(result: Any) -> tuple[Any, ...]:
    """What an op records or `record` returns, which is one value or a tuple of them."""
    return result if type(result) is tuple else (result,)


def _argument(x: Any) -> Any:
    """Floats become a new leaf. All else stays as it is."""
    if isinstance(x, Tensor):
        return x if x.is_leaf else Tensor(x.data, dtype=float, name=x.name)
    if hasattr(x, "__dlpack__") and "float" in str(x.dtype):  # as from PyTorch or JAX
        x = np.asarray(x.detach() if hasattr(x, "detach") else x)
    is_data = isinstance(x, float | complex | list | tuple | np.ndarray | np.generic)
    is_inexact = is_data and np.size(x) and np.asarray(x).dtype.kind in "fc"
    return Tensor(x, dtype=float) if is_inexact else x


def _is_one_array(x: Any) -> bool:
    """Whether a container spells one array, as `[1.0, 2.0]` does and a state (h, c) does not."""
    leaves, _ = trees.flatten(x, lambda part: isinstance(part, dict))
    try:
        return all(isinstance(one, Number) for one in leaves) and np.ndim(x) > 0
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
            yield name or "params", x
        elif hasattr(x, "named_parameters"):
            yield from _named_tensors(dict(x.named_parameters()), name, strict)
        elif hasattr(x, "parameters"):
            yield from _named_tensors(list(x.parameters()), name, strict)
        elif isinstance(x, Mapping):
            yield from _named_tensors(dict(x), name, strict)
        elif strict and isinstance(x, Iterable) and not isinstance(x, str | bytes | np.ndarray):
            yield from _named_tensors(list(x), name, strict)
        elif strict and tree is not None:
            raise TypeError(
                "gradcheck: params takes a module, or a list or mapping of tensors and modules, "
                f"not {type(x).__name__}. Pass plain arrays as inputs"
            )
