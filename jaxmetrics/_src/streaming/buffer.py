"""The rows that rank metrics keep: filled from the front, in place, up to a fixed capacity."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.sums import ranks_among
from jaxmetrics._src.inputs.batch import keep_rows


@exportable
class Buffer(NamedTuple):
    filled: Int[Array, ""]  # It stops at capacity + 1, which marks an overflow and cannot wrap.
    rows: dict[str, PyTree]  # Each array has a leading axis of the capacity.

    @classmethod
    def empty(cls, capacity: int, like: dict[str, PyTree]) -> "Buffer":
        rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), like)
        return cls(jnp.zeros((), jnp.int32), rows)

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    @property
    def overflowed(self) -> Bool[Array, ""]:
        return self.filled > self.capacity

    @property
    def contents(self) -> dict[str, PyTree]:
        """The rows, with zeros in the free places."""
        return keep_rows(self.taken, self.rows)

    def append(self, rows: dict[str, PyTree], mask: Bool[Array, " rows"]) -> "Buffer":
        ranks = ranks_among(mask)
        places = jnp.where(mask, self.filled + ranks, self.capacity)
        stored = jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), self.rows, rows)
        return Buffer(self._add(self.filled, mask.sum(dtype=jnp.int32)), stored)

    def merge(self, other: "Buffer") -> "Buffer":
        rows = self.append(other.rows, other.taken).rows
        return Buffer(self._add(self.filled, other.filled), rows)

    def all_reduce(self, axes: tuple[Hashable, ...], filled: Int[Array, " devices"]) -> "Buffer":
        """Each device puts its rows after those of the devices before it, and zeros elsewhere.

        Their sum takes the memory of one buffer, where gathering would take one for each device.
        """
        ends = lax.associative_scan(self._add, filled)
        start = jnp.pad(ends, (1, 0))[lax.axis_index(axes)]
        placed = Buffer(start, jax.tree.map(jnp.zeros_like, self.rows)).merge(self)
        return Buffer(ends[-1], lax.psum(placed.rows, axes))

    @property
    def taken(self) -> Bool[Array, " capacity"]:
        return jnp.arange(self.capacity, dtype=jnp.int32) < self.filled

    def _add(self, first: Array, second: Array) -> Array:
        return jnp.minimum(first + second, self.capacity + 1)
