from pathlib import Path

import numpy as np
import pytest

import tape
from tape import charrnn, optim
from tape.charrnn.soap import as_state_of

PATH = Path(__file__).with_name("version-3.safetensors")


def saved_state():
    arrays = tape.load(PATH)
    return {k.removeprefix("optimizer."): x for k, x in arrays.items() if "optimizer." in k}


def test_a_state_that_was_saved_as_an_adams_comes_back_whole():
    network, saved = charrnn.load(PATH).network, saved_state()
    soap = optim.SOAP(network, weight_decay=0.25)
    soap.load_state_dict(as_state_of(soap, network, saved))
    state, names = soap.state_dict(), list(network.named_parameters())
    assert soap.weight_decay == 0.25 and state["steps"].tolist() == saved["steps"].tolist()
    for i, name in enumerate(names):
        for part in "exp_avg", "exp_avg_sq":
            assert np.array_equal(
                state[f"{i}.{part}"], saved[f"{sorted(names).index(name)}.{part}"]
            )
        for part in "axes", "covariance":
            assert np.array_equal(state.get(f"{i}.{part}"), saved.get(f"{part}.{name}"))
    assert as_state_of(soap, network, state) is state


def test_one_without_its_axes_is_refused():
    network, saved = charrnn.load(PATH).network, saved_state()
    del saved["axes.read_out.weight"]
    soap = optim.SOAP(network)
    with pytest.raises(ValueError, match=r"lacks '\d.axes'"):
        soap.load_state_dict(as_state_of(soap, network, saved))
