"""What the catalogue's small data cannot show of curves, ranked lists and Kendall's tau."""

from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn import calibration
from sklearn import metrics as sk

import jaxmetrics as jm
from jaxmetrics._src.core import backends
from tests.helpers import oracles
from tests.helpers.catalogue import TASKS
from tests.helpers.together import together

OF_LISTS = jm.ndcg, jm.mrr, jm.precision_at_k, jm.recall_at_k, jm.average_precision_at_k


def cut_at(k):
    return {f.__name__: partial(f, k=k) for f in OF_LISTS}


def assert_match_trec_eval(found, relevance, scores, k, present=None):
    assert len(found) == len(OF_LISTS)
    for name, value in found.items():
        expected = getattr(oracles, name)(relevance, scores, None, k=k, present=present)
        assert value == pytest.approx(expected, 1e-5), name


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("weight", [1.0, 0.1])
def test_a_share_reaches_the_target_that_it_equals(dtype, weight):
    truth, scores, targets = np.arange(200) % 2, np.arange(200.0), np.arange(101) / 100
    found = jm.recall_at_specificity(
        truth, scores, specificity=targets.astype(dtype), sample_weight=np.full(200, weight)
    )
    np.testing.assert_allclose(found, np.minimum(1.01 - targets, 1), 1e-5)


@pytest.mark.parametrize("k", [4, 30])
def test_padded_lists_match_trec_eval(k):
    rng = np.random.default_rng(0)
    relevance = rng.integers(0, 4, (50, 24)) * (rng.random((50, 24)) < 0.4)
    # Scores that tie, that only float64 tells apart, and whose low bits look like a NaN.
    close = 1 + np.array([0, 1, 2, 2**31, 2**32 - 1, 2**32 - 2]) * 2.0**-52
    scores = rng.choice([*close, *-close, 0.0, -0.0, -np.inf], relevance.shape)
    present = rng.random(relevance.shape) < rng.random((50, 1))
    present[:, 5] = True
    spoiled = np.where(present, relevance, -1), np.where(present, scores, np.nan)
    found = together(cut_at(k), *spoiled, mask=present)
    assert_match_trec_eval(found, relevance, scores, k, present)


def incomplete_run():
    """Queries that retrieve from none to all of their candidates, with scores exact in 8 bits."""
    rng = np.random.default_rng(0)
    relevance = rng.integers(0, 4, (30, 12))
    retrieved = rng.random(relevance.shape) < np.linspace(0, 1, 30)[:, None]
    scores = np.where(retrieved, rng.integers(-4, 4, relevance.shape), -np.inf)
    scores[-1, 0] = np.inf
    return relevance, scores, rng.random(relevance.shape) < 0.8


@pytest.mark.parametrize(
    ("hold", "dtype"),
    [
        (np.asarray, np.longdouble),
        *(
            (hold, dtype)
            for hold in (np.asarray, jnp.asarray)
            for dtype in (np.float64, np.float32, np.float16, jnp.bfloat16, jnp.float8_e5m2)
        ),
    ],
)
def test_what_was_not_retrieved_is_relevant_but_never_found(hold, dtype):
    relevance, scores, _ = incomplete_run()
    with jax.enable_x64(hold is jnp.asarray and dtype is np.float64):
        found = together(cut_at(5), relevance, hold(scores.astype(dtype)))
    assert_match_trec_eval(jax.device_get(found), relevance, scores, 5)


@pytest.mark.parametrize(("hold", "k"), [(np.asarray, 5), (jnp.asarray, 20)])
def test_an_accumulator_never_finds_what_was_not_retrieved(hold, k):
    relevance, scores, present = incomplete_run()
    acc = jm.Accumulator.create(cut_at(k), relevance, scores, cell_masks=True)
    for rows in np.split(np.arange(30), 2):
        acc = acc.update(hold(relevance[rows]), hold(scores[rows]), mask=hold(present[rows]))
    assert_match_trec_eval(acc.compute(), relevance, scores, k, present)


@pytest.mark.parametrize(
    ("lowest", "recall"),
    [
        (np.float64(-np.inf), 0),
        (np.finfo(np.float64).min, 1),
        (np.finfo(np.float32).min, 1),
        (np.array(-6, jnp.float4_e2m1fn), 1),
        (np.int32(-(2**31)), 1),
        (np.uint8(0), 1),
        (np.uint64(0), 1),
    ],
)
def test_every_score_but_minus_infinity_is_retrieved(lowest, recall):
    assert jm.recall_at_k([[1, 1]], np.full((1, 2), lowest), k=10) == recall


def test_the_head_of_a_list_is_found_without_sorting_it():
    lists = np.zeros((8, 999), np.float32)
    program = jax.jit(partial(jm.ndcg, k=10)).lower(lists, lists).compile().as_text()
    sorts = [line for line in program.splitlines() if " sort(" in line]
    assert sorts and not any("999]" in line for line in sorts)


@pytest.mark.parametrize("platform", [backends.CPU, backends.ACCELERATOR])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_long_lists_keep_every_bit_and_tie_on_each_platform(platform, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    relevance = rng.choice(4, (40, 1024), p=[0.4, 0.2, 0.2, 0.2])
    # Neighbouring floats, and those on either side of a carry between the halves of a word.
    steps = np.array([0, 1, 2, 2**16 - 1, 2**16, 2**16 + 1]) * np.finfo(dtype).eps
    tiny = np.finfo(dtype).smallest_subnormal
    levels = np.array([-np.inf, *(-1 - steps), -tiny, 0, tiny, *(1 + steps), np.inf], dtype)
    # Each query has about four candidates at each of its best levels, so the cut splits a tie.
    depth = rng.integers(256, size=relevance.shape)
    scores = np.sort(levels)[np.maximum(rng.integers(len(levels), size=(40, 1)) - depth, 0)]
    present = rng.random(relevance.shape) < 0.9
    top_k = jax.lax.top_k

    def as_on_a_gpu(x, k):
        return top_k(jnp.where(jnp.isnan(x), 0, x), k)

    if platform == backends.ACCELERATOR:  # Its kernel does not order NaNs by their bits.
        monkeypatch.setattr(jax.lax, "top_k", as_on_a_gpu)
    with backends.platform(platform), jax.enable_x64(dtype is np.float64):
        found = jax.jit(partial(together, cut_at(10)))(relevance, scores, mask=present)
    assert_match_trec_eval(jax.device_get(found), relevance, scores, 10, present)


def test_each_problem_uses_its_own_samples():
    passed, mask = np.array([[1, 0, 0, 1], [0, 1, 0, 0]]), np.array([[1, 1, 1, 0], [1, 1, 1, 1]])
    assert jm.pass_at_k(passed, k=2, mask=mask) == pytest.approx((2 / 3 + 1 / 2) / 2)
    assert np.isnan(jm.pass_at_k(passed, k=4, mask=mask))


@pytest.mark.parametrize("digits", [1, 9])
def test_kendall_through_several_levels(digits):
    x, noise = np.random.default_rng(0).normal(size=(2, 3000))
    x, y = np.round([x, x + noise], digits)
    assert jm.kendall(x, y) == pytest.approx(stats.kendalltau(x, y).statistic, abs=2e-6)


def test_kendall_survives_one_overwhelming_weight():
    x, y, weights = np.array([[0, 0, 1, 2], [0, 1, 0, 2], [1e12, 1, 1, 1]])
    assert jm.kendall(x, y, sample_weight=weights) == pytest.approx(0.5)


def test_options_of_scikit_learn():
    truth, scores = TASKS["multiclass"].data()
    options = {"multi_class": "ovo", "average": "weighted"}
    expected = sk.roc_auc_score(truth, scores, **options)
    assert jm.auroc(truth, scores, **options) == pytest.approx(expected, 1e-5)
    truth, scores = TASKS["binary"].data()
    expected = calibration.calibration_curve(truth, scores, n_bins=4, strategy="uniform")
    np.testing.assert_allclose(jm.calibration_curve(truth, scores, n_bins=4), expected, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.recall_at_specificity([0, 1], [0, 1], specificity=90), "For 90%"),
        (lambda: jm.precision_at_recall([0, 1], [0, 1], recall=[]), "from 0 to 1"),
        (lambda: jax.jit(lambda x: jm.specificity_at_recall([0], [0], recall=x))(0.5), "static"),
        (lambda: jm.enrichment_factor([0, 1], [0, 1], fraction=0), "above 0"),
        (lambda: jm.auroc([0, 1], [0, 1], max_fpr=5), "at most 1"),
        (lambda: jm.auroc([0], [[1.0, 0, 0]], multi_class="ovo", average=None), "'weighted'"),
        (lambda: jm.ndcg([0, 1], [0.2, 0.4]), r"must be \(queries, candidates\)"),
        (lambda: jm.recall_at_k([[1, 0]], [[0.2, 0.4]], k=0), "k must be"),
        (lambda: jm.pass_at_k([[1, 0]], k=3), "with 2 samples"),
        (lambda: jm.pass_at_k([[0.5, 0]], k=1), "other than 0 or 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_bin_with_few_rows_and_no_event_gets_a_wide_interval():
    risk = np.repeat([0.1, 0.9], [5, 195]) + np.linspace(0, 0.01, 200)
    curve = jm.bootstrap(0, partial(jm.calibration_curve, n_bins=3), np.arange(200) > 30, risk)
    assert curve.observed.low[0] == 0 and 0.25 < curve.observed.high[0] < 0.7
    assert np.isnan(curve.observed.high[1])
    assert curve.predicted.high[0] - curve.predicted.low[0] < 0.01


@pytest.mark.parametrize("name", ["curves", "class_curves", "robust_columns", "retrieval"])
@pytest.mark.slow
def test_default_intervals_by_group_hold_the_oracles_values(name):
    task = TASKS[name]
    data, groups = task.data(), np.arange(64) // 2
    found = dict(jm.bootstrap(0, task.functions(), *data, n_resamples=200, groups=groups))
    estimate, low, high = (
        jax.tree.map(attrgetter(end), found, is_leaf=lambda x: isinstance(x, jm.Interval))
        for end in ("estimate", "low", "high")
    )
    task.check(estimate, task.expected(*data))
    assert jax.tree.all(
        jax.tree.map(lambda a, b, c: np.all((a <= b) & (b <= c)), low, estimate, high)
    )
