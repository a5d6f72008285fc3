"""The `@kernel` decorator: Numba's `njit` with our flags, and a cache that cannot go wrong.

Numba's own cache raises when no folder is writable or a file is truncated, misses edits to a
helper in another file, and shares one index between processes that may write it at once. Ours
keeps one file per compiled form, named by a digest of all that it depends on, and treats every
failure as a miss.
"""

import contextlib
import functools
import hashlib
import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., Any])

_FLAGS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": False,  # it would delete the checks for NaN and infinity
    "_nrt": False,  # kernels never allocate, so they need not count references to arrays
    "no_cfunc_wrapper": True,
}


def kernel(function: F) -> F:
    """Compile `function` on its first call with each dtype, and keep the result on disk."""
    dispatcher = numba.njit(**_FLAGS)(function)
    with contextlib.suppress(RuntimeError, OSError, AttributeError):  # nowhere to keep a cache
        dispatcher._cache = _Cache(function)
    return cast(F, dispatcher)


def inlined(function: F) -> F:
    """Mark a helper that only kernels call, and that becomes part of their loops."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_FLAGS)(function))


class _Cache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            context.refresh()
            data = self._cache_file._load_data(self._file_name(signature, context.codegen()))
            return self._impl.rebuild(context, data)
        except Exception:
            if self._py_func.__module__.endswith((".recurrent", ".machine")):  # the slow ones
                _announce()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            if self._impl.check_cachable(compiled):
                self._impl.locator.ensure_cache_path()
                name = self._file_name(signature, compiled.codegen)
                self._cache_file._save_data(name, self._impl.reduce(compiled))

    def _file_name(self, signature: Any, codegen: Any) -> str:
        versions = sys.version, numba.__version__, numba.config.BOUNDSCHECK
        sources = _source_digest(Path(self._py_func.__code__.co_filename))
        key = repr((signature, codegen.magic_tuple(), versions, sources))
        return f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:20]}.nbc"


@functools.cache
def _source_digest(path: Path) -> str:
    """A digest of a file of kernels and of all the kernel files that it imports."""
    source = path.read_text(encoding="utf-8")
    imports = " ".join(re.findall(r"^from tape\.kernels(\.\w+| import .*)", source, re.MULTILINE))
    files = [Path(__file__).with_name(f"{name}.py") for name in re.findall(r"\w+", imports)]
    helpers = [_source_digest(file) for file in files if file.stem.islower() and file.exists()]
    return hashlib.sha256("".join([source, *helpers]).encode()).hexdigest()


@functools.cache
def _announce() -> None:
    logging.getLogger("tape").warning("tape: compiling kernels for this CPU; later runs reuse them")
