"""Two losses that have a gradient inside them, and so train by second derivatives.

A gradient penalty (Gulrajani et al. 2017) holds a critic's slope near 1. The gap that the critic
then opens between two clouds of points is about the distance between them.

MAML (Finn et al. 2017) learns weights from which one step of gradient descent fits a new wave.
"""

import numpy as np

from tape import Graph, Tensor, grad, losses, nn, optim, value_and_grad

SHIFT = np.array([0.6, 0.8])  # from one cloud to the other: a distance of 1


class MLP(nn.Module):
    def __init__(self, inputs: int, H: int, rng: np.random.Generator) -> None:
        self.hidden = [nn.Linear(inputs, H, rng=rng), nn.Linear(H, H, rng=rng)]
        self.output = nn.Linear(H, 1, rng=rng)

    def forward(self, g: Graph, x: Tensor | np.ndarray) -> Tensor:
        for layer in self.hidden:
            x = g.tanh(layer(g, x))
        return self.output(g, x)


def gradient_penalty(steps: int = 200, seed: int = 0) -> tuple[float, float]:
    """Returns the critic's estimate of the distance, and its mean slope."""
    rng = np.random.default_rng(seed)
    critic = MLP(2, 16, rng)
    adam = optim.Adam(critic, lr=0.01)

    def gap_and_slopes(g: Graph, B: int) -> tuple[Tensor, Tensor]:
        fake, real = rng.normal(size=(B, 2)), rng.normal(size=(B, 2)) + SHIFT
        between = fake + rng.random((B, 1)) * (real - fake)
        # Each score depends on its own point alone, so the sum's gradient holds every slope.
        dx = grad(lambda g, x: critic(g, x).sum())(g, between.astype(np.float32))
        return (critic(g, real) - critic(g, fake)).mean(), g.sqrt((dx**2).sum(axis=-1))

    for _ in range(steps):
        with Graph() as g:
            gap, slopes = gap_and_slopes(g, 128)
            loss = 10 * ((slopes - 1) ** 2).mean() - gap
        g.backward(loss)
        adam.step()

    with Graph(record=False) as g:
        gap, slopes = gap_and_slopes(g, 10_000)
    return gap.item(), float(slopes.data.mean())


def maml(steps: int = 500, inner_lr: float = 0.1, seed: int = 0) -> tuple[float, float]:
    """Returns the squared error on new waves, before and after one step on 20 of their points."""
    rng = np.random.default_rng(seed)
    model = MLP(1, 32, rng)
    adam = optim.Adam(model, lr=0.01)
    schedule = optim.LinearSchedule(adam, steps)

    def error(g: Graph, weights: dict[str, Tensor], phase: float) -> Tensor:
        x = rng.uniform(-np.pi, np.pi, (20, 1))
        return losses.mse(g, model.with_parameters(weights)(g, x), np.sin(x + phase))

    def before_and_after(g: Graph) -> tuple[Tensor, Tensor]:
        weights, phase = model.named_parameters(), rng.uniform(0, 2 * np.pi)
        before, slopes = value_and_grad(error)(g, weights, phase)
        adapted = {name: w - inner_lr * slopes[name] for name, w in weights.items()}
        return before, error(g, adapted, phase)  # on fresh points of the same wave

    for _ in range(steps):
        with Graph() as g:
            _, after = before_and_after(g)
        g.backward(after)
        adam.step()
        schedule.step()

    with Graph(record=False) as g:
        before, after = np.mean([[y.item() for y in before_and_after(g)] for _ in range(100)], 0)
    return float(before), float(after)


if __name__ == "__main__":
    distance, slope = gradient_penalty()
    print(f"The clouds are 1 apart. The critic says {distance:.2f}, with a slope of {slope:.2f}.")
    before, after = maml()
    print(f"On a new wave, one step takes the squared error from {before:.3f} to {after:.3f}.")
