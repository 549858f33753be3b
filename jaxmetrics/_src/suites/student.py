"""Student's intervals for a benchmark's scores and differences, over its runs or its tasks.

Given the variance that other runs or tasks would bring, and its degrees of freedom, the interval is

    estimate ± t(df) sqrt(variance)

within the metric's bounds. Three runs that gain 5, 6 and 7 have the variance 1 / 3, and so give
6 ± 4.30 * 0.58. Where the items have given an interval already, each end is the further of the two,
and the p-value the greater.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int

from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.results.distributions import normal_quantile, student_quantile, student_tail
from jaxmetrics._src.results.types import Difference, Interval

AnyInterval = TypeVar("AnyInterval", bound=Interval)

_MANY = 1e9  # Degrees of freedom at which Student's distribution is the normal one.


class Variation(NamedTuple):
    """How an estimate varies when other runs, or other tasks, are drawn too."""

    variance: Float[np.ndarray, "entries outputs"]  # NaN where they are held fixed.
    df: Float[np.ndarray, "entries outputs"]
    n_units: Int[np.ndarray, "entries 1"]

    def alone(self, point: AnyInterval, rule: IntervalRule) -> AnyInterval:
        """The interval of an estimate that varies in no other way.

        A difference that is the same every time has only the sign test to speak for it.
        """
        student = self._around(point, rule)
        if not isinstance(student, Difference):
            return student
        constant = student.degenerate & (student.estimate != 0)
        sign_test = np.where(constant, np.minimum(1, len(rule.sides) * 0.5**self.n_units), 0)
        undecided = sign_test > 1 - rule.level
        least, most = _limits(rule, student, unbounded=np.nan)
        p = np.maximum(student.p_value, sign_test)
        return changed(
            student,
            low=np.where(undecided, least, student.low),
            high=np.where(undecided, most, student.high),
            p_value=p,
            p_adjusted=p,
        )

    def wider_of(self, fixed: AnyInterval, rule: IntervalRule) -> AnyInterval:
        """The wider of this interval and one that held the runs or tasks fixed."""
        student = self._around(fixed, rule)
        changes = {
            "low": np.minimum(fixed.low, student.low),
            "high": np.maximum(fixed.high, student.high),
            "std_error": np.fmax(fixed.std_error, student.std_error),
            "degenerate": fixed.degenerate & student.degenerate,
        }
        if isinstance(fixed, Difference) and isinstance(student, Difference):
            p = np.maximum(fixed.p_value, student.p_value)
            changes |= {"p_value": p, "p_adjusted": p}
        is_fixed = np.isnan(self.variance)
        changes = {k: np.where(is_fixed, vars(fixed)[k], x) for k, x in changes.items()}
        return changed(fixed, **changes)

    def _around(self, interval: AnyInterval, rule: IntervalRule) -> AnyInterval:
        """Student's interval, and test, at the estimate of `interval`."""
        estimate, error = np.asarray(interval.estimate, float), np.sqrt(self.variance)
        df = np.clip(np.nan_to_num(self.df, nan=1), 1, _MANY)
        z = max(-float(normal_quantile(np.array((1 - rule.level) / len(rule.sides)))), 0)
        reach = error * student_quantile(np.full_like(df, z), df)

        least, most = _limits(rule, interval, unbounded=np.inf)
        # The open end of a one-sided interval is the limit, unless the estimate is undefined.
        open_end = np.where(np.isnan(reach), np.nan, np.inf)
        changes = {
            "low": np.maximum(estimate - (reach if -1 in rule.sides else open_end), least),
            "high": np.minimum(estimate + (reach if 1 in rule.sides else open_end), most),
            "std_error": error,
            "degenerate": error == 0,
        }
        if isinstance(interval, Difference):
            p = _p_value(np.where((estimate == 0) & (error == 0), 0, estimate / error), df, rule)
            changes |= {"p_value": p, "p_adjusted": p}
        return changed(interval, **changes)


def added_variance(
    variance: np.ndarray, df: np.ndarray, more: np.ndarray, df_of_more: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sum, with Satterthwaite's degrees of freedom.

    Those are held to the first's, since more variance must never narrow an interval.
    """
    total = variance + more
    return total, np.fmin(total**2 / (variance**2 / df + more**2 / df_of_more), df)


def _p_value(t: np.ndarray, df: np.ndarray, rule: IntervalRule) -> np.ndarray:
    tail = student_tail(np.abs(t), df)
    if len(rule.sides) == 2:
        return 2 * tail
    return np.where(rule.sides[0] * t < 0, tail, 1 - tail)


def _limits(rule: IntervalRule, interval: Interval, unbounded: float) -> tuple[float, float]:
    """The least and the most that a score, or a difference, can be."""
    least, most = rule.traits.bounds
    if isinstance(interval, Difference):
        least, most = least - most, most - least
    return (
        least if math.isfinite(least) else -unbounded,
        most if math.isfinite(most) else unbounded,
    )


def changed(interval: AnyInterval, **changes: Any) -> AnyInterval:
    """With other arrays, each of which keeps the dtype that it had."""
    arrays = {name: x.astype(vars(interval)[name].dtype) for name, x in changes.items()}
    return replace(interval, **arrays)
