"""Numbers as text, with as many digits as their uncertainty supports."""

import math
from collections.abc import Iterable, Sequence

_DIGITS_OF_A_POINT = 4
_FIXED_NOTATION = range(-4, 9)  # Powers of ten of the leading digit.


def last_place(numbers: Iterable[float]) -> int:
    """The power of ten of the last digit worth showing: the second of half the numbers' range."""
    finite = _finite(numbers)
    half_width = max(finite) / 2 - min(finite) / 2
    if half_width > 0:
        return first_place(half_width) - 1
    return first_place(finite[0]) - (_DIGITS_OF_A_POINT - 1)


def rounded(numbers: Iterable[float], place: int) -> list[str]:
    """The numbers down to one place, in one notation.

    A small negative number keeps its sign, as in -0.000, since which side of zero an interval
    ends on is what a reader looks for.
    """
    numbers = [x + 0.0 for x in numbers]  # Turns -0.0 into 0.0.
    if first_place(max(map(abs, _finite(numbers)))) in _FIXED_NOTATION:
        return [f"{x:.{max(-place, 0)}f}" for x in numbers]
    return [
        f"{x:.{max(first_place(x) - place, 0)}e}" if x and math.isfinite(x) else f"{x:g}"
        for x in numbers
    ]


def interval(numbers: Sequence[float]) -> str:
    """An estimate and its two ends, as in `0.84 [0.70, 0.95]`."""
    return "{} [{}, {}]".format(*rounded(numbers, last_place(numbers)))


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _finite(numbers: Iterable[float]) -> list[float]:
    return [x for x in numbers if math.isfinite(x)] or [0.0]


def first_place(x: float) -> int:
    # Read from the rounded number, so that float32's 0.0099999998 counts as 0.01.
    return int(f"{x:.5e}".partition("e")[2])
