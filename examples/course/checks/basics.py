"""Checks for notebooks 1 to 3: the tape, arrays, and writing ops."""

import numpy as np
from mini import Value, scalar_add, scalar_mul

from checks.verdicts import check, expect, expect_library_op, expect_op, require, slopes, trials

# 1. A tape from nothing


@check
def on_paper(du, da, db):
    for what, got, f, at, hint in [
        ("du", du, lambda u: u * u + 2, 6, "How many times does y use u?"),
        ("da", da, lambda a: (a * 3) ** 2 + a, 2, "By how many paths does a reach y?"),
        ("db", db, lambda b: (2 * b) ** 2 + 2, 3, "Which op uses b, and what is that op's dy?"),
    ]:
        expect(what, got, slopes(f, at), hint, secret=True)


@check
def tanh(answer):
    for rng in trials(4):
        for shape in [(), (2, 3)]:
            hint = "The slope is written with the result, y, and not with x."
            expect_op(answer, np.tanh, {"x": rng.normal(size=shape)}, rng, hint)


@check
def div(answer):
    for rng in trials():
        a, b = rng.uniform(0.5, 3, 2) * rng.choice([-1, 1], 2)
        hint = "How far does a / b move when this input is nudged? And the final output?"
        expect_op(answer, np.divide, {"a": a, "b": b}, rng, hint)


@check
def descend(answer):
    for rng in trials():
        at, rate, c = rng.uniform([-3, 0.05, 0.5], [3, 0.5, 3]).round(2)

        def f(notes, x, c=c):
            return scalar_mul(notes, x, scalar_add(notes, x, Value(c)))

        what = f"On x·(x + {c}), the step from {at} at a rate of {rate}"
        hint = "See how value_and_slope gets a gradient. Which way is downhill?"
        expect(what, answer(f, at, rate), at - rate * (2 * at + c), hint)


# 2. Arrays


@check
def unbroadcast(answer):
    for rng in trials():
        a, b, c = rng.integers(2, 4, 3).tolist()
        for shape in [(a, b, c), (b, c), (c,), (a, 1, c), (1, b, 1), (b, 1), (1,), ()]:
            dy = rng.normal(size=(a, b, c))
            wanted = slopes(lambda x, dy=dy: np.sum(x * dy), np.zeros(shape))
            what = f"For dy of shape {dy.shape}, the gradient of an array of shape {shape}"
            expect(what, answer(dy, shape), wanted, "Along which axes was this array copied?")


def _broadcasting(answer, forward, hint):
    for rng in trials(2):
        for a, b in [[(2, 3), (2, 3)], [(2, 3), (3,)], [(2, 1), (2, 3)], [(3, 1), (3,)], [(), ()]]:
            inputs = {"a": rng.normal(size=a), "b": rng.normal(size=b)}
            expect_op(answer, forward, inputs, rng, hint)


@check
def add(answer):
    _broadcasting(answer, np.add, "Either side may have been stretched.")


@check
def mul(answer):
    hint = "Work out the share as if nothing had been stretched, and only then undo the stretching."
    _broadcasting(answer, np.multiply, hint)


@check
def matmul(answer):
    for rng in trials(2):
        for n, k, m in [(3, 3, 3), rng.permutation([2, 3, 4])]:
            inputs = {"X": rng.normal(size=(n, k)), "W": rng.normal(size=(k, m))}
            hint = (
                "A matrix product sums over the columns of its left side. Is a transpose missing?"
            )
            expect_op(answer, np.matmul, inputs, rng, hint)


@check
def lookup(answer):
    for rng in trials():
        rows, width = rng.integers(2, 6, 2)
        ids = rng.integers(rows, size=rows + 2)
        expect_op(
            lambda notes, table, ids=ids: answer(notes, table, ids),
            lambda table, ids=ids: table[ids],
            {"table": rng.normal(size=(rows, width))},
            rng,
            f"The ids were {ids}. Given an id twice, NumPy writes to its row once, even with +=.",
        )


# 3. Writing an op, and checking it


def _product_with(shares, keeps=1.0):
    """An op a·b with the given backward pass. With `keeps=0` it overwrites b's gradient."""

    def op(notes, a, b):
        y = Value(a.data * b.data)

        def backward(dy):
            da, db = shares(a.data, b.data, dy)
            a.grad += da
            b.grad = keeps * b.grad + db

        notes.append((y, backward))
        return y

    return op


def _right(a, b, dy):
    return b * dy, a * dy


@check
def looks_right(answer):
    wrong = {
        "gives its first input the wrong sign": lambda a, b, dy: (-b * dy, a * dy),
        "is wrong for its second input alone": lambda a, b, dy: (b * dy, b * dy),
        "leaves out dy": lambda a, b, dy: (b, a),
        "uses the mean of dy for every entry": lambda a, b, dy: _right(a, b, dy.mean()),
        "is wrong by 1%": lambda a, b, dy: _right(a, b, 1.01 * dy),
        "is wrong in one row": lambda a, b, dy: _right(a, b, dy * [[1], [0]]),
    }
    ops = {slip: _product_with(shares) for slip, shares in wrong.items()}
    ops["has = in place of +="] = _product_with(_right, keeps=0.0)
    for rng in trials(3):
        a, b = rng.uniform(1, 2, (2, 2, 3))
        require(
            answer(_product_with(_right), [a.copy(), b.copy()]),
            "It does not return True for a right op. Do both sides use the same dy? Finite "
            "differences are not exact, and a gradient that you started above 0 ends higher.",
        )
        for slip, op in ops.items():
            require(not answer(op, [a.copy(), b.copy()]), f"It passes an op that {slip}.")
    return f"Your checker caught all {len(ops)} wrong ops."


@check
def sigmoid(answer):
    for rng in trials(4):
        inputs = {"x": rng.normal(size=(2, 3))}
        hint = "Differentiate 1 / (1 + exp(−x)), and look for y and 1 − y in what you get."
        expect_op(answer, lambda x: (1 + np.tanh(x / 2)) / 2, inputs, rng, hint)


@check
def hypot(answer):
    for rng in trials(4):
        hint = "A square root of a sum of squares needs the chain rule."
        expect_library_op(answer, np.hypot, rng.normal(size=(2, rng.integers(3, 7))), hint)


@check
def running_total(answer):
    for rng in trials(4):
        hint = "Which totals is the first entry a part of? And the last entry?"
        expect_library_op(answer, np.cumsum, [rng.normal(size=rng.integers(3, 7))], hint)


@check
def softmax(answer):
    for rng in trials(4):
        x = rng.normal(size=rng.integers(3, 7))
        hint = "Write out the formula for two scores. Where does x[0] come into y[1]?"
        expect_library_op(answer, lambda x: np.exp(x) / np.exp(x).sum(), [x], hint)
