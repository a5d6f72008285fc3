"""A function's program, forward and backward; what its inputs and outputs stand for; its guard."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tape import trees
from tape.callers import stack, users_line
from tape.compiler.guard import Guard, Walk
from tape.compiler.recorder import WITH_OPS, InPlace, Recorder, unmarked
from tape.compiler.refusal import CompileError, Refusal
from tape.core import Tensor, lending
from tape.core.deferred import joined_products, joined_rows
from tape.kernels import Array
from tape.tracing import Traced, Untraceable, primitives
from tape.tracing.program import Node

Source = Any  # an argument's position, or a tensor that the function closes over


class Use(enum.Enum):
    STEP = "a whole step: forward, and backward at once from the loss"
    ENTRY = "one entry of a graph, any of whose results may get a gradient"
    CELL = "the body of a loop over time"
    OP = "one call in a lazy graph's log"
    EXPORT = "a forward pass that is written to a file"
    LOG = "a whole log, of whose results it is known which get a gradient"


class Share(NamedTuple):
    """A part of a gradient that is handed on after the run, as `add(tensor, *values)`."""

    add: Callable[..., None]
    nodes: list[Node]


def add_whole(x: Tensor, dx: Array) -> None:
    x.accumulate(dx)


def add_rows(x: Tensor, ids: Array, rows: Array) -> None:
    x.accumulate(rows, at=ids)


def add_product(x: Tensor, left: Array, right: Array) -> None:
    x.accumulate_product(left, right)


class Input(NamedTuple):
    """An argument, or a tensor that the function closes over."""

    value: Node
    in_place: bool = False  # whether it is read where it lies; or else it is copied in
    total: tuple[Node, Node] | None = None  # its gradient as an input, and with our shares added
    shares: Sequence[Share] = ()
    reach: int = 0  # a bit for each output whose gradient leads to it


class Failure(Refusal):
    """The function has raised its `__cause__`: a plain mistake, or one that only stand-ins meet."""


def loss_in(result: Any, name: str) -> Tensor:
    """What a function that leaves backward to us must return first."""
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, Tensor) or loss.size != 1:
        found = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
        raise CompileError(
            f"tape.compile: {name} must return a scalar loss, or a tuple that starts "
            f"with one, not {found}. For inference, pass backward=False"
        )
    return loss


def name_of(fn: Any) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))


class Recording:
    """Runs `fn(g, *args, **kwargs)` and its closures, or raises a `Refusal` and has no effect.

    `given` are the stand-ins among the arguments, which `g` has made. A function that is `trusted`
    is one of ours, and needs no guard. For a log, the results at the positions `seeded` get a
    gradient.

    forward, backward  the nodes of each pass
    inputs             by source
    outputs            the tensors that `fn` returned, and then its traced arrays
    wanted, seeds      for each of those tensors: whether it takes a gradient, and the input for it
    flags              by mask, the input that says whether any of those outputs got a gradient
    gradients          of a log, by position, the whole gradient of each output that gets any
    """

    def __init__(
        self, g: Recorder, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any],
        given: list[Any], use: Use, trusted: bool = False, *, name: str = "",
        seeded: Collection[int] | None = None,
    ) -> None:  # fmt: skip
        self.name, self.use, self.random = name or name_of(fn), use, g.random
        g.is_whole_step, walk, outside = use is Use.STEP, Walk(), lending.recorder.get()
        self.guard: Guard = walk.guard

        def run() -> None:
            tensors = self._trace_forward(g, fn, (args, kwargs), given)
            walk.turn_to_closures(g.closed_over)
            with g.ops.inside():
                self._trace_backward(g, tensors, given, seeded)

        try:
            lending.recorder.set(g)
            g.program.hides_values = not trusted
            if trusted:
                run()
            else:
                others = [x for x in trees.flatten((args, kwargs))[0] if not _is_among(x, given)]
                walk.follow([fn, *others], run, runs_once=use is Use.EXPORT)
        except (Refusal, Untraceable, Exception) as stop:
            raise _explained(stop, walk.first_line) from stop
        finally:
            lending.recorder.set(outside)
            g.program.hides_values = False
            g.finish()
        has_numbers = any(isinstance(x, int | float | np.generic) for x in given)
        if has_numbers and (walk.reach.asks_kinds or walk.reach.catches):
            did = "takes a number, and may ask what kind of thing it is"
            raise Refusal(did, "Do without `try`, `getattr` and `Iterable`", walk.first_line)
        if walk.reach.catches and any(map(_may_raise, self.forward)):  # a plan would raise past it
            did = "catches errors, and checks ids or values"
            raise Refusal(did, "Catch them outside it", walk.first_line)
        self.size = len(g.program.nodes)

    def _trace_forward(self, g: Recorder, fn: Any, call: Any, given: list[Any]) -> list[Tensor]:
        def visible() -> list[Any]:
            """What a caller would find changed in its arguments and its graph."""
            leaves, structure = trees.flatten(call)
            tensors = [(x.requires_grad, x.name) for x in given if isinstance(x, Tensor)]
            nodes = [g.data_of(x).value for x in given]
            graph = self.use in (Use.STEP, Use.EXPORT) or (g.mode, [*vars(g)])
            return [list(map(id, leaves)), structure, tensors, nodes, graph]

        before = visible()
        with g, g.ops.inside(self.name, fn) if self.use in (Use.OP, Use.LOG) else g:
            result = fn(g, *call[0], **call[1])
        if visible() != before:
            raise Refusal("changes one of its arguments", "Return the new value")
        tensors = self._note_results(g, result, given)
        self.names = [entry.name for entry in g]
        self.forward = g.program.nodes.copy()
        if self.use is Use.STEP and g.recording and not g.finished:
            g.backward(loss_in(result, self.name))
        return tensors

    def _note_results(self, g: Recorder, result: Any, given: list[Any]) -> list[Tensor]:
        leaves, self.structure = trees.flatten(result)
        arguments = {id(x): i for i, x in enumerate(given) if self.use is Use.ENTRY}
        tensors: list[Tensor] = []
        arrays: list[Traced] = []
        self._layout: list[tuple[str, Any]] = []
        places: dict[int, int] = {}
        for x in leaves:
            if id(x) in arguments:
                self._layout.append(("argument", arguments[id(x)]))
            elif isinstance(x, Tensor):
                if id(x) not in places or self.use is Use.CELL:
                    places[id(x)] = len(tensors)
                    tensors.append(g.ours(x))
                self._layout.append(("tensor", places[id(x)]))
            elif type(x) is Traced:
                kind = "number" if x.weak else "scalar" if isinstance(x, np.generic) else "array"
                self._layout.append((kind, len(arrays)))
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
        self.link = link if given and logits is given[0] else ""  # see `Tensor.logits`
        return tensors

    def _trace_backward(
        self, g: Recorder, tensors: list[Tensor], given: list[Any], seeded: Collection[int] | None
    ) -> None:
        node, bits = g.program.node, dict[Tensor, int]()
        self.seeds: list[Node | None] = [None] * len(tensors)
        for i, y in enumerate(tensors if self.use is not Use.STEP else ()):
            if y.requires_grad and (seeded is None or i in seeded):
                self.seeds[i] = g.seed(y)
                bits[y] = bits.get(y, 0) | 1 << i
        reach = g.trace_backward(bits if seeded is None else {})
        sources: dict[Source, Any] = {**dict(enumerate(given)), **g.closed_over}
        self.inputs = {
            source: self._input(g, x, -1 if self.use in (Use.STEP, Use.LOG) else reach.get(x, 0))
            if isinstance(x, Tensor)
            else Input(node(x))
            for source, x in sources.items()
        }
        self.gradients = {
            i: node(y.grad) for i, y in enumerate(tensors) if self.use is Use.LOG and y.has_grad
        }
        self.flags = {mask: node(flag) for mask, flag in g.flags.items()}
        self.backward = g.program.nodes[len(self.forward) :]

    def _input(self, g: Recorder, x: Any, reach: int) -> Input:
        node, shares = g.program.node, list[Any]()
        if type(x) is not InPlace:
            if x.has_grad or (self.use is Use.CELL and x.requires_grad):
                shares.append(Share(add_whole, [node(x.grad)]))
            return Input(node(x.array), False, None, shares, reach if x.has_grad else 0)
        rows, x.deferred.rows = x.deferred.rows and joined_rows(x.deferred.rows), []
        if x.deferred.products and (self.use is Use.STEP or not x.defers):
            _ = x.grad
        products = x.deferred.products
        if len(products) > 1 and self.use is not Use.CELL:
            products = [joined_products(products, x.shape)]
        for factors in products:
            shares.append((add_product, [side.astype(x.dtype) for side in factors]))
        if rows:
            shares.append((add_rows, [rows[0].astype(np.intp), rows[1].astype(x.dtype)]))
        before = x.earlier_gradient
        total = None if before is None else (node(before), node(x.total))
        shares = [Share(add, list(map(node, values))) for add, values in shares]
        return Input(node(x.array), True, total, shares, reach)

    def rebuilt(
        self,
        tensors: Sequence[Any],
        arrays: Sequence[Any] = (),
        args: Any = (),
        as_is: bool = False,
    ) -> Any:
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

    def forget_nodes(self) -> None:
        """They take more memory than a plan that is made from them."""
        del self.forward, self.backward, self.inputs, self.outputs
        del self.seeds, self.flags, self.gradients


def _is_among(x: Any, others: list[Any]) -> bool:
    return issubclass(type(x), Tensor | Traced) and any(x is one for one in others)


def _may_raise(node: Node) -> bool:
    return node.primitive.effect or (node.primitive is primitives.index and len(node.inputs) > 1)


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
