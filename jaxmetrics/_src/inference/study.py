"""A study is the models' data, read and checked, with the choice of how to resample it."""

import contextlib
import functools
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics._src.core.limits import warn
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.engine.computation import Computation
from jaxmetrics._src.engine.metric import Metric, call_data
from jaxmetrics._src.engine.plan import Plan, plan_for, wanted_by_rows
from jaxmetrics._src.inference.designs import (
    PopulationData,
    sampler_for,
    sampler_of_kinds,
    sampling_ids,
    units_within_slices,
)
from jaxmetrics._src.inference.pairing import CommonRows, paired_by_id
from jaxmetrics._src.inputs.arguments import flag
from jaxmetrics._src.inputs.batch import Batch, fine_bucket, padded
from jaxmetrics._src.inputs.call import CallData, Shared, entry, has_entry
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.sampling.base import Sampler
from jaxmetrics._src.summaries.base import Need, Wanted

UNNAMED = object()  # The one model of a `bootstrap`.


class RowArguments(NamedTuple):
    """The options of a call that run along the rows. With a table they may be entries' names."""

    sample_weight: PerRow | None = None
    mask: PerRow | None = None
    strata: PerRow | None = None
    groups: PerRow | None = None
    block_size: int | None = None
    pairable: bool = True

    @property
    def wanted(self) -> list[Wanted]:
        """Strata and blocks ask for nothing, since a resample keeps as many rows as the data."""
        groups = [] if self.groups is None else [Wanted(Need.FEWER_ROWS, "groups=")]
        return (
            wanted_by_rows(weights=self.sample_weight is not None, mask=self.mask is not None)
            + groups
        )


class Model(NamedTuple):
    data: CallData
    plan: Plan


@dataclass(frozen=True)
class Design:
    """The static part of a study."""

    computations: tuple[Computation, ...]  # One for each stack of models.
    levels: tuple[tuple[int | None, ...], ...]  # Of each of their inputs.
    sampler: Sampler
    # Whether no unit and no stratum spans two slices, so that each slice is a study of its own.
    units_within_slices: bool


class Study(NamedTuple):
    design: Design
    stacks: list[list[Batch]]  # The models of one stack share their part of a program.
    population: PopulationData
    places: list[int]  # Where each model stands when the stacks are laid end to end.
    paired_by_id: bool  # And not by position.


def planned_models(
    metrics: Collection[Metric],
    given: Mapping[Any, Sequence[Data]],
    options: RowArguments,
    shared: Shared,
) -> dict[Any, Model]:
    """`given` holds each model's arguments, under the name that errors give the model."""
    if len(given) > 1 and isinstance(options.mask, str):
        shared.same_mask = not any(has_entry(x[-1], options.mask) for x in given.values())

    def planned(name: object, data: CallData) -> Model:
        with blaming(name):
            return Model(data, plan_for(metrics, data))

    models, label_counts = {}, set()
    for name, own in given.items():
        models[name] = planned(
            name, call_data(metrics, own, options.sample_weight, options.mask, shared)
        )
        label_counts.add(sum(map(len, shared.labels.values())))
    if len(label_counts) == 1:  # The classes did not grow after the first model.
        return models
    # A later model predicted a class that the earlier ones must have a place for too.
    return {name: planned(name, model.data) for name, model in models.items()}


def read_study(models: Mapping[Any, Model], options: RowArguments) -> Study:
    batches = []
    for name, model in models.items():
        with blaming(name):
            batches.append(model.plan.batch_of(model.data))
    batches, moved = _paired(models, options, batches)
    *_, (data, plan) = models.values()  # Unless rows moved, any one model's ids will do.
    masks = [model.data.mask for model in models.values()]
    if moved:
        n_rows, ids, mask = batches[0].length, moved.ids, moved.mask_of_any(masks)
    else:
        n_rows = _common_rows(models)
        ids = sampling_ids(data, plan.unit_ids, options.strata, options.groups)
        common_length([data.column(plan.inputs.each[0].source), *ids.values()])
        mask = data.mask if data.shared.same_mask else _mask_of_any(masks)
    population = PopulationData.of(n_rows, mask, ids)
    within = (
        options.block_size is None
        and not moved
        and units_within_slices(list(models.values()), ids, population.host_mask)
    )

    plans, opaque = [model.plan for model in models.values()], plan.computation.opaque
    if not opaque:
        batches, kept, bound = padded((batches, population.mask, population.ids), fine_bucket)
        population = population._replace(mask=kept, ids=bound)
    lists_rows = any(term.summary.needs_draws for term in plan.computation.terms)
    sampler = sampler_for(
        population,
        ids,
        batches[0].length,
        options.block_size,
        in_place=opaque,
        lists_rows=lists_rows,
    )
    if not flag({"pairable": options.pairable}, "pairable") and options.block_size is None:
        sampler = sampler_of_kinds(plans, batches, ids, n_rows) or sampler

    # Models that differ only in their numbers form a stack, which is compiled once.
    stacks: dict[Hashable, list[int]] = {}
    for i, (plan, batch) in enumerate(zip(plans, batches, strict=True)):
        leaves, structure = jax.tree.flatten(batch)
        types = ((np.shape(x), getattr(x, "dtype", None)) for x in leaves)
        stacks.setdefault((plan.computation, structure, *types), []).append(i)
    stack_plans = [plans[members[0]] for members in stacks.values()]
    levels = tuple(tuple(x.levels for x in plan.inputs.each) for plan in stack_plans)
    design = Design(tuple(plan.computation for plan in stack_plans), levels, sampler, within)
    places = np.argsort([i for members in stacks.values() for i in members]).tolist()
    stacked = [[batches[i] for i in members] for members in stacks.values()]
    return Study(design, stacked, population, places, moved is not None)


def _mask_of_any(masks: Sequence[Column | None]) -> Column:
    """Of the rows that any model keeps a part of."""
    kept = (reduced(x.values != 0) for x in masks if x)
    return Column("mask", functools.reduce(operator.or_, kept))


def _paired(
    models: Mapping[Any, Model], options: RowArguments, batches: list[Batch]
) -> tuple[list[Batch], CommonRows | None]:
    """`paired_by_id`, if the models' own tables hold ids. Each model's are checked as if alone."""
    (data, plan), *others = models.values()
    given = {"strata": options.strata, "groups": options.groups}
    names = {*plan.unit_ids, *(x for x in given.values() if isinstance(x, str))}
    if not any(has_entry(model.data.given[-1], name) for model in others for name in names):
        return batches, None
    ids_by_model = {}
    for name, (data, plan) in models.items():
        with blaming(name):
            ids_by_model[name] = {k: data.resolved(x) for k, x in given.items() if x is not None}
            ids_by_model[name] |= {repr(key): entry(data.given, key) for key in plan.unit_ids}
    check_each = functools.partial(_check_ids, models, options)
    return paired_by_id(ids_by_model, batches, check_each)


def _check_ids(models: Mapping[Any, Model], options: RowArguments) -> None:
    for name, (data, plan) in models.items():
        with blaming(name):
            ids = sampling_ids(data, plan.unit_ids, options.strata, options.groups)
            n_rows = common_length([data.column(plan.inputs.each[0].source), *ids.values()])
            on_host = {k: replace(x, values=jax.device_get(x.values)) for k, x in ids.items()}
            PopulationData.of(n_rows, data.mask, on_host)


@contextlib.contextmanager
def blaming(model: object) -> Iterator[None]:
    """Name the model, if it has a name, in errors about its data."""
    try:
        yield
    except ValueError as error:
        if model is UNNAMED:
            raise
        raise ValueError(f"Model {model!r}: {error}") from None


def _common_rows(models: Mapping[Any, Model]) -> int:
    (first, rows), *others = (
        (name, len(data.column(plan.inputs.each[0].source).values))
        for name, (data, plan) in models.items()
    )
    for name, own in others:
        if own != rows:
            raise ValueError(
                f"Model {name!r} has {own} rows, but model {first!r} has {rows}. A comparison is "
                "paired, so every model needs one entry for each of the same rows."
            )
    return rows


def warn_of_unequal_masks(models: Mapping[Any, Model]) -> bool:
    """Whether the models' own masks may keep different rows. If the host sees it, it warns."""
    (first, leader), *others = models.items()
    unknown = False
    for name, model in others:
        for ours, theirs in zip(leader.plan.inputs.scopes, model.plan.inputs.scopes, strict=False):
            for a, b in zip(leader.data.masks_of(ours), model.data.masks_of(theirs), strict=False):
                if a.values is b.values:
                    continue
                if not (a.on_host and b.on_host):
                    unknown = True
                elif not np.array_equal(a.values != 0, b.values != 0):
                    warn(
                        f"Models {first!r} and {name!r} are scored on different rows, since their "
                        f"{a.name} differs. Their difference then reflects which rows each keeps. "
                        "To compare like with like, pass one mask of the rows that they all have."
                    )
                    return True
    return unknown
