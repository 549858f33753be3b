"""The ordinary bootstrap: n draws from the n unmasked rows."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int, Integer, UInt32

from jaxmetrics._src.core.backends import by_platform, materialised
from jaxmetrics._src.core.indexing import add_at, invert, ranks_among, take
from jaxmetrics._src.core.units import Resamples
from jaxmetrics._src.sampling.base import Frame, Population, Sampler
from jaxmetrics._src.sampling.bits import below, replicate_keys, threefry
from jaxmetrics._src.sampling.uniform import uniform_counts
from jaxmetrics._src.summaries.ranking import sort_order

# So few are drawn one by one, since the faster way would not repay the time it takes to compile.
_FEW_UNITS = 2048


@dataclass(frozen=True)
class RowSampler(Sampler):
    length: int
    masked: bool = False  # By the caller. Padding is masked too, but stands last already.
    in_place: bool = False  # The rows must stay in their order.
    lists_rows: bool = False

    @property
    def sorts_rows(self) -> bool:
        return not self.in_place

    @property
    def size(self) -> int:
        return self.length

    def frame(self, population: Population) -> Frame:
        mask, ranking = population.mask, population.ranking
        count = mask.sum(dtype=jnp.int32)
        if self.in_place:
            return Frame(count, jnp.maximum(ranks_among(mask), 0) if self.masked else None)
        # Rows are exchangeable, so counts can be drawn in a ranking's order, which saves a gather.
        # Padding stands last, and with the largest key a stable sort leaves it there.
        order = None
        if ranking:
            order = sort_order(jnp.where(mask[:, None], ranking.words, ~jnp.uint32(0)))
        if not self.masked:
            return Frame(count, order=order)
        rows = jnp.arange(self.length, dtype=jnp.int32)
        counted = mask if order is None else take(mask, order)
        ranks = ranks_among(counted)
        unmasked_first = invert(jnp.where(counted, ranks, count + rows - ranks - 1))
        return Frame(count, order=unmasked_first if order is None else take(order, unmasked_first))

    def draw(self, frame: Frame, key: Array, numbers: Array) -> Resamples:
        return draw_units(replicate_keys(key, numbers), frame.n_units, self.size, self.lists_rows)


def draw_units(
    keys: UInt32[Array, "replicates 2"], count: Int[Array, ""], size: int, listed: bool = False
) -> Resamples:
    """Uniform draws from the first `count` of `size` units."""
    if size > _FEW_UNITS and not listed:
        return Resamples.of_packed(uniform_counts(keys, count, size), size)
    counts, picks = draw_one_by_one(keys, count, size, jnp.int32(0), jnp.maximum(count, 1))
    return Resamples.of(counts, picks if listed else None)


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
