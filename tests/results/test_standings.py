"""Leaderboards: their order, marks, cells and width."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics._src.results.tables import DASH
from jaxmetrics._src.results.types import Intervals
from tests.helpers.boards import GAIN, LOSS, board_of
from tests.helpers.handmade import AWKWARD_NAMES, comparison, interval
from tests.results.test_tables import rendered, rows_of

pytestmark = pytest.mark.plumbing

# Of models, tasks and runs. On "x", c is ahead of a in one run and behind in another.
RUNS = np.array(
    [
        [[0.70, 0.72, 0.74], [0.50, 0.51, 0.52]],
        [[0.10, 0.12, 0.17], [0.90, 0.92, 0.91]],
        [[0.76, 0.71, 0.78], [0.80, 0.815, 0.82]],
    ]
)
LONG_NAMES = [f"organisation/a-long-name-for-model-{i}-instruct" for i in range(12)]
LEADERBOARD = {"rows": "models", "sort": True, "differences": False}


def board(scores=RUNS, metric=GAIN, **options):
    return board_of(scores, metric, list("abc"), list("xy"), **options)


def cells(markdown):
    """Of the first table, with their marks."""
    header, _, *rows = markdown.split("\n\n")[0].splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in (header, *rows)]


def wide(models=LONG_NAMES, tasks=tuple(f"task number {i}" for i in range(6)), metric=GAIN):
    scores = np.random.default_rng(0).uniform(0.6, 0.9, (len(models), len(tasks), 1))
    return board_of(scores + np.array([0, 0.01, 0.03]), metric, models, tasks)


def test_a_leaderboard_has_the_best_model_first_and_its_marks():
    markdown = board().to_markdown(**LEADERBOARD, cell="estimate", scale=100, digits=1, bold="best")
    assert cells(markdown) == [
        ["rank", "model", "x", "y", "mean"],
        ["1", "c", "**75.0**", "81.2", "**78.1**"],
        ["2", "a", "<u>72.0</u>", "51.0", "61.5"],
        ["3", "b", "13.0", "**91.0**", "52.0"],
    ]
    assert markdown.split("\n\n")[1:] == [
        "score \N{MULTIPLICATION SIGN} 100 (3 runs). Bold: the best. Underlined: not "
        "significantly worse."
    ]
    latex = board().to_latex(**LEADERBOARD, digits=2, bold="best")
    assert latex.count(r"\textbf") == 3 and latex.count(r"\underline{0.72}") == 1


def test_a_loss_sorts_upwards_and_ties_share_a_rank_and_the_bold():
    tied = board(RUNS[[1, 2, 1]], LOSS).to_markdown(**LEADERBOARD, bold="best", digits=2, tasks=[])
    assert [[x.split()[0] for x in row] for row in cells(tied)[1:]] == [
        ["1", "a", "**0.52**"],
        ["1", "c", "**0.52**"],
        ["3", "b", "0.78"],
    ]


def test_with_tasks_down_the_page_sorting_orders_the_columns():
    markdown = board().to_markdown(sort=True, cell="estimate", digits=3, tasks=["y"])
    assert cells(markdown) == [
        ["score [3 runs]", "c", "a", "b"],
        ["y", "0.812", "0.510", "0.910"],
        ["mean", "0.781", "0.615", "0.520"],
    ]
    assert "The mean is over all 2 tasks." in markdown and "c vs a" in markdown


def test_cells_show_the_interval_or_half_its_width_and_scale_with_the_differences():
    found, options = board(), {"rows": "models", "scale": 100, "digits": 2}
    score, gap = found.by_task["x"].scores["b"]["score"], found.differences["b", "a"]["score"]
    interval_cell = f"13.00 [{100 * score.low:.2f}, {100 * score.high:.2f}]"
    assert cells(found.to_markdown(**options))[2][:2] == ["b", interval_cell]
    markdown = found.to_markdown(**options, cell="plus_minus")
    assert cells(markdown)[2][1] == f"13.00 ± {50 * (score.high - score.low):.2f}"
    assert f"[{100 * gap.low:.2f}, {100 * gap.high:.2f}]" in markdown
    assert cells(found.ranks.to_markdown(scale=100)) == cells(found.ranks.to_markdown())


def test_a_column_has_like_digits_but_a_tiny_score_keeps_its_own():
    runs = np.array([4e-3, 300, 500])[:, None, None] * np.array([[0.9, 1, 1.1]] * 2)
    markdown = board(runs, LOSS).to_markdown(**LEADERBOARD, cell="estimate")
    assert [row[2] for row in cells(markdown)[1:]] == ["0.004", "300", "500"]


@pytest.mark.parametrize("bold", [True, "best"])
def test_one_score_against_another_makes_the_best_alone_bold(bold):
    markdown = board([[0.9, 0.2], [0.1, 0.6], [0.5, 0.6]]).to_markdown(bold=bold, digits=1)
    assert [row[1:4] for row in cells(markdown)[1:3]] == [
        ["**0.9**", "0.1", "0.5"],
        ["0.2", "**0.6**", "**0.6**"],
    ]


def test_a_comparison_is_sorted_by_its_first_metric_that_has_a_direction():
    found = comparison()
    found = type(found)(found.scores, found.differences, "holm", _directions=(("auroc", True),))
    markdown = found.to_markdown(**LEADERBOARD, cell="plus_minus", bold="best", digits=2)
    assert cells(markdown) == [
        ["rank", "model", "mcc", "auroc"],
        ["1", "new", "0.82 ± 0.07", "**0.95** ± 0.02"],
        ["2", "old", "0.61 ± 0.13", "0.85 ± 0.04"],
    ]
    assert "new, auroc (12 of 1,000 undefined)" in markdown
    alone = Intervals({"f1": interval(0.5, 0.4, 0.8)}).to_markdown(cell="plus_minus", scale=100)
    assert cells(alone)[1] == ["f1", "50", "± 20"]


def test_a_wide_board_prints_as_a_leaderboard_of_its_means():
    found = wide()
    header, *rows = str(found).split("\n\n")[0].splitlines()
    means = {model: float(x["score"].estimate) for model, x in found.scores.items()}
    assert header.split() == ["rank", "model", "score"]
    assert [row.split()[1] for row in rows] == sorted(means, key=means.get, reverse=True)
    assert "means over 6 tasks" in str(found) and " vs " not in str(found)
    assert len(rows_of(found._repr_html_())) == 13
    assert str(wide(metric=jm.mean)).split()[:2] == ["model", "score"]
    assert cells(found.to_markdown())[0][1:] == list(found.scores)


def test_cells_show_the_runs_deviation_and_a_dash_for_a_gap():
    runs = RUNS.copy()
    runs[0, 1], runs[1, :, 1:] = np.nan, np.nan
    markdown = board(runs).to_markdown(**LEADERBOARD, cell="sd", scale=100, digits=2)
    x, y, mean = (100 * np.std(x, ddof=1) for x in (*RUNS[2], RUNS[2].mean(axis=0)))
    assert cells(markdown)[1:] == [
        ["1", "c", f"75.00 ± {x:.2f}", f"81.17 ± {y:.2f}", f"78.08 ± {mean:.2f}"],
        ["2", "b", "10.00", "90.00", "50.00"],
        [DASH, "a", "72.00 ± 2.00", DASH, DASH],
    ]
    assert re.search(r"-- & a .*& +-- & +-- \\", board(runs).to_latex(**LEADERBOARD))


def test_tasks_of_opposite_directions_each_have_a_best_and_no_order():
    names = [letter * 50 for letter in "abc"]
    found = board_of(RUNS, GAIN, names, list("xy"), task_metrics={"y": {"score": LOSS}})
    markdown = found.to_markdown(rows="models", cell="estimate", digits=2, bold="best")
    assert [row[1:] for row in cells(markdown)[1:]] == [
        ["<u>0.72</u>", "**0.51**", DASH],
        ["0.13", "0.91", DASH],
        ["**0.75**", "0.81", DASH],
    ]
    assert str(found).split()[:3] == ["model", "x", "y"]
    with pytest.raises(ValueError, match=r"opposite directions.*across_tasks"):
        found.to_latex(sort=True)


def test_printing_changes_its_form_just_past_120_columns():
    def printed(letters):
        return str(board_of(RUNS, GAIN, list("abc"), ["x" * letters, "y"])).splitlines()[0]

    letters = 120 - (len(printed(40)) - 40)
    assert len(printed(letters)) == 120 and printed(letters + 1).startswith("rank")


def test_names_stay_text_in_a_leaderboard_and_in_its_notes():
    found = board_of(np.ones((12, 12, 2)), {AWKWARD_NAMES[7]: GAIN}, AWKWARD_NAMES, AWKWARD_NAMES)
    html = rendered(found.to_markdown(**LEADERBOARD))
    header, *rows = rows_of(html)
    assert header[2:-1] == [row[1] for row in rows] == sorted(AWKWARD_NAMES)
    assert "Flagged intervals" in html and not re.search("<(em|strong|code|s|a|b)[ >]", html)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_a_leaderboard_compiles_and_fits_five_and_a_half_inches(tmp_path):
    def log(packages, *tables):
        preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}\textwidth=5.5in"
        source = "\n\n".join([preamble, r"\begin{document}", *tables, r"\end{document}"])
        (tmp_path / "paper.tex").write_text(source, "utf-8")
        command = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
        return subprocess.check_output(command, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True)

    options = LEADERBOARD | {"scale": 100, "digits": 1, "bold": "best"}
    short = wide([f"model {i}" for i in range(12)]).to_latex(**options, cell="plus_minus")
    assert "Overfull" not in log("booktabs", short)
    boards = wide(), wide(AWKWARD_NAMES, [x * 3 for x in AWKWARD_NAMES[6:]])
    tables = [x.to_latex(**options, cell=cell) for x in boards for cell in ("interval", "estimate")]
    assert r"Overfull \hbox" not in log("booktabs,graphicx", *tables)
    assert r"Overfull \hbox" in log("booktabs,graphicx", wide().to_latex())


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (board, {"rows": "runs"}, "rows must be one of"),
        (board, {"cell": "sem"}, "cell must be one of"),
        (board, {"bold": "first"}, 'True, False or "best"'),
        (board, {"sort": "mean"}, "sort must be True or False"),
        (board, {"scale": -1}, "positive number"),
        (board, {"tasks": "x"}, r"a list of names, such as \['x'\]"),
        (board, {"tasks": ["z"]}, "'z', which is none of 'x', 'y'"),
        (lambda: board(metric=jm.mean), {"sort": True}, "sort=True.*higher_is_better="),
        (lambda: board(metric=jm.mean), {"bold": "best"}, "bold='best'.*higher_is_better="),
        (lambda: board(baseline="a"), {"bold": "best"}, "Leave baseline= out"),
        (lambda: board(alternative="less"), {"cell": "plus_minus"}, "no half-width"),
        (lambda: board().scores, {"sort": True}, "Export the whole comparison"),
        (comparison, {"tasks": ["x"]}, "has no tasks"),
        (comparison, {"cell": "sd"}, "benchmark with run="),
    ],
)
def test_bad_options_are_explained(result, options, message):
    with pytest.raises(ValueError, match=message):
        result().to_latex(**options)
