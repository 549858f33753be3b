"""A standard set of metrics for a classifier or a regressor, as plain Python numbers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import MAX_RESAMPLES, check_choice, check_count, check_level
from jaxmetrics._src.core.types import Data, Key
from jaxmetrics._src.engine.callers import named_metrics
from jaxmetrics._src.engine.plan import plan_for
from jaxmetrics._src.inference.replicates import Schedule, prepare, start_replicates
from jaxmetrics._src.inference.study import UNNAMED, Model, RowArguments, read_study
from jaxmetrics._src.inputs.call import CallData
from jaxmetrics._src.inputs.columns import Column, as_column, is_floating, is_text
from jaxmetrics._src.inputs.readers import BadValueError
from jaxmetrics._src.metrics.decisions import accuracy, confusion_matrix, f1, mcc, precision, recall
from jaxmetrics._src.metrics.probabilities import log_loss
from jaxmetrics._src.metrics.ranking import auroc
from jaxmetrics._src.metrics.regression import mae, mse, pearson, r2, spearman
from jaxmetrics._src.sampling.bits import key_words

_METRICS = {
    "class": named_metrics(
        {
            "mcc": functools.partial(mcc, zero_division=0),
            "acc": accuracy,
            "f1": functools.partial(f1, zero_division=0),
            "f1_weighted": functools.partial(f1, average="weighted"),
            "precision": functools.partial(precision, zero_division=0),
            "recall": functools.partial(recall, zero_division=0),
            "auroc": auroc,
            "log_loss": log_loss,
            "counts": confusion_matrix,
        }
    ),
    "reg": named_metrics({"mse": mse, "mae": mae, "pcc": pearson, "spcc": spearman, "r2": r2}),
}
# Where each key of a report stands among the metrics' values, laid end to end. Eight metrics of one
# number come before the confusion matrix, which is [[tn, fp], [fn, tp]].
_PLACES = {
    "class": {name: place for place, name in enumerate(_METRICS["class"]) if name != "counts"}
    | {"tp": 11, "tn": 8, "fp": 9, "fn": 10},
    "reg": {name: place for place, name in enumerate(_METRICS["reg"])},
}
_CURES = {
    "class": "Give each row a probability of the positive class in preds, and 0 or 1 in truth.",
    "reg": "Give each row a finite number in preds and in truth.",
}


def evaluate(preds: Data, truth: Data, pred_task: Literal["class", "reg"]) -> dict[str, float]:
    """A task's standard metrics, in float64. **Predictions come first.**

    For `"class"` they are `mcc acc f1 f1_weighted precision recall auroc log_loss tp tn fp fn`.
    `preds` are probabilities of the positive class, and a row is called positive above 0.5.
    For `"reg"` they are `mse mae pcc spcc r2`, where `pcc` is Pearson's correlation and `spcc`
    Spearman's.

    A metric that is undefined, such as AUROC on one class, is 0.0. Bad input is a `ValueError`.

    >>> report = jm.evaluate([0.2, 0.9, 0.4, 0.6, 0.7], [0, 1, 1, 0, 1], "class")
    >>> print(f"{report['auroc']:.3f} {report['tp']}")
    0.833 2.0
    """
    data = _columns(preds, truth, pred_task)
    with _reporting(pred_task):
        call, plan = _model(data, pred_task)
        values = jax.device_get(plan.values(call))
    flat = np.concatenate([np.ravel(value) for value in values])
    flat = np.where(np.isnan(flat), 0.0, flat).tolist()
    return {name: flat[place] for name, place in _PLACES[pred_task].items()}


def bootstrap_evaluate(
    preds: Data,
    truth: Data,
    pred_task: Literal["class", "reg"],
    n_bootstrap_samples: int = 1000,
    ci: float = 0.95,
    all_results: bool = False,
    *,
    key: Key = 0,
) -> dict[str, Any]:
    """`evaluate`'s metrics with percentile intervals. **Predictions come first.**

    Each replicate draws n of the n rows with replacement. A zero denominator in precision,
    recall, F1 or MCC counts as 0. Any other undefined replicate is NaN and is left out; with none
    left, all three fields are NaN.

    Returns:
        `{metric: {"mean", "ci_lower", "ci_upper"}}`, where `mean` is that of the replicates. With
        `all_results=True`, `{metric: [one float for each replicate]}`.

    >>> report = jm.bootstrap_evaluate([0.2, 0.9, 0.4, 0.6, 0.7], [0, 1, 1, 0, 1], "class")
    >>> report["auroc"]["ci_upper"]
    1.0
    """
    total = check_count("n_bootstrap_samples", n_bootstrap_samples, most=MAX_RESAMPLES)
    ci, words = check_level("ci", ci), key_words(key)
    data = _columns(preds, truth, pred_task)
    with _reporting(pred_task):
        study = read_study({UNNAMED: _model(data, pred_task)}, RowArguments())
        draw = start_replicates(study.design, prepare(study), words, Schedule(total))
        table = jax.device_get(draw())[:total, 0]
    columns = {name: table[:, place] for name, place in _PLACES[pred_task].items()}
    return {name: x.tolist() if all_results else _summary(x, ci) for name, x in columns.items()}


class _Report(CallData):
    learns_from_values = False  # A report's classes are always 0 and 1.


def _model(columns: list[Column], pred_task: str) -> Model:
    data = _Report(columns, [x.name for x in columns])
    return data, plan_for(_METRICS[pred_task].values(), data, key=pred_task)


def _summary(values: np.ndarray, ci: float) -> dict[str, float]:
    defined = values if np.isnan(values).all() else values[~np.isnan(values)]
    low, high = np.quantile(defined, [(1 - ci) / 2, (1 + ci) / 2]).tolist()
    return {"mean": float(defined.mean()), "ci_lower": low, "ci_upper": high}


@contextlib.contextmanager
def _reporting(pred_task: str) -> Iterator[None]:
    """Work in float64, and recommend no option that only the metrics have."""
    # A TPU has no float64 of its own, and refuses to take one apart.
    try:
        with backends.in_float64(), jax.debug_nans(False):
            yield
    except BadValueError as error:
        raise BadValueError(error.args[0], _CURES[pred_task]) from None


def _columns(preds: Data, truth: Data, pred_task: str) -> list[Column]:
    """The data in the metrics' order, and on the host, where a bad value can raise."""
    check_choice("pred_task", pred_task, _METRICS)
    data = []
    for name, x in (("truth", truth), ("preds", preds)):
        column = as_column(name, x).squeezed()
        if column.values.ndim != 1 or not len(column.values):
            raise ValueError(
                f"{name} has shape {column.values.shape}, but must hold one value for each of one "
                "or more rows. Of two class probabilities, pass the second column."
            )
        data.append(Column(name, jax.device_get(column.values), column.missing))
    if len(data[0].values) != len(data[1].values):
        raise ValueError(
            f"preds has {len(data[1].values)} rows, but truth has {len(data[0].values)}. "
            "Pass one prediction for each row."
        )
    return _for_classification(*data) if pred_task == "class" else data


def _for_classification(truth: Column, preds: Column) -> list[Column]:
    if is_text(truth.values):
        raise BadValueError("truth has a label other than 0/1", _CURES["class"])
    if is_floating(truth.values) and (np.floor(truth.values) < truth.values).any():
        raise ValueError(
            "truth has values that are not class labels. Predictions come first here: pass "
            "(preds, truth, pred_task)."
        )
    if preds.values.dtype.kind in "biu":  # Hard predictions are probabilities of 0 and 1.
        preds = Column(preds.name, preds.values.astype(np.float64), preds.missing)
    return [truth, preds]
