"""The groups that entries fold into: calls of modules, and the steps of loops."""

from dataclasses import dataclass, field

from tape.viewing.page.flow import Flow
from tape.viewing.page.repetition import Loop


@dataclass(eq=False)
class Span:
    """The entries from `start` up to `stop`: one entry, a call of a module, or a step of a loop."""

    start: int
    stop: int
    children: list["Span"] = field(default_factory=list)
    module: object = None
    step: int | None = None  # from 1
    in_time: bool = False  # whether the steps hand a state on


def fold(flow: Flow, loops: list[Loop]) -> Span:
    """The tree of groups. A step that is one call of a module is one group."""
    groups = [Span(call.start, call.stop, module=call.module) for call in flow.calls]
    calls = {(group.start, group.stop): group for group in groups}  # the outermost
    for loop in loops:
        for number, step in enumerate(loop.steps, 1):
            if (group := calls.get((step.start, step.stop))) is None:
                groups.append(group := Span(step.start, step.stop))
            group.step, group.in_time = number, bool(loop.states)

    items: list[Span] = []
    groups.sort(key=lambda group: (group.stop, -group.start))
    groups.reverse()
    for position in range(len(flow.entries)):
        items.append(Span(position, position + 1))
        while groups and groups[-1].stop == position + 1:
            group = groups.pop()
            while items and items[-1].start >= group.start:
                group.children.append(items.pop())
            group.children.reverse()
            items.append(group)
    return Span(0, len(flow.entries), items)
