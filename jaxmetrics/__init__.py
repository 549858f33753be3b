"""Exact evaluation metrics and bootstrap intervals as pure, jitted JAX functions."""

from jaxmetrics._src.metrics.binned import binned_auroc
from jaxmetrics._src.metrics.decisions import (
    accuracy,
    balanced_accuracy,
    cohen_kappa,
    confusion_matrix,
    f1,
    mcc,
    precision,
    recall,
    specificity,
)
from jaxmetrics._src.metrics.location import interquartile_mean, mean
from jaxmetrics._src.metrics.probabilities import brier, calibration_error, log_loss
from jaxmetrics._src.metrics.ranking import auroc, average_precision
from jaxmetrics._src.metrics.regression import mae, mse, pearson, r2, rmse, spearman

__all__ = [  # noqa: RUF022 (in the manual's order)
    # Decisions
    "accuracy",
    "balanced_accuracy",
    "precision",
    "recall",
    "specificity",
    "f1",
    "mcc",
    "cohen_kappa",
    "confusion_matrix",
    # Ranking
    "auroc",
    "average_precision",
    "binned_auroc",
    # Probabilities
    "log_loss",
    "brier",
    "calibration_error",
    # Regression
    "mse",
    "rmse",
    "mae",
    "r2",
    "pearson",
    "spearman",
    # Any values
    "mean",
    "interquartile_mean",
]
