"""Lowering the ops that work entry by entry: arithmetic, activations and noise."""

from __future__ import annotations

from typing import Any

import numpy as np

from tape.compiler import arguments
from tape.compiler.assembly import Value
from tape.compiler.program import Steps
from tape.compiler.sources import Sources
from tape.kernels.machine import Op
from tape.ops import activations, arithmetic, noise


class Entrywise:
    def __init__(self, sources: Sources, training: bool) -> None:
        self._sources, self._p, self._training = sources, sources.program, training

    def _value(self, x: Any) -> Value:
        return x if isinstance(x, Value) else self._sources.floats(x)

    def _alike(self, *xs: Any) -> list[Value]:
        return self._p.alike(*map(self._value, xs))

    def _test(self, op: Op, a: Any, b: Any) -> Value:
        return self._p.entrywise(op, self._alike(a, b))

    def add(self, a: Any, b: Any) -> Value:
        return self._p.entrywise(Op.ADD, self._alike(a, b), lambda _: [], lambda _: [])

    def sub(self, a: Any, b: Any) -> Value:
        return self._p.entrywise(Op.SUB, self._alike(a, b), lambda _: [], self._negated)

    def _negated(self, y: Value) -> Steps:
        return [(Op.MUL, self._p.broadcast(-1.0, y.shape))]

    def mul(self, a: Any, b: Any) -> Value:
        a, b = self._alike(a, b)
        return self._p.entrywise(Op.MUL, (a, b), lambda _: [(Op.MUL, b)], lambda _: [(Op.MUL, a)])

    def div(self, a: Any, b: Any) -> Value:
        a, b = self._alike(a, b)
        return self._p.entrywise(
            Op.DIV, (a, b), lambda _: [(Op.DIV, b)], lambda y: [(Op.DIV, b), (Op.MUL, self.neg(y))]
        )

    def neg(self, x: Any) -> Value:
        return self.mul(x, -1)

    def power(self, a: Any, b: Any) -> Value:
        if type(b) in (int, float) and b == 2:
            return self.mul(a, a)
        a, b = self._alike(a, b)
        u, v = a.fixed, b.fixed

        def by_base(_: Value) -> Steps:
            lower = self.where(self._test(Op.EQUAL, v, 0), 0, self.sub(v, 1))
            return [(Op.MUL, self.mul(v, self.power(u, lower)))]

        def by_exponent(y: Value) -> Steps:
            return [(Op.MUL, self.mul(y, self.log(self.where(self._test(Op.EQUAL, u, 0), 1, u))))]

        return self._p.entrywise(Op.POWER, (a, b), by_base, by_exponent)

    def exp(self, x: Any) -> Value:
        return self._p.entrywise(Op.EXP, [self._value(x)], lambda y: [(Op.MUL, y)])

    def log(self, x: Any) -> Value:
        x = self._value(x)
        return self._p.entrywise(Op.LOG, [x], lambda _: [(Op.DIV, x)])

    def log1p(self, x: Any) -> Value:
        x = self._value(x)
        return self._p.entrywise(Op.LOG1P, [x], lambda _: [(Op.DIV, self.add(1, x.fixed))])

    def xlogy(self, a: Any, b: Any) -> Value:
        edge = self.add(self._test(Op.LESS, b, 0), self._test(Op.EQUAL, b, 0))
        edge = self.add(edge, self._test(Op.EQUAL, b, np.inf))
        return self.mul(a, self.log(self.where(self.mul(edge, self._test(Op.EQUAL, a, 0)), 1, b)))

    def sqrt(self, x: Any) -> Value:
        return self._p.entrywise(Op.SQRT, [self._value(x)], lambda y: [(Op.DIV, self.add(y, y))])

    def abs(self, x: Any) -> Value:
        sign = self.sub(self._test(Op.LESS, 0, x), self._test(Op.LESS, x, 0))
        return self.mul(x, self.where(self._test(Op.EQUAL, x, x), sign, np.nan))

    def where(self, condition: Any, a: Any, b: Any) -> Value:
        return self._p.where(*self._alike(condition, a, b))

    def _unless_beaten(self, a: Any, b: Any, beaten: Value) -> Value:
        """a, unless it is beaten or b alone is NaN."""
        holds = self.sub(self._test(Op.EQUAL, b, b), beaten)
        return self.where(self.where(self._test(Op.EQUAL, a, a), holds, 1), a, b)

    def maximum(self, a: Any, b: Any) -> Value:
        return self._unless_beaten(a, b, self._test(Op.LESS, a, b))

    def minimum(self, a: Any, b: Any) -> Value:
        return self._unless_beaten(a, b, self._test(Op.LESS, b, a))

    def clip(self, x: Any, low: Any = None, high: Any = None) -> Value:
        if low is not None and high is not None:
            self._sources.check(arithmetic.require_ordered, (low, high))
        x = self._value(x) if low is None else self.maximum(x, low)
        return x if high is None else self.minimum(x, high)

    def stop_gradient(self, x: Any) -> Value:
        return self._value(x).fixed

    def tanh(self, x: Any) -> Value:
        return self._p.activation(Op.TANH, self._value(x))

    def sigmoid(self, x: Any) -> Value:
        return self._p.activation(Op.SIGMOID, self._value(x))

    def relu(self, x: Any) -> Value:
        return self.leaky_relu(x, 0)

    def leaky_relu(self, x: Any, negative_slope: float = 0.01) -> Value:
        return self._p.activation(Op.LEAKY_RELU, self._value(x), float(negative_slope))

    def elu(self, x: Any, alpha: float = 1.0) -> Value:
        return self._p.activation(Op.ELU, self._value(x), float(alpha), 1)

    def selu(self, x: Any) -> Value:
        settings = activations.SELU_ALPHA, activations.SELU_SCALE
        return self._p.activation(Op.ELU, self._value(x), *settings)

    def softplus(self, x: Any) -> Value:
        return self._p.activation(Op.SOFTPLUS, self._value(x))

    def gelu(self, x: Any) -> Value:
        return self._p.activation(Op.GELU, self._value(x))

    def _bipolar(self, activation: Any, x: Any, *settings: float) -> Value:
        signs = np.resize([1, -1], self._value(x).shape[-1])
        return self.mul(signs, activation(self.mul(signs, x), *settings))

    def bipolar_relu(self, x: Any) -> Value:
        return self._bipolar(self.relu, x)

    def bipolar_elu(self, x: Any, alpha: float = 1.0) -> Value:
        return self._bipolar(self.elu, x, alpha)

    def bipolar_selu(self, x: Any) -> Value:
        return self._bipolar(self.selu, x)

    def dropout(self, x: Any, p: Any) -> Value:
        x = self._value(x)
        if not self._training or (type(p) is not arguments.Argument and p == 0):
            return x  # type: ignore[no-any-return]
        return self.mul(x, self._sources.draw(noise.draw_dropout, x.shape, np.float64, p))

    def gaussian_noise(self, x: Any, std: Any, mean: Any = 0.0) -> Value:
        x = self._value(x)
        if not self._training:
            return x  # type: ignore[no-any-return]
        return self.add(x, self._sources.draw(noise.draw_normal, x.shape, np.float64, std, mean))

    def random_uniform(self, shape: Any, dtype: Any = np.float32) -> Value:
        return self._sources.draw(noise.draw_uniform, np.broadcast_shapes(shape), dtype)

    def random_normal(self, shape: Any, dtype: Any = np.float32) -> Value:
        return self._sources.draw(noise.draw_normal, np.broadcast_shapes(shape), dtype)
