"""The proof by mutation. For the full counts, run `python -m tests.checking.mutants`.

A mutant is a random program in which one call of one op has a spoiled closure. The checker must
fail it, and blame that entry of the tape and no other. On unspoiled programs it must keep quiet.
"""

import argparse
import collections
import itertools
import multiprocessing
import sys

import numpy as np

import tape
from tape import Graph, Tensor
from tests.ops.table import DIFFERENTIABLE
from tests.programs import Program


def _one_entry(dx, entry):
    dx.flat[entry] *= 1.01
    return dx


# What becomes of the gradient for one input, and the kind of finding that must come of it.
SPOILS = {
    "sign": (lambda dx, entry: -dx, "sign"),
    "doubled": (lambda dx, entry: 2 * dx, "factor"),
    "0.1% short": (lambda dx, entry: 0.999 * dx, "factor"),
    "missing": (lambda dx, entry: 0 * dx, "missing"),
    "assigns": (lambda dx, entry: dx, "assigns"),
    "ignores dy": (lambda dx, entry: dx, "ignores dy"),
    "one entry 1% off": (_one_entry, None),
    "shifted by one": (lambda dx, entry: np.roll(dx, 1), None),
    "NaN": (lambda dx, entry: dx * np.nan, "not finite"),
}


def _share(x, backward, dys):
    """What a closure adds to x's gradient, which is left as it was."""
    before = x.grad.copy()
    x.zero_grad()
    backward(*dys)
    dx = x.grad.copy()
    x.grad = before
    return dx


class Mutant(Program):
    """A composed op has no closure of its own, so there one of the ops inside it is spoiled."""

    def __init__(self, seed, case, spoil):
        super().__init__(seed, steps=4, including=case)
        self.spoil, self.position = spoil, None
        rng = np.random.default_rng([seed, 2])
        g = Graph(rng=np.random.default_rng(0))  # the noise of gradcheck's default seed
        self(g, *map(Tensor, self.arrays()))
        position = int(rng.choice(self._recorded))
        entry = list(g)[position]
        self.slot = int(rng.choice([i for i, x in enumerate(entry.inputs) if x.requires_grad]))
        self.op, self.position = entry.name, position

        # Without the checker's help: does the spoiled closure give anything new on these values?
        x, dys = entry.inputs[self.slot], [rng.normal(size=y.shape) for y in entry.outputs]
        right = _share(x, entry.backward, dys)
        self.entry = int(rng.choice(np.flatnonzero(np.abs(right) >= 1e-3 * np.abs(right).max())))
        wrong = _share(x, self._spoiled(x, entry.backward), dys)
        self.is_equivalent = spoil != "assigns" and np.allclose(right, wrong, 1e-9, 1e-12)

    def run_step(self, g, step, arguments):
        if step != self.included:
            return super().run_step(g, step, arguments)
        record, start = g.record, len(g)

        def meddle(name, value, inputs, backward):
            if len(g) == self.position and any(x.requires_grad for x in inputs):
                backward = self._spoiled(inputs[self.slot], backward)
            return record(name, value, inputs, backward)

        g.record = meddle
        results = super().run_step(g, step, arguments)
        del g.record
        self._recorded = range(start, len(g))
        return results

    def _spoiled(self, x, backward):
        def spoiled(*dys):
            if self.spoil == "ignores dy":
                dys = [np.cos(np.arange(dy.size)).reshape(dy.shape) for dy in dys]
            dx = SPOILS[self.spoil][0](_share(x, backward, dys), self.entry)
            if self.spoil == "assigns":
                x.grad = dx
            else:
                x.accumulate(dx)

        return spoiled


def mutants(seed=0):
    """(seed, case, spoil) for each case of each differentiable op, spoiled in each way."""
    pairs = itertools.product(DIFFERENTIABLE, SPOILS)
    return [(10_000 * seed + i, case, spoil) for i, (case, spoil) in enumerate(pairs)]


def hunt(seed, case, spoil):
    """What came of one mutant. One that changes nothing is drawn again, in another program."""
    for attempt in range(20):
        mutant = Mutant(seed + 1_000_000 * attempt, case, spoil)
        if not mutant.is_equivalent:
            break
    else:
        return "equivalent"
    try:
        tape.gradcheck(mutant, *mutant.arrays())
    except tape.GradientError as error:
        guilty = error.report.guilty
    else:
        return "missed"
    blamed = [(one.op, one.position, one.repeats) for one in guilty]
    if blamed != [(mutant.op, mutant.position, ())]:
        return "not named"
    return "named" if SPOILS[spoil][1] in (None, guilty[0].kind) else "misdescribed"


def vet(seed):
    """What came of one right program. Every fourth is checked as a large one would be."""
    program = Program(seed)
    try:
        report = tape.gradcheck(program, *program.arrays(), max_entries=2000 if seed % 4 else 0)
    except tape.GradientError:
        return "false alarm"
    return "passed" if report.passed else "false alarm"


def _tally(pool, title, trial, jobs, fine):
    outcomes = pool.starmap(trial, jobs, chunksize=10)
    for job, outcome in zip(jobs, outcomes, strict=True):
        if outcome != fine:
            print(f"  {outcome}: {job}")
    print(f"{len(jobs)} {title}: {dict(collections.Counter(outcomes))}", flush=True)
    return set(outcomes) <= {fine, "equivalent"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks another set of programs")
    parser.add_argument("--every", type=int, default=1, help="run only every nth")
    parser.add_argument("--jobs", type=int, help="processes; by default, one for each core")
    options = parser.parse_args()
    spoiled = mutants(options.seed)[:: options.every]
    right = [(1000 * options.seed + i,) for i in range(0, 1000, options.every)]
    with multiprocessing.Pool(options.jobs) as pool:
        is_sharp = _tally(pool, "mutants", hunt, spoiled, "named")
        is_quiet = _tally(pool, "right programs", vet, right, "passed")
    sys.exit(0 if is_sharp and is_quiet else 1)
