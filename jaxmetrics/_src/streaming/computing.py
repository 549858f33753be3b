"""From an accumulator's state to its values, its intervals, and why some are NaN.

A state's sums are the statistics that a single call would have, and its buffer holds the rows of
the other summaries. So `values` has only to apply the metrics' formulas, and
`evidence_and_replicates` to apply them to each replicate too. `report` makes intervals of those, by
the code that serves `bootstrap`. One thing is harder here: an interval needs to know how many units
a metric rests on, and the units are gone. `accumulated_sizes` estimates that from the replicates.

A compiled update cannot raise, so it only flags bad input. `check_state` explains the flags.
"""

import functools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxmetrics._src.core.limits import check_fits, count_numbers
from jaxmetrics._src.core.numerics import namespace, ratio, working_float
from jaxmetrics._src.core.programs import is_traced, on_host, placement_of, run
from jaxmetrics._src.core.slices import repeated
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.computation import ByTerm, Output
from jaxmetrics._src.engine.recipes import Formula, Traits, TrialWeights
from jaxmetrics._src.inference.evidence import Counted, for_each_output, sizes_of
from jaxmetrics._src.inputs.batch import Rows
from jaxmetrics._src.inputs.readers import Checks, SortKeys, reduced
from jaxmetrics._src.inputs.slicers import UnitIds
from jaxmetrics._src.intervals.expanded import Evidence, Sizes
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import ReplicateTable
from jaxmetrics._src.sampling.samplers import numbered, outer_numbers
from jaxmetrics._src.streaming.drawing import poisson_replicates, units_of
from jaxmetrics._src.streaming.spec import ROWS, Spec, check_alike, per_row_digests
from jaxmetrics._src.streaming.state import EXACT_GROUPS, Buffer, GroupDraws, State, is_foreign
from jaxmetrics._src.summaries.wrappers import Sliced, UnitMeans

# --------------------------------------------------------------------------------------------------
# Values and replicates
# --------------------------------------------------------------------------------------------------


def values(spec: Spec, state: State) -> list[PyTree]:
    """The value of each output, which is NaN where its input was bad."""
    return spec.layout.computation.values(_statistics(spec, state), _sound(spec, state))


def values_and_remainders(spec: Spec, state: State) -> tuple[list[PyTree], list[PyTree | None]]:
    """With what rounding took off each value, where its formula can tell."""
    computation, statistics = spec.layout.computation, _statistics(spec, state)
    remainders = [
        x.formula.remainder([statistics[i] for i in x.terms]) for x in computation.outputs
    ]
    return computation.values(statistics, _sound(spec, state)), remainders


def evidence_and_replicates(
    spec: Spec, state: State
) -> tuple[list[Evidence], Float[Array, "n_resamples 1 outputs"]]:
    """What an interval is made from, shaped as for a `bootstrap` of one model."""
    assert state.bootstrap and spec.settings.n_resamples
    computation, n_resamples = spec.layout.computation, spec.settings.n_resamples
    observed = _statistics(spec, state)
    sound = _sound(spec, state)
    estimates = computation.values(observed, sound, "estimate")
    check_fits("The replicates", n_resamples * count_numbers(estimates), "Lower n_resamples.")

    drawn = jax.vmap(spec.layout.from_states)(state.bootstrap.sums)
    if state.buffer:
        drawn |= _buffered_replicates(spec, state.buffer, n_resamples)
    is_bootstrap = ~(state.bootstrap.spoiled | splits_a_unit(spec, state))
    has_interval = [
        is_sound & is_bootstrap & (not _reads_a_scalar(spec, output))
        for is_sound, output in zip(sound, computation.outputs, strict=True)
    ]

    evidence = []
    for place, estimate in enumerate(estimates):
        sizes = accumulated_sizes(spec, state, place, observed, drawn, count_numbers(estimate))
        evidence.append(Evidence(estimate, jnp.stack(sizes, axis=-1)))
    replicates = computation.flat_replicates(drawn, has_interval)
    replicates = _with_sums_of_fixed_size(spec, state, estimates, replicates)
    return jax.tree.map(lambda x: x[None], evidence), replicates[:, None]


def _reads_a_scalar(spec: Spec, output: Output) -> bool:
    """A batch's mean says nothing of how its rows vary, so it has no honest interval."""
    scalars = {x.name for x in spec.settings.examples.arguments if x.scalar}
    inputs = [spec.plan.inputs.each[i] for of_scope in output.inputs for i in of_scope]
    return any(leaf.name in scalars for x in inputs for leaf in x.source.leaf_sources)


def _with_sums_of_fixed_size(
    spec: Spec, state: State, estimates: Sequence[PyTree], replicates: Array
) -> Float[Array, "n_resamples outputs"]:
    """`with_fixed_size` in the columns of each metric that is a sum."""
    computation = spec.layout.computation
    ends = np.cumsum([count_numbers(x) for x in estimates])
    by_metric = jnp.split(replicates, ends[:-1], axis=1)
    for i, output in enumerate(computation.outputs):
        if spec.traits[i].is_sum:
            scope, estimate = computation.terms[output.terms[0]].scope, output.flat(estimates[i])
            by_metric[i] = with_fixed_size(spec, state, scope, estimate, by_metric[i])
    return jnp.concatenate(by_metric, axis=1)


def splits_a_unit(spec: Spec, state: State) -> Bool[Array, ""]:
    """Whether the rows of some unit of a `mean_over` were in different groups."""
    split = jnp.zeros((), bool)
    if not (state.buffer and spec.draws_groups):
        return split
    kept, capacity, inputs = state.buffer.contents, state.buffer.capacity, spec.plan.inputs
    for place, name in spec.layout.buffered:
        if not isinstance(inputs.each[place].source, UnitIds):
            continue
        weight_name = dict(spec.layout.buffered_weights)[inputs.maskings[place].scope]
        # The first word of its ticket stands for an observation's group.
        tickets = kept[f"{weight_name}_ticket"].reshape(capacity, -1, 2)[..., 0]
        counted = reduced(kept[weight_name].reshape(*tickets.shape, -1) > 0, 2).ravel()
        unit_of_row, _ = numbered(SortKeys(kept[name]), state.buffer.taken)
        units = repeated(unit_of_row, tickets.shape[1])
        groups, _ = numbered(SortKeys(tickets.reshape(-1, 1)), counted)
        _, is_nested = outer_numbers(units, groups, counted, capacity)
        split |= ~is_nested
    return split


def _statistics(spec: Spec, state: State) -> ByTerm:
    """Of every term: from its sums, or else from the rows in the buffer."""
    layout = spec.layout
    statistics = layout.from_states(state.sums)
    if state.buffer:
        rows = _buffered(spec, state.buffer)
        statistics |= layout.computation.statistics(rows, layout.buffered_terms)
    return statistics


def _buffered(spec: Spec, buffer: Buffer) -> Rows:
    """The rows that were kept. The inputs and weights that only sums read are not among them."""
    layout, kept = spec.layout, buffer.contents
    axes = layout.computation.scope_axes
    inputs = {i: kept[name] for i, name in layout.buffered}
    weights = {i: kept[name] for i, name in layout.buffered_weights}
    unused = jnp.zeros((buffer.capacity, *(1,) * max(axes)), working_float())
    return Rows(
        tuple(inputs.get(i) for i in range(len(spec.plan.inputs.each))),
        tuple(weights.get(i, unused) for i in range(len(axes))),
        buffer.taken,
        spec.plan.inputs.operands,
    )


def _buffered_replicates(spec: Spec, buffer: Buffer, n_resamples: int) -> ByTerm:
    """Of the terms that do not merge. The stored tickets give the counts that the sums had."""
    layout, rows, kept = spec.layout, _buffered(spec, buffer), buffer.contents
    computation, weights = layout.computation, layout.computation.weights(rows)
    prepared = computation.prepare(rows, weights, layout.buffered_terms)
    if not spec.draws_groups:
        units = units_of(weights, buffer.capacity)
        return poisson_replicates(computation, prepared, units, kept["ticket"], n_resamples)
    replicates: ByTerm = {}
    for scope, name in layout.buffered_weights:  # Each of its observations has a ticket.
        in_scope = {i: x for i, x in prepared.items() if computation.terms[i].scope == scope}
        if in_scope:
            tickets = kept[f"{name}_ticket"].reshape(-1, 2)
            units = [Units(weights[scope], None, len(tickets))] * len(weights)
            replicates |= poisson_replicates(computation, in_scope, units, tickets, n_resamples)
    return replicates


def _sound(spec: Spec, state: State) -> list[Array]:
    """For each output, whether its input was good, its rows fitted, and the state is its own."""
    void = (state.invalid | is_foreign(spec, state))[spec.slots]
    if state.buffer:
        void |= state.buffer.overflowed & jnp.array(spec.layout.needs_buffer)
    return list(jnp.unstack(~void))


# --------------------------------------------------------------------------------------------------
# How much data a metric rests on
#
# Let unit i have the weight h[i], and W be their total. A replicate's total is sum(c[i] * h[i]),
# where each count c[i] is Poisson(1), whose variance and third central moment are both 1. So the
# relative error e of the replicates' totals has
#
#     mean(e**2) = sum(h**2) / W**2        mean(e**3) = sum(h**3) / W**3
#
# The inverse of the first is Kish's effective count (Kish 1965, "Survey Sampling"). The inverse of
# the squared skewness, sum(h**2)**3 / sum(h**3)**2, counts the units that carry the variance. The
# weights 1, 1 and 2 give 16 / 6 = 2.7 and 216 / 100 = 2.2. Neither needs the units themselves.
# --------------------------------------------------------------------------------------------------


class _KishCounts(NamedTuple):
    """The two counts, as estimated from a total weight and its replicates."""

    units: Array  # The effective count.
    carrying: Array  # Those that carry the variance.
    all_weigh_one: Array  # As far as the replicates show.

    @classmethod
    def of(cls, weight: Array, drawn: Array) -> Self:
        """`drawn` has a first axis of replicates."""
        errors = ratio(drawn, weight[None], 1) - 1
        count = ratio(1.0, jnp.nanmean(errors**2, axis=0), 0)
        # Less two of its standard errors, or few replicates would show heavy units by chance.
        skew = jnp.nanmean(errors**3, axis=0) * count**1.5 - 2 * math.sqrt(6 / len(drawn))
        carrying = jnp.minimum(ratio(1.0, jnp.maximum(skew, 0) ** 2, jnp.inf), count)
        is_whole = weight % 1 == 0
        return cls(count, carrying, is_whole & (jnp.abs(count - weight) <= _noise(drawn) * weight))


def _noise(drawn: Array) -> float:
    """Five standard errors of the variance of so many replicates, as a share of it."""
    return 5 * math.sqrt(3 / len(drawn))


def accumulated_sizes(
    spec: Spec, state: State, place: int, observed: ByTerm, drawn: ByTerm, outputs: int
) -> Sizes:
    """Of one of the computation's outputs. Other metrics beside it have no say."""
    computation = spec.layout.computation
    formula, terms, _ = computation.outputs[place]
    each = [_counted(spec, state, formula, terms[i], observed, drawn) for i in formula.bases]
    counts, exact = jax.tree.map(lambda *x: functools.reduce(jnp.minimum, x), *each)
    trials = formula.trials([observed[i] for i in terms])
    estimated = for_each_output((~exact).astype(counts.n_units.dtype), outputs)
    sizes = sizes_of(counts, trials, outputs)._replace(estimated=estimated)
    declared = spec.traits[place].trials
    if not (trials and declared and declared.only_rows):
        return sizes

    in_replicates = jax.vmap(formula.trials)([drawn[i] for i in terms])
    assert in_replicates
    has_positions = computation.scope_axes[computation.terms[terms[0]].scope] > 1
    return _of_trials_alone(sizes, trials, in_replicates, spec.draws_groups, has_positions)


def _of_trials_alone(
    sizes: Sizes, trials: TrialWeights, drawn: TrialWeights, grouped: bool, has_positions: bool
) -> Sizes:
    """Recall ignores the negatives, so a heavy row or group of them must not lower its count."""
    by_output = functools.partial(for_each_output, outputs=len(sizes.trials))
    weight = trials.share * trials.weight
    kish = _KishCounts.of(weight, drawn.share * drawn.weight)
    units, carrying = by_output(kish.units), by_output(kish.carrying)
    observations = by_output(weight) if grouped or has_positions else units
    unweighted = by_output(trials.weight) == sizes.observations
    recounted = sizes._replace(
        n_units=sizes.n_units if grouped else jnp.maximum(sizes.n_units, jnp.floor(units)),
        effective=units,
        carrying=carrying,
        observations=jnp.maximum(observations, units),
        independent=jnp.zeros_like(units),
        trials=jnp.where(unweighted, observations, units) / sizes.part,
    )
    # Unweighted rows are counted exactly, which is better than any estimate.
    is_exact = unweighted & (sizes.effective == sizes.observations)
    return jax.tree.map(lambda x, y: jnp.where(is_exact, x, y), sizes, recounted)


def _counted(
    spec: Spec, state: State, formula: Formula, place: int, observed: ByTerm, drawn: ByTerm
) -> tuple[Counted, Array]:
    """The counts, and whether that of the units is exact.

    The term at `place` is a total weight, or the number of a `mean_over`'s units.
    """
    computation = spec.layout.computation
    summary, scope, *_ = computation.terms[place]
    sliced = isinstance(summary, Sliced)
    summary = summary.inner if isinstance(summary, Sliced) else summary
    of_units = isinstance(summary, UnitMeans)

    def weight_of(statistics: Array) -> Array:
        weight = statistics[..., 0, :] if of_units else statistics
        if formula.counts_by_value and of_units:
            return weight
        weight = weight.mean(axis=-1) if of_units else weight
        return weight.reshape(*formula.slice_shape, -1).sum(axis=-1)  # Of any that it joins.

    weight = weight_of(observed[place])
    if isinstance(summary, UnitMeans) and summary.weighting == "equal":
        weight = jnp.round(weight)  # Shares of units add up to a whole number but for rounding.
    kish = _KishCounts.of(weight, jax.vmap(weight_of)(drawn[place]))
    has_positions = computation.scope_axes[scope] > 1 and not of_units
    # Otherwise each unit is one observation, and the replicates tell all that is known.
    has_larger_units = has_positions or spec.draws_groups
    n_units, effective, all_weigh_one = jnp.round(kish.units), kish.units, kish.all_weigh_one
    is_exact = all_weigh_one
    observations = jnp.maximum(weight, effective) if has_larger_units else effective

    if has_larger_units:  # The state has counted the units, which caps all else.
        rows, known = state.sums[ROWS].rounded, _known_units(state)
        # The count of many groups is itself an estimate.
        margin = jnp.where(spec.draws_groups & (known >= EXACT_GROUPS), 1.1, 1)
        all_weigh_one &= weight <= known * margin
        is_of_all_units = not (sliced or of_units)
        n_units = known if is_of_all_units else jnp.minimum(n_units, known)
        is_counted = jnp.logical_or(not spec.draws_groups, known < EXACT_GROUPS)
        is_exact = all_weigh_one | is_counted if is_of_all_units else all_weigh_one
        effective = jnp.minimum(effective, known)
        observations = observations if has_positions else jnp.minimum(observations, rows)
    # If every unit weighs one, the total weight is their exact number.
    estimates = n_units, effective, kish.carrying, observations
    counts = [jnp.where(all_weigh_one, weight, x) for x in estimates]
    return Counted._make([*counts, jnp.ones_like(weight)]), is_exact


def with_fixed_size(
    spec: Spec, state: State, scope: int, estimate: Array, replicates: Array
) -> Float[Array, "n_resamples outputs"]:
    """The replicates of a sum, without the variance that comes of drawing a random number of units.

    Of n units with terms t, Poisson replicates have the variance sum(t**2), where a sample of fixed
    size has that less sum(t)**2 / n. No state holds a replicate's number of units, but it holds its
    total weight. If all units weigh the same, that is as good. Otherwise the excess is taken from
    the part of the replicates that moves with the weight, as far as Kish's count surely allows.
    """
    assert state.bootstrap
    name = dict(spec.layout.summed)[scope]
    weight, drawn = state.sums[name].rounded, state.bootstrap.sums[name].rounded
    kish = _KishCounts.of(weight, drawn)
    errors = (ratio(drawn, weight, 1) - 1)[:, None]
    if ROWS in state.sums:
        units = _known_units(state)
    else:  # The first format has no count, and infinity takes no excess away.
        units = jnp.where(kish.all_weigh_one, weight, jnp.inf)

    # Units weigh the same if one whole number divides every total, and fits both counts of them.
    size = jnp.maximum(jnp.round(weight / units), 1)
    alike = jnp.all(drawn % size == 0) & (abs(kish.units * size - weight) <= _noise(drawn) * weight)
    misfit = abs(units * size - weight)
    alike &= misfit <= jnp.where(units < EXACT_GROUPS, 0, 0.1 * spec.draws_groups * weight)

    # The replicates' regression on the error of their weight, and the slope that is to remain.
    moved = errors - errors.mean()
    slope = ratio(jnp.nansum(moved * (replicates - estimate), axis=0), jnp.sum(moved**2), 0)
    excess = estimate**2 * jnp.maximum(jnp.minimum(kish.units / units, 1) - _noise(drawn) / 2, 0)
    remaining = jnp.sign(slope) * jnp.sqrt(jnp.maximum(slope**2 - excess, 0))
    rescaled = ratio(replicates, 1 + errors)
    return jnp.where(alike, rescaled, replicates - (slope - remaining) * errors)


def _known_units(state: State) -> Float[Array, ""]:
    draws = state.bootstrap
    return draws.groups.n_groups if isinstance(draws, GroupDraws) else state.sums[ROWS].rounded


# --------------------------------------------------------------------------------------------------
# Values for a logger, and why some are NaN
# --------------------------------------------------------------------------------------------------


SAME_KEY = "A group's counts follow from the key, so create grouped accumulators with the same one."


def as_scalars(
    name: str, value: PyTree, remainder: PyTree | None, traits: Traits
) -> Iterator[tuple[str, float]]:
    """Each number of a metric's value, under a path such as `"f1/2"`."""
    if remainder is not None:
        value = jax.tree.map(
            lambda x, rest: x.astype(float) + np.nan_to_num(rest), value, remainder
        )
    for path, leaf in jax.tree.leaves_with_path(value):
        fields = [jax.tree_util.keystr((key,), simple=True) for key in path]
        by_axis = (*traits.slice_names, *[traits.entry_names] * leaf.ndim)
        for index in np.ndindex(leaf.shape):
            places = (names[i] if names else i for names, i in zip(by_axis, index, strict=False))
            yield "/".join(map(str, (name, *fields, *places))), float(leaf[index])


def check_state(spec: Spec, state: State) -> None:
    """Raise if any metric is NaN for a reason that the state records."""
    if is_traced(state):
        raise ValueError("check() raises on the host. Return the accumulator from jit first.")
    on_host = jax.device_get(state._replace(buffer=None, bootstrap=None))
    if is_foreign(spec, on_host):
        raise ValueError(
            "Every metric is NaN: this state comes from a checkpoint of other metrics, options or "
            "shapes. Restore it into an accumulator that was created as the saved one was. Defined "
            "metrics that share a name must also keep the names that you track them under."
        )
    layout, capacity, names = spec.layout, spec.settings.capacity, dict(spec.layout.summed)
    full = bool(state.buffer and jax.device_get(state.buffer.filled) > state.buffer.capacity)
    findings: dict[str, list[str]] = {}
    for x in spec.tracked:
        output = layout.computation.outputs[x.output]
        sums = [on_host.sums[names[i]] for i in output.terms if i in names]
        if on_host.invalid[x.slot] or any(np.isnan(leaf).any() for leaf in jax.tree.leaves(sums)):
            findings.setdefault(_likely_causes(spec, output), []).append(x.name)
        elif full and layout.needs_buffer[x.output]:
            cause = f"the buffer is full. Raise capacity, now {capacity:,}, to hold every row."
            findings.setdefault(cause, []).append(x.name)
    if findings:
        lines = (f"{', '.join(map(repr, each))}: NaN because {x}" for x, each in findings.items())
        raise ValueError("\n".join(lines))
    check_groups(spec, state)


def check_groups(spec: Spec, state: State) -> None:
    """Raise if a grouped accumulator's replicates are no bootstrap. Inside `jit` they are NaN."""
    if not isinstance(state.bootstrap, GroupDraws) or is_traced(state):
        return
    if jax.device_get(state.bootstrap.spoiled):
        raise ValueError(f"The intervals are NaN, after a merge across keys. {SAME_KEY}")
    may_split = spec.settings.grouped or len(spec.plan.unit_ids) > 1
    if spec.plan.unit_ids and may_split and jax.device_get(run(splits_a_unit, spec, state)):
        raise ValueError(
            "The intervals are NaN, since the rows of one unit of mean_over were in different "
            "groups. A unit is drawn whole, so pass groups that join units and split none."
        )


def _likely_causes(spec: Spec, output: Output) -> str:
    """A state records only that a check failed, so this lists the checks that its readers make."""
    causes, data = [], spec.settings.examples.stand_ins()
    for source in (spec.plan.inputs.each[i] for places in output.inputs for i in places):
        column, reader = data.column(source.source), source.reader
        checks, tail = Checks(column.name), reader.tail(column.shape)
        reader.apply(np.zeros((1, *tail), column.values.dtype), checks, source.operands)
        causes += [f"{column.name} had {x.cause}. {x.cure}" for x in checks.faults if x.likely]
        if checks.negatives:
            causes.append(f"{column.name} had more than two labels. Pass labels or num_classes.")
    if per_row_digests(spec.layout.computation.terms[i] for i in output.terms):
        causes.append("per_row gave NaN or infinity, as for 0 / 0.")
    causes.append("An unmasked value was NaN, a weight negative, or a mask neither 0 nor 1.")
    if spec.settings.axes:
        causes.append("Rows were added both inside and outside the mapped axis.")
    listed = textwrap.indent("\n".join(dict.fromkeys(causes)), "  - ")
    return f"of bad input since the last reset. The likely causes:\n{listed}"


# --------------------------------------------------------------------------------------------------
# Intervals, and the paired comparison of several accumulators
# --------------------------------------------------------------------------------------------------


def report(
    accumulators: Sequence[tuple[Spec, State]], rule: IntervalRule, names: Sequence[Any] = (None,)
) -> ReplicateTable:
    """With a row for each accumulator, under these names."""
    (spec, state), *others = accumulators
    spec = spec.covering(*(x.traits for x, _ in others))
    if spec.settings.n_resamples is None:
        raise ValueError(
            "intervals needs replicates. Pass n_resamples= and key= to Accumulator.create."
        )
    for accumulator in accumulators:
        check_groups(*accumulator)
    rule = replace(
        rule,
        unit="groups" if spec.draws_groups else "rows",
        estimates_units=True,
        skew_from_replicates=True,
    )
    rules = tuple(rule.of_metric(traits) for traits in spec.traits)

    with jax.debug_nans(False):  # NaN marks what is undefined or unknown, and is no fault.
        computed = [run(evidence_and_replicates, *x) for x in accumulators]
    seen = [_seen(state) for _, state in accumulators]
    evidence, replicates = on_host(_side_by_side, None, computed, seen)
    return ReplicateTable(
        replicates,
        spec.settings.n_resamples,
        evidence,
        rules,
        spec.layout.computation.slice_axes,
        metrics=spec.by_name(range(len(rules))),
        rows={name: i for i, name in enumerate(names)},
        placement=placement_of(state),
    )


def check_comparable(accumulators: Mapping[Any, tuple[Spec, State]]) -> None:
    """Refuse accumulators whose replicates are not paired, as far as the host can see."""
    first, *others = accumulators
    spec, _ = accumulators[first]
    for name, (other, _) in accumulators.items():
        if not other.draws_groups:
            raise ValueError(
                f"Accumulator {name!r} is not grouped, so its replicates pair with no other's. "
                "Create each with grouped=True, n_resamples= and the same key=, and pass each "
                "example's index as groups=."
            )
        check_alike(spec, other, "compare", ignored=["capacity"])
    seen = [_seen(state) for _, state in accumulators.values()]
    if is_traced(seen):
        return
    (key, *ids), *of_others = jax.device_get(seen)
    for name, (other_key, *other_ids) in zip(others, of_others, strict=True):
        if not np.array_equal(key, other_key):
            raise ValueError(f"Accumulators {first!r} and {name!r} have different keys. {SAME_KEY}")
        if not all(map(np.array_equal, ids, other_ids)):
            raise ValueError(
                f"Accumulators {first!r} and {name!r} saw different examples, so their difference "
                "would not be paired. Update each with the same ids in groups=, as often each, in "
                "any order and batches."
            )


def _seen(state: State) -> tuple[Array, ...]:
    """What is equal in accumulators that drew the same counts for the same examples."""
    draws = state.bootstrap
    return (draws.key, *draws.groups) if isinstance(draws, GroupDraws) else ()


def _side_by_side(
    _: None,
    computed: Sequence[tuple[list[Evidence], AnyArray]],
    seen: Sequence[tuple[AnyArray, ...]],
) -> tuple[list[Evidence], AnyArray]:
    """As the models of one study. If they saw different examples, all is NaN."""
    if len(computed) == 1:
        return computed[0]
    evidence, replicates = zip(*computed, strict=True)
    xp = namespace(replicates[0])
    by_field = [(xp.stack(arrays) == arrays[0][None]).all() for arrays in zip(*seen, strict=True)]
    same = xp.stack(by_field).all()
    joined = jax.tree.map(lambda *x: xp.where(same, xp.concatenate(x), np.nan), *evidence)
    return joined, xp.where(same, xp.concatenate(replicates, axis=1), np.nan)
