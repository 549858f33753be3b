"""The cluster bootstrap: G draws from the G groups, each with all its rows."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmetrics._src.core.sums import ranks_among, take
from jaxmetrics._src.core.units import UnitCounts
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.sampling.base import Population, Sampler, SamplingFrame
from jaxmetrics._src.sampling.bits import replicate_keys
from jaxmetrics._src.sampling.rows import draw_units
from jaxmetrics._src.summaries.ranking import Ranking


@dataclass(frozen=True)
class GroupSampler(Sampler):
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
    found = jnp.full(size, len(mask), jnp.int32).at[inner].min(jnp.where(mask, outer, len(mask)))
    return found, jnp.all(~mask | (take(found, inner) == outer))


def straying_rows(inner: np.ndarray, outer: np.ndarray, mask: np.ndarray) -> tuple[int, int] | None:
    """On the host, two unmasked rows with the same inner code and different outer ones, if any."""
    rows = np.flatnonzero(mask)
    inner, outer = inner[rows], outer[rows]
    first = np.zeros(inner.max(initial=0) + 1, np.intp)
    first[inner[::-1]] = np.arange(len(rows))[::-1]
    strays = np.flatnonzero(outer != outer[first[inner]])
    return (rows[first[inner[strays[0]]]], rows[strays[0]]) if len(strays) else None
