"""Means and centred sums of squares, free of cancellation, and the errors of a regression.

A variance taken as `Σ w x² - (Σ w x)² / Σ w` loses its digits if the mean is large beside the
spread. So the values are first taken about a centre c that is nearly their mean. With d = x - c:

    mean = c + Σ w d / Σ w        sum of squares = Σ w d² - (Σ w d)² / Σ w

The last term is then small. These are plain sums, so replicates can share the full data's centre
and use the kernels of `sums.py`. Values are also divided by a scale, so that squares stay in range.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmetrics._src.core.backends import (
    budget,
    by_platform,
    materialised,
    varying_axes,
    varying_over,
)
from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import (
    Digits,
    DoubleFloat,
    along_rows,
    nan_unless,
    ratio,
    smallest_safe,
)
from jaxmetrics._src.core.slices import WHOLE, Slicing, in_safe_units
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.core.units import UnitCounts, Units, unpack
from jaxmetrics._src.inputs.readers import dtype_keys
from jaxmetrics._src.summaries.base import Kernel, KernelCost, Mergeable, Summary
from jaxmetrics._src.summaries.quantiles import SortedValues
from jaxmetrics._src.summaries.ranking import RunningTotals
from jaxmetrics._src.summaries.sums import (
    Converted,
    Features,
    Terms,
    rescalings,
    weight_and_features_of,
)

# One-pass sums lose this many times the rounding error before a replicate is centred afresh.
_CANCELLATION_ALLOWED = 8


@exportable
class Moments(NamedTuple):
    """Of one or two variables, column by column, each in units of its `scale`.

    In a stored state, `weight` and `products` are `DoubleFloat`s too.
    """

    weight: Any  # Of each column, where their cells have weights of their own.
    mean: DoubleFloat  # (variables, columns)
    products: Any  # (variables, variables, columns): the sums of products of deviations.
    scale: Float[Array, "*slices variables columns"]

    @property
    def sure_products(self) -> Array:
        """NaN under weights so small that the products may have been flushed to zero."""
        vanishing = self.weight < jnp.finfo(self.products.dtype).tiny ** 0.5
        faint = jnp.diagonal(self.products).min(axis=-1) < smallest_safe()
        return jnp.where((vanishing & faint)[None, None], jnp.nan, self.products)


class ScaledValues(NamedTuple):
    """What `CentredMoments` prepares."""

    values: Digits  # (rows, variables, columns)
    scale: Float[Array, "*slices variables columns"]  # What they were divided by.
    slices: Slicing

    def sums(self, weights: Array, x: Array) -> Array:
        return self.slices.totals(x * _by_column(weights, x))

    def less(self, centre: Digits) -> Float[Array, "rows variables columns"]:
        return self.values.minus(jax.tree.map(self.slices.spread, centre))

    def centre(self, weights: Array) -> Digits:
        """Nearly each slice's mean. It starts from a row that counts, so a constant is matched."""
        scaled, weights = lax.stop_gradient((self, weights))
        rows = self.slices.argmax(_by_column(weights, self.values.rest))
        start = jax.tree.map(lambda x: _rows_by_column(x, rows), scaled.values)
        sums, weight = scaled.sums(weights, scaled.less(start)), self.slices.totals(weights)
        offset = self.slices.each(_mean_of)(sums, weight)
        return Digits(start.pair.plus(DoubleFloat.of(offset)), start.rest)

    def moments(self, weights: Array) -> Moments:
        centre = self.centre(weights)
        deviations = self.less(centre)
        sums = self.sums(weights, deviations), self.sums(weights, _outer(deviations))
        return self.recentred(self.slices.totals(weights), *sums, centre)

    def recentred(self, weight: Array, first: Array, second: Array, centre: Digits) -> Moments:
        """Moments from the sums of deviations about `centre`, and of their products."""

        def of_slice(
            weight: Array, first: Array, second: Array, centre: Digits, scale: Array
        ) -> Moments:
            offset = _mean_of(first, weight)
            mean = centre.pair.plus(DoubleFloat.of(offset + centre.rest))
            # A sum that overflowed must not pass for a vast spread, which makes a correlation 0.
            products = second - _like(weight, second) * _outer(offset)
            return Moments(weight, mean, jnp.where(jnp.isinf(second), jnp.nan, products), scale)

        return self.slices.each(of_slice)(weight, first, second, centre, self.scale)


def _outer(x: Float[Array, "*rows v k"]) -> Float[Array, "*rows v v k"]:
    return x[..., :, None, :] * x[..., None, :, :]


def _by_column(weights: Array, like: Array) -> Array:
    """Weights by row or by cell, shaped to meet an array whose last axis is the columns."""
    return weights.reshape(len(weights), *(1,) * (like.ndim - 2), -1)


def _rows_by_column(x: Float[Array, "rows v k"], rows: Int[Array, "*slices 1 _k"]) -> Array:
    taken = jnp.take_along_axis(x, rows.reshape(-1, *rows.shape[-2:]), axis=0)
    return taken.reshape(*rows.shape[:-2], *x.shape[1:])


def _like(by_column: Array, x: Array) -> Array:
    return jnp.broadcast_to(by_column, x.shape)


def _mean_of(sums: Array, weight: Array) -> Array:
    return ratio(sums, _like(weight, sums), 0)


class _MomentsKernel(NamedTuple):
    """One pass about the full data's centre, which serves unless a replicate lies far from it.

    That is one that missed an outlier, say, or drew a single value. It is done again by the row.
    In a training step, an accelerator does them all by the row, and does not stop to ask which.
    """

    scaled: ScaledValues  # With `units`, for the replicates that are done by the row.
    units: Units
    centre: Digits  # Of the full data.
    features: Features  # It sums the weight, the deviations from `centre`, and their products.

    @property
    def cost(self) -> KernelCost:
        return self.features.cost

    def statistics(self, drawn: UnitCounts) -> Moments:
        if not self.units.in_step:
            return self._mostly_in_one_pass(drawn)
        return by_platform(drawn, cpu=self._mostly_in_one_pass, accelerator=self._all_by_row)

    def _all_by_row(self, drawn: UnitCounts) -> Moments:
        """It reads the counts three times, and packed they are an eighth of the bytes."""
        packed = drawn.packed
        return self._by_row(drawn.counts if packed is None else unpack(packed, self.units.size))

    def _by_row(self, counts: Int[Array, "replicates units"]) -> Moments:
        moments = jax.vmap(lambda x: self.scaled.moments(self.units.weigh(x)))(counts)
        return varying_over(varying_axes(moments), moments)  # As the other path types them.

    def _mostly_in_one_pass(self, drawn: UnitCounts) -> Moments:
        start = jax.vmap(self._in_one_pass)(*self.features.statistics(drawn))
        start = varying_over(varying_axes(start), start)
        # Under vmap a cond always runs both branches, but a loop is skipped if none needs it.
        _, moments = lax.while_loop(
            lambda carry: carry[0].any(), lambda carry: self._centred_afresh(drawn, *carry), start
        )
        return moments

    def _in_one_pass(self, weight: Array, sums: tuple[Array, Array]) -> tuple[Array, Moments]:
        """Whether too many digits cancelled, and the moments."""
        first, second = (jnp.moveaxis(x, len(self.scaled.slices.shape), -1) for x in sums)
        quick = self.scaled.recentred(weight, first, second, self.centre)
        about_centre, about_mean = (jnp.diagonal(x, 0, -3, -2) for x in (second, quick.products))
        return jnp.any(about_centre > _CANCELLATION_ALLOWED * about_mean), quick

    def _centred_afresh(
        self, drawn: UnitCounts, pending: Bool[Array, " replicates"], moments: Moments
    ) -> tuple[Array, Moments]:
        """Redo the first pending replicates, as many as a chunk of rows has room for."""
        units, start = self.units, jnp.argmax(pending)
        at_once = min(len(pending), max(budget().chunk // len(units.weights), 1))

        def window(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, at_once)

        # Unpacked only here, so that no array of all the counts is made for a rare case.
        packed, lost = drawn.packed, window(pending)
        counts = window(drawn.counts) if packed is None else unpack(window(packed), units.size)
        counts = jnp.where(lost[:, None], counts, 0)  # Or the compiler lifts it from the loop.
        afresh = self._by_row(counts)

        def updated(old: Array, new: Array) -> Array:
            new = jnp.where(along_rows(lost, new), new, window(old))
            return lax.dynamic_update_slice_in_dim(old, new, start, 0)

        return jax.tree.map(updated, (pending, moments), (jnp.zeros_like(lost), afresh))


Prepared = TypeVar("Prepared")


class _StoredAsMoments(Mergeable[Prepared, Moments]):
    """The form of state that `CentredMoments` and `Means` share."""

    @property
    def keeps_void_columns(self) -> bool:
        return True

    def voided(self, statistics: Moments, intact: Array) -> Moments:
        mean = jax.tree.map(lambda x: jnp.where(_like(intact, x), x, jnp.nan), statistics.mean)
        return statistics._replace(mean=mean)

    def to_state(self, statistics: Moments) -> Moments:
        weight, mean, products, scale = statistics
        return Moments(DoubleFloat.of(weight), mean, DoubleFloat.of(products), scale)

    def from_state(self, state: Moments) -> Moments:
        return Moments(state.weight.rounded, state.mean, state.products.rounded, state.scale)


@dataclass(frozen=True)
class CentredMoments(_StoredAsMoments[ScaledValues]):
    """The `Moments` of its one or two inputs, by the formulas at the top of this file."""

    def prepare(self, weights: Array, slices: Slicing, /, *inputs: Digits) -> ScaledValues:
        values = jax.tree.map(lambda *parts: jnp.stack(parts, axis=1), *inputs)
        weights = _by_column(weights, values.rest)
        return ScaledValues(*in_safe_units(values, values.pair.high, weights, slices), slices)

    def finish(self, prepared: ScaledValues, weights: Array) -> Moments:
        return prepared.moments(weights)

    def for_replicates(self, prepared: ScaledValues, units: Units) -> Kernel:
        centre = prepared.centre(units.weights)
        deviations = prepared.less(centre)
        # The columns go first, where weights by cell have theirs.
        parts = tuple(jnp.moveaxis(x, -1, 1) for x in (deviations, _outer(deviations)))
        features = weight_and_features_of(units, prepared.slices, parts)
        return _MomentsKernel(prepared, units, centre, features)

    def merge(self, first: Moments, second: Moments) -> Moments:
        """The pairwise update of Chan, Golub and LeVeque (1979).

        With `gap` the light side's mean less the heavy side's, and `share` its part of the weight:

            mean = heavy mean + share * gap
            products = those within both sides + heavy weight * share * gap²
        """
        # The lighter side moves the heavier one's mean, so an empty side changes nothing.
        swap = first.weight.high < second.weight.high
        heavy = jax.tree.map(lambda a, b: jnp.where(_like(swap, a), b, a), first, second)
        light = jax.tree.map(lambda a, b: jnp.where(_like(swap, a), a, b), first, second)
        used = _nonzero(heavy), _nonzero(light)
        scale, heavy_factor, light_factor = rescalings(heavy.scale, light.scale, *used)
        weight = heavy.weight.plus(light.weight)
        share = ratio(light.weight.rounded, weight.rounded, 0)
        gap = light.mean.scaled(light_factor).minus(heavy.mean.scaled(heavy_factor))
        between = _outer(gap) * _like(heavy.weight.rounded * share, _outer(gap))
        within_heavy = heavy.products.scaled(_outer(heavy_factor))
        within = within_heavy.plus(light.products.scaled(_outer(light_factor)))
        mean = heavy.mean.scaled(heavy_factor).plus(DoubleFloat.of(gap * _like(share, gap)))
        return Moments(weight, mean, within.plus(DoubleFloat.of(between)), scale)


def _nonzero(state: Moments) -> Array:
    """Whether each variable and column has met a value other than 0, so that its scale counts."""
    varies = jnp.diagonal(state.products.high).T != 0
    return _like(state.weight.high > 0, varies) & ((state.mean.high != 0) | varies)


class Deviations(NamedTuple):
    """Values less a centre, in units of a scale."""

    terms: Terms
    centre: Float[Array, " columns"]
    scale: Float[Array, " columns"]


def _means(totals: tuple[Array, Array], centre: Array, scale: Array) -> Moments:
    """From the weight and the deviations' sums. Axes of replicates and of slices come first."""
    weight, sums = totals
    offset = ratio(sums, along_rows(weight, sums), 0)[..., None, :]
    mean = DoubleFloat(_like(centre, offset), offset)
    return Moments(weight, mean, jnp.zeros_like(offset[..., None, :]), _like(scale, offset))


@dataclass(frozen=True)
class Means(_StoredAsMoments[Deviations]):
    """The mean of one variable. Checkpoints hold it as `Moments`, whose products it leaves at 0."""

    def prepare(self, weights: Array, slices: Slicing, values: DoubleFloat) -> Deviations:
        # Nothing is squared, so one scale serves slices that differ by as much as 1e47.
        (high, low), scale = in_safe_units(values, values.high, weights, WHOLE)
        # The point of the values' range that is nearest to 0. A constant then comes back exactly,
        # and unlike the mean it cannot lie far from a resample that missed an outlier.
        counted = jnp.broadcast_to(along_rows(weights > 0, high), high.shape)
        least = jnp.where(counted, high, jnp.inf).min(axis=0)
        most = jnp.where(counted, high, -jnp.inf).max(axis=0)
        centre = lax.stop_gradient(jnp.where(least <= most, jnp.clip(0, least, most), 0))
        return Deviations(Terms((high - centre[None]) + low, slices), centre, scale)

    def finish(self, prepared: Deviations, weights: Array) -> Moments:
        terms, centre, scale = prepared
        return _means((terms.slices.totals(weights), terms.sums(weights)), centre, scale)

    def for_replicates(self, prepared: Deviations, units: Units) -> Kernel:
        (deviations, slices), centre, scale = prepared
        return Converted(weight_and_features_of(units, slices, deviations), _means, (centre, scale))

    def merge(self, first: Moments, second: Moments) -> Moments:
        # The lighter side moves the heavier one's mean, so an empty side changes nothing.
        weight, swap = first.weight.plus(second.weight), first.weight.high < second.weight.high
        used = first.mean.rounded != 0, second.mean.rounded != 0
        scale, first_factor, second_factor = rescalings(first.scale, second.scale, *used)
        ours, theirs = first.mean.scaled(first_factor), second.mean.scaled(second_factor)
        heavy = jax.tree.map(lambda x, y: jnp.where(_like(swap, x), y, x), ours, theirs)
        share = ratio(jnp.where(swap, -first.weight.high, second.weight.high), weight.high, 0)
        step = theirs.minus(ours) * _like(share, scale)
        return Moments(weight, heavy.plus(DoubleFloat.of(step)), first.products, scale)


# --------------------------------------------------------------------------------------------------
# The errors of a regression: the sums of their powers, and their median.
# --------------------------------------------------------------------------------------------------


_EPSILON = float(np.finfo(np.float64).eps)
# A CPU that fuses the scaling of more errors into their sum takes up to five times as long.
_MOST_FUSED = 2**15


class ScaledErrors(NamedTuple):
    powers: Terms  # Of |error / scale|.
    scale: Float[Array, "*slices columns"]


@exportable
class ErrorTotals(NamedTuple):
    """In a stored state, the first two are `DoubleFloat`s."""

    weight: Any
    total: Any  # Of |error / scale| ** power, for each column.
    scale: Float[Array, "*slices columns"]


def _error_totals(totals: tuple[Array, Array], scale: Array) -> ErrorTotals:
    weight, total = totals
    return ErrorTotals(weight, total, jnp.broadcast_to(scale, total.shape))


@dataclass(frozen=True)
class ErrorPowers(Mergeable[ScaledErrors, ErrorTotals]):
    """The sum of absolute or squared errors, in units that keep it within the float's range."""

    power: int

    def errors(self, truth: Digits, prediction: Digits) -> Float[Array, "rows columns"]:
        return prediction.minus(truth)

    def prepare(
        self, weights: Array, slices: Slicing, truth: Digits, prediction: Digits
    ) -> ScaledErrors:
        errors = self.errors(truth, prediction)
        errors, scale = in_safe_units(errors, errors, weights, slices)
        return ScaledErrors(Terms(jnp.abs(errors) ** self.power, slices), scale)

    def finish(self, prepared: ScaledErrors, weights: Array) -> ErrorTotals:
        powers, scale = prepared
        if powers.features.size > _MOST_FUSED:
            powers = powers._replace(features=materialised(powers.features))
        return _error_totals((powers.slices.totals(weights), powers.sums(weights)), scale)

    def for_replicates(self, prepared: ScaledErrors, units: Units) -> Kernel:
        (powers, slices), scale = prepared
        return Converted(weight_and_features_of(units, slices, powers), _error_totals, (scale,))

    @property
    def keeps_void_columns(self) -> bool:
        return True

    def voided(self, statistics: ErrorTotals, intact: Array) -> ErrorTotals:
        return statistics._replace(total=nan_unless(intact, statistics.total))

    def to_state(self, statistics: ErrorTotals) -> ErrorTotals:
        return ErrorTotals(
            DoubleFloat.of(statistics.weight), DoubleFloat.of(statistics.total), statistics.scale
        )

    def merge(self, first: ErrorTotals, second: ErrorTotals) -> ErrorTotals:
        used = first.total.high > 0, second.total.high > 0
        scale, first_factor, second_factor = rescalings(first.scale, second.scale, *used)
        rescaled = first.total.scaled(first_factor**self.power)
        total = rescaled.plus(second.total.scaled(second_factor**self.power))
        return ErrorTotals(first.weight.plus(second.weight), total, scale)

    def from_state(self, state: ErrorTotals) -> ErrorTotals:
        return ErrorTotals(state.weight.rounded, state.total.rounded, state.scale)


@dataclass(frozen=True)
class RelativeErrors(ErrorPowers):
    """The sum of |error / truth|. As in scikit-learn, a truth of 0 counts as an epsilon."""

    power: int = 1

    def errors(self, truth: Digits, prediction: Digits) -> Float[Array, "rows columns"]:
        return prediction.minus(truth) / jnp.maximum(jnp.abs(truth.pair.high), _EPSILON)


@dataclass(frozen=True)
class MedianError(Summary[SortedValues, Array]):
    """Of one column. Where exactly half the weight lies below a gap, it is the gap's middle."""

    def prepare(
        self, weights: Array, slices: Slicing, truth: Digits, prediction: Digits
    ) -> SortedValues:
        errors = jnp.abs(prediction.minus(truth)).ravel()
        return SortedValues.of(errors, dtype_keys(lax.stop_gradient(errors)), slices)

    def finish(self, prepared: SortedValues, weights: Array) -> Float[Array, "*slices"]:
        running = RunningTotals.of(prepared.arrange(weights), prepared.segments)
        rounding = 4 * np.finfo(weights.dtype).eps * np.array([-1, 1])
        middle = take(prepared.values, running.row_reaching((1 + rounding) / 2))
        return jnp.where(running.total > 0, (middle / 2).sum(axis=-1), jnp.nan)
