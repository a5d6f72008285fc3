"""All that the page is told. Tensors, ops, groups, rules and pictures go by their index."""

import numpy as np
from numpy.typing import ArrayLike

from tape.callers import some_of
from tape.core import Entry, Tensor
from tape.plain_graph import PlainGraph
from tape.viewing.labels import is_number, norm, number, printable
from tape.viewing.page.calls import OpCall
from tape.viewing.page.curves import curves, doubts
from tape.viewing.page.dry_run import DryRun
from tape.viewing.page.flow import Flow
from tape.viewing.page.folding import Span, fold
from tape.viewing.page.loops import find_loops
from tape.viewing.page.moved import moved_leaves
from tape.viewing.page.names import Names
from tape.viewing.page.pictures import Pictures
from tape.viewing.part import Part

Facts = dict[str, object]  # which becomes JSON


@np.errstate(all="ignore")
def gather(g: PlainGraph, part: Part, output: Tensor | None, grad: ArrayLike | None) -> Facts:
    entries = list(g)
    flow = Flow(entries, g.module_calls)
    loops, unknown = find_loops(flow)
    names = Names(flow, loops, (module for module, _, _ in g.module_calls))
    paths, labels = names.paths, names.labels
    ids = {x: index for index, x in enumerate(part.kinds)}
    first = min(part.entries, default=0)
    pictures = Pictures(side=32 if len(part.entries) <= 300 else 12)
    rules: dict[tuple[str, str], int] = {}

    calls = [OpCall(entry) for entry in entries]
    moved, untold = moved_leaves(g, calls)
    run = DryRun(g, part, labels, pictures)
    notes = part.notes + (run.run(output, grad, bool(moved)) if entries else [])
    if not run.replayed and g.finished:  # something has changed, and it may be these
        moved |= untold
    if stale := [labels[x] for x in ids if x in moved]:
        listed = some_of(stale, 6)
        notes.append(f"These may have moved since, so their values are left out: {listed}.")

    def tensor(x: Tensor) -> Facts:
        kind = "parameter" if id(x) in paths and x.requires_grad else part.kinds[x]
        return {
            "label": labels[x],
            "kind": "number" if is_number(x) else kind,
            "shape": x.shape,
            "value": None if x in moved else pictures.add(x.data),
            "mayBeNewer": x in untold,
            "shares": run.shares[x],
            "exact": run.exact.of(x) if run.replayed else None,
        }

    def op(position: int, entry: Entry) -> Facts:
        return {
            "name": printable(entry.name),
            "inputs": [ids[x] for x in entry.inputs],
            "outputs": [ids[x] for x in entry.outputs],
            "roles": calls[position].roles(),
            "kept": calls[position].kept(),
            "rule": rules.setdefault(calls[position].rule(), len(rules)),
            "ran": position - first in run.ran,
        }

    def group(one: Span) -> Facts:
        kind = "" if one.module is None else printable(type(one.module).__name__)
        path = paths.get(id(one.module), kind)
        step = f"{'step' if one.in_time else 'repeat'} {one.step}"
        inside = [x for x in one.children if x.stop > first and x.start < first + len(part.entries)]
        return {
            "title": step if one.step else path,
            "detail": path if one.step else kind * (kind != path),
            "step": one.step,
            "children": [group(x) if x.children else x.start - first for x in inside],
        }

    drawn = [
        {
            "name": curve.name,
            "about": curve.about,
            "tensors": [ids[x] for x in curve.tensors if x in ids],
            "isShown": curve.is_shown,
        }
        for curve in curves(flow, loops, names)
    ]
    fused = dict.fromkeys(entries[at].inputs[0] for at in part.entries if calls[at].is_recurrent())
    norms = {x: map(norm, run.gradients[x]) for x in fused if x in run.gradients}
    return {
        "notes": notes,
        "first": first,
        "output": None if run.output is None else labels[run.output],
        "replayed": run.replayed,
        "tensors": [tensor(x) for x in ids],
        "ops": [op(position, entry) for position, entry in part.entries.items()],
        "tree": group(fold(flow, [loop for loop in loops if loop.is_certain])),
        "curves": [curve for curve in drawn if curve["tensors"]],
        "doubts": doubts(loops, unknown, names),
        "sequences": [(ids[x], list(map(number, by_step))) for x, by_step in norms.items()],
        "rules": list(rules),
        "pictures": list(pictures.found),
    }
