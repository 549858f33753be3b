"""The steps that `bootstrap` and `compare` share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmetrics._src.core.compiling import run, run_light
from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.types import Data, Key
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.engine.requested import named_metrics
from jaxmetrics._src.inference.estimating import estimates
from jaxmetrics._src.inference.intervals import IntervalRule
from jaxmetrics._src.inference.preparing import prepare
from jaxmetrics._src.inference.replicating import Schedule, replicates
from jaxmetrics._src.inference.study import RowArguments, describe_models, read_study
from jaxmetrics._src.inference.summarising import summarise
from jaxmetrics._src.results.types import Intervals
from jaxmetrics._src.sampling.keys import key_words


def resample(
    key: Key,
    metrics: Metrics,
    models: Mapping[Any, Sequence[Data]],
    pairs: Sequence[tuple[int, int]],
    rows: RowArguments,
    schedule: Schedule,
    rule: IntervalRule,
) -> tuple[list[Intervals], list[Intervals]]:
    """The intervals of each model, and of each pair's first model less its second."""
    words, named = key_words(key), named_metrics(metrics)

    def check_size(outputs: int) -> None:
        size = schedule.n_resamples * (len(models) + len(pairs)) * outputs
        check_cells("The replicates", size, "Ask for fewer resamples, values or pairs of models.")

    check_size(len(named))
    by_model = describe_models(named.values(), models, rows)
    rules = []
    for name, recipe in zip(named, next(iter(by_model.values())).recipes, strict=True):
        recipe.check_usable(name, rows.given + ['method="bca"'] * (rule.method == "bca"))
        default = "percentile" if recipe.opaque else "bca"
        rules.append(replace(rule, method=default) if rule.method == "auto" else rule)

    study = read_study(by_model, rows)
    prepared = prepare(study)
    paired = np.array(study.places, np.int32)[np.array(pairs)] if pairs else None
    wanted = tuple(x.method == "bca" for x in rules)
    values, accelerations = run(estimates, (study.design, wanted), prepared, paired)
    check_size(cells(values, axis=1))
    drawn = replicates(study.design, prepared, words, schedule)
    static = tuple(rules), schedule.n_resamples
    table = run_light(summarise, static, values, accelerations, drawn, paired)
    results = [Intervals(dict(zip(named, row, strict=True))) for row in table]
    return [results[place] for place in study.places], results[len(models) :]
