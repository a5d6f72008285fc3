"""The gradient's norm by time step, which shows it vanish or explode."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from tape.core import Tensor
from tape.kernels import Array
from tape.viewing.labels import gradient, norm, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Steps = Tensor | Iterable[Tensor]


def gradient_norms(steps: Steps) -> Array:
    """The norm of the gradient at each step of a (time, ...) tensor, or of a list of tensors.

    A fused layer's output holds only the gradient that comes from the layers above it. To see the
    gradient travel back through time, pass the layer's input, or the states of a cell.

    >>> x = Tensor([[1, 1], [1, 1]])
    >>> g = Graph()
    >>> g.backward(g.vdot(x, [[3, 4], [0, 1]]))
    >>> tape.viewing.gradient_norms(x).tolist()
    [5.0, 1.0]
    """
    tensors = [steps] if isinstance(steps, Tensor) else list(steps)
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"gradient_norms: each step must be one Tensor, not {type(x).__name__}; "
                "of an LSTM's states (h, c), pick one"
            )
    if all(gradient(x) is None for x in tensors):
        raise ValueError(
            "gradient_norms: no gradient has reached these tensors; call it after backward "
            "and before the gradients are cleared"
        )
    if not isinstance(steps, Tensor):
        return np.array([norm(x.grad) for x in tensors])
    if steps.ndim == 0:
        raise ValueError("gradient_norms: a scalar has no time axis")
    return np.array([norm(dx) for dx in steps.grad])


def plot_gradient_norms(
    steps: Steps | Mapping[str, Steps],
    path: str | os.PathLike[str] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot `gradient_norms` on a log scale: one curve, or one for each label of a mapping.

    It draws on `ax` or on a new figure, which is saved if `path` is given, and returns the axes.
    A norm of exactly 0 leaves a gap.
    """
    series = steps if isinstance(steps, Mapping) else {"": steps}
    curves = {label: gradient_norms(one) for label, one in series.items()}
    if not curves:
        raise ValueError("plot_gradient_norms: there is nothing to plot")
    ax = ax or _new_axes(on_screen=path is None)
    lines = [ax.plot(np.where(norms > 0, norms, np.nan))[0] for norms in curves.values()]
    ax.set(xlabel="time step", ylabel="norm of the gradient", yscale="log")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.grid(alpha=0.3)
    if isinstance(steps, Mapping):
        for text in ax.legend(lines, [printable(label) for label in curves]).get_texts():
            text.set_parse_math(False)  # a "$" in a label is only a dollar sign
    if path is not None:
        ax.figure.figure.savefig(path, dpi=120)
    return ax


def _new_axes(on_screen: bool) -> Axes:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: pip install matplotlib") from error
    if not on_screen:  # pyplot would keep the figure alive, and may want a display
        return Figure(figsize=(7, 4), layout="constrained").subplots()
    from matplotlib import pyplot

    return pyplot.figure(figsize=(7, 4), layout="constrained").subplots()
