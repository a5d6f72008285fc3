"""What a lazy graph remembers of an op call: its program, for arguments of some forms.

A tensor is read where it lies. Arrays, numbers and lists of numbers are *data*, which each call
copies. Draws, and checks of data, cannot wait, and so are done in Python at the call.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from tape import trees
from tape.core import Tensor
from tape.kernels import Array
from tape.machine import passes
from tape.machine.routine import Input, Routine
from tape.ops.selection import set_padding_row
from tape.tracing import Untraceable, fused, primitives
from tape.tracing.program import CONSTANT, INPUT, Node
from tape.tracing.trace import Shape
from tape.transforms.recorded import piled
from tape.transforms.recording import Leaf, NotCompilable, Recorder

NUMBERS = {int, float, np.int32, np.int64, np.float32, np.float64}
_IN_LISTS = NUMBERS | {bool}
PRODUCT, ROWS = 0, 1  # the kinds of share that wait for the end of a backward pass
_IDS = 256  # calls whose checks a recipe remembers
_MOST = 20_000  # forms, inputs and outputs that are remembered


class Form:
    """What a recipe depends on in a tensor. Equal forms are one object, which is quick to hash.

    The gradient of a tensor that is `outside` its batch can wait until all the calls have run.
    """

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], wanted: bool, outside: bool = False,
        is_sparse: bool = False, padding: int | None = None,
    ) -> None:  # fmt: skip
        self.shape, self.dtype, self.wanted = shape, dtype, wanted
        self.outside, self.is_sparse, self.padding = outside, is_sparse, padding
        self.example = np.broadcast_to(np.zeros((), dtype), shape)


class Book(dict[Any, Any]):
    """Recipes and forms by their keys, and recipes by their addresses. None is for no recipe."""

    def __init__(self, recording: bool) -> None:
        self.recording, self.weight = recording, 0
        self.quick: dict[Any, tuple[Form, int]] = {}  # of the small recipes with just one result
        self.variants: Counter[Any] = Counter()  # how often a call was recorded, by its key

    @staticmethod
    def current(recording: bool) -> Book:
        """A full one is put aside, and lasts as long as the graphs that use it."""
        if _books[recording].weight > _MOST:
            _books[recording] = Book(recording)
        return _books[recording]

    def form(self, *facts: Any) -> Form:
        if facts not in self:
            self[facts], self.weight = Form(*facts), self.weight + 1
        return self[facts]  # type: ignore[no-any-return]

    def learn(self, key: Any, *call: Any) -> Recipe | None:
        """Record a call. If that fails, the plain tape will run it, or raise its usual error."""
        try:
            recipe = Recipe(self, *call)
            self[recipe.address] = recipe
            self.weight += len(recipe.inputs) + len(recipe.forms)
        except (NotCompilable, Untraceable, Exception):
            recipe, self.weight = None, self.weight + 1
        self[key] = recipe
        return recipe


_books = [Book(False), Book(True)]  # by whether a graph records


def is_numbers(x: Any) -> bool:
    """Whether it is a list that counts as an array."""
    return type(x) is list and bool(x) and _IN_LISTS.issuperset(map(type, x))


class Recipe:
    """The routine of `function(g, *args, **kwargs)`, whose tensors have the `forms` given.

    Any other tensor is data. With `fixed`, numbers are settings, and this is for their values
    alone. The routine's `inputs` are the tensors, and then what `prepare` returns.
    """

    for_ids: Callable[..., tuple[bytes, ...]] | None = None

    def __init__(
        self, book: Book, function: Callable[..., Any], training: bool, args: Any, kwargs: Any,
        forms: dict[Tensor, Form], fixed: bool,
    ) -> None:  # fmt: skip
        g = Recorder(book.recording, training)
        tensors: list[Any] = []
        data: list[Node] = []
        arguments: list[Any] = []  # in the order of the call: data, and None for a tensor
        stand_ins = {x: _stand_in(g, form) for x, form in forms.items()}

        def traced(x: Any) -> Any:
            if isinstance(x, Tensor) and x in stand_ins:
                tensors.append(x)
                arguments.append(None)
                return stand_ins[x]
            is_number = type(x) in NUMBERS or is_numbers(x)
            if not (is_number or isinstance(x, Tensor | np.ndarray)):
                return x
            example = x if isinstance(x, Tensor) else np.asarray(x)
            array = g.program.input(example.shape, example.dtype)
            array.weak, array.writable = type(x) in (int, float, list), False
            data.append(array.value)
            arguments.append(array.value)
            return x if fixed and is_number else g.wrap(array) if isinstance(x, Tensor) else array  # type: ignore[arg-type]

        try:
            args, kwargs = trees.mapped(traced, (args, kwargs), is_numbers)
            with g.guarding_data(), g.ops.inside():
                with g:
                    results, self.structure = trees.flatten(function(g, *args, **kwargs))
                if g.closed_over or not all(isinstance(y, Tensor) for y in results):
                    raise NotCompilable
                self.name = [function.__name__, *[entry.name for entry in g]][len(g) == 1]
                forward = g.program.nodes.copy()
                values = [g.program.node(y.data) for y in results]
                outputs = list(zip(values, map(g.seed, results), strict=True))
                g.trace_backward()
                inputs = {x: _input(g, y, forms[x]) for x, y in stand_ins.items()}
        finally:
            g.finish()
        backward = g.program.nodes[len(forward) :]
        self.forms = [book.form(y.shape, y.dtype, y.requires_grad) for y in results]
        self._random, self._lock = g.random, threading.Lock()
        # A tensor that comes twice is used at its first place.
        given = [inputs.pop(x, Input(Node(INPUT, (), {}))) for x in tensors]
        ends = values + [node for x in given for node in (*x.share, *(x.total or ()))]
        fed = self._split_off(forward, backward, data, ends)
        given += map(Input, fed)
        self.places = [at for at, x in enumerate(arguments) if x is None]  # of inputs, in the call
        self.places += [arguments.index(x) if x in data else len(arguments) for x in fed]
        self.inputs = [(x.value.shape, x.value.dtype) for x in given]
        self._routine = routine = Routine(forward, backward, given, len(tensors), outputs)
        self.address, self.size = routine.address, routine.size
        self.is_flat = self.structure == (tuple, None, (None,) * len(results))
        if not routine.address:
            raise NotCompilable

    def _split_off(
        self, forward: list[Node], backward: list[Node], data: list[Node], ends: list[Node]
    ) -> list[Node]:
        """Make `_steps` of what cannot wait. Returns the values that the rest needs from them."""
        checks = [node for x in forward if x.primitive is primitives.index for node in _check_of(x)]
        found = passes.needed(forward + checks, checks)
        early = data + [x for x in forward + checks if x in found and x not in data]
        if any(x.primitive is INPUT for x in early[len(data) :]):
            raise NotCompilable  # it looks at a tensor's values
        is_ids = all(x.dtype.kind == "i" and not x.shape for x in data)
        is_ids = is_ids and not any(x.primitive is fused.python for x in early)
        place = {node: i for i, node in enumerate(early)}
        self._steps = [
            (_function(node), [place[x] for x in node.inputs]) for node in early[len(data) :]
        ]
        for node in early:
            if node.primitive is not CONSTANT:
                node.primitive, node.inputs = INPUT, ()
        needed = passes.needed(forward + backward, ends)
        fed = [x for x in early if x in needed and x.primitive is INPUT]
        self._fed = [(place[x], x.dtype) for x in fed]
        self.has_data = bool(self._steps or fed)
        if is_ids and data:  # the same few come again and again
            self.for_ids = functools.lru_cache(_IDS)(functools.partial(self.prepare, None))
        return fed

    def prepare(self, g: Any, *data: Any) -> tuple[bytes, ...]:
        """Check a call's data and draw for it. Returns the inputs that are left, as whole words."""
        values = list(map(np.asarray, data))
        if self._steps:
            with self._lock:
                self._random[:] = [g]
                try:
                    for function, places in self._steps:
                        values.append(np.asarray(function(*map(values.__getitem__, places))))
                finally:
                    self._random.clear()
        pieces = [values[i].astype(dtype, copy=False).tobytes() for i, dtype in self._fed]
        return tuple([piece + bytes(-len(piece) % 8) for piece in pieces])


def _stand_in(g: Recorder, form: Form) -> Leaf:
    y: Leaf = g.stand_in(form, form.wanted, Leaf)  # type: ignore[arg-type]
    y.rows = [] if form.is_sparse else None
    set_padding_row(y, form.padding)
    return y


def _input(g: Recorder, x: Leaf, form: Form) -> Input:
    kind, share, node = -1, [], g.program.node
    if x.rows and not x.products:
        ids, rows = x.piled_rows()
        kind, share = ROWS, [ids.astype(np.intp), rows.astype(x.dtype)]
    elif x.products and form.outside and not x.rows:
        kind, share = PRODUCT, [side.astype(x.dtype) for side in piled(x.products, x.shape)]
    elif x.has_grad:
        _ = x.grad
    total = None if x.total is None else (node(x.earlier_gradient), node(x.total))
    return Input(node(x.data), total, kind, tuple(map(node, share)))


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
    if node.primitive is fused.kernel:
        raise NotCompilable
    return functools.partial(node.primitive.function, **node.params)
