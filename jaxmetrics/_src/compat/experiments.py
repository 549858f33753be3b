"""Summaries of a design experiment as plain Python, under the names that alf-core gives them."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from jaxmetrics._src.core import backends
from jaxmetrics._src.experiments.curves import Curve, normalized_auc, top_k_mean_curve
from jaxmetrics._src.inputs.batch import coarse_bucket
from jaxmetrics._src.inputs.columns import per_row_column
from jaxmetrics._src.inputs.readers import MISSING, Checks

_TOP_K = 10
_ACCURACY = "surrogate/test_accuracy"
_LABELS_PER_ROW = 16


class ExperimentState(Protocol):
    """The parts of an alf-core `State` that a summary reads."""

    problem_type: Any
    dataset: Any
    history: Any
    metrics_history: Any


def auc_top_k(round_values: Curve, best_value: float) -> dict[str, float]:
    """The area under `round_values / best_value`, with the rounds spread evenly over [0, 1].

    The trapezoid area is clipped to [0, 1]. A value that is negative or exceeds `best_value` gives
    a `UserWarning`. For many runs at once, `vmap` `normalized_auc`.

    Raises:
        ValueError: For fewer than 2 rounds, a value that is not finite, or a `best_value` that is
            not above 0.

    >>> jm.auc_top_k([0.0, 4.0, 4.0], 4.0)
    {'auc_top_k': 0.75}
    """
    values = _host_numbers("round_values", round_values)
    # Callers of alf-core match on how these errors and warnings begin, and on their order.
    if len(values) < 2:
        raise ValueError(f"auc_top_k requires at least 2 rounds, got {len(values)}")
    best_value = float(best_value)
    if not 0 < best_value < math.inf:
        raise ValueError(f"best_value must be strictly positive and finite, got {best_value}")
    if not np.isfinite(values).all():
        raise ValueError("round_values has a value that is not finite. Remove that round.")
    with backends.in_float64():
        area = float(normalized_auc(values, best_value))
    if (values < 0).any():
        warnings.warn(
            "Some round_values are negative; the area is clipped to [0, 1].", stacklevel=2
        )
    if (values > best_value).any():
        warnings.warn(
            "Some round_values exceed best_value; the area is clipped to [0, 1]. "
            "Check that best_value is the highest possible.",
            stacklevel=2,
        )
    return {"auc_top_k": area}


_AGGREGATE_METRICS = (auc_top_k,)


def compute_aggregate_metrics(round_values: Curve, best_value: float) -> dict[str, float]:
    """Every aggregate metric of a curve (`auc_top_k`), less those that raise `ValueError` on it.

    >>> jm.compute_aggregate_metrics([0.0, 4.0, 4.0], 4.0)
    {'auc_top_k': 0.75}
    >>> jm.compute_aggregate_metrics([4.0], 4.0)
    {}
    """
    results: dict[str, float] = {}
    for aggregate in _AGGREGATE_METRICS:
        with contextlib.suppress(ValueError):
            results |= aggregate(round_values, best_value)
    return results


def compute_experiment_summary(state: ExperimentState) -> dict[str, float]:
    """`compute_aggregate_metrics` of an alf-core `State`, or of any object shaped like one.

    If `state.problem_type == "regression"`, entry i of the curve is the mean of the 10 highest
    labels (all, if fewer) in `state.history[: i + 1]`, and the best value is the highest of
    `state.dataset.raw_dataset.labels`. Otherwise the curve is `"surrogate/test_accuracy"` in each
    entry of `state.metrics_history` after round 0 that has it, and the best value is 1.

    Fewer than 2 rounds, or a best label that is not above 0, gives `{}`.

    Raises:
        ValueError: If an acquired label is NaN, or the first round has no labels.

    >>> from types import SimpleNamespace as Object
    >>> state = Object(
    ...     problem_type="regression",
    ...     history=[Object(labels=[1.0, 3.0]), Object(labels=[8.0])],
    ...     dataset=Object(raw_dataset=Object(labels=[0.0, 1.0, 3.0, 8.0])),
    ... )
    >>> jm.compute_experiment_summary(state)
    {'auc_top_k': 0.375}
    """
    if state.problem_type == "regression":
        pool = _host_numbers("state.dataset.raw_dataset.labels", state.dataset.raw_dataset.labels)
        return compute_aggregate_metrics(_top_k_means(state.history), pool.max(initial=-np.inf))
    scored = [m for m in state.metrics_history if m.round > 0 and _ACCURACY in m.metrics]
    return compute_aggregate_metrics([float(m.metrics[_ACCURACY]) for m in scored], 1.0)


def _host_numbers(name: str, data: Any) -> np.ndarray:
    """One float for each entry, and NaN for one that is missing."""
    column = per_row_column(name, data)
    if column is None:
        raise ValueError(f"{name} is None. Pass an array.")
    values = np.asarray(column.values)
    if values.dtype != np.float32:  # Kept, so that float32(0.1) does not exceed a best of 0.1.
        values = np.asarray(Checks(name).numbers(values))
    return values if column.missing is None else np.where(column.missing, np.nan, values)


def _top_k_means(history: Sequence[Any]) -> np.ndarray:
    rounds = [_host_numbers(f"state.history[{i}].labels", r.labels) for i, r in enumerate(history)]
    if not rounds:
        return np.zeros(0)
    if not len(rounds[0]):
        raise ValueError("state.history[0].labels is empty, so the curve has no first value.")
    for i, labels in enumerate(rounds):
        if np.isnan(labels).any():
            raise ValueError(f"state.history[{i}].labels has {MISSING}. Remove that candidate.")

    # A round fills as many rows of one width as it needs, and the curve is read at its last. So
    # experiments of most sizes share a program, and one large round does not widen the others.
    sizes = np.array([len(labels) for labels in rounds])
    rows = -(-sizes // _LABELS_PER_ROW)
    ends = np.cumsum(rows)
    table = np.full((coarse_bucket(int(ends[-1])), _LABELS_PER_ROW), np.nan)
    for start, labels in zip(ends - rows, rounds, strict=True):
        table[start:].flat[: len(labels)] = labels
    with backends.in_float64():
        return np.asarray(top_k_mean_curve(table, k=_TOP_K, mask=~np.isnan(table)))[ends - 1]
