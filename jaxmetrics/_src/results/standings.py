"""Tables that set models side by side: their order, their marks, and where each score goes.

A *line* is the entries of all the models for one metric on one task. It is a row where the tasks go
down the page, and a column of a leaderboard.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jaxmetrics._src.results.distributions import agree
from jaxmetrics._src.results.entries import (
    Entry,
    NamedInterval,
    Style,
    by_metric,
    heading,
    score_column,
    without_blank_columns,
    written,
)
from jaxmetrics._src.results.tables import DASH, Table, TextColumn, listed, one_line

MEAN = "mean"  # What tables and plots call the mean over the tasks.

Line: TypeAlias = Sequence[Entry]
# From two models to the first's `Difference` from the second, for each metric.
Gains: TypeAlias = Callable[[Hashable, Hashable], Mapping[Hashable, Any]]


def levels(merits: Float[np.ndarray, "models *k"]) -> Int[np.ndarray, "models *k"]:
    """For each model, how many distinct scores are greater than its own. NaN is the least.

    Scores that differ only by their rounding are one, as they are in a `Difference`.
    """
    order = np.argsort(-merits, axis=0, kind="stable")
    ordered = np.take_along_axis(merits, order, 0)
    with np.errstate(invalid="ignore"):
        tied = agree(ordered[1:], ordered[:-1]) | np.isnan(ordered[:-1])
    steps = np.concatenate([np.zeros((1, *merits.shape[1:]), int), np.cumsum(~tied, axis=0)])
    return np.take_along_axis(steps, np.argsort(order, axis=0), 0)


def ordered_by(score: Any) -> Any:
    """The numbers of an `Interval` that place its model among the others."""
    standing = getattr(score, "_standing", None)
    return score.estimate if standing is None else standing


# Bold and underlined.


def marked(
    intervals: Sequence[NamedInterval], gains: Gains, only_best: bool
) -> list[NamedInterval]:
    """The scores of a comparison, with the marks of `bold=True`, or of `bold="best"`."""
    rivals: dict[Hashable, list[NamedInterval]] = {}
    for named in intervals:
        if named.higher_is_better is not None:
            rivals.setdefault(named.metric, []).append(named)
    changed = {
        (named.metric, named.models): named
        for of_metric in rivals.values()
        for named in _marked_metric(of_metric, gains, only_best)
    }
    return [changed.get((named.metric, named.models), named) for named in intervals]


def _marked_metric(
    intervals: Sequence[NamedInterval], gains: Gains, only_best: bool
) -> list[NamedInterval]:
    sign = 1 if intervals[0].higher_is_better else -1
    merits = sign * np.stack([np.asarray(ordered_by(named.interval)) for named in intervals])
    level, defined = levels(merits), ~np.isnan(merits)

    def is_beaten(model: int, rival: int) -> Any:
        """Significantly. Without a test nothing says that the worse score might be as good."""
        is_worse = level[rival] < level[model]
        if not is_worse.any():
            return is_worse
        gain = gains(*intervals[model].models, *intervals[rival].models)[intervals[model].metric]
        # A pair with gaps is tested on less than its scores, and may go the other way there.
        p, behind = np.asarray(gain.p_adjusted), sign * np.asarray(gain.estimate) < 0
        return is_worse & (np.isnan(p) | (behind & (p < 1 - gain.confidence_level)))

    best = (level == 0) & defined
    if only_best:
        rivals = np.flatnonzero(best.reshape(len(intervals), -1).any(axis=1))
    else:  # The strongest come first, since one of them usually settles it.
        rivals = np.argsort(level.reshape(len(intervals), -1).sum(axis=1), kind="stable")
    changed = []
    for model, named in enumerate(intervals):
        unbeaten = defined[model]
        for rival in rivals.tolist():
            may_beat = best[rival] if only_best else True  # Entry by entry.
            if (unbeaten & may_beat).any():
                unbeaten = unbeaten & ~(is_beaten(model, rival) & may_beat)
        if only_best:
            changed.append(named._replace(bold=best[model], underlined=unbeaten & ~best[model]))
        else:
            changed.append(named._replace(bold=unbeaten))
    return changed


# Tasks down the page.


def task_tables(
    by_task: Sequence[Entry], means: Sequence[Entry], style: Style, n_tasks: int = 0
) -> list[Table]:
    """A table for each metric. The means are over `n_tasks`, and are left out beside a lone one."""
    tables = []
    for entries in by_metric([*by_task, *means]):
        lines = [list(x) for _, x in itertools.groupby(entries, lambda entry: entry.source.task)]
        mean = None if lines[-1][0].source.task else lines[-1]
        if n_tasks == 1 and len(lines) > 1:
            lines.pop()
        places = _places(mean) if mean and style.sort else None
        if style.rows == "models":
            headers = [_task_name(line) for line in lines]
            table = _leaderboard(headers, lines, places, style, entries[0].what)
        else:
            table = _tasks_by_models(lines, places, style)
        if mean and style.tasks is not None and n_tasks > max(len(style.tasks), 1):
            table = table._replace(notes=[*table.notes, f"The mean is over all {n_tasks:,} tasks."])
        tables.append(table)
    return tables


def _tasks_by_models(lines: Sequence[Line], places: Sequence[float] | None, style: Style) -> Table:
    width, entries = len(lines[0]), [entry for line in lines for entry in line]
    cells = _cells(entries, style)
    units = [" or ".join(dict.fromkeys(filter(None, (x.units for x in line)))) for line in lines]
    shared_units = units[0] if len(set(units)) == 1 else ""
    table = without_blank_columns(
        TextColumn(heading(entries[0], style, shared_units), list(map(_task_name, lines))),
        *(
            score_column(lines[0][i].who, cells[i::width], entries[i::width])
            for i in _order(places, width)
        ),
        TextColumn("units", [] if shared_units else units, numeric=True),
        TextColumn("note", list(map(_line_note, lines))),
    )
    return table._replace(ends_in_total=not lines[-1][0].source.task)


def _task_name(line: Line) -> str:
    return task_label(line[0].source.task)


def task_label(task: Sequence[Hashable] | None) -> str:
    """Of a `NamedInterval.task`, which is empty for the mean."""
    if not task:
        return MEAN
    name = one_line(task[0])
    return f"task {name}" if name == MEAN else name


def _line_note(line: Line) -> str:
    if len({entry.note for entry in line}) == 1:
        return line[0].note
    return "; ".join(f"{entry.who}: {entry.note}" for entry in line if entry.note)


def _cells(entries: Sequence[Entry], style: Style) -> list[str]:
    return [" ".join(x).removesuffix("[nan, nan]").strip() for x in written(entries, style)]


# Models down the page.


def leaderboard(lines: Sequence[Line], style: Style) -> Table:
    """A column for each metric. The first that has a direction sorts the models."""
    directed = [line for line in lines if line[0].source.higher_is_better is not None]
    places = _places(directed[0]) if style.sort and directed else None
    return _leaderboard([line[0].what for line in lines], lines, places, style, "")


def _places(line: Line) -> list[float] | None:
    """One more than the models that are better, or NaN with no score. None with no direction."""
    if line[0].source.higher_is_better is None:
        return None
    scores = np.array([np.asarray(ordered_by(x.source.interval))[x.index] for x in line])
    level = levels(scores if line[0].source.higher_is_better else -scores)
    return np.where(np.isnan(scores), np.nan, 1 + np.searchsorted(np.sort(level), level)).tolist()


def _order(places: Sequence[float] | None, count: int) -> Sequence[int]:
    return range(count) if places is None else np.argsort(places, kind="stable").tolist()


def _leaderboard(
    headers: Sequence[str],
    lines: Sequence[Line],
    places: Sequence[float] | None,
    style: Style,
    metric: str,
) -> Table:
    """All that is the same for every model goes under the table, which keeps it narrow."""
    order = _order(places, len(lines[0]))
    lines = [[line[i] for i in order] for line in lines]
    sorted_places = [places[i] for i in order] if places else []
    ranks = [DASH if np.isnan(x) else f"{x:.0f}" for x in sorted_places]
    units = [{entry.units for entry in row} for row in zip(*lines, strict=True)]
    units_are_by_model = all(len(x) == 1 for x in units) and any(x != units[0] for x in units)
    table = without_blank_columns(
        TextColumn("rank", ranks, numeric=True),
        TextColumn("model", [entry.who for entry in lines[0]]),
        *(
            score_column(header, _cells(line, style), line)
            for header, line in zip(headers, lines, strict=True)
        ),
        TextColumn("units", [min(x) for x in units] if units_are_by_model else [], numeric=True),
    )
    entries = [entry for line in lines for entry in line]
    legend = _legend(metric, entries, style, "" if units_are_by_model else _units(entries))
    flagged = [
        f"{entry.who}, {header} ({entry.note})" if len(lines) > 1 else f"{entry.who} ({entry.note})"
        for header, line in zip(headers, lines, strict=True)
        for entry in line
        if entry.note and style.cell in ("interval", "plus_minus")
    ]
    flags = f"Flagged intervals: {listed(flagged, separator='; ')}." if flagged else ""
    return table._replace(notes=[" ".join(filter(None, [legend, flags]))])


def _legend(metric: str, entries: Sequence[Entry], style: Style, units: str) -> str:
    """Such as `auroc, with 95% expanded intervals (5 runs).`, and what the marks mean."""
    kinds = " or ".join(dict.fromkeys(entry.kind for entry in entries))
    uncertainty = {
        "interval": f", with {kinds} intervals",
        "plus_minus": f" ± half the width of the {kinds} interval",
        "sd": " ± the standard deviation of the runs",
        "estimate": "",
    }[style.cell]
    if style.bold == "best":
        marks = " Bold: the best. Underlined: not significantly worse."
    else:
        marks = " Bold: no other is significantly better." if style.bold else ""
    subject = "Ranks" if entries[0].is_rank else style.scaled(metric or "Scores")
    return f"{subject}{uncertainty}{f' ({units})' if units else ''}.{marks}"


def _units(entries: Sequence[Entry]) -> str:
    """Such as `3 to 5 runs or 6 tasks`."""
    by_unit: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.units:
            by_unit.setdefault(entry.fields.get("unit", "rows"), []).append(entry)
    spans = []
    for counted in by_unit.values():
        counts = [entry.fields["n_units"] for entry in counted]
        least = f"{min(counts):,} to " if min(counts) < max(counts) else ""
        spans.append(least + counted[int(np.argmax(counts))].units)
    return " or ".join(spans)
