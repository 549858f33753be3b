"""Spearman's correlation."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxmetrics._src.core.numerics import Products, ratio
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.base import Kernel, Reweighted, Summary
from jaxmetrics._src.summaries.packed.ranks import PackedRankCorrelation
from jaxmetrics._src.summaries.ranking import Ranking


class TwoRankings(NamedTuple):
    first: Ranking
    second: Ranking
    slices: Slicing


@dataclass(frozen=True)
class RankCorrelation(Summary[TwoRankings, Products]):
    def prepare(self, weights: Array, slices: Slicing, x: SortKeys, y: SortKeys) -> TwoRankings:
        return TwoRankings(Ranking.of(x, slices), Ranking.of(y, slices), slices)

    def finish(self, prepared: TwoRankings, weights: Array) -> Products:
        slices = prepared.slices
        unit = ratio(1.0, slices.totals(weights), 0)
        x, y = (
            ranking.answering_by_row().balance(ranking.arrange_weights(weights))
            * slices.spread(unit)
            for ranking in (prepared.first, prepared.second)
        )
        products = slices.totals((weights[None] * jnp.stack([x * y, x * x, y * y])).T)
        return Products(*(sums * unit for sums in jnp.unstack(products, axis=-1)))

    def for_replicates(self, prepared: TwoRankings, units: Units) -> Kernel | Reweighted:
        if not units.packed:
            return super().for_replicates(prepared, units)
        return PackedRankCorrelation.of(prepared.first, prepared.second, units)
