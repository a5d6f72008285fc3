"""What the exercises check themselves with. It holds no answers."""

import numpy as np

import tape


def expect(what, got, wanted, hint):
    """Say that `got` is right, or raise an AssertionError that shows both values and the hint."""
    if got is None or got is ...:
        raise AssertionError(f"{what} is not there yet. Fill in the cell above, and run it again.")
    got, wanted = np.asarray(got, float), np.asarray(wanted, float)
    if got.shape != wanted.shape:
        raise AssertionError(f"{what} has shape {got.shape}, and needs {wanted.shape}.\n{hint}")
    if not np.allclose(got, wanted, rtol=1e-4, atol=1e-7):
        raise AssertionError(f"{what} is\n{got.round(6)}\nand should be\n{wanted.round(6)}\n{hint}")
    print(f"{what} is right.")


def expect_gradcheck(op, *inputs, hint):
    """Say that the op passes `tape.gradcheck`, or raise an AssertionError with its report."""
    try:
        tape.gradcheck(op, *inputs)
    except tape.GradientError as error:
        raise AssertionError(f"{error}\n\n{hint}") from None
    print(f"The backward of {op.__name__} is right.")


def slopes(f, x, step=1e-6):
    """The gradient of the number f(x) by finite differences: nudge each entry of x in turn."""
    x = np.array(x, float)
    dx = np.zeros_like(x)
    for at in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[at] = step
        dx[at] = (f(x + nudge) - f(x - nudge)) / (2 * step)
    return dx
