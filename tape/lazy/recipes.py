"""What a lazy graph remembers of an op call: its program, for arguments of some specs.

A tensor is read where it lies. Arrays, numbers and lists of numbers are *data*, which each call
copies. Draws, and checks of data, cannot wait, and so are done in Python at the call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, repeat, zip_longest
from typing import Any, NamedTuple

import numpy as np

from tape import trees
from tape.callers import is_built_in
from tape.core import Tensor
from tape.lazy.pending import SharedSpec
from tape.machine import passes, routine
from tape.plain_graph import PlainGraph
from tape.recorder.refusal import Refusal
from tape.recorder.symbolic_graph import SymbolicGraph, TensorSpec
from tape.recorder.traced_function import Input, Purpose, TracedFunction, add_product, add_rows
from tape.tracing import foreign, primitives
from tape.tracing.program import CONSTANT, INPUT, Node

NUMBERS = {int, float, np.int32, np.int64, np.float32, np.float64}
_IN_LISTS = NUMBERS | {bool}


class Unsupported(Exception):
    """A call must run at once. If a recording was refused, that is the argument."""


class CannotWait(Refusal):
    """The op is pure, and yet is better run at its call, or must be."""


class Cut(NamedTuple):
    """The product for which a pass stops, with the nodes that come `before` it."""

    before: list[Node]
    left: Node
    matrix: int  # among the inputs
    transposed: bool
    result: Node


def _cut(nodes: list[Node], matrix: int, transposed: bool, result: Node) -> Cut:
    early = passes.needed(nodes, result.inputs[:1])
    return Cut([x for x in nodes if x in early], result.inputs[0], matrix, transposed, result)


def is_numbers(x: object) -> bool:
    """Whether it is a list that counts as an array."""
    return type(x) is list and bool(x) and _IN_LISTS.issuperset(map(type, x))


class Recipe:
    """The routine of a `call`, whose tensors have the `specs` given, by id.

    Any other tensor is data. Numbers of the `fixed` types are settings, and this is for their
    values alone. Its `inputs` are the tensors among the arguments, those that the op has
    `closed_over`, and then what `prepare` returns.
    """

    settings = ""  # the values that it is for, spelled out

    def __init__(
        self, g: SymbolicGraph, function: Callable[..., object], call: tuple[object, object],
        specs: dict[int, SharedSpec], fixed: set[type], shared: Callable[..., SharedSpec],
    ) -> None:  # fmt: skip
        stand_ins = {key: g.tensor(spec, in_place=True) for key, spec in specs.items()}
        for y in stand_ins.values():
            y.defers = y.is_leaf
        given = list(stand_ins.values())
        arguments: list[int | Node] = []  # in the order of the call: a tensor's id, or data's node

        def stand_in(x: Any) -> object:
            if id(x) in stand_ins:
                arguments.append(id(x))
                return stand_ins[id(x)]
            if isinstance(x, Tensor):
                given.append(g.tensor(TensorSpec.of(x, False), in_place=False))
            elif type(x) in NUMBERS or is_numbers(x) or isinstance(x, np.ndarray):
                given.append(g.data(x))
            else:
                return x
            arguments.append(g.data_of(given[-1]).value)
            return x if type(x) in fixed else given[-1]

        args, kwargs = trees.mapped(stand_in, call, is_numbers)
        self.is_built_in = is_built_in(function)
        traced = TracedFunction(g, function, args, kwargs, given, Purpose.OP, self.is_built_in)
        self.guard, self.traced = traced.guard, traced
        self.name = traced.names[0] if len(traced.names) == 1 else traced.name
        self.closed_over, self.asks_for_mode = list(g.closed_over), g.was_asked_for_mode
        outputs = zip(traced.outputs, chain(traced.wanted, repeat(False)), strict=False)
        self.results = [shared(y.shape, y.dtype, wanted, False) for y, wanted in outputs]
        if not self.results or any(x.primitive is foreign.python for x in traced.backward):
            raise CannotWait("has no result, or needs Python in its backward pass")

        by_id = {key: traced.inputs[i] for i, key in enumerate(specs)}
        unused = Node(INPUT, (), {})  # a tensor that comes twice is used at its first place
        self.inputs = [by_id.pop(x, Input(unused)) for x in arguments if type(x) is int]
        self.inputs += [traced.inputs[x] for x in self.closed_over]
        self.in_slots, data = len(self.inputs), [x for x in arguments if type(x) is Node]
        fed = self._split_off(data)
        self.inputs += map(Input, fed)
        self.places = [at for at, x in enumerate(arguments) if type(x) is int]  # in the call
        self.places += [len(arguments)] * len(self.closed_over)
        self.places += [arguments.index(x) if x in data else len(arguments) for x in fed]
        self.routine = self._routine()
        self.address, self.size = self.routine.address, self.routine.size
        if not self.address:
            raise CannotWait("is too large to gain from waiting")
        flat = tuple, None, (None,) * len(self.results)
        self.is_single = traced.is_plain and traced.structure is None
        self.is_flat = traced.is_plain and traced.structure == flat

    def _split_off(self, data: list[Node]) -> list[Node]:
        """Make `_steps` of what cannot wait. Returns the values that the rest needs from them."""
        traced, forward = self.traced, self.traced.forward
        checks = [node for x in forward if x.primitive is primitives.index for node in _check_of(x)]
        checked = passes.needed(forward + checks, checks)
        early = data + [x for x in forward + checks if x in checked and x not in data]
        if any(x.primitive in (INPUT, foreign.kernel) for x in early[len(data) :]):
            raise CannotWait("checks the values of a tensor")
        self._dtypes = [x.dtype for x in data]
        self.varies = any(map(passes.is_draw, early))
        place = {node: i for i, node in enumerate(early)}
        self._steps = [
            (passes.function_of(node), [place[x] for x in node.inputs])
            for node in early[len(data) :]
        ]
        for node in early:
            if node.primitive is not CONSTANT:
                node.primitive, node.inputs = INPUT, ()
        ends = [node for x in self.inputs for node in x.handed_on]
        ends += [*traced.outputs, *[x.total[1] for x in self.inputs if x.total]]
        traced.forward, traced.backward = map(passes.merge_products, (forward, traced.backward))
        needed = passes.needed(traced.forward + traced.backward, ends)
        self.computed = {x for x in needed if x.primitive is not INPUT}
        fed = [x for x in early if x in needed and x.primitive is INPUT]
        self._fed = [(place[x], x.dtype) for x in fed]
        self.has_data = bool(self._steps or fed)
        return fed

    def _routine(self) -> routine.Routine:
        """Of copies of the nodes, since a whole log's plan needs them as they are."""
        traced, twins = self.traced, dict[Node, Node]()
        for x in [*traced.forward, *traced.backward, *[x.value for x in self.inputs]]:
            twins.setdefault(x, passes.cloned(x, twins))

        def copies(nodes: Sequence[Node]) -> list[Node]:
            return [twins[x] for x in nodes]

        def copied(x: Input) -> routine.Argument:
            shares = {add: copies(nodes) for add, nodes in x.shares}
            total = x.total and (twins[x.total[0]], twins[x.total[1]])
            product, rows = shares.get(add_product, ()), shares.get(add_rows, ())
            return routine.Argument(twins[x.value], total, x.reach, product, rows)

        inputs, seeds = list(map(copied, self.inputs)), [x and twins[x] for x in traced.seeds]
        outputs = list(zip_longest(copies(traced.outputs), seeds))
        flags = {mask: twins[flag] for mask, flag in traced.flags.items()}
        forward, backward = copies(traced.forward), copies(traced.backward)
        made = routine.Routine(forward, backward, inputs, self.in_slots, outputs, flags)
        own = {twin: x for x, twin in twins.items()}
        self.cuts = [
            one and _cut(nodes, one.matrix, one.transposed, own[one.result])
            for one, nodes in zip(made.products, (traced.forward, traced.backward), strict=True)
        ]
        return made

    def prepare(self, g: PlainGraph, data: list[object]) -> list[bytes]:
        """Check a call's data and draw for it. Returns the inputs that are left, as whole words."""
        if self.traced.draws:
            self.traced.draws.rng = g.rng
        try:
            values = list(map(np.asarray, data, self._dtypes))
            for function, places in self._steps:
                values.append(np.asarray(function(*map(values.__getitem__, places))))
        except (ArithmeticError, LookupError, TypeError, ValueError):  # the op will say what
            raise Unsupported from None
        pieces = [values[i].astype(dtype, copy=False).tobytes() for i, dtype in self._fed]
        return [piece + bytes(-len(piece) % 8) for piece in pieces]


def _check_of(index: Node) -> list[Node]:
    """Nodes that fail if this one's ids, which are data that nothing has checked, are wrong."""
    x, *ids = index.inputs
    if not ids or not all(one.primitive is INPUT for one in ids):
        return []
    nothing = Node(CONSTANT, (), {"array": np.empty(x.shape, [])})
    return [nothing, Node(primitives.index, (nothing, *ids), index.params)]
