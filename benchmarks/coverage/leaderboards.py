"""The coverage study's parts for mean ranks over tasks, and for ratings from votes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import jaxmetrics as jm
from benchmarks.coverage.simulation import Effort

POINTS = 400 / np.log(10)
# Of six models. The two in the middle are equal, and the ends are often first or last.
SKILLS = np.array([-1.5, -0.5, 0, 0, 0.5, 1.5])
EQUALS = 2, 3


def likeliest_ratings(chances: np.ndarray) -> np.ndarray:
    """The ratings that endless votes would give, if all pairs met equally often."""
    first, second = np.nonzero(~np.eye(len(chances), dtype=bool))
    x = np.eye(len(chances))[first] - np.eye(len(chances))[second]
    weights = np.concatenate([chances[first, second], 1 - chances[first, second]])
    fit = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10)
    strengths = fit.fit(np.tile(x, (2, 1)), np.repeat([1, 0], len(x)), weights).coef_[0]
    return 1000 + POINTS * (strengths - strengths.mean())


@dataclass(frozen=True)
class Suite:
    """A score is the model's skill and a standard normal, on a scale that is the task's own."""

    how: str
    tasks: int
    seeds: int = 1  # Several each have a luck of their own, which is the same on all the tasks.

    def __str__(self) -> str:
        seeds = f", {self.seeds} shared seeds" if self.seeds > 1 else ""
        return f'`"{self.how}"` over {self.tasks} tasks{seeds}'

    def true_values(self) -> np.ndarray:
        chances = stats.norm.cdf((SKILLS[:, None] - SKILLS) / np.sqrt(2))
        return chances.sum(axis=0) + 0.5 if self.how == "rank" else likeliest_ratings(chances)

    def result(self, rng: np.random.Generator, key: int, replicates: int):
        normals = rng.normal(size=(len(SKILLS), self.tasks, 1))
        design = {"model": "model", "task": "task", "random_tasks": True, "n_resamples": replicates}
        if self.seeds > 1:  # Their mean brings half of the normal's variance.
            luck = rng.normal(0, self.seeds**0.5, (len(SKILLS), 1, self.seeds))
            normals, design = (normals + luck) / np.sqrt(2), design | {"run": "seed"}
        scores = (SKILLS[:, None, None] + normals) * rng.lognormal(size=(self.tasks, 1))
        model, task, seed = np.indices(scores.shape).reshape(3, -1)
        table = {"model": model, "task": task, "seed": seed, "x": scores.ravel()}
        board = jm.benchmark(key, partial(jm.mean, higher_is_better=True), table, "x", **design)
        return board.across_tasks(self.how)


@dataclass(frozen=True)
class Arena:
    """Each group, such as a voter, adds a normal of this spread to each skill. Some votes tie."""

    groups: int
    votes: int
    spread: float = 1
    unequal: bool = False  # The k-th group has 1 / k of the first one's votes.
    passed: bool = True

    def __str__(self) -> str:
        if self.groups == self.votes:
            return f"{self.votes:,} independent votes"
        groups = f"{self.groups} {'Zipf ' * self.unequal}groups"
        return f"{self.votes:,} votes in {groups}{'' if self.passed else ', not passed'}"

    def true_values(self) -> np.ndarray:
        normals, weights = np.polynomial.hermite_e.hermegauss(40)
        gaps = (SKILLS[:, None] - SKILLS)[..., None] + np.sqrt(2) * self.spread * normals
        return likeliest_ratings(np.average(special.expit(gaps), axis=-1, weights=weights))

    def result(self, rng: np.random.Generator, key: int, replicates: int):
        shares = 1 / np.arange(1, self.groups + 1) ** self.unequal
        group = np.repeat(
            range(self.groups), np.round(self.votes * shares / shares.sum()).astype(int)
        )
        first = rng.integers(len(SKILLS), size=len(group))
        second = (first + rng.integers(1, len(SKILLS), len(group))) % len(SKILLS)
        skills = SKILLS + self.spread * rng.normal(size=(self.groups, len(SKILLS)))
        chance = special.expit(skills[group, first] - skills[group, second])
        half_tie, luck = 0.3 * np.minimum(chance, 1 - chance), rng.random(len(group))
        share = (1.0 * (luck < chance - half_tie) + (luck < chance + half_tie)) / 2
        return jm.ratings(
            key,
            {"a": first, "b": second, "share": share},
            first="a",
            second="b",
            outcome="share",
            groups=group if self.passed and self.groups < self.votes else None,
            n_resamples=replicates,
        )


def boards(case: Suite | Arena, effort: Effort) -> Iterator[list[str]]:
    rng, true = np.random.default_rng([effort.seed, *str(case).encode()]), case.true_values()
    ends, p_values = [], []
    for _ in range(effort.data_sets):
        board = case.result(rng, int(rng.integers(2**31)), effort.replicates)
        scores = (x for model in range(len(SKILLS)) for x in board.scores[model].values())
        ends.append([(float(x.low), float(x.high)) for x in scores])
        p_values += [float(x.p_value) for x in board.differences[EQUALS].values()]
    low, high = np.moveaxis(ends, -1, 0)
    held = 100 * ((low <= true) & (true <= high)).mean(axis=0)
    told_apart = 100 * np.mean(np.less(p_values, 0.05))
    figures = f"{held.mean():.1f}", f"{held.min():.1f}", f"{np.nanmean(high - low):.3g}"
    yield [str(case), *figures, f"{told_apart:.1f}"]


def parts() -> dict[str, tuple[str, list[str], Callable, list]]:
    """As `coverage.parts`."""
    header = [
        "data",
        "a score holds",
        "that of the worst-covered model",
        "width",
        "equals told apart",
    ]
    suites = [Suite(*case) for case in itertools.product(("rank", "rating"), (10, 40))]
    suites += [Suite("rank", 40, seeds) for seeds in (3, 2)]
    arenas = [Arena(100, 100, 0), Arena(5000, 5000, 0), Arena(20, 1000), Arena(200, 1000)]
    arenas += [Arena(50, 2000, unequal=True), Arena(20, 1000, passed=False)]
    return {
        "across": ("`across_tasks` of six models", header, boards, suites),
        "ratings": ("`ratings` of six models", header, boards, arenas),
    }
