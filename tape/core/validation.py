"""What a tape refuses, and why. Each rule stops a gradient from being silently wrong."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape.core import arrays, lending
from tape.core.arrays import FLOAT32, FLOAT64, Value
from tape.core.fields import Pass, Shaped, described
from tape.core.gradients import Gradient
from tape.core.watching import Watcher
from tape.core.writes import Backward, Leaves, Writes, reads
from tape.kernels import Array
from tape.tracing.trace import DType

T = TypeVar("T", bound=Gradient)  # `Tensor`, which stands above this file
Other = TypeVar("Other")


class CheckedTape(Generic[T]):
    """The base of `Tape`, which looks at what goes into each op and into the backward pass."""

    _entries: list[tuple[str, tuple[T, ...], tuple[T, ...], Any]]

    def __init__(self, record: bool) -> None:
        if (recorder := lending.recorder.get()) is not None:
            recorder.meet(self)
        self.recording = record
        self.watcher: Watcher | None = None
        self._pass = Pass(record)  # results point here, and not at the tape
        self._leaves: Leaves[T] = {}
        self._writes = Writes(self._pass, self._leaves)

    def wrap(self, array: Value, requires_grad: bool = False) -> T:
        raise NotImplementedError

    def __iter__(self) -> Iterator[tuple[str, tuple[T, ...], tuple[T, ...], object]]:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        return True

    @property
    def finished(self) -> bool:
        """Whether its results are constants to other tapes: it has run backward, or never will."""
        return self._pass.finished

    def operands(self, *values: T | ArrayLike) -> tuple[T, ...]:
        """The values as tensors of one dtype. Arrays, lists and numbers become constants."""
        dtype, are_tensors = None, True
        try:
            for x in values:  # mostly the tensors are leaves and our own results, all alike
                if not isinstance(x, Shaped):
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
        except AttributeError:  # a `.data` that is no array, which the next line explains
            pass
        return self._converted(values, _common_dtype(values, self._pass))

    def _converted(self, values: Sequence[Any], dtype: DType) -> tuple[T, ...]:
        tensors = []
        for x in values:
            if not isinstance(x, Shaped):  # copied, so that the caller may reuse the buffer
                x = self.wrap(arrays.floats(x, dtype))
            elif is_foreign(x, self._pass) or x._like.dtype != dtype:
                x = self.constant(x, dtype)  # type: ignore[arg-type]
            tensors.append(x)
        return tuple(tensors)

    def constant(self, x: T, dtype: DTypeLike) -> T:
        """The values of `x`, which are copied only into another dtype, without its gradient."""
        return self._writes.twin(x, self.wrap(x.array.astype(dtype, copy=False)))

    @overload
    def data_of(self, x: T) -> Array: ...
    @overload
    def data_of(self, x: Other) -> Other: ...
    def data_of(self, x: object) -> object:
        """The array in a tensor, for a mask or a check, which get no gradient. All else stays."""
        return x.array if isinstance(x, Shaped) else x

    def start_backward(self, output: T | None, grad: ArrayLike | None) -> None:
        """Start the backward pass by giving `output` its gradient, unless it would go wrong."""
        start, dy = starting_point(self, output, grad)
        if self.watcher is not None:
            self.watcher.before_backward(self, start, dy)
        require_unchanged(self)
        self._pass.finished = True
        start.accumulate(dy)


def check_inputs(tape: CheckedTape[T], op: str, inputs: Sequence[T], backward: Backward) -> bool:
    """Note the state of an op's inputs, and say whether any wants a gradient."""
    mine, wanted = tape._pass, False
    for x in inputs if type(inputs) is tuple else listed(op, inputs):
        if x._origin is mine:
            wanted = wanted or x.requires_grad
        elif (x.requires_grad and x in tape._leaves) or admit(tape, x):
            wanted = tape.recording
        if x._lent:
            tape._writes.note_use(x, op, backward)
    return wanted


def check_closures(tape: CheckedTape[T]) -> None:
    """After the last closure, since one may have written to what a later one needed."""
    lending.remove_reader(tape._writes)
    if tape._writes.has_heard:
        require_unchanged(tape)


def is_foreign(x: Shaped, mine: Pass) -> bool:
    """Whether `x` is another graph's result, and so a constant to the pass `mine`."""
    origin = x._origin
    if origin is None or origin is mine:
        return False
    if x.requires_grad and mine.recording and not origin.finished:
        raise RuntimeError(
            f"{described(x)} is the result of another graph that has not run "
            "backward, and using it here would cut its gradient. Use one graph for both parts, "
            "run backward on the first, or pass `t.data` to make it a constant"
        )
    return True


def pass_of(tape: CheckedTape[T]) -> Pass:
    return tape._pass


def is_result_of(tape: CheckedTape[T], x: T) -> bool:
    """Whether an op on this tape made `x`."""
    return x._origin is tape._pass


def wants_gradient(tape: CheckedTape[T], x: T) -> bool:
    """Whether an op on this tape would pass a gradient to `x`."""
    return x.requires_grad and (x._origin is tape._pass or not is_foreign(x, tape._pass))


def admit(tape: CheckedTape[T], x: T) -> bool:
    """`wants_gradient` for an input that the tape did not make. It notes the state of a leaf."""
    if x._origin is not None:
        return not is_foreign(x, tape._pass)
    if tape.recording and not (x.requires_grad and x in tape._leaves):
        if type(x.array) is not np.ndarray:
            _require_array(x)
        data, count, _ = tape._leaves.get(x) or (x.array, x._changed, None)
        tape._leaves[x] = data, count, x.requires_grad
    return x.requires_grad


def listed(op: str, inputs: Sequence[T]) -> list[T]:
    """An op's inputs, if they are no tuple."""
    if not isinstance(inputs, list | tuple):
        raise TypeError(
            f"{op}: the inputs given to `record` must be a tuple of tensors, not a "
            f"{type(inputs).__name__}. For one input, write `(x,)` with its comma"
        )
    return list(inputs)


def _common_dtype(values: Sequence[object], mine: Pass) -> DType:
    """The dtype of the tensors that want gradients; or else of other tensors; or of arrays."""
    tensors = [x for x in values if isinstance(x, Shaped)]
    wanted = {}
    for x in tensors:
        if type(x._like) is not np.ndarray:
            _require_array(x)
        if x.requires_grad and (x._origin is mine or not is_foreign(x, mine)):
            wanted[x._like.dtype] = x
    if len(wanted) > 1:
        both = " with ".join(f"{described(x)} in {dtype}" for dtype, x in wanted.items())
        raise TypeError(
            f"cannot mix {both}, as both want gradients: "
            "give them one dtype, with `Tensor(..., dtype=)` or `module.astype()`"
        )
    for dtype, x in wanted.items():
        if dtype != FLOAT32 and dtype != FLOAT64:  # its gradient would be rounded
            raise TypeError(
                f"{described(x)} has dtype {dtype}; an array assigned to `.data`, or recorded by "
                "an op, must hold floats: float32 or float64"
            )
    found = {arrays.own_dtype(x) for x in [*wanted.values()] or tensors or values}
    return FLOAT64 if FLOAT64 in found else FLOAT32


def _require_array(x: Shaped) -> None:
    """Users may bind anything to `.data`. A matrix or a masked array has arithmetic of its own."""
    if isinstance(x._like, np.matrix | np.ma.MaskedArray) or not hasattr(x._like, "astype"):
        raise TypeError(f"a tensor's .data must be a plain array, not {type(x._like).__name__}")


def starting_point(
    tape: CheckedTape[T], output: T | None, grad: ArrayLike | None
) -> tuple[T, Array]:
    """The tensor that a backward pass starts from, and its gradient."""
    if not tape.recording:
        raise RuntimeError("backward: this graph was made with record=False; use Graph() to train")
    if tape._pass.finished:
        raise RuntimeError(
            "backward: this graph has already run backward, and a second pass would count "
            "gradients twice. Make a new Graph() for each step"
        )
    if output is None:
        output = unused_scalar(tape)
    if not isinstance(output, Shaped):
        raise TypeError(f"backward: the output must be a Tensor, not {type(output).__name__}")
    if output._origin is not tape._pass:
        what = "a leaf" if output._origin is None else "from another graph"
        raise ValueError(
            f"backward: the output is {what}; call backward on the graph whose op made it"
        )
    if not output.requires_grad:
        raise ValueError(
            "backward: the output was computed from constants alone; "
            "pass the ops a Tensor with requires_grad=True, and not its `.data`"
        )
    if output.dtype.kind != "f":  # its gradient, and those before it, would be rounded
        raise TypeError(
            f"backward: the output has dtype {output.dtype}; "
            "an array assigned to `.data`, or recorded by an op, must hold floats"
        )
    for x, (_, _, was_wanted) in tape._leaves.items():
        if x._grad is not None and not x._grad.flags.writeable:  # as from another process
            x._grad = x._grad.copy()
        if x.requires_grad and not was_wanted:  # it would get only some of its gradient
            raise RuntimeError(
                f"backward: {described(x)} had requires_grad=False in the forward pass and has "
                "requires_grad=True now. Unfreeze it after backward, or before the forward pass"
            )
    if grad is not None:
        return output, arrays.gradient_for(grad, output.shape, "backward")
    if output.array.size != 1:
        raise ValueError(
            f"backward: the output has shape {output.shape} and is not a scalar; "
            "reduce it with g.sum or g.mean, or pass its gradient as `grad`"
        )
    return output, np.array(1, output.dtype, ndmin=output.ndim)


def require_unchanged(tape: CheckedTape[T]) -> None:
    """The closures read their inputs' values, so these must be as the forward pass saw them."""
    cure = "or run the forward pass again"
    for x, (array, count, _) in tape._leaves.items():
        if (x._changed == count and x.array is array) or not (op := _user(tape, x)):
            continue
        if x._changed != count:
            raise RuntimeError(
                f"backward: an optimizer step or a weight load has changed {described(x)} since "
                f"{op} used it. Call backward before the step, {cure}"
            )
        if (np.shape(x.array), np.asarray(x.array).dtype) != (array.shape, array.dtype):
            raise RuntimeError(
                f"backward: another array has become the .data of {described(x)} since {op} used "
                f"it, in shape {array.shape} and {array.dtype}. Undo that, {cure}"
            )
    require_unwritten(tape, tape._writes.found())


def require_unwritten(tape: CheckedTape[T], found: dict[T, bool]) -> None:
    """Raise if a closure needs any of the tensors that `Writes` has found."""
    for x, has_its_form in found.items():
        if op := _user(tape, x, reading=has_its_form):
            what = "been written to" if has_its_form else "changed shape or dtype"
            raise RuntimeError(
                f"backward: the .data of {described(x)} has {what} since {op} used it, so "
                "gradients would be wrong. Change it after backward, or run the forward pass again"
            )


def ignore_writes(tape: CheckedTape[T]) -> None:
    """For a tool that looks for writes by itself."""
    tape._writes = Writes(Pass(False), {})


def _user(tape: CheckedTape[T], x: T, reading: bool = False) -> str | None:
    """The name of the first entry that has `x` among its tensors."""
    for name, inputs, outputs, backward in tape._entries:
        if any(x is one for one in (*inputs, *outputs)) and (
            not reading or reads(name, backward, x)
        ):
            return name
    return None


def changed_leaves(tape: CheckedTape[T]) -> list[T]:
    """The leaves that are known to hold other values than the forward pass saw."""
    written = tape._writes.found()
    return [
        x
        for x, (array, count, _) in tape._leaves.items()
        if x._changed != count
        or x in written
        or not (x.array is array or np.array_equal(x.array, array))
    ]


def unused_scalar(tape: CheckedTape[T]) -> T:
    """The result that backward starts from if it is given none."""
    used = {x for _, inputs, _, _ in tape for x in inputs}
    scalars = [
        y
        for _, _, outputs, _ in tape
        for y in outputs
        # A loss may have shape (1,). A spare state or piece of that shape is no loss.
        if y not in used and (y.ndim == 0 or y.size == len(outputs) == 1)
    ]
    if len(scalars) > 1:
        raise ValueError(
            f"backward: the tape has {len(scalars)} unused scalars. If they are all losses, add "
            "them up with g.add and pass the total; otherwise pass the one to start from"
        )
    if not scalars:
        raise ValueError(
            "backward: the tape has no unused scalar to start from; "
            "compute a loss from a tensor that wants a gradient, and pass it"
        )
    return scalars[0]
