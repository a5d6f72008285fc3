"""A cache of compiled kernels that cannot go stale.

Numba's own cache goes by the time stamp of one file. So it misses an edit to a helper in another,
confuses the closures that one factory makes, and raises on a truncated file. Ours names each
compiled form by a digest of the code that is in memory and of all that this refers to, and treats
every failure as a miss. A file starts with a checksum, since damaged machine code would load and
then crash. The cache lives in the user's cache folder, so that uninstalling leaves nothing.
"""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType

import llvmlite.binding
import numba
import numpy as np
from numba.core import caching, serialize
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult

# These hold the compiler's flags and teach it operators, which a kernel uses without naming them.
# So all kernels depend on their text, and on the versions of the libraries.
_FOUNDATIONS = "jit/__init__", "jit/codegen", "vector", "elementary", "entrywise"
_TEXTS = [(Path(__file__).parents[1] / f"{name}.py").read_bytes() for name in _FOUNDATIONS]
_BASE = hashlib.sha256(b"".join(_TEXTS)).hexdigest(), sys.version, numba.__version__
# What comes from these is known by its name.
_KNOWN = "tape.kernels.jit.codegen", "tape.kernels.vector", "tape.kernels.elementary"
_LIBRARIES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names} - {"__main__"}


class Cache(caching.NullCache):  # type: ignore[misc]
    """Of one function. If it `announces`, the first miss is logged."""

    def __init__(self, function: Callable[..., object], announces: bool) -> None:
        self._function, self._announces = function, announces

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        digest = name_by_digest(self._function)
        key = repr((digest, signature, context.codegen().magic_tuple(), numba.config.BOUNDSCHECK))
        name = hashlib.sha256(key.encode()).hexdigest()[:24]
        self._file = _folder() / f"{self._function.__name__}.{name}.nbc"
        try:
            saved = pickle.loads(self._read())
            code, bitcode = saved[0][2]
            if b"NRT_" in code:  # Numba's runtime is slow to start, and few kernels call it
                context.refresh()
            compiled = CompileResult._rebuild(context, *saved)
            # Its bitcode is needed only to compile another kernel that calls it, and is large
            # once parsed.
            library = compiled.library
            library._shared_module = None
            library._get_module_for_linking = lambda: llvmlite.binding.parse_bitcode(bitcode)
            return compiled
        except Exception:
            if self._announces:
                _announce()
            return None

    def save_overload(self, signature: object, compiled: CompileResult) -> None:
        if not compiled.library.has_dynamic_globals:
            with contextlib.suppress(Exception):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                unfinished = self._file.with_suffix(f".{uuid.uuid4().hex}")
                content = serialize.dumps(compiled._reduce())
                unfinished.write_bytes(self._checksum(content) + content)
                os.replace(unfinished, self._file)

    def _read(self) -> bytes:
        with self._file.open("rb") as file:
            checksum, content = file.read(hashlib.sha256().digest_size), file.read()
        if checksum != self._checksum(content):
            raise ValueError(f"{self._file} is damaged")
        return content

    def _checksum(self, content: bytes) -> bytes:
        """It covers the file's name, so that one kernel's code cannot pass for another's."""
        return hashlib.sha256(self._file.name.encode() + content).digest()


@functools.cache
def _announce() -> None:
    logging.getLogger("tape").warning("tape: compiling kernels for this CPU; later runs reuse them")


def _folder() -> Path:
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR)
    home = os.path.expanduser("~")
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or home, "tape-autodiff", "Cache")
    if sys.platform == "darwin":
        return Path(home, "Library", "Caches", "tape-autodiff")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "tape-autodiff")


def name_by_digest(function: Callable[..., object]) -> str:
    """Compiled code is linked by its name, which must differ where the code does."""
    digest = _frozen(function, (), {})
    function.__qualname__ = f"{function.__name__}_{digest[:16]}"
    return digest


def _frozen(thing: object, names: tuple[str, ...], digests: dict[FunctionType, str]) -> str:
    """All about `thing` that Numba builds into compiled code. Of a module, the `names` in use."""
    thing = getattr(thing, "py_func", thing)  # Numba's name for the Python behind a kernel
    if isinstance(thing, ModuleType) or inspect.isroutine(thing):
        home = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
        if str(home).partition(".")[0] in _LIBRARIES or home in _KNOWN:
            return f"{home}.{thing.__name__}"
    match thing:
        case tuple():
            return repr([_frozen(part, names, digests) for part in thing])
        case np.ndarray():
            return repr((thing.dtype, thing.shape, thing.tobytes()))
        case CodeType():
            return _frozen((thing.co_code, thing.co_names, thing.co_consts), (), digests)
        case ModuleType():
            used = tuple(vars(thing)[name] for name in names if name in vars(thing))
            return _frozen(used, tuple(name for name in names if name not in vars(thing)), digests)
        case FunctionType() if thing not in digests:
            digests[thing] = thing.__name__  # in case it calls itself
            names = _names_in(thing.__code__)
            cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != CellType()]
            used = thing.__code__, thing.__defaults__, *map(thing.__globals__.get, names), *cells
            whole = _frozen((_BASE, used), names, digests)
            digests[thing] = hashlib.sha256(whole.encode()).hexdigest()
    return digests[thing] if isinstance(thing, FunctionType) else repr(thing)


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = [one for one in code.co_consts if isinstance(one, CodeType)]
    return code.co_names + tuple(name for one in inner for name in _names_in(one))
