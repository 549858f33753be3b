"""The kernels of the metrics of ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.numerics import Products, ratio, working_float
from jaxmetrics._src.core.slices import Segmentation
from jaxmetrics._src.core.sums import invert, take, take_along_rows
from jaxmetrics._src.core.units import LANES, UnitCounts, Units, in_blocks
from jaxmetrics._src.summaries.packed import (
    Blocking,
    ByLane,
    Layout,
    PackedWeights,
    Runs,
    Tally,
    add_up,
    block_totals,
    lane_major,
    selection,
)
from jaxmetrics._src.summaries.ranking import (
    Pairs,
    RankedLabels,
    Ranking,
    Score,
    cuts_of,
    lenient,
    outer,
    share_gained,
)


class PackedAreaUnderRoc(NamedTuple):
    """It counts the pairs that have one class, the upper, above the other.

    That class is the lowest row's, so that a ranking with no error either way counts exactly 0.
    """

    runs: Runs
    layout: Layout
    upper: UInt32[Array, " blocks"]
    upper_is_positive: Bool[Array, ""]
    unit: Float[Array, "*slices"]  # What the weights were multiplied by.

    @classmethod
    def of(cls, ranked: RankedLabels, units: Units, unit: Float[Array, "*slices"]) -> Self:
        (ranking, positive), blocking = ranked, Blocking.of(ranked.ranking.segments)
        lowest = take(positive, jnp.argmax(ranking.arrange(units.weights) > 0))
        upper = selection(blocking.moved(positive == lowest))
        layout = blocking.layout(units, ranking.order)
        return cls(Runs.of(ranking, blocking), layout, upper, lowest > 0, unit)

    def statistics(self, drawn: UnitCounts) -> Score:
        weights, segments = self.layout.weights(drawn), self.runs.segments
        upper, lower = weights.only(self.upper), self.runs.sweep(weights.only(~self.upper))
        twice_below = map(lax.add, lower.before_ties(), lower.after_ties())
        above = block_totals(segments, add_up(map(lax.mul, upper.by_lane(), twice_below))) / 2
        of_upper, of_lower = block_totals(segments, upper.by_block()), lower.total
        rest = jnp.maximum(of_upper * of_lower - above, 0)
        right, wrong, positives = (
            jnp.where(self.upper_is_positive, first, second)
            for first, second in ((above, rest), (rest, above), (of_upper, of_lower))
        )
        return Score(Pairs(right, wrong).area, positives / self.unit[None])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedAveragePrecision:
    runs: Runs
    layout: Layout
    positive: UInt32[Array, " blocks"]
    needs_negatives: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, ranked: RankedLabels, units: Units, needs_negatives: bool) -> Self:
        (ranking, positive), blocking = ranked, Blocking.of(ranked.ranking.segments)
        chosen = selection(blocking.moved(positive > 0))
        layout = blocking.layout(units, ranking.order)
        return cls(Runs.of(ranking, blocking), layout, chosen, needs_negatives)

    def statistics(self, drawn: UnitCounts) -> Score:
        weights, tiny = self.layout.weights(drawn), np.finfo(working_float()).tiny
        hits, misses = (
            self.runs.sweep(weights.only(x), downward=True) for x in (self.positive, ~self.positive)
        )
        right, wrong, positives = hits.after_ties(), misses.after_ties(), hits.weights.by_lane()
        admitted = [lax.max(x, tiny) for x in map(lax.add, right, wrong)]
        found, shortfall = (
            block_totals(
                self.runs.segments, add_up(map(lax.mul, positives, map(lax.div, x, admitted)))
            )
            for x in (right, wrong)
        )
        area = ratio(found, found + shortfall)
        if self.needs_negatives:
            area = jnp.where(misses.total > 0, area, jnp.nan)
        return Score(area, hits.total)


class PackedRankCorrelation(NamedTuple):
    runs: list[Runs]
    layouts: list[Layout]
    places: Int[Array, "lanes blocks"]  # Of the first ranking's rows in the second.

    @classmethod
    def of(cls, first: Ranking, second: Ranking, units: Units) -> Self:
        blocking = Blocking.of(first.segments)
        rows = jnp.arange(len(units.weights), dtype=jnp.int32)
        places = first.arrange(rows if second.order is None else invert(second.order))
        if blocking.places is not None:
            places = blocking.moved(take(blocking.places, places))
        return cls(
            [Runs.of(ranking, blocking) for ranking in (first, second)],
            [blocking.layout(units, ranking.order) for ranking in (first, second)],
            lane_major(in_blocks(places).T, len(places)),
        )

    def statistics(self, drawn: UnitCounts) -> Products:
        first, second = (layout.weights(drawn) for layout in self.layouts)
        x, y = map(Runs.balance, self.runs, (first, second))

        def products(weights: PackedWeights, x: ByLane, y: ByLane) -> Array:
            terms = map(lax.mul, map(lax.mul, weights.by_lane(), x), y)
            return block_totals(self.runs[0].segments, add_up(terms))

        stored = materialised(jnp.concatenate(y, axis=1))
        y = jnp.split(stored, LANES, axis=1)
        y_by_x = jnp.split(materialised(take_along_rows(stored, self.places.ravel())), LANES, 1)
        return Products(products(first, x, y_by_x), products(first, x, x), products(second, y, y))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedRocPoints:
    layout: Layout
    segments: Segmentation
    positive: UInt32[Array, " blocks"]
    cuts: Int[Array, " places"]  # As in `Thresholds`, with the fillers counted.
    allowed: float | tuple[float, ...] = field(metadata={"static": True})
    falling: bool = field(metadata={"static": True})

    @classmethod
    def of(
        cls, ranked: RankedLabels, units: Units, allowed: float | tuple[float, ...], falling: bool
    ) -> Self:
        (ranking, positive), blocking = ranked, Blocking.of(ranked.ranking.segments)
        cuts = cuts_of(blocking.ranking(ranking), falling)
        filler = -(len(cuts) - 1) % LANES
        # The rows that fill up the last block are the first that a falling threshold passes.
        cuts = (
            jnp.pad(cuts + filler, (filler, 0)) if falling else jnp.pad(cuts, (0, filler), "edge")
        )
        layout = blocking.layout(units, ranking.order)
        chosen = selection(blocking.moved(positive > 0))
        return cls(layout, blocking.segments, chosen, cuts, allowed, falling)

    def statistics(self, drawn: UnitCounts) -> Score:
        weights = self.layout.weights(drawn)
        positives, negatives = (
            Tally.of(weights.only(x), self.segments, falling=self.falling)
            for x in (self.positive, ~self.positive)
        )
        gained, spent = (positives, negatives) if self.falling else (negatives, positives)
        places = spent.last_within(outer(spent.total, lenient(self.allowed)))
        reached = gained.at(materialised(take(self.cuts, places)))
        return Score(share_gained(reached, gained.total, spent.total), positives.total)
