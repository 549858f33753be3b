"""The metrics on the data itself, and BCa's acceleration from each unit's influence."""

import functools
from collections.abc import Callable, Sequence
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
from jaxmetrics._src.engine.slopes import n_columns, pullback, unit_slopes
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

    formulas = design.plans[0].formulas
    columns = [
        n_columns(f, jax.tree.leaves(x)[0].shape[1:]) for f, x in zip(formulas, values, strict=True)
    ]
    per_column = [cells(x, 1) // n for x, n in zip(values, columns, strict=True)]

    def accelerations(metric: int, outputs: Int[Array, " outputs"]) -> Array:
        """As `(outputs, models and pairs, columns)`, with one column unless it is `by_column`."""

        def of_model(plan: Plan, units: Sequence[Units], backward: Callable[..., Any]) -> Array:
            return jax.vmap(functools.partial(unit_slopes, plan, metric, units, backward))(
                jax.nn.one_hot(outputs, per_column[metric], dtype=working_float())[:, None]
                * jnp.ones((1, columns[metric], 1), working_float())
            )

        by_family = zip(design.plans, prepared.families, families, strict=True)
        influence = jnp.concatenate(
            [
                in_turn(functools.partial(of_model, p), x.units, y[1][metric])
                for p, x, y in by_family
            ]
        )
        skew = jnp.vectorize(
            functools.partial(_skew, design.sampler, prepared.frame), signature="(units)->()"
        )
        if pairs is None:
            return skew(influence).swapaxes(0, 1)
        paired = in_chunks(
            lambda i: skew(influence[pairs[i, 0]] - influence[pairs[i, 1]]),
            len(pairs),
            len(influence),
        )
        return jnp.concatenate([skew(influence), paired]).swapaxes(0, 1)

    most = backends.budget().chunk // cells(
        [[u.weights for u in x.units] for x in prepared.families]
    )
    return values, [
        flat(jnp.moveaxis(in_chunks(functools.partial(accelerations, i), count, most), 0, -1), 1)
        if wanted[i]
        else None
        for i, count in enumerate(per_column)
    ]


def _linearised(
    plan: Plan, wanted: tuple[bool, ...], observed: Int[Array, " units"], model: Family
) -> tuple[list[Any], dict[int, Any]]:
    """The values, and a pullback to the weights for each metric apart, lest a NaN slope spread."""
    weights = [units.weigh(observed) for units in model.units]
    values = plan.values(plan.finish(model.prepared, weights), model.valid, "estimate")
    return values, {
        i: pullback(plan, i, model.prepared, weights, values[i]) for i, x in enumerate(wanted) if x
    }


def _skew(sampler: Sampler, frame: Frame, influence: Float[Array, " units"]) -> Float[Array, ""]:
    """`sum(u**3) / (6 sum(u**2)**1.5)` about each stratum's mean, and 0 where it is not known."""
    counts = sampler.observed(frame).astype(influence.dtype)
    u = jnp.where(counts > 0, influence, 0)
    u -= ratio(sampler.stratum_totals(frame, u * counts), sampler.stratum_totals(frame, counts), 0)
    u /= safe_scale(jnp.where(counts > 0, u, 0), headroom=0)
    squares = u * u * counts
    skew = ratio(jnp.sum(squares * u), 6 * jnp.sum(squares) ** 1.5, 0)
    return jnp.where(jnp.isfinite(skew), skew, 0)
