"""Summaries across tasks against pandas, SciPy and a logistic regression."""

import itertools
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmetrics as jm
from jaxmetrics._src.leaderboards.across_tasks import TaskScores, _wilcoxon, alike_in_rank
from tests.helpers.boards import GAIN, LOSS, board_of
from tests.leaderboards.test_ratings import regression

MODELS, TASKS = 5, 14
MIDDLE = partial(jm.interquartile_mean, higher_is_better=True)


def scores(seed=0, gaps=0.15):
    """Of unlike scales and signs, with ties and gaps."""
    rng = np.random.default_rng(seed)
    x = np.round(rng.normal(np.linspace(0, 2, MODELS)[:, None], 1, (MODELS, TASKS)) * 2)
    x = (x + rng.integers(-9, 9, TASKS)) * 4.0 ** rng.integers(-6, 9, TASKS)
    return np.where(rng.random(x.shape) < gaps, np.nan, x)


def estimates(board, metric="score"):
    return np.array([x[metric].estimate for x in board.scores.values()])


def beats(x):
    """For each model, rival and task. Higher is better, and a gap is the worst."""
    x = np.nan_to_num(x, nan=-np.inf)
    return (x[:, None] > x) + (x[:, None] == x) / 2


@pytest.mark.parametrize(("seed", "metric", "sign"), [(0, GAIN, 1), (1, LOSS, -1)])
def test_each_summary_matches_its_definition_with_ties_and_gaps(seed, metric, sign):
    x = scores(seed)
    board, frame = board_of(x, metric), pd.DataFrame(sign * x)
    ranks = frame.rank(ascending=False, na_option="bottom")
    assert frame.isna().any().any() and (ranks % 1 > 0).any().any()
    wins, scaled = beats(sign * x), (frame - frame.min()) / (frame.max() - frame.min())
    expected = {
        "rank": ranks.mean(axis=1),
        "win_rate": (wins.sum(axis=1) - 0.5).mean(axis=1) / (MODELS - 1),
        "normalised": scaled.mask(frame == frame.max(), 1).fillna(0).mean(axis=1),
    }
    pairs = itertools.combinations(range(MODELS), 2)
    votes = [(a, b, share) for a, b in pairs for share in wins[a, b]]
    expected["rating"] = regression(pd.DataFrame(votes, columns=["a", "b", "share"]))
    for how, values in expected.items():
        found = board.across_tasks(how)
        np.testing.assert_allclose(estimates(found), values, 1e-6)
        assert "Counted as the worst" in str(found) and f"{TASKS} tasks" in str(found)
        best = np.argmin(values) if how == "rank" else np.argmax(values)
        assert found.ranks[best]["score"].estimate == 1


def test_a_mean_rank_has_the_interval_and_the_tests_of_compare():
    x = scores(gaps=0)
    found = board_of(x, confidence_level=0.9).across_tasks("rank")
    ranks, rank = dict(enumerate(stats.rankdata(-x, axis=0))), lambda x: x
    rank = {"score": jm.derive("rank", rank, jm.mean, bounds=(1, MODELS))}
    expected = jm.compare(0, rank, None, ranks, n_resamples=499, confidence_level=0.9).to_pandas()
    for column in ("estimate", "low", "high", "p_adjusted"):
        np.testing.assert_allclose(found.to_pandas()[column], expected[column], 1e-4)
    assert len(board_of(x).across_tasks("rank", baseline=2).differences) == MODELS - 1


def test_relative_scores_are_geometric_means_of_ratios():
    x = np.abs(scores()) + 1e-3
    found = board_of(x, LOSS).across_tasks("relative", baseline=1)
    filled = np.where(np.isnan(x), np.nanmax(x, axis=0), x)
    np.testing.assert_allclose(estimates(found), stats.gmean(filled / filled[1], axis=1), 1e-5)
    assert f"{found.scores[1]['score']:.3f}" == "1.000 [1.000, 1.000]"
    assert found.ranks[estimates(found).argmin()]["score"].estimate == 1
    gap, score = found.differences[3, 1]["score"], found.scores[3]["score"]
    np.testing.assert_allclose(gap.replicates, score.replicates - 1, atol=1e-5)


def test_tasks_count_by_their_weights_and_each_in_its_own_direction():
    x, weights = np.abs(scores(gaps=0)) + 1e-3, np.arange(TASKS) ** 2
    signs = np.where(np.arange(TASKS) % 3, 1, -1)
    losses = {task: {"score": LOSS} for task in range(0, TASKS, 3)}
    board = board_of(x, task_metrics=losses, task_weight="weight")
    expected = np.average(stats.rankdata(-signs * x, axis=0), 1, weights)
    np.testing.assert_allclose(estimates(board.across_tasks("rank")), expected, 1e-6)
    relative = board.across_tasks("relative", baseline=0)
    expected = stats.gmean((x / x[0]) ** signs, axis=1, weights=np.broadcast_to(weights, x.shape))
    np.testing.assert_allclose(estimates(relative), expected, 1e-5)
    assert relative.ranks[expected.argmax()]["score"].estimate == 1
    pairs = list(itertools.combinations(range(MODELS), 2))
    votes = [(a, b, share) for a, b in pairs for share in beats(signs * x)[a, b]]
    votes = pd.DataFrame(votes, columns=["a", "b", "share"])
    expected = regression(votes, np.tile(weights, len(pairs)))
    np.testing.assert_allclose(estimates(board.across_tasks("rating")), expected, 1e-6)


@pytest.mark.plumbing
@pytest.mark.parametrize("how", ["rank", "win_rate", "rating", "normalised", "relative"])
def test_winning_every_copy_of_one_test_by_luck_is_no_finding(how):
    """The second model leads by one standard error of the items, on all the tasks."""
    lead = np.random.default_rng(0).normal(size=60)
    lead = (lead - lead.mean()) / lead.std() + 60**-0.5
    model, task, item = np.indices((2, TASKS, 60)).reshape(3, -1)
    table = {"model": model, "task": task, "x": 9 + model * lead[item] * (1 + task / 100)}
    ids = {"model": "model", "task": "task", "item": "id", "n_resamples": 499}
    shared, apart = (
        jm.benchmark(0, GAIN, table | {"id": x}, "x", **ids).across_tasks(how, baseline=0)
        for x in (item, item + 60 * task)
    )
    gain = shared.differences[1, 0]["mean"]
    assert gain.low < 0 < gain.high and gain.p_adjusted > 0.1
    assert apart.differences[1, 0]["mean"].p_value < 0.05
    assert gain.estimate == apart.differences[1, 0]["mean"].estimate
    assert shared.scores[1]["mean"].std_error > 1.5 * apart.scores[1]["mean"].std_error


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("how", "metric"),
    [("rank", GAIN), ("rating", GAIN), ("relative", GAIN), ("rank", MIDDLE)],
)
def test_winning_every_task_with_three_lucky_seeds_is_no_finding(how, metric):
    """The second model's seeds lead by 0, 1 and 2, which Student's test puts at p = 0.23."""
    model, task, seed = np.indices((2, TASKS, 3)).reshape(3, -1)
    noise = np.random.default_rng(0).normal(0, 0.05, len(seed))
    table = {"model": model, "task": task, "seed": seed, "x": 9 + task + model * seed + noise}
    ids = {"model": "model", "task": "task", "n_resamples": 499}
    shared, apart = (
        jm.benchmark(0, {"x": metric}, table, "x", run=run, **ids).across_tasks(how, baseline=0)
        for run in ("seed", ["task", "seed"])
    )
    gain, independent = shared.differences[1, 0]["x"], apart.differences[1, 0]["x"]
    assert gain.low < 0 < gain.high and gain.p_value > 0.1
    assert independent.p_value < 0.05 and gain.estimate == independent.estimate


@pytest.mark.plumbing
@pytest.mark.parametrize(("how", "lead"), [("rank", 4), ("normalised", 4), ("rank", 15)])
def test_a_clean_sweep_by_three_seeds_is_as_sure_as_students_test_of_them(how, lead):
    """Leads of 3, 4 and 5 give p = 0.020, though normal noise would hardly ever move a rank."""
    model, task, seed = np.indices((2, TASKS, 3)).reshape(3, -1)
    leads = lead + np.array([-1, 0, 1])
    table = {"model": model, "task": task, "seed": seed, "x": 9.0 + task + model * leads[seed]}
    ids = {"model": "model", "task": "task", "run": "seed", "n_resamples": 499}
    gain = jm.benchmark(0, GAIN, table, "x", **ids).across_tasks(how).differences[1, 0]["mean"]
    assert 0.5 < gain.p_value / stats.ttest_1samp(leads, 0).pvalue < 2
    assert gain.low * gain.high > 0


@pytest.mark.plumbing
def test_a_run_that_diverged_leaves_the_other_models_as_sure_as_they_were():
    model, task, seed = np.indices((3, TASKS, 3)).reshape(3, -1)
    x = np.random.default_rng(0).normal(30 + 3 * model, 0.3)
    ids = {"model": "model", "task": "task", "run": "seed", "n_resamples": 499}

    def gain(last):
        table = {"model": model, "task": task, "seed": seed, "x": np.append(x[:-1], last)}
        board = jm.benchmark(0, GAIN, table, "x", **ids).across_tasks("relative", baseline=0)
        found = board.differences[1, 0]["mean"]
        return found.low, found.high

    np.testing.assert_allclose(gain(1e4), gain(x[-1]), atol=0.003)


@pytest.mark.plumbing
def test_many_seeds_on_two_tasks_do_not_vouch_for_the_two_seeds_of_the_rest():
    """Leads of 3 and 5 give p = 0.16, and would give 0.01 with the mean number of seeds."""
    model, task, seed = np.indices((2, TASKS, 30)).reshape(3, -1)
    table = {"model": model, "task": task, "seed": seed, "x": 9.0 + model * (3 + 2 * (seed % 2))}
    table = {name: x[(task < 2) | (seed < 2)] for name, x in table.items()}
    ids = {"model": "model", "task": "task", "run": "seed", "n_resamples": 499}
    gain = jm.benchmark(0, GAIN, table, "x", **ids).across_tasks("rank").differences[1, 0]["mean"]
    assert gain.p_value > 0.08 and gain.low < 0 < gain.high


@pytest.mark.plumbing
@pytest.mark.parametrize("fewest", [1, 2])
def test_tasks_with_fewer_seeds_share_the_luck_of_those_that_they_have(fewest):
    """The second model's first two seeds are lucky, as the three tasks with five seeds show."""
    model, task, seed = np.indices((2, TASKS, 5)).reshape(3, -1)
    luck = model * np.array([1, 0.6, -1, -0.6, 0])[seed]
    noise = np.random.default_rng(0).normal(0, 0.05, len(seed))
    table = {"model": model, "task": task, "seed": seed, "x": 9 + luck + noise}
    table = {name: x[(task < 3) | (seed < fewest)] for name, x in table.items()}
    ids = {"model": "model", "task": "task", "run": "seed", "n_resamples": 499}
    board = jm.benchmark(0, {"mean": GAIN, "middle": MIDDLE}, table, "x", **ids)
    for found in board, board.across_tasks("relative", baseline=0):
        assert all(x.estimate > 0 and x.p_value > 0.05 for x in found.differences[1, 0].values())


def test_scores_that_differ_by_rounding_tie_and_tasks_without_a_spread_favour_nobody():
    x = np.ones((MODELS, TASKS), np.float32) / 3
    x[::2] = np.nextafter(x[::2], 1)
    board = board_of(x)
    for how, value in {"rank": 3, "win_rate": 0.5, "normalised": 0.5, "rating": 1000}.items():
        np.testing.assert_allclose(estimates(board.across_tasks(how)), value, 1e-6)


def test_infinite_scores_and_a_lone_score_are_at_the_ends_of_the_normalised_scale():
    x = np.array([[1, np.inf, np.nan], [3, 2, 5], [-np.inf, 4, np.nan], [2, 6, np.nan]])
    found = TaskScores([*range(4)], [*range(3)], x, np.ones(3, int), None, []).normalised()
    np.testing.assert_array_equal(found.T, [[0, 1, 0, 0.5], [1, 0, 0.5, 1], [0, 1, 0, 0]])


def test_a_task_that_no_model_has_is_left_out_and_named():
    x = np.insert(scores(gaps=0), 3, np.nan, axis=1)
    found = board_of(x).across_tasks("rank")
    np.testing.assert_allclose(
        estimates(found), estimates(board_of(scores(gaps=0)).across_tasks("rank"))
    )
    assert "Left out, since no model has a score there: 3." in str(found)


def test_many_models_have_the_same_scores_and_their_pairs_when_asked():
    x = np.random.default_rng(0).normal(np.arange(9)[:, None], 2, (9, TASKS))
    found = board_of(x).across_tasks("rank")
    assert "Pairs not shown: 36" in str(found) and str(found).splitlines()[1].split()[:2] == [
        "1",
        "8",
    ]
    gap, (last, first) = (
        found.differences[8, 1]["score"],
        (found.scores[i]["score"] for i in (8, 1)),
    )
    np.testing.assert_allclose(gap.replicates, last.replicates - first.replicates, atol=1e-5)
    assert gap.p_value < gap.p_adjusted < 0.05


def test_wilcoxons_test_is_scipys_with_holms_correction():
    rng = np.random.default_rng(3)
    x = rng.normal(np.array([0, 0.3, 1, 1.2, 3])[:, None], 1, (MODELS, 25)).astype(np.float32)
    pairs = list(itertools.combinations(range(MODELS), 2))
    p = np.array([stats.wilcoxon(x[a], x[b]).pvalue for a, b in pairs])
    passes = np.sort(p) < 0.05 / np.arange(len(p), 0, -1)
    apart = {pairs[i] for i in np.argsort(p)[: passes.argmin()]}
    assert 0 < len(apart) < (p < 0.05).sum()
    alike = alike_in_rank(TaskScores.of(board_of(x), "")["score"], 0.05)
    assert {pair for pair in pairs if not alike[pair]} == apart and (alike == alike.T).all()


def test_tied_differences_have_scipys_p_value():
    for x in np.random.default_rng(0).choice([-2.0, -1, 1, 2, 3, 3], (5, 7)):
        assert _wilcoxon(x) == pytest.approx(stats.wilcoxon(x).pvalue)


def test_a_gap_loses_to_the_worst_score_in_wilcoxons_test():
    x = np.array([np.arange(8.0), np.full(8, np.nan)])
    scores = TaskScores([0, 1], [*range(8)], x, np.ones(8, int), None, [])
    assert not alike_in_rank(scores, 0.01)[0, 1] and alike_in_rank(scores, 0.007)[0, 1]


@pytest.mark.plumbing
def test_a_metric_with_no_direction_is_left_out_beside_one_that_has():
    found = board_of(scores(gaps=0), {"plain": jm.mean, "score": GAIN}).across_tasks("win_rate")
    assert list(found.scores[0]) == ["score"] and "no direction or several values: plain" in str(
        found
    )
    assert "win rate in score" in found.to_markdown()
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("x", "metric", "asked", "message"),
    [
        ([[1, 2], [3, 4]], GAIN, {"how": "median"}, "how must be one of 'rank'"),
        ([[1, 2], [3, 4]], jm.mean, {"how": "rank"}, "not known of 'score'.*higher_is_better="),
        ([[1, 2], [3, 4]], GAIN, {"how": "relative"}, "needs baseline="),
        ([[1, 2], [3, 4]], GAIN, {"how": "relative", "baseline": 7}, "baseline is 7"),
        ([[1, 2], [3, 0]], GAIN, {"how": "relative", "baseline": 0}, '1 has 0 on 1. Use "norm'),
        ([[[1, 2]], [[3, 4]]], GAIN, {"how": "rank"}, "two tasks or more.*task="),
        ([[1, 2]], GAIN, {"how": "rank"}, "needs two or more"),
    ],
)
def test_bad_input_is_explained(x, metric, asked, message):
    with pytest.raises(ValueError, match=message):
        board_of(x, metric).across_tasks(**asked)


@pytest.mark.plumbing
def test_a_benchmark_that_an_earlier_release_pickled_is_ranked_and_set_as_a_leaderboard():
    path = Path(__file__).parents[1] / "released" / "6c212ee" / "studies.pickle"
    board = pickle.loads(path.read_bytes())["items"]
    by_task = pd.DataFrame({task: estimates(x, "f1") for task, x in board.by_task.items()})
    expected = by_task.rank(ascending=False).mean(axis=1)
    np.testing.assert_allclose(estimates(board.across_tasks("rank"), "f1"), expected, 1e-6)
    options = {"rows": "models", "sort": True, "scale": 100, "bold": "best", "tasks": ["law"]}
    first = board.to_markdown(**options, cell="plus_minus", digits=1).splitlines()[2].split("|")
    assert first[2].strip() == "ours"
    assert first[4].strip().startswith(f"**{100 * board.scores['ours']['auroc'].estimate:.1f}** ± ")
    with pytest.raises(ValueError, match=r"release 0\.4"):
        board.to_latex(cell="sd")
