"""Many metrics as one compiled program, because compiling each apart would take minutes.

No public call does it as well. Under one `jax.jit`, host data is neither checked, padded nor read
in float64, which is part of what is tested. A `derive` of them all traces its formula at each call,
which makes the thousands of calls in the property tests some thirty times slower.
"""

from jaxmetrics._src.engine.callers import named_metrics
from jaxmetrics._src.engine.metric import call_data
from jaxmetrics._src.engine.plan import plan_for

ARGUMENTS = "first", "second", "third"  # Their names in a table.


def packed(functions, *data):
    """The arguments, as a table if the metrics read one."""
    metrics = named_metrics(functions).values()
    if any(metric.entries for metric in metrics):
        names = ["ids"] * any(metric.id_entries for metric in metrics) + list(ARGUMENTS)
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
