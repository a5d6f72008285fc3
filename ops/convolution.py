"""Convolution over time, as one matrix product on gathered windows."""

from typing import Any

import numpy as np

from tape import tracing
from tape.core import Operand, Tape, Tensor, op
from tape.kernels import Array
from tape.ops import checks
from tape.tracing.shapes import larger, same

Padding = str | int | tuple[int, int]


@op
def conv1d(
    g: Tape,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: int = 1,
    dilation: int = 1,
    padding: Padding = "valid",
    groups: int = 1,
) -> Tensor:
    """y[t] = bias + Σₖ weight[:, :, k] @ x[t·stride + k·dilation], on x padded with zeros.

    x is (T, B, in) or (T, in), weight (out, in, width) as in PyTorch, and bias (out,). "valid"
    pads nothing. "same" and "causal" give ⌈T/stride⌉ steps: the first pads both ends (an odd zero
    goes last), and the second only the start, so that no output sees its future. A number puts so
    many zeros at each end, as in PyTorch, and a pair is (before, after). With a stride, "same" is
    TensorFlow's, whose windows depend on T. With `groups`, inputs and outputs are cut into so many
    parts, and the weight has in/groups.

    >>> Graph().conv1d([[1], [2], [3]], [[[1, 10]]], padding="causal").data.ravel().tolist()
    [10.0, 21.0, 32.0]
    """
    x, weight, *biases = inputs = g.operands(x, weight, *(() if bias is None else (bias,)))
    groups = checks.whole_number("conv1d", "groups", groups, least=1)
    _check_shapes(x, weight, biases, groups)
    stride = checks.whole_number("conv1d", "stride", stride, least=1)
    dilation = checks.whole_number("conv1d", "dilation", dilation, least=1)
    (outputs, channels, width), T = weight.shape, x.shape[0]
    before, after = _zeros(checked_padding("conv1d", padding), T, (width - 1) * dilation, stride)
    widths = [(before, after)] + [(0, 0)] * (x.ndim - 1)
    padded = x.array if same((before, after), (0, 0)) else np.pad(x.array, widths)
    steps = (padded.shape[0] - (width - 1) * dilation - 1) // stride + 1
    taps = [
        slice(k * dilation, k * dilation + (steps - 1) * stride + 1, stride) for k in range(width)
    ]
    # Whole channels are quicker to gather, but the weight must then be transposed to match.
    is_large = type(padded.size) is int and padded.size > larger(outputs * channels, 4096)
    axis = -2 if groups == 1 and is_large else -1
    windows = np.stack([padded[tap] for tap in taps], axis)  # (steps, B, width, in) or (in, width)
    matching = weight.array if axis == -1 else tracing.copied(weight.array.swapaxes(1, 2))
    rows = _split(windows.reshape(-1, groups * channels * width), groups)
    kernel = matching.reshape(*rows.shape[:-2], outputs // groups, channels * width)
    y = _joined(tracing.product(rows, kernel.swapaxes(-1, -2))).reshape(
        *windows.shape[:-2], outputs
    )

    def backward(dy: Array) -> None:
        drows = _split(dy.reshape(-1, outputs), groups)
        if x.requires_grad:
            dwindows = _joined(tracing.product(drows, kernel)).reshape(windows.shape)
            dpadded = np.zeros_like(dwindows, shape=(before + T + after, *x.shape[1:]))
            for k, tap in enumerate(taps):
                dpadded[tap] += dwindows.swapaxes(-1, axis)[..., k]
            x.accumulate(dpadded[before : before + T])
        if weight.requires_grad:
            if groups == 1:  # which has a kernel for a transpose on the left
                dkernel = np.zeros_like(dy, shape=kernel.shape)
                tracing.add_product(drows.T, rows, dkernel)
            else:
                dkernel = tracing.product(drows.swapaxes(-1, -2), rows)
            dkernel = dkernel.reshape(matching.shape)
            weight.accumulate(tracing.copied(dkernel.swapaxes(-1, axis)), fresh=True)
        if biases:
            biases[0].accumulate(dy, broadcast=True)

    return g.record("conv1d", y + biases[0].array if biases else y, inputs, backward)


def _split(rows: Array, groups: int) -> Array:
    """A matrix as a stack of one for each group of its columns. One group stays a matrix."""
    if groups == 1:
        return rows
    return tracing.copied(
        rows.reshape(rows.shape[0], groups, rows.shape[1] // groups).swapaxes(0, 1)
    )


def _joined(stack: Array) -> Array:
    return stack if stack.ndim == 2 else tracing.copied(stack.swapaxes(0, 1))


def _check_shapes(x: Tensor, weight: Tensor, biases: list[Tensor], groups: int) -> None:
    if x.ndim not in (2, 3) or weight.ndim != 3 or x.shape[-1] != weight.shape[1] * groups:
        raise ValueError(
            f"conv1d: x has shape {x.shape} and the weight {weight.shape}, "
            "but they must be (time, batch, in) or (time, in), and (out, in, width)"
            + f", with in / {groups} for the groups"
            * (groups > 1)
        )
    if len(weight) % groups:
        raise ValueError(f"conv1d: {groups} groups cannot share the {len(weight)} outputs equally")
    if x.shape[0] == 0 or weight.size == 0:
        raise ValueError(f"conv1d: the sequence {x.shape} or the weight {weight.shape} is empty")
    if biases and biases[0].shape != weight.shape[:1]:
        raise ValueError(f"conv1d: the bias has shape {biases[0].shape}, not ({len(weight)},)")


def checked_padding(op: str, padding: Any) -> str | tuple[int, int]:
    """One of the three names, or the numbers of zeros before and after."""
    if not isinstance(padding, str):
        counts = checks.whole_numbers(op, "padding", padding, least=0)
        if len(counts) in (1, 2):
            return counts[0], counts[-1]
    elif padding in ("valid", "same", "causal"):
        return padding
    raise ValueError(
        f"{op}: padding must be 'valid', 'same', 'causal', a number or a pair, not {padding!r}"
    )


def _zeros(padding: str | tuple[int, int], length: int, reach: int, stride: int) -> tuple[int, int]:
    """The zeros before and after, for a window that spans `reach` + 1 steps."""
    if padding == "causal":
        return reach, 0
    if padding == "same":
        zeros = larger(reach - (length - 1) % stride, 0)
        return zeros // 2, zeros - zeros // 2
    before, after = (0, 0) if isinstance(padding, str) else padding
    if before + length + after <= reach:
        padded = f" and {before + after} of padding," if before + after else ""
        raise ValueError(
            f"conv1d: the sequence has {length} steps{padded} but the window spans {reach + 1}; "
            "use padding='same' or 'causal'"
        )
    return before, after
