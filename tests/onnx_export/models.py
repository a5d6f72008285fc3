"""Running the model `m.onnx` in onnxruntime, and holding it to the plain tape."""

import inspect

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn
from tests.ops.table import leaves

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def arrays(tree):
    return [
        np.asarray(x.data if isinstance(x, Tensor) else x) for x in leaves(tree) if x is not None
    ]


def loaded():
    """The model as a function of its inputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession("m.onnx", options, ["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, arrays(inputs), strict=True)))


def run(*inputs):
    return loaded()(*inputs)


def count(model, kind):
    return sum(node.op_type == kind for node in model.graph.node)


def on_the_tape(fn, inputs):
    with Graph(record=False) as g, np.errstate(all="ignore"):
        return arrays(fn(g, *inputs))


def assert_same(found, expected, tolerance=1e-5):
    for y, wanted in zip(found, expected, strict=True):
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(y, wanted, rtol=tolerance, atol=tolerance)


def exported(fn, examples, axes):
    """The model as a function. `axes` has a letter for each dynamic axis, as in "TB. B"."""
    named = {
        f"x{i}": {at: letter for at, letter in enumerate(word) if letter != "."}
        for i, word in enumerate(axes.split())
    }
    tape.onnx.export(fn, *examples, path="m.onnx", input_names=[*named], dynamic_axes=named)
    onnx.checker.check_model("m.onnx", full_check=True)
    return loaded()


def follows(fn, inputs, axes, example=(5, 3), sizes=((1, 1), (2, 4), (7, 1), (1, 2), (3, 3))):
    """Export on `inputs(*example)`, and run on the inputs of other sizes."""
    model = exported(fn, inputs(*example), axes)
    for one in sizes:
        assert_same(model(*inputs(*one)), on_the_tape(fn, inputs(*one)))
    return onnx.load("m.onnx")


LAYERS = [name for name in nn.__all__ if name not in ("init", "Module", "Recurrent", "Sequential")]
CELLS = [name for name in LAYERS if name.endswith("Cell")]
SIZES = {"Embedding": (7, 4), "Conv1d": (4, 6, 2), "MultiheadAttention": (4, 2)}


def built(name, **options):
    """A layer for 4 features, unless `SIZES` has it. No weight is as simple as it starts."""
    parameters = inspect.signature(getattr(nn, name)).parameters.values()
    sizes = SIZES.get(name, (4, 6)[: sum(p.default is p.empty for p in parameters)])
    layer = getattr(nn, name)(*sizes, **options)
    for seed, weight in enumerate(layer.parameters()):
        weight.data[...] = floats(*weight.shape, seed=seed) / 2
    return layer
