"""Items of over 2,000 characters, which are read in pieces."""

import signal
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tape import charrnn
from tape.charrnn.data.batches import Listed
from tape.charrnn.data.items import Layout, as_items
from tape.charrnn.data.symbols import Symbols
from tape.charrnn.data.text import as_text
from tape.charrnn.network import CELLS
from tape.charrnn.training.trainer import Trainer
from tests.charrnn.test_lists import by_hand

TINY = {"lines": True, "hidden": 8, "quiet": True}


def noise(*lengths):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(list("abcd"), length)) for length in lengths]


def listed(texts):
    items = as_items(as_text("\n".join(texts)), Layout(True))
    return Listed(items, Symbols(items.vocabulary, (), (), "\n"))


def test_an_epoch_predicts_each_symbol_once_from_the_one_before():
    texts = noise(2001, 63, 64, 5, 3000, 127)
    data, seen = listed(texts), Counter()
    for step in range((data.length - 1) // data.mean_item):
        for batch in data.training(step, 3, 0, 0, np.random.default_rng(0), slice(3)):
            assert len(batch.inputs) <= 64
            pairs = zip(batch.inputs[batch.counted], batch.targets[batch.counted], strict=True)
            seen.update("\nabcd"[a] + "\nabcd"[b] for a, b in pairs)
    whole = "\n" + "\n".join(texts * 3) + "\n"
    assert seen == Counter(whole[i : i + 2] for i in range(len(whole) - 1))


@pytest.mark.parametrize("cell", ["lstm", "mingru", "slstm"])
def test_training_carries_the_state_through_an_item_and_no_further(cell):
    """With weights that stand still, one lane's losses are those of each item read whole."""
    texts, lengths = noise(2047, 127, 63), {32, 2, 1}  # in pieces of 64, with the item's end
    still = {"lr": 1e-20, "dropout": 0, "val_fraction": 0, "batch_size": 1}
    model = charrnn.train("\n".join(texts), cell=cell, layers=2, steps=35, **still, **TINY)
    order = np.random.default_rng([0, 0, 1]).permutation(3)
    pieces = [-by_hand(model, texts[i]).reshape(-1, 64).mean(1) for i in order]
    assert set(map(len, pieces)) == lengths
    losses = [entry["loss"] for entry in model.history]
    np.testing.assert_allclose(losses, np.concatenate(pieces), rtol=1e-5)


@pytest.mark.parametrize("cell", CELLS)
def test_long_items_score_as_if_read_whole(cell):
    texts = noise(2100, 3, 2001, 2047, 1500)
    model = charrnn.train("\n".join(texts), cell=cell, steps=3, val_fraction=0, **TINY)
    scores = [one["loss"] for one in model.score("\n".join(texts), each=True)]
    np.testing.assert_allclose(scores, [-by_hand(model, one).mean() for one in texts], rtol=1e-5)


def test_memory_does_not_grow_with_an_item():
    def peak(length):
        text = as_text("\n".join(noise(length, 9, 9)))
        tracemalloc.start()
        options = {"hidden": 64, "batch_size": 8, "steps": 3, "val_fraction": 0}
        assert charrnn.train(text, **TINY | options).score(text).characters == length + 21
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2500)  # loads the kernels
    assert peak(100_000) < peak(2500) + 2e6  # the states of one item read whole take 25e6 each


def test_a_validation_reads_a_bounded_share_of_long_items():
    data = listed(noise(100_000, 100_000, 50))
    assert 4000 <= sum(batch.counted.sum() for batch in data.scoring(20_000)) <= 20_000


def test_an_item_of_100_000_characters_trains_and_resumes_to_the_same_bytes(run, monkeypatch):
    def step(trainer, signals):
        if trainer.progress.step == 6:
            signal.raise_signal(signal.SIGINT)
        return real(trainer, signals)

    rows = "".join(f"{one},{len(one) % 2}\n" for one in noise(100_000, 2500, *range(5, 25)))
    Path("t.csv").write_text("text,kind\n" + rows)
    line = "train t.csv --column text --label-column kind --hidden 8 --steps 12 --dropout 0.2"
    real = Trainer.step
    assert run(f"{line} --out whole").status == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        assert run(f"{line} --out parts").status == 130
    assert run("train t.csv --out parts --resume --quiet").status == 0
    assert Path("whole").read_bytes() == Path("parts").read_bytes()


def test_a_sample_may_be_as_long_as_the_longest_item():
    model = charrnn.train("\n".join(noise(2500, 9)), steps=1, **TINY)
    model.network.read_out.bias.data[model.vocabulary.index("\n")] = -100
    assert len(model.sample()) == 2500
