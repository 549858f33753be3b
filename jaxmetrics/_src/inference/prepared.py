"""What is done once for all replicates: find the units, arrange the rows, prepare the summaries."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.loops import in_turn
from jaxmetrics._src.core.numerics import TreeShape
from jaxmetrics._src.core.programs import Effort, run
from jaxmetrics._src.core.sums import take
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import ByTerm, Computation
from jaxmetrics._src.inference.designs import PopulationData
from jaxmetrics._src.inference.study import Design, Study
from jaxmetrics._src.inputs.batch import Batch, Filter, Rows
from jaxmetrics._src.sampling.base import Codes, SamplingFrame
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
    frame: SamplingFrame
    stacks: list[Stack]


class _Read(NamedTuple):
    rows: Rows
    valid: list[Array]


def prepare(study: Study) -> Prepared:
    return run(_prepare, study.design, study.stacks, study.population, effort=Effort.SET_UP)


def _prepare(design: Design, stacks: list[list[Batch]], population: PopulationData) -> Prepared:
    read = [
        in_turn(
            functools.partial(_read, computation), jax.tree.map(lambda *x: jnp.stack(x), *stack)
        )
        for computation, stack in zip(design.computations, stacks, strict=True)
    ]
    frame, _ = population.frame(design.sampler, stacks[0][0].length, _codes(design, read))
    prepared = [
        in_turn(
            functools.partial(_prepare_model, design, computation, stack[0].filters, frame),
            models,
        )
        for computation, stack, models in zip(design.computations, stacks, read, strict=True)
    ]
    return Prepared(frame, prepared)


def prepare_on(frame: SamplingFrame, design: Design, batch: Batch) -> Stack:
    """Inside a program: one model's part of a stack, for units that are known already."""
    (computation,) = design.computations
    return _prepare_model(design, computation, batch.filters, frame, _read(computation, batch))


def _read(computation: Computation, batch: Batch) -> _Read:
    rows, findings = batch.rows()
    return _Read(rows, computation.validity(findings))


def _codes(design: Design, read: list[_Read]) -> Codes:
    if not isinstance(design.sampler, CategorySampler):
        return ()
    return tuple(
        (levels, of_model)
        for stack, all_levels in zip(read, design.levels, strict=True)
        for levels, by_model in zip(all_levels, stack.rows.values, strict=True)
        for of_model in by_model
        if levels
    )


def _prepare_model(
    design: Design,
    computation: Computation,
    filters: Sequence[Filter],
    frame: SamplingFrame,
    model: _Read,
) -> Stack:
    sampler, rows = design.sampler, model.rows
    valid = tuple(x & frame.sound & rows.mask.any() for x in model.valid)
    if (order := frame.order) is not None:
        rows = rows.map(lambda x: take(x, order))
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
