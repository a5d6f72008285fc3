"""Reverse-mode autodiff: a `Graph` records a closure for each op and replays them in reverse."""

import importlib
from typing import Any

from tape.core import Tape, Tensor
from tape.graph import Graph
from tape.kernels.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "Tape",
    "Tensor",
    "get_num_threads",
    "set_num_threads",
]

_LAZY = {
    "tape.checking": "gradcheck GradientError grad value_and_grad jacobian",
    "tape.files": "save load load_metadata",
    "tape.memory": "memory_report",
    "tape.profiling": "profile",
    "tape.compiler": "compile CompileError",
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names.split():
            return getattr(importlib.import_module(module), name)
    if name in ("nn", "optim", "losses", "gortex", "charrnn", "parallel", "viewing"):
        return importlib.import_module(f"tape.{name}")
    raise AttributeError(name)
