"""The engine. Read `engine.py`, which holds `Tensor` and `Tape`; the rest stands beside it.

fields       all that a tensor holds
gradients    how gradients are stored and added to; some shares are `deferred`, as `long_sums` are
operators    a tensor as a Python value
lending      why a write to `.data` is safe, with `writes`, which notices one
views        results that share memory with their inputs, which nobody can tell
stretches    taking entries off a tape, for a checkpoint
validation   what a tape refuses, because the gradient would be wrong
arrays       turning what users pass into float arrays
watching     the `@op` mark, and how tools see ops
stand_ins    tensors of traced arrays, for the transforms
randomness   a tape's generator
collector    keeping Python's cycle collector off a tape
locks        locks that outlive a fork
interrupts   changes that Ctrl-C must not leave half made
"""

from tape.core.engine import Entry, Operand, Tape, Tensor
from tape.core.gradients import replay
from tape.core.watching import Watcher, binary_op, op, unary_op

__all__ = [
    "Entry", "Operand", "Tape", "Tensor", "Watcher", "binary_op", "op", "replay", "unary_op",
]  # fmt: skip
