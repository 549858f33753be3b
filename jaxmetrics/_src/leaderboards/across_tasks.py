"""Summaries of a benchmark that do not depend on the scale of each task's scores.

All but the rating give each model a number for each task, and are then `compare` of its mean with
the tasks as rows. The rating counts each pair on each task as a vote, with the tasks as groups. On
a task where higher is better, and M models score x:

    x                                                   8      2      4
    rank                                                1      3      2
    win rate      (M - rank) / (M - 1)                  1      0      1/2
    normalised    (x - worst) / (best - worst)          1      0      1/3
    relative      log(x / baseline's), then exp(mean)   log 4  0      log 2
    rating        a vote for each pair                  beats both, loses to both, beats one

Where tasks share test items or run ids, `shared_noise.py` then widens the intervals.
"""

import functools
import itertools
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.limits import check_choice
from jaxmetrics._src.core.types import Key
from jaxmetrics._src.inference.bootstrap import compare
from jaxmetrics._src.intervals.methods import IntervalRule
from jaxmetrics._src.intervals.reports import holm, pairs_of
from jaxmetrics._src.leaderboards.bradley_terry import POINTS, Votes
from jaxmetrics._src.leaderboards.rating_intervals import rate
from jaxmetrics._src.leaderboards.shared_noise import with_other_runs, with_shared_noise
from jaxmetrics._src.metrics.custom import derive
from jaxmetrics._src.metrics.values import mean
from jaxmetrics._src.results.benchmark import Benchmark, Leaderboard
from jaxmetrics._src.results.printing import ENTRIES_SHOWN
from jaxmetrics._src.results.standings import levels
from jaxmetrics._src.results.tables import listed, one_line
from jaxmetrics._src.results.types import (
    Comparison,
    Differences,
    Interval,
    Intervals,
    PendingPairs,
    Scores,
    no_direction,
)

# What tables call a score of each kind.
_QUANTITIES = {
    "rank": "mean rank",
    "win_rate": "win rate",
    "rating": "rating",
    "normalised": "normalised score",
    "relative": "relative score",
}

_MOST_ENUMERATED = 13  # Tasks, up to which SciPy tests tied differences exactly.

ByTask = Float[np.ndarray, "models *_resamples tasks"]


class TaskScores(NamedTuple):
    """One metric's scores on the tasks that count: those that have a weight, and some score."""

    models: list[Any]
    tasks: list[Hashable]
    values: ByTask  # NaN where a model lacks the task.
    signs: Int[np.ndarray, " tasks"]  # 1 where higher is better, and otherwise -1.
    weights: Float[np.ndarray, " tasks"] | None
    unscored: list[Hashable]  # The tasks on which no model has a score.
    redrawn: ByTask | None = None  # The values under other items and runs, if tasks share theirs.
    lucky: ByTask | None = None  # And under the runs' common noise alone: see `shared_noise.py`.

    @classmethod
    def of(cls, board: Benchmark, asked: str, only: str | None = None) -> dict[str, Self]:
        """Of each metric that can be ranked, or `only` one. Errors name the call that `asked`."""
        models = list(board.scores)
        if backends.is_tracing():
            raise ValueError(f"{asked} works on the host. Call it outside jit.")
        if len(models) < 2:
            raise ValueError(f"{asked} sets models against each other, so it needs two or more.")
        metrics = list(board.scores[models[0]])
        if only is not None and only not in metrics:
            raise ValueError(f"metric is {only!r}, but board has {metrics}. Pass one, or none.")
        metrics = metrics if only is None else [only]
        directed = [x for x in metrics if None not in board._task_directions(x)]
        if not directed:
            raise no_direction(asked, metrics)
        single = [x for x in directed if board._task_estimates(x).shape[2] == 1]
        if not single:
            raise ValueError(
                f"{asked} needs a metric that is one number, and {listed(directed, repr)} has "
                "several. Add its average to the benchmark, or pick one of its values with derive."
            )
        return {metric: cls._of_metric(board, metric, asked) for metric in single}

    @classmethod
    def _of_metric(cls, board: Benchmark, metric: str, asked: str) -> Self:
        if unlike := [task for name, task in board._unlike_items if name == metric]:
            raise ValueError(
                f"{asked} sets scores against each other, but gaps have left the models with "
                f"different items or folds for {metric!r} on {listed(unlike, repr)}. Pass "
                'missing="drop" to benchmark, which keeps those that all of them have.'
            )
        tasks, estimates = list(board.by_task), board._task_estimates(metric)[..., 0]
        weights = None if board._task_weights is None else np.asarray(board._task_weights, float)
        is_unscored = np.isnan(estimates).all(axis=0)
        kept = np.flatnonzero(~is_unscored if weights is None else ~is_unscored & (weights > 0))
        if len(kept) < 2:
            raise ValueError(
                f"{asked} needs two tasks or more, and {metric!r} has a score that counts on "
                f"{len(kept)}. Name the data sets with task=, or for one use the board's ranks."
            )
        redrawn, lucky = _replicates(board, metric, estimates, weights)
        return cls(
            models=list(board.scores),
            tasks=[tasks[i] for i in kept],
            values=estimates[:, kept],
            signs=np.array([1 if x else -1 for x in board._task_directions(metric)])[kept],
            weights=None if weights is None else weights[kept],
            unscored=[tasks[i] for i in np.flatnonzero(is_unscored)],
            redrawn=None if redrawn is None else redrawn[..., kept],
            lucky=None if lucky is None else lucky[..., kept],
        )

    @property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.values).any())

    @property
    def merits(self) -> ByTask:
        """Higher is better. They keep their precision, by which `levels` finds the ties."""
        return self.values * self.signs.astype(self.values.dtype)

    @property
    def filled(self) -> ByTask:
        """The merits, with the worst of a task for each model that lacks it."""
        merits = self.merits.astype(float)
        return np.where(np.isnan(merits), np.nanmin(merits, axis=0), merits)

    def ranks(self) -> ByTask:
        from scipy.stats import rankdata

        return rankdata(levels(self.merits), axis=0)

    def win_rates(self) -> ByTask:
        return (len(self.models) - self.ranks()) / (len(self.models) - 1)

    def normalised(self) -> ByTask:
        """An infinite score is at an end, with the finite ones scaled between their own."""
        merits, level = self.merits.astype(float), levels(self.merits)
        finite = np.isfinite(merits)
        worst = merits.min(axis=0, where=finite, initial=np.inf)
        best = merits.max(axis=0, where=finite, initial=-np.inf)
        with np.errstate(all="ignore"):
            scaled = np.clip(np.nan_to_num((merits - worst) / (best - worst)), 0, 1)
        scaled = np.where(level == level.max(axis=0), 0, np.where(level == 0, 1, scaled))
        # Where all the models tie, each is as near the best as the worst.
        return np.where(level.any(axis=0), scaled, 0.5)

    def log_ratios(self, baseline: int) -> ByTask:
        """Of each score to the baseline's. Tasks of opposite directions make higher the better."""
        bad = (self.values <= 0) | np.isinf(self.values)
        if bad.any():
            model, task = np.argwhere(bad)[0]
            raise ValueError(
                f'"relative" takes ratios of scores that are positive and finite, but '
                f"{self.models[model]!r} has {self.values[model, task]:g} on {self.tasks[task]!r}. "
                'Use "normalised" or "rank".'
            )
        logs = np.log(np.abs(self.filled))
        return (logs - logs[baseline]) * (self.signs if (self.signs > 0).any() else 1)

    def by_task(self, how: str, baseline: Hashable | None) -> ByTask:
        """The numbers that a summary is the mean of. A rating is none, but goes with the wins."""
        if how == "relative":
            return self.log_ratios(self.models.index(baseline))
        if how == "normalised":
            return self.normalised()
        return self.ranks() if how == "rank" else self.win_rates()

    def with_values(self, replicates: ByTask, positive: bool) -> Self:
        """With replicates as values. Gaps stay, and so does a score that must be `positive`."""
        values = self.values[:, None]
        stays = np.isnan(values) | np.isnan(replicates) | (positive & (replicates <= 0))
        return self._replace(values=np.where(stays, values, replicates))

    def votes(self) -> Votes:
        """One for each pair of models on each task, with the task as its unit."""
        level, n_tasks = levels(self.merits), len(self.tasks)
        first, second = np.triu_indices(len(self.models), 1)
        shares = (1 + np.sign(level[second] - level[first])) / 2
        weights = np.ones(n_tasks) if self.weights is None else self.weights
        return Votes(
            first=np.repeat(first, n_tasks),
            second=np.repeat(second, n_tasks),
            share=shares.ravel(),
            weight=np.tile(weights, len(first)),
            unit=np.tile(np.arange(n_tasks), len(first)),
        )

    def notes(self) -> list[str]:
        gaps = [
            f"{one_line(self.models[model])} on {one_line(self.tasks[task])}"
            for model, task in np.argwhere(np.isnan(self.values))
        ]
        notes = []
        if gaps:
            notes.append(f"Counted as the worst, for want of a score: {listed(gaps)}.")
        if self.unscored:
            notes.append(f"Left out, since no model has a score there: {listed(self.unscored)}.")
        return notes


def _replicates(
    board: Benchmark, metric: str, estimates: ByTask, weights: Float[np.ndarray, " tasks"] | None
) -> tuple[ByTask | None, ByTask | None]:
    """`TaskScores.redrawn` and `lucky`, of all the tasks."""
    of_items = jax.device_get((board._task_replicates or {}).get(metric))
    if (runs := (board._run_deviations or {}).get(metric)) is None:
        return of_items, None
    weights = np.ones(estimates.shape[1]) if weights is None else weights
    return with_other_runs(np.asarray(board._key), estimates, of_items, runs, weights)


def across_tasks(board: Benchmark, how: str, baseline: Hashable | None) -> Leaderboard:
    """See `Benchmark.across_tasks`."""
    check_choice("how", how, _QUANTITIES)
    by_metric, models = TaskScores.of(board, "across_tasks"), list(board.scores)
    if how == "relative" and baseline is None:
        raise ValueError(
            f'"relative" needs baseline=, the model to divide by: one of {listed(models, repr)}.'
        )
    pairs = pairs_of(models, baseline, "models")
    if how == "relative":
        pairs = pairs_of(models, None, "models")
    boards = {name: summed_up(board, name, x, how, baseline) for name, x in by_metric.items()}

    # A note that holds of every metric is made once, and any other names its metric.
    by_note: dict[str, list[str]] = {}
    for name, scores in by_metric.items():
        for note in (*scores.notes(), *boards[name]._notes):
            by_note.setdefault(note, []).append(name)
    notes = [
        x if len(names) == len(boards) else f"{listed(names)}: {x}" for x, names in by_note.items()
    ]
    if others := [name for name in board.scores[models[0]] if name not in boards]:
        notes.append(f"Left out, with no direction or several values: {listed(others)}.")

    def of_pair(place: int) -> Intervals:
        by_name = {name: x.differences._to_read(pairs[place])[name] for name, x in boards.items()}
        return Intervals(by_name)

    by_model: dict[Any, Intervals] = {
        model: Intervals({name: x.scores[model][name] for name, x in boards.items()})
        for model in models
    }
    return Leaderboard(
        Scores(by_model),
        Differences(PendingPairs(pairs, of_pair, None)),
        board.correction,
        _directions=tuple(pair for x in boards.values() for pair in x._directions),
        _notes=tuple(notes),
        _quantity=_QUANTITIES[how],
    )


def summed_up(
    board: Benchmark, metric: str, scores: TaskScores, how: str, baseline: Any
) -> Leaderboard:
    """One metric's summary, with the key and the options that the benchmark had."""
    over_tasks = _over_tasks(board, metric, scores, how, baseline)
    if scores.redrawn is None:
        return over_tasks
    is_geometric = how == "relative"
    unit = _points_per_win_rate(over_tasks, metric, scores) if how == "rating" else 1

    def by_task(values: ByTask) -> ByTask:
        return unit * scores.with_values(values, positive=is_geometric).by_task(how, baseline)

    return with_shared_noise(
        over_tasks,
        metric,
        observed=unit * scores.by_task(how, baseline),
        redrawn=by_task(scores.redrawn),
        lucky=None if scores.lucky is None else by_task(scores.lucky),
        task_weights=scores.weights,
        bounds=_bounds(how, len(scores.models)),
        is_geometric=is_geometric,
    )


def _bounds(how: str, n_models: int) -> tuple[float, float]:
    others = {"rank": (1, n_models), "rating": (-np.inf, np.inf), "relative": (0, np.inf)}
    return others.get(how, (0, 1))


def _points_per_win_rate(board: Leaderboard, metric: str, scores: TaskScores) -> float:
    """Among models that all meet, a rating rises with the win rate.

    This is the slope from the worst to the best, and no less than that among equal models.
    """
    n_models = len(scores.models)
    among_equals = 4 * POINTS * (n_models - 1) / n_models
    ratings = [float(x[metric].estimate) for x in board.scores.values()]
    span = np.ptp(np.average(scores.ranks(), axis=1, weights=scores.weights)) / (n_models - 1)
    return max(np.ptp(ratings) / span if span > 1e-9 else 0, among_equals)


def _over_tasks(
    board: Benchmark, metric: str, scores: TaskScores, how: str, baseline: Any
) -> Leaderboard:
    """The summary with its intervals over redrawn tasks, as if no two tasks shared anything."""
    example = board.scores._named_intervals()[0].interval  # It shows the benchmark's options.
    key = 0 if board._key is None else board._key  # Release 0.3 did not keep it.
    rule = IntervalRule(
        "auto", example.confidence_level, board.correction, example.alternative, unit="tasks"
    )
    models, n_resamples = scores.models, len(example.replicates)
    if how == "rating":
        votes = scores.votes()
        return rate(key, votes, models, metric, rule, n_resamples=n_resamples, baseline=baseline)

    values, bounds = scores.by_task(how, baseline), _bounds(how, len(models))
    if how != "relative":
        summary: Any = functools.partial(mean, bounds=bounds, higher_is_better=how != "rank")
        return _compared(key, metric, summary, values, scores, rule, n_resamples, baseline)

    # The baseline is only the divisor here, and all pairs are still compared.
    higher = bool((scores.signs > 0).any())
    summary = derive(how, jnp.exp, mean, bounds=bounds, higher_is_better=higher)
    relative = _compared(key, metric, summary, values, scores, rule, n_resamples, None)
    # Its own score is 1 by definition, and not for want of variation.
    one = relative.scores[baseline][metric]
    exact = replace(one, low=one.estimate, high=one.estimate, degenerate=one.degenerate & False)
    by_model = {**relative.scores, baseline: Intervals({metric: exact})}
    return replace(relative, scores=Scores(by_model))


def _compared(
    key: Key,
    metric: str,
    summary: Any,
    values: ByTask,
    scores: TaskScores,
    rule: IntervalRule,
    n_resamples: int,
    baseline: Any,
) -> Leaderboard:
    """`compare` of the `summary` of each model's `values`, with the tasks as rows."""
    models = scores.models

    @functools.cache
    def compared(baseline: Any) -> Comparison:
        return compare(
            key,
            {metric: summary},
            None,
            dict(zip(models, values, strict=True)),
            baseline,
            rule.correction,  # type: ignore[arg-type]
            n_resamples=n_resamples,
            confidence_level=rule.level,
            sample_weight=scores.weights,
            alternative=rule.alternative,  # type: ignore[arg-type]
        )

    # One key gives the same scores with any pairs, so those too many to print wait until asked for.
    pairs = pairs_of(models, baseline, "models")
    differences_wait = baseline is None and len(pairs) > ENTRIES_SHOWN
    at_once = compared(models[0] if differences_wait else baseline)

    def of_pair(place: int) -> Intervals:
        return _of_tasks(compared(baseline).differences._to_read(pairs[place]))

    return Leaderboard(
        Scores({model: _of_tasks(x) for model, x in at_once.scores.items()}),
        Differences(PendingPairs(pairs, of_pair, None)),
        rule.correction,
        _directions=at_once._directions,
    )


def _of_tasks(intervals: Mapping[str, Interval]) -> Intervals:
    return Intervals({name: replace(x, unit="tasks") for name, x in intervals.items()})


# The bars of the critical-difference diagram.


def alike_in_rank(scores: TaskScores, alpha: float) -> Bool[np.ndarray, "models models"]:
    """Which pairs Wilcoxon's signed-rank test, with Holm's correction, does not tell apart.

    Tasks on which the two tie are left out of their test.
    """
    level, merits = levels(scores.merits), scores.filled
    pairs = list(itertools.combinations(range(len(merits)), 2))
    p = np.ones((len(pairs), 1))
    for place, (first, second) in enumerate(pairs):
        signs = np.sign(level[second] - level[first])
        differ = signs != 0
        if differ.any():
            with np.errstate(invalid="ignore"):
                sizes = np.abs(np.nan_to_num(merits[first] - merits[second]))
            # A gap has the worst score, and still loses to it by the least that there is.
            p[place] = _wilcoxon((signs * np.maximum(sizes, np.finfo(float).tiny))[differ])
    alike = np.ones((len(merits), len(merits)), bool)
    alike[np.triu_indices(len(merits), 1)] = holm(p)[:, 0] >= alpha
    return alike & alike.T


def _wilcoxon(differences: Float[np.ndarray, " tasks"]) -> float:
    """SciPy's two-sided p-value, of differences that are not 0."""
    from scipy.stats import rankdata, wilcoxon

    count, ranks = len(differences), rankdata(np.abs(differences))
    if count > _MOST_ENUMERATED or len(np.unique(ranks)) == count:
        return float(wilcoxon(differences).pvalue)
    # SciPy would try every choice of signs too, but one by one, in up to a second for each pair.
    bits = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
    signs = 1 - 2 * bits
    return float(np.mean(np.abs(signs @ ranks) >= abs(np.sign(differences) @ ranks)))
