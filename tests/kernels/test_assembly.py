"""The hot loops really are vector instructions, and call no maths library."""

import platform
import re

import numba
import numpy as np
import pytest
from numba.core.sigutils import normalize_signature

from tape import Graph, Tensor, optim
from tape.kernels import attention, cross_entropy, elementary, optimizers, products, recurrent, rows
from tape.kernels.entrywise import loop
from tape.kernels.jit import kernel
from tape.ops import activations

# float32 arithmetic on whole registers, and on one number.
X86 = r"\bv?(?:add|sub|mul|div|fn?m(?:add|sub)\d+)ps\b", r"\bv?(?:add|sub|mul|div|fn?m\w+)ss\b"
ARM = r"\bf(?:add|sub|mul|div|ml[as])(?:\.4s|\s+v\d+\.4s)", r"\bf(?:add|sub|mul|div|madd)\s+s\d+"
PATTERNS = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}

V, M = "f4[::1]", "f4[:, ::1]"
KERNELS = [
    *[(loop(f, 1), f"{V}, {V}") for f in (np.exp, np.tanh, np.log, elementary.sigmoid)],
    (loop(activations._tanh_slope.py_func, 2), f"{V}, {V}, {V}"),
    (loop(activations._gelu_slope.py_func, 2), f"{V}, {V}, {V}"),
    (loop(activations._elu.py_func, 3), f"{V}, {V}, f8, f8"),
    (loop(np.multiply, 2), "f4[:, :], f4[:, :], f4[:, :]"),
    (products.matvec, f"{M}, {V}, {V}"),
    (products.add_vecmat, f"{V}, {M}, {V}"),
    (products.multiply, f"{M}, f4[:, :, ::1], {M}, b1"),
    (cross_entropy.forward, f"{M}, intp[::1], {V}, {M}"),
    (attention._weigh, f"{M}, f8, f8, {M}, f4[:, :, ::1], {M}"),
    (attention._slopes, f"{M}, f8, {M}, {M}, f4[:, :, ::1]"),
    (rows.add_rows, f"{M}, intp[::1], {M}"),
    (recurrent._lstm_step, ", ".join([V] * 6)),
    (recurrent._lstm_step_backward, ", ".join([V] * 7)),
]


def require_vectorised(kernel, signature):
    if (machine := platform.machine().lower()) not in PATTERNS:
        pytest.skip(f"no patterns for {machine}")
    kernel.compile(signature)
    assembly = kernel.inspect_asm(tuple(normalize_signature(signature)[0]))
    packed, scalar = (len(re.findall(pattern, assembly)) for pattern in PATTERNS[machine])
    scalar -= kernel is rows.add_rows  # which adds a table of one column by numbers, on purpose
    assert packed > 2 * scalar
    instructions = "\n".join(re.findall(r"^\t\w.*", assembly, re.MULTILINE))
    library_calls = re.findall(r"[\s$]_?(?:exp|expm1|erfc?|tanh|sqrt)f?\b", instructions)
    assert library_calls == []


@pytest.mark.parametrize(("kernel", "types"), KERNELS, ids=[one.__name__ for one, _ in KERNELS])
def test_a_kernel_is_vectorised(kernel, types):
    require_vectorised(kernel, f"({types},)")


def test_a_scalar_loop_would_be_noticed():
    @kernel
    def scalar(x, y):
        for i in range(x.size):
            y[i] = np.exp(x[i]) * x[i]

    with pytest.raises(AssertionError):
        require_vectorised(scalar, f"void({V}, {V})")


def test_adams_update_is_vectorised():
    w, g = Tensor(np.ones(3, np.float32)), Graph()
    g.backward(g.sum(w))
    optim.Adam([w]).step()
    adam = optimizers.update_by(optimizers.adam)
    single = next(types for types in adam.signatures if types[0].dtype == numba.float32)
    require_vectorised(adam, single)
