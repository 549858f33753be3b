"""DeLong's test against its definition over all pairs of rows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmetrics as jm

FIELDS = ("estimate", "low", "high", "std_error", "p_value")


def by_definition(truth, first, second=None, level=0.95):
    def wins(scores):
        positives, negatives = scores[truth == 1, None], scores[None, truth == 0]
        return (positives > negatives) + (positives == negatives) / 2

    models = [wins(first)] if second is None else [wins(first), wins(second)]
    contrast = np.array([1, -1][: len(models)])
    covariance = sum(
        np.atleast_2d(np.cov([w.mean(axis) for w in models])) / models[0].shape[1 - axis]
        for axis in (0, 1)
    )
    estimate = contrast @ [w.mean() for w in models]
    std_error = np.sqrt(contrast @ covariance @ contrast)
    null, least = (0.5, 0) if second is None else (0, -1)
    ends = np.clip(stats.norm.interval(level, estimate, std_error), least, 1)
    return [estimate, *ends, std_error, 2 * stats.norm.sf(abs(estimate - null) / std_error)]


def fields(result):
    return np.array([getattr(result, name) for name in FIELDS])


def sample(seed, decimals=8, rows=60):
    rng = np.random.default_rng(seed)
    truth = (rng.random(rows) < 0.35).astype(int)
    first = truth + rng.normal(size=rows)
    return truth, first.round(decimals), (first + rng.normal(size=rows)).round(decimals)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("models", [1, 2])
@pytest.mark.parametrize("decimals", [8, 1, 0])
def test_it_matches_the_quadratic_definition(decimals, models, x64):
    for seed in range(5):
        data = sample(seed, decimals, rows=40 + 30 * seed)[: 1 + models]
        with jax.enable_x64(x64):
            found = fields(jm.delong(*data))
        rtol, atol = (1e-10, 0) if x64 else (1e-4, 1e-7)
        np.testing.assert_allclose(found, by_definition(*data), rtol=rtol, atol=atol)


def test_it_runs_under_jit_and_vmap_at_any_level():
    samples = [sample(seed, 1) for seed in range(3)]
    test = jax.jit(jax.vmap(lambda *data: jm.delong(*data, confidence_level=0.8)))
    found = fields(test(*map(np.stack, zip(*samples, strict=True)))).T
    np.testing.assert_allclose(found, [by_definition(*s, level=0.8) for s in samples], atol=1e-6)


def test_a_model_against_itself_has_no_difference():
    truth, scores, _ = sample(0, 1)
    np.testing.assert_array_equal(fields(jm.delong(truth, scores, scores)), [0, 0, 0, 0, 1])


@pytest.mark.parametrize("rows", [14, 82, 110, 194])
def test_no_variance_gives_a_point_that_is_marked(rows):
    truth = np.arange(rows) % 2
    exact = 2 / math.comb(rows, rows // 2)
    for scores, value, p in [(truth, 1, exact), (-truth, 0, exact), (0 * truth, 0.5, 1)]:
        result = jm.delong(truth, scores.astype(float))
        np.testing.assert_array_equal(fields(result)[:4], [value, value, value, 0])
        np.testing.assert_allclose(result.p_value, p, rtol=1e-5, atol=1e-37)
        assert "degenerate" in str(result)


def test_no_variance_is_not_taken_for_certainty():
    truth, scores = [0, 0, 1, 1], np.array([0.1, 0.2, 0.3, 0.4])
    for alternative in ("two-sided", "greater", "less"):
        exact = stats.mannwhitneyu(scores[2:], scores[:2], alternative=alternative).pvalue
        assert jm.delong(truth, scores, alternative=alternative).p_value == pytest.approx(exact)
    assert np.isnan(jm.delong(truth, scores, -scores).p_value)


def test_one_side_takes_half_the_p_value_and_the_end_of_a_narrower_interval():
    truth, *models = sample(0, 1)
    both = jm.delong(truth, *models, confidence_level=0.9)
    greater, less = (jm.delong(truth, *models, alternative=x) for x in ("greater", "less"))
    np.testing.assert_allclose([greater.low, less.high], [both.low, both.high], atol=1e-6)
    assert (less.low, greater.high) == (-1, 1)
    assert greater.p_value + less.p_value == pytest.approx(1)
    toward = greater if both.estimate > 0 else less
    assert toward.p_value == pytest.approx(float(both.p_value) / 2)


def test_too_few_of_a_class_is_undefined():
    scores = [0.1, 0.4, 0.3]
    assert np.isnan(fields(jm.delong([1, 1, 1], scores))).all()
    assert np.isnan(fields(jm.delong([], []))).all()
    np.testing.assert_array_equal(fields(jm.delong([0, 0, 1], scores)), [0.5, *[np.nan] * 4])


def test_scores_too_close_for_float32_stay_apart():
    truth, scores, _ = sample(1)
    found = fields(jm.delong(truth, 1 + 1e-10 * scores))
    np.testing.assert_array_equal(found, fields(jm.delong(truth, scores)))


def test_options_read_the_data_as_auroc_does():
    truth, first, second = sample(2)
    keep = np.arange(60) % 5 > 0
    logits = np.stack([first + second, second], axis=1)  # "ill" sorts first.
    found = jm.delong(
        np.where(truth, "ill", "well"),
        logits,
        np.where(keep, second, np.nan),
        mask=keep,
        from_logits=True,
        pos_label="ill",
    )
    expected = by_definition(truth[keep], first[keep], second[keep])
    np.testing.assert_allclose(fields(found), expected, atol=1e-6)


def test_a_bad_value_on_the_device_makes_every_field_nan():
    truth, first, second = sample(3)
    assert np.isnan(fields(jm.delong(truth, first, jnp.asarray(second).at[4].set(np.nan)))).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_pred_other": [0.1, np.nan, 0.2]}, "y_pred_other has a missing value"),
        ({"y_pred_other": [0.1, 0.2]}, "y_pred_other has 2 rows"),
        ({"y_pred": np.eye(3)}, "two classes"),
        ({"y_true": [0, 1, 2]}, "pos_label"),
        ({"confidence_level": 95}, "confidence_level"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        jm.delong(**{"y_true": [0, 1, 1], "y_pred": [0.1, 0.2, 0.3], **change})
