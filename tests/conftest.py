"""Fixtures that tests in any folder may use."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tape


@pytest.fixture
def set_threads():
    """`tape.set_num_threads`, undone after the test."""
    yield tape.set_num_threads
    tape.set_num_threads(None)


@pytest.fixture
def fresh_python(tmp_path):
    """Run a script in a new interpreter and return what it prints. A variable of None is unset."""

    def run(script, **variables):
        merged = {**os.environ, "PYTHONPATH": Path(tape.__file__).parents[1], **variables}
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            env={name: str(value) for name, value in merged.items() if value is not None},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        assert "Traceback" not in result.stderr, result.stderr  # as a thread would leave
        return result.stdout.strip()

    return run
