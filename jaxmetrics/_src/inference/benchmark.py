"""Several models on several tasks and runs, from one long table."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

import jax

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import MAX_ROWS, check_choice, check_count
from jaxmetrics._src.core.types import Data, Key, PerRow
from jaxmetrics._src.engine.metric import Metric, Metrics
from jaxmetrics._src.engine.requested import named_metrics
from jaxmetrics._src.inference.cells import finished_scores, resampled_scores
from jaxmetrics._src.inference.long_table import IdEntries, LongTable
from jaxmetrics._src.inference.model_tables import blaming_rows_of, tables_of_models, unmasked_rows
from jaxmetrics._src.inference.replicates import Schedule
from jaxmetrics._src.inference.resampling import Compared, resample
from jaxmetrics._src.inputs.call import CallData
from jaxmetrics._src.inputs.options import flag
from jaxmetrics._src.inputs.tables import entry, entry_names
from jaxmetrics._src.intervals.boards import Board
from jaxmetrics._src.intervals.reports import pairs_of
from jaxmetrics._src.intervals.rule import Alternative, IntervalRule
from jaxmetrics._src.intervals.suites import Suite
from jaxmetrics._src.metrics.named import on
from jaxmetrics._src.results.benchmark import Benchmark, benchmark_of
from jaxmetrics._src.sampling.keys import key_words


def benchmark(
    key: Key,
    metrics: Metrics,
    table: Data,
    *names: Hashable,
    model: Hashable,
    item: Hashable | None = None,
    task: Hashable | None = None,
    run: Hashable | None = None,
    random_tasks: bool = False,
    n_folds: int | None = None,
    missing: Literal["error", "drop"] = "error",
    baseline: Hashable | None = None,
    correction: Literal["holm"] | None = "holm",
    groups: PerRow | None = None,
    mask: PerRow | None = None,
    sample_weight: PerRow | None = None,
    n_resamples: int = 9999,
    confidence_level: float = 0.95,
    alternative: Alternative = "two-sided",
    progress: bool = False,
) -> Benchmark:
    """Score several models on a suite of tasks, over several runs, and test their differences.

    A score is the mean over the tasks, of the mean over the runs, of the metric on that run's
    items. The options that are not described here are those of `compare`.

    Args:
        table: A dict of columns or a pandas, polars or Arrow table, with a row for each model,
            task, run and item, in any order.
        *names: The entries that are the metrics' arguments, unless they come from `on`.
        model: The entry that names each row's model.
        item: That of the test item. The intervals then cover other items, which are drawn within
            each task, alike for all models and runs. Without it each row is a finished score.
        task: That of the data set.
        run: That of the seed, fold, repeat or human reader. The intervals then cover other runs.
            Runs with the same id are paired across models and tasks.
        random_tasks: Make the mean's intervals cover other tasks too.
        n_folds: Say that the runs are the folds of k-fold cross-validation, perhaps repeated.
        missing: With `"drop"`, keep the runs and items that all the models have.
        groups: Ids that join items, within each task. They default to the units of a `mean_over`.

    Returns:
        A `Comparison` of the means, whose `by_task` has one for each task.

    >>> table = {"net": list("aaabbb"), "seed": [0, 1, 2] * 2, "f1": [70, 72, 74, 75, 78, 81]}
    >>> board = jm.benchmark(0, jm.mean, table, "f1", model="net", run="seed")
    >>> print(board.differences["b", "a"]["mean"])
    6.0 [3.5, 8.5] (95% Student, 3 runs, p 0.009, p adjusted 0.009)
    """
    key, entries = key_words(key), IdEntries(model, task, run, item)
    schedule = Schedule.checked(n_resamples, None, None, progress)
    rule = IntervalRule.checked("auto", confidence_level, correction, alternative)
    check_choice("missing", missing, ("error", "drop"))
    _check_design(table, entries, random_tasks, n_folds, groups)
    readers = {name: _reading(x, names) for name, x in named_metrics(metrics).items()}

    whole = CallData([table], ["table"], sample_weight, mask)
    _check_row_order(whole, entries, readers.values(), groups)
    long = LongTable.of(table, entries, unmasked_rows(whole, model), missing == "drop")
    if random_tasks and len(long.tasks) < 2:
        raise ValueError("random_tasks=True needs two tasks or more. Leave it out.")
    tables, options = tables_of_models(whole, long, readers.values(), groups)
    pairs, tasks = pairs_of(long.models, baseline, "models"), () if task is None else long.tasks

    with blaming_rows_of(whole, readers.values()):
        if item is None:
            scored = finished_scores(readers, long, tables, options, rule)
        elif run is not None or len(long.tasks) > 1:
            scored = resampled_scores(key, readers, long, tables, options, schedule, rule)
        else:  # This is a plain comparison.
            compared = Compared(long.models, pairs)
            found = resample(key, readers, tables, options, schedule, rule, compared).comparison()
            return benchmark_of(found, dict.fromkeys(tasks, found), long.n_dropped)

    suite = Suite(
        long.task_of_cell,
        long.run_of_cell,
        long.items_over_run,
        runs_vary=run is not None,
        tasks_vary=bool(random_tasks),
        n_folds=n_folds,
        n_resamples=schedule.n_resamples,
        seed=tuple(jax.device_get(key).tolist()),
    )
    return Board(suite, scored, long.models, pairs).result(tasks, long.n_dropped)


def _check_design(
    table: Data, entries: IdEntries, random_tasks: object, n_folds: object, groups: PerRow | None
) -> None:
    if entry_names(table) is None or backends.is_tracing():
        raise ValueError(
            "benchmark reads one long table on the host: a dict of columns, or a pandas, polars or "
            "Arrow table. Call it outside jit."
        )
    for role, name in entries._asdict().items():
        if not isinstance(name, str | int | tuple) and (name is not None or role == "model"):
            raise ValueError(
                f'{role} takes the name of one of the table\'s entries, such as "{role}".'
            )
    if flag({"random_tasks": random_tasks}, "random_tasks") and entries.task is None:
        raise ValueError("random_tasks=True needs task=, the entry that names each row's data set.")
    if n_folds is not None:
        check_count("n_folds", n_folds, least=2, most=MAX_ROWS)
        if entries.run is None:
            raise ValueError(
                "n_folds needs run=, an entry with an id for each fold of each repeat."
            )
    if entries.item is None and groups is not None:
        raise ValueError("groups joins test items, so it needs item=.")
    if entries.item is None and entries.run is None and not random_tasks:
        raise ValueError(
            "Nothing is given that could vary. Name the entry of item= or run=, or pass "
            "random_tasks=True if each row is the finished score of a task."
        )


def _check_row_order(
    whole: CallData, entries: IdEntries, metrics: Iterable[Metric], groups: PerRow | None
) -> None:
    """Of the ids. The other columns are checked as they are read."""
    for name in (*entries, *(x for metric in metrics for x in metric.id_entries)):
        if name is not None:
            whole.shared.row_order.check(repr(name), entry(whole.given, name))
    whole.shared.row_order.check("groups", whole.resolved(groups))


def _reading(metric: Metric, names: Sequence[Hashable]) -> Metric:
    if not (metric.entries or names):
        raise ValueError(
            f"{metric.name} does not say which entries it reads. Name them after the table, as in "
            'benchmark(key, metrics, table, "y", "pred", model="model").'
        )
    return metric if metric.entries else on(metric, *names)
