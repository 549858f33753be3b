"""Every entry point under JAX's modes, and how often each waits for the device."""

import contextlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers import entry_points

pytestmark = pytest.mark.plumbing

Y, P, Q = np.random.default_rng(0).random((3, 40))
IDS = np.arange(40) // 2
FEW = {"n_resamples": 19}


def ends(found):
    return found.estimate, found.low, found.high


def accumulated(y, p, ids=None):
    acc = jm.Accumulator.create(jm.mse, y, p, key=0, grouped=ids is not None, **FEW)
    return acc.update(y, p, groups=ids)


def checked(y, p, q, ids):
    acc = accumulated(y, p)
    acc.check()
    return acc.scalars(), ends(acc.intervals()["mse"])


def checkpoints(y, p, q, ids):
    board = jm.Accumulator.compare({"p": accumulated(y, p, ids), "q": accumulated(y, q, ids)})
    return ends(board.differences["q", "p"]["mse"])


def compared(y, p, q, ids):
    return ends(jm.compare(0, jm.mse, y, {"p": p, "q": q}, **FEW).differences["q", "p"]["mse"])


def in_slices(y, p, q, ids):
    metric = jm.per(jm.on(jm.mse, "y", "p"), "ids", values=[0, 1])
    return metric({"y": y, "p": p, "ids": ids})


def over_units(y, p, q, ids):
    return jm.mean_over(jm.on(jm.mse, "y", "p"), "ids")({"y": y, "p": p, "ids": ids})


ANYWHERE = {
    "call": lambda y, p, q, ids: jm.mse(y, p),
    "influence": lambda y, p, q, ids: jm.influence(jm.mse, y, p),
    "bootstrap": lambda y, p, q, ids: ends(jm.bootstrap(0, jm.mse, y, p, **FEW)),
    "compare": compared,
    "accumulator": checked,
    "checkpoints": checkpoints,
    "per": in_slices,
    "mean_over": over_units,
}
ON_THE_HOST = {
    "subgroups": lambda y, p, q, ids: entry_points.subgroups(jm.mse, y, p),
    "benchmark": lambda y, p, q, ids: entry_points.benchmark(jm.mse, y, p),
    "delong": lambda y, p, q, ids: ends(jm.delong(y > 0.5, p)),
}
CALLS = ANYWHERE | ON_THE_HOST
MODES = {
    "debug_nans": partial(jax.debug_nans, True),
    "disable_jit": jax.disable_jit,
    "transfer_guard": partial(jax.transfer_guard, "disallow"),
}


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jax.device_get(tree))])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_a_mode_changes_no_result(name, mode):
    data = jax.device_put((Y, P, Q, IDS)) if name in ANYWHERE else (Y, P, Q, IDS)
    expected = flat(CALLS[name](*data))
    with MODES[mode]():
        found = CALLS[name](*data)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(flat(found), expected, 1e-6)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_x64_of_one_thread_gives_float64(name):
    expected = flat(CALLS[name](Y, P, Q, IDS))
    with jax.enable_x64(True):
        found = flat(CALLS[name](Y, P, Q, IDS))
    assert found.dtype == np.float64
    assert np.isfinite(found).all()
    assert found[0] == pytest.approx(expected[0], 1e-4)  # The resamples may differ.


@contextlib.contextmanager
def copies_to_the_host():
    """A transfer guard sees none on a CPU, so each way to read a JAX array is watched."""
    read, kind = [], type(jnp.zeros(1))

    def watched(function):
        def call(x, *args, **options):
            if isinstance(x, kind):
                read.append(x.shape)
            return function(x, *args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "_value", property(watched(kind._value.fget)))
        for name in "asarray", "array":
            patch.setattr(np, name, watched(getattr(np, name)))
        yield read


@pytest.mark.parametrize("read", ["asarray", "float", "device_get"])
def test_a_copy_would_be_seen(read):
    with copies_to_the_host() as copies:
        {"asarray": np.asarray, "float": float, "device_get": jax.device_get}[read](jnp.ones(()))
    assert copies


@pytest.mark.parametrize("name", ["call", "influence", "per", "mean_over"])
def test_a_metric_of_jax_arrays_copies_nothing_to_the_host(name):
    data = jax.device_put((Y, P, Q, IDS))
    with copies_to_the_host() as copies:
        CALLS[name](*data)
    assert not copies


def test_nor_does_an_update_a_merge_or_compute():
    y, p, ids = jax.device_put((Y, P, IDS))
    acc, grouped = accumulated(y, p), accumulated(y, p, ids)
    with copies_to_the_host() as copies:
        acc.update(y, p).merge(acc).compute()
        grouped.update(y, p, groups=ids).compute()  # Its `merge` reads the keys, to compare them.
    assert not copies


@pytest.mark.parametrize("name", ["bootstrap", "compare"])
def test_resampling_leaves_the_rows_on_the_device(name):
    data = jax.device_put((Y, P, Q, IDS))
    with copies_to_the_host() as copies:
        CALLS[name](*data)
    assert not [shape for shape in copies if len(Y) in shape]


def test_results_lie_beside_sharded_data():
    devices = jax.devices()[2:4]
    rows = jax.NamedSharding(jax.sharding.Mesh(devices, "rows"), jax.P("rows"))
    y, p = jax.device_put((Y, P), rows)
    assert jm.bootstrap(0, jm.mse, y, p, **FEW).low.devices() == set(devices)


AT_THE_END = """
import atexit, threading, jax, numpy as np, jaxmetrics as jm

def report():
    print(jm.bootstrap(0, jm.mean, np.arange(5.0), n_resamples=19).estimate)

def outlive():
    threading.main_thread().join()
    report()
    live = []
    for _ in range(3):
        jax.clear_caches()
        report()
        live.append(len(jax.devices()[0].client.live_executables()))
    print(live[0] == live[-1])

atexit.register(report)
threading.Thread(target=outlive).start()
"""


@pytest.mark.slow
def test_a_bootstrap_runs_after_the_main_thread_and_clearing_caches_frees_its_programs():
    printed = subprocess.check_output(
        [sys.executable, "-c", AT_THE_END], cwd=Path(__file__).parents[2]
    )
    assert printed.split() == [b"2.0"] * 4 + [b"True", b"2.0"]
