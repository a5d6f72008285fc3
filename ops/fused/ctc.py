"""Connectionist temporal classification (Graves et al. 2006): a sum over a target's alignments."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array, threads
from tape.kernels.ctc import forward
from tape.ops import checks
from tape.ops.arithmetic import add, sub
from tape.ops.indexing import index
from tape.ops.looping import accumulated
from tape.ops.reductions import logsumexp
from tape.ops.selection import where
from tape.ops.shape import reshape
from tape.tracing.shapes import smaller


@op
def ctc(
    g: Tape, log_probs: Operand, targets: ArrayLike, input_lengths: ArrayLike,
    target_lengths: ArrayLike, blank: int = 0, zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    """−ln Σ exp(a path's summed log_probs), over the paths that spell each example's target.

    A path spells what is left once repeats are merged and blanks dropped. log_probs is (T, B, K),
    or (T, K) for one example, and targets are padded (B, L) or concatenated. An entry's slope is
    minus the share of the paths through it. If all paths have −inf, it is inf, with no slope.
    `zero_infinity` makes that 0, also for a target with no path, which is otherwise an error.

    >>> halves = np.log(np.full((2, 2), 0.5))  # of four paths, 01, 10 and 11 spell 1
    >>> round(np.exp(-Graph().ctc(halves, [1], 2, 1).item()).item(), 4)
    0.75
    """
    (x,) = g.operands(log_probs)
    lenient = checks.flag("ctc", "zero_infinity", zero_infinity)
    checked = _checked(x.shape, targets, input_lengths, target_lengths, blank, lenient)
    y = (_fused if tracing.runs_kernels(x.array) else _composed)(g, x, *checked)
    return where(g, y.array == np.inf, 0, y) if lenient else y


def _fused(g: Tape, x: Tensor, states: Array, steps: Array, sizes: Array) -> Tensor:
    T, (B, S), K = len(x), states.shape, x.shape[-1]
    data = x.array.ravel().reshape(T, B, K)
    y, slopes = tracing.empty((B,), data), np.zeros_like(data)

    def part(first: int, last: int) -> tracing.Launch:
        written = tracing.zeros((T + 3, S + 4), data), y, slopes
        return (data, states, steps, sizes, *written, first, last), written

    tracing.launch_parts(forward, part, B, 4 * T * B * S * threads.PER_ENTRY, data)

    def backward(dy: Array) -> None:
        x.accumulate((slopes * dy.reshape(B, 1)).reshape(x.shape), fresh=True)

    return g.record("ctc", y.reshape(x.shape[1:-1]), (x,), backward)


def _composed(g: Tape, x: Tensor, states: Array, steps: Array, sizes: Array) -> Tensor:
    """The twin, which has higher derivatives. `kernels/ctc.py` explains the states and moves."""
    (B, S), T, batch = states.shape, x.shape[0], x.shape[1:-1]
    x = reshape(g, x, (T, B, x.shape[-1]))
    places, moves = tracing.arange(S), np.arange(3)[:, None]
    sources = np.maximum(places - moves, 0)  # (3, S)
    allowed = (places >= moves) & ((moves < 2) | (states[:, sources] != states[:, None]))
    live = tracing.arange(T)[:, None, None] < steps[:, None]
    emitted = where(g, live, index(g, x, np.s_[:, tracing.arange(B)[:, None], states]), 0)
    (first,) = g.operands(np.where(places == 0, tracing.full((1, B, 1), 0, x.dtype), -np.inf))

    def extended(alpha: Tensor, step: Tensor, is_live: Array) -> Tensor:
        arrivals = where(g, allowed, index(g, alpha, np.s_[..., sources]), -np.inf)
        return where(g, is_live, add(g, logsumexp(g, arrivals, -2), step), alpha)

    alpha = index(g, accumulated(g, extended, first, emitted, live), np.s_[-1:])
    to_go = 2 * sizes[:, None] - places
    total = logsumexp(g, where(g, (to_go == 0) | (to_go == 1), alpha, -np.inf), (0, 2))
    return reshape(g, sub(g, 0, total), batch)


def _checked(
    shape: tuple[int, ...],
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int,
    lenient: bool,
) -> tuple[Array, Array, Array]:
    """Each example's states (B, S), number of steps and number of labels.

    If `lenient`, a target may be too long for its steps.
    """
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(
            f"ctc: log_probs has shape {shape}, but it must be (time, batch, classes) or "
            "(time, classes), and not empty"
        )
    T, B, K = shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]
    if (blank := checks.whole_number("ctc", "blank", blank, least=0)) >= K:
        raise ValueError(f"ctc: blank must be one of the classes 0 to {K - 1}, not {blank}")
    labels = checks.integers("ctc", "label", targets)
    steps = checks.integers("ctc", "input length", input_lengths)
    sizes = checks.integers("ctc", "target length", target_lengths)
    for name, lengths in ("input_lengths", steps), ("target_lengths", sizes):
        if lengths.ndim > 1 or lengths.size != B:
            raise ValueError(
                f"ctc: {name} has shape {lengths.shape}, but log_probs of shape {shape}, time "
                f"first, needs {(B,)}"
            )
    if labels.ndim == 0 or labels.shape[:-1] not in ((), (B,)):
        raise ValueError(
            f"ctc: the targets have shape {labels.shape}, but they must be padded, "
            f"({B}, longest), or concatenated along one axis"
        )
    labels = labels.reshape(1, labels.size) if len(shape) == 2 else labels
    steps, sizes = steps.ravel(), sizes.ravel()
    room = labels.shape[-1]
    places = tracing.arange(longest := tracing.at_most(sizes.max(), smaller(room, T)))
    if is_concatenated := labels.ndim == 1:
        starts = np.cumsum(sizes) - sizes
        labels = tracing.take_rows(labels, np.clip(starts[:, None] + places, 0, room - 1))
    labels = np.where(places < sizes[:, None], labels[:, :longest], blank)
    tracing.check(
        partial(_require, T, K, blank, room, is_concatenated, lenient), labels, steps, sizes
    )
    if lenient:  # a target that has been cut to T labels must not come to fit
        steps = np.where(sizes > steps, 0, steps)

    blanks = tracing.full((B, longest + 1), blank)
    pairs = np.stack([blanks, np.concatenate([labels, blanks[:, :1]], 1)], 2)
    states = pairs.reshape(B, -1)[:, :-1]
    # A compiled function may check after the kernel has run, which must stay within its arrays.
    return np.clip(states, 0, K - 1), np.clip(steps, 0, T), np.clip(sizes, 0, longest)


def _require(
    T: int, K: int, blank: int, room: int, is_concatenated: bool, lenient: bool,
    labels: Array, steps: Array, sizes: Array,
) -> None:  # fmt: skip
    def refuse(wrong: Array, message: str, *values: Array, error: type = ValueError) -> None:
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0])
            raise error(f"ctc: example {at[0]} " + message.format(*[x[at] for x in values]))

    refuse((steps < 0) | (steps > T), f"has the input length {{}}, not one from 0 to {T}", steps)
    refuse(
        (sizes < 0) | (sizes > room), f"has the target length {{}}, not one from 0 to {room}", sizes
    )
    if is_concatenated and sizes.sum() != room:
        raise ValueError(
            f"ctc: the target lengths add up to {sizes.sum()}, but the concatenated targets "
            f"hold {room} labels"
        )
    real = np.arange(labels.shape[1]) < sizes[:, None]
    outside = f"has the label {{}}, which is out of range: it must be from 0 to {K - 1}"
    refuse((labels < 0) | (labels >= K), outside, labels, error=IndexError)
    has_blank = f"has the blank, {blank}, in its target. Check its target length, or set blank="
    refuse(real & (labels == blank), has_blank)
    needed = sizes + (real[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
    too_short = (
        "cannot be aligned: its input length is {}, but its target of length {} needs at least {} "
        "steps: one for each label, and one between equal neighbours. Drop it, downsample less, "
        "or pass zero_infinity=True"
    )
    if not lenient:
        refuse(needed > steps, too_short, steps, sizes, needed)
