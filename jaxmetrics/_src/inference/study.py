"""From the models' recipes to a study: checked data, and the choice of how to resample it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.types import PerRow
from jaxmetrics._src.engine.plan import Plan, Recipe, read
from jaxmetrics._src.inputs.batch import (
    Batch,
    Reading,
    common_length,
    fine_bucket,
    padded,
    read_batch,
)
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.ids import id_column
from jaxmetrics._src.inputs.keys import ranked
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.sampling.base import Sampler
from jaxmetrics._src.sampling.categories import CategorySampler
from jaxmetrics._src.sampling.groups import GroupSampler
from jaxmetrics._src.sampling.rows import RowSampler
from jaxmetrics._src.sampling.strata import StratifiedSampler, check_nested

UNNAMED = object()  # The one model of a `bootstrap`.


class RowArguments(NamedTuple):
    sample_weight: PerRow | None = None
    mask: PerRow | None = None
    strata: PerRow | None = None
    groups: PerRow | None = None

    @property
    def given(self) -> list[str]:
        return [f"{name}=" for name, value in self._asdict().items() if value is not None]


@dataclass(frozen=True)
class Design:
    """The static part of a study."""

    plans: tuple[Plan, ...]  # One for each family.
    sampler: Sampler
    weighted: bool


class Study(NamedTuple):
    design: Design
    families: list[list[Batch]]  # Models of one family share a compiled program.
    ids: dict[str, Batch]
    places: list[int]  # Where each model stands when the families are laid end to end.


def read_study(models: Mapping[Any, Sequence[Recipe]], rows: RowArguments | None = None) -> Study:
    """`models` holds each model's recipes, under the name that errors give it."""
    rows = rows or RowArguments()
    plans, batches = [], []
    for name, recipes in models.items():
        with blaming(name):
            plan, batch = read(recipes, rows.sample_weight, rows.mask)
        plans.append(plan)
        batches.append(batch)
    columns = {
        x.name: x for name in ("strata", "groups") if (x := id_column(name, getattr(rows, name)))
    }
    length = common_length([recipes[0].uses[0].inputs[0].column, *columns.values()])
    ids = {
        name: read_batch([InputSpec(column, bind(ranked))], ((0,),), None, rows.mask)
        for name, column in columns.items()
    }
    mask = batch.mask or Reading(np.ones(length, bool))
    if len(columns) == 2 and all(x.on_host for x in columns.values()) and isinstance(mask, Reading):
        check_nested(columns["groups"], columns["strata"], mask.value[:length])
    if not plan.opaque:
        batches, ids = padded((batches, ids), fine_bucket)

    families: dict[Any, list[int]] = {}
    for i, (plan, batch) in enumerate(zip(plans, batches, strict=True)):
        leaves, structure = jax.tree.flatten(batch)
        families.setdefault((plan, structure, *map(jax.typeof, leaves)), []).append(i)
    in_order = [i for members in families.values() for i in members]
    sampler = _sampler(plans, rows, columns, length, batches[0].length)
    design = Design(tuple(plan for plan, *_ in families), sampler, rows.sample_weight is not None)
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
    plans: Sequence[Plan], rows: RowArguments, ids: Mapping[str, Column], real: int, length: int
) -> Sampler:
    """`real` of the `length` rows are not padding."""
    room = {
        name: 1 << int(x.values.max(initial=0)).bit_length() if x.on_host else length
        for name, x in ids.items()
    }
    levels = [n for plan in plans for n in plan.levels]
    quicker = CategorySampler.if_quicker(levels, room.get("strata", 1), real)
    if quicker and rows.groups is None and rows.sample_weight is None:
        return quicker
    listed = any(term.summary.needs_draws for term in plans[0].terms)
    units: Sampler = RowSampler(length, rows.mask is not None, plans[0].opaque, listed)
    if "groups" in ids:
        units = GroupSampler(min(fine_bucket(room["groups"]), length))
    elif "strata" in ids:
        units = RowSampler(length, masked=True, in_place=True)
    return StratifiedSampler(units, listed) if "strata" in ids else units
