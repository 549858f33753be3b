"""From a state to the metrics' values and intervals, by the formulas of a single call."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmetrics._src.accumulating import poisson
from jaxmetrics._src.accumulating.layout import TICKET, WEIGHT, Layout, layout_of
from jaxmetrics._src.accumulating.spec import Spec
from jaxmetrics._src.accumulating.state import State, cells, is_foreign
from jaxmetrics._src.intervals import interval
from jaxmetrics._src.limits import check_cells
from jaxmetrics._src.metrics.binned import Bounds
from jaxmetrics._src.plan import nan_unless
from jaxmetrics._src.results import Interval


def values(spec: Spec, state: State) -> list[Any]:
    layout = layout_of(spec)
    ranked = {}
    if state.buffer:
        rows = state.buffer.contents
        ranked = _finish(layout, _prepare(layout, rows), rows[WEIGHT])
    return _apply_formulas(layout, state.sums, ranked, _sound(spec, state))


def intervals(static: tuple[Spec, float], state: State) -> list[Interval]:
    spec, confidence_level = static
    assert state.bootstrap and spec.n_resamples
    layout, ranked = layout_of(spec), {}
    estimates = [_point(value) for value in values(spec, state)]
    check_cells("The replicates", spec.n_resamples * cells(estimates), "Lower n_resamples.")
    if state.buffer:
        rows = state.buffer.contents
        prepared = _prepare(layout, rows)
        ranked = poisson.over_replicates(
            lambda weights: _finish(layout, prepared, weights, replicate=True),
            rows[WEIGHT],
            rows[TICKET],
            spec.n_resamples,
            cells(rows),
        )
    sound = _sound(spec, state) & ~state.bootstrap.streams.repeated
    replicates = jax.vmap(lambda sums, ranked: _apply_formulas(layout, sums, ranked, sound))(
        state.bootstrap.sums, ranked
    )
    return [
        interval(estimate, _point(drawn), "percentile", confidence_level)
        for estimate, drawn in zip(estimates, replicates, strict=True)
    ]


def _prepare(layout: Layout, rows: dict[str, Any]) -> dict[int, Any]:
    """The summaries that read the buffer, by their place in the plan."""
    return {
        place: summary.prepare(rows[WEIGHT], *(rows[layout.buffered[i]] for i in inputs))
        for place, (summary, inputs) in enumerate(layout.plan.summaries)
        if place not in layout.sum_names
    }


def _finish(
    layout: Layout, prepared: dict[int, Any], weights: Array, *, replicate: bool = False
) -> dict[int, Any]:
    summaries = {place: layout.plan.summaries[place][0] for place in prepared}
    return {
        place: (summary.finish_replicate if replicate else summary.finish)(prepared[place], weights)
        for place, summary in summaries.items()
    }


def _apply_formulas(
    layout: Layout, sums: dict[str, Any], ranked: dict[int, Any], sound: Bool[Array, " metrics"]
) -> list[Any]:
    totals = {name: summary.from_state(sums[name]) for name, (summary, _) in layout.summed.items()}
    statistics = ranked | {place: totals[name] for place, name in layout.sum_names.items()}
    results = layout.plan.apply_formulas([statistics[place] for place in sorted(statistics)])
    return nan_unless(sound & (totals[WEIGHT] > 0), results)


def _sound(spec: Spec, state: State) -> Bool[Array, " metrics"]:
    void = state.invalid | is_foreign(spec, state)
    if state.buffer:
        void |= state.buffer.overflowed & jnp.array(layout_of(spec).needs_buffer)
    return ~void


def _point(value: Any) -> Array:
    return value.estimate if isinstance(value, Bounds) else value
