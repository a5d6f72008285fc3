"""The page's names for modules and tensors, which say where in the model each belongs."""

from collections import Counter
from collections.abc import Iterable

from tape.core import Entry, Tensor
from tape.state.members import ModuleBase, members
from tape.viewing.labels import distinct, label_tensors, printable, result_names
from tape.viewing.page.folding import Loop


def module_paths(called: Iterable[object]) -> dict[int, str]:
    """The path of each module and parameter, by its id. Outermost modules go by their class."""
    modules = {id(module): module for module in called if isinstance(module, ModuleBase)}
    parts = {key: list(members(module)) for key, module in modules.items()}
    owned: set[int] = set()
    for key in reversed(modules):  # an owner's call ends last, and its layers may link back to it
        if key not in owned:
            owned.update(id(member) for _, member in parts[key])
    roots = [key for key in modules if key not in owned]
    paths: dict[int, str] = {}
    seen: Counter[str] = Counter()
    for root in roots:
        name = paths[root] = distinct(printable(type(modules[root]).__name__), seen)
        is_whole_model = len(roots) == 1 and any(isinstance(x, ModuleBase) for _, x in parts[root])
        for path, member in parts[root]:
            paths.setdefault(id(member), printable(path if is_whole_model else f"{name}.{path}"))
    return paths


def state_names(loop: Loop) -> list[str]:
    """Each state's name, without the number of a step: h, if it starts as h0."""
    names = []
    for count, state in enumerate(loop.states, 1):
        given = [x.name for x in [*state[1:], state[0]] if x is not None and x.name]
        name = printable(given[0]).rstrip("0123456789₀₁₂₃₄₅₆₇₈₉_[]() ") if given else ""
        names.append(name or ("state" if len(loop.states) == 1 else f"state{count}"))
    return names


def tensor_labels(
    entries: list[Entry], loops: list[Loop], paths: dict[int, str]
) -> dict[Tensor, str]:
    """A parameter goes by its path, and a result with no name by its op. `h@2` is h in step 2."""
    times = [""] * len(entries)
    for step in (step for loop in loops for step in loop.steps):
        times[step.start : step.stop] = [f"@{step.step}"] * (step.stop - step.start)

    # Each kind of name replaces those before it: the op's, a state's, the user's, and a path.
    names: dict[Tensor, str] = {}
    first_times: dict[Tensor, str] = {}
    ops = [(printable(entry.name), time) for entry, time in zip(entries, times, strict=True)]
    totals, counts = Counter(ops), Counter[tuple[str, str]]()
    for entry, (op, time) in zip(entries, ops, strict=True):
        counts[op, time] += 1
        stem = f"{op}{counts[op, time]}" if totals[op, time] > 1 else op
        names |= {y: name + time for y, name in result_names(entry, stem).items()}
        first_times |= {x: time for x in (*entry.inputs, *entry.outputs) if x not in first_times}
    for loop in loops:
        for name, state in zip(state_names(loop), loop.states, strict=True):
            names |= {x: f"{name}@{t}" for t, x in enumerate(state) if x is not None}
    given = {x: printable(x.name) for x in first_times if x.name}
    bearers = Counter(given.values())
    names |= {x: name + first_times[x] if bearers[name] > 1 else name for x, name in given.items()}
    names |= {x: paths[id(x)] for x in first_times if id(x) in paths}
    return label_tensors(entries, names, constant="const")  # `c0` would look like a state
