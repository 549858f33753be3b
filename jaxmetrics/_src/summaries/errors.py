"""The errors of a regression: the sums of their powers, and their median."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import Digits, DoubleFloat, nan_unless
from jaxmetrics._src.core.slices import Slicing, in_safe_units
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.inputs.readers import own_bits
from jaxmetrics._src.summaries.base import Kernel, Mergeable, Summary
from jaxmetrics._src.summaries.packed.features import Features, weight_and_features_of
from jaxmetrics._src.summaries.quantiles import SortedValues
from jaxmetrics._src.summaries.ranking import RunningTotals
from jaxmetrics._src.summaries.sums import Terms, rescalings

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

    @classmethod
    def of(cls, weight: Array, total: Array, scale: Array) -> Self:
        return cls(weight, total, jnp.broadcast_to(scale, total.shape))


class _ErrorKernel(NamedTuple):
    features: Features
    scale: Float[Array, "*slices columns"]

    def statistics(self, drawn: UnitCounts) -> ErrorTotals:
        weight, sums = self.features.statistics(drawn)
        return ErrorTotals.of(weight, sums, self.scale)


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
        return ErrorTotals.of(powers.slices.totals(weights), powers.sums(weights), scale)

    def for_replicates(self, prepared: ScaledErrors, units: Units) -> Kernel:
        (powers, slices), scale = prepared
        return _ErrorKernel(weight_and_features_of(units, slices, powers), scale)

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
        scale, a, b = rescalings(first.scale, second.scale, *used)
        total = first.total.scaled(a**self.power).plus(second.total.scaled(b**self.power))
        return ErrorTotals(first.weight.plus(second.weight), total, scale)

    def from_state(self, state: ErrorTotals) -> ErrorTotals:
        return ErrorTotals(state.weight.rounded, state.total.rounded, state.scale)


@dataclass(frozen=True)
class RelativeErrors(ErrorPowers):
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
        return SortedValues.of(errors, own_bits(lax.stop_gradient(errors)), slices)

    def finish(self, prepared: SortedValues, weights: Array) -> Float[Array, "*slices"]:
        running = RunningTotals.of(prepared.arrange(weights), prepared.segments)
        rounding = 4 * np.finfo(weights.dtype).eps * np.array([-1, 1])
        middle = take(prepared.values, running.row_reaching((1 + rounding) / 2))
        return jnp.where(running.total > 0, (middle / 2).sum(axis=-1), jnp.nan)
