"""Each op in terms of the program's primitives.

A method of `Lowering` has its op's name and arguments. The op itself has just run, so these are
valid, and the tracer gives the result its final shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tape.compiler.arraywise import Arraywise
from tape.compiler.assembly import Value

# Ops that call other ops, and so need no lowering.
COMPOSED = frozenset(["attention", "dot_product_attention"])
# Ops that round nothing, so that their dtype does not matter.
EXACT = {"broadcast_to", "concat", "index", "reshape", "split", "stack", "transpose"}
EXACT |= {"lookup", "one_hot", "stop_gradient", "where"}


class Lowering(Arraywise):
    """Adds the fused sequence ops, which are unrolled into their cells."""

    def _unrolled(
        self, op: str, cell: Any, x: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any = None,
        bias_hh: Any = None, state: Sequence[Any] = (), *, lengths: None = None,
        reverse: bool = False, table: Any = None,
    ) -> list[Value]:  # fmt: skip
        """The outputs and the last state of cell(input's product, state's product, *state)."""
        if table is not None:
            table = self._value(table)
            x = self._p.lookup(table, self._ids(op, "id", x, table.shape[0]))
        inputs, H = self.linear(x, weight_ih, bias_ih), self._value(weight_hh).shape[1]
        T, *step = inputs.shape
        zeros = self._p.broadcast(0.0, (*step[:-1], H))
        now = [zeros if one is None else self._value(one) for one in state]
        outputs = [zeros] * T
        for t in reversed(range(T)) if reverse else range(T):
            given = inputs.part(t * math.prod(step), tuple(step))
            now = cell(given, self.linear(now[0], weight_hh, bias_hh), *now)
            outputs[t] = now[0]
        return [self.stack(outputs), *now]

    def rnn(
        self, x: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None,
        state: Any = None, *, nonlinearity: str = "tanh", **options: Any,
    ) -> list[Value]:  # fmt: skip
        def cell(a: Value, b: Value, _: Value) -> list[Value]:
            return [getattr(self, nonlinearity)(self.add(a, b))]

        weights = weight_ih, weight_hh, bias_ih, bias_hh
        return self._unrolled("rnn", cell, x, *weights, [state], **options)

    def gru(
        self, x: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None,
        state: Any = None, **options: Any,
    ) -> list[Value]:  # fmt: skip
        def cell(a: Value, b: Value, h: Value) -> list[Value]:
            (ar, az, an), (br, bz, bn) = self.split(a, 3), self.split(b, 3)
            n = self.tanh(self.add(an, self.mul(self.sigmoid(self.add(ar, br)), bn)))
            return [self.add(n, self.mul(self.sigmoid(self.add(az, bz)), self.sub(h, n)))]

        weights = weight_ih, weight_hh, bias_ih, bias_hh
        return self._unrolled("gru", cell, x, *weights, [state], **options)

    def lstm(
        self, x: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None,
        state: Any = None, **options: Any,
    ) -> list[Value]:  # fmt: skip
        def cell(a: Value, b: Value, _: Value, c: Value) -> list[Value]:
            i, f, u, o = self.split(self.add(a, b), 4)
            c = self.add(self.mul(self.sigmoid(f), c), self.mul(self.sigmoid(i), self.tanh(u)))
            return [self.mul(self.sigmoid(o), self.tanh(c)), c]

        weights = weight_ih, weight_hh, bias_ih, bias_hh
        return self._unrolled("lstm", cell, x, *weights, state or (None, None), **options)
