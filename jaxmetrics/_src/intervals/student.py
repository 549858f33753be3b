"""Student's intervals for a benchmark's scores and differences, over its runs or its tasks."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from jaxtyping import Float

from jaxmetrics._src.intervals.quantiles import normal_quantile, student_quantile, student_tail
from jaxmetrics._src.intervals.rule import IntervalRule
from jaxmetrics._src.results.types import Difference, Interval

AnyInterval = TypeVar("AnyInterval", bound=Interval)


class Variation(NamedTuple):
    """How an estimate varies when other runs, or other tasks, are drawn too."""

    variance: Float[np.ndarray, "entries outputs"]  # NaN if there is only one run or task.
    df: Float[np.ndarray, "entries outputs"]
    n_units: int
    unit: str

    @classmethod
    def of_mean(cls, values: Float[np.ndarray, "count entries outputs"], unit: str) -> Self:
        count = len(values)
        variance = ((values - values.mean(axis=0)) ** 2).sum(axis=0) / (count * (count - 1))
        return cls(variance, np.full_like(variance, count - 1), count, unit)

    def alone(self, point: AnyInterval, rule: IntervalRule) -> AnyInterval:
        """The interval of an estimate that varies in no other way.

        A difference that is the same every time has only the sign test to speak for it.
        """
        found = self._around(point, rule)
        if not isinstance(found, Difference):
            return found
        constant = found.degenerate & (found.estimate != 0)
        least = np.where(constant, min(1, len(rule.sides) * 0.5**self.n_units), 0)
        undecided, p = least > 1 - rule.level, np.maximum(found.p_value, least)
        least_value, most_value = _limits(rule, found, np.nan)
        low, high = (
            np.where(undecided, least_value, found.low),
            np.where(undecided, most_value, found.high),
        )
        return changed(found, low=low, high=high, p_value=p, p_adjusted=p)

    def widening(self, found: AnyInterval, rule: IntervalRule) -> AnyInterval:
        """The wider of this interval and one that held the runs or tasks fixed."""
        own = self._around(found, rule)
        changes = {
            "low": np.minimum(found.low, own.low),
            "high": np.maximum(found.high, own.high),
            "std_error": np.fmax(found.std_error, own.std_error),
            "degenerate": found.degenerate & own.degenerate,
        }
        if isinstance(found, Difference) and isinstance(own, Difference):
            changes |= dict.fromkeys(
                ("p_value", "p_adjusted"), np.maximum(found.p_value, own.p_value)
            )
        return changed(found, **changes)

    def _around(self, found: AnyInterval, rule: IntervalRule) -> AnyInterval:
        estimate, error = np.asarray(found.estimate, float), np.sqrt(self.variance)
        df, (least, most) = (
            np.clip(np.nan_to_num(self.df, nan=1), 1, _MANY),
            _limits(rule, found, np.inf),
        )
        z = max(-float(normal_quantile(np.array((1 - rule.level) / len(rule.sides)))), 0)
        reach = error * student_quantile(np.full_like(df, z), df)
        changes = {
            "low": np.maximum(estimate - reach, least) if -1 in rule.sides else 0 * reach + least,
            "high": np.minimum(estimate + reach, most) if 1 in rule.sides else 0 * reach + most,
            "std_error": error,
            "degenerate": error == 0,
        }
        if isinstance(found, Difference):
            t = np.where((estimate == 0) & (error == 0), 0, estimate / error)
            tail = student_tail(np.abs(t), df)
            p = (
                2 * tail
                if len(rule.sides) == 2
                else np.where(rule.sides[0] * t < 0, tail, 1 - tail)
            )
            changes |= {"p_value": p, "p_adjusted": p}
        return changed(found, **changes)


_MANY = 1e9  # Degrees of freedom at which Student's distribution is the normal one.


def _limits(rule: IntervalRule, found: Interval, unbounded: float) -> tuple[float, float]:
    least, most = rule.traits.bounds
    least, most = (least - most, most - least) if isinstance(found, Difference) else (least, most)
    return (least if math.isfinite(least) else -unbounded), (
        most if math.isfinite(most) else unbounded
    )


def changed(found: AnyInterval, **changes: Any) -> AnyInterval:
    """With other arrays, each of which keeps the dtype that it had."""
    return replace(
        found, **{name: x.astype(vars(found)[name].dtype) for name, x in changes.items()}
    )
