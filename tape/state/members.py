"""Finding the tensors in a module's attributes, and noticing when one has been lost."""

import contextlib
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace

from tape.core import Tensor, lending

Tensors = dict[str, Tensor]  # by path


class ModuleBase:
    """The base of `Module`: an object whose attributes are searched for tensors."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Have `__init__` note the tensors that a new module holds, so that none gets lost."""
        super().__init_subclass__(**kwargs)
        if init := vars(cls).get("__init__"):

            @functools.wraps(init)
            def noting(self: ModuleBase, /, *args: object, **kwargs: object) -> None:
                init(self, *args, **kwargs)
                with contextlib.suppress(TypeError, ValueError):  # `parameters` will say so
                    leaves, _ = leaves_and_results(self)
                    weights = {path: x for path, x in leaves.items() if x.requires_grad}
                    states = {path: x for path, x in leaves.items() if not x.requires_grad}
                    vars(self)["_known"] = _Known(weights, states)

            cls.__init__ = noting  # type: ignore[method-assign, assignment]


class _Known:
    """The leaves that a module has been seen to hold. No walk looks into this class."""

    def __init__(self, weights: Tensors, states: Tensors) -> None:
        self.weights = weights  # those that have been trainable
        self.states = states  # those that were frozen from the start


_NOTHING = _Known({}, {})
_PLAIN = int, float, str, type(None), _Known


def members(module: ModuleBase, nested: bool = True) -> Iterator[tuple[str, Tensor | ModuleBase]]:
    """The leaf tensors and modules in a module, by path; if `nested`, those in its modules too."""
    for path, x, is_hidden in _walk(module, nested):
        if not is_hidden and (isinstance(x, ModuleBase) or x.is_leaf):
            yield path, x


def first_tensor(module: ModuleBase) -> Tensor | None:
    """Any leaf or result that it holds, for its dtype."""
    return next((x for _, x, hidden in _walk(module) if isinstance(x, Tensor) and not hidden), None)


def leaves_and_results(module: ModuleBase) -> tuple[Tensors, Tensors]:
    """Every path that leads to a leaf, and every one that leads to a result."""
    leaves: Tensors = {}
    results: Tensors = {}
    hidden: Tensors = {}
    for path, x, is_hidden in _walk(module):
        if isinstance(x, Tensor):
            if is_hidden:
                hidden[path] = x
            elif not x.is_leaf:
                results[path] = x
            elif leaves.setdefault(path, x) is not x:
                raise ValueError(f"{type(module).__name__}: two parameters have the name {path!r}")
    for path, x in hidden.items():
        if x.is_leaf and x.requires_grad and x not in set(leaves.values()):
            raise TypeError(
                f"{type(module).__name__}: {path} lies in a set, a dataclass, a namespace or a "
                "deque, where it would be neither saved nor trained; use a Module, a list or a "
                "dict, or make it with requires_grad=False"
            )
    return leaves, results


def survey(module: ModuleBase) -> tuple[Tensors, dict[str, tuple[Tensor, Tensor]]]:
    """The parameters; and each frozen tensor that has given way to a result, with that result.

    A weight that has given way is an error: the result may have been meant as its update.
    """
    leaves, results = leaves_and_results(module)
    known = vars(module).get("_known", _NOTHING)
    before = _inner_weights(module) | known.weights if results else known.weights
    states = {p: x for p, x in known.states.items() if p in results and not x.requires_grad}
    replaced = {p: before[p] for p in results if p in before and p not in states}
    if lending.recorder.get() is None:  # a compiled function that asks has no side effect
        weights = {p: x for p, x in leaves.items() if x.requires_grad or p in before}
        vars(module)["_known"] = _Known(weights | replaced, known.states)
    held = set(leaves.values())
    if lost := [path for path, x in replaced.items() if x not in held]:
        raise RuntimeError(
            f"{type(module).__name__}: the parameter {lost[0]} has been replaced by an op's "
            "result, which cannot be saved or trained. To compute with the result, write "
            f"`module.with_parameters({{{lost[0]!r}: result}})`; to update the parameter, "
            "assign to its `.data`; if it is a carried state, make it with requires_grad=False"
        )
    return leaves, {p: (x, results[p]) for p, x in states.items() if x not in held}


def forget(module: ModuleBase) -> None:
    """From now on it may hold results where it has held weights."""
    vars(module)["_known"] = _NOTHING


def _inner_weights(module: ModuleBase) -> Tensors:
    """The weights that the modules in this one have been seen to hold, by its own paths."""
    return {
        f"{prefix}.{path}": x
        for prefix, part in members(module)
        if isinstance(part, ModuleBase)
        for path, x in vars(part).get("_known", _NOTHING).weights.items()
    }


def _walk(
    module: ModuleBase, nested: bool = True
) -> Iterator[tuple[str, Tensor | ModuleBase, bool]]:
    """Each tensor and module: its path, itself, and whether a container on the way hides it."""

    def walk(
        items: Iterable[tuple[object, object]], prefix: str, above: tuple[int, ...], is_hidden: bool
    ) -> Iterator[tuple[str, Tensor | ModuleBase, bool]]:
        for key, value in items:
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value, is_hidden
                continue
            inner = inspect.unwrap(value, stop=_is_module) if callable(value) else None
            if isinstance(inner, ModuleBase):
                value = inner  # `tape.compile(cell)`
            if isinstance(value, _PLAIN) or id(value) in above:  # or a link to an owner
                continue
            path, inside = f"{prefix}{key}", (*above, id(value))
            if isinstance(value, ModuleBase):
                yield path, value, is_hidden
                if nested:
                    yield from walk(vars(value).items(), f"{path}.", inside, is_hidden)
            elif isinstance(value, Mapping):
                yield from walk(value.items(), f"{path}.", inside, is_hidden)
            elif isinstance(value, list | tuple):
                yield from walk(enumerate(value), f"{path}.", inside, is_hidden)
            elif fields := _hidden_items(value):
                yield from walk(fields, f"{path}.", inside, True)

    return walk(vars(module).items(), "", (id(module),), False)


def _is_module(value: object) -> bool:
    return isinstance(value, ModuleBase)


def _hidden_items(value: object) -> list[tuple[object, object]]:
    """What is in a container that holds no parameters. A set's order would change their names."""
    if isinstance(value, set | frozenset | deque):
        return list(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(x.name, getattr(value, x.name, None)) for x in dataclasses.fields(value)]
    return []
