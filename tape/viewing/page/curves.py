"""The curves that the page can draw: rows of like tensors, and what makes them alike."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tape.callers import some_of
from tape.core import Tensor
from tape.viewing.labels import printable
from tape.viewing.page.flow import Flow
from tape.viewing.page.loops import Uses
from tape.viewing.page.names import Names, stem
from tape.viewing.page.repetition import Loop

_FEWEST = 3  # tensors of a curve that belongs to no loop


class Curve(NamedTuple):
    name: str
    about: str
    tensors: list[Tensor]
    is_shown: bool  # before the reader chooses


def curves(flow: Flow, loops: list[Loop], names: Names) -> list[Curve]:
    """One for each result of a loop's step, and for the results elsewhere that are alike."""
    found = [curve for loop in loops for curve in _of_loop(flow, loop, names)]
    placed = {x for curve in found for x in curve.tensors}
    found += _elsewhere(flow, [y for y in flow.makers if y not in placed], names)
    return sorted(found, key=lambda curve: not curve.is_shown)


def doubts(loops: list[Loop], unknown: list[Uses], names: Names) -> list[str]:
    """What the page does not know about the steps, for the reader."""
    said = []
    if unknown:
        weights = some_of([*dict.fromkeys(names.labels[uses.tensor] for uses in unknown)], 3)
        said.append(
            f"The ops between the uses of {weights} differ, so the page does not know what a time "
            "step is. Choose a tensor to follow."
        )
    if not all(loop.is_certain for loop in loops):
        said.append(
            "A loop starts and ends on the same op, so the page does not know where its steps "
            "end, and does not fold them. Choose a tensor to follow, or name your state."
        )
    if any(not _is_marked(loop, x) for loop in loops if loop.is_certain for x in loop.states):
        said.append(
            "A state with no name is taken to be what its loop ends on. If yours is another "
            "tensor, choose it."
        )
    return said


def _is_marked(loop: Loop, state: Tensor) -> bool:
    """Whether it has a name, or starts as a tensor of the user's."""
    first = loop.series[state][0]
    return bool(state.name) or (first is not None and first.is_leaf and first.requires_grad)


def _of_loop(flow: Flow, loop: Loop, names: Names) -> Iterator[Curve]:
    states = dict.fromkeys([*loop.states, *loop.rivals])
    role = "a state" if loop.is_certain else "perhaps the state"
    for last in states | loop.series:
        about = f"{_origin(flow, last, names)}, {role if last in states else 'in each step'}"
        tensors = [x for x in loop.series[last] if x is not None]
        is_shown = last in states or bool(last.name and states)
        yield Curve(names.in_loop[last], about, tensors, is_shown)


def _elsewhere(flow: Flow, results: list[Tensor], names: Names) -> Iterator[Curve]:
    """Results are alike if they have one name, or else come of one op on the same weights."""
    bearers = Counter(y.name for y in results)
    groups: dict[Hashable, list[Tensor]] = defaultdict(list)
    for y in results:
        at = flow.makers[y]
        if y.name:
            name = printable(y.name) if bearers[y.name] > 1 else stem(printable(y.name))
            groups[name, id(flow.layer(y))].append(y)
        else:
            entry = flow.entries[at]
            weights = tuple(id(x) for x in entry.inputs if x.is_leaf and flow.readers[x][2:])
            groups[flow.kinds[at], weights, [*map(id, entry.outputs)].index(id(y))].append(y)
    for tensors in groups.values():
        if len(tensors) >= _FEWEST:
            first, last = (printable(y.name or "") for y in (tensors[0], tensors[-1]))
            op = printable(flow.entries[flow.makers[tensors[0]]].name)
            name = names.with_layer(tensors[0], first if first == last else stem(first)) or op
            which = "each of this name" if first else "every one"
            about = f"{_origin(flow, tensors[-1], names)}, {which} in the tape's order"
            yield Curve(name, about, tensors, bool(first))


def _origin(flow: Flow, y: Tensor, names: Names) -> str:
    """As in "result of matmul with W in encoder"."""
    entry = flow.entries[flow.makers[y]]
    leaves = [x for x in entry.inputs if x.is_leaf and flow.readers[x][1:]]
    weight = f" with {names.labels[leaves[0]]}" if leaves else ""
    layer = names.paths.get(id(flow.layer(y)))
    return f"result of {printable(entry.name)}{weight}{f' in {layer}' if layer else ''}"
