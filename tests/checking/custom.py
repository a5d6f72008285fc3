"""Users' own ops for the checker's tests."""

import pytest

import tape


def entrywise(name, forward, gradient):
    """An op whose closure accumulates `gradient(x, dy)`."""

    def op(g, x):
        (x,) = g.operands(x)

        def backward(dy):
            x.accumulate(gradient(x.data, dy))

        return g.record(name, forward(x.data), (x,), backward)

    return op


def square(gradient):
    return entrywise("square", lambda x: x * x, gradient)


def failure(fn, *inputs, **options):
    """The report of a check that must fail."""
    with pytest.raises(tape.GradientError) as caught:
        tape.gradcheck(fn, *inputs, **options)
    assert not caught.value.report.passed
    return caught.value.report


def blamed(report):
    return [(finding.op, finding.kind) for finding in report.guilty]
