"""Summaries that are weighted sums over the rows."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.compiling import HashablePartial
from jaxmetrics._src.core.indexing import add_at
from jaxmetrics._src.core.numerics import (
    Digits,
    DoubleFloat,
    along_rows,
    flat,
    in_safe_units,
    nan_unless,
    pad_rows,
    ratio,
    working_float,
)
from jaxmetrics._src.core.packing import lane_total
from jaxmetrics._src.core.sums import BLOCK, segment_sums, sum_rows, total
from jaxmetrics._src.core.units import Resamples, Units
from jaxmetrics._src.summaries.base import Mergeable
from jaxmetrics._src.summaries.lanes import dot, staggered

# Beyond these, a matmul repays the cost of writing out the weights.
_FEW_FEATURES = 16
# A matmul passes over this many cells of a table in less time than a scatter takes for one entry.
_CELLS_PER_ENTRY = 8
_MOST_CELLS = 2**24
# A CPU that fuses the scaling of more errors into their sum takes up to five times as long.
_MOST_FUSED = 2**15


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Features:
    """The totals of each unit, laid out to be summed under many resamples' counts."""

    table: Array  # (lanes, features, more blocks) if they are few, and else (units, features).
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})
    # A first part, of ones, is left out of the table, since its sum is that of the counts.
    counts_first: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, units: Units, *parts: Array) -> "Features":
        x = flat([units.totals(part) for part in parts], leading=1)
        table = staggered(x) if x.shape[1] <= _FEW_FEATURES else x
        return cls(table, tuple(part.shape[1:] for part in parts))

    @classmethod
    def after_weight(cls, units: Units, *parts: Array) -> "Features":
        """`of`, with the weight itself as a first part."""
        if units.weighted or units.of_row is not None or units.weights.shape != (units.size,):
            return cls.of(units, jnp.ones_like(units.weights), *parts)
        return replace(cls.of(units, *parts), counts_first=True)

    def sums(self, drawn: Resamples) -> list[Array]:
        """`sum_rows` of each part, for each resample."""
        if self.table.ndim == 3:
            sums = total(written_out(dot(drawn, self.table)))
        else:
            sums = self._by_matmul(drawn.counts.astype(working_float()))
        parts = jnp.split(sums, np.cumsum([math.prod(x) for x in self.shapes[:-1]], dtype=int), 1)
        parts = [x.reshape(len(x), *shape) for x, shape in zip(parts, self.shapes, strict=True)]
        if not self.counts_first:
            return parts
        counts = drawn.counts if drawn.packed is None else lane_total(drawn.packed)
        return [counts.sum(axis=1).astype(sums.dtype), *parts]

    def _by_matmul(self, weights: Float[Array, "replicates units"]) -> Float[Array, "replicates k"]:
        block = min(BLOCK, len(self.table))
        totals = jnp.einsum(
            "rbu,buk->rkb",
            jnp.pad(weights, [(0, 0), (0, -len(self.table) % block)]).reshape(
                len(weights), -1, block
            ),
            pad_rows(self.table, block).reshape(-1, block, self.table.shape[1]),
            precision=lax.Precision.HIGHEST,  # A GPU would otherwise round to TF32.
        )
        return total(totals)


def total_weight(weights: Float[Array, "rows *columns"]) -> Float[Array, "*columns"]:
    return total(jnp.moveaxis(weights, 0, -1))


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
        return Features.of(units, prepared)

    def replicates(self, ready: Features, drawn: Resamples) -> Float[Array, "replicates *k"]:
        return ready.sums(drawn)[0]


@dataclass(frozen=True)
class ColumnWeights(Sums):
    """The total weight, or that of each column if their cells have weights of their own."""

    features: Any = None

    def prepare(self, weights: Array, /, *inputs: Any) -> Float[Array, "rows *k"]:
        return jnp.ones_like(weights)


@dataclass(frozen=True)
class TotalWeight(Mergeable):
    """Where it is 0, every metric is undefined."""

    def prepare(self, weights: Array, /, *inputs: Any) -> None:
        return None

    def finish(self, prepared: None, weights: Array) -> Float[Array, ""]:
        return total(weights.ravel())

    def for_replicates(self, prepared: None, units: Units) -> Features | None:
        return Features.of(units, jnp.ones_like(units.weights)) if units.weighted else None

    def replicates(self, ready: Features | None, drawn: Resamples) -> Float[Array, " replicates"]:
        """Without weights a resample cannot be empty, and 1 says so as well as its true total."""
        if ready is None:
            return jnp.ones(len(drawn.counts), working_float())
        return flat(ready.sums(drawn), leading=1).sum(axis=1)


class Entries(NamedTuple):
    """Where each row adds to a histogram, and how much for each unit of its weight."""

    cells: Int[Array, "rows *entries"]
    amounts: Float[Array, "rows *entries"] | None = None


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
        return _binned(prepared, weights, self.table_size).reshape(self.shape)

    def unweighted(self, weights: Array, /, *inputs: Any) -> Float[Array, "*shape"]:
        """Integers count exactly, so they need no blocks."""
        cells, amounts = prepared = self.prepare(weights, *inputs)
        if amounts is not None or cells.size >= 2**31:
            return self.finish(prepared, weights)
        added = jnp.broadcast_to(along_rows(weights > 0, cells), cells.shape).astype(jnp.int32)
        counts = add_at(jnp.zeros(self.table_size, jnp.int32), cells.ravel(), added.ravel())
        return counts.astype(weights.dtype).reshape(self.shape)

    def for_replicates(self, prepared: Entries, units: Units) -> Any:
        """A group or a sequence gets a table of its own, so that a replicate costs by the unit."""
        size = units.size * self.table_size
        if size > min(_CELLS_PER_ENTRY * prepared.cells.size, _MOST_CELLS) or units.size == len(
            units.weights
        ):
            return super().for_replicates(prepared, units)
        starts = units.counts(jnp.arange(0, size, self.table_size, dtype=jnp.int32))
        own = prepared._replace(cells=prepared.cells + starts[:, None])
        tables = _binned(own, units.weights, size).reshape(units.size, *self.shape)
        return Features.of(Units(jnp.ones_like(tables, shape=units.size), None, units.size), tables)

    def replicates(self, ready: Any, drawn: Resamples) -> Float[Array, "replicates *shape"]:
        if isinstance(ready, Features):
            return ready.sums(drawn)[0]
        return super().replicates(ready, drawn)


def _binned(entries: Entries, weights: Array, size: int) -> Float[Array, " size"]:
    cells, amounts = entries
    added = jnp.broadcast_to(along_rows(weights, cells), cells.shape)
    return segment_sums(
        (added if amounts is None else added * amounts).ravel(), cells.ravel(), size
    )


class ErrorTotals(NamedTuple):
    weight: Any
    total: Any  # Of |error / scale| ** power, for each column.
    scale: Float[Array, " columns"]


@dataclass(frozen=True)
class ErrorPowers(Mergeable):
    """The sum of absolute or squared errors, in units that keep it within the float's range."""

    power: int
    keeps_void_columns = True

    def prepare(self, weights: Array, /, *inputs: Digits) -> tuple[Array, Array]:
        truth, prediction = inputs
        errors = prediction.minus(truth)
        errors, scale = in_safe_units(errors, errors, weights)
        return jnp.abs(errors) ** self.power, scale

    def finish(self, prepared: tuple[Array, Array], weights: Array) -> ErrorTotals:
        powers, scale = prepared
        if powers.size > _MOST_FUSED:
            powers = written_out(powers)
        return ErrorTotals(total_weight(weights), sum_rows(weights, powers), scale)

    def for_replicates(self, prepared: tuple[Array, Array], units: Units) -> tuple[Features, Array]:
        return Features.after_weight(units, prepared[0]), prepared[1]

    def replicates(self, ready: tuple[Features, Array], drawn: Resamples) -> ErrorTotals:
        return jax.vmap(lambda x: ErrorTotals(x[0], x[1], ready[1]))(ready[0].sums(drawn))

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
