"""The four edits that CONTRIBUTING.md shows are all that a new op needs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
EDIT = re.compile(r"^\*\*.*?`([\w/]+\.(?:py|md))`.*?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# By file, the tests that must see the new op. Its docstring's example runs too.
TESTS = {
    "tests/ops/test_every_op.py": [
        "test_every_op_is_in_the_table_and_on_the_graph",
        "test_values_match_numpy_in_both_dtypes[softsign",
        "test_gradients_match_finite_differences_of_the_reference[softsign",
    ],
    "tests/ops/test_second_order.py": [
        "test_hessian_vector_products_match_finite_differences[softsign"
    ],
    "tests/compiler/test_same_results.py": ["test_every_op_agrees_with_the_plain_tape[softsign"],
    "tests/test_docs.py": ["test_the_guide_names_each[op]"],
    "tape/ops/activations.py": ["tape.ops.activations.softsign"],
}


def edited(text, language, block):
    """A diff adds lines after its first, and any other block goes at the end."""
    if language != "diff":
        return f"{text}\n\n{block}"
    context, *added = block.splitlines(keepends=True)
    assert text.count(context[1:]) == 1 and [line[0] for line in added] == ["+"]
    return text.replace(context[1:], context[1:] + added[0][1:])


def test_a_new_op_takes_one_function_one_row_and_two_lines(tmp_path):
    for name in ("tape", "ops", "losses", "tests"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=ignored)
    (tmp_path / "docs").mkdir()
    for name in ("pyproject.toml", "conftest.py", "docs/ops.md"):
        shutil.copy(ROOT / name, tmp_path / name)

    page = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    edits = EDIT.findall(page.partition("## Add an op")[2].partition("\n## ")[0])
    files = ["ops/activations.py", "tape/plain_graph.py", "tests/ops/table.py", "docs/ops.md"]
    assert [name for name, _, _ in edits] == files
    for name, language, block in edits:
        file = tmp_path / name
        file.write_text(edited(file.read_text(encoding="utf-8"), language, block), encoding="utf-8")

    chosen = "softsign or is_in_the_table or names_each[op]"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rp", "-k", chosen, *TESTS],
        env={**os.environ, "PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": ""},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    for file, names in TESTS.items():
        for name in names:
            assert f"PASSED {file}::{name}" in run.stdout
