"""What a lazy graph remembers of an op call: its program, for arguments of some forms.

A tensor is read where it lies. Arrays, numbers and lists of numbers are *data*, which each call
copies. Draws, and checks of data, cannot wait, and so are done in Python at the call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tape import trees
from tape.callers import is_built_in
from tape.compiler.recorder import Form, Recorder
from tape.compiler.recording import Input, Recording, Use, add_product, add_rows
from tape.compiler.refusal import Refusal
from tape.core import Tensor, locks
from tape.kernels import Array
from tape.machine import passes, routine
from tape.tracing import fused, primitives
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


def is_numbers(x: Any) -> bool:
    """Whether it is a list that counts as an array."""
    return type(x) is list and bool(x) and _IN_LISTS.issuperset(map(type, x))


class Recipe:
    """The routine of `function(g, *args, **kwargs)`, whose tensors have the `kinds` given, by id.

    Any other tensor is data. Numbers of the `fixed` types are settings, and this is for their
    values alone. Its `inputs` are the tensors among the arguments, those that the op has
    `closed_over`, and then what `prepare` returns.
    """

    def __init__(
        self, cache: Any, function: Callable[..., Any], training: bool, args: Any, kwargs: Any,
        kinds: dict[int, Any], fixed: set[type],
    ) -> None:  # fmt: skip
        g = Recorder(cache.recording, training)
        stand_ins = {key: g.tensor(kind.form, in_place=True) for key, kind in kinds.items()}
        for y in stand_ins.values():
            y.defers = y.is_leaf
        given: list[Any] = list(stand_ins.values())
        arguments: list[Any] = []  # in the order of the call: a tensor's id, or the node of data

        def traced(x: Any) -> Any:
            is_number = type(x) in NUMBERS or is_numbers(x)
            if id(x) in stand_ins or not (is_number or isinstance(x, Tensor | np.ndarray)):
                arguments.extend([id(x)] * (id(x) in stand_ins))
                return stand_ins.get(id(x), x)
            is_tensor = isinstance(x, Tensor)
            given.append(y := g.tensor(Form.of(x, False), False) if is_tensor else g.data(x))
            arguments.append(g.data_of(y).value)
            return x if type(x) in fixed else y

        args, kwargs = trees.mapped(traced, (args, kwargs), is_numbers)
        self.is_built_in = is_built_in(function)
        found = Recording(g, function, args, kwargs, given, Use.OP, self.is_built_in)
        self.guard, self.found, self._lock = found.guard, found, locks.new_lock()
        self.name = found.names[0] if len(found.names) == 1 else found.name
        self.closed_over, self.asks_for_mode = list(g.closed_over), g.was_asked_for_mode
        wanted = found.wanted + [False] * (len(found.outputs) - len(found.wanted))
        outputs = zip(found.outputs, wanted, strict=True)
        self.kinds = [cache.kind(y.shape, y.dtype, is_wanted, False) for y, is_wanted in outputs]
        if not self.kinds or any(x.primitive is fused.python for x in found.backward):
            raise CannotWait("has no result, or needs Python in its backward pass")

        by_id = {key: found.inputs[i] for i, key in enumerate(kinds)}
        unused = Node(INPUT, (), {})  # a tensor that comes twice is used at its first place
        self.inputs = [by_id.pop(x, Input(unused)) for x in arguments if type(x) is int]
        self.inputs += [found.inputs[x] for x in self.closed_over]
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
        self.is_single = found.structure is None and found.is_plain
        self.is_flat = found.is_plain and found.structure == (tuple, None, (None,) * len(wanted))

    def _split_off(self, data: list[Node]) -> list[Node]:
        """Make `_steps` of what cannot wait. Returns the values that the rest needs from them."""
        forward = self.found.forward
        checks = [node for x in forward if x.primitive is primitives.index for node in _check_of(x)]
        found = passes.needed(forward + checks, checks)
        early = data + [x for x in forward + checks if x in found and x not in data]
        if any(x.primitive in (INPUT, fused.kernel) for x in early[len(data) :]):
            raise CannotWait("checks the values of a tensor")
        self._dtypes = [x.dtype for x in data]
        self.draws = any(_is_draw(x) for x in early)
        place = {node: i for i, node in enumerate(early)}
        self._steps = [
            (_function(node), [place[x] for x in node.inputs]) for node in early[len(data) :]
        ]
        for node in early:
            if node.primitive is not CONSTANT:
                node.primitive, node.inputs = INPUT, ()
        ends = [node for x in self.inputs for share in x.shares for node in share.nodes]
        ends += [*self.found.outputs, *[x.total[1] for x in self.inputs if x.total]]
        self.found.forward, self.found.backward = map(
            passes.merge_products, (forward, self.found.backward)
        )
        needed = passes.needed(self.found.forward + self.found.backward, ends)
        self.steps = {x for x in needed if x.primitive is not INPUT}
        fed = [x for x in early if x in needed and x.primitive is INPUT]
        self._fed = [(place[x], x.dtype) for x in fed]
        self.has_data = bool(self._steps or fed)
        return fed

    def _routine(self) -> routine.Routine:
        """Of copies of the nodes, since a whole log's plan needs them as they are."""
        found, twins = self.found, dict[Node, Node]()
        for x in [*found.forward, *found.backward, *[x.value for x in self.inputs]]:
            sources = tuple(twins[one] for one in x.inputs)
            twins.setdefault(x, Node(x.primitive, sources, x.params, x.shape, x.dtype))

        def copies(nodes: Any) -> Any:
            return nodes and [x and twins[x] for x in nodes]

        def shared(x: Input, add: Any) -> Any:
            return copies(next((share.nodes for share in x.shares if share.add is add), ()))

        inputs = [
            routine.Input(
                twins[x.value],
                copies(x.total),
                x.reach,
                shared(x, add_product),
                shared(x, add_rows),
            )
            for x in self.inputs
        ]
        seeds = copies(found.seeds + [None] * (len(found.outputs) - len(found.seeds)))
        outputs = list(zip(copies(found.outputs), seeds, strict=True))
        flags = {mask: twins[flag] for mask, flag in found.flags.items()}
        passes_ = copies(found.forward), copies(found.backward) or []
        made = routine.Routine(*passes_, inputs, self.in_slots, outputs, flags)
        own = {twin: x for x, twin in twins.items()}
        self.cuts = [
            one and _cut(nodes, one.matrix, one.transposed, own[one.result])
            for one, nodes in zip(made.products, (found.forward, found.backward), strict=True)
        ]
        return made

    def prepare(self, g: Any, data: list[Any]) -> list[bytes]:
        """Check a call's data and draw for it. Returns the inputs that are left, as whole words."""
        try:
            values = list(map(np.asarray, data, self._dtypes))
            with self._lock:
                try:
                    self.found.random[:] = [g]
                    for function, places in self._steps:
                        values.append(np.asarray(function(*map(values.__getitem__, places))))
                finally:
                    self.found.random.clear()
        except (ArithmeticError, LookupError, TypeError, ValueError):  # the op will say what
            raise Unsupported from None
        pieces = [values[i].astype(dtype, copy=False).tobytes() for i, dtype in self._fed]
        return [piece + bytes(-len(piece) % 8) for piece in pieces]


def _is_draw(node: Node) -> bool:
    """Or any other Python that gives a value, which may not be the same each time."""
    return node.primitive is fused.python and node.params["form"] is not None


def _check_of(index: Node) -> list[Node]:
    """Nodes that fail if this one's ids, which are data that nothing has checked, are wrong."""
    x, *ids = index.inputs
    if not ids or not all(one.primitive is INPUT for one in ids):
        return []
    nothing = Node(CONSTANT, (), {"array": np.empty(x.shape, [])})
    return [nothing, Node(primitives.index, (nothing, *ids), index.params)]


def _function(node: Node) -> Callable[..., Array]:
    if node.primitive is CONSTANT:
        return functools.partial(np.asarray, node.params["array"])
    return functools.partial(node.primitive.function, **node.params)
