"""From the models' recipes to a study: checked data, and the choice of how to resample it."""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.limits import check_count
from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.engine.metric import Metric, arguments_of
from jaxmetrics._src.engine.plan import Plan, read
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inference.subsets import Subsets, subsets_of
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.batch import Batch, read_batch
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.ids import id_column
from jaxmetrics._src.inputs.keys import ranked
from jaxmetrics._src.inputs.padding import fine_bucket, padded
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.inputs.scopes import Scope
from jaxmetrics._src.inputs.tables import entry_names
from jaxmetrics._src.sampling.base import Sampler
from jaxmetrics._src.sampling.blocks import BlockSampler
from jaxmetrics._src.sampling.categories import CategorySampler
from jaxmetrics._src.sampling.groups import GroupSampler
from jaxmetrics._src.sampling.rows import RowSampler
from jaxmetrics._src.sampling.strata import StratifiedSampler, check_nested

UNNAMED = object()  # The one model of a `bootstrap`.


class RowArguments(NamedTuple):
    """The options of a call that run along the rows. With a table they may be entries' names."""

    sample_weight: PerRow | None = None
    mask: PerRow | None = None
    strata: PerRow | None = None
    groups: PerRow | None = None
    block_size: int | None = None
    by: np.ndarray | None = None  # Each row's subgroup, numbered from 0, or -1 if it is masked.

    @property
    def n_subgroups(self) -> int:
        return 1 if self.by is None else int(self.by.max()) + 1

    @property
    def given(self) -> list[str]:
        return [f"{name}=" for name, value in self._asdict().items() if value is not None]


class Model(NamedTuple):
    arguments: Arguments
    recipes: list[Recipe]


@dataclass(frozen=True)
class Design:
    """The static part of a study."""

    plans: tuple[Plan, ...]  # One for each family.
    sampler: Sampler


class Study(NamedTuple):
    design: Design
    families: list[list[Batch]]  # Models of one family share a compiled program.
    ids: dict[str, Batch]
    places: list[int]  # Where each model stands when the families are laid end to end.
    subsets: Subsets | None = None  # If the one model's subgroups stand in for models.


def describe_models(
    metrics: Collection[Metric], data: Mapping[Any, Sequence[Data]], rows: RowArguments
) -> dict[Any, Model]:
    """`data` holds each model's arguments, under the name that errors give the model."""
    seen: dict[Hashable, set[Any]] = {}

    def described(name: Any, arguments: Arguments) -> Model:
        with blaming(name):
            return Model(arguments, [metric.recipe(arguments) for metric in metrics])

    # Masks from the models' own tables may differ, so none of them says which rows exist.
    tables = (entry_names(own[-1]) or () for own in data.values())
    own_masks = len(data) > 1 and isinstance(rows.mask, str) and any(rows.mask in x for x in tables)
    models, counts = {}, set()
    for name, own in data.items():
        arguments = replace(arguments_of(metrics, own), seen=seen)
        arguments = arguments.with_rows(rows.sample_weight, rows.mask)
        if own_masks and arguments.mask:
            arguments = replace(arguments, mask=None, own_masks=(arguments.mask,))
        models[name] = described(name, arguments)
        counts.add(sum(map(len, seen.values())))
    if len(counts) == 1:
        return models
    # A later model predicted a class that the earlier ones must have a place for too.
    return {name: described(name, model.arguments) for name, model in models.items()}


def read_study(models: Mapping[Any, Model], rows: RowArguments | None = None) -> Study:
    rows = rows or RowArguments()
    plans, batches = [], []
    for name, (arguments, recipes) in models.items():
        with blaming(name):
            plan, batch = read(recipes, arguments)
        plans.append(plan)
        batches.append(batch)
    given = {name: arguments.resolved(getattr(rows, name)) for name in ("strata", "groups")}
    columns = {x.name: x for name in given if (x := id_column(name, given[name]))}
    length = common_length(
        [*(x.recipes[0].inputs[0].column for x in models.values()), *columns.values()]
    )
    if rows.by is not None:
        common_length([recipes[0].inputs[0].column, Column("by", rows.by)])
    ids = {
        name: read_batch([InputSpec(column, bind(ranked))], ((0,),), None, arguments.mask)
        for name, column in columns.items()
    }
    on_host = len(columns) == 2 and all(x.on_host for x in columns.values())
    if on_host and (counted := arguments.counted(Scope(columns["groups"]))) is not None:
        check_nested(columns["groups"], columns["strata"], counted)
    filters = [x for batch in batches for x in batch.filters]
    masked = any(x.masks for x in filters)
    if not plan.opaque:
        batches, ids = padded((batches, ids), fine_bucket)

    families: dict[Any, list[int]] = {}
    for i, (plan, batch) in enumerate(zip(plans, batches, strict=True)):
        leaves, structure = jax.tree.flatten(batch)
        families.setdefault((plan, structure, *map(jax.typeof, leaves)), []).append(i)
    in_order = [i for members in families.values() for i in members]
    # One row can stand for all of its kind only if it is one observation, and they weigh the same.
    alike = all(x.uniform and x.axes == 1 for x in filters)
    sampler = _sampler(plans, columns, rows, length, batches[0].length, masked, alike)
    design = Design(tuple(plan for plan, *_ in families), sampler)
    if rows.by is not None:
        codes = np.pad(rows.by, (0, batches[0].length - length), constant_values=-1)
        subsets = subsets_of(codes, rows.n_subgroups, sampler, plan.opaque)
        design = replace(design, plans=(plan.without_stand_ins(),) * len(subsets.tables))
        return Study(design, [batches], ids, subsets.places, subsets._replace(places=[]))
    members = [[batches[i] for i in family] for family in families.values()]
    return Study(design, members, ids, [in_order.index(i) for i in range(len(plans))])


@contextlib.contextmanager
def blaming(model: Any) -> Iterator[None]:
    """Name the model, if it has a name, in errors about its data."""
    try:
        yield
    except ValueError as error:
        if model is UNNAMED:
            raise
        raise ValueError(f"Model {model!r}: {error}") from None


def _sampler(
    plans: Sequence[Plan],
    ids: Mapping[str, Column],
    rows: RowArguments,
    real: int,
    length: int,
    masked: bool,
    alike: bool,
) -> Sampler:
    """`real` of the `length` rows are not padding."""
    if rows.block_size is not None:
        if ids:
            raise ValueError(
                f"block_size does not work with {' or '.join(ids)}. Blocks are for one series in "
                "time order; for several independent series, pass groups alone."
            )
        block_size = check_count("block_size", rows.block_size, most=max(real, 1))
        return BlockSampler(length, block_size, lists_rows=plans[0].opaque)
    room = {
        name: 1 << int(x.values.max(initial=0)).bit_length() if x.on_host else length
        for name, x in ids.items()
    }
    levels = [*(n for plan in plans for n in plan.levels), rows.n_subgroups]
    quicker = CategorySampler.if_quicker(levels, room.get("strata", 1), real)
    if quicker and alike and "groups" not in ids:
        return quicker
    listed = any(term.summary.needs_draws for term in plans[0].terms)
    units: Sampler = RowSampler(length, masked, plans[0].opaque or rows.by is not None, listed)
    if "groups" in ids:
        units = GroupSampler(min(fine_bucket(room["groups"]), length))
    elif "strata" in ids:
        units = RowSampler(length, masked=True, in_place=True)
    return StratifiedSampler(units, listed) if "strata" in ids else units
