"""Results on the host, one entry for each number, and their arrangement into tables."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmetrics._src.core.limits import check_count
from jaxmetrics._src.results import digits
from jaxmetrics._src.results.tables import Table, TextColumn, one_line

FEW_UNITS = 30  # The customary end of a small sample.

_METHOD_NAMES = {"bca": "BCa", "delong": "DeLong", "student": "Student"}
_MOST_METRICS_ACROSS = 4
_MOST_EXTRA_DIGITS = 2


class NoValuesError(ValueError):
    """A result holds tracers, or whatever else `jax.tree.map` put in it, in place of numbers."""


class Style(NamedTuple):
    """How a result is to be written out."""

    most: int | None = None  # Of the entries of one interval, of the pairs, and of the tasks.
    digits: int | None = None
    bold: bool = False

    @classmethod
    def checked(cls, digits: int | None, bold: bool) -> Self:
        places = None if digits is None else check_count("digits", digits, least=0, most=20)
        return cls(None, places, bool(bold))


class Part(NamedTuple):
    """An interval of any shape, with the names that it stands under."""

    interval: Any
    metric: Hashable = None
    models: tuple[Hashable, ...] = ()  # None, one, or the two of a difference.
    task: tuple[Hashable, ...] = ()  # None or one.
    best: np.ndarray | None = None  # Which of its numbers are to be bold.


@dataclasses.dataclass(frozen=True)
class Entry:
    """One number of a part, with the other fields that belong to it as Python values."""

    part: Part
    index: tuple[int, ...]
    fields: dict[str, Any]

    @property
    def numbers(self) -> tuple[float, float, float]:
        return self.fields["estimate"], self.fields["low"], self.fields["high"]

    def formatted(self, spec: str) -> tuple[str, str]:
        """The estimate, and the interval."""
        estimate, low, high = (format(x + 0.0, spec) for x in self.numbers)
        return estimate, f"[{low}, {high}]"

    @property
    def who(self) -> str:
        return " vs ".join(map(one_line, self.part.models))

    @property
    def label(self) -> tuple[Hashable, ...]:
        """Its index, with the classes' names where the metric has them."""
        if by_axis := getattr(self.part.interval, "_axis_names", None):
            added_by_vmap = [None] * (len(self.index) - len(by_axis))
            named = [*added_by_vmap, *by_axis]
            return tuple(own[i] if own else i for own, i in zip(named, self.index, strict=False))
        names = self.fields.get("entry_names", ())
        if not names:
            return self.index
        shape = np.shape(self.part.interval.estimate)
        drawn = (0, *shape) if self.is_rank else np.shape(self.part.interval.replicates)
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
        own = {"metric": self.part.metric, "entry": self.label or None}
        models = dict(zip(("model", "versus"), self.part.models, strict=False))
        return (
            dict(zip(["task"], self.part.task, strict=False))
            | models
            | {header: name for header, name in own.items() if name is not None}
        )

    @property
    def is_rank(self) -> bool:
        return "method" not in self.fields

    @property
    def what(self) -> str:
        metric = "" if self.part.metric is None else one_line(self.part.metric)
        return metric + (f"[{', '.join(map(one_line, self.label))}]" if self.index else "")

    @property
    def kind(self) -> str:
        method = "rank" if self.is_rank else self.fields["method"]
        words = [
            f"{100 * self.fields['confidence_level']:.10g}%",
            "one-sided" * ("alternative" in self.fields),
            "simultaneous" * ("simultaneous" in self.fields),
            _METHOD_NAMES.get(method, method),
        ]
        return " ".join(filter(None, words))

    @property
    def units(self) -> str:
        """How many independent units there are, where a reader could take them for more."""
        count, unit = self.fields.get("n_units"), self.fields.get("unit", "rows")
        always = getattr(self.part.interval, "_shows_units", False)
        if count is None or (unit == "rows" and count >= FEW_UNITS and not always):
            return ""
        estimated = getattr(self.part.interval, "_units_estimated", None)
        about = "about " if estimated is not None and np.asarray(estimated)[self.index] else ""
        return f"{about}{count:,} {unit.removesuffix('s') if count == 1 else unit}"

    @property
    def note(self) -> str:
        if self.is_rank:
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
        return {h: digits.p_value(self.fields[f]) for f, h in headers.items() if f in self.fields}


def host_fields(interval: Any) -> dict[str, Any]:
    """An interval's fields, with NumPy arrays, and the number of replicates in place of them.

    A field that has a default is left out unless it differs from it.
    """
    fields = {}
    for field in dataclasses.fields(interval):
        value = getattr(interval, field.name)
        if field.name.startswith("_") or (
            type(value) is type(field.default) and value == field.default
        ):
            continue
        if field.metadata.get("static"):
            fields[field.name] = value
        elif field.name != "replicates":
            fields[field.name] = _on_host(value, like=interval.estimate)
    if hasattr(interval, "replicates"):
        # From the sizes, because under vmap the replicates do not lie along the first axis.
        fields["n_resamples"] = np.size(interval.replicates) // max(fields["estimate"].size, 1)
    return fields


def entries_of(parts: Iterable[Part], most_of_each: int | None = None) -> list[Entry]:
    entries = []
    for part in parts:
        fields = host_fields(part.interval)
        for index in itertools.islice(np.ndindex(fields["estimate"].shape), most_of_each):
            own = {k: x.item(index) if isinstance(x, np.ndarray) else x for k, x in fields.items()}
            entries.append(Entry(part, index, own))
    return entries


def as_line(entry: Entry) -> str:
    p_values = (f"{name} {p}" for name, p in entry.p_values.items())
    remarks = [entry.kind, entry.units, *p_values, entry.note]
    return f"{' '.join(written([entry])[0])} ({', '.join(filter(None, remarks))})"


def as_table(entries: Sequence[Entry], places: int | None = None) -> Table:
    """A leaderboard if these are a few scores of each model, and otherwise a row for each."""
    scores = all(len(e.part.models) == 1 for e in entries)
    groups = by_metric(entries)
    models = [[entry.who for entry in group] for group in groups]
    few = 0 < len(groups) <= _MOST_METRICS_ACROSS
    if scores and few and all(names == models[0] for names in models):
        return _leaderboard(groups, places)
    return _listing(entries, places)


def _listing(entries: Sequence[Entry], places: int | None) -> Table:
    kinds = [entry.kind for entry in entries]
    one_kind = len(set(kinds)) == 1
    paired = any(len(entry.part.models) == 2 for entry in entries)
    named = any(entry.part.metric is not None for entry in entries)
    numbers = written(entries, places)
    p_values = [entry.p_values for entry in entries]
    return without_blank_columns(
        TextColumn("models" if paired else "model", [entry.who for entry in entries]),
        TextColumn("metric" if named else "entry", [entry.what for entry in entries]),
        TextColumn(
            "difference" if paired else "estimate",
            [x for x, _ in numbers],
            True,
            best_rows(entries),
        ),
        TextColumn(
            f"{kinds[0]} interval" if one_kind else "interval", [x for _, x in numbers], True
        ),
        TextColumn("method", [] if one_kind else kinds),
        *(TextColumn(h, [p.get(h, "") for p in p_values], True) for h in ("p", "p adjusted")),
        TextColumn("units", [entry.units for entry in entries], True),
        TextColumn("note", [entry.note for entry in entries]),
    )


def _leaderboard(groups: Sequence[Sequence[Entry]], places: int | None) -> Table:
    rows = list(zip(*groups, strict=True))
    notes = [
        "; ".join(f"{entry.what}: {entry.note}" for entry in row if entry.note) for row in rows
    ]
    units = [
        row[0].units
        if len({entry.units for entry in row}) == 1
        else "; ".join(f"{entry.what}: {entry.units}" for entry in row if entry.units)
        for row in rows
    ]
    return without_blank_columns(
        TextColumn("model", [entry.who for entry in groups[0]]),
        *(
            TextColumn(
                f"{group[0].what} [{group[0].kind}]",
                list(map(" ".join, written(group, places))),
                True,
                best_rows(group),
            )
            for group in groups
        ),
        TextColumn("units", units, True),
        TextColumn("note", notes),
    )


def best_rows(entries: Sequence[Entry]) -> list[int]:
    return [i for i, x in enumerate(entries) if x.part.best is not None and x.part.best[x.index]]


def written(entries: Sequence[Entry], decimals: int | None = None) -> list[tuple[str, str]]:
    """Each estimate and interval. By default a metric has like digits throughout, within reason."""
    if decimals is not None:
        return [entry.formatted(".0f" if entry.is_rank else f".{decimals}f") for entry in entries]
    places = [0 if entry.is_rank else digits.last_place(entry.numbers) for entry in entries]
    finest: dict[Hashable, int] = {}
    for entry, place in zip(entries, places, strict=True):
        if not entry.fields.get("degenerate") and np.isfinite(entry.numbers).all():
            finest[entry.part.metric] = min(place, finest.get(entry.part.metric, place))
    found = []
    for entry, place in zip(entries, places, strict=True):
        shared = max(finest.get(entry.part.metric, place), place - _MOST_EXTRA_DIGITS)
        estimate, low, high = digits.rounded(entry.numbers, min(place, shared))
        found.append((estimate, f"[{low}, {high}]"))
    return found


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
