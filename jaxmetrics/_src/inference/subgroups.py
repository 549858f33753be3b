"""One model's metrics by subgroup, and the differences between the subgroups."""

from collections.abc import Hashable
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmetrics._src.core.compiling import is_traced
from jaxmetrics._src.core.types import Data, Key, PerRow
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.inference.intervals import Alternative, IntervalRule, Method
from jaxmetrics._src.inference.replicating import Schedule
from jaxmetrics._src.inference.running import pairs_of, resample
from jaxmetrics._src.inference.study import UNNAMED, RowArguments
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.ids import id_column
from jaxmetrics._src.inputs.readers import MISSING
from jaxmetrics._src.inputs.scopes import Scope
from jaxmetrics._src.results.types import Comparison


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
) -> Comparison:
    """Score each subgroup of the rows, and test their differences.

    All the rows are resampled together, so a subgroup's size varies and a group may span
    subgroups. Pass `by` as `strata` too if the sizes were fixed by design. A subgroup on which a
    metric is undefined is NaN, and the rest of the table stands. The options that are not
    described here are those of `bootstrap` and `compare`.

    Args:
        by: Each row's subgroup, as host data or the name of a table's entry.
        baseline: A value of `by` to compare each of the others with. By default all pairs are.

    Returns:
        What `compare` returns, with the sorted values of `by` in place of the models.

    >>> errors, site = [1.0, 2.0, 3.0, 6.0, 7.0, 8.0], list("aaabbb")
    >>> print(jm.subgroups(0, [jm.mean], errors, by=site).differences["b", "a"]["mean"].estimate)
    5.0
    """
    schedule = Schedule.checked(n_resamples, batch, mesh, progress)
    rule = IntervalRule.checked(method, confidence_level, correction, alternative, simultaneous)
    call = Arguments(data, ()).with_rows(None, mask)
    names, codes = _coded(call.resolved(by), call)
    pairs = pairs_of(names, baseline, "values of by")
    rows = RowArguments(sample_weight, mask, strata, groups, block_size, codes)
    return resample(key, metrics, {UNNAMED: data}, pairs, rows, schedule, rule).comparison(
        names, pairs, correction
    )


def _coded(by: Any, call: Arguments) -> tuple[list[Any], np.ndarray]:
    """The values of the unmasked rows, and each row's place among them, or -1 if it is masked."""
    if by is None or is_traced(by):
        raise ValueError(
            "by must hold each row's subgroup on the host, since its values name the results. "
            "Inside jit, close over it."
        )
    by = np.asarray(by) if isinstance(by, jax.Array) else by
    column: Any = id_column("by", by)
    counted = call.counted(Scope(column))
    counted = np.ones(len(column.values), bool) if counted is None else counted
    if (missing := counted & column.missing).any():
        raise ValueError(
            f"by has {MISSING}: row {missing.argmax()}. Give such rows a subgroup of their own, "
            "or leave them out with mask=."
        )
    if not counted.any():
        raise ValueError("by has no unmasked row, so there is no subgroup to score.")
    ids, first = np.unique(column.values[counted], return_index=True)
    items = by if isinstance(by, list | tuple) else np.asarray(by).ravel()
    found = [items[row] for row in np.flatnonzero(counted)[first]]
    found = [x.item() if isinstance(x, np.number | np.bool_ | np.str_) else x for x in found]
    # A categorical has an order of its own, such as that of age bands.
    listed = list(getattr(getattr(by, "cat", by), "categories", ()))
    order = sorted(
        range(len(found)),
        key=lambda i: listed.index(found[i]) if listed else (isinstance(found[i], str), found[i]),
    )
    places = np.full(column.values.max() + 1, -1, np.int32)
    places[ids[order]] = np.arange(len(ids))
    return [found[i] for i in order], np.where(counted, places[column.values], -1).astype(np.int32)
