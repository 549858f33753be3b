"""Results on the host, one entry for each number, and their arrangement into tables.

Every result is printed, exported and plotted by the same steps. It lists its intervals as
`NamedInterval`s. `entries_of` takes those apart into an `Entry` for each number, so that a recall
of three classes gives three. `as_table` sets entries out as text, in a `Style`, and the `Table`
writes that for a terminal, HTML, Markdown or LaTeX.
"""

import dataclasses
import itertools
import math
import numbers
import statistics
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

import jax
import numpy as np

from jaxmetrics._src.core.limits import check_choice, check_count
from jaxmetrics._src.results import digits
from jaxmetrics._src.results.tables import DASH, TIMES, Table, TextColumn, one_line

Cell: TypeAlias = Literal["interval", "plus_minus", "sd", "estimate"]

FEW_UNITS = 30  # The customary end of a small sample.

_METHOD_NAMES = {"bca": "BCa", "delong": "DeLong", "student": "Student"}
MOST_METRICS_ACROSS = 4
_MOST_EXTRA_DIGITS = 2


class NoValuesError(ValueError):
    """A result holds tracers, or whatever else `jax.tree.map` put in it, in place of numbers."""


class Style(NamedTuple):
    """How a result is to be written out. `Result.to_markdown` describes all but the first field."""

    most: int | None = None  # Of the entries of one interval, of the pairs, and of the tasks.
    digits: int | None = None
    bold: bool | str = False
    rows: str | None = None
    sort: bool = False
    cell: str = "interval"
    scale: float = 1
    tasks: Sequence[Hashable] | None = None
    differences: bool = True

    def checked(self) -> Self:
        check_choice("rows", self.rows, ("tasks", "models", None))
        check_choice("cell", self.cell, get_args(Cell))
        if isinstance(self.bold, str) and self.bold != "best":
            raise ValueError(f'bold must be True, False or "best"; got {self.bold!r}.')
        for name in ("sort", "differences"):
            if not isinstance(flag := getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False; got {flag!r}.")
        if not (isinstance(self.scale, numbers.Real) and 0 < float(self.scale) < np.inf):
            raise ValueError(f"scale must be a positive number, such as 100; got {self.scale!r}.")
        if isinstance(self.tasks, str) or not isinstance(self.tasks, Iterable | None):
            raise ValueError(f"tasks must be a list of names, such as [{self.tasks!r}].")
        if self.digits is not None:
            check_count("digits", self.digits, least=0, most=20)
        return self._replace(tasks=None if self.tasks is None else list(dict.fromkeys(self.tasks)))

    @property
    def is_leaderboard(self) -> bool:
        return self.rows == "models" or self.sort

    def scaled(self, what: str) -> str:
        return what if self.scale == 1 else f"{what} {TIMES} {self.scale:g}".strip()

    def uncertainty(self, kind: str) -> str:
        """What a heading calls all that follows an estimate, whose interval is of this kind."""
        return {"interval": kind, "plus_minus": f"± {kind}", "sd": "± sd"}.get(self.cell, "")


class NamedInterval(NamedTuple):
    """An interval of any shape, with the names that it stands under."""

    interval: Any
    metric: Hashable = None
    models: tuple[Hashable, ...] = ()  # None, one, or the two of a difference.
    task: tuple[Hashable, ...] = ()  # None or one.
    higher_is_better: bool | None = None
    # Which of its numbers are to be marked so.
    bold: np.ndarray | None = None
    underlined: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Entry:
    """One number of an interval, with the other fields that belong to it as Python values."""

    source: NamedInterval
    index: tuple[int, ...]  # Its place in the interval's arrays.
    fields: dict[str, Any]  # Those of `host_fields`, at that place.

    @property
    def numbers(self) -> tuple[float, float, float]:
        return self.fields["estimate"], self.fields["low"], self.fields["high"]

    def formatted(self, spec: str) -> tuple[str, str]:
        """The estimate, and the interval."""
        estimate, low, high = (format(x + 0.0, spec) for x in self.numbers)
        return estimate, f"[{low}, {high}]"

    @property
    def who(self) -> str:
        """Its model, or such as `b vs a` for a difference."""
        return " vs ".join(map(one_line, self.source.models))

    @property
    def label(self) -> tuple[Hashable, ...]:
        """Its index, with the classes' names where the metric has them."""
        if by_axis := getattr(self.source.interval, "_axis_names", None):
            added_by_vmap = [None] * (len(self.index) - len(by_axis))
            named = [*added_by_vmap, *by_axis]
            return tuple(x[i] if x else i for x, i in zip(named, self.index, strict=False))
        names = self.fields.get("entry_names", ())
        if not names:
            return self.index
        shape = np.shape(self.source.interval.estimate)
        drawn = (0, *shape) if self.is_rank else np.shape(self.source.interval.replicates)
        # The axes that vmap has added stand before that of the replicates, and are not classes.
        mapped = next((i for i, size in enumerate(shape) if size != drawn[i]), len(shape))
        mapped = min(mapped, len(shape) - 1)
        return tuple(
            names[i] if axis >= mapped and shape[axis] == len(names) else i
            for axis, i in enumerate(self.index)
        )

    @property
    def names(self) -> dict[str, Hashable]:
        """Those of its task, its model, the one it is set against, its metric and its entry."""
        names = dict(zip(["task"], self.source.task, strict=False))
        names |= zip(["model", "versus"], self.source.models, strict=False)
        if self.source.metric is not None:
            names["metric"] = self.source.metric
        if label := self.label:
            names["entry"] = label
        return names

    @property
    def is_rank(self) -> bool:
        return "method" not in self.fields

    @property
    def is_gap(self) -> bool:
        """There was nothing to score or to resample, as against a score that is undefined."""
        is_empty = self.fields.get("n_units") == 0 and not self.fields["n_undefined"]
        return is_empty and math.isnan(self.fields["estimate"])

    @property
    def what(self) -> str:
        """Its metric and label, such as `recall[cat]`."""
        metric = "" if self.source.metric is None else one_line(self.source.metric)
        return metric + (f"[{', '.join(map(one_line, self.label))}]" if self.index else "")

    @property
    def kind(self) -> str:
        """Of its interval, such as `95% one-sided BCa`."""
        method = "rank" if self.is_rank else self.fields["method"]
        words = [f"{100 * self.fields['confidence_level']:.10g}%"]
        # These two are among the fields only where they are not the default.
        if "alternative" in self.fields:
            words.append("one-sided")
        if "simultaneous" in self.fields:
            words.append("simultaneous")
        return " ".join([*words, _METHOD_NAMES.get(method, method)])

    @property
    def units(self) -> str:
        """How many independent units there are, where a reader could take them for more."""
        count, unit = self.fields.get("n_units"), self.fields.get("unit", "rows")
        always = getattr(self.source.interval, "_shows_units", False)
        if count is None or self.is_gap or (unit == "rows" and count >= FEW_UNITS and not always):
            return ""
        estimated = getattr(self.source.interval, "_units_estimated", None)
        about = "about " if estimated is not None and np.asarray(estimated)[self.index] else ""
        return f"{about}{count:,} {unit.removesuffix('s') if count == 1 else unit}"

    @property
    def note(self) -> str:
        """Any reasons to distrust its interval."""
        if self.is_rank or self.is_gap:
            return ""
        notes = ["degenerate"] if self.fields["degenerate"] else []
        if undefined := self.fields.get("n_undefined"):
            notes.append(f"{undefined:,} of {self.fields['n_resamples']:,} undefined")
        estimate, low, high = self.numbers
        spread = self.fields["std_error"]
        if self.fields["method"] == "bca" and np.isnan(low) and np.isfinite(estimate + spread):
            notes.append("BCa undefined")
        elif max(low - estimate, estimate - high) > spread / 100 > 0:
            notes.append("estimate outside")
        return ", ".join(notes)

    @property
    def p_values(self) -> dict[str, str]:
        headers = {"p_value": "p", "p_adjusted": "p adjusted"}
        tested = [] if self.is_gap else [field for field in headers if field in self.fields]
        return {headers[field]: digits.p_value(self.fields[field]) for field in tested}


def host_fields(interval: Any) -> dict[str, Any]:
    """An interval's fields, with NumPy arrays, and the number of replicates in place of them.

    A field that has a default is left out unless it differs from it.
    """
    fields = {}
    for field in dataclasses.fields(interval):
        value = getattr(interval, field.name)
        is_default = type(value) is type(field.default) and value == field.default
        if field.name.startswith("_") or is_default:
            continue
        if field.metadata.get("static"):
            fields[field.name] = value
        elif field.name != "replicates":
            fields[field.name] = _on_host(value, like=interval.estimate)
    if hasattr(interval, "replicates"):
        # From the sizes, because under vmap the replicates do not lie along the first axis.
        fields["n_resamples"] = np.size(interval.replicates) // max(fields["estimate"].size, 1)
    return fields


def entries_of(intervals: Iterable[NamedInterval], most_of_each: int | None = None) -> list[Entry]:
    entries = []
    for named in intervals:
        fields = host_fields(named.interval)
        for index in itertools.islice(np.ndindex(fields["estimate"].shape), most_of_each):
            scalars = {
                k: x.item(index) if isinstance(x, np.ndarray) else x for k, x in fields.items()
            }
            entries.append(Entry(named, index, scalars))
    return entries


def as_line(entry: Entry) -> str:
    p_values = (f"{name} {p}" for name, p in entry.p_values.items())
    remarks = [entry.kind, entry.units, *p_values, entry.note]
    (cell,) = written([entry], Style())
    return f"{' '.join(cell).strip()} ({', '.join(filter(None, remarks))})"


def as_table(entries: Sequence[Entry], style: Style) -> Table:
    """A row for each model if these are a few scores of each, and otherwise one for each entry."""
    scores = all(len(e.source.models) == 1 for e in entries)
    groups = by_metric(entries)
    models = [[entry.who for entry in group] for group in groups]
    few = 0 < len(groups) <= MOST_METRICS_ACROSS
    if scores and few and all(names == models[0] for names in models):
        return _models_by_metrics(groups, style)
    return _listing(entries, style)


def _listing(entries: Sequence[Entry], style: Style) -> Table:
    kinds = [entry.kind for entry in entries]
    one_kind = len(set(kinds)) == 1
    paired = any(len(entry.source.models) == 2 for entry in entries)
    named = any(entry.source.metric is not None for entry in entries)
    cells = written(entries, style)
    p_values = [entry.p_values for entry in entries]
    tests = {header: [p.get(header, "") for p in p_values] for header in ("p", "p adjusted")}
    estimate_header = style.scaled("difference" if paired else "estimate")
    interval_header = style.uncertainty(f"{kinds[0]} interval" if one_kind else "interval")
    return without_blank_columns(
        TextColumn("models" if paired else "model", [entry.who for entry in entries]),
        TextColumn("metric" if named else "entry", [entry.what for entry in entries]),
        score_column(estimate_header, [estimate for estimate, _ in cells], entries),
        TextColumn(interval_header, [interval for _, interval in cells], numeric=True),
        TextColumn("method", [] if one_kind else kinds),
        *(TextColumn(header, x, numeric=True) for header, x in tests.items()),
        TextColumn("units", [entry.units for entry in entries], numeric=True),
        TextColumn("note", [entry.note for entry in entries]),
    )


def _models_by_metrics(groups: Sequence[Sequence[Entry]], style: Style) -> Table:
    def scores(group: Sequence[Entry]) -> TextColumn:
        cells = [" ".join(x).strip() for x in written(group, style)]
        return score_column(heading(group[0], style), cells, group)

    def notes(row: Sequence[Entry]) -> str:
        return "; ".join(f"{entry.what}: {entry.note}" for entry in row if entry.note)

    def units(row: Sequence[Entry]) -> str:
        if len({entry.units for entry in row}) == 1:
            return row[0].units
        return "; ".join(f"{entry.what}: {entry.units}" for entry in row if entry.units)

    rows = list(zip(*groups, strict=True))
    return without_blank_columns(
        TextColumn("model", [entry.who for entry in groups[0]]),
        *map(scores, groups),
        TextColumn("units", list(map(units, rows)), numeric=True),
        TextColumn("note", list(map(notes, rows))),
    )


def heading(entry: Entry, style: Style, units: str = "") -> str:
    """Such as `auroc [95% expanded, 5 runs]`."""
    details = ", ".join(filter(None, [style.uncertainty(entry.kind), units]))
    what = entry.what if entry.is_rank else style.scaled(entry.what)
    return f"{what} [{details}]" if details else what


def score_column(header: str, cells: Sequence[str], entries: Sequence[Entry]) -> TextColumn:
    def rows(flags: Iterable[np.ndarray | None]) -> list[int]:
        return [i for i, x in enumerate(flags) if x is not None and x[entries[i].index]]

    bold = rows(x.source.bold for x in entries)
    underlined = rows(x.source.underlined for x in entries)
    return TextColumn(header, cells, True, bold, underlined, of_scores=True)


def written(entries: Sequence[Entry], style: Style) -> list[tuple[str, str]]:
    """Each estimate, and what `style.cell` puts after it."""
    scaled = [[x * (1 if e.is_rank else style.scale) for x in e.numbers] for e in entries]
    places = _last_places(entries, scaled, style)
    cells = []
    for entry, (estimate, low, high), place in zip(entries, scaled, places, strict=True):
        shown = [estimate, *_uncertainty(entry, low, high, style)]
        if style.digits is None:
            first, *rest = digits.rounded(shown, place)
        else:
            first, *rest = (f"{x + 0.0:.{0 if entry.is_rank else style.digits}f}" for x in shown)
        after = ["", "± {}", "[{}, {}]"][len(rest)].format(*rest)
        cells.append((DASH, "") if entry.is_gap else (first, after))
    return cells


def _uncertainty(entry: Entry, low: float, high: float, style: Style) -> list[float]:
    if style.cell == "interval" or (entry.is_rank and style.cell != "estimate"):
        return [low, high]
    if style.cell == "plus_minus":
        if "alternative" in entry.fields:
            raise ValueError('A one-sided interval has no half-width. Pass cell="interval".')
        spread = high / 2 - low / 2
    elif style.cell == "sd" and not entry.is_gap:
        if (deviation := getattr(entry.source.interval, "_run_sd", None)) is None:
            raise ValueError(
                'cell="sd" is for the scores of a benchmark with run=, made by release 0.4 or '
                'later. Pass cell="plus_minus" for half of the interval.'
            )
        spread = style.scale * np.asarray(deviation)[entry.index].item()
    else:
        return []
    return [] if np.isnan(spread) else [spread]


def _last_places(
    entries: Sequence[Entry], scaled: Sequence[Sequence[float]], style: Style
) -> list[int]:
    """The power of ten of each entry's last digit.

    A metric has like digits throughout, within reason. Where space is short, all the models of a
    task have those of the typical one.
    """
    places = [
        0 if x.is_rank else digits.last_place(y) for x, y in zip(entries, scaled, strict=True)
    ]
    is_compact = style.is_leaderboard or style.cell != "interval"
    keys = [
        (x.source.metric, x.source.task, x.index) if is_compact else x.source.metric
        for x in entries
    ]
    usable: dict[Hashable, list[int]] = {}
    for entry, key, place in zip(entries, keys, places, strict=True):
        if not entry.fields.get("degenerate") and np.isfinite(entry.numbers).all():
            usable.setdefault(key, []).append(place)
    if is_compact:
        for key, place in zip(keys, places, strict=True):
            usable.setdefault(key, [place])
        typical = {key: statistics.median_low(x) for key, x in usable.items()}
        shared = []
        for key, place, (estimate, _, _) in zip(keys, places, scaled, strict=True):
            # A score far below the others keeps its first digit, if its interval supports that.
            has_digits = 0 < abs(estimate) < np.inf
            needed = max(place, digits.first_place(estimate)) if has_digits else typical[key]
            shared.append(min(typical[key], needed))
        return shared
    finest = {key: min(x) for key, x in usable.items()}
    return [
        min(place, max(finest.get(key, place), place - _MOST_EXTRA_DIGITS))
        for key, place in zip(keys, places, strict=True)
    ]


def by_metric(entries: Sequence[Entry]) -> list[list[Entry]]:
    groups: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.what, entry.index), []).append(entry)
    return list(groups.values())


def without_blank_columns(*columns: TextColumn) -> Table:
    return Table([column for column in columns if any(column.cells)])


def _on_host(value: Any, like: Any) -> np.ndarray:
    numeric = isinstance(value, jax.Array | np.ndarray | np.generic | float | int)
    if not numeric or isinstance(value, jax.core.Tracer) or np.shape(value) != np.shape(like):
        raise NoValuesError(
            f"This result holds {value!r} where its numbers should be. Inside jit or vmap, "
            "return the result, and export or plot it outside."
        )
    return np.asarray(jax.device_get(value))
