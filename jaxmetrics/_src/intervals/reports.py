"""From a study's replicates to the results that callers get, by model and metric.

The programs leave one `ReplicateTable`, in which the numbers of all the metrics lie end to end. Two
models, scored by AUROC and by the recall of three classes, give `replicates[9999, 2, 4]`. Then:

1. It is cut into an `EntryTable` for each metric, here of 1 and of 3 columns, with a row for each
   model. For `subgroups`, the one model's row is cut into a row for each slice.
2. Each table gives its rows' intervals, and the differences of pairs of rows. The replicates of a
   difference are the differences of the replicates, which is what makes a comparison paired.
3. A `ValueLayout` gives each row the shape and the names of the metric's own value.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Float, Int, PyTree

from jaxmetrics._src.core.limits import check_fits
from jaxmetrics._src.core.numerics import TreeShape, flat, namespace
from jaxmetrics._src.core.programs import is_traced, on_host, to_device
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.engine.recipes import Traits
from jaxmetrics._src.intervals.expanded import Evidence, InfluenceMoments, Sizes
from jaxmetrics._src.intervals.methods import Band, Inference, IntervalRule
from jaxmetrics._src.results.distributions import Distribution, agree, without_derivative
from jaxmetrics._src.results.types import (
    Comparison,
    Difference,
    Differences,
    Interval,
    Intervals,
    PendingPairs,
    Scores,
)

# --------------------------------------------------------------------------------------------------
# One metric's table
# --------------------------------------------------------------------------------------------------


# Pairs are taken so many replicates at a time, so that all of theirs are never held at once.
_NUMBERS_AT_ONCE = 2**21


class EntryTable(NamedTuple):
    """A row for each model or subgroup, and a column for each of the metric's outputs."""

    estimate: Float[AnyArray, "rows outputs"]
    replicates: Float[AnyArray, "n_resamples rows outputs"]
    sizes: Sizes  # The fields of these two have the estimate's shape.
    moments: InfluenceMoments

    @classmethod
    def of(cls, evidence: Evidence, slice_axes: int, replicates: AnyArray) -> Self:
        xp, models = namespace(replicates), len(evidence.sizes)
        estimate = flat(evidence.values, 1 + slice_axes).reshape(models, -1)
        unknown = xp.zeros((*estimate.shape, len(InfluenceMoments._fields)), estimate.dtype)
        moments = _fields(unknown if evidence.moments is None else evidence.moments)
        sizes = Sizes(*_fields(evidence.sizes))
        return cls(estimate, replicates, sizes, InfluenceMoments(*moments))

    def map(self, function: Callable[[AnyArray], AnyArray]) -> Self:
        return jax.tree.map(function, self)

    def with_rows(self, count: int) -> Self:
        """The same entries, cut into so many rows."""
        return self.map(lambda x: x.reshape(*x.shape[:-2], count, -1))

    def intervals(self, rule: IntervalRule) -> Interval:
        """A row's entries hold at once, if any are to."""
        drawn = Distribution.of(self.estimate, self.replicates)
        band = None
        if rule.simultaneous:
            band = Band.of(drawn, self.sizes.n_units, rule.sides, len(self.estimate))
        return Inference(rule, drawn, self.sizes, self.moments, band=band).interval

    def differences(
        self, rule: IntervalRule, pairs: Int[AnyArray, "pairs 2"], moments: InfluenceMoments
    ) -> Difference:
        """Of each pair's first row less its second, without replicates or adjustment.

        All of them hold at once, if any are to.
        """
        xp = namespace(self.estimate)
        step = max(_NUMBERS_AT_ONCE // self.replicates[:, 0].size, 1) if xp is np else len(pairs)
        chunks = [slice(start, start + step) for start in range(0, len(pairs), step)]

        def inference(chunk: slice) -> Inference:
            return self._paired(rule, pairs[chunk], jax.tree.map(lambda x: x[chunk], moments))

        band = None
        if rule.simultaneous:
            each = (
                Band.of(x.drawn, x.sizes.n_units, rule.sides, 1) for x in map(inference, chunks)
            )
            band = functools.reduce(Band.joined, each)
        tested = [_tested(replace(inference(chunk), band=band)) for chunk in chunks]
        if len(tested) == 1:
            return tested[0]
        return jax.tree.map(lambda *x: xp.concatenate(x), *tested)

    def _paired(self, rule: IntervalRule, pairs: AnyArray, moments: InfluenceMoments) -> Inference:
        xp, (first, second) = namespace(self.estimate), pairs.T
        scores = self.estimate[first], self.estimate[second]
        replicates = difference(self.replicates[:, first], self.replicates[:, second])
        # A difference carries the rounding of the scores that it was taken from.
        drawn = Distribution.of(difference(*scores), replicates, xp.maximum(*map(abs, scores)))
        # It is as uncertain as the one of them that has less data.
        sizes = Sizes(*(x[pairs].min(axis=1) for x in self.sizes))
        return Inference(rule, drawn, sizes, moments, scores)


def pair_moments(
    evidence: Evidence, table: EntryTable, scores: Interval, pairs: Int[AnyArray, "pairs 2"]
) -> InfluenceMoments:
    """The program finds them where two rows share units. Otherwise they follow from the rows'."""
    if evidence.pair_moments is not None:
        return InfluenceMoments(*_fields(evidence.pair_moments))
    signs = np.array([1, -1], table.estimate.dtype)[:, None, None]
    of_both = jax.tree.map(lambda x: x[pairs.T], table.moments)
    return of_both.of_sum(signs * scores.std_error[pairs.T])


def difference(first: AnyArray, second: AnyArray) -> AnyArray:
    """Equal scores that were summed in other orders must tie, or rounding would pick a winner."""
    xp = namespace(first)
    return xp.where(agree(first, second) & xp.isfinite(first), 0, first - second)


def adjusted(rule: IntervalRule, differences: Difference) -> Difference:
    # The p-values of simultaneous intervals are adjusted already, and for more than the pairs.
    if rule.correction is None or (rule.simultaneous and rule.method == "expanded"):
        return differences
    return replace(differences, p_adjusted=cast(Array, holm(differences.p_value)))


def _tested(paired: Inference) -> Difference:
    p = without_derivative(paired.p_value, paired.drawn.estimate)
    changed: dict[str, Any] = {"replicates": None, "p_value": p, "p_adjusted": p}
    return Difference(**vars(paired.interval) | changed)


def _fields(x: AnyArray) -> AnyArray:
    return namespace(x).moveaxis(x, -1, 0)


def holm(p: Float[AnyArray, "pairs outputs"]) -> Float[AnyArray, "pairs outputs"]:
    """Holm's (1979) step-down adjustment. A pair without a p-value was not tested.

    The k-th smallest of n is multiplied by n - k + 1, and none may fall below an earlier one. So
    0.01, 0.03 and 0.04 become 0.03, 0.06 and 0.06.
    """
    xp = namespace(p)
    order = xp.argsort(p, axis=0)
    tested = (~xp.isnan(p)).sum(axis=0, dtype=p.dtype, keepdims=True)
    steps = xp.take_along_axis(p, order, 0) * (tested - xp.arange(len(p), dtype=p.dtype)[:, None])
    rising = xp.minimum(1, xp.maximum.accumulate(xp.nan_to_num(steps), axis=0))
    return xp.where(xp.isnan(p), np.nan, xp.take_along_axis(rising, xp.argsort(order, axis=0), 0))


# --------------------------------------------------------------------------------------------------
# The table of all the metrics, and the results
# --------------------------------------------------------------------------------------------------


_LEAST_RESAMPLES = 50  # Pairs too many even for so few are refused before they are listed.


@dataclass(frozen=True)
class ValueLayout:
    """How a row of a table becomes the container that the metric returns."""

    slice_shape: tuple[int, ...]  # The value's first axes. Their slices vary slowest in a row.
    shape: TreeShape  # Of one slice's value.
    slice_names: tuple[tuple[Hashable, ...], ...]  # These two are the metric's `Traits`.
    entry_names: tuple[Hashable, ...] | None

    @classmethod
    def of(cls, values: PyTree, slice_axes: int, traits: Traits) -> Self:
        """`values` have a first axis of models."""
        slice_shape = jax.tree.leaves(values)[0].shape[1 : 1 + slice_axes]
        shape = TreeShape.of(values, 1 + slice_axes)
        return cls(slice_shape, shape, traits.slice_names, traits.entry_names)

    @property
    def size(self) -> int:
        return math.prod(self.slice_shape) * self.shape.size

    def of_one_slice(self) -> Self:
        return replace(self, slice_shape=self.slice_shape[1:], slice_names=self.slice_names[1:])

    def shaped(self, row: Interval) -> PyTree[Interval]:
        """From an interval whose arrays all end in the axis of outputs."""
        arrays, structure = jax.tree.flatten(row)
        by_field = (
            self.shape.split(x.reshape(*x.shape[:-1], *self.slice_shape, -1)) for x in arrays
        )
        intervals = [
            self._named(jax.tree.unflatten(structure, fields))
            for fields in zip(*by_field, strict=True)
        ]
        return jax.tree.unflatten(self.shape.structure, intervals)

    def _named(self, interval: Interval) -> Interval:
        inner_axes = interval.estimate.ndim - len(self.slice_names)
        if not self.slice_names:
            has_names = inner_axes and self.entry_names
            return replace(interval, entry_names=self.entry_names) if has_names else interval
        by_axis = (*self.slice_names, *[self.entry_names] * inner_axes)
        axis_names = by_axis if len(by_axis) > 1 else None
        return replace(interval, entry_names=by_axis[0], _axis_names=axis_names)


@dataclass(frozen=True)
class ReplicateTable:
    """All that the device computed for one call. What is left is arithmetic on these numbers."""

    # The outputs of all the metrics lie end to end. Replicates past `n_resamples` are not used.
    replicates: Float[AnyArray, "at_least_n_resamples models outputs"]
    n_resamples: int
    # These three have an item for each metric, in the order of the outputs.
    evidence: Sequence[Evidence]
    rules: tuple[IntervalRule, ...]
    slice_axes: tuple[int, ...]  # How many of the first axes of its value are slices.
    metrics: Mapping[str, int]  # Each name's place in that order, listed as the caller had them.
    rows: Mapping[Any, int]  # Each model's or subgroup's row in an `EntryTable`.
    placement: Sharding | None  # Where the caller's data was, and so where the results go.
    rows_are_slices: bool = False  # The one model's slices are compared, and not models.
    narrows: bool = False  # The call was made in float64 for the sake of some metric.

    def intervals(self) -> Intervals:
        """What `bootstrap` returns, for a table of one model."""
        scores, _ = self._scores_and_differences(None)
        return to_device(self._of_row(scores, 0), self.placement)

    def comparison(self, pairs: Sequence[tuple[Any, Any]]) -> Comparison:
        """What `compare` returns. A pair's replicates are subtracted only when it is looked up."""
        metrics, rows, layouts = self.metrics, self.rows, self._layouts
        scores, differences = self._scores_and_differences(pair_rows(rows, pairs))

        def of_metric(i: int, place: int) -> PyTree[Difference]:
            with np.errstate(all="ignore"):
                replicates = difference(*(scores[i].replicates[:, rows[x]] for x in pairs[place]))
            tested = jax.tree.map(lambda x: x[place], differences[i])
            return layouts[i].shaped(replace(tested, replicates=replicates))

        def of_pair(place: int) -> Intervals:
            return Intervals({name: of_metric(i, place) for name, i in metrics.items()})

        pending = PendingPairs(pairs, of_pair, self.placement)
        by_row = to_device([self._of_row(scores, row) for row in rows.values()], self.placement)
        directions = ((name, self.rules[i].traits.higher_is_better) for name, i in metrics.items())
        return Comparison(
            Scores(dict(zip(rows, by_row, strict=True))),
            Differences(dict(pending) if is_traced((scores, differences)) else pending),
            self.rules[0].correction,
            _directions=tuple((name, higher) for name, higher in directions if higher is not None),
        )

    def by_metric(self) -> list[EntryTable]:
        """With a row for each model."""
        tables = tables_of(self.evidence, self.slice_axes, self.replicates[: self.n_resamples])
        return list(map(_narrowed, tables, self.rules)) if self.narrows else tables

    def _scores_and_differences(
        self, pairs: np.ndarray | None
    ) -> tuple[list[Interval], list[Difference]]:
        n_slices = len(self.rows) if self.rows_are_slices else None
        static = self.rules, self.slice_axes, self.n_resamples, n_slices, self.narrows
        return on_host(_scores_and_differences, static, self.evidence, self.replicates, pairs)

    def _of_row(self, scores: Sequence[Interval], row: int) -> Intervals:
        def of_metric(i: int) -> PyTree[Interval]:
            return self._layouts[i].shaped(jax.tree.map(lambda x: x[..., row, :], scores[i]))

        return Intervals({name: of_metric(i) for name, i in self.metrics.items()})

    @functools.cached_property
    def _layouts(self) -> list[ValueLayout]:
        each = zip(self.evidence, self.slice_axes, self.rules, strict=True)
        layouts = [ValueLayout.of(x.values, axes, rule.traits) for x, axes, rule in each]
        return [x.of_one_slice() for x in layouts] if self.rows_are_slices else layouts


def _scores_and_differences(
    static: tuple[tuple[IntervalRule, ...], tuple[int, ...], int, int | None, bool],
    evidence: Sequence[Evidence],
    replicates: Float[AnyArray, "at_least_n_resamples models outputs"],
    pairs: Int[AnyArray, "pairs 2"] | None,
) -> tuple[list[Interval], list[Difference]]:
    """For each metric, with a row for each model or subgroup, and for each pair if there are any.

    Under `jit` it is one program, whose key holds no name of a model or a metric.
    """
    rules, slice_axes, n_resamples, n_slices, narrows = static
    tables = tables_of(evidence, slice_axes, replicates[:n_resamples])
    scores, differences = [], []
    for rule, of_metric, table in zip(rules, evidence, tables, strict=True):
        if narrows:
            table = _narrowed(table, rule)
        if n_slices is not None:
            table = table.with_rows(n_slices)
        scores.append(table.intervals(rule))
        if pairs is not None:
            moments = pair_moments(of_metric, table, scores[-1], pairs)
            differences.append(adjusted(rule, table.differences(rule, pairs, moments)))
    return scores, differences


def tables_of(
    evidence: Sequence[Evidence],
    slice_axes: Sequence[int],
    replicates: Float[AnyArray, "n_resamples models outputs"],
) -> list[EntryTable]:
    """One for each metric, from the replicates of all of them."""
    ends = list(itertools.accumulate(x.sizes.shape[1] for x in evidence))
    by_metric = namespace(replicates).split(replicates, ends[:-1], axis=2)
    return list(map(EntryTable.of, evidence, slice_axes, by_metric))


def _narrowed(table: EntryTable, rule: IntervalRule) -> EntryTable:
    """In float32, unless that would move a threshold past scores."""
    narrow = table.map(lambda x: x.astype(np.float32))
    is_exact = np.array_equal(narrow.estimate, table.estimate, equal_nan=True)
    return table if rule.traits.needs_float64 and not is_exact else narrow


def pairs_of(names: Sequence[Hashable], baseline: Hashable, what: str) -> list[tuple[Any, Any]]:
    """The pairs to compare: all of them, or each other name and the baseline."""
    if baseline is None:
        check_fits(f"The pairs of {what}", len(names) ** 2 * _LEAST_RESAMPLES, "Pass a baseline.")
        return [(b, a) for a, b in itertools.combinations(names, 2)]
    if baseline not in names:
        raise ValueError(f"baseline is {baseline!r}, but must be one of the {what}: {list(names)}.")
    baseline = names[names.index(baseline)]
    return [(name, baseline) for name in names if name is not baseline]


def pair_rows(rows: Mapping[Any, int], pairs: Sequence[tuple[Any, Any]]) -> np.ndarray | None:
    """The two rows of each pair of names, or None if there is no pair."""
    return np.array([(rows[b], rows[a]) for b, a in pairs], np.int32) if pairs else None
