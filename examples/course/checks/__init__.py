"""The exercises' checks, each named after what it checks.

A check tries an answer at several random points, which are the same in every run. It knows the
right result from finite differences, or from the way it built the question. It prints its verdict
and raises nothing, so a notebook runs to its end whether or not its exercises are solved.
"""

# isort: skip_file
from checks.basics import (
    add, descend, div, hypot, looks_right, lookup, matmul, mul, on_paper, running_total, sigmoid,
    softmax, tanh, unbroadcast,
)  # fmt: skip
from checks.closing import (
    accumulate, backward, blend, gated_step, predict, train, train_step,
)  # fmt: skip
from checks.modes import (
    Dual, curvature, hessian_times, jacobian_forward, jacobian_reverse, newton_step, passes,
)  # fmt: skip
from checks.recurrent import (
    clip, cross_entropy, gates, half_life, lstm_cell, next_letter, probabilities, rnn_step,
    through_time,
)  # fmt: skip
from checks.transforms import (
    Tracer, batch_rules, checkpoint, choosing, compile_slope, noisy_stretch, prune, run,
    run_in_stretches,
)  # fmt: skip
from checks.verdicts import slopes

__all__ = [
    "Dual", "Tracer", "accumulate", "add", "backward", "batch_rules", "blend", "checkpoint",
    "choosing", "clip", "compile_slope", "cross_entropy", "curvature", "descend", "div",
    "gated_step", "gates", "half_life", "hessian_times", "hypot", "jacobian_forward",
    "jacobian_reverse", "looks_right", "lookup", "lstm_cell", "matmul", "mul", "newton_step",
    "next_letter", "noisy_stretch", "on_paper", "passes", "predict", "probabilities", "prune",
    "rnn_step", "run", "run_in_stretches", "running_total", "sigmoid", "slopes", "softmax", "tanh",
    "through_time", "train", "train_step", "unbroadcast",
]  # fmt: skip
