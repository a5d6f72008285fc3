"""Both losses with a gradient inside them learn."""

import pytest

from examples import penalty_and_maml


def test_the_penalty_holds_the_slope_and_the_critic_finds_the_distance():
    # A critic of slope s has the loss 10(s − 1)² − s, which is least at s = 1.05.
    assert penalty_and_maml.gradient_penalty(steps=150) == pytest.approx((1.05, 1.05), abs=0.1)


def test_maml_fits_a_new_wave_in_one_step():
    before, after = penalty_and_maml.maml(steps=250)
    assert after < 0.2 < 0.45 < before  # without the step, no model does better than 1/2
