"""The batching rules on their own, against a loop of NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tape
from tape import Graph, Tensor

B = 5


def random_index(rng, shape):
    """The parts of an index, each with whether it is a batch of arrays."""
    parts, axis, wide = [], 0, tuple(rng.integers(1, 4, rng.integers(3)))
    has_dots = False
    while axis < len(shape) and rng.random() < 0.9:
        kind = rng.choice(["slice", "int", "new", "dots", "ids", "batch", "batch", "mask"])
        if kind == "new":
            parts.append((None, False))
        elif kind == "dots":
            if not has_dots:  # the rest must then reach the last axis
                parts.append((..., False))
                axis, has_dots = rng.integers(axis, len(shape) + 1), True
        else:
            own = wide[rng.integers(len(wide) + 1) :]
            size, axis = shape[axis], axis + 1
            part = {
                "slice": slice(None, None, -1),
                "int": int(rng.integers(-size, size)),
                "ids": rng.integers(-size, size, own),
                "batch": rng.integers(-size, size, (B, *own)),
                "mask": np.arange(size) == rng.integers(size),
            }[kind]
            parts.append((part, kind == "batch"))
    return parts + [(slice(None), False)] * (len(shape) - axis) * has_dots


@pytest.mark.parametrize("seed", range(12))
def test_any_index_picks_and_writes_as_in_a_loop(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        shape = tuple(rng.integers(2, 5, rng.integers(1, 5)))
        parts, axis = random_index(rng, shape), rng.choice([0, None])
        ids = [part for part, is_batch in parts if is_batch]
        x = rng.normal(size=shape if axis is None else (B, *shape))

        def example(g, x, scale, *ids, parts=parts):
            rest = iter(ids)
            key = tuple(next(rest) if is_batch else part for part, is_batch in parts)
            picked = g.index(x, key) * scale
            return picked, g.sin(g.put(x, key, g.cos(picked)))

        def loop(g, x, scales, *ids, axis=axis):
            rows = [
                example(g, x if axis is None else x[i], scales[i], *[one[i] for one in ids])
                for i in range(B)
            ]
            return [g.stack(ys) for ys in zip(*rows, strict=True)]

        found, scales = [], rng.normal(size=B)
        for fn in loop, tape.vmap(example, (axis, *[0] * (1 + len(ids)))):
            with Graph() as g:
                ys = fn(g, leaf := Tensor(x), scales, *ids)
                g.backward(g.sum(g.sin(ys[0])) + g.sum(ys[1]))
            found.append([ys[0].data, ys[1].data, leaf.grad])
        for one, other in zip(*found, strict=True):
            assert one.shape == other.shape, parts
            assert_allclose(one, other, atol=1e-12, err_msg=str(parts))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a @ b,
        lambda a, b: a[0] @ b[1],
        lambda a, b: a[0, 0] @ b,
        lambda a, b: a[0] @ b[:, :, :1],
        lambda a, b: np.concatenate([a, b], -1).cumsum(1).argmax(2),
        lambda a, b: np.where(a > 0, b[0], 2).max((0, 2)),
        lambda a, b: np.sort(a + b, 1).astype(np.float32),
        lambda a, b: np.einsum("ijk,ikj->j", a, b),
        lambda a, b: np.linalg.solve(a, b) + np.linalg.qr(a)[1],  # which are called for each
        lambda a, b: np.median(a * b, axis=1),
    ],
)
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_numpy_on_mapped_arrays(function, axes):
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=(B,) * (axis == 0) + (2, 3, 3)) for axis in axes]
    loop = [
        function(*[x if axis is None else x[i] for x, axis in zip(xs, axes, strict=True)])
        for i in range(B)
    ]
    found = tape.vmap(lambda g, a, b: function(a, b), axes)(*xs)
    assert_array_equal((found.dtype, found.shape[1:] == loop[0].shape), (loop[0].dtype, True))
    assert_allclose(found, loop, rtol=1e-10)
