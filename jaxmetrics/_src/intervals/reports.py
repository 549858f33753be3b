"""From tables of intervals to the results that callers get, by model and by metric."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Float, Int, PyTree

from jaxmetrics._src.core.limits import check_cells
from jaxmetrics._src.core.numerics import TreeShape, namespace
from jaxmetrics._src.core.programs import is_traced, on_host, to_device
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.recipes import Traits
from jaxmetrics._src.intervals.evidence import Evidence
from jaxmetrics._src.intervals.rule import IntervalRule
from jaxmetrics._src.intervals.tables import EntryTable, adjusted, difference, pair_moments
from jaxmetrics._src.results.types import (
    Comparison,
    Difference,
    Differences,
    Interval,
    Intervals,
    PendingPairs,
    Scores,
)

_LEAST_RESAMPLES = 50  # Pairs too many even for so few are refused before they are listed.


class Request(NamedTuple):
    """What is asked of each metric's replicates."""

    rules: tuple[IntervalRule, ...]
    slice_axes: tuple[int, ...]  # How many of each metric's first axes are slices.
    n_resamples: int
    rows_are_slices: bool = False  # The one model's slices are compared, and not models.
    narrows: bool = False  # The call was made in float64 for the sake of some metric.


@dataclass(frozen=True)
class ValueLayout:
    """How a row of a table becomes the container that the metric returns."""

    slice_shape: tuple[int, ...]
    shape: TreeShape  # Of one slice's value.
    slice_names: tuple[tuple[Hashable, ...], ...]
    entry_names: tuple[Hashable, ...] | None

    @classmethod
    def of(cls, values: PyTree, slice_axes: int, traits: Traits) -> Self:
        """`values` have a first axis of models."""
        slice_shape = jax.tree.leaves(values)[0].shape[1 : 1 + slice_axes]
        return cls(
            slice_shape,
            TreeShape.of(values, 1 + slice_axes),
            traits.slice_names,
            traits.entry_names,
        )

    @property
    def size(self) -> int:
        return math.prod(self.slice_shape) * self.shape.size

    def of_one_slice(self) -> Self:
        return replace(self, slice_shape=self.slice_shape[1:], slice_names=self.slice_names[1:])

    def shaped(self, row: Interval) -> PyTree[Interval]:
        """From an interval whose arrays all end in the axis of outputs."""
        arrays, structure = jax.tree.flatten(row)
        parts = (self.shape.split(x.reshape(*x.shape[:-1], *self.slice_shape, -1)) for x in arrays)
        intervals = [
            self._named(jax.tree.unflatten(structure, own)) for own in zip(*parts, strict=True)
        ]
        return jax.tree.unflatten(self.shape.structure, intervals)

    def _named(self, interval: Interval) -> Interval:
        inner_axes = interval.estimate.ndim - len(self.slice_names)
        if not self.slice_names:
            return (
                replace(interval, entry_names=self.entry_names)
                if inner_axes and self.entry_names
                else interval
            )
        by_axis = (*self.slice_names, *[self.entry_names] * inner_axes)
        return replace(
            interval, entry_names=by_axis[0], _axis_names=by_axis if by_axis[1:] else None
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Summarised:
    """One metric's intervals, with a row for each model and for each pair."""

    scores: Interval
    differences: Difference | None  # Their replicates are found from the scores' when wanted.
    layout: ValueLayout = field(metadata={"static": True})

    def score(self, row: int) -> PyTree[Interval]:
        return self.layout.shaped(jax.tree.map(lambda x: x[..., row, :], self.scores))

    def difference(self, place: int, pair: tuple[int, int]) -> PyTree[Difference]:
        assert self.differences is not None
        with np.errstate(all="ignore"):
            replicates = difference(*(self.scores.replicates[:, row] for row in pair))
        own = jax.tree.map(lambda x: x[place], self.differences)
        return self.layout.shaped(replace(own, replicates=replicates))


def tables_of(
    request: Request,
    evidence: Sequence[Evidence],
    replicates: Float[AnyArray, "at_least_n_resamples models outputs"],
) -> list[EntryTable]:
    """One for each metric."""
    ends = list(itertools.accumulate(x.sizes.shape[1] for x in evidence))
    by_metric = namespace(replicates).split(replicates[: request.n_resamples], ends[:-1], axis=2)
    tables = list(map(EntryTable.of, evidence, request.slice_axes, by_metric))
    return list(map(_narrowed, tables, request.rules)) if request.narrows else tables


def _narrowed(table: EntryTable, rule: IntervalRule) -> EntryTable:
    """In float32, unless that would move a threshold past scores."""
    narrow = table.map(lambda x: x.astype(np.float32))
    is_exact = np.array_equal(narrow.estimate, table.estimate, equal_nan=True)
    return table if rule.traits.needs_float64 and not is_exact else narrow


def summarise(
    request: Request,
    evidence: Sequence[Evidence],
    replicates: Float[AnyArray, "at_least_n_resamples models outputs"],
    pairs: Int[AnyArray, "pairs 2"] | None,
) -> list[Summarised]:
    found = []
    tables = tables_of(request, evidence, replicates)
    for rule, axes, known, table in zip(
        request.rules, request.slice_axes, evidence, tables, strict=True
    ):
        layout = ValueLayout.of(known.values, axes, rule.traits)
        if request.rows_are_slices:
            table, layout = table.with_rows(layout.slice_shape[0]), layout.of_one_slice()
        scores, differences = table.intervals(rule), None
        if pairs is not None:
            moments = pair_moments(known, table, scores, pairs)
            differences = adjusted(rule, table.differences(rule, pairs, moments))
        found.append(Summarised(scores, differences, layout))
    return found


@dataclass(frozen=True)
class Report:
    """The intervals of a call, on the host unless they are traced."""

    metrics: Mapping[str, Summarised]
    placement: Sharding | None  # Where the caller's data was.

    @classmethod
    def of(
        cls,
        names: Iterable[str],
        request: Request,
        evidence: Sequence[Evidence],
        replicates: AnyArray,
        pairs: np.ndarray | None,
        placement: Sharding | None,
    ) -> Self:
        found = on_host(summarise, request, evidence, replicates, pairs)
        return cls(dict(zip(names, found, strict=True)), placement)

    def scores(self, rows: Sequence[int]) -> list[Intervals]:
        found = [
            Intervals({name: x.score(row) for name, x in self.metrics.items()}) for row in rows
        ]
        return to_device(found, self.placement)

    def comparison(
        self,
        rows: Mapping[Any, int],
        pairs: Sequence[tuple[Any, Any]],
        rules: Sequence[IntervalRule],
    ) -> Comparison:
        """`rows` gives each model's row of the tables, and `pairs` names those compared."""

        def of_pair(place: int) -> Intervals:
            first, second = pairs[place]
            own = rows[first], rows[second]
            return Intervals({name: x.difference(place, own) for name, x in self.metrics.items()})

        pending = PendingPairs(pairs, of_pair, self.placement)
        directions = zip(
            self.metrics, (rule.traits.higher_is_better for rule in rules), strict=True
        )
        return Comparison(
            Scores(dict(zip(rows, self.scores(list(rows.values())), strict=True))),
            Differences(dict(pending) if is_traced(list(self.metrics.values())) else pending),
            rules[0].correction,
            _directions=tuple((name, higher) for name, higher in directions if higher is not None),
        )


def pairs_of(names: Sequence[Hashable], baseline: Hashable, what: str) -> list[tuple[Any, Any]]:
    """The pairs to compare: all of them, or each other name and the baseline."""
    if baseline is None:
        check_cells(f"The pairs of {what}", len(names) ** 2 * _LEAST_RESAMPLES, "Pass a baseline.")
        return [(b, a) for a, b in itertools.combinations(names, 2)]
    if baseline not in names:
        raise ValueError(f"baseline is {baseline!r}, but must be one of the {what}: {list(names)}.")
    baseline = names[names.index(baseline)]
    return [(name, baseline) for name in names if name is not baseline]


def pair_rows(rows: Mapping[Any, int], pairs: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
    return np.array([(rows[b], rows[a]) for b, a in pairs], np.int32) if pairs else None
