"""The Lyapunov exponents of an RNN, before and after it learns to add up its input.

An exponent says how fast a small change of the state grows or dies, per step, along one direction.
To hold a sum, the network needs one direction in which a change neither grows nor dies. So training
moves exactly one exponent to 0, and the others stay below it.

`vmap` of `jacobian` gives the Jacobian of every step at once. A QR decomposition after each keeps
their product from collapsing onto one direction (Benettin et al. 1980).

    python examples/lyapunov.py
"""

import numpy as np
from numpy.typing import NDArray

import tape
from tape import Graph, Tensor, losses, nn, optim

H = 16


def exponents(cell: nn.RNNCell, xs: NDArray[np.float32]) -> NDArray[np.float64]:
    """Largest first, in nats per step, while the cell reads `xs` of shape (T, inputs)."""

    def step(g: Graph, h: Tensor, x: Tensor) -> Tensor:
        return cell(g, x, h)[0]

    states = nn.Recurrent(cell)(Graph(record=False), xs)[0].data
    jacobians = tape.vmap(tape.jacobian(step))(states[:-1], xs[1:])  # (T − 1, H, H)
    axes, growth = np.eye(states.shape[1]), np.zeros(states.shape[1])
    for jacobian in jacobians:
        axes, stretch = np.linalg.qr(jacobian @ axes)
        growth += np.log(np.abs(stretch.diagonal()))
    return np.sort(growth / len(jacobians))[::-1]


def train(cell: nn.RNNCell, steps: int, rng: np.random.Generator) -> float:
    """Teach it to give the sum of its input so far. Returns the last loss."""
    rnn, read_out = nn.Recurrent(tape.compile(cell)), nn.Linear(H, 1, rng=rng)
    adam = optim.Adam([cell, read_out], lr=0.003)
    for _ in range(steps):
        g, xs = Graph(), rng.uniform(-0.2, 0.2, (50, 16, 1)).astype(np.float32)
        loss = losses.mse(g, read_out(g, rnn(g, xs)[0]), xs.cumsum(0))
        g.backward(loss)
        adam.step()
    return loss.item()


def main() -> None:
    rng = np.random.default_rng(0)
    cell, xs = nn.RNNCell(1, H, rng=rng), rng.uniform(-0.02, 0.02, (2000, 1)).astype(np.float32)
    print("The six largest exponents before training:", exponents(cell, xs)[:6].round(2))
    print(f"The mean squared error after training: {train(cell, 1500, rng):.4f}")
    print("The six largest exponents after training: ", exponents(cell, xs)[:6].round(2))


if __name__ == "__main__":
    main()
