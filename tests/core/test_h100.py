"""The main entry points, compiled for an H100 with no device. `python tasks.py h100` runs this."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest

import jaxmetrics as jm
from benchmarks import h100
from tests.core.test_gpu_lowering import accumulated, clustered, compared, resampled

pytestmark = pytest.mark.skipif(
    not (h100.is_available() or os.environ.get("REQUIRE_CUDA_PLUGIN")),
    reason="needs JAX's CUDA plugin: python tasks.py h100",
)

ROWS = 100_000
GIB = 2**30
LABELS, SCORES = (jax.ShapeDtypeStruct((ROWS,), dtype) for dtype in (jnp.int32, jnp.float32))
BINARY = [jm.auroc, jm.average_precision, jm.calibration_error, jm.f1, jm.log_loss]


def influences(metrics, *data):
    return [jm.influence(metric, *data) for metric in metrics]


def weighted_calls(metrics, y_true, y_pred):
    return [metric(y_true, y_pred, sample_weight=y_pred) for metric in metrics]


def of_classes(metric, count):
    return functools.partial(metric, num_classes=count)


def assert_suits_a_gpu(program):
    assert program.ptx
    assert program.compare_and_swaps == 0
    assert "callback" not in program.text
    lines = program.text.splitlines()
    assert not [x for x in lines if " sort(" in x and "_replicates" in x]
    products = [x for x in lines if " dot(" in x or "cublas" in x]
    assert all("highest" in x.lower() for x in products), "a matmul that TF32 may round"
    assert program.temporaries < 2 * GIB


@pytest.mark.parametrize(
    ("entry", "metrics", "data"),
    [
        (resampled, BINARY, (LABELS, SCORES)),
        (clustered, [jm.auroc, jm.mcc], (LABELS, SCORES)),
        (compared, [jm.r2, jm.spearman], (SCORES, SCORES)),
        (accumulated, [jm.auroc, jm.calibration_error, jm.f1], (LABELS, SCORES)),
        (weighted_calls, [jm.binned_auroc, jm.auroc], (LABELS, SCORES)),
        (weighted_calls, [of_classes(jm.confusion_matrix, 100)], (LABELS, LABELS)),
        (influences, [jm.auroc], (LABELS, SCORES)),
    ],
)
def test_an_entry_point_compiles_to_what_a_gpu_does_well(entry, metrics, data):
    assert_suits_a_gpu(h100.compile_for_h100(functools.partial(entry, metrics), *data))


def test_a_scatter_of_bytes_would_be_seen():
    program = h100.compile_for_h100(lambda x: jnp.zeros(9, jnp.uint8).at[x].add(1), LABELS)
    assert program.compare_and_swaps > 0


def test_a_thousand_cells_are_drawn_in_one_loop():
    labels = jax.ShapeDtypeStruct((10**6,), jnp.int32)
    work = functools.partial(jm.bootstrap, 0, of_classes(jm.accuracy, 32), method="percentile")
    program = h100.compile_for_h100(work, labels, labels)
    assert_suits_a_gpu(program)
    assert program.open_loops == 1


def test_auroc_moves_few_bytes():
    program = h100.compile_for_h100(functools.partial(resampled, jm.auroc), LABELS, SCORES)
    moved = sum(step.runs * step.bytes_moved for step in program.kernels)
    assert 0.5 < moved / (ROWS * 9999) < 30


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
