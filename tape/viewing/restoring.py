"""Running closures for a look, and then putting back all that they changed.

Besides gradients, that is whatever a user's closure keeps. Many work in place on an array saved
by the forward pass (`probabilities[labels] -= 1`), and would be wrong the second time they ran.
"""

import contextlib
from collections.abc import Iterable, Iterator

from tape.core import Entry, Tensor, gradients
from tape.state.snapshot import Snapshot
from tape.viewing.debugging import bare_closure


@contextlib.contextmanager
def restoring(entries: Iterable[Entry]) -> Iterator[Snapshot]:
    """Inside this block their gradients start from nothing. After it, all is as it was."""
    with gradients.lock:
        gradients.settle_all()
        snapshot = Snapshot()
        for entry in entries:
            for thing in (*entry.inputs, *entry.outputs, bare_closure(entry)):
                snapshot.keep(thing)
        try:
            for x in snapshot.kept():
                if isinstance(x, Tensor):
                    gradients.forget(x)
            yield snapshot
        finally:
            gradients.settle_all()
            snapshot.restore()
