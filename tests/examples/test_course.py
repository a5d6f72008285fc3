"""The course's notebooks run in Jupyter's kernel, and their checks tell right from wrong."""

import json
import os
import re
import runpy
import textwrap
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

ROOT = Path(__file__).parents[2]
COURSE = ROOT / "examples" / "course"
NOTEBOOKS = sorted(COURSE.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# Plausible wrong answers to each exercise: a piece of its solution, and what a student has instead.
SLIPS = {
    "1.1": [("6 + 6", "6"), (" + 1", ""), ("2 * du", "2")],
    "1.2": [
        ("b.data**2", "(2 * b.data)"),
        ("b.grad += -a.data / b.data**2 * dy", "b.grad = 0"),
        ("a.grad +=", "a.grad ="),
        ("b.grad +=", "b.grad ="),
        ("-a.data", "a.data"),
        (" * dy", ""),
    ],
    "1.3": [
        ("at - rate", "at + rate"),
        ("rate * x", "0.1 * x"),
        ("x.grad", "(2 * at + 1)"),
        ("at - rate * x.grad", "Value(at - rate * x.grad)"),
    ],
    "2.1": [("sum(axis=0)", "mean(axis=0)"), ("axis=0", "axis=1"), ("X.T @ dY", "dY.T @ X")],
    "2.2": [
        (", keepdims=True", ""),
        ("axis=stretched", "axis=stretched[:1]"),
        ("dx.sum", "dx.mean"),
        ("tuple(range(dy.ndim - len(shape)))", "0 if dy.ndim > len(shape) else ()"),
    ],
    "2.3": [("+= share", "= share"), ("np.zeros_like(table)", "table.copy()")],
    "3.1": [("b.data / y", "a.data / y"), ("a.data / y", "abs(a.data) / y"), (" * dy", "")],
    "3.2": [("dy[::-1]", "dy"), ("])[::-1]", "])"), ("np.cumsum(dy[::-1])[::-1]", "dy")],
    "3.3": [("np.sum(y * dy)", "np.mean(dy)"), ("dy - np", "dy + np"), ("(dy - ", "(1 - ")],
    "4.1": [("np.log(keep)", "(keep - 1)"), ("np.log(0.5) / np.log(keep)", "-np.log2(keep)")],
    "4.2": [("W.T", "W"), ("dW +=", "dW ="), ("hs[t - 1], dz", "dz, hs[t - 1]"), ("t - 1", "t")],
    "4.3": [
        (", limit)\n", ", limit) if abs(gradient).max() > limit else gradient\n"),
        (", limit)\n", ", limit) if np.linalg.norm(gradient) > 1 else gradient\n"),
        ("gradient), limit)", "gradient), 1e-9)"),
        ("np.linalg.norm(gradient)", "abs(gradient).sum()"),
        ("return ", "return np.clip(gradient, -limit, limit)  # "),
    ],
    "5.1": [("= 1, 0", "= 1, 1"), ("= 0, 1", "= 1, 0")],
    "5.2": [
        (" - scores.max()", ""),
        ("scores.max()", "scores.mean()"),
        ("scores.max()", "max(scores.max(), 0)"),
        ("/ temperature", "* temperature"),
    ],
    "5.3": [
        ("letters[scores.data[-1, 0].argmax()]", "text[4:5]"),
        ("letters[scores.data[-1, 0].argmax()]", "scores.data[-1, 0].argmax()"),
        ("encode(text)", "encode(text[-3:])"),
        ("[-1, 0]", "[0, 0]"),
        ("argmax", "argmin"),
    ],
    "6.1": [("x - slope", "x + slope"), ("tape.grad(slope)(x)", "2"), ("x - slope", "-slope")],
    "6.2": [(" * v", ""), ("* v", "* v * v"), ("(g, p) * v", "(g, p) * p")],
    "6.3": [
        ("g.sum(g.where(x > 0, w * x, 0))", "g.relu(g.sum(w * x))"),
        ("g.where(x > 0, w * x, 0)", "g.relu(w * x)"),
        ("g.where(x > 0, w * x, 0)", "w * x if x > 0 else w * 0"),
        ("x > 0", "x > 1"),
    ],
}

# What a notebook says of its own results, as a last cell.
CLAIMS = {"5_lstm": "assert np.mean(losses[-20:]) < (perfect + forgetful) / 2, losses[-20:]"}


def read(path):
    return path.read_text(encoding="utf-8")


def prose(path):
    cells = nbformat.read(path, as_version=4).cells
    return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def with_answers(path):
    """The notebook, with each check run on the unsolved exercise, its slips and its solution."""
    notebook = nbformat.read(path, as_version=4)
    answers = read(COURSE / "solutions" / f"{path.stem}.md")
    solutions = enumerate(re.findall(r"```python\n(.*?)```", answers, re.DOTALL), 1)
    cells = []
    for cell in notebook.cells:
        if cell.metadata.get("tags") == ["check"]:
            number, solution = next(solutions)
            slips = [solution.replace(*slip) for slip in SLIPS[f"{path.stem[0]}.{number}"]]
            for wrong in [cells.pop().source, *slips]:
                metadata = {"tags": ["raises-exception"]}
                cells.append(new_code_cell(f"{wrong}\n{cell.source}", metadata=metadata))
            cells.append(new_code_cell(solution))
        cells.append(cell)
    assert not list(solutions)
    notebook.cells = [*cells, new_code_cell(CLAIMS.get(path.stem, ""))]
    return notebook


@each_notebook
def test_a_notebook_runs_and_its_checks_pass_only_the_solutions(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{COURSE}")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = NotebookClient(with_answers(path), timeout=600).execute(cwd=tmp_path)
    outputs = []
    for cell in notebook.cells:
        outputs += cell.get("outputs", [])
        if cell.metadata.get("tags") == ["raises-exception"]:
            assert [out.ename for out in cell.outputs if "ename" in out] == ["NotYet"], cell.source
        if cell.metadata.get("tags") == ["check"]:
            assert "".join(out.text for out in cell.outputs) == "That is right.\n"
    assert any("image/png" in out.get("data", {}) for out in outputs)
    assert not list(tmp_path.iterdir())


@each_notebook
def test_a_notebook_is_valid_and_is_stored_with_three_exercises_and_no_outputs(path):
    notebook = json.loads(read(path))
    nbformat.validate(notebook)
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    tags = [tag for cell in code for tag in cell["metadata"].get("tags", [])]
    assert tags == ["exercise", "check"] * 3
    assert all((cell["outputs"], cell["execution_count"]) == ([], None) for cell in code)


def test_the_check_of_numbers_worked_on_paper_does_not_show_them():
    on_paper = runpy.run_path(COURSE / "checks.py")["on_paper"]
    for answer in [(0, 0, 0), (12, 0, 0), (12, 37, 0)]:
        with pytest.raises(AssertionError) as error:
            on_paper(*answer)
        assert not re.search("[1-9]", str(error.value))


@pytest.mark.parametrize("path", [*NOTEBOOKS, COURSE / "README.md"], ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    links = re.findall(r"\]\((\S+?)\)", prose(path) if path in NOTEBOOKS else read(path))
    assert links
    assert [link for link in links if not (COURSE / link).exists()] == []


def test_the_contents_list_all_six_notebooks():
    listed = re.findall(r"\]\((\S+\.ipynb)\)", read(COURSE / "README.md"))
    assert listed == [path.name for path in NOTEBOOKS]
    assert len(listed) == 6


def test_each_excerpt_is_the_source_of_the_file_last_linked_before_it():
    quoted = set()
    for path in NOTEBOOKS:
        text = prose(path)
        for block in re.finditer(r"```py\n(.*?)```", text, re.DOTALL):
            file = COURSE / re.findall(r"\]\((\S+\.py)\)", text[: block.start()])[-1]
            indented = ["\n" + textwrap.indent(block[1], "    " * depth) for depth in range(5)]
            assert any(excerpt in read(file) for excerpt in indented), f"update {path.name}"
            quoted.add(file.name)
    assert quoted == {"engine.py", "activations.py"}
