"""An interval is as wide as the units that its value rests on, however many others there are."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmetrics as jm

RNG = np.random.default_rng(0)
ROWS = 200
TRUTH = (RNG.random(ROWS) < 0.4).astype(int)
GUESS = np.where(RNG.random(ROWS) < 0.8, TRUTH, 1 - TRUTH)
ERRORS = RNG.normal(size=ROWS)


def ends(interval):
    return np.array([interval.low, interval.high])


def disagreement(wins, losses, rows=ROWS):
    """Two models' answers. Of the rows on which they agree, both are wrong on a fifth."""
    place = np.arange(rows)
    agreed = place < 0.8 * rows
    disputed = place < wins + losses
    right = {"new": place < wins, "old": place >= wins}
    return {name: np.where(disputed, x, agreed) for name, x in right.items()}


def p_of_accuracy(wins, losses):
    right = disagreement(wins, losses)
    models = {name: np.where(x, TRUTH, 1 - TRUTH) for name, x in right.items()}
    found = jm.compare(0, jm.accuracy, TRUTH, models, n_resamples=1999)
    return float(found.differences["new", "old"]["accuracy"].p_value)


def mid_p(wins, losses):
    least, disputed = min(wins, losses), stats.binom(wins + losses, 0.5)
    return 2 * disputed.cdf(least) - disputed.pmf(least)


@pytest.mark.parametrize(("wins", "losses"), [(3, 0), (0, 4), (6, 1), (8, 0), (12, 4)])
def test_a_few_disagreements_get_about_mcnemar_s_mid_p(wins, losses):
    assert p_of_accuracy(wins, losses) == pytest.approx(mid_p(wins, losses), rel=0.35, abs=0.015)


@pytest.mark.slow
def test_equal_models_are_seldom_told_apart():
    """The chance is summed over all outcomes. Those with too many to try count as findings."""
    outcomes = [(wins, losses) for wins in range(17) for losses in range(min(wins, 17 - wins))]
    kept = np.array([(0, 0), *(x for x in outcomes if p_of_accuracy(*x) >= 0.05)])[1:]
    for expected in 1, 2, 3, 4:  # The disagreements in each direction.
        chance = stats.poisson(expected).pmf
        ties = np.sum(chance(np.arange(40)) ** 2)
        assert 1 - ties - 2 * chance(kept).prod(axis=1).sum() <= 0.055


@pytest.mark.parametrize("dtype", [int, float, np.float32, np.uint8])
def test_scores_of_0_and_1_get_what_booleans_get(dtype):
    passed = np.arange(20) > 0
    expected, found = (jm.bootstrap(0, jm.mean, x) for x in (passed, passed.astype(dtype)))
    np.testing.assert_array_equal(ends(found), ends(expected))
    assert 0.7 < found.low < 0.8 < 0.98 < found.high <= 1


@pytest.mark.slow
def test_a_small_subgroup_that_always_passes_is_no_finding():
    passed, small = (np.arange(ROWS) < 180).astype(float), np.arange(ROWS) < 8
    found = jm.subgroups(0, jm.mean, passed, by=small)
    assert found.scores[True]["mean"].low < 0.7
    assert found.differences[True, False]["mean"].p_value > 0.2


def test_a_constant_difference_has_only_the_sign_test_for_it():
    def gap(rows):
        models = {"a": np.zeros(rows), "b": np.full(rows, 2.0)}
        return jm.compare(0, jm.mean, None, models).differences["b", "a"]["mean"]

    assert (gap(3).estimate, gap(3).p_value) == (2, 0.25)
    assert np.isnan(ends(gap(3))).all()
    assert gap(10).p_value == pytest.approx(2 / 2**10)
    assert gap(10).low > 0


def test_equal_finished_scores_have_only_the_sign_test_too():
    table = {"net": list("aaabbb"), "seed": [0, 1, 2] * 2, "x": [0.0, 0, 0, 2, 2, 2]}
    gap = jm.benchmark(0, jm.mean, table, "x", model="net", run="seed").differences["b", "a"]
    assert not gap["mean"].p_value < 0.25
    assert not gap["mean"].low > 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "percentile"])
def test_strata_of_one_row_leave_nothing_to_resample(method):
    models = {"a": ERRORS, "b": 1 + 2 * ERRORS}
    options = {"strata": np.arange(ROWS), "method": method, "n_resamples": 99}
    found = jm.compare(0, jm.mean, None, models, **options)
    gap = found.differences["b", "a"]["mean"]
    assert gap.estimate == pytest.approx(1 + ERRORS.mean())
    assert np.isnan([*ends(found.scores["a"]["mean"]), *ends(gap), gap.p_value]).all()


POSITIVE = np.arange(350) < 50
FOUND = np.arange(350) < 40
OWN_GROUPS = np.minimum(np.arange(350), 50)  # All the negatives are one group.


def test_a_large_group_of_negatives_does_not_widen_recall():
    for mask in np.ones(350, bool), POSITIVE:
        found = jm.bootstrap(0, jm.recall, POSITIVE, FOUND, groups=OWN_GROUPS, mask=mask)
        np.testing.assert_allclose(ends(found), [0.66, 0.89], atol=0.015)


@pytest.mark.slow
def test_nor_does_it_in_an_accumulator():
    acc = jm.Accumulator.create(jm.recall, POSITIVE, FOUND, n_resamples=1999, key=0, grouped=True)
    found = acc.update(POSITIVE, FOUND, groups=OWN_GROUPS).intervals()["recall"]
    np.testing.assert_allclose(ends(found), [0.66, 0.89], atol=0.03)


def heavy(row):
    return np.where(np.arange(ROWS) == row, 1000.0, 1.0)


TRUE_NEGATIVE = np.argmax(TRUTH + GUESS == 0)


def test_a_heavy_true_negative_does_not_widen_f1():
    weighted, plain = (
        jm.bootstrap(0, jm.f1, TRUTH, GUESS, sample_weight=x)
        for x in (heavy(TRUE_NEGATIVE), np.ones(ROWS))
    )
    np.testing.assert_allclose(ends(weighted), ends(plain), atol=0.005)


@pytest.mark.slow
def test_nor_does_it_widen_an_accumulator_s_f1():
    acc = jm.Accumulator.create(jm.f1, TRUTH, GUESS, n_resamples=1999, key=0)
    weighted, plain = (
        acc.update(TRUTH, GUESS, sample_weight=x).intervals()["f1"]
        for x in (heavy(TRUE_NEGATIVE), np.ones(ROWS))
    )
    np.testing.assert_allclose(ends(weighted), ends(plain), atol=0.01)


@pytest.mark.parametrize("row", [0, np.argmin(abs(ERRORS)), np.argmax(abs(ERRORS))])
def test_one_heavy_row_widens_a_loss_within_reason(row):
    found = jm.bootstrap(0, jm.mse, ERRORS, 0 * ERRORS, sample_weight=heavy(row))
    percentile = np.quantile(jax.device_get(found.replicates), [0.025, 0.975])
    assert np.ptp(percentile) / 2 < np.ptp(ends(found)) < 10 * np.ptp(percentile)
