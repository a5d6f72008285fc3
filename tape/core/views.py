"""How an op that only moves entries avoids copying a large array, and why nobody can tell.

Its result, a `View`, shares the memory of its input. Shared memory never changes: whoever is about
to write first moves to a copy, as `lending` sees to for values and `gradients` for gradients. So
the other tensors, and any closure, log or plan that still reads the old memory, are safe.

Kernels want C order. So a view in any other order is copied when its `array` is first read, and an
op that can do without, such as `matmul`, reads `strided`.
"""

from collections.abc import Callable
from typing import Any

from numpy import broadcast_to, ndarray

from tape import tracing
from tape.core import lending, validation
from tape.core.engine import Tape, Tensor, Tensors
from tape.core.fields import SHARED, Pass
from tape.core.lending import WORTH_SHARING
from tape.kernels import Array

Add = Callable[[Tensor, Array], None]

_MOST_KEPT = 4  # times its own size, of the memory that a view may keep alive


class View(Tensor):
    """A large result that may share its values, and its gradient, with its inputs."""

    __slots__ = ("_is_watched",)  # whether someone may be holding its `.grad`

    @property
    def array(self) -> Array:
        if self._lent is SHARED and not self.strided.flags.carray:
            lending.unshare(self)
        return self.strided

    @array.setter
    def array(self, values: Array) -> None:
        self.strided = values  # type: ignore[misc]  # another name of the same slot

    def _whole_gradient(self) -> Array:
        self._is_watched = True
        return super()._whole_gradient()

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        _, state = self.__getstate__()
        del state["_is_watched"]
        return Tensor, (0,), (None, state)

    def _pass_on(self, x: Tensor, dx: Array) -> None:
        """`x.accumulate(dx)`, for a part of its own gradient."""
        takes_it = type(x) in (Tensor, View) and x._origin is self._origin and x._grad is None
        is_like = dx.shape == x.shape and dx.dtype is x.dtype and dx.flags.carray
        is_large = dx.nbytes >= max(WORTH_SHARING, self.strided.nbytes // _MOST_KEPT)
        if takes_it and x.requires_grad and is_like and is_large:
            self._reached = x._reached = SHARED
            x._grad = dx
        elif x.requires_grad and x._grad is None:
            x.accumulate(tracing.copied(dx), fresh=True)
        else:
            x.accumulate(dx)


def accumulate(x: Tensor, dx: Array) -> None:
    """The `Add` that copies."""
    x.accumulate(dx)


def record(
    g: Tape, name: str, value: Array, inputs: Tensors, backward: Any, of: Tensor | None = None,
    passes: bool = False,
) -> Tensor:  # fmt: skip
    """`g.record`, for a value that may be a view `of` a tensor's `strided`, or else is new.

    If the closure `passes` parts of dy on as they are, it does so by its second argument, an `Add`.
    """
    if type(value) is not ndarray or value.nbytes < WORTH_SHARING:
        return g.record(name, value if of is None else value.copy(), inputs, backward)
    if not _is_plain(g):
        return g.record(name, value if of is None else tracing.copied(value), inputs, backward)
    y = _view(validation.pass_of(g), value, of)

    def passing(dy: Array) -> None:
        backward(dy, y._pass_on if dy is y._grad and not y._is_watched else accumulate)

    _enter(g, name, inputs, (y,), passing if passes else backward)
    return y


def record_pieces(g: Tape, name: str, pieces: list[Array], x: Tensor, backward: Any) -> Tensors:
    """`g.record`, for several views of `x.strided`."""
    if type(pieces[0]) is not ndarray or pieces[0].nbytes < WORTH_SHARING or not _is_plain(g):
        return g.record(name, tuple([piece.copy() for piece in pieces]), (x,), backward)
    ys = tuple(_view(validation.pass_of(g), piece, x) for piece in pieces)
    _enter(g, name, (x,), ys, backward)
    return ys


def _is_plain(g: Tape) -> bool:
    """Whether nobody would see a result while it is recorded."""
    is_ours = getattr(g.record, "__func__", None) is Tape.record
    return is_ours and g.watcher is None and g.result_type is Tensor


def _view(origin: Pass, value: Array, of: Tensor | None) -> View:
    y = object.__new__(View)
    y._origin, y.name, y._grad = origin, None, None
    y._reached = y._lent = y._is_watched = False
    owner = value.base if type(value.base) is ndarray else value
    if of is not None and of.strided.nbytes < WORTH_SHARING:  # which has been broadcast
        value, y._lent = broadcast_to(of.array.copy(), value.shape), SHARED
    elif of is not None and not (owner.nbytes <= _MOST_KEPT * value.nbytes and lending.share(of)):
        value = tracing.copied(value)
    elif of is not None:
        y._lent = SHARED
    y.array = value
    return y


def _enter(g: Tape, name: str, inputs: Tensors, ys: Tensors, backward: Any) -> None:
    wanted = validation.check_inputs(g, name, inputs, backward)
    for y in ys:
        y.requires_grad = wanted
    if wanted:
        g._entries.append((name, inputs, ys, backward))
