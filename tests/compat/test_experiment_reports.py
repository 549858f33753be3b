"""The experiment reports against float64. `tests/drop_in` holds them against alf-core itself."""

import warnings
from types import SimpleNamespace as Object

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm
from jaxmetrics._src.core import programs


def regression_state(rounds, best):
    return Object(
        problem_type="regression",
        history=[Object(labels=labels) for labels in rounds],
        dataset=Object(raw_dataset=Object(labels=np.array([best - 1, best]))),
    )


def area(curve):
    return np.trapezoid(curve, dx=1 / (len(curve) - 1))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-100, 1e100])
def test_auc_top_k_is_float64_whatever_the_flag(x64, scale):
    curve = np.random.default_rng(0).random(37)
    with jax.enable_x64(x64):
        result = jm.auc_top_k(curve * scale, 1.3 * scale)
        assert jax.config.jax_enable_x64 == x64
    assert result == {"auc_top_k": pytest.approx(area(curve) / 1.3, abs=1e-14)}
    assert type(result["auc_top_k"]) is float


@pytest.mark.parametrize(
    "values",
    [
        (0, 4, 4),
        np.uint8([[0], [4], [4]]),
        pd.Series([0, 4, 4], index=[2, 0, 1], dtype="Int64"),
        np.array([0, 4, 4], jnp.bfloat16),
    ],
    ids=["tuple", "column", "pandas", "bfloat16"],
)
def test_curves_as_users_hold_them(values):
    assert jm.auc_top_k(round_values=values, best_value=np.float32(4)) == {"auc_top_k": 0.75}


def test_jax_arrays_are_checked_like_host_data():
    assert jm.auc_top_k(jnp.array([0, 4, 4]), jnp.array(4)) == {"auc_top_k": 0.75}
    with pytest.raises(ValueError, match="not finite"):
        jm.auc_top_k(jnp.array([0, np.nan]), 4)


@pytest.mark.parametrize(
    ("values", "result", "warned"),
    [
        (np.float32([0.1, 0.1]), 1, []),
        ([0, 0.12], 0.6, ["exceed"]),
        ([0.2, 0.3], 1, ["exceed"]),
        ([-0.2, 0.1], 0, ["negative"]),
        ([-0.1, 0.2], 0.5, ["negative", "exceed"]),
    ],
)
def test_values_out_of_range_warn_at_the_caller(values, result, warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert jm.auc_top_k(values, 0.1) == {"auc_top_k": pytest.approx(result)}
    for warning, word in zip(caught, warned, strict=True):
        assert word in str(warning.message)
        assert (warning.category, warning.filename) == (UserWarning, __file__)


@pytest.mark.parametrize(
    ("values", "best", "message"),
    [
        ([], 1, "at least 2 rounds, got 0"),
        ([1], 0, "at least 2 rounds, got 1"),
        *(([1, 1], best, "strictly positive") for best in (0, -1, np.nan, np.inf)),
        *(([1, bad], 1, "round_values .* not finite") for bad in (np.nan, np.inf, None)),
        (np.ma.masked_equal([1, 2], 2), 2, "not finite"),
        (np.ones((2, 2)), 1, "round_values has shape"),
    ],
)
def test_what_auc_top_k_refuses_the_aggregate_skips(values, best, message):
    with pytest.raises(ValueError, match=message):
        jm.auc_top_k(values, best)
    assert jm.compute_aggregate_metrics(values, best) == {}


@pytest.mark.parametrize(
    "sizes", [[8] * 20, [1, 2, 3], [3, 0, 16, 17, 0, 40, 1], [5000, 1, 1], [1] * 300]
)
def test_a_regression_summary_follows_the_ten_best_labels(sizes):
    rng = np.random.default_rng(0)
    rounds = [rng.random(size) * (i + 1) / len(sizes) for i, size in enumerate(sizes)]
    curve = [np.sort(np.concatenate(rounds[: i + 1]))[-10:].mean() for i in range(len(rounds))]
    summary = jm.compute_experiment_summary(regression_state(rounds, 1.1))
    assert summary == {"auc_top_k": pytest.approx(area(curve) / 1.1, abs=1e-14)}


def test_a_saturated_experiment_scores_one_without_a_warning():
    for best in np.linspace(0.1, 1, 30):
        summary = jm.compute_experiment_summary(regression_state([np.full(7, best)] * 3, best))
        assert summary == {"auc_top_k": pytest.approx(1, abs=1e-15)}


def test_experiments_of_other_sizes_compile_nothing():
    jm.compute_experiment_summary(regression_state([[1.0], [1.0]], 1))
    before = programs._slot.cache_info().misses
    for size in range(2, 40):
        assert jm.compute_experiment_summary(regression_state([np.ones(size)] * size, size))
    assert programs._slot.cache_info().misses == before


@pytest.mark.parametrize(
    ("rounds", "best"), [([], 1), ([[1]], 1), ([[-1], [0]], 0), ([[1], [1]], np.nan)]
)
def test_a_summary_that_cannot_be_computed_is_empty(rounds, best):
    assert jm.compute_experiment_summary(regression_state(rounds, best)) == {}


@pytest.mark.parametrize(
    ("rounds", "message"),
    [([[], [1]], r"history\[0\].labels is empty"), ([[1], [np.nan]], r"history\[1\].* missing")],
)
def test_bad_labels_are_refused(rounds, message):
    with pytest.raises(ValueError, match=message):
        jm.compute_experiment_summary(regression_state(rounds, 1))


def test_a_classification_summary_follows_the_accuracy_after_round_zero():
    history = [
        Object(round=i, metrics={} if value is None else {"surrogate/test_accuracy": value})
        for i, value in enumerate([0.1, 0.5, None, 0.75, 1.0])
    ]
    state = Object(problem_type="binary", metrics_history=history)
    assert jm.compute_experiment_summary(state) == {"auc_top_k": 0.75}
