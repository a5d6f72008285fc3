"""A loop over time that is composed from ops. An exported model can run it at any length."""

from collections.abc import Callable

from tape import tracing
from tape.core import Tape, Tensor
from tape.kernels import Array
from tape.ops.shape import concat, split
from tape.tracing.shapes import is_size


def accumulated(
    g: Tape, update: Callable[..., Tensor], first: Tensor, x: Tensor, *masks: Array
) -> Tensor:
    """`first`, and then `update(last, x[t : t + 1], *masks[t])` for each t: T + 1 steps.

    Each of them has a first axis of size 1, along which they are joined.
    """
    if is_size(T := x.shape[0]):

        def on_arrays(last: Array, step: Array, *others: Array) -> Array:
            return update(g.wrap(last), g.wrap(step[None]), *others).array

        return g.wrap(tracing.running(on_arrays, first.array, x.array, *masks)[:, 0])
    found = [first]
    for t, step in enumerate(split(g, x, T, axis=0) if T else ()):
        found.append(update(found[-1], step, *[mask[t] for mask in masks]))
    return concat(g, found, 0)
