"""The default interval gives the known answers, and its options and p-values agree with it."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import jaxmetrics as jm
from jaxmetrics._src.results.distributions import student_quantile

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(60, 4))
ROWS = np.arange(60)


def ends(interval):
    return np.array([interval.low, interval.high])


def first(count):
    """A mask, with which all the sizes share one program."""
    return count > ROWS


@pytest.mark.parametrize("df", [1, 1.5, 2, 2.5, 4, 9, 100, 1e7])
def test_students_quantile_is_scipys(df):
    z = np.linspace(0.1, 8, 80, dtype=np.float32)
    expected = stats.t.isf(stats.norm.sf(z.astype(float)), df)
    found = student_quantile(z, np.full_like(z, df))
    np.testing.assert_allclose(found, expected, rtol=0.04 if df == 1.5 else 2e-3)


@pytest.mark.parametrize("count", [2, 3, 5, 10])
def test_the_mean_of_a_few_values_has_students_interval(count):
    x = np.resize(stats.norm.ppf((np.arange(count) + 0.5) / count), 60)
    found = jm.bootstrap(0, jm.mean, x, mask=first(count))
    expected = stats.ttest_1samp(x[:count], 0).confidence_interval()
    np.testing.assert_allclose(ends(found), expected, rtol=0.03)
    assert found.n_units == count and f"{count} rows" in str(found)


def test_one_unit_has_no_interval_and_a_constant_has_a_point():
    assert np.isnan(ends(jm.bootstrap(0, jm.mean, NORMAL[:, 0], mask=first(1)))).all()
    constant = jm.bootstrap(0, jm.mean, np.full(60, 2.5), mask=first(9))
    assert constant.degenerate and constant.low == constant.high == 2.5


@pytest.mark.parametrize(("hits", "count"), [(0, 60), (8, 8), (7, 8), (1, 30), (15, 30)])
def test_a_proportion_lies_between_wilsons_two_intervals(hits, count):
    found = ends(jm.bootstrap(0, jm.mean, first(hits), mask=first(count)))
    inner, outer = (
        stats.binomtest(hits, count).proportion_ci(method=m) for m in ("wilson", "wilsoncc")
    )
    assert outer.low - 1e-6 <= found[0] <= inner.low + 1e-6
    assert inner.high - 1e-6 <= found[1] <= outer.high + 1e-6
    if hits in (0, count):
        np.testing.assert_allclose(found, inner, atol=1e-6)


def test_a_rare_class_with_no_mistake_widens_what_is_built_on_it():
    truth = np.arange(400) < 8
    decided = truth | (np.arange(400) % 10 == 0)
    youden = jm.derive("youden", lambda r, s: r + s - 1, jm.recall, jm.specificity, bounds=(-1, 1))
    metrics = [jm.recall, jm.balanced_accuracy, youden]
    acc = jm.Accumulator.create(metrics, truth, decided, n_resamples=999, key=0)
    lost = 1 - stats.binomtest(8, 8).proportion_ci(method="wilson").low
    for found in (jm.bootstrap(0, metrics, truth, decided), acc.update(truth, decided).intervals()):
        reach = [float(x.estimate - x.low) for x in found.values()]
        assert reach == pytest.approx([lost, lost / 2, lost], rel=0.06)
        assert found["recall"].n_units == 400


def test_an_empty_resample_is_undefined_unless_a_value_was_chosen():
    truth = first(3)
    metrics = {"plain": jm.recall, "bound": functools.partial(jm.recall, zero_division=0.0)}
    found = jm.bootstrap(0, metrics, truth, truth, method="percentile")
    assert found["plain"].n_undefined / 9999 == pytest.approx(0.95**60, abs=0.01)
    assert (found["plain"].low, found["bound"].low, found["bound"].n_undefined) == (1, 0, 0)


def test_it_is_bca_on_a_large_sample():
    x = np.random.default_rng(1).exponential(size=1000)
    default, bca = (ends(jm.bootstrap(0, jm.mean, x, method=m)) for m in ("auto", "bca"))
    np.testing.assert_allclose(default, bca, atol=0.005 * (bca[1] - bca[0]))


def test_groups_are_the_units_however_many_rows_they_have():
    x = np.repeat([1.0, 3.0], 30) + NORMAL[:, 0] / 10
    found = jm.bootstrap(0, jm.mean, x, groups=ROWS // 30)
    expected = stats.ttest_1samp(x.reshape(2, 30).mean(axis=1), 0).confidence_interval()
    np.testing.assert_allclose(ends(found), expected, rtol=0.02)
    assert "2 groups" in str(found)


def test_small_strata_get_welchs_interval():
    x = np.tile([-1.0, 0, 1], 4) + np.repeat([0, 10, 20, 30], 3)
    found = jm.bootstrap(0, jm.mean, x, strata=np.arange(12) // 3)
    half = stats.t.ppf(0.975, 8) / np.sqrt(12)
    np.testing.assert_allclose(ends(found) - 15, [-half, half], rtol=0.05)


@pytest.mark.slow
def test_a_calibrated_model_may_have_no_calibration_error():
    interval = functools.partial(jm.bootstrap, 0, jm.calibration_error, n_resamples=199)
    rng, at_zero, held = np.random.default_rng(2), 0, 0
    for chance in rng.random((200, 1000)):
        truth = rng.random(1000) < chance
        calibrated = interval(truth, chance)
        assert calibrated.low < calibrated.estimate <= calibrated.high < calibrated.estimate + 0.03
        at_zero += calibrated.low == 0
        not_so = interval(truth, chance**2)
        assert not_so.low > 0.08
        held += not_so.low < 1 / 6 < not_so.high
    assert min(at_zero, held) >= 185


def test_a_bias_beyond_all_the_replicates_is_taken_off():
    # The plug-in variance of many columns falls short by a row's worth, and again in a resample.
    x = np.random.default_rng(3).normal(size=(40, 5000))
    variance = jm.derive(
        "variance", lambda m, s: jnp.mean(s - m**2), jm.on(jm.mean, "x"), jm.on(jm.mean, "xx")
    )
    found = jm.bootstrap(0, variance, {"x": x, "xx": x**2}, n_resamples=199)
    assert found.replicates.max() < found.estimate
    assert found.low <= found.estimate < 0.98 and 1 < found.high < 1.03


def test_blocks_are_runs_of_unmasked_rows_round_a_circle():
    def counts(x, sample_weight):
        return sample_weight

    mask = ROWS % 6 > 0
    drawn = np.asarray(jm.bootstrap(0, counts, ROWS, mask=mask, block_size=30).replicates)
    assert not drawn[:, ~mask].any() and (drawn.sum(axis=1) == 50).all()
    np.testing.assert_allclose(drawn[:, mask].mean(axis=0), 1, atol=0.03)
    steps = abs(drawn[:, mask] - np.roll(drawn[:, mask], 1, axis=1)).sum(axis=1)
    assert steps.max() == 4  # Two runs begin, and two end.


def test_blocks_recover_the_error_of_a_series():
    x = signal.lfilter([1], [1, -0.8], np.random.default_rng(4).normal(size=4000))
    found = jm.bootstrap(0, jm.mean, x, block_size=30, n_resamples=999)
    assert found.high - found.low == pytest.approx(2 * 1.96 * 5 / np.sqrt(4000), rel=0.12)
    assert (found.n_units, found.unit) == (134, "blocks")
    with pytest.raises(ValueError, match="block_size"):
        jm.bootstrap(0, jm.mean, x, block_size=30, groups=np.arange(4000))


@pytest.mark.parametrize("method", ["expanded", "bca", "percentile", "basic"])
def test_one_side_is_an_end_of_the_interval_that_misses_twice_as_often(method):
    interval = functools.partial(jm.bootstrap, 0, jm.mean, NORMAL[:, 0] ** 2, method=method)
    both, less, greater = (
        interval(confidence_level=0.9),
        *(interval(alternative=x) for x in ("less", "greater")),
    )
    np.testing.assert_allclose([greater.low, less.high], ends(both), rtol=1e-5)
    assert (less.low, greater.high) == (-np.inf, np.inf)


def test_a_band_costs_nothing_for_copies_and_sidaks_price_for_independent_entries():
    x = np.random.default_rng(5).normal(size=(1000, 10))
    for columns, z in [(x, stats.norm.isf((1 - 0.95**0.1) / 2)), (x[:, [0] * 10], 1.96)]:
        band, alone = (jm.bootstrap(0, jm.mean, columns, simultaneous=s) for s in (True, False))
        ratio = np.mean((band.high - band.low) / (alone.high - alone.low))
        assert ratio == pytest.approx(z / 1.96, rel=0.02)


SCORES = dict(zip("abcd", (NORMAL + np.array([0, 0.3, 0.6, 3])).T, strict=True))


@pytest.mark.parametrize("count", [5, 60])
@pytest.mark.parametrize(
    "options", [{}, {"alternative": "greater"}, {"simultaneous": True}], ids=str
)
def test_a_p_value_is_the_level_at_which_the_interval_reaches_zero(count, options):
    def gains(**more):
        board = jm.compare(0, jm.mean, None, SCORES, mask=first(count), **options, **more)
        return [x["mean"] for x in board.differences.values()]

    tested = [(i, float(x.p_value)) for i, x in enumerate(gains()) if 1e-4 < x.p_value < 0.45]
    assert tested
    for i, p in tested:
        for factor in (0.99, 1.01):
            gain = gains(confidence_level=1 - factor * p)[i]
            assert (gain.low > 0 or gain.high < 0) == (factor > 1)


def test_five_folds_get_the_paired_t_test():
    a, b = np.zeros(60), np.resize([0.5, 1.0, 1.5, 2.0, 2.5], 60)
    board = jm.compare(0, jm.mean, None, SCORES | {"a": a, "b": b}, mask=first(5))
    expected = stats.ttest_rel(b[:5], a[:5]).pvalue
    assert board.differences["b", "a"]["mean"].p_value == pytest.approx(expected, rel=0.05)


def test_a_table_of_scores_is_ranked():
    loss = jm.derive("loss", lambda x: x, jm.mean, higher_is_better=False)
    table = pd.DataFrame(
        {"a": NORMAL[:, 0], "b": NORMAL[:, 0] + 1e-3 + ROWS % 2 - 0.5, "c": NORMAL[:, 1] + 3}
    )
    board = jm.compare(0, [partial(jm.mean, higher_is_better=True), loss], None, table)
    found = {
        m: [tuple(x.to_dict().values())[:3] for x in own.values()] for m, own in board.ranks.items()
    }
    assert found == {
        "a": [(3, 2, 3), (1, 1, 2)],
        "b": [(2, 2, 3), (2, 1, 2)],
        "c": [(1, 1, 1), (3, 3, 3)],
    }
    assert "3 [2, 3]" in str(board.ranks)
    with pytest.raises(ValueError, match="all pairs"):
        jm.compare(0, jm.mean, None, SCORES, "a").ranks  # noqa: B018


@pytest.mark.plumbing
def test_traced_and_strict_calls_give_what_a_plain_one_does():
    truth, key = jnp.array(NORMAL[:, 0] > 0.5), jax.random.key(0)
    scores = jax.nn.sigmoid(jnp.array(NORMAL[:, 1:3] + NORMAL[:, :1], "f")).T
    models, groups = dict(zip("ab", scores, strict=True)), jnp.array(ROWS // 2)

    def board(models):
        metrics = [jm.recall, jm.log_loss]
        return jm.compare(
            key, metrics, truth, models, groups=groups, simultaneous=True, n_resamples=199
        )

    acc = jm.Accumulator.create(jm.recall, truth, models["a"], n_resamples=99, key=0)
    acc = acc.update(truth, models["a"])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        with jax.transfer_guard("disallow"):
            plain = board(models)
            others = acc.intervals(), jm.delong(truth, *models.values()), plain.ranks
        traced = jax.jit(board)(models)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((plain, others[1:])))
    assert np.isfinite(ends(others[0]["recall"])).all()
    for ours, theirs in zip(jax.tree.leaves(traced), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("option", [{"alternative": "both"}, {"simultaneous": "yes"}], ids=str)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        jm.bootstrap(0, jm.mean, ROWS, **option)
