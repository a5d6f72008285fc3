"""Sizes as polynomials with whole coefficients, so that equal sizes mostly look equal.

A variable is a number, which says where it is in a list of `Variable`s. It is the size of a dynamic
axis, or a quotient, minimum or maximum that is no polynomial itself.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Term = tuple[int, ...]  # a product of variables, the latest first
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // max(b, 1),  # a divisor that is not positive breaks a condition
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Term, int], ...]  # with their coefficients, the highest first

    @staticmethod
    def of(terms: Iterable[tuple[Term, int]]) -> "Polynomial":
        sums = Counter[Term]()
        for term, factor in terms:
            sums[tuple(sorted(term, reverse=True))] += factor
        kept = [(term, factor) for term, factor in sums.items() if factor]
        return Polynomial(tuple(sorted(kept, key=lambda x: (len(x[0]), x[0]), reverse=True)))

    @staticmethod
    def number(n: int) -> "Polynomial":
        return Polynomial((((), n),) if n else ())

    @property
    def constant(self) -> int:
        return dict(self.terms).get((), 0)

    @property
    def is_constant(self) -> bool:
        return not (self.terms and self.terms[0][0])

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        other = Polynomial.number(other) if isinstance(other, int) else other
        return Polynomial.of(self.terms + other.terms)

    def __neg__(self) -> "Polynomial":
        return Polynomial(tuple((term, -factor) for term, factor in self.terms))

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of((a + b, m * n) for a, m in self.terms for b, n in other.terms)

    def __divmod__(self, divisor: "Polynomial") -> tuple["Polynomial", "Polynomial"]:
        """Long division: some q and r, with self = q·divisor + r."""
        (highest, by), quotient, rest = divisor.terms[0], Polynomial(()), self
        while fitting := [
            (tuple((Counter(term) - Counter(highest)).elements()), factor // by)
            for term, factor in rest.terms
            if Counter(highest) <= Counter(term) and factor // by and not (term and factor % by)
        ]:
            step = Polynomial.of(fitting[:1])
            quotient, rest = quotient + step, rest - step * divisor
        return quotient, rest

    def at(self, values: Sequence[int]) -> int:
        """Its value, given those of all variables."""
        return sum(factor * math.prod(values[i] for i in term) for term, factor in self.terms)


class Variable(NamedTuple):
    operation: str  # one of `OPERATIONS`, or else the name of an axis
    operands: tuple[Polynomial, ...]
    least: int | None  # a bound on its value, if any is known


class Variables(list[Variable]):
    def polynomial(self, variable: Variable) -> Polynomial:
        """That of one variable alone, which is added if it is new."""
        known = [one[:2] for one in self]
        if variable[:2] not in known:
            self.append(variable)
        return Polynomial(((([*known, variable[:2]].index(variable[:2]),), 1),))

    def values(self, axes: Mapping[str, int]) -> list[int]:
        """The value of each, at these sizes of the axes."""
        found: list[int] = []
        for operation, operands, _ in self:
            given = [x.at(found) for x in operands]
            found.append(OPERATIONS[operation](*given) if operands else axes[operation])
        return found

    def least(self, p: Polynomial) -> int | None:
        """A bound below p, if it plainly grows with each variable from that one's own bound on."""
        shifted = Polynomial(())
        for term, factor in p.terms:
            product = Polynomial.number(factor)
            for i in term:
                if (bound := self[i].least) is None:
                    return None
                product *= Polynomial((((i,), 1),)) + bound
            shifted += product
        grows = all(factor > 0 for term, factor in shifted.terms if term)
        return shifted.constant if grows else None

    def text(self, p: Polynomial, depth: int = 2) -> str:
        """As Python would have it, with "..." for what is nested too deeply to read."""

        def name(i: int) -> str:
            operation, operands, _ = self[i]
            if not operands or not depth:
                return "..." if operands else operation
            a, b = (self.text(x, depth - 1) for x in operands)
            if operation != "//":
                return f"{operation}({a}, {b})"
            return "({} // {})".format(*[f"({x})" if " " in x else x for x in (a, b)])

        parts = [
            ("- " if factor < 0 else "+ ")
            + " * ".join([str(abs(factor))] * (abs(factor) != 1 or not term) + [*map(name, term)])
            for term, factor in p.terms
        ]
        return " ".join(parts).removeprefix("+ ") or "0"


class Condition(NamedTuple):
    """That a polynomial stands in a relation to 0."""

    polynomial: Polynomial
    relation: str  # ">=", "==" or "!="

    def holds(self, values: Sequence[int]) -> bool:
        test = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}[self.relation]
        return bool(test(self.polynomial.at(values), 0))

    def negated(self) -> "Condition":
        if self.relation == ">=":
            return Condition(-self.polynomial - 1, ">=")
        return Condition(self.polynomial, "!=" if self.relation == "==" else "==")

    def text(self, variables: Variables) -> str:
        p, relation = self
        if p.terms[0][1] < 0:
            p, relation = -p, relation.replace(">", "<")
        left = Polynomial(tuple(x for x in p.terms if x[0] and x[1] > 0))
        return f"{variables.text(left)} {relation} {variables.text(left - p)}"
