"""The counts of a replicate are a true multinomial."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from jaxmetrics._src.core.units import unpack
from jaxmetrics._src.sampling import samplers
from jaxmetrics._src.sampling.bits import below, key_words, replicate_keys, threefry
from jaxmetrics._src.sampling.categories import binomial, category_counts

KEY = jnp.array([7, 11], jnp.uint32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def uniform_draws(n, length, replicates):
    keys = replicate_keys(KEY, jnp.arange(replicates))
    return unpack(samplers.uniform_counts(keys, n, length, may_be_few=True), length)


def assert_follows(sample, distribution):
    """There are some 50 of these tests, so a sound sampler fails one with one key in 200."""
    edges = np.unique(distribution.ppf(np.linspace(0, 1, 40)[1:-1]))
    observed = np.bincount(np.searchsorted(edges, np.ravel(sample)), minlength=len(edges) + 1)
    expected = np.diff([0, *distribution.cdf(edges), 1]) * observed.sum()
    assert observed[expected == 0].sum() == 0
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_the_cipher_is_jax_s_bit_for_bit():
    counters = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint32)
    expected = threefry_2x32(KEY, counters.ravel()).reshape(2, -1)
    np.testing.assert_array_equal(threefry(KEY, *counters), expected)


def test_an_integer_below_a_span_uses_all_64_bits():
    rng = np.random.default_rng(0)
    high, low = rng.integers(2**32, size=(2, 1000), dtype=np.uint32)
    span = rng.integers(1, 2**30, 1000, dtype=np.int32)
    expected = (((high.astype(object) << 32) + low) * span) >> 64
    assert below((jnp.array(high), jnp.array(low)), jnp.array(span)).tolist() == expected.tolist()


@pytest.mark.parametrize("n", [2, 7, 23, 723, 2048, 2049, 2435, 2500])
def test_counts_are_multinomial(n):
    """Up to 2,048 the draws are made one by one. 2,435 is the last that shares 2,049's rate."""
    counts = np.asarray(uniform_draws(n, 2500, 10_000), np.float32)
    assert (counts[:, :n].sum(axis=1) == n).all()
    assert not counts[:, n:].any()
    for rows in {1, n // 2, n - 1}:
        assert_follows(counts[:, :rows].sum(axis=1), stats.binom(n, rows / n))
    assert_follows(counts[:, n - 1], stats.binom(n, 1 / n))
    # Each entry of the covariance has a standard error of 0.01, and 0.017 on the diagonal.
    last = counts[:, max(n - 500, 0) : n]
    assert np.abs(np.cov(last.T) - (np.eye(last.shape[1]) - 1 / n)).max() < 0.08
    assert stats.chisquare(counts[:, :n].sum(axis=0, dtype=float)).pvalue > 1e-4


def test_counts_of_many_rows_have_the_right_tail():
    n = 100_003
    counts = np.asarray(uniform_draws(n, n, 40))
    assert (counts.sum(axis=1) == n).all()
    observed = np.bincount(np.minimum(counts, 8).ravel())
    expected = np.diff([0, *stats.binom(n, 1 / n).cdf(np.arange(8)), 1]) * counts.size
    assert stats.chisquare(observed, expected).pvalue > 1e-3


def test_repeated_attempts_bias_nothing(monkeypatch):
    """With little slack, most replicates need several attempts."""
    monkeypatch.setattr(samplers, "_SLACK", 0.3)
    monkeypatch.setattr(samplers, "_rates", samplers._rates.__wrapped__)
    counts = np.asarray(uniform_draws(2100, 2100, 5000))  # No other test compiles these sizes.
    assert (counts.sum(axis=1) == 2100).all()
    assert_follows(counts[:, :700].sum(axis=1), stats.binom(2100, 1 / 3))


@pytest.mark.parametrize("n", [100, 2100])
def test_padding_changes_no_count(n):
    np.testing.assert_array_equal(
        uniform_draws(n, 2101, 100)[:, :n], uniform_draws(n, 2500, 10_000)[:100, :n]
    )


@pytest.mark.parametrize(
    ("trials", "hits", "misses"),
    [
        (1, 1, 1),
        (3, 1, 30),
        (10, 7, 3),
        (100, 1, 99),
        (10**5, 3, 7),
        (10**9, 1, 9),
        (10**9, 2, 10**9),
    ],
)
def test_binomial(trials, hits, misses):
    streams = jnp.arange(100_000)
    drawn = jax.jit(binomial)(
        KEY, streams, *(jnp.full_like(streams, x) for x in (trials, hits, misses))
    )
    assert_follows(drawn, stats.binom(trials, hits / (hits + misses)))


def test_category_counts_are_multinomial_in_each_stratum():
    sizes = np.array([[500, 0, 3, 1497], [0, 0, 0, 0], [0, 40, 0, 0], [9, 20, 1, 0]], np.int32)
    draw = jax.vmap(lambda number: category_counts(replicate_keys(KEY, number), jnp.array(sizes)))
    counts = np.asarray(jax.jit(draw)(jnp.arange(20_000)))
    assert (counts.sum(axis=2) == sizes.sum(axis=1)).all()
    assert not counts[:, sizes == 0].any()
    for stratum, cell in [(0, 0), (0, 2), (0, 3), (3, 1), (3, 2)]:
        total = sizes[stratum].sum()
        assert_follows(counts[:, stratum, cell], stats.binom(total, sizes[stratum, cell] / total))
    assert abs(np.corrcoef(counts[:, 0, 0], counts[:, 3, 0])[0, 1]) < 0.03


def test_every_form_of_a_key_is_the_same_key():
    forms = [5, np.int64(5), jnp.array(5), jax.random.key(5), jax.random.PRNGKey(5)]
    assert all(key_words(key).tolist() == [0, 5] for key in forms)
    assert jax.jit(key_words)(-3).tolist() == key_words(-3).tolist()
    assert key_words(2**32).tolist() != key_words(0).tolist()


def test_rbg_keys_differ_under_vmap():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    np.testing.assert_array_equal(jax.vmap(key_words)(keys), [key_words(key) for key in keys])


def test_a_legacy_rbg_key_is_its_typed_key():
    with jax.default_prng_impl("rbg"):
        assert key_words(jax.random.PRNGKey(3)).tolist() == key_words(jax.random.key(3)).tolist()
