"""One file for each library. Only a worker process imports one.

Each has `VERSION`, and `build(workload, weights, way)`, which returns the function for one step.
tape and PyTorch also have `op(case, arrays, clock)`, which runs one op forward and backward, and
returns its results and gradients.
"""

from benchmarks.workloads import Workload

PEERS = {"torch": "PyTorch", "jax": "JAX", "dynet": "DyNet"}
TITLES = {"tape": "tape", "other": "other tape", **PEERS}  # "other" is another checkout
SINGLE_THREADED = {"dynet"}

# The ways to write each kind of workload. Where there are several, the fastest one counts.
# "table" in a name means that the embedding table is projected, and not each token.
_WAYS = {
    "tape": {
        "layers": ["fused, table"],
        "by-hand": ["op by op", "operators", "lazy", "lazy, operators"],
        "compiled": ["compiled"],
        "mlstm": ["compiled, table"],
        "padded": ["fused, table"],
        "cells": ["Recurrent"],
        "tree": ["op by op", "compiled cell", "lazy"],
        "transformer": ["op by op", "compiled"],
        "scan": ["linear_scan", "linear_scan, compiled"],
        "ctc": ["fused"],
        "sample": ["compiled"],
        "derivative": ["on arrays", "on arrays, as at the first call"],
        "derivative-compiled": ["compiled"],
        "long": ["op by op", "checkpointed"],
    },
    "torch": {
        "layers": ["fused"],
        "by-hand": ["op by op"],
        "compiled": ["op by op"],
        "mlstm": ["hoisted, table"],
        "padded": ["packed"],
        "tree": ["op by op"],
        "transformer": ["fused attention"],
        "scan": ["loop", "loop, hoisted"],
        "ctc": ["fused"],
        "sample": ["fused cell"],
        "derivative": ["torch.func"],
    },
    "jax": {
        "layers": ["scan", "scan, table"],
        "compiled": ["scan"],
        "mlstm": ["scan", "scan, table"],
        "cells": ["scan", "scan, table", "scan, unrolled"],
        "sample": ["jit"],
        "derivative-compiled": ["scan", "unrolled"],
    },
    "dynet": {
        "layers": ["vanilla builder", "composed"],
        "by-hand": ["op by op", "autobatched"],
        "mlstm": ["composed"],
        "tree": ["op by op", "autobatched"],
        "sample": ["composed"],
    },
}
_UNBATCHED = {
    "tape": ["fused, table", "fused, compiled"],
    "jax": ["scan"],
    "dynet": ["vanilla builder", "compact builder", "hoisted"],
}


def ways(contender: str, w: Workload) -> list[str]:
    if contender == "dynet" and w.cell == "gru":  # its GRUBuilder resets before the matrix
        return ["composed"]
    if w.kind == "layers" and w.B == 1 and contender in _UNBATCHED:
        return _UNBATCHED[contender]
    found = _WAYS[contender][w.kind]
    if w.derivative in ("jacobian", "hvp") and contender != "tape":
        return [f"{way}, {mode}" for way in found for mode in ("forward", "reverse")]
    return found
