"""What `benchmark` reads, what it refuses, and how its result is shown."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxmetrics as jm
from jaxmetrics import plot
from tests.helpers.long_tables import IDS, MODELS, SIZES, finished, predictions

pytestmark = pytest.mark.plumbing

FRAME = predictions(spread=0.05)


def scored(frame=FRAME, **options):
    return jm.benchmark(0, jm.auroc, frame, "y", "pred", n_resamples=199, **IDS | options)


@pytest.fixture(scope="module")
def board():
    return scored()


@pytest.mark.parametrize(
    "held",
    [
        lambda x: x.sample(frac=1, random_state=0),
        lambda x: x.astype({"model": "category", "task": "category", "id": "uint16"}),
        lambda x: x.assign(id=x.id.map("item {:03}".format), seed=x.seed + 2**40),
        lambda x: {name: x[name].tolist() for name in x},
        pl.from_pandas,
        pa.Table.from_pandas,
    ],
    ids=["shuffled", "categories", "other ids", "lists", "polars", "arrow"],
)
def test_any_table_gives_the_same_result(board, held):
    assert scored(held(FRAME)).to_dict() == board.to_dict()


def test_metrics_may_name_their_own_entries(board):
    found = jm.benchmark(0, jm.on(jm.auroc, "y", "pred"), FRAME, n_resamples=199, **IDS)
    assert found.to_dict() == board.to_dict()


def test_missing_rows_can_be_dropped_and_are_counted():
    lost = (FRAME.task == "lung") & (FRAME.seed == 1)
    found = scored(FRAME[~(lost & (FRAME.model == "svm"))], missing="drop")
    assert found.to_dict() == scored(FRAME[~lost]).to_dict()
    assert "Rows dropped, since not every model has them: 120." in str(found)


def test_a_task_that_is_called_mean_is_told_from_the_mean():
    lines = str(scored(FRAME.replace({"task": {"lung": "mean"}}))).splitlines()
    assert [sum(x.startswith(y) for x in lines) for y in ("task mean ", "mean ")] == [1, 1]


def test_an_undefined_task_is_named():
    found = scored(FRAME.assign(y=FRAME.y * (FRAME.task != "lung")))
    assert np.isnan(found.scores["knn"]["auroc"].estimate)
    assert np.isnan(found.differences["knn", "svm"]["auroc"].p_value)
    assert np.isfinite(found.by_task["skin"].scores["knn"]["auroc"].low)
    assert "undefined on: lung" in str(found)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (FRAME.drop(index=5), {}, "Model 'forest' has no unmasked row like.*'liver'.*'id' = 5"),
        (pd.concat([FRAME, FRAME[7:8]]), {}, "Rows 7 and 3600 are both of 'model' = 'forest'"),
        (FRAME, {"run": None}, "name the entry that tells them apart"),
        (FRAME.assign(task=FRAME.task.mask(FRAME.index == 9)), {}, "'task'.*row 9"),
        (FRAME.assign(pred=FRAME.pred.mask(FRAME.index == 2000)), {}, "row 2000"),
        (FRAME, {"task": "set"}, "'set'"),
        (FRAME, {"model": FRAME.model}, "model takes the name"),
        (FRAME, {"task": None, "random_tasks": True}, "needs task="),
        (FRAME.query("task == 'skin'"), {"random_tasks": True}, "two tasks or more"),
        (FRAME, {"run": None, "n_folds": 5}, "n_folds needs run="),
        (FRAME, {"run": None, "item": None}, "Nothing is given that could vary"),
        (FRAME, {"groups": "seed"}, "are of one item but differ"),
        (FRAME, {"missing": "fill"}, "missing"),
        (FRAME, {"baseline": "tree"}, "'tree'"),
        (FRAME.pred.to_numpy(), {}, "one long table"),
    ],
)
def test_bad_input_is_explained(frame, options, message):
    with pytest.raises(ValueError, match=message):
        scored(frame, **options)


def test_it_prints_as_tasks_by_models_and_then_the_differences(board):
    scores, differences = str(board).split("\n\n")
    header, *rows = scores.splitlines()
    assert header.split()[-3:] == list(MODELS)
    assert [row.split()[0] for row in rows] == [*SIZES, "mean"]
    assert differences == str(board.differences)
    assert list(board.ranks) == list(MODELS)


def test_bold_marks_the_models_that_no_other_beats():
    scores = np.array([[[3.0, 4, 5, 6]], [[3.4, 3.5, 5.5, 5.5]], [[0.1, 1.3, 2, 2.8]]])
    board = jm.benchmark(0, jm.on(jm.mean, "score", higher_is_better=True), finished(scores),
                         model="model", task="task", run="seed")  # fmt: skip
    row = board.to_markdown(digits=1, bold=True).splitlines()[2]
    assert [cell.count("**") for cell in row.split("|")[2:5]] == [2, 2, 0]
    assert "**4.5** [2.4, 6.6]" in row
    assert board.to_latex(bold=True).count(r"\textbf") == 2
    assert f"{board.scores[0]['mean']:.2f}" == "4.50 [2.45, 6.55]"


def test_names_stay_text_in_tables_and_plots():
    names = {"model": {"knn": "$k$_nn & co"}, "task": {"lung": "a|b $x^2$"}}
    found = scored(FRAME.replace(names))
    assert r"\$k\$\_nn \& co" in found.to_latex()
    assert r"a\|b" in found.to_markdown()
    ax = plot.forest(found)
    labels = ax.get_yticklabels()
    assert [x.get_text() for x in labels] == ["a|b $x^2$", "liver", "skin", "mean"]
    assert not any(x.get_parse_math() for x in labels + ax.figure.legends[0].get_texts())


def test_the_plot_has_a_colour_and_a_marker_for_each_model(board):
    lines = [x for x in plot.forest(board).lines if x.get_marker() != "None"]
    assert len({x.get_color() for x in lines}) == len({x.get_marker() for x in lines}) == 3
    rows = [*board.by_task.values(), board]
    for line, model in zip(lines, MODELS, strict=True):
        expected = [x.scores[model]["auroc"].estimate for x in rows]
        np.testing.assert_allclose(line.get_xdata(), expected)


def test_a_result_is_pickled_and_exported_whole(board):
    assert pickle.loads(pickle.dumps(board)).to_dict() == board.to_dict()
    frame = board.to_pandas()
    row = frame[(frame.task == "skin") & (frame.model == "svm")]
    assert row.estimate.item() == board.by_task["skin"].scores["svm"]["auroc"].estimate


def test_ids_that_mean_other_items_for_one_model_are_noticed():
    own_order = FRAME.groupby(["model", "task", "seed"]).cumcount(ascending=False)
    with pytest.warns(UserWarning, match="'y' differs between the models 'forest' and 'svm'"):
        scored(FRAME.assign(id=FRAME.id.where(FRAME.model != "svm", own_order)))
