"""The steps that `bootstrap` and `compare` share."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxmetrics._src.core.compiling import run_light, run_set_up
from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.types import Data, Key
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.engine.requested import named_metrics
from jaxmetrics._src.engine.traits import Traits
from jaxmetrics._src.inference.estimating import estimates
from jaxmetrics._src.inference.intervals import IntervalRule
from jaxmetrics._src.inference.preparing import prepare
from jaxmetrics._src.inference.replicating import Schedule, upcoming_replicates
from jaxmetrics._src.inference.study import RowArguments, describe_models, read_study
from jaxmetrics._src.inference.summarising import summarise
from jaxmetrics._src.results.types import Comparison, Differences, Intervals, Scores
from jaxmetrics._src.sampling.keys import key_words

_LEAST_RESAMPLES = 50  # Pairs too many even for so few are refused before they are listed.


class Resampled(NamedTuple):
    scores: list[Intervals]  # Of each model.
    differences: list[Intervals]  # Of each pair's first model less its second.
    directions: tuple[tuple[str, bool], ...]  # Whether higher is better, for the metrics that know.

    def comparison(
        self, names: Sequence[Any], pairs: Sequence[tuple[int, int]], correction: str | None
    ) -> Comparison:
        named = ((names[b], names[a]) for b, a in pairs)
        return Comparison(
            Scores(dict(zip(names, self.scores, strict=True))),
            Differences(dict(zip(named, self.differences, strict=True))),
            correction,
            _directions=self.directions,
        )


def pairs_of(names: Sequence[Any], baseline: Any, what: str) -> list[tuple[int, int]]:
    """The places of each pair to compare: all of them, or each other name and the baseline."""
    if baseline is None:
        check_cells(f"The pairs of {what}", len(names) ** 2 * _LEAST_RESAMPLES, "Pass a baseline.")
        return [(b, a) for a, b in itertools.combinations(range(len(names)), 2)]
    if baseline not in names:
        raise ValueError(f"baseline is {baseline!r}, but must be one of the {what}: {names}.")
    place = names.index(baseline)
    return [(b, place) for b in range(len(names)) if b != place]


def resample(
    key: Key,
    metrics: Metrics,
    models: Mapping[Any, Sequence[Data]],
    pairs: Sequence[tuple[int, int]],
    rows: RowArguments,
    schedule: Schedule,
    rule: IntervalRule,
) -> Resampled:
    words, named = key_words(key), named_metrics(metrics)

    def check_size(outputs: int) -> None:
        size = schedule.n_resamples * (max(len(models), rows.n_subgroups) + len(pairs)) * outputs
        check_cells("The replicates", size, "Ask for fewer resamples, values or pairs of models.")

    check_size(len(named))
    by_model = describe_models(named.values(), models, rows)
    recipes = next(iter(by_model.values())).recipes
    for name, recipe in zip(named, recipes, strict=True):
        recipe.check_usable(name, rows.given + [f'method="{rule.method}"'] * rule.needs_influence)

    study = read_study(by_model, rows)
    rule = replace(rule, unit=study.design.sampler.unit)
    by_metric = zip(*(model.recipes for model in by_model.values()), strict=True)
    rules = [rule.of_metric(_shared_traits(x), x[0].opaque) for x in by_metric]
    prepared = prepare(study)
    draw = upcoming_replicates(study.design, prepared, words, schedule)
    paired = np.array(study.places, np.int32)[np.array(pairs)] if pairs else None
    wanted = tuple(x.needs_influence for x in rules)
    values, evidence = run_set_up(estimates, (study.design, wanted), prepared, paired)
    check_size(cells(values, axis=1))
    static = tuple(rules), schedule.n_resamples
    table = run_light(summarise, static, values, evidence, draw(), paired)
    results = [Intervals(dict(zip(named, row, strict=True))) for row in table]
    directions = ((name, x.traits.higher_is_better) for name, x in zip(named, rules, strict=True))
    return Resampled(
        [results[place] for place in study.places],
        results[len(study.places) :],
        tuple((name, higher) for name, higher in directions if higher is not None),
    )


def _shared_traits(recipes: Sequence[Recipe]) -> Traits:
    """Of one metric's recipes for several models. One may hold booleans, and another scores."""
    first, (lows, highs) = recipes[0].traits, zip(*(x.traits.bounds for x in recipes), strict=True)
    kinds = {x.traits.trials and x.traits.trials.kind for x in recipes}
    trials = first.trials if len(kinds) == 1 else None
    return replace(first, bounds=(min(lows), max(highs)), trials=trials)
