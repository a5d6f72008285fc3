"""The values that losses accept.

A prediction may always be NaN: a run that diverges should show a loss of NaN, as it would with any
other op, and not an error about domains.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tape.kernels import Array


class Domain(NamedTuple):
    """A set of values: in words, and as a test of each entry."""

    words: str
    holds: Callable[[Array], Array]
    advice: str = ""

    def check(self, loss: str, what: str, values: Array) -> None:
        """Raise an error that shows the first value outside the set."""
        inside = self.holds(values)
        if not inside.all():
            raise ValueError(
                f"{loss}: the {what} must be {self.words}, but found {values[~inside][0]!s}"
                + (self.advice and f". {self.advice}")
            )


FINITE = Domain("finite", np.isfinite)
POSITIVE = Domain("finite and above 0", lambda x: (x > 0) & (x < np.inf))
MASK = Domain("boolean, or finite and non-negative", lambda m: (m >= 0) & (m < np.inf))

# Targets
NON_ZERO = Domain("non-zero", lambda y: np.abs(y) > 0, "Mask such entries out, or use mae")
NON_NEGATIVE = Domain("non-negative", lambda y: y >= 0)
ABOVE_MINUS_ONE = Domain("above -1", lambda y: y > -1)
ZERO_TO_ONE = Domain("between 0 and 1", lambda y: (y >= 0) & (y <= 1))
SIGNS = Domain("-1 or +1", lambda y: np.abs(y) == 1, "For labels of 0 and 1, pass 2 * y - 1")

# Predictions
PREDICTED_ABOVE_MINUS_ONE = Domain(
    "above -1", lambda a: ~(a <= -1), "End the model with g.softplus or g.exp"
)
PREDICTED_NON_NEGATIVE = Domain(
    "non-negative", lambda a: ~(a < 0), "If it is a logarithm, pass g.exp of it"
)
_ROUNDING = 1e-4  # a sum of probabilities may come out a little above 1
PREDICTED_PROBABILITY = Domain(
    "probabilities, between 0 and 1",
    lambda a: ~((a < -_ROUNDING) | (a > 1 + _ROUNDING)),
    "For logits, pass from_logits=True",
)
