"""The weight of positive-negative pairs that scores put in the right and the wrong order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmetrics._src.core.numerics import ratio, working_float
from jaxmetrics._src.core.slices import Segmentation
from jaxmetrics._src.summaries.ranking import Ranking


class Pairs(NamedTuple):
    """A tied pair counts half in each."""

    right: Float[Array, "*slices"]
    wrong: Float[Array, "*slices"]

    @property
    def area(self) -> Float[Array, "*slices"]:
        """Under the ROC curve."""
        return ratio(self.right, self.right + self.wrong)


@jax.custom_jvp
def count_pairs(
    ranking: Ranking, positive: Float[Array, " rows"], weights: Float[Array, " rows"]
) -> Pairs:
    pairs, _ = _pairs_and_slopes(ranking, positive, weights)
    return pairs


@count_pairs.defjvp
def _tangents(
    primals: tuple[Ranking, Array, Array], tangents: tuple[object, object, Array]
) -> tuple[Pairs, Pairs]:
    """The slopes are at hand, so no prefix sum or gather need be transposed."""
    (ranking, _, _), (_, _, of_weights) = primals, tangents
    pairs, slopes = _pairs_and_slopes(*primals)
    return pairs, Pairs(*ranking.segments.linear_total(slopes * of_weights[None]))


def _pairs_and_slopes(ranking: Ranking, positive: Array, weights: Array) -> tuple[Pairs, Array]:
    members, segments = jnp.stack([positive, 1 - positive]), ranking.segments
    own = members * weights[None]
    others_below = jax.vmap(ranking.midranks)(own[::-1])
    # A row's weight makes pairs of one kind with the other class below it, and of the other above.
    others_above = segments.spread(segments.total(own)[::-1]) - others_below
    slopes = members * others_below + (members * others_above)[::-1]
    return Pairs(*segments.total(own * others_below)), slopes


def count_sorted_pairs(
    starts: Bool[Array, " rows"],
    positive: Bool[Array, " rows"],
    negative: Bool[Array, " rows"],
    segments: Segmentation,
) -> Pairs:
    """`count_pairs` with no order, for unweighted rows whose runs of ties end in the positives."""
    # These count the negatives from the very first row. Integers lose nothing when subtracted.
    through = jnp.cumsum(negative, dtype=jnp.int32)
    below = lax.cummax(jnp.where(starts, through - negative.astype(jnp.int32), 0))
    at_start, at_end = (
        segments.spread(segments.at_end(x, reverse=reverse))
        for x, reverse in ((below, True), (through, False))
    )

    def halved(first: Array, second: Array) -> Array:
        return segments.total(jnp.where(positive, first + second, 0).astype(working_float())) / 2

    return Pairs(
        halved(below - at_start, through - at_start), halved(at_end - below, at_end - through)
    )
