"""True and false positives and negatives of every class."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.types import bind
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.inputs.classification import ClassificationProblem
from jaxmetrics._src.summaries.base import Kernel, Summary
from jaxmetrics._src.summaries.sums import Entries, FeatureSums, Histogram, Indicators, Terms

_SMALL_MATRIX = 2**16


class Counts(NamedTuple):
    """Weights of the four outcomes, for each class against the rest or for each label.

    A binary problem has two entries, of which the second is the positive class's.
    """

    tp: Float[Array, "*classes"]
    fp: Float[Array, "*classes"]
    fn: Float[Array, "*classes"]
    tn: Float[Array, "*classes"]

    @classmethod
    def of(cls, totals: Array, kind: str) -> "Counts":
        """Read the statistics of `outcomes(problem)`."""
        if kind == "multiclass":
            tp, fn, fp = totals[0], totals[1], totals[2]
            # Subtracting from the smaller total keeps tn exactly 0 if either side is constant.
            untrue, undecided = _sum_of_others(tp + fn), _sum_of_others(tp + fp)
            tn = jnp.where(untrue < undecided, untrue - fp, undecided - fn)
            return cls(tp, fp, fn, jnp.where(tn < 0, 0, tn))
        if kind == "binary":  # The negative class is the positive one with the roles exchanged.
            totals = jnp.stack([totals[::-1, ::-1], totals])
        return cls(totals[..., 1, 1], totals[..., 0, 1], totals[..., 1, 0], totals[..., 0, 0])

    @property
    def support(self) -> Float[Array, "*classes"]:
        return self.tp + self.fn


@dataclass(frozen=True)
class _Outcomes(Histogram):
    """Of a multiclass problem: rows of tp, fn, fp and tp again, with a column for each class.

    Every observation makes two entries, one for its true class and one for the decided one. The
    last row only takes the second entry of an observation that is right.
    """

    def unweighted(self, weights: Array, slices: Slicing, /, *inputs: PyTree) -> Array:
        """A matrix takes one entry for each row and not two, which pays while it stays small."""
        size = self.shape[1]
        if slices.shape or size**2 > min(len(weights), _SMALL_MATRIX):
            return super().unweighted(weights, slices, *inputs)
        whole = Histogram(bind(_matrix_entries, size=size), (size, size))
        table = whole.unweighted(weights, slices, *inputs)
        right, wrong = jnp.diagonal(table), jnp.where(jnp.eye(size, dtype=bool), 0, table)
        return jnp.stack([right, wrong.sum(axis=1), wrong.sum(axis=0), right])


@dataclass(frozen=True)
class _TwoByTwo(FeatureSums):
    """The matrix [[tn, fp], [fn, tp]] of a binary problem, or of each label."""

    def for_replicates(self, prepared: Terms, units: Units) -> Kernel:
        packed = Indicators.if_possible(units, prepared.slices, prepared.features)
        return packed or super().for_replicates(prepared, units)


def outcomes(problem: ClassificationProblem) -> Summary:
    """The summary of truth and decisions behind `Counts`. It holds 4 numbers for each class."""
    if problem.kind == "multiclass":
        return _Outcomes(bind(_outcome_entries, size=problem.size), (4, problem.size))
    return _TwoByTwo(two_by_two)


def matrix(problem: ClassificationProblem) -> Summary:
    """The summary whose statistics are the confusion matrix."""
    if problem.kind == "multiclass":
        return Histogram(bind(_matrix_entries, size=problem.size), (problem.size, problem.size))
    return outcomes(problem)


def two_by_two(truth: Int[Array, "*n"], decision: Int[Array, "*n"]) -> Int[Array, "*n 2 2"]:
    rows, columns = (jnp.stack([1 - x, x], axis=-1) for x in (truth, decision))
    return rows[..., :, None] * columns[..., None, :]


def _outcome_entries(truth: Array, decision: Array, *, size: int) -> Entries:
    # A right row is a hit of its class. A wrong one is a miss of it, and a false alarm of another.
    right = truth == decision
    of_truth = jnp.where(right, 0, size) + truth
    of_decision = jnp.where(right, 3 * size, 2 * size) + decision
    return Entries(jnp.stack([of_truth, of_decision], axis=1))


def _matrix_entries(truth: Array, decision: Array, *, size: int) -> Entries:
    return Entries((truth * size + decision)[:, None])


def _sum_of_others(x: Float[Array, " classes"]) -> Float[Array, " classes"]:
    """`x.sum() - x`, without the cancellation in the one class that can dominate the sum."""
    largest = jnp.arange(len(x)) == jnp.argmax(x)
    return jnp.where(largest, jnp.where(largest, 0, x).sum(), x.sum() - x)
