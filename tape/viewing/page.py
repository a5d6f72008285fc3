"""One HTML page that steps through the tape. `page.js` draws it from the facts gathered here."""

import contextlib
import functools
import inspect
import json
import os
import textwrap
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from numpy.typing import ArrayLike

from tape.core import Entry, Tape, Tensor
from tape.viewing.debugging import bare_closure
from tape.viewing.dry_run import DryRun, dry_run, preview
from tape.viewing.frames import is_ours
from tape.viewing.labels import is_number
from tape.viewing.part import MOST_ENTRIES, Part, choose_part


def to_html(
    tape: Tape,
    path: str | os.PathLike[str] | None = None,
    *,
    output: Tensor | None = None,
    grad: ArrayLike | None = None,
    start: int = 0,
    limit: int = MOST_ENTRIES,
) -> str:
    """A page that steps forward and backward through up to `limit` entries from `start`.

    It is returned, and written to `path` if one is given. It needs no network and no other file.
    Before backward, `output` and `grad` say which pass to show; after it, the page shows the one
    that ran. Either way the graph and its gradients are left as they were.

    >>> g = Graph()
    >>> y = g.tanh(Tensor(0.5, name="x"))
    >>> g.to_html()[:15]
    '<!doctype html>'
    """
    file = None if path is None else Path(path)
    part = choose_part(tape, start, limit)
    facts = _facts(tape, part, dry_run(tape, part, output, grad))
    # With no "<" in the data, no name can end the script element that holds it.
    data = json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c")
    page = Template(_read("page.html")).substitute(
        css=_read("page.css"), layout=_read("layout.js"), js=_read("page.js"), data=data
    )
    if file is not None:
        file.write_text(page, encoding="utf-8")
    return page


def _read(name: str) -> str:
    return resources.files("tape.viewing").joinpath(name).read_text("utf-8")


def _facts(tape: Tape, part: Part, run: DryRun) -> dict[str, Any]:
    """All that the page shows. Tensors, boxes and rules are referred to by their index."""
    ids = {x: index for index, x in enumerate(x for box in part.boxes for x in box.outputs)}
    homes = {box.position: index for index, box in enumerate(part.boxes) if box.kind == "op"}
    rules: dict[tuple[str, str], int] = {}
    rule_ids = {
        position: rules.setdefault(_rule(tape, entry), len(rules))
        for position, entry in part.entries.items()
    }
    return {
        "notes": [*part.notes, *run.notes],
        "output": None if run.output is None else part.labels[run.output],
        "whole": len(tape) - 1 in part.entries,
        "tensors": [
            {
                "label": part.labels[x],
                "shape": f"shape {x.shape}" if x.ndim else "scalar",
                "constant": not x.requires_grad,
                "number": is_number(x),
                "value": preview(x.data),
            }
            for x in ids
        ],
        "boxes": [
            {
                "kind": box.kind,
                "title": box.title,
                "position": box.position,
                "inputs": [ids[x] for x in box.inputs],
                "outputs": [ids[x] for x in box.outputs],
                "rule": None if box.position is None else rule_ids[box.position],
            }
            for box in part.boxes
        ],
        "rules": [{"words": words, "source": source} for words, source in rules],
        "backward": [
            {
                "box": homes.get(step.position),
                "ran": step.ran,
                "changes": [
                    {"tensor": ids[x], "total": total, "added": added}
                    for x, total, added in step.changes
                ],
            }
            for step in run.steps
        ],
    }


def _rule(tape: Tape, entry: Entry) -> tuple[str, str]:
    """An op's rule in words, and the source of its closure. Either may be empty."""
    closure: Any = inspect.unwrap(bare_closure(entry))
    while isinstance(closure, functools.partial):
        closure = closure.func
    described = closure
    if is_ours(getattr(closure, "__module__", None)):  # not a user's op under one of our names
        described = getattr(type(tape), str(entry.name), None) or closure
    words = inspect.cleandoc(described.__doc__ or "").partition(">>>")[0].strip()
    source = ""
    with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or not a function
        source = textwrap.dedent(inspect.getsource(closure)).rstrip()
    return words, source
