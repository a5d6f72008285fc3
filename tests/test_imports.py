"""Imports run one way, by the contracts in `.importlinter`."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LINT = "import sys; from importlinter import cli; sys.exit(cli.lint_imports(no_cache=True))"


def lint(root):
    command = [sys.executable, "-X", "utf8", "-c", LINT]
    return subprocess.run(command, cwd=root, capture_output=True, encoding="utf-8")


def test_no_import_points_upwards_or_closes_a_cycle():
    result = lint(ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_upward_import_is_found_even_inside_a_function(tmp_path):
    shutil.copytree(ROOT / "tape", tmp_path / "tape", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / ".importlinter", tmp_path)
    (tmp_path / "tape/core/upward.py").write_text("def f():\n    import tape.nn\n")
    result = lint(tmp_path)
    assert result.returncode == 1 and "tape.core.upward -> tape.nn" in result.stdout
