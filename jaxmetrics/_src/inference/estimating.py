"""The metrics on the data itself, and what their intervals need to know of the data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import cells
from jaxmetrics._src.core.loops import in_chunks, in_turn
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.plan import Plan
from jaxmetrics._src.engine.slopes import n_columns, pullback, unit_slopes
from jaxmetrics._src.inference.evidence import Evidence, shape_of, size_of, trials_of
from jaxmetrics._src.inference.preparing import Family, Prepared
from jaxmetrics._src.inference.study import Design
from jaxmetrics._src.sampling.base import Frame, Sampler


def estimates(
    static: tuple[Design, tuple[bool, ...]], prepared: Prepared, pairs: Int[Array, "pairs 2"] | None
) -> tuple[list[Any], list[Evidence]]:
    """Each metric's values by model, and its evidence, which has a shape if that is wanted."""
    design, wanted = static
    families = [
        in_turn(functools.partial(_observed, plan, wanted, design.sampler, prepared.frame), family)
        for plan, family in zip(design.plans, prepared.families, strict=True)
    ]
    shapes = {str(jax.tree.map(lambda x: x.shape[1:], values)) for values, *_ in families}
    if len(shapes) > 1:
        raise ValueError(
            f"The models' metrics differ in shape ({' and '.join(sorted(shapes))}). "
            "Give all the predictions the same classes or columns."
        )
    values, sizes, trials = jax.tree.map(_joined, *(x[:3] for x in families))
    found = _shapes(design, prepared, [x[3] for x in families], values, pairs)
    return values, [Evidence(sizes[i], trials[i], found.get(i)) for i in range(len(values))]


def _joined(*families: Array) -> Array:
    """Models may differ in whether their columns have sizes of their own."""
    shape = jnp.broadcast_shapes(*(x.shape[1:] for x in families))
    return jnp.concatenate([jnp.broadcast_to(x, (len(x), *shape)) for x in families])


def _observed(
    plan: Plan, wanted: tuple[bool, ...], sampler: Sampler, frame: Frame, model: Family
) -> tuple[list[Any], list[Array], list[Array], dict[int, Any]]:
    """Values, sizes, trials, and a pullback for each metric apart, lest a NaN slope spread."""
    weights = [units.weigh(sampler.observed(frame)) for units in model.units]
    statistics = plan.finish(model.prepared, weights)
    values = plan.values(statistics, model.valid, "estimate")

    @functools.cache
    def size(scopes: frozenset[int], by_column: bool) -> Array:
        each = (size_of(sampler, frame, model.units[i], by_column) for i in sorted(scopes))
        return functools.reduce(jnp.minimum, each)

    sizes = [
        size(frozenset(plan.terms[i].scope for i in formula.terms), formula.by_column)
        for formula in plan.formulas
    ]
    pullbacks = {
        i: pullback(plan, i, model.prepared, weights, values[i]) for i, x in enumerate(wanted) if x
    }
    return values, sizes, trials_of(plan, statistics), pullbacks


def _shapes(
    design: Design,
    prepared: Prepared,
    pullbacks: Sequence[dict[int, Any]],
    values: list[Any],
    pairs: Int[Array, "pairs 2"] | None,
) -> dict[int, Array]:
    """The `Evidence.shape` of each metric that has a pullback."""
    columns = {
        i: n_columns(design.plans[0].formulas[i], jax.tree.leaves(values[i])[0].shape[1:])
        for i in pullbacks[0]
    }
    passes = {i: cells(values[i], 1) // count for i, count in columns.items()}

    def influence(metric: int, outputs: Array) -> Float[Array, "models columns outputs units"]:
        def of_model(plan: Plan, units: Sequence[Units], backward: Callable[..., Any]) -> Array:
            chosen = jax.nn.one_hot(outputs, passes[metric], dtype=working_float())
            chosen = jnp.repeat(chosen[:, None], columns[metric], axis=1)
            slopes = functools.partial(unit_slopes, plan, metric, units, backward)
            return jax.vmap(slopes, out_axes=1)(chosen)

        families = zip(design.plans, prepared.families, pullbacks, strict=True)
        return jnp.concatenate(
            [in_turn(functools.partial(of_model, p), x.units, y[metric]) for p, x, y in families]
        )

    def shape(u: Array) -> Array:
        of_one = functools.partial(shape_of, design.sampler, prepared.frame)
        of = jnp.vectorize(of_one, signature="(units)->(fields)")
        if pairs is None:
            return of(u)
        paired = in_chunks(lambda i: of(u[pairs[i, 0]] - u[pairs[i, 1]]), len(pairs), len(u))
        return jnp.concatenate([of(u), paired])

    weights = cells([[units.weights for units in x.units] for x in prepared.families])
    found = {}
    # The metrics that have one value share a pass, which then compiles once.
    single = [i for i in passes if passes[i] == columns[i] == 1]
    if single:
        first = jnp.zeros(1, jnp.int32)
        together = shape(jnp.concatenate([influence(i, first) for i in single], axis=2))[:, 0]
        found = dict(zip(single, jnp.split(together, len(single), axis=1), strict=True))
    for i in (i for i in passes if i not in single):
        by_pass = in_chunks(
            lambda outputs, i=i: jnp.moveaxis(shape(influence(i, outputs)), 2, 0),  # type: ignore[misc]
            passes[i],
            backends.budget().chunk // (weights * columns[i]),
        )
        found[i] = jax.lax.collapse(jnp.moveaxis(by_pass, 0, 2), 1, 3)
    return found
