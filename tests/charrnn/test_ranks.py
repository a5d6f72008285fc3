"""`mpiexec -n 2 tape train`."""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import tape
from tape import charrnn

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
pytestmark = pytest.mark.skipif(not MPIEXEC or os.name != "posix", reason="needs mpiexec")

# An odd batch, so that the ranks' shares differ.
TRAIN = "train words.txt --hidden 16 --seq-length 8 --batch-size 5 --dropout 0.2 --threads 1"
NOTE_PID = 'echo $$ > "pid${PMI_RANK:-$OMPI_COMM_WORLD_RANK}"; exec "$@"'


@pytest.fixture
def two_ranks(launch):
    return lambda line: launch(line, before=[MPIEXEC, "-n", "2", "sh", "-c", NOTE_PID, "sh"])


def finish(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out.decode(), err.decode()


@pytest.mark.parametrize("optimizer", ["adamw", "soap"])
def test_two_ranks_match_one_process_and_only_the_first_writes(run, launch, optimizer):
    Path("apart").mkdir()
    shutil.copy("words.txt", "apart")
    line = f"{TRAIN} --optimizer {optimizer} --steps 40 --out two --log log"
    first = [MPIEXEC, "-n", "1", sys.executable, "-m", "tape", *line.split()]
    process = launch(line, before=[*first, ":", "-n", "1", "-wdir", os.path.abspath("apart")])
    status, out, err = finish(process)
    assert status == 0, err
    assert os.listdir("apart") == ["words.txt"] and len(out) in (500, 501)
    assert err.count("settings:") == err.count("communication") == 1

    run(f"{TRAIN} --optimizer {optimizer} --steps 40 --out one")
    one, two = tape.load("one"), tape.load("two")
    assert one.keys() == two.keys()
    for name in one:
        atol = 1e-3 if ".axes" in name else 1e-4  # eigenvectors of close values magnify rounding
        np.testing.assert_allclose(two[name], one[name], atol=atol, err_msg=name)


@pytest.mark.parametrize("long", [0, 3], ids=["whole items", "pieces"])
def test_two_ranks_match_one_process_on_a_table_with_labels_and_words(run, two_ranks, words, long):
    lines = words.splitlines() + [words.replace("\n", " ") * n for n in range(2, 2 + long)]
    rows = (f"{line},{len(line) % 3}\n" for line in lines)
    Path("t.csv").write_text("text,kind\n" + "".join(rows), "utf-8")
    line = "train t.csv --column text --label-column kind --words 4 --hidden 16 --batch-size 5"
    line += " --dropout 0.2 --threads 1 --steps 40"
    status, _, err = finish(two_ranks(f"{line} --out two"))
    assert status == 0 and err.count("samples are new") == 1, err
    run(f"{line} --out one")
    one, two = tape.load("one"), tape.load("two")
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=1e-4, err_msg=name)


def test_a_dying_rank_ends_the_job_and_resuming_is_exact(two_ranks, wait_for_file):
    line = f"{TRAIN} --steps 500 --save-every 20"
    job = two_ranks(f"{line} --out m")
    wait_for_file("m", job)
    os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
    assert finish(job)[0] != 0
    killed_at = charrnn.load("m").info()["step"]

    job = two_ranks("train words.txt --out m --resume --log log")
    wait_for_file("log", job)
    os.kill(int(Path("pid1").read_text()), signal.SIGTERM)  # one rank's signal stops them all
    status, _, err = finish(job)
    assert status != 0 and "add --resume" in err
    assert killed_at < charrnn.load("m").info()["step"] < 500

    assert finish(two_ranks("train words.txt --out m --resume"))[0] == 0
    assert finish(two_ranks(f"{line} --out whole"))[0] == 0
    assert Path("m").read_bytes() == Path("whole").read_bytes()


def test_a_mistake_on_the_first_rank_ends_the_job_without_a_traceback(two_ranks):
    status, _, err = finish(two_ranks("train words.txt --out m --batch-size 1"))
    assert status != 0 and err.count("among 2 ranks") == 1 and "Traceback" not in err
