"""What an entry's closure tells of the call that made it: the rule, and the other arguments."""

import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from tape import callers, ops
from tape.core import Entry, Tape, Tensor, validation
from tape.plain_graph import PlainGraph
from tape.state import references
from tape.viewing.debugging import bare_closure
from tape.viewing.labels import largest_finite, number, printable

_OPS: dict[str, Callable[..., Any]] = {name: vars(ops)[name] for name in vars(ops)["__all__"]}
_HOMES = "tape.ops.", "tape.core.", "tape.lazy."  # of their closures; not of a compiled function's
# What closures call an argument once it has been checked.
_KEPT_AS = dict(axis="axes", axes="order", ids="rows", target="labels", condition="first")
_MOST_SHOWN = 12  # entries of an argument


class OpCall:
    """The call behind an entry. The tape keeps no arguments, so they are read from the closure."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.closure = entry, inspect.unwrap(bare_closure(entry))
        while isinstance(self.closure, functools.partial):
            self.closure = self.closure.func
        self.is_built_in = callers.is_built_in(self.closure)  # a user's may have one of our names
        is_op = self.is_built_in and self.closure.__module__.startswith(_HOMES)
        self.op = _OPS.get(str(entry.name)) if is_op else None
        self.parameters = _parameters(self.op) if self.op else []

    def rule(self) -> tuple[str, str]:
        """The rule in words, and for a user's op the source of its closure. Either may be empty."""
        described, source = self.op, ""
        if not self.is_built_in:
            described = self.closure
            with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or not a function
                source = textwrap.dedent(inspect.getsource(self.closure)).rstrip()
        words = "" if described is None else inspect.cleandoc(described.__doc__ or "")
        return words.partition(">>>")[0].strip(), source

    def roles(self) -> list[str]:
        """What the rule calls each input, if that is plain from the op's signature."""
        operands = [p for p in self.parameters if _holds_tensors(p.annotation)]
        if len(operands) != len(self.entry.inputs):
            operands = [p for p in operands if p.default is p.empty]
        are_single = all(Tensor in get_args(p.annotation) for p in operands)  # and not lists
        is_plain = are_single and len(operands) == len(self.entry.inputs)
        return [p.name for p in operands] if is_plain else []

    def is_recurrent(self) -> bool:
        """Whether it is a fused layer on a batch (T, B, D), whose steps are not on the tape."""
        return self.op in (ops.rnn, ops.gru, ops.lstm) and self.entry.inputs[0].ndim == 3

    def settings(self) -> list[str]:
        """The ids, labels, axes and such, each as `name=value`, or `name=?` if it was not kept."""
        kept = self._arguments() if self.is_built_in else references.variables(self.closure)
        needed = [p for p in self.parameters if p.default is p.empty]
        lost = [p.name for p in needed if p.name not in kept and not _holds_tensors(p.annotation)]
        told = [f"{name}={text}" for name, value in kept.items() if (text := _spelled(value))]
        return told + [f"{name}=?" for name in lost]

    def gives_same_result(self) -> bool | None:
        """Compute it again, from the inputs as they are now. None if the call cannot be told."""
        inputs, y = [x.data for x in self.entry.inputs], self.entry.outputs[0].data
        if self.op is None or not (roles := self.roles()):
            return None
        arguments = self._arguments() | dict(zip(roles, inputs, strict=True))
        if {p.name for p in self.parameters} - {*arguments, "keepdims", "bias"}:
            return None
        try:
            again = self.op(PlainGraph(record=False), **arguments).data.reshape(y.shape)
        except (TypeError, ValueError, IndexError):
            return None
        scale = max(largest_finite(y), largest_finite(inputs[0]))
        return np.allclose(again, y, rtol=0, atol=2e-6 * scale, equal_nan=True)

    def _arguments(self) -> dict[str, object]:
        """Those arguments of one of our ops that are no tensors and can still be told."""
        kept, names = references.variables(self.closure), [p.name for p in self.parameters]
        inputs, outputs = self.entry.inputs, self.entry.outputs
        kept["shape"] = outputs[0].shape
        if "keepdims" in names and "y" in kept:  # a reduction keeps its result, with every axis
            sizes = zip(inputs[0].shape, np.shape(kept["y"]), strict=False)
            axes = tuple(axis for axis, (old, new) in enumerate(sizes) if old != new)
            kept["axes"] = axes if outputs[0].ndim else None
        if self.op is ops.einsum and "terms" in kept:
            kept["equation"] = f"{','.join(kept['terms'])}->{kept['result']}"
        if self.op is ops.split and "axis" in kept:
            kept["sizes"] = [y.shape[kept["axis"]] for y in outputs]
        kept = {name: kept[alias] for name, alias in _KEPT_AS.items() if alias in kept} | kept
        found = {name: kept[name] for name in names if name in kept}
        return {name: x for name, x in found.items() if x is None or _spelled(x)}


def moved_leaves(tape: Tape, calls: list[OpCall]) -> tuple[set[Tensor], set[Tensor]]:
    """The leaves that may not hold the values that `calls` used, and those that we cannot tell.

    Nothing counts an update by hand, `w.data -= ...`. It shows when the op is computed again.
    """
    known = set(validation.changed_leaves(tape))
    verdicts: dict[bool | None, set[Tensor]] = {True: set(), False: set(), None: set()}
    for call in calls:
        leaves = {x for x in call.entry.inputs if x.is_leaf}
        if leaves and not leaves & known:
            verdicts[call.gives_same_result()] |= {x for x in leaves if x.requires_grad} or leaves
    return known | verdicts[False], verdicts[None] - verdicts[True]


@functools.cache
def _parameters(op: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(op, eval_str=True).parameters.values())[1:]


def _holds_tensors(annotation: object) -> bool:
    return annotation is Tensor or any(map(_holds_tensors, get_args(annotation)))


def _spelled(value: object, depth: int = 3) -> str | None:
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
