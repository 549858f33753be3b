"""Metrics of lists: the candidates that are ranked for a query, or the attempts at a problem."""

from collections.abc import Callable
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.limits import MAX_ROWS, check_count
from jaxmetrics._src.core.numerics import ratio, working_float
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.types import AnyArray, Data
from jaxmetrics._src.engine.builtin import metric
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.engine.traits import SHARE
from jaxmetrics._src.inputs.columns import is_floating
from jaxmetrics._src.inputs.options import RowOptions
from jaxmetrics._src.inputs.readers import Checks, InputSpec
from jaxmetrics._src.inputs.scopes import Observed
from jaxmetrics._src.inputs.scores import row_keys
from jaxmetrics._src.summaries.lists import (
    FloatKeys,
    ScoreKeys,
    best_grades,
    first_relevant_rank,
    leading_grades,
)
from jaxmetrics._src.summaries.means import ListMeans, first_mean, mean_if_all_defined, with_ones


@metric
def ndcg(
    relevance: Data, scores: Data, *, k: int | None = None, **options: Unpack[RowOptions]
) -> Recipe:
    """The normalised discounted cumulative gain of the first `k` candidates, or of all.

    Both arguments are `(queries, candidates)`, and the result is the mean over the queries. The
    gain is the relevance itself, as in trec_eval and scikit-learn. A `mask` of the same shape pads
    the lists. A query with nothing relevant scores 0. Among equal scores the less relevant
    candidate comes first, so a tie never helps. A score of `-inf` marks a candidate that was not
    retrieved: it counts among the relevant, and is never found, whatever `k` is.

    >>> print(f"{jm.ndcg([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]], k=2):.3f}")
    0.696
    """
    return _over_queries(_ndcg, relevance, scores, MAX_ROWS if k is None else k)


def _ndcg(present: Array, grades: Array, keys: ScoreKeys, k: int) -> Float[Array, " queries"]:
    k = min(k, grades.shape[1])
    discounts = (1 / np.log2(np.arange(k) + 2)).astype(grades.dtype)[None]
    ideal = best_grades(grades, k)
    found = leading_grades(present, grades, keys, k)
    return jnp.minimum(ratio(total(found * discounts), total(ideal * discounts), 0), 1)


@metric
def mrr(
    relevance: Data, scores: Data, *, k: int | None = None, **options: Unpack[RowOptions]
) -> Recipe:
    """The mean reciprocal rank of the first relevant candidate, which counts 0 past rank `k`.

    A candidate is relevant if its relevance is above 0, and is never found if its score is `-inf`.
    Lists and ties are treated as by `ndcg`.

    >>> print(jm.mrr([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]]))
    0.75
    """
    return _over_queries(_reciprocal_rank, relevance, scores, MAX_ROWS if k is None else k)


def _reciprocal_rank(present: Array, grades: Array, keys: ScoreKeys, k: int) -> Array:
    rank, retrieved = first_relevant_rank(present, grades > 0, keys)
    found = retrieved & (grades > 0).any(axis=1) & (rank <= k)
    return jnp.where(found, 1 / rank.astype(grades.dtype), 0)


@metric
def precision_at_k(
    relevance: Data, scores: Data, *, k: int, **options: Unpack[RowOptions]
) -> Recipe:
    """The relevant candidates among the first `k`, over `k` even if the list is shorter.

    A candidate is relevant if its relevance is above 0, and is never found if its score is `-inf`.
    Lists and ties are treated as by `ndcg`.

    >>> print(jm.precision_at_k([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]], k=2))
    0.5
    """
    return _over_queries(_precision, relevance, scores, k)


def _precision(present: Array, grades: Array, keys: ScoreKeys, k: int) -> Array:
    return total(_hits(present, grades, keys, k)) / k


@metric
def recall_at_k(relevance: Data, scores: Data, *, k: int, **options: Unpack[RowOptions]) -> Recipe:
    """The share of a query's relevant candidates that are among the first `k`.

    A candidate is relevant if its relevance is above 0, and is never found if its score is `-inf`.
    Lists and ties are treated as by `ndcg`.

    >>> print(jm.recall_at_k([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]], k=2))
    0.75
    """
    return _over_queries(_recall, relevance, scores, k)


def _recall(present: Array, grades: Array, keys: ScoreKeys, k: int) -> Array:
    return _per_relevant(_hits(present, grades, keys, k), grades)


@metric
def average_precision_at_k(
    relevance: Data, scores: Data, *, k: int, **options: Unpack[RowOptions]
) -> Recipe:
    """The mean, over all of a query's relevant candidates, of the precision at each one's rank.

    One past rank `k`, or with a score of `-inf`, counts 0, as in trec_eval's `map_cut`. So a query
    with more than `k` relevant candidates cannot reach 1. Lists and ties are treated as by `ndcg`.

    >>> relevance, scores = [[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]]
    >>> print(jm.average_precision_at_k(relevance, scores, k=2))
    0.5
    """
    return _over_queries(_average_precision, relevance, scores, k)


def _average_precision(present: Array, grades: Array, keys: ScoreKeys, k: int) -> Array:
    hits = _hits(present, grades, keys, k)
    ranks = 1 + lax.broadcasted_iota(hits.dtype, hits.shape, 1)
    return _per_relevant(hits * jnp.cumsum(hits, axis=1) / ranks, grades)


def _hits(present: Array, grades: Array, keys: ScoreKeys, k: int) -> Float[Array, "queries k"]:
    return (leading_grades(present, grades, keys, min(k, grades.shape[1])) > 0).astype(grades.dtype)


def _per_relevant(credit: Array, grades: Array) -> Float[Array, " queries"]:
    return ratio(total(credit), (grades > 0).sum(axis=1).astype(credit.dtype), 0)


def _over_queries(
    of_queries: Callable[..., Array], relevance: Observed, scores: Observed, k: int | None
) -> Recipe:
    _check_lists(relevance, "(queries, candidates)")
    features = bind(_features, of_queries=of_queries, k=check_count("k", k, most=MAX_ROWS))
    reads = InputSpec(relevance, bind(_grades)), InputSpec(scores, bind(_score_keys))
    return Recipe(bind(first_mean), ListMeans(features).of(*reads), traits=SHARE)


def _features(
    present: Array, grades: Array, keys: ScoreKeys, *, of_queries: Callable[..., Array], k: int
) -> Float[Array, "queries 2"]:
    return with_ones(of_queries(present, jnp.where(present, grades, 0), keys, k))


def _score_keys(x: AnyArray, checks: Checks) -> ScoreKeys:
    keys = row_keys(x, checks)
    return FloatKeys(keys.words) if is_floating(x) else keys


def _grades(x: AnyArray, checks: Checks) -> AnyArray:
    checks.refuse_text(x)
    grades = x.astype(working_float(), copy=False)
    cure = "Relevance is 0 or more. Leave padding out with a mask of the same shape."
    checks.reject(grades < 0, "a negative relevance", cure)
    largest = float(np.finfo(grades.dtype).max) / x.shape[1]
    checks.reject(grades > largest, "a relevance too large to add up", "Rescale it.")
    return grades


def _check_lists(x: Observed, axes: str) -> None:
    if x.ndim != 2:
        raise ValueError(
            f"{x.name} has shape {x.values.shape}, but must be {axes}. For one list add a first "
            "axis, and pad lists of unequal length under a mask of the same shape."
        )


@metric
def pass_at_k(passed: Data, *, k: int, **options: Unpack[RowOptions]) -> Recipe:
    """The chance that at least one of `k` samples solves a problem, averaged over the problems.

    `passed` is `(problems, samples)`, and all its samples are used, by the unbiased estimator of
    Chen et al. 2021. A `mask` of the same shape pads them. It is NaN if that leaves a problem some
    samples, but fewer than `k`.

    >>> print(f"{jm.pass_at_k([[1, 0, 0, 0], [1, 1, 1, 0]], k=2):.3f}")
    0.750
    """
    _check_lists(passed, "(problems, samples)")
    k = check_count(f"k, with {passed.shape[1]} samples of a problem,", k, most=passed.shape[1])
    chances = ListMeans(bind(_chance_to_pass, k=k)).of(InputSpec(passed, bind(_outcomes)))
    return Recipe(bind(mean_if_all_defined), chances, traits=SHARE)


def _outcomes(x: AnyArray, checks: Checks) -> AnyArray:
    x = checks.numbers(x)
    checks.reject((x != 0) & (x != 1), "a value other than 0 or 1", "Say whether each passed.")
    return x == 1


def _chance_to_pass(present: Array, passed: Array, *, k: int) -> Float[Array, "problems 3"]:
    """1 less the chance that each of `k` draws without replacement fails."""
    n, right = (
        x.sum(axis=1, keepdims=True).astype(working_float()) for x in (present, present & passed)
    )
    left = n - jnp.arange(k, dtype=n.dtype)[None]
    fails = jnp.where(left > right, jnp.log1p(-ratio(right, left)), -jnp.inf)
    return with_ones(-jnp.expm1(total(fails)), n[:, 0] < k)
