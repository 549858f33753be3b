"""Bins for rare events: at the quantiles of the predictions, or at edges that the caller gives."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import calibration

import jaxmetrics as jm
from tests.helpers import oracles
from tests.helpers.resamples import counts

BINS = 10
CURVE = partial(jm.calibration_curve, n_bins=BINS, strategy="quantile")
ERROR = partial(jm.calibration_error, n_bins=BINS, strategy="quantile")


def clicks(rows, digits=12):
    rng = np.random.default_rng(rows)
    chances = rng.beta(1, 20, rows).round(digits)
    return (rng.random(rows) < 2 * chances).astype(int), chances


def assert_is_scikit_learn_s(curve, y, p):
    """It drops the empty bins, which are NaN here."""
    expected = calibration.calibration_curve(y, p, n_bins=BINS, strategy="quantile")
    found = np.array(curve)
    assert_allclose(found[:, ~np.isnan(found[0])], expected, 1e-5, 1e-8)


@pytest.mark.parametrize("rows", [7, 100, 333, 500])
@pytest.mark.parametrize("digits", [12, 2, 1], ids=["distinct", "ties", "empty bins"])
def test_quantile_bins_are_scikit_learn_s(rows, digits):
    y, p = clicks(rows, digits)
    assert_is_scikit_learn_s(CURVE(y, p), y, p)


def test_quantiles_leave_out_masked_rows_and_repeat_weighted_ones():
    y, p = clicks(400)
    weights, mask = np.arange(400) % 4, p < 0.08
    found = CURVE(y, np.where(mask, p, np.nan), sample_weight=weights, mask=mask)
    assert_is_scikit_learn_s(found, *(np.repeat(x, weights * mask) for x in (y, p)))


def test_quantile_bins_stay_fixed_across_replicates():
    y, p = clicks(400)
    metrics = {"error": ERROR, "counts": counts}
    found = jm.bootstrap(0, metrics, y, p, n_resamples=5, method="percentile")
    edges = tuple(np.quantile(p, np.linspace(0, 1, BINS + 1)))
    drawn = np.asarray(found["counts"].replicates, float)
    expected = [oracles.calibration_error(y, p, w, bin_edges=edges) for w in (np.ones(400), *drawn)]
    assert_allclose([found["error"].estimate, *found["error"].replicates], expected, 1e-5)


def test_given_bins_are_closed_on_the_right_and_the_first_on_both_sides():
    y, p = [0, 1, 0, 1, 1], np.array([0, 0.01, 0.05, 0.1, 1])
    for dtype in (np.float64, np.float32):
        found = jm.calibration_curve(y, p.astype(dtype), bin_edges=[0, 0.01, 0.1, 0.5, 1])
        assert_allclose(found, [[0.5, 0.5, np.nan, 1], [0.005, 0.075, np.nan, 1]], 1e-6)


@pytest.mark.plumbing
def test_a_probability_outside_the_edges_is_nan_where_nothing_can_be_raised():
    error = jax.jit(partial(jm.calibration_error, np.array([0, 1]), bin_edges=[0, 0.25, 0.5]))
    assert error(np.array([0.25, 0.5])) == 0.375
    assert np.isnan(error(np.array([0.25, 0.75])))


Y, P = clicks(20)


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.calibration_error(Y, P, bin_edges=[0, 0.01]), "outside bin_edges.*end them"),
        (lambda: jm.calibration_error(Y, P, bin_edges=[0, 0.5, 0.2, 1]), "rising probabilities"),
        (lambda: jm.calibration_error(Y, P, bin_edges=5), "rising probabilities"),
        (lambda: ERROR(Y, P, bin_edges=[0, 1]), "Keep one"),
        (lambda: jm.calibration_error(Y, P, strategy="kmeans"), "strategy"),
        (lambda: jax.jit(ERROR)(Y, P), "on the host.*pass bin_edges="),
        (lambda: jm.Accumulator.create([ERROR], Y, P), "on the host.*pass bin_edges="),
    ],
)
def test_refusals_name_the_cause_and_the_cure(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.plumbing
@pytest.mark.parametrize("split", [jm.per, jm.mean_over])
def test_parts_of_the_data_are_not_given_the_quantiles_of_the_whole(split):
    table = {"y": [0, 1, 0, 1], "p": [0.01, 0.02, 0.6, 0.7], "site": [0, 0, 1, 1]}
    with pytest.raises(ValueError, match=r"one set of edges for all the rows.*bin_edges"):
        split(jm.on(ERROR, "y", "p"), "site")(table)
