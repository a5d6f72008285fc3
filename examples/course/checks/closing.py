"""Checks for notebooks 10 and 11: the project, and the real engine."""

from types import SimpleNamespace

import numpy as np
import parts
from mini import Value

import tape
from checks.recurrent import COMPOSE
from checks.verdicts import NotYet, check, expect, expect_op, require, slopes, trials

# 10. The project

PASS_MARK = 0.01


def _weights(rng, H=3):
    shapes = {"Wz": (2, H), "Uz": (H, H), "bz": H, "Wu": (2, H), "Uu": (H, H), "bu": H, "R": (H, 1)}
    return {name: rng.normal(size=shape) for name, shape in shapes.items()}


def _step(w, h, x):
    z = 1 / (1 + np.exp(-(x @ w["Wz"] + h @ w["Uz"] + w["bz"])))
    return z * h + (1 - z) * np.tanh(x @ w["Wu"] + h @ w["Uu"] + w["bu"])


def _predicted(w, xs):
    h = np.zeros((xs.shape[1], len(w["Uz"])))
    for x in xs:
        h = _step(w, h, x)
    return h @ w["R"]


@check
def blend(answer):
    for rng in trials(3):
        inputs = dict(zip(["z", "old", "new"], rng.uniform(size=(3, 2, 3)), strict=True))
        hint = "z comes into the formula twice, and each of the others once."
        notes = expect_op(answer, lambda z, old, new: z * old + (1 - z) * new, inputs, rng, hint)
        require(len(notes) == 1, f"You left {len(notes)} notes. Write it as one op, with one.")


@check
def gated_step(answer):
    for rng in trials(2):
        w, x = _weights(rng), rng.normal(size=(4, 2))
        del w["R"]
        names = list(w)
        expect_op(
            lambda notes, h, *ws, x=x, names=names: answer(
                notes, dict(zip(names, ws, strict=True)), h, x
            ),
            lambda h, *ws, x=x, names=names: _step(dict(zip(names, ws, strict=True)), h, x),
            {"h": rng.normal(size=(4, 3)), **w},
            rng,
            COMPOSE,
        )


@check
def predict(answer):
    rng = next(trials())
    w, xs = _weights(rng), rng.normal(size=(13, 4, 2))
    notes = expect_op(
        lambda notes, *ws: answer(notes, dict(zip(w, ws, strict=True)), xs),
        lambda *ws: _predicted(dict(zip(w, ws, strict=True)), xs),
        w,
        rng,
        COMPOSE,
    )
    if parts.is_built("run_in_stretches"):  # its stand-in saves nothing
        require(len(notes) < len(xs), f"{len(xs)} steps left {len(notes)} notes. Use stretches.")


@check
def train_step(answer):
    for rng, error in zip(trials(), [0.1, 10.0], strict=False):  # only the second needs clipping
        w, xs = _weights(rng), rng.normal(size=(4, 5, 2))
        targets = _predicted(w, xs) + error * rng.normal(size=(5, 1))
        weights, seen = {name: Value(array.copy()) for name, array in w.items()}, []

        def step(weights=weights, seen=seen):
            seen.append({name: np.copy(weight.grad) for name, weight in weights.items()})

        def loss(w, xs=xs, targets=targets):
            return np.mean((_predicted(w, xs) - targets) ** 2)

        got = answer(weights, SimpleNamespace(step=step), xs, targets)
        expect("The loss", got, loss(w), "It is the mean of the squared errors.")
        require(len(seen) == 1, f"adam.step() was called {len(seen)} times, and should be once.")
        for name in w:
            wanted = slopes(lambda array, name=name, w=w: loss(w | {name: array}), w[name])
            wanted /= max(np.linalg.norm(wanted), 1)
            hint = "Before the step, run backward and replace each gradient with its clipped form."
            expect(f"At adam.step(), {name}.grad", seen[0][name], wanted, hint)


@check
def train(answer, make_batch):
    weights = answer()
    require(isinstance(weights, dict), "Return the dict of trained weights.")
    xs, targets = make_batch(np.random.default_rng(2718), 1000)
    loss = np.mean((_predicted({name: w.data for name, w in weights.items()}, xs) - targets) ** 2)
    score = f"On 1,000 new sequences the loss is {loss:.4f}, and the pass mark is {PASS_MARK}."
    require(
        loss < PASS_MARK,
        f"{score}\nDoes each step get a new batch, and the same Adam? Try more steps.",
    )
    return score


# 11. The real engine


@check
def accumulate(answer):
    first, second = next(trials()).normal(size=(2, 2, 3))

    def blank(requires_grad=True):
        return SimpleNamespace(data=np.zeros((2, 3)), grad=None, requires_grad=requires_grad)

    a, b, dy = blank(), blank(), first.copy()
    answer(a, dy)
    answer(b, dy)
    require(a.grad is not None, "The first share did not become the gradient.")
    answer(a, second.copy())
    expect("After two shares, the gradient", a.grad, first + second, "Shares add up.")
    hint = "a and b were given one array, as add would do. Then a alone got another share."
    expect("b.grad", b.grad, first, hint)
    answer(constant := blank(requires_grad=False), dy)
    require(constant.grad is None, "A constant was given a gradient.")
    for x, shape in [(a, (3,)), (blank(), (3, 2))]:
        try:
            answer(x, np.ones(shape))
        except ValueError:
            continue
        raise NotYet(f"A share of shape {shape} for a tensor of shape (2, 3) raised no ValueError.")


@check
def backward(answer):
    def simple(g, x):
        return g.sum(g.tanh(x) * x)

    def with_two_results(g, x):
        return g.sum(g.split(x * x, 2)[1])

    def with_an_unused_branch(g, x):
        g.sqrt(x * 0)
        return simple(g, x)

    for f, hint in [
        (simple, "Give the output its gradient of 1, and go from the last entry to the first."),
        (with_two_results, "An op with two results needs both gradients, even if one is unused."),
        (with_an_unused_branch, "Pass over an entry if no gradient has reached any result."),
    ]:
        x = tape.Tensor(next(trials()).normal(size=4))
        with tape.Graph() as g:
            y = f(g, x)
        answer(list(g), y)
        expect("x.grad", x.grad, tape.grad(f)(x.data), hint)
