"""`PlainGraph`: a tape with the ops as its methods. This file is the table of contents."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tape import ops
from tape.core import Tensor, collector
from tape.core.operators import entered
from tape.core.randomness import RandomTape
from tape.habits import GraphHabits
from tape.ops import checks

G = TypeVar("G", bound="PlainGraph")


class PlainGraph(RandomTape, GraphHabits):
    """All of `Graph` but for `lazy=`, `debug=` and the viewers, which are built on this."""

    is_nested = False  # whether it puts all its ops on an outer graph, as that of `tape.grad` does

    def __init__(
        self, *, record: bool = True, training: bool | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:  # fmt: skip
        super().__init__(record, training, rng)
        self._gc_pause = collector.GCPause() if record else None
        self.module_calls: list[tuple[Any, int, int]] = []  # each with the entries that it made

    def backward(self, output: Tensor | None = None, grad: ArrayLike | None = None) -> None:
        try:
            super().backward(output, grad)
        finally:
            if self.finished:
                self._gc_pause = None

    def __enter__(self: G) -> G:
        outside = entered.get()
        try:
            entered.set((*outside, self))
            return self
        except BaseException:  # Ctrl-C, after which `__exit__` is not called
            entered.set(outside)
            raise

    def __exit__(self, *_: object) -> None:
        entered.set(entered.get()[:-1])

    def call_module(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Run a module's `forward` with this graph entered, so that its operators record here."""
        outside, start = entered.get(), len(self._entries)
        try:
            entered.set((*outside, self))
            return module.forward(self, *args, **kwargs)
        finally:
            entered.set(outside)
            if self.recording:  # a lazy graph's entries come later, so its calls have none
                is_prompt = self.watcher is None or self.watcher.inspects
                self.module_calls.append(
                    (module, start, len(self._entries) if is_prompt else start)
                )

    check_values = checks.check_values

    # Arithmetic
    add = ops.add
    sub = ops.sub
    mul = ops.mul
    div = ops.div
    neg = ops.neg
    power = ops.power
    exp = ops.exp
    expm1 = ops.expm1
    log = ops.log
    log1p = ops.log1p
    xlogy = ops.xlogy
    logaddexp = ops.logaddexp
    sqrt = ops.sqrt
    sin = ops.sin
    cos = ops.cos
    erf = ops.erf
    lgamma = ops.lgamma
    abs = ops.abs
    clip = ops.clip
    maximum = ops.maximum
    minimum = ops.minimum
    where = ops.where
    stop_gradient = ops.stop_gradient

    # Activations
    tanh = ops.tanh
    sigmoid = ops.sigmoid
    relu = ops.relu
    leaky_relu = ops.leaky_relu
    elu = ops.elu
    selu = ops.selu
    softplus = ops.softplus
    log_sigmoid = ops.log_sigmoid
    silu = ops.silu
    gelu = ops.gelu
    bipolar_relu = ops.bipolar_relu
    bipolar_elu = ops.bipolar_elu
    bipolar_selu = ops.bipolar_selu

    # Products
    matmul = ops.matmul
    linear = ops.linear
    vdot = ops.vdot
    einsum = ops.einsum

    # Reductions
    sum = ops.sum
    mean = ops.mean
    prod = ops.prod
    max = ops.max
    min = ops.min
    var = ops.var
    std = ops.std
    norm = ops.norm
    logsumexp = ops.logsumexp

    # Scans
    cumsum = ops.cumsum
    cumprod = ops.cumprod
    logcumsumexp = ops.logcumsumexp
    linear_scan = ops.linear_scan

    # Along an axis
    softmax = ops.softmax
    log_softmax = ops.log_softmax
    instance_norm = ops.instance_norm

    # Shape
    reshape = ops.reshape
    expand_dims = ops.expand_dims
    squeeze = ops.squeeze
    transpose = ops.transpose
    swapaxes = ops.swapaxes
    flip = ops.flip
    roll = ops.roll
    pad = ops.pad
    broadcast_to = ops.broadcast_to
    concat = ops.concat
    stack = ops.stack
    split = ops.split
    index = ops.index
    take_along_axis = ops.take_along_axis
    sort = ops.sort
    put = ops.put

    # Selection
    lookup = ops.lookup
    one_hot = ops.one_hot
    maxout = ops.maxout

    # Attention
    attention = ops.attention
    dot_product_attention = ops.dot_product_attention

    # Noise
    dropout = ops.dropout
    gaussian_noise = ops.gaussian_noise
    random_uniform = ops.random_uniform
    random_normal = ops.random_normal

    # Fused
    softmax_cross_entropy = ops.softmax_cross_entropy
    ctc = ops.ctc
    conv1d = ops.conv1d
    rnn = ops.rnn
    gru = ops.gru
    lstm = ops.lstm
