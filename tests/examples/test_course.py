"""The course's notebooks run, without Jupyter, and their checks tell solved from unsolved."""

import json
import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COURSE = ROOT / "examples" / "course"
NOTEBOOKS = sorted(COURSE.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def read(path):
    return path.read_text(encoding="utf-8")


def cells(path, kind):
    return [cell for cell in json.loads(read(path))["cells"] if cell["cell_type"] == kind]


def prose(path):
    return "\n".join("".join(cell["source"]) for cell in cells(path, "markdown"))


@each_notebook
def test_a_notebook_runs_and_each_exercise_fails_until_it_is_solved(path, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("Agg")
    import matplotlib.pyplot as plt

    pictures = []

    def show():
        plt.gcf().canvas.draw()
        pictures.append(plt.gcf())
        plt.close()

    monkeypatch.setattr(plt, "show", show)
    monkeypatch.syspath_prepend(COURSE)
    monkeypatch.chdir(tmp_path)
    answers = read(COURSE / "solutions" / f"{path.stem}.md")
    solutions = re.findall(r"```python\n(.*?)```", answers, re.DOTALL)
    names, tags = {"__name__": "__main__"}, []
    for cell in cells(path, "code"):
        code = compile("".join(cell["source"]), f"{path.name}, {cell['id']}", "exec")
        tags += cell["metadata"].get("tags", [])
        if "check" in cell["metadata"].get("tags", []):
            with pytest.raises(AssertionError, match=r"\w+ \w+"):
                exec(code, names)
            exec(solutions.pop(0), names)
        exec(code, names)
    assert tags == ["exercise", "check"] * 3
    assert not solutions
    assert pictures
    assert not list(tmp_path.iterdir())


@each_notebook
def test_a_notebook_is_stored_without_outputs(path):
    for cell in cells(path, "code"):
        assert (cell["outputs"], cell["execution_count"]) == ([], None)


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
