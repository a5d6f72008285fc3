"""CTC's two recursions, an example at a time, on logarithms in float64.

The states of a target are its labels with a blank before, between and after them. In one step a
path stays in its state, moves to the next, or skips a blank that lies between two different labels.
"""

import numpy as np

from tape.kernels import Array, elementary
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import Vector, by_dtype, lanes, load, select, store, store_first


@inlined
def _arrivals(stay: Vector, move: Vector, skip: Vector, may_skip: Vector) -> Vector:
    """The logarithm of the summed probabilities of the three moves."""
    skip = select(may_skip > 0, skip, -np.inf)
    top = select(stay > move, stay, move)
    top = select(skip > top, skip, select(top == -np.inf, 0, top))
    mass = elementary.exp_negative(stay - top) + elementary.exp_negative(move - top)
    return top + elementary.log(mass + elementary.exp_negative(skip - top))


@kernel
def forward(
    log_probs: Array, states: Array, input_lengths: Array, target_lengths: Array,
    work: Array, losses: Array, slopes: Array, first: int, last: int,
) -> None:  # fmt: skip
    """Write the losses of examples `first` to `last`, and add their derivatives to `slopes`.

    `work` is (T + 3, states + 4), with state s in column s + 2. `alphas[t]` sums the paths of t
    steps that end in each state, and `beta` the ways to finish from it.
    """
    skips, beta, alphas, step = work[0], work[1], work[2:], lanes(work)
    tiny = by_dtype(slopes, 1e-30, 1e-290)  # a smaller slope would make denormals
    for b in range(first, last):
        T, S, labels = input_lengths[b], 2 * target_lengths[b] + 1, states[b]
        for s in range(S + 4):
            skips[s] = 4 <= s < S + 2 and labels[s - 2] != labels[s - 4]
            alphas[0, s] = 0 if s == 2 else -np.inf
            beta[s] = 0 if s == S + 1 else -np.inf

        for t in range(T):
            old, new, emitted = alphas[t], alphas[t + 1], log_probs[t, b]
            new[0] = new[1] = -np.inf
            for s in range(S):
                new[s + 2] = emitted[labels[s]]
            for i in range(2, S + 2, step):
                come = _arrivals(load(old, i), load(old, i - 1), load(old, i - 2), load(skips, i))
                store(new, i, come + load(new, i))
        total = np.logaddexp(alphas[T, S], alphas[T, S + 1])
        losses[b] = 0 - total
        if total == -np.inf:
            continue

        for t in range(T - 1, -1, -1):
            shares, emitted, slope = alphas[t + 1], log_probs[t, b], slopes[t, b]
            for i in range(2, S + 2, step):
                may_skip = load(skips, i + 2)
                rest = _arrivals(load(beta, i), load(beta, i + 1), load(beta, i + 2), may_skip)
                store_first(beta, i, rest, S + 2 - i)
                share = elementary.exp_negative(load(shares, i) + rest - total)
                store(shares, i, select(share < tiny, 0, share))
            for s in range(S):
                slope[labels[s]] -= shares[s + 2]
                beta[s + 2] += emitted[labels[s]]
