"""Any split into batches and shards equals one call, for every metric."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests.helpers.accumulating import device_mesh, scanned
from tests.helpers.breadth import only, sampled
from tests.helpers.catalogue import TASKS
from tests.helpers.together import packed, together

DEVICES, STEPS, BATCH = 4, 3, 24
ROWS = DEVICES * STEPS * BATCH


def random_split(rng, rows):
    """The place of each row among padded batches, of which one device's and one more are empty."""
    open_batches = rng.permutation(DEVICES * STEPS - STEPS)[1:]
    places = (open_batches[:, None] * BATCH + np.arange(BATCH)).ravel()
    shift = rng.integers(DEVICES) * STEPS * BATCH
    return (rng.choice(places, rows, replace=False) + shift) % ROWS


def spread(x, places):
    padding = np.nan if x.dtype.kind == "f" else False if x.dtype == bool else -99
    padded = np.full((ROWS, *x.shape[1:]), padding, x.dtype)
    padded[places] = x
    return padded.reshape(DEVICES * STEPS, BATCH, *x.shape[1:])


@sampled(
    "binary_logits",
    "multiclass",
    only("multilabel", jm.f1, jm.auroc),
    "multioutput",
    "values",
    "own",
    "named",
    "tokens",
    "curves",
    "robust",
    "retrieval",
    "slices",
    "units",
)
@pytest.mark.plumbing
def test_padded_batches_on_four_devices_match_the_oracle(task):
    rows = 80
    data = task.data(rows)
    rng = np.random.default_rng(1)
    weights = rng.integers(0, 9, rows) / 4
    expected = task.expected(*data, sample_weight=weights)

    @jax.jit
    @functools.partial(jax.shard_map, mesh=device_mesh(), in_specs=P("data"), out_specs=P())
    def evaluate(weights, mask, *batches):
        like = packed(task.functions(), *(x[0] for x in batches))
        batches = packed(task.functions(), *batches)
        acc = jm.Accumulator.create(task.functions(), *like, capacity=rows, axis_name="data")
        return scanned(acc, *batches, sample_weight=weights, mask=mask).all_reduce().compute()

    for _ in range(5):
        places = random_split(rng, rows)
        split = (spread(x, places) for x in (weights, np.ones(rows, bool), *data))
        task.check(evaluate(*split), expected)


@pytest.mark.parametrize(("name", "x64"), [("binary", False), ("regression", True)])
def test_uneven_host_batches_and_merges_equal_one_call(name, x64):
    task = TASKS[name].core()
    data = task.data(60)
    rng = np.random.default_rng(2)
    with jax.enable_x64(x64):
        expected = together(task.functions(), *data)
        empty = jm.Accumulator.create(task.functions(), *data, capacity=60)
        for _ in range(5):
            parts = [empty] * 3
            for rows in np.split(rng.permutation(60), np.sort(rng.integers(0, 61, 6))):
                i = rng.integers(3)
                parts[i] = parts[i].update(*(x[rows] for x in data))
            actual = parts[0].merge(parts[1].merge(parts[2])).compute()
            assert list(actual) == list(expected)
            for metric, value in expected.items():
                assert np.asarray(actual[metric]).dtype == np.asarray(value).dtype
                np.testing.assert_allclose(actual[metric], value, 1e-12 if x64 else 2e-6)
