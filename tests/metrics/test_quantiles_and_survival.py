"""What the catalogue does not show of `quantile` and `concordance_index`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmetrics as jm
from tests.helpers import oracles
from tests.helpers.catalogue import TASKS

FEW = {"n_resamples": 199}
VALUES = np.random.default_rng(0).normal(-5, 2, 100).astype(np.float32)
TIME, EVENT, RISK = TASKS["survival"].data(100)


@pytest.mark.parametrize("weight", [1, 0.1])
def test_a_level_that_is_reached_exactly_is_not_lost_to_rounding(weight):
    ranks, q = np.random.default_rng(0).permutation(100) + 1, np.arange(101) / 100
    for given in (q, q.astype(np.float32)):
        found = jm.quantile(ranks, q=given, sample_weight=np.full(100, weight))
        assert found.tolist() == [1, *range(1, 101)]


def test_a_thin_tail_of_many_rows_is_exact():
    """The level 0.999 lies a thousandth of a row past a rank, which float32 cannot tell."""
    x, q = np.random.default_rng(0).permutation(99_999) - 1e5, [0.999, 0.001, 0.5, 0.99999]
    assert_array_equal(jm.quantile(x, q=q), oracles.quantile(x, np.ones(len(x)), q=q))


def test_the_extremes_count_however_little_they_weigh():
    weights = [1e-12, 1, 1e-12, 0, 0]
    assert jm.quantile([-1, 0, 1, 2, -2], q=[0, 1], sample_weight=weights).tolist() == [-1, 1]


def test_a_quantile_has_the_gradient_of_its_row():
    slopes = jax.vmap(jax.grad(partial(jm.quantile, q=0.5)))(jnp.array([[3.0, 1, 2], [5, 6, 4]]))
    assert slopes.tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("q", [50, -0.1, np.nan, [0.5, 1.5], [], [[0.5]], "median", True])
def test_a_senseless_level_is_refused(q):
    with pytest.raises(ValueError, match="q must be a number from 0 to 1"):
        jm.quantile(VALUES, q=q)


def test_an_end_is_nan_where_the_sample_may_not_reach_the_quantile():
    """All of 100 rows lie below the level 0.99 with a chance of 37%, and below 0.95 of 0.6%."""
    tails = partial(jm.quantile, q=[0.01, 0.95, 0.99])
    metrics = {"tails": tails, "range": jm.derive("range", lambda x: x[2] - x[1], tails)}
    board = jm.compare(0, metrics, None, {"a": VALUES, "b": VALUES[::-1] + 9}, **FEW)
    score, gain = board.scores["a"]["tails"], board.differences["b", "a"]["tails"]
    assert np.isnan([score.low, score.high]).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert np.isnan([gain.low, gain.high]).tolist() == [[1, 0, 1]] * 2
    assert_allclose(gain.p_value, 2 * np.array([0.99, 0.95, 0.99]) ** 100, 1e-4)
    assert np.isnan([board.scores["a"]["range"].low, board.scores["a"]["range"].high]).all()
    assert "tails[0.95]" in str(board.scores["a"])


def test_a_quantile_s_tail_is_counted_in_groups():
    """Ten copies of each row reach no further than the rows do, though they are 1,000."""
    tails, x = partial(jm.quantile, q=[0.95, 0.99]), np.repeat(VALUES, 10)
    user = np.repeat(np.arange(100), 10)
    alone = jm.bootstrap(0, tails, VALUES, **FEW)
    grouped = jm.bootstrap(0, tails, x, groups=user, **FEW)
    assert_allclose([grouped.low, grouped.high], [alone.low, alone.high], 1e-5)
    acc = jm.Accumulator.create({"tails": tails}, x, capacity=1000, grouped=True, key=0, **FEW)
    accumulated = acc.update(x, groups=user).intervals()["tails"]
    assert np.isnan([grouped.high, accumulated.high]).tolist() == [[0, 1]] * 2


def test_the_oracle_of_the_index_is_scikit_survival_s():
    peer = pytest.importorskip("sksurv.metrics").concordance_index_censored
    for seed in range(20):
        data = time, event, risk = TASKS["survival"].data(30, seed)
        copies = np.random.default_rng(seed).integers(4, size=30)
        expected, *_ = peer(*(np.repeat(x, copies) for x in (event == 1, time, risk)))
        assert oracles.concordance_index(*data, copies) == pytest.approx(expected)


def test_the_index_of_many_rows_that_seldom_tie():
    """So many that pairs are parted at several levels."""
    rng = np.random.default_rng(0)
    risk, weights = rng.normal(-1e9, 1, 2500).round(3), rng.lognormal(size=2500)
    time, event = rng.exponential(np.exp(-1e9 - risk)).round(3), rng.random(2500) < 0.3
    found = jm.concordance_index(time, event, risk, sample_weight=weights)
    assert_allclose(found, oracles.concordance_index(time, event, risk, weights), 2e-6)


def test_a_perfect_index_is_exactly_one_and_its_interval_has_room_for_mistakes():
    time = VALUES + 20
    found = jm.bootstrap(0, jm.concordance_index, time, EVENT, -time, **FEW)
    assert found.estimate == found.high == 1
    assert 0.9 < found.low < 0.99
    assert jm.concordance_index(time, EVENT, 0 * time) == pytest.approx(0.5)
    assert np.isnan(jm.concordance_index(time, 0 * EVENT, -time))


def test_models_of_risk_share_a_table_of_outcomes():
    outcomes = pd.DataFrame({"time": TIME, "event": EVENT == 1})
    index = jm.on(jm.concordance_index, "time", "event", "risk")
    models = {"cox": {"risk": RISK}, "backwards": {"risk": -RISK}}
    gain = jm.compare(0, [index], outcomes, models, **FEW).differences["cox", "backwards"]
    expected = 2 * oracles.concordance_index(TIME, EVENT, RISK, np.ones(100)) - 1
    assert gain["concordance_index"].estimate == pytest.approx(expected)
    assert gain["concordance_index"].p_value < 0.001


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((TIME, EVENT + 1, RISK), "event has a value other than 0 or 1"),
        ((EVENT, TIME, RISK), "The order is time, event, risk"),
        ((TIME, np.where(EVENT, "dead", "alive"), RISK), "event holds strings"),
        ((TIME, EVENT, RISK * np.nan), "risk has a missing value"),
        ([x.reshape(50, 2) for x in (TIME, EVENT, RISK)], "a subject has one time"),
    ],
)
def test_bad_follow_up_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        jm.concordance_index(*data)


def test_a_bad_event_in_a_jax_array_gives_nan():
    found = jax.vmap(jm.concordance_index, (None, 0, None))(
        TIME, np.stack([EVENT, 2 * EVENT]), RISK
    )
    assert_allclose(found, [jm.concordance_index(TIME, EVENT, RISK), np.nan], 1e-6)
