"""Widen a summary across tasks for the test items, or the runs, that those tasks share.

The spread of the tasks shows all the noise that is each one's alone, and none that they have in
common. If ten translations of a test happen to suit a model, it wins all ten, and so it does if its
three checkpoints happen to be good ones. The benchmark's replicates show the first, and
`with_other_runs` adds the second to them. With v[t] a model's number on task t, such as its rank,
and w[t] the task's share, the variance of the summary S = sum(w v) that is missing is

    C = Var(S) - sum(w**2 Var(v))

which is the covariances of the tasks. Each end of an interval moves out in quadrature for it.
For T copies of one task, C is (1 - 1 / T) Var(S). For tasks that merely number their items alike it
is near 0.

A rank that is 1 in most replicates has a small variance, and a long tail on one side. So each side
has a deviation of its own: that of the narrowest normal which reaches as far from the median as the
replicates of S do on that side, times sqrt(C / Var(S)).

A few runs may seem more alike than they are, and then no rank moves in any replicate. So S is also
found under the noise that a model's runs have in common on all the tasks, with Student's tails. The
interval holds the percentiles of those *lucky* replicates too, and the p-value is no less than
theirs. For T copies of one task, that is Student's paired test over the runs.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, UInt32

from jaxmetrics._src.core.programs import to_device
from jaxmetrics._src.intervals.reports import holm
from jaxmetrics._src.results.benchmark import Leaderboard, RunDeviations
from jaxmetrics._src.results.distributions import normal_cdf, normal_quantile
from jaxmetrics._src.results.types import Difference, Differences, Intervals, PendingPairs, Scores
from jaxmetrics._src.suites.student import AnyInterval, changed

# The normal scores at which the replicates' reach is read. 512 of them show no further tail.
_REACHES = np.array([1, 2, 2.5])
_RUN_REPLICATES = 512
_ROUNDING = 1e-9  # A summary that moves by no more than this is constant.

Replicates: TypeAlias = Float[np.ndarray, "models resamples tasks"]


def with_other_runs(
    key: UInt32[np.ndarray, " 2"],
    estimates: Float[np.ndarray, "models tasks"],
    of_items: Replicates | None,
    runs: RunDeviations,
    task_weights: Float[np.ndarray, " tasks"],
) -> tuple[Replicates, Replicates]:
    """Replicates of the tasks' scores as they might be with other runs, and the lucky ones.

    Each run id gets a standard normal, which multiplies its deviations on all the tasks and for all
    the models. That is the wild bootstrap (Wu, 1986).

    A lone run borrows the noise that one run has in the mean of the model's other tasks. Tasks have
    scales of their own, so it is borrowed in proportion to the size of their scores.
    """
    deviations, task_of_slot, run_of_slot = map(np.asarray, runs)
    scores = estimates[:, None] if of_items is None else of_items
    count = _RUN_REPLICATES if of_items is None else of_items.shape[1]
    normals = np.random.default_rng(key.tolist()).standard_normal((run_of_slot.max() + 1, count))
    n_models, n_tasks = estimates.shape
    noise, n_runs = np.zeros((n_models, count, n_tasks)), np.zeros((n_models, 1, n_tasks))
    for task in range(n_tasks):
        slots = task_of_slot == task
        has_run = np.isfinite(deviations[slots])
        noise[..., task] = np.where(has_run, deviations[slots], 0).T @ normals[run_of_slot[slots]]
        n_runs[:, 0, task] = has_run.sum(axis=0)

    sizes = np.abs(np.ma.masked_invalid(scores)).mean(axis=(0, 1)).filled(0)
    lends = (n_runs > 1) & (sizes > 0)
    to_one_run = np.where(lends, np.sqrt(n_runs) / np.where(lends, sizes, 1), 0)

    def moved(scores: np.ndarray, noise: np.ndarray) -> np.ndarray:
        of_one_run = (noise * to_one_run).sum(axis=2) / np.maximum(lends.sum(axis=2), 1)
        noise = np.where(n_runs == 1, of_one_run[..., None] * sizes, noise)
        return (scores + noise).astype(scores.dtype)

    luck = _luck(noise, n_runs, task_weights)
    return moved(scores, noise), moved(estimates[:, None], luck)


def _luck(
    noise: Replicates,
    n_runs: Float[np.ndarray, "models 1 tasks"],
    task_weights: Float[np.ndarray, " tasks"],
) -> Replicates:
    """The part of each model's noise that is common to its tasks, with Student's tails.

    It is the same multiple of each task's standard deviation, and has the same weighted sum as the
    noise. In that sum a task is scaled by all the models' noise on it, so a run that diverged
    counts little more than any other.

    A normal times sqrt(df / chi²) is Student's. The models share the quantile of chi², so that what
    a seed does to them all still cancels in a difference.
    """
    from scipy.special import gammaincinv

    deviations = noise.std(axis=1, keepdims=True)
    scales = np.sqrt((deviations**2).mean(axis=0))
    weights = task_weights / np.where(scales > 0, scales, 1)
    total = (weights * deviations).sum(axis=2, keepdims=True)
    weights = weights / np.where(total > 0, total, 1)
    common = (weights * noise).sum(axis=2, keepdims=True)
    # A harmonic mean, since the tasks that have the fewest runs say the least.
    one_over_df = (weights * deviations / np.maximum(n_runs - 1, 1)).sum(axis=2, keepdims=True)
    df = 1 / np.where(total > 0, one_over_df, 1)
    quantiles, _ = _chi_squared_grid(noise.shape[1])
    chi_squared = 2 * gammaincinv(df / 2, quantiles[:, None])
    return deviations * common * np.sqrt(df / chi_squared)


def _chi_squared_grid(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each lucky replicate's quantile of chi², and the share of chi² that it stands for.

    They crowd towards 0, where Student's tails are. Even ones would show no p-value below
    2 / count, which is not small once Holm's correction has multiplied it.
    """
    even = (np.arange(count) + 0.5) / count
    return even**2, even / even.sum()


def with_shared_noise(
    board: Leaderboard,
    metric: str,
    observed: Float[np.ndarray, "models tasks"],
    redrawn: Replicates,
    lucky: Replicates | None,
    task_weights: Float[np.ndarray, " tasks"] | None,
    bounds: tuple[float, float],
    is_geometric: bool,
) -> Leaderboard:
    """The board with wider intervals and greater p-values. Differences wait until looked up.

    Args:
        board: One metric's summary, with intervals as if no two tasks shared anything.
        observed: v.
        redrawn: v under other items and runs.
        lucky: v under the runs' common noise alone, if the tasks share runs.
        bounds: The least and the most that a score can be.
        is_geometric: Whether a score is exp(S), and not S.
    """
    weights = np.ones(observed.shape[1]) if task_weights is None else task_weights
    shares = weights / weights.sum()

    def as_score(sums: np.ndarray) -> np.ndarray:
        return np.exp(sums) if is_geometric else sums

    centre = as_score((observed[:, None] * shares).sum(axis=2))
    by_luck = (centre if lucky is None else as_score((lucky * shares).sum(axis=2))) - centre
    terms = redrawn * shares
    sums = terms.sum(axis=2)
    replicates = as_score(sums)
    centred = (terms - terms.mean(axis=1, keepdims=True)).reshape(len(terms), -1)
    # The sum over the tasks of the covariance of two models' terms.
    within_tasks = centred @ centred.T / terms.shape[1]
    numbers = {model: i for i, model in enumerate(board.scores)}

    def score(model: Any) -> Intervals:
        i = numbers[model]
        shared = _shared_part(sums[i], within_tasks[i, i])
        widened = _widened(board.scores[model][metric], replicates[i], shared, bounds)
        return Intervals({metric: _with_luck(widened, by_luck[i], bounds)})

    def difference(pair: Sequence[Any]) -> Difference:
        i, j = (numbers[model] for model in pair)
        of_difference = within_tasks[i, i] + within_tasks[j, j] - 2 * within_tasks[i, j]
        shared = _shared_part(sums[i] - sums[j], of_difference)
        limits = bounds[0] - bounds[1], bounds[1] - bounds[0]
        test = board.differences._to_read(tuple(pair))[metric]
        widened = _widened(test, replicates[i] - replicates[j], shared, limits)
        return _with_luck(widened, by_luck[i] - by_luck[j], limits)

    @functools.cache
    def differences() -> list[Intervals]:
        tests = list(map(difference, board.differences))
        p_values = np.array([[x.p_value] for x in tests])
        adjusted = holm(p_values) if board.correction else p_values
        return [
            Intervals({metric: replace(test, p_adjusted=p.reshape(()))})
            for test, p in zip(tests, adjusted, strict=True)
        ]

    scores = to_device([score(model) for model in numbers], None)
    pending = PendingPairs(list(board.differences), lambda place: differences()[place], None)
    return replace(
        board,
        scores=Scores(dict(zip(numbers, scores, strict=True))),
        differences=Differences(pending),
    )


def _shared_part(sums: Float[np.ndarray, " resamples"], within_tasks: float) -> float:
    """C / Var(S), from the replicates of S and sum(w**2 Var(v))."""
    return float(np.clip(1 - within_tasks / sums.var(), 0, 1)) if np.ptp(sums) > _ROUNDING else 0


def _widened(
    interval: AnyInterval,
    replicates: Float[np.ndarray, " resamples"],
    shared: float,
    bounds: tuple[float, float],
) -> AnyInterval:
    """With each end moved out for the part of the replicates' variance that is `shared`."""
    old = jax.device_get(interval)
    if not shared:
        return old
    median, tails = np.median(replicates), normal_cdf(-_REACHES)
    below = ((median - np.quantile(replicates, tails)) / _REACHES).max() * shared**0.5
    above = ((np.quantile(replicates, 1 - tails) - median) / _REACHES).max() * shared**0.5

    n_ends = 2 if old.alternative == "two-sided" else 1
    z = max(-float(normal_quantile(np.array((1 - old.confidence_level) / n_ends))), 1e-9)
    down = np.hypot(old.estimate - old.low, z * below)
    up = np.hypot(old.high - old.estimate, z * above)
    changes = {
        "low": np.maximum(old.estimate - down, bounds[0]),
        "high": np.minimum(old.estimate + up, bounds[1]),
        "std_error": np.sqrt(old.std_error**2 + shared * replicates.var()),
        "degenerate": False,
    }
    if isinstance(old, Difference):
        # It is below alpha just if the widened interval leaves out zero.
        with np.errstate(all="ignore"):
            reach_of_zero = z * np.abs(old.estimate) / (down if old.estimate > 0 else up)
        p = n_ends * normal_cdf(np.asarray(-np.nan_to_num(reach_of_zero)))
        changes["p_value"] = np.maximum(old.p_value, p)
    return changed(old, **{name: np.asarray(x) for name, x in changes.items()})


def _with_luck(
    old: AnyInterval, by_luck: Float[np.ndarray, " resamples"], bounds: tuple[float, float]
) -> AnyInterval:
    """The wider of `old` and the percentile interval of its estimate, moved `by_luck`."""
    if np.abs(by_luck).max() <= _ROUNDING:
        return old
    replicates = np.clip(old.estimate + by_luck, *bounds)
    n_ends = 2 if old.alternative == "two-sided" else 1
    tail = (1 - old.confidence_level) / n_ends
    _, shares = _chi_squared_grid(len(replicates))
    low, high = np.quantile(replicates, [tail, 1 - tail], weights=shares, method="inverted_cdf")
    changes = {
        "low": np.minimum(old.low, low),
        "high": np.maximum(old.high, high),
        "degenerate": False,
    }
    if isinstance(old, Difference):
        beyond_zero = shares[replicates * np.sign(old.estimate) <= 0].sum()
        changes["p_value"] = np.maximum(old.p_value, min(n_ends * beyond_zero, 1))
    return changed(old, **{name: np.asarray(x) for name, x in changes.items()})
