"""The steps that `bootstrap` and `compare` share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from jax.sharding import Mesh

from jaxmetrics._src.bootstrapping.functions import takes_weights
from jaxmetrics._src.bootstrapping.preparing import prepare_job
from jaxmetrics._src.bootstrapping.reading import RowOptions, blaming, read_job
from jaxmetrics._src.bootstrapping.replicating import Schedule, replicates
from jaxmetrics._src.bootstrapping.scoring import data_columns, ours_first
from jaxmetrics._src.bootstrapping.summarising import Layout, by_metric, summarise
from jaxmetrics._src.compiling import run
from jaxmetrics._src.intervals import Method
from jaxmetrics._src.limits import (
    MAX_RESAMPLES,
    check_cells,
    check_choice,
    check_count,
    check_level,
)
from jaxmetrics._src.metric import Metrics, Requested, requested_metrics
from jaxmetrics._src.resampling.keys import key_words
from jaxmetrics._src.results import Interval, Intervals
from jaxmetrics._src.types import Data, Key


class Outcome(NamedTuple):
    table: Interval  # Of shape (models + pairs, outputs).
    places: list[int]  # Each model's row of the table. The pairs follow the models, in order.
    layout: Layout
    positions: dict[str, int]  # Of each metric in the layout, in the caller's order.

    def row(self, table: Interval, place: int) -> Intervals:
        found = run(by_metric, self.layout, table, np.int32(place))
        return Intervals({name: found[i] for name, i in self.positions.items()})


def checked_schedule(n_resamples: int, batch: int | None, mesh: Any, progress: bool) -> Schedule:
    n_resamples = check_count("n_resamples", n_resamples, most=MAX_RESAMPLES)
    if batch is not None:
        batch = check_count("batch", batch, most=MAX_RESAMPLES)
    if not isinstance(mesh, Mesh | None):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}.")
    return Schedule(n_resamples, batch, mesh, bool(progress))


def resample_models(
    key: Key,
    metrics: Metrics,
    models: Mapping[Any, Sequence[Data]],
    pairs: Sequence[tuple[int, int]],
    rows: RowOptions,
    schedule: Schedule,
    method: str,
    confidence_level: float,
) -> Outcome:
    words = key_words(key)
    confidence_level = check_level("confidence_level", confidence_level)
    check_choice("method", method, get_args(Method))
    requested = requested_metrics(metrics)
    ordered = ours_first(requested)
    for name, metric in ordered.items():
        _check_function(name, metric, rows, method)

    def check_size(outputs: int) -> None:
        cells = schedule.n_resamples * (len(models) + len(pairs)) * outputs
        check_cells("The replicates", cells, "Ask for fewer resamples, values or pairs of models.")

    check_size(len(ordered))
    columns = {}
    for name, data in models.items():
        with blaming(name):
            columns[name] = data_columns(ordered, data)
    job = read_job(ordered, columns, rows)
    setting, estimates = run(prepare_job, job.design, job.frame, job.families)
    check_size(sum(x.size // len(x) for x in estimates))
    values = replicates(job.design, setting, words, schedule)

    auto = {True: "bca", False: "percentile"}
    methods = tuple(auto[m.is_ours] if method == "auto" else method for m in ordered.values())
    shapes = tuple(x.shape[1:] for x in estimates)
    layout = Layout(shapes, methods, confidence_level, schedule.n_resamples)
    paired = np.array(job.places, np.int32)[np.array(pairs)] if pairs else None
    table = run(summarise, (job.design.scorers, layout), setting, estimates, values, paired)
    return Outcome(table, job.places, layout, {n: list(ordered).index(n) for n in requested})


def _check_function(name: str, metric: Requested, rows: RowOptions, method: str) -> None:
    if metric.is_ours or takes_weights(metric):
        return
    given = [f"{x}=" for x in ("mask", "groups", "sample_weight") if getattr(rows, x) is not None]
    given += ['method="bca"'] * (method == "bca")
    if given:
        raise ValueError(
            f"{name} has no sample_weight parameter, so it is given the drawn rows, which does not "
            f"work with {' or '.join(given)}. Add that parameter, and weight each row by it."
        )
