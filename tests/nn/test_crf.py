"""The CRF against the enumeration of all paths."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tape
from tape import Graph, Tensor, nn, optim
from tests.nn.comparing import assert_same_on_every_graph

LENGTHS = np.array([4, 0, 1, 3])
WEIGHTS = np.array([1.0, 2.0, -3.0, 0.5])  # of each example's loss


def problem(K=3, banned=False):
    crf, rng = nn.CRF(K, rng=0, dtype=np.float64), np.random.default_rng(1)
    tags = np.array([[1, 2, 2, 0], [1, 0, 0, 0], [1, 2, 1, 0], [1, 0, 2, 0]]).T % K
    if banned:
        crf.transitions.data[0, :] = crf.transitions.data[1, 1] = -np.inf
        crf.start_transitions.data[0] = crf.end_transitions.data[2] = -np.inf
        tags[1:3, 3] = 2, 1
    return crf, rng.normal(size=(4, 4, K)), tags


def enumerated(crf, scores, tags, lengths):
    """The losses, the best paths, and the gradients: expected counts less the given path's."""
    arrays = [scores, *[p.data for p in crf.parameters()]]
    losses, best, gradients = np.zeros(len(lengths)), [], [np.zeros_like(x) for x in arrays]
    for b, T in enumerate(lengths):
        paths = list(itertools.product(range(crf.num_tags), repeat=T))
        if T:
            uses = [
                [(0, (t, b, k)) for t, k in enumerate(path)]
                + [(1, pair) for pair in itertools.pairwise(path)]
                + [(2, path[0]), (3, path[-1])]
                for path in paths
            ]
            totals = np.array([sum(arrays[i][at] for i, at in used) for used in uses])
            shares, given = np.exp(totals) / np.exp(totals).sum(), paths.index(tuple(tags[:T, b]))
            losses[b] = -np.log(shares[given])
            for n, used in enumerate(uses):
                for i, at in used:
                    gradients[i][at] += WEIGHTS[b] * (shares[n] - (n == given))
        best.append(list(paths[totals.argmax()]) if T else [])
    return losses, best, gradients


def run(way, crf, scores, *args):
    g, scores = Graph(lazy=way == "lazy"), Tensor(scores)
    call = tape.compile(crf, strict=True) if way == "compiled" else crf
    y = call(g, scores, *args)
    g.backward(g.vdot(y, WEIGHTS))
    return y.data, [x.grad for x in (scores, *crf.parameters())]


@pytest.mark.parametrize("way", ["plain", "lazy", "compiled"])
@pytest.mark.parametrize("garbage", [None, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("K", "banned"), [(1, False), (3, False), (3, True)])
def test_losses_gradients_and_best_paths_match_enumeration(way, garbage, K, banned):
    crf, scores, tags = problem(K, banned)
    lengths = None if garbage is None and not banned else LENGTHS
    losses, best, gradients = enumerated(crf, scores, tags, [4] * 4 if lengths is None else lengths)
    if garbage is not None:
        padding = np.arange(4)[:, None] >= lengths
        scores[padding], tags[padding] = garbage, -100
    found, slopes = run(way, crf, scores, tags, lengths)
    for one, expected in zip([found, *slopes], [losses, *gradients], strict=True):
        assert_allclose(one, expected, atol=1e-12, equal_nan=False)
    assert crf.decode(scores, lengths) == crf.decode(Tensor(scores), lengths) == best


@pytest.mark.parametrize("T", [1, 4])
def test_one_example_needs_no_batch_axis(T):
    crf, scores, tags = problem()
    losses, best, _ = enumerated(crf, scores, tags, [T])
    for x, path, length in (scores[:T, 0], tags[:T, 0], None), (scores[:, 0], tags[:, 0], T):
        loss = tape.compile(crf, backward=False)(x, path, length)
        assert loss.shape == () and loss.item() == pytest.approx(losses[0])
        assert crf(Graph(), x, path, length).item() == pytest.approx(losses[0])
        assert crf.decode(x, length) == best[0]


def test_second_derivatives_are_right_beside_bans():
    crf, scores, tags = problem(banned=True)
    v = np.random.default_rng(2).normal(size=scores.shape)

    def loss(g, x):
        return g.vdot(crf(g, x, tags, LENGTHS), WEIGHTS)

    up, down = (tape.grad(loss)(scores + t * v) for t in (1e-6, -1e-6))
    assert_allclose(tape.hvp(loss)(scores, v), (up - down) / 2e-6, atol=1e-8, equal_nan=False)


def test_a_ban_survives_training():
    crf, scores, tags = problem(banned=True)
    adam = optim.Adam(crf, lr=0.1)
    before = run("plain", crf, scores, tags, LENGTHS)[0] @ WEIGHTS
    adam.step()
    assert crf.transitions.data[1, 1] == -np.inf
    assert run("plain", crf, scores, tags, LENGTHS)[0] @ WEIGHTS < before


def test_a_banned_path_costs_infinity_and_is_never_decoded():
    crf, scores, tags = problem(banned=True)
    tags[0, 0], scores[1, 3] = 0, -np.inf
    assert np.isposinf(crf(Graph(), scores, tags, LENGTHS).data).tolist() == [1, 0, 0, 1]
    for value in -np.inf, np.nan:
        scores[1, 3] = value
        with pytest.raises(ValueError, match=f"example 3 has no best path: it scores {value}"):
            crf.decode(scores, LENGTHS)


@pytest.mark.parametrize("way", ["plain", "compiled"])
@pytest.mark.parametrize(
    ("shape", "tags", "lengths", "error", "message"),
    [
        ((2, 1, 4), [[0], [0]], None, ValueError, r"must be \(time, batch, 3\)"),
        ((2, 1, 3), [[0, 0]], None, ValueError, r"tags have shape \(1, 2\)"),
        ((2, 1, 3), [[0], [3]], None, IndexError, "tag 3 is out of range"),
        ((2, 1, 3), [[0], [-1]], [2], IndexError, "tag -1 is out of range"),
        ((2, 1, 3), [[0.0], [1.0]], None, TypeError, "each tag must be an integer"),
        ((2, 1, 3), [[0], [0]], [3], ValueError, "lengths must be from 0 to"),
        ((2, 1, 3), [[0], [0]], [-1], ValueError, "lengths must be from 0 to"),
        ((2, 1, 3), [[0], [0]], [[True], [True]], TypeError, "each length must be an integer"),
        ((2, 1, 3), [[0], [0]], [2, 2], ValueError, r"lengths has shape \(2,\)"),
    ],
)
def test_a_mistake_is_refused(way, shape, tags, lengths, error, message):
    with pytest.raises(error, match=f"CRF: .*{message}"):
        run(way, problem()[0], np.zeros(shape), np.array(tags), lengths and np.array(lengths))


def ranked(crf, scores):
    """One example's paths that are not banned, best first, and their probabilities."""
    moves, start, end = (p.data for p in crf.parameters())
    paths = np.array([*itertools.product(range(crf.num_tags), repeat=len(scores))])
    totals = scores[np.arange(len(scores)), paths].sum(1) + start[paths[:, 0]] + end[paths[:, -1]]
    shares = np.exp(totals + moves[paths[:, :-1], paths[:, 1:]].sum(1))
    order = np.argsort(-shares)[: np.count_nonzero(shares)]
    return paths[order], shares[order] / shares.sum()


@pytest.mark.parametrize(("K", "banned"), [(1, False), (3, False), (3, True)])
def test_marginals_and_the_n_best_match_enumeration(K, banned):
    crf, scores, _ = problem(K, banned)
    scores[np.arange(4)[:, None] >= LENGTHS] = np.nan
    expected, orders = np.zeros(scores.shape), [[[]]] * 4
    for b in np.flatnonzero(LENGTHS):
        paths, shares = ranked(crf, scores[: LENGTHS[b], b])
        expected[: LENGTHS[b], b], orders[b] = (
            np.tensordot(shares, np.eye(K)[paths], 1),
            paths.tolist(),
        )
    assert_allclose(crf.marginals(Graph(), scores, LENGTHS).data, expected, atol=1e-14)
    assert_allclose(crf.marginals(Graph(), scores[:, 0]).data, expected[:, 0], atol=1e-14)
    for n in 1, 2, 7, 10**12:
        assert crf.decode(scores, LENGTHS, n_best=n) == [paths[:n] for paths in orders]
        assert crf.decode(scores[:, 0], n_best=n) == orders[0][:n]
    assert_same_on_every_graph(crf.marginals, crf, scores, LENGTHS)


@pytest.mark.parametrize("banned", [False, True])
def test_marginals_have_the_gradient_of_finite_differences(banned):
    crf, scores, _ = problem(banned=banned)
    xs, rng = {**crf.state_dict(), "x": scores}, np.random.default_rng(3)
    dy = rng.normal(size=scores.shape)

    def loss(g, xs):
        twin = crf.with_parameters({name: xs[name] for name in xs if name != "x"})
        return g.vdot(twin.marginals(g, xs["x"], LENGTHS), dy)

    for name, slope in tape.grad(loss)(xs).items():
        v = 1e-6 * rng.normal(size=slope.shape)
        up, down = (tape.value_and_grad(loss)(xs | {name: xs[name] + t * v})[0] for t in (1, -1))
        assert np.vdot(slope, v) == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-14)


def test_marginals_of_a_long_sequence_keep_their_precision_in_float32():
    crf, scores = nn.CRF(3, rng=0), np.float32(20 + np.random.default_rng(0).normal(size=(500, 3)))
    single = crf.marginals(Graph(), scores).data
    assert_allclose(single, crf.astype(np.float64).marginals(Graph(), scores).data, atol=5e-6)


def test_an_example_without_a_path_has_no_marginals_and_no_n_best():
    crf, scores, _ = problem()
    scores[1, 3] = -np.inf
    with pytest.raises(ValueError, match="example 3 has no marginals"):
        crf.marginals(Graph(), scores, LENGTHS)
    scores[1, 3] = 0, np.nan, 0
    with pytest.raises(ValueError, match="example 3 has no best path: it scores nan"):
        crf.decode(scores, LENGTHS, n_best=2)
    with pytest.raises(ValueError, match="CRF: n_best"):
        crf.decode(scores, n_best=0)
