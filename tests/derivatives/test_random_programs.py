"""Transforms that are nested around random programs, against loops on the plain tape."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor
from tests.programs import Program

pytestmark = pytest.mark.parametrize("seed", range(12))


def batch_for(program, seed):
    """Which inputs are mapped, each example's inputs, and the batch."""
    rng, count = np.random.default_rng(seed), len(program.inputs)
    axes = [rng.choice([0, None]) for _ in range(count)]
    axes[rng.integers(count)] = 0
    examples = [
        [program.arrays(seed=0 if axis is None else i)[at] for at, axis in enumerate(axes)]
        for i in range(3)
    ]
    columns = zip(zip(*examples, strict=True), axes, strict=True)
    return axes, examples, [xs[0] if axis is None else np.stack(xs) for xs, axis in columns]


def test_derivatives_of_a_batch_and_batches_of_derivatives(seed):
    program = Program(seed)
    (axes, examples, batch), vs = batch_for(program, seed), program.arrays(seed=9)

    def forward(g, *xs):
        return tape.jvp(program, xs, vs, g=g)[1]

    def second(g, *xs):
        return tape.grad(forward)(g, *xs)

    for fn in forward, second:
        expected = [fn(Graph(training=False), *xs).data for xs in examples]
        for _ in range(5):  # the last calls are compiled
            assert_allclose(tape.vmap(fn, axes)(*batch), expected, rtol=1e-7, atol=1e-9)
    slopes = np.stack([tape.grad(program)(*xs) for xs in examples])
    found = tape.jacobian(tape.vmap(program, axes))(Graph(training=False), *batch).data
    assert_allclose(found if axes[0] is None else found.sum(1), slopes, rtol=1e-7, atol=1e-9)


def test_a_batch_of_batches_whose_axes_cross(seed):
    program = Program(seed)
    axes, examples, batch = batch_for(program, seed)
    others = [0 if axis is None else None for axis in axes]
    scales = np.array([1, 0.9])

    def scaled(g, scale, *xs):
        return program(
            g, *[x if at is None else g.mul(x, scale) for x, at in zip(xs, others, strict=True)]
        )

    found = []
    for is_mapped in False, True:
        with Graph(training=False) as g:
            xs = [Tensor(x) for x in batch]
            if is_mapped:
                inner = tape.vmap(scaled, (None, *axes))
                ys = tape.vmap(inner, (0, *[None] * len(axes)))(g, scales, *xs)
            else:
                rows = [
                    [x if at is None else x[i] for x, at in zip(xs, axes, strict=True)]
                    for i in range(len(examples))
                ]
                ys = g.stack(
                    [g.stack([scaled(g, scale, *row) for row in rows]) for scale in scales]
                )
            g.backward(g.sum(g.sin(ys)))
        found.append([ys.data, *[x.grad for x in xs]])
    for one, other in zip(*found, strict=True):
        assert_allclose(one, other, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("lazy", [False, True])
def test_checkpoints_around_the_whole_and_around_each_step(seed, lazy):
    class Saving(Program):
        @tape.checkpoint
        def run_step(self, g, step, arguments):
            return super().run_step(g, step, arguments)

    found = []
    for program in Program(seed), tape.checkpoint(Saving(seed)):
        g = Graph(rng=np.random.default_rng(0), lazy=lazy)
        xs = [Tensor(x) for x in Program(seed).arrays()]
        g.backward(loss := program(g, *xs))
        found.append([loss.data, *[x.grad for x in xs]])
    for one, other in zip(*found, strict=True):
        assert_allclose(one, other, rtol=1e-10, atol=1e-12)
