"""A cache of compiled kernels that cannot go stale.

Numba's own cache goes by the time stamp of one file. So it misses an edit to a helper in another,
confuses the closures that one factory makes, and raises on a truncated file. Ours names each
compiled form by a digest of the code that is in memory and of all that this refers to, and treats
every failure as a miss. A file starts with a checksum, since damaged machine code would load and
then crash. The cache lives in the user's cache folder, so that uninstalling leaves nothing.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import serialize

# These hold the compiler's flags and teach it operators, which a kernel uses without naming them.
# So all kernels depend on their text, and on the versions of the libraries.
_FOUNDATIONS = "jit/dispatch", "jit/linking", "jit/codegen", "vector", "elementary", "entrywise"
_TEXTS = [(Path(__file__).parents[1] / f"{name}.py").read_bytes() for name in _FOUNDATIONS]
_BASE = hashlib.sha256(b"".join(_TEXTS)).hexdigest(), sys.version, numba.__version__
# What comes from these is known by its name.
_KNOWN = "tape.kernels.jit.codegen", "tape.kernels.vector", "tape.kernels.elementary"
_LIBRARIES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names} - {"__main__"}


def key_of(function: Callable[..., object], *details: object) -> str:
    """A name that differs wherever the compiled code of `function` would."""
    whole = repr((_frozen(function, (), {}), details, numba.config.BOUNDSCHECK))
    return f"{function.__name__}_{hashlib.sha256(whole.encode()).hexdigest()[:24]}"


def load(key: str) -> Any:
    """What was saved under this key, or None."""
    with contextlib.suppress(Exception), (_folder() / f"{key}.nbc").open("rb") as file:
        checksum, content = file.read(hashlib.sha256().digest_size), file.read()
        if checksum == _checksum(key, content):
            return pickle.loads(content)
    return None


def save(key: str, thing: object) -> None:
    with contextlib.suppress(Exception):
        content = serialize.dumps(thing)
        _folder().mkdir(parents=True, exist_ok=True)
        unfinished = _folder() / f"{key}.{uuid.uuid4().hex}"
        unfinished.write_bytes(_checksum(key, content) + content)
        os.replace(unfinished, _folder() / f"{key}.nbc")


def _checksum(key: str, content: bytes) -> bytes:
    """It covers the key, so that one kernel's code cannot pass for another's."""
    return hashlib.sha256(key.encode() + content).digest()


def _folder() -> Path:
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR)
    home = os.path.expanduser("~")
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or home, "tape-autodiff", "Cache")
    if sys.platform == "darwin":
        return Path(home, "Library", "Caches", "tape-autodiff")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "tape-autodiff")


def _frozen(thing: object, names: tuple[str, ...], digests: dict[FunctionType, str]) -> str:
    """All about `thing` that Numba builds into compiled code. Of a module, the `names` in use."""
    while hasattr(thing, "py_func"):  # Numba's name for the Python behind a kernel
        thing = thing.py_func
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
            found = map(thing.__globals__.get, _globals_in(thing.__code__))
            used = thing.__code__, thing.__defaults__, *found, *cells
            whole = _frozen((_BASE, used), names, digests)
            digests[thing] = hashlib.sha256(whole.encode()).hexdigest()
    return digests[thing] if isinstance(thing, FunctionType) else repr(thing)


@functools.cache
def _globals_in(code: CodeType) -> tuple[str, ...]:
    """Not attributes: the `exp` of `np.exp` must not lead to an op of that name in the module."""
    own = [one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"]
    inner = [one for one in code.co_consts if isinstance(one, CodeType)]
    return *dict.fromkeys(own), *[name for one in inner for name in _globals_in(one)]


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = [one for one in code.co_consts if isinstance(one, CodeType)]
    return code.co_names + tuple(name for one in inner for name in _names_in(one))
