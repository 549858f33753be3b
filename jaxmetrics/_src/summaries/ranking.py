"""Rows sorted once, so that ranks under any weights are prefix sums.

A resample changes the rows' weights but not their order. A `Ranking` keeps that order, and where
each run of tied scores begins and ends. For the scores [0.2, 0.9, 0.4, 0.6, 0.6]:

    sorted score    0.2  0.4  0.6  0.6  0.9
    order             0    2    3    4    1     the row that stands here
    first             0    1    2    2    4
    last              0    1    3    3    4

Under the counts [1, 1, 0, 2, 1], the weight below a row is a prefix sum read at `first`, and the
weight up to the end of its ties is one read at `last`:

    sorted weight     1    0    2    1    1
    below             0    1    1    1    4
    through ties      1    1    4    4    5
    midrank         0.5    1  2.5  2.5  4.5     the mean of those two

With slices, the rows are sorted by slice first, and every sum starts afresh in each slice's
segment. After `Ranking` come `RunningTotals`, for searching by weight, and the sorts themselves.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real, Shaped, UInt32

from jaxmetrics._src.core.backends import by_platform
from jaxmetrics._src.core.numerics import along_rows, working_float
from jaxmetrics._src.core.slices import (
    WHOLE,
    OneSegment,
    Segmentation,
    Segments,
    Slices,
    Slicing,
    Whole,
)
from jaxmetrics._src.core.sums import invert, take, take_weights
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.readers import TOP_BIT, SortKeys
from jaxmetrics._src.summaries.base import Statistics, Summary

Shares: TypeAlias = float | Sequence[float] | np.ndarray


class Ranking(NamedTuple):
    """Rows in ascending order of a score, slice by slice. Methods take and give that order."""

    order: Int[Array, " rows"] | None  # None if the rows came sorted.
    first: Int[Array, " rows"]  # Where each row's run of ties begins,
    last: Int[Array, " rows"]  # and where it ends.
    segments: Segmentation  # Where each slice lies among the sorted rows.

    @classmethod
    def of(cls, keys: SortKeys, slices: Slicing = WHOLE) -> Self:
        order, segments = sorted_in_slices(keys, slices)
        starts = tie_starts(in_order(keys.words, order), segments)
        return cls(order, *run_bounds(starts), segments)

    def arrange(self, x: Shaped[Array, " rows"]) -> Shaped[Array, " rows"]:
        """Bring `x` from the rows' own order into this one."""
        return in_order(x, self.order)

    def arrange_weights(self, weights: Float[Array, " rows"]) -> Float[Array, " rows"]:
        return weights if self.order is None else take_weights(weights, self.order)

    def answering_by_row(self) -> Self:
        """The ranking whose methods still take sorted weights, but answer in the rows' order."""
        if self.order is None:
            return self
        places = invert(self.order)
        return self._replace(first=take(self.first, places), last=take(self.last, places))

    def midranks(self, weights: Real[Array, " rows"]) -> Float[Array, " rows"]:
        """The weight below each row, plus half the weight that ties with it, its own included."""
        before = self.segments.sums_before(weights)
        return (take_weights(before, self.first) + take_weights(before + weights, self.last)) / 2

    def balance(self, weights: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """The weight below each row less that above it: twice its midrank about their mean.

        The weight of its own run plays no part, so however large that is, nothing cancels.
        """
        below = self.segments.sums_before(weights)
        above = self.segments.sums_before(weights, reverse=True)
        return take_weights(below, self.first) - take_weights(above, self.last)

    def at_or_above(self, weights: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """The weight of the rows whose score is at least that of each row."""
        return take_weights(self.segments.sums_before(weights, reverse=True) + weights, self.first)


class RankedLabels(NamedTuple):
    """What a metric of binary labels and one column of scores prepares."""

    ranking: Ranking
    positive: Float[Array, " rows"]  # 1 or 0, in the ranking's order.

    @classmethod
    def of(cls, labels: Int[Array, " rows"], keys: SortKeys, slices: Slicing) -> Self:
        ranking = Ranking.of(keys, slices)
        return cls(ranking, ranking.arrange(labels).astype(working_float()))


class RankingSummary(Summary[RankedLabels, Statistics]):
    """The base of the summaries that prepare nothing but `RankedLabels`."""

    def prepare(
        self, weights: Array, slices: Slicing, labels: Array, keys: SortKeys
    ) -> RankedLabels:
        return RankedLabels.of(labels, keys, slices)


class Score(NamedTuple):
    """One class's value, and the weight of its positive rows."""

    value: Float[Array, "*classes"]
    support: Float[Array, "*classes"]
    prevalence: Float[Array, "*classes"] | None = None  # Their share. Only `finish` gives it.


class RunningTotals(NamedTuple):
    """The weight of sorted rows up to any place. Place i lies just before row i."""

    through: Float[Array, " rows"]  # Up to and with each row, from the start of its segment.
    segments: Segmentation

    @classmethod
    def of(cls, weights: Float[Array, " rows"], segments: Segmentation) -> Self:
        return cls(segments.sums_before(weights) + weights, segments)

    @property
    def total(self) -> Float[Array, "*slices"]:
        return self.segments.at_end(self.through)

    def at(self, places: Int[Array, "*slices_and_targets"]) -> Array:
        """The weight before each place, from the start of its slice."""
        starts, _ = self.segments.bounds(len(self.through))
        return self._at(places, along_rows(starts, places))

    def at_each_row(self, places: Int[Array, " rows"]) -> Float[Array, " rows"]:
        """`at`, for a place in each row's own segment."""
        starts, _ = self.segments.bounds(len(self.through))
        return self._at(places, self.segments.spread(starts))

    def last_within(self, shares: Shares) -> Int[Array, "*slices_and_targets"]:
        """The last place at which the total is at most each share of the whole, up to rounding."""
        return self.segments.search(self.through, outer(self.total, lenient(shares)), "right")

    def row_reaching(self, shares: Shares) -> Int[Array, "*slices_and_targets"]:
        """The first row with which the total reaches each share of the whole."""
        limits = outer(self.total, np.asarray(shares, working_float()))
        _, ends = self.segments.bounds(len(self.through))
        rows = self.segments.search(self.through, limits, "left")
        return jnp.maximum(jnp.minimum(rows, along_rows(ends, rows) - 1), 0)

    def _at(self, places: Array, starts: Array) -> Array:
        return jnp.where(places > starts, take_weights(self.through, jnp.maximum(places - 1, 0)), 0)


def lenient(shares: Shares) -> np.ndarray:
    """The shares plus a few roundings, so that 3 of 10 counts as within 0.3."""
    return np.asarray(np.asarray(shares, working_float()) * (1 + 4 * np.finfo(working_float()).eps))


def outer(of_slices: Array, targets: np.ndarray) -> Array:
    """Each of the first times each of the second."""
    first = of_slices.reshape(of_slices.shape + (1,) * targets.ndim)
    return first * np.broadcast_to(targets, (1,) * of_slices.ndim + targets.shape)


# --------------------------------------------------------------------------------------------------
# Sorting, and runs of ties
# --------------------------------------------------------------------------------------------------


def sort_order(words: UInt32[AnyArray, "rows words"]) -> Int[Array, " rows"]:
    """The stable ascending order of keys."""

    def on_cpu(word: Array, order: Array) -> Array:
        _, places = _sorted_as_wide_integers(word, jnp.arange(len(word), dtype=jnp.uint32))
        return take(order, places.astype(jnp.int32))

    def on_accelerator(word: Array, order: Array) -> Array:
        return lax.sort_key_val(word, order)[1]

    # With the zeros, `shard_map` knows from the start that each device has an order of its own.
    order = jnp.arange(len(words), dtype=jnp.int32) + jnp.zeros_like(words[:, 0], jnp.int32)
    # A pass for each word, because a sort by several keys is slow on every backend.
    for word in reversed(range(words.shape[1])):
        keys = in_order(words[:, word], order)
        order = by_platform(keys, order, cpu=on_cpu, accelerator=on_accelerator)
    return order


def _sorted_as_wide_integers(
    high: UInt32[Array, " rows"], low: UInt32[Array, " rows"]
) -> tuple[UInt32[Array, " rows"], UInt32[Array, " rows"]]:
    """Both, sorted by `high` and then by `low`.

    A CPU sorts one array of 64 bits three to six times faster than it sorts keys with values.
    """
    halves = jnp.stack([low, high], axis=-1)
    with jax.enable_x64(True):
        wide = lax.sort(lax.bitcast_convert_type(halves, np.uint64))
        halves = lax.bitcast_convert_type(wide, np.uint32)
    return halves[:, 1], halves[:, 0]


def sort_with_labels(
    keys: SortKeys, labels: Int[Array, " rows"], counted: Bool[Array, " rows"]
) -> tuple[SortKeys, Int[Array, " rows"], Bool[Array, " rows"]]:
    """Sort one-word keys with their 0/1 labels and their mask, by sorts that carry no values.

    Those are several times faster. A label takes the place of its key's top bit, so the keys with
    and without that bit are sorted apart, each among fillers that end up where the others belong.
    Among equal keys, label 0 comes first.
    """
    words = keys.words[:, 0]
    packed = (words << 1) | labels.astype(words.dtype)
    lower, upper = counted & (words < TOP_BIT), counted & (words >= TOP_BIT)
    positions = jnp.arange(len(words), dtype=jnp.int32)
    is_lower = positions < lower.sum(dtype=jnp.int32)
    is_upper = positions >= len(words) - upper.sum(dtype=jnp.int32)
    packed = jnp.where(
        is_upper,
        _sorted_if_any(upper, packed, np.uint32(0)),
        _sorted_if_any(lower, packed, ~np.uint32(0)),
    )
    words = jnp.where(is_upper, (packed >> 1) | TOP_BIT, packed >> 1)
    labels = (packed & 1).astype(labels.dtype)
    return SortKeys(words[:, None], presorted=True), labels, is_lower | is_upper


def sort_slices_with_labels(
    keys: SortKeys, labels: Int[Array, " rows"], counted: Bool[Array, " rows"], slices: Slices
) -> tuple[SortKeys, Int[Array, " rows"], Bool[Array, " rows"], Segments]:
    """`sort_with_labels` within each slice, in one sort. The rows that do not count come last."""

    def in_two_passes(high: Array, low: Array) -> tuple[Array, Array]:
        low, high = lax.sort_key_val(low, high)
        return lax.sort_key_val(high, low)

    # A code has 31 bits, a key 32 and a label 1, which just fill two words.
    words = keys.words[:, 0]
    codes = jnp.where(counted, slices.by_observation, slices.size).astype(jnp.uint32)
    high, low = (codes << 1) | (words >> 31), (words << 1) | labels.astype(words.dtype)
    high, low = by_platform(high, low, cpu=_sorted_as_wide_integers, accelerator=in_two_passes)
    codes, words = (high >> 1).astype(jnp.int32), (high << 31) | (low >> 1)
    return (
        SortKeys(words[:, None], presorted=True),
        (low & 1).astype(labels.dtype),
        codes < slices.size,
        Segments.of(jnp.minimum(codes, slices.size - 1), slices.size),
    )


def _sorted_if_any(members: Bool[Array, " rows"], words: Array, filler: np.uint32) -> Array:
    """Scores of one sign need only one of the sorts. A stable one is the quicker on a CPU."""
    return lax.cond(members.any(), lax.sort, lambda x: x, jnp.where(members, words, filler))


def run_starts(words: Shaped[AnyArray, "rows words"]) -> Bool[Array, " rows"]:
    """Whether each row differs from the one before."""
    return jnp.concatenate([jnp.ones(1, bool), jnp.any(words[1:] != words[:-1], axis=1)])


def tie_starts(
    words: UInt32[AnyArray, "rows words"], segments: Segmentation
) -> Bool[Array, " rows"]:
    """`run_starts` of sorted keys, where no run goes on from one segment into the next."""
    starts = run_starts(words)
    return starts | run_starts(segments.ids[:, None]) if isinstance(segments, Segments) else starts


def run_bounds(starts: Bool[Array, " rows"]) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
    """The first and last position of each row's run."""
    positions = jnp.arange(len(starts), dtype=jnp.int32)
    # Read backwards, the ends are starts too, so one scan finds both.
    both = jnp.stack([starts, jnp.roll(starts, -1)[::-1]])
    first, from_the_end = lax.cummax(jnp.where(both, positions[None], 0), axis=1)
    return first, len(starts) - 1 - from_the_end[::-1]


def sorted_in_slices(
    keys: SortKeys, slices: Slicing
) -> tuple[Int[Array, " rows"] | None, Segmentation]:
    """The order of the rows by slice and then by key, or None if they are in it already."""
    if isinstance(slices, Whole):
        order = None if keys.presorted else sort_order(keys.words)
        return order, OneSegment()
    codes = slices.by_observation
    words: list[AnyArray] = [codes.astype(jnp.uint32)[:, None]]
    if not keys.presorted:  # Otherwise a stable sort by slice keeps the keys in order.
        words.append(keys.words)
    order = sort_order(jnp.concatenate(words, axis=1))
    return order, Segments.of(take(codes, order), slices.size)


def in_order(
    x: Shaped[AnyArray, "rows *k"], order: Int[Array, " rows"] | None
) -> Shaped[Array, "rows *k"]:
    """None stands for the order that the rows are in."""
    return jnp.asarray(x) if order is None else take(jnp.asarray(x), order)
