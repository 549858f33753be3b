"""The stratified bootstrap: from each stratum, as many rows or groups as it has."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmetrics._src.core.sums import invert, segment_sums, take
from jaxmetrics._src.core.units import UnitCounts
from jaxmetrics._src.sampling.base import Population, Sampler, SamplingFrame
from jaxmetrics._src.sampling.bits import replicate_keys
from jaxmetrics._src.sampling.groups import numbered, outer_numbers
from jaxmetrics._src.sampling.rows import draw_one_by_one
from jaxmetrics._src.summaries.ranking import run_bounds, run_starts


@dataclass(frozen=True)
class StratifiedSampler(Sampler):
    """Its frame's details are, for each unit, where its stratum starts and how large that is."""

    units: Sampler  # Its frame must give each row's unit.
    lists_rows: bool = False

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
