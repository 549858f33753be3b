"""Means, spreads, totals and extremes of what a training loop logs, over many batches."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from benchmarks.speed.light_updates import equations_of, scalar_step
from tests.helpers.accumulating import assert_close, scanned

create = jm.Accumulator.create
RNG = np.random.default_rng(0)
FIVE = [jm.mean, jm.std, jm.total, jm.maximum, jm.minimum]
# The columns lie far from 0, wholly below it, and around it.
COLUMNS = RNG.normal([1000, -5, 0], [0.1, 1, 1e-3], (4, 16, 3)).astype(np.float32)
WEIGHTS = RNG.integers(3, size=(4, 16)).astype(np.float32)
WEIGHTS[1] = 0


def by_numpy(x, weights):
    x, weights = x.reshape(-1, 3).astype(float), weights.ravel()
    mean = np.average(x, 0, weights)
    return {
        "mean": mean,
        "std": np.average((x - mean) ** 2, 0, weights) ** 0.5,
        "total": weights @ x,
        "maximum": x[weights > 0].max(axis=0),
        "minimum": x[weights > 0].min(axis=0),
    }


def with_batches(x, weights):
    acc = create(FIVE, COLUMNS[0])
    for batch, own in zip(x, weights, strict=True):
        acc = acc.update(jnp.asarray(batch), sample_weight=jnp.asarray(own))
    return acc


def test_weighted_columns_in_batches_and_merges():
    expected = by_numpy(COLUMNS, WEIGHTS)
    assert_close(with_batches(COLUMNS, WEIGHTS).compute(), expected)
    first, second = with_batches(COLUMNS[:2], WEIGHTS[:2]), with_batches(COLUMNS[2:], WEIGHTS[2:])
    assert_close(first.reset().merge(second).merge(first).compute(), expected)


def test_no_rows_give_nan():
    for acc in (with_batches([], []), with_batches(COLUMNS[1:2], WEIGHTS[1:2])):
        assert np.isnan(list(acc.compute().values())).all()


def test_a_bad_cell_voids_its_own_column_for_good():
    spoiled = COLUMNS.copy()
    spoiled[0, WEIGHTS[0].argmax(), 1] = np.nan
    acc = with_batches(spoiled, WEIGHTS)
    for name, expected in by_numpy(COLUMNS, WEIGHTS).items():
        np.testing.assert_allclose(acc.compute()[name], expected * [1, np.nan, 1], 1e-5)
    with pytest.raises(ValueError, match=r"'mean', 'std', 'total'.*NaN because of bad input"):
        acc.check()


@pytest.mark.slow
def test_sums_do_not_drift_over_a_million_steps():
    x = np.random.default_rng(0).normal(1000, 0.1, (10**6, 1)).astype(np.float32)
    found = jax.jit(scanned)(create(FIVE[:3], x[0]), x).scalars()
    assert abs(np.cumsum(x)[-1] / x.sum(dtype=float) - 1) > 1e-4, "A plain sum does drift."
    assert found["mean"] == pytest.approx(x.mean(dtype=float), rel=1e-7)
    assert found["total"] == pytest.approx(x.sum(dtype=float), rel=1e-9)
    assert found["std"] == pytest.approx(x.std(dtype=float), rel=1e-6)


def test_a_total_of_integers_is_exact_past_32_bits():
    x = RNG.integers([0, -(2**31)], 2**31, (1000, 16, 2), dtype=np.int32)
    found = jax.jit(scanned)(create(jm.total, x[0]), x).scalars()
    assert list(found.values()) == x.sum(axis=(0, 1), dtype=np.int64).tolist()


def test_a_total_of_wide_integers_from_the_host_is_exact():
    acc = create(jm.total, [0]).update([2**40 + 1, 2**33 + 1]).update([2**45 + 1, -2])
    assert acc.scalars()["total"] == 2**45 + 2**40 + 2**33 + 1


def test_a_scalar_entry_counts_once_in_a_total_and_for_each_row_in_a_mean():
    metrics = {
        "tokens": jm.on(jm.total, "tokens"),
        "mean": jm.on(jm.mean, "tokens"),
        "rows": jm.on(jm.total, "row"),
    }
    acc = create(metrics, {"tokens": 0, "row": np.ones(4)})
    for tokens, mask in [(10, [1, 1, 1, 1]), (100, [0, 0, 1, 0]), (1000, [0, 0, 0, 0])]:
        acc = acc.update({"tokens": tokens, "row": np.ones(4)}, mask=np.array(mask, bool))
    assert acc.scalars() == {"tokens": 110, "mean": pytest.approx(28), "rows": 5}


def test_scalars_that_are_updated_together_keep_their_own_values_and_faults():
    _, acc, batch = scalar_step(10)
    steps = RNG.normal(size=(5, 10)) * 10.0 ** np.arange(-20, 30, 5)
    steps[2, 3] = np.nan
    for values in steps:
        acc = acc.update(dict(zip(batch, map(jnp.float32, values), strict=True)))
    np.testing.assert_allclose(list(acc.scalars().values()), steps.mean(axis=0), 1e-5)
    with pytest.raises(ValueError, match=r"^'scalar 3': NaN"):
        acc.check()


@pytest.mark.plumbing
def test_more_scalars_hardly_lengthen_a_step():
    ten, twenty = (equations_of(scalar_step(count)) for count in (10, 20))
    assert ten <= 500
    assert twenty - ten <= 10 * 25


def test_intervals_of_a_spread_a_total_an_extreme_and_a_bounded_mean():
    x = np.float32([0.01, 0.02, 0.01, 0.03, 0.9])
    bounded = partial(jm.mean, bounds=(0, 1), higher_is_better=False)
    metrics = {"bounded": bounded} | {f.__name__: f for f in FIVE[:4]}
    acc = create(metrics, x, n_resamples=2000, key=0)
    few = acc.update(x).intervals()
    assert few["mean"].low < 0 <= few["bounded"].low < few["bounded"].high <= 1
    assert few["maximum"].estimate == x.max()
    assert np.isnan([few["maximum"].low, few["maximum"].high]).all()

    x = RNG.random(400, np.float32)
    for batch in x.reshape(-1, 5):
        acc = acc.update(batch)
    many = acc.intervals()
    variance_of_squares = np.var((x - x.mean()) ** 2)
    assert many["std"].std_error == pytest.approx(variance_of_squares**0.5 / x.std() / 40, rel=0.07)
    assert many["total"].std_error == pytest.approx(np.linalg.norm(x - x.mean()), rel=0.07)


@pytest.mark.plumbing
def test_a_value_outside_the_bounds_of_a_mean():
    acc = create(partial(jm.mean, bounds=(0, 1)), [0.5])
    with pytest.raises(ValueError, match=r"a value outside \(0.0, 1.0\).*Widen bounds"):
        acc.update([0.5, 1.5])
    acc = acc.update(jnp.array([0.5, 1.5]))
    assert np.isnan(acc.compute()["mean"])
    with pytest.raises(ValueError, match=r"a value outside \(0.0, 1.0\).*Widen bounds"):
        acc.check()
