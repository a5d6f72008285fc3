"""A lazy graph's calls once they have run: their closure, and their entries for a look inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tape.core import Entry, Tensor, arrays
from tape.graph import Graph
from tape.kernels import Array
from tape.machine.batch import Batch
from tape.transforms.recipes import PRODUCT, Book

Closure = Callable[[dict[int, Array]], None]


class Run:
    """The closure of a batch. `results` are its tensors that someone holds, by slot."""

    def __init__(
        self, batch: Batch, book: Book, sources: dict[int, Tensor],
        results: dict[int, Any], names: dict[int, str],
    ) -> None:  # fmt: skip
        self._batch, self._book, self._results, self._names = batch, book, results, names
        self._sources, self._backward = sources, _closure(batch, sources)
        self._wanted = {slot: y for slot, y in results.items() if y.requires_grad}
        self.outputs = list(self._wanted.values())
        self._entries: list[Entry] | None = None
        self._has_run = False

    def __call__(self, *_: Array) -> None:
        frozen = {slot: y for slot, y in self._wanted.items() if not y.requires_grad}
        if self._batch.marked("user", frozen):
            raise RuntimeError(
                "backward: a result of a lazy graph got requires_grad=False after an op had used "
                "it; use g.stop_gradient"
            )
        self._backward({slot: y.grad for slot, y in self._wanted.items() if y.has_grad})
        self._has_run = True
        self._copy_gradients(self._wanted)

    def _copy_gradients(self, results: dict[int, Tensor]) -> None:
        reached = self._batch.marked("reached", results)
        for y, grad in zip(reached.values(), self._batch.views("grad", reached), strict=True):
            y.grad = grad

    def entries(self, g: Graph) -> list[Entry]:
        """One for each call that has a gradient. Results that nobody held are made again."""
        if self._entries is not None:
            return self._entries
        entries, tensors, batch = [], self._sources | self._results, self._batch
        made: dict[int, Tensor] = {}
        for number, (address, first, slots) in enumerate(batch):
            recipe = self._book[address]
            own = list(range(first, first + len(recipe.forms)))
            values = batch.views("value", dict(zip(own, recipe.forms, strict=True)))
            for slot, form, value in zip(own, recipe.forms, values, strict=True):
                if slot not in tensors:
                    y = tensors[slot] = g.wrap(value.copy(), form.wanted)
                    y.name = self._names.get(slot)
                    made |= {slot: y} if form.wanted else {}
            if any(form.wanted for form in recipe.forms):
                inputs = [
                    tensors[slot] if slot >= 0 else g.wrap(arrays.floats(batch.pooled(slot, *form)))
                    for slot, form in zip(slots, recipe.inputs, strict=True)
                ]
                inputs = [inputs[at] for at in np.argsort(recipe.places, kind="stable")]
                sources = {slot: tensors[slot] for slot in slots if slot >= 0}
                results = tuple(tensors[slot] for slot in own)
                wanted = [slot if tensors[slot].requires_grad else None for slot in own]
                closure = _by_position(_closure(batch, sources, number), wanted)
                entries.append(Entry(recipe.name, tuple(inputs), results, closure))
        if self._has_run:
            self._copy_gradients(made)
        self._wanted |= made
        self.outputs += made.values()
        self._entries = entries
        return entries


def _by_position(closure: Closure, slots: list[int | None]) -> Callable[..., None]:
    def backward(*dys: Array) -> None:
        closure({slot: dy for slot, dy in zip(slots, dys, strict=True) if slot is not None})

    return backward


def _closure(batch: Batch, sources: dict[int, Tensor], only: int | None = None) -> Closure:
    """Of all the calls or `only` one. It takes the gradients of some results, by slot."""
    forms = {x: (x.shape, x.dtype) for x in sources.values()}

    def gradient(slot: int) -> Array:
        x = sources[slot]  # which may have been frozen since
        return x.grad_buffer() if x.requires_grad else np.zeros(x.shape, x.dtype)

    def backward(seeds: dict[int, Array]) -> None:
        if any((x.shape, x.dtype) != form for x, form in forms.items()):
            raise RuntimeError("backward: a tensor changed shape or dtype after it was used")
        for slot, kind, first, second in batch.backward(seeds, list(sources), gradient, only):
            x = sources[slot]
            if kind == PRODUCT:
                left, right = first.view(x.dtype), second.view(x.dtype)
                x.accumulate_product(left.reshape(-1, len(x)), right.reshape(-1, x.shape[1]))
            else:
                ids = first.view(np.intp)
                x.accumulate(second.view(x.dtype).reshape(len(ids), *x.shape[1:]), at=ids)

    return backward
