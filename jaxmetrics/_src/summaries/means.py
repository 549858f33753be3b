"""Summaries of values, a column at a time: their means, totals and extremes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree, Shaped, UInt32

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import (
    DoubleFloat,
    along_rows,
    flat,
    nan_unless,
    ratio,
    working_float,
)
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.traces import RowFunction
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.inputs.batch import keep_rows
from jaxmetrics._src.summaries.base import Kernel, Mergeable
from jaxmetrics._src.summaries.sums import Converted, Sums, Terms, features_of

# --------------------------------------------------------------------------------------------------
# Summaries for metrics that are formulas of weighted means, be they ours or the caller's.
#
# Their statistics lie along a last axis: the total weight, and then the sum of each feature.
# --------------------------------------------------------------------------------------------------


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


# --------------------------------------------------------------------------------------------------
# Sums that are exact for integers, such as a count of tokens, however large they grow.
# --------------------------------------------------------------------------------------------------


_WORD = 2.0**32
# Below this, a sum of floats is surely nearer to the truth than half a word.
_MOST = 2.0**48


class Addends(NamedTuple):
    """What `Totals` prepares."""

    terms: Terms
    words: UInt32[Array, "rows columns"]  # The values modulo 2**32, if they are whole.


@dataclass(frozen=True)
class Totals(Mergeable[Addends, DoubleFloat]):
    """The sum of each column, which is exact if the values and the weights are whole.

    A sum of floats has the right first digits, and one of integers that wrap at 2**32 the right
    last ones. Their difference modulo 2**32 is thus what the floats missed, and it becomes the low
    part of the result.
    """

    def prepare(self, weights: Array, slices: Slicing, values: DoubleFloat) -> Addends:
        high, low = lax.stop_gradient(values)
        return Addends(Terms(values.high, slices), _last_word(high) + _last_word(jnp.round(low)))

    def finish(self, prepared: Addends, weights: Array) -> DoubleFloat:
        terms, words = prepared
        rough = terms.sums(weights)
        counts, near = lax.stop_gradient((weights, rough))
        exact = terms.slices.wrapped_totals(words * along_rows(_last_word(counts), words))
        missed = (exact - _last_word(near)).view(jnp.int32).astype(rough.dtype)
        is_whole = jnp.all(counts % 1 == 0) & jnp.all(terms.features % 1 == 0, axis=0)
        usable = jnp.broadcast_to(is_whole, near.shape) & (jnp.abs(near) < _MOST)
        return DoubleFloat(rough, jnp.where(usable, missed, 0))

    def for_replicates(self, prepared: Addends, units: Units) -> Kernel:
        sums = features_of(units, prepared.terms.slices, prepared.terms.features)
        return Converted(sums, _as_double)

    @property
    def keeps_void_columns(self) -> bool:
        return True

    def voided(self, statistics: DoubleFloat, intact: Array) -> DoubleFloat:
        return nan_unless(intact, statistics)

    def to_state(self, statistics: DoubleFloat) -> DoubleFloat:
        return statistics

    def from_state(self, state: DoubleFloat) -> DoubleFloat:
        return state


def _as_double(sums: Array) -> DoubleFloat:
    """The disk cache can find a function by its name, but not a bound method."""
    return DoubleFloat.of(sums)


def _last_word(whole: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Whole numbers modulo 2**32."""
    word = jnp.fmod(jnp.abs(whole), _WORD).astype(jnp.uint32)
    return jnp.where(whole < 0, -word, word)


# --------------------------------------------------------------------------------------------------
# The greatest value of each column.
# --------------------------------------------------------------------------------------------------


class Values(NamedTuple):
    """What `Greatest` prepares."""

    values: Float[Array, "rows columns"]
    slices: Slicing


@exportable
class Peak(NamedTuple):
    value: Float[Array, "*slices columns"]  # It is 0 where no row was `seen`.
    seen: Bool[Array, "*slices columns"]


@dataclass(frozen=True)
class Greatest(Mergeable[Values, Peak]):
    """The greatest value of each column, among the rows that have any weight."""

    def prepare(self, weights: Array, slices: Slicing, values: Array) -> Values:
        return Values(values, slices)

    def finish(self, prepared: Values, weights: Array) -> Peak:
        values, slices = prepared
        counted = jnp.broadcast_to(along_rows(weights > 0, values), values.shape)
        candidates = jnp.where(counted, values, -jnp.inf)
        rows = slices.argmax(candidates)
        peaks = jnp.take_along_axis(candidates, rows.reshape(-1, values.shape[1]), axis=0)
        seen = slices.wrapped_totals(counted.astype(jnp.uint32)) > 0
        return Peak(jnp.where(seen, peaks.reshape(rows.shape), 0), seen)

    @property
    def keeps_void_columns(self) -> bool:
        return True

    def voided(self, statistics: Peak, intact: Array) -> Peak:
        return Peak(nan_unless(intact, statistics.value), statistics.seen | ~intact)

    def to_state(self, statistics: Peak) -> Peak:
        return statistics

    def merge(self, first: Peak, second: Peak) -> Peak:
        seen = first.seen | second.seen
        greater = jnp.maximum(*(jnp.where(x.seen, x.value, -jnp.inf) for x in (first, second)))
        return Peak(jnp.where(seen, greater, 0), seen)

    def from_state(self, state: Peak) -> Peak:
        return state
