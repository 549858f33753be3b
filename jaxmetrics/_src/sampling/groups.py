"""The cluster bootstrap: G draws from the G groups, each with all its rows."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmetrics._src.core.indexing import ranks_among, take
from jaxmetrics._src.core.units import Resamples
from jaxmetrics._src.inputs.keys import SortKeys
from jaxmetrics._src.sampling.base import Frame, Population, Sampler
from jaxmetrics._src.sampling.bits import replicate_keys
from jaxmetrics._src.sampling.rows import draw_units
from jaxmetrics._src.summaries.ranking import Ranking


@dataclass(frozen=True)
class GroupSampler(Sampler):
    room: int  # No fewer than the groups.

    @property
    def size(self) -> int:
        return self.room

    @property
    def unit(self) -> str:
        return "groups"

    def frame(self, population: Population) -> Frame:
        of_row, count = numbered(population.ids["groups"], population.mask)
        return Frame(count, of_row)

    def draw(self, frame: Frame, key: Array, numbers: Array) -> Resamples:
        return draw_units(replicate_keys(key, numbers), frame.n_units, self.size)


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
