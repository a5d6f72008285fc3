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
from tape.ops.looping import accumulated
from tape.tracing import arange, full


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
        times, examples = arange(T)[:, None], arange(B)
        last = np.maximum(live.sum(0) - 1, 0), examples
        path = np.maximum(checks.ids_below("CRF", "tag", tags, K, live.reshape(shape)), 0)
        path = path.reshape(T, B)
        with g:
            x = g.where(live[..., None], x.reshape(T, B, K), 0)
            moves = g.where(live[1:], transitions[path[:-1], path[1:]], 0)
            ends = start[path[0]] + end[path[last]]
            given = x[times, examples, path].sum(0) + moves.sum(0) + ends

            def extended(paths: Tensor, step: Tensor) -> Tensor:
                """(1, B, K): the paths so far that end in each tag."""
                return g.logsumexp(paths.reshape(B, K, 1) + transitions, 1) + step

            every = g.logsumexp(accumulated(g, extended, x[:1] + start, x[1:])[last] + end, 1)
            every = g.maximum(every, np.finfo(x.dtype).min)  # if all are banned, inf and not NaN
            return g.where(live[0], every - given, 0).reshape(shape[1:])

    def marginals(self, g: Graph, scores: Operand, lengths: ArrayLike | None = None) -> Tensor:
        """The probability of each tag at each step, over all paths: the shape of `scores`.

        It is 0 at padding, and has gradients.

        >>> tape.nn.CRF(2, rng=0).marginals(Graph(), [[0, -np.inf], [0, 0]], 1).data.tolist()
        [[1.0, 0.0], [0.0, 0.0]]
        """
        given, transitions, start, end = g.operands(
            scores, self.transitions, self.start_transitions, self.end_transitions
        )
        live = self._real_steps(g, given.shape, lengths)[..., None]
        (T, B, _), K = live.shape, self.num_tags

        def moved(paths: Tensor, moves: Tensor) -> Tensor:
            """One step on. Only differences matter, so the sums are kept near 0 and precise."""
            return g.logsumexp(g.log_softmax(paths).reshape(1, B, K, 1) + moves, 2)

        def onwards(paths: Tensor, step: Tensor) -> Tensor:
            return moved(paths + step, transitions)

        def backwards(paths: Tensor, step: Tensor, is_live: Array) -> Tensor:
            return g.where(is_live, moved(paths + step, back), end)

        with g:
            x, back = g.where(live, given.reshape(T, B, K), 0), transitions.T
            # The paths that lead to each tag, and those that follow it, without its score
            before = accumulated(g, onwards, g.broadcast_to(start, (1, B, K)), x[:-1])
            after = accumulated(g, backwards, g.broadcast_to(end, (1, B, K)), x[:0:-1], live[:0:-1])
            through = g.where(live, before + x + after[::-1], 0)
            g.check_values(_require_a_path, through)
            return g.where(live, g.softmax(through), 0).reshape(given.shape)

    def decode(
        self, scores: Operand, lengths: ArrayLike | None = None, *, n_best: int | None = None
    ) -> list[Any]:
        """A list of each example's best tags, by Viterbi's algorithm; for one example, its tags.

        With `n_best`, an example has a list of so many paths, best first, or of all that are not
        banned if those are fewer.

        >>> tape.nn.CRF(2, rng=0).decode([[9, 0], [0, 5]], n_best=3)
        [[0, 1], [0, 0], [1, 1]]
        """
        x, transitions, start, end = (
            np.asarray(one.data if isinstance(one, Tensor) else one, np.float64)
            for one in (scores, self.transitions, self.start_transitions, self.end_transitions)
        )
        live, is_batch = self._real_steps(Graph(record=False), x.shape, lengths), x.ndim == 3
        (T, B), K, counts = live.shape, self.num_tags, live.sum(0)
        N = 1 if n_best is None else min(checks.whole_number("CRF", "n_best", n_best, 1), K**T)
        x = np.where(live[..., None], x.reshape(T, B, K), 0)
        # The N best paths that end in each tag have the places tag · N + rank.
        best, sources = np.full((B, K * N), -np.inf), np.zeros((T, B, K * N), np.intp)
        best[:, ::N], moves = x[0] + start, transitions.T.repeat(N, 1)
        for t in range(1, counts.max(initial=0)):
            arrivals = best[:, None] + moves  # (B, to, from)
            chosen = _largest(arrivals, N)
            totals = np.take_along_axis(arrivals, chosen, 2) + x[t, ..., None]
            sources[t] = chosen.reshape(B, K * N)
            best = np.where(live[t, :, None], totals.reshape(B, K * N), best)
        found: list[Any] = []
        for b, (count, totals) in enumerate(zip(counts, best + end.repeat(N), strict=True)):
            if count and not totals.max() > -np.inf:
                raise ValueError(f"CRF: example {b} has no best path: it scores {totals.max()}")
            places = [np.array([at for at in _largest(totals, N) if totals[at] > -np.inf])]
            for t in range(count - 1, 0, -1):
                places.append(sources[t, b, places[-1]])
            paths = (np.array(places[::-1]).T // N).tolist() if count else [[]]
            found.append(paths[0] if n_best is None else paths)
        return found if is_batch else found[0]

    def _real_steps(self, g: Graph, shape: tuple[int, ...], lengths: ArrayLike | None) -> Array:
        """Which steps are no padding, (T, B), once the scores' shape is seen to fit."""
        if len(shape) not in (2, 3) or shape[-1] != self.num_tags or not shape[0]:
            raise ValueError(
                f"CRF: the scores have shape {shape}, but they must be (time, batch, "
                f"{self.num_tags}) or (time, {self.num_tags}), with at least one step"
            )
        T, batch = shape[0], shape[1:-1]
        live = real_steps(g, "CRF", full(batch, T) if lengths is None else lengths, T, batch)
        return live if batch else live[:, None]


def _largest(x: Array, count: int) -> Array:
    """The places of the largest along the last axis, in order. Of equals the first comes first."""
    if count == 1:
        return np.asarray(x.argmax(-1, keepdims=True))
    return np.where(np.isnan(x), -np.inf, -x).argsort(kind="stable")[..., :count]  # as in argmax


def _require_a_path(through: Array) -> None:
    """`through` (T, B, K) is −inf for a tag that no path may take at that step."""
    if (banned := (through == -np.inf).all(2).any(0)).any():
        raise ValueError(f"CRF: example {banned.argmax()} has no marginals: every path is banned")
