"""How far back in time a gradient reaches, in an RNN and in an LSTM, before any training.

The loss reads only the last output, so the gradient of the input at step t has come back through
every later step. Each step of an RNN multiplies it by the weights and by the slope of tanh. Along
an LSTM's cell state it is multiplied only by the forget gate, which a bias can hold open.
"""

import sys

import numpy as np

from tape import Graph, Tensor, nn
from tape.viewing import gradient_norms, plot_gradient_norms


def main(path: str = "vanishing_gradients.png", T: int = 60, seed: int = 0) -> dict[str, float]:
    """Saves the plot, and returns the share of each layer's gradient that reaches step 0."""
    B, features, H = 16, 8, 32
    rng = np.random.default_rng(seed)
    sequence, direction = rng.normal(size=(T, B, features)), rng.normal(size=(B, H))
    layers = {  # in float64, where a tiny gradient does not round to zero
        "RNN": nn.RNN(features, H, rng=rng, dtype=float),
        "LSTM": nn.LSTM(features, H, rng=rng, dtype=float),
        "LSTM, forget bias 3": nn.LSTM(features, H, forget_bias=3, rng=rng, dtype=float),
    }

    inputs, shares = {}, {}
    for name, layer in layers.items():
        x = inputs[name] = Tensor(sequence)
        with Graph() as g:
            y, _ = layer(g, x)
            loss = g.vdot(y[-1], direction)
        g.backward(loss)
        norms = gradient_norms(x)
        shares[name] = float(norms[0] / norms[-1])
        print(f"{name:20} the gradient at step 0 is {shares[name]:.1e} of that at step {T - 1}")

    plot_gradient_norms(inputs, path)
    print(f"the plot is in {path}")
    return shares


if __name__ == "__main__":
    main(*sys.argv[1:2])
