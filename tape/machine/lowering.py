"""Each primitive as calls of kernels on views. Whatever has no kernel is left to NumPy."""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from tape.kernels import Array, arrays, matmul, products, rows, stacks, threads
from tape.kernels.jit import Kernel
from tape.kernels.jit.codegen import DType
from tape.machine.emitting import (
    DTYPES,
    FLOATS,
    PER_ENTRY,
    Arguments,
    Call,
    Emitter,
    forked,
    pieces,
)
from tape.machine.memory import CONSTANTS, WHOLE, Buffer, View, aligned, nbytes
from tape.tracing import foreign, moving, primitives
from tape.tracing.primitives import ARRAY, BOOL, INTEGER
from tape.tracing.products import plus_product
from tape.tracing.program import CONSTANT, INPUT, RESULT, Node
from tape.tracing.trace import Primitive

_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
_FORMULAS: dict[DType, set[object]] = {  # those that have kernels for other dtypes than floats
    INTEGER: {np.add, np.subtract, np.multiply, np.where, *_COMPARISONS},
    BOOL: {np.logical_and, np.logical_or, np.logical_not},
}
_REDUCTIONS: dict[Primitive, Kernel] = {
    primitives.sum: arrays.sum,
    primitives.max: arrays.max,
    primitives.argmax: arrays.argmax,
}
_TALL = 48  # rows for each thread, from which they share the rows of a product, not its columns
_STREAMED = 8  # rows. A product with fewer takes as long, if it must wait for its matrix
IN_KERNELS = "by rows", "by column", "packed"  # the methods of multiplying that need no Python


def _assign(function: Callable[..., Array], y: Array, *xs: Array) -> None:
    result = function(*xs)
    if np.shape(result) != y.shape:
        raise ValueError(f"a result of shape {y.shape} came to have the shape {np.shape(result)}")
    np.copyto(y, result)


def _matrix_bytes(nodes: list[Node]) -> int:
    """Of all the right sides of products. A matrix and its transpose count once."""
    sides = [node.inputs[1] for node in nodes if node.primitive is primitives.matmul]
    matrices = {x.inputs[0] if x.primitive is primitives.transpose else x for x in sides}
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in matrices)


class Lowering(Emitter):
    """Turns nodes into calls. What is packed from the `fixed` inputs of a loop is packed `once`."""

    def __init__(
        self, nodes: list[Node], until: dict[Node, float], given: dict[Node, View],
        fixed: Iterable[Node], thread_count: int,
    ) -> None:  # fmt: skip
        super().__init__(nodes, until, thread_count)
        self.constants: list[tuple[Buffer, Array]] = []
        self.once: list[Call] = []
        self._given, self._fixed = given, {given[x].buffer for x in fixed}
        self._least_rows = _STREAMED if _matrix_bytes(nodes) > matmul.room_in_cache() else 1
        self._packed: dict[Node, View] = {}
        self._turns: dict[
            tuple[Node, int], View
        ] = {}  # where a matrix's products count their turns
        self._results: dict[Node, list[View]] = {}  # of others' kernels

    def lower(self, node: Node) -> None:
        """Nodes come in their order."""
        view = None
        if node.primitive is foreign.kernel:
            self._kernel(node)
        else:
            view = self._as_view(node) or self._by_kernels(node) or self._in_python(node)
        if view:
            view.buffer.until = max(view.buffer.until, self._until.get(node, -1))
            self.views[node] = view
        self._now += 1

    def _as_view(self, node: Node) -> View | None:
        """What seldom needs a call, and so works for any dtype."""
        primitive, params = node.primitive, node.params
        if primitive is INPUT:
            return self._given[node]
        if primitive is CONSTANT:
            return self._constant(params["array"])
        if primitive is RESULT:
            position: int = params["position"]
            return self._results[node.inputs[0]][position]
        if primitive is foreign.unset:
            return View.like(node)
        if not node.inputs:
            return None
        x = self.views[source := node.inputs[0]]
        if primitive is primitives.reshape:
            return x.reshaped(node.shape) or self.dense(source).dense(*node.shape)
        if primitive is primitives.transpose:
            return x.permuted(params["axes"])
        if primitive is primitives.broadcast:
            return x.broadcast(node.shape)
        if primitive is primitives.index and len(node.inputs) == 1:
            return x.sliced(params["key"])
        if primitive is primitives.cast:
            self.copy(x, y := self._target(node))
            return y
        return None

    def _by_kernels(self, node: Node) -> View | None:
        is_ours = all(x.dtype in DTYPES for x in (*node.inputs, node))
        return _METHODS.get(node.primitive, Lowering._entrywise)(self, node) if is_ours else None

    # Entry by entry

    def _entrywise(self, node: Node) -> View | None:
        formula, xs = node.primitive.formula, [self.views[x] for x in node.inputs]
        if formula is None or formula not in _FORMULAS.get(xs[-1].dtype, [formula]):
            return None
        if formula in _FORMULAS[BOOL] and any(x.dtype != BOOL for x in xs):
            return None
        y = xs[0]
        is_alike = (y.shape, y.dtype) == (node.shape, node.dtype)
        overlaps = any(x.buffer is y.buffer and x != y for x in xs)
        has_place = node in self._homes or node in self._targets
        if not is_alike or overlaps or has_place or not self._is_spent(y):
            y = self._target(node, dense=False)
        self._loop(node.primitive.name, formula, y, xs)
        return y

    # Moving entries

    def _constant(self, array: Array) -> View:
        content = array.flat[:1].reshape(()) if array.size and not any(array.strides) else array
        view = View.like(content, CONSTANTS)
        if self.constants:
            view.buffer.offset = aligned(self.constants[-1][0].offset + self.constants[-1][0].size)
        view.buffer.until = math.inf
        self.constants.append((view.buffer, content))
        return view.broadcast(array.shape)

    def _concatenate(self, node: Node) -> View:
        y = self._target(node, dense=False)
        for x, key in pieces(node):
            self.copy(self.views[x], y.sliced(key))
        return y

    def _take_rows(self, node: Node) -> View | None:
        if not _picks_rows(node):
            return None
        y = self._target(node)
        self._by_rows(arrays.take, self.dense(node.inputs[0]), self.dense(node.inputs[1]), y)
        return y

    def _update(self, node: Node) -> View | None:
        """`put` or `add_at`."""
        x, values, *ids = node.inputs
        is_put = node.primitive is primitives.put
        if x.dtype not in FLOATS or (ids and (is_put or not _picks_rows(node))):
            return None
        y = self._writable(node, 0)
        if ids:
            self._by_rows(rows.add_rows, y, self.dense(ids[0]), self.dense(values))
            if math.prod(ids[0].shape) > rows.LONG:  # it may need memory for wider sums
                self.calls[-1] = Call("add_at", rows.add_at, self.calls[-1].arguments, "")
        elif is_put:
            self.copy(self.views[values], y.sliced(node.params["key"]))
        else:
            part = y.sliced(node.params["key"])
            self._loop("add", np.add, part, [part, self.views[values]])
        return y

    def _by_rows(self, kernel: Kernel, table: View, ids: View, picked: View) -> None:
        width = math.prod(table.shape[1:])
        matrices = table.dense(table.shape[0], width), picked.dense(ids.size, width)
        self._emit(kernel, matrices[0], ids.dense(ids.size), matrices[1], explain=_index_again)

    def _in_range(self, node: Node) -> View:
        ids, refuse = self.dense(node.inputs[0]), node.params["refuse"]
        explain = functools.partial(node.primitive.function, refuse=refuse)
        self._emit(rows.all_below, ids.dense(ids.size), node.params["count"], explain=explain)
        return ids

    # Reductions and products

    def _reduce(self, node: Node) -> View | None:
        (x,) = node.inputs
        axes = [axis for axis, size in enumerate(x.shape) if size != node.shape[axis]] or [0]
        before, after = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
        are_adjacent = before * after == math.prod(node.shape)
        if x.dtype not in FLOATS or 0 in x.shape or not are_adjacent:
            return None
        result = y = self._target(node)
        if node.primitive is primitives.sum and node.dtype != FLOATS[1]:
            result = View.new(y.shape, FLOATS[1])
        blocks = (view := self.dense(x)).dense(before, view.size // (before * after), after)
        kernel, work = _REDUCTIONS[node.primitive], blocks.size * PER_ENTRY
        self._share_rows(kernel, work, blocks, result.dense(before, after))
        self.copy(result, y)
        return y

    def _matmul(self, node: Node) -> View | None:
        if (method := method_of(node, "loop" if self._fixed else "program")) not in IN_KERNELS:
            return self._stack(node) if method == "stack" else None
        a, b = node.inputs
        (m, k), n, right, y = a.shape, b.shape[1], self.views[b], self._target(node)
        if method == "by column":
            self._emit(products.matvec, self.dense(a), self.dense(b).dense(k), y.dense(m))
            return y
        transposed = right.T.is_dense
        matrix = right.T.dense(n, k) if transposed else self.dense(b)
        left = self.dense(a)

        def turns(first: int) -> View:
            """Each thread counts its own."""
            view = self._turns.setdefault((b, first), View.new((1,), INTEGER))
            view.buffer.pinned = True
            return view

        if method == "packed":
            panels = self._panels(b, matrix, transposed)
            if m >= _TALL * self._threads and m > n:
                every = 0, panels.shape[0]
                self._share(
                    products.multiply_again, m * k * n, m,
                    lambda i, j: (left.rows(i, j), panels, y.rows(i, j), turns(i), *every),
                )  # fmt: skip
                return y

            def columns(first: int, last: int) -> Arguments:
                return left, panels, y, turns(first), 4 * first, min(4 * last, panels.shape[0])

            work = max(m, self._least_rows) * k * n
            self._share(products.multiply_again, work, -(-panels.shape[0] // 4), columns)
            return y
        x, row, work = left.dense(k), y.dense(n), self._least_rows * k * n
        if nbytes(matrix) < matmul.CACHED:
            views = (matrix, x, row) if transposed else (x, matrix, row)
            self._emit(products.matvec if transposed else products.vecmat, *views)
        elif transposed:
            self._share(
                products.matvec_again, work, n,
                lambda i, j: (matrix.rows(i, j), x, row.rows(i, j), turns(i)),
            )  # fmt: skip
        else:
            parts, count = View.new((products.PIECES, n), y.dtype), products.PIECES
            self._share(
                products.vecmat_again, work, count, lambda i, j: (x, matrix, parts, turns(i), i, j)
            )
            self._emit(products.add_parts, parts, row)
        return y

    def _panels(self, node: Node, matrix: View, transposed: bool) -> View:
        """A matrix packed, which is done once."""
        if node not in self._packed:
            (k, n), start = node.shape, len(self.calls)
            panels = self._packed[node] = View.new(
                products.panels_shape(k, n, node.dtype), node.dtype
            )
            self._share(
                products.pack_some, k * n * PER_ENTRY, panels.shape[0],
                lambda *bounds: (matrix, transposed, panels, *bounds),
            )  # fmt: skip
            if matrix.buffer in self._fixed:
                self.once += self.calls[start:]
                del self.calls[start:]
        return self._packed[node]

    def _stack(self, node: Node) -> View:
        sides = [
            self.views[x] if min(self.views[x].strides) >= 0 else self.dense(x) for x in node.inputs
        ]
        (a, b), y = sides, self._target(node)
        while not (how := stacks.route(a.shape, a.strides, b.shape, b.strides, y.dtype)):
            a, b = (self._copied(x.broadcast(y.shape[:-2] + x.shape[-2:])) for x in (a, b))
        flat = [x.dense(stacks.span(x.shape, x.strides)) for x in ((b, a) if how.swaps else (a, b))]
        c, scratch = y.dense(*how.c), (how.scratch,)
        self._share(
            how.kernel, stacks.work(a.shape, b.shape), how.c[0],
            lambda *bounds: (*flat, c, View.new(scratch, y.dtype), *how.numbers, *bounds),
        )  # fmt: skip
        return y

    def _plus_product(self, node: Node) -> View | None:
        _, a, b = node.inputs
        (m, k), n, left = a.shape, b.shape[1], self.views[a].T
        if not (left.is_dense and matmul.adds_outer_products(m, k, n, "program")):
            return None
        y = self._writable(node, 0)
        factors = left.dense(k, m), self.dense(b)

        def part(first: int, last: int) -> Arguments:
            scratch = [View.new(x, y.dtype) for x in products.outer_products_scratch(k, n, y.dtype)]
            return *factors, *scratch, y.dense(m, n), 16 * first, min(16 * last, m)

        self._share(products.add_outer_products, m * k * n, -(-m // 16), part)
        return y

    # Others' kernels, and Python

    def _kernel(self, node: Node) -> None:
        written = node.params["written"]
        views = [
            self._writable(node, at) if at in written else self.dense(x)
            for at, x in enumerate(node.inputs)
        ]
        views = [view.dense(*view.shape) for view in views]
        kernel, parts = node.params["function"], node.params["parts"]
        calls = [
            Call(
                kernel.__name__, kernel, tuple(views[at] if is_array else at for is_array, at in x)
            )
            for x in parts
        ]
        if node.params["rowwise"]:
            self._share_rows(kernel, views[0].size * threads.PER_ENTRY, *calls[0].arguments)
        else:
            self.calls += forked([[call] for call in calls]) if self._threads > 1 else calls
        self._results[node] = [views[at] for at in written]

    def _in_python(self, node: Node) -> View | None:
        """None is for a call that has no result."""
        primitive, xs = node.primitive, [self.views[x] for x in node.inputs]
        name = getattr(node.params.get("function"), "__name__", primitive.name)
        function = functools.partial(primitive.update or primitive.function, **node.params)
        y = None
        if primitive.update:
            y = xs[0] = self._writable(node, 0)
        elif node.dtype.itemsize:
            function, xs = functools.partial(_assign, function), [y := self._target(node), *xs]
        self.calls.append(Call(name, function, tuple(xs), ""))
        return y


def method_of(product: Node, caller: matmul.Caller = "program") -> matmul.Method:
    a, b = product.inputs
    return matmul.method(a.shape, b.shape, product.dtype, caller=caller)


def _picks_rows(node: Node) -> bool:
    first, *rest = node.params["key"]
    return first is ARRAY and set(rest) <= {WHOLE, Ellipsis} and node.inputs[-1].dtype == INTEGER


def _index_again(table: Array, ids: Array, _: Array) -> None:
    table.take(ids, 0)


_METHODS: dict[Primitive, Callable[[Lowering, Node], View | None]] = {
    primitives.concatenate: Lowering._concatenate,
    primitives.index: Lowering._take_rows,
    primitives.put: Lowering._update,
    primitives.add_at: Lowering._update,
    primitives.matmul: Lowering._matmul,
    plus_product: Lowering._plus_product,
    moving.in_range: Lowering._in_range,
} | dict.fromkeys(_REDUCTIONS, Lowering._reduce)
