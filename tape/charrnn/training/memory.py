"""Refusing, before anything is built, a run that memory cannot hold."""

import contextlib
import math
import mmap
import os
from dataclasses import replace
from pathlib import Path

from tape.charrnn.network import CELLS
from tape.charrnn.settings import Settings

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_COPIES = 10  # of the weights: latest, best, gradient, packed and two moments, and again in a save
_BYTES_PER_OP = 1000  # of Python objects, while a cell's ops are recorded
_OVERHEAD = 150e6  # bytes for loading the kernels, and for a validation's window
_RESERVED = 150e6  # addresses that threads and BLAS take without using memory


def training_bytes(settings: Settings, vocabulary: int, labels: int = 0) -> int:
    """About how much memory training takes, the text and Python aside."""
    s, cell = settings, CELLS[settings.cell]
    per_character = s.layers * s.hidden * (cell.kept + 2) + 2 * s.embedding + 4 * vocabulary + 16
    weights = s.shape(vocabulary, labels).weight_count()
    floats = _COPIES * weights
    if s.optimizer == "soap":  # the moves; axes and covariances, also in a save; one float64 QR
        floats += 3 * weights + 8 * max(s.hidden, s.embedding) ** 2
        floats += 8 * (s.layers * s.hidden**2 + s.embedding**2)
    floats += s.batch_size * s.seq_length * per_character
    return 4 * floats + (0 if cell.fused else _BYTES_PER_OP * cell.kept * s.layers * s.seq_length)


def available_bytes() -> float:
    """What this process has left of the machine's memory, its container's, and its addresses."""
    limits, mapped, resident = [math.inf], 0, 0
    with contextlib.suppress(OSError):  # only Linux says
        pages = Path("/proc/self/statm").read_text().split()
        mapped, resident = (int(count) * mmap.PAGESIZE for count in pages[:2])
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no limit is spelled "max"
            limits.append(int(Path(path).read_text()))
    left = min(limit for limit in limits if limit > 0) - resident
    with contextlib.suppress(ImportError):
        import resource

        if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
            left = min(left, addresses - mapped - _RESERVED)
    return max(left, 0)


def require_memory(settings: Settings, vocabulary: int, labels: int, ranks: int) -> None:
    """For one rank's share of each batch."""
    if settings.batch_size < ranks:
        raise ValueError(f"--batch-size {settings.batch_size} cannot be shared among {ranks} ranks")
    share = replace(settings, batch_size=-(-settings.batch_size // ranks))
    needed, available = training_bytes(share, vocabulary, labels) + _OVERHEAD, available_bytes()
    if needed > available:
        raise MemoryError(
            f"these settings and {vocabulary:,} kinds of character need about {needed / 1e9:,.2f} "
            f"GB of memory, and there are {available / 1e9:,.2f} GB left; "
            "lower --hidden, --layers, --batch-size or --seq-length"
        )
