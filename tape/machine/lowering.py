"""Each primitive as calls of kernels on views. Whatever has no kernel is left to NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tape.kernels import Array, arrays, blas, products, rows, threads
from tape.machine.emitting import DTYPES, FLOATS, WHOLE, Call, Emitter, pieces
from tape.machine.memory import CONSTANTS, View, aligned
from tape.tracing import fused, primitives
from tape.tracing.primitives import ARRAY, BOOL, INTEGER
from tape.tracing.program import CONSTANT, INPUT, RESULT, Node

_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
_FORMULAS: dict[Any, Any] = {  # those that have kernels for other dtypes than floats
    INTEGER: {np.add, np.subtract, np.multiply, np.where, *_COMPARISONS},
    BOOL: {np.logical_and, np.logical_or, np.logical_not},
}
_WORTH_LEAVING = 4 * threads.WORTH_SPLITTING  # multiply-adds of a product that threads should share
_CACHED = 1 << 18  # bytes of a matrix that any second-level cache holds


def _assign(function: Callable[..., Any], y: Array, *xs: Array) -> None:
    result = function(*xs)
    if np.shape(result) != y.shape:
        raise ValueError(f"a result of shape {y.shape} came to have the shape {np.shape(result)}")
    np.copyto(y, result)


class Lowering(Emitter):
    """Turns nodes into calls."""

    def lower(self, node: Node, position: int) -> None:
        self._now = position
        method = _METHODS.get(node.primitive) or Lowering._entrywise
        is_ours = all(x.dtype in DTYPES for x in (*node.inputs, node))
        view = method(self, node) if is_ours or method in _FOR_ANY_DTYPE else None
        view = self.views[node] = self._on_host(node) if view is None else view
        if isinstance(view, View):
            view.buffer.until = max(view.buffer.until, self._until.get(node, -1))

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
        if (
            not is_alike
            or overlaps
            or node in self._homes
            or node in self._targets
            or not self._is_spent(y)
        ):
            y = self._target(node, dense=False)
        self._loop(node.primitive.name, formula, y, xs)
        return y  # type: ignore[no-any-return]

    def _cast(self, node: Node) -> View:
        self.copy(self.views[node.inputs[0]], y := self._target(node))
        return y

    # Moving entries

    def _input(self, node: Node) -> View:
        return self._given[node]

    def _constant(self, node: Node) -> View:
        array = node.params["array"]
        content = array.flat[:1].reshape(()) if array.size and not any(array.strides) else array
        view = View.new(content.shape, node.dtype, CONSTANTS)
        if self.constants:
            view.buffer.offset = aligned(self.constants[-1][0].offset + self.constants[-1][0].size)
        view.buffer.until = math.inf
        self.constants.append((view.buffer, content))
        return view.broadcast(node.shape)

    def _reshape(self, node: Node) -> View:
        (x,) = node.inputs
        return self.views[x].reshaped(node.shape) or self.dense(x).dense(*node.shape)

    def _transpose(self, node: Node) -> View:
        x: View = self.views[node.inputs[0]]
        return x.laid_out(node.shape, [x.strides[axis] for axis in node.params["axes"]])

    def _broadcast(self, node: Node) -> View:
        return self.views[node.inputs[0]].broadcast(node.shape)  # type: ignore[no-any-return]

    def _concatenate(self, node: Node) -> View:
        y = self._target(node, dense=False)
        for x, key in pieces(node):
            self.copy(self.views[x], y.sliced(key))
        return y

    def _index(self, node: Node) -> View | None:
        x, *ids = node.inputs
        if not ids:
            return self.views[x].sliced(node.params["key"])  # type: ignore[no-any-return]
        if not _picks_rows(node):
            return None
        y = self._target(node)
        self._by_rows(arrays.take, self.dense(x), self.dense(ids[0]), y)
        return y

    def _update(self, node: Node) -> View | None:
        """`put` or `add_at`."""
        x, values, *ids = node.inputs
        if x.dtype not in FLOATS or (
            ids and (node.primitive is primitives.put or not _picks_rows(node))
        ):
            return None
        y = self._writable(node, 0)
        if ids:
            self._by_rows(arrays.add_at, y, self.dense(ids[0]), self.dense(values))
            if math.prod(ids[0].shape) > rows.LONG:  # it may need memory for wider sums
                self.calls[-1] = Call("add_at", arrays.add_many, self.calls[-1].arguments, "")
        elif node.primitive is primitives.put:
            self.copy(self.views[values], y.sliced(node.params["key"]))
        else:
            part = y.sliced(node.params["key"])
            self._loop("add", np.add, part, [part, self.views[values]])
        return y

    def _by_rows(self, kernel: Any, table: View, ids: View, picked: View) -> None:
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
        if (
            x.dtype not in FLOATS
            or not math.prod(x.shape)
            or before * after != math.prod(node.shape)
        ):
            return None
        result = y = self._target(node)
        if node.primitive is primitives.sum and node.dtype != FLOATS[1]:
            result = View.new(y.shape, FLOATS[1])
        blocks = (view := self.dense(x)).dense(before, view.size // (before * after), after)
        self._emit(getattr(arrays, node.primitive.name), blocks, result.dense(before, after))
        self.copy(result, y)
        return y

    def _matmul(self, node: Node) -> View | None:
        a, b = node.inputs
        if len(node.shape) != 2 or node.dtype not in FLOATS or 0 in a.shape + b.shape:
            return None
        if a.shape[1] > blas.LONG:
            return None
        (m, k), n, right = a.shape, b.shape[1], self.views[b]
        if m * k * n >= _WORTH_LEAVING and not self.fixed:  # a loop's threads share its rows
            return None
        y = self._target(node)
        if n == 1 and m > 1:
            self._emit(products.matvec, self.dense(a), self.dense(b).dense(k), y.dense(m))
            return y
        transposed = right.T.is_dense
        matrix = right.T.dense(n, k) if transposed else self.dense(b)
        if m > 1:
            if (b, "packed") not in self._copies:
                self._emit(products.pack, matrix, transposed, panels := _panels(k, n, node))
                self._copies[b, "packed"] = panels
                if matrix.buffer in self.fixed:
                    self.once.append(self.calls.pop())
            factors = self.dense(a), self._copies[b, "packed"]
            self._emit(products.multiply_again, *factors, y, self._turns(b))
            return y
        x = self.dense(a).dense(k)
        arrays = (matrix, x, y.dense(n)) if transposed else (x, matrix, y.dense(n))
        if matrix.size * matrix.dtype.itemsize < _CACHED:
            self._emit(products.matvec if transposed else products.vecmat, *arrays)
        elif transposed:
            self._emit(products.matvec_again, *arrays, self._turns(b))
        else:
            parts = View.new((products.PIECES, n), y.dtype)
            self._emit(products.vecmat_again, *arrays, self._turns(b), parts)
        return y

    def _turns(self, matrix: Node) -> View:
        """Where a matrix's products count their turns."""
        turns = self._copies.setdefault((matrix, "turns"), View.new((1,), INTEGER))
        turns.buffer.pinned = True
        return turns

    def _plus_product(self, node: Node) -> View | None:
        """A large one is left to our threads."""
        _, a, b = node.inputs
        (m, k), n, left = a.shape, b.shape[1], self.views[a].T
        if not (left.is_dense and k <= blas.LONG and 0 < m * k * n < threads.WORTH_SPLITTING):
            return None
        y = self._writable(node, 0)
        factors = left.dense(k, m), self.dense(b)
        scratch = [View.new(x, y.dtype) for x in products.outer_products_scratch(k, n, y.dtype)]
        self._emit(products.add_outer_products, *factors, *scratch, y.dense(m, n), 0, m)
        return y

    # Others' kernels, and Python

    def _kernel(self, node: Node) -> list[View]:
        written = node.params["written"]
        views = [
            self._writable(node, at) if at in written else self.dense(x)
            for at, x in enumerate(node.inputs)
        ]
        views = [view.dense(*view.shape) for view in views]
        arguments = [views[at] if is_array else at for is_array, at in node.params["arguments"]]
        self._emit(node.params["function"], *arguments)
        return [views[at] for at in written]

    def _result(self, node: Node) -> View:
        return self.views[node.inputs[0]][node.params["position"]]  # type: ignore[no-any-return]

    def _unset(self, node: Node) -> View:
        return View.new(node.shape, node.dtype)

    def _on_host(self, node: Node) -> View | None:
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


def _picks_rows(node: Node) -> bool:
    first, *rest = node.params["key"]
    return first is ARRAY and set(rest) <= {WHOLE, Ellipsis} and node.inputs[-1].dtype == INTEGER


def _index_again(table: Array, ids: Array, _: Array) -> None:
    table.take(ids, 0)


def _panels(k: int, n: int, like: Node) -> View:
    return View.new(products.panels_shape(k, n, like.dtype), like.dtype)


_METHODS: dict[Any, Callable[[Lowering, Node], Any]] = {
    INPUT: Lowering._input,
    CONSTANT: Lowering._constant,
    RESULT: Lowering._result,
    primitives.cast: Lowering._cast,
    primitives.reshape: Lowering._reshape,
    primitives.transpose: Lowering._transpose,
    primitives.broadcast: Lowering._broadcast,
    primitives.concatenate: Lowering._concatenate,
    primitives.index: Lowering._index,
    primitives.put: Lowering._update,
    primitives.add_at: Lowering._update,
    primitives.sum: Lowering._reduce,
    primitives.max: Lowering._reduce,
    primitives.argmax: Lowering._reduce,
    primitives.matmul: Lowering._matmul,
    fused.plus_product: Lowering._plus_product,
    fused.in_range: Lowering._in_range,
    fused.kernel: Lowering._kernel,
    fused.unset: Lowering._unset,
}
_FOR_ANY_DTYPE = {Lowering._input, Lowering._constant, Lowering._result, Lowering._kernel}
_FOR_ANY_DTYPE |= {Lowering._cast, Lowering._reshape, Lowering._transpose, Lowering._broadcast}
