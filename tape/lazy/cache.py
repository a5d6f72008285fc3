"""All that lazy graphs remember: the recipes of calls, and the plans of whole logs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tape import trees
from tape.callers import is_built_in
from tape.compiler.recorder import Form
from tape.compiler.variants import Variants
from tape.lazy.plans import History
from tape.lazy.recipes import NUMBERS, Recipe, Unsupported, is_numbers

_MOST = 20_000  # kinds, inputs and outputs that are remembered
_MOST_VARIANTS = 256  # values of its numbers for which one call is recorded

# Which of a call's numbers a recipe is for: none, as with ids; a rate, say; or an axis too.
_FIXED: list[set[type]] = [set(), {float, np.float32, np.float64}, NUMBERS | {list}]


class Kind:
    """A `Form`, as one object for all that are equal, which is quick to hash.

    A tensor from outside a log counts as a leaf: its gradient can wait until all calls have run.
    """

    __slots__ = ("binary", "example", "form", "unary", "wanted")

    def __init__(self, form: Form) -> None:
        self.form, self.wanted = form, form.wanted
        self.example = np.broadcast_to(np.zeros((), form.dtype), form.shape)
        # By op, and by the kind on its right: the kind of the result, and the routine's address.
        self.unary: dict[Any, tuple[Kind, int]] = {}
        self.binary: defaultdict[Any, dict[Kind, tuple[Kind, int]]] = defaultdict(dict)


class Cache:
    """There is one for the graphs that record, and one for those that do not."""

    def __init__(self, recording: bool) -> None:
        self.recording, self.weight = recording, 0
        self.recipes: dict[int, Recipe] = {}  # by address
        self.ready: dict[Any, tuple[Recipe, list[bytes]]] = {}  # for calls without arrays
        self._calls: dict[Any, dict[str, Variants[Recipe]]] = {}  # then by the fixed numbers
        self._kinds: dict[Any, Kind] = {}
        self._users_ops: set[Any] = set()
        self.history = History()

    @staticmethod
    def current(recording: bool) -> Cache:
        """A full one is put aside, and lasts as long as the graphs that use it."""
        if _caches[recording].weight > _MOST:
            _caches[recording] = Cache(recording)
        return _caches[recording]

    def kind(self, *facts: Any) -> Kind:
        if (found := self._kinds.get(facts)) is None:
            found, self.weight = self._kinds.setdefault(facts, Kind(Form(*facts))), self.weight + 1
        return found

    def plan_at(self, address: int) -> Any:
        return self.recipes[address].routine.plan

    def recipe(
        self, key: Any, function: Callable[..., Any], training: bool, args: Any, kwargs: Any,
        kind_of: Callable[[Any], Kind | None],
    ) -> Recipe:  # fmt: skip
        """For a call that `key` describes, but for its numbers. Or else it raises why not."""
        family = self._calls.get(key) or self._calls.setdefault(key, {})
        is_ours, general = is_built_in(function), family.get("[]")
        if not is_ours and function not in self._users_ops:  # it may close over much, and soon die
            self._users_ops.add(function)
            self.weight += _MOST // 100
        if (
            general
            and general.kept
            and (found := general.kept[0][1] if is_ours else general.current())
        ):
            return found
        leaves, refusal = trees.flatten((args, kwargs), is_numbers)[0], None

        def record(fixed: set[type]) -> tuple[Any, Recipe]:
            kinds = {id(x): kind for x in leaves if (kind := kind_of(x))}
            self.weight += 1
            recipe = Recipe(self, function, training, args, kwargs, kinds, fixed)
            self.recipes[recipe.address] = recipe
            self.weight += len(recipe.inputs) + len(recipe.kinds)
            return recipe.guard, recipe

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
