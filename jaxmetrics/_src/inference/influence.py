"""How much each row moves a metric."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxmetrics._src.core.compiling import run, run_light
from jaxmetrics._src.core.limits import cells, check_cells
from jaxmetrics._src.core.numerics import flat
from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.metric import Function, arguments_of
from jaxmetrics._src.engine.plan import Plan, read
from jaxmetrics._src.engine.requested import as_metric
from jaxmetrics._src.engine.slopes import n_columns, pullback, unit_slopes
from jaxmetrics._src.inputs.batch import Batch
from jaxmetrics._src.inputs.padding import fine_bucket, padded


def influence(metric: Function, *data: Data) -> Any:
    """The derivative of a metric by each row's weight, with all weights at 1.

    It is close to how much the metric would fall without the row. A metric with several values
    gives a derivative of each, after the axis of rows. An undefined value gives NaN. A function
    of your own needs a parameter named `sample_weight`.

    >>> jm.influence(jm.mean, [1.0, 2.0, 3.0, 10.0]).tolist()
    [-0.75, -0.5, -0.25, 1.5]
    """
    requested = as_metric(metric)
    arguments = arguments_of([requested], data)
    recipe = requested.recipe(arguments)
    recipe.check_usable(requested.name, ["influence"])
    plan, batch = read([recipe], arguments)
    slopes = run(_derivatives, plan, batch if plan.opaque else padded(batch, fine_bucket))
    return run_light(_first_rows, len(recipe.inputs[0].column.values), slopes)


def _derivatives(plan: Plan, batch: Batch) -> Any:
    rows = batch.rows()
    weights, units = plan.weights(rows), plan.units(rows, None, batch.length)
    prepared = plan.prepare(rows, weights)
    (value,) = plan.values(plan.finish(prepared, weights), rows.valid, "estimate")
    check_cells("The influences", cells(value) * batch.length, "Use a metric with fewer values.")
    leaves, structure = jax.tree.flatten(value)
    backward = pullback(plan, 0, prepared, weights, value)
    columns = n_columns(plan.formulas[0], leaves[0].shape)
    count = cells(value) // columns

    def of_entry(entry: Array) -> Array:
        chosen = jnp.broadcast_to(
            jax.nn.one_hot(entry, count, dtype=leaves[0].dtype), (columns, count)
        )
        return unit_slopes(plan, 0, units, backward, chosen)

    slopes = flat(lax.map(of_entry, jnp.arange(count, dtype=jnp.int32)).T, leading=1)
    slopes = jnp.where(jnp.isfinite(flat(value))[None], slopes, jnp.nan)
    parts = jnp.split(slopes, np.cumsum([x.size for x in leaves[:-1]], dtype=int), axis=1)
    shaped = [part.reshape(len(part), *x.shape) for part, x in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(structure, shaped)


def _first_rows(count: int, tree: Any) -> Any:
    return jax.tree.map(lambda x: x[:count], tree)
