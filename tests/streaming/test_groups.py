"""Accumulators whose replicates draw whole groups, and their paired comparison."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import jaxmetrics as jm
from tests.helpers.documents import (
    BATCH,
    BY_POSITION,
    BY_ROW,
    DOCUMENTS,
    LOSS,
    LOWER_LOSS,
    METRICS,
    N_RESAMPLES,
    REAL,
    ROWS,
    SHUFFLED,
    assert_draws_documents,
    created,
    filled,
    weights_in_replicates,
)

RNG = np.random.default_rng(1)
# More runs of equal ids than one turn of the loop takes, and each id comes back many times.
SCATTERED = RNG.integers(100, size=LOSS.shape, dtype=np.int32)
# The ends of two independent bootstraps differ by about 0.06 standard errors.
ENDS_AGREE = 0.2


@pytest.mark.parametrize("ids", [BY_ROW, BY_POSITION, SCATTERED], ids=["row", "position", "mixed"])
def test_replicates_follow_from_the_ids_whatever_the_batches_and_their_order(ids):
    assert_draws_documents(filled(ids), ids)
    assert_draws_documents(filled(ids, SHUFFLED), ids)
    assert_draws_documents(filled(ids, SHUFFLED[BATCH:]).merge(filled(ids, SHUFFLED[:BATCH])), ids)


def test_batches_of_fewer_rows_and_one_id_for_a_whole_batch():
    acc = created()
    for document in range(DOCUMENTS):
        rows = np.flatnonzero(document == BY_ROW)
        acc = acc.update({"loss": LOSS[rows]}, mask=REAL[rows], groups=document)
    assert_draws_documents(acc, BY_ROW)


def test_a_masked_position_may_have_any_id_or_none():
    assert_draws_documents(filled(np.where(REAL, BY_POSITION, -1)), BY_POSITION)
    assert_draws_documents(filled(np.ma.masked_array(BY_POSITION, ~REAL)), BY_POSITION)


def test_the_key_changes_the_counts():
    first, second = (filled(BY_ROW, key=key).intervals()["loss"].replicates for key in (0, 1))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


@pytest.mark.parametrize("ids", [BY_ROW, BY_POSITION], ids=["row", "position"])
def test_ids_past_32_bits_stay_distinct_and_their_dtype_does_not_matter(ids):
    expected = filled(ids).intervals()["loss"]
    for wide in (ids.astype(np.int64) << 32, (ids.astype(np.uint64) << 32) + np.uint64(2**63)):
        found = filled(wide).intervals()["loss"]
        assert found.n_units == expected.n_units
        assert found.std_error == pytest.approx(float(expected.std_error), rel=0.07)
    narrow, wide = (filled((ids - 9).astype(x)).intervals()["loss"] for x in (np.int8, np.int64))
    np.testing.assert_array_equal(narrow.replicates, wide.replicates)


@pytest.mark.slow
def test_groups_are_counted_exactly_up_to_1023_and_then_nearly():
    acc, batch = created(), {"loss": LOSS[:BATCH]}
    for start in range(0, 6000, BATCH):
        ids = np.arange(start, start + BATCH)
        acc = acc.update(batch, mask=np.ones_like(REAL[:BATCH]), groups=ids)
        if start + BATCH == 1020:
            assert acc.merge(acc).intervals()["loss"].n_units == 1020
    assert acc.intervals()["loss"].n_units == pytest.approx(6000, rel=0.1)


@pytest.mark.slow
def test_a_group_of_no_weight_is_not_counted():
    weights = (BY_ROW >= 10).astype(np.float32)
    acc = created().update({"loss": LOSS}, sample_weight=weights, groups=BY_ROW)
    assert acc.intervals()["loss"].n_units == len(np.unique(BY_ROW[BY_ROW >= 10]))


@pytest.mark.slow
def test_a_rank_metric_and_a_slice_see_the_same_counts():
    table = {"loss": LOSS, "high": LOSS + RNG.normal(size=LOSS.shape) > 5, "half": BY_POSITION % 2}
    metrics = {
        "auroc": jm.on(jm.auroc, "high", "loss", pooled=True),
        "by half": jm.per(METRICS["loss"], "half", values=[0, 1]),
    }
    acc = jm.Accumulator.create(metrics, table, capacity=ROWS, n_resamples=3, key=0, grouped=True)
    for rows in SHUFFLED.reshape(-1, BATCH):
        batch = {name: x[rows] for name, x in table.items()}
        acc = acc.update(batch, mask=REAL[rows], groups=BY_POSITION[rows])
    found = acc.intervals()

    for i, weights in enumerate(weights_in_replicates(BY_POSITION)[:3]):
        area = roc_auc_score(table["high"].ravel(), LOSS.ravel(), sample_weight=weights.ravel())
        halves = [np.average(LOSS, weights=weights * (table["half"] == x)) for x in (0, 1)]
        np.testing.assert_allclose(found["auroc"].replicates[i], area, 1e-5)
        np.testing.assert_allclose(found["by half"].replicates[i], halves, 1e-5)


def assert_agree(found, expected):
    np.testing.assert_allclose(found.estimate, expected.estimate, atol=1e-6)
    assert found.n_units == expected.n_units
    assert found.std_error == pytest.approx(float(expected.std_error), rel=0.07)
    ends = [found.low, found.high], [expected.low, expected.high]
    np.testing.assert_allclose(*ends, atol=ENDS_AGREE * expected.std_error)


def test_the_interval_is_that_of_a_bootstrap_by_group():
    options = {"mask": REAL, "groups": BY_ROW, "n_resamples": N_RESAMPLES}
    expected = jm.bootstrap(0, METRICS, {"loss": LOSS}, **options)["loss"]
    assert_agree(filled(BY_ROW).intervals()["loss"], expected)


def test_a_one_sided_interval_has_the_end_of_a_two_sided_one_at_twice_the_risk():
    acc = filled(BY_ROW)
    both = acc.intervals(0.9)["loss"]
    less, greater = (acc.intervals(alternative=x)["loss"] for x in ("less", "greater"))
    np.testing.assert_allclose([less.low, less.high], [-np.inf, both.high], 1e-6)
    np.testing.assert_allclose([greater.low, greater.high], [both.low, np.inf], 1e-6)
    with pytest.raises(ValueError, match=r"alternative.*two-sided"):
        acc.intervals(alternative="lower")


@pytest.mark.parametrize("alternative", ["two-sided", "less"])
def test_a_comparison_is_that_of_compare_on_the_same_examples(alternative):
    losses = {"best": LOSS, "last": LOWER_LOSS}
    accumulators = {"best": filled(BY_ROW), "last": filled(BY_ROW, SHUFFLED, LOWER_LOSS)}
    found = jm.Accumulator.compare(accumulators, alternative=alternative)
    expected = jm.compare(
        0,
        METRICS,
        None,
        {name: {"loss": x} for name, x in losses.items()},
        mask=REAL,
        groups=BY_ROW,
        n_resamples=N_RESAMPLES,
        alternative=alternative,
    )
    for name in losses:
        assert_agree(found.scores[name]["loss"], expected.scores[name]["loss"])
    ours, theirs = (x.differences["last", "best"]["loss"] for x in (found, expected))
    assert_agree(ours, theirs)
    assert 0.005 < theirs.p_value < 0.5, "Or any small p-value would pass."
    assert ours.p_value == pytest.approx(float(theirs.p_value), rel=0.35)


def test_a_baseline_picks_the_pairs_and_holm_corrects_for_them():
    losses = {"a": LOWER_LOSS, "best": LOSS, "b": 2 * LOSS - LOWER_LOSS}
    accumulators = {name: filled(BY_ROW, loss=x) for name, x in losses.items()}
    holm, plain = (jm.Accumulator.compare(accumulators, "best", x) for x in ("holm", None))
    assert list(holm.differences) == [("a", "best"), ("b", "best")]
    raw = [x["loss"].p_value for x in plain.differences.values()]
    corrected = [x["loss"].p_adjusted for x in holm.differences.values()]
    assert min(corrected) == pytest.approx(2 * float(min(raw)))


def test_a_mean_over_named_units_of_tokens_draws_those_units():
    table = {"loss": LOSS, "document": BY_ROW}
    metric = jm.mean_over(METRICS["loss"], "document")
    acc = jm.Accumulator.create(metric, table, capacity=ROWS, n_resamples=N_RESAMPLES, key=0)
    _, first_rows = np.unique(BY_ROW, return_index=True)
    means = [LOSS[i == BY_ROW].mean() for i in BY_ROW[first_rows]]
    counts = weights_in_replicates(BY_ROW).max(axis=2)[:, first_rows]
    replicates = acc.update(table).intervals()["mean"].replicates
    np.testing.assert_allclose(replicates, counts @ means / counts.sum(axis=1), 2e-6)
