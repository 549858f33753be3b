"""Plots of results. Needs `jaxmetrics[plot]`.

Each function draws on `ax`, or on a new figure, and returns the `Axes`.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxmetrics._src.results import digits
from jaxmetrics._src.results.benchmark import Benchmark
from jaxmetrics._src.results.entries import Entry, NamedInterval, entries_of, host_fields
from jaxmetrics._src.results.printing import Result
from jaxmetrics._src.results.tables import one_line
from jaxmetrics._src.results.types import Comparison, Interval, Intervals, Scores

try:
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

    from jaxmetrics._src.plotting import canvas
    from jaxmetrics._src.plotting.classifiers import calibration, precision_recall, roc
    from jaxmetrics._src.plotting.suites import ranks, suite_forest
except ImportError as error:
    raise ImportError("jaxmetrics.plot needs matplotlib. Install jaxmetrics[plot].") from error

__all__ = ["calibration", "curves", "forest", "precision_recall", "ranks", "replicates", "roc"]

_MOST_ROWS = 200
_MOST_BINS = 60
_PANELS_IN_A_ROW = 3


def forest(
    result: Result | Mapping[str, Any], metric: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw each estimate as a dot on the line of its interval, from the top down.

    Differences get a line at zero, and their adjusted p-values in the margin. An infinite end
    runs to the edge. The margin also marks what a printed table marks, and what cannot be drawn.

    Args:
        result: What `bootstrap` or `delong` returns, the `scores` or `differences` of a
            comparison, or a dict of names to intervals. A whole comparison shows its scores, and
            a benchmark its tasks down the page, with a colour and a marker for each model.
        metric: The one metric to show. By default each gets a panel, and the first is returned.
        ax: Where to draw. All the metrics then share it.

    >>> from jaxmetrics import plot
    >>> ax = plot.forest({"model": jm.delong([0, 0, 1, 1], [1, 3, 2, 4])})
    >>> ax.get_xlabel()
    'estimate with 95% DeLong interval'
    """
    if isinstance(result, Benchmark) and result.by_task:
        return suite_forest(result, metric, ax)
    entries = entries_of(_named_intervals(result, metric), _MOST_ROWS + 1)
    if len(entries) > _MOST_ROWS:
        raise ValueError(f"result has over {_MOST_ROWS} intervals. Choose a metric, or fewer.")
    if ax is not None:
        return _forest(entries, ax)
    by_metric: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        by_metric.setdefault(entry.source.metric, []).append(entry)
    # The names in a plain dict of intervals may be of models, which belong on one axis.
    of_metrics = isinstance(result, Result) or all(entry.who for entry in entries)
    return _forest_panels(list(by_metric.values()) if of_metrics else [entries])


def _forest_panels(groups: Sequence[Sequence[Entry]]) -> Axes:
    """A panel for each group: side by side if they have the same labels, and otherwise stacked."""
    labels = [_labels(group)[0] for group in groups]
    alike = all(x == labels[0] for x in labels)
    rows = -(-len(groups) // _PANELS_IN_A_ROW) if alike else len(groups)
    columns = -(-len(groups) // rows)
    letters = max(len(x) for of_panel in labels for x in of_panel)
    letters += columns * max(len(_remark(entry)) for group in groups for entry in group)
    width = (4.8 if columns == 1 else 3.2 * columns) + 0.07 * letters
    heights = [max(map(len, groups))] * rows if alike else list(map(len, groups))
    panels = canvas.new_panels((width, rows + 0.32 * sum(heights)), rows, columns)
    panels[0].get_gridspec().set_height_ratios(heights)  # type: ignore[union-attr]
    for number, (group, panel) in enumerate(zip(groups, panels, strict=False)):
        _forest(group, panel).tick_params(labelleft=number % columns == 0)
        if columns > 1:
            panel.set_xlabel(panel.get_xlabel().replace(" with ", "\nwith "), **canvas.LITERAL)
    for unused in panels[len(groups) :]:
        unused.remove()
    return panels[0]


def _forest(entries: Sequence[Entry], ax: Axes) -> Axes:
    labels, subject = _labels(entries)
    remarks = [_remark(entry) for entry in entries]
    numbers = np.array([entry.numbers for entry in entries], float)
    rows = np.arange(len(entries))
    (dots,) = ax.plot(numbers[:, 0], rows, "o", zorder=3)
    if any("p_adjusted" in entry.fields for entry in entries):
        ax.axvline(0, **canvas.REFERENCE)
    ax.update_datalim([(x, 0) for x in numbers[np.isfinite(numbers)]], updatey=False)
    ax.autoscale_view()
    left, right = sorted(ax.get_xlim())
    ends = np.nan_to_num(numbers[:, 1:], nan=np.nan, neginf=left, posinf=right)
    ax.hlines(rows, ends[:, 0], ends[:, 1], color=dots.get_color(), linewidth=2)
    if np.isinf(numbers).any():
        ax.set_xlim(left, right)

    ax.set_yticks(rows, labels, **canvas.LITERAL)
    ax.set_ylim(len(entries) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    adjusted = any(
        "simultaneous" not in x.fields
        and x.fields.get("p_adjusted", 0) > x.fields.get("p_value", 0)
        for x in entries
    )
    caveat = "\n(p-values are adjusted, intervals are not)" if adjusted else ""
    ax.set_xlabel(f"{subject} with {_kinds(entries)} interval{caveat}", **canvas.LITERAL)
    ax.grid(axis="x", color="0.9")
    ax.set_axisbelow(True)
    in_margin = {"transform": ax.get_yaxis_transform(), **canvas.LITERAL}
    for row, remark in enumerate(remarks):
        if remark:
            ax.text(1.02, row, remark, va="center", size="small", **in_margin)
    return ax


def replicates(
    result: Result | Mapping[str, Any], metric: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a histogram of the replicates, with lines at the estimate and the interval's ends.

    Several intervals are overlaid. Replicates that are NaN or infinite are counted in the legend.

    Args:
        result: As for `forest`. Each interval must be of one number.
        metric: The one metric to show.
        ax: Where to draw.

    >>> from jaxmetrics import plot
    >>> plot.replicates(jm.bootstrap(0, jm.mean, [1.0, 2.0, 4.0, 8.0])).get_ylabel()
    'replicates'
    """
    entries = entries_of(_named_intervals(result, metric), 1)
    if not all(isinstance(entry.source.interval, Interval) for entry in entries):
        raise ValueError("result has no replicates. Pass what bootstrap or compare returns.")
    if any(entry.index for entry in entries):
        raise ValueError(
            "result has an interval of several numbers. Take one, for example class 0 with "
            "jax.tree.map(lambda x: x[..., 0], interval)."
        )
    ax = canvas.axes(ax, figsize=(6.4, 3.6))
    labels, subject = _labels(entries)
    handles, legend = [], []
    for entry, label in zip(entries, labels, strict=True):
        values = np.asarray(entry.source.interval.replicates, float)
        finite = values[np.isfinite(values)]
        (outline,) = ax.plot([], [], linewidth=6, alpha=0.4)
        color = outline.get_color()
        ax.stairs(*np.histogram(finite, _bin_edges(finite)), fill=True, color=color, alpha=0.4)
        for x, style in zip(entry.numbers, ("-", "--", "--"), strict=True):
            if np.isfinite(x):
                ax.axvline(x, color=color, linestyle=style, linewidth=1.2)
        infinite = np.isinf(values).sum()
        notes = ", ".join(filter(None, [entry.note, f"{infinite:,} infinite" if infinite else ""]))
        handles.append(outline)
        legend.append(f"{label} ({notes})" if label and notes else label or notes)
    if any(legend):
        canvas.legend(ax, handles, legend)
    ax.set_xlabel(f"{subject} (dashed: {_kinds(entries)} interval)", **canvas.LITERAL)
    ax.set_ylabel("replicates")
    return ax


def curves(
    intervals: Mapping[str, Interval], *, x: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each curve inside the band of its intervals, which hold point by point.

    Args:
        intervals: For each name, an `Interval` of shape `(rounds,)`.
        x: The position of each round. By default 0, 1, 2 and so on.
        ax: Where to draw.

    >>> from jaxmetrics import plot
    >>> runs = [[0.1, 0.4, 0.6], [0.2, 0.3, 0.8], [0.1, 0.5, 0.7]]  # Seeds by rounds.
    >>> ax = plot.curves({"greedy": jm.bootstrap(0, jm.mean, runs)}, x=[10, 20, 30])
    >>> ax.lines[0].get_xdata().tolist()
    [10, 20, 30]
    """
    named = isinstance(intervals, Mapping) and len(intervals) > 0
    if not (named and all(isinstance(curve, Interval) for curve in intervals.values())):
        raise ValueError("intervals must be a dict of at least one name, each with an Interval.")
    bands = {name: host_fields(curve) for name, curve in intervals.items()}
    for name, band in bands.items():
        shape = band["estimate"].shape
        if len(shape) != 1:
            raise ValueError(f"The Interval of {name!r} has shape {shape}, but must be (rounds,).")
        if x is not None and np.shape(x) != shape:
            raise ValueError(
                f"x has shape {np.shape(x)}, but {name!r} has {shape[0]} rounds. "
                "Pass one position for each round."
            )
    ax = canvas.axes(ax, figsize=(6.4, 4))
    lines = []
    for number, band in enumerate(bands.values()):
        rounds = np.arange(len(band["estimate"])) if x is None else np.asarray(x)
        (line,) = ax.plot(
            rounds,
            band["estimate"],
            marker="o" if len(rounds) == 1 else "",
            linestyle=canvas.style(number)["linestyle"],
        )
        color = line.get_color()
        ax.fill_between(rounds, band["low"], band["high"], color=color, alpha=0.2, linewidth=0)
        lines.append(line)
    if x is None:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        ax.set_xlabel("round")
    canvas.legend(ax, lines, map(one_line, bands))
    return ax


def _named_intervals(result: Result | Mapping[str, Any], metric: str | None) -> list[NamedInterval]:
    if hasattr(result, "_asdict"):
        result = result._asdict()
    titled = result._titled if isinstance(result, Comparison) else list
    if isinstance(result, Comparison):
        result = result.scores
    elif isinstance(result, Mapping) and not isinstance(result, Result):
        by_model = all(isinstance(value, Mapping) for value in result.values())
        result = Scores(result) if by_model else Intervals(result)
    intervals = result._named_intervals() if isinstance(result, Result) else []
    if not intervals:
        raise ValueError(
            f"result holds no interval: it is {result!r}. "
            "Pass what bootstrap, compare or delong returns, or a dict of such results."
        )
    chosen = [named for named in intervals if metric in (None, named.metric)]
    if not chosen:
        names = list(dict.fromkeys(named.metric for named in intervals if named.metric is not None))
        raise ValueError(f"metric is {metric!r}, but result has {names}. Pass one, or none.")
    return titled(chosen)


def _labels(entries: Sequence[Entry]) -> tuple[list[str], str]:
    """A label for each entry, and what the axis measures."""
    paired = all("p_adjusted" in entry.fields for entry in entries)
    if all(entry.who for entry in entries) and len({entry.what for entry in entries}) == 1:
        metric = entries[0].what
        return [entry.who for entry in entries], f"difference in {metric}" if paired else metric
    labels = [": ".join(filter(None, [entry.who, entry.what])) for entry in entries]
    return labels, "difference" if paired else "estimate"


def _kinds(entries: Sequence[Entry]) -> str:
    return " or ".join(dict.fromkeys(entry.kind for entry in entries))


def _remark(entry: Entry) -> str:
    remarks = [f"{name} {p}" for name, p in entry.p_values.items()][-1:]  # The adjusted, if any.
    if not np.isfinite(entry.numbers).all():
        remarks.append(digits.interval(entry.numbers))
    return ", ".join(filter(None, [*remarks, entry.note]))


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Even bins. A metric that moves in steps gets whole steps, or its bars would form a comb."""
    distinct = np.unique(values) if len(values) else np.zeros(1)
    span = distinct[-1] - distinct[0]
    if span == 0:
        return distinct[0] + np.linspace(-0.1, 0.1, _MOST_BINS) * (abs(distinct[0]) or 1)
    gaps = np.diff(distinct)
    # Smaller gaps are rounding, or belong to a metric that takes any value.
    steps = gaps[gaps >= min(span / 1000, gaps.max())]
    step = np.quantile(steps, 0.25, method="lower")
    if len(steps) < 0.25 * len(gaps):
        return np.linspace(distinct[0], distinct[-1], _MOST_BINS + 1)
    width = step * np.ceil(span / step / _MOST_BINS)
    return distinct[0] - step / 2 + width * np.arange((span + step / 2) // width + 2)
