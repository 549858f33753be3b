"""The coverage study means something only if its true values and its counting are right."""

import functools

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from benchmarks.coverage import __main__ as coverage
from benchmarks.coverage.populations import SPECIFICITIES, Groups, Rows, Series, Strata
from benchmarks.coverage.studies import Exam

pytestmark = pytest.mark.plumbing


def roc(truth, score):
    false, true, _ = metrics.roc_curve(truth, score)
    return np.interp(1 - np.array(SPECIFICITIES), false, true)


def calibration_error(truth, chance):
    return abs(np.bincount((chance * 15).astype(int), truth - chance)).sum() / len(truth)


def concordance_of_neighbours(time, event, risk):
    """The rows are independent, so some pairs stand for all."""
    pairs = [(event & (time < np.roll(time, i)), risk > np.roll(risk, i)) for i in range(1, 9)]
    comparable, concordant = np.concatenate(pairs, axis=1)
    return concordant[comparable].mean()


ORACLES = {
    "auroc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
    "mcc": lambda truth, score: metrics.matthews_corrcoef(truth, score > 0),
    "f1": lambda truth, score: metrics.f1_score(truth, score > 0),
    "recall": lambda truth, score: metrics.recall_score(truth, score > 0),
    "accuracy": lambda truth, x: np.mean(truth == (x > 0 if x.dtype == float else x)),
    "macro_f1": functools.partial(metrics.f1_score, average="macro"),
    "roc": roc,
    "calibration_error": calibration_error,
    "spearman": lambda truth, guess: stats.spearmanr(truth, guess).statistic,
    "mse": metrics.mean_squared_error,
    "r2": metrics.r2_score,
    "mean": np.mean,
    "median": np.median,
    "p95": functools.partial(np.quantile, q=0.95),
    "concordance_index": concordance_of_neighbours,
}
MODELS = dict.fromkeys(case.model for cases in coverage.CASES.values() for case in cases)


def drawn(design, data_sets=1):
    return functools.partial(design.noise, np.random.default_rng(0), data_sets)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_true_values_are_those_of_a_large_sample(model):
    data = [x[0] for x in model.data(drawn(Rows(200_000)))]
    for name, value in model.true_values().items():
        assert ORACLES[name](*data) == pytest.approx(value, abs=0.007, rel=0.007), name


@pytest.mark.parametrize(("design", "related"), [(Groups(5), 0.5), (Series(30), 0.9)], ids=str)
def test_related_rows_are_each_standard_normal(design, related):
    noise = drawn(design, 20_000)()
    np.testing.assert_allclose(noise.std(axis=0), 1, atol=0.02)
    assert np.corrcoef(noise[:, :2].T)[0, 1] == pytest.approx(related, abs=0.02)


def test_the_strata_have_a_mean_of_zero():
    assert drawn(Strata(3), 20_000)().mean() == pytest.approx(0, abs=0.005)


def test_an_undefined_interval_counts_as_a_miss_and_a_band_must_hold_throughout():
    low, high = np.array([[0, 0, 0.6, np.nan], [1, 0.4, 1, np.nan]])
    assert coverage.summary((low, high), 0.5) == pytest.approx((25, 0.6))
    assert coverage.summary((np.array([[0, 0], [0, 0.6]]), np.ones((2, 2))), [0.5, 0.5])[0] == 50


def test_wilsons_interval_is_scipys():
    expected = stats.binomtest(7, 8).proportion_ci(method="wilson")
    assert coverage.wilson(7, 8) == pytest.approx(tuple(expected))


def test_an_exams_accuracy_is_that_of_a_large_sample():
    exam = Exam(items=2, runs=2, tasks=100_000, run_spread=0.5, task_spread=1)
    right = exam.table(np.random.default_rng(0))["right"]
    assert right.mean() == pytest.approx(exam.accuracy, abs=0.003)
