"""Plots of a benchmark: every score on every task, and the mean ranks."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxmetrics._src.leaderboards.across_tasks import TaskScores, alike_in_rank, summed_up
from jaxmetrics._src.plotting import canvas
from jaxmetrics._src.results.benchmark import Benchmark
from jaxmetrics._src.results.entries import Entry, by_metric, entries_of
from jaxmetrics._src.results.standings import task_label
from jaxmetrics._src.results.tables import one_line, wrapped

_MOST_TASKS, _MOST_MODELS = 100, 35  # So many models use up all pairs of colour and marker.
_PANELS_IN_A_ROW = 3
_MOST_RANKED = 60
_NAME_WIDTH, _CAPTION_WIDTH = 30, 48  # Letters in a line.
_PAGE_WIDTH = 5.5  # Inches.


def suite_forest(board: Benchmark, metric: str | None, ax: Axes | None) -> Axes:
    if len(board.by_task) > _MOST_TASKS or len(board.scores) > _MOST_MODELS:
        raise ValueError(
            f"result has over {_MOST_TASKS} tasks or {_MOST_MODELS} models. Draw its scores, or "
            "one task."
        )
    intervals = board.by_task._named_intervals()
    if len(board.by_task) > 1:  # The mean of one task would only repeat it.
        intervals += board.scores._named_intervals()
    panels = by_metric(entries_of(x for x in intervals if metric in (None, x.metric)))
    if not panels or len(panels) > (1 if ax else 4 * _PANELS_IN_A_ROW):
        names = list(dict.fromkeys(x.metric for x in intervals))
        raise ValueError(
            f"metric must name one of {names} that has few enough values to draw; got {metric!r}."
        )
    if ax is not None:
        canvas.legend(ax, _draw(panels[0], len(board.scores), ax), map(_label, board.scores))
        return ax

    rows = -(-len(panels) // _PANELS_IN_A_ROW)
    columns = -(-len(panels) // rows)
    letters = max(len(line) for task in board.by_task for line in _label(task).split("\n"))
    # The markers of many models stand closer, so that a dozen on seven tasks fill one page.
    n_models = len(board.scores)
    task_height = max(0.3, min(0.1 + 0.09 * n_models, 0.3 + 0.05 * n_models))
    height = 0.7 + len(panels[0]) / n_models * task_height
    width = max(1.4 + 0.08 * letters + 3 * columns, _PAGE_WIDTH)
    axes = canvas.new_panels((width, rows * height), rows, columns)
    for number, (entries, panel) in enumerate(zip(panels, axes, strict=False)):
        handles = _draw(entries, len(board.scores), panel)
        # A class that some tasks lack has other rows than the panel to its left.
        tasks = [entry.source.task for entry in entries]
        to_the_left = [entry.source.task for entry in panels[number - 1]]
        panel.tick_params(labelleft=number % columns == 0 or tasks != to_the_left)
    for unused in axes[len(panels) :]:
        unused.remove()
    _legend_above(axes[0].figure, handles, list(map(_label, board.scores)))  # type: ignore[arg-type]
    return axes[0]


def _label(name: object, width: int = _NAME_WIDTH) -> str:
    return "\n".join(wrapped(one_line(name), width))


def _legend_above(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """In the fewest rows that fit the figure's width. The figure grows to make room for it."""
    width, height = figure.get_size_inches()
    for rows in range(1, len(names) + 1):
        figure.legends.clear()
        options = {"ncols": -(-len(names) // rows), "fontsize": "small", "columnspacing": 1}
        canvas.legend(figure, handles, names, loc="outside upper center", **options)
        needed = np.array(figure.legends[0].get_window_extent().size) / figure.dpi + 0.15
        if needed[0] <= width:
            break
    figure.set_size_inches(max(width, needed[0]), height + needed[1])


def _draw(entries: Sequence[Entry], n_models: int, ax: Axes) -> Sequence[Artist]:
    """The entries are task by task. It returns a handle for each model."""
    numbers = np.array([entry.numbers for entry in entries], float).reshape(-1, n_models, 3)
    rows, handles = np.arange(len(numbers)), []
    ax.update_datalim([(x, 0) for x in numbers[np.isfinite(numbers)]], updatey=False)
    ax.autoscale_view()
    left, right = ax.set_xlim(*sorted(ax.get_xlim()))
    for i, (estimate, low, high) in enumerate(numbers.transpose(1, 2, 0)):
        places, colour = rows + _offset(i, n_models), canvas.style(i)["color"]
        ends = np.maximum(low, left), np.minimum(high, right)
        ax.hlines(places, *ends, color=colour, linewidth=1.4)
        handles += ax.plot(estimate, places, canvas.marker(i), color=colour, markersize=4, zorder=3)
    for row in rows[::2]:
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
    for row in rows[np.isnan(numbers[..., 0]).any(axis=1)].tolist():
        _mark_missing(entries[row * n_models : (row + 1) * n_models], row, ax)
    tasks = [entry.source.task for entry in entries[::n_models]]
    if not tasks[-1]:
        ax.axhline(len(tasks) - 1.5, color="0.3", linewidth=0.8)
    ax.set_yticks(rows, [_label(task_label(task)) for task in tasks], **canvas.LITERAL)
    ax.set_ylim(len(tasks) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.set_xlabel(f"{entries[0].what} with {entries[0].kind} interval", **canvas.LITERAL)
    return handles


def _offset(model: int, n_models: int) -> float:
    return 0.8 * ((model + 0.5) / n_models - 0.5)


def _mark_missing(entries: Sequence[Entry], row: int, ax: Axes) -> None:
    """On the line of each model that has no number there, or once if none has."""
    missing = [i for i, entry in enumerate(entries) if np.isnan(entry.numbers[0])]
    of_all = len(missing) == len(entries)
    for i in missing[:1] if of_all else missing:
        ax.text(
            0.01,
            row if of_all else row + _offset(i, len(entries)),
            "no score" if entries[i].is_gap else "undefined",
            transform=ax.get_yaxis_transform(),
            va="center",
            size="small" if of_all else "xx-small",
            color=None if of_all else canvas.style(i)["color"],
        )


def ranks(board: Benchmark, metric: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the critical-difference diagram: each model's mean rank, with the best at the top.

    The intervals are those of `board.across_tasks("rank")`. A bar at the side has a dot for each
    of some models that Wilcoxon's signed-rank test of their scores, with Holm's correction, does
    not tell apart. Two models differ significantly exactly if no bar has a dot for both. Unlike a
    test of mean ranks, that of a pair does not depend on the other models. It weighs tasks alike.

    Args:
        board: What `benchmark` returns.
        metric: The one metric to show. By default each gets a panel, and the first is returned.
        ax: Where to draw one metric.

    >>> from jaxmetrics import plot
    >>> table = {"net": list("aaabbb"), "set": list("xyzxyz"), "solved": [1, 1, 0, 0, 0, 1]}
    >>> design = {"model": "net", "task": "set", "random_tasks": True}
    >>> board = jm.benchmark(0, jm.mean, table, "solved", **design)
    >>> [label.get_text() for label in plot.ranks(board).get_yticklabels()]
    ['a', 'b']
    """
    if not isinstance(board, Benchmark):
        raise ValueError(f"board must be what benchmark returns; got a {type(board).__name__}.")
    if len(board.scores) > _MOST_RANKED:
        raise ValueError(
            f"board has over {_MOST_RANKED} models. Make a benchmark of the best, or print its "
            'across_tasks("rank").'
        )
    by_metric = TaskScores.of(board, "plot.ranks", metric)
    if ax is not None:
        if len(by_metric) > 1:
            raise ValueError(f"ax holds one diagram, so metric must name one of {[*by_metric]}.")
        axes = [ax]
    else:
        lines = max(_label(model).count("\n") + 1 for model in board.scores)
        height = 1.2 + len(board.scores) * (0.06 + 0.15 * lines)
        axes = canvas.new_panels((_PAGE_WIDTH, len(by_metric) * height), len(by_metric))
    for (name, scores), panel in zip(by_metric.items(), axes, strict=True):
        _diagram(board, name, scores, panel)
    return axes[0]


def _diagram(board: Benchmark, metric: str, scores: TaskScores, ax: Axes) -> None:
    # The pairs with one model are enough, since only the scores are drawn.
    mean_ranks = summed_up(board, metric, scores, "rank", next(iter(board.scores)))
    entries = entries_of(mean_ranks.scores._named_intervals())
    order = np.argsort([entry.numbers[0] for entry in entries], kind="stable")
    estimate, low, high = np.array([entries[i].numbers for i in order]).T
    rows, last = np.arange(len(order)), len(order)
    (dots,) = ax.plot(estimate, rows, "o", markersize=5, zorder=3, clip_on=False)
    ax.hlines(rows, low, high, color=dots.get_color(), linewidth=1.6)
    ax.hlines(rows, 1, last, color="0.9", linewidth=0.6, zorder=0)

    alpha = 1 - entries[0].fields["confidence_level"]
    bars = _bars(alike_in_rank(scores, alpha)[np.ix_(order, order)])
    step = (last - 1) * min(0.04, 0.5 / max(len(bars), 1))
    for number, members in enumerate(bars):
        x = np.full(len(members), last + step * (number + 1.5))
        ax.plot(x, members, "o-", color="0.15", linewidth=1.2, markersize=3.5)
    margin = ax.get_yaxis_transform()
    for row, value in enumerate(estimate):
        ax.text(1.01, row, f"{value:.2f}", transform=margin, va="center", size="small")

    ticks = MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]).tick_values(1, last)
    ax.set_xticks([1, *(x for x in ticks if 1 < x <= last)])
    ax.set_xlim(1 - 0.03 * (last - 1), last + step * (len(bars) + 1.5))
    ax.set_yticks(rows, [_label(*entries[i].source.models) for i in order], **canvas.LITERAL)
    ax.set_ylim(last - 0.5, -0.5)
    ax.tick_params(labelsize="small")
    ax.tick_params(axis="y", length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)
    ax.spines["bottom"].set_bounds(1, last)

    n_tasks = scores.values.shape[1]
    caption = [
        _label(f"mean rank in {metric}", _CAPTION_WIDTH),
        f"over {n_tasks:,} tasks, with {entries[0].kind} interval",
        f"bars: not told apart at {alpha:.3g} (Wilcoxon, Holm)",
    ]
    # Winning every task has a p-value of 2 / 2**tasks, which Holm multiplies by the pairs.
    if last * (last - 1) * 0.5**n_tasks >= alpha:
        caption.append("with so few tasks, it can tell none apart")
    if scores.has_gaps:
        caption.append("a missing score counts as the worst")
    ax.set_xlabel("\n".join(caption), size="small", **canvas.LITERAL)


def _bars(alike: np.ndarray) -> list[list[int]]:
    """Sets of models that are all alike, with each such pair in some set.

    They are usually runs of neighbours. But a model can differ from its neighbour and not from an
    erratic one further down, and a bar then passes the neighbour without a dot.
    """
    bars, unjoined = [], np.triu(alike, 1)
    while unjoined.any():
        members = np.argwhere(unjoined)[0].tolist()
        for model in np.roll(np.arange(len(alike)), -members[0]).tolist():
            if model not in members and alike[model, members].all():
                members.append(model)
        unjoined[np.ix_(members, members)] = False
        bars.append(sorted(members))
    return bars
