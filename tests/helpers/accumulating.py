"""Helpers for the tests of accumulators."""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh


def device_mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"data": 4}
    devices = np.array(jax.devices()).reshape(tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def scanned(acc, *batches, **per_row):
    """Update with each batch along the leading axis."""

    def step(acc, batch):
        return acc.update(*batch[0], **batch[1]), None

    return jax.lax.scan(step, acc, (batches, per_row))[0]


def stored(acc):
    """The arrays, by the names that a checkpoint gives them."""
    leaves = jax.tree.leaves_with_path(acc)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def assert_same_bits(first, second):
    np.testing.assert_equal(jax.device_get(stored(first)), jax.device_get(stored(second)))


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert not np.isnan(value).any(), name
        np.testing.assert_allclose(actual[name], value, tolerance, err_msg=name)
