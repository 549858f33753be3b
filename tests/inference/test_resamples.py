"""A key fixes the resamples, and a replicate is the metric on the rows that its resample draws."""

import contextlib
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmetrics as jm
from jaxmetrics._src.core import backends
from tests.helpers.breadth import LONG
from tests.helpers.catalogue import TASKS
from tests.helpers.resamples import compilations, replicate_of
from tests.helpers.together import packed

ROWS = 240
MANY_ROWS = 2600  # Past 2,048 unmasked rows, counts are drawn in another way, and stay packed.
FEW = {"n_resamples": 3, "method": "percentile"}


def design_of(name, rows):
    rng = np.random.default_rng(1)
    mask, groups = rng.random(rows) < 0.9, rng.permutation(rows) % (rows // 3) * 7
    return {
        "rows": {},
        "masked rows": {"mask": mask},
        "groups": {"groups": groups, "mask": mask},
        "strata": {"strata": groups % 5, "mask": mask},
        "groups in strata": {"groups": groups, "strata": groups % 3},
        "blocks": {"block_size": 7, "mask": mask},
    }[name]


def on_the_host(call, arrays):
    return call(5, arrays)


def on_the_device(call, arrays):
    return call(jax.random.key(5), jax.device_put(arrays))


def under_jit(call, arrays):
    return jax.jit(call)(5, arrays)


def under_vmap(call, arrays):
    """The first call has another key and other data."""
    both = jax.tree.map(lambda x: np.stack([x[::-1], x]), arrays)
    return jax.tree.map(lambda x: x[1], jax.jit(jax.vmap(call))(jnp.array([4, 5]), both))


DESIGNS = "rows", "masked rows", "groups", "strata", "groups in strata", "blocks"
WAYS = on_the_host, on_the_device, under_jit, under_vmap
FORMS = backends.CPU, backends.ACCELERATOR
# Between them, these have every metric of the catalogue.
SAMPLE = [
    ("binary", MANY_ROWS, "masked rows", on_the_host, backends.CPU),
    ("binary_labels", MANY_ROWS, "rows", under_vmap, backends.ACCELERATOR),
    ("multiclass", ROWS, "groups", under_jit, backends.CPU),
    ("curves", MANY_ROWS, "rows", on_the_device, backends.CPU),
    ("regression", MANY_ROWS, "masked rows", under_jit, backends.ACCELERATOR),
    ("multioutput", ROWS, "strata", on_the_host, backends.CPU),
    ("robust", ROWS, "blocks", under_vmap, backends.CPU),
    ("retrieval", ROWS, "groups in strata", on_the_device, backends.ACCELERATOR),
    ("attempts", ROWS, "blocks", on_the_host, backends.ACCELERATOR),
    ("values", MANY_ROWS, "rows", on_the_host, backends.CPU),
    ("own", ROWS, "groups", under_vmap, backends.ACCELERATOR),
    ("named", ROWS, "masked rows", on_the_device, backends.CPU),
    ("tokens", ROWS, "strata", under_jit, backends.ACCELERATOR),
    ("pixels", ROWS, "groups in strata", on_the_host, backends.CPU),
    ("slices", MANY_ROWS, "rows", under_jit, backends.CPU),
    ("units", ROWS, "rows", on_the_host, backends.CPU),
]
SAMPLE += [
    (name, ROWS, "masked rows", on_the_host, backends.CPU)
    for name, task in TASKS.items()
    if {x.metric for x in task.cases if not isinstance(x.metric, type(jm.on(jm.mean, "x")))}
    - {x.metric for listed, *_ in SAMPLE for x in TASKS[listed].cases}
]


@pytest.mark.parametrize(
    ("name", "rows", "design", "way", "form"),
    itertools.product(TASKS, (ROWS, MANY_ROWS), DESIGNS, WAYS, FORMS) if LONG else SAMPLE,
)
def test_a_replicate_is_the_metric_with_the_counts_as_weights(name, rows, design, way, form):
    task = TASKS[name].core().where(lambda case: not case.is_bounds)
    data, options = task.data(rows), design_of(design, rows)
    block_size = options.pop("block_size", None)
    if task.has_units:  # They are the groups.
        options, block_size = {"groups": data[0], "mask": options.get("mask")}, None

    def call(key, arrays):
        data, options = arrays
        return jm.bootstrap(key, task.functions(), *data, block_size=block_size, **options, **FEW)

    with backends.platform(form) if form == backends.ACCELERATOR else contextlib.nullcontext():
        given = options | {"groups": None} if task.has_units else options
        result = way(call, (packed(task.functions(), *data), given))
    draws = jm.resamples(5, rows, block_size=block_size, **options)
    for r in (0, 2):
        task.check(
            replicate_of(result, r), task.expected_in_resample(data, np.asarray(draws.counts(r)))
        )


RNG = np.random.default_rng(0)
Y = RNG.random(MANY_ROWS) < 0.4
A = RNG.normal(Y, 1.0)
B = RNG.normal(A, 0.3)


def test_two_bootstraps_of_one_key_are_paired_as_in_compare():
    metrics = [partial(x, from_logits=True) for x in (jm.accuracy, jm.mcc)] + [jm.auroc]
    board = jm.compare(0, metrics, Y, {"a": A, "b": B}, n_resamples=99)
    for metric, together in zip(metrics, board.differences["a", "b"].values(), strict=True):
        a, b = (jm.bootstrap(0, metric, Y, x, n_resamples=99).replicates for x in (A, B))
        np.testing.assert_allclose(a - b, together.replicates, atol=1e-6)


@pytest.mark.plumbing
@pytest.mark.parametrize("rows", [2040, 2048, 2049])
def test_neither_padding_nor_the_path_changes_a_resample(rows):
    """The first is padded past the size at which the draws change their way."""
    x, mask = A[:rows], np.arange(MANY_ROWS) < rows
    expected = jm.resamples(0, rows).counts(2) @ x / rows
    replicates = [
        jm.bootstrap(0, jm.mean, x, **FEW).replicates[2],
        jm.bootstrap(0, jm.mean, A, mask=mask, **FEW).replicates[2],
        jm.bootstrap(0, jnp.mean, x, **FEW).replicates[2],
        jm.bootstrap(0, jm.python_metric(np.mean), A, mask=mask, **FEW).replicates[2],
    ]
    np.testing.assert_allclose(replicates, expected, 1e-5)


@pytest.mark.plumbing
def test_a_metric_s_own_mask_and_subgroups_change_no_resample():
    counts, table = np.asarray(jm.resamples(0, MANY_ROWS).counts(1)), {"x": A, "y": Y}
    expected = pytest.approx(np.average(A[Y], weights=counts[Y]), 1e-5)
    assert jm.bootstrap(0, jm.on(jm.mean, "x", mask="y"), table, **FEW).replicates[1] == expected
    assert jm.subgroups(0, jm.mean, A, by=Y, **FEW).scores[True]["mean"].replicates[1] == expected


def fit_line(counts, key):
    (variance, covariance), _ = jnp.cov(A, B, aweights=counts)
    slope = covariance / variance
    intercept = jnp.average(B - slope * A, weights=counts)
    return {"slope": slope, "noise": jax.random.normal(key), "rest": (intercept, counts[:2])}


@pytest.mark.plumbing
def test_map_stacks_a_pytree_whatever_the_schedule():
    draws = jm.resamples(0, MANY_ROWS, n_resamples=50)
    fits = draws.map(fit_line)
    counts = np.asarray(draws.counts(49))
    assert fits["slope"][49] == pytest.approx(np.polyfit(A, B, 1, w=np.sqrt(counts))[0], 1e-4)
    np.testing.assert_array_equal(fits["rest"][1][49], counts[:2])
    assert len(set(fits["noise"].tolist())) == 50
    assert stats.kstest(fits["noise"], "norm").pvalue > 0.001
    fewer = jm.resamples(0, MANY_ROWS, n_resamples=21)
    for other in (
        fewer.map(fit_line, batch=4, mesh=jax.make_mesh((4,), ("replicates",))),
        jax.jit(lambda draws: draws.map(fit_line))(fewer),
    ):
        close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
        jax.tree.map(close, other, jax.tree.map(lambda x: x[:21], fits))


@pytest.mark.plumbing
def test_threads_do_not_block_each_other_in_linear_algebra():
    x, y = jnp.asarray(A), jnp.asarray(B)
    lines = jm.resamples(0, MANY_ROWS).map(lambda counts, _: jnp.polyfit(x, y, 1, w=counts**0.5))
    assert lines[:, 0].std() == pytest.approx(stats.linregress(A, B).stderr, rel=0.1)


@pytest.mark.plumbing
def test_map_compiles_nothing_for_new_data_and_sees_it():
    def totals(x):
        return jm.resamples(0, 50, n_resamples=9).map(lambda counts, key: counts @ x)

    first = totals(jnp.asarray(A[:50]))
    doubled = jnp.asarray(2 * A[:50])
    with compilations() as seen:
        second = totals(doubled)
    assert not seen
    np.testing.assert_allclose(second, 2 * first, 1e-6)


def test_an_interval_from_replicates_is_the_bootstrap_s():
    for options in ({}, {"method": "basic", "alternative": "less", "confidence_level": 0.8}):
        ours = jm.bootstrap(0, jm.mean, A, n_resamples=99, **{"method": "percentile"} | options)
        pair = {"mean": ours.estimate}, {"mean": ours.replicates}
        make = partial(jm.Interval.from_replicates, **options)
        for again in (make(*pair)["mean"], jax.jit(make)(*pair)["mean"]):
            for field in ("estimate", "low", "high", "std_error", "n_undefined"):
                np.testing.assert_allclose(getattr(again, field), getattr(ours, field), 1e-5)


def test_bad_ids_in_jax_arrays_give_counts_that_no_metric_takes():
    counts = jm.resamples(0, 4, groups=jnp.array([0, 0, 1, 1]), strata=jnp.arange(4)).counts(0)
    assert np.isnan(jm.mean(jnp.ones(4), sample_weight=counts))


DRAWS = partial(jm.resamples, 0, 4, n_resamples=5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DRAWS(groups=[0, 1, 1]), "groups has 3 rows, but n_rows is 4"),
        (lambda: DRAWS(groups="patient"), "resamples has no table"),
        (lambda: DRAWS(groups=[0, 0, 1, 1], block_size=2), "Blocks are for one series"),
        (lambda: DRAWS().counts(5), "r must be"),
        (lambda: DRAWS().counts(jnp.array(-1)), "r must be"),
        (lambda: DRAWS().counts(jnp.arange(2)), "r must be one integer"),
        (lambda: DRAWS().map(lambda counts, key: np.sum(np.asarray(counts))), "loop over draws"),
        (lambda: DRAWS().map(lambda counts, key: None), "returned no array"),
        (lambda: jm.Interval.from_replicates(0.0, np.zeros((9, 2))), "the estimate's shape"),
        (lambda: jm.Interval.from_replicates({"a": 0.0}, [{"a": 1.0}]), "Stack a list"),
        (lambda: jm.Interval.from_replicates(0.0, [1.0], method="bca"), "method must be"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
