"""The Flax and CLU adapters, inside the real libraries."""

from functools import partial

import jax
import numpy as np
import pytest
from clu import metrics as clu_metrics
from flax import serialization

import jaxmetrics as jm
import jaxmetrics.clu
from tests.accumulating import assert_close
from tests.catalogue import TASKS

TASK = TASKS["multiclass_logits"].core().where(lambda case: case.metric in (jm.mcc, jm.auroc))
LABELS, LOGITS = TASK.data(48)
MASK = np.arange(48) < 43
LOSS = np.linspace(0, 1, 48)
EXPECTED = TASK.expected(LABELS, LOGITS, mask=MASK)
STACKED = {
    name: x.reshape(4, 12, *x.shape[1:])
    for name, x in {"labels": LABELS, "logits": LOGITS, "loss": LOSS, "mask": MASK}.items()
}
BATCHES = [{name: x[i] for name, x in STACKED.items()} for i in range(4)]


@pytest.fixture
def nnx():
    # Flax can lag behind the newest JAX, and then fails with a plain ImportError.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_nnx_metric_in_a_multi_metric_under_jit(nnx):
    from jaxmetrics.nnx import Metric

    metrics = nnx.MultiMetric(
        scores=Metric(TASK.functions(), LABELS, LOGITS, capacity=48, n_resamples=20, key=0),
        loss=Metric(jm.mean, LOSS, argnames="loss"),
        theirs=nnx.metrics.Average("loss"),
    )
    traces = []

    @nnx.jit
    def step(metrics, batch):
        traces.append(None)
        metrics.update(**batch)

    for _ in range(2):
        metrics.reset()
        for batch in BATCHES:
            step(metrics, batch)
        values = metrics.compute()
        assert_close(values["scores"], EXPECTED)
        assert values["loss"] == pytest.approx(LOSS[MASK].mean())
    assert len(traces) == 1
    assert metrics.scores.accumulator.intervals()["mcc"].std_error > 0


def test_nnx_metric_names_a_missing_keyword(nnx):
    from jaxmetrics.nnx import Metric

    with pytest.raises(ValueError, match=r"\['labels'\] were not passed.*argnames="):
        Metric(jm.mcc, LABELS, LOGITS).update(targets=LABELS, logits=LOGITS)
    with pytest.raises(ValueError, match="one keyword for each of the 2"):
        Metric(jm.mcc, LABELS, LOGITS, argnames="labels")


@pytest.fixture(scope="module")
def collection():
    scores = jaxmetrics.clu.Metric.of(
        TASK.functions(), LABELS, LOGITS, capacity=48, n_resamples=20, key=0
    )
    return clu_metrics.Collection.create(
        scores=scores, loss=clu_metrics.Average.from_output("loss")
    )


def test_clu_metric_in_a_collection_under_jit(collection):
    @jax.jit
    def step(total, batch):
        return total.merge(collection.single_from_model_output(**batch))

    total = collection.empty()
    for batch in BATCHES[:2]:
        total = step(total, batch)
    total = serialization.from_bytes(collection.empty(), serialization.to_bytes(total))
    for batch in BATCHES[2:]:
        total = step(total, batch)
    assert_close(total.compute()["scores"], EXPECTED)
    assert total.compute()["loss"] == pytest.approx(LOSS[MASK].mean())
    assert total.scores.accumulator.intervals()["mcc"].std_error > 0


def test_clu_batches_merge_with_no_empty_start(collection):
    first, second, third, fourth = (collection.single_from_model_output(**x) for x in BATCHES)
    assert_close(first.merge(second.merge(third).merge(fourth)).compute()["scores"], EXPECTED)


def test_clu_gathers_from_four_devices(collection):
    gather = partial(collection.gather_from_model_output, axis_name="devices")
    gathered = jax.pmap(lambda batch: gather(**batch), "devices")(STACKED)
    assert_close(jax.device_get(gathered).unreplicate().compute()["scores"], EXPECTED)


def test_clu_from_output():
    metric = jaxmetrics.clu.Metric.of(jm.mean, LOSS).from_output("loss")
    batch = clu_metrics.Collection.create(it=metric).single_from_model_output(loss=LOSS, mask=MASK)
    assert float(batch.compute()["it"]) == pytest.approx(LOSS[MASK].mean())


def test_clu_batch_outlives_a_refilled_buffer():
    metric, buffer = jaxmetrics.clu.Metric.of(jm.mean, LOSS), np.ones(4)
    first = metric.from_model_output(values=buffer)
    buffer[:] = 3
    assert first.merge(metric.from_model_output(values=buffer)).compute() == 2
