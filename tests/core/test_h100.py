"""The main entry points, compiled for an H100 with no device. `python tasks.py h100` runs this."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import subjaxprs

import jaxmetrics as jm
from benchmarks.gpu import h100
from jaxmetrics._src.core import backends
from tests.core.test_gpu_lowering import accumulated, clustered, compared, resampled
from tests.helpers.catalogue import TASKS
from tests.helpers.together import packed

pytestmark = pytest.mark.skipif(
    not (h100.is_available() or os.environ.get("REQUIRE_CUDA_PLUGIN")),
    reason="needs JAX's CUDA plugin: python tasks.py h100",
)

ROWS, VAST = 100_000, 10**8
GIB = 2**30
LABELS, SCORES = (jax.ShapeDtypeStruct((ROWS,), dtype) for dtype in (jnp.int32, jnp.float32))
BINARY = [jm.auroc, jm.average_precision, jm.calibration_error, jm.f1, jm.log_loss]


def influences(metrics, *data):
    return [jm.influence(metric, *data) for metric in metrics]


def weighted_calls(metrics, y_true, y_pred):
    return [metric(y_true, y_pred, sample_weight=y_pred) for metric in metrics]


def by_id(metric, y_true, y_pred):
    return metric({"y": y_true, "p": y_pred, "id": y_true[::-1]})


def two_delongs(_, y_true, y_pred):
    return jm.delong(y_true, y_pred, y_pred[::-1])


def updated(metrics, *data, groups=None, n_resamples=1000, capacity=None):
    options = {"n_resamples": n_resamples, "key": 0, "grouped": groups is not None}
    return jm.Accumulator.create(metrics, *data, capacity=capacity, **options).update(
        *data, groups=groups
    )


def of_classes(metric, count):
    return functools.partial(metric, num_classes=count)


def assert_suits_a_gpu(program, gib=2):
    assert program.ptx
    assert program.compare_and_swaps == 0
    assert "callback" not in program.text
    lines = program.text.splitlines()
    assert not [x for x in lines if " sort(" in x and "_replicates" in x]
    products = [x for x in lines if " dot(" in x or "cublas" in x]
    assert all("highest" in x.lower() for x in products), "a matmul that TF32 may round"
    assert program.temporaries < gib * GIB


@pytest.mark.parametrize(
    ("entry", "metrics", "data"),
    [
        (resampled, BINARY, (LABELS, SCORES)),
        (compared, [jm.r2, jm.spearman], (SCORES, SCORES)),
        (accumulated, [jm.auroc, jm.calibration_error, jm.f1], (LABELS, SCORES)),
        (weighted_calls, [of_classes(jm.confusion_matrix, 100)], (LABELS, LABELS)),
    ],
)
def test_an_entry_point_compiles_to_what_a_gpu_does_well(entry, metrics, data):
    assert_suits_a_gpu(h100.compile_for_h100(functools.partial(entry, metrics), *data))


@pytest.mark.parametrize(
    ("entry", "metrics", "gib"),
    [
        (weighted_calls, [jm.binned_auroc, jm.auroc], 8),
        (resampled, jm.auroc, 8),
        (clustered, [jm.auroc, jm.mcc], 16),
        (compared, jm.auroc, 12),
        (by_id, functools.partial(resampled, jm.per(jm.on(jm.mean, "p"), "id", range(8))), 8),
        (by_id, jm.mean_over(jm.on(jm.auroc, "y", "p"), "id"), 12),
        (influences, [jm.auroc], 12),
        (two_delongs, None, 8),
        (updated, [jm.f1], 8),
    ],
    ids=[
        "call",
        "rows",
        "groups and strata",
        "compare",
        "per",
        "mean_over",
        "influence",
        "delong",
        "update",
    ],
)
def test_temporaries_stay_linear_on_a_hundred_million_rows(entry, metrics, gib):
    """8 GiB are 86 bytes a row. Anything that grew faster than the rows would take far more."""
    data = (jax.ShapeDtypeStruct((VAST,), x.dtype) for x in (LABELS, SCORES))
    assert_suits_a_gpu(h100.compile_for_h100(functools.partial(entry, metrics), *data), gib)


def test_an_update_never_waits_for_the_host():
    def step(labels, scores, documents):
        table = {"y": labels, "p": scores}
        by_token = [
            jm.on(jm.r2, "y", "p", pooled=True),
            jm.on(jm.binned_auroc, "y", "p", pooled=True),
        ]
        by_row = [jm.r2, functools.partial(jm.accuracy, labels=[3, 5, 9])]
        rows = labels.ravel(), documents.ravel()
        return updated(by_token, table, groups=documents), updated(by_row, *rows)

    tokens = (jax.ShapeDtypeStruct((8, 512), x.dtype) for x in (LABELS, SCORES, LABELS))
    program = h100.compile_for_h100(step, *tokens)
    assert_suits_a_gpu(program)
    assert program.open_loops == 0
    assert " conditional(" not in program.text


def waits(function, *arrays):
    """The loops of unknown length and the branches in the form that an accelerator runs.

    A `searchsorted`, or a `fori_loop` with fixed bounds, is a `scan`, whose length XLA knows.
    """

    def inside(jaxpr):
        names = [x.primitive.name for x in jaxpr.eqns if "branches_platforms" not in x.params]
        yield from (name for name in names if name in ("while", "cond"))
        for part in subjaxprs(jaxpr):
            yield from inside(part)

    with backends.platform(backends.ACCELERATOR):
        return list(inside(jax.make_jaxpr(function)(*arrays).jaxpr))


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_nor_does_that_of_any_other_metric(task):
    """Compiling them all would take minutes, and their traces tell as much."""

    def step(*data):
        metrics = task.core().functions()
        return updated(metrics, *packed(metrics, *data), capacity=64, n_resamples=9)

    assert not waits(step, *task.data())


def test_a_wait_would_be_seen():
    assert "while" in waits(functools.partial(resampled, jm.mean), SCORES)


def test_a_scatter_of_bytes_would_be_seen():
    program = h100.compile_for_h100(lambda x: jnp.zeros(9, jnp.uint8).at[x].add(1), LABELS)
    assert program.compare_and_swaps > 0


def test_a_thousand_cells_are_drawn_in_one_loop():
    labels = jax.ShapeDtypeStruct((10**6,), jnp.int32)
    work = functools.partial(
        jm.bootstrap, 0, of_classes(jm.accuracy, 32), method="percentile", pairable=False
    )
    program = h100.compile_for_h100(work, labels, labels)
    assert_suits_a_gpu(program)
    assert program.open_loops == 1


def test_auroc_moves_few_bytes():
    program = h100.compile_for_h100(functools.partial(resampled, jm.auroc), LABELS, SCORES)
    moved = sum(step.runs * step.bytes_moved for step in program.kernels)
    assert 0.5 < moved / (ROWS * 9999) < 19.4


def sorts_of_whole_lists(function, dtype=jnp.float32):
    lists = jax.ShapeDtypeStruct((1000, 4096), dtype)
    program = h100.compile_for_h100(function, lists, lists)
    assert_suits_a_gpu(program)
    return [x for x in program.text.splitlines() if " sort(" in x and "4096]" in x]


@pytest.mark.parametrize(
    "metric", [jm.ndcg, jm.mrr, jm.precision_at_k, jm.recall_at_k, jm.average_precision_at_k]
)
def test_the_head_of_a_list_is_found_without_sorting_it(metric):
    assert not sorts_of_whole_lists(functools.partial(metric, k=10))


def test_nor_is_a_list_of_float64_sorted():
    with jax.enable_x64(True):
        assert not sorts_of_whole_lists(functools.partial(jm.ndcg, k=16), jnp.float64)


def test_a_sort_of_whole_lists_would_be_seen():
    assert sorts_of_whole_lists(jm.ndcg)


def test_the_caller_s_function_leaves_room_for_a_model():
    def median_gap(x):
        return jnp.median(x[:, 0] - x[:, 1:].max(axis=1))

    data = jax.ShapeDtypeStruct((10_000, 64), jnp.float32)
    program = h100.compile_for_h100(functools.partial(resampled, median_gap), data)
    assert program.temporaries < GIB
