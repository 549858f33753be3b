"""From every model's replicates to intervals, of the models and of their differences."""

import itertools
import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.bootstrapping.acceleration import accelerations
from jaxmetrics._src.bootstrapping.preparing import Setting
from jaxmetrics._src.bootstrapping.scoring import Scorer
from jaxmetrics._src.intervals import agree, interval
from jaxmetrics._src.results import Interval


@dataclass(frozen=True)
class Layout:
    """How the metrics lie along the axis of outputs, and the interval that each is to get."""

    shapes: tuple[tuple[int, ...], ...]
    methods: tuple[str, ...]
    confidence_level: float
    n_resamples: int

    def outputs(self, metrics: range) -> slice:
        bounds = [0, *itertools.accumulate(map(math.prod, self.shapes))]
        return slice(bounds[metrics.start], bounds[metrics.stop])


def summarise(
    static: tuple[tuple[Scorer, ...], Layout],
    setting: Setting,
    estimates: list[Float[Array, "models *shape"]],
    replicates: Float[Array, "at_least_n_resamples models outputs"],
    pairs: Int[Array, "pairs 2"] | None,
) -> Interval:
    """One `Interval` of shape `(models + pairs, outputs)`. A pair is its first less its second."""
    scorers, layout = static
    estimate = jnp.concatenate([x.reshape(len(x), -1) for x in estimates], axis=1)
    replicates = replicates[: layout.n_resamples]
    magnitude = jnp.zeros_like(estimate)
    if pairs is not None:
        # A difference carries the rounding of the scores that it was taken from.
        magnitude = jnp.concatenate([magnitude, jnp.abs(estimate[pairs]).max(axis=1)])
        estimate, replicates = (_with_differences(x, pairs) for x in (estimate, replicates))

    parts = []
    for metrics in _runs(scorers[0], layout):
        method, part = layout.methods[metrics.start], layout.outputs(metrics)
        acceleration = None
        if method == "bca":
            acceleration = accelerations(scorers, setting, metrics, part.stop - part.start, pairs)
        found = interval(
            estimate[..., part],
            replicates[..., part],
            method,
            layout.confidence_level,
            acceleration,
            magnitude[..., part],
        )
        parts.append(replace(found, method=""))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=-1), *parts)


def by_metric(layout: Layout, table: Interval, row: Int[Array, ""]) -> list[Interval]:
    """One model's or pair's part of `summarise`'s result, or of a subclass with more fields."""
    table = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row, x.ndim - 2, False), table)

    def of_metric(i: int) -> Interval:
        part, shape = layout.outputs(range(i, i + 1)), layout.shapes[i]
        found = jax.tree.map(lambda x: x[..., part].reshape(x.shape[:-1] + shape), table)
        return replace(found, method=layout.methods[i])

    return [of_metric(i) for i in range(len(layout.shapes))]


def _runs(scorer: Scorer, layout: Layout) -> list[range]:
    """Our metrics together, and each function apart, so that its NaN gradient spoils no other."""
    ours = len(scorer.plan.formulas)
    bounds = range(ours, len(layout.shapes) + 1)
    if layout.methods[-1] != "bca":
        bounds = range(ours, len(layout.shapes) + 1, max(len(scorer.functions), 1))
    return [range(*ends) for ends in itertools.pairwise([0, *bounds]) if ends[0] < ends[1]]


def _with_differences(
    x: Float[Array, "*n models outputs"], pairs: Int[Array, "pairs 2"]
) -> Float[Array, "*n models+pairs outputs"]:
    first, second = x[..., pairs[:, 0], :], x[..., pairs[:, 1], :]
    # Equal scores that were summed in different orders must tie, or rounding would pick a winner.
    differences = jnp.where(agree(first, second) & jnp.isfinite(first), 0, first - second)
    return jnp.concatenate([x, differences], axis=-2)
