import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "vanishing_gradients.py"


@pytest.mark.parametrize("seed", [0, 1])
def test_the_gradient_vanishes_in_an_rnn_and_survives_an_open_forget_gate(tmp_path, seed):
    pytest.importorskip("matplotlib")
    shares = runpy.run_path(str(EXAMPLE))["main"](str(tmp_path / "plot.png"), seed=seed)
    assert 0 < shares["RNN"] < 1e-12
    assert shares["LSTM"] > 100 * shares["RNN"]
    assert shares["LSTM, forget bias 3"] > 0.01
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
