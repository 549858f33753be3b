"""Correlations of ranks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.indexing import invert, take_along_rows
from jaxmetrics._src.core.numerics import ratio, root
from jaxmetrics._src.core.packing import LANES, in_blocks
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.lanes import add_up
from jaxmetrics._src.summaries.ranking import Ranking
from jaxmetrics._src.summaries.runs import ByLane, Layout, Runs, Weights, grand_total, lane_major


def correlation(xy: Array, xx: Array, yy: Array) -> Array:
    # Two roots would round a perfect correlation off 1. The mean has their product's slope there.
    spread = jnp.where(xx == yy, xx / 2 + yy / 2, root(xx) * root(yy))
    return jnp.clip(ratio(xy, spread), -1, 1)


class _InBlocks(NamedTuple):
    runs: list[Runs]
    layouts: list[Layout]
    places: Int[Array, "lanes blocks"]  # Of the first ranking's rows in the second.


@dataclass(frozen=True)
class RankCorrelation(Summary):
    def prepare(self, weights: Array, /, *inputs: Any) -> list[Ranking]:
        return [Ranking.of(keys) for keys in inputs]

    def finish(self, prepared: list[Ranking], weights: Array) -> Float[Array, ""]:
        unit = ratio(1.0, total(weights), 0)
        x, y = (
            ranking.answering_by_row().balance(ranking.arrange_weights(weights)) * unit
            for ranking in prepared
        )
        return correlation(*total(weights[None] * jnp.stack([x * y, x * x, y * y])) * unit)

    def for_replicates(self, prepared: list[Ranking], units: Units) -> _InBlocks:
        first, second = prepared
        rows = jnp.arange(len(units.weights), dtype=jnp.int32)
        places = first.arrange(rows if second.order is None else invert(second.order))
        return _InBlocks(
            [Runs.of(ranking) for ranking in prepared],
            [Layout.of(units, ranking.order) for ranking in prepared],
            lane_major(in_blocks(places).T, len(rows)),
        )

    def replicates(self, ready: _InBlocks, drawn: Resamples) -> Float[Array, " replicates"]:
        first, second = (layout.weights(drawn) for layout in ready.layouts)
        x, y = map(Runs.balance, ready.runs, (first, second))

        def products(weights: Weights, x: ByLane, y: ByLane) -> Array:
            return grand_total(add_up(map(lax.mul, map(lax.mul, weights.by_lane(), x), y)))

        stored = written_out(jnp.concatenate(y, axis=1))
        y = jnp.split(stored, LANES, axis=1)
        y_by_x = jnp.split(written_out(take_along_rows(stored, ready.places.ravel())), LANES, 1)
        return correlation(
            products(first, x, y_by_x), products(first, x, x), products(second, y, y)
        )
