"""A study is the models' data, read and checked, with the choice of how to resample it."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics._src.core.partials import bind
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.core.warnings import warn
from jaxmetrics._src.engine.computation import Computation
from jaxmetrics._src.engine.metric import Metric, call_data
from jaxmetrics._src.engine.plan import Plan, wanted_by_rows
from jaxmetrics._src.engine.planning import plan_for
from jaxmetrics._src.inference.designs import (
    check_nesting,
    choose_sampler,
    sampling_ids,
    units_within_slices,
)
from jaxmetrics._src.inference.pairing import paired_by_id
from jaxmetrics._src.inputs.batch import Batch
from jaxmetrics._src.inputs.binding import ColumnReader, bind_columns
from jaxmetrics._src.inputs.call import CallData, Shared
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.keys import ranked
from jaxmetrics._src.inputs.padding import fine_bucket, padded
from jaxmetrics._src.inputs.tables import entry, entry_names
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
    ids: dict[str, Batch]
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
        shared.same_mask = not any(
            options.mask in (entry_names(x[-1]) or ()) for x in given.values()
        )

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
            batches.append(model.plan.bind(model.data))
    batches, id_columns = _paired(models, options, batches)
    *_, (data, plan) = models.values()  # Unless rows moved, any one model's ids will do.
    moved, mask = id_columns is not None, None
    if id_columns is None:
        length, mask = _common_rows(models), data.mask if data.shared.same_mask else None
        id_columns = sampling_ids(data, plan, options.strata, options.groups)
        common_length([data.column(plan.inputs.each[0].source), *id_columns.values()])
    else:
        length = batches[0].length
    ids = {name: _bound_ids(x, mask) for name, x in id_columns.items()}
    check_nesting(id_columns, batches)
    within = (
        options.block_size is None
        and not moved
        and units_within_slices(list(models.values()), id_columns, batches)
    )

    plans = [model.plan for model in models.values()]
    masked = any(x.masks for batch in batches for x in batch.filters)
    if not plan.computation.opaque:
        batches, ids = padded((batches, ids), fine_bucket)
    sampler = choose_sampler(plans, batches, id_columns, options.block_size, length, masked)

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
    return Study(
        design, [[batches[i] for i in members] for members in stacks.values()], ids, places, moved
    )


def _bound_ids(ids: Column, mask: Column | None) -> Batch:
    return bind_columns([ColumnReader(ids, bind(ranked))], mask)


def _paired(
    models: Mapping[Any, Model], options: RowArguments, batches: list[Batch]
) -> tuple[list[Batch], dict[str, Column] | None]:
    """`paired_by_id`, if the models' own tables hold ids. Each model's are checked as if alone."""
    (data, plan), *others = models.values()
    given = {"strata": options.strata, "groups": options.groups}
    names = {*plan.unit_ids, *(x for x in given.values() if isinstance(x, str))}
    if not (
        others and any(names.intersection(entry_names(x.data.given[-1]) or ()) for x in others)
    ):
        return batches, None
    ids_by_model = {}
    for name, (data, plan) in models.items():
        with blaming(name):
            ids_by_model[name] = {k: data.resolved(x) for k, x in given.items() if x is not None}
            ids_by_model[name] |= {repr(key): entry(data.given, key) for key in plan.unit_ids}
    check_each = functools.partial(_check_ids, models, options, batches)
    return paired_by_id(ids_by_model, batches, check_each)


def _check_ids(models: Mapping[Any, Model], options: RowArguments, batches: list[Batch]) -> None:
    for (name, (data, plan)), batch in zip(models.items(), batches, strict=True):
        with blaming(name):
            columns = sampling_ids(data, plan, options.strata, options.groups)
            common_length([data.column(plan.inputs.each[0].source), *columns.values()])
            columns = {k: replace(x, values=jax.device_get(x.values)) for k, x in columns.items()}
            for column in columns.values():
                _bound_ids(column, data.mask)
            check_nesting(columns, [batch])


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
