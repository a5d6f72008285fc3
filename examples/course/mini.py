"""The pieces of the small engine that the notebooks give you. You write the rest."""

import numpy as np


class Value:
    def __init__(self, data):
        self.data = data
        self.grad = np.zeros(data.shape) if isinstance(data, np.ndarray) else 0.0


def run_backward(notes, output, dy=1.0):
    output.grad += dy
    for y, backward in reversed(notes):
        backward(y.grad)


def scalar_add(notes, a, b):
    """The first notebook's `add`, which knows nothing of broadcasting."""
    y = Value(a.data + b.data)

    def backward(dy):
        a.grad += dy
        b.grad += dy

    notes.append((y, backward))
    return y


def scalar_mul(notes, a, b):
    """The first notebook's `mul`."""
    y = Value(a.data * b.data)

    def backward(dy):
        a.grad += b.data * dy
        b.grad += a.data * dy

    notes.append((y, backward))
    return y


def mean(notes, x):
    y = Value(x.data.mean())

    def backward(dy):
        x.grad += dy / x.data.size

    notes.append((y, backward))
    return y


def columns(notes, x, start, stop):
    y = Value(x.data[:, start:stop])

    def backward(dy):
        x.grad[:, start:stop] += dy

    notes.append((y, backward))
    return y


def split(notes, x, count):
    """Cut a matrix into `count` blocks of columns, all of one width."""
    width = x.data.shape[1] // count
    return [columns(notes, x, k * width, (k + 1) * width) for k in range(count)]


class Adam:
    """Gradient descent that finds a size of step for each entry (Kingma and Ba, 2015)."""

    def __init__(self, weights, rate):
        self.weights, self.rate, self.steps = list(weights), rate, 0
        self.means = [np.zeros_like(weight.data) for weight in self.weights]
        self.squares = [np.zeros_like(weight.data) for weight in self.weights]

    def step(self):
        """Move each weight, and clear its gradient."""
        self.steps += 1
        for weight, recent, square in zip(self.weights, self.means, self.squares, strict=True):
            recent += 0.1 * (weight.grad - recent)  # an average of the recent gradients
            square += 0.001 * (weight.grad**2 - square)  # and one of their squares
            direction = recent / (1 - 0.9**self.steps)  # both averages started from 0
            size = np.sqrt(square / (1 - 0.999**self.steps))
            weight.data -= self.rate * direction / (size + 1e-8)
            weight.grad = np.zeros_like(weight.data)
