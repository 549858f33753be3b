"""Metrics that wrap another: to read a table, to score each slice, or to average over units."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import jax
import numpy as np

from jaxmetrics._src.core.limits import check_count
from jaxmetrics._src.core.numerics import TreeShape, along_rows, working_float
from jaxmetrics._src.engine.callers import as_metric
from jaxmetrics._src.engine.metric import Function, Metric, MetricKey
from jaxmetrics._src.engine.plan import value_types
from jaxmetrics._src.engine.recipes import BySlice, MeanOfUnits, Recipe
from jaxmetrics._src.inputs.arguments import Argument, Arguments
from jaxmetrics._src.inputs.batch import Input
from jaxmetrics._src.inputs.call import CallData, NameList, Scope, TableEntry, type_of
from jaxmetrics._src.inputs.ids import id_name, identity
from jaxmetrics._src.inputs.readers import Reader, reduced, row_weights
from jaxmetrics._src.inputs.slicers import (
    GivenSlices,
    ListedSlices,
    NumberedUnits,
    RowNumbers,
    Slicer,
    UnitIds,
    room_for_units,
    slice_values,
)
from jaxmetrics._src.summaries.base import Use
from jaxmetrics._src.summaries.wrappers import MergeableUnitMeans, Numbering, UnitMeans

# --------------------------------------------------------------------------------------------------
# Metrics that read their data from a table, by name.
# --------------------------------------------------------------------------------------------------


def on(
    metric: Function,
    *names: Hashable | list[Hashable],
    mask: Hashable | None = None,
    sample_weight: Hashable | None = None,
    **options: object,
) -> Metric:
    """A metric whose one data argument is a table, of which it reads these entries.

    A table is a pandas, polars or Arrow table, or a dict, named tuple or dataclass, which may nest.
    Entries that no metric names are not touched, so metrics of different data can share a call or
    an accumulator.

    Args:
        metric: Any metric.
        *names: The entries that are its arguments. A name that is no entry is a path, such as
            `"aux.loss"`. A list of names is one array, with a column for each.
        mask: The entry that is this metric's own mask. It multiplies the call's.
        sample_weight: The same for weights.
        **options: Options of the metric.

    >>> batch = {"depth": [1.0, 2.0, 0.0], "guess": [1.5, 2.5, 9.0], "known": [1, 1, 0]}
    >>> print(jm.on(jm.mae, "depth", "guess", mask="known")(batch))
    0.5
    """
    inner = as_metric(metric)
    # A list of numbers is far more likely the data itself.
    keys: tuple[Any, ...] = tuple(NameList(x) if _lists_text(x) else x for x in names)
    if not keys or not all(
        isinstance(x, str | int | tuple | None) for x in (*keys, mask, sample_weight)
    ):
        raise ValueError(
            "on takes the names of a table's entries, for the data and for mask and sample_weight, "
            'as in on(metric, "labels", "logits", mask="real"). Pass the table to the result.'
        )
    if inner.entries:
        raise ValueError(f"{inner.name} names its entries already. Pass it the table as it is.")
    if inner.data_names and len(inner.data_names) != len(names):
        raise ValueError(
            f"{inner.name} takes ({', '.join(inner.data_names)}), but on was given the names "
            f"{list(names)}. Name one entry for each."
        )
    return On(inner.name, inner, keys, sample_weight, mask, options=options)


def _lists_text(name: object) -> TypeGuard[list[Hashable]]:
    return isinstance(name, list) and bool(name) and all(isinstance(x, str | tuple) for x in name)


@dataclass(frozen=True, eq=False, repr=False)
class On(Metric):
    inner: Metric
    names: tuple[Hashable, ...]
    sample_weight: Hashable | None
    mask: Hashable | None

    @property
    def parts(self) -> Sequence[Metric]:
        return [self.inner.bound(self.options)]

    @property
    def entries(self) -> list[Hashable]:
        return [x for x in (*self.names, self.sample_weight, self.mask) if x is not None]

    @property
    def key(self) -> MetricKey:
        inner = self.parts[0].key
        return inner.within(f"{inner.text} on {(self.names, self.sample_weight, self.mask)}")

    def recipe(self, arguments: Arguments) -> Recipe:
        return self.parts[0].recipe(arguments.selected(self.names, self.sample_weight, self.mask))


def selections(metric: Metric) -> list[On]:
    """Every `on` in it, each of which reads the arguments of one metric."""
    if isinstance(metric, On):
        return [metric]
    return [read for part in metric.parts for read in selections(part)]


# --------------------------------------------------------------------------------------------------
# A metric for each part of the data, and its mean over parts such as images or users.
# --------------------------------------------------------------------------------------------------


MAX_SLICES = 2**20


def per(metric: Function, name: Hashable, values: Iterable[Hashable] | None = None) -> Metric:
    """A metric with a value for each slice of a table, such as each domain or site.

    The result has a first axis of slices, which tables and `scalars` name. Classes are those of all
    the rows. A slice that is empty, or on which the metric is undefined, is NaN. Each slice's
    interval rests on that slice's own rows.

    Args:
        metric: One that reads a table, as from `on`.
        name: The entry that says which slice each row is in. It may have any leading part of the
            truth's shape, so that each token has a domain of its own.
        values: The slices' ids in their order, or a dict of name to id. A row whose id is not
            listed is in none. If the entry holds integers, a list of strings names those from 0.
            By default they are the ids of the unmasked rows, sorted or in a categorical's own
            order, which JAX arrays and accumulators cannot tell.

    >>> table = {"loss": [1.0, 2.0, 6.0], "domain": ["code", "code", "wiki"]}
    >>> print(jm.per(jm.on(jm.mean, "loss"), "domain")(table))
    [1.5 6. ]
    """
    inner = _reading_a_table("per", metric, name)
    ids = _checked_values(values.values()) if isinstance(values, Mapping) else None
    return Per(inner.name, inner, name, None if values is None else _checked_values(values), ids)


def mean_over(
    metric: Function, name: Hashable | None = None, *, weight: Hashable | None = None
) -> Metric:
    """The mean, over units such as images, users or queries, of the metric on each unit alone.

    `sample_weight` acts within units, and `weight` between them. A unit on which the metric is
    undefined is left out only if a perfect prediction would be undefined there too. Otherwise it
    scores a `zero_division` that you bind, or 0, so that giving up never pays. An average over
    classes or outputs treats each of them likewise. Intervals draw whole units, and `n_units`
    counts those that are not left out.

    Args:
        metric: Any metric. With `name`, one that reads a table, as from `on`. For a metric of
            lists, such as `ndcg`, a unit's rows are then its list.
        name: The entry that holds each row's unit. By default a row, with its positions, is one.
        weight: What a unit weighs in the mean. By default all count equally. With `"rows"` it is
            the number of its unmasked rows, or of their positions or cells, each counted by its
            `sample_weight`. Any other name is that of an entry which is constant within a unit.

    >>> table = {"right": [1, 1, 1, 0], "user": ["ann", "ann", "ann", "bo"]}
    >>> print(jm.mean_over(jm.on(jm.mean, "right"), "user")(table))
    0.5
    """
    inner = as_metric(metric) if name is None else _reading_a_table("mean_over", metric, name)
    is_name = isinstance(weight, str | int | tuple | None)
    if not (is_name and (inner.entries or weight in (None, "rows"))):
        raise ValueError(
            'weight must be "rows", or the name of an entry in the table that the metric '
            'reads, as in mean_over(on(auroc, "click", "score"), "user", weight="spend").'
        )
    return MeanOver(inner.name, inner, name, weight)


@dataclass(frozen=True, eq=False, repr=False)
class _Splitting(Metric):
    inner: Metric
    entry: Hashable | None

    @property
    def data_names(self) -> Sequence[str]:
        return self.inner.data_names

    @property
    def parts(self) -> Sequence[Metric]:
        return [self.inner.bound(self.options)]

    @property
    def id_entries(self) -> list[Hashable]:
        return [*([] if self.entry is None else [self.entry]), *self.inner.id_entries]


@dataclass(frozen=True, eq=False, repr=False)
class Per(_Splitting):
    values: tuple[Hashable, ...] | None
    ids: tuple[Hashable, ...] | None = None  # Those that the values name, if they came as a dict.

    @property
    def key(self) -> MetricKey:
        inner = self.parts[0].key
        return inner.within(f"{inner.text} per {self.entry!r} in {self._slices_text()}")

    def _slices_text(self) -> str:
        """Checkpoints know a dict by its names alone, if as a list they would mean the same."""
        if self.values is None:
            return "None"
        names = tuple(x.item() if isinstance(x, np.timedelta64) else x for x in self.values)
        ids = tuple(map(identity, self.ids or ()))
        implied = ids == names or (ids == tuple(range(len(names))) and _are_strings(names))
        return repr(names) if implied or not ids else f"{names!r} for {ids!r}"

    def recipe(self, arguments: Arguments) -> Recipe:
        names = tuple(map(id_name, self.values or self._found_values(arguments)))
        names_codes = self.values is not None and self.ids is None and _are_strings(names)
        slicer = ListedSlices(self.entry, self.ids or names, names_codes)
        return by_slice(self.parts[0], arguments, slicer, names)

    def _found_values(self, arguments: Arguments) -> tuple[Hashable, ...]:
        present = arguments.facts.ask(slice_values, self.entry)
        if present is None:
            raise ValueError(
                f"per cannot learn the values of {self.entry!r} from a JAX array, or in an "
                "accumulator. List them: per(metric, name, values=[...])."
            )
        if not present:
            raise ValueError(
                f"{self.entry!r} has no unmasked id, so there is no slice. Pass values=."
            )
        return _checked_values(value for value, _ in present)


def by_slice(
    metric: Metric, arguments: Arguments, slicer: ListedSlices, names: tuple[Hashable, ...]
) -> Recipe:
    """The recipe of a metric in each of these slices."""
    recipe = metric.recipe(replace(arguments, sliced_by=(*arguments.sliced_by, slicer)))
    size, traits = len(slicer.values), recipe.traits
    uses = recipe.sliced(Numbering(size), lambda scope: [slicer.read(arguments.facts, scope)])
    traits = replace(traits, slice_names=(names, *traits.slice_names), by_column=False)
    return Recipe(BySlice(recipe.formula, size), uses, traits, recipe.checks)


def per_code(metric: Metric, name: str, size: int) -> Metric:
    """`per`, for any metric, by the call's `slice_codes`. The code `size` stands for no slice."""
    return _PerCode(metric.name, metric, name, size)


@dataclass(frozen=True, eq=False, repr=False)
class _PerCode(_Splitting):
    size: int

    def recipe(self, arguments: Arguments) -> Recipe:
        codes = tuple(range(self.size))
        return by_slice(self.parts[0], arguments, GivenSlices(self.entry, codes), codes)


@dataclass(frozen=True, eq=False, repr=False)
class MeanOver(_Splitting):
    weight: Hashable | None = None

    @property
    def entries(self) -> list[Hashable]:
        return [*self.inner.entries, *([] if self.weight in (None, "rows") else [self.weight])]

    @property
    def key(self) -> MetricKey:
        inner = self.parts[0].key
        weighted = "" if self.weight is None else f" weighted by {self.weight!r}"
        return inner.within(f"mean of {inner.text} over {self.entry!r}{weighted}")

    def recipe(self, arguments: Arguments) -> Recipe:
        slicers, numbering = self._units(arguments)
        alone = arguments.each_row_alone or not slicers
        inner = replace(arguments, sliced_by=slicers, each_row_alone=alone, in_unit=True)
        recipe = self.parts[0].recipe(inner)
        perfect = self.parts[0].recipe(replace(inner, predicts_perfectly=True))
        (value,), scope = value_types([recipe], inner), recipe.uses[0].scope

        def ids(scope: Scope) -> list[Input]:
            return [slicer.read(arguments.facts, scope) for slicer in slicers]

        parts = tuple(
            replace(x, uses=x.sliced(numbering, ids)) if numbering else x for x in (recipe, perfect)
        )
        is_loss = recipe.traits.higher_is_better is False  # For which 0 would be the best score.
        zero_if_undefined = recipe.traits.zero_if_undefined and not is_loss
        means = MergeableUnitMeans if self.entry is None else UnitMeans
        summary = means(numbering, zero_if_undefined)
        inputs = ids(scope)
        if self.weight == "rows":
            summary = replace(summary, weighting="rows")
        elif self.weight is not None:
            summary = replace(summary, weighting="given")
            inputs.append(self._unit_weights(arguments, slicers, scope))
        use = Use(summary, scope, tuple(inputs), parts=parts)
        traits = replace(
            recipe.traits,
            by_column=False,
            trials=None,
            is_distance=False,
            is_sum=False,
            is_extreme=False,
            tails=(),
        )
        return Recipe(MeanOfUnits(TreeShape.of(value)), (use,), traits)

    def _unit_weights(
        self, arguments: Arguments, slicers: tuple[Slicer, ...], scope: Scope
    ) -> Input:
        weights = Argument.of(TableEntry(self.weight), arguments.facts)
        if weights.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"{weights.name} has shape {weights.shape}. Pass one weight for each row."
            )
        if self.entry is not None:
            arguments.facts.check_every_call(
                _check_one_weight_per_unit, self.weight, slicers, scope
            )
        return Input(weights.source, scope, Reader(row_weights, weights.name, squeezed=True))

    def _units(self, arguments: Arguments) -> tuple[tuple[Slicer, ...], Numbering | None]:
        """The ids whose combinations are the units, and how to number them. Rows need neither.

        A unit that spans the slices of a wrapper around this one is a unit in each of them.
        """
        facts, around = arguments.facts, arguments.sliced_by
        if self.entry is None:
            if not any(facts.ask(type_of, x).row_shape for x in around):
                return (), None
            if not facts.data.is_complete and any(isinstance(x, UnitIds) for x in around):
                raise ValueError(
                    "An accumulator cannot take a mean over rows within both units and slices of "
                    "positions. Give mean_over the name of an id for each row."
                )
            return (*around, RowNumbers(around[0])), Numbering(None, len(around) + 1)
        if shape := facts.ask(type_of, UnitIds(self.entry)).row_shape:
            raise ValueError(f"{self.entry!r} has rows of shape {shape}. Pass one id for each row.")
        if not around and (room := facts.ask(room_for_units, self.entry)):
            return (NumberedUnits(self.entry, room),), Numbering(room)
        return (*around, UnitIds(self.entry)), Numbering(None, len(around) + 1)


def _check_one_weight_per_unit(
    data: CallData, entry: Hashable, slicers: tuple[Slicer, ...], scope: Scope
) -> None:
    """Raise if the host sees two rows of one unit that give it different weights.

    A unit is a combination of the slicers' ids. The last are its own.
    """
    columns = [data.column(x) for x in (TableEntry(entry), *slicers)]
    if not all(x.on_host for x in columns):
        return
    if (of_cells := data.host_weights(scope)) is None:
        return
    counted = reduced(of_cells > 0, max(x.ndim for x in columns[1:]))
    weights = np.ravel(columns[0].values).astype(working_float())
    ids = [np.broadcast_to(along_rows(x.values, counted), counted.shape) for x in columns[1:]]
    for slicer, codes in zip(slicers, ids, strict=True):
        if isinstance(slicer, ListedSlices):
            counted = counted & (codes < len(slicer.values))
    units = np.stack([x[counted] for x in ids])
    order = np.lexsort(units)
    rows, units = np.nonzero(counted)[0][order], units[:, order]
    varies = (units[:, 1:] == units[:, :-1]).all(axis=0) & (np.diff(weights[rows]) != 0)
    if varies.any():
        first, second = weights[rows[varies.argmax() :][:2]]
        raise ValueError(
            f"{columns[0].name} is both {first:g} and {second:g} within one id of "
            f"{columns[-1].name}, but a unit has one weight. Give all its rows the same, or "
            'pass this entry as sample_weight, with weight="rows" for its total.'
        )


def unit_entries(metric: Metric) -> list[Hashable]:
    """The entries that name the units of every `mean_over` in it."""
    entries = [metric.entry] if isinstance(metric, MeanOver) and metric.entry is not None else []
    return entries + [entry for part in metric.parts for entry in unit_entries(part)]


def reads_whole_units(metric: Metric) -> bool:
    """Whether it sees its rows only through the named units of a `mean_over`."""
    if isinstance(metric, MeanOver) and metric.entry is not None:
        return True
    return bool(metric.parts) and all(map(reads_whole_units, metric.parts))


def _reading_a_table(wrapper: str, metric: Function, name: object) -> Metric:
    inner = as_metric(metric)
    if not isinstance(name, str | int | tuple):
        raise ValueError(
            f'{wrapper} takes the name of a table\'s entry, such as "site", and not its values or '
            "a list of names. For a crossing, add an entry of tuples."
        )
    if not inner.entries:
        raise ValueError(
            f"{inner.name} reads no table, so there is no entry {name!r} to split it by. Name its "
            f'data first, as in {wrapper}(on({inner.name}, "labels", "scores"), {name!r}).'
        )
    return inner


def _checked_values(values: Iterable[Hashable]) -> tuple[Hashable, ...]:
    if isinstance(values, str | jax.core.Tracer) or not isinstance(values, Iterable):
        raise ValueError(f"values must list the slices, such as range(4); got {values!r}.")
    if isinstance(values, set | frozenset):
        raise ValueError(
            "values is a set, which has no order. Pass a list, such as sorted(values)."
        )
    values = jax.device_get(values) if isinstance(values, jax.Array) else values
    listed = itertools.islice(values, MAX_SLICES + 1)
    # Checkpoints know a slice by its value's text, and for these that is not its name's.
    plain = tuple(x if isinstance(x, np.timedelta64 | tuple) else id_name(x) for x in listed)
    if not all(isinstance(x, Hashable) for x in plain):
        raise ValueError(f"values must give each slice one id; got {list(plain[:6])}.")
    check_count("The number of slices", len(plain), most=MAX_SLICES)
    if len(set(map(identity, plain))) < len(plain):
        raise ValueError(f"values lists a slice twice: {list(plain[:20])}.")
    return plain


def _are_strings(values: Iterable[Hashable]) -> bool:
    return all(isinstance(x, str) for x in values)
