"""Fit a line to noisy points: the whole training loop, with nothing else in the way."""

import numpy as np

from tape import Graph, Tensor, losses, optim


def main(steps: int = 100, seed: int = 0) -> tuple[float, float]:
    """Returns the slope and intercept found."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, size=(200, 1))  # 200 examples of one feature
    y = 3 * x - 2 + rng.normal(scale=0.1, size=x.shape)

    slope, intercept = Tensor(0.0), Tensor(0.0)
    sgd = optim.SGD([slope, intercept], lr=0.2)
    for step in range(steps):
        with Graph() as g:  # a new tape; inside `with`, operators record on it
            loss = losses.mse(g, slope * x + intercept, y)
        g.backward(loss)  # fills slope.grad and intercept.grad
        sgd.step()  # moves both against their gradients, and clears these
        if step % 20 == 0:
            print(f"step {step:3}  loss {loss:.4f}")

    print(f"found y = {slope:.2f}x {intercept:+.2f}; the points came from y = 3x -2")
    return slope.item(), intercept.item()


if __name__ == "__main__":
    main()
