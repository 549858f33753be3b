"""How much each row moves a metric."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmetrics._src.bootstrapping.functions import takes_weights
from jaxmetrics._src.bootstrapping.scoring import Model, Scorer, data_columns, read_model
from jaxmetrics._src.compiling import run
from jaxmetrics._src.inputs.batch import fine_bucket
from jaxmetrics._src.limits import check_cells
from jaxmetrics._src.metric import Function, Requested
from jaxmetrics._src.types import Data


def influence(metric: Function, *data: Data) -> Float[Array, "rows *shape"]:
    """The derivative of a metric by each row's weight, with all weights at 1.

    It is close to how much the metric would fall without the row. A metric with several values
    gives a derivative of each, after the axis of rows. An undefined value gives NaN. A function
    of your own needs a parameter named `sample_weight`.

    >>> jm.influence(jm.mean, [1.0, 2.0, 3.0, 10.0]).tolist()
    [-0.75, -0.5, -0.25, 1.5]
    """
    requested = Requested.of(metric)
    if not takes_weights(requested):
        raise ValueError(
            f"{requested.name} has no sample_weight parameter to differentiate by. "
            "Add that parameter, and weight each row by it."
        )
    metrics = {requested.name: requested}
    columns = data_columns(metrics, data)
    scorer, model = read_model(metrics, columns, None, fine_bucket if requested.is_ours else None)
    return run(_first_rows, len(columns[0].values), run(_derivatives, scorer, model))


def _derivatives(scorer: Scorer, model: Model) -> Float[Array, "rows *shape"]:
    rows = model.batch.rows()
    prepared = scorer.prepare(rows.values, model.bound, rows.weights)
    value, backward = jax.vjp(lambda w: scorer.values(prepared, w)[0], rows.weights)
    check_cells("The influences", value.size * len(rows.weights), "Use a metric with fewer values.")

    def of_entry(entry: Array) -> Array:
        return backward(jax.nn.one_hot(entry, value.size, dtype=value.dtype).reshape(value.shape))[
            0
        ]

    slopes = jax.lax.map(of_entry, jnp.arange(value.size)).T
    slopes = jnp.where((rows.valid[0] & jnp.isfinite(value)).reshape(1, -1), slopes, jnp.nan)
    return slopes.reshape(-1, *value.shape)


def _first_rows(count: int, x: Array) -> Array:
    return x[:count]
