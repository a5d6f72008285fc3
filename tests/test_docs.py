"""The manual is true: its Python runs, and its links lead somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote

import pytest

from tape import losses, nn, ops

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("*/README.md")])
PAGES = [page for page in dict.fromkeys(PAGES) if not page.parent.name.startswith(".")]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```[ ]*$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def script(text):
    """A page's Python blocks, with each line where it is on the page, for the tracebacks."""
    lines = [""] * (text.count("\n") + 1)
    for block in FENCE.finditer(text):
        if block[2] == "python":
            for at, line in enumerate(block[3].splitlines(), text.count("\n", 0, block.start(3))):
                lines[at] = line.removeprefix(block[1])
    return "\n".join(lines)


def anchors(text):
    """The names that GitHub gives to a page's headings."""
    titles = re.findall(r"^#+ +(.*?) *$", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    for target in re.findall(r'(?:\]\(|^\[[^\]]+\]: +|(?:src|href)=")([^)\s"]+)', prose, re.M):
        if not re.match(r"[a-z]+:", target):
            name, _, anchor = unquote(target).partition("#")
            path = page.parent / name if name else page
            has_headings = anchor and path.suffix == ".md"
            if not path.exists() or (has_headings and anchor not in anchors(read(path))):
                yield target


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if script(read(page)).strip()], ids=name_of
)
def test_a_pages_python_runs(page, tmp_path, monkeypatch, set_threads):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    code = compile(script(read(page)), str(page), "exec")
    try:
        exec(code, {"__name__": "__main__"})
    except ImportError as error:
        optional = "torch", "jax", "scipy", "mpi4py", "onnx", "onnxruntime"
        if (error.name or "").partition(".")[0] not in optional:
            raise
        pytest.skip(f"the rest of the page needs {error.name}")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_relative_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_the_checks_above_see_blocks_and_broken_links(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n[ok](#a-b-c) [ok](page.md) [far](https://example.org) [1](#b) ![2](no.png)\n"
        "```text\n[3](not-a-link)\n```\n- item\n  ```python\n  x = 1\n  ```\n"
    )
    assert list(broken_links(page)) == ["#b", "no.png"]
    assert script(read(page)) == "\n" * 7 + "x = 1\n\n"


@pytest.mark.parametrize(
    "page, prefix, module",
    [("ops", "g", ops), ("losses", "losses", losses), ("layers", "nn", nn)],
    ids=["op", "loss", "layer"],
)
def test_the_guide_names_each(page, prefix, module):
    named = re.findall(rf"`{prefix}\.(\w+)", read(ROOT / "docs" / f"{page}.md"))
    assert set(module.__all__) - set(named) == set()
