"""All that lazy graphs remember: the recipes of calls, and the plans of whole logs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from tape import trees
from tape.callers import is_built_in
from tape.lazy.pending import SharedSpec
from tape.lazy.plans import History
from tape.lazy.recipes import NUMBERS, Recipe, Unsupported, is_numbers
from tape.machine import Plan
from tape.recorder.symbolic_graph import SymbolicGraph
from tape.recorder.variants import Variants

_MOST = 20_000  # specs, inputs and outputs that are remembered
_MOST_VARIANTS = 256  # values of its numbers for which one call is recorded

# Which of a call's numbers a recipe is for: none, as with ids; a rate, say; or an axis too.
_FIXED: list[set[type]] = [set(), {float, np.float32, np.float64}, NUMBERS | {list}]


class Cache:
    """There is one for the graphs that record, and one for those that do not."""

    def __init__(self, recording: bool) -> None:
        self.recording, self.weight = recording, 0
        self.recipes: dict[int, Recipe] = {}  # by address
        self.ready: dict[Hashable, tuple[Recipe, list[bytes]]] = {}  # for calls without arrays
        self._calls: dict[Hashable, dict[str, Variants[Recipe]]] = {}  # then by the fixed numbers
        self._specs: dict[Hashable, SharedSpec] = {}
        self._users_ops: set[object] = set()
        self.history = History()

    @staticmethod
    def current(recording: bool) -> Cache:
        """A full one is put aside, and lasts as long as the graphs that use it."""
        if _caches[recording].weight > _MOST:
            _caches[recording] = Cache(recording)
        return _caches[recording]

    def spec(self, *facts: Hashable) -> SharedSpec:
        if (found := self._specs.get(facts)) is None:
            found, self.weight = self._specs.setdefault(facts, SharedSpec(*facts)), self.weight + 1
        return found

    def plan_at(self, address: int) -> Plan:
        return self.recipes[address].routine.plan

    def recipe(
        self, key: tuple[Any, ...], args: object, kwargs: object,
        spec_of: Callable[[object], SharedSpec | None], recorder: type[SymbolicGraph],
    ) -> Recipe:  # fmt: skip
        """For a call, or else it raises why not.

        `key` holds the op and the mode, and then describes the arguments but for their numbers.
        """
        function, family = key[0], self._calls.get(key) or self._calls.setdefault(key, {})
        is_ours, general = is_built_in(function), family.get("[]")
        if not is_ours and function not in self._users_ops:  # it may close over much, and soon die
            self._users_ops.add(function)
            self.weight += _MOST // 100
        if general and general.kept:
            found = general.kept[0] if is_ours else general.current()
            if found:
                return found
        leaves, refusal = trees.flatten((args, kwargs), is_numbers)[0], None

        def record(fixed: set[type]) -> Recipe:
            g = recorder(self.recording, key[1])
            specs = {id(x): spec for x in leaves if (spec := spec_of(x))}
            self.weight += 1
            recipe = Recipe(g, function, (args, kwargs), specs, fixed, self.spec)
            numbers = [x for x in leaves if type(x) in fixed]
            recipe.settings = repr([x for x in (*key[1:], numbers) if type(x) is not SharedSpec])
            self.recipes[recipe.address] = recipe
            self.weight += len(recipe.inputs) + len(recipe.results)
            return recipe

        tried = set()
        for fixed in _FIXED:
            fixed = fixed if is_ours else fixed | {list}  # a user's op may ask whether it is one
            numbers = repr([x for x in leaves if type(x) in fixed])
            if numbers in tried or (numbers not in family and len(family) > _MOST_VARIANTS):
                continue
            tried.add(numbers)
            variants = family.get(numbers) or family.setdefault(numbers, Variants())
            if not (is_ours and variants.refusal):  # which is for good, as our ops do not change
                found = variants.current() or variants.renew(partial(record, fixed))
                if found:
                    return found
            refusal = variants.refusal
        raise Unsupported(refusal if numbers in tried else None)


_caches = [Cache(False), Cache(True)]
