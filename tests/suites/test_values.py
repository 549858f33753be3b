"""`benchmark` against plain statements of its methods in NumPy and SciPy."""

import functools

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import matthews_corrcoef, roc_auc_score

import jaxmetrics as jm
from tests.helpers.long_tables import IDS, MODELS, SIZES, finished, predictions

FRAME = predictions()
SCORES = np.random.default_rng(0).normal(size=(2, 6, 10)) + np.arange(6)[:, None]
of_scores = functools.partial(jm.benchmark, 0, jm.mean, model="model", n_resamples=99)


def scored(frame, **options):
    return jm.benchmark(0, [jm.auroc, jm.mcc], frame, "y", "pred", n_resamples=999, **IDS | options)


@pytest.fixture(scope="module")
def board():
    return scored(FRAME)


def ends(found):
    return np.array([found.low, found.high])


def student(estimate, variance, df):
    t = estimate / np.sqrt(variance)
    return stats.t.interval(0.95, df, estimate, np.sqrt(variance)), 2 * stats.t.sf(abs(t), df)


def test_a_score_is_the_mean_over_tasks_of_the_mean_over_runs(board):
    oracles = {"auroc": roc_auc_score, "mcc": lambda y, p: matthews_corrcoef(y, p > 0.5)}
    for name, oracle in oracles.items():
        cells = FRAME.groupby(["model", "task", "seed"])[["y", "pred"]]
        by_task = cells.apply(lambda x, f=oracle: f(x.y, x.pred)).groupby(["model", "task"]).mean()
        for (model, task), value in by_task.items():
            found = board.by_task[task].scores[model][name]
            assert found.estimate == pytest.approx(value, abs=1e-6)
        for model in MODELS:
            found = board.scores[model][name]
            assert found.estimate == pytest.approx(by_task[model].mean(), abs=1e-6)
    assert list(board.by_task) == list(SIZES)


def test_runs_and_items_follow_obuchowski_and_rockette():
    """A loss is a mean, so the covariances that resampling estimates are known exactly."""
    rng, runs, items = np.random.default_rng(1), 4, 400
    loss = rng.normal(size=(2, runs, items)) + 2 * rng.normal(size=(2, 1, items))
    loss += 0.3 * rng.normal(size=(2, runs, 1))
    model, seed, item = np.indices(loss.shape).reshape(3, -1)
    table = {"model": model, "seed": seed, "id": item, "loss": loss.ravel()}
    board = of_scores(table, "loss", item="id", run="seed", n_resamples=20_000)

    def by_the_book(x):
        between = x.mean(axis=1).var(ddof=1) / runs
        covariances = np.cov(x, ddof=0) / items
        shared = max(covariances[~np.eye(runs, dtype=bool)].mean(), 0)
        variance = between + shared
        return variance, *student(x.mean(), variance, variance**2 * (runs - 1) / between**2)

    gain = board.differences[1, 0]["mean"]
    for found, x in (board.scores[0]["mean"], loss[0]), (gain, loss[1] - loss[0]):
        variance, interval, p = by_the_book(x)
        assert found.std_error == pytest.approx(np.sqrt(variance), rel=0.01)
        assert ends(found) == pytest.approx(interval, abs=0.02 * np.sqrt(variance))
        assert (found.n_units, found.unit) == (runs, "runs")
    assert gain.p_value == pytest.approx(p, rel=0.05)


def test_runs_that_agree_leave_the_interval_of_the_items():
    one = FRAME.query("task == 'skin' and seed == 0")
    copies = one.loc[one.index.repeat(4)].assign(seed=np.tile(range(4), len(one)))
    fixed, with_runs = (
        x.scores["svm"]["auroc"] for x in (scored(one, run=None), scored(copies, task=None))
    )
    assert with_runs.estimate == pytest.approx(float(fixed.estimate))
    assert ends(with_runs) == pytest.approx(ends(fixed), abs=0.35 * float(fixed.std_error))


def test_one_task_with_no_runs_is_compare():
    one = FRAME.query("task == 'skin' and seed == 0")
    by_model = {model: rows.pred.to_numpy() for model, rows in one.groupby("model")}
    truth = one.y.to_numpy()[: SIZES["skin"]]
    expected = jm.compare(0, [jm.auroc, jm.mcc], truth, by_model, n_resamples=999)
    found = scored(one, run=None)
    assert found.scores.to_dict() == expected.scores.to_dict()
    assert found.differences.to_dict() == expected.differences.to_dict()


def test_the_mean_is_of_paired_models_and_of_tasks_that_share_no_id():
    board = scored(FRAME.assign(id=FRAME.task + FRAME.id.astype(str)))
    by_task = [x.scores["knn"]["auroc"].replicates for x in board.by_task.values()]
    mean = board.scores["knn"]["auroc"].replicates
    np.testing.assert_allclose(mean, np.mean(by_task, axis=0), atol=1e-6)
    assert abs(np.corrcoef(by_task)[np.triu_indices(3, 1)]).max() < 0.12
    assert np.corrcoef(mean, board.scores["svm"]["auroc"].replicates)[0, 1] > 0.8


def test_random_tasks_are_the_units(board):
    apart = functools.partial(scored, FRAME, run=[IDS["task"], IDS["run"]])  # No seed is shared.
    found = apart(random_tasks=True).differences["svm", "forest"]["auroc"]
    gains = [x.differences["svm", "forest"]["auroc"].estimate for x in board.by_task.values()]
    test, fixed = stats.ttest_1samp(gains, 0), apart().differences["svm", "forest"]["auroc"]
    low, high = test.confidence_interval()
    # Hill's formula for Student's quantile is good to 0.05% at 2 degrees of freedom.
    assert ends(found) == pytest.approx([min(low, fixed.low), max(high, fixed.high)], abs=3e-4)
    assert found.p_value == pytest.approx(max(test.pvalue, float(fixed.p_value)), rel=1e-3)
    assert (found.n_units, found.unit) == (3, "tasks")


@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
def test_finished_scores_get_the_paired_t_test(alternative):
    """Runs of one id are paired across the tasks too, so each run's mean is one observation."""
    board = of_scores(finished(SCORES), "score", task="task", run="seed", alternative=alternative)
    for own, scores in (board, SCORES.mean(axis=1)), (board.by_task[2], SCORES[:, 2]):
        found = own.differences[1, 0]["mean"]
        test = stats.ttest_rel(scores[1], scores[0], alternative=alternative)
        assert found.std_error == pytest.approx(stats.sem(scores[1] - scores[0]), rel=1e-4)
    assert ends(found) == pytest.approx(tuple(test.confidence_interval()), abs=1e-4)
    assert found.p_value == pytest.approx(test.pvalue, rel=1e-3)


def test_folds_get_nadeau_and_bengios_variance():
    found = of_scores(finished(SCORES[:, :1]), "score", run="seed", n_folds=5).differences[1, 0]
    gains = SCORES[1, 0] - SCORES[0, 0]
    interval, p = student(gains.mean(), (1 / 10 + 1 / 4) * gains.var(ddof=1), 9)
    assert ends(found["mean"]) == pytest.approx(interval, abs=1e-4)
    assert found["mean"].p_value == pytest.approx(p, rel=1e-3)


def test_finished_tasks_get_students_interval():
    board = of_scores(finished(SCORES[..., :1]), "score", task="task", random_tasks=True)
    expected = stats.ttest_1samp(SCORES[0, :, 0], 0).confidence_interval()
    assert ends(board.scores[0]["mean"]) == pytest.approx(tuple(expected), abs=1e-4)
    assert np.isnan(ends(board.by_task[0].scores[0]["mean"])).all()


def test_random_tasks_and_shared_seeds_each_add_their_variance():
    """As in a two-way analysis of variance: the tasks' and seeds' mean squares, less the rest."""
    rng = np.random.default_rng(1)
    scores = SCORES + rng.normal(size=(2, 6, 1)) + 2 * rng.normal(size=(2, 1, 10))
    design = {"task": "task", "run": "seed", "random_tasks": True, "n_resamples": 999}
    both = {"mean": jm.mean, "middle": jm.interquartile_mean}
    board = jm.benchmark(0, both, finished(scores), "score", model="model", **design)
    gains = scores[1] - scores[0]
    by_task, by_seed = gains.mean(axis=1), gains.mean(axis=0)
    rest = ((gains - by_task[:, None] - by_seed + gains.mean()) ** 2).sum() / (5 * 9) / gains.size
    variance = stats.sem(by_task) ** 2 + stats.sem(by_seed) ** 2 - rest
    assert board.differences[1, 0]["mean"].std_error == pytest.approx(variance**0.5, rel=1e-4)
    assert board.differences[1, 0]["middle"].std_error == pytest.approx(variance**0.5, rel=0.15)


def test_random_tasks_and_shared_items_each_add_their_variance():
    """The tasks are one test with an offset each, so their spread shows nothing of its items."""
    offsets, losses = np.array([0, 0.1, 0.3]), np.random.default_rng(0).normal(size=100)
    task, item = np.indices((3, 100)).reshape(2, -1)
    table = {"model": 0 * task, "task": task, "item": item, "x": offsets[task] + losses[item]}
    design = {"model": "model", "task": "task", "item": "item", "n_resamples": 499}
    fixed, random = (
        jm.benchmark(0, jm.mean, table, "x", random_tasks=x, **design).scores[0]["mean"]
        for x in (False, True)
    )
    expected = stats.sem(offsets) ** 2 + float(fixed.replicates.var(ddof=1))
    assert random.std_error**2 == pytest.approx(expected, rel=1e-3)


@pytest.mark.plumbing
def test_a_tail_that_no_task_reaches_is_not_reached_by_many():
    task, other = np.indices((20, 10)).reshape(2, -1)
    rng, tails = np.random.default_rng(0), functools.partial(jm.quantile, q=[0.5, 0.95])
    table = {"model": 0 * task, "task": task, "other": other, "x": rng.normal(size=200)}

    def is_unreached(table, **design):
        board = jm.benchmark(0, tails, table, "x", model="model", task="task", **design)
        return np.isnan(board.scores[0]["quantile"].high).tolist()

    assert is_unreached(table, item="other", n_resamples=99) == [False, True]
    # As finished scores they are pooled, and are 200 unless the ten seeds decide them.
    assert is_unreached(table, run="other", n_resamples=99) == [False, False]
    assert is_unreached(table | {"x": table["x"] + other}, run="other", n_resamples=99)[1]


def test_a_gain_that_never_varies_has_only_the_sign_test():
    scores = np.array([[[0.0, 1, 2]], [[2.0, 3, 4]]])
    found = of_scores(finished(scores), "score", run="seed").differences[1, 0]["mean"]
    assert (found.estimate, found.p_value) == (2, 0.25)
    assert np.isnan(ends(found)).all()


def test_folds_may_differ_in_their_items_and_tasks_in_their_runs():
    folds = FRAME[(FRAME.id // 3 % 4 == FRAME.seed) & ((FRAME.task != "lung") | (FRAME.seed < 3))]
    cells = folds.query("model == 'knn'").groupby(["task", "seed"])[["y", "pred"]]
    expected = cells.apply(lambda x: roc_auc_score(x.y, x.pred)).groupby("task").mean().mean()
    found = scored(folds).scores["knn"]["auroc"]
    assert found.estimate == pytest.approx(expected, abs=1e-6)
    assert found.low < expected < found.high


def test_weights_masks_and_groups_are_those_of_compare():
    frame = FRAME.query("seed == 0").assign(w=lambda x: 1.0 + x.id % 4, keep=lambda x: x.id >= 6)
    frame = frame.loc[frame.index.repeat(4)].assign(copy=np.tile(range(4), len(frame)))
    frame["item"] = 4 * frame.id + frame["copy"]
    options = {"sample_weight": "w", "mask": "keep", "groups": "id", "n_resamples": 1999}
    board = jm.benchmark(
        0, jm.brier, frame, "y", "pred", model="model", item="item", task="task", **options
    )
    own = frame.query("task == 'skin' and model == 'knn'")
    expected = jm.bootstrap(0, jm.on(jm.brier, "y", "pred"), own, **options)
    found = board.by_task["skin"].scores["knn"]["brier"]
    assert found.estimate == pytest.approx(float(expected.estimate), rel=1e-5)
    assert found.std_error == pytest.approx(float(expected.std_error), rel=0.08)
    assert (found.n_units, found.unit) == (144, "groups")
