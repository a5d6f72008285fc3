"""`score --adapt`."""

import json
from pathlib import Path

import numpy as np
import pytest

import tape
from tape import charrnn
from tape.charrnn.inference import adapting
from tape.charrnn.network import CELLS

TEXT = "leer a low lap oh\n" * 30  # the characters of `words`, in words that it lacks


@pytest.fixture
def model(trained):
    return charrnn.load(trained)


@pytest.fixture
def losses(monkeypatch):
    """The loss of each symbol of an adapting score, once they are seen to add up to it."""

    def losses(model, text, **options):
        def surprise(*args):
            result = real(*args)
            seen.extend(result[0].data.ravel().tolist())
            return result

        seen, real = [], adapting.surprise
        with monkeypatch.context() as patch:
            patch.setattr(adapting, "surprise", surprise)
            score = model.score(text, adapt=True, **options)
        assert sum(seen) == pytest.approx(score.loss * score.characters, rel=1e-5)
        return seen

    return losses


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("cut", [1, 31, 32, 33, 100, 250])
def test_later_text_cannot_change_an_earlier_score(model, losses, cut, lines):
    first, second = (losses(model, TEXT[:cut] + rest * 90, lines=lines) for rest in "ta")
    assert first[:cut] == pytest.approx(second[:cut], abs=1e-5) and first[cut] != second[cut]
    if TEXT[cut - 1] not in " \n":  # which an item would lose
        assert losses(model, TEXT[:cut], lines=lines)[:cut] == pytest.approx(first[:cut], abs=1e-5)


def test_a_stretch_is_scored_before_it_is_learnt_from(model):
    for length, is_same in (32, True), (64, False):
        plain, adapted = model.score(TEXT[:length]), model.score(TEXT[:length], adapt=True)
        assert (adapted.loss == pytest.approx(plain.loss, rel=1e-5)) == is_same


def test_the_score_is_what_pytorch_makes_of_the_method(model, trained):
    torch = pytest.importorskip("torch")
    V, nn = len(model.vocabulary), torch.nn
    parts = {"embedding": nn.Embedding(V, 32), "layers": nn.ModuleList([nn.LSTM(32, 32)])}
    twin = nn.ModuleDict(parts | {"read_out": nn.Linear(32, V)})
    best = {k[5:]: torch.tensor(v) for k, v in tape.load(trained).items() if k.startswith("best.")}
    twin.load_state_dict(best)
    adam = torch.optim.Adam(twin.parameters(), 0.0007, (0.0, 0.999), 3e-4)
    ids, state, total = torch.tensor([model.vocabulary.index(c) for c in "\n" + TEXT]), None, 0
    for inputs, targets in zip(ids[:-1].split(32), ids[1:].split(32), strict=True):
        h, state = twin.layers[0](twin.embedding(inputs), state)
        loss = nn.functional.cross_entropy(twin.read_out(h), targets, reduction="sum")
        total, state = total + loss.item(), tuple(part.detach() for part in state)
        adam.zero_grad()
        (loss / 32).backward()
        adam.step()
        for name, weight in twin.named_parameters():
            weight.data.lerp_(best[name], 0.003)
    assert model.score(TEXT, adapt=True).loss == pytest.approx(total / len(TEXT), rel=1e-4)


def test_the_model_and_its_file_are_unchanged(run, refused, model, trained):
    Path("new.txt").write_text(TEXT)
    saved, weights = trained.read_bytes(), model.network.state_dict()
    adapted = model.score(TEXT, adapt=True)
    np.testing.assert_equal(model.network.state_dict(), weights)
    assert not any(weight.grad.any() for weight in model.network.parameters())
    assert adapted == model.score(TEXT, adapt=True) and adapted.loss < model.score(TEXT).loss - 0.1
    assert json.loads(run("score --adapt --json", trained, "new.txt").out)["loss"] == adapted.loss
    assert trained.read_bytes() == saved
    assert "needs it" in refused("score --adapt-lr 0.1", trained, "new.txt")
    assert "lower --adapt-lr" in refused("score --adapt --adapt-lr 1e38", trained, "new.txt")


@pytest.mark.parametrize("kind", ["text", "list"])
@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_adapts_with_words_and_labels(cell, kind, words):
    def table(text):
        rows = (f"{line},{len(line) % 2}\n" for line in text.splitlines())
        return "text,kind\n" + "".join(rows) if layout else text

    layout = {"column": "text", "label_column": "kind"} if kind == "list" else {}
    model = charrnn.train(table(words), cell=cell, hidden=8, steps=9, words=3, quiet=True, **layout)
    text = table(TEXT + "hello tape reel " * 9)
    plain = model.score(text, **layout)
    still = model.score(text, adapt=True, adapt_lr=0, **layout)
    assert (still.loss, still.characters) == (pytest.approx(plain.loss, rel=1e-5), plain.characters)
    assert model.score(text, adapt=True, **layout).loss < plain.loss - 0.005
