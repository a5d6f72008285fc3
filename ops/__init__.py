"""One function per op, `tanh(g, x)`. Each is also a method of `Graph`: `g.tanh(x)`.

Each file holds the family of ops that it is named for, and `fused/` those with a backward kernel.
Three hold no ops: `checks` checks arguments, `matching` finds the op for each primitive, and
`looping` repeats ops over time.
"""

# ruff: noqa: F403
from typing import TYPE_CHECKING

from tape.ops.activations import *
from tape.ops.arithmetic import *
from tape.ops.contraction import *
from tape.ops.convolution import *
from tape.ops.elementary import *
from tape.ops.fused.attention import *
from tape.ops.fused.cross_entropy import *
from tape.ops.fused.ctc import *
from tape.ops.fused.recurrent import *
from tape.ops.gamma import *
from tape.ops.indexing import *
from tape.ops.noise import *
from tape.ops.normalization import *
from tape.ops.products import *
from tape.ops.reductions import *
from tape.ops.scans import *
from tape.ops.selection import *
from tape.ops.shape import *

if not TYPE_CHECKING:  # editors and type checkers follow the imports above
    __all__ = sorted(name for name, found in globals().items() if hasattr(found, "is_op"))
    # The stars also bring what those files import. Only the ops and the files themselves stay.
    for _name in [name for name in globals() if name[0] != "_" and name not in __all__]:
        if getattr(globals()[_name], "__name__", None) != f"{__name__}.{_name}":
            del globals()[_name]
