"""Each example, at a small size, learns its task."""

import numpy as np
import pytest

from examples import char_rnn, fit_line, seq2seq, text_classifier, vae
from tape import Graph


def test_the_line_is_found():
    assert fit_line.main() == pytest.approx((3, -2), abs=0.03)


def test_the_char_rnn_recites_its_text():
    assert char_rnn.main(epochs=40) == char_rnn.TEXT


def test_seq2seq_reverses_fresh_strings():
    assert seq2seq.main(steps=150, longest=4, H=32) > 0.8


def test_seq2seq_ignores_padding():
    model, lengths = seq2seq.Seq2Seq(8, np.random.default_rng(0)), np.array([2])
    target, g = np.array([[4], [3], [seq2seq.STOP]]), Graph()
    bare = model(Graph(), np.array([[3], [4]]), lengths, target)
    padded = model(g, np.array([[3], [4], [9], [9]]), lengths, target)
    np.testing.assert_allclose(padded.data, bare.data, atol=1e-6)
    assert [entry.name for entry in g].count("Decoder") == 1  # the whole loop


def test_the_text_classifier_is_right_on_held_out_reviews():
    assert text_classifier.main(steps=150) > 0.95


def test_the_text_classifier_ignores_padding():
    model = text_classifier.Classifier(8, np.random.default_rng(0))
    bare = model(Graph(), text_classifier.encode(["fun"]))
    padded = model(Graph(), text_classifier.encode(["fun", "a much longer review"]))
    np.testing.assert_allclose(padded.data[0], bare.data[0], atol=1e-5)


def test_the_vae_uses_its_code_and_draws_crosses():
    loss, perfect = vae.main(steps=1000)
    ink = vae.CROSSES.mean()
    without_a_code = -(vae.SIDE**2) * (ink * np.log(ink) + (1 - ink) * np.log(1 - ink))
    assert np.log(len(vae.CROSSES)) < loss < without_a_code / 2
    assert perfect > 0.2
