"""Each fast kernel against the plain version."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.numerics import Products, correlation, safe_scale
from jaxmetrics._src.core.slices import WHOLE, Segments, Slices
from jaxmetrics._src.core.sums import sums_before
from jaxmetrics._src.core.units import UnitCounts, Units
from jaxmetrics._src.inputs.readers import SortKeys
from jaxmetrics._src.summaries.areas import AreaUnderRoc, AveragePrecision, Score
from jaxmetrics._src.summaries.base import Reweighted, Summary
from jaxmetrics._src.summaries.confusion import outcomes
from jaxmetrics._src.summaries.correlations import RankCorrelation
from jaxmetrics._src.summaries.packed import Blocking
from jaxmetrics._src.summaries.ranking import sort_order
from jaxmetrics._src.summaries.sums import SlicedFeatures, UnitFeatures, features_of
from jaxmetrics._src.summaries.thresholds import RocPoints

ROWS = 5003  # The last block is not full.


@functools.partial(jax.jit, static_argnums=(0, 1))
def fast_and_plain(summary, sorted_and_unweighted, scores, other, weights, counts, slices=WHOLE):
    def keys(x, presorted=False):
        return SortKeys(x.astype(jnp.uint32)[:, None], presorted)

    first = keys(other) if isinstance(summary, RankCorrelation) else other
    units = Units(weights, None, ROWS, weighted=not sorted_and_unweighted)
    prepared = summary.prepare(weights, slices, first, keys(scores, sorted_and_unweighted))
    drawn = UnitCounts.of(counts)
    fast = summary.replicates(summary.for_replicates(prepared, units), drawn)
    plain = Summary.replicates(summary, Reweighted(prepared, units), drawn)
    if isinstance(plain, Products):  # Their common factor is of no account.
        return correlation(fast), correlation(plain)
    return fast, plain._replace(prevalence=None) if isinstance(plain, Score) else plain


def weights_of(rng):
    return (rng.poisson(1, (4, ROWS)) * rng.random(ROWS)).astype(np.float32)


def counts_of(rng):
    counts = rng.poisson(1, (9, ROWS)).astype(np.int32)
    counts[:, 100:120] = 15
    return counts


@pytest.mark.parametrize("distinct", [1, 2, 30, 700, 3000, 10**9])
@pytest.mark.parametrize("simple", [False, True], ids=["weighted", "sorted"])
@pytest.mark.parametrize(
    "summary",
    [
        AreaUnderRoc(),
        AveragePrecision(),
        RankCorrelation(),
        RocPoints((0.0, 0.013, 0.5, 0.9, 1.0), falling=True),
        RocPoints(0.3, falling=False),
    ],
    ids=str,
)
def test_ranks_in_blocks_with_runs_of_ties_of_any_length(summary, simple, distinct):
    rng = np.random.default_rng(distinct)
    scores = np.sort(rng.integers(distinct, size=ROWS))
    other = (rng.random(ROWS) < np.linspace(0.1, 0.7, ROWS)).astype(np.int32)
    other[:20] = distinct % 3 == 0
    if isinstance(summary, RankCorrelation):
        other = other * rng.integers(distinct, size=ROWS, dtype=np.int32)
    order = slice(None) if simple else rng.permutation(ROWS)
    weights = np.ones(ROWS, np.float32) if simple else weights_of(rng)[0]
    both = fast_and_plain(summary, simple, scores[order], other[order], weights, counts_of(rng))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=5e-7), *both)


@pytest.mark.parametrize(
    ("summary", "perfect"), [(AreaUnderRoc(), 0), (AreaUnderRoc(), 1), (AveragePrecision(), 1)]
)
def test_a_ranking_with_no_error_either_way_is_exact(summary, perfect):
    rng = np.random.default_rng(0)
    weights, positive = weights_of(rng)[0], (np.arange(ROWS) >= 3000) == perfect
    # Rows of no weight may stand anywhere.
    weights[:3], positive[:3] = 0, perfect
    data = np.arange(ROWS) // 30, positive.astype(np.int32), weights, counts_of(rng)
    for score in fast_and_plain(summary, False, *data):
        assert score.value.tolist() == [perfect] * 9


def uneven_slices(rng):
    """Long ones, ones that fill a block or just miss it, and empty ones, also at either end."""
    sizes = [0, 1, 7, 8, 0, 0, 9, 16, 2, 700]
    codes = np.repeat(np.arange(len(sizes) + 1, dtype=np.int32), [*sizes, ROWS - sum(sizes)])
    return Slices(rng.permutation(codes), len(sizes) + 2)


@pytest.mark.parametrize("distinct", [1, 3, 700, 10**9])
@pytest.mark.parametrize(
    "summary", [AreaUnderRoc(), RocPoints((0.0, 0.5, 0.9, 1.0), falling=True)], ids=str
)
@pytest.mark.slow
def test_ranks_in_blocks_within_slices(summary, distinct):
    rng = np.random.default_rng(distinct)
    data = rng.integers(distinct, size=ROWS), rng.integers(2, size=ROWS, dtype=np.int32)
    both = fast_and_plain(
        summary, False, *data, weights_of(rng)[0], counts_of(rng), uneven_slices(rng)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=5e-7), *both)


@pytest.mark.parametrize("summary", [AreaUnderRoc(), AveragePrecision(), RankCorrelation()])
@pytest.mark.slow
def test_long_slices_are_summed_by_the_grain(summary):
    rng = np.random.default_rng(0)
    slices = Slices((rng.random(ROWS) < 0.9).astype(np.int32), 2)
    assert Blocking.of(Segments.of(jnp.sort(slices.codes), 2)).segments.grain > 1
    data = rng.integers(50, size=ROWS), rng.integers(2, size=ROWS, dtype=np.int32)
    both = fast_and_plain(summary, False, *data, weights_of(rng)[0], counts_of(rng), slices)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=5e-7), *both)


@functools.partial(jax.jit, static_argnums=0)
def unweighted_and_plain_areas(platform, weights, slices, labels, words):
    with backends.platform(platform):
        given = weights, slices, labels, SortKeys(words[:, None])
        fast, plain = AreaUnderRoc().unweighted(*given), Summary.unweighted(AreaUnderRoc(), *given)
    return (fast.value, fast.support), (
        plain.value,
        plain.support * safe_scale(weights, headroom=16),
    )


@pytest.mark.parametrize("platform", [backends.CPU, backends.ACCELERATOR])
@pytest.mark.parametrize("distinct", [1, 6, 5000])
def test_unweighted_areas_by_slice_in_one_sort(platform, distinct):
    rng = np.random.default_rng(distinct)
    edges = [2**32 - 1, 0, 2**31, 2**31 - 1, 1, 2**31 + 1]
    pool = np.append(edges, rng.integers(2**32, size=5000))[:distinct].astype(np.uint32)
    slices, mask = uneven_slices(rng), (rng.random(ROWS) < 0.8).astype(np.float32)
    data = rng.integers(2, size=ROWS, dtype=np.int32), rng.choice(pool, ROWS)
    for own in (slices, Slices(np.where(slices.codes == 9, 11, slices.codes), slices.size)):
        both = unweighted_and_plain_areas(platform, mask, own, *data)
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), *both)


@pytest.mark.parametrize("platform", [backends.CPU, backends.ACCELERATOR])
def test_the_order_of_keys_is_stable(platform):
    pool = np.array([0, 1, 2**31 - 1, 2**31, 2**32 - 1], np.uint32)
    words = np.random.default_rng(0).choice(pool, (ROWS, 3))
    with backends.platform(platform):
        np.testing.assert_array_equal(jax.jit(sort_order)(words), np.lexsort(words.T[::-1]))


@pytest.mark.parametrize(
    ("units", "kernel"), [(50, UnitFeatures), (ROWS, SlicedFeatures)], ids=["groups", "rows"]
)
def test_sums_of_features_by_slice(units, kernel):
    rng = np.random.default_rng(0)
    slices, of_row = uneven_slices(rng), rng.permutation(ROWS).astype(np.int32) % units
    x, weights = rng.random((ROWS, 2)).astype(np.float32), weights_of(rng)[0]
    counts = counts_of(rng)[:, :units]

    @jax.jit
    def fast(x, weights, of_row, slices, counts):
        ready = features_of(Units(weights, of_row, units), slices, x)
        assert isinstance(ready, kernel)
        return ready.statistics(UnitCounts.of(counts))

    members = slices.codes[:, None] == np.arange(slices.size)
    expected = np.einsum("rn,ns,nk->rsk", counts[:, of_row] * weights.astype(float), members, x)
    np.testing.assert_allclose(fast(x, weights, of_row, slices, counts), expected, 2e-6)


@pytest.mark.parametrize("rows", [1, 64, 65, ROWS])
def test_sums_before_and_after(rows):
    x = np.random.default_rng(0).random(rows).astype(np.float32)
    before, after = jax.jit(lambda x: (sums_before(x), sums_before(x, reverse=True)))(x)
    np.testing.assert_allclose(before, np.cumsum(x, dtype=float) - x, 1e-6)
    np.testing.assert_allclose(after, np.cumsum(x[::-1], dtype=float)[::-1] - x, 1e-6)


@pytest.mark.parametrize("shape", [(), (2, 2), (17,)], ids=["lanes", "two axes", "matmul"])
def test_sums_of_features(shape):
    rng = np.random.default_rng(0)
    x, weights = rng.random((ROWS, *shape)).astype(np.float32), weights_of(rng)
    counts = rng.poisson(1, (4, ROWS))
    fast = jax.jit(
        lambda x, w: features_of(Units(weights[0], None, ROWS), WHOLE, x).statistics(
            UnitCounts.of(w)
        )
    )(x, counts)
    np.testing.assert_allclose(fast, np.tensordot(counts * weights[0].astype(float), x, 1), 2e-6)


@pytest.mark.parametrize("classes", [7, 300])
def test_histograms_of_whole_counts_and_by_group(classes):
    rng = np.random.default_rng(0)
    labels, mask = rng.integers(classes, size=(2, ROWS)), rng.random(ROWS) < 0.9
    summary, groups = (
        outcomes(SimpleNamespace(kind="multiclass", size=classes)),
        np.arange(ROWS) % 50,
    )

    @jax.jit
    def both(labels, weights, counts):
        prepared, units = (
            summary.prepare(weights, WHOLE, *labels),
            Units(weights, jnp.array(groups), 50),
        )
        ready, drawn = summary.for_replicates(prepared, units), UnitCounts.of(counts)
        assert isinstance(ready, UnitFeatures)
        fast = summary.unweighted(weights, WHOLE, *labels), summary.replicates(ready, drawn)
        plain = (
            summary.finish(prepared, weights),
            Summary.replicates(summary, Reweighted(prepared, units), drawn),
        )
        return fast, plain

    found = both(labels, mask.astype(np.float32), rng.poisson(1, (3, 50)))
    jax.tree.map(np.testing.assert_array_equal, *found)
