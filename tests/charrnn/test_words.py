"""Whole words as symbols; and beam search, odds, unknown characters and exports on a text."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tape
from tape import Graph, charrnn
from tape.charrnn.data.symbols import Symbols, commonest_words, is_letter
from tape.charrnn.data.text import as_text

TEXT = " ".join(np.random.default_rng(0).choice(["the", "then", "they", "thy", "eye"], 1500))


@pytest.fixture(scope="module")
def model():
    return charrnn.train(TEXT, words=3, hidden=24, steps=150, quiet=True)


def log_odds(model, symbols):
    ids, g = [model.symbols.index(one) for one in [model.start, *symbols]], Graph(record=False)
    logits, _ = model.network(g, np.array(ids[:-1])[:, None], model.network.zero_state(1))
    return g.log_softmax(logits).data[np.arange(len(symbols)), 0, ids[1:]].sum()


@pytest.mark.parametrize("seed", range(20))
def test_any_text_comes_back_the_same(seed, monkeypatch):
    monkeypatch.setattr("tape.charrnn.data.text.PIECE", 7)
    bits = ["ab", "a", "हिंदी", "日本", "1", " ", "  ", "\n", "\t", "🙂", "'", "_", "Ab", "x" * 50]
    text = as_text("".join(np.random.default_rng(seed).choice(bits, 300)))
    words = commonest_words(text, 5)
    symbols = Symbols(text.vocabulary, words, (), " ")
    spelled = [symbols.texts[i] for i in symbols.encode(text)]
    runs = ["".join(run) for _, run in itertools.groupby(str(text), is_letter)]
    assert spelled == [one for run in runs for one in ([run] if run in words else run)]
    assert "".join(spelled) == str(text) and len(spelled) < len(text)


def test_the_loss_is_per_character(model):
    words = model.symbols[len(model.vocabulary) :]
    assert len(words) == 3 and model.score("they eye thy ").characters == 13
    pieces = [
        one for run in ["they", "eye", "thy"] for one in [*([run] if run in words else run), " "]
    ]
    assert model.score("they eye thy ").loss == pytest.approx(-log_odds(model, pieces) / 13, 1e-5)
    assert model.info()["val_loss"] == pytest.approx(np.log(5) / 4.4, abs=0.02)


def test_a_prime_may_end_in_the_middle_of_a_word(model):
    written = [model.sample("eye th", 3, temperature=1, seed=seed) for seed in range(200)]
    assert {len(one) for one in written} == {9}
    counts = Counter(one.split()[1] for one in written)
    assert all(30 < counts[word] < 70 for word in ("the", "then", "they", "thy"))
    odds = model.probabilities("eye the")
    assert sum(odds.values()) == pytest.approx(1)
    assert [odds[key] for key in " ny"] == pytest.approx([1 / 3] * 3, abs=0.08)
    assert model.sample("eye", stop="y", seed=0).count("y") == 2


def test_probabilities_are_the_networks(trained):
    model = charrnn.load(trained)
    odds = model.probabilities("hello wor")
    assert list(odds) == model.symbols and max(odds, key=odds.get) == "l"
    expected = log_odds(model, "hello word") - log_odds(model, "hello wor")
    assert np.log(odds["d"]) == pytest.approx(expected, abs=1e-4)


def test_a_beam_of_one_is_greedy_and_a_wide_one_is_exact(model):
    plain = charrnn.train(TEXT, hidden=16, steps=30, quiet=True)
    assert plain.sample("the ", 12, beam=1) == plain.sample("the ", 12, temperature=0)
    every = map("".join, itertools.product(plain.vocabulary, repeat=3))
    assert plain.sample("t", 3, beam=40) == "t" + max(every, key=lambda s: log_odds(plain, "t" + s))
    assert len(model.sample("ey", 9, beam=4)) == 11
    assert model.sample("ey", beam=4, stop=" ") == "eye "


def test_unknown_characters_are_an_error_that_names_the_cure(run, refused, trained):
    Path("odd.txt").write_text("heQllo QZworld\n")
    Path("even.txt").write_text("hello world\n")
    assert "--unknown skip" in refused(f"score {trained} odd.txt")
    assert "--unknown skip" in refused(f"sample {trained} --prime Q")
    for more in "", "--each":
        result = run(f"score {trained} odd.txt --unknown skip {more}")
        assert result.err == "tape: skipped 3 unknown characters in odd.txt\n"
        assert (
            result.out.replace("Q", "").replace("Z", "")
            == run(f"score {trained} even.txt {more}").out
        )
    result = run(
        f"sample {trained} --prime helQ --unknown skip --length 2 --temperature 0 --count 2"
    )
    assert result.out.split() == ["hello"] * 2 and result.err.count("skipped 1 unknown") == 1


def test_the_best_weights_alone_sample_score_and_start_a_run(run, refused, trained):
    assert run(f"export {trained} best.safetensors").status == 0
    assert all(name.startswith("best.") for name in tape.load("best.safetensors"))
    for line in "sample {} --seed 3", "score {} words.txt":
        assert run(line.format("best.safetensors")).out == run(line.format(trained)).out
    assert run("train words.txt --init-from best.safetensors --out m --steps 2").status == 0
    assert "use --init-from" in refused("train words.txt --out best.safetensors --resume")
    assert "--force" in refused(f"export {trained} best.safetensors")
    assert ".onnx or .html" in refused(f"export {trained} best.txt")


@pytest.mark.parametrize("cell", ["lstm", "mingru", "slstm"])
def test_onnx_takes_any_length_and_batch_carries_its_state_and_names_its_symbols(cell, tmp_path):
    pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    model = charrnn.train(TEXT, words=2, cell=cell, layers=2, hidden=8, steps=5, quiet=True)
    model.export(tmp_path / "m.onnx")
    session = runtime.InferenceSession(str(tmp_path / "m.onnx"))
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    parts, batch, width = session.get_inputs()[1].shape
    assert batch == "batch"
    for primes in ["ht "], ["ht ", "tt ", "hh "]:
        ids = np.array([[*map(facts["symbols"].index, facts["start"] + one)] for one in primes]).T
        state = np.zeros((parts, len(primes), width), np.float32)
        for steps in ids[:-1], ids[-1:]:
            logits, state = session.run(["logits", "next_state"], {"ids": steps, "state": state})
        for prime, odds in zip(primes, Graph().softmax(logits[-1]).data, strict=True):
            found = dict(zip(facts["symbols"], odds, strict=True))
            assert found == pytest.approx(model.probabilities(prime), abs=1e-5)
