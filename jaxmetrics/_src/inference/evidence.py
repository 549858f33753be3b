"""The metrics on the data itself, and the `Evidence` that their intervals need of the data."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.loops import in_chunks, in_turn
from jaxmetrics._src.core.slices import Slices
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import Computation, Passes, WeightGradients
from jaxmetrics._src.engine.recipes import Formula, Statistics
from jaxmetrics._src.inference.prepared import Prepared, Stack, check_same_shapes
from jaxmetrics._src.inference.shares import UnitShares, bases_of, moments_of, slices_of_units
from jaxmetrics._src.inference.sizes import (
    Counted,
    are_independent,
    counted,
    counted_trials,
    for_each_output,
    is_plain,
    sizes_of,
)
from jaxmetrics._src.inference.study import Design
from jaxmetrics._src.intervals.evidence import Evidence
from jaxmetrics._src.summaries.base import Basis


class Asked(NamedTuple):
    """The static part of the program."""

    design: Design
    influence: tuple[bool, ...]  # For each metric, whether its method needs the units' influence.
    only_trials: tuple[bool, ...]  # And whether it is to count only the rows that are its trials.
    rows_are_slices: bool


class _Observed(NamedTuple):
    """One metric of one model."""

    value: PyTree
    sizes: Float[Array, "outputs 9"]  # The fields of `Sizes`.
    slopes: WeightGradients | None  # Each metric has its own, so that a NaN slope cannot spread.
    units: tuple[Units, ...]  # These two are by scope.
    bases: dict[int, Basis]


def evidence_of(
    asked: Asked, prepared: Prepared, pairs: Int[Array, "pairs 2"] | None
) -> list[Evidence]:
    """For each metric."""
    design = asked.design
    shares = [_shares(design, prepared, i) for i in range(len(asked.influence))]
    by_stack = [
        in_turn(functools.partial(_observe, asked, computation, shares), stack)
        for computation, stack in zip(design.computations, prepared.stacks, strict=True)
    ]
    check_same_shapes([[x.value for x in stack] for stack in by_stack])
    by_metric = list(zip(*by_stack, strict=True))
    moments = _moments(asked, prepared, shares, by_metric, pairs)
    joined = (
        jax.tree.map(lambda *x: jnp.concatenate(x), *((x.value, x.sizes) for x in own))
        for own in by_metric
    )
    return [Evidence(*found, *moments.get(i, ())) for i, found in enumerate(joined)]


def _shares(design: Design, prepared: Prepared, metric: int) -> UnitShares:
    shape = design.computations[0].outputs[metric].formula.slice_shape
    if not (shape and design.units_within_slices):
        return UnitShares(design.sampler, prepared.frame)

    def of_model(computation: Computation, model: Stack) -> Array:
        bases = bases_of(computation, computation.outputs[metric], model.prepared, model.units)
        return jnp.stack([slices_of_units(x) for x in bases.values()]).min(axis=0)

    stacks = zip(design.computations, prepared.stacks, strict=True)
    codes = [jax.vmap(functools.partial(of_model, own))(stack) for own, stack in stacks]
    slices = Slices(jnp.concatenate(codes).min(axis=0), math.prod(shape) + 1)
    return UnitShares(design.sampler, prepared.frame, slices)


def _observe(
    asked: Asked, computation: Computation, shares: Sequence[UnitShares], model: Stack
) -> list[_Observed]:
    sampler, frame, _ = shares[0]
    weights = [units.weigh(sampler.observed(frame)) for units in model.units]
    statistics = computation.finish(model.prepared, weights)
    values = computation.values(statistics, model.valid, "estimate")

    counts: dict[Hashable, Counted] = {}  # Metrics of the same observations share theirs.
    found = []
    for i, (output, value) in enumerate(zip(computation.outputs, values, strict=True)):
        formula, bases = output.formula, bases_of(computation, output, model.prepared, model.units)
        key = (
            tuple(output.terms[j] for j in formula.bases),
            formula.counts_by_value,
            formula.slice_shape,
        )
        if key not in counts:
            each = (counted(shares[i], basis, formula.counts_by_value) for basis in bases.values())
            counts[key] = jax.tree.map(lambda *x: functools.reduce(jnp.minimum, x), *each)
        sizes = sizes_of(
            counts[key], formula.trials([statistics[j] for j in output.terms]), cells(value)
        )

        # Recall ignores the negatives, so a heavy row or group of them must not lower its count.
        basis, *_ = bases.values()
        if asked.only_trials[i] and not is_plain(sampler, basis.units):
            weight = functools.partial(_weight_of_trials, formula, cells(value))
            of_trials = WeightGradients.of(
                weight, computation, output, model.prepared, weights, Passes.of(formula, value)
            )
            effective, carrying, observations, trials = counted_trials(shares[i], basis, of_trials)
            sizes = sizes._replace(
                effective=effective,
                carrying=carrying,
                observations=observations,
                trials=trials / sizes.part,
                independent=are_independent(effective, observations),
            )
        slopes = None
        if asked.influence[i]:
            slopes = WeightGradients.of_estimate(
                computation, output, model.prepared, weights, value
            )
        found.append(_Observed(value, jnp.stack(sizes, axis=-1), slopes, model.units, bases))
    return found


def _weight_of_trials(formula: Formula, outputs: int, statistics: Statistics) -> Array:
    trials = formula.trials(statistics)
    assert trials is not None
    return for_each_output(trials.share * trials.weight, outputs)


def _moments(
    asked: Asked,
    prepared: Prepared,
    shares: Sequence[UnitShares],
    by_metric: Sequence[Sequence[_Observed]],
    pairs: Int[Array, "pairs 2"] | None,
) -> dict[int, tuple[Array, Array | None]]:
    """`Evidence.moments` and `pair_moments`, of each metric that has slopes."""
    passes = {i: own[0].slopes.passes for i, own in enumerate(by_metric) if own[0].slopes}
    formulas = [output.formula for output in asked.design.computations[0].outputs]
    found = {}

    # The metrics that have one value share a pass, which then compiles once.
    if single := [i for i in passes if passes[i].is_scalar and not formulas[i].slice_shape]:
        first = jnp.zeros(1, jnp.int32)
        together = jnp.concatenate(
            [_influence(shares[i], by_metric[i], first) for i in single], axis=1
        )
        moments = _of_rows_and_pairs(shares[single[0]], together, pairs)
        for place, i in enumerate(single):
            found[i] = jax.tree.map(lambda x, place=place: x[:, place], moments)

    observations = cells([[units.weights for units in stack.units] for stack in prepared.stacks])
    for i in (i for i in passes if i not in single):
        rows = formulas[i].slice_shape[0] if asked.rows_are_slices else None
        of_passes = functools.partial(_moments_of_passes, shares[i], by_metric[i], pairs, rows)
        width = passes[i].columns * (1 if shares[i].of_unit.shape else passes[i].slices)
        by_pass = in_chunks(
            of_passes, passes[i].each, backends.budget().chunk // (observations * width)
        )
        found[i] = jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, 2), 1, 3), by_pass)
    return found


def _influence(
    shares: UnitShares, stacks: Sequence[_Observed], numbers: Int[Array, " passes"]
) -> Float[Array, "models passes rows units"]:
    def of_model(model: _Observed) -> Array:
        assert model.slopes
        return jax.vmap(
            functools.partial(shares.influence, model.slopes, model.units, model.bases)
        )(numbers)

    return jnp.concatenate([in_turn(of_model, stack) for stack in stacks])


def _moments_of_passes(
    shares: UnitShares,
    stacks: Sequence[_Observed],
    pairs: Int[Array, "pairs 2"] | None,
    compared_slices: int | None,
    numbers: Int[Array, " passes"],
) -> tuple[Array, Array | None]:
    """As `(passes, models or pairs, entries, fields)`."""
    influence = _influence(shares, stacks, numbers)
    if compared_slices is None:
        found = _of_rows_and_pairs(shares, influence, pairs)
    elif shares.of_unit.shape:  # Slices that share no unit have no moments in common.
        found = _of_rows_and_pairs(shares, influence, None)
    else:
        by_slice = influence[0].reshape(len(numbers), compared_slices, -1, influence.shape[-1])
        own, paired = _of_rows_and_pairs(shares, by_slice.swapaxes(0, 1), pairs)
        found = lax.collapse(own.swapaxes(0, 1), 1, 3)[None], paired
    return jax.tree.map(lambda x: x.swapaxes(0, 1), found)


def _of_rows_and_pairs(
    shares: UnitShares,
    influence: Float[Array, "models *k units"],
    pairs: Int[Array, "pairs 2"] | None,
) -> tuple[Array, Array | None]:
    of = functools.partial(shares.for_each_entry, functools.partial(moments_of, shares))
    if pairs is None:
        return of(influence), None

    def of_pairs(numbers: Array) -> Array:
        first, second = pairs[numbers].T
        return of(influence[first] - influence[second])

    return of(influence), in_chunks(of_pairs, len(pairs), len(influence))
