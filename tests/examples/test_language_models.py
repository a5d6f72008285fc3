import numpy as np
import pytest

from examples import architectures, word_lm
from tape import Graph


def test_the_word_model_learns_that_the_verb_agrees_with_the_first_noun():
    choices = 12 * 2 * 12 * 4  # in seven words; a model that misses the agreement has twice as many
    assert word_lm.main() < (1.5 * choices) ** (1 / 7)


def test_dropconnect_leaves_the_dropped_weights_without_a_gradient():
    rng = np.random.default_rng(0)
    model, g = word_lm.WordModel(5, 16, 0.5, rng), Graph(rng=rng)
    g.backward(g.sum(model(g, np.ones((6, 16), int), None)[0]))
    assert 0.4 < np.mean(model.lstm.weight_hh_l0.grad == 0) < 0.6
    assert model.read_out.weight is model.embedding.weight


@pytest.mark.parametrize("kind", architectures.MIXERS)
def test_each_architecture_learns(kind):
    assert architectures.main(kinds=[kind], steps=150)[kind] < 0.45


@pytest.mark.parametrize("kind", architectures.MIXERS)
def test_a_character_at_a_time_gives_the_logits_of_the_whole(kind):
    model, g = architectures.Model(kind, 5, 8, np.random.default_rng(0)), Graph(record=False)
    ids, state = np.arange(12).reshape(6, 2) % 5, None
    for step, expected in zip(ids, model(g, ids)[0].data, strict=True):
        logits, state = model(g, step[None], state)
        np.testing.assert_allclose(logits.data[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("main", "options"),
    [(word_lm.main, {"epochs": 1}), (architectures.main, {"steps": 2, "kinds": ["mingru"]})],
)
def test_a_file_is_read_and_one_too_short_is_refused(main, options, tmp_path):
    path = tmp_path / "text"
    path.write_text("déjà vu\n" * 120, "utf-8")
    main(path, **options)
    path.write_text("too short")
    with pytest.raises(SystemExit, match="needs at least"):
        main(path, **options)
