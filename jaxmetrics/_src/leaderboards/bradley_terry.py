"""Ratings from votes between pairs of models, and from resamples of those votes.

In Bradley and Terry's (1952) model, i beats j with the chance `sigmoid(s[i] - s[j])`. The
likelihood of the strengths s depends only on the table `wins[i, j]`, in which a tie is half a win
for each. So a replicate adds up the votes of its units into that table, and fits it:

    s maximises    sum(wins[i, j] * log(sigmoid(s[i] - s[j])))
    rating       = 1000 + 400 / log(10) * (s - mean(s))

With 40 wins to 4 between two models, s[0] - s[1] = log(10), and the ratings are 1200 and 800.

**Virtual ties.** If some models never lose to the others, the likelihood has no maximum, and no
resample shows the loss that the sample lacks. Haldane's cure for one proportion is to add half a
success and half a failure. For many models that is one tie across every split of them into two
sets, which `_virtual_ties` spreads over the pairs that have met. They have three uses:

- The estimate gets them only between models that it could not place otherwise. Where the maximum
  exists, it is the estimate.
- Every replicate gets them all, since a resample can lose a model's only defeat, or all its votes.
- They count as votes in the variance, as in Gart's interval for a logit. That keeps three wins out
  of three from being a finding, and is soon outweighed where there are many votes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float, Int

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import check_fits
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.programs import Effort, run
from jaxmetrics._src.core.sums import segment_sums, take
from jaxmetrics._src.core.types import AnyArray, Key
from jaxmetrics._src.inference.resamples import resamples
from jaxmetrics._src.inputs.batch import fine_bucket
from jaxmetrics._src.results.tables import listed
from jaxmetrics._src.sampling.bits import threefry

_CENTRE = 1000
POINTS = 400 / math.log(10)  # For one unit of strength, so that 400 points are odds of 10 to 1.

# A fit ends after a step this short. Newton's method is then off by about its square.
_LAST_STEP, _LAST_STEP_OF_A_REPLICATE = 1e-6, 2e-2
_MOST_STEPS = 200
_LONGEST_BLOCK = 16
_BUNDLE = 64  # The most votes in one. Its count is then below 256.
# With fewer votes in all, or for each kind, it is as quick to draw every one.
_LEAST_BUNDLED, _VOTES_PER_KIND = 4096, 8

ByPair = Float[np.ndarray, "models models"]


class Votes(NamedTuple):
    """Models and units are numbered from 0. A unit is what a resample draws, and has some vote."""

    first: Int[np.ndarray, " votes"]
    second: Int[np.ndarray, " votes"]
    share: Float[np.ndarray, " votes"]  # The first's: 1 for a win, and 0.5 for a tie.
    weight: Float[np.ndarray, " votes"]  # Above 0.
    unit: Int[np.ndarray, " votes"]

    @property
    def n_units(self) -> int:
        return int(self.unit.max()) + 1

    def normalised(self) -> "Votes":
        """With the lower number of each pair first, and weights of at most 1."""
        share = np.where(self.first < self.second, self.share, 1 - self.share)
        pairs = np.minimum(self.first, self.second), np.maximum(self.first, self.second)
        return Votes(*pairs, share, self.weight / self.weight.max(), self.unit)


class Ratings(NamedTuple):
    """What the votes say of the models, from which `rating_intervals.py` makes a leaderboard."""

    estimate: Float[np.ndarray, " models"]
    replicates: Float[np.ndarray, "n_resamples models"]  # All NaN where a fit did not converge.
    covariance: ByPair
    n_units: ByPair  # In which each pair has met.
    notes: tuple[str, ...]


def fit_ratings(
    key: Key,
    votes: Votes,
    models: Sequence[Hashable],
    anchor: int | None,
    n_resamples: int,
    schedule: dict[str, Any],
) -> Ratings:
    """Of normalised votes, with the anchor, or else the mean, at 1,000."""
    n_models = len(models)
    check_fits("The tables of wins", 16 * n_models**2, "Rate fewer models.")
    check_fits("The replicates", n_resamples * n_models, "Ask for fewer resamples.")
    wins = _by_pair(votes, votes.weight * votes.share, n_models)
    wins += _by_pair(votes, votes.weight * (1 - votes.share), n_models).T
    tiers, meetings = _tiers(wins, models), _meetings(votes, n_models)
    strengths, replicates, covariance = _strengths(
        key, votes, wins, meetings, tiers, n_resamples, schedule
    )

    origin = np.full(n_models, 1 / n_models) if anchor is None else np.eye(n_models)[anchor]
    to_points = POINTS * (np.eye(n_models) - origin)
    return Ratings(
        estimate=_CENTRE + to_points @ strengths,
        replicates=_CENTRE + replicates @ to_points.T,
        covariance=to_points @ covariance @ to_points.T,
        n_units=meetings[1],
        notes=_one_sided_results(wins, tiers, models),
    )


def _strengths(
    key: Key,
    votes: Votes,
    wins: ByPair,
    meetings: tuple[ByPair, ByPair],
    tiers: Int[np.ndarray, " models"],
    n_resamples: int,
    schedule: dict[str, Any],
) -> tuple[Float[np.ndarray, " models"], Float[np.ndarray, "n_resamples models"], ByPair]:
    """The estimate, its replicates and its covariance, with the three uses of the virtual ties."""
    from scipy.special import expit

    n_models, played, apart = len(wins), wins + wins.T, tiers[:, None] != tiers
    n_votes, n_units = meetings
    # Where every unit went one way, what the sample lacks is a whole unit, and not one vote.
    tie_weight = played / np.maximum(np.where(apart, n_units, n_votes), 1)
    virtual_wins = _virtual_ties(n_units) / 2 * tie_weight

    # The estimate has them only between tiers.
    with backends.in_float64():
        guess = np.zeros(n_models), inverse_laplacian(played)
        fitted = run(_fit, _LAST_STEP, wins + virtual_wins * apart, *guess, effort=Effort.SET_UP)
        strengths = np.asarray(fitted)
    chances = expit(strengths[:, None] - strengths)
    inverse_hessian = inverse_laplacian((played + 2 * virtual_wins) * chances * chances.T)

    # Each replicate has them all, and starts from the estimate.
    start = [x.astype(working_float()) for x in (virtual_wins, strengths, inverse_hessian)]
    refit = functools.partial(_refit, *start)
    refitted = _map_resamples(refit, key, votes, n_models, n_resamples, schedule)
    replicates = np.asarray(refitted, float)

    # The sandwich formula: a virtual win moves the gradient by its weight times its surprise.
    surprises = virtual_wins * tie_weight * (chances**2 + chances.T**2)
    covariance = _covariance(replicates) + inverse_hessian @ _laplacian(surprises) @ inverse_hessian
    return strengths, replicates, covariance


def _covariance(replicates: Float[np.ndarray, "n_resamples models"]) -> ByPair:
    defined = replicates[~np.isnan(replicates[:, 0])]
    return np.cov(defined.T) if len(defined) > 1 else np.full([replicates.shape[1]] * 2, np.nan)


# The table of wins.


def _by_pair(votes: Votes, values: Float[np.ndarray, " votes"], n_models: int) -> ByPair:
    """The sum of the values for each first and second model."""
    sums = np.bincount(votes.first * n_models + votes.second, values, n_models**2)
    return sums.reshape(n_models, n_models)


def _by_pair_and_unit(votes: Votes, values: Float[np.ndarray, " votes"], n_models: int) -> Any:
    """The sums of the values as a sparse matrix, which lists them pair by pair."""
    from scipy.sparse import csr_array

    places = votes.first * n_models + votes.second, votes.unit
    return csr_array((values, places), (n_models**2, votes.n_units))


def _meetings(votes: Votes, n_models: int) -> tuple[ByPair, ByPair]:
    """In how many votes, and in how many units, each pair has met."""
    ones = np.ones_like(votes.weight)
    in_units = np.diff(_by_pair_and_unit(votes, ones, n_models).indptr).reshape(n_models, n_models)
    in_votes = _by_pair(votes, ones, n_models)
    return in_votes + in_votes.T, (in_units + in_units.T).astype(float)


class _WinsByUnit(NamedTuple):
    """What each unit adds to the table of wins, laid out so that a resample's table is quick.

    An entry is one unit's votes between one pair of models. A pair's entries fill whole blocks,
    so that most of the adding is of whole arrays, and only one number a block is scattered.
    """

    unit: Int[AnyArray, "length blocks"]
    won: Float[AnyArray, "length blocks"]  # By the pair's first model. Padding has 0.
    lost: Float[AnyArray, "length blocks"]
    pair: Int[AnyArray, " blocks"]  # `first * models + second`

    @classmethod
    def of(cls, votes: Votes, n_models: int) -> Self:
        won = _by_pair_and_unit(votes, votes.weight * votes.share, n_models)
        lost = _by_pair_and_unit(votes, votes.weight * (1 - votes.share), n_models)
        entries = np.diff(won.indptr)  # Of each pair.
        # A power of two, up to about half of a typical pair's entries, so that little is padding.
        length = min(1 << int(math.log2(entries[entries > 0].mean() / 2 + 1)), _LONGEST_BLOCK)
        blocks = -(-entries // length)
        starts = length * (np.cumsum(blocks) - blocks)
        slots = np.arange(won.nnz) + np.repeat(starts - won.indptr[:-1], entries)
        n_blocks = fine_bucket(int(blocks.sum()))

        def in_blocks(values: np.ndarray, dtype: Any) -> np.ndarray:
            padded = np.zeros(n_blocks * length, dtype)
            padded[slots] = values
            return padded.reshape(n_blocks, length).T.copy()

        return cls(
            in_blocks(won.indices, np.int32),
            in_blocks(won.data, working_float()),
            in_blocks(lost.data, working_float()),
            np.resize(np.repeat(np.arange(n_models**2, dtype=np.int32), blocks), n_blocks),
        )

    @functools.partial(jax.jit, static_argnums=2)
    def wins(self, counts: Int[Array, " units"], n_models: int) -> Float[Array, "models models"]:
        """The table, if each unit is drawn so often."""
        # Each step is stored, since a CPU vectorises neither a gather nor a sum once they fuse.
        floats = backends.materialised(counts.astype(self.won.dtype))
        drawn = backends.materialised(take(floats, jnp.ravel(self.unit))).reshape(self.unit.shape)
        by_block = backends.materialised(
            [sum(x * y for x, y in zip(drawn, z, strict=True)) for z in (self.won, self.lost)]
        )
        pair = jnp.asarray(self.pair)
        won, lost = (
            segment_sums(x, pair, n_models**2).reshape(n_models, n_models) for x in by_block
        )
        return won + lost.T


# Resamples of the votes.


def _map_resamples(
    function: Callable[[Float[Array, "models models"]], Array],
    key: Key,
    votes: Votes,
    n_models: int,
    n_resamples: int,
    schedule: dict[str, Any],
) -> Array:
    """`function` of each resample's table of wins.

    Many independent votes are of few kinds, and only how many of each kind are drawn matters. So
    a bundle of k like votes is drawn Poisson(k) times, which is the Poisson bootstrap of its votes.
    The number of votes then varies, which a rating ignores.
    """
    bundled = _bundles(votes, n_models) if votes.n_units == len(votes.unit) else None
    if bundled is None:
        by_unit = _WinsByUnit.of(votes, n_models)
        draws = resamples(key, votes.n_units, n_resamples=n_resamples)
        return draws.map(lambda counts, _: function(by_unit.wins(counts, n_models)), **schedule)
    one_of_each, sizes = bundled
    by_unit = _WinsByUnit.of(one_of_each, n_models)
    # Only each replicate's key is used, so the resamples are of a single unit.
    return resamples(key, 1, n_resamples=n_resamples).map(
        lambda _, key: function(by_unit.wins(_poisson(key, sizes), n_models)), **schedule
    )


def _bundles(votes: Votes, n_models: int) -> tuple[Votes, Int[np.ndarray, " bundles"]] | None:
    """One vote for each bundle of like votes, and the bundles' sizes. None if few are alike."""
    shares, weights = np.unique(votes.share), np.unique(votes.weight)
    most_kinds = len(votes.unit) // _VOTES_PER_KIND
    if len(votes.unit) < _LEAST_BUNDLED or len(shares) * len(weights) > most_kinds:
        return None
    shape = n_models, n_models, len(shares), len(weights)
    codes = np.searchsorted(shares, votes.share), np.searchsorted(weights, votes.weight)
    kind_of_vote = np.ravel_multi_index((votes.first, votes.second, *codes), shape)
    kinds, counts = np.unique(kind_of_vote, return_counts=True)
    if len(kinds) > most_kinds:
        return None
    n_bundles = -(-counts // _BUNDLE)
    first, second, share, weight = np.unravel_index(np.repeat(kinds, n_bundles), shape)
    sizes = np.zeros(fine_bucket(len(first)), np.int32)
    sizes[: len(first)] = _BUNDLE
    sizes[np.cumsum(n_bundles) - 1] = counts - _BUNDLE * (n_bundles - 1)
    return Votes(first, second, shares[share], weights[weight], np.arange(len(first))), sizes


@jax.jit
def _poisson(key: Array, means: Int[Array, " bundles"]) -> Int[Array, " bundles"]:
    """Poisson counts, by a binary search for a random word in a table of their distributions."""
    from scipy.special import pdtr

    # For each mean, the largest word that gives each count or a lower one.
    chances = pdtr(np.arange(256), np.arange(_BUNDLE + 1)[:, None])
    limits = jnp.asarray(np.floor(chances * (2**32 - 1)).astype(np.uint32).ravel())
    words, _ = threefry(jax.random.key_data(key), jnp.arange(len(means), dtype=jnp.int32), 0)
    words, places = backends.materialised(words), 256 * means
    for step in (128, 64, 32, 16, 8, 4, 2, 1):
        places += jnp.where(take(limits, places + step - 1) < words, step, 0)
    return places - 256 * means


# The fit.


def _fit(
    last_step: float,
    wins: Float[AnyArray, "models models"],
    strengths: Float[AnyArray, " models"],
    preconditioner: Float[AnyArray, "models models"],
) -> Float[Array, " models"]:
    """The likeliest strengths, by Newton's method from those given. NaN if it does not converge.

    The Hessian is the Laplacian of the pairs' `(wins + wins.T) * p * (1 - p)`. Conjugate gradients
    solve it in a few turns, given the inverse of a like one, and unlike LAPACK can be cached.

    A step that would move some pair's gap by d is cut to log(1 + d). The logistic loss's curvature
    changes by at most a factor of exp(d) on the way, so that always climbs, with no line search.
    """
    played = wins + wins.T

    def gaps(x: Array) -> Array:
        return x[:, None] - x[None, :]

    def newton_step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        strengths, _, steps = state
        chances = jax.nn.sigmoid(gaps(strengths))
        # Both sums are of antisymmetric terms, so rounding cannot pull on models that rarely meet.
        gradient = (wins * chances.T - wins.T * chances).sum(axis=1)
        curvature = backends.materialised(played * chances * chances.T)
        step, _ = cg(
            lambda x: (curvature * gaps(x)).sum(axis=1),
            gradient,
            M=lambda x: (preconditioner * x[None, :]).sum(axis=1),
            tol=last_step / 2,
            maxiter=len(wins),
        )
        reach = jnp.where(played > 0, jnp.abs(gaps(step)), 0).max()
        cut = jnp.where(reach > 0, jnp.log1p(reach) / reach, 1)
        return strengths + cut * step, reach, steps + 1

    strengths, reach, _ = lax.while_loop(
        lambda state: (state[1] > last_step) & (state[2] < _MOST_STEPS),
        newton_step,
        (jnp.asarray(strengths), jnp.array(np.inf, wins.dtype), jnp.int32(0)),
    )
    return jnp.where(reach <= last_step, strengths, np.nan)


@jax.jit
def _refit(virtual_wins: Array, estimate: Array, inverse_hessian: Array, wins: Array) -> Array:
    return _fit(_LAST_STEP_OF_A_REPLICATE, wins + virtual_wins, estimate, inverse_hessian)


def _laplacian(links: ByPair) -> ByPair:
    return np.diag(links.sum(axis=1)) - links


def inverse_laplacian(links: ByPair) -> ByPair:
    """Of a connected graph, for vectors that sum to 0. Pinning one model makes it regular."""
    laplacian, pinned = _laplacian(links), links.sum(axis=1).argmax()
    laplacian[pinned, pinned] *= 2
    centring = np.eye(len(links)) - 1 / len(links)
    return centring @ np.linalg.inv(laplacian) @ centring


def resistances_of(inverse_laplacian: ByPair) -> ByPair:
    """Between each two models, if the links are wires."""
    diagonal = np.diag(inverse_laplacian)
    return diagonal[:, None] + diagonal - 2 * inverse_laplacian


# Results that all went one way.


def _tiers(wins: ByPair, models: Sequence[Hashable]) -> Int[np.ndarray, " models"]:
    """Two models share a tier if a chain of wins leads from each to the other.

    The likelihood has a maximum exactly if there is one tier (Ford, 1957).
    """
    from scipy.sparse.csgraph import connected_components

    count, islands = connected_components(wins > 0, connection="weak")
    if count > 1:
        joined = islands == np.bincount(islands).argmax()
        raise ValueError(
            f"No chain of votes joins {listed(_chosen(models, ~joined), repr)} to "
            f"{listed(_chosen(models, joined), repr)}, so their ratings have no common scale. Add "
            "votes between them, or rate each set apart."
        )
    return connected_components(wins > 0, connection="strong")[1]


def _virtual_ties(n_units: ByPair) -> ByPair:
    """For each pair, the chance that a random spanning tree of the meetings joins it directly.

    Such a tree crosses every split of the models, so the pairs across a split get one tie or more
    in all. By Kirchhoff's theorem, the chance is the pair's meetings times its resistance.
    """
    return n_units * resistances_of(inverse_laplacian(n_units))


def _one_sided_results(
    wins: ByPair, tiers: Int[np.ndarray, " models"], models: Sequence[Hashable]
) -> tuple[str, ...]:
    """A note, if the estimate needed virtual ties."""
    if not tiers.any():
        return ()
    unbeaten, winless = ~wins.any(axis=0), ~wins.any(axis=1)
    others = ~unbeaten & ~winless
    sizes = np.bincount(tiers)
    cut_off = others & ((tiers != sizes.argmax()) | (sizes.max() == 1))
    kinds = {"Never lost": unbeaten, "Never won": winless}
    kinds["Only won, or only lost, against some set of the others"] = cut_off
    facts = [f"{kind}: {listed(_chosen(models, x))}." for kind, x in kinds.items() if x.any()]
    return (" ".join([*facts, "One virtual tie keeps such a gap finite. It may be far wider."]),)


def _chosen(models: Sequence[Hashable], flags: Any) -> list[Hashable]:
    return list(itertools.compress(models, flags))
