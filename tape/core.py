"""The whole engine: a `Tensor` is an array with a gradient, and a `Tape` is a list of closures.

Each op computes its result at once and hands `Tape.record` a closure that, given the result's
gradient `dy`, adds to the gradients of its inputs. `Tape.backward` runs those closures, last to
first. That order is all there is to reverse mode: every use of a value comes after the op that
made it, so its gradient is complete by the time that op's closure runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape import arrays, collector, deferred, rules
from tape.kernels import Array
from tape.operators import Operators


class Tensor(Operators):
    """A copy of `data`, and the gradient that flows into it.

    >>> Tensor([1, 2], name="w")
    Tensor([1., 2.], dtype=float32, name='w')
    """

    __slots__ = ("_changed", "_grad", "_origin", "_reached", "data", "name", "requires_grad")

    def __init__(
        self,
        data: ArrayLike,
        *,
        requires_grad: bool = True,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> None:
        self.data = arrays.floats(data, dtype)
        self.requires_grad = requires_grad
        self.name = name
        self._grad: Array | None = None  # made when first needed
        self._reached = False  # whether a gradient has flowed in since it was last cleared
        self._origin: rules.Pass | None = None  # the forward pass that made it; None for a leaf
        self._changed = 0  # when an optimizer or a load last changed it, by `rules.clock`

    @property
    def grad(self) -> Array:
        """The gradient: a writable array like `data`, of zeros until something flows in."""
        if self in deferred.pending:
            deferred.settle(self)
        grad, data = self._grad, self.data
        if grad is None or grad.shape != data.shape or grad.dtype is not data.dtype:
            with deferred.lock:  # another thread's backward may be making it too
                grad = self._grad = arrays.matching(self._grad, data)
        return grad

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        if value is None:
            self.zero_grad()
        else:
            self._receive()[...] = arrays.gradient_for(value, self.data.shape, "grad")

    def accumulate(self, dx: ArrayLike, at: Any = None) -> None:
        """Add `dx` to the gradient, or to `grad[at]`. A constant ignores it."""
        if not self.requires_grad:
            return
        if at is not None:
            arrays.add_at(self._receive(), at, dx)
            return
        shape = self.data.shape
        if type(dx) is not np.ndarray or dx.shape != shape:
            dx = arrays.gradient_for(dx, shape, "accumulate")
        if self._grad is None or self._grad.shape != shape:
            self._grad = dx.astype(self.data.dtype, "C")  # a copy: the caller may still need dx
        else:
            self._grad += dx
        self._reached = True

    def zero_grad(self) -> None:
        """Clear the gradient."""
        if self._grad is not None:
            self._grad.fill(0)
        self._reached = False

    def _has_gradient(self) -> bool:
        """Whether a gradient has flowed in, or was written into `.grad` by hand."""
        return self._reached or (self._grad is not None and bool(self._grad.any()))

    def _receive(self) -> Array:
        """The gradient, for a kernel that is about to add to it."""
        if self._grad is None:
            self._grad = np.zeros(self.data.shape, self.data.dtype)
        self._reached = True
        return self.grad


Operand = Tensor | ArrayLike  # anything but a tensor is a constant


def _wrap(array: Array, requires_grad: bool, origin: rules.Pass) -> Tensor:
    """A tensor around an op's result, without the copy and checks of `Tensor(...)`."""
    y = object.__new__(Tensor)
    y.data = array if type(array) is np.ndarray else arrays.result(array)
    y.requires_grad, y._origin = requires_grad, origin
    y.name = y._grad = None
    y._reached, y._changed = False, 0
    return y


class Entry(NamedTuple):
    """One recorded op."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    backward: Callable[..., None]
    time: int  # `rules.clock` when it was recorded


class Tape:
    """A list of entries, and the loop that replays it. `Graph` adds the ops."""

    def __init__(self, record: bool = True) -> None:
        self.recording = record
        self._entries: list[Any] = []  # the fields of each Entry: plain tuples are quicker
        self._pass = rules.Pass(finished=not record)  # results point here, and not at the tape
        self._frozen: set[Tensor] = set()  # leaves that the forward pass took as constants
        self._patience = collector.Patience() if record else None
        self._observer: Callable[[Entry], Entry] | None = None  # sees every op, for debugging

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, self._entries)

    def __bool__(self) -> bool:
        return True

    def operands(self, *values: Operand) -> tuple[Tensor, ...]:
        """The values as tensors of one dtype. Arrays, lists and numbers become constants."""
        mine, dtype = self._pass, None
        for x in values:
            if not isinstance(x, Tensor) or (x._origin is not mine and x._origin is not None):
                break
            if dtype is None:
                dtype = x.data.dtype
            elif dtype is not x.data.dtype:
                break
        else:  # the usual case: leaves and our own results, all alike
            return values  # type: ignore[return-value]
        dtype = rules.common_dtype(values, mine)
        return tuple([self._operand(x, dtype) for x in values])

    def _operand(self, x: Operand, dtype: np.dtype[Any]) -> Tensor:
        if not isinstance(x, Tensor):  # copied, so that the caller may reuse the buffer
            return _wrap(arrays.floats(x, dtype), False, self._pass)
        if rules.is_foreign(x, self._pass) or x.data.dtype != dtype:
            return _wrap(x.data.astype(dtype, copy=False), False, self._pass)
        return x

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
        for x in inputs:
            if x._origin is not mine and x._origin is not None:
                rules.is_foreign(x, mine)  # a constant, or else an error
            elif x.requires_grad:
                wanted = True
            elif x._origin is None and self.recording:
                self._frozen.add(x)
        wanted = wanted and self.recording
        if type(value) is tuple:
            result: Any = tuple([_wrap(array, wanted, mine) for array in value])
            entry: Any = name, inputs, result, backward, rules.clock
        else:
            result = _wrap(value, wanted, mine)
            entry = name, inputs, (result,), backward, rules.clock
        if self._observer is not None:
            entry = self._observer(Entry._make(entry))
        if wanted:
            self._entries.append(entry)
        return result

    def backward(self, output: Tensor | None = None, grad: ArrayLike | None = None) -> None:
        """Add the gradient of `output` to everything that it was computed from.

        `output` is a scalar, unless `grad` gives its own gradient. It defaults to the tape's one
        unused scalar. A tape runs backward once.
        """
        with deferred.turn():
            self._seed(output, grad)
            for _, _, outputs, backward, _ in reversed(self._entries):
                self._replay(outputs, backward)
        self._patience = None

    def _seed(self, output: Tensor | None, grad: ArrayLike | None) -> None:
        """Refuse a backward pass that would go wrong, or else give `output` its gradient."""
        output, seed = rules.starting_point(self, output, grad)
        output.accumulate(seed)
        self._pass.finished = True

    @staticmethod
    def _replay(outputs: tuple[Tensor, ...], backward: Callable[..., None]) -> None:
        """Run one closure, unless no gradient came its way."""
        if len(outputs) == 1 and outputs[0]._reached:
            backward(outputs[0]._grad)
        elif any(map(Tensor._has_gradient, outputs)):
            backward(*[y.grad for y in outputs])
