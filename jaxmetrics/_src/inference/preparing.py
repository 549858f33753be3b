"""What is done once for all replicates: find the units, arrange the rows, prepare the summaries."""

import functools
import operator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxmetrics._src.core.compiling import run_set_up
from jaxmetrics._src.core.indexing import take
from jaxmetrics._src.core.loops import in_turn
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.plan import ByTerm, Plan
from jaxmetrics._src.inference.study import Design, Study
from jaxmetrics._src.inference.subsets import Subsets
from jaxmetrics._src.inputs.batch import Batch, Rows
from jaxmetrics._src.inputs.keys import SortKeys
from jaxmetrics._src.inputs.sources import keep_rows
from jaxmetrics._src.sampling.base import Frame, Population
from jaxmetrics._src.sampling.categories import CategorySampler


class Family(NamedTuple):
    """Models that share a plan. Every array has a leading axis of models."""

    prepared: ByTerm
    units: tuple[Units, ...]  # Of each scope.
    ready: ByTerm  # For replicates.
    valid: tuple[Array, ...]  # Of each metric.

    @property
    def size(self) -> int:
        return len(self.valid[0])


class Prepared(NamedTuple):
    frame: Frame
    families: list[Family]


def prepare(study: Study) -> Prepared:
    return run_set_up(_prepare, study.design, study.families, study.ids, study.subsets)


def _prepare(
    design: Design, families: list[list[Batch]], ids: dict[str, Batch], subsets: Subsets | None
) -> Prepared:
    stacked = (jax.tree.map(lambda *leaves: jnp.stack(leaves), *family) for family in families)
    read: list[Rows] = [in_turn(Batch.rows, family) for family in stacked]
    of_ids = {name: batch.rows() for name, batch in ids.items()}
    lead = None if subsets else _leading_ranking(design, read)
    codes = tuple(
        (levels, model)
        for plan, rows in zip(design.plans, read, strict=False)
        for levels, models in zip(plan.levels, rows.values, strict=True)
        if levels and isinstance(design.sampler, CategorySampler)
        for model in models
    )
    if subsets and codes:
        codes += ((len(subsets.tables[0]), jnp.maximum(subsets.codes, 0)),)
    keys = {name: rows.values[0] for name, rows in of_ids.items()}
    ranking = None if lead is None else SortKeys(read[0].values[lead].words[0])
    # A row exists if any metric of any model counts a part of it.
    mask = jnp.concatenate([rows.mask for rows in read]).any(axis=0)
    frame = design.sampler.frame(Population(mask, keys, ranking, codes))
    sound = functools.reduce(operator.and_, (x.valid[0] for x in of_ids.values()), frame.sound)

    def prepare_model(plan: Plan, like: Batch, rows: Rows, own: Array | None = None) -> Family:
        valid = tuple(x & sound & rows.mask.any() for x in rows.valid)
        values, weights, mask = list(rows.values), rows.weights, rows.mask
        if (order := frame.order) is not None:
            values, weights, mask = jax.tree.map(lambda x: take(x, order), (values, weights, mask))
        if lead is not None:
            values[lead] = replace(values[lead], presorted=True)
        rows = rows._replace(values=tuple(values), weights=weights, mask=mask)
        weighted, of_row = [not x.uniform or own is not None for x in like.filters], frame.of_row
        if own is not None:
            rows, of_row = _subset(rows, of_row, own)
        units = plan.units(rows, of_row, design.sampler.size, weighted)
        observed = design.sampler.observed(frame)
        prepared = plan.prepare(rows, [x.weigh(observed) for x in units])
        return Family(prepared, units, plan.for_replicates(prepared, units), valid)

    if subsets:
        whole = jax.tree.map(lambda x: x[0], read[0])
        of_subgroup = functools.partial(prepare_model, design.plans[0], families[0][0], whole)
        return Prepared(frame, [in_turn(of_subgroup, table) for table in subsets.tables])
    by_family = zip(design.plans, families, read, strict=True)
    return Prepared(
        frame,
        [in_turn(functools.partial(prepare_model, p, x[0]), rows) for p, x, rows in by_family],
    )


def _subset(rows: Rows, of_row: Array | None, own: Int[Array, " kept"]) -> tuple[Rows, Array]:
    """The rows at these places, with masked ones for -1, and the unit of each."""
    places = jnp.maximum(own, 0)
    parts = jax.tree.map(lambda x: take(x, places), (rows.values, rows.weights, rows.mask))
    values, weights, mask = keep_rows(own >= 0, parts)
    rows = rows._replace(values=values, weights=weights, mask=mask)
    return rows, places if of_row is None else take(of_row, places)


def _leading_ranking(design: Design, read: list[Rows]) -> int | None:
    """The input by which the sampler may sort the rows, which pays only for a lone model."""
    if (
        not design.sampler.sorts_rows
        or design.plans[0].opaque
        or sum(len(x.mask) for x in read) > 1
    ):
        return None
    inputs = enumerate(read[0].values)
    return next((i for i, x in inputs if isinstance(x, SortKeys) and x.words.ndim == 3), None)
