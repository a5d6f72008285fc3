"""Every op, with the shapes and domains that it is tested on. A new op needs a row here.

A case is a call with `F(*shape)` in place of each float input. To use one:

    xs = case.arrays(np.float32)                     # seeded values, one array for each F
    ys = case.run(graph(), *map(Tensor, xs))         # the op's tensors, as a flat tuple
    expected = case.reference(*xs)                   # the same from plain NumPy, in float64
"""

import copy

import numpy as np

from tape import Graph, Tensor
from tests.ops.references import REFERENCES, SEED

POSITIVE = (0.3, 2.0)
WEIGHT = (-0.7, 0.7)


def graph(**options):
    """A graph whose noise the references can repeat."""
    return Graph(rng=np.random.default_rng(SEED), **options)


class F:
    """A float input of this shape, uniform on `domain`."""

    def __init__(self, *shape, domain=(-2.0, 2.0)):
        self.shape, self.domain = shape, domain

    def __repr__(self):
        return "x".join(map(str, self.shape)) or "scalar"


def leaves(tree):
    """Whatever is inside nested lists, tuples and dicts, in order."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def _filled(tree, inputs):
    if isinstance(tree, dict):
        return {name: _filled(branch, inputs) for name, branch in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_filled(branch, inputs) for branch in tree)
    return next(inputs) if isinstance(tree, F) else copy.copy(tree)


class Case:
    """One call of one op. `reference` is its formula in NumPy, if `references.py` has none."""

    def __init__(self, op, *args, reference=None, **kwargs):
        self.op, self._call, self._reference = op, (args, kwargs), reference
        self.inputs = [leaf for leaf in leaves(self._call) if isinstance(leaf, F)]
        self.differentiable = bool(self.inputs) and op != "stop_gradient"

    def __repr__(self):
        return "-".join([self.op, *map(repr, self.inputs), *self._call[1]])

    def arrays(self, dtype=np.float64, seed=0):
        """Values for the inputs. They are the same numbers in both dtypes."""
        rng = np.random.default_rng(seed)
        drawn = [np.array(rng.uniform(*x.domain, x.shape), np.float32) for x in self.inputs]
        return [x.astype(dtype) for x in drawn]

    def arguments(self, *inputs):
        """(args, kwargs), with `inputs` in place of each F and a new copy of any ids or masks."""
        return _filled(self._call, iter(inputs))

    def run(self, g, *inputs):
        """The tensors that the op returns, as a flat tuple."""
        return self.call(g, *self.arguments(*inputs))

    def call(self, g, args, kwargs):
        """As `run`, for what `arguments` returned. (maxout's winners are no tensor.)"""
        results = leaves(getattr(g, self.op)(*args, **kwargs))
        return tuple(results[:1] if self.op == "maxout" else results)

    def reference(self, *inputs):
        """What `run` should give, from NumPy alone, as float64 arrays."""
        values = [np.asarray(x.data if isinstance(x, Tensor) else x, float) for x in inputs]
        args, kwargs = self.arguments(*values)
        formula = self._reference or REFERENCES[self.op]
        return tuple(np.asarray(y, float) for y in leaves(formula(*args, **kwargs)))


def _entrywise(op, reference=None, **domain):
    """A scalar, and a size that fills some vector registers and leaves a tail."""
    return [Case(op, F(*shape, **domain), reference=reference) for shape in [(), (3, 7)]]


def _broadcasting(op, left=(-2.0, 2.0), right=(-2.0, 2.0)):
    shapes = [((), ()), ((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1, 3), (4, 1)), ((), (3,))]
    cases = [Case(op, F(*a, domain=left), F(*b, domain=right)) for a, b in shapes]
    return [*cases, Case(op, F(4, domain=left), 1.5), Case(op, 0.5, F(4, domain=right))]


def _reducing(op):
    return [
        Case(op, F()),
        Case(op, F(2, 3)),
        Case(op, F(2, 3), axis=0),
        Case(op, F(2, 3, 4), axis=-2, keepdims=True),
        Case(op, F(3, 2, 4), axis=(2, 0)),
    ]


def _along_an_axis(op):
    return [
        Case(op, F(19)),
        Case(op, F(2, 3, 4)),
        Case(op, F(4, 3), axis=0),
        Case(op, F(2, 3), axis=None),
        Case(op, F(2, 3, 2), axis=(0, 2)),
    ]


def _recurrent(op, gates, **options):
    def weights(biases=2):
        shapes = [(gates * 3, 2), (gates * 3, 3), *[(gates * 3,)] * biases]
        return [F(*shape, domain=WEIGHT) for shape in shapes]

    def state(*shape):
        return (F(*shape), F(*shape)) if op == "lstm" else F(*shape)

    lengths, ids = np.array([4, 1, 3, 2]), np.array([[0, 3], [3, 3], [1, 0]])
    padded_ids = np.array([[0, 3], [3, -1], [1, -1]])
    ragged = {"lengths": np.array([3, 1]), "reverse": True}
    return [
        Case(op, F(4, 2), *weights(0), **options),
        Case(op, F(3, 2), *weights(1), state=state(3), reverse=True, **options),
        Case(op, F(3, 2, 2), *weights(), state=state(2, 3), **options),
        Case(op, F(4, 4, 2), *weights(), state=state(4, 3), lengths=lengths, **options),
        Case(op, F(4, 4, 2), *weights(), lengths=lengths, reverse=True, **options),
        Case(op, F(3, 3, 2), *weights(), state=state(3, 3), lengths=[0, 2, 0], **options),
        Case(op, ids, *weights(), table=F(4, 2), **options),
        Case(op, padded_ids, *weights(), state=state(2, 3), table=F(7, 2), **ragged, **options),
    ]


_KEEP = np.array([[True, False, True], [False, True, True]])
_LABELS = np.array([[3, 0, 1], [1, 1, 2]])
_ATTEND = np.array([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]], bool)  # a blind query, an unseen key

CASES = [
    # Arithmetic
    *_broadcasting("add"),
    *_broadcasting("sub"),
    *_broadcasting("mul"),
    *_broadcasting("div", right=POSITIVE),
    *_broadcasting("power", left=POSITIVE),
    Case("power", F(5), 3),
    *_broadcasting("xlogy", right=POSITIVE),
    *_broadcasting("logaddexp"),
    *_broadcasting("maximum"),
    *_broadcasting("minimum"),
    *_entrywise("neg"),
    *_entrywise("exp"),
    *_entrywise("expm1"),
    *_entrywise("sin"),
    *_entrywise("cos"),
    *_entrywise("erf"),
    *_entrywise("lgamma", domain=(0.3, 14.0)),
    Case("lgamma", F(5, domain=(-2.8, -2.2))),
    *_entrywise("log", domain=POSITIVE),
    *_entrywise("log1p", domain=(-0.7, 2.0)),
    *_entrywise("sqrt", domain=POSITIVE),
    *_entrywise("abs"),
    *_entrywise("stop_gradient"),
    Case("clip", F(3, 7), -1, 0.5),
    Case("clip", F(7), high=0.5),
    Case("clip", F(4, 3), F(3, domain=(-1.0, -0.2)), F(4, 1, domain=(0.2, 1.0))),
    Case("where", _KEEP, F(2, 3), F(2, 3)),
    Case("where", _KEEP, F(3), F()),
    Case("where", _KEEP[0], F(2, 1), 0),
    # Activations
    *_entrywise("tanh"),
    *_entrywise("sigmoid"),
    *_entrywise("relu"),
    *_entrywise("leaky_relu"),
    Case("leaky_relu", F(9), negative_slope=0.3),
    *_entrywise("elu"),
    Case("elu", F(9), alpha=0.5),
    *_entrywise("selu"),
    *_entrywise("softplus"),
    *_entrywise("log_sigmoid"),
    *_entrywise("silu"),
    *_entrywise("gelu"),
    Case("bipolar_relu", F(3, 7)),
    Case("bipolar_elu", F(3, 7)),
    Case("bipolar_elu", F(8), alpha=0.5),
    Case("bipolar_selu", F(3, 7)),
    # Products
    Case("matmul", F(3), F(3)),
    Case("matmul", F(5, 3), F(3)),
    Case("matmul", F(3), F(3, 5)),
    Case("matmul", F(2, 3), F(3, 4)),
    Case("matmul", F(1, 3), F(3, 4)),
    Case("matmul", F(4, 3), F(3, 1)),
    Case("matmul", F(4, 1), F(1, 3)),
    Case("matmul", F(2, 4, 3), F(3)),
    Case("matmul", F(3), F(2, 3, 4)),
    Case("matmul", F(2, 4, 3), F(3, 2)),
    Case("matmul", F(4, 3), F(2, 3, 2)),
    Case("matmul", F(2, 1, 2, 3), F(3, 3, 2)),
    Case("linear", F(3), F(4, 3), F(4)),
    Case("linear", F(1, 3), F(4, 3)),
    Case("linear", F(5, 3), F(1, 3), F(1)),
    Case("linear", F(2, 2, 3), F(4, 3), F(4)),
    Case("vdot", F(), F()),
    Case("vdot", F(2, 3), F(2, 3)),
    Case("einsum", "ij,jk->ik", F(2, 3), F(3, 4)),
    Case("einsum", "tbd,tbn->bdtn", F(2, 3, 2), F(2, 3, 4)),
    Case("einsum", "...id, ...jd", F(2, 1, 3, 2), F(3, 4, 2)),
    Case("einsum", "bi,oij,bj->bo", F(2, 3), F(2, 3, 4), F(1, 4)),
    Case("einsum", "iij,k->i", F(3, 3, 2), F(4)),
    Case("einsum", "ii", F(3, 3)),
    Case("einsum", "ij->ij", F(2, 3)),
    Case("einsum", ",i->i", F(), F(3)),
    # Reductions
    *_reducing("sum"),
    *_reducing("mean"),
    *_reducing("max"),
    *_reducing("min"),
    *_reducing("var"),
    Case("var", F(4, 3), 0, ddof=1),
    *_reducing("std"),
    Case("std", F(4, 3), 0, ddof=1),
    *_reducing("norm"),
    *_reducing("prod"),
    *_reducing("logsumexp"),
    # Scans
    Case("cumsum", F(5), 0),
    Case("cumsum", F(2, 3, 4), axis=-2),
    Case("cumprod", F(5), 0),
    Case("cumprod", F(2, 3, 4), axis=-2),
    Case("logcumsumexp", F(5), 0),
    Case("logcumsumexp", F(2, 3, 4), axis=-2),
    Case("linear_scan", F(5, domain=WEIGHT), F(5)),
    Case("linear_scan", F(4, 2, 3, domain=WEIGHT), F(4, 2, 3), F(2, 3)),
    Case("linear_scan", F(3, domain=WEIGHT), F(4, 2, 1), h=F(3)),
    # Along an axis
    *_along_an_axis("softmax"),
    *_along_an_axis("log_softmax"),
    *_along_an_axis("instance_norm"),
    Case("instance_norm", F(5), eps=0.5),
    Case("instance_norm", F(2, 3, 4), weight=F(4), bias=F(4)),
    Case("instance_norm", F(5), weight=F(5)),
    # Shape
    Case("reshape", F(2, 6), (3, -1)),
    Case("reshape", F(1, 1), ()),
    Case("expand_dims", F(2, 3), 1),
    Case("expand_dims", F(3), (0, -1)),
    Case("squeeze", F(1, 3, 1), -1),
    Case("squeeze", F(1, 1)),
    Case("swapaxes", F(2, 3, 4), 0, -1),
    Case("flip", F(2, 3), 1),
    Case("flip", F(2, 3, 2), (0, -1)),
    Case("pad", F(3), 2),
    Case("pad", F(2, 3), [(0, 1), (2, 0)], F()),
    Case("pad", F(2, 3), (1, 0), value=-1.5),
    Case("pad", F(3), (5, 1), mode="reflect"),
    Case("pad", F(2, 3, 2), [(1, 2), (2, 0), (0, 0)], mode="edge"),
    Case("roll", F(2, 3), 2),
    Case("roll", F(2, 3, 4), (-1, 7), axis=(2, -2)),
    Case("transpose", F(2, 3)),
    Case("transpose", F(2, 3, 4), (1, -1, 0)),
    Case("broadcast_to", F(), (3,)),
    Case("broadcast_to", F(3, 1), (2, 3, 4)),
    Case("concat", [F(2), F(3), F(1)]),
    Case("concat", [F(2, 3), F(1, 3)], axis=0),
    Case("concat", [F(2, 3)]),
    Case("stack", [F(), F()]),
    Case("stack", [F(2, 3), F(2, 3)]),
    Case("stack", [F(2, 3), F(2, 3), F(2, 3)], axis=-1),
    Case("split", F(2, 6), 3),
    Case("split", F(4), 1),
    Case("split", F(5, 2), axis=0, sizes=[1, 4]),
    Case("index", F(4), -1),
    Case("index", F(4, 3), 2),
    Case("index", F(4, 5), np.s_[::-2, None, 1:4]),
    Case("index", F(2, 3, 4), np.s_[..., 1]),
    Case("index", F(3, 2), np.array([1, 1, 2])),
    Case("index", F(3, 4), [-1, 2, 0]),
    Case("index", F(3, 5), (np.array([0, 2, 0]), np.array([4, 1, 4]))),
    Case("index", F(2, 4), (slice(None), np.array([3, 3, 0]))),
    Case("index", F(2, 3), _KEEP),
    Case("take_along_axis", F(2, 4), _LABELS, 1),
    Case("take_along_axis", F(4, 3, 1), _LABELS[:, :, None].repeat(2, 2) - 1, axis=0),
    Case("sort", F(7)),
    Case("sort", F(5, 2, 3), axis=0),
    Case("sort", F(2, 3), None),
    Case("put", F(4, 3), np.s_[1:, ::2], F(2)),
    Case("put", F(4), -1, F()),
    Case("put", F(2, 3), 0, F(1, 3)),
    Case("put", F(3, 2), np.array([1, 2, 1]), F(3, 2)),
    Case("put", F(2, 3), _KEEP, F(4)),
    # Selection
    Case("lookup", F(4, 3), 2),
    Case("lookup", F(5, 3), _LABELS),
    Case("one_hot", _LABELS, 4),
    Case("one_hot", np.where(_KEEP, _LABELS, -1), 4, mask=_KEEP),
    Case("maxout", [F(), F()]),
    Case("maxout", [F(2, 3), F(2, 3), F(2, 3)]),
    # Attention
    Case("attention", F(4, 3), F(4)),
    Case("attention", F(4, 2, 3), F(4, 2)),
    Case("attention", [F(3), F(3)], [F(), F()]),
    Case("dot_product_attention", F(3, 2), F(4, 2), F(4, 3)),
    Case("dot_product_attention", F(3, 2, 2), F(3, 2, 2), F(3, 2, 3), causal=True),
    Case("dot_product_attention", F(3, 2, 2), F(4, 2, 2), F(4, 2, 3), mask=_ATTEND),
    Case("dot_product_attention", F(2, 3, 2), F(1, 4, 2), F(1, 4, 2), _ATTEND, True, -2, offset=0),
    Case("dot_product_attention", F(2, 2), F(4, 2), F(4, 3), causal=True, offset=2, scale=0.3),
    Case("dot_product_attention", F(3, 2), F(3, 2), F(3, 1), causal=True, offset=-1, bias=F(3)),
    Case("dot_product_attention", F(3, 2, 2), F(4, 2, 2), F(4, 2, 3), _ATTEND, bias=F(2, 3, 4)),
    # Noise
    Case("dropout", F(3, 7), 0.25),
    Case("dropout", F(3, 2, 7), 0.5, shared_axes=(0,)),
    Case("gaussian_noise", F(3, 7), 0.5, mean=1.0),
    Case("random_uniform", (2, 3)),
    Case("random_normal", (2, 3)),
    # Fused
    Case("softmax_cross_entropy", F(19), 17),
    Case("softmax_cross_entropy", F(2, 3, 4), _LABELS),
    Case("softmax_cross_entropy", F(2, 3, 4), np.where(_KEEP, _LABELS, -1), mask=_KEEP),
    Case("softmax_cross_entropy", F(4), F(4, domain=POSITIVE)),
    Case("softmax_cross_entropy", F(2, 3, 4), F(2, 3, 4, domain=POSITIVE), mask=_KEEP),
    Case("ctc", F(4, 3), np.array([2, 1]), 4, 2),
    Case("ctc", F(4, 2, 3), np.array([[1, 1], [2, -1]]), np.array([4, 3]), np.array([2, 1])),
    Case("ctc", F(3, 3, 3), np.array([0, 1, 1]), [3, 2, 3], [2, 0, 1], blank=2),
    Case("conv1d", F(5, 2), F(3, 2, 2)),
    Case("conv1d", F(8, 2, 2), F(3, 2, 3), F(3), stride=2, dilation=2),
    Case("conv1d", F(5, 2, 2), F(3, 2, 4), F(3), padding="same"),
    Case("conv1d", F(6, 2), F(1, 2, 3), stride=2, padding="same"),
    Case("conv1d", F(5, 2, 2), F(3, 2, 3), F(3), dilation=3, padding="causal"),
    Case("conv1d", F(5, 1), F(2, 1, 2), stride=2, padding="causal"),
    Case("conv1d", F(4, 2), F(3, 2, 3), padding=1),
    Case("conv1d", F(4, 2, 1), F(2, 1, 3), stride=2, padding=(0, 3)),
    Case("conv1d", F(5, 2, 4), F(6, 2, 2), F(6), groups=2),
    Case("conv1d", F(5, 3), F(3, 1, 3), padding="causal", groups=3),
    *_recurrent("rnn", 1),
    *_recurrent("rnn", 1, nonlinearity="relu"),
    *_recurrent("gru", 3),
    *_recurrent("lstm", 4),
]

DIFFERENTIABLE = [case for case in CASES if case.differentiable]
