"""The weight of positive-negative pairs that scores put in the right and the wrong order."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmetrics._src.numerics import pad_rows, working_float
from jaxmetrics._src.summaries.ranking import Ranking, take

_LANES = 8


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
    """A ranking cut into blocks of consecutive rows, laid out with one lane for each position."""

    positive: Float[Array, "lanes blocks"]
    starts: Bool[Array, "lanes blocks"]  # The row begins a run of ties.
    run_block: Int[Array, " blocks"]  # Where the run that the previous block ends in began.

    @classmethod
    def of(cls, ranking: Ranking, positive: Float[Array, " rows"]) -> "Blocks":
        starts = ranking.first == jnp.arange(len(positive), dtype=jnp.int32)
        run_block = jnp.roll(_lanes(ranking.first)[-1] // _LANES, 1)
        return cls(_lanes(positive), _lanes(starts), run_block)


def count_pairs_in_blocks(blocks: Blocks, weights: Float[Array, " rows"]) -> Pairs:
    """`count_pairs` with its prefix sums and gathers over blocks instead of rows.

    The walk inside each block is unrolled, so it compiles to one vectorised pass.
    """
    lanes = _lanes(weights)
    positives = [lanes[i] * blocks.positive[i] for i in range(_LANES)]
    negatives = [lanes[i] - positives[i] for i in range(_LANES)]
    right = wrong = jnp.zeros_like(lanes[0])
    for positive, negative, (negatives_before, negatives_below), (before, below) in zip(
        positives, negatives, _walk(blocks, negatives), _walk(blocks, positives), strict=True
    ):
        tied = positive * (negatives_before - negatives_below) + negative * (before - below)
        right += positive * negatives_below + tied / 2
        wrong += negative * below + tied / 2
    return Pairs(right.sum(), wrong.sum())


def _walk(blocks: Blocks, weights: list[Array]) -> list[tuple[Array, Array]]:
    """For each lane, the weight before the row, and the weight before its run of ties."""

    def from_totals(before: Array, below: Array) -> tuple[list[tuple[Array, Array]], Array]:
        steps = []
        for lane, weight in enumerate(weights):
            below = jnp.where(blocks.starts[lane], before, below)
            steps.append((before, below))
            before = before + weight
        return steps, before

    zeros = jnp.zeros_like(weights[0])
    inside, totals = from_totals(zeros, zeros)
    before = jnp.concatenate([zeros[:1], jnp.cumsum(totals)[:-1]])
    return from_totals(before, take(before + inside[-1][1], blocks.run_block))[0]


def _lanes(x: Array) -> Array:
    return pad_rows(x, _LANES).reshape(-1, _LANES).T
