"""The intervals of an accumulator, and the paired comparison of several."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.programs import is_traced, on_host, placement_of, run
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.intervals.expanded import Evidence
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import Report, Request, summarise
from jaxmetrics._src.streaming.computing import evidence_and_replicates
from jaxmetrics._src.streaming.reporting import SAME_KEY, check_groups
from jaxmetrics._src.streaming.signatures import check_alike
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import GroupDraws, State


def report(
    accumulators: Sequence[tuple[Spec, State]], rule: IntervalRule, pairs: np.ndarray | None = None
) -> tuple[Report, tuple[IntervalRule, ...]]:
    """With a row for each accumulator, and the rule of each metric."""
    (spec, state), *others = accumulators
    spec = spec.covering(*(x.traits for x, _ in others))
    if spec.settings.n_resamples is None:
        raise ValueError(
            "intervals needs replicates. Pass n_resamples= and key= to Accumulator.create."
        )
    for own in accumulators:
        check_groups(*own)
    rule = replace(
        rule,
        unit="groups" if spec.draws_groups else "rows",
        estimates_units=True,
        skew_from_replicates=True,
    )
    rules = tuple(rule.of_metric(traits) for traits in spec.traits)
    slice_axes = tuple(len(x.formula.slice_shape) for x in spec.layout.computation.outputs)

    with jax.debug_nans(False):  # NaN marks what is undefined or unknown, and is no fault.
        found = [run(evidence_and_replicates, *own) for own in accumulators]
    seen = [_seen(state) for _, state in accumulators]
    evidence, replicates = on_host(_side_by_side, None, found, seen)
    request = Request(rules, slice_axes, spec.settings.n_resamples)
    summarised = on_host(summarise, request, evidence, replicates, pairs)
    in_callers_order = tuple(spec.by_name(rules).values())
    return Report(spec.by_name(summarised), placement_of(state)), in_callers_order


def check_comparable(accumulators: Mapping[Any, tuple[Spec, State]]) -> None:
    """Refuse accumulators whose replicates are not paired, as far as the host can see."""
    (first, (spec, _)), *others = accumulators.items()
    for name, (own_spec, _) in accumulators.items():
        if not own_spec.draws_groups:
            raise ValueError(
                f"Accumulator {name!r} is not grouped, so its replicates pair with no other's. "
                "Create each with grouped=True, n_resamples= and the same key=, and pass each "
                "example's index as groups=."
            )
        check_alike(spec, own_spec, "compare", ignored=["capacity"])
    seen = [_seen(own) for _, own in accumulators.values()]
    if is_traced(seen):
        return
    (key, *ids), *of_others = jax.device_get(seen)
    for (name, _), (own_key, *own_ids) in zip(others, of_others, strict=True):
        if not np.array_equal(key, own_key):
            raise ValueError(f"Accumulators {first!r} and {name!r} have different keys. {SAME_KEY}")
        if not all(map(np.array_equal, ids, own_ids)):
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
    _: None, found: Sequence[tuple[list[Evidence], AnyArray]], seen: Sequence[tuple[AnyArray, ...]]
) -> tuple[list[Evidence], AnyArray]:
    """As the models of one study. If they saw different examples, all is NaN."""
    evidence, replicates = zip(*found, strict=True)
    if len(found) == 1:
        return found[0]
    xp = namespace(replicates[0])
    same = xp.stack(
        [(xp.stack(own) == own[0][None]).all() for own in zip(*seen, strict=True)]
    ).all()
    joined = jax.tree.map(lambda *x: xp.where(same, xp.concatenate(x), np.nan), *evidence)
    return joined, xp.where(same, xp.concatenate(replicates, axis=1), np.nan)
