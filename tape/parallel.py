"""Data-parallel training over MPI: each rank takes part of a batch, and all take the same step."""

from __future__ import annotations

import copy
import os
import sys
import time
import traceback
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, SupportsFloat, TypeVar

import numpy as np

from tape.core import gradients, lending
from tape.kernels import Array, workspace
from tape.ops import checks
from tape.optim import settings
from tape.optim.parameters import (
    Named,
    Params,
    collect,
    has_gradient,
    require_floats,
    require_writable,
)
from tape.sparse import SparseTensor

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__all__ = ["Group", "launched"]

T = TypeVar("T")
Layout = tuple[str, str, list[str]]  # of some tensors: their size in words, traits and names


def launched() -> bool:
    """Whether this process is one of several that `mpiexec` started. It does not load MPI."""
    if any(map(_above_one, ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"])):
        return True
    return _above_one("SLURM_STEP_NUM_TASKS") and "PMIX_RANK" in os.environ


def _above_one(variable: str) -> bool:
    count = os.environ.get(variable, "")
    return count.isdecimal() and int(count) > 1


class Group:
    """The ranks of an mpi4py communicator, by default all those of the job.

    Every rank must make the same calls in the same order (but for `portion`), or each gets an
    error. In a `with` block, an error on one rank ends the whole job, so that none waits for ever.
    """

    def __init__(self, comm: Intracomm | None = None) -> None:
        self.comm = _world() if comm is None else comm
        self.rank: int = self.comm.Get_rank()
        self.size: int = self.comm.Get_size()

    def __repr__(self) -> str:
        return f"Group(rank {self.rank} of {self.size})"

    def __enter__(self) -> Group:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.size == 1:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            try:
                self._exchange("the end of the `with` block", None)
                return
            except BaseException as failure:
                error = failure
        self._abort(error)

    def _abort(self, error: BaseException) -> None:
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        try:
            if not isinstance(error, SystemExit):
                report = "".join(traceback.format_exception(error))
                sys.stderr.write(f"rank {self.rank} of {self.size} failed:\n{report}")
            elif isinstance(error.code, int):
                status = error.code
            else:
                sys.stderr.write(f"{error.code}\n")
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.2)  # the launcher drops any output that it has not yet passed on
        finally:
            self.comm.Abort(status)

    def portion(self, count: int) -> slice:
        """This rank's part of `count` examples. The parts differ in size by one at most."""
        each, extra = divmod(settings.count("portion", "count", count), self.size)
        start = self.rank * each + min(self.rank, extra)
        return slice(start, start + each + (self.rank < extra))

    def share(self, value: T) -> T:
        """Rank 0's value, which may be anything that pickles, on every rank."""
        self._exchange("share", None)
        shared: T = self._for_any_size().bcast(value, root=0)
        return shared if self.rank else copy.deepcopy(shared)  # rank 0 is handed its own arrays

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks, on every rank."""
        self._exchange("gather", None)
        return list(self._for_any_size().allgather(value))

    def _for_any_size(self) -> Intracomm:
        """The communicator, for pickles that may exceed the 2 GiB of one message."""
        from mpi4py.util import pkl5

        return pkl5.Intracomm(self.comm)

    def mean(self, value: SupportsFloat, weight: float = 1.0) -> float:
        """The weighted mean of a number, such as the loss, over the ranks."""
        mine = float(value), checks.setting("mean", "weight", weight, low=0)
        values, weights = zip(*self._exchange("mean", mine), strict=True)
        return sum(
            x * part for x, part in zip(values, _parts("mean", weights), strict=True) if part
        )

    def broadcast(self, params: Params) -> None:
        """Give every rank the values of rank 0's parameters."""
        tensors = collect("broadcast", params)
        for tensor in tensors:
            require_writable("broadcast", tensor)
        _require_alike("broadcast", self._exchange("broadcast", _layout("broadcast", tensors)))
        lending.mark_changed(tensors)
        for tensor in tensors:
            values = np.array(tensor.data, order="C")
            self.comm.Bcast(values.reshape(-1), root=0)
            tensor.data = np.asanyarray(tensor.data)
            tensor.data[...] = values

    def average_gradients(self, params: Params, weight: float = 1.0) -> None:
        """Replace each gradient by its weighted mean over the ranks.

        If the loss is a mean, `weight` is the count that it is a mean over on this rank. A rank
        that did not reach a tensor counts as zeros; a tensor that no rank reached stays so.
        """
        caller = "average_gradients"
        tensors, weight = collect(caller, params), checks.setting(caller, "weight", weight, low=0)
        layout = _layout(caller, tensors)
        with gradients.lock:
            reached = [weight > 0 and has_gradient(tensor) for tensor in tensors]
            rows = {
                i: tensor.nonzero_rows()
                for i, tensor in enumerate(tensors)
                if reached[i] and isinstance(tensor, SparseTensor) and self.size > 1
            }
            notes = self._exchange(caller, (layout, weight, reached, rows))
            layouts, weights, all_reached, all_rows = zip(*notes, strict=True)
            _require_alike(caller, layouts)
            parts = _parts(caller, weights)
            if self.size == 1:
                return
            dense = []
            for i, tensor in enumerate(tensors):
                if not reached[i] or i in rows:
                    tensor.zero_grad()
                if isinstance(tensor, SparseTensor):
                    for part, theirs in zip(parts, all_rows, strict=True):
                        if i in theirs:
                            tensor.add_rows(theirs[i][0], part * theirs[i][1])
                elif any(flags[i] for flags in all_reached):
                    dense.append(tensor.grad_buffer().reshape(-1))
            if dense:
                self._add_up(dense, parts[self.rank])

    def _add_up(self, grads: list[Array], part: float) -> None:
        """Replace flat arrays by the sum over the ranks of `part` times them, in one all-reduce."""
        size, dtype = sum(grad.size for grad in grads), np.result_type(*{x.dtype for x in grads})
        sent, received = workspace.empty((2, size), dtype)
        np.concatenate(grads, out=sent)
        sent *= part
        self.comm.Allreduce(sent, received)
        for grad in grads:
            grad[...], received = received[: grad.size], received[grad.size :]

    def _exchange(self, call: str, value: T) -> list[T]:
        """Every rank's value. Each call starts here, so ranks that are out of step find out."""
        calls, values = zip(*self.comm.allgather((call, value)), strict=True)
        for rank, theirs in enumerate(calls):
            if theirs != call:
                raise RuntimeError(
                    f"the ranks are out of step: rank {self.rank} is at {call}, and rank {rank} "
                    f"at {theirs}. Every rank must make the same calls in the same order"
                )
        return list(values)


def _world() -> Intracomm:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second is mpi4py without an MPI library
        raise ImportError(
            "training on several ranks needs mpi4py and an MPI library: pip install mpi4py mpich"
        ) from error
    if MPI.COMM_WORLD.Get_size() == 1 and launched():
        raise RuntimeError(
            "several ranks were started, but each is alone: mpiexec and mpi4py use different "
            "MPI libraries. Run the mpiexec of the library that mpi4py loads"
        )
    if MPI.COMM_WORLD.Get_size() == 1 and _above_one("SLURM_STEP_NUM_TASKS"):
        raise RuntimeError(
            "srun started several tasks without MPI, so each would be rank 0 and overwrite the "
            "others' files. To train one model, use srun --mpi=pmix or --mpi=pmi2; for separate "
            "runs, use Group(MPI.COMM_SELF)"
        )
    return MPI.COMM_WORLD


def _layout(caller: str, tensors: Named) -> Layout:
    for tensor in tensors:
        require_floats(caller, tensor)
    size = f"{sum(t.size for t in tensors):,} numbers in {len(tensors)} tensors"
    traits = [
        (t.shape, t.dtype.char, t.requires_grad, isinstance(t, SparseTensor)) for t in tensors
    ]
    return size, repr(traits), list(tensors.values())


def _require_alike(caller: str, layouts: Sequence[Layout]) -> None:
    size, traits, names = layouts[0]
    for rank, (their_size, their_traits, their_names) in enumerate(layouts):
        if their_names != names and sorted(their_names) == sorted(names):
            raise ValueError(
                f"{caller}: ranks 0 and {rank} have their parameters in different orders. Declare "
                "them in one order, or pass `model.named_parameters()`, which is read by name"
            )
        if their_traits != traits:
            raise ValueError(
                f"{caller}: the parameters of ranks 0 and {rank} differ in shape, dtype, or being "
                f"frozen or sparse: {size}, against {their_size}"
            )


def _parts(caller: str, weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    if not total:
        raise ValueError(f"{caller}: the weight is 0 on every rank, so there is nothing to average")
    return [weight / total for weight in weights]
