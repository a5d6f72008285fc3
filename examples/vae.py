"""A variational autoencoder (Kingma and Welling 2014) learns to draw crosses on a grid.

The encoder maps a picture to a normal distribution over codes, and the decoder maps a code back
to a picture. The loss also pulls that distribution towards N(0, 1), so that after training a code
drawn from N(0, 1) decodes to a new picture.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

import tape
from tape import Graph, Tensor, losses, nn, optim

Pictures = NDArray[np.bool_]
SIDE = 6
# One full row and one full column, flattened: (SIDE², SIDE²)
CROSSES = np.array(
    [(row[:, None] | column).ravel() for row in np.eye(SIDE) > 0 for column in np.eye(SIDE) > 0]
)


class MLP(nn.Module):
    def __init__(self, sizes: list[int], rng: np.random.Generator) -> None:
        self.layers = [nn.Linear(*pair, rng=rng) for pair in itertools.pairwise(sizes)]

    def forward(self, g: Graph, x: Tensor | Pictures) -> Tensor:
        for layer in self.layers[:-1]:
            x = g.relu(layer(g, x))
        return self.layers[-1](g, x)


class VAE(nn.Module):
    def __init__(self, H: int, code_size: int, rng: np.random.Generator) -> None:
        self.encoder = MLP([SIDE**2, H, 2 * code_size], rng)  # a mean and a log-variance
        self.decoder = MLP([code_size, H, H, H, SIDE**2], rng)  # each pixel's logit

    def forward(self, g: Graph, x: Pictures) -> tuple[Tensor, Tensor]:
        """The two parts of the loss, in nats per picture."""
        mean, log_variance = g.split(self.encoder(g, x), 2)
        # The noise is a constant, so the gradient reaches the encoder through the drawn code.
        code = mean + g.exp(log_variance / 2) * g.random_normal(mean.shape)
        logits = self.decoder(g, code)
        error = losses.binary_cross_entropy(g, logits, x, from_logits=True, reduction="batchmean")
        return error, losses.gaussian_kl(g, mean, log_variance)


def main(steps: int = 3000, H: int = 64, code_size: int = 2, seed: int = 0) -> tuple[float, float]:
    """Returns the loss in nats per picture, and the share of new pictures that are crosses."""
    rng = np.random.default_rng(seed)
    model = VAE(H, code_size, rng)
    adam = optim.Adam(model, lr=0.005)
    schedule = optim.LinearSchedule(adam, steps)

    @tape.compile(rng=rng, strict=True)  # a call makes the graph, and runs backward from the loss
    def learn(g: Graph, x: Pictures, pull: float) -> tuple[Tensor, Tensor, Tensor]:
        error, divergence = model(g, x)
        return error + pull * divergence, error, divergence

    for step in range(steps):
        pull = min(1.0, 3 * step / steps)  # start gently, or the decoder learns to ignore the code
        _, error, divergence = learn(rng.choice(CROSSES, 64), pull)
        adam.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step:4}  reconstruction {error:6.3f}  divergence {divergence:.3f}")

    with Graph(record=False, rng=rng) as g:
        loss = sum(model(g, CROSSES.repeat(30, axis=0))).item()
        drawn = model.decoder(g, g.random_normal((500, code_size))).data > 0
    print(f"{loss:.2f} nats per picture; the data's entropy is {np.log(len(CROSSES)):.2f}\n")
    for row in np.where(drawn[:8], "#", ".").reshape(8, SIDE, SIDE).swapaxes(0, 1):
        print("   ".join("".join(pixels) for pixels in row))
    perfect = float((drawn[:, None] == CROSSES).all(axis=-1).any(axis=-1).mean())
    print(f"\n{perfect:.1%} of 500 pictures from random codes are perfect crosses")
    return loss, perfect


if __name__ == "__main__":
    main()
