"""The weight of the pairs that two rankings order differently, with no step over all pairs.

The rows are cut by their second rank into a few equal parts, each part again, and so on. A pair is
counted at the level that parts it. There, tiles of neighbours in the first ranking are compared
inside by a matmul, and with one another by prefix sums of the weight that each has in each part.
"""

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.indexing import invert, take, take_weights
from jaxmetrics._src.core.numerics import Products, scale_of
from jaxmetrics._src.core.segments import OneSegment, Segmentation
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.inputs.keys import SortKeys
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import Ranking, run_bounds, run_starts, sort_order

# Long tiles make few levels, but a level's table holds a tile and more for each row.
_TILE, _SHORT_TILE, _MANY_ROWS = 64, 16, 2**17
_MOST_PARTS = 16


def _shape(rows: int) -> tuple[int, int, int]:
    """The rows of a tile, the parts of a group, and how often groups are cut to fit in a tile."""
    tile = min(rows, _TILE if rows <= _MANY_ROWS else _SHORT_TILE)
    tiles = -(-rows // tile)
    cuts = next(i for i in range(32) if _MOST_PARTS**i >= tiles)
    return tile, next(x for x in range(1, _MOST_PARTS + 1) if x**cuts >= tiles), cuts


class Level(NamedTuple):
    """Groups of rows of neighbouring rank. One past the last row stands for none."""

    rows: Int[Array, "groups tiles tile"]  # Each group's in rising order.
    parts: Int[Array, "groups tiles tile"]


def levels_of(by_rank: Int[Array, " rows"]) -> list[Level]:
    size = len(by_rank)
    tile, parts, cuts = _shape(size)
    ranks = jnp.pad(invert(by_rank), (0, 1))

    def level(group: int, part: int) -> Level:
        length = min(group, size + -size % tile)
        rows = jnp.pad(by_rank, (0, -size % length), constant_values=size).reshape(-1, length)
        rows = lax.sort(rows, is_stable=False).reshape(len(rows), -1, tile)
        return Level(rows, (take(ranks, rows) % group // part).astype(jnp.int8))

    sizes = [1, *(tile * parts**i for i in range(cuts + 1))]
    return [level(group, part) for part, group in itertools.pairwise(sizes)]


def inversions(
    levels: list[Level], weights: Float[Array, " rows"], segments: Segmentation
) -> Array:
    """The weight of the pairs in which the earlier row has the higher rank, in each segment."""
    size = len(weights)
    tile, n_parts, _ = _shape(size)
    weights, earlier = jnp.pad(weights, (0, 1)), ~np.tri(tile, dtype=bool)[None, None]
    found = []
    for rows, parts in levels:
        own, spread = parts[..., None], take_weights(weights, rows)
        each = np.arange(n_parts if rows.shape[1] > 1 else 0, dtype=np.int8)[None, None, None]
        table = jnp.concatenate([earlier & (own > parts[:, :, None]), own == each, own > each], -1)
        sums = jnp.einsum(
            "gtr,gtrk->gtk", spread, table.astype(spread.dtype), precision=lax.Precision.HIGHEST
        )
        inside, in_part, above_part = jnp.split(sums, [tile, tile + each.size], axis=-1)
        in_earlier_tiles = jnp.cumsum(above_part[:, :-1], axis=1)
        if isinstance(segments, OneSegment):
            found += [
                total((inside * spread).ravel()),
                total((in_earlier_tiles * in_part[:, 1:]).ravel()),
            ]
            continue
        if each.size:
            by_part = jnp.pad(in_earlier_tiles, [(0, 0), (1, 0), (0, 0)])
            inside += jnp.where(own == each, by_part[:, :, None], 0).sum(axis=-1)
        # Both rankings go slice by slice, so the rows of every level do too.
        found.append((inside * spread).ravel()[:size])
    added = functools.reduce(operator.add, found)
    return added if isinstance(segments, OneSegment) else segments.total(added)


class Crossed(NamedTuple):
    """Rows in the order of x, and of y where x ties. A place is a count of rows that sort lower."""

    order: Int[Array, " rows"]
    x_places: Int[Array, " rows"]
    xy_places: Int[Array, " rows"]
    by_y: Int[Array, " rows"]
    y_places: Int[Array, " rows"]
    levels: list[Level]
    segments: Segmentation
    # A pair's weight is a product of two, which very large or small weights would not survive.
    unit: Float[Array, "*slices"]


@dataclass(frozen=True)
class KendallTau(Summary[Crossed, Products]):
    def prepare(
        self, weights: Array, slices: Slicing, first: SortKeys, second: SortKeys
    ) -> Crossed:
        x, y = Ranking.of(first, slices), Ranking.of(second, slices)
        x_places, y_places = (ranking.answering_by_row().first for ranking in (x, y))
        _, order = lax.sort_key_val(
            y.arrange(x_places), y.arrange(jnp.arange(len(weights), dtype=jnp.int32))
        )
        y_places = take(y_places, order)
        xy_places, _ = run_bounds(run_starts(jnp.stack([x.first, y_places], axis=1)))
        # The sort is stable, so rows that tie in x or in y are no inversion.
        by_y = sort_order(y_places.astype(jnp.uint32)[:, None])
        unit = 1 / scale_of(slices.largest(weights), headroom=16)
        return Crossed(order, x.first, xy_places, by_y, y_places, levels_of(by_y), x.segments, unit)

    def finish(self, prepared: Crossed, weights: Array) -> Products:
        segments = prepared.segments
        weights = take_weights(weights, prepared.order) * segments.spread(prepared.unit)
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
