"""Reading the labels off the output of a model that was trained with `ctc`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Operand, Tensor, arrays
from tape.kernels import Array
from tape.ops import checks

_NAME = "ctc_decode"


def ctc_decode(
    log_probs: Operand, input_lengths: ArrayLike | None = None, *, blank: int = 0, beam: int = 1
) -> list[Any]:
    """A list of each example's labels, for log_probs (T, B, K); for one example (T, K), its labels.

    By default they are what the best path spells: each step's likeliest class, with repeats merged
    and blanks dropped. A `beam` above 1 looks for the labelling whose paths are likeliest together,
    by keeping so many prefixes at each step (Hannun et al. 2014). That is exact if none is dropped.

    >>> log_probs = np.log([[0.6, 0.4], [0.6, 0.4]])  # 00 has 0.36; 01, 10 and 11 have 0.64
    >>> tape.losses.ctc_decode(log_probs), tape.losses.ctc_decode(log_probs, beam=2)
    ([], [1])
    """
    x = arrays.real(log_probs.data if isinstance(log_probs, Tensor) else log_probs)
    if x.ndim not in (2, 3) or not x.shape[-1]:
        raise ValueError(
            f"{_NAME}: log_probs has shape {x.shape}, but it must be (time, batch, classes) or "
            "(time, classes)"
        )
    batch = x if x.ndim == 3 else x[:, None]
    T, B, K = batch.shape
    if (blank := checks.whole_number(_NAME, "blank", blank, least=0)) >= K:
        raise ValueError(f"{_NAME}: blank must be one of the classes 0 to {K - 1}, not {blank}")
    beam = checks.whole_number(_NAME, "beam", beam, least=1)
    lengths = checks.integers(_NAME, "length", [T] * B if input_lengths is None else input_lengths)
    if lengths.ndim > 1 or lengths.size != B:
        raise ValueError(
            f"{_NAME}: input_lengths has shape {lengths.shape}, but log_probs of shape {x.shape}, "
            f"time first, needs {(B,)}"
        )
    checks.require_lengths(_NAME, T, lengths)
    found = []
    for b, length in enumerate(lengths.ravel()):
        steps = batch[:length, b]
        if not np.isfinite(tops := steps.max(1)).all():
            t = np.isfinite(tops).argmin()
            raise ValueError(f"{_NAME}: example {b} has no best path: step {t} scores {tops[t]}")
        found.append(_best_path(steps, blank) if beam == 1 else _prefix_search(steps, blank, beam))
    return found if x.ndim == 3 else found[0]


def _best_path(steps: Array, blank: int) -> list[int]:
    path = steps.argmax(1)
    labels: list[int] = path[(path != blank) & (np.diff(path, prepend=-1) != 0)].tolist()
    return labels


def _prefix_search(steps: Array, blank: int, beam: int) -> list[int]:
    """A prefix is a node of a tree. Its paths are summed in two parts, which grow differently.

    After a path that ends in a blank, the prefix's last label may come again as a new one.
    """
    nodes, numbers = [(-1, blank)], dict[tuple[int, int], int]()  # each is a parent and a label
    kept, in_blank, in_label = [0], np.zeros(1), np.full(1, -np.inf)  # by how the paths end
    for step in steps.astype(np.float64):
        count, lasts = len(kept), [nodes[node][1] for node in kept]
        totals = np.logaddexp(in_blank, in_label)
        grown = totals[:, None] + step  # (prefix, new label)
        grown[np.arange(count), lasts] = in_blank + step[lasts]
        grown[:, blank] = -np.inf
        in_blank, in_label = totals + step[blank], in_label + step[lasts]
        places = {node: i for i, node in enumerate(kept)}
        for i, node in enumerate(kept):  # one prefix may grow into another that is kept
            if (parent := places.get(nodes[node][0])) is not None:
                in_label[i] = np.logaddexp(in_label[i], grown[parent, lasts[i]])
                grown[parent, lasts[i]] = -np.inf

        scores = np.append(np.logaddexp(in_blank, in_label), grown)
        best = np.argpartition(-scores, min(beam, len(scores)) - 1)[:beam]
        best = best[scores[best] > -np.inf]
        old, new = best[best < count], best[best >= count] - count
        in_blank = np.append(in_blank[old], np.full(len(new), -np.inf))
        in_label = np.append(in_label[old], grown.ravel()[new])
        children = [(kept[at // len(step)], at % len(step)) for at in new.tolist()]
        for child in children:
            if numbers.setdefault(child, len(nodes)) == len(nodes):
                nodes.append(child)
        kept = [kept[i] for i in old] + [numbers[child] for child in children]
    node, labels = kept[np.logaddexp(in_blank, in_label).argmax()], []
    while node:
        node, label = nodes[node]
        labels.append(label)
    return labels[::-1]
