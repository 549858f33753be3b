"""The plots of a benchmark, read back from the axes."""

import itertools

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import jaxmetrics as jm
from jaxmetrics import plot
from jaxmetrics._src.plotting.suites import _bars
from tests.helpers.boards import GAIN, LOSS, board_of
from tests.helpers.handmade import AWKWARD_NAMES, comparison
from tests.plotting.test_plot import drawn_text, spans, ticks
from tests.results.test_standings import LONG_NAMES, wide

pytestmark = pytest.mark.plumbing

# Of 14 tasks. The models 0 and 3 take turns, as do 1 and 4, and 2 is always last.
TURNS = np.resize([1, -1], 14) * np.linspace(0.1, 0.2, 14)
SCORES = np.array([5 + TURNS, 3 - TURNS, 0 * TURNS, 5 - TURNS / 2, 3 + TURNS / 2]) + np.arange(14)
SCORES[[3, 4], 0] += [1, -1]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def is_whole(figure):
    figure.draw_without_rendering()
    (left, bottom), (right, top) = figure.get_tightbbox().get_points()
    width, height = figure.get_size_inches()
    return left >= 0 and bottom >= 0 and right <= width and top <= height


def test_the_diagram_has_the_mean_ranks_from_the_top_and_joins_the_models_that_are_alike():
    board = board_of(SCORES)
    ax, ranks = plot.ranks(board), board.across_tasks("rank").scores
    assert ticks(ax) == ["3", "0", "1", "4", "2"] and ax.yaxis_inverted()
    expected = [ranks[int(model)]["score"] for model in ticks(ax)]
    dots, *bars = ax.lines
    np.testing.assert_allclose(dots.get_xdata(), [x.estimate for x in expected])
    np.testing.assert_allclose(spans(ax), [[x.low, x.high] for x in expected])
    assert [list(bar.get_ydata()) for bar in bars] == [[0, 1], [2, 3]]
    assert "few tasks" not in ax.get_xlabel()
    assert ticks(plot.ranks(board_of(SCORES, LOSS)))[0] == "2"


def test_the_diagram_says_when_the_tasks_are_too_few_for_any_finding():
    ax = plot.ranks(board_of(SCORES[:, :8]))
    assert "few tasks" in ax.get_xlabel() and len(ax.lines[1].get_ydata()) == 5


def test_two_models_share_a_bar_exactly_if_they_are_alike():
    rng = np.random.default_rng(0)
    for share in (0, 0.3, 0.7, 1):
        alike = np.triu(rng.random((9, 9)) < share, 1)
        joined = {x for bar in _bars(alike | alike.T) for x in itertools.combinations(bar, 2)}
        assert joined == set(map(tuple, np.argwhere(alike).tolist()))


def test_twelve_long_names_are_whole_within_a_page():
    board = wide()
    forest, diagram = plot.forest(board).figure, plot.ranks(board).figure
    for figure in (forest, diagram):
        assert is_whole(figure) and (figure.get_size_inches() <= [5.7, 9.5]).all()
    (legend,) = forest.legends
    assert [x.get_text().replace("\n", "") for x in legend.get_texts()] == sorted(LONG_NAMES)
    assert not legend.get_window_extent().overlaps(forest.axes[0].get_window_extent())


def test_a_forest_marks_a_gap_on_the_line_of_the_model_that_has_it():
    scores = SCORES[:, :3].copy()
    scores[4, 1] = np.nan
    ax = plot.forest(board_of(scores))
    last = [x for x in ax.lines if x.get_marker() != "None"][4]
    marks = [(x.get_text(), x.get_position()[1], x.get_color()) for x in ax.texts]
    assert marks == [("no score", y, last.get_color()) for y in last.get_ydata()[[1, 3]]]


def test_names_stay_text_in_the_diagram():
    board = board_of(SCORES, {"$y$": GAIN}, AWKWARD_NAMES[:5])
    assert {*AWKWARD_NAMES[:5], "mean rank in $y$"} <= drawn_text(plot.ranks(board))
    assert plot.forest(board.across_tasks("rank"), "$y$").get_xlabel().startswith("mean rank in")


def test_each_metric_has_a_panel_and_bad_input_is_explained():
    board = board_of(SCORES, {"up": GAIN, "down": LOSS, "plain": jm.mean})
    assert [ticks(ax)[0] for ax in plot.ranks(board).figure.axes] == ["3", "2"]
    ax = Figure().add_subplot()
    assert plot.ranks(board, "down", ax=ax) is ax
    for arguments, options, message in [
        ((board,), {"ax": ax}, "metric must name one"),
        ((board, "f1"), {}, "metric is 'f1'"),
        ((board, "plain"), {}, "higher_is_better="),
        ((comparison(),), {}, "what benchmark returns"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot.ranks(*arguments, **options)
