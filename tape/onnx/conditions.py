"""Telling a check of sizes from a branch on them.

A model raises where one of its conditions fails. After a check, such as `assert T <= 512`, so does
the function. After a branch it goes on, and the model would be useless there. To see which it is,
the function is recorded again at sizes that fail the condition. No result depends on this search:
a branch that it misses leaves a model that raises.
"""

from collections.abc import Callable, Iterator

from tape.onnx.sizes import Sizes

Axes = dict[str, int]  # the size of each dynamic axis
_TRIES = 3  # recordings for each condition
_USUAL = {*range(34), *[2**power + more for power in range(5, 32) for more in (0, 1)]}


def objection(sizes: Sizes, works_at: Callable[[Axes], bool]) -> str | None:
    """Why the model would not take the sizes that the function takes, if that can be seen."""
    if not sizes.conditions:
        return None
    broken = []  # at each choice of sizes, the conditions that fail
    for axes in _choices(sizes):
        values = sizes.variables.values(axes)
        broken.append((axes, [one for one in sizes.conditions if not one.holds(values)]))
    for condition, line in sizes.conditions.items():
        failing = [(axes, failed) for axes, failed in broken if failed[:1] == [condition]]
        for axes, _ in sorted(failing, key=lambda x: len(x[1]))[:_TRIES]:
            if works_at(axes):
                return (
                    f"{line or 'in the model'}, what happens depends on whether "
                    f"{condition.text(sizes.variables)}. The model can go only the examples' way, "
                    f"and so would fail with {_listed(axes)}. Give axes of equal size one name, "
                    "choose with g.where or np.minimum, or rule the other sizes out with an assert"
                )
    for name, example in sizes.examples.items():
        others = [failed for axes, failed in broken if axes[name] != example]
        if all(others):
            condition = max((failed[0] for failed in others), key=list(sizes.conditions).index)
            return (
                f"{sizes.conditions[condition] or 'in the model'}, the function needs "
                f"{condition.text(sizes.variables)}, which leaves the axis {name!r} no size but "
                f"{example}. Take that size from the input's shape, or do not make it dynamic"
            )
    return None


def _listed(axes: Axes) -> str:
    return " and ".join(f"{name}={n}" for name, n in axes.items())


def _choices(sizes: Sizes) -> Iterator[Axes]:
    """Sizes at which an answer is likely to change: of one axis, of equal ones, and of all."""
    examples = sizes.examples
    polynomials = [x for one in sizes.variables for x in one.operands]
    polynomials += [one.polynomial for one in sizes.conditions]
    marks = {abs(x.constant) for x in polynomials} | {*examples.values()}
    numbers = _USUAL | {n + step for n in marks for step in (-1, 0, 1, n)}
    least = {one.operation: one.least or 0 for one in sizes.variables if not one.operands}
    groups: list[tuple[str, ...]] = [(name,) for name in examples]
    groups += [tuple(name for name in examples if examples[name] == n) for n in examples.values()]
    for n in sorted(numbers):
        for group in dict.fromkeys([*groups, tuple(examples)]):
            if all(n >= least[name] for name in group):
                yield examples | dict.fromkeys(group, n)
    for n in 1, 2, 3:  # for axes that must keep their difference or their ratio
        yield {name: size + n for name, size in examples.items()}
        yield {name: size * (n + 1) for name, size in examples.items()}
