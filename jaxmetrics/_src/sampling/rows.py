"""The ordinary bootstrap: n draws from the n unmasked rows."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int, Integer, UInt32

from jaxmetrics._src.core.backends import by_platform, materialised
from jaxmetrics._src.core.sums import add_at, invert, ranks_among, take_along_rows
from jaxmetrics._src.core.units import UnitCounts
from jaxmetrics._src.sampling.base import Population, Sampler, SamplingFrame
from jaxmetrics._src.sampling.bits import below, replicate_keys, threefry
from jaxmetrics._src.sampling.uniform import FEW_DRAWS, uniform_counts
from jaxmetrics._src.summaries.ranking import sort_order


@dataclass(frozen=True)
class RowSampler(Sampler):
    """The k-th unmasked row is unit k, so neither padding nor masked rows change a draw."""

    length: int
    may_be_few: bool = True  # As in `uniform_counts`.
    masked: bool = False  # By the caller. Padding is masked too, but stands last already.
    in_place: bool = False  # The rows must stay in their order.
    lists_rows: bool = False

    @property
    def size(self) -> int:
        return self.length

    def frame(self, population: Population) -> SamplingFrame:
        mask = population.mask
        count = mask.sum(dtype=jnp.int32)
        if not self.masked:
            return SamplingFrame(count, details=_shuffle(self.length) if self.lists_rows else None)
        rows, ranks = jnp.arange(self.length, dtype=jnp.int32), ranks_among(mask)
        if self.in_place:
            return SamplingFrame(count, of_row=jnp.maximum(ranks, 0))
        # Moving the unmasked rows to the front once spares every replicate a gather.
        return SamplingFrame(count, order=invert(jnp.where(mask, ranks, count + rows - ranks - 1)))

    def draw(self, frame: SamplingFrame, key: Array, numbers: Array) -> UnitCounts:
        drawn = draw_units(replicate_keys(key, numbers), frame.n_units, self.size, self.may_be_few)
        if not self.lists_rows:
            return drawn._replace(rows=None)
        if drawn.rows is not None:
            return drawn
        rows = jnp.arange(self.size, dtype=jnp.int32)
        ascending = jax.vmap(lambda counts: jnp.repeat(rows, counts, total_repeat_length=self.size))
        return drawn._replace(rows=take_along_rows(ascending(drawn.counts), frame.details))


def draw_units(
    keys: UInt32[Array, "replicates 2"], count: Int[Array, ""], size: int, may_be_few: bool
) -> UnitCounts:
    """Uniform draws from the first `count` of `size` units. They do not depend on `size`."""
    if size > FEW_DRAWS:
        return UnitCounts.of_packed(uniform_counts(keys, count, size, may_be_few), size)
    return UnitCounts.of(*draw_one_by_one(keys, count, size, jnp.int32(0), jnp.maximum(count, 1)))


def _shuffle(size: int) -> Int[Array, " size"]:
    """For rows that are listed from their counts, which would otherwise come in ascending order."""
    words, _ = threefry(jnp.zeros(2, jnp.uint32), jnp.arange(size), 0)
    return sort_order(materialised(words)[:, None])


def draw_one_by_one(
    keys: UInt32[Array, "replicates 2"],
    count: Int[Array, ""],
    size: int,
    start: Int[Array, "*#units"],
    span: Int[Array, "*#units"],
) -> tuple[Integer[Array, "replicates size"], Int[Array, "replicates size"]]:
    """The counts and the picks of `count` draws, each from a range of units of its own."""

    def draw(
        dtype: DTypeLike, key: Array, count: Array, start: Array, span: Array
    ) -> tuple[Array, Array]:
        draws = jnp.arange(size, dtype=jnp.int32)
        picks = materialised(start + below(threefry(key, draws, 0), span))
        added = (draws < count).astype(dtype)
        # Bytes keep a chunk in the cache, and a count of 256 has a chance below 1e-500.
        return add_at(jnp.zeros_like(added), picks, added).astype(jnp.uint8), picks

    # A CPU takes the replicates in turn, since a batched scatter's indices outgrow its cache. A GPU
    # cannot add to a byte but by a compare-and-swap loop.
    in_turn = jax.custom_batching.sequential_vmap(functools.partial(draw, jnp.uint8))
    one = functools.partial(
        by_platform, cpu=in_turn, accelerator=functools.partial(draw, jnp.int32)
    )
    return jax.vmap(one, (0, None, None, None))(keys, count, start, span)
