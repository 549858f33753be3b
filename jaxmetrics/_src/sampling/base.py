"""The protocol of a way of resampling."""

import abc
from typing import ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jaxmetrics._src.core.units import UnitCounts

# Each input of each model with its number of levels, if they all take few values.
Codes: TypeAlias = tuple[tuple[int, Int[Array, " rows"]], ...]


class Population(NamedTuple):
    """What a sampler may need to know of the rows."""

    mask: Bool[Array, " rows"]
    ids: dict[str, PyTree]  # The `SortKeys` of strata and groups, or an accumulator's tickets.
    codes: Codes = ()


class SamplingFrame(NamedTuple):
    """The units that can be drawn."""

    n_units: Int[Array, ""]  # How many exist. They come before any that do not.
    of_row: Int[Array, " rows"] | None = None  # None if each row is a unit of its own.
    order: Int[Array, " kept"] | None = None  # The rows to use, in place of all as they came.
    sound: Bool[Array, ""] | bool = True
    details: PyTree = None  # Whatever else the sampler needs for a draw.


class Sampler(abc.ABC):
    """Draws counts of units. Subclasses are frozen dataclasses, since they key the programs."""

    packs_counts: ClassVar[bool] = True  # Every count fits in 4 bits.

    @abc.abstractmethod
    def frame(self, population: Population) -> SamplingFrame:
        """Do what need not be repeated for each replicate."""

    @abc.abstractmethod
    def draw(
        self, frame: SamplingFrame, key: UInt32[Array, " 2"], numbers: Int[Array, " replicates"]
    ) -> UnitCounts:
        """The resamples with these numbers, each of which depends on no other."""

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
        """What a table calls the parts of the data that are independent."""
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
