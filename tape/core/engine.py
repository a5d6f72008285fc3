"""The engine: a `Tensor` is an array with a gradient, and a `Tape` is a list of closures.

Each op computes its result at once and hands `Tape.record` a closure that, given the result's
gradient `dy`, adds to the gradients of its inputs. `Tape.backward` runs those closures, last to
first. That order is all there is to reverse mode: every use of a value comes after the op that
made it, so its gradient is complete by the time that op's closure runs.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, overload

from numpy import ndarray
from numpy.typing import ArrayLike, DTypeLike

from tape.core import arrays, gradients, validation
from tape.core.arrays import Arrays, Index, Value
from tape.core.fields import SHARED
from tape.core.long_sums import last_to_first
from tape.core.operators import Operators
from tape.core.writes import Backward


class Tensor(Operators):
    """A copy of `data`, and the gradient that flows into it.

    >>> Tensor([1, 2], name="w")
    Tensor([1., 2.], dtype=float32, name='w')
    """

    __slots__ = ()

    def __init__(
        self, data: ArrayLike, *, requires_grad: bool = True, dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(arrays.to_keep(data, dtype))  # sets `.array`, which users read as `.data`
        self.requires_grad, self.name = requires_grad, name
        self._grad = None  # made when first needed; users read `.grad`
        self._reached = False  # whether a gradient has flowed in since it was last cleared
        self._origin = None  # the forward pass that made it; a leaf has none

    def accumulate(
        self, dx: ArrayLike, at: Index = None, fresh: bool = False, broadcast: bool = False
    ) -> None:
        """Add `dx` to the gradient, or to `grad[at]`. A constant ignores it.

        With `broadcast`, `dx` is first summed over the axes along which this tensor was stretched.
        `fresh` promises that nobody else holds `dx`, which may then be kept in place of a copy.
        """
        if not self.requires_grad:
            return
        if at is not None:
            return gradients.add_at(self, at, dx)
        grad, like = self._grad, self._like  # which has the shape and dtype of `.array`
        if type(dx) is not ndarray or dx.shape != like.shape or dx.dtype is not like.dtype:
            dx = arrays.gradient_like(like, dx, broadcast)  # or raises, if it does not fit
        if grad is None:
            self._grad = dx if fresh else dx.copy()
        elif grad.dtype is like.dtype and grad.shape == like.shape and self._reached is not SHARED:
            grad += dx
        else:  # it is shared with a view; or `.data` has been replaced, and `.grad` follows it
            self.grad[...] += dx
        self._reached = True


Operand = Tensor | ArrayLike  # anything but a tensor is a constant
Tensors = tuple[Tensor, ...]
_blank = object.__new__  # makes an object without running its `__init__`


class Entry(NamedTuple):
    """One recorded op."""

    name: str
    inputs: Tensors
    outputs: Tensors
    backward: Callable[..., None]


class Tape(validation.CheckedTape[Tensor]):
    """A list of entries, and the loop that replays it. Its base refuses what would go wrong."""

    def __init__(self, record: bool = True) -> None:
        super().__init__(record)
        self.result_type = Tensor
        self._entries = []  # the fields of each Entry, in a plain tuple, which is quicker

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, self._entries)

    def wrap(self, array: Value, requires_grad: bool = False) -> Tensor:
        """A result of this tape around an array, without the copy and checks of `Tensor(...)`."""
        y = _blank(self.result_type)
        y.array = array if type(array) is ndarray else arrays.result(array)
        y.requires_grad, y._origin = requires_grad, self._pass
        y.name = y._grad = None
        y._reached = y._lent = False
        return y

    @overload
    def record(self, name: str, value: Arrays, inputs: Tensors, backward: Backward) -> Tensors: ...
    @overload
    def record(self, name: str, value: Value, inputs: Tensors, backward: Backward) -> Tensor: ...
    def record(
        self, name: str, value: Value | Arrays, inputs: Tensors, backward: Backward
    ) -> Tensor | Tensors:
        """Wrap an op's result (an array, or a tuple of them), and keep its closure."""
        wanted = validation.check_inputs(self, name, inputs, backward)  # does any want a gradient?
        if type(value) is tuple:
            outputs = tuple([self.wrap(array, wanted) for array in value])
        else:
            outputs = (self.wrap(value, wanted),)  # type: ignore[arg-type]
        if self.watcher is not None:  # a debugger or a profiler, say
            entry = Entry._make((name, inputs, outputs, backward))
            backward = self.watcher.recorded(entry).backward
        if wanted:
            self._entries.append((name, inputs, outputs, backward))
        return outputs if type(value) is tuple else outputs[0]

    @gradients.exclusive
    def backward(self, output: Tensor | None = None, grad: ArrayLike | None = None) -> None:
        """Add the gradient of `output` to everything that it was computed from.

        `output` is a scalar, unless `grad` gives its own gradient. It defaults to the tape's one
        unused scalar. A tape runs backward once.
        """
        self.start_backward(output, grad)  # gives the output its gradient, by default 1
        for _, _, outputs, backward in last_to_first(self._entries):
            dys = gradients.arrived(outputs)
            if dys:  # or else this op does not lead to the output
                backward(*dys)
        validation.check_closures(self)  # that none has written to a value
