"""Inputs on which metric libraries have returned plausible wrong numbers. x64 is off."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from pytest import approx

import jaxmetrics as jm
from tests.helpers import oracles
from tests.helpers.together import together

both_places = pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])


def close(value):
    return approx(value, rel=2e-6)


def test_products_of_counts_do_not_overflow():
    truth, decided = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [60_000, 7_000, 3_000, 50_000], axis=1)
    assert jm.mcc(truth, decided) == close(0.8342331904)
    assert jm.auroc(truth, decided) == close(0.9194593072)


def test_counting_goes_on_past_float32s_last_whole_number():
    ones = jnp.ones(20_000_000, bool)
    assert jm.confusion_matrix(ones, ones)[1, 1] == 20_000_000


@both_places
def test_narrow_integers_do_not_wrap(place):
    def narrow(*x):
        return place(np.array(x, np.uint8))

    assert jm.accuracy(narrow(19, 19, 3, 14), narrow(19, 18, 3, 14), num_classes=20) == 0.75
    assert jm.mse(narrow(10, 200), narrow(30, 100)) == 5200


def test_logits_are_ranked_without_a_sigmoid():
    assert jm.auroc([0, 1, 0, 1, 1], [20.0, 25, 30, 35, 40], from_logits=True) == close(5 / 6)


def test_float64_scores_too_close_for_float32():
    assert jm.auroc([0, 0, 1, 1], 1 - np.array([4, 3, 2, 1]) * 1e-9) == 1
    assert jm.accuracy([0, 1], [0.5, 0.5 + 1e-12]) == 1


@both_places
def test_denormal_scores_stay_apart(place):
    assert jm.auroc([0, 0, 1, 1], place(np.array([1e-42, 2e-42, 3e-42, 4e-42], np.float32))) == 1


@both_places
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_probabilities_of_exactly_0_and_1(place, dtype):
    assert jm.log_loss([1, 0, 1, 0], place(np.array([1, 0, 0.5, 1], dtype))) == close(9.184200)


@both_places
def test_an_offset_does_not_cancel(place):
    truth, predicted = place(1e5 + np.array([[0, 1, 2, 3, 4], [0.5, 1, 2, 3, 3.5]]))
    assert jm.r2(truth, predicted) == close(0.95)


@pytest.mark.parametrize("offset", [1e15 / 3, 1_700_000_123_456_789_012])
def test_host_data_is_centred_with_all_its_digits(offset):
    truth, predicted = offset + np.array([[1, 2, 3, 5], [2, 1, 4, 6]])
    assert jm.pearson(truth, predicted) == close(0.902244)
    assert jm.mse(truth, predicted) == 1


@both_places
@pytest.mark.parametrize("unit", [1e10, 1e-12, 1e30])
def test_squares_neither_overflow_nor_underflow(place, unit):
    assert jm.pearson(*place(unit * np.array([[1, 2, 3, 5], [2, 1, 4, 6]]))) == close(0.902244)


@pytest.mark.parametrize("metric", [jm.pearson, jm.spearman, jm.r2])
def test_rounding_does_not_hide_a_constant(metric):
    assert np.isnan(metric(np.full(100, 0.3), np.arange(100.0)))


def test_ties():
    data = [1, 1, 0, 0, 1, 0], [0.8, 0.4, 0.4, 0.4, 0.1, 0.1]
    assert jm.average_precision(*data) == close(2 / 3)
    assert jm.auroc(*data) == close(11 / 18)
    assert jm.spearman(*data) == approx(0.210819, abs=1e-6)


def test_nan_gets_no_rank():
    truth, scores = [0, 1, 0, 1], np.array([0.1, np.nan, 0.6, 0.4])
    with pytest.raises(ValueError, match=r"y_pred has a missing value.*row 1"):
        jm.auroc(truth, scores)
    assert np.isnan(jm.auroc(truth, jnp.asarray(scores)))
    assert jm.auroc(truth, scores, mask=~np.isnan(scores)) == 0.5


def test_labels_other_than_0_and_1_need_pos_label_only_where_one_is_positive():
    data = [1, 2, 1, 2, 2], [0.1, 0.9, 0.6, 0.4, 0.8]
    assert jm.auroc(*data, pos_label=2) == jm.auroc(*data) == close(5 / 6)
    with pytest.raises(ValueError, match="pos_label"):
        jm.recall(*data)


def test_logits_are_not_taken_for_probabilities():
    data = [0, 1, 1], [-2, 0.3, 4]
    assert jm.recall(*data, from_logits=True) == 1
    with pytest.raises(ValueError, match="from_logits"):
        jm.recall(*data)
    assert np.isnan(jm.recall(*map(jnp.asarray, data)))


def test_one_hot_truth_is_not_taken_for_multilabel():
    with pytest.raises(ValueError, match="argmax"):
        jm.accuracy(np.eye(3), np.full((3, 3), 1 / 3))


def test_a_column_does_not_broadcast():
    truth = np.array([1, 2, 3, 4])
    assert jm.mse(truth, truth[:, None] + 0.5) == 0.25


def test_zero_weight_on_the_top_score():
    value = jm.average_precision([0, 1, 0, 1], [0.9, 0.7, 0.5, 0.2], sample_weight=[0, 1, 1, 2])
    assert value == close(5 / 6)


def test_zero_weight_on_a_huge_fill_value():
    truth, predicted = np.array([[1, 2, 3, 5, 0], [2, 1, 4, 6, 0]]) * 1e-6
    truth[-1] = 9.97e36
    metrics = {"mse": jm.mse, "r2": jm.r2, "pearson": jm.pearson}
    values = together(metrics, truth, predicted, sample_weight=[1, 1, 1, 1, 0])
    assert list(values.values()) == approx([1e-12, 1 - 4 / 8.75, 0.902244], rel=2e-6, abs=0)


def test_a_trimmed_outlier_stays_out_under_rounded_weights():
    assert jm.interquartile_mean([1, 2, 3, 1e12], sample_weight=[0.1] * 4) == approx(2.5)


def test_trimmed_rows_have_influence_when_a_quartile_falls_between_rows():
    slopes = jm.influence(jm.interquartile_mean, [1.0, 2, 3, 4, 5, 6, 7, 100])
    np.testing.assert_allclose(slopes, (np.array([3, 3, 3, 4, 5, 6, 6, 6]) - 4.5) / 4, atol=1e-6)


@pytest.mark.parametrize("metric", [jm.r2, jm.pearson])
def test_vanishing_weights_give_no_plausible_number(metric):
    data = 1 + 1e-5 * np.array([[1, 2, 3, 5], [1.5, 2, 3, 4.5]])
    assert metric(*data, sample_weight=[1e-15] * 4) == approx(float(metric(*data)))
    assert np.isnan(metric(*data, sample_weight=[1e-28] * 4))


def test_classes_that_never_occur():
    assert jm.f1([0, 0, 1, 3, 3], [0, 1, 1, 3, 3], num_classes=5) == close(7 / 9)


def test_padding_is_not_data():
    truth, decided = [0, 1, 1, 0, 1, 0, 0, 0], [0, 1, 1, 0, 0, 0, 0, 0]
    assert jm.accuracy(truth, decided, mask=np.arange(8) < 5) == close(0.8)


def test_rounded_weights_do_not_hide_a_constant_decision():
    mcc = partial(jm.mcc, num_classes=7, zero_division=np.nan)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        truth, weights = rng.integers(7, size=200), rng.random(200)
        assert np.isnan(mcc(truth, np.full(200, 3), sample_weight=weights))


def test_a_crowded_cell_of_a_large_table_does_not_drift():
    zeros, weights = np.zeros(200_000, int), np.full(200_000, 0.1)
    matrix = jm.confusion_matrix(zeros, zeros, num_classes=500, sample_weight=weights)
    assert np.asarray(matrix)[0, 0] == approx(20_000, rel=1e-4)


def test_no_rows():
    assert np.isnan(jm.auroc([], []))
    assert np.isnan(jm.mse([], []))


@pytest.mark.parametrize(
    ("shift", "from_logits"), [(0, False), (-25, False), (-70, False), (12, False), (-25, True)]
)
def test_binned_bounds_are_tight_in_both_tails(shift, from_logits):
    rng = np.random.default_rng(0)
    truth = rng.random(20_000) < 0.3
    logits = rng.normal(size=20_000) + truth + shift
    scores = logits if from_logits else 1 / (1 + np.exp(-logits))
    bounds = jm.binned_auroc(truth, scores, from_logits=from_logits)
    assert bounds.low <= oracles.auroc(truth, scores, None) <= bounds.high
    assert bounds.high - bounds.low < 0.01


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: jm.brier([0, 1], [[0.9, 0.1], [0.2, 0.8]], pos_label=0), 0.025),
        (lambda: jm.accuracy([0, 1, 2], [0, 1, 1]), 2 / 3),
        (lambda: jm.accuracy([0.0, 1.0, 2.0], [0.0, 1.0, 1.0]), 2 / 3),
        (lambda: jm.accuracy(["a", "b"], ["a", "b"]), 1),
        (lambda: jm.f1(list("abc"), list("abb"), average="macro"), 5 / 9),
        (lambda: jm.recall([1, 3, 3, 2], [1, 1, 3, 2], average="macro", labels=range(5)), 0.5),
        (lambda: jm.spearman([0, 0, 1, 2], [0, 1, 0, 2], sample_weight=[1e12, 1, 1, 1]), 0.5),
        (lambda: jm.accuracy(pa.array([0, None, 1]), pa.array([0, 1, 0]), mask=[1, 0, 1]), 0.5),
        (lambda: jm.mean(pa.chunked_array([[1.0], [None, 3.0]]), mask=[1, 0, 1]), 2),
        (lambda: jm.mean(pa.table({"a": [1, None], "b": [3, 4]}), mask=[1, 0]).tolist(), [1, 3]),
    ],
)
def test_right_value(call, expected):
    assert call() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("hold", [np.float64, np.float32, jnp.array])
def test_a_bin_s_edge_does_not_depend_on_the_dtype(hold):
    assert jm.calibration_error([1, 0], hold([0.75, 5 / 6]), n_bins=6) == pytest.approx(7 / 24)


def test_a_bad_cell_voids_only_its_own_column():
    x = jnp.array([[1.0, np.nan], [3.0, 2.0]])
    for metric in (jm.mean, jm.interquartile_mean):
        np.testing.assert_array_equal(metric(x), [2, np.nan])
    errors = partial(jm.mae, multioutput="raw_values")
    np.testing.assert_array_equal(errors(x, x + 1), [1, np.nan])
    assert np.isnan(jm.mae(x, x + 1))
    found = jm.bootstrap(0, jm.mean, x, n_resamples=99)
    assert np.isnan([found.estimate, found.low]).tolist() == [[False, True]] * 2
    acc = jm.Accumulator.create(jm.mean, x).update(x).update(jnp.full((2, 2), 2.0))
    np.testing.assert_array_equal(acc.compute()["mean"], [2, np.nan])
    with pytest.raises(ValueError, match="'mean': NaN"):
        acc.check()


@pytest.mark.parametrize("metric", [jm.kendall, jm.spearman, jm.pearson])
def test_a_perfect_correlation_is_exactly_one(metric):
    assert {float(metric(np.arange(n), np.arange(n))) for n in range(2, 30)} == {1}


def test_labels_weigh_their_support_whatever_the_weights_of_their_cells():
    truth, scores = np.tile([[0], [1]], (10, 2)), np.tile([[0.0, 1.0], [1.0, 0.0]], (10, 1))
    weighted = partial(jm.auroc, multilabel=True, average="weighted")
    weights = np.tile([0.01, 0.99], (20, 1))  # Of a label that is ranked perfectly, and a reversed.
    interval = jm.bootstrap(0, weighted, truth, scores, sample_weight=weights, n_resamples=9)
    assert interval.estimate == close(0.01)
    assert interval.replicates == close(0.01)
