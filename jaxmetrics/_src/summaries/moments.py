"""Means and centred sums of squares, free of cancellation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmetrics._src.core.backends import budget
from jaxmetrics._src.core.numerics import (
    Digits,
    DoubleFloat,
    along_rows,
    in_safe_units,
    ratio,
    smallest_safe,
)
from jaxmetrics._src.core.packing import unpack
from jaxmetrics._src.core.sums import sum_rows
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.summaries.base import Mergeable
from jaxmetrics._src.summaries.sums import Features, rescalings, total_weight

# One-pass sums lose this many times the rounding error before a replicate is centred afresh.
_CANCELLATION_ALLOWED = 8


class Moments(NamedTuple):
    """Of one or two variables, column by column, each in units of its `scale`."""

    weight: Any  # Of each column, where their cells have weights of their own.
    mean: DoubleFloat  # (variables, columns)
    products: Any  # (variables, variables, columns): the sums of products of deviations.
    scale: Float[Array, "variables columns"]

    @property
    def sure_products(self) -> Array:
        """NaN under weights so small that the products may have been flushed to zero."""
        vanishing = self.weight < jnp.finfo(self.products.dtype).tiny ** 0.5
        faint = jnp.diagonal(self.products).min(axis=-1) < smallest_safe()
        return jnp.where((vanishing & faint)[None, None], jnp.nan, self.products)


def _outer(x: Float[Array, "*rows v k"]) -> Float[Array, "*rows v v k"]:
    return x[..., :, None, :] * x[..., None, :, :]


def _less(values: Digits, centre: Digits) -> Array:
    return values.minus(jax.tree.map(lambda part: part[None], centre))


def _spread(weights: Array, like: Array) -> Array:
    """Weights by row or by cell, shaped to meet an array whose last axis is the columns."""
    return weights.reshape(len(weights), *(1,) * (like.ndim - 2), -1)


def _sums(weights: Array, x: Array) -> Array:
    return sum_rows(_spread(weights, x), x)


def _like(by_column: Array, x: Array) -> Array:
    return jnp.broadcast_to(by_column, x.shape)


def _centre(values: Digits, weights: Array) -> Digits:
    """Nearly the mean. It starts from a row that counts, so a constant is matched exactly."""
    values, weights = lax.stop_gradient((values, weights))
    heaviest = jnp.argmax(_spread(weights, values.rest), axis=0, keepdims=True)
    start = jax.tree.map(lambda part: jnp.take_along_axis(part, heaviest, axis=0)[0], values)
    offset = ratio(
        _sums(weights, _less(values, start)), _like(total_weight(weights), start.rest), 0
    )
    return Digits(start.pair.plus(DoubleFloat.of(offset)), start.rest)


def _recentred(weight: Array, first: Array, second: Array, centre: Digits, scale: Array) -> Moments:
    """Moments from the sums of deviations about `centre`, and of their products."""
    offset = ratio(first, _like(weight, first), 0)
    mean = centre.pair.plus(DoubleFloat.of(offset + centre.rest))
    # A sum that overflowed must not pass for a vast spread, which makes a correlation 0.
    products = second - _like(weight, second) * _outer(offset)
    return Moments(weight, mean, jnp.where(jnp.isinf(second), jnp.nan, products), scale)


@dataclass(frozen=True)
class CentredMoments(Mergeable):
    keeps_void_columns = True

    def prepare(self, weights: Array, /, *inputs: Digits) -> tuple[Digits, Array]:
        """The values as `(rows, variables, columns)`, and their scale."""
        values = jax.tree.map(lambda *parts: jnp.stack(parts, axis=1), *inputs)
        return in_safe_units(values, values.pair.high, _spread(weights, values.rest))

    def finish(self, prepared: tuple[Digits, Array], weights: Array) -> Moments:
        values, scale = prepared
        centre = _centre(values, weights)
        deviations = _less(values, centre)
        first, second = _sums(weights, deviations), _sums(weights, _outer(deviations))
        return _recentred(total_weight(weights), first, second, centre, scale)

    def for_replicates(self, prepared: tuple[Digits, Array], units: Units) -> Any:
        centre = _centre(prepared[0], units.weights)
        deviations = _less(prepared[0], centre)
        # The columns go first, where weights by cell have theirs.
        parts = (jnp.moveaxis(x, -1, 1) for x in (deviations, _outer(deviations)))
        return prepared, units, centre, Features.after_weight(units, *parts)

    def replicates(self, ready: Any, drawn: Resamples) -> Moments:
        prepared, units, centre, features = ready

        # One pass about the full data's centre serves, unless the replicate lies far from it:
        # one that missed an outlier, say, or drew a single value.
        def quickly(sums: list[Array]) -> tuple[Array, Moments]:
            first, second = (jnp.moveaxis(x, 0, -1) for x in sums[1:])
            quick = _recentred(sums[0], first, second, centre, prepared[1])
            lost = jnp.diagonal(second) > _CANCELLATION_ALLOWED * jnp.diagonal(quick.products)
            return lost.any(), quick

        # Those are done again by the row, as many at a time as a chunk of rows has room for.
        at_once = min(len(drawn.counts), max(budget().chunk // len(units.weights), 1))

        def centre_afresh(carry: tuple[Array, Moments]) -> tuple[Array, Moments]:
            start = jnp.argmax(carry[0])

            def part(x: Array) -> Array:
                return lax.dynamic_slice_in_dim(x, start, at_once)

            # Unpacked only here, so that no array of all the counts is made for a rare case.
            packed, lost = drawn.packed, part(carry[0])
            counts = part(drawn.counts) if packed is None else unpack(part(packed), units.size)
            counts = jnp.where(lost[:, None], counts, 0)  # Or the compiler lifts it from the loop.
            afresh = jax.vmap(lambda x: self.finish(prepared, units.weigh(x)))(counts)

            def updated(old: Array, new: Array) -> Array:
                new = jnp.where(along_rows(lost, new), new, part(old))
                return lax.dynamic_update_slice_in_dim(old, new, start, 0)

            return jax.tree.map(updated, carry, (jnp.zeros_like(lost), afresh))

        # Under vmap a cond always runs both branches, but a loop is skipped if none needs it.
        start = jax.vmap(quickly)(features.sums(drawn))
        return lax.while_loop(lambda carry: carry[0].any(), centre_afresh, start)[1]

    def voided(self, statistics: Moments, intact: Array) -> Moments:
        mean = jax.tree.map(lambda x: jnp.where(_like(intact, x), x, jnp.nan), statistics.mean)
        return statistics._replace(mean=mean)

    def to_state(self, statistics: Moments) -> Moments:
        weight, mean, products, scale = statistics
        return Moments(DoubleFloat.of(weight), mean, DoubleFloat.of(products), scale)

    def merge(self, first: Moments, second: Moments) -> Moments:
        """The pairwise update of Chan, Golub and LeVeque (1979)."""
        # The lighter side moves the heavier one's mean, so an empty side changes nothing.
        swap = first.weight.high < second.weight.high
        heavy = jax.tree.map(lambda a, b: jnp.where(_like(swap, a), b, a), first, second)
        light = jax.tree.map(lambda a, b: jnp.where(_like(swap, a), a, b), first, second)
        scale, a, b = rescalings(heavy.scale, light.scale, _nonzero(heavy), _nonzero(light))
        weight = heavy.weight.plus(light.weight)
        share = ratio(light.weight.rounded, weight.rounded, 0)
        gap = light.mean.scaled(b).minus(heavy.mean.scaled(a))
        between = _outer(gap) * _like(heavy.weight.rounded * share, _outer(gap))
        within = heavy.products.scaled(_outer(a)).plus(light.products.scaled(_outer(b)))
        mean = heavy.mean.scaled(a).plus(DoubleFloat.of(gap * _like(share, gap)))
        return Moments(weight, mean, within.plus(DoubleFloat.of(between)), scale)

    def from_state(self, state: Moments) -> Moments:
        return Moments(state.weight.rounded, state.mean, state.products.rounded, state.scale)


def _nonzero(state: Moments) -> Array:
    varies = jnp.diagonal(state.products.high).T != 0
    return _like(state.weight.high > 0, varies) & ((state.mean.high != 0) | varies)
