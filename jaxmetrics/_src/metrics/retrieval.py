"""Metrics of lists: the candidates that are ranked for a query, or the attempts at a problem."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmetrics._src.core.limits import MAX_ROWS, check_choice, check_count
from jaxmetrics._src.core.numerics import namespace, ratio, working_float
from jaxmetrics._src.core.slices import Slicing
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.types import AnyArray, bind
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.recipes import PROPORTION, SHARE, Recipe, Traits
from jaxmetrics._src.inputs.arguments import Argument, RowOptions
from jaxmetrics._src.inputs.columns import is_floating
from jaxmetrics._src.inputs.readers import Checks
from jaxmetrics._src.inputs.scores import row_keys
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.lists import (
    FlatLists,
    FloatKeys,
    Head,
    Lists,
    PaddedLists,
    ScoreKeys,
    UnitLists,
)
from jaxmetrics._src.summaries.means import ListMeans, first_mean, mean_if_all_defined, with_ones

_MOST_SAMPLES = 2**16


@metric
def ndcg(
    relevance: Argument,
    scores: Argument,
    *,
    k: int | None = None,
    gain: Literal["linear", "exponential"] = "linear",
    ties: Literal["worst", "average"] = "worst",
    **options: Unpack[RowOptions],
) -> Recipe:
    """The normalised discounted cumulative gain of the first `k` candidates, or of all.

    Both arguments are `(queries, candidates)`, and the result is the mean over the queries. A
    `mask` of the same shape pads the lists. For one row a candidate, use `mean_over`. A query with
    nothing relevant scores 0. A score of `-inf` marks a candidate that was not retrieved: it counts
    among the relevant, and is never found.

    The gain is the relevance itself, as in trec_eval and scikit-learn, or with
    `gain="exponential"` it is `2 ** relevance - 1`. A negative relevance counts as 0, as in
    trec_eval. Among equal scores the less relevant candidate comes first, so a tie never helps.
    With `ties="average"` they share their gains, as in scikit-learn.

    >>> print(f"{jm.ndcg([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]], k=2):.3f}")
    0.696
    """
    check_choice("gain", gain, ("linear", "exponential"))
    check_choice("ties", ties, ("worst", "average"))
    of_lists = bind(_ndcg, averages_ties=ties == "average")
    k = MAX_ROWS if k is None else k
    return _over_queries(of_lists, relevance, scores, k, exponential=gain == "exponential")


def _ndcg(lists: Lists, k: int, *, averages_ties: bool) -> Array:
    leading = lists.leading_with_ties_averaged(k) if averages_ties else lists.leading(k)
    best = lists.best(k)
    return jnp.minimum(ratio(_discounted_gain(leading), _discounted_gain(best), 0), 1)


def _discounted_gain(head: Head) -> Array:
    return head.total(head.grades * (1 / jnp.log2(head.ranks + 1)))


@metric
def mrr(
    relevance: Argument, scores: Argument, *, k: int | None = None, **options: Unpack[RowOptions]
) -> Recipe:
    """The mean reciprocal rank of the first relevant candidate, which counts 0 past rank `k`.

    A candidate is relevant if its relevance is above 0, and is never found if its score is `-inf`.
    Lists and ties are treated as by `ndcg`.

    >>> print(jm.mrr([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]]))
    0.75
    """
    return _over_queries(_reciprocal_rank, relevance, scores, MAX_ROWS if k is None else k)


def _reciprocal_rank(lists: Lists, k: int) -> Array:
    return ratio(1.0, lists.first_hit(k), 0)


@metric
def hit_rate_at_k(
    relevance: Argument, scores: Argument, *, k: int, **options: Unpack[RowOptions]
) -> Recipe:
    """The share of the queries that have a relevant candidate among the first `k`.

    A candidate is relevant if its relevance is above 0. Lists and ties are treated as by `ndcg`.

    >>> print(jm.hit_rate_at_k([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]], k=1))
    0.5
    """
    return _over_queries(_has_hit, relevance, scores, k, traits=PROPORTION)


def _has_hit(lists: Lists, k: int) -> Array:
    return lists.first_hit(k) > 0


@metric
def precision_at_k(
    relevance: Argument, scores: Argument, *, k: int, **options: Unpack[RowOptions]
) -> Recipe:
    """The relevant candidates among the first `k`, over `k` even if the list is shorter.

    A candidate is relevant if its relevance is above 0, and is never found if its score is `-inf`.
    Lists and ties are treated as by `ndcg`.

    >>> print(jm.precision_at_k([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]], k=2))
    0.5
    """
    return _over_queries(_precision, relevance, scores, k)


def _precision(lists: Lists, k: int) -> Array:
    head = lists.leading(k)
    return head.total(head.hits) / k


@metric
def recall_at_k(
    relevance: Argument, scores: Argument, *, k: int, **options: Unpack[RowOptions]
) -> Recipe:
    """The share of a query's relevant candidates that are among the first `k`.

    A candidate is relevant if its relevance is above 0, and is never found if its score is `-inf`.
    Lists and ties are treated as by `ndcg`.

    >>> print(jm.recall_at_k([[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]], k=2))
    0.75
    """
    return _over_queries(_recall, relevance, scores, k)


def _recall(lists: Lists, k: int) -> Array:
    head = lists.leading(k)
    return ratio(head.total(head.hits), lists.n_relevant, 0)


@metric
def average_precision_at_k(
    relevance: Argument, scores: Argument, *, k: int, **options: Unpack[RowOptions]
) -> Recipe:
    """The mean, over all of a query's relevant candidates, of the precision at each one's rank.

    One past rank `k`, or with a score of `-inf`, counts 0, as in trec_eval's `map_cut`. So a query
    with more than `k` relevant candidates cannot reach 1. Lists and ties are treated as by `ndcg`.

    >>> relevance, scores = [[2, 0, 1], [0, 1, 0]], [[0.9, 0.5, 0.1], [0.8, 0.6, 0.2]]
    >>> print(jm.average_precision_at_k(relevance, scores, k=2))
    0.5
    """
    return _over_queries(_average_precision, relevance, scores, k)


def _average_precision(lists: Lists, k: int) -> Array:
    head = lists.leading(k)
    return ratio(head.total(head.hits * head.hits_so_far / head.ranks), lists.n_relevant, 0)


def _over_queries(
    of_lists: Callable[[Lists, int], Array],
    relevance: Argument,
    scores: Argument,
    k: int | None,
    exponential: bool = False,
    traits: Traits = SHARE,
) -> Recipe:
    options = {"of_lists": of_lists, "k": check_count("k", k, most=MAX_ROWS)}
    summary: Summary
    if _is_flat(relevance, "(queries, candidates)"):
        summary = UnitLists(bind(_of_flat, **options))
    else:
        summary = ListMeans(bind(_of_padded, **options))
    grades = relevance.read(bind(_gains, exponential=exponential))
    keys = scores.read(bind(_score_keys, kept=scores.is_kept_by_unit))
    return Recipe.of(first_mean, summary.of(grades, keys), traits=traits)


def _of_padded(
    present: Array,
    grades: Array,
    keys: ScoreKeys,
    *,
    of_lists: Callable[[Lists, int], Array],
    k: int,
) -> Float[Array, "queries 2"]:
    return with_ones(of_lists(PaddedLists(present, jnp.where(present, grades, 0), keys), k))


def _of_flat(
    slices: Slicing,
    present: Array,
    grades: Array,
    keys: ScoreKeys,
    *,
    of_lists: Callable[[Lists, int], Array],
    k: int,
) -> Float[Array, "*queries 2"]:
    return with_ones(of_lists(FlatLists(present, jnp.where(present, grades, 0), keys, slices), k))


def _score_keys(x: AnyArray, checks: Checks, *, kept: bool) -> ScoreKeys:
    keys = row_keys(x, checks, kept=kept)
    return FloatKeys(keys.words) if is_floating(x) else keys


def _gains(x: AnyArray, checks: Checks, *, exponential: bool) -> AnyArray:
    checks.refuse_text(x)
    gains = x.astype(working_float(), copy=False)
    xp = namespace(x)
    gains = xp.where(gains < 0, 0, gains)  # TREC's files have -1 for unjudged, and -2 for junk.
    if exponential:  # The second form keeps the digits of a relevance near 0.
        gains = xp.where(gains >= 1, xp.power(2, gains) - 1, xp.expm1(gains * math.log(2)))
    largest = float(np.finfo(gains.dtype).max) / x.shape[-1]
    checks.reject(gains > largest, "a relevance too large to add up", "Rescale it.")
    return gains


def _is_flat(x: Argument, axes: str) -> bool:
    """Whether a row is one member of a list, and not a whole list."""
    if x.ndim == 1 and not x.in_named_units:
        raise ValueError(
            f"{x.name} has shape {x.given_shape}, but must be {axes}. For one list add a first "
            "axis, and pad lists of unequal length under a mask of the same shape. If an id says "
            "which list each row is in, use jaxmetrics.mean_over."
        )
    return x.ndim == 1


@metric
def pass_at_k(passed: Argument, *, k: int, **options: Unpack[RowOptions]) -> Recipe:
    """The chance that at least one of `k` samples solves a problem, averaged over the problems.

    `passed` is `(problems, samples)`, and all its samples are used, by the unbiased estimator of
    Chen et al. 2021. A `mask` of the same shape pads them. It is NaN if that leaves a problem some
    samples, but fewer than `k`.

    >>> print(f"{jm.pass_at_k([[1, 0, 0, 0], [1, 1, 1, 0]], k=2):.3f}")
    0.750
    """
    summary: Summary
    if _is_flat(passed, "(problems, samples)"):
        summary = UnitLists(bind(_of_flat_samples, k=check_count("k", k, most=_MOST_SAMPLES)))
    else:
        k = check_count(f"k, with {passed.shape[1]} samples of a problem,", k, most=passed.shape[1])
        summary = ListMeans(bind(_of_padded_samples, k=k))
    # Too few samples are no fault of the problem's, so it is not left out. Nor do they show a 0.
    formula = first_mean if passed.predicts_perfectly else mean_if_all_defined
    traits = replace(SHARE, zero_if_undefined=False)
    return Recipe.of(formula, summary.of(passed.read(_outcomes)), traits=traits)


def _outcomes(x: AnyArray, checks: Checks) -> AnyArray:
    x = checks.numbers(x)
    checks.reject((x != 0) & (x != 1), "a value other than 0 or 1", "Say whether each passed.")
    return x == 1


def _of_padded_samples(present: Array, passed: Array, *, k: int) -> Float[Array, "problems 3"]:
    samples, passes = (x.sum(axis=1).astype(working_float()) for x in (present, present & passed))
    return _chance_to_pass(samples, passes, k)


def _of_flat_samples(slices: Slicing, present: Array, passed: Array, *, k: int) -> Array:
    passed = present & passed
    samples, passes = (slices.totals(x.astype(working_float())) for x in (present, passed))
    return _chance_to_pass(samples, passes, k)


def _chance_to_pass(samples: Array, passes: Array, k: int) -> Float[Array, "*problems 3"]:
    """1 less the chance that each of `k` draws without replacement fails.

    That chance is the product over i < k of 1 - passes / (samples - i), here as a sum of logs.
    """
    left = samples[..., None] - jnp.arange(k, dtype=samples.dtype).reshape(*(1,) * samples.ndim, k)
    can_fail = left > passes[..., None]
    log_chances = jnp.where(can_fail, jnp.log1p(-ratio(passes[..., None], left)), -jnp.inf)
    return with_ones(-jnp.expm1(total(log_chances)), samples < k)
