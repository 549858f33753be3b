"""What a benchmark refuses, or warns of, because the result would not mean what the caller thinks.

`check_design` sees only the arguments. The others see the rows too, which may show that an option
would have no effect, or that the models were not tested alike.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import MAX_ROWS, check_count, warn
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.inputs.arguments import flag
from jaxmetrics._src.inputs.call import entry_names
from jaxmetrics._src.inputs.columns import is_text
from jaxmetrics._src.metrics.wrappers import On, selections
from jaxmetrics._src.suites.long_table import IdEntries, is_table_of_tasks
from jaxmetrics._src.suites.task_rows import MASK, WEIGHT, TaskRows, crossed

_MOST_IN_A_FOLD = 0.9  # A fold has half of the items at most. A run that lacks only a few is none.


def check_design(
    table: Data, entries: IdEntries, random_tasks: object, n_folds: object, groups: PerRow | None
) -> bool:
    """Refuse arguments that do not go together, and say whether the tasks have names."""
    if entry_names(table) is None or backends.is_tracing():
        raise ValueError(
            "benchmark reads one long table on the host: a dict of columns, or a pandas, polars or "
            "Arrow table. Call it outside jit."
        )
    for role, given in entries._asdict().items():
        if given is None and role != "model":
            continue
        listed = given if isinstance(given, list) and given else [given]
        are_names = all(isinstance(x, str | int | tuple) for x in listed)
        if not are_names or len(set(listed)) < len(listed):
            raise ValueError(
                f'{role} takes the name of one of the table\'s entries, such as "{role}", or a '
                "list of different names."
            )
    is_split = is_table_of_tasks(table, entries)
    if is_split and entries.task is not None:
        raise ValueError("The table is a dict of task to table, so leave task= out.")
    has_tasks = is_split or entries.task is not None
    if flag({"random_tasks": random_tasks}, "random_tasks") and not has_tasks:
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
    return has_tasks


def check_tasks(tasks: Sequence[TaskRows], random_tasks: bool, n_folds: int | None) -> None:
    """Refuse the options that these rows would leave without effect."""
    if random_tasks and len(tasks) < 2:
        raise ValueError("random_tasks=True needs two tasks or more. Leave it out.")
    for task in tasks:
        if n_folds and task.has_items:
            _check_runs_are_folds(task)
    of_metrics = [read.sample_weight for task in tasks for read in _reads(task)]
    for name in dict.fromkeys([WEIGHT, *of_metrics]):
        _check_weights_act([task for task in tasks if name in task.table], name)


def _check_runs_are_folds(task: TaskRows) -> None:
    n_runs, n_items = (np.count_nonzero(np.bincount(x)) for x in (task.run, task.match))
    n_tested = crossed(task.run, task.match).max() + 1  # The pairs of run and item that occur.
    if n_runs > 1 and n_tested > _MOST_IN_A_FOLD * n_runs * n_items:
        of_task = "" if task.name is None else f" of {task.name!r}"
        raise ValueError(
            f"n_folds says that the runs are folds, but every run{of_task} has all the items. Give "
            'each fold its run, as in run=["repeat", "fold"], and each item one id in all repeats.'
        )


def _check_weights_act(tasks: Sequence[TaskRows], name: Hashable) -> None:
    """Refuse weights that differ only between means, and so cancel within each.

    The rows of one mean are those of a cell, or for finished scores a model's runs of a task.
    """
    weights_of_means: set[float] = set()
    for task in tasks:
        weights = np.asarray(task.table[name].with_nan().values)
        if is_text(weights) or weights.ndim > 1:
            return
        is_known = weights == weights
        weights = weights[is_known]
        # Whether each row is in the same mean as the one before it.
        continues = np.diff(task.model[is_known]) == 0
        if task.has_items:
            continues &= np.diff(task.run[is_known]) == 0
        if (continues & (weights[1:] != weights[:-1])).any():
            return
        weights_of_means.update(weights[:1], weights[1:][~continues])
    if len(weights_of_means) > 1:
        weighed = "items within a run" if tasks[0].has_items else "runs within a task"
        raise ValueError(
            f"sample_weight weighs a model's {weighed}, but it is constant there, and so would "
            "have no effect. To weigh the tasks, pass it as task_weight."
        )


def warn_if_truths_differ(tasks: Sequence[TaskRows], models: Sequence[Hashable]) -> None:
    """The usual cause is that each model's rows were numbered in an order of their own."""

    def truths(task: TaskRows) -> list[Hashable]:
        return [read.names[0] for read in _reads(task) if len(read.names) > 1]

    if disagreement := _first_disagreement(tasks, models, truths):
        name, which_models, where = disagreement
        warn(
            f"{name!r} differs between the models {which_models} {where}. If it is the truth, "
            "check that an id means the same item for every model."
        )


def warn_if_masks_differ(tasks: Sequence[TaskRows], models: Sequence[Hashable]) -> bool:
    """Whether they do."""

    def masks(task: TaskRows) -> list[Hashable]:
        return [MASK, *(read.mask for read in _reads(task))]

    if disagreement := _first_disagreement(tasks, models, masks):
        _, which_models, where = disagreement
        warn(
            f"Models {which_models} are scored on different rows, since their mask differs "
            f"{where}. Their difference then reflects which rows each keeps. To compare like with "
            'like, make such scores NaN and pass missing="keep".'
        )
    return disagreement is not None


def _first_disagreement(
    tasks: Sequence[TaskRows],
    models: Sequence[Hashable],
    entries_of: Callable[[TaskRows], Sequence[Hashable]],
) -> tuple[Hashable, str, str] | None:
    """An entry in which two models differ for one item, and in words those models and the rows."""
    for task in tasks:
        for name in dict.fromkeys(x for x in entries_of(task) if x in task.table):
            if rows := task.disagreement(name):
                which_models = " and ".join(repr(models[task.model[row]]) for row in rows)
                first, second = task.source[list(rows)]
                return name, which_models, f"for one item, in rows {first} and {second}"
    return None


def _reads(task: TaskRows) -> list[On]:
    return [read for metric in task.metrics.values() for read in selections(metric)]
