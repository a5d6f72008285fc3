"""Running a layer, ours or PyTorch's, for its values and every gradient under one random dy."""

import warnings

import numpy as np

import tape
from tape import Graph, Tensor


def flatten(value):
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in flatten(part)]
    return [] if value is None else [value]


def nested(function, value):
    if isinstance(value, tuple):
        return tuple(nested(function, part) for part in value)
    return None if value is None else function(value)


def random(shape, dtype=np.float64, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def ours(run, module, *inputs):
    """The outputs of `run(g, *inputs)`, then the inputs' gradients, then the parameters'."""
    module.zero_grad()
    g, tensors = Graph(rng=np.random.default_rng(0)), nested(Tensor, inputs)
    outputs = flatten(run(g, *tensors))
    terms = [g.vdot(y, random(y.shape, y.dtype, seed)) for seed, y in enumerate(outputs)]
    g.backward(g.sum(g.stack(terms)))
    leaves = flatten(tensors) + module.parameters()
    return [y.data for y in outputs] + [leaf.grad.copy() for leaf in leaves]


def theirs(run, module, *inputs):
    """The same list, from PyTorch."""
    import torch

    tensors = nested(lambda x: torch.tensor(x, requires_grad=True), inputs)
    outputs = flatten(run(*tensors))
    values = [y.detach().numpy() for y in outputs]
    dys = [torch.tensor(random(y.shape, y.dtype, seed)) for seed, y in enumerate(values)]
    sum((y * dy).sum() for y, dy in zip(outputs, dys, strict=True)).backward()
    return values + [leaf.grad.numpy() for leaf in [*flatten(tensors), *module.parameters()]]


def assert_agree(found, expected):
    for a, b in zip(found, expected, strict=True):
        tolerance = 2e-5 if a.dtype == np.float32 else 1e-11
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_on_every_graph(run, module, x, *constants):
    """`run(g, x, *constants)` has the plain tape's gradients when it is compiled, and when lazy."""

    def loss(g, x, *constants):
        ys = flatten(run(g, x, *constants))
        return g.sum(g.stack([g.vdot(y, random(y.shape, y.dtype)) for y in ys]))

    results = []
    for g, function in [(Graph(), loss), (Graph(lazy=True), loss), (Graph(), tape.compile(loss))]:
        module.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # as when the compiler falls back to the plain tape
            g.backward(total := function(g, tensor := Tensor(x), *constants))
        results.append([total.data, tensor.grad, *[w.grad.copy() for w in module.parameters()]])
    assert_agree(results[1], results[0])
    assert_agree(results[2], results[0])
