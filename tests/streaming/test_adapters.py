"""The Flax and CLU adapters, inside the real libraries."""

import pickle
from functools import partial

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from clu import metrics as clu_metrics
from flax import serialization

import jaxmetrics as jm
import jaxmetrics.clu
from tests.helpers import checkpointing
from tests.helpers.accumulating import assert_close, device_mesh
from tests.helpers.catalogue import TASKS

pytestmark = pytest.mark.plumbing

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


@pytest.mark.parametrize("made", ["from_output", "from_fun"])
def test_clu_keeps_the_weights_and_logs_only_numbers(made):
    source = "loss" if made == "from_output" else lambda loss, **_: loss
    metric = getattr(jaxmetrics.clu.Metric.of(jm.mean, LOSS), made)(source)
    batch = metric.from_model_output(loss=np.array([0.0, 1.0]), sample_weight=np.array([1, 9]))
    assert batch.compute_value().value == pytest.approx(0.9)
    several = jaxmetrics.clu.Metric.of([jm.mean], LOSS).from_model_output(values=np.ones(2))
    assert several.scalars() == {"mean": 1}
    with pytest.raises(ValueError, match=r"scalars\(\)"):
        several.compute_value()


def test_clu_gathers_named_outputs_and_a_scalar_from_four_devices():
    named = {"mcc": jm.on(jm.mcc, "labels", "logits"), "loss": jm.on(jm.mean, "loss")}
    metric = jaxmetrics.clu.Metric.of(named, BATCHES[0] | {"loss": 0.0})
    gather = clu_metrics.Collection.create(it=metric).gather_from_model_output
    stacked = STACKED | {"loss": np.arange(4.0)}
    found = jax.pmap(lambda batch: gather(**batch, axis_name="devices"), "devices")(stacked)
    loss = np.repeat(np.arange(4.0), 12)[MASK].mean()
    expected = {"mcc": float(EXPECTED["mcc"]), "loss": loss}
    assert jax.device_get(found).unreplicate().it.scalars() == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("form", ["state", "pure dict", "pure dict of an accumulator", "bytes"])
def test_nnx_checkpoints(nnx, form, tmp_path):
    from jaxmetrics.nnx import Metric

    saved, fresh = (Metric(jm.mean, LOSS) for _ in range(2))
    saved.update(values=LOSS)
    state, path = nnx.state(fresh), tmp_path / "saved"
    if form == "state":  # The tree in which a plain variable holds the accumulator.
        checkpointing.save(path, nnx.State({"state": nnx.metrics.MetricState(saved.accumulator)}))
        state = checkpointing.restored(path, state)
    elif form == "pure dict":
        checkpointing.save(path, nnx.to_pure_dict(nnx.state(saved)))
        with ocp.StandardCheckpointer() as checkpointer:
            nnx.replace_by_pure_dict(state, checkpointer.restore(path))
    elif form == "bytes":
        stored = serialization.to_bytes(nnx.to_pure_dict(nnx.state(saved)))
        nnx.replace_by_pure_dict(state, serialization.from_bytes(nnx.to_pure_dict(state), stored))
    else:
        checkpointing.save(path, {"state": saved.accumulator})
        nnx.replace_by_pure_dict(state, checkpointing.restored(path, {"state": fresh.accumulator}))
    nnx.update(fresh, state)
    fresh.update(values=LOSS + 1)
    assert fresh.compute() == pytest.approx(1)


@pytest.mark.parametrize("way", ["update", "merge"])
@pytest.mark.parametrize("source", ["memory", "orbax", "old pickle", "plain variable"])
def test_nnx_takes_a_pure_dict_back(nnx, way, source, tmp_path):
    from jaxmetrics.nnx import Metric

    saved, fresh = (nnx.MultiMetric(loss=Metric(jm.mean, LOSS)) for _ in range(2))
    saved.update(values=LOSS)
    pure = nnx.to_pure_dict(nnx.state(saved))
    if source == "orbax":
        checkpointing.save(tmp_path / "saved", pure)
        pure = checkpointing.restored(tmp_path / "saved", nnx.to_pure_dict(nnx.state(fresh)))
    elif source == "old pickle":
        fresh.loss.state.del_metadata("structure")  # As release 0.2 pickled it.
        fresh = pickle.loads(pickle.dumps(fresh))
    elif source == "plain variable":
        nnx.update(fresh.loss, {"state": nnx.metrics.MetricState(fresh.loss.accumulator)})
    if way == "update":
        nnx.update(fresh, pure)
    else:
        fresh = nnx.merge(nnx.graphdef(fresh), pure)

    assert fresh.compute()["loss"] == pytest.approx(0.5)
    # So it can be a scan's carry, and its checkpoints are like any other's.
    assert jax.tree.structure(nnx.state(fresh)) == jax.tree.structure(nnx.state(saved))
    nnx.jit(lambda metrics: metrics.update(values=LOSS + 1))(fresh)
    assert fresh.compute()["loss"] == pytest.approx(1)


def test_nnx_pure_dict_is_a_scan_s_carry(nnx):
    from jaxmetrics.nnx import Metric

    graph, state = nnx.split(Metric(jm.mean, LOSS))

    def step(pure, values):
        metric = nnx.merge(graph, pure)
        metric.update(values=values)
        return nnx.to_pure_dict(nnx.state(metric)), None

    pure, _ = jax.lax.scan(step, nnx.to_pure_dict(state), STACKED["loss"])
    assert nnx.merge(graph, pure).compute() == pytest.approx(0.5)


def test_nnx_finds_the_partition_specs_of_a_model_that_holds_a_metric(nnx):
    from jaxmetrics.nnx import Metric

    model = nnx.Dict(weights=nnx.Param(jax.numpy.ones(3)), loss=Metric(jm.mean, LOSS))
    assert jax.tree.leaves(nnx.get_partition_spec(nnx.state(model))) == [jax.P()]


def test_nnx_merges_a_pure_dict_after_the_first_mask_of_cells(nnx):
    from jaxmetrics.nnx import Metric

    values, mask = STACKED["loss"].T, STACKED["mask"].T
    metric = Metric(jm.mean, values)
    nnx.jit(lambda metric: metric.update(values=values, mask=mask))(metric)
    merged = nnx.merge(nnx.graphdef(metric), nnx.to_pure_dict(nnx.state(metric)))
    np.testing.assert_allclose(merged.compute(), values.mean(axis=0, where=mask), 1e-6)


def test_nnx_gives_no_value_from_another_metric_s_pure_dict(nnx):
    from jaxmetrics.nnx import Metric

    saved, other = Metric(jm.mse, LOSS, LOSS), Metric(jm.mae, LOSS, LOSS)
    saved.update(labels=LOSS, logits=LOSS + 2)
    pure = nnx.to_pure_dict(nnx.state(saved))
    nnx.update(other, pure)
    assert np.isnan(other.compute())
    with pytest.raises(ValueError, match="Create it with the same arguments"):
        nnx.update(Metric(jm.mse, LOSS, LOSS, n_resamples=9, key=0), pure)


@pytest.mark.slow
def test_a_language_model_s_step_on_four_devices(nnx, tmp_path):
    from jaxmetrics.nnx import Metric

    rng = np.random.default_rng(0)
    tokens = np.where(rng.random((4, 8, 6)) < 0.8, rng.integers(7, size=(4, 8, 6)), -100)
    model = nnx.Embed(7, 7, rngs=nnx.Rngs(0))
    margin = jm.define_metric("margin", lambda _, logits: logits.max(-1) - logits.mean(-1))
    options = {"ignore_index": -100}
    metrics = {
        "loss": jm.on(jm.mean, "loss"),
        "accuracy": jm.on(jm.accuracy, "labels", "logits", **options),
        "perplexity": jm.on(jm.perplexity, "labels", "logits", from_logits=True, **options),
        "margin": jm.on(margin, "labels", "logits", **options),
    }

    def outputs(model, labels):
        logits = model(np.arange(48).reshape(8, 6) % 7)
        return {"labels": labels, "logits": logits, "loss": (labels >= 0).mean()}

    def tracker():
        return Metric(
            metrics, jax.eval_shape(partial(outputs, model), tokens[0]), n_resamples=99, key=0
        )

    @nnx.jit
    def step(model, tracked, labels):
        tracked.update(**outputs(model, labels))

    batches = [jax.device_put(x, jax.NamedSharding(device_mesh(), jax.P("data"))) for x in tokens]
    first, second = tracker(), tracker()
    for labels in batches[:2]:
        step(model, first, labels)
    checkpointing.save(tmp_path / "saved", nnx.state(first))
    nnx.update(second, checkpointing.restored(tmp_path / "saved", nnx.state(second)))
    for labels in batches[2:]:
        step(model, second, labels)

    second.check()
    real = tokens >= 0
    logits = np.broadcast_to(outputs(model, tokens[0])["logits"], (*tokens.shape, 7))[real]
    expected = {
        "loss": real.mean(),
        "accuracy": np.mean(logits.argmax(-1) == tokens[real]),
        "perplexity": np.exp(
            optax.softmax_cross_entropy_with_integer_labels(logits, tokens[real]).mean()
        ),
        "margin": np.mean(logits.max(-1) - logits.mean(-1)),
    }
    assert second.scalars() == pytest.approx({k: float(x) for k, x in expected.items()}, 1e-5)
    found = second.accumulator.intervals()
    assert found["perplexity"].low < expected["perplexity"] < found["perplexity"].high
    assert np.isnan(found["loss"].low)
