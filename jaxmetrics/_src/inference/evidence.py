"""The metrics on the data itself, and the `Evidence` that their intervals need of the data.

A resample says how often each unit (a row or a group) is counted, and a metric is a
function of those counts. The central quantity is its derivative at the data's own counts:

    influence[model, entry, unit] = ∂ value[model, entry] / ∂ count[unit]

For the mean of [1, 2, 3, 10] it is (x - 4) / 4 = [-0.75, -0.5, -0.25, 1.5]. It is Jaeckel's (1972)
infinitesimal jackknife, and takes a backward pass where the jackknife takes a call for each unit.
An interval needs four of its moments over the units (`moments_of`). The influence on a difference
is the difference of the influences, so a pair's moments are found here too.

The whole array can be too large, so it is made and reduced a few backward passes at a time. One
pass serves an entry of every slice and column, since those share no observation (see `Passes`).
The code therefore holds `influence[model, pass, row, unit]`, where a row is a slice and a column,
or just a column if no unit spans two slices (see `UnitShares`).

`evidence_of` is the program. After it come the influence, the `Sizes`, the estimates, and the
moments, with a function for each layout of what is compared.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import check_fits, count_numbers
from jaxmetrics._src.core.loops import in_chunks, in_turn
from jaxmetrics._src.core.numerics import (
    along_rows,
    flat,
    ratio,
    safe_scale,
    scale_of,
    working_float,
)
from jaxmetrics._src.core.programs import Effort, run
from jaxmetrics._src.core.slices import WHOLE, Slices, Slicing, repeated
from jaxmetrics._src.core.sums import total
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import ByTerm, Computation, Output, Passes, WeightGradients
from jaxmetrics._src.engine.recipes import Formula, Statistics, TrialWeights
from jaxmetrics._src.inference.replicates import Prepared, Stack, check_same_shapes
from jaxmetrics._src.inference.study import Design
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.intervals.expanded import Evidence, Sizes
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.sampling.samplers import Sampler, SamplingFrame
from jaxmetrics._src.summaries.base import Basis


def find_evidence(
    design: Design,
    prepared: Prepared,
    rules: Sequence[IntervalRule],
    pairs: Int[np.ndarray, "pairs 2"] | None,
    *,
    rows_are_slices: bool,
) -> list[Evidence]:
    """`evidence_of` as a program. Its key leaves out the rules' levels, which it does not read."""
    with_influence = tuple(rule.needs_influence for rule in rules)
    only_trials = tuple(rule.counts_only_trials for rule in rules)
    static = design, with_influence, only_trials, rows_are_slices
    return run(evidence_of, static, prepared, pairs, effort=Effort.SET_UP)


def evidence_of(
    static: tuple[Design, tuple[bool, ...], tuple[bool, ...], bool],
    prepared: Prepared,
    pairs: Int[Array, "pairs 2"] | None,
) -> list[Evidence]:
    """For each metric, inside a program.

    `with_influence` says of each whether its method needs the units' influence, and `only_trials`
    whether to count only the rows that are its trials. `pairs` holds the numbers of models, or
    with `rows_are_slices` those of the one model's slices.
    """
    design, with_influence, only_trials, rows_are_slices = static
    shares = [_shares(design, prepared, i) for i in range(len(with_influence))]
    by_stack = [
        in_turn(
            functools.partial(_observe, computation, shares, with_influence, only_trials), stack
        )
        for computation, stack in zip(design.computations, prepared.stacks, strict=True)
    ]
    check_same_shapes([[x.value for x in stack] for stack in by_stack])
    by_metric = list(zip(*by_stack, strict=True))
    moments = _moments(design, prepared, shares, by_metric, pairs, rows_are_slices)
    joined = (
        jax.tree.map(lambda *x: jnp.concatenate(x), *((x.value, x.sizes) for x in stacks))
        for stacks in by_metric
    )
    return [Evidence(value, sizes, *moments.get(i, ())) for i, (value, sizes) in enumerate(joined)]


# --------------------------------------------------------------------------------------------------
# From observations to units
# --------------------------------------------------------------------------------------------------


class UnitShares(NamedTuple):
    """Turns numbers by observation into numbers by unit, and those into sums for each entry.

    Usually every slice gets a row over all the units. If no unit spans slices, one row serves them
    all, and `of_unit` says which slice each unit is in. Time is then linear in the units.
    """

    sampler: Sampler
    frame: SamplingFrame
    of_unit: Slicing = WHOLE  # Each unit's slice, if one row serves them all.

    @property
    def counts(self) -> Float[Array, " units"]:
        """How often the data itself has each unit."""
        return self.sampler.observed(self.frame).astype(working_float())

    def by_unit(self, basis: Basis, x: Array, *, by_column: bool) -> Float[Array, "rows units"]:
        """The weighted totals of `x`, which has the weights' shape or a column for each value.

        An observation's weight multiplies its unit's count, and it is the count that is drawn.
        """
        units, slices = basis
        if isinstance(slices, Slices):
            # A slice that is undefined must not spread its NaN through rows of no weight.
            x = jnp.where(along_rows(units.weights, x) > 0, x, 0)
        if isinstance(slices, Slices) and not self.of_unit.shape:
            totals = self._by_slice(units, slices, x)
        else:
            totals = units.totals(x)[:, None]
        totals = flat(totals, leading=2)
        return flat(totals if by_column else totals.sum(axis=2), leading=1).T

    def influence(
        self,
        slopes: WeightGradients,
        units: Sequence[Units],
        bases: Mapping[int, Basis],
        number: Int[Array, ""],
    ) -> Float[Array, "rows units"]:
        """The derivatives by each unit's count, of the numbers that share this pass."""
        by_column = slopes.passes.columns > 1
        each = (
            self.by_unit(Basis(units[scope], bases[scope].slices), x, by_column=by_column)
            for scope, x in slopes.of_pass(number).items()
        )
        return functools.reduce(operator.add, each)

    def for_each_entry(
        self, function: Callable[..., Array], *rows: Array
    ) -> Float[Array, "*k entries fields"]:
        """`function` takes one row of each, and gives `totals` with a last axis of fields."""
        takes = ",".join(["(units)"] * len(rows))
        if not self.of_unit.shape:  # Each row is one entry.
            return jnp.vectorize(function, signature=f"{takes}->(n)")(*rows)
        # Each row is a column, with an entry for each slice, and a last for the units in none.
        by_column = jnp.vectorize(function, signature=f"{takes}->(slices,n)")(*rows)
        by_slice = by_column[..., :-1, :].swapaxes(-2, -3)
        return lax.collapse(by_slice, -3, -1)

    def totals(self, *terms: Float[Array, " units"]) -> Sequence[Array]:
        """The sum of each over the units: by slice, if one row serves them all."""
        return jnp.unstack(self.of_unit.totals(jnp.stack(terms).T), axis=-1)

    def in_safe_units(self, x: Float[Array, " units"]) -> Float[Array, " units"]:
        """Scaled so that its fourth powers neither overflow nor vanish, in any slice."""
        return x / self.of_unit.spread(scale_of(self.of_unit.largest(x), headroom=0))

    def stratum_totals(self, x: Float[Array, " units"]) -> Float[Array, "#units"]:
        """For each unit, the sum over those that can be drawn in its place."""
        if self.sampler.is_stratified:
            return self.sampler.stratum_totals(self.frame, x)
        return self.of_unit.spread(self.of_unit.totals(x))

    def _by_slice(self, units: Units, slices: Slices, x: Array) -> Array:
        cure = "Use fewer slices, or groups and strata that each lie within one."
        check_fits("The units of every slice", units.size * slices.size * count_numbers(x, 1), cure)
        return units.totals_by_slice(x, slices.of_length(len(x)))[:, :-1]


def _shares(design: Design, prepared: Prepared, metric: int) -> UnitShares:
    """With one row for all the metric's slices, where that is possible."""
    shape = design.computations[0].outputs[metric].formula.slice_shape
    if not (shape and design.units_within_slices):
        return UnitShares(design.sampler, prepared.frame)

    def of_model(computation: Computation, model: Stack) -> Array:
        bases = bases_of(computation, computation.outputs[metric], model.prepared, model.units)
        return jnp.stack([slices_of_units(x) for x in bases.values()]).min(axis=0)

    stacks = zip(design.computations, prepared.stacks, strict=True)
    codes = [
        jax.vmap(functools.partial(of_model, computation))(stack) for computation, stack in stacks
    ]
    slices = Slices(jnp.concatenate(codes).min(axis=0), math.prod(shape) + 1)
    return UnitShares(design.sampler, prepared.frame, slices)


def slices_of_units(basis: Basis) -> Int[Array, " units"]:
    """For units that lie within slices. One that has no weight is in the last, which is none."""
    units, slices = basis
    assert isinstance(slices, Slices)
    last, counted = slices.size - 1, reduced(units.weights.reshape(len(slices.codes), -1) > 0)
    by_row = jnp.where(counted, slices.codes, last)
    if units.of_row is None:
        return by_row
    return jnp.full(units.size, last, jnp.int32).at[units.of_row].min(by_row)


def bases_of(
    computation: Computation, output: Output, prepared: ByTerm, units: Sequence[Units]
) -> dict[int, Basis]:
    """One for each scope of a metric. If the metric joins its slices again, so does the basis."""
    bases: dict[int, Basis] = {}
    size = math.prod(output.formula.slice_shape)
    for place in (output.terms[i] for i in output.formula.bases):
        summary, scope, *_ = computation.terms[place]
        basis = summary.basis(prepared[place], units[scope])
        if not (output.formula.slice_shape and isinstance(slices := basis.slices, Slices)):
            bases.setdefault(scope, basis._replace(slices=WHOLE))
            continue
        # The slices that it joins vary fastest, and the last code still stands for no slice.
        slices = Slices(slices.codes // ((slices.size - 1) // size), size + 1, slices.repeat)
        if (first := bases.get(scope)) and isinstance(first.slices, Slices):
            basis, slices = first, _covering(first.slices, slices)
        bases[scope] = basis._replace(slices=slices)
    return bases


def _covering(first: Slices, second: Slices) -> Slices:
    """The first, with the rows that only the second puts in a slice."""
    codes = repeated(second.codes, max(len(first.codes) // len(second.codes), 1))
    codes = codes.reshape(len(first.codes), -1).min(axis=1)
    return replace(first, codes=jnp.minimum(first.codes, codes))


# --------------------------------------------------------------------------------------------------
# Sizes: how many units, observations and trials each entry rests on
# --------------------------------------------------------------------------------------------------


# Rounding leaves a derivative this large where it should be 0.
_NOISE = 1e-4


class Counted(NamedTuple):
    """The fields of `Sizes` that follow from the weights alone, whatever the metric's formula.

    Each has an entry for each slice and column, or one for all.
    """

    n_units: Array
    effective: Array
    carrying: Array
    observations: Array
    varying: Array


def is_plain(sampler: Sampler, units: Units) -> bool:
    """Whether every unit is one observation of weight 1."""
    return sampler.unit == "rows" and not units.weighted and units.positions == 1


def counted(shares: UnitShares, basis: Basis, by_column: bool) -> Counted:
    """Of the observations of a basis. Its columns are added together, unless `by_column`."""
    sampler, units, counts = shares.sampler, basis.units, shares.counts
    if is_plain(sampler, units) and not (sampler.is_stratified or basis.slices.shape):
        rows = total(counts)[None]
        return Counted(rows, rows, rows, rows, jnp.ones_like(rows))
    ones = jnp.ones_like(units.weights)
    weights = shares.by_unit(basis, ones, by_column=by_column)
    present = basis._replace(units=replace(units, weights=(units.weights > 0).astype(ones.dtype)))
    observations = shares.by_unit(present, ones, by_column=by_column)
    if not by_column:
        observations /= count_numbers(units.weights, axis=1)

    def of_row(weights: Array, observations: Array) -> Array:
        weights = shares.in_safe_units(jnp.where(counts > 0, weights, 0))
        present = jnp.where(weights > 0, counts, 0)
        varying = present
        if sampler.is_stratified:  # A unit that is alone in its stratum is drawn every time.
            varying = jnp.where(shares.stratum_totals(counts) > 1, present, 0)
        powers = (weights**power * counts for power in (1, 2, 3))
        n, seen, free, *sums = shares.totals(present, observations * counts, varying, *powers)
        # The division may be inexact, and only a whole row more begins another block.
        whole = jnp.ceil((n - 0.5) / sampler.run_length)
        weighted_counts = _effective_and_carrying(sampler, *sums)
        return jnp.stack([jnp.abs(whole), *weighted_counts, seen, ratio(free, n, 1)], axis=-1)

    return Counted(*shares.for_each_entry(of_row, weights, observations).T)


def _effective_and_carrying(
    sampler: Sampler, first: Array, second: Array, third: Array
) -> tuple[Array, Array]:
    """As in `Sizes`, from the sums of the first three powers of the units' weights."""
    effective, carrying = ratio(first**2, second, 0), second * ratio(second, third, 0) ** 2
    return effective / sampler.run_length, carrying / sampler.run_length


def counted_trials(
    shares: UnitShares, basis: Basis, slopes: WeightGradients
) -> Float[Array, "4 outputs"]:
    """`Sizes.effective`, `carrying`, `observations` and `trials`, where other rows are ignored.

    `slopes` are those of the trials' total weight, which say how much of a trial each row is.
    """
    units, by_column = basis.units, slopes.passes.columns > 1
    scaled = units.weights / safe_scale(units.weights.ravel(), headroom=0)

    def of_row(first: Array, second: Array, seen: Array) -> Array:
        by_observation, seen, *sums = shares.totals(second, seen, first, first**2, first**3)
        trials = ratio(sums[0] ** 2, by_observation, 0)
        return jnp.stack([*_effective_and_carrying(shares.sampler, *sums), seen, trials], axis=-1)

    def of_pass(number: Array) -> Array:
        (trial,) = slopes.of_pass(number).values()
        trial = jnp.where(trial > _NOISE, trial, 0)
        weightings = scaled, scaled**2, (scaled > 0).astype(scaled.dtype)
        bases = (basis._replace(units=replace(units, weights=x)) for x in weightings)
        rows = (shares.by_unit(x, trial, by_column=by_column) for x in bases)
        return shares.for_each_entry(of_row, *rows)

    at_once = backends.budget().chunk // (len(scaled) * slopes.passes.columns)
    by_pass = in_chunks(jax.vmap(of_pass), slopes.passes.each, at_once)
    return by_pass.transpose(2, 1, 0).reshape(4, -1)


def for_each_output(x: Float[Array, "*k"], outputs: int) -> Float[Array, " outputs"]:
    """From one number for each slice or column, or one for all."""
    return repeated(x.ravel(), outputs // x.size)


def sizes_of(counts: Counted, trials: TrialWeights | None, outputs: int) -> Sizes:
    """For each of a metric's outputs, from the counts and from the trials that it declares."""
    n_units, effective, carrying, observations, varying = (
        for_each_output(x, outputs) for x in counts
    )
    share = part = jnp.full_like(n_units, jnp.nan)
    if trials is not None:
        share, part, rare = (for_each_output(x, outputs) for x in trials[:3])
        # Resamples of P rows show (P - 1) / P of their variance, and an average that loses the
        # class moves too. Together that is about P / (P + 1).
        shown = jnp.nan_to_num(1 - 1 / (rare * observations + 1), nan=1)
        varying = jnp.where(part < 1, varying * shown, varying)
    return Sizes(
        n_units,
        effective,
        carrying,
        observations,
        share * observations / part,
        part,
        varying,
        independent=are_independent(effective, observations),
        estimated=jnp.zeros_like(n_units),
    )


def are_independent(effective: Array, observations: Array) -> Array:
    """Kish's count is that of the observations, but for rounding, only if they are all alike."""
    return (effective > 0.999 * observations).astype(effective.dtype)


# --------------------------------------------------------------------------------------------------
# The estimates
# --------------------------------------------------------------------------------------------------


class _Observed(NamedTuple):
    """One metric of one model."""

    value: PyTree  # The estimate.
    sizes: Float[Array, "outputs 9"]  # The fields of `Sizes`.
    slopes: WeightGradients | None  # Each metric has its own, so that a NaN slope cannot spread.
    units: tuple[Units, ...]  # These two are by scope.
    bases: dict[int, Basis]


def _observe(
    computation: Computation,
    shares: Sequence[UnitShares],
    with_influence: Sequence[bool],
    only_trials: Sequence[bool],
    model: Stack,
) -> list[_Observed]:
    """Each metric of one model, with every unit counted as in the data."""
    sampler, frame, _ = shares[0]
    weights = [units.weigh(sampler.observed(frame)) for units in model.units]
    statistics = computation.finish(model.prepared, weights)
    values = computation.values(statistics, model.valid, "estimate")

    counts: dict[Hashable, Counted] = {}  # Metrics of the same observations share theirs.
    observed = []
    for i, (output, value) in enumerate(zip(computation.outputs, values, strict=True)):
        formula, bases = output.formula, bases_of(computation, output, model.prepared, model.units)
        basis_terms = tuple(output.terms[j] for j in formula.bases)
        key = basis_terms, formula.counts_by_value, formula.slice_shape
        if key not in counts:
            each = (counted(shares[i], basis, formula.counts_by_value) for basis in bases.values())
            counts[key] = jax.tree.map(lambda *x: functools.reduce(jnp.minimum, x), *each)
        trials = formula.trials([statistics[j] for j in output.terms])
        sizes = sizes_of(counts[key], trials, count_numbers(value))

        basis, *_ = bases.values()
        if only_trials[i] and not is_plain(sampler, basis.units):
            weight = functools.partial(_weight_of_trials, formula, count_numbers(value))
            of_trials = WeightGradients.of(
                weight, computation, output, model.prepared, weights, Passes.of(formula, value)
            )
            sizes = _of_trials_alone(sizes, counted_trials(shares[i], basis, of_trials))
        slopes = None
        if with_influence[i]:
            slopes = WeightGradients.of_estimate(
                computation, output, model.prepared, weights, value
            )
        observed.append(_Observed(value, jnp.stack(sizes, axis=-1), slopes, model.units, bases))
    return observed


def _of_trials_alone(sizes: Sizes, counts: Float[Array, "4 outputs"]) -> Sizes:
    """Recall ignores the negatives, so a heavy row or group of them must not lower its count."""
    effective, carrying, observations, trials = counts
    return sizes._replace(
        effective=effective,
        carrying=carrying,
        observations=observations,
        trials=trials / sizes.part,
        independent=are_independent(effective, observations),
    )


def _weight_of_trials(formula: Formula, outputs: int, statistics: Statistics) -> Array:
    trials = formula.trials(statistics)
    assert trials is not None
    return for_each_output(trials.share * trials.weight, outputs)


# --------------------------------------------------------------------------------------------------
# The moments of the influence
# --------------------------------------------------------------------------------------------------


def moments_of(shares: UnitShares, influence: Float[Array, " units"]) -> Float[Array, "*slices 4"]:
    """The fields of `InfluenceMoments`, from one row of the influence.

    With u the influence less its stratum's mean, and sums over the units:

        acceleration  = sum(u**3) / (6 * sum(u**2)**1.5)
        concentration = sum(u**4) / sum(u**2)**2
        widening      = sum(V) / sum(u**2)
        df            = sum(V)**2 / sum(V**2 / (n - 1))

    In the last two, V = n / (n - 1) * sum(u**2) is the unbiased variance that a stratum of n units
    brings, and is summed over the strata. For blocks, `Sampler.independent` first turns u into the
    totals of runs, and gives a further factor of the widening.
    """
    counts = shares.counts
    sizes = shares.stratum_totals(counts)
    u = jnp.where(counts > 0, influence, 0)
    u = jnp.where(counts > 0, u - ratio(shares.stratum_totals(u * counts), sizes, 0), 0)
    u = jnp.where(jnp.isfinite(u), u, 0) if shares.of_unit.shape else u
    u, counts, dependence = shares.sampler.independent(shares.frame, shares.in_safe_units(u))

    squares, sizes = u * u * counts, shares.stratum_totals(counts)
    df = jnp.maximum(sizes - 1, 1)
    unbiased = squares * (sizes / df)
    variance_of_variance = unbiased * (shares.stratum_totals(unbiased) / df)
    second, third, fourth, variance, its_variance = shares.totals(
        squares, squares * u, squares * u * u, unbiased, variance_of_variance
    )
    numerators = jnp.stack([third, fourth, variance * dependence, variance**2], axis=-1)
    moments = numerators / jnp.stack([6 * second**1.5, second**2, second, its_variance], axis=-1)
    return jnp.where(jnp.isfinite(moments), moments, 0)


def _moments(
    design: Design,
    prepared: Prepared,
    shares: Sequence[UnitShares],
    by_metric: Sequence[Sequence[_Observed]],
    pairs: Int[Array, "pairs 2"] | None,
    rows_are_slices: bool,
) -> dict[int, tuple[Array, Array | None]]:
    """`Evidence.moments` and `pair_moments`, of each metric that has slopes."""
    passes = {i: first.slopes.passes for i, (first, *_) in enumerate(by_metric) if first.slopes}
    formulas = [output.formula for output in design.computations[0].outputs]
    moments = {}

    # The metrics that have one value are laid side by side, so that their moments compile once.
    if scalars := [i for i in passes if passes[i].is_scalar and not formulas[i].slice_shape]:
        only_pass = jnp.zeros(1, jnp.int32)
        influence = jnp.concatenate(
            [_influence(shares[i], by_metric[i], only_pass) for i in scalars], axis=1
        )
        together = _between_models(shares[scalars[0]], influence, pairs)
        for place, i in enumerate(scalars):
            moments[i] = jax.tree.map(lambda x, place=place: x[:, place], together)

    observations = count_numbers([[x.weights for x in stack.units] for stack in prepared.stacks])
    for i in (i for i in passes if i not in scalars):
        layout: Callable[..., tuple[Array, Array | None]]
        if not rows_are_slices:
            layout = _between_models
        elif shares[i].of_unit.shape:
            layout = _between_disjoint_slices
        else:
            layout = functools.partial(_between_overlapping_slices, formulas[i].slice_shape[0])
        rows = passes[i].columns * (1 if shares[i].of_unit.shape else passes[i].slices)
        at_once = backends.budget().chunk // (observations * rows)
        moments[i] = _pass_by_pass(layout, shares[i], by_metric[i], pairs, passes[i].each, at_once)
    return moments


def _pass_by_pass(
    layout: Callable[..., tuple[Array, Array | None]],
    shares: UnitShares,
    stacks: Sequence[_Observed],
    pairs: Int[Array, "pairs 2"] | None,
    n_passes: int,
    at_once: int,
) -> tuple[Array, Array | None]:
    """One metric's moments by `layout`, from the influence of only so many passes at once."""

    def of_passes(numbers: Int[Array, " passes"]) -> tuple[Array, Array | None]:
        by_model = layout(shares, _influence(shares, stacks, numbers), pairs)
        return jax.tree.map(lambda x: x.swapaxes(0, 1), by_model)

    def in_order_of_outputs(x: Array) -> Array:
        """From [pass, model, entry, field] to [model, output, field]. The pass varies fastest."""
        return lax.collapse(jnp.moveaxis(x, 0, 2), 1, 3)

    return jax.tree.map(in_order_of_outputs, in_chunks(of_passes, n_passes, at_once))


def _influence(
    shares: UnitShares, stacks: Sequence[_Observed], numbers: Int[Array, " passes"]
) -> Float[Array, "models passes rows units"]:
    """Of one metric, for the backward passes with these numbers."""

    def of_model(model: _Observed) -> Array:
        assert model.slopes
        of_pass = functools.partial(shares.influence, model.slopes, model.units, model.bases)
        return jax.vmap(of_pass)(numbers)

    return jnp.concatenate([in_turn(of_model, stack) for stack in stacks])


# The three layouts. Each takes influence[model, pass, row, unit], and gives the moments as
# [model, pass, entry, field], and those of the differences as [pair, pass, entry, field] or None.


def _between_models(
    shares: UnitShares,
    influence: Float[Array, "models passes rows units"],
    pairs: Int[Array, "pairs 2"] | None,
) -> tuple[Array, Array | None]:
    """For `bootstrap` and `compare`: a pair is two models, whose influences are subtracted."""
    moments = functools.partial(shares.for_each_entry, functools.partial(moments_of, shares))
    if pairs is None:
        return moments(influence), None

    def of_pairs(numbers: Array) -> Array:
        first, second = pairs[numbers].T
        return moments(influence[first] - influence[second])

    return moments(influence), in_chunks(of_pairs, len(pairs), len(influence))


def _between_disjoint_slices(
    shares: UnitShares,
    influence: Float[Array, "1 passes rows units"],
    pairs: Int[Array, "pairs 2"] | None,
) -> tuple[Array, Array | None]:
    """For `subgroups` that share no unit. `InfluenceMoments.of_sum` gives a pair's from theirs."""
    return _between_models(shares, influence, None)


def _between_overlapping_slices(
    n_slices: int,
    shares: UnitShares,
    influence: Float[Array, "1 passes rows units"],
    pairs: Int[Array, "pairs 2"] | None,
) -> tuple[Array, Array | None]:
    """For `subgroups` that a unit or a stratum may span. Each is treated as a model of its own."""
    _, n_passes, _, n_units = influence.shape
    as_models = influence[0].reshape(n_passes, n_slices, -1, n_units).swapaxes(0, 1)
    by_slice, by_pair = _between_models(shares, as_models, pairs)
    as_one_model = lax.collapse(by_slice.swapaxes(0, 1), 1, 3)[None]
    return as_one_model, by_pair
