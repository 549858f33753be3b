"""Means and centred sums of squares, free of cancellation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmetrics._src.numerics import Digits, Pair, in_safe_units, ratio, smallest_safe
from jaxmetrics._src.summaries.base import Mergeable
from jaxmetrics._src.summaries.sums import Features, rescalings, sum_rows, with_ones

# One-pass sums lose this many times the rounding error before a replicate is centred afresh.
_CANCELLATION_ALLOWED = 8


class Moments(NamedTuple):
    """Of one or two variables, column by column, each in units of its `scale`."""

    weight: Any
    mean: Pair  # (variables, columns)
    products: Any  # (variables, variables, columns): the sums of products of deviations.
    scale: Float[Array, "variables columns"]

    @property
    def sure_products(self) -> Array:
        """NaN under weights so small that the products may have been flushed to zero."""
        vanishing = self.weight < jnp.finfo(self.products.dtype).tiny ** 0.5
        faint = jnp.diagonal(self.products).min(axis=-1) < smallest_safe()
        return jnp.where(vanishing & faint, jnp.nan, self.products)


class _Prepared(NamedTuple):
    values: Digits  # (rows, variables, columns)
    scale: Float[Array, "variables columns"]
    centre: Digits
    features: Features  # 1, the deviations from `centre`, and their products.


def _outer(x: Float[Array, "*rows v k"]) -> Float[Array, "*rows v v k"]:
    return x[..., :, None, :] * x[..., None, :, :]


def _less(values: Digits, centre: Digits) -> Array:
    return values.minus(jax.tree.map(lambda part: part[None], centre))


def _centre(values: Digits, weights: Array) -> Digits:
    """Nearly the mean. It starts from a row that counts, so a constant is matched exactly."""
    values, weights = lax.stop_gradient((values, weights))
    heaviest = jnp.argmax(weights)
    start = jax.tree.map(lambda part: part[heaviest], values)
    offset = ratio(sum_rows(weights, _less(values, start)), weights.sum(), 0)
    return Digits(start.pair.plus(Pair.of(offset)), start.rest)


def _recentred(weight: Array, first: Array, second: Array, centre: Digits, scale: Array) -> Moments:
    """Moments from the sums of deviations about `centre`, and of their products."""
    offset = ratio(first, weight, 0)
    mean = centre.pair.plus(Pair.of(offset + centre.rest))
    # A sum that overflowed must not pass for a vast spread, which makes a correlation 0.
    products = jnp.where(jnp.isinf(second), jnp.nan, second - weight * _outer(offset))
    return Moments(weight, mean, products, scale)


@dataclass(frozen=True)
class CentredMoments(Mergeable):
    def prepare(self, weights: Array, /, *inputs: Digits) -> _Prepared:
        values = jax.tree.map(lambda *parts: jnp.stack(parts, axis=1), *inputs)
        values, scale = in_safe_units(values, values.pair.high, weights)
        centre = _centre(values, weights)
        deviations = _less(values, centre)
        flat = [x.reshape(len(weights), -1) for x in (deviations, _outer(deviations))]
        features = Features.of(with_ones(jnp.concatenate(flat, axis=1)))
        return _Prepared(values, scale, centre, features)

    def finish(self, prepared: _Prepared, weights: Array) -> Moments:
        centre = _centre(prepared.values, weights)
        deviations = _less(prepared.values, centre)
        first, second = sum_rows(weights, deviations), sum_rows(weights, _outer(deviations))
        return _recentred(weights.sum(), first, second, centre, prepared.scale)

    def finish_replicate(self, prepared: _Prepared, weights: Array) -> Moments:
        # One pass about the full data's centre serves, unless the replicate lies far from it:
        # one that missed an outlier, say, or drew a single value.
        scale = prepared.scale
        weight, first, second = jnp.split(
            prepared.features.sum_replicate(weights), [1, 1 + scale.size]
        )
        second = second.reshape(len(scale), *scale.shape)
        quick = _recentred(weight[0], first.reshape(scale.shape), second, prepared.centre, scale)
        far = jnp.any(jnp.diagonal(second) > _CANCELLATION_ALLOWED * jnp.diagonal(quick.products))

        def centre_afresh(carry: tuple[Array, Moments]) -> tuple[Array, Moments]:
            # The weights depend on the carry so that the compiler leaves this work in the loop.
            return jnp.zeros_like(carry[0]), self.finish(prepared, jnp.where(carry[0], weights, 0))

        # Under vmap a cond would always run both branches, but a loop is skipped if none needs it.
        return lax.while_loop(lambda carry: carry[0], centre_afresh, (far, quick))[1]

    def to_state(self, statistics: Moments) -> Moments:
        weight, mean, products, scale = statistics
        return Moments(Pair.of(weight), mean, Pair.of(products), scale)

    def merge(self, first: Moments, second: Moments) -> Moments:
        """The pairwise update of Chan, Golub and LeVeque (1979)."""
        # The lighter side moves the heavier one's mean, so an empty side changes nothing.
        swap = first.weight.high < second.weight.high
        heavy = jax.tree.map(lambda a, b: jnp.where(swap, b, a), first, second)
        light = jax.tree.map(lambda a, b: jnp.where(swap, a, b), first, second)
        scale, a, b = rescalings(heavy.scale, light.scale, _nonzero(heavy), _nonzero(light))
        weight = heavy.weight.plus(light.weight)
        share = ratio(light.weight.rounded, weight.rounded, 0)
        gap = light.mean.scaled(b).minus(heavy.mean.scaled(a))
        between = _outer(gap) * (heavy.weight.rounded * share)
        within = heavy.products.scaled(_outer(a)).plus(light.products.scaled(_outer(b)))
        mean = heavy.mean.scaled(a).plus(Pair.of(gap * share))
        return Moments(weight, mean, within.plus(Pair.of(between)), scale)

    def from_state(self, state: Moments) -> Moments:
        return Moments(state.weight.rounded, state.mean, state.products.rounded, state.scale)


def _nonzero(state: Moments) -> Array:
    varies = jnp.diagonal(state.products.high).T != 0
    return (state.weight.high > 0) & ((state.mean.high != 0) | varies)
