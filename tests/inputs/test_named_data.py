"""Metrics that read a table by name, at every entry point."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import metrics as sk

import jaxmetrics as jm

pytestmark = pytest.mark.plumbing

rng = np.random.default_rng(0)
ROWS = 40
TABLE = {
    "labels": rng.integers(3, size=ROWS),
    "logits": rng.normal(size=(ROWS, 3)),
    "depth": np.where(np.arange(ROWS) % 4, rng.normal(size=ROWS), np.nan),
    "guess": rng.normal(size=ROWS),
    "has_depth": np.arange(ROWS) % 4 > 0,
    "trust": rng.random(ROWS),
    "patient": np.arange(ROWS) // 2,
}
METRICS = {
    "f1": jm.on(jm.f1, "labels", "logits", average="macro"),
    "depth": jm.on(jm.mse, "depth", "guess", mask="has_depth", sample_weight="trust"),
}


def expected(weights):
    kept = TABLE["has_depth"]
    decided = TABLE["logits"].argmax(axis=1)
    errors = (TABLE["depth"] - TABLE["guess"])[kept] ** 2
    return {
        "f1": sk.f1_score(TABLE["labels"], decided, average="macro", sample_weight=weights),
        "depth": np.average(errors, weights=(weights * TABLE["trust"])[kept]),
    }


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_every_kind_of_table_gives_the_same(frame):
    table = frame({name: x.tolist() for name, x in TABLE.items()} | {"unread": [[None]] * ROWS})
    values = {name: metric(table, sample_weight="trust") for name, metric in METRICS.items()}
    assert values == pytest.approx(expected(TABLE["trust"]), rel=1e-5)


def test_all_metrics_see_the_same_groups_whatever_their_own_masks():
    counts = jm.on(lambda x, sample_weight: sample_weight, "guess")
    found = jm.bootstrap(0, METRICS | {"counts": counts}, TABLE, groups="patient", n_resamples=3)
    for i, weights in enumerate(np.asarray(found["counts"].replicates)):
        assert (weights[::2] == weights[1::2]).all()
        replicate = {name: found[name].replicates[i] for name in METRICS}
        assert replicate == pytest.approx(expected(weights), rel=1e-5)


def test_compare_reads_the_truth_s_table_and_each_model_s():
    truth = {name: x for name, x in TABLE.items() if name != "guess"}
    models = {"some": {"guess": TABLE["guess"]}, "right": {"guess": TABLE["depth"]}}
    found = jm.compare(0, [METRICS["depth"]], truth, models, groups="patient", n_resamples=9)
    estimate = found.differences["some", "right"]["mse"].estimate
    assert estimate == pytest.approx(expected(np.ones(ROWS))["depth"], rel=1e-5)


def test_a_dataclass_that_has_a_shape_is_still_a_table():
    @dataclasses.dataclass
    class Batch:
        guess: np.ndarray
        shape = property(lambda self: self.guess.shape)

    mean = jm.on(jm.mean, "guess")(Batch(TABLE["guess"]))
    assert mean == pytest.approx(TABLE["guess"].mean(), rel=1e-5)


def test_a_row_that_the_metric_masks_has_no_influence():
    slopes = np.asarray(jm.influence(METRICS["depth"], TABLE))
    np.testing.assert_array_equal(slopes != 0, TABLE["has_depth"])


def test_a_scalar_entry_stands_for_each_unmasked_row_and_has_no_interval():
    metrics = METRICS | {"loss": jm.on(jm.mean, "loss")}
    acc = jm.Accumulator.create(metrics, TABLE | {"loss": 0.0}, n_resamples=50, key=0)
    step = jax.jit(lambda acc, batch: acc.update(batch, mask="real"))
    for loss, real in ((1.0, np.arange(ROWS) < 10), (5.0, np.arange(ROWS) >= 10)):
        acc = step(acc, TABLE | {"loss": jnp.float32(loss), "real": real})
    assert acc.check() is None
    assert acc.scalars() == pytest.approx(expected(np.ones(ROWS)) | {"loss": 4.0}, rel=1e-5)
    found = acc.intervals()
    assert np.isnan([found["loss"].low, found["loss"].high]).all()
    assert found["depth"].low < found["depth"].estimate < found["depth"].high


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.on(jm.mean, "los")(TABLE), r"no entry 'los'.*'labels', 'logits'"),
        (lambda: jm.bootstrap(0, METRICS, TABLE, groups="site"), "no entry 'site'"),
        (lambda: jm.on(jm.mse, "a", "b")({"a": [1], "b": [1, 2]}), "'b' has 2 rows, but 'a' has 1"),
        (
            lambda: jm.bootstrap(0, {x: jm.on(jm.mean, x) for x in "ab"}, {"a": [1], "b": [1, 2]}),
            "'b' has 2 rows, but 'a' has 1",
        ),
        (lambda: jm.on(jm.mean, "depth")(TABLE), "'depth' has a missing value.*row 0"),
        (lambda: jm.on(jm.mean, "x")([1.0]), "the data is not a table"),
        (lambda: jm.on(jm.mean, "x")(pd.DataFrame([[1, 2]], columns=["x"] * 2)), "2 columns named"),
        (
            lambda: jm.subgroups(0, jm.mean, [1, 2, 3], by=[pd.Series([1, 1, 2])] * 2),
            r"by has shape \(2, 3\)",
        ),
        (lambda: jm.on(jm.mse, "depth"), "Name one entry for each"),
        (lambda: jm.on(jm.mean, "x", mask=[True]), "names of a table's entries"),
        (lambda: jm.mean(TABLE), "jaxmetrics.on"),
        (lambda: jm.on(jnp.median, "guess", mask="has_depth")(TABLE), "no sample_weight"),
        (lambda: jm.Accumulator.create([METRICS["f1"], jm.mean], TABLE), "jaxmetrics.on"),
        (lambda: jm.Accumulator.create(METRICS, TABLE).update({"labels": [0]}), "no entry"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
