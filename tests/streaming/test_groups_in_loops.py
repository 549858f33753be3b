"""A grouped accumulator draws the same replicates wherever a training loop puts it."""

from functools import partial

import jax
import numpy as np
import pytest
from clu import metrics as clu_metrics
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
import jaxmetrics.clu
from tests.helpers import checkpointing
from tests.helpers.accumulating import device_mesh
from tests.helpers.documents import (
    BY_POSITION,
    BY_ROW,
    LOSS,
    METRICS,
    OPTIONS,
    REAL,
    ROWS,
    assert_draws_documents,
    created,
    filled,
    stacked,
    update,
)

pytestmark = pytest.mark.plumbing

BATCHES = [{name: x[i] for name, x in stacked(BY_ROW).items()} for i in range(4)]


@pytest.mark.parametrize("ids", [BY_ROW, BY_POSITION], ids=["row", "position"])
@pytest.mark.slow
def test_in_a_scan_on_four_devices(ids):
    @jax.jit
    @partial(jax.shard_map, mesh=device_mesh(), in_specs=P(None, "data"), out_specs=P())
    def epoch(batches):
        acc, _ = jax.lax.scan(lambda *x: (update(*x), None), created(axis_name="data"), batches)
        return acc.all_reduce()

    assert_draws_documents(jax.device_get(epoch(stacked(ids))), ids)


def test_sharded_packed_sequences_beside_a_gradient():
    def loss(scale, acc, batch):
        scaled = scale * batch["loss"]
        return scaled.sum(), update(acc, batch | {"loss": scaled})

    table = {"loss": LOSS, "mask": REAL, "groups": BY_POSITION}
    sharded = jax.device_put(table, jax.NamedSharding(device_mesh(), P("data")))
    slope, acc = jax.jit(jax.grad(loss, has_aux=True))(1.0, created(), sharded)
    assert slope == pytest.approx(LOSS.sum())
    assert_draws_documents(jax.device_get(acc), BY_POSITION)


def test_a_checkpoint_resumes_and_is_compared_later(tmp_path):
    checkpointing.save(tmp_path / "half", filled(BY_ROW, range(ROWS // 2)))
    # The key is part of the checkpoint, so that of the template does not matter.
    acc = checkpointing.restored(tmp_path / "half", created(key=7))
    for batch in BATCHES[2:]:
        acc = update(acc, batch)
    assert_draws_documents(acc, BY_ROW)
    board = jm.Accumulator.compare({"best": acc, "last": filled(BY_ROW, loss=LOSS - 1)})
    np.testing.assert_allclose(board.differences["last", "best"]["loss"].replicates, -1, 1e-5)


def test_through_flax():
    # Flax can lag behind the newest JAX, and then fails with a plain ImportError.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jaxmetrics.nnx import Metric

    metrics = nnx.MultiMetric(ours=Metric(METRICS, {"loss": LOSS}, **OPTIONS))
    step = nnx.jit(lambda metrics, batch: metrics.update(**batch))
    for batch in BATCHES:
        step(metrics, batch)
    assert_draws_documents(metrics.ours.accumulator, BY_ROW)
    with pytest.raises(ValueError, match="needs groups="):
        metrics.update(loss=LOSS)


def test_through_clu_on_four_devices():
    metric = jaxmetrics.clu.Metric.of(METRICS, {"loss": LOSS}, **OPTIONS)
    collection = clu_metrics.Collection.create(ours=metric)
    gather = partial(collection.gather_from_model_output, axis_name="devices")
    for ids in (BY_ROW, np.arange(ROWS, dtype=np.int32) // 12):
        batches = stacked(ids)
        if ids is not BY_ROW:  # Each device's batch is one group, whose id is a scalar.
            batches["groups"] = batches["groups"][:, 0]
        gathered = jax.pmap(lambda batch: gather(**batch), "devices")(batches)
        acc = jax.device_get(gathered).unreplicate().ours.accumulator
        assert_draws_documents(acc, ids)


def test_clu_keeps_the_groups_of_a_named_output():
    metric = jaxmetrics.clu.Metric.of({"loss": partial(jm.mean, pooled=True)}, LOSS, **OPTIONS)
    metric = metric.from_output("loss")
    total = metric.empty()
    for batch in BATCHES:
        total = total.merge(metric.from_model_output(**batch))
    assert_draws_documents(total.accumulator, BY_ROW)
