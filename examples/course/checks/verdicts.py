"""How a check compares an answer with the truth, and what it tells the student."""

import ast
import functools
import inspect
import linecache
import textwrap
import traceback

import numpy as np
import parts
from mini import Value, run_backward

import tape


class NotYet(Exception):
    """An answer is wrong. The message says how, and gives a hint."""


def check(test):
    """Make a check of a test that raises NotYet. A part of the engine that passes is kept."""
    name = test.__name__

    @functools.wraps(test)
    def verdict(*args):
        try:
            with np.errstate(all="ignore"):  # an overflow shows in the result
                remark = test(*args)
        except Exception as error:  # whatever the student's code may raise
            print("Not yet.", unfinished(args) or explained(error))
            return
        print("That is right.", *filter(None, [remark]))
        if name in parts.NAMES:
            keep(test, *args)

    return verdict


def keep(test, answer):
    name = test.__name__
    try:
        module = parts.as_module(parts.cell_of(answer))
        with np.errstate(all="ignore"):
            test(parts.load(name, module))
    except Exception as error:
        print(f"But it cannot be saved, because it fails away from this notebook: {error}")
        print("Define all that it needs in its own cell, and call your other parts as my.NAME.")
        return
    parts.keep(name, module)
    print(f"It is now my.{name}, here and in the later notebooks.")


def unfinished(answers):
    """A request to fill in the exercise's `...`, if any is left other than as an index."""
    names = [
        function.__name__
        for answer in answers
        for function in parts.functions_of(answer)
        if function.__name__ != "<lambda>" and has_gap(function)
    ]
    if names:
        return f"Put your code in the place of `...` in {', '.join(names)}."
    if any(answer is ... for answer in answers):
        return "Put your numbers in the place of `...`."
    return None


def has_gap(function):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    values = [getattr(node, "value", None) for node in ast.walk(tree)]
    return any(isinstance(value, ast.Constant) and value.value is ... for value in values)


def explained(error):
    if isinstance(error, NotYet):
        return str(error)
    lines = [
        linecache.getline(frame.f_code.co_filename, number).strip()
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(("__main__", "my_engine."))
    ]
    where = f"\nIt came from this line: {lines[-1]}" if lines else "\nLook at what you return."
    if isinstance(error, AttributeError) and error.name in ("data", "grad"):
        where += "\nAn op takes Values and returns one. Has something not been wrapped in a Value?"
    return f"{type(error).__name__}: {error}{where}"


def slopes(f, x, step=1e-6):
    """The gradient of the number f(x) by finite differences: nudge each entry of x in turn."""
    x = np.array(x, float)
    dx = np.zeros_like(x)
    for at in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[at] = step
        dx[at] = (f(x + nudge) - f(x - nudge)) / (2 * step)
    return dx


def trials(count=8):
    """A random generator for each trial."""
    return map(np.random.default_rng, range(count))


def require(condition, message):
    if not condition:
        raise NotYet(message)


def numbers(what, got):
    require(got is not None and got is not ..., f"{what} is missing. Did you return it?")
    require(
        not isinstance(got, tape.Tensor | Value),
        f"{what} is a {type(got).__name__}, and should be its numbers, which are in .data.",
    )
    try:
        return np.asarray(got, float)
    except (TypeError, ValueError):
        raise NotYet(f"{what} should be plain numbers, and is {got!r}.") from None


def close(got, wanted):
    return np.isclose(got, wanted, rtol=1e-4, atol=1e-6)


def expect(what, got, wanted, hint, secret=False):
    """Raise NotYet unless `got` is `wanted`. That is shown too, unless it is `secret`."""
    got, wanted = numbers(what, got), np.asarray(wanted, float)
    require(
        got.shape == wanted.shape,
        f"{what} has shape {got.shape}, and needs {wanted.shape}.\n{hint}",
    )
    for at in map(tuple, np.argwhere(~close(got, wanted)).tolist()):
        where = f" at {list(at)}" if at else ""
        verdict = "which is wrong" if secret else f"and should be {wanted[at]:.5g}"
        raise NotYet(f"{what} is {got[at]:.5g}{where}, {verdict}.\n{hint}")


def expect_value(what, y, wanted, hint):
    require(
        hasattr(y, "data") and hasattr(y, "grad"),
        f"{what} should be a Value, and its type is {type(y).__name__}.",
    )
    expect(what, y.data, wanted, hint)


def expect_op(op, forward, inputs, rng, hint):
    """Test an op of the small engine on `inputs`, a dict of arrays. Return the notes it leaves."""
    wanted = forward(*inputs.values())
    dy = rng.uniform(2, 3, np.shape(wanted))[()] * rng.choice([-1, 1], np.shape(wanted))
    shapes = " and ".join(f"{name} of shape {np.shape(x)}" for name, x in inputs.items())
    case = f"With {shapes}," if any(map(np.ndim, inputs.values())) else f"With dy = {dy:.5g},"

    def share(name, dy):
        return slopes(lambda x: np.sum(forward(*(inputs | {name: x}).values()) * dy), inputs[name])

    for before in (0.0, 0.75):
        notes, values = [], {name: Value(np.copy(x)[()]) for name, x in inputs.items()}
        for x in values.values():
            x.grad += before
        y = op(notes, *values.values())
        expect_value(f"{case} the result", y, wanted, "Look at the forward pass again.")
        require(notes, "No note was left, so the backward pass has nothing to read.")
        run_backward(notes, y, dy)
        for name, x in values.items():
            got, right = numbers(f"{name}.grad", x.grad), share(name, dy)
            advice = hint
            if before:
                advice = f"It had a share of {before} from another op. What became of that?"
            elif not got.any():
                advice = f"No share has reached {name}."
            elif got.shape == right.shape and close(got, share(name, 1.0)).all():
                advice = "That would be right if dy were 1. Where does dy come in?"
            elif got.shape == right.shape and close(got, -right).all():
                advice = "Only the sign is wrong."
            expect(f"{case} {name}.grad", got, before + right, advice)
            expect(
                f"Afterwards {name}.data", x.data, inputs[name], "An op leaves its inputs alone."
            )
    return notes


def expect_library_op(op, forward, inputs, hint):
    """Raise NotYet unless an op for the library computes `forward` and passes `tape.gradcheck`."""
    y = op(tape.Graph(), *inputs)
    expect("The result", y.data, forward(*inputs), "Leave the forward pass as it was.")
    try:
        tape.gradcheck(op, *inputs)
    except tape.GradientError as error:
        raise NotYet(f"{hint}\n\n{error}") from None
