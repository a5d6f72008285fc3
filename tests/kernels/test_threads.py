"""Threads: how many, the same bits each time, and a process left as it was found."""

import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl
from llvmlite import binding, ir

import tape
from tape import Graph, Tensor
from tape.kernels.jit import blas, team, threads
from tape.kernels.jit.blas import one_thread


def step(seed=0):
    """A digest of the gradients of one training step that is large enough to be split."""
    rng = np.random.default_rng(seed)
    shapes = (11, 64), (512, 64), (512, 128), (200, 128)
    weights = [Tensor(rng.normal(0, 0.1, shape), dtype=np.float32) for shape in shapes]
    ids, g = rng.integers(0, 11, (20, 25)), Graph(rng=rng)
    y, _ = g.lstm(ids, *weights[1:3], table=weights[0])
    g.backward(g.mean(g.softmax_cross_entropy(g.linear(g.dropout(y, 0.1), weights[3]), ids)))
    return hashlib.sha256(b"".join(w.grad.tobytes() for w in weights)).hexdigest()


PRELUDE = "import os, tape; from tests.kernels.test_threads import step; tape.set_num_threads(2)\n"


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_count_is_refused_and_changes_nothing(count, set_threads):
    set_threads(3)
    with pytest.raises((TypeError, ValueError), match="set_num_threads"):
        set_threads(count)
    assert tape.get_num_threads() == 3


@pytest.mark.parametrize(
    ("wish", "expected"), [("", 4), ("2", 2), (" 3,1", 3), ("64", 4), ("0", 4), ("many", 4)]
)
def test_the_default_is_the_allowed_cpus_capped_by_omp_num_threads(
    wish, expected, monkeypatch, set_threads
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", wish)
    set_threads(7)
    assert tape.get_num_threads() == 7
    set_threads(None)
    assert tape.get_num_threads() == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity here")
def test_a_process_pinned_to_one_cpu_starts_no_thread(fresh_python):
    script = """
import threading
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
tape.set_num_threads(None)
step()
print(tape.get_num_threads(), threading.active_count())
"""
    assert fresh_python(PRELUDE + script, OMP_NUM_THREADS=None) == "1 1"


@pytest.mark.parametrize("count", [1, 2, 5])
def test_work_is_split_into_that_many_parts_that_run_at_once(count, set_threads):
    set_threads(count)
    together, parts = threading.Barrier(count, timeout=60), []

    def job(start, stop):
        together.wait()
        parts.append(range(start, stop))

    threads.split(job, 13, work=10**12)
    assert len(parts) == count
    assert sorted(item for part in parts for item in part) == list(range(13))


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_an_error_in_a_part_reaches_the_caller(failing, set_threads):
    set_threads(3)
    with pytest.raises(ZeroDivisionError):
        threads.split(lambda start, _: 1 / (start - failing), 3, work=10**12)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_one_thread_count_gives_the_same_bits_every_time(count, set_threads):
    set_threads(count)
    assert len({step() for _ in range(4)}) == 1


def test_another_process_with_other_blas_threads_gives_the_same_bits(fresh_python, set_threads):
    set_threads(2)
    assert fresh_python(PRELUDE + "print(step())", OPENBLAS_NUM_THREADS=3) == step()


def test_several_python_threads_get_what_each_would_alone(set_threads):
    set_threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(step, range(8))) == [step(seed) for seed in range(8)]


def test_a_thread_may_go_on_training_after_the_main_thread_has_ended(fresh_python):
    script = """
import threading
before = step()

def carry_on():
    threading.main_thread().join()
    print(step() == before)

threading.Thread(target=carry_on).start()
"""
    assert fresh_python(PRELUDE + script) == "True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_can_train_even_if_another_thread_was_in_backward(fresh_python):
    script = """
import signal, threading
before, inside, leave = step(), threading.Event(), threading.Event()

def child_agrees():
    if (child := os.fork()) == 0:
        signal.alarm(100)
        os._exit(step() != before)
    return os.waitpid(child, 0)[1] == 0

print(child_agrees())
g, x = tape.Graph(), tape.Tensor(1)
g.record("stall", x.data.copy(), (x,), lambda dy: (inside.set(), leave.wait()))
threading.Thread(target=g.backward).start()
inside.wait()
print(child_agrees())
leave.set()
print(step() == before)
"""
    assert fresh_python(PRELUDE + script).split() == ["True"] * 3


def test_idle_threads_use_no_cpu(fresh_python):
    """Threads that spin between jobs are what makes two trainings starve each other."""
    script = """
import time
step()
time.sleep(0.5)  # BLAS's threads spin for a while after they start
step()
start = time.process_time()
time.sleep(0.2)
print(time.process_time() - start)
"""
    assert float(fresh_python(PRELUDE + script, OPENBLAS_NUM_THREADS=2)) < 0.02


def test_blas_keeps_its_thread_count(set_threads):
    def counts():
        return [library["num_threads"] for library in threadpoolctl.threadpool_info()]

    set_threads(2)
    with threadpoolctl.threadpool_limits(3, "blas"), ThreadPoolExecutor(3) as pool:
        before = counts()
        list(pool.map(step, range(6)))
        assert counts() == before
        huge = np.full((600, 600), 1e30, np.float32)[::2, ::2]  # strided, so it goes to BLAS
        with np.errstate(all="raise"), pytest.raises(FloatingPointError):
            set_threads(1)
            tape.kernels.matmul.product(huge, huge)
        assert counts() == before


def blas_counts():
    pools = threadpoolctl.threadpool_info()
    return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}


@pytest.mark.skipif(not blas_counts(), reason="this BLAS has no thread count")
def test_any_thread_can_hold_blas_and_can_still_set_a_limit_of_its_own():
    blas._libraries.cache_clear()  # an earlier test may have loaded SciPy's BLAS since

    def held():
        with one_thread:
            return blas_counts()

    def limited():
        with threadpoolctl.threadpool_limits(3, "blas"):
            return held(), blas_counts()

    with ThreadPoolExecutor(1) as pool:
        with threadpoolctl.threadpool_limits(2, "blas"):
            assert held() == pool.submit(held).result() == {1}
        assert held() == {1}
        assert pool.submit(limited).result() == ({1}, {3})


def test_a_thread_follows_mkls_count_for_the_process_again_afterwards(monkeypatch):
    own = [0]  # each count that the thread has had; 0 is "the process's"

    def set_own(count):
        own.append(count)
        return own[-2]

    mkl = SimpleNamespace(
        internal_api="mkl", dynlib=SimpleNamespace(MKL_Set_Num_Threads_Local=set_own)
    )
    monkeypatch.setattr(blas, "_libraries", lambda per_thread: [mkl] * per_thread)
    with one_thread:
        assert own == [0, 1]
    assert own == [0, 1, 0]


def test_floating_point_settings_are_left_as_found(set_threads):
    set_threads(2)
    with np.errstate(divide="raise", under="ignore"):
        before = np.geterr()
        step()
        assert np.geterr() == before
        tiny, one = np.finfo(np.float32).tiny, np.float32(1)
        assert (tiny / 4) * 4 == tiny  # denormals are neither flushed nor read as zero
        assert one + tiny == one == one - tiny  # and rounding is to the nearest


@pytest.mark.parametrize("shape", [(640, 512), (601, 499)])
def test_a_large_loss_and_update_are_the_same_on_any_number_of_threads(shape, set_threads):
    def trained(count):
        set_threads(count)
        rng = np.random.default_rng(0)
        logits, labels = Tensor(rng.normal(size=shape)), rng.integers(shape[1], size=shape[0])
        g, before = Graph(), logits.data.copy()
        g.backward(g.sum(g.softmax_cross_entropy(logits, labels)))
        tape.optim.SGD([logits], lr=1, momentum=0.5).step()
        slopes = np.exp(before) / np.exp(before).sum(1, keepdims=True) - np.eye(shape[1])[labels]
        np.testing.assert_allclose(logits.data, before - slopes, atol=1e-12)
        assert not logits.grad.any()
        return logits.data.tobytes()

    assert trained(1) == trained(2) == trained(3)


def test_a_worker_has_the_errstate_of_its_caller(set_threads):
    set_threads(2)
    both, seen = threading.Barrier(2, timeout=60), []

    def job(start, stop):
        both.wait()  # or the caller might take both parts
        seen.append(np.geterr()["over"])

    for state in ("raise", "ignore"):
        with np.errstate(over=state):
            threads.split(job, 2, threads.WORTH_SPLITTING)
    assert seen == ["raise", "raise", "ignore", "ignore"]


@pytest.mark.parametrize(
    ("triple", "instruction"),
    [("x86_64-linux-gnu", "pause"), ("aarch64-linux-gnu", "isb"), ("arm64-apple-darwin", "isb")],
)
def test_a_worker_pauses_while_it_polls(triple, instruction):
    module = ir.Module()
    module.triple = triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "poll")
    builder = ir.IRBuilder(function.append_basic_block())
    team._emit_pause(builder)
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    # LLVM gives attributes only to an intrinsic that it knows.
    assert f".{instruction}(" in str(parsed) and "nounwind" in str(parsed)


def test_on_a_mac_the_flags_that_blas_sets_are_not_believed(fresh_python):
    script = """
        import runpy, sys
        import numpy as np
        from tape.kernels.jit import blas

        sys.platform = "darwin"
        matmul, x = runpy.run_path(blas.__file__)["matmul"], np.full((2, 2), 1e200)
        with np.errstate(all="raise"):
            print(matmul(x, x, out=np.empty((2, 2))).max(), np.geterr()["over"])
    """
    assert fresh_python(script) == "inf raise"
