"""What the layers' calls share: checks of their inputs, states and lengths."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from tape import tracing
from tape.core import Operand, Tensor
from tape.graph import Graph
from tape.kernels import Array
from tape.ops import checks

State = TypeVar("State", bound=Tensor | tuple[Tensor, ...])  # as a recurrent layer returns it
GivenState = Operand | Sequence[Operand] | None  # as it takes it


def check_features(layer: object, shape: tuple[int, ...], features: tuple[int, ...]) -> None:
    """Refuse an input of another width, which might broadcast."""
    if shape[-len(features) :] != features:
        raise ValueError(
            f"{type(layer).__name__}: x has shape {shape}, "
            f"but it must be (..., {', '.join(map(str, features))})"
        )


def swapped(g: Graph, x: Any) -> Any:
    """A tensor or ids with the first two axes exchanged: batch first to time first, or back."""
    axes = 1, 0, *range(2, x.ndim)
    return g.transpose(x, axes) if isinstance(x, Tensor) else x.transpose(axes)


def batch_axes(batch_first: bool) -> str:
    """The first two axes of a batch of sequences, for a message."""
    return "batch, time" if batch_first else "time, batch"


def parts_of(layer: object, state: Any, names: tuple[str, ...]) -> Sequence[Operand]:
    """The parts of a state that should have these names. A state of None has none."""
    if state is None:
        return ()
    if len(names) == 1 and not isinstance(state, tuple):
        return (state,)
    if len(names) > 1 and isinstance(state, tuple | list) and len(state) == len(names):
        return state
    form = {1: "one array", 2: "a pair"}.get(len(names), "a tuple")
    found = f"a tuple of {len(state)}" if isinstance(state, tuple) else type(state).__name__
    raise TypeError(
        f"{type(layer).__name__}: the state must be {form} ({', '.join(names)}), not {found}"
    )


def state_of(parts: Sequence[Tensor]) -> Any:
    """The inverse of `parts_of`: None, the one tensor, or a tuple."""
    return parts[0] if len(parts) == 1 else tuple(parts) or None


def real_steps(g: Graph, layer: str, lengths: ArrayLike, T: int, batch: tuple[int, ...]) -> Array:
    """Which of T steps are no padding: (T, B), or (T,) where there is no batch axis."""
    counts = checks.integers(layer, "length", g.data_of(lengths))
    if counts.shape not in ([batch] if batch else [(), (1,)]):
        raise ValueError(
            f"{layer}: lengths has shape {counts.shape}, but a batch of shape {batch} "
            "needs one length for each example"
        )
    g.check_values(partial(checks.require_lengths, layer), T, counts)
    return tracing.arange(T).reshape(T, *[1] * len(batch)) < counts.reshape(batch)
