"""Which of the floats among the inputs are settings or data, and not to be checked.

Nothing about 0.1 says whether it is a weight or the slope of a leaky ReLU, so the function is tried
both ways. An array is left out only if an adapter says that the user's code has no gradient for it.
"""

from typing import NamedTuple

import numpy as np

from tape.checking import differences
from tape.checking.log import BackwardError, NoGradient, RunLog
from tape.checking.problem import Float64Graph, Problem

_SETTING = float, np.floating, tuple  # the forms in which one may come


class _Trial(NamedTuple):
    problem: Problem
    error: Exception | None  # of the forward pass
    used: set[int]  # the leaves that it treats as things to differentiate by


def settled(problem: Problem) -> Problem:
    """The problem with its `settings` filled in."""
    numbers = [i for i in problem.made.values() if isinstance(problem.leaves[i], _SETTING)]
    best = first = _try(problem, frozenset())
    every = frozenset(numbers)
    for settings in dict.fromkeys([every, *[every - {i} for i in numbers]]) if numbers else ():
        if best.error:
            best = _try(problem, settings)
    if best.error:
        best, numbers = first, []
    for i in numbers:
        if i not in best.used:
            other = _try(problem, best.problem.settings ^ {i})
            is_better = i in other.used or (i in other.problem.settings and other.problem.names)
            best = other if is_better and not other.error else best
    if not best.problem.names:
        raise ValueError(
            "gradcheck: there is nothing to check. Pass float inputs, or a model as `params=`; "
            "integers, frozen tensors and arrays without a finite entry have no gradient"
        ) from best.error
    return best.problem


def _try(problem: Problem, settings: frozenset[int]) -> _Trial:
    """Run forward and backward. If an error remains, the check itself will meet and report it."""
    problem, log, reached = problem.varied({}, settings), None, None
    try:
        problem.run(Float64Graph(problem), problem.point)  # which adds any foreign weights
        log = RunLog(problem, problem.point)
        log.gradients(differences.weights_for(np.random.default_rng(0), log.results))
        reached = {i for i, x in enumerate(problem.tensors) if x.has_grad}
    except Exception as error:  # the user's function may refuse a tensor or a float in any way
        cause = error.__cause__ if isinstance(error, BackwardError) else error
        refused = cause.tensors if isinstance(cause, NoGradient) else ()
        if more := {i for x, i in problem.made.items() if x in refused}:
            return _try(problem, settings | more)
        if log is None:
            return _Trial(problem, error, set())
        reached = set() if isinstance(cause, NoGradient) else None
    # An adapter lists whatever it is given, so there only a gradient, or a try at one, counts.
    listed = [op.varying for op in log.needed if reached is None or not op.is_adapted]
    used = set(reached or ()).union(*listed)
    return _Trial(problem, None, {i for x, i in problem.made.items() if log.numbers.get(x) in used})
