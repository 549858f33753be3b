"""A benchmark as tasks down the page, with a colour and a marker for each model."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from jaxmetrics._src.plotting import canvas
from jaxmetrics._src.results.benchmark import MEAN, Benchmark
from jaxmetrics._src.results.entries import Entry, by_metric, entries_of
from jaxmetrics._src.results.tables import one_line

_MOST_TASKS, _MOST_MODELS = 100, 35  # So many models use up all pairs of colour and marker.
_PANELS_IN_A_ROW = 3


def suite_forest(board: Benchmark, metric: str | None, ax: Axes | None) -> Axes:
    if len(board.by_task) > _MOST_TASKS or len(board.scores) > _MOST_MODELS:
        raise ValueError(
            f"result has over {_MOST_TASKS} tasks or {_MOST_MODELS} models. Draw its scores, or "
            "one task."
        )
    parts = board.by_task._parts() + (board.scores._parts() if len(board.by_task) > 1 else [])
    panels = by_metric(entries_of(x for x in parts if metric in (None, x.metric)))
    if not panels or len(panels) > (1 if ax else 4 * _PANELS_IN_A_ROW):
        names = list(dict.fromkeys(x.metric for x in parts))
        raise ValueError(
            f"metric must name one of {names} that has few enough values to draw; got {metric!r}."
        )
    if ax is not None:
        canvas.legend(ax, _draw(panels[0], len(board.scores), ax), map(one_line, board.scores))
        return ax

    rows = -(-len(panels) // _PANELS_IN_A_ROW)
    columns = -(-len(panels) // rows)
    letters = max(len(one_line(task)) for task in board.by_task)
    height = 0.7 + len(panels[0]) / len(board.scores) * max(0.3, 0.1 + 0.09 * len(board.scores))
    axes = canvas.new_panels(
        (1.4 + 0.08 * letters + 3 * columns, 0.4 + rows * height), rows, columns
    )
    for number, (entries, own) in enumerate(zip(panels, axes, strict=False)):
        handles = _draw(entries, len(board.scores), own)
        own.tick_params(labelleft=number % columns == 0)
    for unused in axes[len(panels) :]:
        unused.remove()
    across = min(len(board.scores), 2 * columns + 2)
    canvas.legend(
        axes[0].figure,
        handles,
        map(one_line, board.scores),
        loc="outside upper center",
        ncols=across,
    )
    return axes[0]


def _draw(entries: Sequence[Entry], n_models: int, ax: Axes) -> Sequence[Artist]:
    """The entries are task by task. It returns a handle for each model."""
    numbers = np.array([entry.numbers for entry in entries], float).reshape(-1, n_models, 3)
    rows, handles = np.arange(len(numbers)), []
    ax.update_datalim([(x, 0) for x in numbers[np.isfinite(numbers)]], updatey=False)
    ax.autoscale_view()
    left, right = ax.set_xlim(*sorted(ax.get_xlim()))
    for i, (estimate, low, high) in enumerate(numbers.transpose(1, 2, 0)):
        places, colour = rows + 0.8 * ((i + 0.5) / n_models - 0.5), canvas.style(i)["color"]
        ax.hlines(
            places, np.maximum(low, left), np.minimum(high, right), color=colour, linewidth=1.4
        )
        handles += ax.plot(estimate, places, canvas.marker(i), color=colour, markersize=4, zorder=3)
    for row in rows[::2]:
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)
    for row in rows[np.isnan(numbers[..., 0]).any(axis=1)]:
        ax.text(
            0.01, row, "undefined", transform=ax.get_yaxis_transform(), va="center", size="small"
        )
    tasks = [entry.part.task for entry in entries[::n_models]]
    if not tasks[-1]:
        ax.axhline(len(tasks) - 1.5, color="0.3", linewidth=0.8)
    ax.set_yticks(rows, [one_line(*task or [MEAN]) for task in tasks], **canvas.LITERAL)
    ax.set_ylim(len(tasks) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.set_xlabel(f"{entries[0].what} with {entries[0].kind} interval", **canvas.LITERAL)
    return handles
