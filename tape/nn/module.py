"""`Module`: an object that owns weights, and finds them in its attributes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tape.core import Tape, Tensor, arrays, gradients, interrupts, lending
from tape.graph import Graph
from tape.habits import Habit
from tape.kernels import Array
from tape.state.rebinding import rebound

if TYPE_CHECKING:
    from collections.abc import Callable

M = TypeVar("M", bound="Module")


class Parameters(list[Tensor]):
    """A list of tensors that knows their names, so that an optimizer can save its state by them."""

    names: Mapping[Tensor, str] = {}


class _Known:
    """The leaves that a module has been seen to hold, by path. No walk looks into this class."""

    def __init__(self, leaves: dict[str, Tensor]) -> None:
        self.weights = {path: x for path, x in leaves.items() if x.requires_grad}
        self.states = {path: x for path, x in leaves.items() if not x.requires_grad}


class Module:
    """The base of layers and models. A subclass sets attributes, and defines `forward(g, ...)`.

    Its parameters are the leaf tensors in its attributes, in any depth of modules, lists, tuples
    and dicts. An op's result, such as a carried state, is never one.

    >>> class Scale(tape.nn.Module):
    ...     def __init__(self):
    ...         self.gain = Tensor([2, 3])
    ...     def forward(self, g, x):
    ...         return g.mul(self.gain, x)
    >>> Scale()(Graph(), [1, 10]).data.tolist(), list(Scale().named_parameters())
    ([2.0, 30.0], ['gain'])
    """

    forward: Callable[..., Any]

    if not TYPE_CHECKING:
        train = Habit("the mode belongs to the graph, and `Graph()` is in training mode")
        eval = Habit("write `Graph(training=False)`, or `Graph(record=False)` for no gradients")
        training = Habit("the mode belongs to the graph, so read `g.training`")
        to = Habit("all runs on the CPU; for another dtype, write `module.astype(dtype)`")
        cuda = Habit("all runs on the CPU")
        double = Habit("write `module.astype(np.float64)`")
        requires_grad_ = Habit("set `requires_grad` on each tensor in `module.parameters()`")
        register_buffer = Habit("set an attribute to `Tensor(values, requires_grad=False)`")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Have `__init__` note the tensors that a new module holds, so that none gets lost."""
        super().__init_subclass__(**kwargs)
        if init := vars(cls).get("__init__"):

            @functools.wraps(init)
            def noting(self: Module, /, *args: Any, **kwargs: Any) -> None:
                init(self, *args, **kwargs)
                with contextlib.suppress(TypeError, ValueError):  # `parameters` will say so
                    vars(self)["_known"] = _Known(_tensors(self)[0])

            cls.__init__ = noting  # type: ignore[method-assign, assignment]

    def __call__(self, g: Graph, *args: Any, **kwargs: Any) -> Any:
        if isinstance(g, Graph):
            try:
                return g.call_module(self, args, kwargs)
            except TypeError as error:
                code = getattr(getattr(self, "forward", None), "__code__", None)
                if code is None or code.co_argcount != 1 + len(args) or "g" in code.co_varnames:
                    raise
                if "positional argument" not in str(error) or "forward()" not in str(error):
                    raise
                cure = "`forward` takes the graph first, as in `def forward(self, g, x)`"
                raise TypeError(f"{type(self).__name__}: {cure}") from error
        if not isinstance(g, Tape):
            raise TypeError(
                f"{type(self).__name__}: the first argument must be a Graph, not "
                f"{type(g).__name__}: call it as `layer(g, x)`"
            )
        return self.forward(g, *args, **kwargs)

    def __repr__(self) -> str:
        """The class, with its plain settings and the modules in it."""
        settings = [
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if _is_setting(value) and not name.startswith("_")
        ]
        settings += [
            f"{name}={type(part).__name__}(...)"
            for name, part in members(self, nested=False)
            if isinstance(part, Module)
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    def parameters(self) -> list[Tensor]:
        """Each tensor once, frozen ones too."""
        leaves = self._survey()[0]
        found = Parameters(dict.fromkeys(leaves.values()))
        # A tied tensor gets the least of its names, whichever was declared first.
        found.names = {leaves[name]: name for name in sorted(leaves, reverse=True)}
        return found

    def named_parameters(self) -> dict[str, Tensor]:
        """Each tensor once, under the first path that leads to it, such as "layers.0.weight"."""
        first: dict[Tensor, str] = {}
        for name, tensor in self._survey()[0].items():
            first.setdefault(tensor, name)
        return {name: tensor for tensor, name in first.items()}

    def zero_grad(self) -> None:
        """Clear every parameter's gradient."""
        with gradients.lock:
            for tensor in self.parameters():
                tensor.zero_grad()

    def astype(self: M, dtype: DTypeLike) -> M:
        """Convert the parameters and their gradients in place, and return this module."""
        wanted = arrays.float_dtype(dtype)
        values = {
            tensor: _converted("astype", name, tensor.data, wanted)
            for name, tensor in self.named_parameters().items()
            if tensor.dtype != wanted
        }

        def convert() -> None:
            lending.mark_changed(values)
            for tensor, value in values.items():
                tensor.data = value
                if gradients.stored(tensor) is not None:
                    _ = tensor.grad

        with gradients.lock:
            interrupts.complete(convert)
        return self

    def state_dict(self) -> dict[str, Array]:
        """A copy of each parameter's values. A tied one appears under each of its names.

        A frozen tensor that `forward` has replaced by a result has the result's values, if they
        are of its shape, and else its first ones.
        """
        tensors, carried = self._survey()
        for name, (first, now) in carried.items():
            tensors[name] = now if now.shape == first.shape else first
        return {name: tensor.data.copy() for name, tensor in tensors.items()}

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Copy values into the parameters, in their own dtype. After an error, none has changed.

        A tied parameter needs only one of its names. With `strict=False`, names that only one side
        has are skipped.
        """
        if not isinstance(state, Mapping):
            raise TypeError(
                f"load_state_dict: takes a mapping of names to arrays, not {type(state).__name__}; "
                "`tape.load(path)` reads one from a file"
            )
        tensors, carried = self._survey()
        tensors |= {name: first for name, (first, _) in carried.items() if name in state}
        _check_names(tensors, state, strict)
        values: dict[Tensor, tuple[str, Array]] = {}
        for name, tensor in tensors.items():
            if name not in state:
                continue
            value = _converted("load_state_dict", name, state[name], tensor.dtype)
            if value.shape != tensor.shape:
                raise ValueError(
                    f"load_state_dict: {name} has shape {value.shape}, "
                    f"but the module needs {tensor.shape}"
                )
            other, earlier = values.setdefault(tensor, (name, value))
            if other != name and not np.array_equal(earlier, value, equal_nan=True):
                raise ValueError(
                    f"load_state_dict: {other} and {name} are one tied tensor in this module, "
                    "but their values differ; leave one of them out"
                )
            if name not in carried and not np.asarray(tensor.data).flags.writeable:
                raise ValueError(f"load_state_dict: {name} is read-only; give it a copy as .data")
        modules = [self, *[x for _, x in members(self) if isinstance(x, Module)]] if carried else []
        new: dict[int, Any] = {id(module): module for module in modules}
        for first, now in carried.values():  # others may hold the result, so it is replaced
            if first in values:
                new[id(now)] = Tape(record=False).wrap(values.pop(first)[1])
        attributes = [(vars(m), {k: rebound(x, new) for k, x in vars(m).items()}) for m in modules]

        def load() -> None:
            lending.mark_changed(values)
            for tensor, (_, value) in values.items():
                tensor.data = np.asanyarray(tensor.data)  # arithmetic on a 0-d array gives a scalar
                tensor.data[...] = value
            for own, others in attributes:
                own.update(others)

        interrupts.complete(load)

    def with_parameters(self: M, tensors: Mapping[str, Tensor]) -> M:
        """A module that computes with these tensors in place of its own, and shares the rest.

        They may be results of ops, through which gradients then flow. A tied parameter needs only
        one of its names. This module is left as it is.

        >>> layer, g = tape.nn.Linear(1, 1, bias=False), Graph()
        >>> doubled = layer.with_parameters({"weight": g.mul(layer.weight, 2)})
        >>> g.backward(g.sum(doubled(g, [3])))
        >>> layer.weight.grad.tolist()
        [[6.0]]
        """
        (leaves, results), new = _tensors(self), dict[int, Any]()
        own = leaves | results
        for name, tensor in tensors.items():
            if name not in own:
                raise ValueError(
                    f"with_parameters: the module has no {name!r}; it has {list(own)[:8]}"
                )
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"with_parameters: {name} must be a Tensor, not {type(tensor).__name__}"
                )
            if tensor.shape != own[name].shape:
                raise ValueError(
                    f"with_parameters: {name} has shape {tensor.shape}, "
                    f"but the module needs {own[name].shape}"
                )
            if new.setdefault(id(own[name]), tensor) is not tensor:
                raise ValueError(f"with_parameters: {name} is tied to another that was given too")
        twin: M = rebound(self, new)
        for part in new.values():
            if isinstance(part, Module):  # these hold results on purpose
                vars(part)["_known"] = _Known({})
        return twin

    def _survey(self) -> tuple[dict[str, Tensor], dict[str, tuple[Tensor, Tensor]]]:
        """The parameters by path; and the frozen tensors that gave way to results, with these."""
        leaves, results = _tensors(self)
        known = copy.copy(vars(self).get("_known") or _Known({}))
        before = _inner_weights(self) | known.weights if results else known.weights
        known.weights = {p: x for p, x in leaves.items() if x.requires_grad or p in before}
        if lending.recorder.get() is None:  # a compiled function that asks has no side effect
            vars(self)["_known"] = known
        carried, lost, held = {}, [], set(leaves.values()) if results else ()
        for path, result in results.items():
            if path in known.states and not known.states[path].requires_grad:
                if known.states[path] not in held:
                    carried[path] = known.states[path], result
            elif path in before and known.weights.setdefault(path, before[path]) not in held:
                lost.append(path)
        if lost:  # to keep the old tensor would be wrong if the result was meant as its update
            raise RuntimeError(
                f"{type(self).__name__}: the parameter {lost[0]} has been replaced by an op's "
                "result, which cannot be saved or trained. To compute with the result, write "
                f"`module.with_parameters({{{lost[0]!r}: result}})`; to update the parameter, "
                "assign to its `.data`; if it is a carried state, make it with requires_grad=False"
            )
        return leaves, carried


_PLAIN = int, float, str, type(None), _Known


def _is_setting(value: Any) -> bool:
    """Whether it is a number, a string, or a tuple of sizes."""
    if type(value) is tuple and value:
        return all(type(x) is int for x in value)
    return isinstance(value, int | float | str)


def _inner_weights(module: Module) -> dict[str, Tensor]:
    """The weights that the modules in this one have been seen to hold, by its own paths."""
    return {
        f"{prefix}.{path}": x
        for prefix, part in members(module)
        if isinstance(part, Module) and "_known" in vars(part)
        for path, x in vars(part)["_known"].weights.items()
    }


def _tensors(module: Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Every path that leads to a leaf, and every one that leads to a result."""
    leaves: dict[str, Tensor] = {}
    results: dict[str, Tensor] = {}
    hidden: dict[str, Tensor] = {}
    for name, part in members(module, results=True, hidden=hidden):
        if isinstance(part, Tensor):
            if not part.is_leaf:
                results[name] = part
            elif leaves.setdefault(name, part) is not part:
                raise ValueError(f"{type(module).__name__}: two parameters have the name {name!r}")
    for name, tensor in hidden.items():
        if tensor.is_leaf and tensor.requires_grad and tensor not in set(leaves.values()):
            raise TypeError(
                f"{type(module).__name__}: {name} lies in a dataclass, a namespace or a deque, "
                "where it would be neither saved nor trained; use a Module, a list or a dict, "
                "or make it with requires_grad=False"
            )
    return leaves, results


def members(
    module: Module, nested: bool = True, results: bool = False,
    hidden: dict[str, Tensor] | None = None,
) -> Iterator[tuple[str, Tensor | Module]]:  # fmt: skip
    """The leaf tensors and modules in a module, by path; if `nested`, those in its modules too.

    `hidden` gets the tensors in containers that hold no parameters.
    """

    def walk(items: Any, prefix: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        for key, value in items:
            if isinstance(value, Tensor):
                if results or value.is_leaf:
                    yield f"{prefix}{key}", value
                continue
            if isinstance(value, _PLAIN) or id(value) in above:  # or a link to an owner
                continue
            if callable(value) and isinstance(inner := getattr(value, "__wrapped__", None), Module):
                value = inner  # `tape.compile(cell)`
                if id(value) in above:
                    continue
            path, inside = f"{prefix}{key}", (*above, id(value))
            if isinstance(value, Module):
                yield path, value
                if nested:
                    yield from walk(vars(value).items(), f"{path}.", inside)
            elif isinstance(value, Mapping):
                yield from walk(value.items(), f"{path}.", inside)
            elif isinstance(value, list | tuple):
                yield from walk(enumerate(value), f"{path}.", inside)
            elif isinstance(value, set | frozenset) and any(
                isinstance(x, Module) or x.is_leaf for _, x in walk(enumerate(value), "", inside)
            ):
                raise TypeError(
                    f"{type(module).__name__}: {path} is a set, whose order would give its "
                    "parameters other names in each run; use a list or a dict"
                )
            elif hidden is not None and (fields := _fields(value)):
                found = walk(fields, f"{path}.", inside)
                hidden.update((name, x) for name, x in found if isinstance(x, Tensor))

    return walk(vars(module).items(), "", (id(module),))


def _fields(value: Any) -> list[tuple[Any, Any]]:
    """What a dataclass, a namespace or a deque holds, by name."""
    if isinstance(value, deque):
        return list(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(x.name, getattr(value, x.name, None)) for x in dataclasses.fields(value)]
    return []


def _converted(caller: str, name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """A copy of a parameter's values in `dtype`, which must be able to hold them."""
    try:
        with np.errstate(over="raise"):
            return arrays.floats(value.data if isinstance(value, Tensor) else value, dtype)
    except FloatingPointError:
        raise ValueError(f"{caller}: {name} holds a number too large for {dtype}") from None
    except (TypeError, ValueError) as error:
        raise type(error)(f"{caller}: {name}: {error}") from None


def _check_names(tensors: dict[str, Tensor], state: Mapping[str, Any], strict: bool) -> None:
    given = {tensor for name, tensor in tensors.items() if name in state}
    missing = [name for name, tensor in tensors.items() if tensor not in given]
    unexpected = [name for name in state if name not in tensors]
    problems = [
        f"{what} {', '.join(map(repr, names[:8]))}"
        + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        for what, names in (("the state lacks", missing), ("the module has no", unexpected))
        if names
    ]
    if problems and (strict or not given):  # loading nothing at all is never what was meant
        raise ValueError(f"load_state_dict: {'; '.join(problems)}")
