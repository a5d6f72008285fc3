"""Reading the state of `soap` from the model files that keep it as the state of an `Adam`."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from tape import nn, optim

Arrays = Mapping[str, NDArray[Any]]
_NOT_ADAMS = "kind", "weight_decay", "precondition_frequency", "max_precond_dim"


def as_state_of(optimizer: optim.Optimizer, network: nn.Module, saved: Arrays) -> Arrays:
    """The `saved` state as this optimizer takes it.

    Such a file has the moments numbered in the order of the weights' names, and `axes.NAME` and
    `covariance.NAME` beside them. Its weight decay is in the run's settings alone.
    """
    if not isinstance(optimizer, optim.SOAP) or "amsgrad" not in saved:
        return saved
    keys = {
        f"{part}.{name}": f"{i}.{part}"
        for i, name in enumerate(sorted(network.named_parameters()))
        for part in ("axes", "covariance")
    }
    own = optimizer.state_dict()
    state = {keys.get(key, key): array for key, array in saved.items() if key != "amsgrad"}
    return state | {key: own[key] for key in _NOT_ADAMS}
