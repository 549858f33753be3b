"""Paired comparison of several models on the same resamples."""

from collections.abc import Mapping
from typing import Literal

from jax.sharding import Mesh

from jaxmetrics._src.core.types import Data, Key, PerRow
from jaxmetrics._src.engine.callers import named_metrics
from jaxmetrics._src.engine.metric import Metrics
from jaxmetrics._src.inference.replicates import Schedule
from jaxmetrics._src.inference.resampling import Compared, resample
from jaxmetrics._src.inference.study import RowArguments
from jaxmetrics._src.inputs.call import entry, entry_names
from jaxmetrics._src.intervals.reports import pairs_of
from jaxmetrics._src.intervals.rule import Alternative, IntervalRule, Method
from jaxmetrics._src.results.types import Comparison
from jaxmetrics._src.sampling.keys import key_words


def compare(
    key: Key,
    metrics: Metrics,
    y_true: Data | None,
    predictions: Mapping[str, Data] | Data,
    baseline: str | None = None,
    correction: Literal["holm"] | None = "holm",
    *,
    n_resamples: int = 9999,
    confidence_level: float = 0.95,
    method: Method = "auto",
    sample_weight: PerRow | None = None,
    mask: PerRow | None = None,
    strata: PerRow | None = None,
    groups: PerRow | None = None,
    block_size: int | None = None,
    simultaneous: bool = False,
    alternative: Alternative = "two-sided",
    batch: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
    pairable: bool = True,
) -> Comparison:
    """Score several models on the same resamples, and test their differences.

    By the default method, a p-value is below alpha exactly when the `1 - alpha` interval leaves
    out zero. By the others it is `min(1, 2 (1 + min(#{d <= 0}, #{d >= 0})) / (B + 1))` over the B
    defined differences d. The options that are not described here are those of `bootstrap`.

    Args:
        y_true: The truth, shared by the models, or None for metrics of one argument.
        predictions: Each model's `y_pred`, by name: a dict, or a pandas, polars or Arrow table.
        baseline: A model to compare each of the others with. By default all pairs are compared.
        correction: `"holm"` adjusts the p-values over the pairs, for each metric apart. With
            `None`, `p_adjusted` is `p_value`. It leaves the intervals as they are.
        simultaneous: Make all the differences of each metric hold at once. By the default method
            `p_value` is then adjusted to match, and `p_adjusted` is the same.

    Returns:
        `scores[model][metric]`, an `Interval`, and `differences[b, a][metric]`, which holds b less
        a with `p_value` and `p_adjusted`. Either order of a pair can be looked up.
        `ranks[model][metric]` is the model's place.

    >>> y_true = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    >>> models = {"old": [2.0, 0.0, 5.0, 3.0, 8.0, 4.0], "new": [1.5, 2.0, 3.0, 3.5, 5.0, 6.5]}
    >>> gain = jm.compare(0, [jm.mae], y_true, models).differences["new", "old"]["mae"]
    >>> print(f"{gain.estimate:.2f}, p = {gain.p_value:.4f}")
    -1.58, p = 0.0101
    """
    key = key_words(key)
    schedule = Schedule.checked(n_resamples, batch, mesh, progress)
    if not (names := entry_names(predictions)):
        raise ValueError(
            "predictions must be a dict of model name to y_pred, or a table with a column for each "
            "model, and not empty."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"Two columns of predictions have one name: {names}. Rename one.")
    pairs = pairs_of(names, baseline, "models")
    truth = () if y_true is None else (y_true,)
    models = {name: (*truth, entry([predictions], name)) for name in names}
    rows = RowArguments(sample_weight, mask, strata, groups, block_size, pairable)
    rule = IntervalRule.checked(method, confidence_level, correction, alternative, simultaneous)
    return resample(
        key, named_metrics(metrics), models, rows, schedule, rule, Compared(names, pairs)
    ).comparison()
