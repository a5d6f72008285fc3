import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tape import Graph, charrnn, nn, optim
from tape.charrnn.network import CELLS, Network, Shape
from tape.charrnn.settings import OPTIMIZERS, choose
from tape.charrnn.training import memory


def classes(table):
    return {getattr(entry.build, "func", entry.build).__name__ for entry in table.values()}


def test_every_cell_and_optimizer_is_on_offer():
    cells = {name for name in nn.__all__ if name.endswith("Cell")}
    assert {name.removesuffix("Cell") + "Cell" for name in classes(CELLS)} == cells | {"MinGRUCell"}
    exported = [getattr(optim, name) for name in optim.__all__]
    methods = {c for c in exported if isinstance(c, type) and issubclass(c, optim.Optimizer)}
    assert classes(OPTIMIZERS) == {c.__name__ for c in methods - {optim.Optimizer}}


@pytest.mark.parametrize("cell", CELLS)
def test_a_network_has_the_size_foretold_and_carries_its_whole_state(cell):
    shape = Shape(cell, layers=3, hidden=7, embedding=5, vocabulary=11)
    network = Network(shape, np.random.default_rng(0))
    assert shape.weight_count() == sum(p.data.size for p in network.parameters())
    ids, g = np.random.default_rng(1).integers(11, size=(6, 2)), Graph(record=False)
    whole, _ = network(g, ids, network.zero_state(2))
    _, state = network(g, ids[:4], network.zero_state(2))
    np.testing.assert_allclose(network(g, ids[4:], state)[0].data, whole.data[4:], atol=1e-6)


def test_defaults_grow_with_the_text():
    names, play, library = (choose({}, n) for n in (10_000, 1_115_394, 100_000_000))
    assert names.hidden < play.hidden < library.hidden <= 512
    assert names.dropout > play.dropout >= library.dropout == 0
    assert names.steps < play.steps < library.steps < 25_000
    assert play.steps * play.batch_size * play.seq_length <= 2000 * 32 * 50
    assert (play.layers, play.hidden) == (1, 256)


def test_soap_is_the_default_only_where_it_pays():
    assert choose({}, 1_000_000).optimizer == choose({"cell": "gru"}, 10**8).optimizer == "soap"
    assert choose({}, 100_000).optimizer == "adamw"
    for given in {"batch_size": 1}, {"hidden": 2048}, {"cell": "mlstm"}, {"optimizer": "adamw"}:
        assert choose(given, 1_000_000).optimizer == "adamw"


def test_epochs_count_passes_over_the_training_text():
    given = {"epochs": 2.5, "batch_size": 10, "seq_length": 10, "val_fraction": 0.5}
    assert choose(given, 2002).steps == 25


@pytest.mark.parametrize(
    "options",
    [
        "--hidden 0", "--layers -1", "--steps 0", "--lr 0", "--lr nan", "--lr inf", "--dropout 1",
        "--val-fraction 1", "--val-fraction -0.1", "--seed -1", "--epochs 0", "--epochs inf",
        "--threads 0", "--threads 2000", "--save-every 0", "--sample-every 0", "--cell gpt",
        "--optimizer lion", "--hidden many", "--steps 1 --epochs 1", "--extend-vocab",
        "--bytes --encoding latin-1", "--plot curves.doc", "--hidden " + "9" * 400, "--nonsense",
    ],
    ids=lambda options: options[:25],
)  # fmt: skip
def test_an_impossible_option_is_named_and_nothing_is_written(refused, folder, options):
    assert options.split()[0] in refused(f"train words.txt --out m {options}")
    assert [path.name for path in folder.iterdir()] == ["words.txt"]


@pytest.mark.parametrize("option", ["--hidden", "--embedding", "--batch-size", "--seq-length"])
def test_settings_that_cannot_fit_in_memory_are_refused_with_the_figure(refused, option):
    assert " GB of memory, and there are " in refused(f"train words.txt --out m {option} {10**12}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_what_the_process_already_holds_counts_against_a_cap(refused, monkeypatch):
    import resource

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (mapped + 10**7, -1))
    assert " GB of memory, and there are " in refused("train words.txt --out m")


def test_validating_many_kinds_of_character_stays_within_the_estimate(trained):
    """`trained` has loaded the kernels, which is slow under `tracemalloc`."""
    text = "".join(map(chr, range(0x30000, 0x30000 + 20_000))) * 2
    options = {"hidden": 4, "batch_size": 1, "seq_length": 4, "steps": 1, "val_fraction": 0.9}
    tracemalloc.start()
    with mock.patch("tape.charrnn.training.trainer.MOST_VALIDATED", 1):  # the run-up alone
        model = charrnn.train(text, quiet=True, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < memory.training_bytes(model.settings, 20_000) + 100e6
