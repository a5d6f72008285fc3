"""Softmax cross-entropy against labels, a row at a time. A negative label leaves its row out."""

import math

import numpy as np

from tape.kernels import Array, elementary
from tape.kernels.jit import kernel
from tape.kernels.vector import lanes, largest, load, load_or, select, splat, store, total


@kernel
def forward(logits: Array, labels: Array, losses: Array, slopes: Array) -> None:
    """Write each row's loss, and its derivative softmax(z) − one_hot(label) into `slopes`."""
    step = lanes(logits)
    for row in range(len(logits)):
        z, slope, label = logits[row], slopes[row], labels[row]
        if label < 0:
            losses[row] = 0
            continue
        tops = splat(z, -np.inf)
        for i in range(0, z.size, step):
            value = load_or(z, i, -np.inf)
            tops = select(value > tops, value, tops)
        top = np.float64(largest(tops) if largest(tops) > -np.inf else 0)
        mass = 0.0
        for i in range(0, z.size, step):
            share = elementary.exp_negative(load_or(z, i, -np.inf) - top)
            store(slope, i, share)
            mass += total(share)
        if mass == 0:  # every logit is −inf, and so every slope is 0
            losses[row] = np.inf
            continue
        for i in range(0, z.size, step):
            store(slope, i, load(slope, i) * (1 / mass))
        slope[label] -= 1
        losses[row] = math.log(mass) + (top - z[label])


@kernel
def backward(slopes: Array, labels: Array, dlosses: Array, dlogits: Array) -> None:
    for row in range(len(slopes)):
        slope, dz = slopes[row], dlogits[row]
        for i in range(0, slope.size, lanes(slope)):
            store(dz, i, dlosses[row] * load(slope, i) if labels[row] >= 0 else splat(dz, 0))
