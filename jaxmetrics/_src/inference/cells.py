"""A benchmark's metrics on each of its cells, which are slices: one run of one task."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import UInt32

from jaxmetrics._src.core.numerics import flat
from jaxmetrics._src.core.types import AnyArray, Data
from jaxmetrics._src.engine.metric import Metric
from jaxmetrics._src.inference.long_table import LongTable
from jaxmetrics._src.inference.replicates import Schedule
from jaxmetrics._src.inference.resampling import Compared, resample, rules_of
from jaxmetrics._src.inference.study import RowArguments, planned_models
from jaxmetrics._src.inputs.call import Shared
from jaxmetrics._src.intervals.boards import Scored
from jaxmetrics._src.intervals.reports import ValueLayout, tables_of
from jaxmetrics._src.intervals.rule import IntervalRule
from jaxmetrics._src.intervals.suites import Cells
from jaxmetrics._src.metrics.sliced import per_code

Tables: TypeAlias = Mapping[Hashable, Sequence[Data]]


def resampled_scores(
    key: UInt32[AnyArray, " 2"],
    metrics: Mapping[str, Metric],
    long: LongTable,
    tables: Tables,
    options: RowArguments,
    schedule: Schedule,
    rule: IntervalRule,
) -> dict[str, Scored]:
    """An item's rows in all the runs are drawn together, and each task keeps its size."""
    by_cell, shared = _by_cell(metrics, long)
    repeated = long.item_of_row.max() + 1 < len(long.item_of_row)
    drawn = options._replace(
        groups=long.item_of_row if options.groups is None and repeated else options.groups,
        strata=long.task_of_row if len(long.tasks) > 1 else None,
    )
    # The influence on a cell is not that on a mean over runs, so it is not asked for.
    rule = replace(rule, skew_from_replicates=True)
    resampled = resample(key, by_cell, tables, drawn, schedule, rule, Compared(long.models), shared)
    request, evidence = resampled.request, resampled.evidence

    def cells_first(x: AnyArray) -> np.ndarray:
        """From `(..., models, outputs)`, whose outputs are cell by cell."""
        split = np.reshape(x, (*x.shape[:-1], len(long.task_of_cell), -1))
        return np.moveaxis(split, -2, 0).take(list(resampled.rows.values()), axis=-2)

    found, unit = {}, "rows" if options.groups is None else "groups"
    for i, table in enumerate(tables_of(request, evidence, resampled.replicates)):
        sizes = np.stack([cells_first(x) for x in table.sizes], axis=-1)
        cells = Cells(cells_first(table.estimate), cells_first(table.replicates), sizes)
        layout = ValueLayout.of(evidence[i].values, request.slice_axes[i], request.rules[i].traits)
        found[resampled.metrics[i]] = Scored(
            cells, replace(request.rules[i], unit=unit), layout.of_one_slice()
        )
    return found


def finished_scores(
    metrics: Mapping[str, Metric],
    long: LongTable,
    tables: Tables,
    options: RowArguments,
    rule: IntervalRule,
) -> dict[str, Scored]:
    """Each cell has one row, so there is nothing in it to resample."""
    by_cell, shared = _by_cell(metrics, long)
    models = list(planned_models(by_cell.values(), tables, options, shared).values())
    rules, outputs = rules_of(metrics, models, options, rule), models[0].plan.computation.outputs
    by_model = jax.device_get([plan.values(data) for data, plan in models])
    by_metric = jax.tree.map(lambda *x: np.stack(x), *by_model)
    found = {}
    for name, values, own_rule, output in zip(metrics, by_metric, rules, outputs, strict=True):
        axes = len(output.formula.slice_shape)
        estimate = flat(values, 1 + axes).reshape(len(models), len(long.task_of_cell), -1)
        layout = ValueLayout.of(values, axes, own_rule.traits).of_one_slice()
        found[name] = Scored(Cells(estimate.swapaxes(0, 1), None, None), own_rule, layout)
    return found


def _by_cell(metrics: Mapping[str, Metric], long: LongTable) -> tuple[dict[str, Metric], Shared]:
    shared, size = Shared(task_of_row=long.task_of_row), len(long.task_of_cell)
    sliced = {
        k: per_code(x, shared, "task and run", long.cell_of_row, size) for k, x in metrics.items()
    }
    return sliced, shared
