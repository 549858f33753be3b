"""What is known to go wrong on a GPU, checked on any machine by lowering for CUDA and TPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxmetrics as jm
from tests.helpers.catalogue import TASKS

pytestmark = pytest.mark.plumbing

ROWS = 5000


def single_calls(metrics, *data):
    return [metric(*data) for metric in metrics.values()]


def accumulated(metrics, *data):
    state = jm.Accumulator.create(metrics, *data, capacity=len(data[0]), n_resamples=9, key=0)
    state = state.update(*data)
    return state.compute(), state.intervals()


def resampled(metrics, *data):
    return jm.bootstrap(0, metrics, *data)


def clustered(metrics, *data):
    ids = jnp.arange(len(data[0]))
    return jm.bootstrap(0, metrics, *data, groups=ids // 5, strata=ids // 500)


def compared(metrics, y_true, y_pred):
    return jm.compare(0, metrics, y_true, {"a": y_pred, "b": y_pred[::-1]})


def operations(text, inside="main"):
    """The text of each function that `inside` reaches, joined."""
    bodies = dict(re.findall(r"^  func\.func \w+ @\"?([^\"(]+)(.*?)^  \}", text, re.M | re.S))
    reached = [name for name in bodies if name.startswith(inside)]
    for name in reached:
        reached += set(re.findall(r"call @\"?([^\"(]+)", bodies[name])) - set(reached)
    return "".join(bodies[name] for name in reached)


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        *((resampled, name) for name in ("binary", "binary_labels", "multiclass", "regression")),
        *((entry, "binary") for entry in (single_calls, accumulated, clustered)),
        (compared, "regression"),
    ],
)
@pytest.mark.slow
def test_lowering_for_accelerators(entry, name):
    task = TASKS[name].core()
    data = [jnp.asarray(x) for x in task.data(ROWS)]
    traced = jax.jit(functools.partial(entry, task.functions())).trace(*data)
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "callback" not in text
    assert "inlineable" not in text, "the CPU's branch"

    loop = operations(text, "_replicates")
    assert bool(loop) or entry in (single_calls, accumulated)
    assert "stablehlo.sort" not in loop
    for operands in re.findall(r'stablehlo\.sort"\((.*?)\)', text):
        assert operands.count("%") <= 2, "a sort that a GPU cannot hand to its radix sort"
    for product in re.findall(r"stablehlo\.dot_general.*", text):
        assert "[HIGHEST, HIGHEST]" in product, "TF32"
    scatters = re.findall(r"unique_indices = false\}> \(\{\n.*?tensor<(\w+)>.*\n(.*)", text)
    assert scatters or entry is not clustered
    for dtype, combination in scatters:
        assert dtype.endswith("i32") or "return" in combination, "a compare-and-swap loop"


@pytest.mark.slow
def test_memory_does_not_grow_with_replicates_or_classes_squared():
    def temporary_bytes(metrics, data, n_resamples):
        call = jax.jit(lambda *x: jm.bootstrap(0, metrics, *x, n_resamples=n_resamples, batch=8))
        return call.lower(*data).compile().memory_analysis().temp_size_in_bytes

    labels = jax.ShapeDtypeStruct((50_000,), jnp.int32)
    metrics = [functools.partial(f, num_classes=1000) for f in (jm.accuracy, jm.f1, jm.mcc)]
    assert temporary_bytes(metrics, [labels, labels], 10_000) < 32 * 2**20


def test_a_vast_batch_is_cut_to_what_fits_in_memory():
    scores = jax.ShapeDtypeStruct((100_000,), jnp.float32)
    call = jax.jit(lambda x: jm.bootstrap(0, jm.mean, x, n_resamples=10**6, batch=10**6))
    a_count_for_each_row_and_replicate = 4 * 100_000 * 10**6
    held = call.lower(scores).compile().memory_analysis().temp_size_in_bytes
    assert held < a_count_for_each_row_and_replicate / 10
