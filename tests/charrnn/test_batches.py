import numpy as np
import pytest

from tape.charrnn.data.batches import Passages
from tape.charrnn.data.symbols import Symbols

SYMBOLS = Symbols("abcdefg", (), (), "g")


def spelled(step, B, T):
    (batch,) = Passages(np.arange(7), SYMBOLS).training(step, B, T, 0, None, slice(B))
    return [["".join(SYMBOLS.texts[i] for i in lane) for lane in part.T] for part in batch[:2]]


def test_windows_follow_one_another_and_go_round():
    assert spelled(0, 1, 3) == spelled(2, 1, 3) == [["abc"], ["bcd"]]
    assert spelled(1, 1, 3) == [["def"], ["efg"]]


def test_lanes_share_the_text_evenly():
    assert spelled(0, 2, 2) == [["ab", "de"], ["bc", "ef"]]
    assert spelled(1, 2, 2) == [["cd", "fa"], ["de", "gb"]]


def scored(length, most=None):
    """The places of the inputs and targets that count. The start stands at -1."""
    batches = Passages(np.arange(length) + 7, SYMBOLS).scoring(most)
    pairs = [np.stack([x[counted], y[counted]]) - 7 for x, y, counted, *_ in batches]
    return np.concatenate(pairs, axis=1)


@pytest.mark.parametrize("length", [1, 2, 50, 127, 128, 129, 4095, 4096, 4097, 100_003])
def test_each_character_is_scored_once_after_the_one_before_it(length):
    inputs, targets = scored(length)
    assert sorted(targets) == list(range(length))
    assert (inputs == targets - 1).all()


def test_a_limit_bounds_the_cost_and_still_spans_the_text():
    _, targets = scored(3_000_000, most=10_000)
    assert 9_000 < len(targets) < 10_200 and targets.max() > 2_900_000
