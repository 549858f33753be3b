"""Errors of a regression that are no power of the difference."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmetrics._src.core.indexing import prefix_sums, take, take_weights
from jaxmetrics._src.core.numerics import Digits, in_safe_units
from jaxmetrics._src.inputs.keys import own_bits
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import sort_order
from jaxmetrics._src.summaries.sums import ErrorPowers

_EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class RelativeErrors(ErrorPowers):
    power: int = 1

    def prepare(self, weights: Array, /, *inputs: Digits) -> tuple[Array, Array]:
        truth, prediction = inputs
        errors = jnp.abs(prediction.minus(truth)) / jnp.maximum(jnp.abs(truth.pair.high), _EPSILON)
        return in_safe_units(errors, errors, weights)


@dataclass(frozen=True)
class MedianError(Summary):
    """Of one column. Where exactly half the weight lies below a gap, it is the gap's middle."""

    def prepare(self, weights: Array, /, *inputs: Digits) -> tuple[Array, Array]:
        truth, prediction = inputs
        errors = jnp.abs(prediction.minus(truth)).ravel()
        order = sort_order(own_bits(lax.stop_gradient(errors)).words)
        return order, take(errors, order)

    def finish(self, prepared: tuple[Array, Array], weights: Array) -> Float[Array, ""]:
        order, errors = prepared
        through = prefix_sums(take_weights(weights, order))
        rounding = 4 * np.finfo(weights.dtype).eps * np.array([-1, 1], weights.dtype)
        middle = jnp.searchsorted(through[:-1], through[-1] / 2 * (1 + rounding))
        return jnp.where(through[-1] > 0, (take(errors, middle) / 2).sum(), jnp.nan)
