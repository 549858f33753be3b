"""What `ratings` and `Benchmark.across_tasks` return."""

from dataclasses import dataclass, field

import jax

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.results.entries import Part, Style
from jaxmetrics._src.results.tables import Table
from jaxmetrics._src.results.types import ENTRIES_SHOWN, Comparison


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Leaderboard(Comparison):
    """A `Comparison` that prints with the best model first, and with its pairs if they are few."""

    _notes: tuple[str, ...] = field(default=(), kw_only=True, metadata={"static": True})
    # What a score is of its metric, such as "mean rank". Empty if the metric's name says it.
    _quantity: str = field(default="", kw_only=True, metadata={"static": True})

    def _titled(self, parts: list[Part]) -> list[Part]:
        prefix = f"{self._quantity} in " if self._quantity else ""
        return [part._replace(metric=f"{prefix}{part.metric}") for part in parts]

    def _printed(self) -> tuple[list[Table], list[str]]:
        tables, count = [self._printed_leaderboard()], len(self.differences)
        if count <= ENTRIES_SHOWN:
            return tables + self._pair_tables(Style()), self._remarks()
        return tables, [*self._remarks(), f"Pairs not shown: {count:,}. The exports have them all."]

    def _remarks(self) -> list[str]:
        return list(self._notes)
