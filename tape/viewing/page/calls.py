"""What is known of the call behind an entry: its rule, and what its closure keeps."""

import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from tape import callers, ops
from tape.core import Entry, Tensor
from tape.state import references
from tape.viewing.debugging import bare_closure
from tape.viewing.labels import number, printable

_OPS: dict[str, Callable[..., Any]] = {name: vars(ops)[name] for name in vars(ops)["__all__"]}
_HOMES = "tape.ops.", "tape.core.", "tape.lazy."  # of their closures; not of a compiled function's
_MOST_SHOWN = 12  # entries of a value


class OpCall:
    """The call behind an entry. The tape keeps its tensors, and none of its other arguments."""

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

    def takes_only_tensors(self) -> bool:
        return all(_holds_tensors(p.annotation) for p in self.parameters)

    def kept(self) -> list[str]:
        """The closure's ids, axes and such, each as `variable=value`. We read nothing into them."""
        if self.is_built_in and not self.closure.__module__.startswith("tape.ops."):
            return []  # a lazy or compiled closure keeps only its own workings
        variables = references.variables(self.closure).items()
        told = [(name, x) for name, x in variables if not (self.is_built_in and type(x) is bool)]
        return [f"{name}={text}" for name, value in told if (text := _spelled(value))]


@functools.cache
def _parameters(op: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(op, eval_str=True).parameters.values())[1:]


def _holds_tensors(annotation: object) -> bool:
    return annotation is Tensor or any(map(_holds_tensors, get_args(annotation)))


def _spelled(value: object, depth: int = 3) -> str | None:
    """A plain value as one would type it. Arrays of floats are saved work, and are left out."""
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
