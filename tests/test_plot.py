"""What the plots draw, read back from the axes."""

import io
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import jaxmetrics as jm
from jaxmetrics import plot
from tests.handmade import AWKWARD_NAMES, comparison, interval, named


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def drawn_text(ax):
    """The strings in the finished picture. Mathematics comes apart into glyphs."""
    picture = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(picture, format="svg")
    return {node.text for node in ElementTree.fromstring(picture.getvalue()).findall(".//{*}text")}


def spans(ax):
    return [[x for x, _ in segment] for segment in ax.collections[0].get_segments()]


def ticks(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_a_forest_of_scores_runs_from_the_top_in_the_callers_order():
    ax = plot.forest(comparison(), "auroc")
    assert ticks(ax) == ["old", "new"] and ax.yaxis_inverted()
    assert ax.lines[0].get_xydata().tolist() == [[0.85, 0], [0.95, 1]]
    assert spans(ax) == [[0.81, 0.89], [0.93, 0.97]]
    assert ax.get_xlim()[0] < 0.81 and ax.get_xlim()[1] > 0.97
    assert {"auroc with 95% BCa interval", "12 of 1,000 undefined"} <= drawn_text(ax)


def test_results_in_a_dict_keep_their_names():
    assert "val: old.auroc" in ticks(plot.forest({"val": comparison().scores}))


def test_a_forest_of_differences_shows_zero_and_the_adjusted_p_values():
    ax = plot.forest(comparison().differences, "auroc")
    assert ax.get_xlim()[0] < 0
    assert {"new vs old", "p adjusted <0.001"} <= drawn_text(ax)
    assert ticks(plot.forest(comparison().differences)) == ["new vs old: mcc", "new vs old: auroc"]


def test_a_forest_draws_what_is_not_finite_or_misses_its_estimate():
    numbers = {"open": (2, 1, np.inf), "void": (np.nan,) * 3, "beside": (0, 1, 3)}
    ax = plot.forest({name: interval(*x) for name, x in numbers.items()})
    assert spans(ax)[0] == [1, ax.get_xlim()[1]] and spans(ax)[-1] == [1, 3]
    assert {"2.00 [1.00, inf]", "nan [nan, nan]"} <= drawn_text(ax)


def test_a_forest_has_a_row_for_each_class():
    ax = plot.forest({"f1": interval([0.5, 0.7], [0.4, 0.6], 0.9)})
    assert ticks(ax) == ["f1[0]", "f1[1]"] and spans(ax) == [[0.4, 0.9], [0.6, 0.9]]


def test_the_histogram_counts_every_finite_replicate_and_reports_the_rest():
    result = interval(0.5, 0.4, 0.7, undefined=100)
    result.replicates[-3:] = np.inf
    ax = plot.replicates(result)
    assert ax.patches[0].get_data().values.sum() == 897
    assert [line.get_xdata()[0] for line in ax.lines[1:]] == [0.5, 0.4, 0.7]
    assert "100 of 1,000 undefined, 3 infinite" in drawn_text(ax)


@pytest.mark.parametrize("steps", [7, 97, 400])
def test_a_metric_that_moves_in_steps_draws_no_comb(steps):
    flat = np.repeat(np.arange(steps, dtype=np.float32) / 700, 5)
    ax = plot.replicates(replace(interval(0.1, 0, 0.2), replicates=flat))
    bars = np.trim_zeros(ax.patches[0].get_data().values)
    assert bars.sum() == len(flat) and len(set(bars[:-1])) == 1


@pytest.mark.parametrize(("value", "counted"), [(1.0, 1000), (0.0, 1000), (np.nan, 0)])
def test_a_histogram_of_one_value_or_none(value, counted):
    ax = plot.replicates(interval(value, value, value))
    assert ax.patches[0].get_data().values.sum() == counted


def test_curves_lie_in_their_bands():
    ax = plot.curves({"a": interval([1, 2], [0, 1.5], [3, 4])}, x=[10, 20])
    assert ax.lines[0].get_xydata().tolist() == [[10, 1], [20, 2]]
    corners = set(map(tuple, ax.collections[0].get_paths()[0].vertices))
    assert corners == {(10, 0), (10, 3), (20, 1.5), (20, 4)}


@pytest.mark.parametrize("draw", [plot.forest, plot.replicates, plot.curves])
def test_names_stay_text_on_the_callers_axes(draw):
    names = [*AWKWARD_NAMES, r"$\broken$"]
    band = interval([1, 2], 0, 3)
    ax = Figure().add_subplot()
    assert draw(dict.fromkeys(names, band) if draw is plot.curves else named(names), ax=ax) is ax
    assert set(names) <= drawn_text(ax)
    assert not pyplot.get_fignums()


def test_a_metrics_name_stays_text_on_the_axis():
    assert "$x$ with 95% BCa interval" in drawn_text(plot.forest({"model": named(["$x$"])}))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.forest(comparison(), "f1"), r"has \['mcc', 'auroc'\]"),
        (lambda: plot.forest({}), "no interval"),
        (lambda: plot.forest({"a": 0.5}), "an Interval should be"),
        (lambda: plot.forest(interval(np.zeros(201), 0, 1)), "over 200"),
        (lambda: plot.replicates(interval([1, 2], 0, 3)), "several numbers"),
        (lambda: plot.replicates(jm.delong([0, 1], [0.1, 0.2])), "no replicates"),
        (lambda: plot.curves(interval([1, 2], 0, 3)), "must be a dict"),
        (lambda: plot.curves({"a": interval(1, 0, 3)}), r"\(rounds,\)"),
        (lambda: plot.curves({"a": interval([1, 2], 0, 3)}, x=[1]), "2 rounds"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not pyplot.get_fignums()
