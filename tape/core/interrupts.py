"""Changes of several parts that Ctrl-C must not leave half made."""

from collections.abc import Callable


def complete(change: Callable[[], object]) -> None:
    """Run `change` to its end, and only then pass on whatever interrupted it.

    It starts again after an interrupt, so repeating any part of it must do no harm. Kernels that
    may run only once go through `kernels.jit.threads.once`.
    """
    try:
        change()
    except KeyboardInterrupt:
        complete(change)
        raise
    except BaseException:  # from another signal's handler; or a true error, which comes again
        change()
        raise
