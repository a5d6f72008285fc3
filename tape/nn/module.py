"""`Module`: an object that owns weights, and finds them in its attributes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tape import arrays, deferred, rules
from tape.core import Tape, Tensor
from tape.kernels import Array

if TYPE_CHECKING:
    from collections.abc import Callable

    from tape.graph import Graph

M = TypeVar("M", bound="Module")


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

    def __call__(self, g: Graph, *args: Any, **kwargs: Any) -> Any:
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
            if isinstance(value, int | float | str) and not name.startswith("_")
        ]
        settings += [
            f"{name}={type(part).__name__}(...)"
            for name, part in members(self, nested=False)
            if isinstance(part, Module)
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    def parameters(self) -> list[Tensor]:
        """Each tensor once, frozen ones too."""
        return list(dict.fromkeys(self._tensors().values()))

    def named_parameters(self) -> dict[str, Tensor]:
        """Each tensor once, under the first path that leads to it, such as "layers.0.weight"."""
        first: dict[Tensor, str] = {}
        for name, tensor in self._tensors().items():
            first.setdefault(tensor, name)
        return {name: tensor for tensor, name in first.items()}

    def zero_grad(self) -> None:
        """Clear every parameter's gradient."""
        with deferred.turn():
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
        with deferred.turn():
            for tensor, value in values.items():
                tensor.data = value
                if tensor._grad is not None:
                    tensor._grad = tensor._grad.astype(wanted)
        rules.mark_changed(values)
        return self

    def state_dict(self) -> dict[str, Array]:
        """A copy of each parameter's values. A tied one appears under each of its names."""
        return {name: tensor.data.copy() for name, tensor in self._tensors().items()}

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
        tensors = self._tensors()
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
        for tensor, (_, value) in values.items():
            tensor.data[...] = value
        rules.mark_changed(values)

    def _tensors(self) -> dict[str, Tensor]:
        """Every path that leads to a parameter."""
        found: dict[str, Tensor] = {}
        for name, part in members(self):
            if isinstance(part, Tensor) and found.setdefault(name, part) is not part:
                raise ValueError(f"{type(self).__name__}: two parameters have the name {name!r}")
        return found


def members(module: Module, nested: bool = True) -> Iterator[tuple[str, Tensor | Module]]:
    """The leaf tensors and modules in a module, by path; if `nested`, those in its modules too."""

    def walk(items: Any, prefix: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        for key, value in items:
            if isinstance(value, int | float | str) or id(value) in above:  # a link to an owner
                continue
            if callable(value) and isinstance(inner := getattr(value, "__wrapped__", None), Module):
                value = inner  # `tape.compile(cell)`
                if id(value) in above:
                    continue
            path, inside = f"{prefix}{key}", (*above, id(value))
            if isinstance(value, Tensor):
                if value._origin is None:
                    yield path, value
            elif isinstance(value, Module):
                yield path, value
                if nested:
                    yield from walk(vars(value).items(), f"{path}.", inside)
            elif isinstance(value, Mapping):
                yield from walk(value.items(), f"{path}.", inside)
            elif isinstance(value, list | tuple):
                yield from walk(enumerate(value), f"{path}.", inside)
            elif isinstance(value, set | frozenset) and any(walk(enumerate(value), "", inside)):
                raise TypeError(
                    f"{type(module).__name__}: {path} is a set, whose order would give its "
                    "parameters other names in each run; use a list or a dict"
                )

    return walk(vars(module).items(), "", (id(module),))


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
