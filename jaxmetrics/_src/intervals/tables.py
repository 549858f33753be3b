"""One metric's numbers for every model, and their differences for every pair, as tables."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.numerics import flat, namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.distributions.derivatives import without_derivative
from jaxmetrics._src.distributions.distribution import Distribution, agree
from jaxmetrics._src.intervals.bands import Band
from jaxmetrics._src.intervals.evidence import Evidence, InfluenceMoments, Sizes
from jaxmetrics._src.intervals.inference import Inference
from jaxmetrics._src.intervals.rule import IntervalRule
from jaxmetrics._src.results.types import Difference, Interval

# Pairs are taken so many replicates at a time, so that all of theirs are never held at once.
_NUMBERS_AT_ONCE = 2**21


class EntryTable(NamedTuple):
    """A row for each model or subgroup, and a column for each of the metric's outputs."""

    estimate: Float[AnyArray, "rows outputs"]
    replicates: Float[AnyArray, "n_resamples rows outputs"]
    sizes: Sizes
    moments: InfluenceMoments

    @classmethod
    def of(cls, evidence: Evidence, slice_axes: int, replicates: AnyArray) -> Self:
        xp, models = namespace(replicates), len(evidence.sizes)
        estimate = flat(evidence.values, 1 + slice_axes).reshape(models, -1)
        unknown = xp.zeros((*estimate.shape, len(InfluenceMoments._fields)), estimate.dtype)
        moments = _fields(unknown if evidence.moments is None else evidence.moments)
        return cls(
            estimate, replicates, Sizes(*_fields(evidence.sizes)), InfluenceMoments(*moments)
        )

    def map(self, function: Callable[[AnyArray], AnyArray]) -> Self:
        return jax.tree.map(function, self)

    def with_rows(self, count: int) -> Self:
        """The same entries, cut into so many rows."""
        return self.map(lambda x: x.reshape(*x.shape[:-2], count, -1))

    def intervals(self, rule: IntervalRule) -> Interval:
        """A row's entries hold at once, if any are to."""
        drawn = Distribution.of(self.estimate, self.replicates)
        band = (
            Band.of(drawn, self.sizes.n_units, rule.sides, len(self.estimate))
            if rule.simultaneous
            else None
        )
        return Inference(rule, drawn, self.sizes, self.moments, band=band).interval

    def differences(
        self, rule: IntervalRule, pairs: Int[AnyArray, "pairs 2"], moments: InfluenceMoments
    ) -> Difference:
        """Of each pair's first row less its second, without replicates or adjustment.

        All of them hold at once, if any are to.
        """
        xp = namespace(self.estimate)
        step = max(_NUMBERS_AT_ONCE // self.replicates[:, 0].size, 1) if xp is np else len(pairs)
        chunks = [slice(start, start + step) for start in range(0, len(pairs), step)]

        def inference(chunk: slice) -> Inference:
            return self._paired(rule, pairs[chunk], jax.tree.map(lambda x: x[chunk], moments))

        band = None
        if rule.simultaneous:
            each = (
                Band.of(x.drawn, x.sizes.n_units, rule.sides, 1) for x in map(inference, chunks)
            )
            band = functools.reduce(Band.joined, each)
        found = [_tested(replace(inference(chunk), band=band)) for chunk in chunks]
        return found[0] if len(found) == 1 else jax.tree.map(lambda *x: xp.concatenate(x), *found)

    def _paired(self, rule: IntervalRule, pairs: AnyArray, moments: InfluenceMoments) -> Inference:
        xp, (first, second) = namespace(self.estimate), pairs.T
        scores = self.estimate[first], self.estimate[second]
        replicates = difference(self.replicates[:, first], self.replicates[:, second])
        # A difference carries the rounding of the scores that it was taken from.
        drawn = Distribution.of(difference(*scores), replicates, xp.maximum(*map(abs, scores)))
        # It is as uncertain as the one of them that has less data.
        sizes = Sizes(*(x[pairs].min(axis=1) for x in self.sizes))
        return Inference(rule, drawn, sizes, moments, scores)


def pair_moments(
    evidence: Evidence, table: EntryTable, scores: Interval, pairs: Int[AnyArray, "pairs 2"]
) -> InfluenceMoments:
    """The program finds them where two rows share units. Otherwise they follow from the rows'."""
    if evidence.pair_moments is not None:
        return InfluenceMoments(*_fields(evidence.pair_moments))
    signs = np.array([1, -1], table.estimate.dtype)[:, None, None]
    return jax.tree.map(lambda x: x[pairs.T], table.moments).of_sum(
        signs * scores.std_error[pairs.T]
    )


def difference(first: AnyArray, second: AnyArray) -> AnyArray:
    """Equal scores that were summed in other orders must tie, or rounding would pick a winner."""
    xp = namespace(first)
    return xp.where(agree(first, second) & xp.isfinite(first), 0, first - second)


def adjusted(rule: IntervalRule, differences: Difference) -> Difference:
    # The p-values of simultaneous intervals are adjusted already, and for more than the pairs.
    if rule.correction is None or (rule.simultaneous and rule.method == "expanded"):
        return differences
    return replace(differences, p_adjusted=cast(Array, holm(differences.p_value)))


def _tested(paired: Inference) -> Difference:
    p = without_derivative(paired.p_value, paired.drawn.estimate)
    changed: dict[str, Any] = {"replicates": None, "p_value": p, "p_adjusted": p}
    return Difference(**vars(paired.interval) | changed)


def _fields(x: AnyArray) -> AnyArray:
    return namespace(x).moveaxis(x, -1, 0)


def holm(p: Float[AnyArray, "pairs outputs"]) -> Float[AnyArray, "pairs outputs"]:
    """Holm's (1979) step-down adjustment. A pair without a p-value was not tested."""
    xp = namespace(p)
    order = xp.argsort(p, axis=0)
    tested = (~xp.isnan(p)).sum(axis=0, dtype=p.dtype, keepdims=True)
    steps = xp.take_along_axis(p, order, 0) * (tested - xp.arange(len(p), dtype=p.dtype)[:, None])
    rising = xp.minimum(1, xp.maximum.accumulate(xp.nan_to_num(steps), axis=0))
    return xp.where(xp.isnan(p), np.nan, xp.take_along_axis(rising, xp.argsort(order, axis=0), 0))
