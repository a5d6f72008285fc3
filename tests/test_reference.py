"""The manual's reference has every public name, and shows each docstring as it was written."""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

import tape
from tests.release import record

DOCS = Path(__file__).parents[1] / "docs"
docstrings = runpy.run_path(str(DOCS / "site" / "docstrings.py"))
markdown, filled = docstrings["markdown"], docstrings["filled"]


@pytest.fixture(scope="module")
def reference():
    pages = sorted(DOCS.glob("reference/*.md"))
    return "\n".join(filled(page.read_text(encoding="utf-8")) for page in pages)


def exported():
    """Each public name and what it stands for, in `tape`, its modules and the release's."""
    modules = [importlib.import_module(name) for name in record.MODULES.split()]
    for module in modules:
        for name in module.__all__:
            thing = getattr(module, name)
            if not inspect.ismodule(thing):
                yield f"{module.__name__}.{name}", thing
            elif thing not in modules:
                modules.append(thing)


def test_every_public_name_has_one_entry(reference):
    things = dict(exported())
    entries = re.findall(r"\{py:(?:function|class|exception)\} ([\w.]+)", reference)
    shown = [things[name] for name in entries]
    assert [
        name for name, thing in things.items() if callable(thing) and shown.count(thing) != 1
    ] == []
    assert [name for name in things if not callable(things[name]) and name not in reference] == []


def test_every_public_function_and_class_has_a_docstring_of_its_own():
    assert [name for name, thing in exported() if not thing.__doc__] == []


def test_a_class_shows_its_methods_and_points_to_those_that_it_inherits():
    page = filled("<!-- reference: tape.nn in tape.nn.crf -->")
    assert "{py:class} tape.nn.CRF(num_tags, *, rng=None, dtype=np.float32)" in page
    assert "{py:method} decode(scores, lengths=None" in page
    assert "`tape.nn.Module`" in page and "state_dict" not in page


def test_a_request_that_finds_nothing_is_an_error():
    with pytest.raises(ValueError, match="nothing answers"):
        filled(f"<!-- reference: {tape.__name__} in tape.nowhere -->")


def test_only_code_lists_blocks_and_doctests_are_formatted():
    docstring = "|x| of *a,\n`b * c`.\n\n- d_e\n  f\n- <g>\n\n    h = *i\n\n>>> j\n1\n\nThen $k$."
    assert markdown(docstring).split("\n\n") == [
        r"\|x\| of \*a, `b * c`.",
        "- d\\_e f\n- \\<g\\>",
        "```text\nh = *i\n```",
        "```pycon\n>>> j\n1\n```",
        r"Then \$k\$.",
    ]
