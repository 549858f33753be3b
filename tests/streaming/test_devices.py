"""Accumulators on four devices, where each row must count exactly once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests.helpers.accumulating import assert_close, device_mesh, scanned
from tests.helpers.catalogue import TASKS

pytestmark = pytest.mark.plumbing

TASK = TASKS["regression"].where(lambda case: case.name in ("r2", "spearman"))
DATA = TASK.data(96)
EXPECTED = TASK.expected(*DATA)
BATCHES = [tuple(x[start : start + 32] for x in DATA) for start in (0, 32, 64)]
WHOLE, SPLIT = P(), P("data")


def create(axis_name="data", capacity=96, **options):
    functions = TASK.functions()
    return jm.Accumulator.create(
        functions, *DATA, capacity=capacity, axis_name=axis_name, **options
    )


def on_devices(function, in_specs=(WHOLE, SPLIT, SPLIT), out_specs=WHOLE, mesh=None, **options):
    mesh = mesh or device_mesh()
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    )


def update_and_reduce(acc, *batch):
    return acc.update(*batch).all_reduce()


def test_padding_is_not_counted():
    truth, decisions = np.array([1, 0, 1, 1, 0, 0, 0, 0]), np.array([1, 0, 1, 1, 1, 0, 0, 0])

    def accuracy(y, p, mask):
        acc = jm.Accumulator.create(jm.accuracy, y, p, axis_name="data")
        return acc.update(y, p, mask=mask).all_reduce().compute()["accuracy"]

    assert on_devices(accuracy, SPLIT)(truth, decisions, np.arange(8) < 5) == pytest.approx(0.8)


def test_two_of_four_devices_are_empty():
    def pearson(x, y, mask):
        acc = jm.Accumulator.create(jm.pearson, x, y, axis_name="data")
        return acc.update(x, y, mask=mask).all_reduce().compute()["pearson"]

    nothing = [np.nan, np.nan]
    x, y = np.array([[nothing, [1, 2], nothing, [4, 7]], [nothing, [1, 3], nothing, [2, 9]]])
    np.testing.assert_allclose(jax.pmap(pearson, "data")(x, y, x == x), [0.893912] * 4, 1e-6)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.slow
def test_reducing_at_every_step_counts_each_row_once(check_vma):
    step = on_devices(update_and_reduce, check_vma=check_vma)
    acc = create(n_resamples=400, key=0)
    for batch in BATCHES:
        acc = step(acc, *batch)
    assert not acc.overflowed
    results = acc.intervals()
    assert_close({name: result.estimate for name, result in results.items()}, EXPECTED)
    alone = create(n_resamples=400, key=1).update(*DATA).intervals()
    for name, result in results.items():
        assert result.std_error == pytest.approx(float(alone[name].std_error), rel=0.2)


def test_devices_draw_apart_and_a_shared_key_is_noticed_after_reducing():
    x = np.random.default_rng(0).normal(size=50)
    step, rows = on_devices(update_and_reduce, (P(), SPLIT)), np.tile(x, 4)
    first, second, third = (
        step(jm.Accumulator.create(jm.mean, x, axis_name="data", n_resamples=999, key=key), rows)
        for key in (0, 0, 1)
    )
    assert first.intervals()["mean"].std_error == pytest.approx(x.std() / np.sqrt(200), rel=0.07)
    assert np.isnan(first.merge(second).intervals()["mean"].low)
    assert np.isfinite(first.merge(third).intervals()["mean"].low)


@pytest.mark.parametrize(
    "go_on",
    [
        lambda acc, *batch: acc.update(*batch).all_reduce().all_reduce(),
        lambda acc, *batch: acc.merge(acc.reset().update(*batch)).all_reduce(),
        lambda acc, *batch: acc.merge(acc.reset().update(*batch).all_reduce()),
        lambda acc, *batch: scanned(
            lax.pcast(acc.all_reduce(), "data", to="varying"), *(x.reshape(2, -1) for x in batch)
        ).all_reduce(),
    ],
    ids=["reduced twice", "merged then reduced", "reduced then merged", "as a carry"],
)
@pytest.mark.slow
def test_rows_brought_in_from_outside_count_once(go_on):
    acc = create().update(*BATCHES[0]).update(*BATCHES[1])
    assert_close(on_devices(go_on)(acc, *BATCHES[2]).compute(), EXPECTED)


def test_pmap_keeps_an_accumulator_on_each_device_between_steps():
    shards = [tuple(x.reshape(4, -1) for x in batch) for batch in BATCHES]
    update = jax.pmap(jm.Accumulator.update, "data")
    merge = jax.pmap(jm.Accumulator.merge, "data")
    reduce = jax.pmap(jm.Accumulator.all_reduce, "data")
    compute = jax.pmap(jm.Accumulator.compute)
    empty = jax.pmap(lambda _: create(), "data")(np.arange(4))
    early = reduce(update(update(empty, *shards[0]), *shards[1]))
    assert_close(compute(reduce(update(early, *shards[2]))), EXPECTED)
    late = update(empty, *shards[2])
    assert_close(compute(reduce(merge(early, late))), EXPECTED)
    assert_close(compute(merge(early, reduce(late))), EXPECTED)


def test_rows_added_outside_are_not_counted_on_every_device():
    acc = jm.Accumulator.create(jm.mean, 0.0, axis_name="data").update(np.zeros(8))
    step = jax.pmap(lambda *x: update_and_reduce(*x).compute()["mean"], "data", in_axes=(None, 0))
    # Unlike shard_map, pmap does not tell that the devices hold copies.
    assert np.isnan(step(acc, np.ones((4, 2)))).all()


def test_vmap_serves_as_an_axis():
    shards = (jnp.reshape(x, (3, -1)) for x in DATA)
    evaluate = jax.vmap(lambda *x: update_and_reduce(create(), *x).compute(), axis_name="data")
    assert_close(jax.jit(evaluate)(*shards), EXPECTED)


@pytest.mark.parametrize("axis_name", ["data", ("data", "model")])
def test_a_mesh_of_two_axes(axis_name):
    mesh = device_mesh(AxisType.Explicit, data=2, model=2)
    data = jax.device_put(DATA, NamedSharding(mesh, P(axis_name)))
    step = on_devices(update_and_reduce, (P(), P(axis_name), P(axis_name)), mesh=mesh)
    assert_close(step(create(axis_name), *data).compute(), EXPECTED)


def test_capacity_counts_the_rows_of_all_devices():
    acc = on_devices(update_and_reduce)(create(capacity=95), *DATA)
    assert acc.overflowed
    assert np.isnan(acc.compute()["spearman"])
    assert acc.compute()["r2"] == pytest.approx(EXPECTED["r2"])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batches_under_plain_jit_need_no_axis(kind):
    with jax.set_mesh(device_mesh(kind)):
        batches = jax.device_put([x.reshape(3, -1) for x in DATA], P(None, "data"))
        acc = jax.jit(scanned)(create(None, n_resamples=4, key=0), *batches)
        assert_close(acc.compute(), EXPECTED)
        assert np.isfinite(acc.intervals()["spearman"].low)
