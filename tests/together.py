"""Many metrics as one compiled program, because compiling each apart would take minutes."""

import jax

from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.engine.metric import call_data
from jaxmetrics._src.engine.planning import plan_for
from jaxmetrics._src.engine.requested import named_metrics


def packed(functions, *data):
    """The arguments, as a table if the metrics read one."""
    metrics = named_metrics(functions).values()
    if any(metric.entries for metric in metrics):
        names = ["ids"] * any(metric.id_entries for metric in metrics) + ["first", "second"]
        return (dict(zip(names[: len(data)], data, strict=True)),)
    return data


def planned(functions, *data, sample_weight=None, mask=None):
    """The plan, and the data to bind to it."""
    metrics = named_metrics(functions).values()
    call = call_data(metrics, packed(functions, *data), sample_weight, mask)
    return plan_for(metrics, call), call


def together(functions, *data, **rows):
    """`{name: function(*data, ...)}`, by the path that a single call takes."""
    plan, call = planned(functions, *data, **rows)
    return dict(zip(functions, plan.values(call), strict=True))


def in_resamples(functions, *data, counts):
    """Each function's replicates, by the kernels of a bootstrap, for these counts of the rows."""
    plan, call = planned(functions, *data)
    computation, length = plan.computation, counts.shape[1]

    @jax.jit
    def replicates(batch, counts):
        rows, findings = batch.rows()
        weights = computation.weights(rows)
        units = [Units(x, None, length, positions=len(x) // length) for x in weights]
        ready = computation.for_replicates(computation.prepare(rows, weights), units)
        statistics = computation.replicates(ready, UnitCounts.of(counts))
        valid = computation.validity(findings)
        return jax.vmap(lambda x: computation.values(x, valid))(statistics)

    return dict(zip(functions, jax.device_get(replicates(plan.bind(call), counts)), strict=True))
