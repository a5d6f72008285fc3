"""What the tape refuses, and why. Each rule stops a gradient from being silently wrong."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from tape import arrays, deferred
from tape.kernels import Array
from tape.operators import Operators

if TYPE_CHECKING:
    from tape.core import Tape, Tensor

clock = 0  # ticks whenever an optimizer or a load changes a tensor


class Pass:
    """A graph's forward pass, as its results know it. They must not keep the graph alive."""

    __slots__ = ("finished", "recording")

    def __init__(self, finished: bool) -> None:
        self.finished = finished
        self.recording = not finished


def mark_changed(tensors: Iterable[Tensor]) -> None:
    """Note that these tensors have new values, which spoils any graph that has recorded them."""
    global clock
    with deferred.turn():  # or two threads could leave the clock behind a tensor's time
        clock += 1
        for tensor in tensors:
            tensor._changed = clock


def is_foreign(x: Tensor, mine: Pass) -> bool:
    """Whether `x` is another graph's result, and so a constant to the pass `mine`."""
    origin = x._origin
    if origin is None or origin is mine:
        return False
    if x.requires_grad and mine.recording and not origin.finished:
        raise RuntimeError(
            f"{_described(x)} is the result of another graph that has not run "
            "backward, and using it here would cut its gradient. Use one graph for both parts, "
            "run backward on the first, or pass `t.data` to make it a constant"
        )
    return True


def common_dtype(values: tuple[Any, ...], mine: Pass) -> np.dtype[Any]:
    """The dtype of the tensors that want gradients; or else of other tensors; or of arrays."""
    tensors: list[Any] = [x for x in values if isinstance(x, Operators)]
    if len(tensors) == 1:
        return tensors[0].data.dtype  # type: ignore[no-any-return]
    wanted = {x.data.dtype: x for x in tensors if x.requires_grad and not is_foreign(x, mine)}
    if len(wanted) > 1:
        both = " with ".join(f"{_described(x)} in {dtype}" for dtype, x in wanted.items())
        raise TypeError(
            f"cannot mix {both}, as both want gradients: "
            "give them one dtype, with `Tensor(..., dtype=)` or `module.astype()`"
        )
    found = wanted or {x.data.dtype for x in tensors} or {getattr(x, "dtype", None) for x in values}
    return arrays.FLOAT64 if arrays.FLOAT64 in found else arrays.FLOAT32


def starting_point(
    tape: Tape, output: Tensor | None, grad: ArrayLike | None
) -> tuple[Tensor, Array]:
    """The tensor that a backward pass starts from, and its gradient."""
    if not tape.recording:
        raise RuntimeError("backward: this graph was made with record=False; use Graph() to train")
    if tape._pass.finished:
        raise RuntimeError(
            "backward: this graph has already run backward, and a second pass would count "
            "gradients twice. Make a new Graph() for each step"
        )
    if output is None:
        output = _unused_scalar(tape)
    if not isinstance(output, Operators):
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
    for x in tape._frozen:
        if x.requires_grad:  # it would get some of its gradient, and not the rest
            raise RuntimeError(
                f"backward: {_described(x)} had requires_grad=False in the forward pass and has "
                "requires_grad=True now. Unfreeze it after backward, or before the forward pass"
            )
    if grad is not None:
        return output, arrays.gradient_for(grad, output.shape, "backward")
    if output.data.size != 1:
        raise ValueError(
            f"backward: the output has shape {output.shape} and is not a scalar; "
            "reduce it with g.sum or g.mean, or pass its gradient as `grad`"
        )
    return output, np.ones(output.shape, output.dtype)


def require_unchanged(tape: Tape) -> None:
    """The closures read their inputs' values, so these must be as the forward pass saw them."""
    if not tape._entries or next(iter(tape)).time == clock:
        return
    for entry in tape:
        for x in entry.inputs:
            if entry.time < x._changed <= clock:
                raise RuntimeError(
                    f"backward: an optimizer step or a weight load has changed "
                    f"{_described(x)} since {entry.name} used it. "
                    "Call backward before the step, or run the forward pass again"
                )


def _described(x: Tensor) -> str:
    return f"{x.name or 'a tensor'} of shape {x.shape}"


def _unused_scalar(tape: Tape) -> Tensor:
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
