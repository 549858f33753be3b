"""Results by subgroup, and their differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import jaxmetrics as jm
from tests.helpers.resamples import compilations, counts

rng = np.random.default_rng(0)
ROWS = 600
Y = rng.random(ROWS) < 0.4
P = rng.normal(Y).round(1)
SITE = rng.choice(list("dabc"), ROWS, p=[0.04, 0.85, 0.06, 0.05])


@pytest.mark.parametrize("groups", [None, np.arange(ROWS) // 3], ids=["rows", "groups"])
def test_each_replicate_is_the_metric_on_the_subgroup_s_part_of_one_resample(groups):
    options = {"groups": groups, "mask": np.arange(ROWS) % 9 > 0, "n_resamples": 3}
    found = jm.subgroups(0, [jm.auroc], Y, P, by=SITE, method="basic", **options)
    assert list(found.scores) == list("abcd")
    drawn = np.asarray(jm.bootstrap(0, counts, Y, **options).replicates)
    for site, scores in found.scores.items():
        own = [w * (site == SITE) for w in (options["mask"], *drawn)]
        expected = [sk.roc_auc_score(Y, P, sample_weight=w) for w in own]
        auroc = scores["auroc"]
        np.testing.assert_allclose([auroc.estimate, *auroc.replicates], expected, 1e-5)


@pytest.mark.slow
def test_a_subgroup_s_interval_is_that_of_its_rows_alone():
    y, by = np.tile(Y, 10), np.arange(10 * ROWS) % 3 == 0
    decided = np.where(by & (rng.random(len(y)) < 0.3), ~y, np.tile(P, 10) > 0.5)
    found = jm.subgroups(0, [jm.mcc], y, decided, by=by, baseline=False)
    alone = [jm.bootstrap(1, jm.mcc, y[by == x], decided[by == x]) for x in (False, True)]
    for own, expected in zip(found.scores.values(), alone, strict=True):
        assert own["mcc"].n_units == expected.n_units
        for field in ("estimate", "low", "high"):
            np.testing.assert_allclose(
                getattr(own["mcc"], field), getattr(expected, field), atol=3e-3
            )
    spread = np.hypot(*(x.std_error for x in alone))
    np.testing.assert_allclose(found.differences[True, False]["mcc"].std_error, spread, 0.04)


@pytest.mark.plumbing
def test_one_class_or_one_row_is_marked_and_the_rest_stands():
    by = np.where(np.arange(ROWS) == 0, "lone", np.where(Y & (SITE == "d"), "ill", "rest"))
    table = pd.DataFrame({"y": Y, "p": P, "by": pd.Categorical(by, ["rest", "lone", "ill"])})
    metrics = [jm.on(jm.auroc, "y", "p"), jm.on(jm.mean, "p")]
    found = jm.subgroups(0, metrics, table, by="by", n_resamples=200)
    assert list(found.scores) == ["rest", "lone", "ill"]
    assert np.isnan([found.scores["ill"]["auroc"].estimate, found.scores["lone"]["mean"].low]).all()
    assert np.isnan(found.differences["lone", "rest"]["mean"].p_value)
    assert np.isfinite(found.scores["rest"]["auroc"].low)
    assert np.isfinite(found.differences["ill", "rest"]["mean"].p_adjusted)
    assert "undefined" in next(line for line in str(found).splitlines() if line.startswith("ill"))


def test_a_list_of_entries_is_crossed():
    sex = pd.Categorical(np.where(Y, "m", "f"), ["m", "f"])
    table = pd.DataFrame({"p": P, "sex": sex, "site": SITE})
    table["kept"] = (SITE != "c") & ~(Y & (SITE == "a"))
    table.loc[SITE == "c", "site"] = None
    options = {"by": ["sex", "site"], "mask": "kept", "baseline": ("f", "b"), "n_resamples": 200}
    found = jm.subgroups(0, [jm.on(jm.mean, "p")], table, **options)
    assert list(found.scores) == [("m", "b"), ("m", "d"), ("f", "a"), ("f", "b"), ("f", "d")]
    expected = table[table.kept].groupby(["sex", "site"], observed=True).p.mean()
    estimates = [scores["mean"].estimate for scores in found.scores.values()]
    np.testing.assert_allclose(estimates, expected, atol=1e-6)
    gap = found.differences[("m", "d"), ("f", "b")]["mean"]
    np.testing.assert_allclose(gap.estimate, expected["m", "d"] - expected["f", "b"], 1e-5)


def test_a_python_function_is_given_the_subgroup_s_drawn_rows():
    metrics = {"ours": jm.mean, "theirs": jm.python_metric(np.mean)}
    found = jm.subgroups(0, metrics, P, by=SITE, block_size=5, n_resamples=4)
    for scores in found.scores.values():
        np.testing.assert_allclose(*(x.replicates for x in scores.values()), atol=1e-6)


@pytest.mark.plumbing
def test_the_programs_do_not_grow_with_the_values():
    def programs(values):
        with compilations() as seen:
            jm.subgroups(0, jm.mean, P, by=np.arange(ROWS) % values, baseline=0, n_resamples=9)
        return len(seen)

    assert programs(20) <= programs(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.subgroups(0, jm.mean, [1, 2], by=["a", None]), "by has a missing value.*row 1"),
        (lambda: jm.subgroups(0, jm.mean, [1, 2], by=[1.0, np.nan]), "by has a missing value"),
        (lambda: jm.subgroups(0, jm.mean, [1, 2], by=["a"]), "but by has 1"),
        (lambda: jm.subgroups(0, jm.mean, P, by=SITE, baseline="e"), "one of the values of by"),
        (lambda: jm.subgroups(0, jnp.median, P, by=SITE), "no sample_weight parameter"),
        (lambda: jax.jit(lambda by: jm.subgroups(0, jm.mean, P, by=by))(Y), "on the host"),
        (lambda: jm.subgroups(0, jm.mean, np.arange(9000), by=np.arange(9000)), "Pass a baseline"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_subgroup_with_no_positive_row_has_no_recall():
    truth, site = np.array([0, 0, 0, 1, 1, 0]), list("aaabbb")
    gaps = jm.subgroups(0, [jm.recall], truth, truth, by=site, n_resamples=99)
    assert np.isnan(gaps.scores["a"]["recall"].estimate)
    assert np.isnan(gaps.differences["b", "a"]["recall"].estimate)
    assert gaps.scores["b"]["recall"].estimate == 1
