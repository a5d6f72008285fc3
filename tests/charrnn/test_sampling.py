import numpy as np
import pytest

from tape.charrnn.inference.writing import Picker

ODDS = np.array([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, ODDS),
        ({"temperature": 0.5}, ODDS**2),
        ({"temperature": 1e300}, [1, 1, 1, 1]),
        ({"temperature": 1e-6}, [0, 1, 0, 0]),
        ({"temperature": 0, "top_p": 0.9}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"temperature": 1, "top_k": 99}, ODDS),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.5, 0.15, 0.25]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.8}, [0, 0.25, 0, 0.0625]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 0.5, 0, 0.25]),
    ],
)
def test_draws_follow_the_distribution_worked_by_hand(options, expected):
    pick, logits = Picker(4, np.random.default_rng(0), **options), np.log(ODDS, dtype=np.float32)
    shares = np.bincount([pick(logits) for _ in range(5000)], minlength=4) / 5000
    np.testing.assert_allclose(shares, np.divide(expected, np.sum(expected)), atol=0.025)
    assert not shares[np.equal(expected, 0)].any()
