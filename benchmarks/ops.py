"""Single ops on large float32 arrays: each one's inputs, and how tape and PyTorch spell it."""

from collections.abc import Callable
from functools import lru_cache
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from benchmarks.problems import Array

T, B, H = SHAPE = 100, 12, 384


class Input(NamedTuple):
    shape: tuple[int, ...]
    draw: str = "normal"  # or positive, weight, ids or mask


class Case(NamedTuple):
    inputs: list[Input]
    tape: Callable[..., Any]  # of a graph and the inputs
    torch: Callable[..., Any]  # of the module `torch` and the inputs
    tolerance: float = 1e-4  # relative, on the norms of results and gradients
    time_last: bool = False  # PyTorch gets x and dy as (B, H, T), arranged outside the clock


class Clock:
    """Adds up the time that is spent inside `with clock:`."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._start = perf_counter()

    def __exit__(self, *exception: object) -> None:
        self.seconds += perf_counter() - self._start


def gradients_for(results: list[Array]) -> list[Array]:
    return [draw(Input(y.shape), 100 + number) for number, y in enumerate(results)]


@lru_cache(16)
def draw(spec: Input, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    if spec.draw == "ids":
        return rng.integers(H, size=spec.shape)
    x = rng.standard_normal(spec.shape, np.float32)
    forms = {"normal": x, "positive": abs(x) + 0.5, "weight": x * H**-0.5, "mask": x > 0}
    return np.asarray(forms[spec.draw])


def _alike(op: str, inputs: list[Input], *options: Any, twin: str = "") -> Case:
    """An op that PyTorch calls with the same arguments."""

    def theirs(t: Any, *xs: Any) -> Any:
        home = t.nn.functional if hasattr(t.nn.functional, twin or op) else t
        return getattr(home, twin or op)(*xs, *options)

    return Case(inputs, lambda g, *xs: getattr(g, op)(*xs, *options), theirs)


def _attention(causal: bool, queries: int = 384) -> Case:
    return Case(
        [Input((2, 12, steps, 48)) for steps in (queries, 384, 384)],
        lambda g, *xs: g.dot_product_attention(*xs, causal=causal, time_axis=-2),
        lambda t, *xs: t.nn.functional.scaled_dot_product_attention(*xs, is_causal=causal),
    )


def _bipolar(op: str) -> Case:
    def theirs(t: Any, x: Any) -> Any:
        signs = t.tensor([1.0, -1.0]).repeat(H // 2)
        return signs * getattr(t.nn.functional, op)(signs * x)

    return Case([X], lambda g, x: getattr(g, f"bipolar_{op}")(x), theirs)


def _scan_by_a_loop(t: Any, a: Any, b: Any) -> Any:
    h = t.zeros(())
    return t.stack([h := t.addcmul(added, gate, h) for gate, added in zip(a, b, strict=True)])


def _recurrent(op: str, gates: int, twin: str) -> Case:
    def layer(t: Any, x: Any, *weights: Any) -> Any:  # what PyTorch's modules call
        h = t.zeros(1, B, H)
        state = (h, h) if op == "lstm" else h
        return getattr(t, twin)(x, state, weights, True, 1, 0.0, True, False, False)[0]

    matrix, bias = Input((gates * H, H), "weight"), Input((gates * H,), "weight")
    return Case([X, matrix, matrix, bias, bias], lambda g, *xs: getattr(g, op)(*xs)[0], layer)


X, ROW, MATRIX = Input(SHAPE), Input((H,)), Input((H, H), "weight")
POSITIVE, IDS = Input(SHAPE, "positive"), Input((T, B), "ids")
_UNARY = "abs cos elu erf exp expm1 gelu leaky_relu neg relu selu sigmoid silu sin softplus tanh"
_RANDOM = 0.01  # the libraries draw different numbers

# A name is the op's, and then what sets this case apart.
CASES = {
    **{op: _alike(op, [X]) for op in _UNARY.split()},
    **{f"bipolar_{op}": _bipolar(op) for op in ("relu", "elu", "selu")},
    **{op: _alike(op, [POSITIVE]) for op in ("log", "log1p", "sqrt")},
    **{op: _alike(op, [X, X]) for op in ("add", "sub", "mul", "maximum", "minimum", "logaddexp")},
    **{op: _alike(op, [X, POSITIVE]) for op in ("div", "xlogy")},
    **{f"{op}, broadcast": _alike(op, [X, ROW]) for op in ("add", "mul")},
    **{op: _alike(op, [X]) for op in ("sum", "mean")},
    **{f"{op}, axis {axis}": _alike(op, [X], axis, twin="amax" if op == "max" else op)
       for op in ("sum", "mean", "max", "logsumexp", "cumsum", "softmax", "log_softmax")
       for axis in (0, -1)},
    "power": _alike("power", [POSITIVE, X], twin="pow"),
    "power, square": _alike("power", [X], 2, twin="pow"),
    "log_sigmoid": _alike("log_sigmoid", [X], twin="logsigmoid"),
    "min, axis -1": _alike("min", [X], -1, twin="amin"),
    "var, axis -1": Case([X], lambda g, x: g.var(x, -1, ddof=1), lambda t, x: x.var(-1)),
    "logcumsumexp": _alike("logcumsumexp", [X], 0),
    "einsum": Case([X, X], lambda g, *xs: g.einsum("tbh,sbh->bts", *xs),
                   lambda t, *xs: t.einsum("tbh,sbh->bts", *xs)),
    "linear_scan": Case([Input((128, 8, 64, 16), "weight"), Input((128, 8, 64, 16))],
                        lambda g, *xs: g.linear_scan(*xs), _scan_by_a_loop),
    "flip": _alike("flip", [X], (0,)),
    "pad": Case([X], lambda g, x: g.pad(x, [(3, 0), (0, 0), (1, 1)]),
                lambda t, x: t.nn.functional.pad(x, (1, 1, 0, 0, 3, 0))),
    "take_along_axis": _alike("take_along_axis", [X, Input((T, B, 64), "ids")], -1,
                              twin="take_along_dim"),
    "clip": _alike("clip", [X], -1, 1),
    "where": _alike("where", [Input(SHAPE, "mask"), X, X]),
    "maxout": Case([X, X], lambda g, *xs: g.maxout(xs)[0], lambda t, *xs: t.maximum(*xs)),
    "instance_norm": Case([X], lambda g, x: g.instance_norm(x), lambda t, x: t.layer_norm(x, (H,))),
    "matmul": _alike("matmul", [X, MATRIX]),
    "matmul, batched": _alike("matmul", [Input((12, 384, 48)), Input((12, 48, 384))]),
    "matmul, small stacks": _alike("matmul", [Input((2048, 8, 8))] * 2),
    "matmul, middling stacks": _alike("matmul", [Input((32, 8, 50, 32)), Input((32, 8, 32, 50))]),
    "matmul, large stacks": _alike("matmul", [Input((4, 512, 512))] * 2),
    "matmul, stacked rows": _alike("matmul", [Input((256, 1, 100)), Input((256, 100, 64))]),
    "matmul, heads": Case([Input((16, 128, 4, 32))] * 2,
        lambda g, q, k: g.matmul(g.transpose(q, (0, 2, 1, 3)), g.transpose(k, (0, 2, 3, 1))),
        lambda t, q, k: q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1)),
    "linear": _alike("linear", [X, MATRIX, ROW]),
    "vdot": _alike("vdot", [Input((T * B * H,), "positive")] * 2),
    "reshape": _alike("reshape", [X], (T * B, H)),
    "reshape, between ops": Case([X], lambda g, x: g.relu(g.reshape(g.relu(x), (T * B, H))),
                                 lambda t, x: x.relu().reshape(T * B, H).relu()),
    "transpose": _alike("transpose", [X], (1, 0, 2), twin="permute"),
    "broadcast_to": _alike("broadcast_to", [ROW], SHAPE),
    "concat": Case([X, X], lambda g, *xs: g.concat(xs), lambda t, *xs: t.cat(xs, -1)),
    "stack": Case([X, X], lambda g, *xs: g.stack(xs), lambda t, *xs: t.stack(xs)),
    "stack, after ops": Case([X, X], lambda g, *xs: g.stack([g.relu(x) for x in xs]),
                             lambda t, *xs: t.stack([x.relu() for x in xs])),
    "split": _alike("split", [X], 4, -1, twin="chunk"),
    "index, slice": Case([X], lambda g, x: g.index(x, slice(1, None)), lambda t, x: x[1:]),
    "index, mask": Case([X, Input((T, B), "mask")], lambda g, *xs: g.index(*xs),
                        lambda t, x, mask: x[mask]),
    "put": Case([X, Input((T // 2, B, H))], lambda g, x, new: g.put(x, slice(0, T, 2), new),
                lambda t, x, new: x.slice_scatter(new, step=2)),
    "lookup": Case([MATRIX, IDS], lambda g, *xs: g.lookup(*xs), lambda t, *xs: t.embedding(*xs)),
    "one_hot": Case([IDS], lambda g, ids: g.one_hot(ids, H),
                    lambda t, ids: t.zeros(SHAPE).scatter_(-1, ids[..., None], 1.0)),
    "stop_gradient": _alike("stop_gradient", [X], twin="detach"),
    "softmax_cross_entropy": Case(
        [Input((T * B, H)), Input((T * B,), "ids")], lambda g, *xs: g.softmax_cross_entropy(*xs),
        lambda t, *xs: t.nn.functional.cross_entropy(*xs, reduction="none")),
    "conv1d": _alike("conv1d", [X, Input((H, H, 3), "weight"), ROW])._replace(time_last=True),
    "attention": Case([X, Input((T, B))], lambda g, *xs: g.attention(*xs),
                      lambda t, *xs: t.einsum("sbd,sb->bd", *xs)),
    "dot_product_attention": _attention(False),
    "dot_product_attention, causal": _attention(True),
    "dot_product_attention, one query": _attention(False, queries=1),
    "rnn": _recurrent("rnn", 1, "rnn_tanh"),
    "gru": _recurrent("gru", 3, "gru"),
    "lstm": _recurrent("lstm", 4, "lstm"),
    "dropout": _alike("dropout", [X], 0.1)._replace(tolerance=_RANDOM),
    "gaussian_noise": Case([X], lambda g, x: g.gaussian_noise(x, 0.5),
                           lambda t, x: x.add(t.randn_like(x), alpha=0.5), _RANDOM),
    "random_normal": _alike("random_normal", [], SHAPE, twin="randn")._replace(tolerance=_RANDOM),
    "random_uniform": _alike("random_uniform", [], SHAPE, twin="rand")._replace(tolerance=_RANDOM),
}  # fmt: skip


def cases_of(ops: list[str] | None) -> list[str]:
    """The names of the cases of these ops, or of all."""
    known = {name.partition(",")[0] for name in CASES}
    if unknown := set(ops or ()) - known:
        raise ValueError(f"there is no op {min(unknown)!r}; choose from {', '.join(sorted(known))}")
    return [name for name in CASES if not ops or name.partition(",")[0] in ops]
