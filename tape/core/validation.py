"""What the tape refuses, and why. Each rule stops a gradient from being silently wrong."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape.core import arrays, gradients
from tape.core.arrays import FLOAT32, FLOAT64
from tape.core.operators import Operators
from tape.core.watching import is_inspected
from tape.kernels import Array

Tape = Any  # these stand above this file
Tensor = Any


class Pass:
    """A graph's forward pass, as its results know it. They must not keep the graph alive."""

    __slots__ = ("finished", "recording")

    def __init__(self, recording: bool) -> None:
        self.recording, self.finished = recording, not recording


def mark_changed(tensors: Iterable[Tensor]) -> None:
    """Note that these tensors have new values, which spoils any graph that has recorded them."""
    for tensor in tensors:
        tensor._changed += 1


def changes(x: Tensor) -> int:
    """How often `mark_changed` has been told of it."""
    return x._changed  # type: ignore[no-any-return]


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
        if type(x.data) is not np.ndarray:
            _require_array(x)
        data, count, _ = tape._leaves.get(x) or (x.data, x._changed, None)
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
        if type(x._array) is not np.ndarray:
            _require_array(x)
        if x.requires_grad and (x._origin is mine or not is_foreign(x, mine)):
            wanted[x._array.dtype] = x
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
    if isinstance(x._array, np.matrix | np.ma.MaskedArray) or not hasattr(x._array, "astype"):
        raise TypeError(f"a tensor's .data must be a plain array, not {type(x._array).__name__}")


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
    require_unchanged(tape)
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
    if output.data.size != 1:
        raise ValueError(
            f"backward: the output has shape {output.shape} and is not a scalar; "
            "reduce it with g.sum or g.mean, or pass its gradient as `grad`"
        )
    return output, np.array(1, output.dtype, ndmin=output.ndim)


def require_unchanged(tape: Tape) -> None:
    """The closures read their inputs' values, so these must be as the forward pass saw them."""
    for x, (data, count, _) in tape._leaves.items():
        if x._changed == count and x.data is data:
            continue
        if (op := next((entry.name for entry in tape if x in set(entry.inputs)), None)) is None:
            continue
        what, cure = f"{described(x)} since {op} used it", "or run the forward pass again"
        if x._changed != count:
            raise RuntimeError(
                f"backward: an optimizer step or a weight load has changed {what}. "
                f"Call backward before the step, {cure}"
            )
        problem = f"backward: another array has become the .data of {what}"
        if (np.shape(x.data), np.asarray(x.data).dtype) != (data.shape, data.dtype):
            raise RuntimeError(
                f"{problem}, in shape {data.shape} and {data.dtype}. Undo that, {cure}"
            )
        if not is_inspected(tape) and not np.array_equal(x.data, data, equal_nan=True):
            message = f"{problem}, so gradients may be wrong. Replace it after backward, {cure}"
            warnings.warn(message, stacklevel=2)


def changed_leaves(tape: Tape) -> list[Tensor]:
    """The leaves that are known to hold other values than the forward pass saw."""
    return [
        x
        for x, (data, count, _) in tape._leaves.items()
        if x._changed != count or not (x.data is data or np.array_equal(x.data, data))
    ]


def described(x: Tensor) -> str:
    return f"{x.name or 'a tensor'} of shape {np.shape(x._array)}"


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
