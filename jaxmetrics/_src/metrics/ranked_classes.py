"""How a summary of one column of scores becomes a metric of a task: each class against the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxmetrics._src.core.numerics import mean_of_defined, ratio, weighted_average
from jaxmetrics._src.core.types import Average, bind
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.engine.traits import Traits, least_trials, trials
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import SizeWithinLimit
from jaxmetrics._src.inputs.classification import ClassificationProblem
from jaxmetrics._src.inputs.scores import ranking_keys
from jaxmetrics._src.metrics.averaging import of_classes
from jaxmetrics._src.summaries.base import Summary
from jaxmetrics._src.summaries.ranking import Score
from jaxmetrics._src.summaries.wrappers import OneVsRest, Pooled

# From a class's share of the weight, to the share that a metric's trials are.
TrialShare: TypeAlias = Callable[[Array], Array]


class ClassAverage(NamedTuple):
    """How the values of a task's classes become the metric's."""

    average: Average  # None leaves them as they are. "micro" has pooled them into one already.
    kept: tuple[int, ...] | None  # The classes that count, if one is ignored.
    size: int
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
        return replace(
            traits, entry_names=None if traits.entry_names else problem.names, by_column=True
        )


def over_classes(
    column: Summary[PyTree, Score],
    problem: ClassificationProblem,
    average: Average,
    traits: Traits,
    share: TrialShare | None = None,
    checks: Sequence[Input] = (),
    skip_undefined: bool = False,
) -> Recipe:
    """`share` says what the trials are, of the kind that `traits` gives."""
    over = ClassAverage.of(problem, average, skip_undefined)
    summary: Summary = column if problem.kind == "binary" else OneVsRest(column)
    if over.average == "micro":
        what = "The number of scores that average='micro' ranks"
        problem.y_pred.facts.ask(SizeWithinLimit(problem.y_pred.source, what))
        summary = Pooled(column, problem.size, over.kept)
    if traits.trials and share:
        traits = replace(
            traits, trials=traits.trials._replace(formula=bind(_trials, over=over, share=share))
        )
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
