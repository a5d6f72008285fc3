"""Each ```py block of the tour quotes the file that was last linked before it."""

import re
import textwrap
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
TOUR = (DOCS / "tour.md").read_text(encoding="utf-8")
EXCERPTS = [
    (re.findall(r"\]\((\S+\.py)\)", TOUR[: block.start()])[-1], block[1])
    for block in re.finditer(r"```py\n(.*?)```", TOUR, re.DOTALL)
]


def test_the_tour_quotes_the_core_an_op_and_the_graph():
    folders = {Path(file).parent.name for file, _ in EXCERPTS}
    assert folders == {"core", "ops", "tape"}


@pytest.mark.parametrize(("file", "excerpt"), EXCERPTS, ids=[file for file, _ in EXCERPTS])
def test_an_excerpt_is_the_real_source(file, excerpt):
    source = re.sub(r"  # type: ignore.*", "", (DOCS / file).read_text(encoding="utf-8"))
    indented = ["\n" + textwrap.indent(excerpt, "    " * depth) for depth in range(5)]
    assert any(text in source for text in indented), f"{file} has changed: update docs/tour.md"
