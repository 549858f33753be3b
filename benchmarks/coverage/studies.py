"""The coverage study's parts for slices, users, documents, runs, folds and tasks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import RepeatedKFold
from sklearn.tree import DecisionTreeClassifier

import jaxmetrics as jm
from benchmarks.coverage.populations import Assays, Classifier, Groups, Regressor, Rows
from benchmarks.coverage.simulation import Effort, summary

Study = Callable[[np.random.Generator, int], dict[str, jm.Interval]]

SMALL_SLICE, LARGE_SLICE = 30, 3000
METRICS = {
    "auroc": (jm.auroc, Classifier()),
    "mcc": (partial(jm.mcc, threshold=0), Classifier()),
    "accuracy": (partial(jm.accuracy, threshold=0), Classifier()),
    "mse": (jm.mse, Regressor()),
}


def repeated(study: Study, name: object, effort: Effort, share: float = 1) -> dict[str, Any]:
    """The intervals of `study(rng, key)` on many data sets, stacked without their replicates."""
    rng = np.random.default_rng([effort.seed, *str(name).encode()])
    found = [
        jax.tree.map(
            lambda x: np.nan if x.size == effort.replicates else np.asarray(x),
            study(rng, int(rng.integers(2**31))),
        )
        for _ in range(max(2, round(effort.data_sets * share)))
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *found)


def held_and_width(found: jm.Interval, true: float) -> list[str]:
    held, width = summary((found.low, found.high), true)
    return [f"{held:.1f}", f"{width:.3g}"]


def small_slice(name: str, effort: Effort) -> Iterator[list[str]]:
    metric, model = METRICS[name]
    site = np.repeat([0, 1], [SMALL_SLICE, LARGE_SLICE])

    def study(rng, key):
        y, p = model.data(lambda: Rows(len(site)).noise(rng, 1)[0])
        found = partial(jm.bootstrap, key, n_resamples=effort.replicates)
        both = found(jm.per(jm.on(metric, "y", "p"), "site"), {"y": y, "p": p, "site": site})
        alone = found(metric, y[:SMALL_SLICE], p[:SMALL_SLICE])
        return {"beside": jax.tree.map(lambda x: np.asarray(x)[..., 0], both), "alone": alone}

    found, true = repeated(study, name, effort), model.true_values()[name]
    yield [name, *held_and_width(found["beside"], true), *held_and_width(found["alone"], true)]


def users(count: int, effort: Effort) -> Iterator[list[str]]:
    """Users have 4 to 20 rows, and the model ranks some users' better than others'."""
    user = np.repeat(np.arange(count), 2 * np.resize([2, 4, 6, 8, 10], count))
    shift, spread = 1.5, 0.7
    metric = jm.mean_over(jm.on(jm.auroc, "click", "score"), "user")

    def study(rng, key):
        click = rng.random(len(user)) < 0.3
        score = click * rng.normal(shift, spread, count)[user] + rng.normal(size=len(user))
        table = {"click": click, "score": score, "user": user}
        return {"auroc": jm.bootstrap(key, metric, table, n_resamples=effort.replicates)}

    true = stats.norm.cdf(shift / np.sqrt(2 + spread**2))
    yield [f"{count} users", *held_and_width(repeated(study, count, effort)["auroc"], true)]


def sparse_columns(assays: Assays, effort: Effort) -> Iterator[list[str]]:
    design, macro = Rows(1000), partial(jm.auroc, multilabel=True)
    of_columns = jm.derive("mean", jnp.nanmean, partial(macro, average=None), bounds=(0, 1))

    def study(rng, key):
        *data, known = assays.data(lambda: design.noise(rng, 1)[0])
        metrics = {"macro auroc": macro, "its columns' mean, by `derive`": of_columns}
        return dict(jm.bootstrap(key, metrics, *data, mask=known, n_resamples=effort.replicates))

    positive = f"{assays.rarest:.1%} to {assays.commonest:.1%} positive"
    data = f"{assays.columns} columns of {design}, {positive}"
    for name, found in repeated(study, assays, effort, share=0.5).items():
        yield [name, data, *held_and_width(found, Classifier().auroc)]


def documents(case: tuple[str, int], effort: Effort) -> Iterator[list[str]]:
    """The rows come shuffled, in four batches, so that most documents span several."""
    (name, count), (metric, model) = case, METRICS[case[0]]
    design = Groups(count)

    def study(rng, key):
        y, p = model.data(lambda: design.noise(rng, 1)[0])
        batches = np.split(rng.permutation(len(y)), 4)
        acc = jm.Accumulator.create(
            {name: metric}, y, p, n_resamples=effort.replicates, key=key, grouped=True
        )
        for rows in batches:
            acc = acc.update(y[rows], p[rows], groups=design.ids[rows])
        whole = jm.bootstrap(key, metric, y, p, groups=design.ids, n_resamples=effort.replicates)
        return {"accumulated": acc.intervals()[name], "whole": whole}

    found, true = repeated(study, case, effort), model.true_values()[name]
    both = (x for way in ("accumulated", "whole") for x in held_and_width(found[way], true))
    yield [name, f"{count} documents", *both]


@dataclass(frozen=True)
class Exam:
    """Two equal methods answer the same items. An answer is right if a sum of normals is above 0.

    Each spread is the standard deviation of a term, beside 1 for an item's and 0.6 for an answer's.
    """

    items: int
    runs: int = 1
    tasks: int = 1
    run_spread: float = 0
    task_spread: float = 0  # Of a task for both methods. Half as much is each method's own.

    def __str__(self) -> str:
        if self.tasks > 1:
            return f"{self.tasks} random tasks of {self.items} items"
        return f"{self.runs} runs, spread {self.run_spread}, {self.items} items"

    @property
    def accuracy(self) -> float:
        variance = 1 + 0.6**2 + self.run_spread**2 + 1.25 * self.task_spread**2
        return stats.norm.cdf(1 / np.sqrt(variance))

    def table(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        shape = 2, self.tasks, self.runs, self.items
        skill = 1 + 0.6 * rng.normal(size=shape) + rng.normal(size=(self.tasks, 1, self.items))
        skill += self.run_spread * rng.normal(size=(*shape[:3], 1))
        skill += self.task_spread * rng.normal(size=(self.tasks, 1, 1))
        skill += self.task_spread / 2 * rng.normal(size=(2, self.tasks, 1, 1))
        ids = zip(("model", "task", "run", "item"), np.indices(shape).reshape(4, -1), strict=True)
        return dict(ids, right=skill.ravel() > 0)


RIGHT = jm.on(jm.mean, "right")


def score_and_gap(
    key: int, table: dict, effort: Effort, metric: Callable = RIGHT, **design: Any
) -> dict[str, jm.Interval]:
    options = {"model": "model", "n_resamples": effort.replicates}
    board = jm.benchmark(key, {"m": metric}, table, **options, **design)
    return {"score": board.scores[0]["m"], "gap": board.differences[1, 0]["m"]}


def verdicts(found: dict[str, Any], true: float) -> list[str]:
    return [
        *held_and_width(found["score"], true),
        f"{100 * np.mean(found['gap'].p_value < 0.05):.1f}",
    ]


def exams(exam: Exam, effort: Effort) -> Iterator[list[str]]:
    design = {"task": "task", "random_tasks": True} if exam.tasks > 1 else {"run": "run"}

    def study(rng, key):
        return score_and_gap(key, exam.table(rng), effort, item="item", **design)

    yield [str(exam), *verdicts(repeated(study, exam, effort), exam.accuracy)]


def long_table(**columns: np.ndarray) -> dict[str, np.ndarray]:
    """From arrays by model, task, run and item."""
    arrays = np.broadcast_arrays(*columns.values())
    ids = zip(("model", "task", "run", "item"), np.indices(arrays[0].shape), strict=False)
    return {name: x.ravel() for name, x in (*ids, *zip(columns, arrays, strict=True))}


def where(table: dict[str, np.ndarray], kept: np.ndarray) -> dict[str, np.ndarray]:
    return {name: x[kept] for name, x in table.items()}


def translations(rng: np.random.Generator) -> tuple[dict, dict, float]:
    """An item is as hard in every language, and each method has its own trouble with it."""
    skill = 1 + rng.normal(size=300) + 0.8 * rng.normal(size=(2, 1, 1, 300))
    right = skill + 0.4 * rng.normal(size=(2, 10, 1, 300)) > 0
    return long_table(right=right), {"task": "task", "item": "item"}, stats.norm.cdf(1.8**-0.5)


def partial_translations(rng: np.random.Generator) -> tuple[dict, dict, float]:
    table, design, true = translations(rng)
    return where(table, table["item"] < 300 - 25 * table["task"]), design, true


def seeds(rng: np.random.Generator, tasks_of_a_seed: int) -> tuple[dict, dict, float]:
    """Five runs on 6 tasks of 200 items. A seed's luck is its own on each task, or one for all."""
    luck = 0.25 * rng.normal(size=(2, 6 // tasks_of_a_seed, 5, 1))
    skill = 1 + luck + rng.normal(size=(6, 1, 200)) + 0.6 * rng.normal(size=(2, 6, 5, 200))
    design = {"task": "task", "run": "run", "item": "item", "missing": "keep"}
    return long_table(right=skill > 0), design, stats.norm.cdf((1 + 0.25**2 + 0.6**2) ** -0.5)


def lone_runs(rng: np.random.Generator, tasks_of_a_seed: int) -> tuple[dict, dict, float]:
    table, design, true = seeds(rng, tasks_of_a_seed)
    return where(table, (table["task"] < 3) | (table["run"] == 0)), design, true


def other_seeds(rng: np.random.Generator, runs: int) -> tuple[dict, dict, float]:
    table, design, true = seeds(rng, 6)
    table = where(table, (table["model"] == 0) | (table["run"] < runs))
    return table | {"run": table["run"] + 5 * table["model"]}, design, true


def rare_folds(
    rng: np.random.Generator, tasks: int, repeats: int, n_folds: int | None
) -> tuple[dict, dict, float]:
    """AUROC in 10 stratified folds of 200 items, of which 20 are positive."""
    y, shift = np.arange(200) < 20, 1.2
    score = shift * y + 0.7 * rng.normal(size=(tasks, 1, 200))
    score = score + 0.7 * rng.normal(size=(2, tasks, 1, 200))
    table = long_table(y=y, score=score + 0.2 * rng.normal(size=(2, tasks, repeats, 200)))
    folds = [
        rng.permuted(np.tile(np.arange(n) % 10, (tasks, repeats, 1)), axis=2) for n in (20, 180)
    ]
    table["fold"] = np.tile(np.concatenate(folds, axis=2).ravel(), 2)
    design = {"task": "task", "run": ["run", "fold"], "item": "item", "n_folds": n_folds}
    true = stats.norm.cdf(shift / np.sqrt(2 * (2 * 0.7**2 + 0.2**2)))
    return table, design | {"metric": jm.on(jm.auroc, "y", "score")}, true


def returns(rng: np.random.Generator) -> tuple[dict, dict, float]:
    """Five runs on 10 tasks, whose scores are log-normal, and differ in level and in spread."""
    level, spread = np.linspace(-1, 1, 10)[:, None], np.resize([0.2, 0.8, 0.4], (10, 1))
    population = np.exp(level + spread * stats.norm.ppf((np.arange(2000) + 0.5) / 2000))
    table = long_table(score=np.exp(level + spread * rng.normal(size=(2, 10, 5))))
    design = {"task": "task", "run": "run", "metric": jm.on(jm.interquartile_mean, "score")}
    return table, design, stats.trim_mean(population.ravel(), 0.25)


def crossed_luck(rng: np.random.Generator, metric: Callable) -> tuple[dict, dict, float]:
    """A method has its luck with each task, and as much with each seed, on all the tasks."""
    score = rng.normal(size=(2, 20, 1)) + rng.normal(size=(2, 1, 20))
    table = long_table(score=score + 0.1 * rng.normal(size=score.shape))
    design = {"task": "task", "run": "run", "random_tasks": True}
    return table, design | {"metric": jm.on(metric, "score")}, 0.0


# From a generator to a table of two equal methods, the options of its call, and the true score.
UNEVEN_SUITES: dict[str, Callable[[np.random.Generator], tuple[dict, dict, float]]] = {
    "10 tasks on the same 300 items": translations,
    "10 tasks on the first 300 to 75 of them": partial_translations,
    "3 of 6 tasks have one run": partial(lone_runs, tasks_of_a_seed=1),
    "the same, where a seed is good at all tasks": partial(lone_runs, tasks_of_a_seed=6),
    "5 seeds against 5 others": partial(other_seeds, runs=5),
    "5 seeds against 3 others": partial(other_seeds, runs=3),
    "10 folds of 2 positives": partial(rare_folds, tasks=1, repeats=1, n_folds=10),
    "10 x 10 such folds": partial(rare_folds, tasks=1, repeats=10, n_folds=10),
    "10 x 10 such folds, no `n_folds`": partial(rare_folds, tasks=1, repeats=10, n_folds=None),
    "3 x 10 such folds on 8 tasks": partial(rare_folds, tasks=8, repeats=3, n_folds=10),
    "interquartile mean of 5 runs on 10 tasks": returns,
    "20 random tasks and 20 seeds": partial(crossed_luck, metric=jm.mean),
    "their interquartile mean": partial(crossed_luck, metric=jm.interquartile_mean),
}


def uneven_suites(name: str, effort: Effort) -> Iterator[list[str]]:
    def study(rng, key):
        table, design, _ = UNEVEN_SUITES[name](rng)
        return score_and_gap(key, table, effort, **design)

    *_, true = UNEVEN_SUITES[name](np.random.default_rng(0))
    yield [name, *verdicts(repeated(study, name, effort, share=0.5 if " x " in name else 1), true)]


LEARNERS = {
    "linear discriminant": LinearDiscriminantAnalysis,
    "decision tree": partial(DecisionTreeClassifier, random_state=0),
}


def cross_validation(learner: str, effort: Effort) -> Iterator[list[str]]:
    """5 x 5 folds of 200 rows. Two methods are one learner on two equally good sets of features.

    The true score is the learner's mean accuracy when it is trained on 160 rows. Each data set's
    estimate is unbiased for that, so it is taken to be their mean.
    """
    rows, folds = 200, 5

    def study(rng, key):
        y = rng.integers(2, size=rows)
        features = rng.normal(size=(2, rows, 5)) + 0.6 * y[:, None]
        splits = RepeatedKFold(n_splits=folds, n_repeats=5, random_state=key).split(y)
        train, test = map(np.stack, zip(*splits, strict=True))
        right = np.array(
            [
                [
                    LEARNERS[learner]().fit(x[seen], y[seen]).predict(x[unseen]) == y[unseen]
                    for seen, unseen in zip(train, test, strict=True)
                ]
                for x in features
            ]
        )
        model, run, _ = np.indices(right.shape)
        by_item = {"model": model, "run": run, "item": np.stack([test, test]), "right": right}
        by_fold = {"model": model[..., 0], "run": run[..., 0], "right": right.mean(axis=-1)}

        def scored(table, **design):
            flat = {name: x.ravel() for name, x in table.items()}
            return score_and_gap(key, flat, effort, run="run", **design)

        return {
            "folds' scores, `n_folds`": scored(by_fold, n_folds=folds),
            "items, `n_folds`": scored(by_item, item="item", n_folds=folds),
            "items, no `n_folds`": scored(by_item, item="item"),
            "folds' scores, no `n_folds`": scored(by_fold),
        }

    for design, found in repeated(study, learner, effort, share=0.5).items():
        yield [f"{learner}: {design}", *verdicts(found, found["score"].estimate.mean())]


def parts() -> dict[str, tuple[str, list[str], Callable, list]]:
    """As `coverage.parts`."""
    of_benchmark = ["design", "a score holds", "width", "equals told apart"]
    runs = [Exam(500, runs, run_spread=x) for runs in (3, 5, 10) for x in (0, 0.05, 0.25)]
    tasks = [Exam(100, tasks=count, task_spread=0.5) for count in (20, 6)]
    return {
        "slices": (
            f"A slice of {SMALL_SLICE} rows beside one of {LARGE_SLICE:,}",
            ["metric", "holds", "width", "holds alone", "width alone"],
            small_slice,
            ["auroc", "mcc", "mse"],
        ),
        "users": ("The mean of AUROC over users", ["data", "holds", "width"], users, [20, 200]),
        "sparse": (
            "Sparse columns, with half of their labels missing",
            ["metric", "data", "holds", "width"],
            sparse_columns,
            [Assays(), Assays(4), Assays(commonest=0.004)],
        ),
        "documents": (
            "A grouped accumulator",
            ["metric", "data", "holds", "width", "`bootstrap` holds", "its width"],
            documents,
            [(name, count) for count in (20, 200) for name in ("accuracy", "mcc", "mse")],
        ),
        "suites": ("`benchmark` of an accuracy", of_benchmark, exams, runs + tasks),
        "uneven": ("`benchmark` of uneven suites", of_benchmark, uneven_suites, [*UNEVEN_SUITES]),
        "folds": ("`benchmark` of cross-validation", of_benchmark, cross_validation, [*LEARNERS]),
    }
