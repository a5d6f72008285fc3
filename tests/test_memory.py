import gc
import json
import subprocess
import sys
import threading
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tape import Graph, Tensor, nn, optim
from tape.kernels import workspace
from tape.memory import memory_report


class MLP(nn.Module):
    def __init__(self, *sizes):
        self.layers = [nn.Linear(a, b, rng=0) for a, b in pairwise(sizes)]

    def forward(self, g, x):
        for layer in self.layers:
            x = g.relu(layer(g, x))
        return x


MODELS = {
    "lstm": (lambda: nn.LSTM(64, 128, 2, rng=0), (50, 64, 64)),
    "mlp": (lambda: MLP(256, 512, 512, 10), (1024, 256)),
    "elementwise": (lambda: nn.ElementwiseMultiplication(1000, "tanh"), (1000, 1000)),
    "cell": (lambda: nn.Recurrent(nn.GRUCell(16, 64, rng=0)), (20, 32, 16)),
}


def train(name):
    """Three steps of a plain training loop, with everything that it needs made anew."""
    make, shape = MODELS[name]
    model = make()
    adam, x = optim.Adam(model), np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(3):
        g = Graph()
        y = model(g, x)
        g.backward(g.mean(y[0] if isinstance(y, tuple) else y))
        del y
        adam.step()


def traced_peak(run):
    run()  # compiling is not part of the peak
    gc.collect()
    workspace.release()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def report(module, *inputs, **options):
    return memory_report(module, *inputs, show=False, **options)


@pytest.mark.parametrize("name", MODELS)
def test_the_training_total_is_within_15_percent_of_a_training_loops_peak(name):
    make, shape = MODELS[name]
    peak = traced_peak(lambda: train(name))
    assert report(make(), shape).training.total == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize("name", ["lstm", "mlp", "elementwise"])
def test_the_inference_total_is_within_15_percent_of_the_peak(name):
    make, shape = MODELS[name]

    def infer():
        model, x = make(), np.ones(shape, np.float32)
        for _ in range(2):
            model(Graph(record=False), x)

    assert report(make(), shape).inference.total == pytest.approx(traced_peak(infer), rel=0.15)


RESIDENT = """
import json, re, sys
import numpy as np
from tape import Graph, nn, optim
from tape.memory import memory_report

def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def train(shape):
    model, x = nn.LSTM(64, 128, rng=0), np.ones(shape, np.float32)
    adam = optim.Adam(model)
    for _ in range(2):
        g = Graph()
        g.backward(g.mean(model(g, x)[0]))
        adam.step()

train((10, 8, 64))
before = status("VmRSS")
train((50, 256, 64))
grown = status("VmHWM") - before
report = memory_report(nn.LSTM(64, 128), (50, None, 64), batch_size=256, show=False)
json.dump([grown, report.training.total], sys.stdout)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_total_is_what_the_operating_system_sees():
    """The report reads Python's allocator, and would miss a kernel that went around it."""
    root = Path(__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", RESIDENT], cwd=root, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    grown, total = json.loads(done.stdout)
    assert total == pytest.approx(grown, rel=0.15)


def test_each_layer_has_the_bytes_worked_out_by_hand():
    found = report(MLP(10, 20, 5), (8, 10))
    rows = found.training_layers
    assert rows["(input)"].activations == 4 * 80
    assert rows["layers.0 (Linear)"][:5] == (880, 880, 1760, 640, 640)
    assert rows["layers.1 (Linear)"][:5] == (420, 420, 840, 160, 160)
    assert rows["MLP"][:5] == (0, 0, 0, 800, 800)  # its own two relus
    assert found.training.total == sum(row.total for row in rows.values())
    assert found.inference_layers["layers.0 (Linear)"][:5] == (880, 0, 0, 640, 0)


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        (None, 0),
        ("sgd", 0),
        ("AdamW", 2),
        (optim.Adagrad, 1),
        (lambda module: optim.SGD(module, lr=0.1, momentum=0.9), 1),
    ],
)
def test_the_optimizers_state_counts(optimizer, copies):
    found = report(nn.Linear(9, 10), (4, 9), optimizer=optimizer, dtype=np.float64)
    assert (found.training.parameters, found.training.optimizer_state) == (800, 800 * copies)


def test_tied_frozen_and_sparse_weights_count_for_what_they_hold():
    class Tied(nn.Module):
        def __init__(self, **options):
            self.embed, self.out = nn.Embedding(100, 10, **options), nn.Linear(10, 100)
            self.out.weight = self.embed.weight
            self.out.bias.requires_grad = False

        def forward(self, g, ids):
            return self.out(g, self.embed(g, ids))

    assert report(Tied(), (7, 3)).training[:2] == (4400, 4000)
    assert report(nn.Embedding(1000, 10, sparse=True), np.arange(5)).training[:2] == (40000, 0)


def test_a_module_with_nothing_to_train_has_a_report():
    layer = nn.Linear(3, 2, bias=False)
    layer.weight.requires_grad = False
    assert report(layer, (3,)).training[:3] == (24, 0, 0)


def test_a_batch_that_cannot_fit_is_scaled_up_from_small_ones():
    def total(batch):
        found = report(MLP(256, 1024, 10), (None, 256), batch_size=batch)
        assert "scaled up" in found.title
        return found.training.total

    exact = report(MLP(256, 1024, 10), (4096, 256)).training.total
    assert total(4096) == pytest.approx(exact, rel=0.05)
    assert total(4096 * 10**6) == pytest.approx(exact * 10**6, rel=0.15)


def test_the_report_changes_nothing():
    outside = Tensor([2.0], dtype=np.float64)

    class Counting(nn.Module):
        def __init__(self):
            self.layer, self.calls, self.lock = nn.Linear(3, 2, rng=0), 0, threading.Lock()

        def forward(self, g, x):
            self.calls += 1
            return self.layer(g, x) * outside

    model = Counting()
    before, adam = model.state_dict(), optim.Adam(model)
    model.layer.bias.grad = [1, 2]
    g = Graph()
    loss = g.sum(model.layer(g, np.ones(3)))
    found = report(model, (5, 3), optimizer=adam, dtype=np.float64)
    assert found.training.optimizer_state == 2 * 8 * 8
    np.testing.assert_equal(model.state_dict(), before)
    assert model.layer.weight.dtype == np.float32 and model.calls == 0
    assert not adam.state_dict()["steps"].any() and not tracemalloc.is_tracing()
    assert outside.requires_grad and not outside.grad.any()
    g.backward(loss)
    assert model.layer.bias.grad.tolist() == [2, 3]


def test_it_prints_both_tables(capsys):
    found = memory_report(MLP(100, 300, 5), (8, 100))
    text = capsys.readouterr().out
    assert text == f"{found}\n" and text.startswith("MLP on (8, 100), float32, Adam")
    assert text.count("layers.0 (Linear)") == 2 and "121.2 kB" in text and "242.4 kB" in text


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "give the input's shape"),
        ([(None, 3)], {}, "batch_size"),
        ([(4, 3)], {"batch_size": 4}, "batch_size"),
        ([(-4, 3)], {}, "each size must be at least 1"),
        ([(4, 5)], {}, r"x has shape \(4, 5\)"),
        ([(4, 3)], {"optimizer": "adan"}, "one of adadelta, .*not 'adan'"),
        ([(4, 3)], {"dtype": np.float16}, "float32 or float64"),
    ],
)
def test_a_mistake_is_named(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        report(nn.Linear(3, 2), *inputs, **options)
    assert not tracemalloc.is_tracing()
