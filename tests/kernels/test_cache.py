"""Compiled kernels on disk: the cache saves time when it works, and costs nothing else."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tape
from tape.kernels.jit import kernel

SCRIPT = """
import tape
import numpy as np
from tape.kernels.entrywise import loop
y = tape.Graph().tanh(1)
print(f"{y:.4f}", "loaded" if loop(np.tanh, 1).stats.cache_hits else "compiled")
"""


@pytest.fixture
def install(tmp_path):
    """A copy of the package with no cache."""
    source, ignored = Path(tape.__file__).parent, shutil.ignore_patterns("__pycache__")
    return Path(shutil.copytree(source, tmp_path / "site" / "tape", ignore=ignored))


def test_importing_compiles_nothing_and_loads_nothing_optional(fresh_python):
    script = """
        import gc, sys
        import tape, tape.losses, tape.nn, tape.optim
        from numba.core.dispatcher import Dispatcher

        kernels = [x for x in gc.get_objects() if issubclass(type(x), Dispatcher)]
        assert len(kernels) > 20
        optional = {"matplotlib", "mpi4py", "safetensors", "threadpoolctl", "torch", "tqdm"}
        print([x for x in kernels if x.signatures], optional & set(sys.modules))
    """
    assert fresh_python(script) == "[] set()"


def truncated(content):
    return content[: len(content) // 2]


def with_other_code(content):
    """It still unpickles. The code follows the object file's header of 64 bytes."""
    start = max(content.find(b"\x7fELF"), 0) + 64
    return content[:start] + b"\xcc" * 64 + content[start + 64 :]


@pytest.mark.parametrize("damaged", [truncated, with_other_code])
def test_a_damaged_file_is_compiled_again_and_replaced(fresh_python, tmp_path, damaged):
    cache = tmp_path / "cache"
    assert fresh_python(SCRIPT, NUMBA_CACHE_DIR=cache) == "0.7616 compiled"
    files = [path for path in cache.rglob("*") if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(damaged(path.read_bytes()))
    assert fresh_python(SCRIPT, NUMBA_CACHE_DIR=cache) == "0.7616 compiled"
    assert fresh_python(SCRIPT, NUMBA_CACHE_DIR=cache) == "0.7616 loaded"


def test_an_edit_to_a_helper_in_another_file_is_noticed(fresh_python, install):
    variables = {"PYTHONPATH": install.parent, "NUMBA_CACHE_DIR": install.parent / "cache"}
    assert fresh_python(SCRIPT, **variables) == "0.7616 compiled"
    with (install / "kernels" / "elementary.py").open("a", encoding="utf-8") as file:
        file.write("\ntanh = sigmoid\n")
    assert fresh_python(SCRIPT, **variables) == "0.7311 compiled"


def test_a_read_only_install_with_no_home_folder_works(fresh_python, install, tmp_path):
    # Permissions do not stop root, but nobody can make a folder where a file is.
    for folder in [install, *[path for path in install.rglob("*") if path.is_dir()]]:
        (folder / "__pycache__").touch()
    home = install / "__pycache__" / "home"
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "USERPROFILE", "LOCALAPPDATA"], home)
    before = set(tmp_path.rglob("*"))
    script = SCRIPT + "print(tape.__file__)"
    printed = fresh_python(script, PYTHONPATH=install.parent, NUMBA_CACHE_DIR=None, **homes)
    assert printed.splitlines() == ["0.7616 compiled", str(install / "__init__.py")]
    assert set(tmp_path.rglob("*")) == before


def test_the_closures_of_one_factory_are_told_apart():
    def times(k):
        @kernel
        def scale(x, y):
            y[0] = k * x[0]

        return scale

    for k in 2, 3, 2:
        times(k)(np.ones(1), y := np.empty(1))
        assert y[0] == k


def test_a_file_that_is_edited_after_its_import_does_not_spoil_the_cache(fresh_python, tmp_path):
    source = "from tape.kernels.jit import kernel\nK = 2\n@kernel\ndef f(x):\n    return K * x\n"
    (tmp_path / "mine.py").write_text(source)
    edit = f"open('mine.py', 'w').write({source.replace('2', '30')!r})"
    assert fresh_python(f"import mine; {edit}; print(mine.f(1))") == "2"
    assert fresh_python("import mine; print(mine.f(1))") == "30"


def test_no_kernel_is_kept_inside_the_package(fresh_python, install, tmp_path):
    """It would outlast an uninstall, and the empty package would hide an editable one."""
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], tmp_path / "home")
    fresh_python(SCRIPT, PYTHONPATH=install.parent, NUMBA_CACHE_DIR=None, **homes)
    assert list((tmp_path / "home").rglob("*.nbc")) and not list(install.rglob("*.nb?"))


def test_switching_numba_off_is_named(fresh_python):
    script = """
        import tape
        try:
            tape.Graph().tanh(1)
        except RuntimeError as error:
            print(error)
    """
    assert "unset NUMBA_DISABLE_JIT" in fresh_python(script, NUMBA_DISABLE_JIT=1)


def test_a_second_process_finds_the_kernels_of_programs_and_logs(fresh_python):
    """A digest that took in an object's address would miss every time."""
    script = """
        import gc, numpy as np, tape
        from numba.core.dispatcher import Dispatcher

        def step(g, x):
            return g.sum(g.tanh(g.matmul(w, x)))

        w, x = tape.Tensor(np.ones((3, 3))), np.ones(3)
        tape.compile(step, strict=True)(x)
        g = tape.Graph(lazy=True)
        g.backward(step(g, x))
        kernels = [x for x in gc.get_objects() if issubclass(type(x), Dispatcher)]
        print([x.__name__ for x in kernels if x.stats.cache_misses])
    """
    fresh_python(script)
    assert fresh_python(script) == "[]"


def test_a_kernel_loads_without_the_files_of_those_that_it_calls(fresh_python, tmp_path):
    script = """
        from tape.kernels.jit import inlined, kernel

        @kernel
        def inner(x):
            return 3 * x

        @inlined
        def between(x):
            return inner(x) + 1

        @kernel
        def outer(x):
            return between(x) * inner(2)

        print(outer(5), inner(1), len(outer.stats.cache_hits), len(inner.stats.cache_hits))
    """
    assert fresh_python(script, NUMBA_CACHE_DIR=tmp_path) == "96 3 0 0"
    for path in tmp_path.glob("inner*"):
        path.unlink()
    assert fresh_python(script, NUMBA_CACHE_DIR=tmp_path) == "96 3 1 0"
    assert fresh_python(script, NUMBA_CACHE_DIR=tmp_path) == "96 3 1 1"
    assert fresh_python(script.replace("3 *", "4 *"), NUMBA_CACHE_DIR=tmp_path) == "168 4 0 0"


def test_a_long_wait_is_announced_once_and_a_warm_cache_is_silent(fresh_python, tmp_path):
    script = """
        import itertools, logging, sys, types
        from tape.kernels.jit import dispatch, kernel

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        start = dispatch.time.monotonic()  # from here on, a body or a wrapper takes 0.3 s
        dispatch.time = types.SimpleNamespace(monotonic=itertools.count(start, 0.3).__next__)
        for f in (lambda: 1), (lambda: 2), (lambda: 3), (lambda: 4):
            print(kernel(f)())
    """
    first, second = (fresh_python(script, NUMBA_CACHE_DIR=tmp_path / "cache") for _ in range(2))
    assert first == "1\ntape: compiling kernels for this CPU; later runs reuse them\n2\n3\n4"
    assert second == "1\n2\n3\n4"


def test_every_kernel_and_formula_has_the_same_key_in_each_process(fresh_python):
    script = """
        import sys, tape
        from tape.kernels.jit import cache
        for name in sorted(name for name in sys.modules if name.startswith("tape.")):
            for thing in vars(sys.modules[name]).values():
                if callable(thing) and hasattr(thing, "py_func"):
                    print(name, cache._frozen(thing, (), {}))
    """
    keys = fresh_python(script).splitlines()
    assert len(keys) > 100 and keys == fresh_python(script).splitlines()


def test_a_kernel_that_a_helper_was_first_to_call_works_in_the_next_process(fresh_python, tmp_path):
    script = """
        from tape.kernels.jit import inlined, kernel
        inner = kernel(lambda x: x + 1)
        helper = inlined(lambda x: inner(x))
        print(kernel(lambda x: helper(x) * {})(1), inner(1))
    """
    for n in 2, 3:
        assert fresh_python(script.format(n), NUMBA_CACHE_DIR=tmp_path) == f"{2 * n} 2"
