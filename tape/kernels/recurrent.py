"""The time loops of the fused RNN, GRU and LSTM, for some rows of a batch.

Rows of a batch never meet, so each thread runs its own through the whole sequence. With G gates:

    inputs   (R, G·H)     inputs times their weight, computed beforehand as one product
    index    (T, B)       the row of `inputs` for each step and example; −1 marks padding
    gates    (T, B, G·H)  what backward needs of each step
    hs, cs   (T+1, B, H)  the state before and after each step; a GRU keeps its candidate in cs

Padding passes the state and its gradient on unchanged, and has an output of 0.
"""

from tape.kernels import Array, products, rows
from tape.kernels.elementary import flushed, gate, tanh
from tape.kernels.jit import inlined, kernel
from tape.kernels.vector import Lanes, lanes, load, select, store

TANH, RELU, GRU, LSTM = range(4)
GATES = (1, 1, 3, 4)  # of each kind


@inlined
def _get(row: Array, part: int, size: int, j: int) -> Lanes:
    """Lanes of one gate. Those past its end are the next gate's, and `_put` drops them."""
    return load(row, part * size + j)


@inlined
def _put(row: Array, part: int, size: int, j: int, value: Lanes) -> None:
    store(row[: (part + 1) * size], part * size + j, value)


@inlined
def _sum(x: Array, bias: Array, z: Array, part: int, size: int, j: int) -> Lanes:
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


@kernel
def forward(
    kind: int, reverse: bool, index: Array, weight: Array, panels: Array,
    gates: Array, hs: Array, cs: Array, inputs: Array, bias: Array, y: Array,
    first: int, last: int,
) -> None:  # fmt: skip
    """Run rows first..last. `panels` is W_hhᵀ packed, or empty to use `weight` a row at a time."""
    for step in range(len(index)):
        t = len(index) - 1 - step if reverse else step
        before, after = (t + 1, t) if reverse else (t, t + 1)
        if len(panels):
            states, sums = hs[before, first:last], gates[t, first:last]
            products.multiply(states, panels, sums, products.ASSIGN)
        for b in range(first, last):
            h0, h, z = hs[before, b], hs[after, b], gates[t, b]
            if index[t, b] < 0:
                rows.copy(h0, h)
                if kind == LSTM:
                    rows.copy(cs[before, b], cs[after, b])
                rows.fill(y[t, b], 0.0)
                continue
            if not len(panels):
                products.matvec(weight, h0, z)
            x = inputs[index[t, b]]
            if kind == LSTM:
                _lstm_step(x, bias, z, cs[before, b], h, cs[after, b])
            elif kind == GRU:
                _gru_step(x, bias, z, h0, h, cs[after, b])
            else:
                _rnn_step(kind == RELU, x, bias, z, h)
            rows.copy(h, y[t, b])


@kernel
def backward(
    kind: int, reverse: bool, index: Array, weight: Array, panels: Array,
    gates: Array, hs: Array, cs: Array, dy: Array, dh: Array, dc: Array,
    dz: Array, dx: Array, totals: Array, first: int, last: int,
) -> None:  # fmt: skip
    """Turn `dh` and `dc` from the last state's gradients into the first's. `panels` is W_hh.

    `dz` and `dx` (T, B, G·H) get the gradients of W_hh·h and of the inputs; but for a GRU they are
    one array. The last row of `totals` gains the sum of a GRU's dz. The others gain that of dx: by
    row of `inputs`, or all in one if there is just one.
    """
    for step in range(len(index)):
        t = step if reverse else len(index) - 1 - step
        before, after = (t + 1, t) if reverse else (t, t + 1)
        for b in range(first, last):
            z, d = gates[t, b], dz[t, b]
            if index[t, b] < 0:
                rows.fill(d, 0.0)
                rows.fill(dx[t, b], 0.0)
                continue
            if kind == LSTM:
                _lstm_step_backward(z, cs[before, b], cs[after, b], dy[t, b], dh[b], dc[b], d)
            elif kind == GRU:
                _gru_step_backward(z, hs[before, b], cs[after, b], dy[t, b], dh[b], d, dx[t, b])
                rows.add(d, totals[len(totals) - 1])
            else:
                _rnn_step_backward(kind == RELU, hs[after, b], dy[t, b], dh[b], d)
            rows.add(dx[t, b], totals[index[t, b] if len(totals) > 2 else 0])
            if not len(panels):
                products.add_vecmat(d, weight, dh[b])
        if len(panels):
            products.multiply(dz[t, first:last], panels, dh[first:last], products.ADD)
