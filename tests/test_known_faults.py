"""Inputs on which a metric is easily wrong, or easily refused, each with its right value."""

import tracemalloc
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import jaxmetrics as jm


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


def test_a_function_is_not_silently_given_values_that_float32_has_merged():
    own, truth = lambda y, p: jm.auroc(y, p), np.array([0, 0, 1, 1])
    with pytest.warns(UserWarning, match="x64"):
        jm.bootstrap(0, own, truth, 1 - np.array([4, 3, 2, 1]) * 1e-9, n_resamples=9)
    with warnings.catch_warnings(action="error"):
        jm.define_metric("x", jnp.abs)(np.random.default_rng(0).normal(100, size=100_000))


def test_a_resample_with_a_zero_denominator_is_undefined_unless_it_is_given_a_value():
    truth = np.arange(300) < 3
    metrics = {"default": jm.recall, "zero": partial(jm.recall, zero_division=0)}
    found = jm.bootstrap(0, metrics, truth, truth, method="percentile")
    assert found["default"].n_undefined / 9999 == pytest.approx(0.99**300, abs=0.01)
    assert (found["default"].low, found["zero"].low, found["zero"].n_undefined) == (1, 0, 0)
    for name, metric in metrics.items():
        acc = jm.Accumulator.create(metric, truth, truth, n_resamples=999, key=0)
        assert (acc.update(truth, truth).intervals()["recall"].n_undefined > 25) == (name != "zero")


def test_a_function_decides_what_nan_means():
    found = jm.bootstrap(0, jnp.nanmean, [1.0, np.nan, 3.0, None], n_resamples=99)
    assert (found.estimate, found.low, found.high) == (2, 1, 3)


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


def test_wide_host_data_is_not_padded_to_many_times_its_size():
    x = np.ones((4, 2**20 + 1), np.float32)
    tracemalloc.start()
    value = jm.mse(x, 3 * x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert value == pytest.approx(4)
    assert peak < 30 * x.nbytes


@pytest.mark.parametrize(
    "metric",
    [
        partial(jm.recall_at_specificity, specificity=0.9),
        jm.enrichment_factor,
        jm.calibration_curve,
    ],
)
def test_a_curve_does_not_guess_which_of_two_labels_is_scored(metric):
    with pytest.raises(ValueError, match="pos_label"):
        metric([1, 1, 2, 2], [0.1, 0.2, 0.8, 0.9])


def test_each_model_may_bring_its_own_mask():
    scores = {"score": np.array([1.0, 1.0, 1.0, 5.0]), "site": np.array([0, 1, 2, 3])}
    models = {name: scores | {"done": np.arange(4) < n} for name, n in [("all", 4), ("half", 2)]}
    for groups in (None, "site"):
        with pytest.warns(UserWarning, match="'all' and 'half' are scored on different rows"):
            board = jm.compare(
                0, [jm.on(jm.mean, "score")], None, models, mask="done", groups=groups
            )
        found = [x["mean"] for x in board.scores.values()]
        assert [(x.estimate, x.n_units) for x in found] == [(2, 4), (1, 2)]


def test_a_subgroup_with_no_positive_row_has_no_recall():
    truth, site = np.array([0, 0, 0, 1, 1, 0]), list("aaabbb")
    gaps = jm.subgroups(0, [jm.recall], truth, truth, by=site, n_resamples=99)
    assert np.isnan(gaps.scores["a"]["recall"].estimate)
    assert np.isnan(gaps.differences["b", "a"]["recall"].estimate)
    assert gaps.scores["b"]["recall"].estimate == 1


@pytest.mark.parametrize("metric", [jm.kendall, jm.spearman, jm.pearson])
def test_a_perfect_correlation_is_exactly_one(metric):
    assert {float(metric(np.arange(n), np.arange(n))) for n in range(2, 30)} == {1}
