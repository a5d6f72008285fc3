"""The matrix that a closure multiplies dy by, beside the true one. Both are (results, entries)."""

import contextlib
from dataclasses import dataclass

import numpy as np

from tape.checking import differences
from tape.checking.differences import joined, parted
from tape.checking.isolation import Suspect, Values
from tape.checking.log import BackwardError
from tape.kernels import Array

MOST_ENTRIES = 300  # of the results; and of an input, above which only a sample is looked at
_SAMPLE = 40


@dataclass
class Jacobians:
    """For the input `name`, whose values are `x`, in the `columns` that were measured."""

    number: int
    name: str
    x: Array
    results: list[Array]
    arrays: dict[str, Array]  # all that the closure could use, by name
    columns: Array
    claim: Array
    truth: Array
    wrong: Array  # where the two differ by more than the error of measuring
    epsilon: float

    @property
    def is_whole(self) -> bool:
        return len(self.columns) == self.x.size

    @property
    def has(self) -> Array:
        return np.asarray(np.abs(self.claim) > 1e-8 * np.abs(self.claim).max())

    @property
    def needs(self) -> Array:
        return np.asarray(np.abs(self.truth) > 1e-8 * np.abs(self.truth).max())

    def close(self, a: Array, b: Array) -> bool:
        return close(a, b, self.epsilon)


def measure(suspect: Suspect, number: int, changed: Values | None = None) -> Jacobians | None:
    """For one of the suspect's inputs, maybe at other values. None if no error shows there."""
    op, inputs = suspect.op, suspect.inputs | (changed or {})
    x, count = inputs[number], joined(suspect.dys).size
    columns = np.arange(x.size)
    if x.size > MOST_ENTRIES:
        columns = np.random.default_rng(0).choice(x.size, _SAMPLE, replace=False)
    if count > MOST_ENTRIES:
        return None
    with contextlib.suppress(KeyError, BackwardError):  # the op could not take these values
        start = suspect.alone(inputs)
        arrays = {name: np.array(one, float) for name, one in start.arrays().items()}
        units = [parted(unit, suspect.dys) for unit in np.eye(count)]
        claim = np.stack(
            [suspect.alone(inputs).backward(dys)[number].flat[columns] for dys in units]
        )
        truth, error = slopes(suspect, number, inputs, columns)
        wrong = np.abs(claim - truth) > 1e-5 * np.abs(truth) + error
        if wrong.any() and np.isfinite(claim).all():
            name, truth = op.short(op.inputs.index(number)), np.where(wrong, truth, claim)
            return Jacobians(
                number, name, x, start.results, arrays, columns, claim, truth, wrong, op.epsilon
            )
    return None


def slopes(
    suspect: Suspect, number: int, inputs: Values, columns: Array | None = None
) -> tuple[Array, Array]:
    """The true Jacobian for any input, and its error, which at a kink is the gap in the slopes."""
    x, epsilon = inputs[number], suspect.op.epsilon
    columns = np.arange(x.size) if columns is None else columns
    steps = 0.5 * epsilon ** (1 / 3) * differences.units(x, "typical").flat[columns]

    def results(flat: int, step: float) -> Array:
        moved = x.copy()
        moved.flat[flat] += step
        return joined(suspect.alone(inputs | {number: moved}, complete=False).results)

    y = results(0, 0.0)[:, None]
    up, down = (
        np.stack([*map(results, columns.tolist(), sign * steps)], 1) - y for sign in (1, -1)
    )
    truth, gap = differences.finite((up - down) / (2 * steps)), np.abs(up + down) / steps
    rounding = 10 * epsilon * (np.abs(differences.finite(y)).max() / steps + np.abs(truth).max())
    return truth, np.where(gap > 100 * epsilon ** (1 / 3) * np.abs(truth), gap, 0) + rounding


def close(a: Array, b: Array, epsilon: float = differences.EPSILON) -> bool:
    error = max(1e-7, 10 * epsilon ** (2 / 3))  # of a central difference
    return bool(np.allclose(a, b, 1e-4, error * np.abs(differences.finite(b)).max()))
