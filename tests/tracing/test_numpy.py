"""NumPy code gives on traced arrays what it gives on plain ones, and has the right derivative."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor

X = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4))
V = np.random.default_rng(1).normal(size=(3, 4))
IDS = np.array([2, 0, 2])


def slices_write_through(x):
    y = x.copy()
    top, rest = y[0], y[1:]
    top *= 2
    rest += top
    y[:, ::2] -= x[:, 1::2]
    y[IDS] += 1
    return y * rest.sum() + top


def other_writes(x):
    y, z = np.zeros_like(x), (x * 2).reshape(4, 3)
    z += 1
    np.add.at(y, IDS, x)
    np.multiply(y, x, out=y, where=x > 0.3)
    y[x > 0.7] = 0
    y[1] = x[0, 0]
    np.put_along_axis(y, IDS[:, None], x[:, :1], 1)
    return y + z.T


def numbers_are_not_changed_in_place(x):
    first = total = x.sum()
    total += 1
    return first * total


def slices_may_overlap(x):
    y = x * 1
    y[1:] = y[:-1]
    y[:, 1:] += y[:, :-1]
    return y


UFUNCS = "negative positive reciprocal square sqrt cbrt abs exp exp2 expm1 log log2 log10 log1p"
UFUNCS += " sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh sign floor rint"
BINARY = "add subtract multiply divide maximum minimum hypot logaddexp arctan2 remainder copysign"
CODE = [
    *[f"np.{name}(x)" for name in UFUNCS.split()],
    *[f"np.{name}(x - 0.5, 0.45 - x[0])" for name in BINARY.split()],
    *"""
    x ** x[0] + 2 ** x + x ** 2 + np.arccosh(x + 1)
    x.astype(np.float64) * (x > 0.5) + (~(x > 0.2) | (x < 0.4)).astype(int)
    np.where(x > 0.5, x, 0) + np.clip(x, 0.3, 0.6) + x.clip(max=0.5) + np.round(x, 1)
    x.sum(0) + x.mean(1, keepdims=True) + x.var(ddof=1) + x.std(0) + np.add.reduce(x)
    x.max(1) + x.min() + x.argmax(1) + x.argmin() + np.linalg.norm(x, axis=1) + x.prod(1)
    x.cumsum(1) + np.cumsum(x)[5] + (x > 0.8).any(0) + (x > 0.2).all() + np.count_nonzero(x > 0.5)
    x @ x.T + x[0] @ x.T + x @ x[1] + x[0] @ x[1]
    x[None] @ np.stack([x.T, -x.T])
    np.dot(x, x.T) + np.vdot(x, x) + np.inner(x, x) + np.tensordot(x, x, (1, 1)) + x.dot(2)[:, :3]
    np.outer(x[0], x[1]) + np.trace(x) + np.diag(x[0]) + np.diag(x).sum()
    np.einsum("ij,kj,k->ik", x, x, x[:, 0]) + np.einsum("ii", x[:, :3])
    np.einsum("...j,...j->...", x[None], x[:, None])
    np.concatenate([x, V], 1) + np.hstack([x, x]) + np.vstack([x, x]).reshape(3, -1)
    np.moveaxis(x.reshape(2, 3, 2), 0, -1).swapaxes(0, 1).flatten()
    np.expand_dims(x, 1).squeeze() + np.broadcast_to(x[0], (3, 4)) + np.atleast_2d(x[1])
    np.split(x, 2, 1)[1] * np.array_split(x, [1, 3], axis=1)[1]
    np.flip(x, 1) + np.roll(x, 1, 0) + np.tril(x) + np.tile(x[0], (3, 1)) + np.sort(x)
    np.pad(x, 1, constant_values=2) + np.pad(x, 1, "reflect") + x[:1, :3].repeat(2, 1)
    x[IDS] + x[IDS, IDS][:, None] + x[:, IDS].sum() + x[..., ::-1] + x.take(IDS, 0)
    np.take_along_axis(x, x.argmax(1)[:, None], 1) + np.full_like(x, x[0, 0]) + np.ones_like(x)
    np.tanh(x.reshape(2, 1, 3, 2) * x.reshape(2, 3, 2, 1)[..., :1, :].transpose(0, 2, 1, 3))
    slices_write_through(x)
    other_writes(x)
    numbers_are_not_changed_in_place(x)
    slices_may_overlap(x)
    """.strip().split("\n    "),
]


def on_arrays(code):
    return lambda x: eval(code, globals(), {"x": x})


@pytest.mark.parametrize("code", CODE)
def test_it_compiles(code):
    @tape.op
    def op(g, x):
        (x,) = g.operands(x)
        return g.record("op", on_arrays(code)(x.data), (), None)

    compiled = tape.compile(op, backward=False)
    for x in (X, X[::-1].copy()):
        assert_allclose(compiled(Tensor(x)).data, on_arrays(code)(x), rtol=1e-12, atol=1e-14)
    assert "plain tape" not in str(compiled)


@pytest.mark.parametrize("code", CODE)
def test_it_can_be_differentiated_inside_a_closure(code):
    function = on_arrays(code)
    weights = np.random.default_rng(2).normal(size=np.shape(function(X)))

    def op(g, x, t):
        """Its closure gives t the weighted sum of the code's result."""
        x, t = g.operands(x, t)
        return g.record("op", t.data.copy(), (x, t), lambda dy: t.accumulate(total(x.data) * dy))

    def total(x):
        return (function(x) * weights).sum()

    x, g = Tensor(X), Graph()
    found = tape.grad(op, 1)(g, x, np.float64(0))
    assert found.item() == pytest.approx(total(X))
    g.backward(g.add(found, g.sum(g.mul(x, 0))))
    slope = (total(X + 1e-7 * V) - total(X - 1e-7 * V)) / 2e-7
    assert np.vdot(x.grad, V) == pytest.approx(slope, rel=1e-5, abs=1e-6)
