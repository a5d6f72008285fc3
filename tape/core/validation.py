"""What the tape refuses, and why. Each rule stops a gradient from being silently wrong."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape.callers import is_built_in
from tape.core import arrays, gradients, lending
from tape.core.arrays import FLOAT32, FLOAT64
from tape.core.operators import Operators
from tape.kernels import Array

Tape = Any  # these stand above this file
Tensor = Any


class Pass:
    """A graph's forward pass, as its results know it. They must not keep the graph alive."""

    __slots__ = ("finished", "recording")

    def __init__(self, recording: bool) -> None:
        self.recording, self.finished = recording, not recording


class Writes:
    """Notices a write to any tensor that a tape has used. `lending` says how it hears of them."""

    __slots__ = ("__weakref__", "_leaves", "_pass", "_seen", "_twins", "_written", "has_heard")

    def __init__(self, mine: Pass, leaves: dict[Tensor, Any]) -> None:
        self._pass, self._leaves = mine, leaves
        self._seen: dict[Tensor, tuple[Any, dict[int, Array]]] = {}  # a fingerprint; its arrays
        self._twins: dict[Tensor, Tensor] = {}  # the tape's constants that share others' memory
        self._written: dict[Tensor, bool] = {}  # whether it has kept its shape and dtype
        self.has_heard = False  # of any loan
        if mine.recording:
            lending.add_reader(self)

    def before_write(self, x: Tensor) -> None:
        if (twin := self._twins.pop(x, None)) is not None:
            twin._lent = True
            self._compare(twin)
        if x._origin is self._pass or (x in self._leaves and x._changed == self._leaves[x][1]):
            self._compare(x)

    def note_use(self, x: Tensor, op: str, backward: Any) -> None:
        """An op has read `x`, which is lent."""
        if lending.is_lent(x) and self._pass.recording and reads(op, backward, x):
            self._compare(x)

    def twin(self, x: Tensor, constant: Tensor) -> Tensor:
        """A constant that was made of `x`, or the like one that is being watched already."""
        if constant.array is not x.array or not self._pass.recording:
            return constant
        constant._lent = lending.is_lent(x)
        return constant if constant._lent else self._twins.setdefault(x, constant)

    def _compare(self, x: Tensor) -> None:
        if x not in self._written:
            self.has_heard = True
            now = lending.fingerprint(x.array)
            first, used = self._seen.setdefault(x, (now, {}))
            used[id(x.array)] = x.array  # a closure may keep one that is then replaced
            if now != first:
                self._written[x] = now[:2] == first[:2]

    def found(self) -> dict[Tensor, bool]:
        """The tensors that have not had the same values at each use, and now."""
        found = dict(self._written)
        for x, (first, used) in self._seen.items():
            for array in ({id(x.array): x.array} | used).values():
                if x not in found and (now := lending.fingerprint(array)) != first:
                    found[x] = now[:2] == first[:2]
        return found


# The ops that are linear in their tensors, so that backward needs no values.
_LINEAR = {"add", "sub", "neg", "sum", "mean", "lookup", "index", "concat", "stack", "split"}


def reads(op: str, backward: Any, x: Tensor) -> bool:
    """Whether a closure may need the values of `x`. Ours may list the ids of the `unread`."""
    is_linear = op in _LINEAR and is_built_in(backward)
    return not is_linear and id(x) not in getattr(backward, "unread", ())


def is_foreign(x: Tensor, mine: Pass) -> bool:
    """Whether `x` is another graph's result, and so a constant to the pass `mine`."""
    origin = x._origin
    if origin is None or origin is mine:
        return False
    if x.requires_grad and mine.recording and not origin.finished:
        raise RuntimeError(
            f"{described(x)} is the result of another graph that has not run "
            "backward, and using it here would cut its gradient. Use one graph for both parts, "
            "run backward on the first, or pass `t.data` to make it a constant"
        )
    return True


def pass_of(tape: Tape) -> Pass:
    return tape._pass  # type: ignore[no-any-return]


def is_result_of(tape: Tape, x: Tensor) -> bool:
    """Whether an op on this tape made `x`."""
    return x._origin is tape._pass


def wants_gradient(tape: Tape, x: Tensor) -> bool:
    """Whether an op on this tape would pass a gradient to `x`."""
    return x.requires_grad and (x._origin is tape._pass or not is_foreign(x, tape._pass))


def admit(tape: Tape, x: Tensor) -> bool:
    """`wants_gradient` for an input that the tape did not make. It notes the state of a leaf."""
    if x._origin is not None:
        return not is_foreign(x, tape._pass)
    if tape.recording and not (x.requires_grad and x in tape._leaves):
        if type(x.array) is not np.ndarray:
            _require_array(x)
        data, count, _ = tape._leaves.get(x) or (x.array, x._changed, None)
        tape._leaves[x] = data, count, x.requires_grad
    return x.requires_grad  # type: ignore[no-any-return]


def listed(op: str, inputs: Any) -> list[Tensor]:
    """An op's inputs, if they are no tuple."""
    if not isinstance(inputs, list | tuple):
        raise TypeError(
            f"{op}: the inputs given to `record` must be a tuple of tensors, not a "
            f"{type(inputs).__name__}. For one input, write `(x,)` with its comma"
        )
    return list(inputs)


def common_dtype(values: tuple[Any, ...], mine: Pass) -> np.dtype[Any]:
    """The dtype of the tensors that want gradients; or else of other tensors; or of arrays."""
    tensors: list[Any] = [x for x in values if isinstance(x, Operators)]
    wanted = {}
    for x in tensors:
        if type(x._like) is not np.ndarray:
            _require_array(x)
        if x.requires_grad and (x._origin is mine or not is_foreign(x, mine)):
            wanted[x._like.dtype] = x
    if len(wanted) > 1:
        both = " with ".join(f"{described(x)} in {dtype}" for dtype, x in wanted.items())
        raise TypeError(
            f"cannot mix {both}, as both want gradients: "
            "give them one dtype, with `Tensor(..., dtype=)` or `module.astype()`"
        )
    for dtype, x in wanted.items():
        if dtype != FLOAT32 and dtype != FLOAT64:  # its gradient would be rounded
            raise TypeError(
                f"{described(x)} has dtype {dtype}; an array assigned to `.data`, or recorded by "
                "an op, must hold floats: float32 or float64"
            )
    found = wanted or {x.dtype for x in tensors} or set(map(arrays.own_dtype, values))
    return FLOAT64 if FLOAT64 in found else FLOAT32


def _require_array(x: Tensor) -> None:
    """Users may bind anything to `.data`. A matrix or a masked array has arithmetic of its own."""
    if isinstance(x._like, np.matrix | np.ma.MaskedArray) or not hasattr(x._like, "astype"):
        raise TypeError(f"a tensor's .data must be a plain array, not {type(x._like).__name__}")


def starting_point(tape: Tape, output: Tensor, grad: ArrayLike | None) -> tuple[Tensor, Array]:
    """The tensor that a backward pass starts from, and its gradient."""
    if not tape.recording:
        raise RuntimeError("backward: this graph was made with record=False; use Graph() to train")
    if tape._pass.finished:
        raise RuntimeError(
            "backward: this graph has already run backward, and a second pass would count "
            "gradients twice. Make a new Graph() for each step"
        )
    if output is None:
        output = unused_scalar(tape)
    if not issubclass(type(output), Operators):
        raise TypeError(f"backward: the output must be a Tensor, not {type(output).__name__}")
    if output._origin is not tape._pass:
        what = "a leaf" if output._origin is None else "from another graph"
        raise ValueError(
            f"backward: the output is {what}; call backward on the graph whose op made it"
        )
    if not output.requires_grad:
        raise ValueError(
            "backward: the output was computed from constants alone; "
            "pass the ops a Tensor with requires_grad=True, and not its `.data`"
        )
    if output.dtype.kind != "f":  # its gradient, and those before it, would be rounded
        raise TypeError(
            f"backward: the output has dtype {output.dtype}; "
            "an array assigned to `.data`, or recorded by an op, must hold floats"
        )
    for x, (_, _, was_wanted) in tape._leaves.items():
        if x._grad is not None and not x._grad.flags.carray:
            gradients.current(x)
        if (
            x.requires_grad and not was_wanted
        ):  # it would get some of its gradient, and not the rest
            raise RuntimeError(
                f"backward: {described(x)} had requires_grad=False in the forward pass and has "
                "requires_grad=True now. Unfreeze it after backward, or before the forward pass"
            )
    if grad is not None:
        return output, arrays.gradient_for(grad, output.shape, "backward")
    if output.array.size != 1:
        raise ValueError(
            f"backward: the output has shape {output.shape} and is not a scalar; "
            "reduce it with g.sum or g.mean, or pass its gradient as `grad`"
        )
    return output, np.array(1, output.dtype, ndmin=output.ndim)


def require_unchanged(tape: Tape) -> None:
    """The closures read their inputs' values, so these must be as the forward pass saw them."""
    cure = "or run the forward pass again"
    for x, (array, count, _) in tape._leaves.items():
        if (x._changed == count and x.array is array) or not (op := _user(tape, x)):
            continue
        if x._changed != count:
            raise RuntimeError(
                f"backward: an optimizer step or a weight load has changed {described(x)} since "
                f"{op} used it. Call backward before the step, {cure}"
            )
        if (np.shape(x.array), np.asarray(x.array).dtype) != (array.shape, array.dtype):
            raise RuntimeError(
                f"backward: another array has become the .data of {described(x)} since {op} used "
                f"it, in shape {array.shape} and {array.dtype}. Undo that, {cure}"
            )
    for x, has_its_form in tape._writes.found().items():
        if op := _user(tape, x, reading=has_its_form):
            what = "been written to" if has_its_form else "changed shape or dtype"
            raise RuntimeError(
                f"backward: the .data of {described(x)} has {what} since {op} used it, so "
                f"gradients would be wrong. Change it after backward, {cure}"
            )


def ignore_writes(tape: Tape) -> None:
    """For a tool that looks for writes by itself."""
    tape._writes = Writes(Pass(False), {})


def finish(tape: Tape) -> None:
    """After the last closure, since a closure too may have written to what a later one needed."""
    lending.remove_reader(tape._writes)
    if tape._writes.has_heard:
        require_unchanged(tape)


def _user(tape: Tape, x: Tensor, reading: bool = False) -> str | None:
    """The name of the first entry that has `x` among its tensors."""
    for name, inputs, outputs, backward in tape._entries:
        if any(x is one for one in (*inputs, *outputs)) and (
            not reading or reads(name, backward, x)
        ):
            return name  # type: ignore[no-any-return]
    return None


def changed_leaves(tape: Tape) -> list[Tensor]:
    """The leaves that are known to hold other values than the forward pass saw."""
    written = tape._writes.found()
    return [
        x
        for x, (array, count, _) in tape._leaves.items()
        if x._changed != count
        or x in written
        or not (x.array is array or np.array_equal(x.array, array))
    ]


def described(x: Tensor) -> str:
    return f"{x.name or 'a tensor'} of shape {np.shape(x._like)}"


def unused_scalar(tape: Tape) -> Tensor:
    """The result that backward starts from if it is given none."""
    used = {x for entry in tape for x in entry.inputs}
    scalars = [
        y
        for entry in tape
        for y in entry.outputs
        # A loss may have shape (1,). A spare state or piece of that shape is no loss.
        if y not in used and (y.ndim == 0 or y.size == len(entry.outputs) == 1)
    ]
    if len(scalars) > 1:
        raise ValueError(
            f"backward: the tape has {len(scalars)} unused scalars. If they are all losses, add "
            "them up with g.add and pass the total; otherwise pass the one to start from"
        )
    if not scalars:
        raise ValueError(
            "backward: the tape has no unused scalar to start from; "
            "compute a loss from a tensor that wants a gradient, and pass it"
        )
    return scalars[0]
