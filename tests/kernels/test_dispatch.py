"""Kernels that call kernels, and what is compiled for them."""

import gc

import numba
import pytest

from tape.kernels.jit import inlined, kernel


@kernel
def positive(x):
    if x <= 0:
        raise ValueError("not positive")
    return x


@inlined
def plus(x, k):
    return positive(x) + k


@kernel
def both(x):
    return plus(x, 1) * plus(x, 2)


def test_an_error_in_an_inner_kernel_reaches_python():
    assert both(3) == 20
    with pytest.raises(ValueError, match="not positive"):
        both(-1)


def test_numbas_own_functions_can_call_kernels_and_helpers():
    assert numba.njit(lambda x: both(x) + plus(x, 5))(3) == 28


def test_constants_share_one_compiled_form():
    assert numba.njit(lambda x: plus(x, 7) + plus(x, 8))(1) == 17
    assert plus.signatures == [(numba.int64, numba.int64)]


def test_python_cannot_call_a_helper():
    with pytest.raises(TypeError, match="only inside a kernel"):
        plus(1, 2)


def test_a_kernel_may_call_itself_and_define_functions():
    @kernel
    def factorial(n):
        def less(k):
            return k - 1

        return 1 if n < 2 else n * factorial(less(n))

    assert factorial(5) == 120


def test_a_failure_to_compile_leaves_the_collector_on():
    with pytest.raises(numba.TypingError):
        kernel(lambda x: x.nothing)(1)
    assert gc.isenabled()


def test_a_users_fastmath_never_reaches_a_kernel(fresh_python, tmp_path):
    script = """
        import numba
        from tape.kernels.jit import kernel

        kernel(lambda a, b: max(a, b))(1.0, 2.0)
        numba.njit(fastmath=True)(lambda a, b: max(a, b))(1.0, 2.0)
        later = kernel(lambda a, b: -max(a, b))
        later(1.0, 2.0)
        (body,) = later.overloads.values()
        print(" fast " in str(body.library._get_module_for_linking()))
    """
    assert fresh_python(script, NUMBA_CACHE_DIR=tmp_path) == "False"
