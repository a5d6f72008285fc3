"""Finding the tensors in what users pass as `params`, and telling which can be updated."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tape.core import Tensor, arrays, gradients, lending
from tape.core.fields import described
from tape.sparse import SparseTensor


@runtime_checkable
class HasParameters(Protocol):
    def parameters(self) -> Iterable[Tensor]: ...


Params = Tensor | HasParameters | Mapping[Any, object] | Iterable["Params"]
Named = dict[Tensor, str]  # leaf tensors, once each, with their names: "" for one that has none


def collect(caller: str, params: Params) -> Named:
    """All the tensors in `params`. A mapping is read in the order of its keys' text."""
    (found, _), *others = collect_groups(caller, params)
    for tensors, _ in others:
        found |= tensors
    return found


def collect_groups(caller: str, params: Params) -> list[tuple[Named, dict[str, object]]]:
    """The tensors and the own keywords of each group. What stands outside them is one more."""
    if hasattr(params, "parameters"):
        params = params.parameters()
    if isinstance(params, Iterator):
        params = list(params)
    items: Any = params if (in_list := isinstance(params, list | tuple)) else [params]
    # Clipping comes here at every step, mostly with a list of tensors.
    if not any(_is_group(item, in_list) for item in items if not isinstance(item, Tensor)):
        items = [params]
    groups: list[tuple[Named, dict[str, object]]] = []
    outside: Named = {}
    for item in items:
        if _is_group(item, in_list):
            if isinstance(item["params"], Iterator):  # or clipping by this list would find nothing
                item["params"] = list(item["params"])
            groups.append(({}, {key: item[key] for key in item if key != "params"}))
            _visit(caller, item["params"], "", groups[-1][0])
        else:
            if not outside:
                groups.append((outside := {}, {}))
            _visit(caller, item, "", outside)
    if not any(tensors for tensors, _ in groups):
        raise ValueError(
            f"{caller}: there are no parameters. Pass a module or a list of tensors; "
            "an iterator is empty once it has been used"
        )
    return groups


def _is_group(item: object, in_list: bool) -> bool:
    """A mapping of names to tensors may have the key "params" too, but it holds no setting."""
    if not isinstance(item, Mapping) or "params" not in item:
        return False
    return (in_list and len(item) == 1) or any(_is_setting(item[k]) for k in item if k != "params")


def _is_setting(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, numbers.Number | np.generic | np.ndarray | str | None)


def _visit(caller: str, item: object, path: str, found: Named) -> None:
    if isinstance(item, Tensor):
        if not item.is_leaf:
            raise ValueError(
                f"{caller}: {described(item)} is the result of an op, and not a parameter; "
                "pass the tensors that it was computed from"
            )
        found.setdefault(item, path[:-1] or str(item.name or ""))
        return
    if hasattr(item, "parameters"):
        item = item.parameters()
    if isinstance(item, Mapping):
        if isinstance(item.get("lr"), int | float) or _is_group(item, in_list=False):
            raise TypeError(
                f"{caller}: a parameter group is a dict with the key 'params', and stands in the "
                f"outermost list; found one with {list(item)}"
            )
        for key in sorted(item, key=str):
            _visit(caller, item[key], f"{path}{key}.", found)
        return
    if isinstance(item, set | frozenset):
        raise TypeError(f"{caller}: a set has no order that saved state could rely on; use a list")
    if isinstance(item, str | bytes | np.ndarray) or not isinstance(item, Iterable):
        raise TypeError(f"{caller}: parameters are tensors or modules, not {type(item).__name__}")
    names = getattr(item, "names", {})  # of the list that a module's `parameters()` gives
    for part in item:
        if isinstance(part, Tensor) and part.is_leaf and (not path or part in names):
            found.setdefault(part, path + (names.get(part) or str(part.name or "")))
        else:  # a position is no name
            _visit(caller, part, path, found)


def has_gradient(tensor: Tensor) -> bool:
    """Whether a gradient has flowed into a tensor that is not frozen, or was written by hand."""
    return tensor.requires_grad and tensor.has_grad


def require_floats(caller: str, tensor: Tensor) -> None:
    """Users may bind anything to `.data`, and kernels check nothing."""
    data = tensor.array
    if not isinstance(data, (np.ndarray, np.floating)):
        raise TypeError(f"{caller}: a tensor's .data must be an array, not {type(data).__name__}")
    if data.dtype not in (arrays.FLOAT32, arrays.FLOAT64):
        raise TypeError(
            f"{caller}: {described(tensor)} holds {data.dtype}, and must hold float32 or float64"
        )
    grad = gradients.stored(tensor)
    shape = data.shape if grad is None else grad.shape
    shape = tensor.grad_shape if isinstance(tensor, SparseTensor) else shape
    if shape != data.shape and has_gradient(tensor):
        raise ValueError(
            f"{caller}: {described(tensor)} has a gradient of shape {shape}, from before its .data "
            "was replaced; clear the gradient when you give a tensor a new shape"
        )


def require_writable(caller: str, tensor: Tensor) -> None:
    lending.is_lent(tensor)  # which sees a flag that was set on its `.data`
    if isinstance(tensor.array, np.ndarray) and not tensor.array.flags.writeable:
        raise ValueError(f"{caller}: {described(tensor)} is read-only; give it a copy as .data")
