"""Whether the leaves still hold the values that the ops saw.

A graph that has run backward no longer hears of an update by hand, `w.data -= ...`. That shows
when an op's result is checked against its inputs.
"""

import numpy as np

from tape.core import Tape, Tensor, replay, validation
from tape.plain_graph import PlainGraph
from tape.viewing.labels import largest_finite
from tape.viewing.page.calls import OpCall
from tape.viewing.restoring import restoring

# The ops of one tensor that are linear in it, whatever their other arguments.
_LINEAR = {
    "broadcast_to", "cumsum", "expand_dims", "flip", "index", "lookup", "mean", "reshape", "split",
    "squeeze", "sum", "swapaxes", "transpose",
}  # fmt: skip


def moved_leaves(tape: Tape, calls: list[OpCall]) -> tuple[set[Tensor], set[Tensor]]:
    """The leaves that may not hold the values that `calls` used, and those that we cannot tell."""
    known = set(validation.changed_leaves(tape))
    verdicts: dict[bool | None, set[Tensor]] = {True: set(), False: set(), None: set()}
    linear: dict[Tensor, list[OpCall]] = {}
    for call in calls:
        x, *others = call.entry.inputs
        leaves = {x for x in call.entry.inputs if x.is_leaf}
        if not leaves or leaves & known:
            continue
        if call.op and call.entry.name in _LINEAR and not others:
            linear.setdefault(x, []).append(call)
        else:
            verdicts[_gives_same_result(call)] |= {x for x in leaves if x.requires_grad} or leaves
    for x, uses in linear.items():
        verdicts[_fits_linear_uses(x, uses)].add(x)
    return known | verdicts[False], verdicts[None] - verdicts[True]


def _gives_same_result(call: OpCall) -> bool | None:
    """Compute it again, from the inputs as they are now. None unless they are all that it takes."""
    if call.op is None or not call.takes_only_tensors() or not (roles := call.roles()):
        return None
    inputs, y = [x.data for x in call.entry.inputs], call.entry.outputs[0].data
    try:
        again = call.op(PlainGraph(record=False), **dict(zip(roles, inputs, strict=True))).data
    except (TypeError, ValueError):  # an input has another shape by now
        return False
    scale = max(largest_finite(y), largest_finite(inputs[0]))
    return again.shape == y.shape and np.allclose(again, y, 0, 2e-6 * scale, equal_nan=True)


def _fits_linear_uses(x: Tensor, uses: list[OpCall]) -> bool | None:
    """A linear op has dy · y = dx · x for any dy, so its closure alone can check it."""
    if not x.requires_grad or getattr(x, "padding_idx", None) is not None:
        return None
    rng, of_results = np.random.default_rng(0), 0.0
    with restoring(call.entry for call in uses):
        for call in uses:
            for y in call.entry.outputs:
                y.accumulate(rng.uniform(1, 2, y.shape))
                of_results += np.sum(y.grad * y.data, dtype=np.float64)
            replay(call.entry.outputs, call.closure)
        terms = x.grad * x.data.astype(np.float64)
    if not np.isfinite(of_results) or not np.isfinite(terms).all():
        return None
    return bool(abs(terms.sum() - of_results) <= 1e-5 * np.abs(terms).sum())
