"""The engine: a `Tensor` is an array with a gradient, and a `Tape` is a list of closures.

Each op computes its result at once and hands `Tape.record` a closure that, given the result's
gradient `dy`, adds to the gradients of its inputs. `Tape.backward` runs those closures, last to
first. That order is all there is to reverse mode: every use of a value comes after the op that
made it, so its gradient is complete by the time that op's closure runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, overload

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, DTypeLike

from tape.core import arrays, gradients, lending, long_sums, validation
from tape.core.arrays import FLOAT32, FLOAT64
from tape.core.operators import Operators
from tape.core.watching import Watcher
from tape.kernels import Array

_new = object.__new__


class Tensor(Operators):
    """A copy of `data`, and the gradient that flows into it.

    >>> Tensor([1, 2], name="w")
    Tensor([1., 2.], dtype=float32, name='w')
    """

    __slots__ = (
        "_changed", "_data", "_grad", "_lent", "_origin", "_reached", "array", "logits", "name",
        "padding_idx", "requires_grad",
    )  # fmt: skip

    array: Array  # the values as ops read them; nobody writes to them under this name
    logits: tuple[str, Tensor] | None  # set only by sigmoid and softmax: the op, and its input

    @property
    def data(self) -> Array:
        """The values, to read or to write."""
        return lending.lend(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, values: ArrayLike) -> None:
        lending.replace(self, values)

    def __init__(
        self,
        data: ArrayLike,
        *,
        requires_grad: bool = True,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> None:
        lending.hold(self, arrays.to_keep(data, dtype))
        self.requires_grad = requires_grad
        self.name = name
        self.padding_idx: int | None = None  # of an embedding: the row that lookups do not train
        self._grad: Array | None = None  # made when first needed
        self._reached = False  # whether a gradient has flowed in since it was last cleared
        self._origin: validation.Pass | None = None  # the forward pass that made it, if any did
        self._changed = 0  # how often an optimizer or a load has changed it
        self._lent = False  # whether someone may be holding its `.data`

    @property
    def is_leaf(self) -> bool:
        """Whether it was made by `Tensor(...)`, and is not the result of an op."""
        return self._origin is None

    @property
    def has_grad(self) -> bool:
        """Whether a gradient has flowed in, or was written into `.grad` by hand."""
        return self._reached or (self._grad is not None and bool(np.count_nonzero(self._grad)))

    @property
    def grad(self) -> Array:
        """The gradient: a writable array like `data`, of zeros until something flows in."""
        return gradients.current(self)

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        if value is None:
            self.zero_grad()
        else:
            self.grad[...] = arrays.gradient_for(value, self.shape, "grad")
            self._reached = True

    def accumulate(
        self, dx: ArrayLike, at: Any = None, fresh: bool = False, broadcast: bool = False
    ) -> None:
        """Add `dx` to the gradient, or to `grad[at]`. A constant ignores it.

        With `broadcast`, `dx` is first summed over the axes along which this tensor was stretched.
        `fresh` promises that nobody else holds `dx`, which may then be kept in place of a copy.
        """
        if not self.requires_grad:
            return
        if at is not None:
            gradients.add_at(self, at, dx)
            return
        grad, like = self._grad, self.array
        if type(dx) is not ndarray or dx.dtype is not like.dtype or dx.shape != like.shape:
            dx = arrays.summed_to(dx, like.shape) if broadcast else dx
            dx = arrays.gradient_for(dx, like.shape, "accumulate").astype(like.dtype)
        if grad is None:
            self._grad = dx if fresh else dx.copy()
        elif grad.dtype is like.dtype and grad.shape == like.shape:
            grad += dx
        else:  # `.data` may have been replaced since it was made
            self.grad[...] += dx
        self._reached = True

    accumulate_product = gradients.add_product  # the gradient of a matrix in a product
    grad_buffer = gradients.receiving  # the gradient, for a kernel to add to in place

    def zero_grad(self) -> None:
        """Clear the gradient."""
        gradients.clear(self)


Operand = Tensor | ArrayLike  # anything but a tensor is a constant


class Entry(NamedTuple):
    """One recorded op."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    backward: Callable[..., None]


class Tape:
    """A list of entries, and the loop that replays it. `Graph` adds the ops."""

    def __init__(self, record: bool = True) -> None:
        if (recorder := lending.recorder.get()) is not None:
            recorder.meet(self)
        self.recording = record
        self.result_type = Tensor
        self.watcher: Watcher | None = None  # a debugger or a profiler, say
        self._entries: list[Any] = []  # the fields of each Entry: plain tuples are quicker
        self._pass = validation.Pass(record)  # results point here, and not at the tape
        self._leaves: dict[Tensor, Any] = {}  # as each was when it was used
        self._writes = validation.Writes(self._pass, self._leaves)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, self._entries)

    def __bool__(self) -> bool:
        return True

    @property
    def finished(self) -> bool:
        """Whether its results are constants to other tapes: it has run backward, or never will."""
        return self._pass.finished

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        """The values as tensors of one dtype. Arrays, lists and numbers become constants."""
        dtype, are_tensors = None, True
        for x in values:  # mostly the tensors are leaves and our own results, all alike
            if not isinstance(x, Tensor):
                are_tensors = False
            elif x._origin is not self._pass and x._origin is not None:
                break
            elif dtype is None:
                dtype = x._like.dtype
            elif dtype is not x._like.dtype:
                break
        else:
            if dtype is FLOAT32 or dtype is FLOAT64:
                return values if are_tensors else self._converted(values, dtype)  # type: ignore[return-value]
        return self._converted(values, validation.common_dtype(values, self._pass))

    def _converted(self, values: tuple[Operand, ...], dtype: np.dtype[Any]) -> tuple[Tensor, ...]:
        tensors = []
        for x in values:
            if not isinstance(x, Tensor):  # copied, so that the caller may reuse the buffer
                x = self.wrap(arrays.floats(x, dtype))
            elif validation.is_foreign(x, self._pass) or x._like.dtype != dtype:
                x = self.constant(x, dtype)
            tensors.append(x)
        return tuple(tensors)

    def constant(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """The values of `x`, which are copied only into another dtype, without its gradient."""
        twin: Tensor = self._writes.twin(x, self.wrap(x.array.astype(dtype, copy=False)))
        return twin

    def data_of(self, x: Any) -> Any:
        """The array in a tensor, for a mask or a check, which get no gradient. All else stays."""
        return x.array if isinstance(x, Tensor) else x

    def wrap(self, array: Array, requires_grad: bool = False) -> Tensor:
        """A result of this tape around an array, without the copy and checks of `Tensor(...)`."""
        y = _new(self.result_type)
        y.array = array if type(array) is ndarray else arrays.result(array)
        y.requires_grad, y._origin = requires_grad, self._pass
        y.name = y._grad = None
        y._reached = y._lent = False
        return y

    @overload
    def record(
        self, name: str, value: tuple[Array, ...], inputs: tuple[Tensor, ...], backward: Any
    ) -> tuple[Tensor, ...]: ...
    @overload
    def record(
        self, name: str, value: Array | np.generic, inputs: tuple[Tensor, ...], backward: Any
    ) -> Tensor: ...
    def record(self, name: str, value: Any, inputs: Any, backward: Any) -> Any:
        """Wrap an op's result (an array, or a tuple of them), and note how to undo the op."""
        mine, wanted = self._pass, False
        for x in inputs if type(inputs) is tuple else validation.listed(name, inputs):
            if x._origin is mine:
                wanted = wanted or x.requires_grad
            elif (x.requires_grad and x in self._leaves) or validation.admit(self, x):
                wanted = self.recording
            if x._lent:
                self._writes.note_use(x, name, backward)
        if type(value) is tuple:
            result: Any = tuple([self.wrap(array, wanted) for array in value])
            entry: Any = name, inputs, result, backward
        else:
            result = self.wrap(value, wanted)
            entry = name, inputs, (result,), backward
        if self.watcher is not None:
            entry = self.watcher.recorded(Entry._make(entry))
        if wanted:
            self._entries.append(entry)
        return result

    @gradients.exclusive
    def backward(self, output: Tensor | None = None, grad: ArrayLike | None = None) -> None:
        """Add the gradient of `output` to everything that it was computed from.

        `output` is a scalar, unless `grad` gives its own gradient. It defaults to the tape's one
        unused scalar. A tape runs backward once.
        """
        self.start_backward(output, grad)
        for _, _, outputs, backward in long_sums.backwards(self._entries):
            if len(outputs) == 1 and outputs[0]._reached:  # as `replay` would, without the call
                backward(outputs[0]._grad)
            else:
                replay(outputs, backward)
        validation.finish(self)

    def start_backward(self, output: Tensor | None, grad: ArrayLike | None) -> None:
        """Start the backward pass by giving `output` its gradient, unless it would go wrong."""
        start, dy = validation.starting_point(self, output, grad)
        if self.watcher is not None:
            self.watcher.before_backward(self, start, dy)
        validation.require_unchanged(self)
        self._pass.finished = True
        start.accumulate(dy)


def replay(outputs: tuple[Tensor, ...], backward: Callable[..., None]) -> None:
    """Run one entry's closure, unless no gradient came its way."""
    if (outputs and outputs[0]._reached) or any([y.has_grad for y in outputs]):
        backward(*[y.grad for y in outputs])
