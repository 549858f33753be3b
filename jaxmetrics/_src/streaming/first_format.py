"""What keeps the checkpoints of release 0.1 open.

An accumulator that 0.1 could have made has the very tree that it had then. That tree holds no count
of the rows, and holds a multiclass accuracy as the counts of every class.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

from jaxmetrics._src.engine.metric import Builtin, Metric, changed_options
from jaxmetrics._src.engine.metric import metric as builtin_metric
from jaxmetrics._src.engine.recipes import Recipe
from jaxmetrics._src.inputs.arguments import Argument, DecisionOptions
from jaxmetrics._src.inputs.classification import classification_problem
from jaxmetrics._src.metrics.decisions import accuracy, accuracy_recipe
from jaxmetrics._src.streaming.examples import Examples

_METRICS = {
    *("accuracy", "balanced_accuracy", "precision", "recall", "specificity", "f1", "mcc"),
    *("cohen_kappa", "confusion_matrix", "auroc", "average_precision", "binned_auroc"),
    *("log_loss", "brier", "calibration_error", "mse", "rmse", "mae", "r2", "pearson"),
    *("spearman", "mean", "interquartile_mean"),
}
_OPTIONS = {
    *("average", "zero_division", "threshold", "from_logits", "pos_label", "num_classes"),
    *("multilabel", "n_bins", "multioutput"),
}


def fits_first_format(metrics: Iterable[Metric], examples: Examples) -> bool:
    def existed(metric: Metric) -> bool:
        if not (isinstance(metric, Builtin) and metric.name in _METRICS):
            return False
        return changed_options(metric.options, metric.defaults).keys() <= _OPTIONS

    flat = not any(examples.trees) and all(len(x.row_shape) < 2 for x in examples.arguments)
    return flat and all(map(existed, metrics))


def in_first_format(metric: Metric) -> Metric:
    """The metric with the same value, whose summaries are those that 0.1 stored."""
    if isinstance(metric, Builtin) and metric.function is accuracy:
        return replace(metric, function=_accuracy_of_counts)
    return metric


@builtin_metric
def _accuracy_of_counts(
    y_true: Argument, y_pred: Argument, **options: Unpack[DecisionOptions]
) -> Recipe:
    return accuracy_recipe(
        classification_problem(y_true, y_pred, options, decides=True), of_counts=True
    )
