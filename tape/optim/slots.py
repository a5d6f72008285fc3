"""What an optimizer keeps for one tensor, and the calls of the kernel that update it."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tape.core import Tensor, gradients
from tape.core.fields import described
from tape.core.sparse import SparseTensor, as_rows
from tape.kernels import Array, workspace
from tape.kernels.optimizers import unchecked
from tape.optim.groups import ParamGroup
from tape.optim.parameters import require_floats, require_writable

_LARGE, _PIECES = 1 << 16, 16  # a tensor of so many entries is cut up, for threads to share


class Slot:
    """One parameter's state, and the kernel's views of it, which last while its arrays do."""

    __slots__ = ("calls", "data", "extras", "grad", "group", "moments", "name", "steps", "tensor")

    def __init__(
        self, tensor: Tensor, name: str, group: int, moments: Array, steps: int,
        extras: dict[str, Array] | None = None,
    ) -> None:  # fmt: skip
        self.tensor, self.name, self.group = tensor, name, group
        self.moments, self.steps = moments, steps
        self.extras = extras or {}  # arrays of other shapes than the tensor's, once it has stepped
        self.calls: list[Callable[[int, float], None]] = []  # which still need the step and the lr
        self.data: Array | None = None  # the arrays that they have views of
        self.grad: Array | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Without the calls, since a copied view is no view."""
        return Slot, (self.tensor, self.name, self.group, self.moments, self.steps, self.extras)

    def fitted_moments(self) -> Array:
        """The moments, which follow the tensor to a new shape as long as they are unused."""
        count, shape = len(self.moments), self.tensor.shape
        if self.moments.shape[1:] == shape or (self.steps and count):
            return self.moments
        return np.zeros((count, *shape), self.moments.dtype)

    def fit(self, caller: str) -> None:
        """Check that the tensor can be updated, and bring the moments to its shape and dtype."""
        tensor, self.data = self.tensor, None
        require_floats(caller, tensor)
        require_writable(caller, tensor)
        if (moments := self.fitted_moments()).shape[1:] != tensor.shape:
            raise ValueError(
                f"{caller}: {described(tensor)} had the shape {moments.shape[1:]} at its last "
                "step, so its moments do not fit; make a new optimizer"
            )
        if moments.dtype != tensor.dtype or not moments.flags.carray:  # it may have come read-only
            moments = finite_copy(moments, tensor)
        self.moments = workspace.aligned(moments)
        if not isinstance(tensor.array, np.ndarray):  # arithmetic on a 0-d array gives a scalar
            tensor.data = np.asarray(tensor.array)

    def prepare(self, caller: str, group: ParamGroup) -> list[Callable[[], None]]:
        """Check the tensor and make `calls`. Returns what must follow, if they work on a copy."""
        self.fit(caller)
        tensor, moments, data = self.tensor, self.moments, self.tensor.array
        work = np.asarray(data) if data.flags.carray else np.array(data, order="C")
        after = [] if data.flags.carray else [lambda: np.copyto(data, work)]
        if isinstance(tensor, SparseTensor):
            (rows, grads), weights = tensor.nonzero_rows(), as_rows(work)
            after.append(tensor.zero_grad)
            pieces = [(grads, rows)]
        else:
            count = math.gcd(data.size, _PIECES) if data.size >= _LARGE else 1
            weights, rows = work.reshape(count, -1), np.arange(count)[:, None]
            pieces = list(zip(tensor.grad.reshape(count, 1, -1), rows, strict=True))
        s, rule, arguments, _, decoupled = group
        update = unchecked(rule, data.dtype, len(arguments))
        shared = s["maximize"], s["weight_decay"], s["l1_decay"], 1.0 if decoupled else 0.0
        moments = moments.reshape(len(moments), *weights.shape)
        self.calls = [
            partial(update, weights, grads, moments, rows, shared, arguments)
            for grads, rows in pieces
        ]
        if after:
            return [*after, self.calls.clear]
        self.grad, self.data = gradients.stored(tensor), data
        return []


def finite_copy(moments: Array | list[Array], tensor: Tensor) -> Array:
    """An entry too large for the tensor's dtype starts afresh, or it would never move again."""
    with np.errstate(over="ignore"):
        copy = np.array(moments, tensor.dtype, order="C").reshape(len(moments), *tensor.shape)
    np.copyto(copy, 0, where=np.isinf(copy).any(axis=0))
    return copy
