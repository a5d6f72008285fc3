"""All that the page is told. Tensors, ops, groups, rules and pictures go by their index."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Tensor
from tape.graph import Graph
from tape.viewing.labels import is_number, norm, number, printable
from tape.viewing.page import calls, names
from tape.viewing.page.dry_run import dry_run
from tape.viewing.page.folding import Group, fold
from tape.viewing.page.pictures import Pictures
from tape.viewing.part import Part


@np.errstate(all="ignore")
def gather(g: Graph, part: Part, output: Tensor | None, grad: ArrayLike | None) -> dict[str, Any]:
    entries = list(g)
    root, loops = fold(entries, g.module_calls)
    paths = names.module_paths([module for module, _, _ in g.module_calls])
    labels = names.tensor_names(entries, loops, paths, part.labels)
    pictures = Pictures(side=32 if len(part.entries) <= 300 else 12)
    moved, untold = calls.moved_leaves(g, entries)
    run = dry_run(g, part._replace(labels=labels), output, grad, pictures, bool(moved))
    if not run.replayed and g.finished:  # something has changed, and it may be these
        moved |= untold

    kinds = {x: box.kind for box in part.boxes for x in box.outputs}
    ids = {x: index for index, x in enumerate(kinds)}
    boxes = {box.position: box for box in part.boxes if box.position is not None}
    first = min(boxes, default=0)
    rules: dict[tuple[str, str], int] = {}
    notes = [*part.notes, *run.notes]
    if stale := [labels[x] for x in ids if x in moved]:
        listed = ", ".join(stale[:6]) + (f" and {len(stale) - 6} more" if len(stale) > 6 else "")
        notes.append(f"These may have moved since, so their values are left out: {listed}.")

    def tensor(x: Tensor) -> dict[str, Any]:
        kind = "parameter" if id(x) in paths and x.requires_grad else kinds[x]
        return {
            "label": labels[x],
            "kind": "number" if is_number(x) else "result" if kind == "op" else kind,
            "shape": x.shape,
            "value": None if x in moved else pictures.add(x.data),
            "shares": [
                (source if isinstance(source, str) else source - first, added, total)
                for source, added, total in run.shares.get(x, ())
            ],
        }

    def op(position: int) -> dict[str, Any]:
        box, entry = boxes[position], entries[position]
        return {
            "name": box.title,
            "inputs": [ids[x] for x in box.inputs],
            "outputs": [ids[x] for x in box.outputs],
            "roles": calls.roles(entry),
            "settings": calls.settings(entry),
            "rule": rules.setdefault(calls.rule(entry), len(rules)),
            "ran": position in run.ran,
        }

    def group(one: Group) -> Any:
        if not one.children and one is not root:
            return one.start - first
        kind = "" if one.module is None else printable(type(one.module).__name__)
        path = paths.get(id(one.module), kind)
        step = f"{'step' if one.in_time else 'repeat'} {one.step}"
        inside = [x for x in one.children if x.stop > first and x.start < first + len(boxes)]
        return {
            "title": step if one.step else path,
            "detail": path if one.step else kind * (kind != path),
            "step": one.step,
            "children": list(map(group, inside)),
        }

    states = [
        {"name": name, "tensors": [None if x is None else ids.get(x) for x in state]}
        for loop in loops
        for name, state in zip(names.state_names(loop), loop.states, strict=True)
    ]
    return {
        "notes": notes,
        "first": first,
        "output": None if run.output is None else labels[run.output],
        "replayed": run.replayed,
        "tensors": list(map(tensor, ids)),
        "ops": list(map(op, boxes)),
        "tree": group(root),
        "states": states,
        "sequences": [(ids[x], [number(norm(at)) for at in dx]) for x, dx in run.finished.items()],
        "rules": list(rules),
        "pictures": list(pictures.found),
    }
