"""The page's names for modules and tensors, which say where in the model each belongs."""

from collections import Counter
from typing import Any

from tape.core import Entry, Tensor
from tape.nn.members import members
from tape.nn.module import Module
from tape.viewing.labels import is_number, printable
from tape.viewing.page.folding import Loop


def module_paths(modules: list[Any]) -> dict[int, str]:
    """The path of each module and parameter, by its id. Outermost modules go by their class."""
    inside = {id(m): (m, list(members(m))) for m in modules if isinstance(m, Module)}
    owned = {id(part) for _, parts in inside.values() for _, part in parts}
    roots = [found for key, found in inside.items() if key not in owned]
    paths: dict[int, str] = {}
    seen: Counter[str] = Counter()
    for root, parts in roots:
        name = paths[id(root)] = _numbered(printable(type(root).__name__), seen)
        is_all = len(roots) == 1 and any(isinstance(part, Module) for _, part in parts)
        for path, part in parts:
            paths.setdefault(id(part), printable(path if is_all else f"{name}.{path}"))
    return paths


def state_names(loop: Loop) -> list[str]:
    """Each state's name, without the number of a step: h, if it starts as h0."""
    names = []
    for count, state in enumerate(loop.states, 1):
        given = [x.name for x in [*state[1:], state[0]] if x is not None and x.name]
        name = printable(given[0]).rstrip("0123456789₀₁₂₃₄₅₆₇₈₉_[]() ") if given else ""
        names.append(name or ("state" if len(loop.states) == 1 else f"state{count}"))
    return names


def tensor_names(
    entries: list[Entry], loops: list[Loop], paths: dict[int, str], plain: dict[Tensor, str]
) -> dict[Tensor, str]:
    """A parameter goes by its path, and a result with no name by its op. `h@2` is h in step 2."""
    times = {at: s.step for loop in loops for s in loop.steps for at in range(s.start, s.stop)}
    states = {
        x: f"{name}@{t}"
        for loop in loops
        for name, state in zip(state_names(loop), loop.states, strict=True)
        for t, x in enumerate(state)
        if x is not None
    }
    tensors = {x for entry in entries for x in (*entry.inputs, *entry.outputs)}
    given = Counter(printable(x.name) for x in tensors if x.name)
    ops = Counter((str(entry.name), times.get(at)) for at, entry in enumerate(entries))
    counts: Counter[tuple[str, int | None]] = Counter()
    seen: Counter[str] = Counter()
    names: dict[Tensor, str] = {}
    for at, entry in enumerate(entries):
        key = str(entry.name), times.get(at)
        counts[key] += 1
        op = printable(entry.name) + (str(counts[key]) if ops[key] > 1 else "")
        time = f"@{times[at]}" if at in times else ""
        results = {y: f".{i}" * (len(entry.outputs) > 1) for i, y in enumerate(entry.outputs)}
        for x in (*entry.inputs, *entry.outputs):
            if x in names:
                continue
            if id(x) in paths:
                name = paths[id(x)]
            elif x.name:
                name = printable(x.name) + time * (given[printable(x.name)] > 1)
            elif x in states or x in results:
                name = states.get(x) or op + results[x] + time
            else:
                name = plain[x] if x.requires_grad else plain[x].replace("c", "const")
            names[x] = plain[x] if is_number(x) else _numbered(name, seen)
    return names


def _numbered(name: str, seen: Counter[str]) -> str:
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}#{seen[name]}"
