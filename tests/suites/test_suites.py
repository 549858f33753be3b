"""`benchmark` on suites as they come: mixed tasks, gaps, lone runs, shared items and summaries."""

import functools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn import metrics as oracles

import jaxmetrics as jm
from tests.helpers.long_tables import IDS, finished

pytestmark = pytest.mark.plumbing

RUNS = {"model": "model", "task": "task", "run": "seed"}
SCORES = np.random.default_rng(0).normal(size=(2, 6, 5)) + np.arange(6)[:, None]
of_items = functools.partial(jm.benchmark, 0, n_resamples=999, **IDS)


def of_scores(table, metric=jm.mean, **options):
    table = finished(table) if isinstance(table, np.ndarray) else table
    return jm.benchmark(0, {"m": metric}, table, "score", **{"n_resamples": 999} | RUNS | options)


def answers(values):
    """From an array by model, task, run and item."""
    ids = zip(("model", "task", "seed", "id"), np.indices(values.shape).reshape(4, -1), strict=True)
    return pd.DataFrame(dict(ids, x=values.ravel()))


def is_dash(interval):
    return np.isnan(interval.estimate) and interval.n_units == 0


def estimates(by_metric):
    return [float(x.estimate) for x in by_metric.values()]


def width(interval):
    return float(interval.high - interval.low)


# Gaps.


def ragged(seed):
    """Models lack tasks, runs and items at random, by absent rows and by NaN."""
    rng = np.random.default_rng(seed)
    frame = answers(rng.normal(-3, 10, size=(3, 4, 3, 30)))
    frame = frame[frame.id < rng.integers(5, 30, 4)[frame.task]]
    frame = frame.assign(w=rng.lognormal(size=30)[frame.id], size=rng.random(4)[frame.task])
    lost = (rng.random((3, 4)) < 0.1)[frame.model, frame.task] | (rng.random(len(frame)) < 0.1)
    lost |= (rng.random((3, 4, 3)) < 0.2)[frame.model, frame.task, frame.seed]
    frame = frame.assign(x=frame.x.mask(lost))
    return frame[~lost | (rng.random(len(frame)) < 0.5)].sample(frac=1, random_state=seed)


def by_task(frame):
    runs = frame.assign(wx=frame.w * frame.x).groupby(["task", "seed"])[["wx", "w"]].sum()
    return (runs.wx / runs.w).groupby("task").mean()


def in_common(first, second):
    """One task's rows of two models, cut as the manual says."""
    by_run = first.seed.nunique() == second.seed.nunique()

    def met(ours, theirs):
        items = theirs.groupby("seed").id.agg(set).to_dict() if by_run else {}
        shared = [i in items.get(s, {*theirs.id}) for s, i in zip(ours.seed, ours.id, strict=True)]
        return ours[np.array(shared, bool)]

    first, second = met(first, second), met(second, first)
    common = {*first.seed} & {*second.seed}
    if first.seed.nunique() == second.seed.nunique() and len(common) > 1:
        return first[first.seed.isin(common)], second[second.seed.isin(common)]
    return first, second


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 6))]
)
def test_estimates_are_those_of_pandas_whatever_the_gaps_and_the_order(seed):
    frame = ragged(seed)
    options = {"missing": "keep", "sample_weight": "w", "task_weight": "size", "n_resamples": 99}
    board, known = of_items(jm.mean, frame, "x", **options), frame.dropna()
    weights = frame.groupby("task")["size"].first()
    for model, rows in known.groupby("model"):
        expected = by_task(rows).reindex(weights.index)
        found = [x.scores[model]["mean"].estimate for x in board.by_task.values()]
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5)
        np.testing.assert_allclose(board._task_estimates("mean")[model, :, 0], expected, 1e-5, 1e-5)
        mean = np.average(expected, weights=weights)
        np.testing.assert_allclose(board.scores[model]["mean"].estimate, mean, 1e-5, 1e-5)
    for pair, found in board.differences.items():
        sides = [
            in_common(*(rows[rows.model == x] for x in pair)) for _, rows in known.groupby("task")
        ]
        first, second = (by_task(pd.concat(x)) for x in zip(*sides, strict=True))
        gain = np.average(first - second, weights=weights[first.index])
        assert found["mean"].estimate == pytest.approx(gain, abs=1e-5)
        assert found["mean"].low < gain < found["mean"].high
    assert (
        of_items(jm.mean, frame.sort_index(), "x", **options).to_pandas().equals(board.to_pandas())
    )


def test_a_model_that_lacks_a_task_has_no_mean_but_is_compared_on_the_rest():
    scores = SCORES.copy()
    scores[1, 2] = np.nan
    with pytest.raises(ValueError, match=r'Task 2: .*row 40.*missing="keep"'):
        of_scores(scores)
    board, rest = of_scores(scores, missing="keep"), of_scores(np.delete(SCORES, 2, axis=1))
    assert is_dash(board.scores[1]["m"]) and is_dash(board.by_task[2].scores[1]["m"])
    assert is_dash(board.by_task[2].differences[1, 0]["m"])
    assert board.scores[0].to_dict() == of_scores(SCORES).scores[0].to_dict()
    assert board.differences.to_dict() == rest.differences.to_dict()
    assert "A model that lacks a task has no mean: 1." in str(board)


def test_a_model_that_has_no_mean_takes_no_other_models_rank():
    scores = SCORES[[0, 0, 0]] + np.array([0, 1, 2])[:, None, None]
    scores[2, 0] = np.nan
    ranks = of_scores(
        scores, functools.partial(jm.mean, higher_is_better=True), missing="keep"
    ).ranks
    np.testing.assert_array_equal([x["m"].estimate for x in ranks.values()], [2, 1, np.nan])


def test_each_metric_has_its_own_gaps():
    table = finished(SCORES) | {"other": np.where(np.arange(60) == 0, np.nan, SCORES.ravel())}
    both = {"all": jm.on(jm.mean, "score"), "some": jm.on(jm.mean, "other")}
    scores = jm.benchmark(0, both, table, **RUNS, missing="keep").by_task[0].scores[0]
    found = [x.estimate for x in scores.values()]
    np.testing.assert_allclose(found, [SCORES[0, 0].mean(), SCORES[0, 0, 1:].mean()], 1e-5)


@pytest.mark.parametrize("seeds", [range(5, 10), range(3)], ids=["other seeds", "fewer seeds"])
def test_models_with_other_runs_get_welchs_test(seeds):
    first, second = SCORES[0, 0], 3 * SCORES[1, 0, : len(seeds)]
    table = {"model": [0] * 5 + [1] * len(seeds), "seed": [*range(5), *seeds]}
    table["score"] = [*first, *second]
    found = of_scores(table, task=None, missing="keep").differences[1, 0]["m"]
    test = stats.ttest_ind(second, first, equal_var=False)
    assert [found.low, found.high] == pytest.approx(tuple(test.confidence_interval()), rel=2e-3)
    assert found.p_value == pytest.approx(test.pvalue, rel=1e-3)


def test_a_baseline_that_runs_once_is_held_fixed():
    scores = SCORES.copy()
    scores[0, :, 1:] = np.nan
    board = of_scores(scores, missing="keep")
    test = stats.ttest_1samp(scores[1].mean(axis=0), scores[0, :, 0].mean())
    found = board.differences[1, 0]["m"]
    assert (found.p_value, found.n_units) == (pytest.approx(test.pvalue, rel=1e-3), 5)
    assert np.isnan(board.scores[0]["m"].low)
    assert "Held fixed, for want of a second run on any task: 0." in str(board)


@pytest.mark.parametrize("shared", [False, True], ids=["apart", "one seed for all tasks"])
def test_a_lone_run_borrows_the_variance_of_the_other_tasks(shared):
    """Half the tasks have one run. With 2,000 runs in the others, their moments are known."""
    noise = np.random.default_rng(1).normal(size=(2, 1 if shared else 6, 2000))
    scores = 2 * noise + np.arange(6)[:, None]
    scores[:, 3:, 1:] = np.nan
    board = of_scores(scores, missing="keep", n_resamples=9)
    of_mean = 2 * (3 if shared else np.sqrt(3)) / 6
    assert board.scores[0]["m"].std_error == pytest.approx(of_mean, rel=0.06)
    assert board.differences[1, 0]["m"].std_error == pytest.approx(of_mean * 2**0.5, rel=0.06)
    assert board.by_task[4].scores[1]["m"].std_error == pytest.approx(2, rel=0.06)


def test_drop_names_what_it_removes():
    scores = np.concatenate([SCORES, np.full((1, 6, 5), np.nan)])
    scores[0, 4], scores[1, 2, 3] = np.nan, np.nan
    board = of_scores(scores, missing="drop")
    assert (list(board.scores), list(board.by_task)) == ([0, 1], [0, 1, 2, 3, 5])
    assert board.by_task[2].scores[0]["m"].estimate == pytest.approx(
        SCORES[0, 2, [0, 1, 2, 4]].mean()
    )
    for note in "since they have no score: 2.", "Tasks dropped: 4.", "Runs dropped: 3 of 2.":
        assert note in str(board)


@pytest.mark.parametrize("missing", ["error", "keep", "drop"])
def test_no_list_is_cut_where_two_retrieval_runs_found_other_documents(missing):
    runs = {"a": ["x", "hit", "y"], "b": ["z", "hit"]}
    rows = [
        {"model": model, "query": query, "doc": doc, "grade": doc == "hit", "score": -rank}
        for model, docs in runs.items()
        for query in range(8)
        for rank, doc in enumerate(docs)
    ]
    mrr = {"mrr": jm.mean_over(jm.on(jm.mrr, "grade", "score"), "query")}
    options = {"model": "model", "item": "doc", "missing": missing, "n_resamples": 9}
    board = jm.benchmark(0, mrr, pd.DataFrame(rows), **options)
    assert [(x["mrr"].estimate, x["mrr"].n_units) for x in board.scores.values()] == [(0.5, 8)] * 2


BESIDE_UNITS = {"plain": jm.on(jm.mean, "x"), "by": jm.mean_over(jm.on(jm.mean, "x"), "unit")}


def in_units():
    """Two equal models, with 12 items in 4 units."""
    frame = answers(np.tile(np.arange(12.0), (2, 1, 1, 1)))
    return frame.assign(unit=frame.id // 3)


def test_a_mean_over_does_not_hide_the_rows_that_a_plain_mean_lacks():
    frame = in_units().query("model == 0 or id % 3 > 0")
    with pytest.raises(ValueError, match="Model 1 has no unmasked row like row 0"):
        of_items(BESIDE_UNITS, frame)
    for missing, of_first in ("drop", 6), ("keep", 5.5):
        board = of_items(BESIDE_UNITS, frame, missing=missing, n_resamples=19)
        assert estimates(board.scores[0]) == pytest.approx([of_first, 5.5])
        assert estimates(board.differences[1, 0]) == pytest.approx([0, 0.5], abs=1e-5)
    with pytest.warns(UserWarning, match="Model 1 has fewer rows.*'plain' scores them on diff"):
        jm.compare(0, BESIDE_UNITS, None, dict(list(frame.groupby("model"))), n_resamples=19)


def test_a_nan_costs_a_plain_mean_its_row_and_a_mean_over_its_unit():
    frame = in_units()
    frame.loc[23, "x"] = np.nan
    scores = of_items(BESIDE_UNITS, frame, missing="keep", n_resamples=19).scores[1]
    assert estimates(scores) == pytest.approx([5, 4])


def test_tasks_are_weighed_by_their_items_and_not_by_their_units():
    first = in_units()
    frame = pd.concat([first, first.query("id < 4").assign(task=1, unit=lambda x: x.id, x=0.0)])
    board = of_items(BESIDE_UNITS, frame, task_weight="items", n_resamples=19)
    assert board.scores[0]["plain"].estimate == pytest.approx(5.5 * 12 / 16)


@pytest.mark.parametrize("higher", [True, False])
def test_failing_on_the_hard_items_does_not_make_a_beaten_model_the_best(higher):
    values = np.arange(60) / 60 + np.array([0, -0.02, -0.3])[:, None, None, None]
    values = values + np.random.default_rng(0).normal(0, 0.005, (3, 2, 1, 60))
    values[1, ..., :30] = np.nan
    metric = functools.partial(jm.mean, higher_is_better=higher)
    frame = answers(values if higher else -values)
    board = of_items(metric, frame, "x", run=None, missing="keep")
    assert np.argmax([abs(x["mean"].estimate) for x in board.scores.values()]) == 1
    for of_task in board, board.by_task[0]:
        ranks = [x["mean"] for x in of_task.ranks.values()]
        assert [(x.low, x.estimate, x.high) for x in ranks] == [(1, 1, 1), (2, 2, 2), (3, 3, 3)]
    text = board.to_markdown(rows="models", sort=True, bold="best", differences=False)
    rows = [(x.split("|")[2].strip(), x.count("**")) for x in text.splitlines()[2:5]]
    assert rows == [("0", 6), ("1", 0), ("2", 0)]
    with pytest.raises(ValueError, match=r"different items.*on 0, 1.*missing=.drop"):
        board.across_tasks("rank")


def test_a_lost_fold_stops_ranks_across_tasks_but_a_lost_seed_does_not():
    scores, gain = SCORES.copy(), functools.partial(jm.mean, higher_is_better=True)
    scores[1, 2, 0] = np.nan
    assert len(of_scores(scores, gain, missing="keep").across_tasks("rank").scores) == 2
    with pytest.raises(ValueError, match="different items or folds for 'm' on 2"):
        of_scores(scores, gain, missing="keep", n_folds=5).across_tasks("rank")


# Items and folds.


@pytest.mark.parametrize("held", ["ids", "groups", "ids of unlike lengths"])
def test_copies_of_a_task_say_no_more_than_it_does(held):
    values = np.random.default_rng(0).normal(size=(2, 1, 1, 60))
    one, copies, options = answers(values), answers(values.repeat(10, axis=1)), {"run": None}
    if held == "groups":
        copies, options["groups"] = copies.assign(g=copies.id, id=copies.index % 600), "g"
    elif held != "ids":
        copies = copies[copies.id < 60 - copies.task]
    alone, found = (
        of_items(jm.mean, one, "x", run=None),
        of_items(jm.mean, copies, "x", **options),
    )
    assert width(found.scores[0]["mean"]) == pytest.approx(width(alone.scores[0]["mean"]), rel=0.12)
    gains = (x.differences[1, 0]["mean"] for x in (found, alone))
    assert width(next(gains)) == pytest.approx(width(next(gains)), rel=0.12)
    assert found.scores[0]["mean"].n_units == 60


@pytest.mark.slow
def test_a_task_is_scored_alike_beside_any_others():
    """The larger task pads the smaller to another length."""
    frame = answers(np.random.default_rng(0).normal(size=(2, 2, 1, 100)))
    small = frame[frame.id < 60]
    beside, alone = (
        of_items(jm.mean, x, "x") for x in (frame[frame.id < 60 + 40 * frame.task], small)
    )
    found, expected = (x.by_task[0].scores[1]["mean"].replicates for x in (beside, alone))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_no_replicate_of_three_items_is_empty():
    values = np.array([[[[1.0, 2, 6]]] * 2] * 2)
    found = of_items(jm.mean, answers(values), "x", run=None).by_task[0].scores[0]["mean"]
    assert found.n_undefined == 0
    assert found.replicates.min() == 1 and found.replicates.mean() == pytest.approx(3, abs=0.15)


@pytest.mark.slow
def test_a_total_keeps_its_number_of_items():
    values = np.random.default_rng(0).normal(100, 2, size=(2, 2, 1, 60))
    found = of_items(jm.total, answers(values), "x", run=None).by_task[1].scores[0]["total"]
    assert found.std_error == pytest.approx(values[0, 1].std() * 60**0.5, rel=0.1)


def test_the_numbers_of_each_tasks_folds_mean_nothing():
    renumbered = np.stack([np.roll(x, i, axis=-1) for i, x in enumerate(SCORES.swapaxes(0, 1))], 1)
    gains = SCORES[1] - SCORES[0]
    variance = (1 / 5 + 1 / 4) * gains.var(axis=1, ddof=1).sum() / 36
    first, second = (of_scores(x, n_folds=5).differences[1, 0]["m"] for x in (SCORES, renumbered))
    assert first.std_error == pytest.approx(variance**0.5, rel=1e-5)
    assert first.p_value == pytest.approx(float(second.p_value), rel=1e-5)


def test_folds_with_two_positives_keep_their_replicates():
    rng = np.random.default_rng(0)
    truth = np.arange(100) < 10
    scores, parts = rng.normal(1.2 * truth), []
    for repeat in range(4):
        fold = np.concatenate([rng.permutation(n) % 5 for n in (10, 90)])
        parts.append(pd.DataFrame({"y": truth, "p": scores, "repeat": repeat, "fold": fold}))
    frame = pd.concat(parts).reset_index(names="id").assign(model="m")
    board = of_items(jm.auroc, frame, "y", "p", task=None, run=["repeat", "fold"])
    found, whole = board.scores["m"]["auroc"], jm.delong(truth, scores)
    assert (found.n_undefined, found.n_units) == (0, 20)
    assert 0.85 < found.std_error / whole.std_error < 1.4


# Tasks of their own kinds.


@functools.cache
def mixed():
    """A binary task, one of three classes, and a regression."""
    rng, tables = np.random.default_rng(0), {}
    for task, classes in {"two": 2, "three": 3, "real": 0}.items():
        frame = pd.DataFrame({"model": np.repeat(["a", "b"], 40), "id": np.arange(80) % 40})
        if classes:
            columns = [f"p{i}" for i in range(classes)]
            frame[columns] = rng.dirichlet(np.ones(classes), 80)
            tables[task] = frame.assign(y=frame.id % classes)
        else:
            tables[task] = frame.assign(y=frame.id / 7, pred=frame.id / 7 + rng.normal(size=80))
    return tables


def with_lists(tables):
    columns = ["p0", "p1", "p2"]
    lists = {k: x.filter(columns).to_numpy().tolist() for k, x in tables.items()}
    return pd.concat(x.assign(task=k, p=lists[k]) for k, x in tables.items())


def stacked(tables):
    return pd.concat(x.assign(task=task) for task, x in tables.items())


@pytest.mark.parametrize(
    ("table", "scores"),
    [
        (stacked, ["p0", "p1", "p2"]),
        (lambda x: stacked(x).fillna({"p2": 0}), ["p0", "p1", "p2"]),
        (lambda x: pl.from_pandas(stacked(x)), ["p0", "p1", "p2"]),
        (with_lists, "p"),
        (dict, ["p0", "p1", "p2"]),
    ],
    ids=["NaN", "zeros", "nulls", "ragged lists", "a table for each"],
)
def test_each_task_has_its_own_classes_and_metrics(table, scores):
    tables, error = mixed(), jm.on(jm.mse, "y", "pred")
    others = {"real": {"f1": jm.on(jm.r2, "y", "pred"), "brier": error}}
    given = table(tables)
    design = {"task": None if isinstance(given, dict) else "task", "run": None, "n_resamples": 9}
    board = of_items([jm.f1, jm.brier], given, "y", scores, task_metrics=others, **design)
    two, three, real = (x[x.model == "b"] for x in tables.values())
    chances = three[["p0", "p1", "p2"]].to_numpy()
    expected = {
        "two": [oracles.f1_score(two.y, two.p1 > 0.5), oracles.brier_score_loss(two.y, two.p1)],
        "three": [
            oracles.f1_score(three.y, chances.argmax(axis=1), average="macro"),
            oracles.brier_score_loss(three.y, chances),
        ],
        "real": [f(real.y, real.pred) for f in (oracles.r2_score, oracles.mean_squared_error)],
    }
    for task, values in expected.items():
        np.testing.assert_allclose(
            [x.estimate for x in board.by_task[task].scores["b"].values()], values, 1e-5
        )
    means = [x.estimate for x in board.scores["b"].values()]
    np.testing.assert_allclose(means, np.mean([*expected.values()], axis=0), 1e-5)
    assert "f1 is r2 on real; f1 on the other tasks." in str(board)


@pytest.mark.slow
def test_one_tasks_labels_may_be_text_and_anothers_numbers():
    two, real = mixed()["two"], mixed()["real"]
    words = two.assign(y=np.array(["no", "yes"])[two.y], pred="yes")
    table, others = stacked({"two": words, "real": real}), {"real": {"accuracy": jm.r2}}
    board = of_items(jm.accuracy, table, "y", "pred", run=None, task_metrics=others, n_resamples=9)
    expected = [oracles.r2_score(real.y[:40], real.pred[:40]), 0.5]
    np.testing.assert_allclose(board._task_estimates("accuracy")[0, :, 0], expected, 1e-5)


@pytest.mark.slow
def test_outputs_are_dropped_only_where_truth_and_prediction_are_both_empty():
    frame = mixed()["real"].assign(y2=np.nan, pred2=np.nan, guess=0.0)
    error = functools.partial(of_items, jm.mse, task=None, run=None, n_resamples=9)
    found = error(frame, ["y", "y2"], ["pred", "pred2"]).scores["a"]["mse"]
    assert found.estimate == pytest.approx(np.mean((frame.y - frame.pred)[:40] ** 2))
    with pytest.raises(ValueError, match=r"\['y', 'y2'\] has values in the columns \[0\], but"):
        error(frame, ["y", "y2"], ["pred", "guess"])


def test_columns_whose_classes_cannot_be_told_are_refused():
    three = mixed()["three"]
    table = three.assign(y=three.y // 2 * 2, empty=np.nan)
    with pytest.raises(ValueError, match=r"columns \[0, 2, 3\].*labels \[0, 2\]"):
        of_items(jm.brier, table, "y", ["p0", "empty", "p1", "p2"], task=None, run=None)


def of_tables(metric, **tables):
    return of_items({"m": metric}, tables, task=None, run=None, n_resamples=19)


def test_the_columns_that_a_task_keeps_keep_their_names():
    three, columns = mixed()["three"], ["p0", "p1", "p2"]
    late, early = three.drop(columns="p0"), three.assign(p2=np.nan)
    board = of_tables(jm.on(jm.mean, columns), late=late, early=early)
    of_late = board.by_task["late"].scores["a"]["m"]
    assert of_late.entry_names == (1, 2)
    np.testing.assert_allclose(of_late.estimate, three[["p1", "p2"]][:40].mean(), 1e-5)
    lone = of_tables(jm.on(jm.mean, ["p0", "p2"]), late=late, early=early)
    for x in board, lone:
        assert "m has no mean, since its classes or columns differ" in str(x)
    with pytest.raises(ValueError, match=r"Task 'x'.*columns \[1, 2\], but .* in \[0, 1\]"):
        crossing = early.assign(y0=np.nan, y1=1.0, y2=2.0)
        of_tables(jm.on(jm.mae, ["y0", "y1", "y2"], columns), x=crossing)


def test_labels_say_which_class_each_remaining_column_is():
    two, columns = mixed()["two"], ["p0", "p1", "p2"]
    late = two.assign(p0=np.nan, p1=two.p0, p2=two.p1, y=1)
    with pytest.raises(ValueError, match=r"columns \[1, 2\].*labels \[1\].*Pass labels="):
        of_tables(jm.on(jm.accuracy, "y", columns), x=late)
    for labels in [0, 1, 2], ["z", "y", "x"]:
        metric = jm.on(jm.accuracy, "y", columns, labels=labels)
        board = of_tables(metric, x=late.assign(y=labels[1]))
        assert board.scores["a"]["m"].estimate == pytest.approx((two.p0[:40] > 0.5).mean())
        assert "another" not in str(board)


def test_zeros_that_pad_soft_labels_are_no_class():
    two = mixed()["two"].assign(y0=0.25, y1=0.75, y2=0.0, p2=0.0)
    brier = jm.on(jm.brier, ["y0", "y1", "y2"], ["p0", "p1", "p2"], soft_labels=True)
    expected = ((two.y1 - two.p1)[:40] ** 2).mean()
    assert of_tables(brier, x=two).scores["a"]["m"].estimate == pytest.approx(expected, 1e-5)


def test_a_name_that_no_task_has_and_a_table_with_no_row_are_refused():
    two = mixed()["two"]
    with pytest.raises(ValueError, match="No task's table has the entry 'p22'"):
        of_tables(jm.on(jm.mean, ["p0", "p22"]), x=two, y=two)
    with pytest.raises(ValueError, match="table of the task 'y' has no rows"):
        of_tables(jm.on(jm.mean, "p0"), x=two, y=two[:0])


def test_metrics_of_opposite_directions_have_no_mean():
    score, loss = (functools.partial(jm.mean, higher_is_better=x) for x in (True, False))
    board = of_scores(
        SCORES + np.array([0, 9])[:, None, None], score, task_metrics={3: {"m": loss}}
    )
    assert is_dash(board.scores[0]["m"]) and is_dash(board.differences[1, 0]["m"])
    assert [board.by_task[task].ranks[1]["m"].estimate for task in (2, 3)] == [1, 2]
    assert board._task_directions("m") == (True, True, True, False, True, True)
    assert "m has no mean, since higher is better on some tasks" in str(board)


def test_one_task_of_zeros_and_ones_gives_a_loss_no_direction():
    scores = np.where(np.arange(6)[:, None] == 0, SCORES > 0, SCORES)
    assert set(of_scores(scores)._task_directions("m")) == {None}
    assert set(of_scores((SCORES > 2) * 1.0)._task_directions("m")) == {True}


@pytest.mark.slow
def test_values_for_each_class_have_no_mean_where_the_classes_differ():
    tables = {k: x.assign(guess=x.id % 2) for k, x in mixed().items() if k != "real"}
    recall = functools.partial(jm.recall, average=None)
    board = of_items(recall, tables, "y", "guess", task=None, run=None, n_resamples=9)
    assert board.by_task["two"].scores["a"]["recall"].estimate.tolist() == [1, 1]
    assert board.by_task["three"].scores["a"]["recall"].estimate.shape == (3,)
    assert "recall has no mean, since its classes or columns differ" in str(board)


def test_ids_may_be_lists_of_entries():
    table = finished(SCORES)
    table |= {"family": table["task"] // 3, "set": table["task"] % 3, "size": table["model"] + 7}
    board = of_scores(table, model=["size", "model"], task=["family", "set"], run=["seed"])
    assert list(board.by_task)[2:4] == [(0, 2), (1, 0)]
    assert board.scores[8, 1].to_dict() == of_scores(SCORES).scores[1].to_dict()


def test_a_task_that_is_spelled_in_two_ways_is_noticed():
    table = finished(SCORES) | {
        "task": np.array(["x", "y", "x ", "z", "X", "w"]).repeat(5).tolist() * 2
    }
    with pytest.warns(
        UserWarning, match="tasks differ only in spaces or case: 'X' and 'x' and 'x '"
    ):
        of_scores(table)


# Weights.


def test_finished_scores_take_weights_within_tasks_and_of_tasks():
    table = finished(SCORES)
    table |= {"w": table["seed"] ** 2, "size": 1 + table["task"]}
    board = of_scores(table, sample_weight="w", task_weight="size")
    by_task = np.average(SCORES[1], axis=1, weights=np.arange(5) ** 2)
    assert board.by_task[3].scores[1]["m"].estimate == pytest.approx(by_task[3])
    assert board.scores[1]["m"].estimate == pytest.approx(np.average(by_task, weights=range(1, 7)))
    with pytest.raises(ValueError, match=r"runs within a task.*pass it as task_weight"):
        of_scores(table, sample_weight="size")
    with pytest.raises(ValueError, match=r"one number.*'w' has \[0, 1, 4\] in 0"):
        of_scores(table, task_weight="w")


def test_tasks_weighed_by_their_items_give_the_mean_of_all_items():
    frame = answers(np.random.default_rng(0).normal(size=(2, 2, 1, 60))).query("id < 9 + 51 * task")
    found = of_items(jm.mean, frame, "x", task_weight="items").scores[1]["mean"]
    assert found.estimate == pytest.approx(frame[frame.model == 1].x.mean(), abs=1e-6)


def test_scores_hold_the_standard_deviation_of_their_runs():
    board = of_scores(SCORES)
    assert board.scores[1]["m"]._run_sd == pytest.approx(SCORES[1].mean(axis=0).std(ddof=1))
    assert board.by_task[2].scores[0]["m"]._run_sd == pytest.approx(SCORES[0, 2].std(ddof=1))


# Summaries of finished scores.


def geometric_mean(x):
    return jnp.exp(jnp.log(x).mean())


def test_other_metrics_summarise_finished_scores():
    summaries = [jm.interquartile_mean, jm.maximum, jm.std, geometric_mean]
    table = finished(np.array([[[1.0, 2, 3, 100]]]))
    scores = jm.benchmark(0, summaries, table, "score", **RUNS, n_resamples=9).scores[0]
    found = [x.estimate for x in scores.values()]
    np.testing.assert_allclose(found, [2.5, 100, np.std([1, 2, 3, 100]), 600**0.25], 1e-5)


@pytest.mark.parametrize("random_tasks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_interquartile_mean_is_of_all_scores_and_redraws_runs_or_tasks(random_tasks):
    scores, rng = SCORES[..., :4], np.random.default_rng(0)
    trained_apart = {"run": ["task", "seed"], "random_tasks": random_tasks}
    board = of_scores(scores, jm.interquartile_mean, **trained_apart)
    tasks = rng.integers(6, size=(2000, 6, 1)) if random_tasks else np.arange(6)[:, None]
    runs = np.arange(4) if random_tasks else rng.integers(4, size=(2000, 6, 4))
    replicates = stats.trim_mean(scores[:, tasks, runs].reshape(2, 2000, -1), 0.25, axis=2)
    found, gain = board.scores[1]["m"], board.differences[1, 0]["m"]
    assert found.estimate == pytest.approx(stats.trim_mean(scores[1].ravel(), 0.25))
    assert found.std_error == pytest.approx(replicates[1].std(), rel=0.1)
    assert gain.std_error == pytest.approx((replicates[1] - replicates[0]).std(), rel=0.1)
    by_task = stats.trim_mean(scores, 0.25, axis=2)
    np.testing.assert_allclose(board._task_estimates("m")[..., 0], by_task, 1e-5)
    assert board.by_task[3].scores[1]["m"].estimate == pytest.approx(by_task[1, 3])


@pytest.mark.slow
def test_a_summary_weighs_tasks_equally_and_holds_a_lone_baseline_fixed():
    scores = SCORES[..., :4].copy()
    scores[0, :, 1:], scores[1, :3, 2:] = np.nan, np.nan
    board = of_scores(scores, jm.interquartile_mean, missing="keep")
    twice = np.where(np.isnan(scores[1]), np.roll(scores[1], 2, axis=1), scores[1])
    found, gain = board.scores[1]["m"], board.differences[1, 0]["m"]
    assert found.estimate == pytest.approx(stats.trim_mean(twice.ravel(), 0.25))
    assert np.isnan(board.scores[0]["m"].low)
    assert gain.std_error == pytest.approx(float(found.std_error), rel=1e-4)
    assert width(gain) == pytest.approx(width(found), rel=0.25)


def test_a_metric_of_finished_rows_must_be_the_mean_of_theirs():
    table = finished(SCORES[:, :1]) | {"zero": np.zeros(10)}
    board = jm.benchmark(0, jm.mse, table, "zero", "score", **RUNS, n_resamples=19)
    assert board.scores[0]["mse"].estimate == pytest.approx((SCORES[0, 0] ** 2).mean())
    with pytest.raises(ValueError, match=r"rmse is not the mean of a value for each row.*item="):
        jm.benchmark(0, jm.rmse, table, "zero", "score", **RUNS, n_resamples=19)


def test_unequal_runs_leave_a_total_alone_and_need_a_function_that_takes_weights():
    scores = np.exp(SCORES[..., :4])
    scores[:, 0, 0] = np.nan
    options = {"missing": "keep", "n_resamples": 19}
    total = of_scores(scores, jm.total, **options).scores[0]["m"]
    assert total.estimate == pytest.approx(np.nansum(scores[0]))
    with pytest.raises(ValueError, match=r"m takes no weights.*differ in their numbers of runs"):
        of_scores(scores, geometric_mean, **options)


def test_a_summary_has_no_deviation_of_runs_to_show_beside_a_means():
    both = [jm.mean, jm.interquartile_mean]
    board = jm.benchmark(0, both, finished(SCORES[..., :4]), "score", **RUNS, n_resamples=999)
    means, summaries = board.to_markdown(cell="sd", differences=False).split("\n\n")
    assert (means.count("±"), summaries.count("±")) == (15, 1)


def weighted_mean(x, sample_weight):
    return jnp.average(x, weights=sample_weight)


@pytest.mark.parametrize("shared", [False, True], ids=["apart", "one seed for all tasks"])
@pytest.mark.parametrize("lone", [0, 3], ids=["all runs", "lone runs"])
def test_a_summary_that_is_the_mean_varies_as_the_mean_does(shared, lone):
    noise = np.random.default_rng(1).normal(size=(2, 1 if shared else 6, 40))
    scores = 2 * noise + np.arange(6)[:, None]
    scores[:, :lone, 1:] = np.nan
    mean, summary = (
        of_scores(scores, x, missing="keep", n_resamples=99) for x in (jm.mean, weighted_mean)
    )
    for of in lambda x: x.scores[0]["m"], lambda x: x.differences[1, 0]["m"]:
        assert width(of(summary)) == pytest.approx(width(of(mean)), rel=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_folds": 5}, "every run of 0 has all the items. Give each fold its run"),
        ({"task_metrics": {9: {"mean": jm.std}}}, "task_metrics has 9, but the tasks are"),
        ({"task_metrics": {0: jm.std}}, r"the metric 'std', which is none of \['mean'\]"),
        ({"task_weight": "model"}, "task_weight must be one number"),
        ({"sample_weight": "task"}, "items within a run.*task_weight"),
        ({"task": None, "task_weight": "items"}, "need task="),
        ({"run": []}, "run takes the name"),
    ],
)
def test_options_that_could_have_no_effect_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        of_items(jm.mean, answers(np.ones((2, 2, 5, 4))), "x", **options)
