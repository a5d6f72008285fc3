"""`Module`: an object that is called with a graph, and whose weights are saved and loaded."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tape import habits
from tape.core import Operand, Tape, Tensor, arrays, gradients, interrupts, lending
from tape.graph import Graph
from tape.kernels import Array
from tape.nn import loading
from tape.state.members import ModuleBase, forget, leaves_and_results, members, survey
from tape.state.rebinding import rebound

M = TypeVar("M", bound="Module")
P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class Parameters(list[Tensor]):
    """A list of tensors that knows their names, so that an optimizer can save its state by them."""

    names: Mapping[Tensor, str] = {}


class _HasForward(Protocol[P, R]):
    """Through this, an editor sees that a module is called as its `forward` is."""

    def forward(self, g: Graph, /, *args: P.args, **kwargs: P.kwargs) -> R: ...


class Module(ModuleBase, habits.ModuleHabits):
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

    def __init_subclass__(cls, **kwargs: object) -> None:
        for name in "__init__", "forward":
            if inspect.isfunction(method := vars(cls).get(name)):
                setattr(cls, name, _explaining(method, takes_graph=name == "forward"))
        super().__init_subclass__(**kwargs)

    def __call__(self: _HasForward[P, R], g: Graph, *args: P.args, **kwargs: P.kwargs) -> R:
        if isinstance(g, Graph):
            try:
                result: R = g.call_module(self, args, kwargs)
                return result
            except TypeError as error:
                if not _lacks_graph(self.forward, args, kwargs):
                    raise
                raise TypeError(f"{error}: {habits.CALLS['def forward(self, x)']}") from error
        if not isinstance(g, Tape):
            raise habits.missing_graph(type(self).__name__, g, "layer(x)")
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
        leaves = survey(self)[0]
        found = Parameters(dict.fromkeys(leaves.values()))
        # A tied tensor gets the least of its names, whichever was declared first.
        found.names = {leaves[name]: name for name in sorted(leaves, reverse=True)}
        return found

    def named_parameters(self) -> dict[str, Tensor]:
        """Each tensor once, under the first path that leads to it, such as "layers.0.weight"."""
        first: dict[Tensor, str] = {}
        for name, tensor in survey(self)[0].items():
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
            tensor: loading.converted("astype", name, tensor.data, wanted)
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
        tensors, carried = survey(self)
        for name, (first, now) in carried.items():
            tensors[name] = now if now.shape == first.shape else first
        return {name: tensor.data.copy() for name, tensor in tensors.items()}

    def load_state_dict(self, state: Mapping[str, Operand], *, strict: bool = True) -> None:
        """Copy values into the parameters, in their own dtype. After an error, none has changed.

        A tied parameter needs only one of its names. With `strict=False`, names that only one side
        has are skipped.
        """
        if not isinstance(state, Mapping):
            raise TypeError(
                f"load_state_dict: takes a mapping of names to arrays, not {type(state).__name__}; "
                "`tape.load(path)` reads one from a file"
            )
        tensors, carried = survey(self)
        tensors |= {name: first for name, (first, _) in carried.items() if name in state}
        values = loading.new_values(tensors, state, strict)
        new: dict[int, object] = {}  # others may hold a carried result, so it is replaced
        for first, now in carried.values():
            if first in values:
                new[id(now)] = Tape(record=False).wrap(values.pop(first)[1])
        for tensor, (name, _) in values.items():
            if not np.asarray(tensor.data).flags.writeable:
                raise ValueError(f"load_state_dict: {name} is read-only; give it a copy as .data")
        modules = [self, *[x for _, x in members(self) if isinstance(x, Module)]] if new else []
        new |= {id(module): module for module in modules}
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
        leaves, results = leaves_and_results(self)
        own = leaves | results
        new: dict[int, object] = {}  # by the id of what each stands for
        for name, tensor in tensors.items():
            if name not in own:
                raise ValueError(
                    f"with_parameters: the module has no {name!r}; it has {list(own)[:8]}"
                )
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"with_parameters: {name} must be a Tensor, not {type(tensor).__name__}"
                )
            loading.require_shape("with_parameters", name, tensor, own[name])
            if new.setdefault(id(own[name]), tensor) is not tensor:
                raise ValueError(f"with_parameters: {name} is tied to another that was given too")
        twin: M = rebound(self, new)
        for part in new.values():
            if isinstance(part, Module):  # these hold results on purpose
                forget(part)
        return twin


def _explaining(method: Callable[..., Any], takes_graph: bool) -> Callable[..., Any]:
    """The same method. Once it has failed, it looks for a habit from PyTorch in its arguments."""

    @functools.wraps(method)
    def explaining(*args: object, **kwargs: object) -> object:
        try:
            return method(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            name, given = type(args[0]).__name__, [*args[1:], *kwargs.values()]
            if takes_graph and given and not any(isinstance(x, Tape) for x in given):
                raise habits.missing_graph(name, given[0], "layer.forward(x)") from error
            habits.explain_keywords(method, kwargs, name)
            raise

    return explaining


def _lacks_graph(
    forward: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> bool:
    """Whether `forward` takes these arguments, and has no room for a graph before them."""

    def takes(*given: object) -> bool:
        try:
            inspect.signature(forward).bind(*given, **kwargs)
        except (TypeError, ValueError):
            return False
        return True

    return takes(*args) and not takes(Graph, *args)


def _is_setting(value: object) -> bool:
    """Whether it is a number, a string, or a tuple of sizes."""
    if type(value) is tuple and value:
        return all(type(x) is int for x in value)
    return isinstance(value, int | float | str)
