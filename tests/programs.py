"""Seeded random programs, made of the cases in `tests.ops.table`.

    program = Program(seed)                  # Program(seed, steps=8, including=case)
    xs = program.arrays(np.float32)          # its inputs; `seed=` draws other values
    loss = program(g, *map(Tensor, xs))      # a scalar
    print(program)                           # a listing, for when a test fails

Each step is one case, fed with inputs and earlier results, so values are shared, gathered with
repeats and tied, and some results go unused. A program computes only through `g.op(...)`, reads
nothing of a value but its shape, and stays inside each op's domain. Its noise comes from `g.rng`.
"""

from typing import NamedTuple

import numpy as np

from tape import Graph
from tests.ops.table import DIFFERENTIABLE, F

_ANY = F().domain
_LARGEST = 4  # a value that outgrows this is squashed before its next use
# Without stop_gradient, a program's gradient is its true derivative.
_BY_OP = {op: [c for c in DIFFERENTIABLE if c.op == op] for op in {c.op for c in DIFFERENTIABLE}}


class Feed(NamedTuple):
    """How a step gets one argument from the values so far."""

    source: int
    picks: object  # flat indices to gather, if the shape differs
    domain: object  # (low, high) to squash into, if any

    def __call__(self, g, values):
        x = values[self.source]
        if self.picks is not None:
            x = g.index(g.reshape(x, -1), self.picks)
        if self.domain is not None:
            low, high = self.domain
            x = g.add(g.mul(g.sigmoid(x), high - low), low)
        return x


class Program:
    """A random scalar function `program(g, *inputs)`. If `including` is a case, the step at
    `self.included` is that case, and the loss depends on its results."""

    def __init__(self, seed, steps=6, including=None):
        self.seed = seed
        rng = np.random.default_rng([seed, 0])
        ops = rng.choice(sorted(_BY_OP), steps)
        self.cases = [_BY_OP[op][rng.integers(len(_BY_OP[op]))] for op in ops]
        self.included = None if including is None else int(rng.integers(steps))
        if including is not None:
            self.cases[self.included] = including
        wanted = [x for case in self.cases for x in case.inputs]
        self.inputs = [wanted[i] for i in rng.permutation(len(wanted))[:3]]
        self._wire(rng)

    def arrays(self, dtype=np.float64, seed=0):
        """Values for the inputs. They are the same numbers in both dtypes."""
        rng = np.random.default_rng([self.seed, 1, seed])
        drawn = [np.array(rng.uniform(*x.domain, x.shape), np.float32) for x in self.inputs]
        return [x.astype(dtype) for x in drawn]

    def __call__(self, g, *inputs):
        values = list(inputs)
        for step, feeds in enumerate(self.feeds):
            values += self.run_step(g, step, [feed(g, values) for feed in feeds])
        terms = [g.vdot(values[i], weights) for i, weights in self.ends.items()]
        return g.sum(g.stack(terms))

    def run_step(self, g, step, arguments):
        """The results of one step. A subclass may meddle here."""
        return self.cases[step].run(g, *arguments)

    def __repr__(self):
        lines = [f"Program({self.seed}) of {self.inputs}, with a loss on {list(self.ends)}"]
        for case, feeds in zip(self.cases, self.feeds, strict=True):
            lines.append(f"  {case} of values {[feed.source for feed in feeds]}")
        return "\n".join(lines)

    def _wire(self, rng):
        """Choose each step's feeds, with a trial run to learn the shapes and sizes."""
        g = Graph(record=False, training=True, rng=np.random.default_rng(0))
        values = list(g.operands(*self.arrays()))
        unused, ends, self.feeds = set(range(len(values))), set(), []
        for step, case in enumerate(self.cases):
            feeds = []
            for x in case.inputs:
                pool = sorted(unused) if unused and rng.random() < 0.7 else range(len(values))
                source = int(rng.choice(pool))
                feeds.append(_feed(rng, source, values[source], x))
                unused.discard(source)
            self.feeds.append(feeds)
            ys = case.run(g, *[feed(g, values) for feed in feeds])
            some = (len(values) + rng.permutation(len(ys)))[: rng.integers(len(ys)) + 1].tolist()
            unused.update(some)
            ends.update(some[:1] if step == self.included else ())
            values += ys
        self.ends = {i: rng.uniform(-1, 1, values[i].shape) for i in sorted(unused | ends)}


def _feed(rng, source, value, wanted):
    picks = None
    if value.shape != wanted.shape:
        count = int(np.prod(wanted.shape))
        picks = np.resize(rng.permutation(value.size), count).reshape(wanted.shape)
    is_tame = wanted.domain == _ANY and np.abs(value.data).max() <= _LARGEST
    return Feed(source, picks, None if is_tame else wanted.domain)
