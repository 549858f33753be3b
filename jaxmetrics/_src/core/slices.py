"""The parts of the data that each get a value of their own, such as domains or users.

A summary is written once, against `Whole` or `Slices`. With the first its statistics are those of
all the observations, and with the second they gain a first axis of slices.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Real, Shaped, UInt32

from jaxmetrics._src.core.backends import materialised
from jaxmetrics._src.core.numerics import along_rows, ordered_bits, pad_rows, scale_of
from jaxmetrics._src.core.sums import (
    add_at,
    linear_map,
    segment_sums,
    sums_before,
    take,
    take_along_rows,
    take_weights,
    total,
)
from jaxmetrics._src.core.types import Tree

Function = TypeVar("Function", bound=Callable[..., object])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Whole:
    """All the observations together."""

    shape: ClassVar[tuple[int, ...]] = ()

    def totals(self, x: Float[Array, "rows *k"]) -> Float[Array, "*k"]:
        return total(jnp.moveaxis(x, 0, -1))

    def spread(self, of_slices: Shaped[Array, "*k"]) -> Shaped[Array, "1 *k"]:
        """For each observation, the value of its slice."""
        return of_slices[None]

    def wrapped_totals(self, x: UInt32[Array, "rows *k"]) -> UInt32[Array, "*k"]:
        """The totals of integers, modulo 2**32."""
        return x.sum(axis=0, dtype=x.dtype)

    def argmax(self, x: Float[Array, "rows *k"]) -> Int[Array, "*k"]:
        """A row that has the greatest value of each slice."""
        return jnp.argmax(x, axis=0)

    def largest(self, x: Float[Array, "rows *k"]) -> Float[Array, "*k"]:
        """The largest magnitude in each slice, or 0 if it is empty. It has no gradient."""
        return jnp.abs(lax.stop_gradient(x)).max(axis=0)

    def each(self, function: Function) -> Function:
        """The function that applies `function` to the statistics of each slice."""
        return function

    def of_length(self, observations: int) -> "Whole":
        return self

    def split_by(self, inner: "Slices") -> "Slices":
        return inner


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slices:
    """Each observation is in one of `size` slices.

    One code stands for `repeat` observations in a row, as a sequence's domain does for its tokens.
    """

    codes: Int[Array, " codes"]
    size: int = field(metadata={"static": True})
    repeat: int = field(default=1, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def by_observation(self) -> Int[Array, " rows"]:
        return repeated(self.codes, self.repeat)

    def totals(self, x: Float[Array, "rows *k"]) -> Float[Array, "slices *k"]:
        return segment_sums(sums_of_runs(x, self.repeat), self.codes, self.size)

    def spread(self, of_slices: Shaped[Array, "slices *k"]) -> Shaped[Array, "rows *k"]:
        return repeated(take(of_slices, self.codes), self.repeat)

    def wrapped_totals(self, x: UInt32[Array, "rows *k"]) -> UInt32[Array, "slices *k"]:
        return jax.ops.segment_sum(x, self.by_observation, self.size)

    def argmax(self, x: Float[Array, "rows *k"]) -> Int[Array, "slices *k"]:
        """By integers, since a GPU has no quick way to scatter the maximum of floats."""
        greatest = functools.partial(
            jax.ops.segment_max, segment_ids=self.by_observation, num_segments=self.size
        )
        bits, rows = ordered_bits(x), lax.broadcasted_iota(jnp.int32, x.shape, 0)
        return jnp.maximum(greatest(jnp.where(bits == self.spread(greatest(bits)), rows, 0)), 0)

    def largest(self, x: Float[Array, "rows *k"]) -> Float[Array, "slices *k"]:
        by_code = ordered_bits(jnp.abs(x)).reshape(-1, self.repeat, *x.shape[1:]).max(axis=1)
        bits = jax.ops.segment_max(by_code, self.codes, self.size)
        return lax.bitcast_convert_type(jnp.maximum(bits, 0), x.dtype)

    def each(self, function: Function) -> Function:
        return jax.vmap(function)

    def of_length(self, observations: int) -> "Slices":
        """The same slices, where each code stands for more observations or for fewer."""
        return replace(self, repeat=observations // len(self.codes))

    def split_by(self, inner: "Slices") -> "Slices":
        """A slice for each pair of one of these and one of `inner`, which varies fastest."""
        repeat = min(self.repeat, inner.repeat)
        outer_codes, inner_codes = (repeated(x.codes, x.repeat // repeat) for x in (self, inner))
        return Slices(outer_codes * inner.size + inner_codes, self.size * inner.size, repeat)


Slicing: TypeAlias = Whole | Slices
WHOLE = Whole()


def in_safe_units(
    parts: Tree,
    leading: Float[Array, "rows *columns"],
    weights: Float[Array, "rows *cells"],
    slices: Slicing,
) -> tuple[Tree, Float[Array, "..."]]:
    """Arrays divided by the `safe_scale` of `leading` in each slice, and those scales.

    In one scale for all, a slice of huge numbers would flush the squares of the others to zero.
    Rows of weight 0 have no say in it, and are zeroed where their squares would overflow.
    """
    counted = along_rows(weights > 0, leading)
    scale = scale_of(slices.largest(jnp.where(counted, leading, 0)))
    by_row = slices.spread(scale)
    kept = counted | (jnp.abs(leading / by_row) < 2.0**60)
    return jax.tree.map(lambda x: jnp.where(kept, x, 0) / by_row, parts), scale


def repeated(x: Shaped[Array, "rows *k"], times: int) -> Shaped[Array, "more_rows *k"]:
    return x if times == 1 else jnp.repeat(x, times, axis=0)


def sums_of_runs(x: Float[Array, "rows *k"], length: int) -> Float[Array, "runs *k"]:
    """The sum of each `length` rows in a row."""
    return x if length == 1 else total(jnp.moveaxis(x.reshape(-1, length, *x.shape[1:]), 1, -1))


# --------------------------------------------------------------------------------------------------
# Sums and searches along sorted rows, within each slice's own stretch of them: its segment.
#
# `OneSegment` and `Segments` have the same methods, so that a metric of ranks is written once. Rows
# run along the last axis. A result for each segment has an axis of segments there in their place,
# unless there is only the one.
# --------------------------------------------------------------------------------------------------


Side: TypeAlias = Literal["left", "right"]

# Each pass of a scan makes its window this many times as long.
_RADIX = 4
_BLOCK = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneSegment:
    """All the rows."""

    shape: ClassVar[tuple[int, ...]] = ()

    def bounds(self, rows: int) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """Where each segment starts, and where the next one does."""
        return jnp.int32(0), jnp.int32(rows)

    def total(self, x: Float[Array, "*k rows"]) -> Float[Array, "*k"]:
        return total(x)

    def sums_before(self, x: Real[Array, "*k rows"], *, reverse: bool = False) -> Array:
        """For each row, the sum of those before it in its segment, or with `reverse` after it."""
        return sums_before(x, reverse=reverse)

    def at_end(self, x: Real[Array, "*k rows"], *, reverse: bool = False) -> Real[Array, "*k"]:
        """The last entry of each segment, or with `reverse` the first. It is 0 if there is none."""
        return x[..., 0 if reverse else -1]

    def spread(self, of_segments: Shaped[Array, "*k"]) -> Shaped[Array, "*k 1"]:
        """For each row, the value of its segment."""
        return of_segments[..., None]

    def reversed(self) -> Self:
        """The segments of the rows in the opposite order."""
        return self

    def greatest(self, x: Real[Array, " rows"]) -> Real[Array, ""]:
        """Of each segment's numbers, which are 0 or more."""
        return x.max()

    def linear_total(self, x: Float[Array, "k rows"]) -> Float[Array, " k"]:
        """`total` in a form that JAX can transpose, for the rule of a derivative."""
        return x.sum(axis=-1)

    def greatest_through(self, x: Float[Array, " rows"], last: Int[Array, "*targets"]) -> Array:
        """The greatest of some numbers of 0 or more, from each segment's start to its `last` row.

        It is in the block of `last`, or in the best block before that one. A running maximum over
        the blocks alone is several times faster than over the rows, and has a cheap gradient.
        """
        last = jnp.minimum(last, len(x) - 1)
        by_block = pad_rows(lax.stop_gradient(x), _BLOCK).reshape(-1, _BLOCK).max(axis=1)
        so_far, block = lax.cummax(by_block), last // _BLOCK
        best = jnp.searchsorted(so_far, take_weights(so_far, jnp.maximum(block - 1, 0)))
        starts = _BLOCK * jnp.stack([best.astype(block.dtype), block], axis=-1)
        offsets = np.arange(_BLOCK, dtype=np.int32)
        rows = jax.vmap(lambda offset: jnp.minimum(starts + offset, last[..., None]))(offsets)
        return take_weights(x, rows).max(axis=(0, -1))

    def search(self, rising: Real[Array, " rows"], limits: Array, side: Side) -> Array:
        """`jnp.searchsorted` within each segment. The limits have the axis of segments first."""
        return jnp.searchsorted(rising, limits, side=side).astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """Each slice's stretch of sorted rows. `OneSegment` says what the shared methods give."""

    ids: Int[Array, " rows"]  # The segment of each row.
    starts: Int[Array, " segments"]  # Its first row,
    ends: Int[Array, " segments"]  # and one past its last.
    # Every segment starts and ends at a multiple of this.
    grain: int = field(default=1, metadata={"static": True})

    @classmethod
    def of(cls, ids: Int[Array, " rows"], size: int) -> Self:
        sizes = add_at(jnp.zeros(size, jnp.int32), ids, jnp.ones_like(ids))
        ends = jnp.cumsum(sizes, dtype=jnp.int32)
        return cls(ids, ends - sizes, ends)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.starts.shape

    def bounds(self, rows: int) -> tuple[Int[Array, " segments"], Int[Array, " segments"]]:
        return self.starts, self.ends

    def total(self, x: Float[Array, "*k rows"]) -> Float[Array, "*k segments"]:
        return jnp.moveaxis(segment_sums(jnp.moveaxis(x, -1, 0), self.ids, len(self.starts)), 0, -1)

    def sums_before(self, x: Real[Array, "*k rows"], *, reverse: bool = False) -> Array:
        """A sum over all the rows, less its value at the segment's start, would cancel."""
        neighbours = self._earlier(x, 1, reverse)
        return self.scan(lax.add, neighbours, reverse=reverse)

    def scan(
        self, combine: Callable[[Array, Array], Array], x: Array, *, reverse: bool = False
    ) -> Array:
        """The running sum or maximum in each segment, by the doubling of Hillis and Steele (1986).

        `combine` must leave a number as it is when the other is 0.
        """
        window = 1
        while window < x.shape[-1]:
            distances = range(window, min(_RADIX * window, x.shape[-1]), window)
            earlier = [self._earlier(x, distance, reverse) for distance in distances]
            x, window = materialised(functools.reduce(combine, earlier, x)), _RADIX * window
        return x

    def at_end(self, x: Real[Array, "*k rows"], *, reverse: bool = False) -> Array:
        places = jnp.clip(self.starts if reverse else self.ends - 1, 0, x.shape[-1] - 1)
        entries = _take_last(x, places)
        return jnp.where(jnp.broadcast_to(self.ends > self.starts, entries.shape), entries, 0)

    def spread(self, of_segments: Shaped[Array, "*k segments"]) -> Shaped[Array, "*k rows"]:
        return _take_last(of_segments, self.ids)

    def by_grain(self) -> "Segments":
        """With each grain of rows as one row."""
        return Segments(self.ids[:: self.grain], self.starts // self.grain, self.ends // self.grain)

    def reversed(self) -> "Segments":
        return Segments(self.ids[::-1], len(self.ids) - self.ends, len(self.ids) - self.starts)

    def greatest(self, x: Real[Array, " rows"]) -> Real[Array, " segments"]:
        return self.at_end(self.scan(lax.max, x))

    def linear_total(self, x: Float[Array, "k rows"]) -> Float[Array, "k segments"]:
        size = len(self.starts)
        add_up = functools.partial(segment_sums, segments=self.ids, size=size)
        return linear_map(add_up, lambda sums: take(sums, self.ids), x.T, size).T

    def greatest_through(self, x: Float[Array, " rows"], last: Array) -> Array:
        rows = jnp.maximum(jnp.minimum(last, along_rows(self.ends, last) - 1), 0)
        return take_weights(self.scan(lax.max, x), rows)

    def search(self, rising: Real[Array, " rows"], limits: Array, side: Side) -> Array:
        rising, limits = lax.stop_gradient((rising, limits))
        starts, ends = (along_rows(x, limits) for x in (self.starts, self.ends))
        steps = len(rising).bit_length()

        def halve(step: Array, place: Array) -> Array:
            tried = place + (1 << steps - 1 - step)
            value = take(rising, jnp.minimum(tried, len(rising)) - 1)
            passed = value <= limits if side == "right" else value < limits
            return jnp.where((tried <= ends) & passed, tried, place)

        first = starts + jnp.zeros_like(limits, jnp.int32)
        return lax.fori_loop(jnp.int32(0), jnp.int32(steps), halve, first)

    def _earlier(self, x: Array, distance: int, reverse: bool) -> Array:
        """For each row, the entry that far before it, or 0 if that lies in another segment."""
        shift = (-distance, distance, 0) if reverse else (distance, -distance, 0)
        same = lax.eq(lax.pad(self.ids, np.int32(-1), [shift]), self.ids)
        moved = lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * (x.ndim - 1) + [shift])
        return lax.select(jnp.broadcast_to(same, x.shape), moved, jnp.zeros_like(x))


Segmentation: TypeAlias = OneSegment | Segments


def _take_last(x: Array, indices: Int[Array, " n"]) -> Array:
    if x.ndim == 1:
        return take_weights(x, indices)
    return take_along_rows(x.reshape(-1, x.shape[-1]), indices).reshape(*x.shape[:-1], -1)
