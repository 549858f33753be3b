"""What is done once for all replicates: find the units, arrange the rows, prepare the summaries."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.indexing import take
from jaxmetrics._src.core.loops import in_turn
from jaxmetrics._src.core.numerics import TreeShape
from jaxmetrics._src.core.programs import Effort, run
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import ByTerm, Computation
from jaxmetrics._src.inference.study import Design, Study
from jaxmetrics._src.inputs.batch import Batch, Filter, Rows
from jaxmetrics._src.inputs.keys import SortKeys
from jaxmetrics._src.sampling.base import Frame, Population
from jaxmetrics._src.sampling.categories import CategorySampler


class Stack(NamedTuple):
    """Models that share a computation. Every array has a leading axis of models."""

    prepared: ByTerm  # What each summary's `finish` takes.
    units: tuple[Units, ...]  # Of each scope.
    kernels: ByTerm  # What each summary's `for_replicates` made of that.
    valid: tuple[Array, ...]  # Of each metric.

    @property
    def size(self) -> int:
        return len(self.valid[0])


class Prepared(NamedTuple):
    frame: Frame
    stacks: list[Stack]


class _Read(NamedTuple):
    rows: Rows
    valid: list[Array]


def prepare(study: Study) -> Prepared:
    return run(_prepare, study.design, study.stacks, study.ids, effort=Effort.SET_UP)


def _prepare(design: Design, stacks: list[list[Batch]], ids: dict[str, Batch]) -> Prepared:
    read = [
        in_turn(
            functools.partial(_read, computation), jax.tree.map(lambda *x: jnp.stack(x), *stack)
        )
        for computation, stack in zip(design.computations, stacks, strict=True)
    ]
    sorted_by = _input_to_sort_by(design, read)
    frame = _frame(design, read, ids, sorted_by)
    prepared = [
        in_turn(
            functools.partial(
                _prepare_model, design, computation, stack[0].filters, frame, sorted_by
            ),
            models,
        )
        for computation, stack, models in zip(design.computations, stacks, read, strict=True)
    ]
    return Prepared(frame, prepared)


def _read(computation: Computation, batch: Batch) -> _Read:
    rows, findings = batch.rows()
    return _Read(rows, computation.validity(findings))


def _input_to_sort_by(design: Design, read: list[_Read]) -> int | None:
    """The input by which the sampler may sort the rows, which pays only for a lone model."""
    if not design.sampler.sorts_rows or sum(len(x.rows.mask) for x in read) > 1:
        return None
    inputs = enumerate(read[0].rows.values)
    # Keys of shape (models, rows, words) are those of a single column of scores.
    return next((i for i, x in inputs if isinstance(x, SortKeys) and x.words.ndim == 3), None)


def _frame(
    design: Design, read: list[_Read], ids: dict[str, Batch], sorted_by: int | None
) -> Frame:
    codes: list[tuple[int, Array]] = []
    if isinstance(design.sampler, CategorySampler):
        for stack, all_levels in zip(read, design.levels, strict=True):
            for levels, by_model in zip(all_levels, stack.rows.values, strict=True):
                codes += [(levels, own) for own in by_model if levels]
    checked = {name: batch.checked_rows() for name, batch in ids.items()}
    population = Population(
        # A row exists if any metric of any model counts a part of it.
        mask=jnp.concatenate([stack.rows.mask for stack in read]).any(axis=0),
        ids={name: rows.values[0] for name, (rows, _) in checked.items()},
        ranking=None if sorted_by is None else SortKeys(read[0].rows.values[sorted_by].words[0]),
        codes=tuple(codes),
    )
    frame = design.sampler.frame(population)
    sound = functools.reduce(operator.and_, (valid for _, valid in checked.values()), frame.sound)
    return frame._replace(sound=sound)


def _prepare_model(
    design: Design,
    computation: Computation,
    filters: Sequence[Filter],
    frame: Frame,
    sorted_by: int | None,
    model: _Read,
) -> Stack:
    sampler, rows = design.sampler, model.rows
    valid = tuple(x & frame.sound & rows.mask.any() for x in model.valid)
    if (order := frame.order) is not None:
        rows = rows.map(lambda x: take(x, order))
    if sorted_by is not None:
        values = list(rows.values)
        values[sorted_by] = replace(values[sorted_by], presorted=True)
        rows = rows._replace(values=tuple(values))
    units = tuple(
        Units(
            weights,
            frame.of_row,
            sampler.size,
            weighted=not x.uniform,
            positions=len(weights) // len(rows.mask),
            packed=sampler.packs_counts,
        )
        for weights, x in zip(computation.weights(rows), filters, strict=True)
    )
    prepared = computation.prepare(rows, [x.weigh(sampler.observed(frame)) for x in units])
    return Stack(prepared, units, computation.for_replicates(prepared, units), valid)


def check_same_shapes(by_stack: Sequence[PyTree]) -> None:
    """Of the stacks' values, apart from their first axis of models."""
    if len({TreeShape.of(values, 1) for values in by_stack}) > 1:
        raise ValueError(
            "The models' metrics differ in shape. "
            "Give all the predictions the same classes or columns."
        )
