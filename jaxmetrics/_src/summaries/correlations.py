"""Correlations of ranks."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import ratio, root
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import Ranking


def correlation(xy: Array, xx: Array, yy: Array) -> Array:
    return jnp.clip(ratio(xy, root(xx) * root(yy)), -1, 1)


@dataclass(frozen=True)
class RankCorrelation(Summary):
    def prepare(self, weights: Array, /, *inputs: Any) -> list[Ranking]:
        return [Ranking.of(keys).answering_by_row() for keys in inputs]

    def finish(self, prepared: list[Ranking], weights: Array) -> Float[Array, ""]:
        total = weights.sum()
        unit = ratio(1.0, total, 0)
        x, y = (
            ranking.midranks(ranking.arrange_weights(weights)) * unit - 0.5 for ranking in prepared
        )
        xy, xx, yy = (jnp.sum(weights * product) * unit for product in (x * y, x * x, y * y))
        # The ranks of a constant are 0 up to rounding. One row that differs lifts them far above.
        constant = jnp.minimum(xx, yy) < (16 * jnp.finfo(weights.dtype).eps) ** 2
        return jnp.where(constant, jnp.nan, correlation(xy, xx, yy))
