"""Inside `shard_map`, each device gets the result of its own rows alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers.accumulating import device_mesh

pytestmark = pytest.mark.plumbing

RNG, ROWS = np.random.default_rng(0), 24
TRUTH = np.arange(ROWS) % 2
SCORES = RNG.random((4, ROWS), np.float32)
FEW = {"n_resamples": 19}


def on_each_device(function):
    def of_shard(x):
        return jax.tree.map(lambda leaf: leaf[None], function(x[0]))

    by_device = jax.P("data")
    return jax.jit(
        jax.shard_map(of_shard, mesh=device_mesh(), in_specs=by_device, out_specs=by_device)
    )


def ids(x, count):
    return (count * x).astype(jnp.int32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jm.bootstrap(0, jm.auroc, TRUTH, x, **FEW),
        lambda x: jm.influence(jm.mse, TRUTH, x),
        lambda x: jm.influence(jm.derive("scaled", lambda m: x[0] * m, jm.mean), SCORES[0]),
    ],
    ids=["bootstrap", "influence", "formula"],
)
def test_no_device_s_influence_is_added_to_another_s(function):
    last = jax.tree.map(lambda x: x[-1], on_each_device(function)(SCORES))
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-6), last, jax.jit(function)(SCORES[-1])
    )


def accumulated_by_token(x):
    tokens = x.reshape(4, -1)
    new = jm.Accumulator.create(partial(jm.std, pooled=True), tokens, key=0, grouped=True, **FEW)
    return new.update(tokens, groups=ids(tokens, 5)).intervals()


def split(x):
    metrics = {
        "per": jm.per(jm.on(jm.mean, "x"), "id", [0, 1]),
        "mean_over": jm.mean_over(jm.on(jm.mean, "x"), "id"),
    }
    return jm.bootstrap(0, metrics, {"x": x, "id": ids(x, 5)}, **FEW)


ENTRY_POINTS = {
    "only the key varies": lambda x: jm.bootstrap(ids(x, 99)[0], jm.std, SCORES[0], **FEW),
    "only groups vary": lambda x: jm.bootstrap(0, jm.f1, TRUTH, SCORES[0], groups=ids(x, 5), **FEW),
    "compare": lambda x: jm.compare(0, jm.mse, TRUTH, {"a": x, "b": SCORES[0]}, **FEW),
    "subgroups": lambda x: jm.subgroups(0, jm.mean, x, by=TRUTH, strata=TRUTH, **FEW),
    "per and mean_over": split,
    "delong": lambda x: jm.delong(TRUTH, x),
    "accumulator": accumulated_by_token,
}


@pytest.mark.parametrize("function", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_an_entry_point_needs_nothing_of_the_other_devices(function):
    assert "psum" not in str(on_each_device(function).trace(SCORES).jaxpr)
