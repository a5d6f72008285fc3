"""`Sequential`: layers and functions, one after another."""

from collections.abc import Callable, Iterator
from typing import Any, overload

from tape.graph import Graph
from tape.nn.module import Module

Step = Callable[..., Any]


class Sequential(Module):
    """Runs `x = step(g, x)` for each step in turn. A step is a layer, or a function of `(g, x)`.

    The steps are numbered from 0, functions too, so the parameters have the names that PyTorch
    gives them. It can be indexed, and a slice is a `Sequential` that shares the weights.

    >>> model = Sequential(tape.nn.Linear(3, 4), Graph.relu, tape.nn.Linear(4, 2, bias=False))
    >>> model(Graph(), np.ones((5, 3))).shape, list(model.named_parameters())
    ((5, 2), ['0.weight', '0.bias', '2.weight'])
    """

    def __init__(self, *steps: Step) -> None:
        for i, step in enumerate(steps):
            if isinstance(step, type) or not callable(step):
                raise TypeError(
                    f"Sequential: step {i} must be a layer or a function of (g, x), not {step!r}. "
                    "Write it as in `Sequential(Linear(3, 4), Graph.relu)`"
                )
            setattr(self, str(i), step)

    def forward(self, g: Graph, x: Any) -> Any:
        for step in self:
            x = step(g, x)
        return x

    def __iter__(self) -> Iterator[Step]:
        return iter([step for name, step in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @overload
    def __getitem__(self, at: int) -> Any: ...
    @overload
    def __getitem__(self, at: slice) -> "Sequential": ...
    def __getitem__(self, at: int | slice) -> Any:
        steps = [*self]
        return Sequential(*steps[at]) if isinstance(at, slice) else steps[at]
