"""Reverse-mode autodiff: a `Graph` records a closure for each op and replays them in reverse."""

import importlib
from typing import TYPE_CHECKING, Any

from tape import ops
from tape.core import Tape, Tensor, op
from tape.graph import Graph
from tape.kernels.jit.threads import get_num_threads, set_num_threads

# All that is built on the graph is imported on first use, which halves the time of `import tape`.
_MODULES = "charrnn", "checking", "gortex", "losses", "nn", "onnx", "optim", "parallel", "viewing"
_HOMES = {
    "checking": ("GradientError", "gradcheck"),
    "compiler.function": ("CompileError", "compile"),
    "derivatives.checkpoints": ("checkpoint",),
    "derivatives.functions": ("grad", "hessian", "hvp", "jacobian", "jvp", "value_and_grad", "vjp"),
    "derivatives.mapping": ("vmap",),
    "files": ("load", "load_metadata", "save"),
    "memory": ("memory_report",),
    "profiling": ("profile",),
}

if TYPE_CHECKING:
    from tape import charrnn, checking, gortex, losses, nn, onnx, optim, parallel, viewing
    from tape.checking import GradientError, gradcheck
    from tape.compiler.function import CompileError, compile
    from tape.derivatives.checkpoints import checkpoint
    from tape.derivatives.functions import grad, hessian, hvp, jacobian, jvp, value_and_grad, vjp
    from tape.derivatives.mapping import vmap
    from tape.files import load, load_metadata, save
    from tape.memory import memory_report
    from tape.profiling import profile
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"tape.{name}")
        for home, names in _HOMES.items():
            if name in names:
                found = globals()[name] = getattr(importlib.import_module(f"tape.{home}"), name)
                return found
        raise AttributeError(f"module 'tape' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__version__ = "0.2.0"

__all__ = [
    "CompileError",
    "GradientError",
    "Graph",
    "Tape",
    "Tensor",
    "charrnn",
    "checking",
    "checkpoint",
    "compile",
    "get_num_threads",
    "gortex",
    "grad",
    "gradcheck",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "load",
    "load_metadata",
    "losses",
    "memory_report",
    "nn",
    "onnx",
    "op",
    "ops",
    "optim",
    "parallel",
    "profile",
    "save",
    "set_num_threads",
    "value_and_grad",
    "viewing",
    "vjp",
    "vmap",
]

from tape.habits import explain_names as _explain_names  # noqa: E402

_explain_names(globals())
