"""What all losses share: shapes, weights, masks and reductions."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Literal, Protocol, get_args

from tape.core import Operand, Tensor
from tape.core.watching import composite
from tape.graph import Graph
from tape.losses import domains
from tape.tracing.shapes import is_one

Reduction = Literal["none", "sum", "mean", "batchmean"]
_REDUCTIONS = get_args(Reduction)
Formula = Callable[[Graph, Tensor, Tensor], Tensor]


class Loss(Protocol):
    """How a loss is called."""

    def __call__(
        self, g: Graph, prediction: Operand, target: Operand, *, weights: Operand | None = None,
        mask: Operand | None = None, reduction: Reduction = ...,
    ) -> Tensor: ...  # fmt: skip


def loss(
    default: Reduction,
    *,
    predictions: domains.Domain | None = None,
    targets: domains.Domain | None = None,
    per_example: bool = False,
) -> Callable[[Formula], Loss]:
    """Make a loss of `formula(g, a, y)`, which gives a value for each entry and may use operators.

    `default` is its reduction. If `per_example`, an example's weighted entries add up to one term.
    """

    def decorate(formula: Formula) -> Loss:
        def whole(
            g: Graph, prediction: Operand, target: Operand, *, weights: Operand | None = None,
            mask: Operand | None = None, reduction: Reduction = default,
        ) -> Tensor:  # fmt: skip
            a, y, batch = prepare(
                g, formula.__name__, prediction, target, weights, mask, reduction, per_example
            )
            if predictions is not None:
                batch.require("prediction", a, predictions)
            if targets is not None:
                batch.require("target", y, targets)
            with g:
                entries = formula(g, a, y)
                return batch.reduce(batch.weigh(entries).sum(-1) if per_example else entries)

        whole.__signature__ = inspect.signature(whole)  # type: ignore[attr-defined]
        return composite(functools.wraps(formula)(whole))  # its name and text, not its parameters

    return decorate


class Batch:
    """The steps before and after a loss's formula.

    The prediction is (..., K). The last axis holds one example's K outputs, and every other axis
    counts examples. A loss has a term for each entry or, if `per_example`, for each example.
    """

    def __init__(
        self,
        g: Graph,
        name: str,
        prediction: Tensor,
        weights: Operand | None,
        mask: Operand | None,
        reduction: Reduction,
        per_example: bool = False,
    ) -> None:
        self.g, self.name, self.shape = g, name, prediction.shape
        self.reduction, self.per_example = reduction, per_example
        require_reduction(name, reduction)
        if per_example and self.shape[-1:] in ((), (0,)):
            raise ValueError(
                f"{name}: the prediction has shape {self.shape}, but needs a last axis of outputs"
            )
        if 0 in self.shape and reduction in ("mean", "batchmean"):
            raise ValueError(f"{name}: a prediction of shape {self.shape} is empty and has no mean")
        self.weights = None if weights is None else self._checked_weights(prediction, weights)
        self.mask = None if mask is None else self._checked_mask(prediction, mask)

    def _checked_weights(self, prediction: Tensor, given: Operand) -> Tensor:
        _, weights = self.g.operands(prediction, given)
        if weights.shape != (needed := self.shape[-1:] or (1,)):
            raise ValueError(
                f"{self.name}: the weights have shape {weights.shape}, but a prediction of shape "
                f"{self.shape} needs {needed}, one for each output. To weigh examples, use mask="
            )
        self.require("weights", weights, domains.FINITE)
        return weights if self.shape else self.g.reshape(weights, ())

    def _checked_mask(self, prediction: Tensor, given: Operand) -> Tensor:
        """The mask, in the shape of the terms."""
        g, examples = self.g, self.shape[:-1]
        _, mask = g.operands(prediction, given)
        is_for_examples = mask.shape in (examples, (*examples, 1))
        if not is_for_examples and mask.shape != self.shape:
            raise ValueError(
                f"{self.name}: the mask has shape {mask.shape}, but a prediction of shape "
                f"{self.shape} needs {examples}, one value for each example"
                + ("" if self.per_example else f", or {self.shape}, one for each entry")
            )
        if not is_for_examples and self.per_example:
            raise ValueError(
                f"{self.name}: a per-output mask {mask.shape} cannot apply, because all outputs of "
                f"an example make one term together. Pass a per-example mask of shape {examples}"
            )
        self.require("mask", mask, domains.MASK)
        mask = g.relu(mask)  # a learned mask, too, gets no gradient where it is 0
        if self.per_example or not self.shape:
            return mask if mask.shape == examples else g.reshape(mask, examples)
        if mask.shape == self.shape:
            return mask
        return g.broadcast_to(g.reshape(mask, (*examples, 1)), self.shape)

    def require(self, what: str, values: Tensor, domain: domains.Domain) -> None:
        """Raise an error if any of the values is outside the domain."""
        self.g.check_values(functools.partial(domain.check, self.name, what), values)

    def setting(
        self, prediction: Tensor, what: str, given: Operand, domain: domains.Domain
    ) -> Tensor:
        """A formula's own argument: one number, or one for each output."""
        _, values = self.g.operands(prediction, given)
        if values.shape not in ((), self.shape[-1:]):
            raise ValueError(
                f"{self.name}: the {what} has shape {values.shape}, but it must be a number, or "
                f"one for each output of a prediction of shape {self.shape}"
            )
        self.require(what, values, domain)
        return values

    def inputs(self, a: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The formula's two inputs, with 1 wherever they are masked out.

        Masking the terms alone is not enough: backward would multiply their 0 by a NaN in the
        padding. 1 is in the domain of every loss.
        """
        if a.shape != y.shape:
            raise ValueError(
                f"{self.name}: the shapes {a.shape} and {y.shape} must be equal; "
                "a loss does not broadcast, so reshape one of them"
            )
        if self.mask is None:
            return a, y
        g = self.g
        kept = g.reshape(self.mask, (*self.mask.shape, 1)) if self.per_example else self.mask
        return g.where(kept, a, 1), g.where(kept, y, 1)

    def weigh(self, entries: Tensor) -> Tensor:
        """Scale each output by its weight. A per-example loss does so before it adds them up."""
        return entries if self.weights is None else self.g.mul(entries, self.weights)

    def reduce(self, terms: Tensor) -> Tensor:
        """The loss: its terms weighed, masked and reduced."""
        g, mask = self.g, self.mask
        if not self.per_example:
            terms = self.weigh(terms)
        if mask is not None:
            terms = g.mul(g.where(mask, terms, 0), mask)
        if self.reduction == "none":
            return terms
        if self.reduction == "mean":
            if mask is None:
                return g.mean(terms) if terms.ndim else terms
            count = g.sum(mask)  # divide first: the sum may overflow
            terms = g.div(terms, g.where(count, count, 1))  # all masked: 0 / 1
        elif self.reduction == "batchmean" and not is_one(examples := math.prod(self.shape[:-1])):
            terms = g.div(terms, examples)
        return g.sum(terms) if terms.ndim else terms


def prepare(
    g: Graph,
    name: str,
    prediction: Operand,
    target: Operand,
    weights: Operand | None,
    mask: Operand | None,
    reduction: Reduction,
    per_example: bool = False,
) -> tuple[Tensor, Tensor, Batch]:
    """Check a loss's arguments. Returns prediction and target as tensors, and their batch."""
    a, y = g.operands(prediction, target)
    batch = Batch(g, name, a, weights, mask, reduction, per_example)
    return *batch.inputs(a, y), batch


def require_reduction(name: str, reduction: Reduction) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{name}: reduction must be one of {_REDUCTIONS}, not {reduction!r}")
