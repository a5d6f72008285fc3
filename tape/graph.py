"""`Graph`: a tape with the ops as its methods. This file is the table of contents."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from tape import operators, ops
from tape.core import Tape
from tape.ops import checks
from tape.viewing import debugging, diagrams, listing, page, stepping

G = TypeVar("G", bound="Graph")


class Graph(Tape):
    """Records ops as they run, so that `backward` can replay them. Make one for each step.

    `record=False` keeps nothing, for inference. `training` (by default as `record`) switches
    dropout and noise on, and they draw from `rng`. `debug=True` stops at the first op that makes
    a NaN, and catches writes to recorded values. Inside `with graph:`, operators record on it.

    >>> x = Tensor(3.0)
    >>> with Graph() as g:
    ...     y = x * x + g.tanh(x - 3)
    >>> g.backward(y)
    >>> float(x.grad)
    7.0
    """

    def __init__(
        self,
        *,
        record: bool = True,
        training: bool | None = None,
        rng: np.random.Generator | None = None,
        debug: bool = False,
    ) -> None:
        if rng is not None and not isinstance(rng, np.random.Generator):
            raise TypeError(
                f"Graph: rng must be a NumPy Generator, not {rng!r}. A seed would repeat the same "
                "dropout in every graph: make `np.random.default_rng(seed)` once, and pass that"
            )
        super().__init__(bool(record))
        self.training = bool(record if training is None else training)
        self._rng = rng
        if debug:
            self._observer = debugging.Debugger()

    @property
    def rng(self) -> np.random.Generator:
        """The source of dropout and noise."""
        if self._rng is None:
            self._rng = np.random.default_rng()
        return self._rng

    def __enter__(self: G) -> G:
        operators.entered.set((*operators.entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        operators.entered.set(operators.entered.get()[:-1])

    check_values = checks.check_values

    # Looking inside
    __repr__ = listing.as_text
    _repr_html_ = listing.as_html
    backward_steps = stepping.backward_steps
    to_dot = diagrams.to_dot
    to_mermaid = diagrams.to_mermaid
    to_html = page.to_html
    _seed = debugging.checked_seed

    # Arithmetic
    add = ops.add
    sub = ops.sub
    mul = ops.mul
    div = ops.div
    neg = ops.neg
    power = ops.power
    exp = ops.exp
    log = ops.log
    log1p = ops.log1p
    xlogy = ops.xlogy
    sqrt = ops.sqrt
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
    gelu = ops.gelu
    bipolar_relu = ops.bipolar_relu
    bipolar_elu = ops.bipolar_elu
    bipolar_selu = ops.bipolar_selu

    # Products
    matmul = ops.matmul
    linear = ops.linear
    vdot = ops.vdot

    # Reductions
    sum = ops.sum
    mean = ops.mean
    max = ops.max
    logsumexp = ops.logsumexp

    # Along an axis
    softmax = ops.softmax
    log_softmax = ops.log_softmax
    instance_norm = ops.instance_norm

    # Shape
    reshape = ops.reshape
    transpose = ops.transpose
    broadcast_to = ops.broadcast_to
    concat = ops.concat
    stack = ops.stack
    split = ops.split
    index = ops.index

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
    conv1d = ops.conv1d
    rnn = ops.rnn
    gru = ops.gru
    lstm = ops.lstm
