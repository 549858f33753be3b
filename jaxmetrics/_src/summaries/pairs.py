"""The weight of positive-negative pairs that scores put in the right and the wrong order."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from jaxmetrics._src.core.indexing import take
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.summaries.lanes import add_up
from jaxmetrics._src.summaries.ranking import Ranking
from jaxmetrics._src.summaries.runs import Runs, Weights, grand_total, selection


class Pairs(NamedTuple):
    """A tied pair counts half in each."""

    right: Float[Array, "*replicates"]
    wrong: Float[Array, "*replicates"]


@jax.custom_jvp
def count_pairs(
    ranking: Ranking, positive: Float[Array, " rows"], weights: Float[Array, " rows"]
) -> Pairs:
    return _pairs_and_slopes(ranking, positive, weights)[0]


@count_pairs.defjvp
def _tangents(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Pairs, Pairs]:
    """The slopes are at hand, so no prefix sum or gather need be transposed."""
    pairs, slopes = _pairs_and_slopes(*primals)
    return pairs, Pairs(*(slopes * tangents[-1][None]).sum(axis=1))


def _pairs_and_slopes(ranking: Ranking, positive: Array, weights: Array) -> tuple[Pairs, Array]:
    members = jnp.stack([positive, 1 - positive])
    own = members * weights[None]
    others_below = jax.vmap(ranking.midranks)(own[::-1])
    # A row's weight makes pairs of one kind with the other class below it, and of the other above.
    others_above = total(own)[::-1, None] - others_below
    slopes = members * others_below + (members * others_above)[::-1]
    return Pairs(*total(own * others_below)), slopes


def count_sorted_pairs(
    starts: Bool[Array, " rows"], positive: Bool[Array, " rows"], negative: Bool[Array, " rows"]
) -> Pairs:
    """`count_pairs` with no gather, for unweighted rows whose runs of ties end in the positives."""
    through = jnp.cumsum(negative, dtype=jnp.int32)
    below = lax.cummax(jnp.where(starts, through - negative.astype(jnp.int32), 0))

    def halved(first: Array, second: Array) -> Array:
        return total(jnp.where(positive, first + second, 0).astype(working_float())) / 2

    return Pairs(halved(below, through), halved(through[-1] - below, through[-1] - through))


class Blocks(NamedTuple):
    """A ranking in blocks, for counting the pairs with one class above the other.

    That upper class is the lowest row's, so that a ranking with no error either way counts 0.
    """

    runs: Runs
    upper_is_positive: Bool[Array, ""]
    upper: UInt32[Array, " blocks"]

    @classmethod
    def of(
        cls, ranking: Ranking, positive: Float[Array, " rows"], weights: Float[Array, " rows"]
    ) -> "Blocks":
        lowest = take(positive, jnp.argmax(ranking.arrange(weights) > 0))
        return cls(Runs.of(ranking), lowest > 0, selection(positive == lowest))


def count_pairs_in_blocks(
    blocks: Blocks, weights: Weights
) -> tuple[Pairs, Float[Array, " replicates"]]:
    """`count_pairs` in each replicate, and the positives' weight."""
    upper, lower = weights.only(blocks.upper), blocks.runs.sweep(weights.only(~blocks.upper))
    twice_below = map(lax.add, lower.before_ties(), lower.after_ties())
    above = grand_total(add_up(map(lax.mul, upper.by_lane(), twice_below))) / 2
    of_upper, of_lower = grand_total(upper.by_block()), lower.total
    rest = jnp.maximum(of_upper * of_lower - above, 0)
    right, wrong, positives = (
        jnp.where(blocks.upper_is_positive, first, second)
        for first, second in ((above, rest), (rest, above), (of_upper, of_lower))
    )
    return Pairs(right, wrong), positives
