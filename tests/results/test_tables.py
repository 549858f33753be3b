"""How results print, show in a notebook, and export."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from markdown_it import MarkdownIt

from jaxmetrics._src.results.types import Comparison, Differences, Intervals, Scores
from tests.helpers.handmade import AWKWARD_NAMES, comparison, interval, named

pytestmark = pytest.mark.plumbing

INF, NAN = np.inf, np.nan


def rows_of(html):
    """The text of each cell. Markup inside a cell fails."""
    rows = list(ElementTree.fromstring(f"<div>{html}</div>").iter("tr"))
    assert not any(len(cell) for row in rows for cell in row)
    return [[cell.text or "" for cell in row] for row in rows]


def rendered(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((0.91234, 0.87111, 0.94555), "0.912 [0.871, 0.946]"),
        ((0.73, 0.59, 0.865), "0.73 [0.59, 0.86]"),
        ((0.9, 0.89941, 0.90059), "0.90000 [0.89941, 0.90059]"),
        ((3012.4, 2450.7, 3688.1), "3012 [2451, 3688]"),
        ((20_000_001, 19_999_000, 20_001_000), "20000001 [19999000, 20001000]"),
        ((0.02, -0.0001, 0.04), "0.020 [-0.000, 0.040]"),
        ((0.02, -0.0, 0.04), "0.020 [0.000, 0.040]"),
        ((1.234e20, 0.987e20, 1.5e20), "1.23e+20 [9.9e+19, 1.50e+20]"),
        ((2.5e-24, 0, 4.5e-24), "2.5e-24 [0, 4.5e-24]"),
        ((0, -1.7e308, 1.7e308), "0 [-1.7e+308, 1.7e+308]"),
        ((1, 1, 1), "1.000 [1.000, 1.000]"),
        ((0, 0, 0), "0.000 [0.000, 0.000]"),
        ((2.5, 1.25, INF), "2.50 [1.25, inf]"),
        ((1e30, -INF, 2e30), "1.00e+30 [-inf, 2.00e+30]"),
        ((0.75, NAN, NAN), "0.7500 [nan, nan]"),
        ((NAN, NAN, NAN), "nan [nan, nan]"),
    ],
)
def test_digits_suit_the_width(numbers, expected):
    assert str(interval(*numbers)) == f"{expected} (95% BCa)"


def test_metrics_print_aligned_in_the_callers_order_with_their_marks():
    result = Intervals(
        {
            "recall": interval(1, 1, 1, degenerate=True),
            "精度": interval(0.786, 0.5, 0.96, undefined=126),
            "mine": interval(3012.4, 2450.7, 3688.1, method="percentile"),
        }
    )
    assert str(result).splitlines() == [
        "metric  estimate        interval  method          note",
        "recall     1.000  [1.000, 1.000]  95% BCa         degenerate",
        "精度        0.79    [0.50, 0.96]  95% BCa         126 of 1,000 undefined",
        "mine        3012    [2451, 3688]  95% percentile",
    ]


def test_a_comparison_prints_a_leaderboard_and_its_differences():
    assert str(comparison()).splitlines() == [
        "model         mcc [95% BCa]       auroc [95% BCa]  note",
        "old    0.610 [0.480, 0.740]  0.850 [0.810, 0.890]",
        "new    0.820 [0.750, 0.880]  0.950 [0.930, 0.970]  auroc: 12 of 1,000 undefined",
        "",
        "models      metric  difference  95% BCa interval       p  p adjusted",
        "new vs old  mcc           0.21     [-0.01, 0.42]   0.060       0.120",
        "new vs old  auroc        0.100    [0.060, 0.140]  <0.001      <0.001",
    ]


def test_a_reversed_pair_prints_negated():
    backwards = comparison().differences["old", "new"]["mcc"]
    assert str(backwards) == "-0.21 [-0.42, 0.01] (95% BCa, p 0.060, p adjusted 0.120)"


def test_a_metric_that_returns_a_tree_is_listed_and_reversed_leaf_by_leaf():
    gain = interval(0.2, 0.1, 0.3, p=(0.01, 0.01))
    differences = Differences({("b", "a"): Intervals({"own": {"x": gain, "y": [gain]}})})
    backwards = differences["a", "b"].to_dict()
    assert {name: x["low"] for name, x in backwards.items()} == {"own.x": -0.3, "own.y.0": -0.3}


def test_many_scores_of_each_model_get_a_row_each():
    rows = rows_of(Scores({"a": named("vwxyz"), "b": named("vwxyz")})._repr_html_())
    assert [row[:2] for row in rows[1:]] == [[m, metric] for m in "ab" for metric in "vwxyz"]


def test_each_entry_of_a_matrix_keeps_its_numbers():
    counts = np.array([[50.0, 7.0], [3.0, 40.0]])
    result = Intervals({"cm": interval(counts, counts - 2, counts + 3)})
    assert rows_of(result._repr_html_())[2] == ["cm[0, 1]", "7.0", "[5.0, 10.0]"]
    frame = result.to_pandas()
    assert list(frame["entry"]) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert list(frame["high"]) == [53, 10, 6, 43]
    assert result.to_dict()["cm"]["low"] == [[48, 5], [1, 38]]


def test_a_long_result_prints_in_part_and_exports_whole():
    result = Intervals({"f1": interval(np.arange(100), 0, 100), "last": interval(1, 0, 2)})
    *_, last, _, footer = str(result).splitlines()
    assert last.startswith("last") and "70" in footer
    assert len(rows_of(rendered(result.to_markdown()))) == 1 + 101


def test_leading_axes_from_vmap_are_not_taken_for_replicates():
    each = [interval(x, x - 0.1, x + 0.1, undefined=5) for x in (0.3, 0.6)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    row = rows_of(stacked._repr_html_())[2]
    assert row == ["[1]", "0.60", "[0.50, 0.70]", "5 of 1,000 undefined"]


def test_results_print_under_tracing_and_refuse_to_export():
    def show(board):
        assert "Comparison(scores=Scores({'old': Intervals({'mcc': Interval(" in repr(board)
        assert board._repr_html_() is None
        with pytest.raises(ValueError, match="outside"):
            board.to_dict()
        return board

    assert str(jax.jit(show)(comparison())) == str(comparison())


@pytest.mark.parametrize(
    "change",
    [np.shape, str, lambda _: None, lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)],
)
def test_results_print_with_other_leaves(change):
    assert "Interval(estimate=" in repr(jax.tree.map(change, comparison()))


def test_mappings_print_with_no_intervals():
    assert repr(Intervals({"a": 1})) == "Intervals({'a': 1})"
    assert repr(Differences({})) == "Differences({})"


def test_names_stay_text_in_print_html_markdown_and_data():
    result = named(AWKWARD_NAMES)
    printed = str(result).splitlines()[1:]
    assert [line.split("  ")[0] for line in printed] == AWKWARD_NAMES
    for html in (result._repr_html_(), rendered(result.to_markdown())):
        assert [row[0] for row in rows_of(html)[1:]] == AWKWARD_NAMES
    assert list(result.to_pandas()["metric"]) == list(result.to_dict()) == AWKWARD_NAMES
    assert "$" not in result.to_markdown() and "mathjax_ignore" in result._repr_html_()


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_name_stays_text_alone_in_its_column_and_in_a_header(name):
    scores = Scores({name: named([name])})
    expected = [["model", f"{name} [95% BCa]"], [name, "0.500 [0.450, 0.550]"]]
    assert rows_of(scores._repr_html_()) == rows_of(rendered(scores.to_markdown())) == expected


def test_names_stay_text_in_latex():
    rows = named(AWKWARD_NAMES).to_latex().splitlines()[4:-2]
    assert [row.split(" & ")[0].strip() for row in rows] == [
        r"a\_b\textbar{}c \& 5\%",
        r"\textless{}b\textgreater{}",
        r"\$x\$",
        r"\_hidden",
        "007",
        "1e5",
        "{}[1]",
        r"{}*a* `b` \textasciitilde{}\textasciitilde{}c\textasciitilde{}\textasciitilde{} "
        r"\_\_d\_\_",
        r"\textbackslash{}hline \{x\} \#\textasciicircum{}\textbackslash{}\textbar{}",
        r"{}[a](b) \&amp; \textless{}1@a.bc\textgreater{}",
        "a-{}-b",
        "nan",
    ]


def test_a_line_break_in_a_name_does_not_break_the_row():
    result = named(["a\nb"])
    assert len(str(result).splitlines()) == 2
    assert rows_of(rendered(result.to_markdown()))[1][0] == r"a\nb"


def test_latex_has_booktabs_rules_and_real_minus_signs():
    lines = [" ".join(line.split()) for line in comparison().differences.to_latex().splitlines()]
    assert lines == [
        r"\begin{tabular}{llrrrr}",
        r"\toprule",
        r"models & metric & difference & 95\% BCa interval & p & p adjusted \\",
        r"\midrule",
        r"new vs old & mcc & 0.21 & [$-$0.01, 0.42] & 0.060 & 0.120 \\",
        r"new vs old & auroc & 0.100 & [0.060, 0.140] & \textless{}0.001 & \textless{}0.001 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_markdown_and_html_hold_the_same_cells():
    board = comparison()
    assert rows_of(rendered(board.to_markdown())) == rows_of(board._repr_html_())


def test_the_dict_is_plain_and_unrounded():
    exported = comparison().to_dict()
    assert json.loads(json.dumps(exported)) == exported
    assert list(exported["scores"]) == ["old", "new"] and exported["correction"] == "holm"
    assert exported["differences"]["new"]["old"]["auroc"] == {
        "estimate": 0.1,
        "low": 0.06,
        "high": 0.14,
        "std_error": (0.14 - 0.06) / 4,
        "n_undefined": 0,
        "degenerate": False,
        "method": "bca",
        "confidence_level": 0.95,
        "p_value": 0.0002,
        "p_adjusted": 0.0004,
        "n_resamples": 1000,
    }


def test_the_data_frame_has_a_row_for_each_score_and_difference():
    frame = comparison().to_pandas()
    assert list(frame.columns[:6]) == ["model", "versus", "metric", "estimate", "low", "high"]
    assert list(frame["estimate"]) == [0.61, 0.85, 0.82, 0.95, 0.21, 0.1]
    assert list(frame.dropna(subset="versus")["p_adjusted"]) == [0.12, 0.0004]
    assert list(interval(0.5, 0.4, 0.6).to_pandas()["low"]) == [0.4]


def test_results_survive_pickling():
    assert str(pickle.loads(pickle.dumps(comparison()))) == str(comparison())


def test_printing_needs_no_extra_and_exports_name_theirs():
    script = """
import sys
sys.modules.update(pandas=None, tabulate=None, matplotlib=None)
from tests.helpers.handmade import comparison
board = comparison()
str(board), board._repr_html_(), board.to_dict()
for use in (board.to_pandas, board.to_markdown, board.to_latex,
            lambda: __import__("jaxmetrics.plot")):
    try:
        use()
    except ImportError as error:
        print(str(error).split()[-1])
"""
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert printed.split() == ["jaxmetrics[tables]."] * 3 + ["jaxmetrics[plot]."]


def test_differences_are_listed_metric_by_metric():
    gains = comparison().differences["new", "old"]
    frame = Differences({("c", "a"): gains, ("b", "a"): gains}).to_pandas()
    assert list(frame["model"] + " " + frame["metric"]) == ["c mcc", "b mcc", "c auroc", "b auroc"]


def test_an_interval_that_misses_its_estimate_says_so():
    assert "estimate outside" in str(interval(0.7, 0.6, 0.65, method="percentile"))
    assert "estimate outside" not in str(interval(0.65, 0.6, 0.65, method="percentile"))


def test_models_named_none_or_by_numbers_print_as_any_others():
    own, gains = named(["m"]), Intervals({"m": interval(0.2, 0.1, 0.3, p=(0.01, 0.03))})
    board = Comparison(
        Scores(dict.fromkeys([None, 5, 10], own)),
        Differences(dict.fromkeys([(5, None), (10, None), (10, 5)], gains)),
        "holm",
    )
    rows = rows_of(board._repr_html_())
    assert [row[0] for row in rows[1:4]] == ["None", "5", "10"]
    assert [(row[0], row[-1]) for row in rows[5:]] == [
        (pair, "0.030") for pair in ("5 vs None", "10 vs None", "10 vs 5")
    ]
    assert list(map(repr, board.to_pandas()["model"])) == ["None", "5", "10", "5", "10", "10"]


def test_classes_name_their_entries_but_not_an_axis_from_vmap():
    recall = replace(interval([0.5, 0.7], 0.4, 0.8), entry_names=("cat", "<dog>"))
    result = Intervals({"recall": recall})
    assert [row[0] for row in rows_of(result._repr_html_())[1:]] == ["recall[cat]", "recall[<dog>]"]
    assert list(result.to_pandas()["entry"]) == [("cat",), ("<dog>",)]
    assert json.loads(json.dumps(recall.to_dict())) == recall.to_dict()
    stacked = jax.tree.map(lambda x: np.stack([x, x]), recall)
    assert list(stacked.to_pandas()["entry"])[1:3] == [(0, "<dog>"), (1, "cat")]


@pytest.mark.parametrize(
    ("count", "unit", "stated"),
    [
        (29, "rows", "29 rows"),
        (30, "rows", ""),
        (1200, "groups", "1,200 groups"),
        (1, "blocks", "1 block"),
    ],
)
def test_the_units_are_stated_unless_they_are_many_rows(count, unit, stated):
    one = replace(interval(0.5, 0.4, 0.6), n_units=np.array(count), unit=unit)
    assert str(one) == f"0.50 [0.40, 0.60] ({', '.join(filter(None, ['95% BCa', stated]))})"
    for table in (Intervals({"m": one}), Scores({"a": Intervals({"m": one, "n": one})})):
        assert str(table).endswith(stated or "0.60]")
    assert one.to_dict()["n_units"] == count


def test_a_one_sided_difference_turns_round_with_its_pair():
    gain = replace(interval(0.2, 0.1, INF, p=(0.01, 0.01)), alternative="greater")
    loss = Differences({("b", "a"): Intervals({"m": gain})})["a", "b"]["m"]
    assert loss.alternative == "less"
    assert str(loss).startswith("-0.200 [-inf, -0.100] (95% one-sided BCa, p 0.010")
