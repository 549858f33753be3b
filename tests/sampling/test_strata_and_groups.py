import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmetrics as jm
from tests.helpers.catalogue import TASKS
from tests.helpers.resamples import drawn_counts

ROWS = 60
GROUPS = np.random.default_rng(0).integers(14, size=ROWS) * 10 - 30
STRATA = np.digitize(GROUPS, [-25, 20])  # The first stratum holds one group.
MASK = (np.arange(ROWS) % 6 > 0) & (GROUPS != 50)


def assert_multinomial(counts):
    units = counts.shape[1]
    assert (counts.sum(axis=1) == units).all()
    np.testing.assert_allclose(counts.mean(axis=0), 1, atol=0.07)
    np.testing.assert_allclose(np.cov(counts.T), np.eye(units) - 1 / units, atol=0.12)


@pytest.mark.parametrize(("strata", "groups"), [(STRATA, None), (None, GROUPS), (STRATA, GROUPS)])
def test_units_are_multinomial_within_strata(strata, groups):
    drawn = drawn_counts(0, ROWS, 4000, strata=strata, groups=groups, mask=MASK)
    assert not drawn[:, ~MASK].any()
    drawn = drawn[:, MASK]
    units = np.arange(ROWS) if groups is None else groups
    _, first, unit = np.unique(units[MASK], return_index=True, return_inverse=True)
    np.testing.assert_array_equal(drawn, drawn[:, first][:, unit])
    stratum = np.zeros(len(first)) if strata is None else strata[MASK][first]
    for one in np.unique(stratum):
        assert_multinomial(drawn[:, first[stratum == one]])


@pytest.mark.slow
def test_sorted_weighted_rows_get_their_own_group_s_counts_also_under_jit():
    task = TASKS["binary"].core().where(lambda case: case.metric in (jm.auroc, jm.log_loss))
    data = task.data(ROWS)
    rows = {"strata": STRATA, "groups": GROUPS, "mask": MASK, "sample_weight": np.arange(ROWS) % 3}

    def call(rows):
        return jm.bootstrap(0, task.functions(), *data, n_resamples=5, **rows)

    weights = drawn_counts(0, ROWS, 5, strata=STRATA, groups=GROUPS, mask=MASK)
    weights = weights * rows["sample_weight"]
    for result in (call(rows), jax.jit(call)(rows)):
        for i in range(5):
            replicate = {name: found.replicates[i] for name, found in result.items()}
            task.check(replicate, task.expected(*data, sample_weight=weights[i]))


def test_drawn_rows_stay_in_their_stratum():
    def drawn(rows):
        return rows

    result = jm.bootstrap(0, [drawn], np.arange(ROWS), strata=STRATA, n_resamples=50)
    rows = np.asarray(result["drawn"].replicates, int)
    assert (STRATA[rows] == STRATA).all()
    np.testing.assert_array_equal(
        [np.bincount(x, minlength=ROWS) for x in rows], drawn_counts(0, ROWS, 50, strata=STRATA)
    )


@pytest.mark.parametrize(
    "spell",
    [
        lambda ids: [f"patient {i}" for i in ids],
        lambda ids: pd.Series(ids.astype(str), dtype="category"),
        lambda ids: ids / 7,
        lambda ids: ids * 2**40,
        lambda ids: [2**63 + i if i % 2 else -i for i in ids.tolist()],
        lambda ids: [(i, "a") if i % 2 else i for i in ids.tolist()],
        lambda ids: np.datetime64("2020-01-01") + ids.astype("timedelta64[D]"),
        lambda ids: [datetime.date(2000 + i, 1, 1) for i in ids],
        lambda ids: pd.Series([(i % 20, i // 20) for i in ids]),
        jnp.asarray,
    ],
)
def test_ids_may_be_spelt_in_any_way(spell):
    np.testing.assert_array_equal(
        drawn_counts(0, ROWS, 9, groups=spell(GROUPS)), drawn_counts(0, ROWS, 9, groups=GROUPS)
    )


def test_bca_sums_influence_over_a_group():
    x = np.random.default_rng(0).exponential(size=(20, 3)) ** 2
    grouped = jm.bootstrap(0, jm.mean, x.ravel(), groups=np.arange(60) // 3)
    of_means = jm.bootstrap(0, jm.mean, x.mean(axis=1))
    np.testing.assert_allclose([grouped.low, grouped.high], [of_means.low, of_means.high], 1e-4)


def test_bca_within_strata_is_scipy_s_for_several_samples():
    rng = np.random.default_rng(0)
    samples = rng.exponential(size=15) ** 2, rng.exponential(size=30) - 50
    ours = jm.bootstrap(
        0, jm.mean, np.concatenate(samples), strata=np.arange(45) < 15, method="bca"
    )

    def mean(a, b, axis):
        return (a.mean(axis) + 2 * b.mean(axis)) / 3

    earlier = stats.bootstrap(samples, mean, n_resamples=9, method="percentile")
    earlier.bootstrap_distribution = np.asarray(ours.replicates, float)
    theirs = stats.bootstrap(samples, mean, n_resamples=0, bootstrap_result=earlier)
    np.testing.assert_allclose([ours.low, ours.high], theirs.confidence_interval, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2, 1], "strata": [0, 0, 1]}, "Rows 0 and 2 share an id in groups"),
        ({"groups": [1.0, np.nan, 2.0]}, "groups has a missing value.*row 1"),
        ({"groups": ["a", "b", None]}, "groups has a missing value.*row 2"),
        ({"groups": ["a", "b", np.nan]}, "groups has a missing value"),
        ({"strata": pd.array([1, None, 2], "Int64")}, "strata has a missing value"),
        ({"strata": pd.array(["a", None, "b"], "string")}, "strata has a missing value"),
        ({"strata": np.array(["2020", "NaT", "2021"], "M8[Y]")}, "strata has a missing value"),
        ({"strata": np.ma.array([1, 2, 3], mask=[0, 1, 0])}, "strata has a missing value"),
        ({"groups": [1, 2]}, "groups has 2 rows"),
        ({"strata": np.zeros((3, 2))}, "one value per row"),
    ],
)
def test_bad_ids_on_the_host_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jm.bootstrap(0, jm.mean, [1.0, 2.0, 4.0], **options)


def test_bad_ids_on_the_device_give_nan_unless_masked():
    @jax.jit
    def low(groups, strata, mask):
        rows = {"groups": jnp.array(groups), "strata": jnp.array(strata), "mask": jnp.array(mask)}
        return jm.bootstrap(0, jm.mean, [1.0, 2.0, 4.0], n_resamples=9, method="basic", **rows).low

    for groups in ([1.0, 2.0, 1.0], [1.0, 2.0, np.nan]):
        assert np.isnan(low(groups, [0, 0, 1], [True, True, True]))
        assert np.isfinite(low(groups, [0, 0, 1], [True, True, False]))
