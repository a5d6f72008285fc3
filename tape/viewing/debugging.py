"""`Graph(debug=True)`: stop where a NaN is made, and catch writes to recorded values.

An op *makes* a NaN if none of its inputs held one, and an infinity if all of them were finite.
That is an error at once. A NaN or infinity that was *given* may be padding or a mask, so it is
only followed, and is an error once it is clear that no mask will leave it out. Gradients are
followed likewise, until one that is not finite reaches a leaf.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tape.callers import SourceLine, as_traceback, stack
from tape.core import Entry, Tape, Tensor, Watcher, gradients
from tape.core.lending import fingerprint
from tape.kernels import Array
from tape.viewing.labels import largest, printable, waiting_products

_SAFE_SHARE = 1e19  # no tape is long enough for a sum of these to overflow in float32


class CallSite(NamedTuple):
    """Where an op was called: on the tape, and in the user's code."""

    name: str
    position: int | None  # on the tape; None if it was not recorded
    lines: tuple[SourceLine, ...]  # the user's, innermost first

    def __str__(self) -> str:
        entry = "" if self.position is None else f" (entry {self.position})"
        return printable(self.name) + entry

    def source(self) -> str:
        return as_traceback(self.lines)


class Fault(NamedTuple):
    """Where a value that is not finite first appeared."""

    call: CallSite
    what: str
    grown: CallSite | None = None  # the first op that gave more NaN than it got

    def error(self, outcome: str = "") -> FloatingPointError:
        more = f"\n{self.grown} made more NaN on the way{self.grown.source()}" if self.grown else ""
        return FloatingPointError(f"{self.call}: {self.what}{outcome}{self.call.source()}{more}")


class CheckedClosure:
    """An entry's closure, with a fingerprint of each value that it may read."""

    def __init__(self, entry: Entry, call: CallSite, faults: dict[Tensor, Fault]) -> None:
        self.closure: Callable[..., None] = entry.backward
        self._entry, self._call, self._faults = entry, call, faults
        self._seen = [(x, x.array, fingerprint(x.array)) for x in (*entry.inputs, *entry.outputs)]

    def __call__(self, *dys: Array) -> None:
        self.closure(*dys)
        faults = self._faults
        inherited = next((faults[y] for y in self._entry.outputs if y in faults), None)
        for slot, x in enumerate(self._entry.inputs):
            if x in faults or not x.requires_grad or _has_finite_gradient(x):
                continue
            what = f"its backward made {_flaw(x.grad)} in the gradient of {self._role(slot)}"
            fault = inherited or Fault(self._call, what)
            if x.is_leaf:
                raise fault.error(f", which reached the leaf {_describe(x)}" if inherited else "")
            faults[x] = fault

    def require_unwritten(self, known: dict[int, object]) -> None:
        """`known` keeps fingerprints by the array's id, for a weight that many entries read."""
        for slot, (x, recorded, before) in enumerate(self._seen):
            for array in (x.array, recorded):  # a closure may read either, if `.data` was rebound
                if id(array) not in known:
                    known[id(array)] = fingerprint(array)
                if known[id(array)] != before:
                    raise RuntimeError(
                        f"{self._call}: {self._role(slot)} has been written to since the op ran, "
                        "so gradients would be wrong. Change `.data` after backward, or run the "
                        f"forward pass again{self._call.source()}"
                    )

    def _role(self, slot: int) -> str:
        role = f"its input {slot}" if slot < len(self._entry.inputs) else "its result"
        return f"{role} ({_describe(self._seen[slot][0])})"


class Debugger(Watcher):
    """The watcher of a tape: `Tape.record` shows it every op."""

    def __init__(self) -> None:
        self._recorded = 0
        self._value_faults: dict[int, Fault] = {}  # by id, so as to keep no tensor alive
        self._gradient_faults: dict[Tensor, Fault] = {}

    def recorded(self, entry: Entry) -> Entry:
        recorded = any(y.requires_grad for y in entry.outputs)
        call = CallSite(entry.name, self._recorded if recorded else None, _calling_lines())
        for y in entry.outputs:
            if not np.isfinite(y.array).all():
                self._value_faults[id(y)] = self._source(call, entry.inputs, y.array)
                weakref.finalize(y, self._value_faults.pop, id(y), None).atexit = False
        if not recorded:
            return entry
        self._recorded += 1
        return entry._replace(backward=CheckedClosure(entry, call, self._gradient_faults))

    def _source(self, call: CallSite, inputs: tuple[Tensor, ...], y: Array) -> Fault:
        """Where the flaw in the result `y` came from. Raises if it is an error already."""
        nan = bool(np.isnan(y).any())
        flawed = np.isnan if nan else np.isinf
        carriers = [(slot, x) for slot, x in enumerate(inputs) if flawed(x.array).any()]
        if not inputs:  # a copy of something that the tape cannot see
            return Fault(call, f"was given {_flaw(y)}")
        if not carriers:
            raise Fault(call, f"made {_flaw(y)}, from {_ranges(inputs)}").error()
        slot, x = carriers[0]
        fault = self._value_faults.get(id(x)) or Fault(
            call, f"its input {slot} ({_describe(x)}) already held {_flaw(x.array)}"
        )
        given = [np.isnan(x.array) for _, x in carriers]
        has_grown = np.isnan(y).sum() > sum(mask.sum() for mask in given)  # it was not just picked
        if np.isnan(y).all() and (has_grown or y.ndim == 0) and not any(map(np.all, given)):
            raise fault.error(f", which has spread to the whole result of {call}")
        if has_grown and x.shape == y.shape and fault.grown is None:  # perhaps a second cause
            return fault._replace(grown=call)
        return fault

    def before_backward(self, tape: Tape, output: Tensor, dy: Array) -> None:
        """Raise for all that can be known before any gradient changes."""
        known: dict[int, object] = {}
        for entry in tape:
            if isinstance(entry.backward, CheckedClosure):
                entry.backward.require_unwritten(known)
        fault = self._value_faults.get(id(output))
        if fault and (output.size == 1 or np.isnan(output.array).any()):
            raise fault.error(", which reached the output of backward")
        if not np.isfinite(dy).all():
            raise FloatingPointError(f"backward: `grad` holds {_flaw(dy)}")
        for x in dict.fromkeys(x for entry in tape for x in entry.inputs):
            if x.requires_grad and not _has_finite_gradient(x):
                raise FloatingPointError(
                    f"backward: the gradient of {_describe(x)} holds {_flaw(x.grad)} from before "
                    "this pass; clear it with zero_grad()"
                )


def bare_closure(entry: Entry) -> Callable[..., None]:
    """The closure as the op wrote it."""
    return entry.backward.closure if isinstance(entry.backward, CheckedClosure) else entry.backward


def _calling_lines() -> tuple[SourceLine, ...]:
    """The user's line that called the op. A user's own op gives its `record` line too."""
    lines, from_record = [], False
    for frame, place in stack():
        if place:
            lines.append(place)
            if not from_record:
                break
        from_record = not place and frame.f_code.co_name == "record"
    return tuple(lines)


def _has_finite_gradient(x: Tensor) -> bool:
    if not x.has_grad:
        return True
    # Reading `.grad` would add up what is waiting in another order, and so change the rounding:
    # a run must repeat exactly when debugging is switched on. Look at the newest parts instead.
    sizes = [largest(left) * largest(right) for left, right in waiting_products(x)[-1:]]
    if (grad := gradients.stored(x)) is not None:
        sizes.append(largest(grad))
    is_safe = bool(sizes) and all(size < _SAFE_SHARE for size in sizes)
    return is_safe or bool(np.isfinite(x.grad).all())


def _describe(x: Tensor) -> str:
    return (f"'{printable(x.name)}' " if x.name else "") + f"of shape {np.shape(x.array)}"


def _flaw(values: Array) -> str:
    """The first NaN, or else the first infinity, and where it is."""
    wrong = np.isnan(values) if np.isnan(values).any() else np.isinf(values)
    index = [int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape)]
    word = f"{values[tuple(index)]:+}".replace("+nan", "NaN")
    others = f" and {wrong.sum() - 1:,} more" if wrong.sum() > 1 else ""
    return f"{word} at {index}{others}" if index else word


def _ranges(inputs: tuple[Tensor, ...]) -> str:
    spans = [(x.array.min(), x.array.max()) for x in inputs[:6] if x.size]
    words = [f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}" for low, high in spans]
    return f"values of {' and of '.join(words)}" if words else "empty inputs"
