"""The coverage study means something only if its true values and its counting are right."""

import functools

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from benchmarks import coverage

ORACLES = {
    "auroc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
    "mcc": lambda truth, score: metrics.matthews_corrcoef(truth, score > 0),
    "f1": lambda truth, score: metrics.f1_score(truth, score > 0),
    "spearman": lambda truth, guess: stats.spearmanr(truth, guess).statistic,
    "mse": metrics.mean_squared_error,
    "r2": metrics.r2_score,
}


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("model", coverage.USUAL + coverage.HARD, ids=str)
def test_true_values_are_those_of_a_large_sample(model, clustered):
    design = coverage.Design(50_000 if clustered else 200_000, clustered)
    noise = functools.partial(design.noise, np.random.default_rng(0), 1)
    truth = model.truth(noise)
    prediction = model.prediction(truth, noise)
    for name in model.metrics:
        found = ORACLES[name](truth[0], prediction[0])
        assert found == pytest.approx(model.true_values()[name], abs=0.007)


def test_an_undefined_interval_counts_as_a_miss():
    ends = np.array([[0, 0, 0.6, np.nan], [1, 0.4, 1, np.nan]])
    tally = coverage.tally(0.5, {"bca": ends}, ends.mean(0), np.ones(4), np.zeros(4))
    assert (tally.held, tally.too_low, tally.too_high) == ({"bca": 25}, 25, 25)
