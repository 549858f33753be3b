"""`bootstrap`, `compare` and `subgroups`, which all take the same steps from data to intervals.

A resample is never built as rows. It is a count for each unit (a row or a group), and a
replicate is the metric with those counts as weights. For the mean of [1, 2, 3, 10]:

    the data      counts [1, 1, 1, 1]    estimate   (1 + 2 + 3 + 10) / 4 = 4
    a resample    counts [2, 0, 1, 1]    replicate  (2 + 0 + 3 + 10) / 4 = 3.75

So whatever does not depend on the weights, such as the sort of an AUROC, is done only once. Each
entry point checks its options and calls `resample`, which takes the first five of these steps:

1. Plan (`planned_models`). Each metric states its summaries of the data, and its formula of them.
   `rules_of` settles the method of each metric's interval.
2. Read (`read_study`, in study.py). The columns are checked and padded, and a sampler is chosen.
   The result is a `Study`.
3. Prepare (`prepare`, in replicates.py). One program finds the units, does each summary's work that
   needs no counts, and leaves it in the form that replicates take: its kernel.
4. Estimate (`find_evidence`, in evidence.py). A second program gives each metric's `Evidence`: its
   value on the data itself, how many units it rests on, and the moments of their influence.
5. Replicate (`start_replicates`, in replicates.py). A third loops over chunks of resamples. It
   draws their counts, gives them to the kernels, and applies the formulas.
6. Report (intervals/reports.py). The `ReplicateTable` of steps 4 and 5 is small, so NumPy makes the
   intervals from it, unless it is traced. The default method is in intervals/expanded.py.

`compare` is the same with several models, all scored on each resample. `subgroups` has one model,
whose metrics are computed by slice, and compares the slices.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import UInt32

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import check_fits
from jaxmetrics._src.core.programs import is_traced, placement_of
from jaxmetrics._src.core.types import AnyArray, Data, Key, PerRow
from jaxmetrics._src.engine.callers import named_metrics
from jaxmetrics._src.engine.metric import Function, Metric, Metrics
from jaxmetrics._src.engine.plan import Plan
from jaxmetrics._src.engine.recipes import Traits, common_traits
from jaxmetrics._src.inference.evidence import find_evidence
from jaxmetrics._src.inference.replicates import Schedule, prepare, start_replicates
from jaxmetrics._src.inference.study import (
    UNNAMED,
    RowArguments,
    planned_models,
    read_study,
    warn_of_unequal_masks,
    warn_of_unequal_rows,
)
from jaxmetrics._src.inputs.call import CallData, Shared, entry, entry_names, has_entry
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.ids import HostIds, on_device
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.intervals.methods import Alternative, IntervalRule, Method
from jaxmetrics._src.intervals.reports import ReplicateTable, pair_rows, pairs_of
from jaxmetrics._src.metrics.wrappers import per_code
from jaxmetrics._src.results.types import Comparison, Interval, Intervals
from jaxmetrics._src.sampling.bits import key_words
from jaxmetrics._src.summaries.base import Need
from jaxmetrics._src.summaries.callers import raising_callers_errors

# --------------------------------------------------------------------------------------------------
# The steps that every entry point shares
# --------------------------------------------------------------------------------------------------


def resample(
    key: UInt32[AnyArray, " 2"],
    metrics: Mapping[str, Metric],
    given: Mapping[Any, Sequence[Data]],
    options: RowArguments,
    schedule: Schedule,
    rule: IntervalRule,
    pairs: Sequence[tuple[Any, Any]] = (),
    *,
    slices: Sequence[Any] | None = None,
    shared: Shared | None = None,
) -> ReplicateTable:
    """Score every model on the data and on each resample of it.

    `given` holds each model's arguments, by its name. `pairs` names the models that will be
    compared. With `slices`, it is the one model's slices of those names that will be.
    """
    names = list(given) if slices is None else slices

    def check_size(outputs: int) -> None:
        size = schedule.n_resamples * (len(names) + len(pairs)) * outputs
        check_fits("The replicates", size, "Ask for fewer resamples, values or pairs of models.")

    # 1. Plan what each metric reads and computes, and settle the method of its interval.
    check_size(len(metrics))
    models = planned_models(metrics.values(), given, options, shared or Shared())
    plans = [plan for _, plan in models.values()]
    needs_float64 = any(x.needs_float64 for plan in plans for x in plan.traits)
    if needs_float64 and not (jax.enable_x64.value or backends.is_tracing()):
        with backends.in_float64():
            wide = resample(
                key, metrics, given, options, schedule, rule, pairs, slices=slices, shared=shared
            )
        return replace(wide, narrows=True)
    rules = rules_of(metrics, plans, options, rule)

    # 2. Read and check the data, and choose the sampler.
    study = read_study(models, options)
    design = study.design
    rules = [replace(x, unit=design.sampler.unit) for x in rules]
    if slices is None and not study.paired_by_id and warn_of_unequal_masks(models):
        rules = [replace(x, shows_units=True) for x in rules]
    if study.paired_by_id and options.groups is None:
        warn_of_unequal_rows(models, metrics, int(study.population.n_rows))
    rows = dict(zip(names, study.places if slices is None else range(len(names)), strict=True))

    # NaN marks what is undefined or unknown in these steps, and is no fault to be debugged.
    with jax.debug_nans(False), raising_callers_errors():
        # 3. Do what all the replicates share, such as sorting. Their loop starts to compile.
        prepared = prepare(study)
        run_loop = start_replicates(design, prepared, key, schedule)

        # 4. Meanwhile, find the estimates, and how much data each rests on.
        evidence = find_evidence(
            design, prepared, rules, pair_rows(rows, pairs), rows_are_slices=slices is not None
        )
        n_outputs = sum(x.sizes.shape[1] for x in evidence)  # Known only now.
        check_size(n_outputs if slices is None else n_outputs // len(slices))

        # 5. Draw the resamples, and score them.
        replicates = run_loop()
        if not is_traced((evidence, replicates)):
            evidence, replicates = jax.device_get((evidence, replicates))

    return ReplicateTable(
        replicates,
        schedule.n_resamples,
        evidence,
        tuple(rules),
        design.computations[0].slice_axes,
        metrics={name: i for i, name in enumerate(metrics)},
        rows=rows,
        placement=placement_of(study.stacks),
        rows_are_slices=slices is not None,
    )


def rules_of(
    names: Collection[str], plans: Sequence[Plan], options: RowArguments, asked: IntervalRule
) -> list[IntervalRule]:
    """The rule of each metric, from each model's plan. One that cannot be followed is refused."""
    plan = plans[0]
    of_method = [Need("influence", f'method="{asked.method}"')] if asked.needs_influence else []
    plan.check_usable(names, options.needs + of_method)
    terms = plan.computation.terms
    by_metric = list(zip(*(x.traits for x in plans), strict=True))
    for name, traits in zip(names, by_metric, strict=True):
        _check_same_entries(name, traits)
    return [
        asked.of_metric(common_traits(traits), any(terms[i].summary.opaque for i in output.terms))
        for traits, output in zip(by_metric, plan.computation.outputs, strict=True)
    ]


def _check_same_entries(metric: str, by_model: Sequence[Traits]) -> None:
    """Entries are compared by position, so the models must name them alike."""
    named = dict.fromkeys((*x.slice_names, x.entry_names or ()) for x in by_model)
    spelt = [[list(axis) for axis in axes if axis] for axes in named if any(axes)]
    if len(spelt) > 1:
        raise ValueError(
            f"{metric!r} has the entries {spelt[0]} for one model, and {spelt[1]} for another. "
            "Give every model the same ones, in the same order."
        )


# --------------------------------------------------------------------------------------------------
# One model
# --------------------------------------------------------------------------------------------------


class _Options(TypedDict, total=False):
    n_resamples: int
    confidence_level: float
    method: Method
    sample_weight: PerRow | None
    mask: PerRow | None
    strata: PerRow | None
    groups: PerRow | None
    block_size: int | None
    simultaneous: bool
    alternative: Alternative
    batch: int | None
    mesh: Mesh | None
    progress: bool
    pairable: bool


@overload
def bootstrap(
    key: Key, metrics: Function, *data: Data, **options: Unpack[_Options]
) -> Interval: ...
@overload
def bootstrap(
    key: Key,
    metrics: Sequence[Function] | Mapping[str, Function],
    *data: Data,
    **options: Unpack[_Options],
) -> Intervals: ...
def bootstrap(
    key: Key,
    metrics: Metrics,
    *data: Data,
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
) -> Interval | Intervals:
    """Estimate metrics with confidence intervals, all from the same resamples.

    A replicate draws n of the n unmasked rows, uniformly with replacement. The key fixes which:
    they are those of `resamples`, whatever the metrics and the data. Replicates on which a metric
    is undefined are left out of its interval and counted in `n_undefined`.

    Args:
        key: A PRNG key or an integer seed.
        metrics: One function, a list of them, or a dict of name to function. Bind options with
            `functools.partial`. A JAX function of your own is given the counts if it has a
            parameter named `sample_weight`. Otherwise it is given the drawn rows, which rules out
            `mask`, `groups`, `sample_weight`, and the methods `"expanded"` and `"bca"`.
        *data: The arguments of every metric, such as `y_true, y_pred`.
        n_resamples: The number of replicates.
        confidence_level: The share of data sets in which the interval should hold the true value.
        method: `"expanded"` is BCa, widened where few units, few mistakes or a bias make that too
            narrow. `"bca"`, `"percentile"` and `"basic"` are the textbook's. `"auto"` is
            `"expanded"`, but percentile for a plain function of your own.
        sample_weight: Multiplies each row's count. A row is one observation whatever its weight.
        mask: False for rows that do not exist.
        strata: An id for each row. Every replicate keeps the size of each stratum.
        groups: An id for each row. Rows that share one are drawn together, within strata if both
            are given.
        block_size: For rows in time order: draw circular blocks of this many consecutive rows.
        simultaneous: Make all the entries of each metric, such as a curve's, hold at once.
        alternative: `"less"` gives only an upper limit, and `"greater"` only a lower one.
        batch: The most replicates that run at once on a device. It changes no resample.
        mesh: Devices to spread the replicates over. It changes no resample.
        progress: Show a bar, and let Ctrl-C stop the run. Not under `jit` or `vmap`.
        pairable: With False, the draws may depend on the data, which makes metrics of decisions
            many times faster. The intervals are as valid, but pair with no other call's.

    Returns:
        An `Interval` for one function. Otherwise a mapping of name to `Interval`, which prints as
        a table.

    >>> y_true = [0, 1, 1, 0, 1, 0, 1, 1]
    >>> y_pred = [0.2, 0.9, 0.4, 0.6, 0.7, 0.1, 0.8, 0.3]
    >>> auroc = jm.bootstrap(0, jm.auroc, y_true, y_pred, strata=y_true)
    >>> print(f"{auroc.estimate:.2f} up to {auroc.high:.2f}")
    0.87 up to 1.00
    """
    key = key_words(key)
    schedule = Schedule.checked(n_resamples, batch, mesh, progress)
    rows = RowArguments(sample_weight, mask, strata, groups, block_size, pairable=pairable)
    rule = IntervalRule.checked(method, confidence_level, None, alternative, simultaneous)
    table = resample(key, named_metrics(metrics), {UNNAMED: data}, rows, schedule, rule)
    intervals = table.intervals()
    return intervals if isinstance(metrics, Sequence | Mapping) else next(iter(intervals.values()))


# --------------------------------------------------------------------------------------------------
# Several models on the same resamples
# --------------------------------------------------------------------------------------------------


def compare(
    key: Key,
    metrics: Metrics,
    y_true: Data | None,
    predictions: Mapping[str, Data] | Data,
    baseline: str | None = None,
    correction: Literal["holm"] | None = "holm",
    *,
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
    """Score several models on the same resamples, and test their differences.

    By the default method, a p-value is below alpha exactly when the `1 - alpha` interval leaves
    out zero. By the others it is `min(1, 2 (1 + min(#{d <= 0}, #{d >= 0})) / (B + 1))` over the B
    defined differences d. The options that are not described here are those of `bootstrap`.

    Args:
        y_true: The truth, shared by the models, or None for metrics of one argument.
        predictions: Each model's `y_pred`, by name: a dict, or a pandas, polars or Arrow table.
        baseline: A model to compare each of the others with. By default all pairs are compared.
        correction: `"holm"` adjusts the p-values over the pairs, for each metric apart. With
            `None`, `p_adjusted` is `p_value`. It leaves the intervals as they are.
        simultaneous: Make all the differences of each metric hold at once. By the default method
            `p_value` is then adjusted to match, and `p_adjusted` is the same.

    Returns:
        `scores[model][metric]`, an `Interval`, and `differences[b, a][metric]`, which holds b less
        a with `p_value` and `p_adjusted`. Either order of a pair can be looked up.
        `ranks[model][metric]` is the model's place.

    >>> y_true = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    >>> models = {"old": [2.0, 0.0, 5.0, 3.0, 8.0, 4.0], "new": [1.5, 2.0, 3.0, 3.5, 5.0, 6.5]}
    >>> gain = jm.compare(0, [jm.mae], y_true, models).differences["new", "old"]["mae"]
    >>> print(f"{gain.estimate:.2f}, p = {gain.p_value:.4f}")
    -1.58, p = 0.0101
    """
    key = key_words(key)
    schedule = Schedule.checked(n_resamples, batch, mesh, progress)
    if not (names := entry_names(predictions)):
        raise ValueError(
            "predictions must be a dict of model name to y_pred, or a table with a column for each "
            "model, and not empty."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"Two columns of predictions have one name: {names}. Rename one.")
    pairs = pairs_of(names, baseline, "models")
    truth = () if y_true is None else (y_true,)
    models = {name: (*truth, entry([predictions], name)) for name in names}
    rows = RowArguments(sample_weight, mask, strata, groups, block_size, pairable=pairable)
    rule = IntervalRule.checked(method, confidence_level, correction, alternative, simultaneous)
    table = resample(key, named_metrics(metrics), models, rows, schedule, rule, pairs)
    return table.comparison(pairs)


# --------------------------------------------------------------------------------------------------
# One model's subgroups
# --------------------------------------------------------------------------------------------------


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
    pairs = pairs_of(names, baseline, "values of by")
    sliced = {name: per_code(x, "by", len(names)) for name, x in named_metrics(metrics).items()}
    rows = RowArguments(
        sample_weight, mask, strata, groups, block_size, pairable=pairable, slice_codes=codes
    )
    table = resample(
        key, sliced, {UNNAMED: data}, rows, schedule, rule, pairs, slices=names, shared=call.shared
    )
    return table.comparison(pairs)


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
    names = (tuple(of_entry[i] for of_entry, i in zip(values, row, strict=True)) for row in present)
    return tuple(names), joined


def _names_entries(call: CallData, by: PerRow) -> bool:
    """Whether a list holds the names of a table's entries, and not a value for each row."""
    is_list_of_text = isinstance(by, list | tuple) and all(isinstance(x, str) for x in by)
    if not (is_list_of_text and by and any(map(entry_names, call.given))):
        return False
    known = {x for x in set(by) if any(has_entry(table, x) for table in call.given)}
    # With some unknown names, it is the error about those that helps.
    return len(known) == len(by) or (bool(known) and len(entry(call.given, min(known))) != len(by))


def _coded(call: CallData, by: PerRow, name: str) -> tuple[tuple[Hashable, ...], np.ndarray]:
    """`_subgroups_of` for one column."""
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
    """Which rows the mask keeps, or all of them if it is traced."""
    if call.mask is None or is_traced(call.mask.values):
        return np.ones(len(by.values), bool)
    common_length([by, call.mask])
    return reduced(jax.device_get(call.mask.values) != 0)
