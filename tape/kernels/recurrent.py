"""The time loops of the fused RNN, GRU and LSTM, for some rows of a batch.

Examples never meet, so each thread runs its own through the whole sequence. They come longest
first, and padding takes no part: step s of example b has the row `starts[s] + b`, of N in all.
With G gates:

    lengths  (B,)         the steps of each example
    places   (N,)         where each row is in y and dy, which have T·B
    inputs   (R, G·H)     inputs times their weight, computed beforehand as one product
    index    (N,)         the row of `inputs` for each
    gates    (N, G·H)     what backward needs of each step
    hs, cs   (N + B, H)   the state before each step, and then each example's last. A GRU keeps its
                          candidate in cs
"""

import functools
from collections.abc import Callable

from tape.kernels import Array, products, rows
from tape.kernels.elementary import flushed, gate, tanh
from tape.kernels.jit import inlined, kernel
from tape.kernels.jit.denormals import flush_denormals, restore
from tape.kernels.vector import Vector, lanes, load, select, store

TANH, RELU, GRU, LSTM = range(4)
GATES = (1, 1, 3, 4)  # of each kind


@inlined
def _get(row: Array, part: int, size: int, j: int) -> Vector:
    """Lanes of one gate. Those past its end are the next gate's, and `_put` drops them."""
    return load(row, part * size + j)


@inlined
def _put(row: Array, part: int, size: int, j: int, value: Vector) -> None:
    store(row[: (part + 1) * size], part * size + j, value)


@inlined
def _sum(x: Array, bias: Array, z: Array, part: int, size: int, j: int) -> Vector:
    return _get(x, part, size, j) + _get(bias, part, size, j) + _get(z, part, size, j)


@kernel
def _rnn_step(relu: bool, x: Array, bias: Array, z: Array, h: Array) -> None:
    for j in range(0, h.size, lanes(h)):
        a = _sum(x, bias, z, 0, h.size, j)
        store(h, j, flushed(select(a <= 0, 0, a) if relu else tanh(a)))


@kernel
def _rnn_step_backward(relu: bool, h: Array, dy: Array, dh: Array, dz: Array) -> None:
    for j in range(0, h.size, lanes(h)):
        value, d = load(h, j), load(dh, j) + load(dy, j)
        d = select(value > 0, d, value) if relu else d * (1 - value * value)
        store(dz, j, flushed(d))
        store(dh, j, 0)


@kernel
def _gru_step(x: Array, bias: Array, z: Array, h0: Array, h: Array, candidate: Array) -> None:
    """`z` comes as W_hh·h and leaves as r, u and W_hn·h + b_hn. `bias` is b_r, b_u, b_hn, b_in."""
    H = h.size
    for j in range(0, 2 * H, lanes(h)):
        _put(z, 0, 2 * H, j, gate(_sum(x, bias, z, 0, H, j)))
    for j in range(0, H, lanes(h)):
        q = _get(z, 2, H, j) + _get(bias, 2, H, j)
        n = tanh(_get(x, 2, H, j) + _get(bias, 3, H, j) + _get(z, 0, H, j) * q)
        _put(z, 2, H, j, q)
        store(candidate, j, n)
        store(h, j, flushed(n + _get(z, 1, H, j) * (load(h0, j) - n)))


@kernel
def _gru_step_backward(
    z: Array, h0: Array, candidate: Array, dy: Array, dh: Array, dz: Array, dx: Array
) -> None:
    H = dh.size
    for j in range(0, H, lanes(dh)):
        r, u, q, n = _get(z, 0, H, j), _get(z, 1, H, j), _get(z, 2, H, j), load(candidate, j)
        d = load(dh, j) + load(dy, j)
        dn = flushed(d * (1 - u) * (1 - n * n))
        _put(dz, 0, H, j, flushed(dn * q * r * (1 - r)))
        _put(dz, 1, H, j, flushed(d * (load(h0, j) - n) * u * (1 - u)))
        _put(dz, 2, H, j, flushed(dn * r))
        _put(dx, 2, H, j, dn)
        store(dh, j, flushed(d * u))
    rows.copy(dz, dx[: 2 * H])


@kernel
def _lstm_step(x: Array, bias: Array, z: Array, c0: Array, h: Array, c: Array) -> None:
    """`z` comes as W_hh·h and leaves as the gates i, f, u, o. Short loops pipeline best."""
    H = h.size
    for j in range(0, 2 * H, lanes(h)):
        _put(z, 0, 2 * H, j, gate(_sum(x, bias, z, 0, H, j)))
    for j in range(0, H, lanes(h)):
        u = tanh(_sum(x, bias, z, 2, H, j))
        _put(z, 2, H, j, u)
        store(c, j, flushed(_get(z, 1, H, j) * load(c0, j) + _get(z, 0, H, j) * u))
    for j in range(0, H, lanes(h)):
        _put(z, 3, H, j, gate(_sum(x, bias, z, 3, H, j)))
    for j in range(0, H, lanes(h)):
        store(h, j, flushed(_get(z, 3, H, j) * tanh(load(c, j))))


@kernel
def _lstm_step_backward(
    z: Array, c0: Array, c: Array, dy: Array, dh: Array, dc: Array, dz: Array
) -> None:
    H = dh.size
    for j in range(0, H, lanes(dh)):
        o, squashed, d = _get(z, 3, H, j), tanh(load(c, j)), load(dh, j) + load(dy, j)
        _put(dz, 3, H, j, flushed(d * squashed * o * (1 - o)))
        d = load(dc, j) + d * o * (1 - squashed * squashed)
        i, f, u = _get(z, 0, H, j), _get(z, 1, H, j), _get(z, 2, H, j)
        _put(dz, 0, H, j, flushed(d * u * i * (1 - i)))
        _put(dz, 1, H, j, flushed(d * load(c0, j) * f * (1 - f)))
        _put(dz, 2, H, j, flushed(d * i * (1 - u * u)))
        store(dc, j, flushed(d * f))
    rows.fill(dh, 0.0)


@inlined
def _running(lengths: Array, step: int, first: int, last: int) -> int:
    """The end of the examples that have this step."""
    while last > first and lengths[last - 1] <= step:
        last -= 1
    return last


@inlined
def _next_row(starts: Array, lengths: Array, gates: Array, step: int, b: int) -> int:
    return (starts[step + 1] if step + 1 < lengths[b] else len(gates)) + b


@functools.cache
def forward_of(kind: int, is_packed: bool) -> Callable[..., None]:
    """A kernel for each case, so that no other's steps and products are compiled."""

    @kernel
    def forward(
        starts: Array, lengths: Array, places: Array, index: Array, weight: Array,
        gates: Array, hs: Array, cs: Array, panels: Array, inputs: Array, bias: Array, y: Array,
        first: int, last: int,
    ) -> None:  # fmt: skip
        """Run examples first..last. `panels` is W_hhᵀ packed, or else `weight` goes row by row."""
        every, before = (0, len(panels)), flush_denormals()
        for step in range(lengths[first]):
            start, end = starts[step], _running(lengths, step, first, last)
            if is_packed:
                part = slice(start + first, start + end)
                products.multiply_in_turn(
                    hs[part], panels, gates[part], products.ASSIGN, step, *every
                )
            for b in range(first, end):
                row, after = start + b, _next_row(starts, lengths, gates, step, b)
                x, z, h = inputs[index[row]], gates[row], hs[after]
                if not is_packed:
                    products.matvec(weight, hs[row], z)
                if kind == LSTM:
                    _lstm_step(x, bias, z, cs[row], h, cs[after])
                elif kind == GRU:
                    _gru_step(x, bias, z, hs[row], h, cs[row])
                else:
                    _rnn_step(kind == RELU, x, bias, z, h)
                rows.copy(h, y[places[row]])
        restore(before)

    return forward


@functools.cache
def backward_of(kind: int, is_packed: bool) -> Callable[..., None]:
    @kernel
    def backward(
        starts: Array, lengths: Array, places: Array, index: Array, weight: Array,
        gates: Array, hs: Array, cs: Array, panels: Array, dy: Array, dh: Array, dc: Array,
        dz: Array, dx: Array, totals: Array, first: int, last: int,
    ) -> None:  # fmt: skip
        """Turn `dh` and `dc` from the last state's gradients into the first's. `panels` is W_hh.

        `dz` and `dx` (N, G·H) get the gradients of W_hh·h and of the inputs; but for a GRU they
        are one array. `totals` is float64. Its last row gains the sum of a GRU's dz. The others
        gain that of dx: by row of `inputs`, or all in one if there is just one.
        """
        every, before = (0, len(panels)), flush_denormals()
        for step in range(lengths[first] - 1, -1, -1):
            start, end = starts[step], _running(lengths, step, first, last)
            for b in range(first, end):
                row, after = start + b, _next_row(starts, lengths, gates, step, b)
                z, d, arriving = gates[row], dz[row], dy[places[row]]
                if kind == LSTM:
                    _lstm_step_backward(z, cs[row], cs[after], arriving, dh[b], dc[b], d)
                elif kind == GRU:
                    _gru_step_backward(z, hs[row], cs[row], arriving, dh[b], d, dx[row])
                    rows.add_up(dz[row : row + 1], totals[len(totals) - 1])
                else:
                    _rnn_step_backward(kind == RELU, hs[after], arriving, dh[b], d)
                rows.add_up(dx[row : row + 1], totals[index[row] if len(totals) > 2 else 0])
                if not is_packed:
                    products.add_vecmat(d, weight, dh[b])
            if is_packed:
                part = slice(start + first, start + end)
                products.multiply_in_turn(
                    dz[part], panels, dh[first:end], products.ADD, step, *every
                )
        restore(before)

    return backward
