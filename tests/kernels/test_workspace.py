"""Pooled workspaces: reused, never shared, and never a leak."""

import platform
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tape import Graph, Tensor, optim
from tape.kernels import workspace
from tape.kernels.jit.addresses import address

H = 32


def weights():
    rng = np.random.default_rng(0)
    return [Tensor(rng.normal(0, 0.2, (4 * H, n)), dtype=np.float32) for n in (4, H)]


def forward(parameters, steps, seed=0):
    g, x = Graph(), np.random.default_rng(seed).normal(size=(steps, 16, 4))
    y, (_, c) = g.lstm(x, *parameters)
    return g, g.add(g.mean(y), g.mean(c)), y


@pytest.fixture
def traced():
    """Start counting memory, with the kernels compiled and the pool empty."""
    parameters = weights()
    for steps in (1, 50):
        forward(parameters, steps)[0].backward()
    optim.Adam(parameters).step()
    workspace.release()
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def test_a_block_is_reused_only_after_its_last_view_dies():
    workspace.release()
    first = workspace.empty((512, 512), np.dtype("f4"))
    address, view = first.ctypes.data, first[3:].T[::2]
    del first
    second = workspace.empty((512, 512), np.dtype("f4"))
    assert not np.shares_memory(second, view)
    del view
    assert workspace.empty((512, 512), np.dtype("f4")).ctypes.data == address


def test_graphs_that_overlap_in_time_do_not_disturb_each_other():
    alone, overlapped = weights(), weights()
    g, loss, expected = forward(alone, 50)
    g.backward(loss)
    kept = expected.data.copy()
    g, loss, y = forward(overlapped, 50)
    for seed in (1, 2):
        forward(weights(), 50, seed)[0].backward()
    g.backward(loss)
    assert_array_equal([expected.data, y.data], [kept, kept])
    for one, other in zip(alone, overlapped, strict=True):
        assert_array_equal(one.grad, other.grad)


def test_what_a_reused_block_held_does_not_matter():
    clean, dirty = weights(), weights()
    workspace.release()
    forward(clean, 50)[0].backward()
    assert workspace._idle
    for block in workspace._idle:
        block.fill(0xFF)  # NaN in either dtype
    forward(dirty, 50)[0].backward()
    for one, other in zip(clean, dirty, strict=True):
        assert_array_equal(one.grad, other.grad)


def test_memory_is_flat_over_many_steps_of_varying_length(traced):
    parameters, rng, peaks = weights(), np.random.default_rng(0), []
    adam = optim.Adam(parameters)
    for _ in range(3):
        tracemalloc.reset_peak()
        for steps in rng.integers(1, 80, 150):
            forward(parameters, steps)[0].backward()
            adam.step()
        peaks.append(traced()[1])
    assert peaks[-1] < 1.5 * peaks[0]


def test_memory_is_linear_in_the_length_of_the_sequence(traced):
    peaks = []
    for steps in (50, 500):
        workspace.release()
        tracemalloc.reset_peak()
        forward(weights(), steps)[0].backward()
        peaks.append(traced()[1])
    assert peaks[1] < 10.5 * peaks[0]


def test_inference_keeps_only_its_results(traced):
    g = Graph(record=False)
    y, _ = g.lstm(np.ones((200, 16, 4)), *weights())
    workspace.release()
    assert traced()[0] < 1.2 * y.data.nbytes


def test_a_large_weight_and_its_gradient_start_on_a_cache_line():
    for weight in [Tensor(np.full((100, 100 + i), i, np.float32)) for i in range(8)]:
        assert weight.data.ctypes.data % 64 == weight.grad.ctypes.data % 64 == 0
        assert (weight.data == weight.shape[1] - 100).all() and not weight.grad.any()


def test_importing_allocates_no_large_array(fresh_python):
    script = """
        import numba, tracemalloc
        tracemalloc.start()
        import tape.kernels.workspace
        now, peak = tracemalloc.get_traced_memory()
        print(peak - now)
    """
    assert int(fresh_python(script)) < 1 << 23


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_once_a_tensor_is_large_results_do_not_fault_in_anew(fresh_python):
    script = """
        import resource, numpy as np, tape
        x = tape.Tensor(np.ones(1 << 17))
        for _ in range(3):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            results = [x.data + i for i in range(30)]
            del results
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    assert int(fresh_python(script)) < 1000  # of 7,680 pages


def test_an_arrays_address_is_numpys():
    x = np.zeros((4, 6), np.float32)
    for view in x, x[1:, ::-2], x.T[2], x[0, 0, ...], np.broadcast_to(x[3], (2, 6)):
        assert address(view) == view.ctypes.data


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_large_results_do_not_fault_in_anew_even_if_no_weight_is_large():
    code = """if True:
        import resource, numpy as np, tape
        w, x, faults = tape.Tensor(np.ones(400), dtype="f4"), np.ones((1200, 400), "f4"), []
        for _ in range(10):
            g = tape.Graph()
            g.backward(g.sum(g.bipolar_relu(g.mul(w, x))))
            del g
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(faults[-1] - faults[4])
    """
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert int(printed) < 1000  # one result has 470 pages
