"""Summaries for metrics that are formulas of weighted means, be they ours or the caller's.

Their statistics lie along a last axis: the total weight, and then the sum of each feature.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree, Shaped

from jaxmetrics._src.core.numerics import flat, ratio, working_float
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.traces import RowFunction
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.inputs.batch import keep_rows
from jaxmetrics._src.summaries.base import Kernel
from jaxmetrics._src.summaries.sums import Sums, Terms


def with_ones(*features: Shaped[Array, "*rows"]) -> Float[Array, "*rows k"]:
    """Features along a last axis, after the one whose weighted sum is the total weight."""
    ones = jnp.ones(features[0].shape, working_float())
    return jnp.stack([ones, *(x.astype(ones.dtype) for x in features)], axis=-1)


def means_of(sums: Float[Array, "*columns k"]) -> Float[Array, "*columns features"]:
    return ratio(sums[..., 1:], sums[..., :1])


def first_mean(sums: Float[Array, "*columns k"]) -> Float[Array, ""]:
    """The mean of the first feature, averaged over any columns."""
    return means_of(sums)[..., 0].mean()


def mean_if_all_defined(sums: Float[Array, " 3"]) -> Float[Array, ""]:
    """Of a value, and a feature that marks the rows which have none."""
    return jnp.where(sums[2] > 0, jnp.nan, first_mean(sums))


@dataclass(frozen=True)
class RowMeans(Sums):
    """`features` gives a tuple of arrays, each with a number for each row or each cell.

    Columns are averaged at once, unless their cells have weights of their own.
    """

    features: Callable[..., tuple[Array, ...]]

    def terms(self, weights: Array, /, *inputs: PyTree) -> Float[Array, "rows *k"]:
        features = with_ones(*self.features(*inputs))
        return features.mean(axis=1) if features.ndim > weights.ndim + 1 else features


@dataclass(frozen=True)
class ListMeans(Sums):
    """For features of a row's columns taken together, such as the rank of its best candidate.

    `features` is given which cells count before the inputs, and returns `with_ones` of its own.
    A row weighs the mean weight of those cells.
    """

    features: Callable[..., Array]

    def terms(self, weights: Array, /, *inputs: PyTree) -> Float[Array, "rows k"]:
        shape = jax.tree.leaves(inputs)[0].shape[:2]
        if weights.ndim == 1:
            return self.features(jnp.ones(shape, bool), *inputs)
        present = weights > 0
        size = present.sum(axis=1, keepdims=True, dtype=weights.dtype)
        features = self.features(present, *inputs).astype(weights.dtype)
        return jnp.where(size > 0, ratio(features, size, 0), 0)

    def finish(self, prepared: Terms, weights: Array) -> Array:
        return prepared.sums(weights if weights.ndim == 1 else total(weights))

    def for_replicates(self, prepared: Terms, units: Units) -> Kernel:
        return super().for_replicates(prepared, units.joined(1))


@dataclass(frozen=True)
class DefinedMeans(Sums):
    """Of the caller's function, which sees the data in its own shape and may return any pytree."""

    per_row: RowFunction
    axes: int  # Of observations, in what it returns.
    has_columns: bool

    @property
    def identity(self) -> Hashable:
        """A checkpoint has sums for each function, even for two that compute the same."""
        return self, self.per_row.function

    def terms(self, weights: Array, /, *inputs: Array) -> Float[Array, "rows *k"]:
        parts = jax.tree.map(lambda x: jnp.asarray(x, weights.dtype), self.per_row(*inputs))
        features = lax.collapse(flat(parts, self.axes + self.has_columns), 0, self.axes)
        # A masked row was zeroed, and the function may have divided by that.
        features = keep_rows(weights > 0, features)
        return jnp.concatenate([jnp.ones_like(features[..., :1]), features], axis=-1)
