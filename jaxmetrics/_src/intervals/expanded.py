"""The default interval: BCa, widened where the sample is too small for it."""

import math
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.recipes import Traits
from jaxmetrics._src.results.distributions import (
    Distribution,
    bca_score,
    mean_and_deviation,
    normal_cdf,
    normal_quantile,
    nth,
    student_quantile,
)
from jaxmetrics._src.results.entries import FEW_UNITS

# --------------------------------------------------------------------------------------------------
# What an interval needs to know of the data besides the replicates: a few numbers an entry.
# --------------------------------------------------------------------------------------------------


class Sizes(NamedTuple):
    """How much data each entry rests on."""

    n_units: AnyArray  # The independent rows, groups or blocks that have any weight.
    # With h each unit's weight, Kish's count is sum(h)**2 / sum(h**2). The count of those that
    # carry the variance is sum(h**2)**3 / sum(h**3)**2, which heavy units lower further. Where a
    # metric ignores all but its trials, these two and the next count only those.
    effective: AnyArray
    carrying: AnyArray
    observations: AnyArray  # The rows, or the positions in them, that have any weight.
    trials: AnyArray  # How many the metric has among those, over `part`. NaN if it declares none.
    part: AnyArray  # How much of the metric's range those trials decide: half, of two recalls.
    # The share of the variance that resamples can show. They show none of a unit that is alone in
    # its stratum, and little of a class that has one or two rows.
    varying: AnyArray
    independent: AnyArray  # 1 if each observation is a unit, and all weigh the same. Otherwise 0.
    estimated: AnyArray  # 1 if `n_units` is an estimate, and 0 if it is a count.


class InfluenceMoments(NamedTuple):
    """How each entry's variance is spread over the units, from their influences u.

    Each field is 0 where it is not known.
    """

    acceleration: AnyArray  # sum(u**3) / (6 sum(u**2)**1.5), as BCa has it.
    # sum(u**4) / sum(u**2)**2. If m units carry equal shares of the variance, it is 1 / m.
    concentration: AnyArray
    widening: AnyArray  # By how much the replicates' variance falls short of the true one.
    df: AnyArray  # Satterthwaite's degrees of freedom over the strata.

    def of_sum(self, deviations: AnyArray) -> "InfluenceMoments":
        """For the sum of the entries along the first axis, if no two share a unit.

        `deviations` are the entries' standard errors, each times its coefficient in the sum.
        """
        xp = namespace(deviations)
        deviations = xp.nan_to_num(deviations / xp.abs(deviations).max(axis=0, keepdims=True))
        shares = deviations**2 / (deviations**2).sum(axis=0, keepdims=True)
        unbiased = shares * self.widening
        data_warning = xp.where(self.df > 0, unbiased**2 / self.df, 0)
        found = (
            (self.acceleration * xp.sign(deviations) * shares**1.5).sum(axis=0),
            (self.concentration * shares**2).sum(axis=0),
            unbiased.sum(axis=0),
            unbiased.sum(axis=0) ** 2 / data_warning.sum(axis=0),
        )
        return InfluenceMoments(*(xp.where(xp.isfinite(x), x, 0) for x in found))


class Evidence(NamedTuple):
    """Of one metric, as a compiled program leaves it. The fields lie along each last axis."""

    values: PyTree  # The estimates, in the metric's own container, with a first axis of models.
    sizes: Float[AnyArray, "models outputs 9"]
    # These take the rows, and a metric that has a derivative.
    moments: Float[AnyArray, "models outputs 4"] | None = None
    pair_moments: Float[AnyArray, "pairs _outputs 4"] | None = None


# --------------------------------------------------------------------------------------------------
# The default interval: BCa, widened where the sample is too small for it. See docs/intervals.md.
#
# Everything is a function of the normal quantile z of the level, and grows with it. So a p-value is
# found by looking for the z at which an end reaches zero.
# --------------------------------------------------------------------------------------------------


# The last few replicates on either side are too erratic to read a quantile from.
_ERRATIC = 5
# The search for a p-value goes down to 1e-15, in three rounds of this many steps.
_LARGEST_Z, _STEPS = 8, 16
# Weights alone lower the degrees of freedom no further. The second is for the upper end of a loss,
# whose heavy unit more often lies low than high. Both come from `benchmarks.coverage`.
_LEAST_DF, _LEAST_DF_OF_A_LOSS = 5.5, 3.5


@dataclass(frozen=True)
class Expanded:
    """The intervals of some entries. Each array has their shape.

    The methods take z and a side, -1 or 1, along a further first axis, and give the end times the
    side: of two such, the greater is the wider.
    """

    drawn: Distribution
    sizes: Sizes
    moments: InfluenceMoments
    traits: Traits
    # For a difference, the two scores that it was taken from.
    scores: tuple[AnyArray, AnyArray] | None = None

    def ends(self, z: AnyArray, side: AnyArray) -> AnyArray:
        xp, drawn, is_score = self._xp, self.drawn, self.scores is None
        widened, df = xp.sqrt(self._widening), self._df(side)
        bca = side * self._bca(side * z * widened)
        student = side * self._student(student_quantile(z, df) * widened, side)

        # What Student's interval adds counts in full up to 30 units or trials, and then ever less.
        share = xp.minimum(1, FEW_UNITS / xp.fmin(df + 1, self.sizes.trials[None]))
        end = xp.where(student > bca, share * student + (1 - share) * bca, bca)
        end = xp.where(drawn.degenerate[None], side * drawn.point[None], end)

        end = xp.fmax(end, self._unseen_mistakes(z, side))
        if self.traits.is_distance and is_score:
            end = xp.fmax(end, side * self._distance(z, side))
        if self._is_proportion:
            end = xp.fmin(end, self._wilson_cap(z, side))
        end = xp.minimum(end, side * _bound(self.bounds, side))
        end = xp.maximum(end, side * drawn.estimate[None])
        return side * xp.where(self._known[None], end, np.nan)

    def reach_of_zero(self) -> AnyArray:
        """The greatest z at which the interval leaves out zero, or 0 if there is none."""
        xp, estimate = self._xp, self.drawn.estimate
        side = xp.where(estimate > 0, -1, xp.ones_like(estimate))[None]
        steps = xp.arange(_STEPS + 1, dtype=estimate.dtype).reshape(-1, *[1] * estimate.ndim)
        start, step = xp.zeros_like(estimate), float(_LARGEST_Z)
        for _ in range(3):
            step /= _STEPS
            past_zero = side * self.ends(start[None] + step * steps, side)
            last = xp.clip((past_zero < 0).sum(axis=0, dtype=start.dtype) - 1, 0, _STEPS - 1)
            start = start + step * last
        before, after = nth(xp.moveaxis(past_zero, 0, -1), xp.stack([last, last + 1]))
        between = xp.where(after < 0, 1, xp.nan_to_num(before / (before - after)))
        return xp.where(self._known, start + step * xp.where(before < 0, between, 0), np.nan)

    # BCa (Efron, 1987), on replicates whose quantiles go on as a normal's beyond their range.

    def _bca(self, z: AnyArray) -> AnyArray:
        score = bca_score(z, self._bias, self.moments.acceleration, least_stretch=0.5)
        within = self._xp.clip(score, -self._edge[None], self._edge[None])
        return self.drawn.quantiles(normal_cdf(within)) + (score - within) * self._spread[None]

    @cached_property
    def _bias(self) -> AnyArray:
        """The normal score of the estimate among the replicates."""
        xp, drawn, (least, most, *_) = self._xp, self.drawn, self._landmarks
        share = xp.nan_to_num(drawn.count_below() / drawn.defined, nan=0.5)
        beyond = (drawn.estimate - xp.clip(drawn.estimate, least, most)) / self._spread
        within = normal_quantile(xp.clip(share, self._erratic, 1 - self._erratic))
        return within + xp.where(xp.isfinite(beyond), beyond, 0)

    @cached_property
    def _erratic(self) -> AnyArray:
        return _ERRATIC / (self.drawn.defined + 4 * _ERRATIC)

    @cached_property
    def _edge(self) -> AnyArray:
        return -normal_quantile(self._erratic)

    @cached_property
    def _landmarks(self) -> AnyArray:
        xp, edge = self._xp, self._erratic
        central = xp.full_like(edge, 0.025)
        return self.drawn.quantiles(xp.stack([edge, 1 - edge, central, 1 - central]))

    @cached_property
    def _spread(self) -> AnyArray:
        """The standard error, unless a few wild replicates have doubled it, as a ratio's can."""
        xp, (*_, low, high), std_error = self._xp, self._landmarks, self.drawn.std_error
        spread = xp.where(high > low, xp.minimum(std_error, high / 2 - low / 2), std_error)
        return xp.where(xp.isfinite(std_error), spread, 0)

    # Few units.

    def _df(self, side: AnyArray) -> AnyArray:
        """A heavy unit that happens to lie near the mean has no influence, but its weight shows."""
        xp, (least, most) = self._xp, self.bounds
        is_long_tail = (side > 0) & (math.isfinite(least) and math.isinf(most))
        floor = xp.where(is_long_tail, _LEAST_DF_OF_A_LOSS, xp.full_like(side, _LEAST_DF))
        return xp.minimum(self._df_of_influence[None], xp.fmax(self.sizes.carrying[None], floor))

    @cached_property
    def _df_of_influence(self) -> AnyArray:
        """If three rows of a thousand carry the variance, it is as uncertain as a few rows'."""
        xp, moments, units = self._xp, self.moments, self.sizes.effective
        beyond_normal = moments.concentration - (units - 3) / (units * (units - 1))
        if self._is_proportion:  # Its variance follows from its value, as Wilson's form knows.
            beyond_normal = beyond_normal - (6 * moments.acceleration) ** 2
        df = xp.where(moments.df > 0, xp.minimum(moments.df, units - 1), units - 1)
        df = xp.fmin(df, 1 + 2 / xp.maximum(beyond_normal, 0))
        # However heavy one unit is, the others still show how far it may lie from the truth.
        return xp.maximum(df, xp.clip(self.sizes.n_units - 1, 1, 2))

    def _student(self, t: AnyArray, side: AnyArray) -> AnyArray:
        """Student's end: plain with no bound, on a log scale with one, and Wilson's with two."""
        xp, (least, most), estimate = self._xp, self.bounds, self.drawn.estimate[None]
        if math.isinf(least) and math.isinf(most):
            return estimate + side * t * self._spread[None]
        below, above, reach = estimate - least, most - estimate, t * self._relative_spread[None]
        if math.isfinite(most - least):
            # Korn and Graubard's (1998) effective number of trials gives this variance.
            variance = (reach / (1 / below + 1 / above)) ** 2
            return self._wilson(estimate, 1 / (1 + below * above / variance), side)
        room, outward = (below, side) if math.isinf(most) else (above, -side)
        # Far from the data the log scale is a guess, so it may only double the plain reach.
        return estimate + side * room * xp.minimum(xp.abs(xp.expm1(outward * reach)), 2 * reach)

    @cached_property
    def _relative_spread(self) -> AnyArray:
        """The standard error of the estimate's log, or logit, within its bounds."""
        xp, drawn, (least, most) = self._xp, self.drawn, self.bounds
        below, above = drawn.estimate - least, most - drawn.estimate
        moved = drawn.ordered - drawn.estimate[..., None]
        logs = xp.log1p(xp.maximum(moved / below[..., None], -1))
        logs -= xp.log1p(xp.maximum(-moved / above[..., None], -1))
        # A replicate on a bound has no logarithm, which leaves the delta method.
        mean, spread = mean_and_deviation(logs, drawn.defined)
        by_slope = self._spread * (1 / below + 1 / above)
        return xp.where(xp.isfinite(mean), xp.fmin(spread, by_slope), by_slope)

    def _wilson(self, centre: AnyArray, share: AnyArray, side: AnyArray) -> AnyArray:
        """The end of Wilson's (1927) interval, where `share` is `z**2 / (trials + z**2)`."""
        below, above = centre - self.bounds[0], self.bounds[1] - centre
        shift = share * (above - below) / 2
        return centre + shift + side * self._xp.sqrt(shift**2 + share * below * above)

    @cached_property
    def _widening(self) -> AnyArray:
        """What resamples cannot show of the variance is taken to be like the rest."""
        xp, units = self._xp, self._xp.maximum(self.sizes.effective, 2)
        return (xp.maximum(self.moments.widening, units / (units - 1)) / self.sizes.varying)[None]

    # Few mistakes.

    def _unseen_mistakes(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """No resample shows a mistake that the sample lacks, but z**2 more trials might."""
        xp, size, estimate = self._xp, self.sizes, self.drawn.estimate[None]
        # If nothing varies, nothing shows that the observations of a unit are independent either.
        units = size.effective * xp.fmin(size.trials / size.observations, 1)
        constant = _pulled(estimate, self.bounds, z**2 / (units[None] + z**2), side)
        bounded = math.isfinite(self.bounds[1] - self.bounds[0])
        constant = xp.where(self.drawn.degenerate[None] & bounded, constant, np.nan)
        if self.traits.trials is None:
            return constant

        def of(score: AnyArray, side: AnyArray) -> AnyArray:
            bounds = self.traits.bounds
            if self.traits.trials and self.traits.trials.kind == "ranks":
                # Its mistakes come in all sizes, so it only stays as wide as a perfect score's.
                score = _bound(bounds, -side)
            return _pulled(score, bounds, z**2 / (size.trials[None] + z**2 / size.part[None]), side)

        if self.scores is None:
            return xp.fmax(constant, of(estimate, side))
        first, second = (x[None] for x in self.scores)
        either = xp.fmax(of(first, side) - side * second, of(second, -side) + side * first)
        return xp.fmax(constant, either)

    def _wilson_cap(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """Independent trials can vary no more than Wilson's interval allows, with its half step."""
        xp, size, trials = self._xp, self.sizes, self.sizes.trials[None]
        centre = xp.clip(self.drawn.estimate[None] + side / (2 * trials), *self.bounds)
        end = side * self._wilson(centre, z**2 / (trials + z**2), side)
        return xp.where(size.independent[None] > 0, end, np.nan)

    def _distance(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """Noise adds to a distance in quadrature, and a resample adds as much again."""
        xp, estimate = self._xp, self.drawn.estimate[None]
        end = xp.maximum(estimate + side * z * xp.sqrt(self._widening) * self._spread[None], 0)
        noise = xp.maximum(self.drawn.mean[None] ** 2 - estimate**2, 0)
        return xp.where(side < 0, xp.sqrt(xp.maximum(end**2 - noise, 0)), end)

    @property
    def bounds(self) -> tuple[float, float]:
        least, most = self.traits.bounds
        return (least, most) if self.scores is None else (least - most, most - least)

    @property
    def _is_proportion(self) -> bool:
        trials = self.traits.trials
        return self.scores is None and trials is not None and trials.kind == "proportion"

    @property
    def _known(self) -> AnyArray:
        return (
            (self.sizes.n_units > 1)
            & (self.drawn.defined > 0)
            & ~self._xp.isnan(self.drawn.estimate)
        )

    @property
    def _xp(self) -> ModuleType:
        return namespace(self.drawn.ordered)


def _bound(bounds: tuple[float, float], side: AnyArray) -> AnyArray:
    xp = namespace(side)
    return xp.where(side < 0, bounds[0], xp.full_like(side, bounds[1]))


def _pulled(
    value: AnyArray, bounds: tuple[float, float], share: AnyArray, side: AnyArray
) -> AnyArray:
    """The value moved that share of the way to a bound, times the side. NaN if there is none."""
    room = _bound(bounds, side) - value
    return namespace(side).where(
        namespace(side).isfinite(room), side * (value + share * room), np.nan
    )
