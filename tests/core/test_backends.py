"""The work's own device picks the branch, and an accelerator's branch gives the CPU's values."""

import functools
import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics._src.core import backends, loops, programs, sums
from jaxmetrics._src.core.numerics import ratio
from jaxmetrics._src.core.sums import segment_sums
from jaxmetrics._src.sampling import categories
from jaxmetrics._src.sampling.bits import replicate_keys

RNG = np.random.default_rng(0)
ROWS = 5003
TRUTH = RNG.random(ROWS) < 0.3
SCORES = (1 / (1 + np.exp(-RNG.normal(TRUTH)))).round(2)


def on_accelerator(function, *arrays):
    with backends.platform(backends.ACCELERATOR):
        return jax.jit(function)(*arrays)


def test_arrays_on_a_cpu_take_its_branch_beside_a_gpu(monkeypatch):
    cpu = jax.devices("cpu")[0]
    placed = jax.device_put(1.0, cpu)
    gpu = SimpleNamespace(platform="gpu")
    monkeypatch.setattr(backends, "get_default_device", lambda: jax.default_device.value or gpu)
    assert backends.platform_of([TRUTH]) == backends.ACCELERATOR
    assert backends.platform_of([TRUTH, placed]) == backends.CPU
    with jax.default_device(cpu):
        assert backends.platform_of([TRUTH]) == backends.CPU


@pytest.mark.parametrize("report", [jm.evaluate, jm.bootstrap_evaluate])
def test_beside_a_tpu_the_float64_reports_run_on_the_cpu(report, monkeypatch):
    platforms, platform_of = set(), backends.platform_of
    tpu = SimpleNamespace(platform="tpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(backends, "get_default_device", lambda: jax.default_device.value or tpu)
    monkeypatch.setattr(
        backends, "platform_of", lambda x: platforms.add(platform_of(x)) or platform_of(x)
    )
    report(SCORES[:100], TRUTH[:100], "class")
    assert platforms == {backends.CPU}


@pytest.mark.parametrize(
    ("metrics", "options"),
    [
        ([jm.auroc, jm.average_precision, jm.calibration_error], {}),
        ([jm.auroc], {"strata": TRUTH, "method": "basic"}),
        ([jm.mcc], {"strata": TRUTH, "method": "basic"}),
    ],
)
@pytest.mark.slow
def test_an_accelerator_s_branch_gives_the_same_intervals(metrics, options, monkeypatch):
    def intervals():
        return jm.bootstrap(0, metrics, TRUTH, SCORES, n_resamples=199, **options)

    expected = intervals()
    monkeypatch.setattr(backends, "platform_of", lambda _: backends.ACCELERATOR)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-6), intervals(), expected)


@pytest.mark.slow
def test_cells_drawn_by_level_are_those_drawn_by_node_however_many_descents_it_takes(monkeypatch):
    monkeypatch.setattr(categories, "_ATTEMPTS_AT_ONCE", 2)
    sizes = jnp.array([[500, 0, 3, 1497, 1], [0, 0, 0, 0, 0], [9, 20, 1, 0, 2]])
    keys = replicate_keys(jnp.array([7, 11], jnp.uint32), jnp.arange(200))
    draw = jax.vmap(lambda key: categories.category_counts(key, sizes))
    with backends.platform(backends.CPU):
        expected = jax.jit(draw)(keys)
    np.testing.assert_array_equal(on_accelerator(draw, keys), expected)


@pytest.mark.parametrize("size", [5, 70_000])
def test_sums_in_integers_keep_the_digits_of_every_segment(size):
    rows = 300_000
    segments = RNG.integers(size, size=rows)
    segments[: rows // 2] = 0
    terms = (RNG.normal(1, size=rows) * 10.0 ** (segments % 5 * 14 - 28)).astype(np.float32)
    terms[0] *= 1e6
    found = on_accelerator(lambda x: segment_sums(x, jnp.asarray(segments), size), terms)
    error = np.abs(found - np.bincount(segments, terms, size))
    assert (error <= 3e-7 * np.bincount(segments, np.abs(terms), size)).all()


@pytest.mark.parametrize("platform", [backends.CPU, backends.ACCELERATOR])
def test_among_very_many_segments_the_long_ones_are_summed_in_pieces(platform, monkeypatch):
    monkeypatch.setattr(sums, "_LONGEST_BLOCK", 4096)
    rows, size = 300_000, 70_001
    segments = RNG.integers(size + 9, size=rows)  # Some terms are in no segment.
    segments[::2], segments[1:9000:2] = 5, size - 1
    terms = RNG.normal([1, -1e6], size=(rows, 2)).astype(np.float32)
    with backends.platform(platform):
        actual = jax.jit(lambda *x: segment_sums(*x, size))(terms, segments)
    for column, x in zip(actual.T, terms.T, strict=True):
        error = np.abs(column - np.bincount(segments, x)[:size])
        assert (error <= 3e-7 * np.bincount(segments, np.abs(x))[:size]).all()


def test_the_tables_of_segments_grow_no_faster_than_the_rows():
    def bytes_a_row(rows):
        shapes = (jax.ShapeDtypeStruct((rows,), dtype) for dtype in ("float32", "int32"))
        compiled = jax.jit(lambda *x: segment_sums(*x, rows)).lower(*shapes).compile()
        return compiled.memory_analysis().temp_size_in_bytes / rows

    assert bytes_a_row(10**9) < 1.1 * bytes_a_row(10**7)


@pytest.mark.slow
@pytest.mark.parametrize("by_token", [False, True])
def test_an_accelerator_s_update_gives_the_same_replicates(by_token):
    """Many of them miss the outlier, and so lie far from the batch's mean."""
    tokens = RNG.normal(1000, size=(12, 6)).astype(np.float32)
    tokens[3, 2] = 1e7
    ids = RNG.integers(30, size=tokens.shape) if by_token else np.arange(12)
    batch = {"x": tokens, "step": np.float32(2), "real": RNG.random(tokens.shape) < 0.9}
    batch["real"][3, 2] = True
    metrics = [jm.on(jm.std, "x", pooled=True), jm.on(jm.mean, "step")]
    new = jm.Accumulator.create(metrics, batch, n_resamples=50, key=0, grouped=True)

    def update(acc, batch, ids):
        return acc.update(batch, mask="real", groups=ids)

    with backends.platform(backends.CPU):
        expected = jax.jit(update)(new, batch, ids)
    actual = on_accelerator(update, new, batch, ids)
    spreads = expected.intervals()["std"].replicates
    assert spreads.min() < 2 < 1e5 < spreads.max()
    close = functools.partial(np.testing.assert_allclose, rtol=5e-6)
    jax.tree.map(close, actual.intervals()["std"], expected.intervals()["std"])
    assert jm.Accumulator.compare({"cpu": expected, "accelerator": actual}), (
        "the same ids were seen"
    )


def test_sums_in_integers_pass_on_what_is_not_finite_and_have_both_derivatives():
    terms = jnp.array([np.inf, 1, -np.inf, 1, np.nan, 1, np.inf, -np.inf, 3e38, -1e38, 2, -2])
    add_up = functools.partial(segment_sums, segments=jnp.arange(12) // 2, size=7)
    expected = [np.inf, -np.inf, np.nan, np.nan, 2e38, 0, 0]
    np.testing.assert_allclose(on_accelerator(add_up, terms), expected, 1e-6)
    for jacobian in (jax.jacfwd, jax.jacrev):
        slopes = on_accelerator(jacobian(add_up), jnp.ones(12))
        np.testing.assert_array_equal(slopes, np.arange(7)[:, None] == np.arange(12) // 2)


def test_the_budget_follows_the_free_memory(monkeypatch):
    def budget(gib_in_use):
        stats = {"bytes_limit": 60 * 2**30, "bytes_in_use": int(gib_in_use * 2**30)}
        monkeypatch.setattr(
            jax, "local_devices", lambda: [SimpleNamespace(memory_stats=stats.copy)]
        )
        with backends.platform(backends.ACCELERATOR):
            return backends.budget()

    assert budget(0) == budget(1.5), "a small change would compile a new program"
    assert budget(59).memory * 4 <= 2**30 / 8 < budget(0).memory * 4


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_follow_the_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with backends.platform(backends.CPU):
            assert backends.budget().threads == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.plumbing
def test_a_mesh_takes_data_that_is_committed_elsewhere():
    devices, values = jax.devices(), jnp.arange(40.0)
    mesh, other = (jax.sharding.Mesh(x, "rows") for x in (devices[:2], devices[2:]))
    call = functools.partial(jm.bootstrap, 0, jm.mean, n_resamples=20, method="percentile")
    expected = call(values).replicates
    for place in devices[3], jax.NamedSharding(other, jax.P("rows")):
        found = call(jax.device_put(values, place), mesh=mesh).replicates
        np.testing.assert_allclose(found, expected, 1e-6)


def test_ratios_are_exact_at_0_and_1_however_a_device_divides(monkeypatch):
    """Multiplying by the reciprocal stands in for a GPU's division, which misses 1 as often."""
    monkeypatch.setattr(jnp, "true_divide", lambda a, b: a * backends.materialised(1 / b))
    whole = RNG.uniform(1, 1e6, 1234).astype(np.float32)
    assert (on_accelerator(jnp.true_divide, whole, whole) != 1).any()
    for multiple in -1, 0, 1:
        assert (on_accelerator(ratio, multiple * whole, whole) == multiple).all()
    assert (on_accelerator(ratio, np.nextafter(whole, 0), whole) <= 1).all()
    slopes = on_accelerator(jax.grad(lambda *x: ratio(*x).sum(), (0, 1)), whole, whole)
    np.testing.assert_allclose(slopes, [1 / whole, -1 / whole], 1e-6)


@pytest.mark.plumbing
def test_models_of_vast_data_give_the_same_unrolled(monkeypatch):
    truth, models = np.arange(31) % 2, dict(zip("ab", RNG.normal(size=(2, 31)), strict=True))
    compare = functools.partial(jm.compare, 0, jm.auroc, truth, models, n_resamples=9)
    looped = compare()
    monkeypatch.setattr(loops, "_VAST", 0)
    monkeypatch.setattr(programs, "_slot", lambda *key: programs._Slot())  # So they compile again.
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), compare(), looped)
