"""A linear-chain conditional random field (Lafferty et al. 2001)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tape.core import Operand, Tensor
from tape.graph import Graph
from tape.kernels import Array
from tape.nn.building import Builder, Seed
from tape.nn.inputs import real_steps
from tape.nn.module import Module
from tape.ops import checks


class CRF(Module):
    """A softmax over whole paths of tags, for scores (T, B, num_tags) or (T, num_tags).

    A path scores the sum of its tags' scores, of `transitions[from, to]` between them, and of
    `start_transitions` and `end_transitions` at its ends. −inf in any of them bans a path.

    >>> crf, scores = tape.nn.CRF(2, rng=0), [[[9, 0]], [[0, 9]], [[0, 9]]]
    >>> crf(Graph(), scores, [[0], [1], [1]]).shape, crf.decode(scores, lengths=[2])
    ((1,), [[0, 1]])
    """

    def __init__(self, num_tags: int, *, rng: Seed = None, dtype: DTypeLike = np.float32) -> None:
        build = Builder(self, rng, dtype)
        self.num_tags = K = build.size("num_tags", num_tags)
        self.transitions = build.uniform("transitions", (K, K), K)
        self.start_transitions = build.uniform("start_transitions", (K,), K)
        self.end_transitions = build.uniform("end_transitions", (K,), K)

    def forward(
        self, g: Graph, scores: Operand, tags: ArrayLike, lengths: ArrayLike | None = None
    ) -> Tensor:
        """Each example's negative log-likelihood of `tags` (T, B). A length of 0 gives 0."""
        x, transitions, start, end = g.operands(
            scores, self.transitions, self.start_transitions, self.end_transitions
        )
        shape, live = x.shape[:-1], self._real_steps(g, x.shape, lengths)
        if checks.shape_of(tags) != shape:
            raise ValueError(
                f"CRF: the tags have shape {checks.shape_of(tags)}, but scores of shape {x.shape} "
                f"need {shape}"
            )
        (T, B), K = live.shape, self.num_tags
        times, examples = np.arange(T)[:, None], np.arange(B)
        last = np.maximum(live.sum(0) - 1, 0), examples
        path = np.maximum(checks.ids_below("CRF", "tag", tags, K, live.reshape(shape)), 0)
        path = path.reshape(T, B)
        with g:
            x = g.where(live[..., None], x.reshape(T, B, K), 0)
            moves = g.where(live[1:], transitions[path[:-1], path[1:]], 0)
            ends = start[path[0]] + end[path[last]]
            given = x[times, examples, path].sum(0) + moves.sum(0) + ends

            first, *rest = g.split(x, T, axis=0)
            alphas = [first + start]  # (1, B, K): the paths so far that end in each tag
            for step in rest:
                alphas.append(g.logsumexp(alphas[-1].reshape(B, K, 1) + transitions, 1) + step)
            every = g.logsumexp(g.concat(alphas, 0)[last] + end, 1)
            every = g.maximum(every, np.finfo(x.dtype).min)  # if all are banned, inf and not NaN
            return g.where(live[0], every - given, 0).reshape(shape[1:])

    def decode(self, scores: Operand, lengths: ArrayLike | None = None) -> list[Any]:
        """A list of each example's best tags, by Viterbi's algorithm; for one example, its tags."""
        x, transitions, start, end = (
            np.asarray(one.data if isinstance(one, Tensor) else one, np.float64)
            for one in (scores, self.transitions, self.start_transitions, self.end_transitions)
        )
        live, is_batch = self._real_steps(Graph(record=False), x.shape, lengths), x.ndim == 3
        counts, live = live.sum(0), live[..., None]
        x = np.where(live, x if is_batch else x[:, None], 0)
        best, sources = x[0] + start, np.zeros(x.shape, np.intp)
        for t in range(1, counts.max(initial=0)):
            arrivals = best[:, None] + transitions.T  # (B, to, from)
            sources[t], best = arrivals.argmax(2), np.where(live[t], arrivals.max(2) + x[t], best)
        paths = []
        for b, (count, totals) in enumerate(zip(counts, best + end, strict=True)):
            if count and not totals.max() > -np.inf:
                raise ValueError(f"CRF: example {b} has no best path: it scores {totals.max()}")
            path = [int(totals.argmax())] if count else []
            for t in range(count - 1, 0, -1):
                path.append(int(sources[t, b, path[-1]]))
            paths.append(path[::-1])
        return paths if is_batch else paths[0]

    def _real_steps(self, g: Graph, shape: tuple[int, ...], lengths: ArrayLike | None) -> Array:
        """Which steps are no padding, (T, B), once the scores' shape is seen to fit."""
        if len(shape) not in (2, 3) or shape[-1] != self.num_tags or not shape[0]:
            raise ValueError(
                f"CRF: the scores have shape {shape}, but they must be (time, batch, "
                f"{self.num_tags}) or (time, {self.num_tags}), with at least one step"
            )
        T, batch = shape[0], shape[1:-1]
        live = real_steps(g, "CRF", np.full(batch, T) if lengths is None else lengths, T, batch)
        return live if batch else live[:, None]
