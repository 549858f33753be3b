"""Many metrics as one compiled program, because compiling each apart would take minutes."""

from jaxmetrics._src.engine.metric import named_metrics, recipes
from jaxmetrics._src.engine.plan import compute


def together(functions, *data, sample_weight=None, mask=None):
    """`{name: function(*data, ...)}`, by the path that a single call takes."""
    values = compute(recipes(named_metrics(functions).values(), data), sample_weight, mask)
    return dict(zip(functions, values, strict=True))
