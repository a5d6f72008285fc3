"""A loop over time as one `Scan`. Its body is recorded once, on stand-ins for any step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tape import tracing, trees
from tape.core import Tensor
from tape.kernels import Array
from tape.machine import motion, passes
from tape.recorder.refusal import Refusal
from tape.tracing import shapes
from tape.tracing.program import RESULT, Node, Program
from tape.tracing.trace import Primitive

SCAN = Primitive("scan", NotImplemented, NotImplemented)
Step = Callable[..., tuple[Tensor, Any]]  # step(state, *entries) gives an output and a state


class Looping(Protocol):
    """What a loop needs of the graph that records."""

    @property
    def program(self) -> Program: ...
    def data_of(self, x: Any) -> Any: ...
    def wrap(self, array: Array) -> Tensor: ...
    def repeatable(self, function: Callable[..., Any], *args: object) -> Any: ...


@dataclass(eq=False)
class Body:
    """One step. It has a place in `inputs` and `outputs` for each part of the state first."""

    inputs: list[Node]
    nodes: list[Node]  # those that differ from step to step
    outputs: list[Node]
    carried: int  # the number of parts in the state


def scanned(
    program: Program, step: shapes.Step, sequences: list[Array], state: list[Array]
) -> tuple[list[Array], list[Array]]:
    """As `Size.loop`. What is the same at each step is worked out before the loop."""
    given, start = [program.node(x) for x in (*state, *sequences)], len(program.nodes)
    before: list[Any] = [program.input(x.shape, x.dtype) for x in state]
    entries: list[Any] = [program.input(x.shape[1:], x.dtype) for x in sequences]
    inputs = [program.node(x) for x in (*before, *entries)]
    ys, after = step(entries, before)
    outputs, made = [program.node(x) for x in (*after, *ys)], program.nodes[start:]
    changing = motion.varying(made, inputs) & passes.ancestors(made, outputs) - {*inputs}
    body = Body(inputs, [x for x in made if x in changing], outputs, len(state))
    read = dict.fromkeys([*[x for node in body.nodes for x in node.inputs], *outputs])
    fixed = [x for x in read if x not in changing and x not in inputs]
    call = Node(SCAN, (*given, *fixed), {"body": body})
    forms = [(x.shape, x.dtype) for x in state]
    forms += [((sequences[0].shape[0], *y.shape), y.dtype) for y in outputs[len(state) :]]
    results = [Node(RESULT, (call,), {"position": i}, *form) for i, form in enumerate(forms)]
    program.nodes += [call, *results]
    arrays: list[Any] = [program.traced(y) for y in results]
    return arrays[len(state) :], arrays[: len(state)]


def over_time(g: Looping, step: Step, sequences: Sequence[Any], state: Any) -> tuple[Tensor, Any]:
    """As `Watcher.loop`.

    A first step that changes the form of the state, as from None, runs before the loop. The loop
    still takes all T steps and passes over its first, since a runtime may fail on a loop of none.
    """

    def run(state: Any, entries: list[Array]) -> tuple[Tensor, Any]:
        return g.repeatable(step, state, *map(like, sequences, entries))  # type: ignore[no-any-return]

    def arrays(tree: Any) -> list[Array]:
        leaves = [x for x in trees.flatten(tree)[0] if _is_value(x)]
        return [g.program.traced(g.program.node(g.data_of(x))) for x in leaves]  # type: ignore[misc]

    def like(example: Any, array: Any) -> Any:
        if isinstance(example, Tensor):
            return g.wrap(array)
        array.weak, array.writable = _kind(example) is float, False
        return array.as_number() if isinstance(example, np.generic) else array

    def as_state(values: list[Array]) -> Any:
        rest = iter(values)
        return trees.mapped(lambda x: like(x, next(rest)) if _is_value(x) else x, first[1])

    def body(entries: list[Array], before: list[Array]) -> tuple[list[Array], list[Array]]:
        result = run(as_state([x.copy() for x in before]), entries[: len(sequences)])
        if not _have_one_form(g, result, first):
            raise Refusal(
                "the cell gives an output or a state of another form at each step",
                "Keep their shapes and dtypes the same from the first step on",
            )
        y, *after = arrays(result)
        if not is_steady:
            pairs = zip([y, *after], [*arrays(first[0]), *before], strict=True)
            y, *after = [np.where(entries[-1], *pair) for pair in pairs]
        return [y], after

    given = arrays(list(sequences))
    first = run(state, [x[0, ...] for x in given])
    if not isinstance(first[0], Tensor):
        raise Refusal("the cell's output is no tensor", "Return a tensor, and then the state")
    if not (is_steady := _have_one_form(g, first[1], state)):
        given += arrays(tracing.arange(given[0].shape[0]) > 0)
    (y,), last = scanned(g.program, body, given, arrays(state if is_steady else first[1]))
    return g.wrap(y), as_state(last)


def _is_value(x: object) -> bool:
    return isinstance(x, Tensor | np.ndarray | np.generic | int | float)


def _kind(x: object) -> type:
    """`float` stands for any of Python's numbers."""
    is_numpy = isinstance(x, np.ndarray | np.generic)
    return Tensor if isinstance(x, Tensor) else np.ndarray if is_numpy else float


def _have_one_form(g: Looping, a: Any, b: Any) -> bool:
    def agree(x: Any, y: Any) -> bool:
        if not (_is_value(x) and _is_value(y)):
            return x is y
        u, v = (g.program.node(g.data_of(one)) for one in (x, y))
        return _kind(x) is _kind(y) and u.dtype == v.dtype and _fit(u.shape, v.shape)

    (xs, first), (ys, second) = trees.flatten(a), trees.flatten(b)
    return first == second and all(map(agree, xs, ys))


def _fit(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Two dynamic sizes may be equal though they look different. A fixed one is another form."""
    kinds = [[*map(shapes.is_size, shape)] for shape in (a, b)]
    return kinds[0] == kinds[1] and a == b
