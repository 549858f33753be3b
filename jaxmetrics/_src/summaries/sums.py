"""Summaries that are weighted sums over the rows."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Integer, Shaped

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.compiling import HashablePartial
from jaxmetrics._src.core.numerics import (
    Digits,
    DoubleFloat,
    along_rows,
    in_safe_units,
    pad_rows,
    ratio,
    working_float,
)
from jaxmetrics._src.core.sums import BLOCK, segment_sums, sum_rows
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.summaries.base import Mergeable
from jaxmetrics._src.summaries.lanes import dot, lanes, staggered

# Beyond these, a matmul repays the cost of writing out the weights.
_FEW_FEATURES = 16


class Features(NamedTuple):
    """The totals of each unit, laid out to be summed under many resamples' counts."""

    by_lane: Any
    by_unit: Float[Array, "units *k"] | None

    @classmethod
    def of(cls, x: Float[Array, "rows *k"], units: Units) -> "Features":
        x = units.totals(x)
        return cls(staggered(lanes(x)), None) if x.size <= _FEW_FEATURES * len(x) else cls(None, x)

    def sums(self, counts: Integer[Array, "replicates units"]) -> Float[Array, "replicates *k"]:
        """`sum_rows` for each resample."""
        return jax.vmap(self._sums)(counts.astype(working_float()))

    def _sums(self, weights: Float[Array, " units"]) -> Float[Array, "*k"]:
        if self.by_unit is None:
            return written_out(dot(lanes(weights), self.by_lane)).sum(axis=-1)
        block = min(BLOCK, len(weights))
        flat = pad_rows(self.by_unit.reshape(len(weights), -1), block)
        totals = jnp.einsum(
            "br,brk->bk",
            pad_rows(weights, block).reshape(-1, block),
            flat.reshape(-1, block, flat.shape[1]),
            precision=lax.Precision.HIGHEST,  # A GPU would otherwise round to TF32.
        )
        return totals.sum(axis=0).reshape(self.by_unit.shape[1:])


def with_ones(features: Shaped[Array, "rows k"]) -> Shaped[Array, "rows k+1"]:
    """Prepend the column whose weighted sum is the total weight."""
    return jnp.concatenate([jnp.ones_like(features[:, :1]), features], axis=1)


def mean_of_rows(totals: Float[Array, " k"]) -> Float[Array, ""]:
    """The mean of the first feature, from sums that start with the total weight."""
    return ratio(totals[1], totals[0])


def rescalings(
    first: Array, second: Array, first_used: Array, second_used: Array
) -> tuple[Array, Array, Array]:
    """The larger of two scales, and the factor that takes each to it. Zeros fit any scale."""
    first, second = jnp.where(first_used, first, 0), jnp.where(second_used, second, 0)
    common = jnp.maximum(first, second)
    return jnp.where(common == 0, 1, common), ratio(first, common, 0), ratio(second, common, 0)


@dataclass(frozen=True)
class Sums(Mergeable):
    """The weighted sums of the features that a function makes of each row."""

    features: HashablePartial

    def prepare(self, weights: Array, /, *inputs: Any) -> Float[Array, "rows *k"]:
        return self.features(*inputs).astype(weights.dtype)

    def finish(self, prepared: Array, weights: Array) -> Float[Array, "*k"]:
        return sum_rows(weights, prepared)

    def for_replicates(self, prepared: Array, units: Units) -> Features:
        return Features.of(prepared, units)

    def replicates(self, ready: Features, drawn: Resamples) -> Float[Array, "replicates *k"]:
        return ready.sums(drawn.counts)


@dataclass(frozen=True)
class TotalWeight(Mergeable):
    """Where it is 0, every metric is undefined."""

    def prepare(self, weights: Array, /, *inputs: Any) -> None:
        return None

    def finish(self, prepared: None, weights: Array) -> Float[Array, ""]:
        return weights.sum()

    def for_replicates(self, prepared: None, units: Units) -> Features | None:
        return Features.of(jnp.ones_like(units.weights), units) if units.weighted else None

    def replicates(self, ready: Features | None, drawn: Resamples) -> Float[Array, " replicates"]:
        """Without weights a resample cannot be empty, and 1 says so as well as its true total."""
        return jnp.ones(len(drawn.counts)) if ready is None else ready.sums(drawn.counts)


class Entries(NamedTuple):
    """Where each row adds to a histogram, and how much for each unit of its weight."""

    cells: Int[Array, "rows entries"]
    amounts: Float[Array, "rows entries"] | None = None


@dataclass(frozen=True)
class Histogram(Mergeable):
    """`Sums` for features that are nearly all zero. `entries` gives flat indices into `shape`."""

    entries: HashablePartial
    shape: tuple[int, ...]

    @property
    def table_size(self) -> int:
        return math.prod(self.shape)

    def prepare(self, weights: Array, /, *inputs: Any) -> Entries:
        return self.entries(*inputs)

    def finish(self, prepared: Entries, weights: Array) -> Float[Array, "*shape"]:
        cells, amounts = prepared
        added = jnp.broadcast_to(along_rows(weights, cells), cells.shape)
        added = added if amounts is None else added * amounts
        return segment_sums(added.ravel(), cells.ravel(), self.table_size).reshape(self.shape)


class ErrorTotals(NamedTuple):
    weight: Any
    total: Any  # Of |error / scale| ** power, for each column.
    scale: Float[Array, " columns"]


@dataclass(frozen=True)
class ErrorPowers(Mergeable):
    """The sum of absolute or squared errors, in units that keep it within the float's range."""

    power: int

    def prepare(self, weights: Array, /, *inputs: Digits) -> tuple[Array, Array]:
        truth, prediction = inputs
        errors = prediction.minus(truth)
        errors, scale = in_safe_units(errors, errors, weights)
        return with_ones(jnp.abs(errors) ** self.power), scale

    def finish(self, prepared: tuple[Array, Array], weights: Array) -> ErrorTotals:
        sums = sum_rows(weights, prepared[0])
        return ErrorTotals(sums[0], sums[1:], prepared[1])

    def for_replicates(self, prepared: tuple[Array, Array], units: Units) -> tuple[Features, Array]:
        return Features.of(prepared[0], units), prepared[1]

    def replicates(self, ready: tuple[Features, Array], drawn: Resamples) -> ErrorTotals:
        sums = ready[0].sums(drawn.counts)
        return jax.vmap(lambda x: ErrorTotals(x[0], x[1:], ready[1]))(sums)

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
