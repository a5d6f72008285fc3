"""A function's program, forward and backward; what its inputs and outputs stand for; its guard."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tape import trees
from tape.callers import name_of, stack, users_line
from tape.core import Tensor
from tape.core.deferred import joined_products, joined_rows
from tape.kernels import Array
from tape.recorder.guard.builder import GuardBuilder
from tape.recorder.refusal import CompileError, Failure, Refusal
from tape.recorder.symbolic_graph import WITH_OPS, InPlace, SymbolicGraph, unmarked
from tape.tracing import Traced, Untraceable, primitives
from tape.tracing.program import Node

Source = int | Tensor  # an argument's position, or a tensor that the function closes over
Add = Callable[[Tensor, Array, Array], None]  # adds a share to a gradient
_Leaf = Literal["tensor", "argument", "constant", "array", "scalar", "number"]  # of a result


class Purpose(enum.Enum):
    STEP = "a whole step: forward, and backward at once from the loss"
    ENTRY = "one entry of a graph, any of whose results may get a gradient"
    CELL = "the body of a loop over time"
    OP = "one call in a lazy graph's log"
    LOG = "a whole log, of whose results it is known which get a gradient"
    EXPORT = "a forward pass that is written to a file"


class Share(NamedTuple):
    """A part of a gradient that is handed on after the run, as `add(tensor, *values)`."""

    add: Add
    nodes: list[Node]


def add_rows(x: Tensor, ids: Array, rows: Array) -> None:
    x.accumulate(rows, at=ids)


def add_product(x: Tensor, left: Array, right: Array) -> None:
    x.accumulate_product(left, right)


class Input(NamedTuple):
    """An argument, or a tensor that the function closes over.

    One that is read `in_place` has its gradient added to where that lies, but for the `shares` that
    wait. Any other is copied in, and its whole `gradient` is copied out.
    """

    value: Node
    reach: int = 0  # a bit for each output whose gradient leads to it
    gradient: Node | None = None
    in_place: bool = False
    total: tuple[Node, Node] | None = None  # its gradient as an input, and with our part added
    shares: Sequence[Share] = ()

    @property
    def handed_on(self) -> list[Node]:
        """The values that Python reads after the backward pass."""
        return [self.gradient] if self.gradient else [x for one in self.shares for x in one.nodes]


def loss_in(result: object, name: str) -> Tensor:
    """What a function that leaves backward to us must return first."""
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, Tensor) or loss.size != 1:
        found = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
        raise CompileError(
            f"tape.compile: {name} must return a scalar loss, or a tuple that starts "
            f"with one, not {found}. For inference, pass backward=False"
        )
    return loss


class TracedFunction:
    """Runs `fn(g, *args, **kwargs)` and its closures, or raises a `Refusal` and has no effect.

    `given` are the stand-ins among the arguments, which `g` has made. A function that is `trusted`
    is one of ours, and needs no guard.

    forward, backward  the nodes of each pass
    inputs             by source
    outputs            the tensors that `fn` returned, and then its traced arrays
    wanted, seeds      for each of those tensors: whether it takes a gradient, and the input for it
    flags              by mask, the input that says whether any of those outputs got a gradient
    """

    def __init__(
        self, g: SymbolicGraph, fn: Callable[..., object], args: Sequence[object],
        kwargs: dict[str, object], given: Sequence[Tensor | Traced], purpose: Purpose,
        trusted: bool = False, name: str = "",
    ) -> None:  # fmt: skip
        self.name, self.purpose = name or name_of(fn), purpose
        builder = GuardBuilder(g.stands_for, runs_once=purpose is Purpose.EXPORT)

        def run() -> None:
            before = self._visible(g, (args, kwargs), given)
            with g, g.ops.inside(self.name, fn) if purpose in (Purpose.OP, Purpose.LOG) else g:
                result = fn(g, *args, **kwargs)
            if self._visible(g, (args, kwargs), given) != before:
                raise Refusal("changes one of its arguments", "Return the new value")
            tensors = self._note_results(g, result, given)
            self.names, self.forward = [entry.name for entry in g], g.program.nodes.copy()
            if purpose is Purpose.STEP and g.recording and not g.finished:
                g.backward(loss_in(result, self.name))
            builder.turn_to_closures(g.closed_over)
            with g.ops.inside():
                self._trace_backward(g, tensors, given)

        others = [x for x in trees.flatten((args, kwargs))[0] if not _is_among(x, given)]
        guarded = run if trusted else lambda: builder.follow([fn, *others], run)
        try:
            g.record_from(guarded, not trusted, is_whole_step=purpose is Purpose.STEP)
        except (Refusal, Untraceable, Exception) as stop:
            raise _explained(stop, builder.first_line) from stop
        has_numbers = any(isinstance(x, int | float | np.generic) for x in given)
        if has_numbers and (builder.found.asks_kinds or builder.found.catches):
            did = "takes a number, and may ask what kind of thing it is"
            raise Refusal(did, "Do without `try`, `getattr` and `Iterable`", builder.first_line)
        if builder.found.catches and any(map(_may_raise, self.forward)):  # a plan would, past it
            did = "catches errors, and checks ids or values"
            raise Refusal(did, "Catch them outside it", builder.first_line)
        self.guard, self.draws = builder.guard, g.draws
        self.tensor_args = [i for i, x in enumerate(given) if isinstance(x, Tensor)]

    def _visible(self, g: SymbolicGraph, call: object, given: Sequence[object]) -> list[object]:
        """What a caller would find changed in its arguments and its graph."""
        leaves, structure = trees.flatten(call)
        tensors = [(x.requires_grad, x.name) for x in given if isinstance(x, Tensor)]
        nodes = [g.data_of(x).value for x in given]
        graph = self.purpose in (Purpose.STEP, Purpose.EXPORT) or (g.mode, [*vars(g)])
        return [list(map(id, leaves)), structure, tensors, nodes, graph]

    def _note_results(
        self, g: SymbolicGraph, result: object, given: Sequence[object]
    ) -> list[Tensor]:
        leaves, self.structure = trees.flatten(result)
        arguments = {id(x): i for i, x in enumerate(given) if self.purpose is Purpose.ENTRY}
        tensors, arrays, places = list[Tensor](), list[Traced](), dict[int, int]()
        self._layout: list[tuple[_Leaf, Any]] = []
        for x in leaves:
            if id(x) in arguments:
                self._layout.append(("argument", arguments[id(x)]))
            elif isinstance(x, Tensor):
                if id(x) not in places or self.purpose is Purpose.CELL:
                    places[id(x)] = len(tensors)
                    tensors.append(g.ours(x))
                self._layout.append(("tensor", places[id(x)]))
            elif issubclass(type(x), Traced):
                kind: _Leaf = "scalar" if isinstance(x, np.generic) else "array"
                self._layout.append(("number" if x.weak else kind, len(arrays)))
                arrays.append(x)
            elif x is None or isinstance(x, np.ndarray | np.generic | int | float | str):
                self._layout.append(("constant", copy.copy(x)))
            else:
                cure = "Return tensors, arrays and numbers, in tuples, lists or dicts"
                raise Refusal(f"returns a {type(x).__name__}", cure)
        self.outputs = [g.program.node(g.data_of(x)) for x in (*tensors, *arrays)]
        self.wanted = [y.requires_grad for y in tensors]
        self.is_plain = len(tensors) == len(leaves)
        link, logits = getattr(tensors[0] if tensors else None, "logits", ("", None))
        self.link: str = link if given and logits is given[0] else ""  # see `Tensor.logits`
        return tensors

    def _trace_backward(
        self, g: SymbolicGraph, tensors: list[Tensor], given: Sequence[Tensor | Traced]
    ) -> None:
        self.seeds = [None if self.purpose is Purpose.STEP else g.seed(y) for y in tensors]
        bits: dict[Tensor, int] = {}
        for i, y in enumerate(tensors):
            if self.seeds[i]:
                bits[y] = bits.get(y, 0) | 1 << i
        reach = g.trace_backward(bits)
        is_certain = self.purpose in (Purpose.STEP, Purpose.LOG)  # which results get a gradient
        sources: list[tuple[Source, object]] = [*enumerate(given), *g.closed_over.items()]
        self.inputs = {
            source: self._input(g, x, -1 if is_certain else reach.get(x, 0))
            if isinstance(x, Tensor)
            else Input(g.program.node(x))
            for source, x in sources
        }
        self.flags = {mask: g.program.node(flag) for mask, flag in g.flags.items()}
        self.backward = g.program.nodes[len(self.forward) :]

    def _input(self, g: SymbolicGraph, x: Any, reach: int) -> Input:
        node, shares, is_cell = g.program.node, list[Any](), self.purpose is Purpose.CELL
        if type(x) is not InPlace:
            gradient = node(x.grad) if x.has_grad or (is_cell and x.requires_grad) else None
            return Input(node(x.array), reach if gradient else 0, gradient)
        rows, x.deferred.rows = x.deferred.rows and joined_rows(x.deferred.rows), []
        if x.deferred.products and (self.purpose is Purpose.STEP or not x.defers):
            _ = x.grad
        products = x.deferred.products
        if len(products) > 1 and not is_cell:
            products = [joined_products(products, x.shape)]
        for factors in products:
            shares.append((add_product, [side.astype(x.dtype) for side in factors]))
        if rows:
            shares.append((add_rows, [rows[0].astype(np.intp), rows[1].astype(x.dtype)]))
        before = x.earlier_gradient
        total = None if before is None else (node(before), node(x.total))
        shares = [Share(add, list(map(node, values))) for add, values in shares]
        return Input(node(x.array), reach, None, True, total, shares)

    def rebuilt(
        self, tensors: Sequence[object], arrays: Sequence[Any] = (), args: Sequence[object] = (),
        as_is: bool = False,
    ) -> Any:  # fmt: skip
        """What the function returned, with these tensors, arrays and arguments in it.

        An array becomes a number where the function returned one, unless it is to stay `as_is`.
        """
        if not self.is_plain:
            tensors = [
                tensors[at] if kind == "tensor"
                else args[at] if kind == "argument"
                else copy.copy(at) if kind == "constant"
                else arrays[at] if kind == "array" or as_is
                else arrays[at][()] if kind == "scalar"
                else arrays[at].item()
                for kind, at in self._layout
            ]  # fmt: skip
        return trees.rebuild(self.structure, iter(tensors))

    def only_looked_up(self) -> set[int]:
        """The ids of the closed-over tensors that give rows, and that backward does not read."""
        whole = [x for x in self.forward if not _is_lookup(x)] + self.backward
        read = {x for node in whole for x in node.inputs}
        read.update(node for x in self.inputs.values() for node in x.handed_on)
        inputs = self.inputs.items()
        return {id(x) for x, one in inputs if isinstance(x, Tensor) and one.value not in read}

    def forget_nodes(self) -> None:
        """They take more memory than a plan that is made from them."""
        del self.forward, self.backward, self.inputs, self.outputs, self.seeds, self.flags


def _is_among(x: object, others: Sequence[object]) -> bool:
    return issubclass(type(x), Tensor | Traced) and any(x is one for one in others)


def _is_lookup(node: Node) -> bool:
    return node.primitive is primitives.index and len(node.inputs) > 1


def _may_raise(node: Node) -> bool:
    return node.primitive.effect or _is_lookup(node)


def _explained(stop: BaseException, first_line: str) -> Refusal:
    """With the user's line. It holds no frame, as it is kept."""
    place = users_line(stop) or first_line
    if isinstance(stop, Refusal):
        code = next((frame.f_code for frame, line in stack(stop) if line), None)
        if code and stop.cure == WITH_OPS and "record" in code.co_names:  # it has yet to record
            stop = unmarked(code.co_name)
        return Refusal(stop.did, stop.cure, stop.place or place)
    if not isinstance(stop, Untraceable):
        return Failure(f"raises {stop!r} on stand-ins", "Rewrite that line", place)
    what, *ops = stop.args
    if ops:
        return Refusal(f"the op {ops[0]!r} uses {what}", "Rewrite that line", place)
    cure = (
        "Choose with g.where, compute with the graph's ops, or work the value out before the "
        "call and pass it in. For a size or a switch, close over it in place of passing it"
    )
    return Refusal(f"uses the value of an argument in Python, through {what}", cure, place)
