"""Each call in the table of ops, with dynamic axes: it follows their sizes, or is refused."""

import numpy as np
import pytest

import tape
from tests.onnx_export.models import assert_same, exported, on_the_tape
from tests.ops.table import CASES, F, leaves

# Some call of each fixes a size, by an argument or a weight. Other tests vary their time and batch.
FIXING = {"broadcast_to", "conv1d", "ctc", "gru", "index", "lstm", "put", "rnn", "split"}


def is_input(case, x):
    """A mask that indexes decides the result's shape, and so cannot be one."""
    is_data = isinstance(x, np.ndarray) and (x.dtype != bool or case.op not in ("index", "put"))
    return is_data or isinstance(x, F)


def as_function(case):
    def fn(g, *inputs):
        rest = iter(inputs)
        call = tape.trees.mapped(lambda x: next(rest) if is_input(case, x) else x, case._call)
        return case.call(g, *call)

    return fn


def drawn(case, axes, sizes):
    """The inputs, with these sizes for the letters in `axes`."""
    rng, found = np.random.default_rng(0), []
    given = [x for x in leaves(case._call) if is_input(case, x)]
    for x, word in zip(given, axes.split(), strict=True):
        shape = [sizes.get(letter, n) for letter, n in zip(word, x.shape, strict=False)]
        is_float = isinstance(x, F)
        found.append(
            np.array(rng.uniform(*x.domain, shape), "f") if is_float else np.resize(x, shape)
        )
    return found


def choices(case):
    """Which axes are dynamic: all those of one size, under one name; and then all at once."""
    shapes = [x.shape for x in leaves(case._call) if is_input(case, x)]
    letters = dict(zip(sorted({n for shape in shapes for n in shape}), "abcdefgh", strict=False))
    for chosen in [[n] for n in letters] + [list(letters)] * (len(letters) > 1):
        words = ["".join(letters[n] if n in chosen else "." for n in one) or "." for one in shapes]
        yield " ".join(words), {letters[n]: n for n in chosen}


def outcome(case, axes, example):
    """Whether it was exported. If so, the model is right at all sizes that the op takes."""
    fn = as_function(case)
    try:
        model = exported(fn, drawn(case, axes, example), axes)
    except ValueError as error:
        assert str(error).startswith(f"tape.onnx.export: {__file__.rpartition('onnx_export')[0]}")
        return False
    others = [dict.fromkeys(example, n) for n in (1, 2, 6)]
    others += [example | {letter: n} for letter in example for n in (1, 2 * example[letter])]
    for sizes in [example, *others]:
        inputs = drawn(case, axes, sizes)
        try:
            expected = on_the_tape(fn, inputs)
        except (ValueError, IndexError):
            continue
        assert_same(model(*inputs), expected)
    return True


@pytest.mark.parametrize("case", [case for case in CASES if any(choices(case))], ids=repr)
def test_an_op_follows_or_is_refused(case):
    refused = [sizes for axes, sizes in choices(case) if not outcome(case, axes, sizes)]
    if case.op not in FIXING:  # but an axis of size 1 may have been there to be broadcast
        assert all(1 in sizes.values() for sizes in refused)
