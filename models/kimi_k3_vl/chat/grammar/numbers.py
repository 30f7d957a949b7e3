"""Regular expressions for the numbers within bounds, built digit by digit."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction

from kimi_k3_vl.chat.grammar.budget import SchemaError
from kimi_k3_vl.chat.grammar.cases import Case
from kimi_k3_vl.chat.grammar.rules import EMPTY, Rules

MAX_DIGITS = 40  # This many may precede the point, unless the bounds demand more.
MAX_DECIMALS = 20  # This many may follow the point, unless the bounds are tiny.
MAX_MODULUS = 400  # Each digit needs a state for each remainder by a step's part coprime to ten.

_EXACT_DIGITS = 15  # A double holds any decimal of this many digits, so a multiple stays one.
_LARGEST = sys.float_info.max
_MAX_EXPONENT = 307

Bound = tuple[float, bool]  # This is a limit, and whether it is exclusive.


class Range:
    """What a case's keywords say of a number."""

    def __init__(self, case: Case) -> None:
        keywords = [schema.keywords for schema in case]
        lows = [b for k in keywords for b in _bounds(k.minimum, k.exclusive_minimum, 1)]
        highs = [b for k in keywords for b in _bounds(k.maximum, k.exclusive_maximum, -1)]
        # The upper bound is kept negated, so that the larger of two bounds is always the tighter.
        self.low, self.negated_high = (max([(-_LARGEST, False), *bs]) for bs in (lows, highs))
        self.steps = frozenset(_decimal(k.multiple_of) for k in keywords if k.multiple_of)

    def __contains__(self, value: float) -> bool:
        within = (value, False) >= self.low and (-value, False) >= self.negated_high
        return within and all(_decimal(value) % step == 0 for step in self.steps)


class Numbers:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._intervals: dict[tuple[Bound, Bound, frozenset[Fraction], bool], list[str]] = {}
        self._suffixes: dict[tuple[int, ...], str | None] = {}

    def within(self, allowed: Range, integer: bool, holes: Iterable[float]) -> Iterator[str]:
        """Terminals that together match the allowed numbers, but for the holes."""
        holes = sorted(hole for hole in holes if hole in allowed)
        lows = [allowed.low, *((hole, True) for hole in holes)]
        highs = [*((-hole, True) for hole in holes), allowed.negated_high]
        for low, high in zip(lows, highs, strict=True):
            if (key := (low, high, allowed.steps, integer)) not in self._intervals:
                options = list(self._interval(*key))
                self._intervals[key] = [self._rules.terminal(*options)] if options else []
            yield from self._intervals[key]

    def _interval(
        self, lower: Bound, upper: Bound, steps: frozenset[Fraction], integer: bool
    ) -> Iterator[str]:
        """Counts in units of the last decimal place, so that all arithmetic is on integers."""
        if max(lower[0], upper[0]) >= _LARGEST:
            return
        low, high = _least(*lower, integer), -_least(*upper, integer)
        step = Fraction(integer)
        for other in steps:
            self._rules.budget.spend()
            numerator = math.lcm(step.numerator or 1, other.numerator)
            denominator = math.gcd(step.denominator if step else 0, other.denominator)
            step = Fraction(numerator, denominator)
        if step.numerator // math.gcd(step.numerator, 10**30) > MAX_MODULUS:
            raise SchemaError(
                f"multipleOf, without its factors 2 and 5, is past the limit of {MAX_MODULUS}"
            )
        if step:
            scale = next(n for n in range(400) if 10**n % step.denominator == 0)
        else:
            scale = MAX_DECIMALS + max(0, -_exponent(max(abs(low), abs(high))))
        unit, width = 10**scale, _EXACT_DIGITS - scale if steps else MAX_DIGITS
        for sign, least, most in (("", low, high), ('"-" ', -high, -low)):
            first, last = max(math.ceil(least * unit), bool(sign)), math.floor(most * unit)
            for option in self._unsigned(first, last, scale, int(step * unit) or 1, width):
                yield sign + option
            if not step and most > 0:
                yield from (sign + option for option in self._scientific(least, most))

    def _scientific(self, low: Fraction, high: Fraction) -> Iterator[str]:
        """The notation is allowed in each decade that lies wholly within the bounds."""
        first = max(_exponent(low) + 1, -_MAX_EXPONENT) if low > 0 else -_MAX_EXPONENT
        last = min(_exponent(high) - 1, _MAX_EXPONENT)
        mantissa = rf"[1-9](\.[0-9]{{1,{MAX_DECIMALS}}})?[eE]"
        for sign, least, most in ((r"\+?", max(first, 0), last), ("-", max(-last, 1), -first)):
            for option in self._unsigned(least, most, 0, 1, MAX_DIGITS):
                yield f"/{mantissa}{sign}0?/ {option}"

    def _unsigned(self, low: int, high: int, scale: int, step: int, width: int) -> Iterator[str]:
        """An expression for each count of digits before the point, without leading zeros."""
        shortest, longest = (len(str(max(value, 0) // 10**scale)) for value in (low, high))
        for count in range(shortest, min(longest, max(width, shortest + 1)) + 1):
            end = 10 ** (count + scale)
            first = max(low, end // 10 if count > 1 else 0)
            if option := self._digits(count + scale, first, min(high, end - 1), 0, scale, step):
                yield option

    def _digits(
        self, count: int, low: int, high: int, remainder: int, scale: int, step: int
    ) -> str | None:
        """The last `count` digits, whose value is in [low, high] and completes a multiple.

        The last `scale` are decimals, of which trailing zeros may be left out.
        """
        if low + (-remainder - low) % step > high:
            return None
        if count == 0:
            return EMPTY
        if (key := (count, low, high, remainder, scale, step)) in self._suffixes:
            return self._suffixes[key]
        self._rules.budget.spend()
        unit = 10 ** (count - 1)
        if step == 1 and high - low + 1 == 10 * unit and count > scale:
            decimals = rf"(\.[0-9]{{1,{scale}}})?" if scale else ""
            options = [f"/[0-9]{{{count - scale}}}{decimals}/"]
        elif step == 1 and high - low + 1 == 10 * unit and count < scale:
            options = [f"/[0-9]{{0,{count}}}/"]
        else:
            digits = defaultdict[str, str](str)
            for digit in range(low // unit, high // unit + 1):
                start = digit * unit
                bounds = max(low - start, 0), min(high - start, unit - 1)
                if rest := self._digits(
                    count - 1, *bounds, (remainder + start) % step, scale, step
                ):
                    digits[rest] += str(digit)
            point = r"\." if count == scale else ""
            options = [f"/{point}[{allowed}]/ {rest}" for rest, allowed in digits.items()]
            options += [EMPTY] if count <= scale and low == remainder == 0 else []
        self._suffixes[key] = self._rules.terminal(*options)
        return self._suffixes[key]


def _bounds(inclusive: float | None, exclusive: float | bool | None, sign: int) -> Iterator[Bound]:
    """In draft 4, the exclusive keyword is a flag on the other."""
    if inclusive is not None:
        yield sign * inclusive, exclusive is True
    if exclusive is not None and not isinstance(exclusive, bool):
        yield sign * exclusive, True


def _least(bound: float, exclusive: bool, integer: bool) -> Fraction:
    """The least number that meets a lower bound, whether it is read exactly or as a double."""
    if integer:
        exact = max(_decimal(bound), Fraction(bound))
        return Fraction(math.floor(exact) + 1 if exclusive else math.ceil(exact))
    double = float(bound)
    if double < bound or (exclusive and double == bound):
        double = math.nextafter(double, math.inf)
    return max(_decimal(double), Fraction(double)) if abs(double) >= 2**53 else _decimal(double)


def _decimal(value: float) -> Fraction:
    """The number as the client wrote it, and not the nearest double."""
    return Fraction(repr(value))


def _exponent(value: Fraction) -> int:
    """The power of ten of its first digit. Every number here has a finite decimal expansion."""
    places = value.denominator.bit_length()
    return Decimal(int(value * 10**places)).adjusted() - places if value else 0
