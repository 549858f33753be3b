"""Paired comparison of several models on the same resamples."""

import itertools
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxmetrics._src.bootstrapping.reading import RowOptions
from jaxmetrics._src.bootstrapping.running import checked_schedule, resample_models
from jaxmetrics._src.compiling import run
from jaxmetrics._src.intervals import Method
from jaxmetrics._src.limits import check_choice
from jaxmetrics._src.metric import Metrics
from jaxmetrics._src.results import Comparison, Difference, Differences, Interval, Scores
from jaxmetrics._src.types import Data, Key, PerRow


def compare(
    key: Key,
    metrics: Metrics,
    y_true: Data,
    predictions: Mapping[str, Data],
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
    batch: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Comparison:
    """Score several models on the same resamples, and test their differences.

    Over the B defined differences d of a pair, the p-value is
    `min(1, 2 (1 + min(#{d <= 0}, #{d >= 0})) / (B + 1))`, whatever `method`. The options that are
    not described here are those of `bootstrap`.

    Args:
        y_true: The truth, shared by the models.
        predictions: Each model's `y_pred`, by name.
        baseline: A model to compare each of the others with. By default all pairs are compared.
        correction: `"holm"` adjusts the p-values over the pairs, for each metric apart. With
            `None`, `p_adjusted` is `p_value`. Intervals are never adjusted.

    Returns:
        `scores[model][metric]`, an `Interval`, and `differences[b, a][metric]`, which holds b less
        a with `p_value` and `p_adjusted`. Either order of a pair can be looked up.

    >>> y_true = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    >>> models = {"old": [2.0, 0.0, 5.0, 3.0, 8.0, 4.0], "new": [1.5, 2.0, 3.0, 3.5, 5.0, 6.5]}
    >>> gain = jm.compare(0, [jm.mae], y_true, models).differences["new", "old"]["mae"]
    >>> print(f"{gain.estimate:.2f}, p = {gain.p_value:.4f}")
    -1.58, p = 0.0002
    """
    schedule = checked_schedule(n_resamples, batch, mesh, progress)
    check_choice("correction", correction, ("holm", None))
    if not isinstance(predictions, Mapping) or not predictions:
        raise ValueError("predictions must be a dict of model name to y_pred, and not empty.")
    names = list(predictions)
    pairs = [(b, a) for a, b in itertools.combinations(range(len(names)), 2)]
    if baseline is not None:
        if baseline not in names:
            raise ValueError(f"baseline is {baseline!r}, but must be one of the models: {names}.")
        pairs = [(b, names.index(baseline)) for b, name in enumerate(names) if name != baseline]

    models = {name: (y_true, y_pred) for name, y_pred in predictions.items()}
    rows = RowOptions(sample_weight, mask, strata, groups)
    outcome = resample_models(key, metrics, models, pairs, rows, schedule, method, confidence_level)
    scores = [outcome.row(outcome.table, place) for place in outcome.places]
    differences = {}
    if pairs:
        tested = run(_tested, (len(names), correction), outcome.table)
        differences = {
            (names[b], names[a]): outcome.row(tested, i) for i, (b, a) in enumerate(pairs)
        }
    return Comparison(
        Scores(dict(zip(names, scores, strict=True))), Differences(differences), correction
    )


def _tested(static: tuple[int, str | None], table: Interval) -> Difference:
    """The pairs' rows of the table, with p-values."""
    models, correction = static
    table = jax.tree.map(lambda x: x[..., models:, :], table)
    d = table.replicates
    rarer = jnp.minimum(*(jnp.sum(side, axis=0, dtype=d.dtype) for side in (d <= 0, d >= 0)))
    defined = (len(d) - table.n_undefined).astype(d.dtype)
    p = jnp.minimum(1, 2 * (1 + rarer) / (defined + 1))
    p = jnp.where(jnp.isnan(table.estimate) | (defined == 0), jnp.nan, p)
    adjusted = p if correction is None else jax.vmap(_holm, 1, 1)(p)
    return Difference(**vars(table), p_value=p, p_adjusted=adjusted)


def _holm(p: Float[Array, " pairs"]) -> Float[Array, " pairs"]:
    """Holm's (1979) step-down adjustment. A pair without a p-value was not tested."""
    order = jnp.argsort(p)
    remaining = jnp.sum(~jnp.isnan(p), dtype=p.dtype) - jnp.arange(len(p), dtype=p.dtype)
    adjusted = jnp.minimum(1, lax.cummax(jnp.nan_to_num(p[order] * remaining)))
    return jnp.where(jnp.isnan(p), jnp.nan, jnp.zeros_like(p).at[order].set(adjusted))
