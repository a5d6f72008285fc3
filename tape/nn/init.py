"""Initialisers. Each overwrites weights in place, so ties and optimizers stay as they are.

`rng` is a seed or a NumPy `Generator`. A weight is (out, in) or, for a convolution,
(out, in, width).
"""

import math

import numpy as np

from tape.core import Entry, Tensor, Watcher, lending
from tape.graph import Graph
from tape.kernels import Array
from tape.nn.building import Seed, generator
from tape.nn.layers import Conv1d, Linear
from tape.nn.module import M, Module
from tape.ops import checks
from tape.state.members import members

__all__ = ["lsuv", "normal", "orthogonal", "uniform", "xavier_normal", "xavier_uniform"]


def normal(tensor: Tensor, mean: float = 0.0, std: float = 1.0, *, rng: Seed = None) -> Tensor:
    """Draw each entry from a normal distribution.

    >>> tape.nn.init.normal(Tensor([0, 0]), mean=3, std=0).data.tolist()
    [3.0, 3.0]
    """
    shape = _shape("normal", tensor)
    mean, std = checks.setting("normal", "mean", mean), checks.setting("normal", "std", std, low=0)
    return _assign(tensor, generator("normal", rng).normal(mean, std, shape))


def uniform(tensor: Tensor, low: float = 0.0, high: float = 1.0, *, rng: Seed = None) -> Tensor:
    """Draw each entry evenly from `low` to `high`."""
    shape = _shape("uniform", tensor)
    low = checks.setting("uniform", "low", low)
    high = checks.setting("uniform", "high", high, low=low)
    return _assign(tensor, generator("uniform", rng).uniform(low, high, shape))


def xavier_normal(tensor: Tensor, gain: float = 1.0, *, rng: Seed = None) -> Tensor:
    """Normal, with variance gain²·2 / (fan in + fan out) (Glorot and Bengio 2010)."""
    return normal(tensor, 0, _xavier_std("xavier_normal", tensor, gain), rng=rng)


def xavier_uniform(tensor: Tensor, gain: float = 1.0, *, rng: Seed = None) -> Tensor:
    """Uniform, with the variance of `xavier_normal`."""
    bound = math.sqrt(3) * _xavier_std("xavier_uniform", tensor, gain)
    return uniform(tensor, -bound, bound, rng=rng)


def orthogonal(tensor: Tensor, gain: float = 1.0, *, blocks: int = 1, rng: Seed = None) -> Tensor:
    """Orthonormal rows, or columns if those are fewer, times `gain` (Saxe et al. 2014).

    `blocks=4` makes each of the four gates in an LSTM's weight orthogonal by itself.

    >>> W = tape.nn.init.orthogonal(Tensor(np.zeros((2, 5)))).data
    >>> np.allclose(W @ W.T, np.eye(2))
    True
    """
    rows, *others = _shape("orthogonal", tensor, least_axes=2)
    gain = checks.setting("orthogonal", "gain", gain)
    if rows % checks.whole_number("orthogonal", "blocks", blocks, least=1):
        raise ValueError(f"orthogonal: cannot cut {rows} rows into {blocks} equal blocks")
    source = generator("orthogonal", rng)
    parts = [_orthonormal(source, rows // blocks, math.prod(others)) for _ in range(blocks)]
    return _assign(tensor, gain * np.concatenate(parts).reshape(tensor.shape))


def lsuv(
    module: M, *inputs: object, tolerance: float = 0.01, attempts: int = 10, rng: Seed = None
) -> M:
    """Layer-sequential unit variance (Mishkin and Matas 2016), on a typical batch of inputs.

    Each `Linear` and `Conv1d` that `module(g, *inputs)` uses, unless frozen, gets an orthogonal
    weight and a zero bias. Then, first to last, each weight is scaled until the variance of its
    layer's output is within `tolerance` of 1. After an error, no weight has changed.

    >>> layer, x = tape.nn.Linear(4, 3), 50 * np.random.default_rng(0).normal(size=(100, 4))
    >>> round(float(tape.nn.init.lsuv(layer, x)(Graph(), x).data.var()), 3)
    1.0
    """
    if not isinstance(module, Module):
        raise TypeError(f"lsuv: takes a Module, not {type(module).__name__}")
    tolerance = checks.setting("lsuv", "tolerance", tolerance, low=0)
    attempts = checks.whole_number("lsuv", "attempts", attempts, least=1)
    source = generator("lsuv", rng)
    layers = [
        (name, part)
        for name, part in [(type(module).__name__, module), *members(module)]
        if isinstance(part, Linear | Conv1d) and part.weight.requires_grad
    ]
    names = {layer.weight: name for name, layer in layers}
    used = {weight: names[weight] for weight in _outputs(module, inputs) if weight in names}
    if not used:
        raise ValueError("lsuv: the module uses no Linear or Conv1d layer that can be trained")
    before = module.state_dict()
    try:
        for _, layer in layers:
            if layer.weight in used:
                orthogonal(layer.weight, rng=source)
                if layer.bias is not None and layer.bias.requires_grad:
                    _assign(layer.bias, np.zeros(layer.bias.shape))
        for weight, name in used.items():
            for _ in range(attempts):
                variance = np.concatenate(_outputs(module, inputs)[weight]).var(dtype=np.float64)
                if not 0 < variance < math.inf:
                    raise ValueError(
                        f"lsuv: the output of {name} has variance {variance}; "
                        "give a batch of real, varied inputs"
                    )
                if abs(variance - 1) <= tolerance:
                    break
                _assign(weight, weight.data / math.sqrt(variance))
    except BaseException:
        module.load_state_dict(before)
        raise
    return module


def _outputs(module: Module, inputs: tuple[object, ...]) -> dict[Tensor, list[Array]]:
    """What each weight's products give in one forward pass, in the order of first use."""
    found: dict[Tensor, list[Array]] = {}

    class Noting(Watcher):
        def recorded(self, entry: Entry) -> Entry:
            if entry.name in ("linear", "conv1d"):
                found.setdefault(entry.inputs[1], []).append(entry.outputs[0].data.ravel())
            return entry

    g = Graph(record=False, rng=np.random.default_rng(0))
    g.watcher = Noting()
    module(g, *inputs)
    return found


def _orthonormal(rng: np.random.Generator, rows: int, columns: int) -> Array:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.copysign(1, np.diag(r))  # QR's own choice of signs would favour some matrices
    return q if rows >= columns else q.T


def _xavier_std(caller: str, tensor: Tensor, gain: float) -> float:
    outputs, inputs, *width = _shape(caller, tensor, least_axes=2)
    fans = max((inputs + outputs) * math.prod(width), 1)
    return checks.setting(caller, "gain", gain, low=0) * math.sqrt(2 / fans)


def _shape(caller: str, tensor: Tensor, least_axes: int = 0) -> tuple[int, ...]:
    if not isinstance(tensor, Tensor) or not tensor.is_leaf:
        found = "an op's result" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{caller}: takes a parameter, such as `layer.weight`, not {found}")
    if tensor.ndim < least_axes:
        raise ValueError(f"{caller}: takes a matrix, not a tensor of shape {tensor.shape}")
    return tensor.shape


def _assign(tensor: Tensor, values: Array) -> Tensor:
    lending.mark_changed([tensor])
    tensor.data[...] = values
    return tensor
