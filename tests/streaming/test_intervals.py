"""The streaming Poisson bootstrap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmetrics as jm
from jaxmetrics._src.sampling import poisson
from jaxmetrics._src.streaming import drawing
from jaxmetrics._src.streaming.state import stream_of
from tests.helpers.accumulating import stored
from tests.helpers.breadth import only, sampled

create = jm.Accumulator.create
X = np.random.default_rng(0).normal(size=60)


def means(key):
    return create(jm.mean, X, n_resamples=1000, key=key)


def is_void(acc):
    result = acc.intervals()["mean"]
    assert np.isfinite(result.estimate)
    assert np.isnan(result.low) == np.isnan(result.high)
    return np.isnan(result.low)


def counts_of(tickets, n_resamples):
    each = jax.jit(jax.vmap(poisson.poisson_counts, (None, 0)))
    return np.asarray(each(tickets, jnp.arange(n_resamples)))


def test_counts_are_poisson_and_independent_across_rows_updates_devices_and_keys():
    tickets = [
        poisson.tickets(
            stream_of(jnp.uint32([0, key]), device), jnp.uint32(update), jnp.ones(4, bool)
        )
        for key, device, update in np.ndindex(2, 2, 2)
    ]
    counts = counts_of(jnp.concatenate(tickets), 20_000)
    shares = np.append(stats.poisson.pmf(range(7), 1), stats.poisson.sf(6, 1))
    observed = np.bincount(np.minimum(counts, 7).ravel())
    assert stats.chisquare(observed, shares * counts.size).pvalue > 1e-3
    # The standard error is 0.007, and 0.012 on the diagonal.
    assert (np.abs(np.cov(counts.T) - np.eye(32)) < 0.03 + 0.02 * np.eye(32)).all()
    assert abs(np.corrcoef(counts[1:].ravel(), counts[:-1].ravel())[0, 1]) < 0.005


@sampled("binary", only("regression", jm.mae, jm.r2, jm.spearman))
def test_each_replicate_is_the_metric_under_the_same_counts(task, monkeypatch):
    monkeypatch.setattr(drawing, "_NUMBERS_AT_ONCE", 2**11)  # Several chunks, the last one padded.
    task = task.core()
    data = task.data(100)
    weights = np.random.default_rng(0).integers(1, 5, 100) / 2

    def filled(metrics, *data):
        first, second = (create(metrics, *data, capacity=100, n_resamples=5, key=k) for k in (0, 1))
        first = first.update(*(x[:30] for x in data), sample_weight=weights[:30])
        first = first.update(*(x[30:70] for x in data), sample_weight=weights[30:70])
        return first.merge(second.update(*(x[70:] for x in data), sample_weight=weights[70:]))

    results = filled(task.functions(), *data).intervals()
    # Only a rank metric keeps the rows' tickets, which do not depend on the metrics.
    tickets = stored(filled(jm.interquartile_mean, weights))["buffer/rows/ticket"]
    for i, counts in enumerate(counts_of(tickets, 5)):
        for case in task.cases:
            expected = case.expected(*data, sample_weight=weights * counts)
            # Only in this task do unequal scores share a bin. Elsewhere the estimate is exact.
            binning = 1e-3 if case.is_bounds and task.name == "multiclass_logits" else 0
            np.testing.assert_allclose(
                results[case.name].replicates[i], expected, 5e-5, 5e-6 + binning, err_msg=case.name
            )


def test_the_interval_is_the_percentiles_and_has_the_textbook_width():
    acc = means(0)
    for _ in range(10):  # Equal batches would show if two updates shared their draws.
        acc = acc.update(X)
    result = acc.intervals(confidence_level=0.9, method="percentile")["mean"]
    assert (result.method, result.confidence_level) == ("percentile", 0.9)
    assert result.estimate == acc.compute()["mean"]
    np.testing.assert_allclose(
        [result.low, result.high], np.percentile(result.replicates, [5, 95]), atol=1e-6
    )
    assert result.std_error == pytest.approx(X.std() / np.sqrt(600), rel=0.07)
    with pytest.raises(ValueError, match="confidence_level"):
        acc.intervals(95)
    with pytest.raises(ValueError, match="method"):
        acc.intervals(method="bca")
    default = acc.intervals(confidence_level=0.9)["mean"]
    assert (default.method, default.n_units) == ("expanded", 600)
    assert default.high - default.low == pytest.approx(float(result.high - result.low), rel=0.03)


def test_a_replicate_that_drew_no_row_is_undefined():
    assert means(0).update(X[:1]).intervals()["mean"].n_undefined == pytest.approx(368, abs=50)


def test_padding_changes_no_draw_and_a_key_changes_all():
    mask = np.arange(60) % 3 > 0
    plain, padded, other = (
        acc.intervals()["mean"].replicates
        for acc in (
            means(0).update(X[mask]),
            means(jax.random.key(0)).update(X, mask=mask),
            means(1).update(X[mask]),
        )
    )
    np.testing.assert_allclose(plain, padded, atol=1e-6)
    assert abs(np.corrcoef(plain, other)[0, 1]) < 0.1


def test_a_stream_used_twice_voids_the_intervals():
    a, b, c = (means(key).update(X) for key in range(3))
    assert not is_void(a.merge(b).merge(c).update(X))
    assert is_void(a.merge(means(0).update(X).update(X)))
    assert is_void(a.merge(b).merge(c.merge(means(1).update(X))))
    assert is_void(c.merge(a.merge(a)).update(X))
    assert is_void(a.merge(a.reset().update(X)))
    assert not is_void(a.merge(a).reset().update(X))


def test_an_empty_accumulator_has_drawn_nothing_and_goes_on_after_what_it_takes_in():
    total = means(0).merge(means(0).update(X)).update(X)
    assert not is_void(total)
    expected = means(0).update(X).update(X).intervals()["mean"].replicates
    np.testing.assert_array_equal(total.intervals()["mean"].replicates, expected)


def test_more_streams_than_the_record_keeps():
    total = means(0)
    for key in range(100):
        total = total.merge(means(key).update(X))
    assert not is_void(total)
    assert is_void(total.merge(total))


def test_a_bad_value_or_an_overflow_voids_only_its_own_intervals():
    acc = create([jm.mean, jm.interquartile_mean], X, capacity=100, n_resamples=5, key=0)
    results = acc.update(X).update(X).intervals()
    assert np.isnan(results["interquartile_mean"].replicates).all()
    assert np.isfinite(results["mean"].low)
    assert np.isnan(acc.update(jnp.array([1, np.nan])).intervals()["mean"].replicates).all()
