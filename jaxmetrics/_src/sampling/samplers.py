"""The ways to resample: rows, groups, within strata, and blocks of a series.

A sampler sees no metric. Once for each call, `frame` works out which units there are and which
rows belong to each. For each chunk of replicates, `draw` then says how often each unit was drawn,
as `UnitCounts`. Replicate b depends only on the key and on b (see `bits.py`), so neither the size
of a chunk nor the number of devices changes a result.

After the protocol come `RowSampler`, the ordinary bootstrap, and the two ways in which it draws:
`draw_one_by_one` for few units and `uniform_counts` for many. Then come the samplers of groups,
strata and blocks. `categories.py` has a shortcut for rows of few distinct values, and `poisson.py`
the samplers for data that is never all at hand.
"""

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Integer, PyTree, UInt32

from jaxmetrics._src.core.backends import by_platform, materialised, one_at_a_time
from jaxmetrics._src.core.limits import MAX_ROWS
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.sums import (
    add_at,
    invert,
    prefix_sums,
    ranks_among,
    segment_sums,
    take,
    take_along_rows,
)
from jaxmetrics._src.core.units import LANES, UnitCounts, joined, total_count
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.sampling.bits import below, replicate_keys, threefry
from jaxmetrics._src.summaries.ranking import Ranking, run_bounds, run_starts, sort_order

# So few are all drawn one by one: the faster way would not repay the time it takes to compile.
FEW_DRAWS = 2048
# Each input of each model with its number of levels, if they all take few values.
Codes: TypeAlias = tuple[tuple[int, Int[Array, " rows"]], ...]


class Population(NamedTuple):
    """What a sampler may need to know of the rows."""

    mask: Bool[Array, " rows"]  # False for padding, and for rows that the caller masked.
    ids: dict[str, PyTree]  # The `SortKeys` of strata and groups, or an accumulator's tickets.
    codes: Codes = ()  # Only for `CategorySampler`.


class SamplingFrame(NamedTuple):
    """The units that can be drawn."""

    n_units: Int[Array, ""]  # How many exist. They come before any that do not.
    of_row: Int[Array, " rows"] | None = None  # Each row's unit. None if row i is unit i.
    # The rows to use, in place of all as they came. A sampler that is asked to leave the rows
    # `in_place`, as it is by `resamples`, must give `of_row` instead.
    order: Int[Array, " kept"] | None = None
    # False if the ids do not nest, as when a group lies in two strata. Results are then NaN.
    sound: Bool[Array, ""] | bool = True
    details: PyTree = None  # Whatever else the sampler needs for a draw.


class Sampler(abc.ABC):
    """Draws counts of units. Subclasses are frozen dataclasses, since they key the programs.

    A subclass needs `size`, `frame` and `draw`. The other members tell the intervals how the units
    depend on one another, and by default say that they are independent rows.
    """

    # Whether every count fits in 4 bits. `draw` must then give the packed forms too, as
    # `UnitCounts.of` does.
    packs_counts: ClassVar[bool] = True

    @abc.abstractmethod
    def frame(self, population: Population) -> SamplingFrame:
        """Do what need not be repeated for each replicate."""

    @abc.abstractmethod
    def draw(
        self, frame: SamplingFrame, key: UInt32[Array, " 2"], numbers: Int[Array, " replicates"]
    ) -> UnitCounts:
        """The resamples with these numbers, most simply as `UnitCounts.of(counts)`.

        Counts past `frame.n_units` are 0, and the rest depend on neither `size` nor the other
        numbers. The intervals take each count to have a mean and a variance of about 1.
        """

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The length of a resample's counts, which is no less than the frame's `n_units`."""

    def observed(self, frame: SamplingFrame) -> Int[Array, " units"]:
        """The counts that stand for the data itself."""
        return (jnp.arange(self.size, dtype=jnp.int32) < frame.n_units).astype(jnp.int32)

    @property
    def is_stratified(self) -> bool:
        return False

    def stratum_totals(
        self, frame: SamplingFrame, x: Float[Array, " units"]
    ) -> Float[Array, " units"]:
        """If it `is_stratified`: for each unit, the sum of `x` over the units of its stratum."""
        raise NotImplementedError

    @property
    def unit(self) -> str:
        """What a table calls the independent parts. With "rows", a unit is taken to be one row."""
        return "rows"

    @property
    def run_length(self) -> int:
        """How many of the frame's units make one such part."""
        return 1

    def independent(
        self, frame: SamplingFrame, x: Float[Array, " units"]
    ) -> tuple[Array, Array, Array | int]:
        """From values that sum to 0: each independent part's total, and how much that part counts.

        The third is the factor by which their variance falls short, as the parts are not quite
        independent.
        """
        return x, self.observed(frame).astype(x.dtype), 1


# --------------------------------------------------------------------------------------------------
# The ordinary bootstrap
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class RowSampler(Sampler):
    """n draws with replacement from the n unmasked rows (Efron, 1979).

    The k-th unmasked row is unit k, so neither padding nor masked rows change a draw.
    """

    length: int  # The rows, with any padding.
    may_be_few: bool = True  # As in `uniform_counts`.
    masked: bool = False  # By the caller. Padding is masked too, but stands last already.
    in_place: bool = False  # The rows must stay in their order.
    lists_rows: bool = False  # Whether to give `UnitCounts.rows`, for a function without weights.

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
    """The counts and the picks of `count` draws, made as the bootstrap is defined.

    Draw i picks one of the `span[i]` units from `start[i]` on, and adds 1 to that unit's count. The
    picks 3, 0, 4, 3, 1 give the counts [1, 1, 0, 2, 1]. Picks past the first `count` add nothing.
    """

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


# --------------------------------------------------------------------------------------------------
# Counts of many units: Poisson draws, topped up to a multinomial
# --------------------------------------------------------------------------------------------------


# How many standard deviations the Poisson total aims below n. One attempt in 5,000 then fails.
_SLACK = 3.75


def uniform_counts(
    keys: UInt32[Array, "replicates 2"], n: Int[Array, ""], length: int, may_be_few: bool
) -> UInt32[Array, "replicates blocks"]:
    """How often each of `n` units comes up in `n` uniform draws, packed.

    Drawing one by one adds 1 at n random places, and such a scatter is not vectorised. Independent
    Poisson counts need no scatter, and given that their total is t, they are distributed exactly as
    the counts of t uniform draws. So:

    1. Give each unit a Poisson count with a mean a little under 1, so that t falls just short of n.
    2. Make the missing n - t draws one by one. With the first t, they are n uniform draws.

    In small, with n = 5:

        Poisson counts        [1, 0, 0, 2, 0]    t = 3
        two more draws        units 4 and 1
        the resample          [1, 1, 0, 2, 1]    packed as 0x00012011

    For 10,000 units the mean is 0.962, which leaves about 380 draws to scatter. If t exceeds n, or
    falls short by more than there is room to add, step 1 is repeated with fresh bits. That depends
    on t alone, so it biases nothing: the result is multinomial, and its total is exactly n.

    Args:
        keys: One for each replicate.
        n: How many units there are. It may be traced.
        length: The static room for units. Counts past `n` are 0, and the rest do not depend on it.
        may_be_few: Whether `n` may be `FEW_DRAWS` or less. The mean is then 0 and step 2 makes all
            the draws, for which room has to be kept.
    """
    rates = _rates()
    step = jnp.sum(rates.least[1:] <= n)
    cdf, top_ups = jnp.asarray(rates.cdf)[step], jnp.asarray(rates.top_ups)[step]
    blocks = jnp.arange(-(-length // LANES), dtype=jnp.int32)[None]
    in_range = _low_bits(4 * jnp.clip(n - LANES * blocks, 0, LANES))
    possible = (rates.least <= length) & (may_be_few | (rates.least > FEW_DRAWS))
    draws = jnp.arange(rates.top_ups[possible].max(), dtype=jnp.int32)[None]
    key = keys.T[:, :, None]

    # Step 1. `stream` is the cipher's counter, and `missing` is -1 until an attempt succeeds. The
    # replicates that have succeeded make the same attempt again, which spares a selection.
    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stream = carry[0]
        words = (*threefry(key, blocks, stream + 1), *threefry(key, blocks, stream + 2))
        packed = materialised(poisson_block(cdf, *words) & in_range)
        missing = n - total_count(packed)[:, None]
        failed = (missing < 0) | (missing > top_ups)
        return stream + 2 * failed.astype(stream.dtype), packed, jnp.where(failed, -1, missing)

    # Zeros like the keys', so that the loop's types hold inside `shard_map`.
    nothing = key[0] * n.astype(jnp.uint32) * 0
    start = nothing, nothing * in_range, nothing.astype(jnp.int32) - 1
    _, packed, missing = lax.while_loop(lambda carry: jnp.any(carry[2] < 0), attempt, start)

    # Step 2. A draw of unit u adds 1 to lane u % 8 of word u // 8.
    units = materialised(below(threefry(key, draws, 0), n))
    added = (draws < missing).astype(jnp.uint32) << (4 * (units & 7)).astype(jnp.uint32)
    places = np.arange(0, packed.size, blocks.size, dtype=np.int32)[:, None] + (units >> 3)
    return add_at(packed.ravel(), places.ravel(), added.ravel()).reshape(packed.shape)


def poisson_block(cdf: Int[Array, " 31"], first: Array, *planes: Array) -> Array:
    """A word of 8 independent Poisson counts, from 4 random words.

    The total of 8 Poisson counts is Poisson too, and given that total, each draw falls on one of
    the 8 units uniformly. `first` is looked up in `cdf` to give the total. Draw i then goes to the
    unit whose number is spelt by bit i of the three `planes`. With a total of 3:

                     draw 2   draw 1   draw 0
        planes[0]      1        0        1       the unit's lowest bit
        planes[1]      1        0        1
        planes[2]      0        0        0
        unit           3        0        3       so the word is 0x00002001

    The draws of unit 3 are the set bits of `0b111 & planes[0] & planes[1] & ~planes[2]`, so its
    count is a population count, and no draw is handled singly.
    """
    lanes = [_low_bits(_count_below(jnp.unstack(cdf), first.astype(jnp.int32)))]
    for plane in planes:
        lanes = [lax.bitwise_and(lane, side) for side in (~plane, plane) for lane in lanes]
    return joined(map(lax.population_count, lanes))


class _Rates(NamedTuple):
    """The Poisson mean for each range of n, in steps of a quarter octave.

    It is `1 - _SLACK / √least`. The tables need float64 and n may be traced, so they are made ahead
    of time for every n.
    """

    least: np.ndarray  # The smallest n of the range.
    cdf: np.ndarray  # The `block_limits` of its mean.
    top_ups: np.ndarray  # The most draws that are added.


@functools.cache
def _rates() -> _Rates:
    octaves = np.arange(math.log2(FEW_DRAWS), math.log2(MAX_ROWS) + 0.1, 0.25)
    most = np.floor(2**octaves)
    least = np.concatenate([[0], most[:-1] + 1])
    rate = np.concatenate([[0], 1 - _SLACK / np.sqrt(least[1:])])
    top_ups = np.minimum(np.ceil(most * (1 - rate) + _SLACK * np.sqrt(most)), most)
    return _Rates(least.astype(np.int32), block_limits(rate), top_ups.astype(np.int32))


def block_limits(rates: Float[np.ndarray, " rates"]) -> Int[np.ndarray, "rates 31"]:
    """The distribution of the total of 8 Poisson counts, as limits of a signed word."""
    mean = LANES * rates[:, None]
    terms = np.concatenate([np.exp(-mean), mean / np.arange(1, 31)], axis=1)
    return (np.round(terms.cumprod(axis=1).cumsum(axis=1) * 2**32) - 1 - 2**31).astype(np.int32)


def _count_below(limits: Sequence[Array], x: Array) -> Array:
    """How many of 31 rising limits lie below `x`, by a search that selects and never gathers."""
    count = jnp.zeros_like(x)
    limits = [jnp.broadcast_to(limit, x.shape) for limit in limits]
    while limits:
        half = len(limits) // 2
        is_above = lax.gt(x, limits[half])
        count = lax.select(is_above, lax.add(count, np.int32(half + 1)), count)
        limits = list(
            map(functools.partial(lax.select, is_above), limits[half + 1 :], limits[:half])
        )
    return count


def _low_bits(count: Array) -> Array:
    """A word with that many bits set. A shift by 32 gives 0 in XLA, which makes it all of them."""
    return lax.shift_left(jnp.uint32(1), count.astype(jnp.uint32)) - 1


# --------------------------------------------------------------------------------------------------
# The cluster bootstrap
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class GroupSampler(Sampler):
    """G draws with replacement from the G groups, each with all its rows.

    The ids [b, b, a, c, a] make the units [0, 0, 1, 2, 1]. The counts [2, 0, 1] then give the rows
    the weights [2, 2, 0, 1, 0].
    """

    room: int  # No fewer than the groups.
    may_be_few: bool = True  # As in `uniform_counts`.

    @property
    def size(self) -> int:
        return self.room

    @property
    def unit(self) -> str:
        return "groups"

    def frame(self, population: Population) -> SamplingFrame:
        mask, ids = population.mask, population.ids
        of_row, count = numbered(ids["groups"], mask)
        sound: Array | bool = True
        for name in sorted(ids.keys() - {"groups", "strata"}):  # Units that no group may split.
            inner, _ = numbered(ids[name], mask)
            sound &= outer_numbers(inner, of_row, mask, len(mask))[1]
        return SamplingFrame(count, of_row, sound=sound)

    def draw(self, frame: SamplingFrame, key: Array, numbers: Array) -> UnitCounts:
        keys = replicate_keys(key, numbers)
        return draw_units(keys, frame.n_units, self.size, self.may_be_few)._replace(rows=None)


def numbered(
    ids: SortKeys, mask: Bool[Array, " rows"]
) -> tuple[Int[Array, " rows"], Int[Array, ""]]:
    """Number ids as they first appear in unmasked rows, so that their spelling does not matter.

    Returns each row's number, which means nothing if it is masked, and how many ids there are.
    """
    rows = jnp.arange(len(mask), dtype=jnp.int32)
    run = Ranking.of(ids).answering_by_row().first
    leader = take(
        jnp.full_like(rows, len(mask) - 1).at[run].min(jnp.where(mask, rows, len(mask))), run
    )
    ranks = ranks_among(mask & (leader == rows))
    return jnp.where(mask, take(ranks, leader), 0), ranks[-1] + 1


def outer_numbers(
    inner: Int[Array, " rows"], outer: Int[Array, " rows"], mask: Bool[Array, " rows"], size: int
) -> tuple[Int[Array, " size"], Bool[Array, ""]]:
    """The outer number that goes with each inner one, and whether each has only one.

    An inner number that no unmasked row has gets the number of rows.
    """
    least = jnp.full(size, len(mask), jnp.int32).at[inner].min(jnp.where(mask, outer, len(mask)))
    return least, jnp.all(~mask | (take(least, inner) == outer))


def straying_rows(inner: np.ndarray, outer: np.ndarray, mask: np.ndarray) -> tuple[int, int] | None:
    """On the host, two unmasked rows with the same inner code and different outer ones, if any."""
    rows = np.flatnonzero(mask)
    inner, outer = inner[rows], outer[rows]
    first = np.zeros(inner.max(initial=0) + 1, np.intp)
    first[inner[::-1]] = np.arange(len(rows))[::-1]
    strays = np.flatnonzero(outer != outer[first[inner]])
    return (rows[first[inner[strays[0]]]], rows[strays[0]]) if len(strays) else None


# --------------------------------------------------------------------------------------------------
# The stratified bootstrap
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class StratifiedSampler(Sampler):
    """From each stratum, as many rows or groups as it has.

    The units are numbered afresh so that each stratum's stand together, and each unit is replaced
    by a draw from its stratum's range. The frame's details are, for each unit, where that range
    starts and how long it is: [0, 0, 2, 2, 2] and [2, 2, 3, 3, 3] for strata of 2 and 3 units.
    """

    units: Sampler  # Its frame must give each row's unit.
    lists_rows: bool = False  # As in `RowSampler`.

    @property
    def size(self) -> int:
        return self.units.size

    @property
    def unit(self) -> str:
        return self.units.unit

    def frame(self, population: Population) -> SamplingFrame:
        mask, frame = population.mask, self.units.frame(population)
        assert frame.of_row is not None
        stratum, _ = numbered(population.ids["strata"], mask)
        units = jnp.arange(self.size, dtype=jnp.int32)
        of_unit, nested = outer_numbers(frame.of_row, stratum, mask, self.size)
        of_unit, order = lax.sort_key_val(of_unit, units)
        first, last = run_bounds(run_starts(of_unit[:, None]))
        of_row = take(invert(order), frame.of_row)
        return SamplingFrame(
            frame.n_units, of_row, None, nested & frame.sound, (first, last - first + 1)
        )

    def draw(self, frame: SamplingFrame, key: Array, numbers: Array) -> UnitCounts:
        keys = replicate_keys(key, numbers)
        counts, picks = draw_one_by_one(keys, frame.n_units, self.size, *frame.details)
        if not self.lists_rows or frame.of_row is None:
            return UnitCounts.of(counts)
        return UnitCounts.of(counts, take(invert(frame.of_row), picks[:, frame.of_row]))

    @property
    def is_stratified(self) -> bool:
        return True

    def stratum_totals(self, frame: SamplingFrame, x: Array) -> Array:
        start, _ = frame.details
        return take(segment_sums(x, start, self.size), start)


# --------------------------------------------------------------------------------------------------
# The circular block bootstrap (Politis and Romano, 1992), for rows in time order.
# --------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class BlockSampler(Sampler):
    """Draws n rows as runs of consecutive unmasked rows, which wrap from the last to the first.

    The last run is cut short if `block_size` does not divide n. Of 5 rows in runs of 2, the starts
    4, 1, 1 draw the rows 4, 0, 1, 2, 1. Its frame's details are the unmasked rows, in order, if it
    lists the rows that it draws.
    """

    length: int  # The rows, with any padding.
    block_size: int  # The rows of a run.
    lists_rows: bool = False  # As in `RowSampler`.

    @property
    def size(self) -> int:
        return self.length

    @property
    def unit(self) -> str:
        return "blocks"

    @property
    def run_length(self) -> int:
        return self.block_size

    def frame(self, population: Population) -> SamplingFrame:
        mask = population.mask
        rows = jnp.argsort(~mask).astype(jnp.int32) if self.lists_rows else None
        return SamplingFrame(
            mask.sum(dtype=jnp.int32), jnp.maximum(ranks_among(mask), 0), details=rows
        )

    def draw(self, frame: SamplingFrame, key: Array, numbers: Array) -> UnitCounts:
        draw = jax.vmap(one_at_a_time(self._counts_and_picks), (0, None))
        counts, picks = draw(replicate_keys(key, numbers), frame.n_units)
        return UnitCounts.of(counts, take(frame.details, picks) if self.lists_rows else None)

    def independent(self, frame: SamplingFrame, x: Array) -> tuple[Array, Array, Array]:
        """The totals of all n runs, of which `block_size` count as one.

        Cutting the series loses the dependence across the cuts. Runs of half the length lose
        twice as much, which tells how much it is (Politis and Romano, 1995).
        """
        before, observed = prefix_sums(x) - x, self.observed(frame).astype(x.dtype)
        starts, circle = jnp.arange(self.length, dtype=jnp.int32), jnp.maximum(frame.n_units, 1)
        long, short = self.block_size, self.block_size // 2
        whole, half = (
            observed * (take(before, (starts + run) % circle) - before) for run in (long, short)
        )
        shortfall = (1 - ratio(jnp.sum(half**2), jnp.sum(whole**2), 1)) * long / (long - short)
        return whole, observed / long, jnp.maximum(shortfall, 1)

    def _counts_and_picks(
        self, key: UInt32[Array, " 2"], count: Int[Array, ""]
    ) -> tuple[Int[Array, " units"], Int[Array, " units"]]:
        block, circle = min(self.block_size, self.length), jnp.maximum(count, 1)
        blocks = jnp.arange(-(-self.length // block), dtype=jnp.int32)
        starts = materialised(below(threefry(key, blocks, 0), circle))
        picks = (starts[:, None] + jnp.arange(block, dtype=jnp.int32)[None]).ravel()[: self.length]
        picks = jnp.minimum(jnp.where(picks < circle, picks, picks - circle), circle - 1)
        added = (jnp.arange(self.length, dtype=jnp.int32) < count).astype(jnp.int32)
        return add_at(jnp.zeros_like(added), picks, added), picks
