"""A million lopsided rows give float64's values, in a call, a bootstrap and an accumulator."""

import tracemalloc

import jax
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers.accumulating import assert_close, scanned
from tests.helpers.breadth import over_tasks
from tests.helpers.catalogue import TASKS
from tests.helpers.together import together

ROWS, POOL = 1_000_000, 12


def arrangements(task):
    """Rows from a small pool, so that the oracle needs only the pool and each member's weight.

    Its first member is an outlier, in its value or else in its weight, and occurs once.
    """
    rng = np.random.default_rng(0)
    pool, weights = task.data(POOL, seed=3), np.full(POOL, np.float32(0.1), float)
    if task.name in ("regression", "values", "own"):
        pool[-1][0] = 1e6
    else:
        weights[0] = 2**14
    common = rng.choice(np.arange(1, POOL), ROWS - 1, p=rng.dirichlet(np.full(POOL - 1, 2.0)))
    by_score = np.argsort(np.argsort(pool[-1].reshape(POOL, -1)[:, 0]))
    ascending = common[np.argsort(by_score[common], kind="stable")]
    orders = (
        np.insert(ascending, 0, 0),
        np.append(ascending[::-1], 0),
        np.insert(common, ROWS // 2, 0),
    )
    return pool, weights, orders


@over_tasks(
    [
        *(TASKS[name].core() for name in ("binary", "regression", "values", "own", "curves")),
        TASKS["robust"],
        TASKS["multiclass"].core().where(lambda case: not case.needs_buffer),
    ]
)
@pytest.mark.slow
def test_every_metric(task):
    pool, weights, orders = arrangements(task)
    functions = task.functions()
    expected = task.expected(*pool, sample_weight=weights * np.bincount(orders[0]))
    for rows in orders:
        data = [x[rows].astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in pool]
        task.check(together(functions, *data, sample_weight=weights[rows]), expected)
        acc = jm.Accumulator.create(functions, *data, capacity=ROWS)
        task.check(acc.update(*data, sample_weight=weights[rows]).compute(), expected)
    found = jm.bootstrap(
        0, functions, *data, sample_weight=weights[rows], n_resamples=2, method="percentile"
    )
    task = task.where(lambda case: not case.is_bounds)
    estimates = jax.tree.map(
        lambda x: x.estimate, dict(found), is_leaf=lambda x: isinstance(x, jm.Interval)
    )
    task.check(estimates, expected)


@pytest.mark.parametrize("place", [0, ROWS // 2, -1])
def test_one_large_value_among_zeros(place):
    x = np.zeros(ROWS, np.float32)
    x[place] = 1e6
    assert jm.mean(x) == pytest.approx(1, abs=1e-6)


@pytest.mark.slow
def test_a_constant_prediction_of_a_rare_event_explains_nothing():
    truth = np.arange(ROWS) % 100 == 0
    assert jm.r2(truth[:30_000], np.full(30_000, 0.01)) == pytest.approx(0, abs=2e-6)
    found = jm.bootstrap(0, jm.r2, truth, np.full(ROWS, 0.01), n_resamples=40)
    assert found.estimate == pytest.approx(0, abs=2e-6)
    assert -1e-4 < found.low <= found.high < 1e-4
    assert np.abs(found.replicates).max() < 2e-5


def test_a_long_group_is_summed_as_accurately_as_short_ones():
    x, groups = np.full(ROWS, 0.1, np.float32), np.arange(ROWS) % 2
    found = jm.bootstrap(0, jm.mae, x, 0 * x, groups=groups, sample_weight=x, n_resamples=4)
    np.testing.assert_allclose(found.replicates, 0.1, 2e-5)


@pytest.mark.slow
def test_sums_do_not_drift_over_a_million_updates():
    rng = np.random.default_rng(0)
    truth = (1e4 + np.linspace(0, 3, ROWS) + rng.normal(size=ROWS)).astype(np.float32)
    prediction = (truth + rng.normal(0.3, size=ROWS)).astype(np.float32)
    acc = jm.Accumulator.create([jm.mse, jm.r2, jm.pearson], truth, prediction)
    acc = scanned(acc, truth, prediction)
    truth, prediction = truth.astype(float), prediction.astype(float)
    mse = np.mean((truth - prediction) ** 2)
    pearson = np.corrcoef(truth, prediction)[0, 1]
    expected = {"mse": mse, "r2": 1 - mse / truth.var(), "pearson": pearson}
    assert_close(acc.compute(), expected, 1e-6)


def test_wide_host_data_is_not_padded_to_many_times_its_size():
    x = np.ones((4, 2**20 + 1), np.float32)
    tracemalloc.start()
    value = jm.mse(x, 3 * x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert value == pytest.approx(4)
    assert peak < 30 * x.nbytes
