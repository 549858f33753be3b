"""What a replicate draws: rows or whole groups, within strata or not, or cells of equal rows."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmetrics._src.backends import one_at_a_time, written_out
from jaxmetrics._src.indexing import add_at, invert, take, take_weights
from jaxmetrics._src.numerics import ratio
from jaxmetrics._src.resampling.bits import below, threefry
from jaxmetrics._src.resampling.multinomial import cell_counts
from jaxmetrics._src.resampling.uniform import uniform_counts
from jaxmetrics._src.summaries.ranking import run_bounds, run_starts

# So few are drawn one by one, since the faster way would not repay the time it takes to compile.
_FEW_UNITS = 2048


class Resample(NamedTuple):
    counts: Int[Array, " rows"]  # How often each row was drawn.
    rows: Int[Array, " rows"] | None = None  # The draws themselves, if they were asked for.


class Strata(NamedTuple):
    """For each unit, the range of units that share its stratum."""

    start: Int[Array, " units"]
    size: Int[Array, " units"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Units:
    """Draws `count` of `count` units, each a row or a group of rows."""

    count: Int[Array, ""]
    of_row: Int[Array, " rows"] | None  # None if the units are the first rows.
    strata: Strata | None
    room: int = field(metadata={"static": True})  # No fewer than the units.
    lists_rows: bool = field(default=False, metadata={"static": True})

    def within(
        self, stratum: Int[Array, " rows"], mask: Bool[Array, " rows"]
    ) -> tuple["Units", Bool[Array, ""]]:
        """These units sorted into strata, and whether each lies in just one."""
        assert self.of_row is not None
        units = jnp.arange(self.room, dtype=jnp.int32)
        absent = jnp.full_like(units, len(mask))
        of_unit = absent.at[self.of_row].min(jnp.where(mask, stratum, len(mask)))
        nested = jnp.all(~mask | (take(of_unit, self.of_row) == stratum))
        of_unit, order = lax.sort_key_val(of_unit, units)
        first, last = run_bounds(run_starts(of_unit[:, None]))
        of_row = take(invert(order), self.of_row)
        return replace(self, of_row=of_row, strata=Strata(first, last - first + 1)), nested

    def arranged(self, order: Int[Array, " rows"]) -> "Units":
        return self if self.of_row is None else replace(self, of_row=take(self.of_row, order))

    def draw(self, key: UInt32[Array, " 2"]) -> Resample:
        if self.strata is None and not self.lists_rows and self.room > _FEW_UNITS:
            return Resample(self._by_row(uniform_counts(key, self.count, self.room)))
        return one_at_a_time(Units._draw_each)(self, key)

    def _draw_each(self, key: UInt32[Array, " 2"]) -> Resample:
        units = jnp.arange(self.room, dtype=jnp.int32)
        start, size = self.strata or (0, jnp.maximum(self.count, 1))
        picks = written_out(start + below(threefry(key, units, 0), size))
        # Bytes keep a chunk in the cache, and a count of 256 has a chance below 1e-500.
        added = (units < self.count).astype(jnp.uint8)
        counts = add_at(jnp.zeros_like(added), picks, added)
        if self.lists_rows and self.of_row is not None:
            picks = take(invert(self.of_row), self._by_row(picks))
        return Resample(self._by_row(counts), picks if self.lists_rows else None)

    @property
    def counts_masked_rows(self) -> bool:
        return self.of_row is not None

    def observed(self) -> int:
        """The counts that stand for the data itself."""
        return 1

    def centred(self, influence: Float[Array, " rows"]) -> Float[Array, " units"]:
        """Each unit's influence, less the mean of its stratum."""
        if self.of_row is not None:
            influence = jax.ops.segment_sum(influence, self.of_row, self.room)
        if self.strata is None:
            mean = ratio(influence.sum(), self.count, 0)
        else:
            start, size = self.strata
            mean = take(jax.ops.segment_sum(influence, start, self.room), start) / size
        return jnp.where(jnp.arange(self.room) < self.count, influence - mean, 0)

    def _by_row(self, x: Int[Array, " units"]) -> Int[Array, " rows"]:
        return x if self.of_row is None else take_weights(x, self.of_row)


class Cells(NamedTuple):
    """Draws rows that are alike by the cell. One row then stands for each cell."""

    sizes: Int[Array, "strata cells"]

    def draw(self, key: UInt32[Array, " 2"]) -> Resample:
        return Resample(cell_counts(key, self.sizes).ravel())

    @property
    def counts_masked_rows(self) -> bool:
        return False

    def observed(self) -> Int[Array, " rows"]:
        return self.sizes.ravel()

    def centred(self, influence: Float[Array, " rows"]) -> Float[Array, " rows"]:
        sizes = self.sizes.astype(influence.dtype)
        influence = jnp.where(sizes > 0, influence.reshape(sizes.shape), 0)
        mean = ratio((influence * sizes).sum(axis=1), sizes.sum(axis=1), 0)
        return jnp.where(sizes > 0, influence - mean[:, None], 0).ravel()


Sampler: TypeAlias = Units | Cells
