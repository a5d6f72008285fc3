"""Stand-ins for the parts that you have not written yet, so that every notebook runs.

They ask the library for the answer, so there is no backward pass to copy here.
"""

import numpy as np
from mini import Value, split

import tape


def _op(function, takes_ids=False):
    """An op of the small engine, from a function of the library's tensors. Ids come last."""

    def op(notes, *args):
        values, ids = (args[:-1], args[-1:]) if takes_ids else (args, ())
        for x in values:
            if not hasattr(x, "grad"):
                raise TypeError(f"an op takes Values, and got a plain {type(x).__name__}")

        def on(g):
            tensors = [tape.Tensor(x.data, dtype=float) for x in values]
            return tensors, function(g, *tensors, *ids)

        def backward(dy):
            with tape.Graph() as g:
                tensors, result = on(g)
            g.backward(result, dy)
            for x, tensor in zip(values, tensors, strict=True):
                x.grad += tensor.grad

        with tape.Graph(record=False) as g:
            y = Value(on(g)[1].data[()])  # [()] makes a number of an array with no axes
        notes.append((y, backward))
        return y

    return op


tanh = _op(tape.ops.tanh)
add = _op(tape.ops.add)
mul = _op(tape.ops.mul)
matmul = _op(tape.ops.matmul)
lookup = _op(tape.ops.lookup, takes_ids=True)
sigmoid = _op(tape.ops.sigmoid)
rnn_step = _op(lambda g, h, W, x: g.tanh(h @ W + x))
cross_entropy = _op(
    lambda g, scores, targets: g.mean(g.softmax_cross_entropy(scores, targets)), takes_ids=True
)


def unbroadcast(dy, shape):
    x = tape.Tensor(np.zeros(shape))
    x.accumulate(dy, broadcast=True)
    return x.grad


def clip(gradient, limit):
    x = tape.Tensor(gradient)
    x.grad = np.array(gradient)
    tape.optim.clip_grad_norm([x], limit)
    return x.grad


@_op
def _lstm_states(g, z, c):
    f, i, o, u = g.split(z, 4, axis=1)
    c = g.sigmoid(f) * c + g.sigmoid(i) * g.tanh(u)
    return g.concat([g.sigmoid(o) * g.tanh(c), c], axis=1)


def lstm_cell(notes, z, c):
    return split(notes, _lstm_states(notes, z, c), 2)


def probabilities(scores, temperature):
    return tape.Graph(record=False).softmax(scores / temperature).data


class Dual:
    """Only the two operations that the notebook on forward mode gives you."""

    def __init__(self, data, tangent=0.0):
        self.data, self.tangent = data, tangent

    def __add__(self, other):
        other = other if isinstance(other, Dual) else Dual(other)
        return Dual(self.data + other.data, self.tangent + other.tangent)

    def __mul__(self, other):
        other = other if isinstance(other, Dual) else Dual(other)
        return Dual(self.data * other.data, self.tangent * other.data + self.data * other.tangent)

    __radd__, __rmul__ = __add__, __mul__


def checkpoint(notes, f, x):
    """The right result and gradients, but no memory is saved."""
    return f(notes, x)


def run_in_stretches(notes, step, h, xs, length):
    """The right result and gradients, but no memory is saved."""
    for x in xs:
        h = step(notes, h, x)
    return h
