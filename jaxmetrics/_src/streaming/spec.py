"""All that is static in an accumulator. It is worked out once, by `Accumulator.create`.

Every batch must add to arrays of the same shapes, so nothing may be learnt from a batch's values.
The metrics are planned for one masked row that is shaped like the example batch, and that plan then
serves every update.

- `Examples` is what is kept of the example batch: names, row shapes and kinds of dtype.
- `StoredLayout` says which of the plan's terms are kept as sums and which inputs as rows, and under
  what names. Those names are the keys of a checkpoint.
- `Spec` holds the plan, the layout and the arguments of `create`.
- `signatures` hashes what the stored numbers mean. The hash is stored with them, so a checkpoint
  that is restored into an accumulator of other metrics gives NaN, and no plausible number.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias, Unpack

import jax
import numpy as np
from jaxtyping import PyTree, UInt32

from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Data, Tree
from jaxmetrics._src.engine.computation import ByTerm, Computation, Term
from jaxmetrics._src.engine.metric import Builtin, Metric, MetricKey, changed_options, data_names
from jaxmetrics._src.engine.metric import metric as builtin_metric
from jaxmetrics._src.engine.plan import Plan, plan_for
from jaxmetrics._src.engine.recipes import Recipe, Traits, common_traits
from jaxmetrics._src.inputs.arguments import Argument, DecisionOptions
from jaxmetrics._src.inputs.call import (
    CallData,
    Nesting,
    Positional,
    RowOrder,
    Source,
    TableEntry,
    entry,
    trees_among,
)
from jaxmetrics._src.inputs.classification import classification_problem
from jaxmetrics._src.inputs.columns import (
    Column,
    as_column,
    as_rows,
    is_floating,
    is_scalar,
    is_text,
    with_stand_in,
)
from jaxmetrics._src.inputs.slicers import UnitIds
from jaxmetrics._src.metrics.decisions import accuracy, accuracy_recipe
from jaxmetrics._src.summaries.base import Mergeable, Need
from jaxmetrics._src.summaries.means import DefinedMeans
from jaxmetrics._src.summaries.wrappers import Sliced

# --------------------------------------------------------------------------------------------------
# The example batch
# --------------------------------------------------------------------------------------------------


class Example(NamedTuple):
    """As much of a data argument, or of a table's entry, as decides how the metrics read it."""

    name: str  # As errors give it.
    row_shape: tuple[int, ...]  # Its shape without the axis of rows.
    dtype: str  # Only its kind counts: "bool", "int32", "float32" or "str".
    scalar: bool = False  # One number stands for all the rows of its batch.

    @classmethod
    def of(cls, column: Column, scalar: bool = False) -> Self:
        x = column.values
        number = "bool" if x.dtype == bool else "float32" if is_floating(x) else "int32"
        return cls(column.name, x.shape[1:], "str" if is_text(x) else number, scalar)

    @property
    def stand_in(self) -> np.ndarray:
        return np.broadcast_to(np.zeros((), self.dtype), (1, *self.row_shape))


class BatchData(CallData):
    """One batch of many, whose values may therefore decide nothing, such as the classes."""

    is_complete = learns_from_values = False


class Examples(NamedTuple):
    """The example batch without its values.

    A batch is either data arguments, as in `update(y_true, y_pred)`, or one table whose entries the
    metrics name with `on`. Each argument or entry is an array, or a pytree of them.
    """

    arguments: tuple[Example, ...]  # One for each array: a pytree has one for each leaf.
    entries: tuple[Hashable, ...]  # The table's entries that the metrics read. Empty without one.
    ids: tuple[tuple[Hashable, Example], ...]  # The entries that hold ids of slices or units.
    names: tuple[str, ...] = ()  # Of the data arguments, if there is no table.
    trees: tuple[Nesting | None, ...] = ()  # How each argument or entry nests, if it does.

    @classmethod
    def of(cls, metrics: Mapping[str, Metric], data: Sequence[Data]) -> Self:
        entries = tuple(sorted({x for each in metrics.values() for x in each.entries}, key=repr))
        _check_read_alike(metrics, bool(entries), len(data))
        names = CallData(data, data_names(metrics.values(), len(data))).names
        given = entries_of_batch(data, entries) if entries else data
        trees = trees_among(given, sequences=any(x.takes_sequences for x in metrics.values()))
        keys = sorted({x for metric in metrics.values() for x in metric.id_entries}, key=repr)
        values = as_rows(with_stand_in(entry(data, key)) for key in keys)
        table = BatchData([dict(zip(keys, values, strict=True))])
        ids = tuple(
            (key, Example(repr(key), table.column(UnitIds(key)).shape[1:], "int32")) for key in keys
        )
        # The other fields say how to find the arrays, and so come before `arguments`.
        outline = cls((), entries, ids, () if entries else tuple(names), trees)
        leaves = list(map(with_stand_in, outline.leaves(given)))
        scalars = (bool(entries) and is_scalar(x) for x in leaves)
        return outline._replace(arguments=tuple(map(Example.of, outline.columns(leaves), scalars)))

    @property
    def wholes(self) -> list[Source]:
        """Where a plan finds each data argument or entry."""
        return [
            *map(TableEntry, self.entries),
            *itertools.starmap(Positional, enumerate(self.names)),
        ]

    @property
    def sources(self) -> list[Source]:
        """Where it finds each array."""
        pairs = zip(self.wholes, self.trees, strict=True)
        return [x for whole, tree in pairs for x in (tree.sources(whole) if tree else [whole])]

    def leaves(self, given: Sequence[Data]) -> list[Data]:
        """The arrays of a batch's data arguments or entries."""
        leaves: list[Data] = []
        for whole, tree, x in zip(self.wholes, self.trees, given, strict=True):
            try:
                leaves += tree.structure.flatten_up_to(x) if tree else [x]  # type: ignore[attr-defined]
            except ValueError:
                assert tree
                raise ValueError(
                    f"{whole.name} is another pytree than this accumulator was created for, which "
                    f"had the leaves {list(tree.paths)}. Pass the same leaves in every batch."
                ) from None
        return leaves

    def columns(self, leaves: Sequence[Data], order: RowOrder | None = None) -> list[Column]:
        order, names = order or RowOrder(), [x.name for x in self.sources]
        for name, x in zip(names, leaves, strict=True):
            order.check(name, x)
        columns = list(map(as_column, names, as_rows(leaves)))
        flat = not (self.entries or any(self.trees)) and all(x.ndim <= 2 for x in columns)
        return [x.squeezed() for x in columns] if flat else columns

    def batch_data(
        self, leaves: Sequence[Data], ids: Mapping[Hashable, Data], **options: Any
    ) -> BatchData:
        """From one array for each of the `arguments`, and the table's ids."""
        remaining = iter(leaves)
        given = [
            jax.tree.unflatten(x.structure, [next(remaining) for _ in x.paths])
            if x
            else next(remaining)
            for x in self.trees
        ]
        if self.entries:
            table = {**dict(zip(self.entries, given, strict=True)), **ids}
            data = BatchData([table], ["table"], **options)
        else:
            data = BatchData(given, self.names, **options)
        data.trees = dict(zip(self.wholes, self.trees, strict=True))
        return data

    def data_like(self) -> Sequence[Data]:
        """Data of no rows that `create` would learn these examples from."""

        def empty(x: Example) -> np.ndarray:
            return np.zeros(() if x.scalar else (0, *x.row_shape), x.dtype)

        ids = {key: empty(x) for key, x in self.ids if key not in self.entries}
        return self.batch_data(list(map(empty, self.arguments)), ids).given

    def stand_ins(self) -> BatchData:
        """One masked row, to plan with."""
        # The ids are missing, since their type is not kept and must decide nothing.
        ids = {
            key: np.ma.masked_array(x.stand_in, True)
            for key, x in self.ids
            if key not in self.entries
        }
        return self.batch_data([x.stand_in for x in self.arguments], ids, mask=np.zeros(1, bool))


def _check_read_alike(metrics: Mapping[str, Metric], named: bool, count: int) -> None:
    for name, metric in metrics.items():
        if named and not metric.entries:
            raise ValueError(
                f"{name!r} does not say which entries of the table it reads, as the other metrics "
                "do. Name them with jaxmetrics.on."
            )
        if metric.data_names and not named and len(metric.data_names) != count:
            raise ValueError(
                f"{name!r} takes ({', '.join(metric.data_names)}), but {count} example "
                "arguments were given. Pass one batch to create. Give metrics that take other "
                "data an accumulator of their own, or name a table's entries with jaxmetrics.on."
            )


def entries_of_batch(data: Sequence[Data], keys: Iterable[Hashable]) -> list[Data]:
    if len(data) != 1:
        raise ValueError(
            f"These metrics read one table, but {len(data)} data arguments were given. Pass the "
            "batch as a dict, and sample_weight and mask by keyword."
        )
    return [entry(data, key) for key in keys]


# --------------------------------------------------------------------------------------------------
# The first format, which keeps the checkpoints of release 0.1 open
#
# An accumulator that 0.1 could have made has the very tree that it had then. That tree holds no
# count of the rows, and holds a multiclass accuracy as the counts of every class.
# --------------------------------------------------------------------------------------------------


_METRICS = {
    *("accuracy", "balanced_accuracy", "precision", "recall", "specificity", "f1", "mcc"),
    *("cohen_kappa", "confusion_matrix", "auroc", "average_precision", "binned_auroc"),
    *("log_loss", "brier", "calibration_error", "mse", "rmse", "mae", "r2", "pearson"),
    *("spearman", "mean", "interquartile_mean"),
}
_OPTIONS = {
    *("average", "zero_division", "threshold", "from_logits", "pos_label", "num_classes"),
    *("multilabel", "n_bins", "multioutput"),
}


def fits_first_format(metrics: Iterable[Metric], examples: Examples) -> bool:
    def existed(metric: Metric) -> bool:
        if not (isinstance(metric, Builtin) and metric.name in _METRICS):
            return False
        return changed_options(metric.options, metric.defaults).keys() <= _OPTIONS

    flat = not any(examples.trees) and all(len(x.row_shape) < 2 for x in examples.arguments)
    return flat and all(map(existed, metrics))


def in_first_format(metric: Metric) -> Metric:
    """The metric with the same value, whose summaries are those that 0.1 stored."""
    if isinstance(metric, Builtin) and metric.function is accuracy:
        return replace(metric, function=_accuracy_of_counts)
    return metric


@builtin_metric
def _accuracy_of_counts(
    y_true: Argument, y_pred: Argument, **options: Unpack[DecisionOptions]
) -> Recipe:
    return accuracy_recipe(
        classification_problem(y_true, y_pred, options, decides=True), of_counts=True
    )


# --------------------------------------------------------------------------------------------------
# The stored layout
# --------------------------------------------------------------------------------------------------


ROWS = "rows"  # The stored name of the number of rows, which the first format lacks.

Names: TypeAlias = tuple[tuple[int, str], ...]  # Places in a plan, each with its stored name.


@dataclass(frozen=True)
class StoredLayout:
    """Where each term of a plan is kept in a state, and under what name.

    The total weight of each scope is a sum named `weight`, `weight_2` and so on. Other names begin
    with the metric's. If its first term merges, that is the sum `<metric>_part0`. If not, its
    inputs are the rows `<metric>_part0_input0`, `<metric>_part0_input1` and so on.
    """

    computation: Computation  # The plan's, set to trace like terms together.
    summed: Names  # The terms that merge.
    buffered: Names  # The inputs that the other terms take,
    buffered_weights: Names  # and the scopes of those terms.

    @classmethod
    def of(cls, computation: Computation, stems: Sequence[str]) -> Self:
        """`stems` name the metrics. What several share is stored once, named after the first."""
        weights = numbered_names(["weight"] * len(computation.scope_axes))
        summed = dict(enumerate(weights))
        buffered: dict[int, str] = {}
        scopes: list[int] = []
        for stem, output in zip(stems, computation.outputs, strict=True):
            for number, place in enumerate(i for i in output.terms if i >= len(weights)):
                term = computation.terms[place]
                if isinstance(term.summary, Mergeable):
                    summed.setdefault(place, f"{stem}_part{number}")
                    continue
                within = with_inner_terms(term)
                scopes += [x.scope for x in within]
                for position, i in enumerate(i for x in within for i in x.inputs):
                    buffered.setdefault(i, f"{stem}_part{number}_input{position}")
        of_scopes = tuple((scope, weights[scope]) for scope in dict.fromkeys(scopes))
        stacking = replace(computation, stacks_alike=True)
        return cls(stacking, tuple(summed.items()), tuple(buffered.items()), of_scopes)

    @cached_property
    def summed_terms(self) -> list[int]:
        return [place for place, _ in self.summed]

    @property
    def buffered_terms(self) -> list[int]:
        return [i for i in range(len(self.computation.terms)) if i not in self.summed_terms]

    @property
    def needs_buffer(self) -> list[bool]:
        """For each metric."""
        return [not set(x.terms) <= set(self.summed_terms) for x in self.computation.outputs]

    def to_states(self, statistics: ByTerm) -> dict[str, PyTree]:
        arguments = {i: (statistics[i],) for i in self.summed_terms}
        states = self.computation.apply("to_state", arguments)
        return {name: states[i] for i, name in self.summed}

    def from_states(self, sums: Mapping[str, PyTree]) -> ByTerm:
        return self.computation.apply("from_state", {i: (sums[name],) for i, name in self.summed})

    def merge(self, first: Mapping[str, PyTree], second: Mapping[str, PyTree]) -> dict[str, PyTree]:
        merged = self.computation.apply("merge", {i: (first[x], second[x]) for i, x in self.summed})
        rows = {ROWS: first[ROWS].plus(second[ROWS])} if ROWS in first else {}
        return {name: merged[i] for i, name in self.summed} | rows


def with_inner_terms(term: Term) -> list[Term]:
    """The term, and those of any metric that it wraps, as that of a `mean_over` does."""
    inner = [term.inner.terms[i] for i in term.inner.outputs[0].terms] if term.inner else []
    return [term, *(x for each in inner for x in with_inner_terms(each))]


def numbered_names(names: Iterable[str]) -> list[str]:
    """Each name is numbered from its second use on."""
    taken: list[str] = []
    for name in names:
        choices = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(2)))
        taken.append(next(choice for choice in choices if choice not in taken))
    return taken


# --------------------------------------------------------------------------------------------------
# The spec
# --------------------------------------------------------------------------------------------------


class Settings(NamedTuple):
    """The arguments of `create`, checked."""

    examples: Examples
    capacity: int | None  # The rows of the buffer. None if no metric needs one.
    n_resamples: int | None  # None if it carries no replicates.
    axes: tuple[Hashable, ...]  # The mapped axes over which the rows are split.
    precision: str  # "float32", or "float64" if it was created in JAX's x64 mode.
    first_format: bool  # Its tree is the one that release 0.1 stored.
    grouped: bool  # Updates take `groups`.
    by_cell: bool = False  # Each column has a weight of its own, which takes a larger state.


class Tracked(NamedTuple):
    """One of the caller's metrics."""

    name: str  # The caller's name for it.
    text: str  # The metric and its options, spelled out as in its `MetricKey`.
    output: int  # Its place in the computation.
    # Its place among the stored flags. Metrics of one key share it, whatever the caller's order.
    slot: int


@dataclass(frozen=True)
class Spec:
    """An accumulator without its arrays.

    Two that are equal read the same batches in the same way and compute the same, so they share
    their compiled programs. The metrics are planned in sorted order, which keeps the stored names
    the same whatever order the caller lists them in.
    """

    settings: Settings
    tracked: tuple[Tracked, ...]  # In the caller's order.
    layout: StoredLayout
    traits: tuple[Traits, ...]  # Of each output.
    plan: Plan = field(compare=False)
    metrics: Mapping[str, Metric] = field(compare=False)  # To plan again, and for a pickle.

    @classmethod
    def of(cls, metrics: Mapping[str, Metric], settings: Settings) -> Self:
        keys = {name: metric.key for name, metric in metrics.items()}
        order = sorted(metrics, key=lambda name: (keys[name].text, str(name)))
        in_order = [metrics[name] for name in order]
        # Metrics of one key share a slot, and are stored under the name of the first of them.
        first_with_key: dict[MetricKey, Metric] = {}
        for name in order:
            first_with_key.setdefault(keys[name], metrics[name])
        slots = list(first_with_key)
        stems = numbered_names(re.sub(r"\W", "_", x.name) for x in first_with_key.values())
        tracked = tuple(
            Tracked(name, key.text, order.index(name), slots.index(key))
            for name, key in keys.items()
        )

        plan = planned(in_order, settings)
        needs = [Need("accumulating", "an Accumulator")]
        plan.check_usable([repr(x.name) for x in in_order], needs)
        stem_of_output = [stems[slots.index(keys[name])] for name in order]
        layout = StoredLayout.of(plan.computation, stem_of_output)
        return cls(settings, tracked, layout, plan.traits, plan, metrics)

    def with_settings(self, **changes: Any) -> Self:
        """For changes that need no other plan."""
        return replace(self, settings=self.settings._replace(**changes))

    def covering(self, *others: tuple[Traits, ...]) -> Self:
        """With intervals that suit rows of other traits too: floats, where these are booleans."""
        if self.settings.n_resamples is None:
            return self
        traits = tuple(map(common_traits, zip(self.traits, *others, strict=True)))
        return self if traits == self.traits else replace(self, traits=traits)

    def __hash__(self) -> int:
        """Every update hashes it several times, and these fields are quick and nearly enough."""
        return hash((self.layout.computation, self.tracked[0], self.settings.capacity))

    def __reduce__(self) -> tuple[Callable[..., "Spec"], tuple[object, ...], dict[str, object]]:
        """For the pickle of a tree's structure, as `jax.export` makes, which does not last.

        A trace cannot be pickled, so it is planned again. `covering` may have set traits.
        """
        return Spec.of, (self.metrics, self.settings), {"traits": self.traits}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def by_slot(self) -> list[Tracked]:
        """One metric for each stored flag."""
        return [
            next(x for x in self.tracked if x.slot == i)
            for i in range(1 + max(x.slot for x in self.tracked))
        ]

    @cached_property
    def slots(self) -> np.ndarray:
        """Of each output."""
        return np.array([x.slot for x in sorted(self.tracked, key=lambda x: x.output)], np.int32)

    @property
    def draws_groups(self) -> bool:
        """Whether its replicates draw groups, which the units of a `mean_over` are too."""
        return self.settings.n_resamples is not None and (
            self.settings.grouped or bool(self.plan.unit_ids)
        )

    @cached_property
    def free_axes(self) -> dict[str, int]:
        """How many leading axes of each argument may change in length from batch to batch."""
        inputs, free = self.plan.inputs, dict[str, int]()
        ndim = {x.name: 1 + len(x.row_shape) for x in self.settings.examples.arguments}
        for place, scope in enumerate(inputs.scopes):
            axes = 1 if place in dict(self.layout.buffered_weights) else scope.axes
            read = [
                (part.name, x.reader.depth)
                for x in inputs.each
                if x.scope == scope
                for part in x.source.leaf_sources
            ]
            filters = [(x.name, ndim[x.name]) for x in (*scope.masks, *scope.weights)]
            for name, depth in read + filters:
                free[name] = min(axes, depth, free.get(name, axes))
        return free

    def by_name(self, results: Sequence[Tree]) -> dict[str, Tree]:
        """From one result for each output."""
        return {x.name: results[x.output] for x in self.tracked}


def planned(metrics: Sequence[Metric], settings: Settings) -> Plan:
    stored = [in_first_format(x) if settings.first_format else x for x in metrics]
    return plan_for(stored, settings.examples.stand_ins())


def with_copied_options(metric: Metric) -> Metric:
    """With copies of its arrays and those of the metrics it wraps, safe from later writes."""
    for name, value in metric.options.items():
        if is_traced(value):
            raise ValueError(
                f"{name} of {metric.name} is traced, but an accumulator keeps its options for "
                "life. Pass a Python number, and track one partial for each value."
            )

    def copied(x: object) -> object:
        if isinstance(x, Metric):
            return with_copied_options(x)
        return np.array(jax.device_get(x)) if hasattr(x, "__array__") and not np.isscalar(x) else x

    fields = {x.name: getattr(metric, x.name) for x in dataclasses.fields(metric)}
    return replace(metric, **jax.tree.map(copied, fields))


# --------------------------------------------------------------------------------------------------
# What the stored numbers mean
# --------------------------------------------------------------------------------------------------


def meaning(spec: Spec) -> dict[str, object]:
    """All that two accumulators must share for their numbers to be added or exchanged."""
    settings, free = spec.settings, spec.free_axes
    always = {
        "metrics": [x.text for x in spec.by_slot],
        "row shapes": [x.row_shape[free.get(x.name, 1) - 1 :] for x in settings.examples.arguments],
        "capacity": settings.capacity,
        "n_resamples": settings.n_resamples,
        "precision": settings.precision,
    }
    # These are left out unless they are set, so that earlier checkpoints keep their hashes.
    optional = {
        "cell_masks": settings.by_cell,
        "grouped": settings.grouped,
        "namesakes": _namesakes(spec),
        "leaves": [tree.paths for tree in settings.examples.trees if tree],
    }
    return always | {name: value for name, value in optional.items() if value}


def _namesakes(spec: Spec) -> list[str]:
    """The caller's names for metrics whose sums nothing else tells apart."""
    outputs = spec.layout.computation.outputs
    return sorted(
        str(x.name)
        for x in spec.tracked
        if any(
            x.text == y.text and outputs[x.output].terms != outputs[y.output].terms
            for y in spec.tracked
        )
    )


@functools.lru_cache(maxsize=128)
def signatures(spec: Spec) -> UInt32[np.ndarray, "accepted 2"]:
    """The hash that is stored, and then any that an earlier release stored in its place."""
    accepted = [meaning(spec)]
    if "namesakes" in accepted[0]:
        accepted.append({name: x for name, x in accepted[0].items() if name != "namesakes"})
    digests = [hashlib.sha256(json.dumps(x, sort_keys=True).encode()).digest() for x in accepted]
    return np.stack([np.frombuffer(digest[:8], ">u4").astype(np.uint32) for digest in digests])


def check_alike(first: Spec, second: Spec, verb: str, ignored: Collection[str] = ()) -> None:
    """Refuse two accumulators whose numbers mean different things."""

    def described(spec: Spec) -> dict[str, object]:
        names = {x.name: x.text for x in spec.tracked}
        unset: dict[str, object] = {"cell_masks": False, "grouped": False, "leaves": []}
        return unset | meaning(spec) | {"names": names}

    ours, theirs = described(first), described(second)
    for what in (x for x in ours if x not in ("namesakes", *ignored)):
        if ours[what] != theirs[what]:
            raise ValueError(
                f"Cannot {verb} accumulators that differ in {what}: {ours[what]} against "
                f"{theirs[what]}. Create both with the same arguments"
                + ("." if first.draws_groups else ", apart from key.")
            )
    if not _same_per_row(first, second):
        raise ValueError(
            f"Cannot {verb} accumulators whose defined metrics share a name but not a per_row. "
            "Create both with the same metrics."
        )


def _same_per_row(first: Spec, second: Spec) -> bool:
    digests = [per_row_digests(x.layout.computation.terms) for x in (first, second)]
    if digests[0] != digests[1] and first.settings.examples != second.settings.examples:
        # A trace depends on the dtypes, so both are traced again on one example.
        again = (Spec.of(x.metrics, first.settings) for x in (first, second))
        digests = [per_row_digests(x.layout.computation.terms) for x in again]
    return digests[0] == digests[1]


def per_row_digests(terms: Iterable[Term]) -> list[str]:
    """Of the traces of the caller's functions among these terms."""
    terms = (x for term in terms for x in with_inner_terms(term))
    summaries = (x.summary.inner if isinstance(x.summary, Sliced) else x.summary for x in terms)
    return [x.per_row.trace.digest for x in summaries if isinstance(x, DefinedMeans)]
