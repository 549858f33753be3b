"""What is known to go wrong on a GPU, checked on any machine by lowering for CUDA."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.extend import core

import jaxmetrics as jm
from tests.catalogue import TASKS

ROWS = 5000


def equations(jaxpr, inside=()):
    """Every equation, with the names of the programs and primitives around it."""
    for equation in jaxpr.eqns:
        yield equation, inside
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner, (*inside, equation.params.get("name")))


def single_calls(metrics, *data):
    return [metric(*data) for metric in metrics.values()]


def accumulated(metrics, *data):
    state = jm.Accumulator.create(metrics, *data, capacity=ROWS, n_resamples=9, key=0)
    state = state.update(*data)
    return state.compute(), state.intervals()


def resampled(metrics, *data):
    return jm.bootstrap(0, metrics, *data)


def clustered(metrics, *data):
    ids = jnp.arange(ROWS)
    return jm.bootstrap(0, metrics, *data, groups=ids // 5, strata=ids // 500)


def compared(metrics, y_true, y_pred):
    return jm.compare(0, metrics, y_true, {"a": y_pred, "b": y_pred[::-1]})


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        *((resampled, name) for name in ("binary", "binary_labels", "multiclass", "regression")),
        *((entry, "binary") for entry in (single_calls, accumulated, clustered)),
        (compared, "regression"),
    ],
)
def test_lowering_for_cuda(entry, name):
    task = TASKS[name].core()
    data = [jnp.asarray(x) for x in task.data(ROWS)]
    program = jax.jit(functools.partial(entry, task.functions()))
    text = jax.export.export(program, platforms=["cuda"])(*data).mlir_module()
    assert "callback" not in text

    found = list(equations(program.trace(*data).jaxpr.jaxpr))
    assert any("_replicates" in inside for _, inside in found) == (
        entry not in (single_calls, accumulated)
    )
    for equation, inside in found:
        if equation.primitive.name == "sort":
            assert "_replicates" not in inside, "a sort in the replicate loop"
            assert len(equation.invars) <= 2, "a sort that a GPU cannot hand to its radix sort"
        if equation.primitive.name == "dot_general":
            assert equation.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2, "TF32"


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
