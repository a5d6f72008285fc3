"""Where a gradient is wrong: for which inputs, at which entries, and across which time steps."""

import itertools
from collections.abc import Iterator

import numpy as np

from tape.checking.differences import Verdict, parted
from tape.checking.isolation import Suspect
from tape.checking.jacobians import Jacobians
from tape.checking.report import listed
from tape.kernels import Array
from tape.viewing.labels import counted


def inputs(suspect: Suspect) -> Iterator[str]:
    """Which of an op's gradients are wrong, and which are right."""
    op, verdicts = suspect.op, suspect.verdicts()
    wrong, right = (
        [op.short(op.inputs.index(i)) for i, one in verdicts.items() if one is verdict]
        for verdict in (Verdict.WRONG, Verdict.RIGHT)
    )
    if len(wrong + right) > 1:
        rest = f", and right for {listed(right)}" * bool(right)
        yield f"The gradient is wrong for {listed(wrong)}{rest}."


def entries(measured: list[Jacobians]) -> Iterator[str]:
    """Which entries of the inputs get a wrong gradient, and from which entries of dy."""
    parts, whole = [], [one for one in measured if one.is_whole]
    # Where both are 0 there was nothing to get wrong.
    wrongs, lives = [one.wrong for one in whole], [one.has | one.needs for one in whole]
    for one, wrong, live in zip(whole, wrongs, lives, strict=True):
        at, among = (np.asarray(mask.any(0)).reshape(one.x.shape) for mask in (wrong, live))
        parts += [_where(one.name, at, among, one.x)] if (among & ~at).any() else []
    if parts:
        yield f"It is wrong only {listed(parts)}."
    if not whole or (parts and all(live.sum(0).max() == 1 for live in lives)):
        return  # if each entry has one dy, the rest would say the same again
    rows, live_rows = (
        parted(np.asarray(np.hstack(masks).any(1)), whole[0].results) for masks in (wrongs, lives)
    )
    names = ["dy"] if len(rows) == 1 else [f"dy[{k}]" for k in range(len(rows))]
    if any((among & ~at).any() for at, among in zip(rows, live_rows, strict=True)):
        parts = [_where(*one) for one in zip(names, rows, live_rows, strict=True) if one[1].any()]
        yield f"The error comes in only {listed(parts)}."


def _where(name: str, at: Array, among: Array, values: Array | None = None) -> str:
    """The entries `at` as slices, as a range of values, or else one by one."""
    if at.all():
        return f"at {name}"
    spans = [np.unique(index) for index in np.nonzero(at)]
    block = f"{name}[{', '.join(map(_slice, spans, at.shape))}]"
    sliced = np.zeros_like(at)
    sliced[np.ix_(*spans)] = True
    text = f"at {block}"
    if (sliced & among & ~at).any():
        some = listed([str(index) for index in np.argwhere(at).tolist()][:4])
        count, link = counted(int(at.sum()), "entry", "entries"), ", such as" * bool(at.sum() > 4)
        text = f"at {count} of {name if sliced.all() else block}{link or ':'} {some}"
    if values is not None:
        for sign, side in (("<", values < 0), (">", values > 0)):
            if np.array_equal(at, side & among):
                return f"where {name} {sign} 0, {text}"
    return text


def _slice(indices: Array, length: int) -> str:
    if len(indices) == length:
        return ":"
    if len(indices) == 1:
        return str(indices[0])
    is_run = indices[-1] - indices[0] + 1 == len(indices)
    return f"{indices[0]}:{indices[-1] + 1}" if is_run else str(indices.tolist())


def steps(found: Jacobians) -> Iterator[str]:
    """Time is an axis along which a result depends on the input at its own step and on one side."""
    x, y = found.x, found.results[0]
    for a, b in itertools.product(range(x.ndim), range(y.ndim)):
        if not found.is_whole or not x.shape[a] == y.shape[b] > 1:
            continue
        lags = np.indices(y.shape)[b].reshape(-1, 1) - np.indices(x.shape)[a].reshape(1, -1)
        needs, has, wrong = (
            set(lags[one[: y.size]].tolist()) for one in (found.needs, found.has, found.wrong)
        )
        side = 1 if max(needs, default=0) > 0 else -1
        needs, has, wrong = ({side * lag for lag in one} for one in (needs, has, wrong))
        if not wrong or needs != set(range(x.shape[a])):
            continue
        before, after = ("earlier", "later")[::side]
        along = f"Along axis {a} of {found.name}"
        if min(has, default=0) < 0:
            fact = f"{along} it sends dy to {after} time steps, and must send it to {before} ones"
            yield f"{fact}: does its loop over time run the same way as the forward pass's?"
        elif (reach := min(wrong)) > 0:
            near = f" and {counted(reach - 1, 'step', 'steps')} {before}" * (reach > 1)
            fact = f"{along}, what dy gives to its own time step{near} is right."
            fate = "wrong" if max(has) >= reach else "lost"
            yield f"{fact} The gradient that is carried on to {before} steps is {fate}."
