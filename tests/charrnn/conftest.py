import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import tape
from tape import charrnn
from tape.charrnn import cli

WORDS = ["hello", "world", "año", "日本", "🙂", "tape", "reel", "spool"]


class Outcome(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()


@pytest.fixture(scope="session")
def words():
    lines = np.random.default_rng(0).choice(WORDS, (150, 3))
    return "".join(" ".join(line) + "\n" for line in lines)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, words):
    """The path of a model of `words`, which no test may change."""
    path = tmp_path_factory.mktemp("trained") / "words.safetensors"
    charrnn.train(words, path, hidden=32, steps=150, quiet=True)
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch, words):
    """The working folder, which holds words.txt."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words.txt").write_bytes(words.encode())
    return tmp_path


@pytest.fixture
def run(folder, capsysbinary):
    """Run the command in this process: a line to split at spaces, and further arguments."""

    def run(line, *more):
        try:
            status = cli.main([*line.split(), *map(str, more)])
        except SystemExit as request:
            status = request.code
        finally:
            tape.set_num_threads(None)
        out, err = capsysbinary.readouterr()
        return Outcome(status, out, err.decode())

    return run


@pytest.fixture
def refused(run):
    """Run a command that must fail with one line, and return that line."""

    def refused(line, *more):
        status, out, err = run(line, *more)
        assert status != 0 and out == b""
        assert err.count("\n") == 1, err
        return err

    return refused


@pytest.fixture
def launch(folder):
    """Start the command as a process, which does not outlive the test."""
    started = []

    def launch(line, *more, before=(), **env):
        root = str(Path(tape.__file__).parent.parent)
        command = [*before, sys.executable, "-m", "tape", *line.split(), *map(str, more)]
        env = os.environ | {"PYTHONPATH": root, "OMP_NUM_THREADS": "1"} | env
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, env=env, **pipes))
        return started[-1]

    yield launch
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def wait_for_file():
    def wait(path, process):
        deadline = time.monotonic() + 300
        while not (os.path.exists(path) and os.path.getsize(path)):
            assert process.poll() is None, process.stderr.read().decode()
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait
