"""`tape.compile`: record a function once, and then run it without Python between the ops.

function   the callable that users get, and its cache of plans by `signatures`
tracing    runs the function on a graph that watches it, with `arguments` as stand-ins
lowering   says each op in a few primitives, which make up a `program`
batching   merges a weight's independent mat-vecs into one product
assembly   turns a program into instructions, forward and backward
plan       gives their buffers addresses, and runs them in `tape.kernels.machine`
    runners    call a plan as a whole step, or as one entry of another graph
"""

from tape.compiler.arguments import CompileError
from tape.compiler.function import Compiled, compile

__all__ = ["CompileError", "Compiled", "compile"]
