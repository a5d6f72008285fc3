"""A seeded share of the proof by mutation."""

import numpy as np
import pytest

from tape import Graph, Tensor, ops
from tests.checking import mutants
from tests.ops.table import DIFFERENTIABLE
from tests.programs import Program

OPS = sorted({case.op for case in DIFFERENTIABLE})
CONSTANT = {"one_hot", "random_normal", "random_uniform", "stop_gradient"}


def test_the_full_run_spoils_every_differentiable_op():
    assert {case.op for _, case, _ in mutants.mutants()} == set(ops.__all__) - CONSTANT


@pytest.mark.parametrize(("seed", "op"), list(enumerate(OPS)))
def test_a_spoiled_op_is_caught_and_named(seed, op):
    cases = [case for case in DIFFERENTIABLE if case.op == op]
    case = max(cases, key=lambda case: case.arrays()[0].size)
    spoil = list(mutants.SPOILS)[seed % len(mutants.SPOILS)]
    assert mutants.hunt(seed, case, spoil) == "named"


@pytest.mark.parametrize("seed", [*range(30), 439])  # the last has a variance of equal values
def test_a_right_program_raises_no_alarm(seed):
    assert mutants.vet(seed) == "passed"


def test_a_program_is_fixed_by_its_seed_and_runs_in_either_dtype():
    def loss(seed, dtype):
        program = Program(seed)
        y = program(Graph(rng=np.random.default_rng(0)), *map(Tensor, program.arrays(dtype)))
        assert (y.shape, y.dtype) == ((), dtype)
        return y.item()

    assert loss(1, np.float32) == pytest.approx(loss(1, np.float64), rel=1e-3)
    assert loss(1, np.float64) != loss(2, np.float64)
