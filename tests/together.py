"""Many metrics as one compiled program, because compiling each apart would take minutes."""

from jaxmetrics._src.engine.metric import arguments_of
from jaxmetrics._src.engine.plan import compute
from jaxmetrics._src.engine.requested import named_metrics


def packed(functions, *data):
    """The arguments, as a table if the metrics read one."""
    if any(metric.entries for metric in named_metrics(functions).values()):
        return (dict(zip(("first", "second"), data, strict=True)),)
    return data


def described(functions, *data, sample_weight=None, mask=None):
    metrics = named_metrics(functions).values()
    arguments = arguments_of(metrics, packed(functions, *data)).with_rows(sample_weight, mask)
    return [metric.recipe(arguments) for metric in metrics], arguments


def together(functions, *data, **rows):
    """`{name: function(*data, ...)}`, by the path that a single call takes."""
    return dict(zip(functions, compute(*described(functions, *data, **rows)), strict=True))
