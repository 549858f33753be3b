"""Many metrics as one compiled program, because compiling each apart would take minutes."""

from jaxmetrics._src.inputs.columns import as_column
from jaxmetrics._src.metric import requested_metrics
from jaxmetrics._src.plan import compute


def recipes_and_columns(functions, data):
    requested = list(requested_metrics(functions).values())
    names = requested[0].data_names
    columns = [as_column(name, x).squeezed() for name, x in zip(names, data, strict=True)]
    return [each.recipe(columns) for each in requested], columns


def together(functions, *data, sample_weight=None, mask=None):
    """`{name: function(*data, ...)}`, by the path that a single call takes."""
    values = compute(*recipes_and_columns(functions, data), sample_weight, mask)
    return dict(zip(functions, values, strict=True))
