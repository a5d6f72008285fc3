"""The figures that the manual gives still hold."""

from tests.checking import held_out


def test_the_right_functions_pass():
    assert [name for name in held_out.RIGHT if not held_out.passes(name)] == []


def test_the_slips_are_caught_placed_and_named_as_often_as_at_the_first_try():
    verdicts = [held_out.verdict(name) for name in held_out.SLIPS]
    caught, placed, named = (sum(bool(one[k]) for one in verdicts) for k in range(3))
    assert (caught, placed) == (23, 20) and named >= 15
