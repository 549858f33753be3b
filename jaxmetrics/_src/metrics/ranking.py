"""Metrics of how well scores rank the positive rows above the negative ones.

The arithmetic of one column of scores is in `summaries/areas.py`, with a worked example of AUROC.
Here it is applied to each class, and the classes' values are averaged.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Self, TypeAlias, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxmetrics._src.core.limits import check_choice, check_fits, check_fraction
from jaxmetrics._src.core.numerics import mean_of_defined, ratio, weighted_average, working_float
from jaxmetrics._src.core.slices import WHOLE
from jaxmetrics._src.core.types import AnyArray, Average, bind
from jaxmetrics._src.engine.metric import metric
from jaxmetrics._src.engine.recipes import SHARE, Recipe, Traits, Trials, least_trials, trials
from jaxmetrics._src.inputs.arguments import Argument, ScoreOptions, ValueOptions, flag
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import check_size
from jaxmetrics._src.inputs.classification import ClassificationProblem, classification_problem
from jaxmetrics._src.inputs.readers import Checks, SortKeys, ranked
from jaxmetrics._src.inputs.scores import check_normalised, ranking_keys
from jaxmetrics._src.metrics.averaging import of_classes
from jaxmetrics._src.summaries.areas import (
    AreaUnderRoc,
    AveragePrecision,
    ClassPairs,
    OneVsOne,
    PartialAreaUnderRoc,
)
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.correlations import ComparablePairs, Concordance
from jaxmetrics._src.summaries.means import ListMeans, mean_if_all_defined, with_ones
from jaxmetrics._src.summaries.ranking import Score
from jaxmetrics._src.summaries.wrappers import OneVsRest, Pooled

# --------------------------------------------------------------------------------------------------
# How a summary of one column of scores becomes a metric: each class against the rest.
# --------------------------------------------------------------------------------------------------


# From a class's share of the weight, to the share that a metric's trials are.
TrialShare: TypeAlias = Callable[[Array], Array]


class ClassAverage(NamedTuple):
    """How the values of a problem's classes become the metric's."""

    average: Average  # None leaves them as they are. "micro" has pooled them into one already.
    kept: tuple[int, ...] | None  # The classes that count, if one is ignored.
    size: int  # The number of classes.
    skips_undefined: bool = False

    @classmethod
    def of(
        cls, problem: ClassificationProblem, average: Average, skip_undefined: bool = False
    ) -> Self:
        average = problem.average(average)
        average = None if problem.kind == "binary" else average
        kept = None if average is None else problem.averaged
        return cls(average, kept, problem.size, skip_undefined or problem.y_pred.in_unit)

    @property
    def in_resamples(self) -> Self:
        """A resample that loses a rare class still counts, or only untypical ones would."""
        return self._replace(skips_undefined=True)

    def value(self, score: Score) -> Float[Array, "*entries"]:
        """An undefined class that has any weight in an average makes it NaN, unless skipped."""
        if self.average not in ("macro", "weighted"):
            return score.value
        values, support, _ = of_classes(score, self.kept)
        weights = support if self.average == "weighted" else jnp.ones_like(support)
        average = mean_of_defined if self.skips_undefined else weighted_average
        return jnp.vectorize(average, signature="(k),(k)->()")(values.T, weights)

    def trials(self, score: Score, share: TrialShare) -> Array:
        """In an average, they are those of the class in which a mistake costs most."""
        assert score.prevalence is not None
        rare = jnp.minimum(score.prevalence, 1 - score.prevalence)
        if self.average not in ("macro", "weighted"):
            pooled = len(self.kept or range(self.size)) if self.average == "micro" else 1
            return trials(share(score.prevalence) * pooled, rare=rare * pooled)
        prevalence, support, rare = of_classes((score.prevalence, score.support, rare), self.kept)
        parts = support if self.average == "weighted" else jnp.ones_like(support)
        parts = jnp.where(share(prevalence) > 0, parts, 0)
        return least_trials(share(prevalence), ratio(parts, parts.sum()), rare)

    def traits(self, problem: ClassificationProblem, traits: Traits) -> Traits:
        """With the names of the classes, if it has a value for each."""
        if self.average is not None or problem.kind == "binary":
            return traits
        names = None if traits.entry_names else problem.names
        return replace(traits, entry_names=names, by_column=True)


def over_classes(
    column: Summary[PyTree, Score],
    problem: ClassificationProblem,
    average: Average,
    traits: Traits,
    share: TrialShare | None = None,
    checks: Sequence[Input] = (),
    skip_undefined: bool = False,
) -> Recipe:
    """The recipe that applies `column` to each class against the rest, and averages the values.

    `share` says what the trials are, of the kind that `traits` gives.
    """
    over = ClassAverage.of(problem, average, skip_undefined)
    summary: Summary = column if problem.kind == "binary" else OneVsRest(column)
    if over.average == "micro":
        what = "The number of scores that average='micro' ranks"
        problem.y_pred.facts.ask(check_size, problem.y_pred.source, what)
        summary = Pooled(column, problem.size, over.kept)
    if traits.trials and share:
        formula = bind(_trials, over=over, share=share)
        traits = replace(traits, trials=traits.trials._replace(formula=formula))
    use = summary.of(problem.truth(), problem.scores(ranking_keys))
    return Recipe.of(
        bind(_value, over=over),
        use,
        traits=over.traits(problem, traits),
        replicate=bind(_value, over=over.in_resamples),
        checks=checks,
    )


def _value(score: Score, *, over: ClassAverage) -> Array:
    return over.value(score)


def _trials(score: Score, *, over: ClassAverage, share: TrialShare) -> Array:
    return over.trials(score, share)


# --------------------------------------------------------------------------------------------------
# Metrics of how well scores rank positive rows above negative ones, or early events above late.
# --------------------------------------------------------------------------------------------------


RANKING = replace(SHARE, trials=Trials("ranks"))


@metric
def auroc(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    max_fpr: float | None = None,
    multi_class: Literal["ovr", "ovo"] = "ovr",
    skip_undefined: bool = False,
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The exact area under the ROC curve.

    It is the chance that a positive row scores above a negative one, a tie counting half, and
    NaN if either class is absent. With several classes, each is ranked against the rest.

    As in scikit-learn, `max_fpr` keeps the curve up to that false positive rate, scaled so that
    chance still scores 0.5. `multi_class="ovo"` averages over the pairs of classes that occur.

    With `skip_undefined=True` a macro or weighted average is over the columns that have both
    classes, as in the evaluator of the Open Graph Benchmark. Otherwise any other makes it NaN.

    >>> print(f"{jm.auroc([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.833
    """
    problem = classification_problem(y_true, y_pred, options)
    check_choice("multi_class", multi_class, ("ovr", "ovo"))
    max_fpr = 1.0 if max_fpr is None else check_fraction("max_fpr", max_fpr)
    checks, skips = normalisation_checks(problem), _checked_skipping(skip_undefined, average)
    if multi_class == "ovo" and problem.kind != "binary":
        return _one_vs_one(problem, average, max_fpr, checks)
    if max_fpr == 1:
        return _ranking_recipe(AreaUnderRoc(), roc_trials, problem, average, skips, checks)
    traits = replace(SHARE, bounds=((1 - max_fpr) / (2 - max_fpr), 1.0))
    partial_area = PartialAreaUnderRoc(max_fpr)
    return _ranking_recipe(partial_area, roc_trials, problem, average, skips, checks, traits)


def _checked_skipping(skip_undefined: bool, average: Average) -> bool:
    skips = flag({"skip_undefined": skip_undefined}, "skip_undefined")
    if skips and average in ("micro", "samples", None):
        raise ValueError(
            f"skip_undefined leaves columns out of a macro or weighted average, but average is "
            f"{average!r}. Drop one of the two."
        )
    return skips


def _one_vs_one(
    problem: ClassificationProblem, average: Average, max_fpr: float, checks: Sequence[Input]
) -> Recipe:
    if problem.kind == "multilabel" or max_fpr < 1:
        raise ValueError("multi_class='ovo' goes with neither multilabel nor max_fpr. Use 'ovr'.")
    check_choice("average, with multi_class='ovo',", average, ("auto", "macro", "weighted"))
    check_fits("The pairs of classes", problem.size**2, "Use multi_class='ovr'.")
    pairs = OneVsOne(problem.size).of(problem.truth(), problem.scores(ranking_keys))
    formula = bind(_over_pairs, weighted=average == "weighted")
    return Recipe.of(formula, pairs, traits=SHARE, checks=checks)


def _over_pairs(pairs: ClassPairs, *, weighted: bool) -> Float[Array, ""]:
    first, second = pairs.support[:, None], pairs.support[None]
    occurs = (first > 0) & (second > 0) & ~np.eye(len(first), dtype=bool)
    weights = jnp.where(occurs, first + second, 0) if weighted else occurs
    return weighted_average(pairs.areas.ravel(), weights.ravel())


@metric
def average_precision(
    y_true: Argument,
    y_pred: Argument,
    *,
    average: Average = "auto",
    skip_undefined: bool = False,
    **options: Unpack[ScoreOptions],
) -> Recipe:
    """The mean, over the positive rows, of the precision at that row's score.

    Tied rows are admitted together, and nothing is interpolated. It is NaN if no row is
    positive. With several classes, each is ranked against the rest. `skip_undefined` is as in
    `auroc`, so it also leaves out a column of only positives, which any scores rank perfectly.

    >>> print(f"{jm.average_precision([0, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.6, 0.7]):.3f}")
    0.917
    """
    problem = classification_problem(y_true, y_pred, options, average="binary", scores_label_1=True)
    skips = _checked_skipping(skip_undefined, average)
    column = AveragePrecision(needs_negatives=skips)
    return _ranking_recipe(column, _top_trials, problem, average, skips)


def normalisation_checks(problem: ClassificationProblem) -> list[Input]:
    """What checks that each row's probabilities sum to 1, if the scores are such probabilities."""
    if problem.layout == "classes" and not problem.from_logits:
        return [problem.y_pred.read(check_normalised)]
    return []


def roc_trials(prevalence: Array) -> Array:
    """Near 1, Newcombe's (2006) variance is that of four trials for each row of a rare class."""
    return jnp.minimum(1, 4 * jnp.minimum(prevalence, 1 - prevalence))


def _top_trials(prevalence: Array) -> Array:
    """The positive rows, and as many places at the top."""
    return jnp.minimum(1, 2 * prevalence)


def _ranking_recipe(
    column: Summary[PyTree, Score],
    share: TrialShare,
    problem: ClassificationProblem,
    average: Average,
    skip_undefined: bool,
    checks: Sequence[Input] = (),
    traits: Traits = RANKING,
) -> Recipe:
    if problem.average(average) != "samples":
        return over_classes(column, problem, average, traits, share, checks, skip_undefined)
    reads = problem.truth(), problem.scores(ranking_keys)
    of_rows = ListMeans(bind(_row_scores, column=column)).of(*reads)
    return Recipe.of(mean_if_all_defined, of_rows, traits=replace(traits, trials=None))


def _row_scores(present: Array, labels: Array, keys: SortKeys, *, column: Summary) -> Array:
    """Each row's score over its own labels, and whether that is undefined."""

    def of_row(weights: Array, *row: PyTree) -> Array:
        return column.finish(column.prepare(weights, WHOLE, *row), weights).value

    values = jax.vmap(of_row)(present.astype(working_float()), labels, keys)
    return with_ones(jnp.nan_to_num(values), jnp.isnan(values))


@metric
def concordance_index(
    time: Argument, event: Argument, risk: Argument, **options: Unpack[ValueOptions]
) -> Recipe:
    """Harrell's C: the chance that, of two subjects, the one with the higher risk fails first.

    A pair counts if the earlier of its times is an event, or if an event and a censoring share a
    time. It weighs the product of its rows' weights, and equal risks count half. With no such pair
    the index is NaN. This is scikit-survival's `concordance_index_censored` with `tied_tol=0`.

    Args:
        time: When each subject had the event, or was last seen without it.
        event: 1 or True for an event, and 0 or False for a time that is censored.
        risk: Any scores that are higher for an earlier event. Negate a predicted survival time.

    >>> print(f"{jm.concordance_index([2, 3, 5, 8], [1, 0, 1, 1], [0.9, 0.2, 0.4, 0.6]):.3f}")
    0.750
    """
    if time.ndim > 1:
        raise ValueError(
            f"{time.name} has shape {time.given_shape}, but a subject has one time. Pass one "
            "outcome at a time, or pooled=True if each entry is a subject."
        )
    reads = time.read(ranked), event.read(_events), risk.read(ranked)
    traits = replace(SHARE, trials=Trials("ranks", _pair_trials))
    return Recipe.of(_concordance, Concordance().of(*reads), traits=traits)


def _events(x: AnyArray, checks: Checks) -> AnyArray:
    x = checks.numbers(x)
    checks.reject(
        (x != 0) & (x != 1),
        "a value other than 0 or 1",
        "The order is time, event, risk. Pass 1 for an event and 0 for a censored time, as "
        "status == 2 does for R's coding.",
    )
    return x == 1


def _concordance(pairs: ComparablePairs) -> Float[Array, ""]:
    return jnp.clip(1 - ratio(pairs.misordered, pairs.comparable), 0, 1)


def _pair_trials(pairs: ComparablePairs) -> Array:
    """As for AUROC, where a rare class of prevalence p makes a share 2p of the pairs comparable."""
    return trials(jnp.minimum(1, 2 * ratio(pairs.comparable, pairs.every)))
