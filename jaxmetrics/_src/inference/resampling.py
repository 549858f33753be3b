"""The steps that `bootstrap`, `compare`, `subgroups` and `benchmark` share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding
from jaxtyping import Float, UInt32

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.core.programs import Effort, is_traced, placement_of, run
from jaxmetrics._src.core.types import AnyArray, Data
from jaxmetrics._src.engine.metric import Metric
from jaxmetrics._src.engine.recipes import Traits, common_traits
from jaxmetrics._src.inference.evidence import Asked, evidence_of
from jaxmetrics._src.inference.prepared import prepare
from jaxmetrics._src.inference.replicates import Schedule, start_replicates
from jaxmetrics._src.inference.study import (
    UNNAMED,
    Model,
    RowArguments,
    planned_models,
    read_study,
    warn_of_unequal_masks,
)
from jaxmetrics._src.inputs.call import Shared
from jaxmetrics._src.intervals.evidence import Evidence
from jaxmetrics._src.intervals.reports import Report, Request, pair_rows
from jaxmetrics._src.intervals.rule import IntervalRule
from jaxmetrics._src.results.types import Comparison
from jaxmetrics._src.summaries.base import Need, Wanted
from jaxmetrics._src.summaries.callers import raising_callers_errors


class Compared(NamedTuple):
    """What is set against what: the models, or with `are_slices` the one model's slices."""

    names: Sequence[Any] = (UNNAMED,)
    pairs: Sequence[tuple[Any, Any]] = ()
    are_slices: bool = False


class Resampled(NamedTuple):
    """All that the device found. What is left to do is arithmetic on these few numbers."""

    metrics: list[str]
    request: Request
    evidence: list[Evidence]
    replicates: Float[AnyArray, "at_least_n_resamples models outputs"]
    rows: dict[Any, int]  # Where each of the names that are compared stands in the tables.
    pairs: Sequence[tuple[Any, Any]]
    placement: Sharding | None

    def report(self) -> Report:
        pairs = pair_rows(self.rows, self.pairs)
        return Report.of(
            self.metrics, self.request, self.evidence, self.replicates, pairs, self.placement
        )

    def comparison(self) -> Comparison:
        return self.report().comparison(self.rows, self.pairs, self.request.rules)


def resample(
    key: UInt32[AnyArray, " 2"],
    metrics: Mapping[str, Metric],
    given: Mapping[Any, Sequence[Data]],
    options: RowArguments,
    schedule: Schedule,
    rules: IntervalRule | Sequence[IntervalRule],
    compared: Compared = Compared(),  # noqa: B008 (it is immutable)
    shared: Shared | None = None,
) -> Resampled:
    """`given` holds each model's arguments by name. `rules` are one, or one for each metric."""

    def check_size(outputs: int) -> None:
        size = schedule.n_resamples * (len(compared.names) + len(compared.pairs)) * outputs
        check_cells("The replicates", size, "Ask for fewer resamples, values or pairs of models.")

    check_size(len(metrics))
    models = planned_models(metrics.values(), given, options, shared or Shared())
    if any(x.needs_float64 for model in models.values() for x in model.plan.traits) and not (
        jax.enable_x64.value or backends.is_tracing()
    ):
        with backends.in_float64():
            wide = resample(key, metrics, given, options, schedule, rules, compared, shared)
        return wide._replace(request=wide.request._replace(narrows=True))
    rules = rules_of(metrics, list(models.values()), options, rules)
    study = read_study(models, options)
    rules = [replace(rule, unit=study.design.sampler.unit) for rule in rules]
    if not (compared.are_slices or study.paired_by_id) and warn_of_unequal_masks(models):
        rules = [replace(rule, shows_units=True) for rule in rules]
    places = range(len(compared.names)) if compared.are_slices else study.places
    rows = dict(zip(compared.names, places, strict=True))

    # NaN marks what is undefined or unknown in these steps, and is no fault to be debugged.
    with jax.debug_nans(False), raising_callers_errors():
        prepared = prepare(study)
        draw = start_replicates(study.design, prepared, key, schedule)
        asked = Asked(
            study.design,
            tuple(rule.needs_influence for rule in rules),
            tuple(rule.counts_only_trials for rule in rules),
            compared.are_slices,
        )
        evidence = run(
            evidence_of, asked, prepared, pair_rows(rows, compared.pairs), effort=Effort.SET_UP
        )
        check_size(
            sum(x.sizes.shape[1] for x in evidence) // (len(rows) if compared.are_slices else 1)
        )
        found = evidence, draw()
        evidence, replicates = found if is_traced(found) else jax.device_get(found)

    slice_axes = tuple(len(x.formula.slice_shape) for x in study.design.computations[0].outputs)
    request = Request(tuple(rules), slice_axes, schedule.n_resamples, compared.are_slices)
    return Resampled(
        list(metrics),
        request,
        evidence,
        replicates,
        rows,
        compared.pairs,
        placement_of(study.stacks),
    )


def rules_of(
    names: Collection[str],
    models: Sequence[Model],
    options: RowArguments,
    asked: IntervalRule | Sequence[IntervalRule],
) -> list[IntervalRule]:
    """The rule of each metric, if it can be followed."""
    asked = [asked] * len(names) if isinstance(asked, IntervalRule) else asked
    plan = models[0].plan
    method = [Wanted(Need.INFLUENCE, f'method="{asked[0].method}"')] * asked[0].needs_influence
    plan.check_usable(names, options.wanted + method)
    terms = plan.computation.terms
    by_metric = list(zip(*(model.plan.traits for model in models), strict=True))
    for name, traits in zip(names, by_metric, strict=True):
        _check_same_entries(name, traits)
    return [
        rule.of_metric(common_traits(traits), any(terms[i].summary.opaque for i in output.terms))
        for rule, traits, output in zip(asked, by_metric, plan.computation.outputs, strict=True)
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
