"""The places where a threshold can cut one column of scores, which is never inside a tie."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmetrics._src.core.numerics import along_rows, ratio
from jaxmetrics._src.core.slices import Segmentation
from jaxmetrics._src.core.sums import take_weights
from jaxmetrics._src.summaries.ranking import RankedLabels, Ranking, RunningTotals, lenient


def cuts_of(ranking: Ranking, falling: bool) -> Int[Array, " places"]:
    """For each place between rows, the last one so far that is not inside a tie."""
    first = len(ranking.last) - 1 - ranking.last[::-1] if falling else ranking.first
    return jnp.pad(first, (0, 1), constant_values=len(first))


class Thresholds(NamedTuple):
    """The rows in the order in which a threshold passes them."""

    positives: Float[Array, " rows"]  # Their weights.
    negatives: Float[Array, " rows"]
    cuts: Int[Array, " places"]
    segments: Segmentation

    @classmethod
    def of(cls, ranked: RankedLabels, weights: Array, *, falling: bool) -> Self:
        ranking, positive = ranked
        weights, segments = ranking.arrange_weights(weights), ranking.segments
        if falling:
            weights, positive, segments = weights[::-1], positive[::-1], segments.reversed()
        return cls(
            weights * positive, weights * (1 - positive), cuts_of(ranking, falling), segments
        )

    def passed(self) -> tuple[RunningTotals, RunningTotals]:
        """The positive and the negative weight that the threshold has passed at each place."""
        return (
            RunningTotals.of(self.positives, self.segments),
            RunningTotals.of(self.negatives, self.segments),
        )

    def ahead(self) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
        """The positive and the negative weight from each row on.

        It is summed from the far end, since a difference from the total would lose the few rows
        there.
        """
        after = functools.partial(self.segments.sums_before, reverse=True)
        return after(self.positives) + self.positives, after(self.negatives) + self.negatives


def share_gained(gained: Array, to_gain: Array, to_spend: Array) -> Array:
    """Of one class, at a cut. It is NaN if the other class is absent."""
    to_gain, to_spend = along_rows(to_gain, gained), along_rows(to_spend, gained)
    return jnp.where(to_spend > 0, jnp.minimum(ratio(gained, to_gain), 1), jnp.nan)


class Admitted(NamedTuple):
    """For each row in ascending order, the weight that a threshold just below its score admits."""

    hits: Float[Array, " rows"]
    false_alarms: Float[Array, " rows"]
    positives: Float[Array, "*slices"]  # These two are the totals.
    negatives: Float[Array, "*slices"]

    @classmethod
    def of(cls, rising: Thresholds) -> Self:
        ahead = rising.ahead()
        hits, false_alarms = (take_weights(x, rising.cuts[:-1]) for x in ahead)
        positives, negatives = (rising.segments.at_end(x, reverse=True) for x in ahead)
        return cls(hits, false_alarms, positives, negatives)

    def is_precise(self, allowed: Float[Array, ""]) -> Bool[Array, " rows"]:
        """Whether at most this share of what is admitted is false."""
        return self.false_alarms <= allowed * (self.hits + self.false_alarms)


def for_each_target(
    function: Callable[[Array], Array], allowed: float | tuple[float, ...]
) -> Float[Array, "*slices_and_targets"]:
    """`function` takes the share of mistakes that one target allows."""
    shares = jnp.asarray(lenient(allowed))
    return jax.vmap(function, out_axes=-1)(shares) if shares.ndim else function(shares)
