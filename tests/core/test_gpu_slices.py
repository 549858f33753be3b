"""Slices and units in the form that a GPU runs. `python tasks.py h100` compiles them for one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from benchmarks.gpu import h100
from jaxmetrics._src.core import backends
from tests.core import test_h100
from tests.core.test_gpu_lowering import operations, resampled, single_calls
from tests.helpers.catalogue import TASKS
from tests.helpers.together import together

pytestmark = pytest.mark.plumbing

ROWS = 5000
AUROC, LOSS = jm.on(jm.auroc, "y", "p"), jm.on(jm.log_loss, "y", "p")
OTHERS = {
    "f1": jm.on(jm.f1, "y", "p"),
    "std": jm.on(jm.std, "p"),
    "total": jm.on(jm.total, "p"),
    "maximum": jm.on(jm.maximum, "p"),
    "threshold": jm.on(jm.choose_threshold, "y", "p", precision=0.9),
}


def in_slices(**metrics):
    return {name: jm.per(metric, "ids", range(50)) for name, metric in metrics.items()}


def over_units(**metrics):
    return {f"{name} of units": jm.mean_over(metric, "ids") for name, metric in metrics.items()}


def accumulated(metrics, table):
    acc = jm.Accumulator.create(metrics, table, n_resamples=9, key=0).update(table)
    return acc.compute(), acc.intervals()


every_entry_point = pytest.mark.parametrize(
    ("entry", "metrics"),
    [
        (
            single_calls,
            in_slices(auroc=AUROC, **OTHERS) | over_units(ndcg=jm.on(jm.ndcg, "y", "p")),
        ),
        (accumulated, in_slices(loss=LOSS, f1=OTHERS["f1"])),
        (resampled, in_slices(auroc=AUROC, loss=LOSS)),
        (resampled, over_units(auroc=AUROC)),
    ],
    ids=["calls", "accumulator", "bootstrap of slices", "bootstrap of units"],
)
TABLE = {
    name: jax.ShapeDtypeStruct((ROWS,), dtype)
    for name, dtype in {"y": jnp.int32, "p": jnp.float32, "ids": jnp.int32}.items()
}


@pytest.mark.slow
@every_entry_point
def test_slices_lower_to_what_a_gpu_does_well(entry, metrics):
    with backends.platform(backends.ACCELERATOR):
        traced = jax.jit(functools.partial(entry, metrics)).trace(TABLE)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    assert "stablehlo.sort" not in operations(text, "_replicates")
    for operands in re.findall(r'stablehlo\.sort"\((.*?)\)', text):
        assert operands.count("%") <= 2, "a sort that a GPU cannot hand to its radix sort"
    for product in re.findall(r"stablehlo\.dot_general.*", text):
        assert "[HIGHEST, HIGHEST]" in product, "TF32"
    scatters = re.findall(r"unique_indices = false\}> \(\{\n.*?tensor<(\w+)>.*\n(.*)", text)
    assert scatters
    for dtype, combination in scatters:
        assert dtype.endswith("i32") or "return" in combination, "a compare-and-swap loop"


@test_h100.pytestmark
@every_entry_point
def test_slices_compile_for_an_h100(entry, metrics):
    test_h100.assert_suits_a_gpu(h100.compile_for_h100(functools.partial(entry, metrics), TABLE))


@pytest.mark.parametrize("name", ["slices", "units"])
def test_the_gpu_s_form_gives_the_oracle_s_values(name):
    task, weights = TASKS[name], np.random.default_rng(0).random(64)
    data = task.data()
    with backends.platform(backends.ACCELERATOR):
        found = jax.jit(functools.partial(together, task.functions()))(*data, sample_weight=weights)
    task.check(found, task.expected(*data, sample_weight=weights))
