"""Each fast kernel against the plain version."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmetrics._src.core.indexing import prefix_sums
from jaxmetrics._src.core.units import Units
from jaxmetrics._src.inputs.keys import SortKeys
from jaxmetrics._src.summaries.areas import area
from jaxmetrics._src.summaries.lanes import lanes
from jaxmetrics._src.summaries.pairs import Blocks, count_pairs, count_pairs_in_blocks
from jaxmetrics._src.summaries.ranking import Ranking
from jaxmetrics._src.summaries.sums import Features

ROWS = 5003  # The last block is not full.


@jax.jit
def areas(scores, positive, weights):
    ranking = Ranking.of(SortKeys(scores.astype(jnp.uint32)[:, None], presorted=True))
    blocks = Blocks.of(ranking, positive, weights.sum(axis=0))

    def both(w):
        pairs, support = count_pairs_in_blocks(blocks, lanes(w))
        return area(pairs), support, area(count_pairs(ranking, positive, w))

    return jax.vmap(both)(weights)


def weights_of(rng):
    return (rng.poisson(1, (4, ROWS)) * rng.random(ROWS)).astype(np.float32)


@pytest.mark.parametrize("distinct", [1, 2, 30, 700, 3000, 10**9])
@pytest.mark.parametrize("lowest", [0, 1])
def test_pairs_in_blocks_with_runs_of_ties_of_any_length(distinct, lowest):
    rng = np.random.default_rng(distinct)
    scores, weights = np.sort(rng.integers(distinct, size=ROWS)), weights_of(rng)
    positive = (rng.random(ROWS) < np.linspace(0.1, 0.7, ROWS)).astype(np.float32)
    positive[:20] = lowest
    fast, support, plain = areas(scores, positive, weights)
    np.testing.assert_allclose(fast, plain, atol=5e-7)
    np.testing.assert_allclose(support, weights.astype(float) @ positive, 1e-6)


@pytest.mark.parametrize("perfect", [0, 1])
def test_a_ranking_with_no_error_either_way_is_exact(perfect):
    weights = weights_of(np.random.default_rng(0))
    positive = (np.arange(ROWS) >= 3000) == perfect
    # Rows of no weight may stand anywhere.
    weights[:, :3], positive[:3] = 0, perfect
    fast, _, _ = areas(np.arange(ROWS) // 30, positive.astype(np.float32), weights)
    assert fast.tolist() == [perfect] * 4


@pytest.mark.parametrize("rows", [1, 32, 33, ROWS])
def test_prefix_sums(rows):
    x = np.random.default_rng(0).random(rows).astype(np.float32)
    np.testing.assert_allclose(jax.jit(prefix_sums)(x), np.cumsum(x, dtype=float), 1e-6)


@pytest.mark.parametrize("shape", [(), (2, 2), (17,)], ids=["lanes", "two axes", "matmul"])
def test_sums_of_features(shape):
    rng = np.random.default_rng(0)
    x, weights = rng.random((ROWS, *shape)).astype(np.float32), weights_of(rng)
    counts = rng.poisson(1, (4, ROWS))
    fast = jax.jit(lambda x, w: Features.of(Units(weights[0], None, ROWS), x).sums(w)[0])(x, counts)
    np.testing.assert_allclose(fast, np.tensordot(counts * weights[0].astype(float), x, 1), 2e-6)
