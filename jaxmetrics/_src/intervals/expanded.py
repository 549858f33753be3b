"""The default interval: BCa, widened where the sample is too small for it.

A bootstrap shows only what the sample holds. Its interval is too narrow if few units carry the
variance, or if the model made few mistakes. (A unit is what a resample draws: a row, a group or a
block.) So each end is chosen among candidates, in the order of `Expanded.ends`:

1. BCa's end, with the variance corrected for few units. It is read from the replicates.
2. Student's end. If it is wider, the end moves a share min(1, 30 / n) of the way to it, where n is
   the degrees of freedom plus 1, or the trials if they are fewer. So a sample in which many units
   carry the variance gets nearly BCa.
3. Room for unseen mistakes: where the value would be after z**2 more trials that all went wrong,
   or for the other end right. The wider end is kept.
4. For a distance, such as a calibration error, a normal end less the noise. The wider is kept.
5. For a proportion of independent trials, Wilson's end with continuity correction. Such a
   proportion can vary no more than that, so the narrower is kept.

Last, the end is brought within the metric's bounds, and made to hold the estimate.

Take an accuracy of 20 out of 20, at 95%, where z = 1.96. Every replicate is 1, and so are BCa's
ends. With no variance, step 2 does not apply. Step 3 lowers the lower end to 20 / (20 + z**2), or
0.839. Wilson's corrected end is 0.800, which is wider, so step 5 leaves the interval at [0.839, 1].

The formulas use these symbols:

    z       the normal quantile of the level
    side    -1 for the lower end, and 1 for the upper
    x       the estimate, which lies within the metric's bounds (least, most)
    B       the number of replicates that are not NaN
    s       their standard deviation, guarded against a few wild ones (`_spread`)
    w       the factor by which their variance falls short (`_widening`)
    u       a unit's influence: the derivative of the metric by how often the unit is counted
    m       the effective number of units (`Sizes.effective`)
    trials  the chances that the model had to make a mistake, such as the positives for recall

Besides the replicates, they need only the `Sizes` and the `InfluenceMoments` below, which
inference/evidence.py finds from the data. An entry is one number of a metric, such as one class's
recall, and each gets an interval of its own. The code runs on NumPy and JAX arrays alike.
"""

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
# What an interval needs of the data, besides the replicates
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
    # How many trials the metric has among those, divided by `part`, so that one mistake moves it by
    # about 1 / trials of its range. NaN if it declares none. In a mean of two recalls, a class of 8
    # rows decides half of the range: `part` is 0.5, and `trials` is 16.
    trials: AnyArray
    part: AnyArray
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
        The sums of u**2, u**3 and u**4 then add up, so each entry's moments count by a power of its
        share of the variance. The degrees of freedom are Satterthwaite's (1946).
        """
        xp = namespace(deviations)
        deviations = xp.nan_to_num(deviations / xp.abs(deviations).max(axis=0, keepdims=True))
        shares = deviations**2 / (deviations**2).sum(axis=0, keepdims=True)
        unbiased = shares * self.widening
        variance_of_variance = xp.where(self.df > 0, unbiased**2 / self.df, 0)
        moments = (
            (self.acceleration * xp.sign(deviations) * shares**1.5).sum(axis=0),
            (self.concentration * shares**2).sum(axis=0),
            unbiased.sum(axis=0),
            unbiased.sum(axis=0) ** 2 / variance_of_variance.sum(axis=0),
        )
        return InfluenceMoments(*(xp.where(xp.isfinite(x), x, 0) for x in moments))


class Evidence(NamedTuple):
    """All that one metric's intervals need of the data, as a compiled program leaves it.

    The last axis of `sizes` runs over the fields of `Sizes`, and that of the moments over those of
    `InfluenceMoments`.
    """

    values: PyTree  # The estimates, in the metric's own container, with a first axis of models.
    sizes: Float[AnyArray, "models outputs 9"]
    # Of each model, and of each pair's difference. None if the influence was not computed.
    moments: Float[AnyArray, "models outputs 4"] | None = None
    pair_moments: Float[AnyArray, "pairs _outputs 4"] | None = None


# --------------------------------------------------------------------------------------------------
# The interval
# --------------------------------------------------------------------------------------------------


# The last few replicates on either side are too erratic to read a quantile from.
_ERRATIC = 5
# The search for a p-value goes down to 1e-15, in three rounds of this many steps.
_LARGEST_Z, _STEPS = 8, 16
# Weights alone lower the degrees of freedom no further. The second is for the upper end of a loss,
# whose heavy unit more often lies low than high. Both come from `benchmarks.coverage`.
LEAST_DF, _LEAST_DF_OF_A_LOSS = 5.5, 3.5


@dataclass(frozen=True)
class Expanded:
    """The intervals of some entries. Each array of the fields has their shape.

    The methods take `z` and `side` with a further first axis, so that both ends, or many levels,
    are found at once. `[None]` gives an entry's own numbers that axis.

    A candidate for an end, from a method whose name ends in `_end`, follows two conventions:

    - It is *outward*: the end times its side. The interval [0.2, 0.7] is held as -0.2 and 0.7. On
      either side the greater of two candidates is then the wider, so one formula serves both.
    - It is NaN for an entry to which it does not apply. `fmax` and `fmin` pass over a NaN, so they
      mean "the wider" and "the narrower" of those that apply.
    """

    drawn: Distribution  # The estimate and its replicates.
    sizes: Sizes
    moments: InfluenceMoments
    traits: Traits  # What the metric says of itself, such as its bounds and its kind of trials.
    # For a difference, the two scores that it was taken from.
    scores: tuple[AnyArray, AnyArray] | None = None

    def ends(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """The ends themselves, not outward. The steps are those at the top of this file."""
        xp, drawn, is_score = self._xp, self.drawn, self.scores is None
        wider, narrower, df = xp.fmax, xp.fmin, self._df(side)

        # Steps 1 and 2. Student's end counts by 30 / n, where n is df + 1 or the trials, if fewer.
        bca, student = self._bca_end(z, side), self._student_end(z, side, df)
        share = xp.minimum(1, FEW_UNITS / xp.fmin(df + 1, self.sizes.trials[None]))
        end = xp.where(student > bca, share * student + (1 - share) * bca, bca)
        # If all the replicates are equal, both are that one value.
        end = xp.where(drawn.degenerate[None], side * drawn.point[None], end)

        # Steps 3, 4 and 5.
        end = wider(end, self._unseen_mistakes_end(z, side))
        if self.traits.is_distance and is_score:
            end = wider(end, self._distance_end(z, side))
        if self._is_proportion:
            end = narrower(end, self._corrected_wilson_end(z, side))

        end = xp.minimum(end, side * _bound(self.bounds, side))
        end = xp.maximum(end, side * drawn.estimate[None])
        return side * xp.where(self._has_interval[None], end, np.nan)

    def reach_of_zero(self) -> AnyArray:
        """The greatest z at which the interval leaves out zero, or 0 if there is none.

        A p-value is the normal tail beyond it. The ends move outward as z grows, so each round
        tries a grid of z, and the next looks within the step in which the nearer end passed zero.
        The last step is interpolated.
        """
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
        return xp.where(self._has_interval, start + step * xp.where(before < 0, between, 0), np.nan)

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that the value can be. A difference of two shares has -1 and 1."""
        least, most = self.traits.bounds
        return (least, most) if self.scores is None else (least - most, most - least)

    # The scale of the replicates, which steps 1, 2 and 4 use.

    @cached_property
    def _spread(self) -> AnyArray:
        """s: the replicates' standard deviation, but at most half the range of their central 95%.

        For normal replicates that limit is about twice the deviation. So it acts only where a few
        wild replicates have doubled it, as those of a ratio can.
        """
        xp, (*_, low, high), std_error = self._xp, self._landmarks, self.drawn.std_error
        spread = xp.where(high > low, xp.minimum(std_error, high / 2 - low / 2), std_error)
        return xp.where(xp.isfinite(std_error), spread, 0)

    @cached_property
    def _widening(self) -> AnyArray:
        """w = max(m / (m - 1), moments.widening) / sizes.varying.

        Resamples of m units show (m - 1) / m of the variance of their mean. They show less within
        small strata or blocks, which `moments.widening` measures. The share that they cannot show
        at all, 1 - `varying`, is taken to be like the rest.
        """
        xp, units = self._xp, self._xp.maximum(self.sizes.effective, 2)
        return (xp.maximum(self.moments.widening, units / (units - 1)) / self.sizes.varying)[None]

    @cached_property
    def _widening_of_spread(self) -> AnyArray:
        return self._xp.sqrt(self._widening)

    # Step 1: BCa.

    def _bca_end(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """Efron's (1987) end: the replicates' quantile at normal_cdf(score), where

            score = bias + (bias + y) / (1 - acceleration * (bias + y)),  y = side * z * sqrt(w)

        With no bias, no acceleration and w = 1, that is the percentile interval. The denominator is
        kept at 0.5 or more. Beyond `_edge` the replicates are too few to read, so the quantiles go
        on from there as a normal's do: by s for each unit of score.
        """
        widened = side * z * self._widening_of_spread
        score = bca_score(widened, self._bias, self.moments.acceleration, least_stretch=0.5)
        within = self._xp.clip(score, -self._edge[None], self._edge[None])
        quantile = self.drawn.quantiles(normal_cdf(within))
        return side * (quantile + (score - within) * self._spread[None])

    @cached_property
    def _bias(self) -> AnyArray:
        """normal_quantile(the share of the replicates below x), which is Efron's z0.

        If x lies beyond the edge, its distance from there, in units of s, is added.
        """
        xp, drawn, (lowest, highest, *_) = self._xp, self.drawn, self._landmarks
        share = xp.nan_to_num(drawn.count_below() / drawn.defined, nan=0.5)
        beyond = (drawn.estimate - xp.clip(drawn.estimate, lowest, highest)) / self._spread
        within = normal_quantile(xp.clip(share, self._erratic_share, 1 - self._erratic_share))
        return within + xp.where(xp.isfinite(beyond), beyond, 0)

    @cached_property
    def _erratic_share(self) -> AnyArray:
        """5 / (B + 20): the share at each end that is not read. It is at most a quarter."""
        return _ERRATIC / (self.drawn.defined + 4 * _ERRATIC)

    @cached_property
    def _edge(self) -> AnyArray:
        """The normal score at which that share begins: 3.3 for 9,999 replicates."""
        return -normal_quantile(self._erratic_share)

    @cached_property
    def _landmarks(self) -> AnyArray:
        """The replicates' quantiles at the lower and the upper edge, and at 2.5% and 97.5%."""
        xp, edge = self._xp, self._erratic_share
        central = xp.full_like(edge, 0.025)
        return self.drawn.quantiles(xp.stack([edge, 1 - edge, central, 1 - central]))

    # Step 2: Student's interval, for few units.

    def _student_end(self, z: AnyArray, side: AnyArray, df: AnyArray) -> AnyArray:
        """With t = sqrt(w) times Student's quantile at the level of z, on a scale that fits:

            no bound     x + side * t * s
            one bound    x's distance from it is multiplied or divided by exp(t * r)
            two bounds   Wilson's end, for a proportion whose standard error is r on the logit scale

        Here r is `_relative_spread`.
        """
        xp, (least, most), estimate = self._xp, self.bounds, self.drawn.estimate[None]
        t = student_quantile(z, df) * self._widening_of_spread
        if math.isinf(least) and math.isinf(most):
            return side * (estimate + side * t * self._spread[None])
        below, above, reach = estimate - least, most - estimate, t * self._relative_spread[None]
        if math.isfinite(most - least):
            # Korn and Graubard's (1998) effective number of trials, n = below * above / s**2, in
            # Wilson's t**2 / (n + t**2). Their s is r taken back from the logit scale.
            squared_margin = (reach / (1 / below + 1 / above)) ** 2
            return side * self._wilson(estimate, 1 / (1 + below * above / squared_margin), side)
        room, away = (below, side) if math.isinf(most) else (above, -side)
        # Far from the data the log scale is a guess, so it may only double the plain reach.
        relative_margin = xp.minimum(xp.abs(xp.expm1(away * reach)), 2 * reach)
        return side * (estimate + side * room * relative_margin)

    def _df(self, side: AnyArray) -> AnyArray:
        """The degrees of freedom: the fewer of what the influences and the weights allow.

        A heavy unit that happens to lie near the mean has no influence, but its weight shows in
        `sizes.carrying`, which counts here as no less than a floor.
        """
        xp, (least, most) = self._xp, self.bounds
        is_long_tail = (side > 0) & (math.isfinite(least) and math.isinf(most))
        floor = xp.where(is_long_tail, _LEAST_DF_OF_A_LOSS, xp.full_like(side, LEAST_DF))
        return xp.minimum(self._df_of_influence[None], xp.fmax(self.sizes.carrying[None], floor))

    @cached_property
    def _df_of_influence(self) -> AnyArray:
        """The least of m - 1, the strata's `moments.df`, and 1 + 2 / v, where

            v = sum(u**4) / sum(u**2)**2 - (m - 3) / (m * (m - 1))

        estimates the relative variance of the sample's variance. A chi-square with df degrees of
        freedom has 2 / df, and matching the two is Satterthwaite's (1946) rule. Normal influences
        give about m. If three rows of a thousand carry the variance equally, v is about 1 / 3 and
        df is 7: the result is as uncertain as one from a few rows.
        """
        xp, moments, units = self._xp, self.moments, self.sizes.effective
        relative_variance = moments.concentration - (units - 3) / (units * (units - 1))
        if self._is_proportion:
            # Its variance follows from its value, which Wilson's form allows for already. So the
            # share of v that goes with the value, the squared skew, is taken off.
            relative_variance = relative_variance - (6 * moments.acceleration) ** 2
        df = xp.where(moments.df > 0, xp.minimum(moments.df, units - 1), units - 1)
        df = xp.fmin(df, 1 + 2 / xp.maximum(relative_variance, 0))
        # However heavy one unit is, the others still show how far it may lie from the truth.
        return xp.maximum(df, xp.clip(self.sizes.n_units - 1, 1, 2))

    @cached_property
    def _relative_spread(self) -> AnyArray:
        """r: the standard error of log(x - least) - log(most - x), less any infinite bound's term.

        It is the smaller of the replicates' deviation on that scale, and s times the scale's slope
        (the delta method).
        """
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
        """An end of Wilson's (1927) interval, not outward. `share` is z**2 / (trials + z**2).

        Between 0 and 1, it is the root on this side of (p - centre)**2 = z**2 p (1 - p) / trials.
        """
        below, above = centre - self.bounds[0], self.bounds[1] - centre
        shift = share * (above - below) / 2
        return centre + shift + side * self._xp.sqrt(shift**2 + share * below * above)

    # Step 3: few mistakes.

    def _unseen_mistakes_end(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """No resample shows a mistake that the sample lacks, but z**2 more trials might.

        At 95% that is about four, which is the room that Wilson's interval leaves a perfect score.
        A difference has room for them in one of its two scores, whichever moves it further.
        """
        wider, unvarying = self._xp.fmax, self._unvarying_end(z, side)
        if self.traits.trials is None:
            return unvarying
        if self.scores is None:
            return wider(unvarying, self._more_trials_end(self.drawn.estimate[None], z, side))
        first, second = (x[None] for x in self.scores)
        first_moves = self._more_trials_end(first, z, side) - side * second
        second_moves = self._more_trials_end(second, z, -side) + side * first
        return wider(unvarying, wider(first_moves, second_moves))

    def _more_trials_end(self, score: AnyArray, z: AnyArray, side: AnyArray) -> AnyArray:
        """score + (bound - score) * z**2 / (trials + z**2 / part), for the bound on this side."""
        sizes, bounds = self.sizes, self.traits.bounds
        if self.traits.trials and self.traits.trials.kind == "ranks":
            # Its mistakes come in all sizes, so the end need only reach as far as it would from
            # the opposite bound: no lower end is above that of a perfect score.
            score = _bound(bounds, -side)
        return _pulled(score, bounds, z**2 / (sizes.trials[None] + z**2 / sizes.part[None]), side)

    def _unvarying_end(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """x + (bound - x) * z**2 / (units + z**2), if no replicate differs between two bounds.

        Nothing then shows that the observations of a unit are independent, so whole units count as
        the trials: m of them, times the share of the observations that are trials.
        """
        xp, sizes, estimate = self._xp, self.sizes, self.drawn.estimate[None]
        units = sizes.effective * xp.fmin(sizes.trials / sizes.observations, 1)
        end = _pulled(estimate, self.bounds, z**2 / (units[None] + z**2), side)
        bounded = math.isfinite(self.bounds[1] - self.bounds[0])
        return xp.where(self.drawn.degenerate[None] & bounded, end, np.nan)

    # Steps 4 and 5: two kinds of metric of which more is known.

    def _distance_end(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """x + side * z * sqrt(w) * s, with the noise taken off the square of the lower end.

        Noise adds to a distance in quadrature, and a resample adds as much again. So its square is
        about mean(replicates)**2 - x**2.
        """
        xp, estimate = self._xp, self.drawn.estimate[None]
        end = xp.maximum(estimate + side * z * self._widening_of_spread * self._spread[None], 0)
        noise = xp.maximum(self.drawn.mean[None] ** 2 - estimate**2, 0)
        return side * xp.where(side < 0, xp.sqrt(xp.maximum(end**2 - noise, 0)), end)

    def _corrected_wilson_end(self, z: AnyArray, side: AnyArray) -> AnyArray:
        """Wilson's end about x + side / (2 * trials), if the trials are independent and alike."""
        xp, trials = self._xp, self.sizes.trials[None]
        centre = xp.clip(self.drawn.estimate[None] + side / (2 * trials), *self.bounds)
        end = side * self._wilson(centre, z**2 / (trials + z**2), side)
        return xp.where(self.sizes.independent[None] > 0, end, np.nan)

    @property
    def _is_proportion(self) -> bool:
        trials = self.traits.trials
        return self.scores is None and trials is not None and trials.kind == "proportion"

    @property
    def _has_interval(self) -> AnyArray:
        """It takes an estimate, a replicate, and more than one unit to resample."""
        has_estimate = ~self._xp.isnan(self.drawn.estimate)
        return (self.sizes.n_units > 1) & (self.drawn.defined > 0) & has_estimate

    @property
    def _xp(self) -> ModuleType:
        """`numpy` or `jax.numpy`."""
        return namespace(self.drawn.ordered)


def _bound(bounds: tuple[float, float], side: AnyArray) -> AnyArray:
    """The one on this side."""
    xp = namespace(side)
    return xp.where(side < 0, bounds[0], xp.full_like(side, bounds[1]))


def _pulled(
    value: AnyArray, bounds: tuple[float, float], share: AnyArray, side: AnyArray
) -> AnyArray:
    """The value moved that share of the way to a bound, outward. NaN if there is no such bound."""
    xp, room = namespace(side), _bound(bounds, side) - value
    return xp.where(xp.isfinite(room), side * (value + share * room), np.nan)
