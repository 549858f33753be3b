"""What the plots draw, read back from the axes."""

import io
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from sklearn import calibration
from sklearn import metrics as sk

import jaxmetrics as jm
from jaxmetrics import plot
from jaxmetrics._src.metrics import drawn
from tests.helpers.catalogue import TASKS
from tests.helpers.handmade import AWKWARD_NAMES, comparison, interval, named

pytestmark = pytest.mark.plumbing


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
    assert "val: old.auroc" in ticks(
        plot.forest({"val": comparison().scores}, ax=Figure().add_subplot())
    )


def test_a_forest_of_differences_shows_zero_and_the_adjusted_p_values():
    ax = plot.forest(comparison().differences, "auroc")
    assert ax.get_xlim()[0] < 0
    assert {"new vs old", "p adjusted <0.001"} <= drawn_text(ax)


def test_each_metric_has_a_panel_unless_the_caller_gives_the_axes():
    first = plot.forest(comparison())
    mcc, auroc = first.figure.axes
    assert first is mcc and ticks(mcc) == ["old", "new"]
    assert auroc.get_xlabel().startswith("auroc") and spans(auroc) == [[0.81, 0.89], [0.93, 0.97]]
    shared = plot.forest(comparison().differences, ax=Figure().add_subplot())
    assert ticks(shared) == ["new vs old: mcc", "new vs old: auroc"]


@pytest.mark.parametrize(
    ("changed", "said"),
    [({}, True), ({"p_adjusted": 0.01}, False), ({"simultaneous": True}, False)],
)
def test_unadjusted_intervals_beside_adjusted_p_values_are_pointed_out(changed, said):
    gap = comparison().differences["new", "old"]["auroc"]
    gap = replace(gap, **{"p_value": 0.01, "p_adjusted": 0.03} | changed)
    assert ("intervals are not" in plot.forest({"gap": gap}).get_xlabel()) == said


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


TRUTH, SCORES = TASKS["binary"].data(200)
WEIGHTS = np.arange(200) % 3 + 1.0


def band_at(ax, x):
    corners = ax.collections[0].get_paths()[0].vertices
    heights = corners[np.isclose(corners[:, 0], x), 1]
    return heights.min(), heights.max()


def test_the_roc_curve_is_exact_and_its_band_is_of_that_line():
    models = {"$a$": SCORES, "_b": 1 - SCORES}
    ax = plot.roc(0, TRUTH, models, sample_weight=WEIGHTS, n_resamples=200)
    for line, scores in zip(ax.lines, models.values(), strict=False):
        fpr, tpr, _ = sk.roc_curve(TRUTH, scores, sample_weight=WEIGHTS, drop_intermediate=False)
        np.testing.assert_allclose(line.get_data(), [fpr, tpr], atol=1e-6)
    heights = drawn.roc_line(TRUTH, SCORES, sample_weight=WEIGHTS)
    on_line = np.interp(drawn.FALSE_POSITIVE_RATES, *ax.lines[0].get_data())
    np.testing.assert_allclose(heights, on_line, atol=1e-5)
    low, high = band_at(ax, 0.2)
    assert low < heights[20] < high < low + 0.4
    area = sk.roc_auc_score(TRUTH, SCORES, sample_weight=WEIGHTS)
    assert any(text.startswith(f"$a$: {area:.3f} [") for text in drawn_text(ax))
    assert ax.lines[2].get_xydata().tolist() == [[0, 0], [1, 1]]


def test_the_area_under_the_drawn_steps_is_the_average_precision():
    labels = np.where(TRUTH, "ill", "well")
    ax = plot.precision_recall(0, labels, SCORES, pos_label="ill", n_resamples=200)
    recall, precision = ax.lines[0].get_data()
    assert ax.lines[0].get_drawstyle() == "steps-pre"
    assert np.diff(recall) @ precision[1:] == pytest.approx(
        sk.average_precision_score(TRUTH, SCORES)
    )
    on_steps = precision[np.searchsorted(recall, drawn.RECALLS - 1e-9)]
    np.testing.assert_allclose(drawn.precision_line(TRUTH, SCORES), on_steps, 1e-6)
    assert ax.lines[1].get_ydata()[0] == pytest.approx(TRUTH.mean())


def test_the_calibration_plot_leaves_out_empty_bins():
    ax = plot.calibration(0, TRUTH, SCORES / 2, n_bins=8, n_resamples=200, simultaneous=True)
    observed, predicted = calibration.calibration_curve(
        TRUTH, SCORES / 2, n_bins=8, strategy="uniform"
    )
    np.testing.assert_allclose(ax.lines[0].get_data(), [predicted, observed], 1e-5)
    low, high = band_at(ax, predicted[1])
    assert low < observed[1] < high
    assert "Bands are simultaneous" in drawn_text(ax)


def test_a_curve_of_several_classes_is_refused_before_a_figure_opens():
    with pytest.raises(ValueError, match="one class against the rest"):
        plot.roc(0, *TASKS["multiclass"].data())
    assert not pyplot.get_fignums()
