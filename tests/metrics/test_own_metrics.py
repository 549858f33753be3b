"""Metrics of the caller's own: defined, derived, in Python, and with several values."""

import json
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmetrics as jm
from tests.helpers import checkpointing
from tests.helpers.catalogue import WAPE
from tests.helpers.resamples import compilations, counts

Y, P = np.random.default_rng(0).normal(3, size=(2, 40))
SQUARES = jm.define_metric("squares", lambda y, p: (y - p) ** 2, bounds=(0, np.inf))


class Spread(NamedTuple):
    centre: float
    ends: tuple


def test_a_defined_mse_has_the_intervals_of_ours():
    found = jm.bootstrap(0, [jm.mse, SQUARES], Y, P, groups=np.arange(40) // 2, n_resamples=999)
    assert found["squares"].method == found["mse"].method != "percentile"
    for field in ("estimate", "low", "high", "replicates"):
        np.testing.assert_allclose(*(getattr(x, field) for x in found.values()), rtol=1e-4)


def test_options_reach_per_row_and_arrays_among_them_compile_nothing():
    power = jm.define_metric("power", lambda y, p, scale, n=1: scale * abs(y - p) ** n)
    assert power(Y, P, scale=np.array(2.0), n=2) == pytest.approx(2 * np.mean((Y - P) ** 2))
    with compilations() as seen:
        assert power(Y, P, scale=np.array(3.0), n=2) == pytest.approx(3 * np.mean((Y - P) ** 2))
    assert not seen
    acc = jm.Accumulator.create(partial(power, scale=np.array(2.0)), Y, P).update(Y, P)
    assert acc.compute()["power"] == pytest.approx(2 * np.mean(abs(Y - P)))


@pytest.mark.plumbing
def test_a_value_that_a_function_reads_from_outside_is_read_afresh():
    defined = jm.define_metric("scaled", lambda x: factor * x, lambda mean: mean + factor)
    derived = jm.derive("scaled", lambda mean: factor * mean, jm.mean)
    for factor in (2.0, 3.0):
        assert (defined([1.0, 3.0]), derived([1.0, 3.0])) == (3 * factor, 2 * factor)
        acc = jm.Accumulator.create({"a": defined, "b": derived}, Y).update([1.0, 3.0])
        assert acc.scalars() == {"a": 3 * factor, "b": 2 * factor}


def test_a_masked_row_may_be_one_on_which_per_row_is_undefined():
    relative = jm.define_metric("relative", lambda y, p: abs(y - p) / y)
    value, slopes = jax.value_and_grad(partial(relative, jnp.array([2.0, 0.0]), mask=[1, 0]))(
        jnp.array([3.0, np.nan])
    )
    assert (value, *slopes) == (0.5, 0.5, 0)


def test_a_derived_metric_may_join_metrics_of_different_entries():
    table = {"a": Y, "b": P, "known": Y > 3}
    gap = jm.derive("gap", jnp.subtract, jm.on(jm.mean, "a", mask="known"), jm.on(jm.mean, "b"))
    assert gap(table) == pytest.approx(Y[Y > 3].mean() - P.mean(), rel=1e-5)
    expected = np.where(Y > 3, Y - Y[Y > 3].mean(), 0) / np.sum(Y > 3) - (P - P.mean()) / 40
    np.testing.assert_allclose(jm.influence(gap, table), expected, atol=1e-6)


@pytest.mark.plumbing
def test_a_container_of_values_gives_that_container_of_intervals():
    metrics = {
        "plain": lambda y, p: Spread(y.mean(), (y.min(), y.max())),
        "derived": jm.derive("both", lambda a, b: {"mse": a, "mae": b}, jm.mse, jm.mae),
        "python": jm.python_metric(lambda y, p: {"median": np.median(y), "ends": [0, y.max()]}),
    }
    found = jm.bootstrap(0, metrics, Y, P, n_resamples=99)
    assert isinstance(found["plain"], Spread)
    assert found["plain"].ends[1].estimate == pytest.approx(Y.max())
    assert found["derived"]["mae"].estimate == pytest.approx(np.mean(abs(Y - P)))
    np.testing.assert_allclose(
        found["python"]["ends"].replicates[:, 1], found["plain"].ends[1].replicates
    )
    assert "plain.centre" in str(found)
    acc = jm.Accumulator.create(metrics["derived"], Y, P, n_resamples=9, key=0).update(Y, P)
    assert list(acc.scalars()) == ["both/mae", "both/mse"]
    assert acc.intervals()["both"]["mse"].estimate == pytest.approx(np.mean((Y - P) ** 2))


@pytest.mark.parametrize(
    "options",
    [
        {"mask": Y > 2, "strata": np.arange(40) % 2},
        {"groups": np.arange(40) // 3, "sample_weight": np.arange(40) % 3},
    ],
    ids=["strata", "groups"],
)
@pytest.mark.plumbing
def test_a_python_function_gets_the_drawn_rows_at_full_precision(options):
    def tau(y, p, sample_weight):
        assert y.dtype == np.float64
        rows = np.repeat(np.arange(len(y)), sample_weight.astype(int))
        return stats.kendalltau(y[rows], p[rows]).statistic

    table = {"y": 1 + 1e-12 * Y, "p": P}
    metrics = [jm.on(jm.python_metric(tau), "y", "p"), jm.on(counts, "p")]
    found = jm.bootstrap(0, metrics, table, n_resamples=4, **options)
    weights = np.asarray(found["counts"].replicates)
    np.testing.assert_allclose(found["tau"].replicates, [tau(Y, P, w) for w in weights], 1e-6)
    assert found["tau"].method == "percentile"


def test_a_python_function_takes_strings():
    share = jm.python_metric(lambda words: np.mean(np.char.startswith(words, "a")), name="share")
    assert share(["ab", "b", "ac", "a"], mask=[1, 1, 1, 0]) == pytest.approx(2 / 3)


RESUME = """
import json, sys
import jaxmetrics as jm
from tests.helpers import checkpointing
from tests.metrics import test_own_metrics as case
acc = checkpointing.restored(sys.argv[1], jm.Accumulator.create(case.WAPE, case.Y, case.P))
print(json.dumps(acc.update(case.Y[25:], case.P[25:]).scalars()))
"""


@pytest.mark.plumbing
def test_a_defined_metric_resumes_from_a_checkpoint_in_another_process(tmp_path):
    checkpointing.save(tmp_path / "saved", jm.Accumulator.create(WAPE, Y, P).update(Y[:25], P[:25]))
    command = [sys.executable, "-c", RESUME, tmp_path / "saved"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    expected = abs(Y - P).sum() / abs(Y).sum()
    assert json.loads(output.splitlines()[-1]) == {"wape": pytest.approx(expected)}


def test_two_metrics_of_one_name_stay_apart():
    first, second = (jm.define_metric("same", f) for f in (jnp.abs, jnp.square))
    acc = jm.Accumulator.create({"abs": first, "square": second}, Y).update([-2.0, 4.0])
    assert acc.scalars() == {"abs": 3, "square": 10}
    with pytest.raises(ValueError, match="share a name"):
        jm.Accumulator.create(first, Y).merge(jm.Accumulator.create(second, Y))


MEDIAN = jm.python_metric(np.median)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.define_metric("m", jnp.mean)(Y), r"shape \(\), but the rows must be its first"),
        (lambda: jm.define_metric("m", lambda x: x.sum(0))(np.eye(3)), r"shape \(3\)"),
        (lambda: jm.define_metric("m", lambda x: x[:, None] - x)(Y), r"shape \(rows, rows\)"),
        (lambda: jm.define_metric("m", np.abs)(Y), "per_row of m cannot run under jax.jit"),
        (lambda: jm.define_metric(jnp.abs, jnp.abs), "name comes first"),
        (lambda: jm.define_metric("m", jnp.abs, bounds=(1, 0)), "bounds must be"),
        (lambda: SQUARES([1.0, np.nan], [1.0, 2.0]), "missing value"),
        (lambda: jm.derive("m", jnp.abs), "one or more metrics"),
        (lambda: jm.bootstrap(0, stats.kendalltau, Y, P), "python_metric"),
        (lambda: jm.Accumulator.create(MEDIAN, Y), "'median' is not one of"),
        (lambda: jm.influence(MEDIAN, Y), "no derivative"),
        (lambda: jm.bootstrap(0, MEDIAN, Y, sample_weight=abs(Y)), "no sample_weight parameter"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_function_is_not_silently_given_values_that_float32_has_merged():
    own, truth = lambda y, p: jm.auroc(y, p), np.array([0, 0, 1, 1])
    with pytest.warns(UserWarning, match="x64"):
        jm.bootstrap(0, own, truth, 1 - np.array([4, 3, 2, 1]) * 1e-9, n_resamples=9)
    with warnings.catch_warnings(action="error"):
        jm.define_metric("x", jnp.abs)(np.random.default_rng(0).normal(100, size=100_000))


def test_a_function_decides_what_nan_means():
    found = jm.bootstrap(0, jnp.nanmean, [1.0, np.nan, 3.0, None], n_resamples=99)
    assert (found.estimate, found.low, found.high) == (2, 1, 3)
