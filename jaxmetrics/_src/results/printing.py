"""How every result prints, and is exported to pandas, Markdown and LaTeX.

A result has only to list its intervals and to give `to_dict`. `Result` makes tables of those, by
the steps in `entries`. A result that needs other tables overrides `_tables` or `_printed`.
"""

import abc
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxmetrics._src.results.entries import (
    Cell,
    NamedInterval,
    NoValuesError,
    Style,
    as_line,
    as_table,
    by_metric,
    entries_of,
    host_fields,
)
from jaxmetrics._src.results.standings import leaderboard
from jaxmetrics._src.results.tables import (
    Table,
    html_paragraph,
    import_for_tables,
    latex_note,
    latex_text,
    markdown_text,
)

if TYPE_CHECKING:
    import pandas

ENTRIES_SHOWN = 30  # A printed table has no more entries of one interval, pairs or tasks.


class Result(abc.ABC):
    """Printing and exports, which every result has."""

    @abc.abstractmethod
    def _named_intervals(self, most: int | None = None) -> list[NamedInterval]:
        """The intervals inside, in the caller's order. Of pairs of models, the first `most`."""

    @abc.abstractmethod
    def to_dict(self) -> dict[Any, Any]:
        """Nested dicts of plain Python values at full precision, without the replicates."""

    def to_pandas(self) -> "pandas.DataFrame":
        """A data frame with a row for each number, at full precision. Needs `jaxmetrics[tables]`.

        The columns `task` (None for the mean over tasks), `model`, `versus`, `metric` and `entry`
        (the index or classes within a metric that has several values) come first, where they
        apply. The fields of `to_dict` follow.
        """
        pandas = import_for_tables("pandas")
        entries = entries_of(self._named_intervals())
        names = [entry.names for entry in entries]
        columns = {
            header: [row.get(header) for row in names]
            for header in ("task", "model", "versus", "metric", "entry")
            if any(header in row for row in names)
        }
        # Beside a None, pandas would turn a model named 5 into 5.0.
        used = {
            header: pandas.Series(x, dtype=None if all(map(_is_text_or_none, x)) else object)
            for header, x in columns.items()
        }
        fields = pandas.DataFrame([entry.fields for entry in entries])
        fields = fields.drop(columns="entry_names", errors="ignore")
        return pandas.concat([pandas.DataFrame(used), fields], axis=1)

    def to_markdown(
        self,
        *,
        digits: int | None = None,
        bold: bool | Literal["best"] = False,
        rows: Literal["tasks", "models"] | None = None,
        sort: bool = False,
        cell: Cell = "interval",
        scale: float = 1,
        tasks: Sequence[Hashable] | None = None,
        differences: bool = True,
    ) -> str:
        """The tables in Markdown, with every row. Needs `jaxmetrics[tables]`.

        Args:
            digits: The decimal places. By default they follow from the intervals' widths.
            bold: In a comparison, True marks each model that no other beats significantly.
                `"best"` marks the best, and underlines those that it does not beat significantly.
                Where there is no test, as of one score against another, the best alone is marked.
            rows: With `"models"`, a benchmark has a row for each model and a column for each task.
            sort: Put the best model first, with a column of ranks if the rows are models.
            cell: What follows an estimate: its `"interval"`, half of that width (`"plus_minus"`),
                the standard deviation of a benchmark's runs (`"sd"`), or nothing (`"estimate"`).
            scale: A factor for all scores and differences, such as 100 for percentages.
            tasks: The only tasks of a benchmark to show. The mean is still over all of them.
            differences: With False, leave out the table of pairs.
        """
        style = Style(None, digits, bold, rows, sort, cell, scale, tasks, differences).checked()
        tables = [table.markdown() for table in self._tables(style)]
        return "\n\n".join([*tables, *map(markdown_text, self._remarks())])

    def to_latex(
        self,
        *,
        digits: int | None = None,
        bold: bool | Literal["best"] = False,
        rows: Literal["tasks", "models"] | None = None,
        sort: bool = False,
        cell: Cell = "interval",
        scale: float = 1,
        tasks: Sequence[Hashable] | None = None,
        differences: bool = True,
    ) -> str:
        """The tables as `booktabs` tabulars, with the options of `to_markdown`.

        With `rows="models"` or `sort=True` they are set to fit a page, with long names wrapped.
        One that is still wider than the line shrinks to it, if the document loads `graphicx`.
        """
        style = Style(None, digits, bold, rows, sort, cell, scale, tasks, differences).checked()
        table = Table.fitted_latex if style.is_leaderboard else Table.latex
        remark = latex_note if style.is_leaderboard else latex_text
        return "\n\n".join([*map(table, self._tables(style)), *map(remark, self._remarks())])

    def __repr__(self) -> str:
        try:
            tables, footer = self._printed()
        except NoValuesError:
            return self._plain_repr()
        return "\n\n".join([*map(Table.text, tables), *footer]) or self._plain_repr()

    def _repr_html_(self) -> str | None:
        try:
            tables, footer = self._printed()
        except NoValuesError:
            return None
        return "\n".join([*map(Table.html, tables), *map(html_paragraph, footer)])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Or IPython would take a dataclass or a mapping apart by itself.
        printer.text(repr(self))

    def _plain_repr(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def _printed(self) -> tuple[list[Table], list[str]]:
        """The tables that are shown unasked, and the sentences under them."""
        return self._tables(Style(ENTRIES_SHOWN)), self._footer()

    def _tables(self, style: Style) -> list[Table]:
        if style.sort:
            raise ValueError(
                "sort=True needs to know which way is better. Export the whole comparison, with "
                "differences=False for its scores alone."
            )
        return as_tables(self._named_intervals(style.most), style)

    def _hidden(self) -> dict[str, int]:
        """How many of each thing a printed table leaves out, if that is above 0."""
        sizes = (np.size(x.interval.estimate) for x in self._named_intervals(ENTRIES_SHOWN))
        return {"Rows": sum(max(size - ENTRIES_SHOWN, 0) for size in sizes)}

    def _remarks(self) -> list[str]:
        """Sentences that go under its tables."""
        return []

    def _footer(self) -> list[str]:
        return self._remarks() + [
            f"{what} not shown: {n:,}. The exports have them all."
            for what, n in self._hidden().items()
            if n > 0
        ]


class Estimate(Result):
    """A dataclass of an estimate and its interval. A single number prints on one line."""

    def _named_intervals(self, most: int | None = None) -> list[NamedInterval]:
        return [NamedInterval(self)]

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain Python values, with `n_resamples` in place of the replicates."""
        fields = host_fields(self).items()
        plain = {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in fields}
        return {name: list(x) if isinstance(x, tuple) else x for name, x in plain.items()}

    def __repr__(self) -> str:
        try:
            first = entries_of(self._named_intervals(), 1)
        except NoValuesError:
            return self._plain_repr()
        return as_line(first[0]) if first and not first[0].index else super().__repr__()

    def __format__(self, spec: str) -> str:
        """`f"{interval:.2f}"` gives the estimate and both ends, as in `0.84 [0.80, 0.88]`."""
        if not spec:
            return str(self)
        entries = entries_of(self._named_intervals())
        return ", ".join(" ".join(entry.formatted(spec)) for entry in entries)


def as_tables(intervals: Iterable[NamedInterval], style: Style) -> list[Table]:
    """Of a result that has no tasks."""
    if style.tasks is not None or style.rows == "tasks":
        raise ValueError("This result has no tasks. Leave tasks= and rows= out.")
    entries = entries_of(intervals, style.most)
    if entries and style.is_leaderboard and all(len(x.source.models) == 1 for x in entries):
        return [leaderboard(by_metric(entries), style)]
    return [as_table(entries, style)] if entries else []


def _is_text_or_none(name: object) -> bool:
    return isinstance(name, str | None)
