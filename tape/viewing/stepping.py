"""The backward pass, one closure at a time."""

from collections.abc import Iterator

from numpy.typing import ArrayLike

from tape.core import Entry, Tape, Tensor, gradients, long_sums, replay, validation
from tape.viewing.debugging import CheckedClosure
from tape.viewing.labels import waiting_products


def backward_steps(
    tape: Tape, output: Tensor | None = None, grad: ArrayLike | None = None
) -> Iterator[Entry]:
    """`backward` as a loop, which yields each entry just after its closure has run.

    Entries that no gradient reaches are passed over. This is the graph's one backward pass: if
    the loop stops early, gradients stay partial until the same iterator is run to its end.

    >>> x = Tensor(3.0)
    >>> with Graph() as g:
    ...     y = x * x + x
    >>> [(entry.name, float(x.grad)) for entry in g.backward_steps(y)]
    [('add', 1.0), ('mul', 7.0)]
    """
    output, seed = validation.starting_point(tape, output, grad)  # refuse now, on the caller's line
    validation.require_unchanged(tape)
    return _steps(tape, output, seed.copy())


def _steps(tape: Tape, output: Tensor, seed: ArrayLike) -> Iterator[Entry]:
    # The lock is never held across a yield: the caller may wait for another thread, or never
    # come back. So an optimizer may have run by the next step.
    gradients.exclusive(tape.start_backward)(output, seed)
    entries = long_sums.last_to_first(list(tape))
    while True:
        with gradients.lock:
            entry = next((e for e in entries if any(y.has_grad for y in e.outputs)), None)
            if entry is None:
                return gradients.settle_all()
            if isinstance(entry.backward, CheckedClosure):  # which can show the op's line
                entry.backward.require_unwritten({})
            validation.require_unchanged(tape)
            replay(entry.outputs, entry.backward)
            for x in filter(waiting_products, entry.inputs):  # the caller may write to a factor
                _ = x.grad
        yield entry
