"""One HTML page that steps through the tape. Its scripts draw what `facts.py` gathers.

flow      which entry made each tensor and which read it
loops     the recurrences in that flow; `repetition` finds the steps and states of each
folding   the boxes for steps and layers; `names` and `curves` follow them too
calls     an entry's rule, and what its closure keeps
dry_run   each share of each gradient, as `pictures` and, for single entries, `exact`
moved     whether the weights are still those of the forward pass
"""

import html
import os
from pathlib import Path

from numpy.typing import ArrayLike

from tape import pages
from tape.core import Tensor
from tape.plain_graph import PlainGraph
from tape.viewing.page.facts import gather
from tape.viewing.part import choose_part

_MOST_ENTRIES = 3000  # unless more are asked for
_MOST_TENSORS = 500  # inputs of one entry, and likewise results
_SCRIPTS = (
    "model.js",
    "layout.js",
    "drawing.js",
    "arrays.js",
    "sums.js",
    "panel.js",
    "strip.js",
    "page.js",
)


class Page(str):
    """The text of a page, which a notebook shows inline."""

    def _repr_html_(self) -> str:
        return (
            '<iframe title="The tape, step by step" sandbox="allow-scripts" '
            'style="width:100%;height:720px;border:1px solid #cbd5e1" '
            f'srcdoc="{html.escape(self)}"></iframe>'
        )

    def __repr__(self) -> str:  # or a notebook would store the page twice
        return f"<an HTML page of {len(self):,} characters>"


def to_html(
    g: PlainGraph,
    path: str | os.PathLike[str] | None = None,
    *,
    output: Tensor | None = None,
    grad: ArrayLike | None = None,
    start: int = 0,
    limit: int | None = None,
) -> str:
    """A page that steps forward and backward through `limit` entries, or 3,000, from `start`.

    It is returned, and written to `path` if one is given. It needs no network and no other file.
    Before backward, `output` and `grad` say which pass to show; after it, the page shows the one
    that ran. Either way the graph and its gradients are left as they were.

    >>> g = Graph()
    >>> y = g.tanh(Tensor(0.5, name="x"))
    >>> g.to_html()[:15]
    '<!doctype html>'
    """
    limit = _MOST_ENTRIES if limit is None else limit
    facts = gather(g, choose_part(g, start, limit, _MOST_TENSORS), output, grad)
    page = pages.build(__name__, "tape: step by step", _SCRIPTS, facts)
    if path is not None:
        Path(path).write_text(page, encoding="utf-8")
    return Page(page)
