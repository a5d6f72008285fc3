"""The gradients after each step of a backward pass, found without using up the real one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Tape, Tensor, arrays, gradients, replay, validation
from tape.kernels import Array
from tape.viewing.debugging import bare_closure
from tape.viewing.labels import gradient, norm, number, printable
from tape.viewing.part import Part
from tape.viewing.snapshot import restoring

_WHOLE = 6  # the longest side of a matrix that is shown whole
_CORNER = np.s_[:3, :4]

Preview = dict[str, Any]  # a corner of an array, as text


class Change(NamedTuple):
    """What a step does to one gradient. `total` is None where the partial sum is not known."""

    tensor: Tensor
    total: Preview | None
    added: Preview | None


class Step(NamedTuple):
    position: int | None  # of the entry; None for the start of the pass
    ran: bool
    changes: list[Change]


class DryRun(NamedTuple):
    output: Tensor | None
    steps: list[Step]
    notes: list[str]


class _CannotRepeat(Exception):
    """Running the closures now would not show the tape's own backward pass."""


def preview(values: Array) -> Preview:
    """The first matrix in `values`, or its top left corner, and the norm of them all."""
    matrix = np.atleast_2d(values[(0,) * (values.ndim - 2)] if values.size else np.empty(0))
    shown = matrix if max(matrix.shape) <= _WHOLE else matrix[_CORNER]
    cells = [[number(float(value)) for value in row] for row in shown]
    return {"cells": cells, "size": values.size, "norm": number(norm(values))}


def dry_run(tape: Tape, part: Part, output: Tensor | None, grad: ArrayLike | None) -> DryRun:
    """The steps of the backward pass that concern the drawn part of the tape."""
    if not part.entries:
        return DryRun(None, [], [])
    with gradients.lock, np.errstate(all="ignore"):
        output, seed, notes = _start(tape, output, grad)
        held = {x: dx for box in part.boxes for x in box.outputs if (dx := gradient(x)) is not None}
        try:
            steps = _replay(tape, part, output, seed, held if tape.finished else {})
        except _CannotRepeat as reason:
            if not tape.finished:
                return DryRun(None, [], [f"Only the forward pass is shown: {reason}."])
            note = (
                f"Partial sums are not shown: {reason}. Each gradient appears as it is now, once "
                "its last share has come. Draw the graph before backward to see every step."
            )
            return DryRun(output, _as_they_are(tape, part, output, held), [note])
    if held and not tape.finished:
        notes.append("Gradients start from zero here. What the leaves hold already is left out.")
    return DryRun(output, steps, notes)


def _start(
    tape: Tape, output: Tensor | None, grad: ArrayLike | None
) -> tuple[Tensor, Array, list[str]]:
    """The output, its gradient, and a note if we had to choose them."""
    results = [y for entry in tape for y in entry.outputs]
    if output is not None and not any(y is output for y in results):
        raise ValueError("to_html: the output must be a result that this graph recorded")
    reached = [y for y in results if y.has_grad]
    if tape.finished and reached:  # gradients flow only to earlier entries
        if (output is not None and output is not reached[-1]) or grad is not None:
            raise ValueError(
                "to_html: this graph has run backward, and the page shows that pass; "
                "leave out `output` and `grad`"
            )
        return reached[-1], reached[-1].grad.copy(), []
    notes = []
    if output is None:
        try:
            output = validation.unused_scalar(tape)
        except ValueError:
            output = results[-1]
            notes.append("Backward starts from the last result. Pass output= to choose another.")
    if grad is not None:
        return output, arrays.gradient_for(grad, output.shape, "to_html"), notes
    if output.size != 1:
        notes.append("The output is no scalar, so the gradients are those of its sum.")
    return output, np.ones(output.shape, output.dtype), notes


def _replay(
    tape: Tape, part: Part, output: Tensor, seed: Array, held: dict[Tensor, Array]
) -> list[Step]:
    """Run every closure. Each gradient in `held`, from the real pass, must turn up on the way."""
    try:
        validation.require_unchanged(tape)
    except RuntimeError:
        raise _CannotRepeat("the weights have changed since the forward pass") from None
    drawn = dict.fromkeys(x for box in part.boxes for x in box.outputs)
    unseen = {x: dx for x, dx in held.items() if x is not output}
    steps: list[Step] = []
    with restoring(tape) as snapshot:
        output.accumulate(seed)
        for position, entry in reversed(list(enumerate(tape))):
            if position == max(part.entries):
                totals = [Change(x, preview(x.grad), None) for x in drawn if x.has_grad]
                steps.append(Step(None, True, totals))
            ran = any(y.has_grad for y in entry.outputs)
            inputs = [x for x in dict.fromkeys(entry.inputs) if ran and x in drawn]
            shown = [x for x in inputs if x.requires_grad and position in part.entries]
            before = [x.grad.astype(np.float64) for x in shown]
            try:
                replay(entry.outputs, bare_closure(entry))
            except Exception as error:
                name, problem = printable(entry.name), type(error).__name__
                raise _CannotRepeat(f"the backward of {name} raised {problem}") from None
            for x in inputs:
                if x in unseen and _agree(unseen[x], x.grad):
                    del unseen[x]
            if position in part.entries:
                changes = [
                    Change(x, preview(x.grad), preview(np.asarray(x.grad - old)))
                    for x, old in zip(shown, before, strict=True)
                ]
                steps.append(Step(position, ran, changes))
        if tape.finished and snapshot.arrays_changed():
            raise _CannotRepeat("a backward function changes the arrays that it saved")
    if unseen:
        raise _CannotRepeat(
            f"the gradient of {part.labels[next(iter(unseen))]} is not what this tape gives now "
            "(it holds another pass too, or it or a value was changed)"
        )
    return steps


def _agree(real: Array, found: Array) -> bool:
    """Equal but for rounding, which depends on when pending products are added."""
    scale = float(np.abs(real[np.isfinite(real)]).max(initial=0))
    return np.allclose(real, found, rtol=0, atol=1e-4 * scale, equal_nan=True)


def _as_they_are(tape: Tape, part: Part, output: Tensor, held: dict[Tensor, Array]) -> list[Step]:
    """Steps that run no closure, and so know only the finished gradients."""
    ran = {at: e for at, e in enumerate(tape) if any(y.has_grad for y in e.outputs)}
    last_share = {x: position for position in reversed(ran) for x in ran[position].inputs}
    end = max(part.entries)

    def change(x: Tensor, position: int) -> Change:
        is_known = x in held and (x is output or last_share[x] >= position)
        return Change(x, preview(held[x]) if is_known else None, None)

    later = {output, *(x for at, entry in ran.items() if at > end for x in entry.inputs)}
    steps = [Step(None, True, [change(x, end + 1) for x in held if x in later])]
    for box in reversed(part.boxes):
        if box.position is not None:
            inputs = dict.fromkeys(box.inputs if box.position in ran else ())
            changes = [change(x, box.position) for x in inputs if x.requires_grad]
            steps.append(Step(box.position, box.position in ran, changes))
    return steps
