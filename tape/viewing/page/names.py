"""The page's names for modules and tensors, which say where in the model each belongs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from tape.core import Tensor
from tape.state.members import ModuleBase, members
from tape.viewing.labels import distinct, label_tensors, printable, result_names
from tape.viewing.page.flow import Flow
from tape.viewing.page.repetition import Loop, Series


class Names:
    """A parameter goes by its path, and a result with no name by its op. `h@2` is h in step 2."""

    def __init__(self, flow: Flow, loops: list[Loop], called: Iterable[object]) -> None:
        self._flow, self.paths = flow, _module_paths(called)
        layers: dict[str, set[int]] = defaultdict(set)  # in which each name is given
        for y in flow.makers:
            if y.name and id(flow.layer(y)) in self.paths:
                layers[y.name].add(id(flow.layer(y)))
        self._ambiguous = {layer for found in layers.values() if len(found) > 1 for layer in found}

        self.in_loop: dict[Tensor, str] = {}  # of the results of each last step, without its number
        seen = Counter[str]()
        for loop in loops:
            by_op = self._by_op(loop.steps[-1])
            for last in dict.fromkeys([*loop.states, *loop.series]):
                self.in_loop[last] = distinct(self._given(loop.series[last]) or by_op[last], seen)

        # Each kind of name replaces those before it: the op's, a loop's, the user's, and a path.
        folded = [loop for loop in loops if loop.is_certain]
        times = {
            at: f"@{time}"
            for loop in folded
            for time, step in enumerate(loop.steps, 1)
            for at in step
        }
        names = self._by_op(at for at in range(len(flow.entries)) if at not in times)
        for at, time in times.items():
            names |= result_names(flow.entries[at], printable(flow.entries[at].name) + time)
        in_steps = {
            x: f"{self.in_loop[last]}@{time}"
            for loop in folded
            for last in (*loop.series, *loop.states)
            for time, x in enumerate(loop.series[last])
            if x is not None and self._fits(x, time, loop.series[last])
        }
        names |= in_steps
        given = {x: printable(x.name) for x in (*flow.readers, *flow.makers) if x.name}
        bearers = Counter(given.values())
        for x, name in given.items():
            if bearers[name] == 1:
                names[x] = name
            elif x not in in_steps:
                at = flow.makers[x] if x in flow.makers else flow.readers[x][0]
                names[x] = self.with_layer(x, name) + times.get(at, "")
        names |= {x: self.paths[id(x)] for x in flow.readers if id(x) in self.paths}
        self.labels = label_tensors(flow.entries, names, constant="const")  # `c0` is like a state

    def with_layer(self, x: Tensor, name: str) -> str:
        """Where layers give the same names, each name goes with the path of its own."""
        layer = id(self._flow.layer(x))
        return f"{self.paths[layer]}.{name}" if layer in self._ambiguous else name

    def _given(self, series: Series) -> str:
        """The user's name for like tensors: h, if all are h, or h1 and h2, or they start as h0."""
        first, *later = series
        named = [x for x in later if x is not None and x.name]
        if named:
            name, is_shared = printable(named[-1].name), named[0].name == named[-1].name
            return self.with_layer(named[-1], name if is_shared and named[1:] else stem(name))
        if first is None or not first.name or first in self._flow.makers:
            return ""
        return re.sub(r"(?<=.)_?(0|₀|\[0\]|\(0\))$", "", printable(first.name))

    def _fits(self, x: Tensor, time: int, series: Series) -> bool:
        """Whether `x` goes by the name of its likes, which must not be that of another op."""
        if time != 1 or self._given(series):
            return time > 0 or x not in self._flow.makers
        kinds = {self._flow.kinds[self._flow.makers[y]][0] for y in series[1:] if y is not None}
        return len(kinds) == 1

    def _by_op(self, positions: Iterable[int]) -> dict[Tensor, str]:
        """`mul2` is the result of the second `mul` among these entries."""
        entries = [self._flow.entries[at] for at in positions]
        totals, counts = Counter(printable(entry.name) for entry in entries), Counter[str]()
        names: dict[Tensor, str] = {}
        for entry in entries:
            counts[op := printable(entry.name)] += 1
            names |= result_names(entry, f"{op}{counts[op]}" if totals[op] > 1 else op)
        return names


def stem(name: str) -> str:
    """A name without the number at its end."""
    return re.sub(r"(?<=.)[_ ]?[\[(]?[0-9₀-₉]+[\])]?$", "", name)


def _module_paths(called: Iterable[object]) -> dict[int, str]:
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
