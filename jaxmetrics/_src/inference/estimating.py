"""The metrics on the data itself, and BCa's acceleration from each unit's influence."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.loops import in_chunks, in_turn
from jaxmetrics._src.core.numerics import flat, ratio, safe_scale, working_float
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.plan import Plan
from jaxmetrics._src.inference.preparing import Family, Prepared
from jaxmetrics._src.inference.study import Design
from jaxmetrics._src.sampling.base import Frame, Sampler


def estimates(
    static: tuple[Design, tuple[bool, ...]], prepared: Prepared, pairs: Int[Array, "pairs 2"] | None
) -> tuple[list[Any], list[Any]]:
    """Each metric's values by model, and if wanted its accelerations by model and then by pair."""
    design, wanted = static
    observed = design.sampler.observed(prepared.frame)
    families = [
        in_turn(functools.partial(_linearised, plan, wanted, observed), family)
        for plan, family in zip(design.plans, prepared.families, strict=True)
    ]
    shapes = {str(jax.tree.map(lambda x: x.shape[1:], values)) for values, _ in families}
    if len(shapes) > 1:
        raise ValueError(
            f"The models' metrics differ in shape ({' and '.join(sorted(shapes))}). "
            "Give all the predictions the same classes or columns."
        )
    values = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *(x for x, _ in families))

    def accelerations(metric: int, outputs: Int[Array, " outputs"]) -> Array:
        def of_model(units: Units, pullback: Callable[..., Any]) -> Array:
            chosen = jax.nn.one_hot(outputs, cells(values[metric], 1), dtype=working_float())
            # A row's weight multiplies its count, and it is the count that is drawn.
            return jax.vmap(lambda x: units.totals(pullback(x)[0]))(chosen)

        by_family = zip(prepared.families, families, strict=True)
        influence = jnp.concatenate(
            [in_turn(of_model, x.units, y[1][metric]) for x, y in by_family]
        )
        skew = jax.vmap(jax.vmap(functools.partial(_skew, design.sampler, prepared.frame)))
        if pairs is None:
            return skew(influence).T
        paired = in_chunks(
            lambda i: skew(influence[pairs[i, 0]] - influence[pairs[i, 1]]),
            len(pairs),
            len(influence),
        )
        return jnp.concatenate([skew(influence), paired]).T

    most = backends.budget().chunk // cells([x.units.weights for x in prepared.families])
    return values, [
        in_chunks(functools.partial(accelerations, i), cells(value, 1), most).T
        if wanted[i]
        else None
        for i, value in enumerate(values)
    ]


def _linearised(
    plan: Plan, wanted: tuple[bool, ...], observed: Int[Array, " units"], model: Family
) -> tuple[list[Any], dict[int, Any]]:
    """The values, and a pullback to the weights for each metric apart, lest a NaN slope spread."""
    weights = model.units.weigh(observed)

    def outputs(metric: int, weights: Array) -> Array:
        prepared = {i: model.prepared[i] for i in plan.formulas[metric].terms}
        return flat(plan.value(metric, plan.finish(prepared, weights), resampled=True))

    values = plan.values(plan.finish(model.prepared, weights), model.valid, resampled=True)
    chosen = (i for i, want in enumerate(wanted) if want)
    return values, {i: jax.vjp(functools.partial(outputs, i), weights)[1] for i in chosen}


def _skew(sampler: Sampler, frame: Frame, influence: Float[Array, " units"]) -> Float[Array, ""]:
    """`sum(u**3) / (6 sum(u**2)**1.5)` about each stratum's mean, and 0 where it is not known."""
    counts = sampler.observed(frame).astype(influence.dtype)
    u = jnp.where(counts > 0, influence, 0)
    u -= ratio(sampler.stratum_totals(frame, u * counts), sampler.stratum_totals(frame, counts), 0)
    u /= safe_scale(jnp.where(counts > 0, u, 0), headroom=0)
    squares = u * u * counts
    skew = ratio(jnp.sum(squares * u), 6 * jnp.sum(squares) ** 1.5, 0)
    return jnp.where(jnp.isfinite(skew), skew, 0)
