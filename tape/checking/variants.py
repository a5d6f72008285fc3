"""Trying the function on simpler inputs. Where a mistake vanishes tells what it has to do with."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tape.checking import differences, settings
from tape.checking.differences import Judgement, Tolerance, Verdict
from tape.checking.each_op import OpCheck
from tape.checking.log import RunLog
from tape.checking.problem import Float64Graph, Problem
from tape.checking.report import Finding, listed
from tape.checking.whole import BackwardPass
from tape.core import Tensor
from tape.kernels import Array

_MOST_TRIED = 12  # inputs of each sort that are given other values
_MOST_SAID = 2  # of each sort of evidence


def narrowed(finding: Finding, problem: Problem, wrong: list[str], tolerance: Tolerance) -> Finding:
    """The finding, with what is learned from shorter axes and from other values."""
    trials = _Trials(problem, wrong, tolerance)
    lines = [*itertools.islice(trials.cuts(), _MOST_SAID)]
    lines += itertools.islice(itertools.chain(trials.halves(), trials.fills()), _MOST_SAID)
    first, *rest = finding.message.split("\n")
    lengths = [] if finding.cause else trials.shortest()
    if lengths and (cause := trials.cause(finding, dict.fromkeys(lengths, 1))):
        first = f"With {trials.axes(lengths)} cut to length 1, the cause shows. {cause}"
        finding = replace(finding, cause=first)
    return replace(finding, message="\n".join([first, *rest[:-1], *lines, *rest[-1:]]))


def with_equal_axes(finding: Finding, problem: Problem, tolerance: Tolerance) -> Finding:
    """If a closure that raised runs once all axes are equally long, it has mixed them up."""
    trials = _Trials(problem, [], tolerance)
    lengths = trials.lengths
    if finding.kind != "raises" or len(lengths) < 2:
        return finding
    for n in [max(lengths)] * (max(lengths) <= 12) + [min(lengths)]:
        if (cause := trials.cause(finding, dict.fromkeys(lengths, n))) is not None:
            fact = f"It mixes up axes, for it runs if they all have length {n}."
            cause = f"{fact} {cause and f'Then the cause shows. {cause}'}".strip()
            return replace(
                finding, kind="shape", message=f"{cause}\n{finding.message}", cause=cause
            )
    return finding


class _Trials:
    """Variants of a problem, in which the tensors named `wrong` are judged again."""

    def __init__(self, problem: Problem, wrong: list[str], tolerance: Tolerance) -> None:
        self._problem, self._wrong, self._tolerance = problem, wrong, tolerance
        self._rng = np.random.default_rng([problem.seed, 3])
        start = dict(zip(problem.tensors, problem.point, strict=True))
        self._values: dict[int, Array] = {}
        for i, x in enumerate(problem.given):
            if isinstance(x, Tensor):
                self._values[i] = start.get(x, x.data)
            elif isinstance(x, float | list) or hasattr(x, "__dlpack__"):
                self._values[i] = np.asarray(x.tolist() if hasattr(x, "tolist") else x)
        self._is_wrong = {
            i: isinstance(x := problem.given[i], Tensor) and problem.names.get(x) in wrong
            for i in self._values
        }
        found = (n for x in self._values.values() for n in x.shape if n > 1)
        self.lengths = list(dict.fromkeys(found))

    def cuts(self) -> Iterator[str]:
        """Axes of one length, such as a batch's or time's, are taken to be the same axis."""
        for n in self.lengths:
            if all(x.shape.count(n) < 2 for x in self._values.values()) and (m := self._longest(n)):
                yield (
                    f"It is right with {self.axes([n])} cut to length {m}, so look at how it "
                    "indexes, sums or carries values along that axis."
                )

    def _longest(self, n: int) -> int:
        """The length of the pieces of that axis that are right, wherever they are taken from."""
        for m in range(1, min(n, 4)):
            verdicts = []
            for start in range(min(n - m + 1, 8)):
                verdicts.append(self._is_right(self._resized({n: m}, start)))
                if verdicts[-1] is False:
                    return m - 1
            if not any(verdicts):
                return m - 1
        return min(n, 4) - 1

    def fills(self) -> Iterator[str]:
        for i in self._floats(are_single=False):
            for number in (0, 1):
                if self._is_right({i: np.full_like(self._values[i], number)}, all):
                    yield f"It is right when all of {self._problem.labels[i]} is {number}."
                    break

    def halves(self) -> Iterator[str]:
        """A single number is halved. Were it a tolerance or a step, 0 would let a loop run on."""
        for i in self._floats(are_single=True):
            name, x = self._problem.labels[i], self._values[i]
            (claim, truth), (new_claim, new_truth) = (self._slopes({i: v}) for v in (x, x / 2))
            is_near = functools.partial(np.isclose, rtol=1e-3, atol=0)
            change = (new_claim / claim) / (new_truth / truth)  # in the ratio of the two
            if is_near(change, [0.5, 2]).any():
                yield f"It is off by a factor that goes with {name}."
            elif is_near(2 * (new_claim - new_truth), claim - truth) and not is_near(change, 1):
                yield f"The error is in proportion to {name}, so look for a term with {name} in it."

    def _floats(self, are_single: bool) -> list[int]:
        found = [
            i for i, x in self._values.items() if x.dtype.kind == "f" and not self._is_wrong[i]
        ]
        return [i for i in found if (self._values[i].ndim == 0) == are_single][:_MOST_TRIED]

    def _slopes(self, changes: dict[int, Array]) -> Array:
        """The claim and the truth for the first wrong tensor, always along the same line."""
        with contextlib.suppress(Exception):  # the function need not take these values
            found = next(self._judged(changes))
            return np.array([found.claim, found.estimate])
        return np.full(2, np.nan)

    def shortest(self) -> list[int]:
        """The lengths that can be cut to 1 and leave the wrong tensors whole, and still wrong."""
        kept = {n for i, x in self._values.items() if self._is_wrong[i] for n in x.shape}
        found: list[int] = []
        for n in [n for n in self.lengths if n not in kept]:
            if self._is_right(self._resized(dict.fromkeys([*found, n], 1))) is False:
                found.append(n)
        return found

    def axes(self, lengths: list[int]) -> str:
        by_axis: dict[int, list[str]] = {}
        for i, x in self._values.items():
            for axis in [axis for axis, n in enumerate(x.shape) if n in lengths]:
                by_axis.setdefault(axis, []).append(self._problem.labels[i])
        parts = [f"axis {axis} of {listed(names)}" for axis, names in by_axis.items()]
        return ", and ".join(parts) + "," * (len(parts) > 1)

    def cause(self, finding: Finding, lengths: dict[int, int]) -> str | None:
        """That which is found for the same op on axes of other lengths. None if it cannot run."""
        with contextlib.suppress(Exception):  # the function need not take other shapes
            run = self._run(settings.settled(self._varied(self._resized(lengths))))
            found = OpCheck(run, self._tolerance, self._rng).findings
            return next((one.cause for one in found if one.op == finding.op), "")
        return None

    def _is_right(
        self, changes: dict[int, Array], enough: Callable[[list[bool]], bool] = any
    ) -> bool | None:
        """None if that shows nothing: it cannot run, or not `enough` gradients differ from 0."""
        with contextlib.suppress(Exception):  # the function need not take these values
            alive = []
            for found in self._judged(changes):
                if found.verdict is not Verdict.RIGHT:
                    return False if found.verdict is Verdict.WRONG else None
                alive.append(abs(found.estimate) > 10 * found.allowance)
            return (any(alive) and enough(alive)) or None
        return None

    def _judged(self, changes: dict[int, Array]) -> Iterator[Judgement]:
        run = self._run(problem := self._varied(changes))
        for k, name in enumerate(problem.names.values()):
            if name in self._wrong:
                f, rng = run.function(k, self._tolerance), np.random.default_rng(k)
                yield f.along(differences.direction(rng, f.point, "typical"))

    def _run(self, problem: Problem) -> BackwardPass:
        problem.run(Float64Graph(problem), problem.point)
        log = RunLog(problem, problem.point)
        return BackwardPass(
            log, differences.weights_for(np.random.default_rng(problem.seed), log.results)
        )

    def _resized(self, lengths: dict[int, int], start: int = 0) -> dict[int, Array]:
        """Each axis is cut, or goes on with its first entries, which for floats are scaled."""
        changes = {}
        for i, x in self._values.items():
            shape = tuple(lengths.get(n) or int(n) for n in x.shape)
            if shape != x.shape:
                pairs = zip(shape, x.shape, strict=True)
                new = x[np.ix_(*[(np.arange(m) + start * (m != n)) % n for m, n in pairs])]
                is_grown = new.size > x.size and x.dtype.kind == "f"
                changes[i] = new * self._rng.uniform(0.5, 1, shape) if is_grown else new
        return changes

    def _varied(self, changes: dict[int, Array]) -> Problem:
        def like(leaf: object, x: Array) -> object:
            if isinstance(leaf, Tensor):
                return Tensor(x, requires_grad=leaf.requires_grad, dtype=float, name=leaf.name)
            return x.tolist() if isinstance(leaf, float | list) else x

        return self._problem.varied(
            {i: like(self._problem.leaves[i], x) for i, x in changes.items()}
        )
