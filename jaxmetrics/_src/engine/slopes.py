"""The derivatives of a metric's values by how often each unit counts.

A metric whose values go by column takes one backward pass for them all: each column is given
weights of its own, and no other column's value depends on those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.numerics import flat
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.engine.plan import ByTerm, Formula, Plan


def n_columns(formula: Formula, shape: tuple[int, ...]) -> int:
    """How many columns share a pass, if the metric's value has this shape."""
    return shape[0] if formula.by_column else 1


def pullback(
    plan: Plan, metric: int, prepared: ByTerm, weights: Sequence[Array], value: Any
) -> Callable[..., Any]:
    """From a cotangent of the values, as `(columns, values of each)`, to the weights' own."""
    formula = plan.formulas[metric]
    columns = n_columns(formula, jax.tree.leaves(value)[0].shape)
    own = {scope: weights[scope] for scope in {plan.terms[i].scope for i in formula.terms}}
    if formula.by_column:
        own = {
            i: jnp.broadcast_to(x.reshape(len(x), -1), (len(x), columns)) for i, x in own.items()
        }

    def outputs(own: dict[int, Array]) -> Array:
        changed = [own.get(i, x) for i, x in enumerate(weights)]
        statistics = plan.finish({i: prepared[i] for i in formula.terms}, changed)
        return flat(plan.value(metric, statistics, "estimate")).reshape(columns, -1)

    return jax.vjp(outputs, own)[1]


def unit_slopes(
    plan: Plan,
    metric: int,
    units: Sequence[Units],
    backward: Callable[..., Any],
    cotangent: Float[Array, "columns values"],
) -> Float[Array, "columns units"]:
    """An observation's weight multiplies its unit's count, and it is the count that is drawn."""
    totals = [units[scope].totals(x) for scope, x in backward(cotangent)[0].items()]
    if plan.formulas[metric].by_column:
        return totals[0].T
    return flat(totals, leading=1).sum(axis=1)[None]
