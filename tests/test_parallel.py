"""Real jobs of two and three ranks. Each runs one of this file's `job_` functions."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, optim, parallel
from tape.sparse import SparseTensor


def mpiexec(ranks, job):
    pytest.importorskip("mpi4py")
    launcher = shutil.which(
        "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    )
    if launcher is None:
        pytest.skip("there is no mpiexec")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "150"}
    environment["PYTHONPATH"] = str(Path(tape.__file__).parents[1])
    command = [launcher, "-n", str(ranks), sys.executable, __file__, job.__name__]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def train(group, seed):
    """Ten steps on batches of seven examples. Only example 0 uses `rare`, and none uses `idle`."""
    rng = np.random.default_rng(seed)
    table = SparseTensor(rng.normal(size=(20, 3)))
    weight, rare, idle = (Tensor(rng.normal(size=shape)) for shape in [(3,), (), (2,)])
    tensors = [table, weight, rare, idle]
    params = [{"params": table, "lr": 0.2}, {"params": tensors[1:], "weight_decay": 0}]
    if group:
        group.broadcast(params)
    adam, data, losses = optim.AdamW(params, lr=0.1), np.random.default_rng(1), []
    for _ in range(10):
        ids, targets = data.integers(0, 15, 7), data.normal(size=7)
        mine = group.portion(7) if group else slice(0, 7)
        count = len(ids[mine])
        with Graph() as g:
            y = g.tanh(g.lookup(table, ids[mine])) @ weight
            if mine.start == 0:
                y = y + rare * np.eye(count)[0]
            loss = g.mean((y - targets[mine]) ** 2)
        g.backward(loss)
        if group:
            group.average_gradients(params, weight=count)
        assert table._grad is None and not idle._reached
        losses.append(group.mean(loss, count) if group else loss.item())
        optim.clip_grad_norm(params, 1.0)
        adam.step()
    return np.concatenate([losses, *(tensor.data.ravel() for tensor in tensors)])


def test_ranks_that_declare_their_parameters_in_other_orders_are_refused():
    a, b = Tensor(1), Tensor(2)
    models = [tape.nn.Module(), tape.nn.Module()]
    vars(models[0]).update(a=a, b=b)
    vars(models[1]).update(b=b, a=a)
    comm = mock.Mock(**{"Get_rank.return_value": 0, "Get_size.return_value": 2})
    sent = []
    comm.allgather = lambda note: sent.append(note) or [sent[0], note]
    parallel.Group(comm).broadcast(models[0])
    with pytest.raises(ValueError, match="different orders"):
        parallel.Group(comm).broadcast(models[1])


def job_train(group):
    assert parallel.launched()
    together = train(group, seed=group.rank)
    np.testing.assert_allclose(together, train(None, seed=0), rtol=1e-11)
    assert len(set(group.gather(together.tobytes()))) == 1
    assert group.share({"rank": group.rank}) == {"rank": 0}
    assert group.gather(group.rank) == list(range(group.size))
    check_values_larger_than_one_message(group)
    check_a_rank_without_examples(group)
    check_strides_and_mixed_dtypes(group)
    check_refusals(group)
    print("agreed")


def check_values_larger_than_one_message(group):
    """MPI counts up to 2 GiB. Here mpi4py is told that the limit is 1 kB."""
    mine = np.arange(1001.0) + group.rank
    with mock.patch("mpi4py.util.pkl5._bigmpi.blocksize", 1024):
        shared, gathered = group.share(mine), group.gather(mine)
    for rank, array in [(0, shared), *enumerate(gathered)]:
        np.testing.assert_array_equal(array, np.arange(1001.0) + rank)
        assert array.flags.writeable and not np.shares_memory(array, mine)


def check_a_rank_without_examples(group):
    params = [Tensor([0.0]), SparseTensor([[0.0], [0.0]])]
    for tensor in params:
        tensor.grad[0] = np.nan if group.rank else 3
    group.average_gradients(params, weight=0 if group.rank else 5)
    assert [tensor.grad.tolist() for tensor in params] == [[3], [[3], [0]]]
    assert group.mean(np.nan if group.rank else 3, weight=0 if group.rank else 5) == 3


def check_strides_and_mixed_dtypes(group):
    single, double = Tensor(np.arange(6).reshape(2, 3) + group.rank), Tensor(0, dtype=float)
    single.data = single.data.T
    group.broadcast([single, double])
    assert single.data.tolist() == [[0, 3], [1, 4], [2, 5]]
    single.grad, double.grad = single.data + group.rank, 0.1
    group.average_gradients([single, double])
    np.testing.assert_allclose(single.grad, single.data + (group.size - 1) / 2, rtol=1e-6)
    np.testing.assert_allclose(double.grad, 0.1, rtol=1e-15)


def check_refusals(group):
    for call in (group.broadcast, group.average_gradients):
        with pytest.raises(ValueError, match="ranks 0 and 1 differ"):
            call([Tensor(np.zeros((2, 3) if group.rank else (3, 2)))])
    with pytest.raises(ValueError, match="0 on every rank"):
        group.average_gradients([Tensor(0)], weight=0)


def job_raise(group):
    if group.rank == 1:
        raise OSError("the disk is gone")
    group.mean(1.0)


def job_exit(group):
    if group.rank == 1:
        sys.exit("no such text")
    group.mean(1.0)


def job_die(group):
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    group.mean(1.0)


def job_leave_early(group):
    if group.rank == 0:
        group.mean(1.0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process_with_the_whole_batch(ranks):
    result = mpiexec(ranks, job_train)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("agreed") == ranks


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (job_raise, "the disk is gone"),
        (job_exit, "no such text"),
        (job_leave_early, "out of step"),
    ],
)
def test_a_rank_that_fails_ends_the_job(job, message):
    result = mpiexec(2, job)
    assert result.returncode != 0
    assert message in result.stderr


def test_a_rank_that_is_killed_ends_the_job():
    result = mpiexec(2, job_die)
    assert result.returncode != 0
    assert "signal 9" in result.stdout + result.stderr  # the launcher's words, as the rank has none


def job_alone(group):
    assert (group.rank, group.size, parallel.launched()) == (0, 1, False)
    assert train(group, seed=0).tobytes() == train(None, seed=0).tobytes()


def test_a_group_of_one_changes_no_bit():
    result = mpiexec(1, job_alone)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"PMI_SIZE": "1"}, False),
        ({"PMI_SIZE": "many"}, False),
        ({"PMI_SIZE": "2"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "64"}, True),
        ({"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "0"}, True),
    ],
)
def test_launched_reads_only_the_environment(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert parallel.launched() is expected


def test_tasks_that_srun_did_not_join_are_no_group(monkeypatch):
    alone = SimpleNamespace(Get_size=lambda: 1, Get_rank=lambda: 0)
    mpi4py = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=alone))
    monkeypatch.setitem(sys.modules, "mpi4py", mpi4py)
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NUM_TASKS": "4"})
    with pytest.raises(RuntimeError, match=r"without MPI.*--mpi=pmix"):
        parallel.Group()
    assert parallel.Group(alone).size == 1


def test_without_mpi4py_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match="pip install mpi4py"):
        parallel.Group()


if __name__ == "__main__":
    with parallel.Group() as everyone:
        globals()[sys.argv[1]](everyone)
