"""One declaration gives an option's keyword, its flag, its help and its range."""

from typing import Annotated

import numpy as np
import pytest

from tape import charrnn
from tape.charrnn.options import Option, checks_options, flag, options_of


@checks_options
def draw(
    plain: int = 0,
    top_p: Annotated[float | None, Option("a share", 0, 1, "(]")] = None,
    count: Annotated[int, Option("how many")] = 1,
    mode: Annotated[str, Option("which way", choices=("up", "down"))] = "up",
):
    return plain, top_p, count, mode


def test_possible_values_and_other_parameters_pass_as_they_are():
    assert draw(-1, 1, np.int64(3), "down") == (-1, 1, 3, "down")
    assert draw(top_p=None) == (0, None, 1, "up")


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"top_p": 0}, ValueError, "--top-p must be a number above 0 and at most 1, not 0"),
        ({"count": 0}, ValueError, "--count must be a whole number of 1 or more, not 0"),
        ({"count": None}, TypeError, "whole number, not None"),
        ({"count": True}, TypeError, "whole number, not True"),
        ({"mode": ["up"]}, ValueError, "--mode must be one of up, down"),
    ],
)
def test_an_impossible_value_is_named_by_its_flag(keywords, error, message):
    with pytest.raises(error, match=message):
        draw(**keywords)


@pytest.mark.parametrize(
    ("command", "owner"),
    [
        ("train", charrnn.train),
        ("train", charrnn.Settings),
        ("sample", charrnn.Model.streams),
        ("score", charrnn.Model.score),
    ],
)
def test_each_declared_keyword_is_a_flag_with_its_help(run, monkeypatch, command, owner):
    monkeypatch.setenv("COLUMNS", "1000")
    shown, options = run(f"{command} --help").out, options_of(owner)
    assert len(options) > 5
    for name, option in options.items():
        assert f"  {flag(name)} " in shown and option.help in shown
