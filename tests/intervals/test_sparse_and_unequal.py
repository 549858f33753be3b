"""Intervals where a few rows, groups or classes carry a result, and their derivatives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmetrics as jm

rng = np.random.default_rng(0)
VALUES = rng.normal(100, size=400)


def test_a_heavy_row_lowers_the_degrees_of_freedom_even_if_it_lies_at_the_mean():
    weights, x = np.append(np.ones(399), 13), np.append(VALUES[:399], VALUES[:399].mean())
    found = jm.bootstrap(0, jm.mean, x, sample_weight=weights)
    df = np.sum(weights**2) ** 3 / np.sum(weights**3) ** 2
    kish = weights.sum() ** 2 / np.sum(weights**2)
    expected = stats.t.ppf(0.975, df) * found.std_error * np.sqrt(kish / (kish - 1))
    assert_allclose((found.high - found.low) / 2, expected, 0.03)


def test_one_sparse_column_costs_no_replicate_and_moves_a_mean_only_by_its_share():
    y = rng.random((1000, 32)) < 0.3
    y[:, 0] = np.arange(1000) == 0
    scores = rng.normal(1.5 * y)
    macro = partial(jm.auroc, multilabel=True)
    of_columns = jm.derive("mean", jnp.nanmean, partial(macro, average=None), bounds=(0, 1))
    found = jm.bootstrap(0, [macro, of_columns], y, scores, n_resamples=499)
    for x in found.values():
        assert x.n_undefined == 0
        assert 0.005 < x.estimate - x.low < 1 / 32 and 0.004 < x.high - x.estimate < 1 / 32


@pytest.mark.parametrize("design", ["rows", "equal groups", "weights", "slices"])
@pytest.mark.slow
def test_an_accumulated_total_varies_as_in_a_sample_of_fixed_size(design):
    table = {"x": VALUES, "w": rng.gamma(4, size=400), "half": np.arange(400) % 2}
    total = jm.on(jm.total, "x", sample_weight="w" if design == "weights" else None)
    total = jm.per(total, "half", [0, 1]) if design == "slices" else total
    groups = np.arange(400) // 4 if design == "equal groups" else None
    acc = jm.Accumulator.create(total, table, n_resamples=2000, key=0, grouped=groups is not None)
    found = acc.update(table, groups=groups).intervals()["total"]
    whole = jm.bootstrap(0, total, table, groups=groups, n_resamples=2000)
    assert np.all(found.std_error > 0.93 * whole.std_error)
    assert np.all(found.std_error < (1.3 if design == "weights" else 1.07) * whole.std_error)


@pytest.mark.plumbing
def test_an_accumulator_says_which_numbers_of_units_are_estimates():
    table = {"x": VALUES, "half": np.arange(400) // 200}
    mean = jm.on(jm.mean, "x")
    metrics = {"all": mean, "by half": jm.per(mean, "half", [0, 1])}
    acc = jm.Accumulator.create(metrics, table, n_resamples=500, key=0, grouped=True)
    found = acc.update(table, groups=np.arange(400) // 10).intervals()
    assert ", 40 groups" in str(found["all"])
    assert str(found["by half"]).count("about") == 2


def scaled(scale, field, method):
    found = jm.bootstrap(
        0, jm.mean, scale * jnp.asarray(VALUES - 99), n_resamples=99, method=method
    )
    return getattr(found, field)


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("field", "method"), [("high", "percentile"), ("std_error", "auto"), ("estimate", "auto")]
)
def test_what_grows_in_proportion_has_that_derivative(field, method):
    value, slope = jax.value_and_grad(scaled)(2.0, field, method)
    assert_allclose(slope, value / 2, 1e-4)


@pytest.mark.plumbing
def test_an_end_that_has_no_derivative_says_so():
    with pytest.raises(ValueError, match=r'no derivative.*method="percentile"'):
        jax.grad(scaled)(2.0, "high", "auto")
    assert np.isnan(jax.jacfwd(scaled)(2.0, "high", "auto"))
