"""Finding the tensors in what users pass as `params`, and telling which have a gradient."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from tape.core import Tensor, arrays
from tape.sparse import SparseTensor


class HasParameters(Protocol):
    def parameters(self) -> Iterable[Tensor]: ...


Params = Tensor | HasParameters | Iterable[Any] | Mapping[Any, Any]


def collect(caller: str, params: Params) -> list[Tensor]:
    """The leaf tensors in `params`, once each. A mapping is read in the order of its keys' text."""
    found: dict[Tensor, None] = {}
    _visit(caller, params, found)
    if not found:
        raise ValueError(
            f"{caller}: there are no parameters. Pass a module or a list of tensors; "
            "an iterator is empty once it has been used"
        )
    return list(found)


def _visit(caller: str, item: Any, found: dict[Tensor, None]) -> None:
    if isinstance(item, Tensor):
        if not item.is_leaf:
            raise ValueError(
                f"{caller}: {describe(item)} is the result of an op, and not a parameter; "
                "pass the tensors that it was computed from"
            )
        found[item] = None
        return
    if hasattr(item, "parameters"):
        item = item.parameters()
    if isinstance(item, Mapping):
        if "params" in item and isinstance(item.get("lr"), int | float):
            raise TypeError(f"{caller}: there are no parameter groups; use an optimizer for each")
        item = [item[key] for key in sorted(item, key=str)]
    if isinstance(item, set | frozenset):
        raise TypeError(f"{caller}: a set has no order that saved state could rely on; use a list")
    if isinstance(item, str | bytes | np.ndarray) or not isinstance(item, Iterable):
        raise TypeError(f"{caller}: parameters are tensors or modules, not {type(item).__name__}")
    for part in item:
        if type(part) is Tensor and part.is_leaf:  # the usual case, without a call
            found[part] = None
        else:
            _visit(caller, part, found)


def describe(tensor: Tensor) -> str:
    return f"{tensor.name or 'a tensor'} of shape {np.shape(tensor.data)}"


def has_gradient(tensor: Tensor) -> bool:
    """Whether a gradient has flowed into a tensor that is not frozen, or was written by hand."""
    return tensor.requires_grad and tensor.has_grad


def require_floats(caller: str, tensor: Tensor) -> None:
    """Users may bind anything to `.data`, and kernels check nothing."""
    data = tensor.data
    if not isinstance(data, (np.ndarray, np.floating)):
        raise TypeError(f"{caller}: a tensor's .data must be an array, not {type(data).__name__}")
    if data.dtype not in (arrays.FLOAT32, arrays.FLOAT64):
        raise TypeError(
            f"{caller}: {describe(tensor)} holds {data.dtype}, and must hold float32 or float64"
        )
    if isinstance(tensor, SparseTensor) and tensor._pieces:
        shape = tensor._shape
    else:
        shape = data.shape if tensor._grad is None else tensor._grad.shape
    if shape != data.shape and has_gradient(tensor):
        raise ValueError(
            f"{caller}: {describe(tensor)} has a gradient of shape {shape}, from before its .data "
            "was replaced; clear the gradient when you give a tensor a new shape"
        )


def require_writable(caller: str, tensor: Tensor) -> None:
    if isinstance(tensor.data, np.ndarray) and not tensor.data.flags.writeable:
        raise ValueError(f"{caller}: {describe(tensor)} is read-only; give it a copy as .data")
