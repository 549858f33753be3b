"""One model's metrics by subgroup, and the differences between the subgroups."""

from collections.abc import Hashable
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Data, Key, PerRow
from jaxmetrics._src.engine.callers import named_metrics
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.inference.replicates import Schedule
from jaxmetrics._src.inference.resampling import Compared, resample
from jaxmetrics._src.inference.study import UNNAMED, RowArguments
from jaxmetrics._src.inputs.call import CallData, entry, entry_names, has_entry
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.ids import HostIds, on_device
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.intervals.reports import pairs_of
from jaxmetrics._src.intervals.rule import Alternative, IntervalRule, Method
from jaxmetrics._src.metrics.wrappers import per_code
from jaxmetrics._src.results.types import Comparison
from jaxmetrics._src.sampling.keys import key_words


def subgroups(
    key: Key,
    metrics: Metrics,
    *data: Data,
    by: PerRow,
    baseline: Hashable | None = None,
    correction: Literal["holm"] | None = "holm",
    n_resamples: int = 9999,
    confidence_level: float = 0.95,
    method: Method = "auto",
    sample_weight: PerRow | None = None,
    mask: PerRow | None = None,
    strata: PerRow | None = None,
    groups: PerRow | None = None,
    block_size: int | None = None,
    simultaneous: bool = False,
    alternative: Alternative = "two-sided",
    batch: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
    pairable: bool = True,
) -> Comparison:
    """Score each subgroup of the rows, and test their differences.

    All the rows are resampled together, so a subgroup's size varies and a group may span
    subgroups. Pass `by` as `strata` too if the sizes were fixed by design. A subgroup on which a
    metric is undefined is NaN, and the rest of the table stands. The options that are not
    described here are those of `bootstrap` and `compare`.

    Args:
        by: Each row's subgroup, as host data or the name of a table's entry. A list of names
            crosses those entries, and a subgroup's name is then a tuple.
        baseline: A value of `by` to compare each of the others with. By default all pairs are.

    Returns:
        What `compare` returns, with the sorted values of `by` in place of the models.

    >>> errors, site = [1.0, 2.0, 3.0, 6.0, 7.0, 8.0], list("aaabbb")
    >>> print(jm.subgroups(0, [jm.mean], errors, by=site).differences["b", "a"]["mean"].estimate)
    5.0
    """
    key = key_words(key)
    schedule = Schedule.checked(n_resamples, batch, mesh, progress)
    rule = IntervalRule.checked(method, confidence_level, correction, alternative, simultaneous)
    call = CallData(data, mask=mask)
    names, codes = _subgroups_of(call, by)
    compared = Compared(names, pairs_of(names, baseline, "values of by"), are_slices=True)
    sliced = {
        name: per_code(metric, call.shared, "by", codes, len(names))
        for name, metric in named_metrics(metrics).items()
    }
    rows = RowArguments(sample_weight, mask, strata, groups, block_size, pairable)
    return resample(
        key, sliced, {UNNAMED: data}, rows, schedule, rule, compared, call.shared
    ).comparison()


def _subgroups_of(call: CallData, by: PerRow) -> tuple[tuple[Hashable, ...], np.ndarray]:
    """The values of the unmasked rows, and each row's place among them."""
    if not _names_entries(call, by):
        return _coded(call, call.resolved(by), "by")
    values, codes = zip(*(_coded(call, entry(call.given, x), repr(x)) for x in by), strict=True)
    # A masked row may be past the last value of an entry, and is then in no subgroup.
    crossed = np.stack(codes, axis=1)
    counted = _counted(call, Column("by", codes[0]))
    present, places = np.unique(crossed[counted], axis=0, return_inverse=True)
    joined = np.full(len(crossed), len(present), np.int32)
    joined[counted] = places.ravel()
    return tuple(
        tuple(own[i] for own, i in zip(values, row, strict=True)) for row in present
    ), joined


def _names_entries(call: CallData, by: PerRow) -> bool:
    """Whether a list holds the names of a table's entries, and not a value for each row."""
    is_list_of_text = isinstance(by, list | tuple) and all(isinstance(x, str) for x in by)
    if not (is_list_of_text and by and any(map(entry_names, call.given))):
        return False
    known = {x for x in set(by) if any(has_entry(table, x) for table in call.given)}
    # With some unknown names, it is the error about those that helps.
    return len(known) == len(by) or (bool(known) and len(entry(call.given, min(known))) != len(by))


def _coded(call: CallData, by: PerRow, name: str) -> tuple[tuple[Hashable, ...], np.ndarray]:
    if by is None or is_traced(by):
        raise ValueError(
            "by must hold each row's subgroup on the host, since its values name the results. "
            "Inside jit, close over it."
        )
    call.shared.row_order.check(name, by)
    ids = HostIds.of(name, jax.device_get(by) if on_device(by) else by)
    if ids.codes.ndim != 1:
        raise ValueError(f"{name} has shape {ids.codes.shape}. Pass one value per row.")
    counted = _counted(call, ids.column)
    ids.check_none_missing(
        counted, "Give such rows a subgroup of their own, or leave them out with mask=."
    )
    if not (values := ids.in_order(counted)):
        raise ValueError(f"{name} has no unmasked row, so there is no subgroup to score.")
    return values, ids.places_among(values)


def _counted(call: CallData, by: Column) -> np.ndarray:
    if call.mask is None or is_traced(call.mask.values):
        return np.ones(len(by.values), bool)
    common_length([by, call.mask])
    return reduced(jax.device_get(call.mask.values) != 0)
