"""`ctc_decode` against the enumeration of all paths."""

import collections
import itertools

import numpy as np
import pytest

from tape import Tensor, losses


def spelled(path, blank):
    return tuple(k for k, _ in itertools.groupby(path) if k != blank)


def pruned(probs, blank, beam):
    """Every path is listed, and those that do not spell one of the best prefixes are dropped."""
    paths, best = {(): 1.0}, [()]
    for step in probs:
        paths = {(*path, k): p * q for path, p in paths.items() for k, q in enumerate(step)}
        totals = collections.Counter()
        for path, p in paths.items():
            totals[spelled(path, blank)] += p
        best = [labels for labels, _ in totals.most_common(beam)]
        paths = {path: p for path, p in paths.items() if spelled(path, blank) in best}
    return list(best[0])


@pytest.mark.parametrize("blank", [0, 2])
@pytest.mark.parametrize("beam", [1, 2, 3, 5, 10**9])
def test_it_finds_what_enumeration_finds(beam, blank):
    rng = np.random.default_rng(0)
    probs, lengths = rng.dirichlet([2] * 3, (6, 40)), rng.integers(7, size=40)
    probs[2, ::3, 1] = 0
    examples = [probs[:n, b] for b, n in enumerate(lengths)]
    greedy = [list(spelled(x.argmax(1), blank)) for x in examples]
    expected = greedy if beam == 1 else [pruned(x, blank, beam) for x in examples]
    assert (expected == greedy) == (beam == 1)
    with np.errstate(divide="ignore"):
        log_probs = np.where((np.arange(6)[:, None] < lengths)[..., None], np.log(probs), np.nan)
    assert losses.ctc_decode(Tensor(log_probs), lengths, blank=blank, beam=beam) == expected
    assert losses.ctc_decode(log_probs[: lengths[0], 0], blank=blank, beam=beam) == expected[0]


def test_a_long_input_does_not_underflow():
    path = np.random.default_rng(0).integers(4, size=1500)
    log_probs = np.float32(np.where(np.eye(4)[path], -100, -120))
    assert losses.ctc_decode(log_probs, beam=4) == list(spelled(path, 0))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros(3), {}, "log_probs has shape"),
        (np.zeros((2, 3)), {"blank": 3}, "blank must be one of"),
        (np.zeros((2, 3)), {"beam": 0}, "beam"),
        (np.zeros((2, 1, 3)), {"input_lengths": [2, 2]}, r"input_lengths has shape \(2,\)"),
        (np.zeros((2, 1, 3)), {"input_lengths": [3]}, "lengths must be from 0 to"),
        ([[0, 0], [0, np.nan]], {}, "example 0 has no best path: step 1 scores nan"),
    ],
)
def test_a_mistake_is_named(x, options, message):
    with pytest.raises(ValueError, match=f"ctc_decode: {message}"):
        losses.ctc_decode(x, **options)
