"""How well two rankings agree: Spearman's correlation, Kendall's tau and Harrell's index."""

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.numerics import Products, ratio, scale_of
from jaxmetrics._src.core.slices import OneSegment, Segmentation, Slicing
from jaxmetrics._src.core.sums import invert, take, take_along_rows, take_weights, total
from jaxmetrics._src.core.units import LANES, UnitCounts, Units, in_blocks
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Kernel, KernelCost, Reweighted, Summary
from jaxmetrics._src.summaries.packed import (
    Blocking,
    ByLane,
    Layout,
    PackedWeights,
    Runs,
    add_up,
    block_totals,
    lane_major,
)
from jaxmetrics._src.summaries.ranking import Ranking, run_bounds, run_starts, sort_order

# --------------------------------------------------------------------------------------------------
# Spearman's correlation.
# --------------------------------------------------------------------------------------------------


class TwoRankings(NamedTuple):
    """What `RankCorrelation` prepares."""

    first: Ranking
    second: Ranking
    slices: Slicing


@dataclass(frozen=True)
class RankCorrelation(Summary[TwoRankings, Products]):
    """Spearman's correlation: Pearson's, of the rows' midranks under the weights.

    `Ranking.balance` is twice a midrank less the mean one, so it is centred already. With x and y
    those of the two rankings, the correlation is Σ w x y / √(Σ w x² * Σ w y²). Three rows of weight
    1 with the balances [-2, 0, 2] and [0, -2, 2] give 4 / 8.
    """

    def prepare(self, weights: Array, slices: Slicing, x: SortKeys, y: SortKeys) -> TwoRankings:
        return TwoRankings(Ranking.of(x, slices), Ranking.of(y, slices), slices)

    def finish(self, prepared: TwoRankings, weights: Array) -> Products:
        slices = prepared.slices
        unit = ratio(1.0, slices.totals(weights), 0)

        def centred_ranks(ranking: Ranking) -> Array:
            balance = ranking.answering_by_row().balance(ranking.arrange_weights(weights))
            return balance * slices.spread(unit)

        x, y = centred_ranks(prepared.first), centred_ranks(prepared.second)
        products = slices.totals((weights[None] * jnp.stack([x * y, x * x, y * y])).T)
        return Products(*(sums * unit for sums in jnp.unstack(products, axis=-1)))

    def for_replicates(self, prepared: TwoRankings, units: Units) -> Kernel | Reweighted:
        if not units.packed:
            return super().for_replicates(prepared, units)
        return PackedRankCorrelation.of(prepared.first, prepared.second, units)


class PackedRankCorrelation(NamedTuple):
    """`RankCorrelation` from packed counts.

    Each ranking is swept in its own order. One further gather, of floats, then brings the second's
    balances into the first's order for their products.
    """

    runs: list[Runs]  # The ties of each ranking.
    layouts: list[Layout]  # They bring the counts into the order of each.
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

    @property
    def cost(self) -> KernelCost:
        return "rows" if all(x.cost == "rows" for x in self.layouts) else "gathered rows"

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


# --------------------------------------------------------------------------------------------------
# Kendall's tau and Harrell's index: counts of inversions, corrected for ties
# --------------------------------------------------------------------------------------------------


# Long tiles make few levels, but a level's table holds a tile and more for each row.
_TILE, _SHORT_TILE, _MANY_ROWS = 64, 16, 2**17
_MOST_BANDS = 16


def _tiling(rows: int) -> tuple[int, int, int]:
    """The rows of a tile, the bands of a group, and how often groups are cut to fit in a tile."""
    tile = min(rows, _TILE if rows <= _MANY_ROWS else _SHORT_TILE)
    tiles = -(-rows // tile)
    cuts = next(i for i in range(32) if _MOST_BANDS**i >= tiles)
    bands = next(x for x in range(1, _MOST_BANDS + 1) if x**cuts >= tiles)
    return tile, bands, cuts


class Level(NamedTuple):
    """One cut of `inversions`: groups of rows of neighbouring rank, each cut by rank into bands.

    The ranks [5, 0, 2, 7, 1, 6, 3, 4], in groups of 4 ranks and bands of 2, give:

        rows     1  2  4  6      0  3  5  7
        bands    0  1  0  1      0  1  1  0

    Row 2 comes before row 4 and is in a higher band, so this level counts that pair. Rows 3 and 5
    share a band, and are left to a finer level.
    """

    # Each group's, in rising order. One past the last row fills up the tiles, and has no weight.
    rows: Int[Array, "groups tiles tile"]
    bands: Int[Array, "groups tiles tile"]  # The band of each of those rows within its group.
    # If only some rows can be the earlier of a pair: their bands, and for the others 0, which is
    # above no band.
    leading_bands: Int[Array, "groups tiles tile"] | None


def levels_of(by_rank: Int[Array, " rows"], leads: Bool[Array, " rows"] | None) -> list[Level]:
    """From the finest, whose bands are single rows, to the one whose group holds all the rows."""
    size = len(by_rank)
    tile, bands, cuts = _tiling(size)
    ranks = jnp.pad(invert(by_rank), (0, 1))

    def level(group: int, band: int) -> Level:
        length = min(group, size + -size % tile)
        rows = jnp.pad(by_rank, (0, -size % length), constant_values=size).reshape(-1, length)
        rows = lax.sort(rows, is_stable=False).reshape(len(rows), -1, tile)
        bands = (take(ranks, rows) % group // band).astype(jnp.int8)
        if leads is None:
            return Level(rows, bands, None)
        return Level(rows, bands, jnp.where(take(jnp.pad(leads, (0, 1)), rows), bands, 0))

    sizes = [1, *(tile * bands**i for i in range(cuts + 1))]
    return [level(group, band) for band, group in itertools.pairwise(sizes)]


def inversions(
    levels: list[Level], weights: Float[Array, " rows"], segments: Segmentation
) -> Array:
    """The weight of the pairs in which the earlier row has the higher rank, in each segment.

    The ranks [1, 2, 0] have two such pairs, which weigh w[0] w[2] + w[1] w[2]. No step here goes
    over all pairs. The rows are cut by rank into a few equal bands, each band again, and so on. A
    pair is counted at the level that separates it. There, tiles of neighbouring rows are compared
    inside by a matmul, and with one another by prefix sums of the weight that each has in each
    band.
    """
    size = len(weights)
    tile, n_bands, _ = _tiling(size)
    weights = jnp.pad(weights, (0, 1))
    earlier = ~np.tri(tile, dtype=bool)[None, None]
    by_level = []
    for rows, bands, leading_bands in levels:
        band, tiled = bands[..., None], take_weights(weights, rows)
        leading = band if leading_bands is None else leading_bands[..., None]
        has_several_tiles = rows.shape[1] > 1
        each_band = np.arange(n_bands if has_several_tiles else 0, dtype=np.int8)[None, None, None]

        # One matmul gives three sums over a tile: for each row the weight that is inverted with
        # it, and for each band the weight in it and the weight above it.
        inverted = earlier & (leading > bands[:, :, None])
        table = jnp.concatenate([inverted, band == each_band, leading > each_band], axis=-1)
        sums = jnp.einsum(
            "gtr,gtrk->gtk", tiled, table.astype(tiled.dtype), precision=lax.Precision.HIGHEST
        )
        inside, in_band, above_band = jnp.split(sums, [tile, tile + each_band.size], axis=-1)
        in_earlier_tiles = jnp.cumsum(above_band[:, :-1], axis=1)

        if isinstance(segments, OneSegment):
            by_level += [
                total((inside * tiled).ravel()),
                total((in_earlier_tiles * in_band[:, 1:]).ravel()),
            ]
            continue
        if has_several_tiles:
            by_band = jnp.pad(in_earlier_tiles, [(0, 0), (1, 0), (0, 0)])
            inside += jnp.where(band == each_band, by_band[:, :, None], 0).sum(axis=-1)
        # Both rankings go slice by slice, so the rows of every level do too.
        by_level.append((inside * tiled).ravel()[:size])
    added = functools.reduce(operator.add, by_level)
    return added if isinstance(segments, OneSegment) else segments.total(added)


class Crossed(NamedTuple):
    """Rows in the order of x, and of y where x ties. A place is a count of rows that sort lower."""

    order: Int[Array, " rows"]  # The row that stands here.
    x_places: Int[Array, " rows"]  # Of each row by x alone,
    xy_places: Int[Array, " rows"]  # and by x and then y.
    by_y: Int[Array, " rows"]  # What brings these sorted rows into the order of y.
    y_places: Int[Array, " rows"]  # Of each row by y alone.
    levels: list[Level]  # For the `inversions` of y.
    segments: Segmentation
    # A pair's weight is a product of two, which very large or small weights would not survive.
    unit: Float[Array, "*slices"]

    @classmethod
    def of(
        cls,
        first: SortKeys,
        second: SortKeys,
        weights: Array,
        slices: Slicing,
        leads: Bool[Array, " rows"] | None = None,
    ) -> Self:
        """`leads` marks the rows that can be the earlier of an inversion, if not all can."""
        x, y = Ranking.of(first, slices), Ranking.of(second, slices)
        x_places, y_places = (ranking.answering_by_row().first for ranking in (x, y))
        _, order = lax.sort_key_val(
            y.arrange(x_places), y.arrange(jnp.arange(len(weights), dtype=jnp.int32))
        )
        y_places = take(y_places, order)
        xy_places, _ = run_bounds(run_starts(jnp.stack([x.first, y_places], axis=1)))
        # The sort is stable, so rows that tie in x or in y are no inversion.
        by_y = sort_order(y_places.astype(jnp.uint32)[:, None])
        levels = levels_of(by_y, None if leads is None else take(leads, order))
        unit = 1 / scale_of(slices.largest(weights), headroom=16)
        return cls(order, x.first, xy_places, by_y, y_places, levels, x.segments, unit)

    def arrange(self, weights: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return take_weights(weights, self.order) * self.segments.spread(self.unit)


@dataclass(frozen=True)
class KendallTau(Summary[Crossed, Products]):
    """Tau-b: (concordant - discordant) / √(pairs untied in x * pairs untied in y).

    The discordant pairs are the `inversions`, and the concordant ones are the rest of those that
    tie in neither ranking.
    """

    def prepare(
        self, weights: Array, slices: Slicing, first: SortKeys, second: SortKeys
    ) -> Crossed:
        return Crossed.of(first, second, weights, slices)

    def finish(self, prepared: Crossed, weights: Array) -> Products:
        segments, weights = prepared.segments, prepared.arrange(weights)
        before = segments.sums_before(weights)
        before_by_y = segments.sums_before(take_weights(weights, prepared.by_y))
        lower_x = take_weights(before, prepared.x_places)
        lower_y = take_weights(before_by_y, prepared.y_places)
        same_x_lower_y = take_weights(before, prepared.xy_places) - lower_x
        untied, untied_x, untied_y = (
            segments.total(weights * x) for x in (lower_y - same_x_lower_y, lower_x, lower_y)
        )
        discordant = inversions(prepared.levels, weights, segments)
        return Products(untied - 2 * discordant, untied_x, untied_y)


class FollowUp(NamedTuple):
    """Subjects crossed by time and by falling risk."""

    crossed: Crossed
    event: Bool[Array, " rows"]  # In the order of `crossed`.
    # In the order of y, the place of the first row that ties with this one in both x and y.
    yx_places: Int[Array, " rows"]


class ComparablePairs(NamedTuple):
    """Weights of pairs of subjects, in units of `Crossed.unit`."""

    misordered: Float[Array, "*slices"]  # A tie in risk counts half.
    comparable: Float[Array, "*slices"]
    every: Float[Array, "*slices"]  # Half the square of the total weight.


@dataclass(frozen=True)
class Concordance(Summary[FollowUp, ComparablePairs]):
    """The pairs of Harrell's index (Harrell and others, 1982).

    Let x be the time, with events just before the censorings that they tie with, and y the risk,
    falling. Then i and j are comparable if i is an event and x[i] < x[j], so j is in as many
    comparable pairs as there are events of a lower x. A pair is misordered if y[i] > y[j], which
    is an inversion that an event leads. The pairs that tie in y are counted as the comparable ones
    are, but within each run of equal y.
    """

    def prepare(
        self, weights: Array, slices: Slicing, time: SortKeys, event: Array, risk: SortKeys
    ) -> FollowUp:
        x = SortKeys(jnp.concatenate([time.words, (~event).astype(jnp.uint32)[:, None]], axis=1))
        crossed = Crossed.of(x, SortKeys(~risk.words), weights, slices, leads=event)
        yx_places = take(invert(crossed.by_y), crossed.xy_places)
        return FollowUp(crossed, take(event, crossed.order), yx_places)

    def finish(self, prepared: FollowUp, weights: Array) -> ComparablePairs:
        crossed, event, yx_places = prepared
        segments, weights = crossed.segments, crossed.arrange(weights)
        events = jnp.where(event, weights, 0)
        earlier = take_weights(segments.sums_before(events), crossed.x_places)
        by_y = segments.sums_before(take_weights(events, crossed.by_y))
        tied = take_weights(by_y, yx_places) - take_weights(by_y, crossed.y_places)
        inverted = inversions(crossed.levels, weights, segments)
        misordered = inverted + segments.total(weights * tied) / 2
        comparable = segments.total(weights * earlier)
        return ComparablePairs(misordered, comparable, segments.total(weights) ** 2 / 2)
