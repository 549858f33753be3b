"""Exact evaluation metrics and bootstrap intervals as pure, jitted JAX functions."""

from jaxmetrics._src.compat.experiments import (
    auc_top_k,
    compute_aggregate_metrics,
    compute_experiment_summary,
)
from jaxmetrics._src.compat.predictions import bootstrap_evaluate, evaluate
from jaxmetrics._src.core.disk_cache import enable_compilation_cache
from jaxmetrics._src.experiments.curves import (
    hit_rate_curve,
    normalized_auc,
    simple_regret_curve,
    top_k_mean_curve,
    trapezoid_auc,
)
from jaxmetrics._src.inference.bootstrap import bootstrap, compare, subgroups
from jaxmetrics._src.inference.delong import delong
from jaxmetrics._src.inference.influence import influence
from jaxmetrics._src.inference.resamples import resamples
from jaxmetrics._src.leaderboards.ratings import ratings
from jaxmetrics._src.metrics.binned import binned_auroc
from jaxmetrics._src.metrics.custom import define_metric, derive, python_metric
from jaxmetrics._src.metrics.decisions import (
    accuracy,
    balanced_accuracy,
    cohen_kappa,
    confusion_matrix,
    f1,
    fbeta,
    jaccard,
    mcc,
    npv,
    precision,
    recall,
    specificity,
    top_k_accuracy,
)
from jaxmetrics._src.metrics.operating_points import (
    choose_threshold,
    enrichment_factor,
    precision_at_recall,
    recall_at_precision,
    recall_at_specificity,
    specificity_at_recall,
)
from jaxmetrics._src.metrics.probabilities import (
    brier,
    calibration_curve,
    calibration_error,
    log_loss,
    perplexity,
)
from jaxmetrics._src.metrics.ranking import auroc, average_precision, concordance_index
from jaxmetrics._src.metrics.regression import (
    kendall,
    mae,
    mape,
    median_absolute_error,
    mse,
    pearson,
    r2,
    rmse,
    spearman,
)
from jaxmetrics._src.metrics.retrieval import (
    average_precision_at_k,
    hit_rate_at_k,
    mrr,
    ndcg,
    pass_at_k,
    precision_at_k,
    recall_at_k,
)
from jaxmetrics._src.metrics.values import (
    interquartile_mean,
    maximum,
    mean,
    minimum,
    quantile,
    std,
    total,
)
from jaxmetrics._src.metrics.wrappers import mean_over, on, per
from jaxmetrics._src.results.types import Interval
from jaxmetrics._src.streaming.accumulator import Accumulator
from jaxmetrics._src.suites.benchmark import benchmark

__version__ = "0.4.0"

__all__ = [  # noqa: RUF022 (in the manual's order)
    # Decisions
    "accuracy",
    "top_k_accuracy",
    "balanced_accuracy",
    "precision",
    "recall",
    "specificity",
    "npv",
    "f1",
    "fbeta",
    "jaccard",
    "mcc",
    "cohen_kappa",
    "confusion_matrix",
    # Ranking
    "auroc",
    "average_precision",
    "binned_auroc",
    "concordance_index",
    # Operating points
    "recall_at_specificity",
    "specificity_at_recall",
    "precision_at_recall",
    "recall_at_precision",
    "choose_threshold",
    "enrichment_factor",
    # Probabilities
    "log_loss",
    "perplexity",
    "brier",
    "calibration_error",
    "calibration_curve",
    # Regression
    "mse",
    "rmse",
    "mae",
    "mape",
    "median_absolute_error",
    "r2",
    "pearson",
    "spearman",
    "kendall",
    # Lists
    "ndcg",
    "mrr",
    "precision_at_k",
    "recall_at_k",
    "average_precision_at_k",
    "hit_rate_at_k",
    "pass_at_k",
    # Any values
    "mean",
    "interquartile_mean",
    "quantile",
    "std",
    "total",
    "maximum",
    "minimum",
    # Named data, and metrics of your own
    "on",
    "per",
    "mean_over",
    "define_metric",
    "derive",
    "python_metric",
    # Intervals
    "bootstrap",
    "resamples",
    "Interval",
    "influence",
    "compare",
    "subgroups",
    "benchmark",
    "ratings",
    "delong",
    # Training loops
    "Accumulator",
    # Start-up
    "enable_compilation_cache",
    # Design experiments
    "trapezoid_auc",
    "normalized_auc",
    "top_k_mean_curve",
    "simple_regret_curve",
    "hit_rate_curve",
    # Reports: plain Python in and out, predictions first
    "evaluate",
    "bootstrap_evaluate",
    "auc_top_k",
    "compute_aggregate_metrics",
    "compute_experiment_summary",
]
