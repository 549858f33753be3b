"""Where samplers and summaries meet: a resample counts units, and each row belongs to a unit.

A unit is what a sampler draws: a row, or a group of rows. A resample is never a copy of the data.
It is a count for each unit (`UnitCounts`), and `Units` turns those counts into weights:

    weight of an observation = count of its row's unit * its sample weight

Five rows drawn as 3, 0, 4, 3, 1 have the counts [1, 1, 0, 2, 1]. Any metric of the original rows
under those weights is that metric of the resample, so nothing has to be sorted again.

Counts are small, so they also travel packed: 8 to a 32-bit word, 4 bits each. The 8 units of a word
are a *block*, and a unit's place in it is its *lane*. Lane 0 is the lowest, so each hexadecimal
digit is a count, read from the right:

    pack([1, 1, 0, 2, 1]) = [0x00012011]

A replicate then moves an eighth of the memory, and one integer operation serves 8 units. For
example, `word & 0x00000F0F` keeps the counts of units 0 and 2. A count of 16 does not fit, but
where units are drawn once on average its chance is 2e-14, far below the 2**-32 to which any
probability here is known. `summaries/packed.py` computes with these words.
"""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Integer, Shaped, UInt32

from jaxmetrics._src.core.backends import by_platform, materialised
from jaxmetrics._src.core.numerics import along_rows, pad_rows
from jaxmetrics._src.core.slices import Slices, repeated, sums_of_runs
from jaxmetrics._src.core.sums import segment_sums, take, take_weights, total

LANES = 8
FULL = 15  # A lane with all its bits set.
_SHIFTS = 4 * np.arange(LANES, dtype=np.uint32)


class UnitCounts(NamedTuple):
    """A chunk of resamples: the same counts in several forms.

    A sampler gives them all, and the compiler keeps only those that some summary reads.
    """

    counts: Integer[Array, "replicates units"]  # How often each unit was drawn.
    rows: Int[Array, "replicates rows"] | None = None  # The draws themselves, if asked for.
    # The next two are None unless `Units.packed`. Here a word holds 8 units of one replicate.
    packed: UInt32[Array, "replicates blocks"] | None = None
    # Here it holds 8 replicates of one unit, for kernels that put the units in another order. The
    # units of lane 0 come first, then those of lane 1, and so on.
    by_unit: UInt32[Array, "groups lane_major"] | None = None

    @classmethod
    def of(cls, counts: Integer[Array, "replicates units"], rows: Array | None = None) -> Self:
        """From counts that are 1 on average."""
        packed = materialised(pack(counts))
        return cls.of_packed(packed, counts.shape[1])._replace(counts=counts, rows=rows)

    @classmethod
    def of_packed(cls, packed: UInt32[Array, "replicates blocks"], units: int) -> Self:
        by_unit = crossed(pad_rows(packed, LANES).reshape(-1, LANES, packed.shape[1]))
        # Stored before it is flattened, or a CPU would divide to find each word's place.
        return cls(unpack(packed, units), None, packed, lax.collapse(materialised(by_unit), 1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Units:
    """How the counts of a resample become the weights of the observations."""

    # What an observation, or each of its cells, weighs each time that it is drawn.
    weights: Float[Array, "observations *columns"]
    of_row: Int[Array, " rows"] | None  # Each row's unit. None if row i is unit i.
    size: int = field(metadata={"static": True})  # The length of a resample's counts.
    # False if every unit that can be drawn has rows of weight 1, besides any that are masked.
    weighted: bool = field(default=True, metadata={"static": True})
    positions: int = field(default=1, metadata={"static": True})  # The observations of a row.
    # Whether every count fits in 4 bits, so that resamples come in their packed forms too.
    packed: bool = field(default=True, metadata={"static": True})
    # Whether this is part of the caller's training step. A GPU waits for the host at every turn of
    # a loop of unknown length, and at every branch, so there a kernel may have neither.
    in_step: bool = field(default=False, metadata={"static": True})

    def counts(self, of_units: Integer[Array, " units"]) -> Integer[Array, " observations"]:
        """For each observation, the count of its unit."""
        counts = of_units if self.of_row is None else take_weights(of_units, self.of_row)
        return repeated(counts, self.positions)

    def weigh(self, counts: Integer[Array, " units"]) -> Float[Array, "observations *columns"]:
        """The observations' weights in one resample, as a summary's `finish` takes them."""
        weights = self.counts(counts).astype(self.weights.dtype)
        if self.weighted or self.of_row is not None:
            return along_rows(weights, self.weights) * self.weights
        return weights

    def arranged(self, order: Int[Array, " places"] | None) -> "Units":
        """For the observations in another order, which then takes one gather and not two."""
        if order is None:
            return self
        rows = order if self.positions == 1 else order // self.positions
        of_row = rows if self.of_row is None else take(self.of_row, rows)
        return replace(self, weights=take(self.weights, order), of_row=of_row, positions=1)

    def joined(self, length: int) -> "Units":
        """With each `length` observations in a row, and all their cells, as one observation."""
        if length == 1 and self.weights.ndim == 1:
            return self
        weights = total(self.weights.reshape(len(self.weights) // length, -1))
        return replace(self, weights=weights, weighted=True, positions=self.positions // length)

    def totals(self, x: Float[Array, "observations *k"]) -> Float[Array, "units *k"]:
        """The weighted sum over the observations of each unit."""
        x = sums_of_runs(x * along_rows(self.weights, x), self.positions)
        return x if self.of_row is None else segment_sums(x, self.of_row, self.size)

    def totals_by_slice(
        self, x: Float[Array, "observations *k"], slices: Slices
    ) -> Float[Array, "units slices *k"]:
        """`totals` of each slice apart."""
        rows = len(self.weights) // self.positions
        of_row = jnp.arange(rows, dtype=jnp.int32) if self.of_row is None else self.of_row
        pairs = Slices(of_row, self.size, self.positions).split_by(slices)
        sums = pairs.totals(x * along_rows(self.weights, x))
        return sums.reshape(self.size, slices.size, *x.shape[1:])


# --------------------------------------------------------------------------------------------------
# Packed counts
# --------------------------------------------------------------------------------------------------


def in_blocks(x: Shaped[Array, "*k units"]) -> Shaped[Array, "*k blocks lanes"]:
    """The last axis in rows of 8, of which the last is filled up with zeros."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)]) if (more := -x.shape[-1] % LANES) else x
    return x.reshape(*x.shape[:-1], -1, LANES)


def pack(counts: Shaped[Array, "*k units"]) -> UInt32[Array, "*k blocks"]:
    return joined(jnp.unstack(in_blocks(counts).astype(jnp.uint32), axis=-1))


def unpack(words: UInt32[Array, "*k blocks"], units: int) -> Int[Array, "*k units"]:
    by_lane = (words[..., None] >> _SHIFTS.reshape(*(1,) * words.ndim, -1)) & FULL
    return by_lane.astype(jnp.int32).reshape(*words.shape[:-1], -1)[..., :units]


def lane(words: UInt32[Array, "*k"], number: int) -> UInt32[Array, "*k"]:
    """The count in one lane of each word."""
    return lax.bitwise_and(lax.shift_right_logical(words, _SHIFTS[number]), np.uint32(FULL))


def lane_total(words: UInt32[Array, "*k"]) -> Int[Array, "*k"]:
    """The sum of each word's lanes: the multiplication adds all four bytes into the top one."""
    by_byte = (words & 0x0F0F0F0F) + ((words >> 4) & 0x0F0F0F0F)
    return ((by_byte * 0x01010101) >> 24).astype(jnp.int32)


def total_count(words: UInt32[Array, "*k blocks"]) -> Int[Array, "*k"]:
    """The sum of all the lanes along the last axis. The bytes of 8 words add up before widening."""
    if more := -words.shape[-1] % 8:
        words = jnp.pad(words, [(0, 0)] * (words.ndim - 1) + [(0, more)])
    by_byte = [(x & 0x0F0F0F0F) + ((x >> 4) & 0x0F0F0F0F) for x in jnp.split(words, 8, axis=-1)]
    in_bytes = functools.reduce(lax.add, by_byte)
    in_halves = (in_bytes & 0x00FF00FF) + ((in_bytes >> 8) & 0x00FF00FF)
    sums = ((in_halves & 0xFFFF) + (in_halves >> 16)).astype(jnp.int32)
    return materialised(sums).sum(axis=-1, dtype=jnp.int32)


def crossed(words: UInt32[Array, "groups lanes blocks"]) -> UInt32[Array, "groups lanes blocks"]:
    """Transpose the 64 counts of each 8 words: lane i of word j becomes lane j of word i.

    It turns 8 words that each hold a block of units in one replicate into 8 that each hold one unit
    in 8 replicates, and back.
    """
    shifts = _SHIFTS[None, :, None]

    def word_by_word(words: Array) -> Array:
        return joined((word >> shifts) & FULL for word in jnp.split(words, LANES, axis=1))

    def as_a_sum(words: Array) -> Array:
        """A GPU would first copy out each of the 8 words that `word_by_word` reads."""
        counts = (words[:, :, None] >> shifts[:, None]) & FULL
        return (counts << shifts[..., None]).sum(axis=1, dtype=words.dtype)

    return by_platform(words, cpu=word_by_word, accelerator=as_a_sum)


def joined(by_lane: Iterable[Array]) -> Array:
    """The words whose 8 lanes hold these counts."""
    return functools.reduce(operator.or_, map(lax.shift_left, by_lane, _SHIFTS))
