"""The tools work on a loss that has `tape.grad(f)(g, x)` inside it."""

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, nn


def penalty(slope):
    """Σ (d x³/dx)², where an op's backward takes the derivative to be `slope`·x²."""

    def cube(g, x):
        (x,) = g.operands(x)
        return g.record("cube", x.data**3, (x,), lambda dy: x.accumulate(slope * x.data**2 * dy))

    def loss(g, x):
        value, dx = tape.value_and_grad(lambda g, x: g.sum(cube(g, x)))(g, x)
        return g.add(value, g.vdot(dx, dx))

    return loss


def test_the_checker_passes_a_right_op_and_names_a_wrong_one():
    assert tape.gradcheck(penalty(3), [0.5, -1.0])
    with pytest.raises(tape.GradientError) as caught:
        tape.gradcheck(penalty(2), [0.5, -1.0])
    (finding,) = caught.value.report.guilty
    assert (finding.op, finding.kind) == ("cube", "factor")
    assert {place.file for place in finding.places} == {__file__}


def test_the_profiler_sees_the_inner_op_and_leaves_the_gradient():
    x = Tensor([1.0, 2.0])
    cost = tape.profile(penalty(3), x)["cube"]
    assert (cost.calls, cost.bytes) == (1, 8) and cost.backward > 0 and not x.has_grad


@pytest.mark.parametrize("debug", [False, True])
def test_printing_and_drawing_leave_the_backward_pass_right(debug):
    g, x = Graph(debug=debug), Tensor([1.0, 2.0])
    loss = penalty(3)(g, x)
    assert "cube" in str(g) and '"notes":[]' in g.to_html(output=loss)
    g.backward(loss)
    assert '"notes":[]' in g.to_html()
    assert x.grad.tolist() == [3 + 36, 3 * 4 + 36 * 8]


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_debug_mode_points_at_the_users_line_and_not_into_numpy():
    with pytest.raises(FloatingPointError, match=r"made \+inf") as caught:
        tape.grad(lambda g, x: g.sqrt(x))(Graph(debug=True), Tensor(0.0))
    assert __file__ in str(caught.value) and "numpy" not in str(caught.value).replace(__file__, "")


def test_the_memory_report_charges_a_layer_that_runs_inside_a_gradient():
    class Force(nn.Module):
        def __init__(self):
            self.energy = nn.Linear(10, 100, rng=0)

        def forward(self, g, x):
            return tape.grad(lambda g, x: g.sum(g.tanh(self.energy(g, x))))(g, x)

    report = tape.memory_report(Force(), np.ones((50, 10), np.float32), show=False)
    assert report.training_layers["energy (Linear)"].activations >= 50 * 100 * 4
