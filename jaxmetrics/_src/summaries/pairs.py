"""The weight of positive-negative pairs that scores put in the right and the wrong order."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmetrics._src.core.backends import written_out
from jaxmetrics._src.core.indexing import take, take_weights
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.summaries.lanes import LANES, dot, lanes, staggered
from jaxmetrics._src.summaries.ranking import Ranking


class Pairs(NamedTuple):
    """A tied pair counts half in each."""

    right: Float[Array, ""]
    wrong: Float[Array, ""]


def count_pairs(
    ranking: Ranking, positive: Float[Array, " rows"], weights: Float[Array, " rows"]
) -> Pairs:
    positives, negatives = weights * positive, weights * (1 - positive)
    return Pairs(
        jnp.sum(positives * ranking.midranks(negatives)),
        jnp.sum(negatives * ranking.midranks(positives)),
    )


def count_sorted_pairs(
    starts: Bool[Array, " rows"], positive: Bool[Array, " rows"], negative: Bool[Array, " rows"]
) -> Pairs:
    """`count_pairs` with no gather, for unweighted rows whose runs of ties end in the positives."""
    through = jnp.cumsum(negative, dtype=jnp.int32)
    below = lax.cummax(jnp.where(starts, through - negative.astype(jnp.int32), 0))

    def total(first: Array, second: Array) -> Array:
        return jnp.where(positive, first + second, 0).sum(dtype=working_float()) / 2

    return Pairs(total(below, through), total(through[-1] - below, through[-1] - through))


class Blocks(NamedTuple):
    """A ranking in `staggered` lanes, for counting the pairs with one class above the other.

    That upper class is the lowest row's, so that a ranking with no error either way counts 0. A
    block's head is the rows whose run of ties began in an earlier block, and its tail those whose
    run ends in a later one.
    """

    upper_is_positive: Bool[Array, ""]
    members: Int[Array, "lanes 6 more_blocks"]  # Of each class: all rows, the head and the tail.
    halves: Int[Array, "pairs more_blocks"]  # Twice what each pair within a block counts.
    edges: Int[Array, "2 blocks"]  # Where the head's run began, and where the tail's ends.

    @classmethod
    def of(
        cls, ranking: Ranking, positive: Float[Array, " rows"], weights: Float[Array, " rows"]
    ) -> "Blocks":
        lowest = take(positive, jnp.argmax(weights > 0))
        upper, first, last = map(lanes, (positive == lowest, ranking.first, ranking.last))
        begins, ends = first // LANES, last // LANES
        block = lax.broadcasted_iota(first.dtype, first.shape, 1)
        parts = True, begins < block, ends > block
        members = jnp.stack([side & part for side in (upper, ~upper) for part in parts], axis=1)
        later, earlier = np.tril_indices(LANES, -1)
        halves = jnp.where(first[later] == first[earlier], 1, jnp.where(upper[later], 2, 0))
        halves = jnp.where(upper[later] != upper[earlier], halves, 0)
        members, halves = (staggered(x.astype(jnp.int8)) for x in (members, halves))
        return cls(lowest > 0, members, halves, jnp.stack([begins[0], ends[-1]]))


def count_pairs_in_blocks(
    blocks: Blocks, weights: Float[Array, "lanes blocks"]
) -> tuple[Pairs, Float[Array, ""]]:
    """`count_pairs` with its prefix sum and gathers over blocks, and the positives' weight."""
    by_lane, halves = jnp.unstack(weights), iter(blocks.halves.astype(weights.dtype))
    inside = dot(by_lane[1:], (dot(by_lane[:later], halves) for later in range(1, LANES)))
    inside, totals = written_out((inside, dot(by_lane, blocks.members.astype(weights.dtype))))
    upper, upper_head, upper_tail, lower, lower_head, lower_tail = totals

    through = jnp.cumsum(lower)
    before = through - lower
    below_head = take_weights(through - lower_tail, blocks.edges[0])
    through_tail = take_weights(before + lower_head, blocks.edges[1])
    # A tie with an earlier block counts half and not whole, and one with a later block half too.
    tied = upper_head * (below_head - before) + upper_tail * (through_tail - through)
    above = written_out(upper * before + (inside + tied) / 2).sum()

    rest = jnp.maximum(upper.sum() * through[-1] - above, 0)
    right, wrong, positives = (
        jnp.where(blocks.upper_is_positive, first, second)
        for first, second in ((above, rest), (rest, above), (upper.sum(), through[-1]))
    )
    return Pairs(right, wrong), positives
