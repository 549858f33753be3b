"""Which columns of an array a task uses, where the table has room for other tasks' too.

A binary task beside one of three classes fills two of the columns `["p0", "p1", "p2"]`. The third
is empty, or gives its class no chance. Such a column is cut out before a metric sees the array. The
others keep their meaning: with the columns 1 and 2 left,

    the mean of each column     has the entries 1 and 2, and is averaged with no task's 0 and 1
    labels=["x", "y", "z"]      becomes ["y", "z"]
    a truth of several columns  must have just those two as well
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Int

from jaxmetrics._src.engine.metric import Metric
from jaxmetrics._src.engine.recipes import Recipe
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.call import NameList
from jaxmetrics._src.inputs.classification import checked_labels
from jaxmetrics._src.inputs.columns import Column, is_floating, is_text
from jaxmetrics._src.inputs.scores import SUM_TOLERANCE
from jaxmetrics._src.metrics.wrappers import On, selections

Positions: TypeAlias = Int[np.ndarray, " _used"]  # Of columns, among all that the table has.


def with_used_columns(
    table: Mapping[Hashable, Any], metrics: Mapping[str, Metric], row_options: Iterable[Hashable]
) -> tuple[dict[Hashable, Any], dict[str, Metric]]:
    """One task's table without its unused columns, and the metrics as they apply to that.

    `row_options` name the entries that are the call's mask and weights.
    """
    reads = [read for metric in metrics.values() for read in selections(metric)]
    reads = [read for read in reads if not _masks_single_values(read, table, row_options)]
    used = {
        name: _filled_columns(table[name])
        for read in reads
        for name in read.names
        if _has_columns(name, table[name])
    }
    for read in reads:
        if len(read.names) == 2 and read.names[1] in used:
            used |= _without_padding(read, table, used)
    cut = {name: x for name, x in used.items() if len(x) < table[name].shape[-1]}
    if not cut:
        return dict(table), dict(metrics)
    for read in reads:
        _check_columns_pair_up(read, table, used)
    narrowed = {name: _columns_at(table[name], positions) for name, positions in cut.items()}
    return {**table, **narrowed}, {k: _told_of_cuts(x, table, cut) for k, x in metrics.items()}


def is_missing(column: Column) -> Bool[np.ndarray, "rows *k"]:
    values = column.values
    missing = values != values if is_floating(values) else np.zeros(values.shape, bool)
    return missing if column.missing is None else missing | column.missing  # type: ignore[return-value]


def _masks_single_values(
    read: On, table: Mapping[Hashable, Any], row_options: Iterable[Hashable]
) -> bool:
    """It is then for the mask, or the weights, to say which columns are empty."""
    truth, names = table[read.names[0]], (read.mask, read.sample_weight, *row_options)
    filters = [table[name] for name in names if name in table]
    return isinstance(truth, Column) and truth.ndim > 1 and any(x.ndim > 1 for x in filters)


def _has_columns(name: Hashable, entry: Any) -> bool:
    return isinstance(entry, Column) and (entry.ndim == 2 or isinstance(name, NameList))


def _filled_columns(array: Column) -> Positions:
    """If none has a value they all stay, and each row is then a gap."""
    is_filled = ~is_missing(array).reshape(-1, array.shape[-1]).all(axis=0)
    return np.flatnonzero(is_filled | ~is_filled.any())


def _columns_at(array: Column, positions: Positions) -> Column:
    missing = None if array.missing is None else array.missing[..., positions]
    return Column(array.name, array.values[..., positions], missing).squeezed()


def _option(metric: Metric, name: str) -> Any:
    """As it reaches the innermost metric."""
    return _option(metric.parts[0], name) if metric.parts else metric.options.get(name)


# Scores of classes.


def _without_padding(
    read: On, table: Mapping[Hashable, Any], used: Mapping[Hashable, Positions]
) -> dict[Hashable, Positions]:
    """Padding is the last columns of scores, if they give no chance to classes that never occur."""
    truth_name, scores_name = read.names
    truth, scores, positions = table[truth_name], table[scores_name], used[scores_name]
    if not (isinstance(truth, Column) and scores.ndim == 2 and is_floating(scores.values)):
        return {}
    is_soft = _option(read, "soft_labels") and not _option(read, "multilabel")
    if not (truth.ndim == 1 or (is_soft and truth.shape == scores.shape)):
        return {}

    filled = np.asarray(scores.values)[~is_missing(scores).all(axis=1)][:, positions]
    are_probabilities = np.all(abs(filled.sum(axis=1) - 1) <= SUM_TOLERANCE)
    has_chance = (filled != (0 if are_probabilities else -np.inf)).any(axis=0)
    needed = max(np.flatnonzero(has_chance).max(initial=0) + 1, 2)
    if truth.ndim == 2:
        occurring = np.flatnonzero(((truth.values != 0) & ~is_missing(truth)).any(axis=0))
        end = max(positions[:needed].max(), occurring.max(initial=0)) + 1
        return {name: used[name][used[name] < end] for name in read.names}
    if is_soft:
        return {scores_name: positions[:needed]}

    labels = np.unique(np.asarray(truth.values)[~is_missing(truth)])
    if classes := _class_of_each_column(read, scores):
        occurring = np.flatnonzero([label in labels.tolist() for label in classes])
        up_to_last = (positions <= occurring.max(initial=0)).sum()
        return {scores_name: positions[: max(needed, up_to_last)]}

    # Without `labels=`, whole numbers that are all columns of the task are taken to name them.
    are_positions = not is_text(labels) and np.isin(labels, positions).all()
    greatest = int(labels.max(initial=0)) if are_positions else 0
    up_to_greatest = (positions <= greatest).sum()
    positions = positions[: max(needed, len(labels), up_to_greatest)]
    # Labels that leave out a class would be read as places among the columns that are left.
    skips_a_column = greatest > 0 and up_to_greatest <= greatest
    if len(labels) < len(positions) and skips_a_column:
        raise ValueError(
            f"{scores.name} has values in the columns {positions.tolist()}, and {truth.name} has "
            f"the labels {labels.tolist()}, so there is no telling which column is whose. Pass "
            "labels= with the class of every column, or number each task's classes from 0 and put "
            "their columns first."
        )
    return {scores_name: positions}


def _class_of_each_column(read: On, scores: Column) -> Sequence[Hashable]:
    """The option `labels`, if it has one for every column. Otherwise none."""
    labels = checked_labels(_option(read, "labels")) or ()
    return labels if len(labels) == scores.shape[-1] else ()


# What is left keeps its meaning.


def _check_columns_pair_up(
    read: On, table: Mapping[Hashable, Any], used: Mapping[Hashable, Positions]
) -> None:
    arrays = [name for name in read.names if name in used]
    for name in arrays[1:]:
        first, other = table[arrays[0]], table[name]
        if first.shape == other.shape and not np.array_equal(used[arrays[0]], used[name]):
            raise ValueError(
                f"{first.name} has values in the columns {used[arrays[0]].tolist()}, but "
                f"{other.name} in {used[name].tolist()}. They are scored column by column, so "
                "leave the same ones empty in both."
            )


def _told_of_cuts(
    metric: Any, table: Mapping[Hashable, Any], cut: Mapping[Hashable, Positions]
) -> Metric:
    """With an `_OnUsedColumns` for each `on` in it whose arrays have been `cut` to some columns."""
    if not any(name in cut for name in metric.entries):
        return metric
    if hasattr(metric, "metrics"):  # From `derive`.
        return replace(metric, metrics=tuple(_told_of_cuts(x, table, cut) for x in metric.metrics))
    if not isinstance(metric, On):  # From `per` or `mean_over`.
        return replace(metric, inner=_told_of_cuts(metric.inner, table, cut))
    name = metric.names[-1]
    if name not in cut:
        return metric
    positions = tuple(cut[name].tolist())
    if classes := _class_of_each_column(metric, table[name]):
        metric = metric.bound({"labels": tuple(classes[i] for i in positions)})
    if positions == tuple(range(len(positions))):
        return metric
    fields = metric.name, metric.inner, metric.names, metric.sample_weight, metric.mask
    return _OnUsedColumns(*fields, positions, options=metric.options)


@dataclass(frozen=True, eq=False, repr=False)
class _OnUsedColumns(On):
    """It names a value for each column by the position that the column had."""

    positions: tuple[int, ...]

    def recipe(self, arguments: Arguments) -> Recipe:
        recipe = super().recipe(arguments)
        traits = recipe.traits
        # A lone column has lost its axis, but its value is still that of one column among several.
        is_lone = len(self.positions) == len(self.names) == 1 and not _option(self, "pooled")
        if not (traits.by_column or is_lone):
            return recipe
        if traits.slice_names:  # Each column has several entries, as of several quantiles.
            traits = replace(traits, slice_names=(self.positions, *traits.slice_names[1:]))
        elif traits.entry_names is None:
            traits = replace(traits, entry_names=self.positions)
        return replace(recipe, traits=traits)
