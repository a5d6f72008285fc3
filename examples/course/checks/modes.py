"""Checks for notebooks 6 and 7: forward mode, Jacobians and second derivatives."""

from collections import Counter

import numpy as np
from mini import Value, scalar_add, scalar_mul

import tape
from checks.verdicts import check, expect, require, slopes, trials

# 6. Forward mode and Jacobians


@check
def Dual(answer):
    for rng in trials():
        a, b, da, db = rng.uniform(0.5, 2, 4).round(2).tolist()
        for what, f, hint in [
            ("a + b", lambda a, b: a + b, "Leave __add__ as it was."),
            ("2 * a * b", lambda a, b: 2 * a * b, "Leave __mul__ as it was."),
            ("a - b", lambda a, b: a - b, "Which way does a − b move when b grows?"),
            ("a - 2", lambda a, b: a - 2, "See how __add__ takes a plain number."),
            ("a / b", lambda a, b: a / b, "Each input adds its own slope times its own tangent."),
            ("a / 2", lambda a, b: a / 2, "See how __add__ takes a plain number."),
            ("a.tanh()", lambda a, b: np.tanh(a), "The slope multiplies the tangent that came in."),
        ]:
            y = f(answer(a, da), answer(b, db))  # np.tanh calls an object's own tanh
            what = f"With a = Dual({a}, {da}) and b = Dual({b}, {db}), {what}"
            require(isinstance(y, answer), f"{what} should be a Dual.")
            expect(f"{what} has a value that", y.data, f(a, b), hint)
            tangent = slopes(lambda ab, f=f: f(*ab), [a, b]) @ [da, db]
            expect(f"{what} has a tangent that", y.tangent, tangent, hint)


def _jacobian(f, x):
    return np.array([slopes(lambda x, i=i: f(x)[i], x) for i in range(len(f(x)))])


@check
def jacobian_forward(answer):
    for rng, (m, n) in zip(trials(), [(2, 3), (3, 3), (5, 2)], strict=False):
        A, x, count = rng.normal(size=(m, n)).tolist(), rng.normal(size=n), Counter()

        def f(xs, A=A, count=count):
            count["runs"] += 1
            return [xs[0] * sum(x * a for x, a in zip(xs, row, strict=True)) for row in A]

        got, runs = answer(f, x.tolist()), count["runs"]
        hint = "One run gives one column. In each run, one input has a tangent of 1 and the rest 0."
        expect(f"For {n} inputs and {m} outputs, the Jacobian", got, _jacobian(f, x), hint)
        require(runs <= n + 1, f"f ran {runs} times for {n} inputs. One run gives a whole column.")
    return f"For {n} inputs and {m} outputs, f ran {runs} times."


@check
def jacobian_reverse(answer):
    for rng, (m, n) in zip(trials(), [(3, 2), (3, 3), (2, 5)], strict=False):
        A, x, count = rng.normal(size=(m, n)), rng.normal(size=n), Counter()

        def f(notes, x, A=A, count=count):
            y = Value(A @ x.data)

            def backward(dy):
                count["passes"] += 1
                x.grad += dy @ A

            notes.append((y, backward))
            return scalar_mul(notes, y, y)

        got, passes = answer(f, x.copy()), count["passes"]
        hint = "One backward pass gives one row. Is a gradient left over from the pass before?"
        wanted = _jacobian(lambda x, A=A: (A @ x) ** 2, x)
        expect(f"For {n} inputs and {m} outputs, the Jacobian", got, wanted, hint)
        require(passes == m, f"You made {passes} backward passes, and {m} outputs need {m}.")
    return f"For {n} inputs and {m} outputs, you made {passes} backward passes."


@check
def passes(loss_forward, loss_reverse, path_forward, path_reverse):
    forward = "A forward pass gives a column of the Jacobian. How many columns are there?"
    reverse = "A backward pass gives a row of the Jacobian. How many rows are there?"
    for name, got, shape in [
        ("loss", (loss_forward, loss_reverse), (1, 100 * 50 + 50)),
        ("path", (path_forward, path_reverse), (200 * 2, 3)),
    ]:
        expect(f"{name}_forward", got[0], shape[1], forward, secret=True)
        expect(f"{name}_reverse", got[1], shape[0], reverse, secret=True)


# 7. Derivatives of derivatives


@check
def curvature(answer):
    def f(notes, xs):
        total = xs[0]
        for x in xs[1:]:
            total = scalar_add(notes, scalar_mul(notes, total, x), x)
        return scalar_mul(notes, total, total)

    for rng in trials(4):
        point, direction = rng.normal(size=(2, rng.integers(2, 5)))

        def along(point, step=1e-4 * direction):
            above, below = (f([], [*map(Value, at)]).data for at in (point + step, point - step))
            return (above - below) / 2e-4

        hint = "Each input is a Value that holds a Dual. Which half of its gradient do you want?"
        got = answer(f, point.tolist(), direction.tolist())
        expect("The product", got, slopes(along, point, 1e-4), hint)


@check
def newton_step(answer):
    for rng in trials(4):
        x, a, b = rng.uniform(0.5, 3, 3).round(2).tolist()
        got = answer(lambda g, x, a=a, b=b: a * x * x * x - b * x, x)
        wanted = x - (3 * a * x * x - b) / (6 * a * x)
        hint = "See how this notebook gets the derivatives of x³ from tape.grad."
        expect(f"On {a}·x³ − {b}·x, the step from {x}", got, wanted, hint)


@check
def hessian_times(answer):
    def f(g, p):
        return g.sum(g.tanh(p)) * g.sum(p * p)

    for rng in trials(3):
        p, v = rng.normal(size=(2, rng.integers(2, 5)))
        hint = "Which number must along_v return? See how this notebook recorded slope on a graph."
        expect("The product", answer(f, p, v), tape.hessian(f)(p) @ v, hint)
