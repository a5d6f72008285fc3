"""Compare the tape's gradients with finite differences, entry by entry."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tape.core import Tensor
from tape.graph import Graph


class GradientError(AssertionError):
    """A gradient is wrong."""

    def __init__(self, report: str) -> None:
        super().__init__(report)
        self.report = report


def _tensors(x: Any) -> list[Tensor]:
    if isinstance(x, Tensor):
        return [x]
    if hasattr(x, "parameters"):
        return list(x.parameters())
    if isinstance(x, Mapping):
        x = list(x.values())
    return [t for one in x for t in _tensors(one)] if isinstance(x, list | tuple) else []


def gradcheck(fn: Callable[..., Any], *inputs: Any, params: Any = ()) -> str:
    """Check the gradients of `fn(g, *inputs)` in float64, and raise if one is wrong."""
    args = [
        Tensor(x, dtype=float)
        if not isinstance(x, Tensor) and np.asarray(x).dtype.kind == "f"
        else x
        for x in inputs
    ]
    checked = [x for x in dict.fromkeys(_tensors([args, params])) if x.requires_grad]
    if not checked:
        raise ValueError("gradcheck: there is nothing to check")
    saved: dict[Tensor, Any] = {}

    def borrow(x: Any) -> None:
        if isinstance(x, Tensor) and x._origin is None and x not in saved:
            saved[x] = x.data, x.grad.copy(), x._reached
            x.zero_grad()
            x.data, x._grad = x.data.astype(float), None

    class Promoting(Graph):
        def operands(self, *values: Any) -> tuple[Tensor, ...]:
            for x in values:
                borrow(x)
            return super().operands(*values)

    def run() -> tuple[Graph, Tensor]:
        weights = np.random.default_rng(1)
        with Promoting(rng=np.random.default_rng(0)) as g:
            ys = _tensors(fn(g, *args))
            return g, g.sum(g.stack([g.vdot(y, weights.normal(size=y.shape)) for y in ys]))

    try:
        for x in checked:
            borrow(x)
        run()
        g, total = run()
        g.backward(total)
        for position, x in enumerate(checked):
            for index in np.ndindex(x.shape):
                centre, slopes = x.data[index], []
                if not np.isfinite(centre):
                    continue
                for step in (1e-6, -1e-6):
                    x.data[index] = centre + step
                    slopes.append((run()[1].item() - total.item()) / step)
                x.data[index] = centre
                ours, theirs = x.grad[index], sum(slopes) / 2
                if not abs(ours - theirs) <= 1e-6 + 1e-5 * abs(theirs) + abs(np.diff(slopes)[0]):
                    raise GradientError(f"tensor {position} at {index}: {ours} is not {theirs}")
    finally:
        for x, (data, grad, reached) in saved.items():
            x.zero_grad()
            x.data, x._grad, x._reached = data, grad, reached
    return "passed"
