"""From ratings to a leaderboard, with an interval for each rating and a test of each gap.

The intervals are Student's, from the covariance of the replicates. Counting replicates would give
no p-value below 2 / n_resamples, and so no finding after Holm's correction for thousands of pairs.
The degrees of freedom follow from how many units each model has, and how many link two of them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.programs import to_device
from jaxmetrics._src.core.types import Key
from jaxmetrics._src.intervals.expanded import LEAST_DF
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import adjusted, pair_rows, pairs_of
from jaxmetrics._src.leaderboards.bradley_terry import (
    ByPair,
    Ratings,
    Votes,
    fit_ratings,
    inverse_laplacian,
    resistances_of,
)
from jaxmetrics._src.results.benchmark import Leaderboard
from jaxmetrics._src.results.entries import FEW_UNITS
from jaxmetrics._src.results.types import (
    Difference,
    Differences,
    Interval,
    Intervals,
    PendingPairs,
    Scores,
)


def rate(
    key: Key,
    votes: Votes,
    models: Sequence[Hashable],
    metric: str,
    rule: IntervalRule,
    *,
    n_resamples: int,
    anchor: int | None = None,
    baseline: Hashable | None = None,
    **schedule: Any,
) -> Leaderboard:
    """The models' ratings, named `metric`. `schedule` holds the options of `Resamples.map`."""
    votes, pairs = votes.normalised(), pairs_of(models, baseline, "models")
    ratings = fit_ratings(key, votes, models, anchor, n_resamples, schedule)
    rows = pair_rows({model: i for i, model in enumerate(models)}, pairs)
    assert rows is not None
    sizes = _sizes_of_scores_and_gaps(votes, ratings.n_units, rows, anchor)
    scores, differences = _student_intervals(ratings, sizes, models, pairs, rows, metric, rule)
    return Leaderboard(
        scores, differences, rule.correction, _directions=((metric, True),), _notes=ratings.notes
    )


class _SampleSizes(NamedTuple):
    """How much data each model's rating rests on, as `Sizes` and `Expanded` count them."""

    n_units: Int[np.ndarray, " models"]  # Those that it has votes in.
    effective: Float[np.ndarray, " models"]  # Kish's count, by the weight of its votes in each.
    df: Float[np.ndarray, " models"]

    def least_of(self, first: np.ndarray, second: np.ndarray) -> "_SampleSizes":
        return _SampleSizes(*(np.minimum(x[first], x[second]) for x in self))

    def through(self, links: Float[np.ndarray, " models"]) -> "_SampleSizes":
        """If the variance comes from only so many units."""
        links = np.maximum(links, 2)
        return self._replace(
            effective=np.minimum(self.effective, links), df=np.minimum(self.df, links - 1)
        )


def _sample_sizes(votes: Votes, n_models: int) -> _SampleSizes:
    from scipy.sparse import csr_array

    places = np.concatenate([votes.first, votes.second]), np.tile(votes.unit, 2)
    by_unit = csr_array((np.tile(votes.weight, 2), places), (n_models, votes.n_units))
    starts, n_units = by_unit.indptr[:-1], np.diff(by_unit.indptr)
    shares = by_unit.data / np.repeat(np.add.reduceat(by_unit.data, starts), n_units)
    squares, cubes = (np.add.reduceat(shares**2 * x, starts) for x in (1, shares))
    effective, carrying = np.maximum(1 / squares, 2), squares**3 / cubes**2
    df = np.minimum(effective - 1, np.maximum(carrying, LEAST_DF))
    return _SampleSizes(n_units, effective, np.maximum(df, np.clip(n_units - 1, 1, 2)))


def _sizes_of_scores_and_gaps(
    votes: Votes, n_units: ByPair, pairs: Int[np.ndarray, "pairs 2"], anchor: int | None
) -> tuple[_SampleSizes, _SampleSizes]:
    """A gap has the sizes of the rarer of its two models, unless fewer units link the two.

    A rating is its gap to the anchor, or else to the mean.
    """
    sizes, everyone = _sample_sizes(votes, len(n_units)), np.arange(len(n_units))
    between, to_the_mean = _linking_units(n_units)

    def of_gaps(first: np.ndarray, second: np.ndarray) -> _SampleSizes:
        links = between[first, second]
        gaps = sizes.least_of(first, second).through(links)
        return gaps._replace(n_units=np.where(links < 1.5, 1, gaps.n_units))

    if anchor is None:
        return sizes.through(to_the_mean), of_gaps(*pairs.T)
    return of_gaps(everyone, np.full_like(everyone, anchor)), of_gaps(*pairs.T)


def _linking_units(n_units: ByPair) -> tuple[ByPair, Float[np.ndarray, " models"]]:
    """How many units carry the variance of each gap between two models, and of each to the mean.

    Two pools of models may each have many votes, and be joined by one voter alone. Take each unit
    in which a pair met for a wire, and pass a current of 1 between two models. A wire that carries
    the current c then brings c² of their gap's variance, so Kish's count is sum(c²)² / sum(c⁴),
    where sum(c²) is the resistance between the two. A wire carries no more than the resistance
    between its own ends, so those of pairs that are well linked are left out of sum(c⁴).
    """
    inverse = inverse_laplacian(n_units)
    resistances = resistances_of(inverse)
    first, second = np.nonzero((np.triu(n_units) > 0) & (resistances > 1 / FEW_UNITS))
    # By wire and model: the current if it enters at that model, and leaves evenly through them all.
    c, wires = inverse[first] - inverse[second], n_units[first, second, None]
    to_the_mean, mixed = (wires * c**4).sum(axis=0), (wires * c**3).T @ c
    # Between two models the current is the difference of theirs, whose fourth power is expanded.
    between = to_the_mean[:, None] + to_the_mean - 4 * (mixed + mixed.T)
    between += 6 * (wires * c**2).T @ c**2
    with np.errstate(all="ignore"):
        is_linked = (between > 0) & (resistances > 0)
        counts = np.where(is_linked, resistances**2 / between, np.inf)
        return counts, np.diag(inverse) ** 2 / to_the_mean


def _student_intervals(
    ratings: Ratings,
    sizes: tuple[_SampleSizes, _SampleSizes],
    models: Sequence[Hashable],
    pairs: Sequence[tuple[Hashable, Hashable]],
    rows: Int[np.ndarray, "pairs 2"],
    metric: str,
    rule: IntervalRule,
) -> tuple[Scores, Differences]:
    """Of the ratings, and of the pairs' gaps. `rows` has the numbers of the pairs' models."""
    from scipy.special import stdtr

    (estimate, replicates, covariance, *_), (score_sizes, gap_sizes) = ratings, sizes
    variances, n_undefined = np.diag(covariance), np.isnan(replicates[:, 0]).sum()
    scores = _student_interval(estimate, variances, score_sizes, n_undefined, rule)
    scores = _in_working_precision(scores)

    first, second = rows.T
    gaps = estimate[first] - estimate[second]
    gap_variances = variances[first] + variances[second] - 2 * covariance[first, second]
    untested = _student_interval(gaps, gap_variances, gap_sizes, n_undefined, rule)
    t, df = gaps / untested.std_error, gap_sizes.df
    p = 2 * stdtr(df, -abs(t)) if len(rule.sides) == 2 else stdtr(df, rule.sides[0] * t)
    tested = Difference(**vars(untested), p_value=p[:, None], p_adjusted=p[:, None])
    differences = _in_working_precision(adjusted(rule, tested))

    def entry(table: Interval, row: int, of_row: np.ndarray) -> Intervals:
        one = jax.tree.map(lambda x: x[row].reshape(()), table)
        return Intervals({metric: replace(one, replicates=of_row.astype(working_float()))})

    def of_pair(row: int) -> Intervals:
        return entry(differences, row, replicates[:, first[row]] - replicates[:, second[row]])

    by_model = to_device([entry(scores, i, x) for i, x in enumerate(replicates.T)], None)
    named: dict[Any, Intervals] = dict(zip(models, by_model, strict=True))
    return Scores(named), Differences(PendingPairs(pairs, of_pair, None))


def _student_interval(
    estimate: np.ndarray,
    variance: np.ndarray,
    sizes: _SampleSizes,
    n_undefined: int,
    rule: IntervalRule,
) -> Interval:
    """With an entry for each estimate, and no replicates."""
    from scipy.special import stdtrit

    # One unit cannot show how units vary, and n of them show (n - 1) / n of the variance.
    unbiased = variance * sizes.effective / (sizes.effective - 1)
    error = np.sqrt(np.where(sizes.n_units > 1, unbiased, np.nan))
    reach = error * stdtrit(sizes.df, 1 - (1 - rule.level) / len(rule.sides))
    open_end = np.where(np.isnan(reach), np.nan, np.inf)
    fields: dict[str, Any] = {
        "estimate": estimate,
        "low": estimate - (reach if -1 in rule.sides else open_end),
        "high": estimate + (reach if 1 in rule.sides else open_end),
        "std_error": error,
        "replicates": None,
        "n_undefined": np.full(len(estimate), n_undefined),
        "degenerate": np.zeros(len(estimate), bool),
        "method": "student",
        "confidence_level": rule.level,
        "n_units": sizes.n_units,
        "unit": rule.unit,
        "alternative": rule.alternative,
    }
    return Interval(**fields)


def _in_working_precision(interval: Interval) -> Interval:
    return jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), interval)
