"""Replicates are the plain metric on the resample, and intervals are SciPy's."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

import jaxmetrics as jm
from jaxmetrics._src.core import programs
from jaxmetrics._src.intervals.expanded import InfluenceMoments, Sizes
from jaxmetrics._src.intervals.methods import Inference, IntervalRule
from jaxmetrics._src.results.distributions import Distribution
from tests.helpers.breadth import only, sampled
from tests.helpers.catalogue import TASKS
from tests.helpers.resamples import drawn_counts

both_libraries = pytest.mark.parametrize(
    "run", [programs.run, programs.on_host], ids=["JAX", "NumPy"]
)


def check_replicates(task, result, data, weights):
    task = task.where(lambda case: not case.is_bounds)
    for i, row_weights in enumerate(weights):
        replicate = {name: found.replicates[i] for name, found in result.items()}
        task.check(replicate, task.expected(*data, sample_weight=row_weights))


@sampled("binary", only("multilabel", jm.f1, jm.auroc), "regression", "values")
def test_the_counts_multiply_the_weights(task):
    rng = np.random.default_rng(1)
    data = task.data(60)
    rows = {"sample_weight": rng.integers(0, 4, 60), "mask": rng.random(60) < 0.8}
    result = jm.bootstrap(0, task.functions(), *data, n_resamples=3, method="percentile", **rows)
    weights = drawn_counts(0, 60, 3, mask=rows["mask"]) * rows["sample_weight"]
    check_replicates(task, result, data, weights)
    task = task.where(lambda case: not case.is_bounds)
    task.check({name: x.estimate for name, x in result.items()}, task.expected(*data, **rows))


@pytest.mark.parametrize("stratified", [False, True])
def test_counts_drawn_by_cells_give_the_oracle_s_values(stratified):
    task = TASKS["binary_labels"].core()
    y, decided = task.data(5000)
    mask = np.arange(5000) % 7 > 0
    rows = {"mask": mask, "strata": y if stratified else None}
    result = jm.bootstrap(0, task.functions(), y, decided, pairable=False, **rows)
    cells = np.asarray(result["confusion_matrix"].replicates).reshape(-1, 4)
    check_replicates(task, result, [np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])], cells[:3])
    assert (cells.sum(axis=1) == mask.sum()).all()
    assert (np.ptp(cells[:, :2].sum(axis=1)) == 0) == stratified

    by_rows = jm.bootstrap(0, jm.mcc, y, decided, **rows)
    assert (by_rows.replicates != result["mcc"].replicates).mean() > 0.9
    for field in ("estimate", "low", "high", "std_error"):
        assert getattr(result["mcc"], field) == pytest.approx(
            float(getattr(by_rows, field)), abs=1.5e-3
        )


def test_a_replicate_far_from_the_data_s_centre_keeps_its_digits():
    rng = np.random.default_rng(0)
    y = np.append(rng.normal(size=19), 1e6)
    predicted = y + rng.normal(size=20)
    result = jm.bootstrap(0, [jm.r2], y, predicted, n_resamples=20, method="percentile")
    weights = drawn_counts(0, 20, 20)
    assert (weights[:, -1] == 0).any()
    expected = [sk.r2_score(y, predicted, sample_weight=w) for w in weights]
    np.testing.assert_allclose(result["r2"].replicates, expected, rtol=1e-4)


@pytest.mark.parametrize("method", ["bca", "percentile", "basic"])
@pytest.mark.parametrize("x64", [False, True])
def test_intervals_are_scipy_s_on_the_same_replicates(method, x64):
    rng = np.random.default_rng(0)
    y = rng.normal(size=80)
    predicted = y + rng.exponential(size=80)
    with jax.enable_x64(x64):
        ours = jm.bootstrap(0, jm.mse, y, predicted, method=method, confidence_level=0.9)
    assert ours.low.dtype == (np.float64 if x64 else np.float32)
    earlier = stats.bootstrap([(predicted - y) ** 2], np.mean, n_resamples=9, method="percentile")
    earlier.bootstrap_distribution = np.asarray(ours.replicates, float)
    theirs = stats.bootstrap(
        [(predicted - y) ** 2],
        np.mean,
        n_resamples=0,
        method=method,
        confidence_level=0.9,
        bootstrap_result=earlier,
    )
    expected = [*theirs.confidence_interval, theirs.standard_error]
    np.testing.assert_allclose(
        [ours.low, ours.high, ours.std_error], expected, 1e-9 if x64 else 1e-4
    )


def test_bca_of_auroc_agrees_with_scipy_s_jackknife():
    y, score = TASKS["binary"].data(120)

    def auroc(y, score, axis):
        positives = y.sum(axis)
        ranks = (stats.rankdata(score, axis=axis) * y).sum(axis)
        return (ranks - positives * (positives + 1) / 2) / positives / (y.shape[axis] - positives)

    theirs = stats.bootstrap((y, score), auroc, paired=True, n_resamples=40_000, rng=0)
    ours = jm.bootstrap(0, jm.auroc, y, score, n_resamples=40_000, method="bca")
    np.testing.assert_allclose([ours.low, ours.high], theirs.confidence_interval, atol=3e-3)
    assert abs(np.quantile(ours.replicates, 0.025) - ours.low) > 6e-3


def test_each_value_of_a_metric_gets_its_own_acceleration():
    x = np.random.default_rng(0).exponential(size=40)
    both = jm.bootstrap(0, jm.mean, np.stack([x, -x], axis=1))
    np.testing.assert_allclose(both.low, -both.high[::-1], rtol=1e-5)
    assert both.high[0] > np.quantile(both.replicates[:, 0], 0.985)


def interval(rule, estimate, replicates):
    """Of chosen replicates, with no acceleration."""
    xp = jnp if isinstance(estimate, jax.Array) else np
    ones = xp.ones((1, estimate.size), "f")
    size, shape = (
        Sizes(*[30 * ones] * 5, ones, ones, ones, 0 * ones),
        InfluenceMoments(*[0 * ones] * 4),
    )
    drawn = Distribution.of(estimate.reshape(1, -1), replicates.reshape(len(replicates), 1, -1))
    found = Inference(rule, drawn, size, shape).interval
    return jax.tree.map(lambda x: x.reshape(x.shape[:-2] + estimate.shape), found)


@both_libraries
def test_intervals_leave_out_undefined_replicates_and_keep_infinite_ones(run):
    nan, inf = np.nan, np.inf
    replicates = jnp.array([[1, nan, 2, 3, nan], [nan] * 5, [1, 2, 3, inf, inf], [2, 2, nan, 2, 2]])
    found = run(interval, IntervalRule("percentile", 0.5), jnp.full(4, 2.0), replicates.T)
    np.testing.assert_array_equal(found.low, [1.5, nan, 2, 2])
    np.testing.assert_array_equal(found.high, [2.5, nan, inf, 2])
    np.testing.assert_array_equal(found.std_error, [1, nan, inf, 0])
    assert found.n_undefined.tolist() == [2, 5, 0, 1]
    assert found.degenerate.tolist() == [False, False, False, True]


@pytest.mark.parametrize(("estimate", "held"), [(1.0, True), (2.0, False), (-9.0, False)])
@both_libraries
def test_bca_does_not_shrink_to_the_last_replicate_of_a_biased_metric(estimate, held, run):
    replicates = jnp.asarray(stats.norm.ppf(np.linspace(0, 1, 1001)[1:-1]))
    found = run(interval, IntervalRule("bca", 0.95), jnp.array(estimate), replicates)
    assert np.isfinite([found.low, found.high]).tolist() == [held, held]
    assert ("BCa undefined" in str(found)) != held


def test_resamples_with_one_class_are_counted_unless_stratified():
    y = np.isin(np.arange(30), [17, 28])
    plain = jm.bootstrap(0, jm.auroc, y, np.arange(30.0))
    assert plain.estimate == pytest.approx(11 / 14)
    assert plain.n_undefined / 9999 == pytest.approx(0.126, abs=0.012)
    assert plain.low < plain.estimate < plain.high
    assert jm.bootstrap(0, jm.auroc, y, np.arange(30.0), strata=y).n_undefined == 0


def test_a_perfect_classifier_is_degenerate():
    y = np.arange(50) % 2
    metrics = [jm.auroc, jm.average_precision, jm.accuracy, jm.mcc, jm.f1]
    perfect = functools.partial(jm.bootstrap, 0, metrics, y, 0.1 + 0.6 * y + np.arange(50) / 500)
    for found in perfect(method="bca").values():
        assert (found.low, found.high, found.std_error, found.degenerate) == (1, 1, 0, True)
    for found in perfect().values():
        assert (found.high, found.std_error, found.degenerate) == (1, 0, True)
        assert 0.85 < found.low < 0.93


def test_a_constant_that_rounding_hides_is_degenerate():
    result = jm.bootstrap(0, [jm.mae, jm.pearson], np.full(1000, 0.3), np.zeros(1000))
    assert result["mae"].degenerate
    assert result["mae"].low == result["mae"].high == pytest.approx(0.3)
    assert np.isnan([result["pearson"].low, result["pearson"].estimate]).all()
    assert result["pearson"].n_undefined == 9999


def test_a_million_rows():
    y = np.arange(1_000_000) % 2
    decided = np.where(np.arange(len(y)) % 10, y, 1 - y)
    found = jm.bootstrap(0, jm.accuracy, y, decided, n_resamples=10_000, pairable=False)
    np.testing.assert_allclose([found.low, found.high], [0.8994, 0.9006], atol=4e-5)


def test_a_replicate_of_weightless_rows_is_undefined():
    found = jm.bootstrap(0, jm.precision, [1, 1, 0], [1, 1, 1], sample_weight=[1, 0, 0])
    assert found.n_undefined / 9999 == pytest.approx(8 / 27, abs=0.02)
    assert found.n_units == 1 and np.isnan([found.low, found.high]).all()


def test_binned_auroc_is_resampled_by_its_estimate():
    data = TASKS["binary"].data(60)
    result = jm.bootstrap(0, [jm.auroc, jm.binned_auroc], *data, n_resamples=20, method="basic")
    np.testing.assert_allclose(*(found.replicates for found in result.values()), rtol=1e-5)


@pytest.mark.parametrize("name", ["binary", "multiclass", "regression", "values"])
def test_influence_is_the_slope_of_the_oracle(name):
    smooth = (jm.auroc, jm.average_precision, jm.mcc, jm.log_loss, jm.r2, jm.spearman, jm.mean)
    task = TASKS[name].core().where(lambda case: case.metric in smooth)
    data, step = task.data(41), 1e-5 * (np.arange(41) == 3)
    for case in task.cases:
        if case.metric is jm.spearman:  # Its oracle repeats rows, so it takes whole weights only.
            case = type(case)(case.name, case.function, weighted_spearman)
        up, down = (case.expected(*data, sample_weight=1 + sign * step) for sign in (1, -1))
        found = jm.influence(case.function, *data)
        assert found.shape == (41,)
        assert found[3] == pytest.approx((up - down) / 2e-5, rel=1e-3, abs=1e-6)


def weighted_spearman(x, y, weights):
    ranks = [(np.sign(v[:, None] - v) * weights).sum(axis=1) for v in (x, y)]
    covariance = np.cov(ranks, aweights=weights)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def test_influence_of_several_values_and_of_undefined_ones():
    recalls = functools.partial(jm.recall, average=None)
    expected = [[0.25, 0], [-0.25, 0], [0, 0]]
    np.testing.assert_allclose(jm.influence(recalls, [0, 0, 1], [0, 1, 1]), expected)
    assert np.isnan(jm.influence(jm.auroc, [1, 1], [0.2, 0.4])).all()
    assert np.isnan(jm.influence(jm.mean, jnp.array([1, np.nan]))).all()
    with pytest.raises(ValueError, match="sample_weight"):
        jm.influence(jnp.median, [1.0, 2.0])


def test_a_resample_with_a_zero_denominator_is_undefined_unless_it_is_given_a_value():
    truth = np.arange(300) < 3
    metrics = {"default": jm.recall, "zero": partial(jm.recall, zero_division=0)}
    found = jm.bootstrap(0, metrics, truth, truth, method="percentile")
    assert found["default"].n_undefined / 9999 == pytest.approx(0.99**300, abs=0.01)
    assert (found["default"].low, found["zero"].low, found["zero"].n_undefined) == (1, 0, 0)
    for name, metric in metrics.items():
        acc = jm.Accumulator.create(metric, truth, truth, n_resamples=999, key=0)
        assert (acc.update(truth, truth).intervals()["recall"].n_undefined > 25) == (name != "zero")
