"""Each share of each gradient, found without using up the real backward pass."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tape.core import Entry, Tape, Tensor, arrays, gradients, long_sums, replay, validation
from tape.kernels import Array
from tape.viewing.debugging import bare_closure
from tape.viewing.labels import largest_finite, printable
from tape.viewing.page.calls import OpCall
from tape.viewing.page.exact import ExactShares
from tape.viewing.page.pictures import Pictures
from tape.viewing.part import Part
from tape.viewing.restoring import restoring

# A drawn entry, counted from the first; "start"; or all the "later" or "earlier" ones together.
Source = int | str


class Share(NamedTuple):
    """What a source adds to a gradient, and the sum so far. Each is a picture, if known."""

    source: Source
    added: int | None = None
    total: int | None = None


class _CannotRepeat(Exception):
    """Running the closures now would not show the tape's own backward pass."""


class DryRun:
    """The backward pass, as far as it concerns the tensors in `part`."""

    def __init__(self, tape: Tape, part: Part, labels: dict[Tensor, str], pictures: Pictures):
        self._tape, self._part, self._labels, self._pictures = tape, part, labels, pictures
        self._drawn = {x for x in part.kinds if x.requires_grad}
        self._rounded_off: dict[Tensor, Array] = {}  # from each sum so far
        self.output: Tensor | None = None  # None if there is no backward pass to show
        self.shares: dict[Tensor, list[Share]] = defaultdict(list)  # in the order of their coming
        self.exact = ExactShares(part)  # which counts only if it has `replayed`
        self.ran: set[Source] = set()  # the sources that a gradient reaches
        self.gradients: dict[Tensor, Array] = {}  # as they end
        self.replayed = False  # if not, those are what the tensors hold now

    @gradients.exclusive
    def run(self, output: Tensor | None, grad: ArrayLike | None, has_moved: bool) -> list[str]:
        """Find the shares, or as much of them as can be known. Returns notes for the reader."""
        output, seed, notes = _start(self._tape, output, grad)
        held = self._gradients_now()
        try:
            if has_moved:
                raise _CannotRepeat("the weights have changed since the forward pass")
            self._replay(output, seed, held if self._tape.finished else {})
        except _CannotRepeat as reason:
            self.shares.clear()
            self.ran.clear()
            if not self._tape.finished:
                return [f"Only the forward pass is shown: {reason}."]
            self._trace(output, held)
            return [
                f"Partial sums are not shown: {reason}. Each gradient appears as it is now. "
                "Draw the graph before backward to see every step."
            ]
        if held and not self._tape.finished:
            notes += ["Gradients start from zero here. What the leaves hold already is left out."]
        return notes

    def _gradients_now(self) -> dict[Tensor, Array]:
        return {x: x.grad for x in self._part.kinds if x in self._drawn and x.has_grad}

    def _reached(self) -> Iterator[tuple[Source, Entry]]:
        """The entries, last to first, that have a gradient when their turn comes."""
        first, entries = min(self._part.entries), list(self._tape)
        for count, entry in enumerate(long_sums.last_to_first(entries), 1):
            position = len(entries) - count
            if any(y.has_grad for y in entry.outputs):
                outside = "earlier" if position < first else "later"
                source = position - first if position in self._part.entries else outside
                self.ran.add(source)
                yield source, entry

    def _replay(self, output: Tensor, seed: Array, held: dict[Tensor, Array]) -> None:
        """Run every closure. Each gradient in `held`, from the real pass, must turn up."""
        unseen = {x: dx for x, dx in held.items() if x is not output}
        with restoring(self._tape) as snapshot:
            output.accumulate(seed)
            self._note("start", {output: seed})
            for source, reached in groupby(self._reached(), key=lambda pair: pair[0]):
                added: dict[Tensor, Array] = {}
                for _, entry in reached:
                    for x, dx in self._run_closure(entry).items():
                        added[x] = added.get(x, 0) + dx
                        if x in unseen and _agree(unseen[x], x.grad):
                            del unseen[x]
                self._note(source, added)
            if self._tape.finished and snapshot.changed_arrays():
                raise _CannotRepeat("a backward function changes the arrays that it saved")
            if unseen:
                raise _CannotRepeat(
                    f"the gradient of {self._labels[next(iter(unseen))]} is not what this tape "
                    "gives now (it holds another pass too, or it or a value was changed)"
                )
            self.output, self.gradients, self.replayed = output, self._gradients_now(), True

    def _run_closure(self, entry: Entry) -> dict[Tensor, Array]:
        """Returns what it adds to the gradient of each input that is drawn."""
        inputs = self._inputs(entry)
        before = {x: x.grad.copy() for x in inputs if x.has_grad}
        # A tiny share is lost in the difference of two sums, so our closures add to zeros. A user's
        # may wrongly assign, and must meet the gradient that it would meet in the real pass.
        apart = OpCall(entry).is_built_in
        for x in before if apart else ():
            gradients.forget(x)
        try:
            replay(entry.outputs, bare_closure(entry))
        except Exception as error:
            name, problem = printable(entry.name), type(error).__name__
            raise _CannotRepeat(f"the backward of {name} raised {problem}") from None
        added = {x: x.grad.astype(np.float64) for x in inputs if x in before or x.has_grad}
        for x, old in before.items():
            if apart:  # a long sum must not drift, as that of the real pass does not
                x.grad = exact = old + added[x] + self._rounded_off.get(x, 0)
                self._rounded_off[x] = np.where(np.isfinite(x.grad), exact - x.grad, 0)
            else:
                added[x] -= old
        return added

    def _inputs(self, entry: Entry) -> list[Tensor]:
        return [x for x in dict.fromkeys(entry.inputs) if x in self._drawn]

    def _note(self, source: Source, added: dict[Tensor, Array]) -> None:
        for x, dx in added.items():
            self.exact.add(x, dx)
            share = self._pictures.add(dx)
            total = self._pictures.add(x.grad) if self.shares[x] else share
            self.shares[x].append(Share(source, share, total))

    def _trace(self, output: Tensor, held: dict[Tensor, Array]) -> None:
        """Where the shares came from, and the gradients that the tensors hold. No closure runs."""
        self.output, self.gradients = output, held
        self.shares[output].append(Share("start"))
        for source, x in dict.fromkeys((s, x) for s, e in self._reached() for x in self._inputs(e)):
            self.shares[x].append(Share(source))
        for x, shares in self.shares.items():
            if x in held:
                shares[-1] = shares[-1]._replace(total=self._pictures.add(held[x]))


def _start(
    tape: Tape, output: Tensor | None, grad: ArrayLike | None
) -> tuple[Tensor, Array, list[str]]:
    """The output, its gradient, and a note if we had to choose them."""
    results = [y for entry in tape for y in entry.outputs]
    if output is not None and not any(y is output for y in results):
        raise ValueError("to_html: the output must be a result that this graph recorded")
    reached = [y for y in results if y.has_grad]
    if tape.finished and reached:  # gradients flow only to earlier entries
        if (output is not None and output is not reached[-1]) or grad is not None:
            raise ValueError(
                "to_html: this graph has run backward, and the page shows that pass; "
                "leave out `output` and `grad`"
            )
        return reached[-1], reached[-1].grad.copy(), []
    notes = []
    if output is None:
        try:
            output = validation.unused_scalar(tape)
        except ValueError:
            output = results[-1]
            notes.append("Backward starts from the last result. Pass output= to choose another.")
    if grad is not None:
        return output, arrays.gradient_for(grad, output.shape, "to_html"), notes
    if output.size != 1:
        notes.append("The output is no scalar, so the gradients are those of its sum.")
    return output, np.ones(output.shape, output.dtype), notes


def _agree(real: Array, found: Array) -> bool:
    """Equal but for rounding, which depends on when pending products are added."""
    if real.tobytes() == found.tobytes():  # which is much quicker to see
        return True
    return np.allclose(real, found, rtol=0, atol=1e-4 * largest_finite(real), equal_nan=True)
