"""How much each row moves a metric."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.core.compiling import run, run_light
from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.core.types import AnyArray, Data
from jaxmetrics._src.engine.metric import Function, named_metrics, recipes
from jaxmetrics._src.engine.plan import Plan, read
from jaxmetrics._src.inputs.batch import Batch, fine_bucket, padded


def influence(metric: Function, *data: Data) -> Float[Array, "rows *shape"]:
    """The derivative of a metric by each row's weight, with all weights at 1.

    It is close to how much the metric would fall without the row. A metric with several values
    gives a derivative of each, after the axis of rows. An undefined value gives NaN. A function
    of your own needs a parameter named `sample_weight`.

    >>> jm.influence(jm.mean, [1.0, 2.0, 3.0, 10.0]).tolist()
    [-0.75, -0.5, -0.25, 1.5]
    """
    named = named_metrics([metric])
    (recipe,) = recipes(named.values(), data)
    recipe.check_usable(next(iter(named)), ["influence"])
    plan, batch = read([recipe])
    slopes = run(_derivatives, plan, batch if plan.opaque else padded(batch, fine_bucket))
    return run_light(_first_rows, len(recipe.uses[0].inputs[0].column.values), slopes)


def _derivatives(plan: Plan, batch: Batch) -> Float[Array, "rows *shape"]:
    rows = batch.rows()
    prepared = plan.prepare(rows)
    value, backward = jax.vjp(
        lambda w: plan.value(0, plan.finish(prepared, w), resampled=True), rows.weights
    )
    check_cells("The influences", value.size * len(rows.weights), "Use a metric with fewer values.")

    def of_entry(entry: Array) -> Array:
        return backward(jax.nn.one_hot(entry, value.size, dtype=value.dtype).reshape(value.shape))[
            0
        ]

    slopes = jax.lax.map(of_entry, jnp.arange(value.size)).T
    slopes = jnp.where(
        (rows.valid[0] & rows.mask.any() & jnp.isfinite(value)).reshape(1, -1), slopes, jnp.nan
    )
    return slopes.reshape(-1, *value.shape)


def _first_rows(count: int, x: AnyArray) -> Any:
    return x[:count]
