"""Fixtures that tests in any folder may use."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tape

# What `make test` leaves to CI, by the start of its id.
SLOW = (
    "tests/test_benchmarks.py",
    "tests/test_precision.py::test_an_op_on_long",
    "tests/examples/test_course.py::test_a_notebook_runs",
    "tests/examples/test_tree_lstm.py::test_it_learns",
    "tests/charrnn/test_model.py::test_long_sampling",
    "tests/charrnn/test_browser.py",
    "tests/charrnn/test_ranks.py",
    "tests/examples/test_language_models.py::test_each_architecture_learns",
    "tests/examples/test_language_models.py::test_the_word_model_learns",
    "tests/test_interrupts.py::test_after_a_recording_a_compiled_function_is_exact[between_lines",
    "tests/test_interrupts.py::test_after_forward_or_backward_the_next_step_is_exact[between_lines",
    "tests/test_interrupts.py::test_no_deferred_gradient_comes_back_after_zero_grad[between_lines",
    "tests/lazy/test_lazy.py::test_memory_is_flat",
    "tests/checking/test_blame.py::test_a_million",
    "tests/checking/test_false_alarms.py::test_a_chaotic",
    "tests/kernels/test_assembly.py",
    "tests/kernels/test_cache.py",
    "tests/ops/test_second_order.py::test_a_gradient_inside_a_loss_compiles",
    "tests/ops/test_transforms.py::test_vmap_compiles",
    "tests/ops/test_transforms.py::test_gradients_through_vmap",
    "tests/derivatives/test_random_programs.py::test_derivatives",
    "tests/viewing/test_browser.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def recordings(monkeypatch):
    """The name of each function, from now on, each time that it is recorded under a guard."""
    from tape.recorder.guard.builder import GuardBuilder

    names, follow = [], GuardBuilder.follow

    def noting(self, roots, *args, **kwargs):
        names.append(getattr(roots[0], "__name__", ""))
        follow(self, roots, *args, **kwargs)

    monkeypatch.setattr(GuardBuilder, "follow", noting)
    return names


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
