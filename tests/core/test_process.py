"""Limits on size, and sharing a process with other code."""

import gc
import inspect
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics._src.core import programs
from jaxmetrics._src.core.limits import MAX_CLASSES, MAX_ROWS
from tests.helpers import oracles
from tests.helpers.catalogue import CASES, TASKS
from tests.helpers.together import together

pytestmark = pytest.mark.plumbing


def vast(*shape):
    """An array that takes no memory until it is copied."""
    return np.broadcast_to(np.int8(0), shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(jm.mean, vast(MAX_ROWS + 1)), "x has 1,073,741,825 rows.*Accumulator"),
        (partial(jm.mean, range(10**12)), "rows; the limit"),
        (partial(jm.f1, [0], [0], num_classes=MAX_CLASSES + 1), "num_classes must be"),
        (partial(jm.f1, [0], vast(1, MAX_CLASSES + 1)), "number of columns of y_pred"),
        (partial(jm.confusion_matrix, [0], [0], num_classes=10**5), "confusion matrix would hold"),
        (partial(jm.binned_auroc, [0], vast(1, 10**5)), "bins would hold.*Use auroc"),
        (partial(jm.calibration_error, [0], [0.5], n_bins=10**9), "n_bins must be"),
        (partial(jm.auroc, vast(2**20), vast(2**20, 2**11), average="micro"), "micro"),
        (partial(jm.top_k_mean_curve, vast(2**20, 2**20)), "size of labels"),
    ],
)
def test_sizes_past_the_limits_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_many_classes_need_little_memory():
    rows, classes = 50_000, 1_000
    metrics = {"accuracy": jm.accuracy, "f1": jm.f1, "mcc": jm.mcc, "kappa": jm.cohen_kappa}
    data = jax.ShapeDtypeStruct((rows,), "int32"), jax.ShapeDtypeStruct((rows, classes), "float32")
    compiled = jax.jit(partial(together, metrics)).lower(*data).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * rows * classes


def test_importing_starts_no_backend():
    # JAX refuses this setting once a backend has started.
    code = "import jax, jaxmetrics; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_threads_get_their_own_values_and_precision():
    def score(seed):
        truth, scores = TASKS["binary"].data(100 + seed, seed)
        with jax.enable_x64(seed % 2 == 1):
            value = jm.brier(truth, scores)
            assert jax.config.jax_enable_x64 == (seed % 2 == 1)
        assert value.dtype == ("float64" if seed % 2 else "float32")
        return float(value) - oracles.brier(truth, scores, None)

    with ThreadPoolExecutor(8) as pool:
        assert np.abs(list(pool.map(score, range(64)))).max() < 1e-6


def test_new_lengths_and_partials_share_a_program():
    before = programs._slot.cache_info().misses
    for rows in range(1, 200):
        f1 = partial(jm.f1, threshold=rows / 200, zero_division=float("nan"))
        assert f1(np.ones(rows, int), np.ones(rows)) == 1
    assert programs._slot.cache_info().misses <= before + 1


def test_old_programs_are_freed():
    def kernel(static, x):
        return x + 1

    programs.run(kernel, None, np.ones(3))
    alive = weakref.ref(kernel)
    del kernel
    for static in range(programs.PROGRAMS_KEPT):
        programs._slot(static)
    gc.collect()
    assert alive() is None


def test_the_catalogue_holds_every_metric():
    public = {getattr(jm, name) for name in jm.__all__}
    public -= {
        jm.on,
        jm.define_metric,
        jm.derive,
        jm.python_metric,
        jm.per,
        jm.mean_over,
    }  # These make metrics.
    metrics = {f for f in public if f.__module__.startswith("jaxmetrics._src.metrics.")}
    assert metrics == {case.metric for _, case in CASES if inspect.isfunction(case.metric)}


def test_declared_results():
    assert inspect.signature(jm.auroc).return_annotation is jax.Array
    bounds = jm.binned_auroc([0, 1], [0.2, 0.7])
    assert inspect.signature(jm.binned_auroc).return_annotation is type(bounds)
