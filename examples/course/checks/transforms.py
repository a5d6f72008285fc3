"""Checks for notebooks 8 and 9: checkpoints and tracing."""

import gc
import operator
import weakref
from collections import Counter

import numpy as np
import parts
from mini import Value, scalar_add, scalar_mul

import tape
from checks.verdicts import NotYet, check, expect, expect_op, require, slopes, trials

# 8. Checkpoints


@check
def checkpoint(answer):
    alive = weakref.WeakSet()

    def op(notes, x, w):
        def f(notes, x):
            inner = scalar_mul(notes, x, w)
            alive.add(inner)
            return scalar_mul(notes, inner, x)

        y = answer(notes, f, x)
        require(len(notes) == 1, f"You left {len(notes)} notes on the outer tape, and need one.")
        gc.collect()
        require(not alive, "A value from inside f is still alive. What holds on to the inner tape?")
        return y

    for rng in trials(2):
        inputs = {"x": rng.normal(size=3), "w": rng.normal(size=3)}
        hint = "Run f again on a new tape, and run that tape backward once, starting from dy."
        expect_op(op, lambda x, w: x * w * x, inputs, rng, hint)


@check
def run_in_stretches(answer):
    require(parts.is_built("checkpoint"), "This needs your own checkpoint, so solve that first.")
    for rng, (T, length) in zip(trials(), [(6, 2), (7, 3), (2, 5)], strict=False):
        xs = rng.normal(size=(T, 2))

        def op(notes, h, w, xs=xs, length=length):
            def step(notes, h, x):
                return scalar_mul(notes, scalar_add(notes, h, Value(x)), w)

            return answer(notes, step, h, xs, length)

        def forward(h, w, xs=xs):
            for x in xs:
                h = (h + x) * w
            return h

        inputs = {"h": rng.normal(size=2), "w": rng.uniform(0.5, 1.5, 2)}
        hint = "When a stretch runs again, the loop has ended. Which inputs does it see by then?"
        notes, wanted = expect_op(op, forward, inputs, rng, hint), -(-T // length)
        require(
            len(notes) == wanted,
            f"{T} steps in stretches of {length} left {len(notes)} notes, and need {wanted}.",
        )


@check
def noisy_stretch(answer):
    for seed in range(3):
        start, noise = np.random.default_rng(9).normal(size=(2, 4)), np.random.default_rng(seed)
        g, h = tape.Graph(rng=np.random.default_rng(seed)), tape.Tensor(start)
        y, draws = tape.checkpoint(answer)(g, h), [noise.normal(size=h.shape) for _ in range(3)]

        def forward(h, draws=draws):
            for draw in draws:
                h = np.tanh(h + draw)
            return h

        hint = "Draw anew in each step, from the generator that a checkpoint can wind back."
        expect("The result", y.data, forward(start), hint)
        g.backward(g.sum(y))
        expect("h.grad", h.grad, slopes(lambda h: forward(h).sum(), start), "Use the graph's ops.")


# 9. A tracer

RULES = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "matmul": operator.matmul,
    "sum": lambda x: x.sum(keepdims=True),
}  # fmt: skip


def _evaluated(program, inputs, rules=RULES):
    values = dict(inputs)
    for name, op, args in program:
        require(name not in values, f"The name {name!r} is used for two values.")
        for arg in args:
            require(
                arg in values if isinstance(arg, str) else not hasattr(arg, "program"),
                f"The instruction for {name} has {arg!r}, where it needs a constant or the name "
                "of an earlier value.",
            )
        values[name] = rules[op](*[values[arg] if isinstance(arg, str) else arg for arg in args])
    return values


def _program(rng, length):
    program, names = [], ["x", "y"]
    for k in range(length):
        args = [str(name) for name in rng.choice(names, 2)]
        if k % 3 == 2:
            args[rng.integers(2)] = round(rng.uniform(1, 2), 1)
        program.append((f"v{k}", str(rng.choice(["add", "sub", "mul"])), tuple(args)))
        names.append(f"v{k}")
    return program


@check
def Tracer(answer):
    x, y = next(trials()).normal(size=(2, 3))
    for text, f, length in [
        ("x + y", lambda x, y: x + y, 1),
        ("x * 2.0", lambda x, y: x * 2.0, 1),
        ("x * y + x", lambda x, y: x * y + x, 2),
        ("x - y", lambda x, y: x - y, 1),
        ("2.0 - x * y", lambda x, y: 2.0 - x * y, 2),
    ]:
        program = []
        result = f(answer("x", program), answer("y", program))
        require(isinstance(result, answer), f"{text} should give a Tracer.")
        require(
            len(program) == length,
            f"{text} wrote {program}, and the length should be {length}. Is the list shared?",
        )
        values = _evaluated(program, {"x": x, "y": y})
        require(
            result.name in values,
            f"You wrote {program}, but returned a tracer named {result.name!r}. Choose the name "
            "once, before you append.",
        )
        hint = f"You wrote {program}. Are the op and the order of its arguments right?"
        expect(f"The result of the program for {text}", values[result.name], f(x, y), hint)


@check
def run(answer):
    for rng in trials():
        program, inputs = _program(rng, 6), {"x": rng.normal(size=3), "y": rng.normal(size=3)}
        for rules, hint in [
            (RULES, "A string is a name to look up, and anything else is a constant."),
            (RULES | {"mul": np.maximum}, "Use the rules that were passed in."),
        ]:
            got = answer(program, dict(inputs), rules)
            require(isinstance(got, dict), "Return the dict of all the values.")
            for name, wanted in _evaluated(program, inputs, rules).items():
                expect(f"The value of {name}", got.get(name), wanted, hint)


@check
def prune(answer):
    for rng in trials():
        program = _program(rng, 7)
        for wanted, _, _ in program:
            needed = [  # an instruction is needed if a NaN in its place spoils the result
                (name, op, args)
                for name, op, args in program
                if np.isnan(
                    _evaluated(
                        [one for one in program if one[0] != name],
                        {"x": 1.0, "y": 1.0, name: np.nan},
                    )[wanted]
                )
            ]
            got = answer(list(program), wanted)
            require(
                got == needed,
                f"For {wanted} in\n  {program}\nyou kept\n  {got}\nbut it needs "
                f"{[name for name, _, _ in needed]}, in that order.",
            )


@check
def compile_slope(answer):
    for rng in trials(3):
        c, count = round(rng.uniform(1, 3), 2), Counter()

        def f(notes, x, c=c, count=count):
            count["runs"] += 1
            return scalar_mul(notes, scalar_mul(notes, x, x), scalar_add(notes, x, Value(c)))

        slope = answer(f)
        for x in rng.normal(size=3).round(2).tolist():
            hint = "Trace the backward pass too. Which tracer holds the gradient afterwards?"
            expect(f"The slope of x²·(x + {c}) at {x}", slope(x), 3 * x * x + 2 * c * x, hint)
        require(count["runs"] == 1, f"f ran {count['runs']} times. Trace it once, outside slope.")


@check
def batch_rules(sum_rule, matmul_rule):
    for rng, (B, n, m) in zip(trials(), [(3, 3, 3), (4, 2, 3), (1, 3, 2)], strict=False):
        W, xs = rng.normal(size=(m, n)), rng.normal(size=(B, n))
        hint = "Row k of the result must be what the plain rule gives for row k of xs."
        case = f"For xs of shape {xs.shape},"
        expect(f"{case} the sum", sum_rule(xs), [RULES["sum"](x) for x in xs], hint)
        expect(f"{case} the product", matmul_rule(W, xs), [W @ x for x in xs], hint)


@check
def choosing(answer, w):
    compiled, saved = tape.compile(answer, strict=True), w.data.copy()
    try:
        for rng in trials():
            w.data[:] = rng.normal(size=w.shape).round(2)
            size = round(10 ** rng.uniform(-2, 1), 2)
            for x in (size, -size):
                w.zero_grad()
                case, hint = f"With w = {w.data} and x = {x},", "What does branching do there?"
                expect(f"{case} the result", compiled(x).data, max(x, 0) * w.data.sum(), hint)
                expect(f"{case} w.grad", w.grad, np.full(w.shape, max(x, 0)), hint)
    except tape.CompileError as error:
        raise NotYet(str(error)) from None
    finally:
        w.data[:] = saved
