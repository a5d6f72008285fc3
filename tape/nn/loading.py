"""Checking new values for a module's parameters, before any of them changes."""

from collections.abc import Mapping

import numpy as np

from tape.callers import some_of
from tape.core import Operand, Tensor, arrays
from tape.kernels import Array


def new_values(
    tensors: dict[str, Tensor], state: Mapping[str, Operand], strict: bool
) -> dict[Tensor, tuple[str, Array]]:
    """What `state` holds for each tensor, in its dtype, with the name under which it does."""
    _check_names(tensors, state, strict)
    values: dict[Tensor, tuple[str, Array]] = {}
    for name, tensor in tensors.items():
        if name not in state:
            continue
        value = converted("load_state_dict", name, state[name], tensor.dtype)
        require_shape("load_state_dict", name, value, tensor)
        other, earlier = values.setdefault(tensor, (name, value))
        if other != name and not np.array_equal(earlier, value, equal_nan=True):
            raise ValueError(
                f"load_state_dict: {other} and {name} are one tied tensor in this module, "
                "but their values differ; leave one of them out"
            )
    return values


def require_shape(caller: str, name: str, new: Tensor | Array, old: Tensor) -> None:
    if new.shape != old.shape:
        raise ValueError(
            f"{caller}: {name} has shape {new.shape}, but the module needs {old.shape}"
        )


def converted(caller: str, name: str, value: Operand, dtype: np.dtype[np.floating]) -> Array:
    """A copy of a parameter's values in `dtype`, which must be able to hold them."""
    try:
        with np.errstate(over="raise"):
            return arrays.floats(value.data if isinstance(value, Tensor) else value, dtype)
    except FloatingPointError:
        raise ValueError(f"{caller}: {name} holds a number too large for {dtype}") from None
    except (TypeError, ValueError) as error:
        raise type(error)(f"{caller}: {name}: {error}") from None


def _check_names(tensors: dict[str, Tensor], state: Mapping[str, Operand], strict: bool) -> None:
    given = {tensor for name, tensor in tensors.items() if name in state}
    missing = [name for name, tensor in tensors.items() if tensor not in given]
    unexpected = [name for name in state if name not in tensors]
    problems = [
        f"{what} {some_of(list(map(repr, names)), 8)}"
        for what, names in (("the state lacks", missing), ("the module has no", unexpected))
        if names
    ]
    if problems and (strict or not given):  # loading nothing at all is never what was meant
        raise ValueError(f"load_state_dict: {'; '.join(problems)}")
