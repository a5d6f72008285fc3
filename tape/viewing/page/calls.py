"""What an entry's closure tells of the call that made it: the rule, and the other arguments."""

import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tape import callers
from tape.core import Entry, Tensor, validation
from tape.graph import Graph
from tape.viewing.debugging import bare_closure
from tape.viewing.labels import number, printable

# What closures call an argument once it has been checked.
_KEPT_AS = dict(axis="axes", axes="order", ids="rows", target="labels", condition="first")
_MOST_SHOWN = 12  # entries of an argument


def _closure(entry: Entry) -> Any:
    closure: Any = inspect.unwrap(bare_closure(entry))
    while isinstance(closure, functools.partial):
        closure = closure.func
    return closure


def is_built_in(entry: Entry) -> bool:
    """Whether the op is ours, and not a user's, which may have one of our names."""
    return callers.is_built_in(_closure(entry))


def _method(entry: Entry) -> Callable[..., Any] | None:
    method = getattr(Graph, str(entry.name), None)
    return method if hasattr(method, "is_op") and is_built_in(entry) else None


@functools.cache
def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(method, eval_str=True).parameters.values())[1:]


def _takes_tensor(parameter: inspect.Parameter) -> bool:
    return Tensor in getattr(parameter.annotation, "__args__", ())


def rule(entry: Entry) -> tuple[str, str]:
    """An op's rule in words, and for a user's op the source of its closure. Either may be empty."""
    closure, source = _closure(entry), ""
    described = _method(entry) if is_built_in(entry) else closure
    if not is_built_in(entry):
        with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or not a function
            source = textwrap.dedent(inspect.getsource(closure)).rstrip()
    words = "" if described is None else inspect.cleandoc(described.__doc__ or "")
    return words.partition(">>>")[0].strip(), source


def roles(entry: Entry) -> list[str]:
    """What the rule calls each input, if that is plain from the op's signature."""
    method = _method(entry)
    tensors = list(filter(_takes_tensor, _parameters(method))) if method else []
    used = tensors[: len(entry.inputs)]
    is_plain = used == tensors or used == [p for p in tensors if p.default is p.empty]
    return [p.name for p in used] if is_plain and len(used) == len(entry.inputs) else []


def sequences(entries: Iterable[Entry]) -> list[Tensor]:
    """The inputs (T, B, D) of fused recurrent layers, whose time steps are not on the tape."""
    fused = [entry for entry in entries if _method(entry) in (Graph.rnn, Graph.gru, Graph.lstm)]
    return [entry.inputs[0] for entry in fused if entry.inputs[0].ndim == 3]


def settings(entry: Entry) -> list[str]:
    """The ids, labels, axes and such, each as `name=value`, or `name=?` if it was not kept."""
    kept, method = _arguments(entry) if is_built_in(entry) else _kept(entry), _method(entry)
    needed = [p for p in _parameters(method) if p.default is p.empty] if method else []
    lost = [p.name for p in needed if p.name not in kept and "Tensor" not in str(p.annotation)]
    told = [f"{name}={text}" for name, value in kept.items() if (text := _spelled(value))]
    return told + [f"{name}=?" for name in lost]


def _arguments(entry: Entry) -> dict[str, Any]:
    """Those arguments of one of our ops that are no tensors and can still be told."""
    method, kept = _method(entry), _kept(entry)
    names = [p.name for p in _parameters(method)] if method else []
    if "keepdims" in names and "y" in kept:  # a reduction keeps its result, with every axis
        sizes = zip(entry.inputs[0].shape, np.shape(kept["y"]), strict=False)
        axes = tuple(axis for axis, (old, new) in enumerate(sizes) if old != new)
        kept["axes"] = axes if entry.outputs[0].ndim else None
    if "settings" in kept and len(names) == 2:  # an activation's
        kept |= dict(zip(names[1:], kept["settings"], strict=False))
    if method is Graph.einsum and "terms" in kept:
        kept["equation"] = f"{','.join(kept['terms'])}->{kept['result']}"
    if method in (Graph.leaky_relu, Graph.elu, Graph.bipolar_elu) and kept.get("settings"):
        kept[names[1]] = kept["settings"][0]
    if method is Graph.split and "axis" in kept:
        kept["sizes"] = [y.shape[kept["axis"]] for y in entry.outputs]
    kept["shape"] = entry.outputs[0].shape
    found = {name: kept[at] for name in names for at in (_KEPT_AS.get(name), name) if at in kept}
    return {name: x for name, x in found.items() if x is None or _spelled(x)}


def _kept(entry: Entry) -> dict[str, Any]:
    closure, kept = _closure(entry), {}
    if inspect.isfunction(closure):
        for name, cell in zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                kept[name] = cell.cell_contents
    return kept


def _spelled(value: Any, depth: int = 3) -> str | None:
    """A plain value as one would type it. Arrays of floats are saved work, and not arguments."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iub":
        if value.size <= _MOST_SHOWN:
            return str(value.tolist())
        return f"[{', '.join(map(str, value.ravel()[:6].tolist()))}, … {value.size:,} in all]"
    if isinstance(value, int | str):
        return printable(repr(value))
    if isinstance(value, float):
        return number(value)
    if isinstance(value, slice):
        ends = value.start, value.stop, value.step
        return ":".join("" if end is None else str(end) for end in ends).removesuffix(":")
    if isinstance(value, tuple | list) and 0 < len(value) <= _MOST_SHOWN and depth:
        parts = [
            "..." if x is ... else "None" if x is None else _spelled(x, depth - 1) for x in value
        ]
        return f"({', '.join(map(str, parts))}{',' * (len(parts) == 1)})" if all(parts) else None
    return None


def moved_leaves(g: Graph, entries: list[Entry]) -> tuple[set[Tensor], set[Tensor]]:
    """The leaves that may not hold the values that `entries` used, and those that we cannot tell.

    Nothing counts an update by hand, `w.data -= ...`. It shows when the op is computed again.
    """
    known = set(validation.changed_leaves(g))
    moved, untold, told = set(known), set[Tensor](), set[Tensor]()
    for entry in entries:
        leaves = {x for x in entry.inputs if x.is_leaf}
        if leaves and not leaves & known:
            is_same = _gives_same_result(entry)
            blamed = {x for x in leaves if x.requires_grad} or leaves
            (untold if is_same is None else told if is_same else moved).update(blamed)
    return moved, untold - told


def _gives_same_result(entry: Entry) -> bool | None:
    """None if the whole call cannot be told from the entry."""
    method, names, y = _method(entry), roles(entry), entry.outputs[0].data
    if method is None or not names:
        return None
    arguments = _arguments(entry) | {k: x.data for k, x in zip(names, entry.inputs, strict=True)}
    if {p.name for p in _parameters(method)} - {*arguments, "keepdims", "bias"}:
        return None
    try:
        again = method(Graph(record=False), **arguments).data.reshape(y.shape)
    except (TypeError, ValueError, IndexError):
        return None
    sizes = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in (y, entry.inputs[0].data)]
    return np.allclose(again, y, rtol=0, atol=2e-6 * float(max(sizes)), equal_nan=True)
