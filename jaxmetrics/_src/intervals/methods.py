"""From replicates to confidence intervals and p-values, by the method that the caller asked for.

An `IntervalRule` is what was asked for. `Inference` applies it to one metric's replicates: it takes
the ends from expanded.py, or the textbook's from results/distributions.py, and withholds any that
no resampling could support. A `Band` raises the level of intervals that must hold at once. All of
it runs on NumPy and JAX arrays alike.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

import numpy as np

from jaxmetrics._src.core.limits import check_choice, check_level
from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.recipes import Traits
from jaxmetrics._src.intervals.expanded import Expanded, InfluenceMoments, Sizes
from jaxmetrics._src.results.distributions import (
    SIDES,
    Distribution,
    ascending,
    counted_p_value,
    normal_cdf,
    normal_quantile,
    textbook_ends,
    without_derivative,
)
from jaxmetrics._src.results.entries import FEW_UNITS
from jaxmetrics._src.results.types import Interval

# --------------------------------------------------------------------------------------------------
# What the caller asked for
# --------------------------------------------------------------------------------------------------


Method: TypeAlias = Literal["auto", "expanded", "bca", "percentile", "basic"]
Alternative: TypeAlias = Literal["two-sided", "less", "greater"]


@dataclass(frozen=True)
class IntervalRule:
    """How to make an interval: the caller's options, and then what is learnt of metric and data."""

    method: str  # A `Method`. `of_metric` resolves "auto".
    level: float
    correction: str | None = None  # Of the p-values, over the pairs.
    alternative: str = "two-sided"
    simultaneous: bool = False
    traits: Traits = field(default_factory=Traits)  # The metric's.
    unit: str = "rows"  # What a resample draws, as tables call it.
    shows_units: bool = False  # Tables state the number of rows, however many there are.
    estimates_units: bool = False  # Their number may be an estimate, as an accumulator's is.
    skew_from_replicates: bool = False  # And not from the units' influence, which is not at hand.

    @classmethod
    def checked(
        cls,
        method: str,
        confidence_level: float,
        correction: str | None = None,
        alternative: str = "two-sided",
        simultaneous: bool = False,
    ) -> Self:
        check_choice("method", method, get_args(Method))
        check_choice("correction", correction, ("holm", None))
        check_choice("alternative", alternative, get_args(Alternative))
        if not isinstance(simultaneous, bool | np.bool_):
            raise ValueError(f"simultaneous must be True or False, got {simultaneous!r}.")
        level = check_level("confidence_level", confidence_level)
        return cls(method, level, correction, alternative, bool(simultaneous))

    def of_metric(self, traits: Traits, opaque: bool = False) -> Self:
        """Nothing is known of how an `opaque` function varies, so its default assumes least."""
        default = "percentile" if opaque else "expanded"
        method = default if self.method == "auto" else self.method
        return replace(self, method=method, traits=traits)

    @property
    def needs_influence(self) -> bool:
        return self.method in ("expanded", "bca") and not self.skew_from_replicates

    @property
    def counts_only_trials(self) -> bool:
        trials = self.traits.trials
        return self.method == "expanded" and trials is not None and trials.only_rows

    @property
    def sides(self) -> tuple[int, ...]:
        """The ends that get a limit: -1 for the lower, and 1 for the upper."""
        return SIDES[self.alternative]


# --------------------------------------------------------------------------------------------------
# Intervals that hold at once
# --------------------------------------------------------------------------------------------------


_TAIL = 0.01  # About as far out as the ends of a band lie.
_TAIL_Z = float(normal_quantile(np.array(1 - _TAIL)))


class Band(NamedTuple):
    """The sup-t band: each replicate's greatest standardised deviation within a family.

    The `level` quantile of those greatest deviations takes the place of z in every entry's interval
    (Montiel Olea and Plagborg-Møller, 2019).

    It is never wider than Bonferroni's, which is also used for a small sample, since so few units
    cannot show how the entries go together.
    """

    greatest: AnyArray  # `(families, n_resamples)`
    members: AnyArray  # `(families, 1)`: how many entries are defined.
    sides: tuple[int, ...]  # The ends that are bounded.

    @classmethod
    def of(cls, drawn: Distribution, n_units: AnyArray, sides: tuple[int, ...], count: int) -> Self:
        """The entries, in their order, are cut into `count` families."""
        xp = namespace(drawn.ordered)
        # Each side has a scale of its own, or a skewed entry's long tail would widen them all.
        shares = xp.stack([xp.full_like(drawn.estimate, x) for x in (_TAIL, 0.5, 1 - _TAIL)])
        low, median, high = drawn.quantiles(shares)[:, None]
        deviations = drawn.replicates - median
        deviations = _TAIL_Z * deviations / xp.where(deviations < 0, median - low, high - median)
        deviations = abs(deviations) if len(sides) == 2 else -sides[0] * deviations
        deviations = xp.where(xp.isfinite(deviations), deviations, -np.inf)
        greatest = deviations.reshape(len(deviations), count, -1).max(axis=2).T
        defined = ~xp.isnan(drawn.estimate)
        few = (defined & (n_units < FEW_UNITS)).reshape(count, -1).any(axis=1, keepdims=True)
        members = defined.reshape(count, -1).sum(axis=1, keepdims=True, dtype=greatest.dtype)
        return cls(xp.where(few, np.inf, greatest), members, sides)

    def joined(self, other: Self) -> Self:
        """The band of the entries of both."""
        greatest = namespace(self.greatest).maximum(self.greatest, other.greatest)
        return self._replace(greatest=greatest, members=self.members + other.members)

    def tail(self, level: float) -> AnyArray:
        """The chance that one end of one entry may miss."""
        xp, n_resamples = namespace(self.greatest), self.greatest.shape[1]
        alone, place = (1 - level) / len(self.sides), math.ceil(level * (n_resamples + 1)) - 1
        bonferroni = alone / xp.maximum(self.members, 1)
        if place >= n_resamples:
            return bonferroni
        return xp.clip(normal_cdf(-ascending(self.greatest)[:, place, None]), bonferroni, alone)

    def p_values(self, p: AnyArray) -> AnyArray:
        """For one family, from the p-values of its entries alone."""
        xp, greatest = namespace(p), ascending(self.greatest[0])
        z = -normal_quantile(xp.clip(xp.nan_to_num(p) / len(self.sides), 1e-30, 1 - 1e-6))
        beyond = (len(greatest) - xp.searchsorted(greatest, z)).astype(p.dtype)
        return xp.clip((1 + beyond) / (len(greatest) + 1), p, xp.minimum(1, self.members * p))


# --------------------------------------------------------------------------------------------------
# Intervals and p-values
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Inference:
    """Of one metric, for a table of models or of pairs by outputs. Every array has that shape."""

    rule: IntervalRule
    drawn: Distribution  # The estimates and their replicates.
    sizes: Sizes
    moments: InfluenceMoments
    scores: tuple[AnyArray, AnyArray] | None = None  # For pairs, what they are the differences of.
    band: Band | None = None  # If the intervals are to hold at once.

    @cached_property
    def interval(self) -> Interval:
        """NaN replicates are left out."""
        rule, drawn, xp = self.rule, self.drawn, namespace(self.drawn.ordered)
        ones = xp.ones_like(drawn.estimate)
        alone = (1 - rule.level) / len(rule.sides)
        tail = ones * (self.band.tail(rule.level) if self.band else alone)  # Beyond each end.
        side, bounds = xp.stack([-ones, ones]), (-np.inf, np.inf)
        if rule.method == "expanded":
            # An interval holds its estimate, so none is narrower than at z = 0.
            ends = self._expanded.ends(xp.maximum(-normal_quantile(tail[None]), 0), side)
            bounds = self._expanded.bounds
        else:
            ends = textbook_ends(rule.method, drawn, self.moments.acceleration, tail[None], side)

        def limited(end: AnyArray, side: int, bound: float) -> AnyArray:
            """The end, but the bound or NaN where the data cannot support one at this level."""
            if self.scores is not None:
                widest = bound if math.isfinite(bound) else np.nan
                end = xp.where(self._sign_test > tail, widest, end)
            end = xp.where(self._can_vary, end, np.nan)
            if rule.traits.tails:
                end = xp.where(self._empty_tail(side) > tail, np.nan, end)
            return end if side in rule.sides else xp.where(xp.isnan(end), np.nan, bound * ones)

        low, high = map(limited, ends, (-1, 1), bounds)
        if rule.method in ("expanded", "bca"):
            low, high = without_derivative((low, high), drawn.estimate)
        # They are NumPy's until the whole report goes to the device.
        arrays: dict[str, Any] = {
            **drawn.fields,
            "low": low,
            "high": high,
            "n_units": xp.round(xp.nan_to_num(self.sizes.n_units)).astype(np.int32),
            "_units_estimated": self.sizes.estimated > 0 if rule.estimates_units else None,
        }
        return Interval(
            **arrays,
            method=rule.method,
            confidence_level=rule.level,
            unit=rule.unit,
            alternative=rule.alternative,
            simultaneous=rule.simultaneous,
            _shows_units=rule.shows_units,
        )

    @property
    def p_value(self) -> AnyArray:
        """Against zero."""
        rule, xp = self.rule, namespace(self.drawn.ordered)
        inverted = rule.method == "expanded"
        p = self._inverted() if inverted else counted_p_value(self.drawn, rule.sides)
        p = xp.maximum(p, xp.minimum(1, len(rule.sides) * self._sign_test))
        if rule.traits.tails:
            p = xp.maximum(p, xp.minimum(1, len(rule.sides) * self._empty_tail(1)))
        p = xp.where(self._can_vary, p, np.nan)
        if not inverted:
            return p
        p = self.band.p_values(p) if self.band else p
        # The search is good to several digits, which must not decide against the interval itself.
        alpha, excludes_zero = 1 - rule.level, (self.interval.low > 0) | (self.interval.high < 0)
        below, above = xp.minimum(p, alpha * (1 - 1e-6)), xp.maximum(p, alpha * (1 + 1e-6))
        return xp.where(excludes_zero, below, above)

    def _inverted(self) -> AnyArray:
        """One less the level at which the interval just reaches zero."""
        drawn, sides, xp = self.drawn, self.rule.sides, namespace(self.drawn.ordered)
        p = normal_cdf(-self._expanded.reach_of_zero())
        if len(sides) == 2:
            return 2 * p
        p = xp.where(sides[0] * drawn.estimate < 0, p, 1 - p)
        return xp.where(drawn.degenerate & (drawn.estimate == 0) & ~xp.isnan(p), 1, p)

    @cached_property
    def _sign_test(self) -> AnyArray:
        """Where a difference is the same in every unit, the chance that equals would all agree.

        The replicates then have no spread, and that chance is all the evidence there is.
        """
        drawn, xp = self.drawn, namespace(self.drawn.ordered)
        return xp.where(drawn.degenerate & (drawn.estimate != 0), 0.5**self.sizes.n_units, 0)

    def _empty_tail(self, side: int) -> AnyArray:
        """The chance that no unit lies beyond the true quantile, on this side of it.

        No resample would then reach it, so no end can be surer than that. It is units that count,
        and not their rows: the slowest 1% of requests may all be those of 1% of the users. A
        difference has one model's upper tail and the other's lower tail on each side.
        """
        units, tails = self.sizes.effective, np.array(self.rule.traits.tails)
        shares = tails[:, int(side > 0)] if self.scores is None else tails.min(axis=1)
        others = np.resize(1 - shares, units.shape).astype(units.dtype)
        return namespace(units).power(others, units)

    @cached_property
    def _can_vary(self) -> AnyArray:
        """False where resampling cannot show how the value varies, whatever the method."""
        alone_in_strata = (self.sizes.varying == 0) & (self.sizes.n_units > 1)
        return ~alone_in_strata & (not self.rule.traits.is_extreme)

    @cached_property
    def _expanded(self) -> Expanded:
        """With stand-ins for the moments where the influence is not at hand, or shows nothing."""
        moments = self.moments
        if self.rule.skew_from_replicates:
            skew = self.drawn.skew()
            moments = moments._replace(acceleration=skew / 6)
            # Its square is the least that the concentration can be, and is reached where one model
            # wins a few rows and loses none. A score's own skew may come from its formula instead.
            if self.scores is not None:
                moments = moments._replace(concentration=skew**2)
        if self.rule.traits.tails:
            moments = self._of_quantiles(moments)
        return Expanded(self.drawn, self.sizes, moments, self.rule.traits, self.scores)

    def _of_quantiles(self, moments: InfluenceMoments) -> InfluenceMoments:
        """A sample's quantile moves in steps, so its derivatives are 0 and show no influence.

        A row's true influence says only on which side of the quantile it lies. So its moments are
        those of n coin tosses, whose chance is the share in the thinner tail. The rows of a unit
        may all lie on one side, so n counts units.
        """
        n, tails = self.sizes.effective, np.array(self.rule.traits.tails)
        xp, below, above = namespace(n), *(np.resize(x, n.shape).astype(n.dtype) for x in tails.T)
        thinner = np.minimum(below, above)
        variance = thinner * (1 - thinner)
        tosses = xp.maximum(n * variance, 1)
        # In a difference, the two models' skews cancel.
        skew = (below - above) / xp.sqrt(tosses) if self.scores is None else xp.zeros_like(n)
        return moments._replace(acceleration=skew / 6, concentration=(1 - 3 * variance) / tosses)
