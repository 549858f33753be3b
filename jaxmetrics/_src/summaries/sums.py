"""Summaries that are weighted sums over the rows."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.backends import written_out
from jaxmetrics._src.compiling import Bound
from jaxmetrics._src.numerics import Digits, Pair, in_safe_units, pad_rows, ratio, safe_scale
from jaxmetrics._src.summaries.base import Mergeable
from jaxmetrics._src.summaries.lanes import dot, lanes, staggered

# A matmul or a scatter adds its terms one after another, and a long run of float32 additions
# drifts and at last stops counting. So they work on blocks of rows, whose totals are then summed.
_BLOCK = 2048
_LONGEST_BLOCK = 2**22
# Beyond these, a matmul repays the cost of writing out the weights.
_FEW_FEATURES = 16


def sum_rows(
    weights: Float[Array, " rows"], features: Float[Array, "rows *k"]
) -> Float[Array, "*k"]:
    by_feature = jnp.moveaxis(features, 0, -1)
    return jnp.sum(by_feature * jnp.broadcast_to(weights, by_feature.shape), axis=-1)


class Features(NamedTuple):
    """Numbers for each row, ready to be summed under many replicates' weights."""

    by_row: Float[Array, "rows *k"]
    by_lane: Float[Array, "lanes *k more_blocks"] | None

    @classmethod
    def of(cls, x: Float[Array, "rows *k"]) -> "Features":
        return cls(x, staggered(lanes(x)) if x.size <= _FEW_FEATURES * len(x) else None)

    def sum_replicate(self, weights: Float[Array, " rows"]) -> Float[Array, "*k"]:
        """`sum_rows`, made fast under `vmap`."""
        if self.by_lane is not None:
            return written_out(dot(lanes(weights), self.by_lane)).sum(axis=-1)
        block = min(_BLOCK, len(weights))
        flat = pad_rows(self.by_row.reshape(len(weights), -1), block)
        totals = jnp.einsum(
            "br,brk->bk",
            pad_rows(weights, block).reshape(-1, block),
            flat.reshape(-1, block, flat.shape[1]),
            precision=lax.Precision.HIGHEST,  # A GPU would otherwise round to TF32.
        )
        return totals.sum(axis=0).reshape(self.by_row.shape[1:])


def with_ones(features: Float[Array, "rows k"]) -> Float[Array, "rows k+1"]:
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

    features: Bound

    def prepare(self, weights: Array, /, *inputs: Any) -> Features:
        return Features.of(self.features(*inputs).astype(weights.dtype))

    def finish(self, prepared: Features, weights: Array) -> Float[Array, "*k"]:
        return sum_rows(weights, prepared.by_row)

    def finish_replicate(self, prepared: Features, weights: Array) -> Float[Array, "*k"]:
        return prepared.sum_replicate(weights)


class Entries(NamedTuple):
    """Where each row adds to a histogram, and how much for each unit of its weight."""

    cells: Int[Array, "rows entries"]
    amounts: Float[Array, "rows entries"] | None = None


@dataclass(frozen=True)
class Histogram(Mergeable):
    """`Sums` for features that are nearly all zero. `entries` gives flat indices into `shape`."""

    entries: Bound
    shape: tuple[int, ...]

    def prepare(self, weights: Array, /, *inputs: Any) -> Entries:
        return self.entries(*inputs)

    def finish(self, prepared: Entries, weights: Array) -> Float[Array, "*shape"]:
        cells, amounts = prepared
        size, length = math.prod(self.shape), len(weights)
        # A large table gets long blocks, or its copies would outgrow the rows.
        block = min(max(_BLOCK, size // cells.shape[1]), _LONGEST_BLOCK, length)
        blocks = jnp.arange(length, dtype=cells.dtype)[:, None] // block

        def add_up(terms: Array) -> Array:
            table = jnp.zeros((-(-length // block), size), weights.dtype)
            return table.at[blocks, cells].add(terms).sum(axis=0).reshape(self.shape)

        added = jnp.broadcast_to(weights[:, None], cells.shape)
        added = added if amounts is None else added * amounts
        if block <= _BLOCK or weights.dtype == jnp.float64:
            return add_up(added)
        # Whole multiples of `step` add up exactly, so only the small remainders can drift.
        step = safe_scale(added.ravel(), headroom=0) * 2.0 ** (block.bit_length() - 23)
        whole = lax.stop_gradient(jnp.trunc(ratio(added, step, 0)) * step)
        return add_up(whole) + add_up(added - whole)


class ErrorTotals(NamedTuple):
    weight: Any
    total: Any  # Of |error / scale| ** power, for each column.
    scale: Float[Array, " columns"]


@dataclass(frozen=True)
class ErrorPowers(Mergeable):
    """The sum of absolute or squared errors, in units that keep it within the float's range."""

    power: int

    def prepare(self, weights: Array, /, *inputs: Digits) -> tuple[Features, Array]:
        truth, prediction = inputs
        errors = prediction.minus(truth)
        errors, scale = in_safe_units(errors, errors, weights)
        return Features.of(with_ones(jnp.abs(errors) ** self.power)), scale

    def finish(self, prepared: tuple[Features, Array], weights: Array) -> ErrorTotals:
        sums = sum_rows(weights, prepared[0].by_row)
        return ErrorTotals(sums[0], sums[1:], prepared[1])

    def finish_replicate(self, prepared: tuple[Features, Array], weights: Array) -> ErrorTotals:
        sums = prepared[0].sum_replicate(weights)
        return ErrorTotals(sums[0], sums[1:], prepared[1])

    def to_state(self, statistics: ErrorTotals) -> ErrorTotals:
        return ErrorTotals(Pair.of(statistics.weight), Pair.of(statistics.total), statistics.scale)

    def merge(self, first: ErrorTotals, second: ErrorTotals) -> ErrorTotals:
        used = first.total.high > 0, second.total.high > 0
        scale, a, b = rescalings(first.scale, second.scale, *used)
        total = first.total.scaled(a**self.power).plus(second.total.scaled(b**self.power))
        return ErrorTotals(first.weight.plus(second.weight), total, scale)

    def from_state(self, state: ErrorTotals) -> ErrorTotals:
        return ErrorTotals(state.weight.rounded, state.total.rounded, state.scale)
