"""Trying the function on simpler inputs. Where a mistake vanishes tells what it has to do with."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tape.checking import differences, settings
from tape.checking.differences import Tolerance, Verdict
from tape.checking.each_op import OpCheck
from tape.checking.log import RunLog
from tape.checking.problem import Float64Graph, Problem
from tape.checking.report import Finding, listed
from tape.checking.whole import BackwardPass
from tape.core import Tensor
from tape.kernels import Array

_MOST_TRIED = 12  # inputs that are set to 0 and to 1
_MOST_SAID = 2  # of each sort of evidence


def narrowed(finding: Finding, problem: Problem, wrong: list[str], tolerance: Tolerance) -> Finding:
    """The finding, with what is learned from shorter axes and from inputs of 0 or 1."""
    trials = _Trials(problem, wrong, tolerance)
    lines = [
        *itertools.islice(trials.cuts(), _MOST_SAID),
        *itertools.islice(trials.fills(), _MOST_SAID),
    ]
    first, *rest = finding.message.split("\n")
    if not finding.cause and (lengths := trials.shortest()):
        if cause := trials.cause(finding, dict.fromkeys(lengths, 1)):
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
            shorter = range(1, min(n, 4))
            if right := [
                *itertools.takewhile(lambda m: self._is_right(self._resized({n: m})), shorter)
            ]:  # noqa: B023
                yield (
                    f"It is right with {self.axes([n])} cut to length {right[-1]}, so look at how "
                    "it indexes, sums or carries values along that axis."
                )

    def fills(self) -> Iterator[str]:
        floats = [
            i for i, x in self._values.items() if x.dtype.kind == "f" and not self._is_wrong[i]
        ]
        for i in sorted(floats, key=lambda i: self._values[i].ndim)[:_MOST_TRIED]:
            for number, part in ((0, "term"), (1, "factor")):
                if self._is_right({i: np.full_like(self._values[i], number)}):
                    name = self._problem.labels[i]
                    yield f"It is right when {name} is {number}, so look for a {part} with {name}."
                    break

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

    def _is_right(self, changes: dict[int, Array]) -> bool | None:
        """None if that shows nothing: it cannot run, or the gradients have vanished."""
        with contextlib.suppress(Exception):  # the function need not take these values
            run = self._run(problem := self._varied(changes))
            is_alive = False
            for k, name in enumerate(problem.names.values()):
                if name in self._wrong:
                    f = run.function(k, self._tolerance)
                    found = f.along(differences.direction(self._rng, f.point, "typical"))
                    if found.verdict is not Verdict.RIGHT:
                        return False if found.verdict is Verdict.WRONG else None
                    is_alive |= abs(found.estimate) > 10 * found.allowance
            return is_alive or None
        return None

    def _run(self, problem: Problem) -> BackwardPass:
        problem.run(Float64Graph(problem), problem.point)
        log = RunLog(problem, problem.point)
        return BackwardPass(log, differences.weights_for(self._rng, log.results))

    def _resized(self, lengths: dict[int, int]) -> dict[int, Array]:
        """Each axis is cut, or goes on with its first entries, which for floats are scaled."""
        changes = {}
        for i, x in self._values.items():
            shape = tuple(lengths.get(n, n) for n in x.shape)
            if shape != x.shape:
                new = x[np.ix_(*[np.arange(m) % n for m, n in zip(shape, x.shape, strict=True)])]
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
