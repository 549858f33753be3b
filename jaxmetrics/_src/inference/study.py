"""A study is the models' data, read and checked, with the choice of how to resample it.

`planned_models` plans each model's metrics, and `read_study`, near the end of this file, makes a
`Study` of the plans. It answers three questions, and each has a section:

- What does a resample draw? Rows, groups or blocks, perhaps within strata. They depend on the rows'
  ids and the mask, and on no prediction, which is why two calls with one key are paired.
- Which rows of one model go with which of another? Those in the same position, unless the models'
  tables hold ids of their own.
- Which models can share compiled code? Those that differ only in their numbers form a stack.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmetrics._src.core.limits import check_count, warn
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray, Data, PerRow, bind
from jaxmetrics._src.engine.computation import Computation
from jaxmetrics._src.engine.metric import Metric, call_data
from jaxmetrics._src.engine.plan import Plan, plan_for, row_needs
from jaxmetrics._src.inputs.arguments import flag
from jaxmetrics._src.inputs.batch import (
    Batch,
    Deferred,
    Encoded,
    Incoming,
    batch_of_columns,
    fine_bucket,
    padded,
)
from jaxmetrics._src.inputs.call import CallData, Shared, entry, has_entry
from jaxmetrics._src.inputs.columns import Column, common_length
from jaxmetrics._src.inputs.ids import HostIds, id_column, on_device
from jaxmetrics._src.inputs.readers import ranked, reduced, row_mask
from jaxmetrics._src.inputs.slicers import ListedSlices, UnitIds
from jaxmetrics._src.metrics.wrappers import reads_whole_units
from jaxmetrics._src.sampling.categories import CategorySampler
from jaxmetrics._src.sampling.samplers import (
    FEW_DRAWS,
    BlockSampler,
    Codes,
    GroupSampler,
    Population,
    RowSampler,
    Sampler,
    SamplingFrame,
    StratifiedSampler,
    straying_rows,
)
from jaxmetrics._src.summaries.base import Need

# --------------------------------------------------------------------------------------------------
# What a resample draws
# --------------------------------------------------------------------------------------------------


_NESTING_CURES = {
    "groups": "A group is drawn whole, so give all its rows the same stratum.",
    "units": "A unit of mean_over is drawn whole, so groups and strata must not split one.",
}


class PopulationData(NamedTuple):
    """All that a key's resamples depend on. No prediction is in it, and no metric's own mask."""

    n_rows: np.int32  # Any more are padding.
    mask: Batch | None  # The rows that exist, or None for all.
    ids: dict[str, Batch]  # Under the names that `sampling_ids` gives them.

    @classmethod
    def of(cls, n_rows: int, mask: Column | None, ids: Mapping[str, Column]) -> Self:
        by_name = {name: batch_of_columns([(x, ranked)], mask) for name, x in ids.items()}
        kept = batch_of_columns([(mask, bind(row_mask, ndim=1))], mask) if mask else None
        population = cls(np.int32(n_rows), kept, by_name)
        _check_nesting(ids, population.host_mask)
        return population

    @property
    def host_mask(self) -> Bool[np.ndarray, " rows"] | None:
        """None if only the device knows it."""
        if self.mask is None:
            return np.broadcast_to(True, int(self.n_rows))
        (mask,) = self.mask.filters[0].masks
        return None if isinstance(mask, Deferred) else mask.value[: self.n_rows]

    def frame(
        self, sampler: Sampler, length: int, codes: Codes = ()
    ) -> tuple[SamplingFrame, Array]:
        """Inside a program: the units that can be drawn, and which rows exist."""
        mask = jnp.arange(length, dtype=jnp.int32) < self.n_rows
        ids = {name: batch.checked_rows() for name, batch in self.ids.items()}
        sound = jnp.array(True)
        for rows, valid in [*ids.values(), *([self.mask.checked_rows()] if self.mask else [])]:
            mask, sound = mask & rows.mask, sound & valid
        keys = {name: rows.values[0] for name, (rows, _) in ids.items()}
        frame = sampler.frame(Population(mask, keys, codes))
        return frame._replace(sound=sound & frame.sound), mask


def sampling_ids(
    data: CallData, unit_ids: Sequence[Hashable], strata: PerRow | None, groups: PerRow | None
) -> dict[str, Column]:
    """The "strata" and the "groups" to draw by, and then any units that must lie within groups.

    The units of `mean_over` are the groups, unless others are given. Of several, the fewest are.
    """
    given = {"strata": data.resolved(strata), "groups": data.resolved(groups)}
    for name, ids in given.items():
        data.shared.row_order.check(name, ids)
    columns = {name: id_column(name, ids) for name, ids in given.items() if ids is not None}
    units = [data.column(UnitIds(key)) for key in unit_ids]
    units.sort(key=lambda x: x.values.max(initial=0) if x.on_host else 0)
    if units and groups is None:
        columns["groups"] = units.pop(0)
    return columns | {f"unit {i}": x for i, x in enumerate(units)}


def _check_nesting(ids: Mapping[str, Column], counted: np.ndarray | None) -> None:
    """Refuse host groups that span strata, and units that span groups. A program makes them NaN."""
    for name, inner in ids.items():
        if name == "strata":
            continue
        # Groups lie within strata, and the units of a `mean_over` within groups.
        outer = ids.get("strata" if name == "groups" else "groups")
        if outer is None or counted is None or not (inner.on_host and outer.on_host):
            continue
        if rows := straying_rows(np.asarray(inner.values), np.asarray(outer.values), counted):
            raise ValueError(
                f"Rows {rows[0]} and {rows[1]} share an id in {inner.name} but not in "
                f"{outer.name}. " + _NESTING_CURES["groups" if inner.name == "groups" else "units"]
            )


def units_within_slices(
    models: Sequence[tuple[CallData, Plan]], ids: Mapping[str, Column], counted: np.ndarray | None
) -> bool:
    """Whether it is known that every unit and stratum lies within one slice, for all the models."""
    codes, *of_others = (_slice_codes(data, plan) for data, plan in models)
    if not codes or any(x.ndim > 1 for x in codes):
        return False
    pairs = (pair for of_model in of_others for pair in zip(codes, of_model, strict=False))
    if not all(_known_to_be_equal(*pair) for pair in pairs):
        return False
    if (widest := ids.get("strata") or ids.get("groups")) is None:
        return True
    if counted is None or not all(isinstance(x, np.ndarray) for x in (widest.values, *codes)):
        return False
    return not any(straying_rows(np.asarray(widest.values), np.asarray(x), counted) for x in codes)


def _slice_codes(data: CallData, plan: Plan) -> list[AnyArray]:
    """Each observation's slice, for every `per` in the plan."""
    sources = (x.source for x in plan.inputs.each)
    return [data.column(x).values for x in sources if isinstance(x, ListedSlices)]


def _known_to_be_equal(first: AnyArray, second: AnyArray) -> bool:
    on_host = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return first is second or (on_host and np.array_equal(first, second))


def sampler_for(
    population: PopulationData,
    ids: Mapping[str, Column],
    length: int,
    block_size: int | None,
    *,
    in_place: bool = False,
    lists_rows: bool = False,
) -> Sampler:
    """For `length` rows, padding included. The last two options change no count.

    With `in_place` the rows keep their order, and with `lists_rows` a resample lists its draws.
    Blocks are listed whenever the rows stay in place, since a function of a series reads its order.
    """
    if block_size is not None:
        if ids:
            raise ValueError(
                f"block_size does not work with {' or '.join(x.name for x in ids.values())}. "
                "Blocks are for one series in time order; for several independent series, pass "
                "groups alone."
            )
        block_size = check_count("block_size", block_size, most=max(int(population.n_rows), 1))
        return BlockSampler(length, block_size, lists_rows=in_place)

    counted, masked = population.host_mask, population.mask is not None
    units: Sampler
    # A number of units that only the device knows is taken for 0, since it may be few.
    if groups := ids.get("groups"):
        known = groups.on_host and counted is not None
        n_groups = int(np.count_nonzero(np.bincount(groups.values[counted]))) if known else 0
        room = min(fine_bucket(_room(groups, length)), length)
        units = GroupSampler(room, may_be_few=n_groups <= FEW_DRAWS)
    elif "strata" in ids:
        units = RowSampler(length, masked=True, in_place=True)
    else:
        n_rows = 0 if counted is None else int(counted.sum()) if masked else len(counted)
        units = RowSampler(length, n_rows <= FEW_DRAWS, masked, in_place, lists_rows)
    return StratifiedSampler(units, lists_rows) if "strata" in ids else units


def sampler_of_kinds(
    plans: Sequence[Plan], batches: Sequence[Batch], ids: Mapping[str, Column], n_rows: int
) -> Sampler | None:
    """One that draws how many rows there are of each kind, if that is possible and quicker."""
    # One row can stand for all of its kind only if it is one observation, and they weigh the same.
    alike = all(x.uniform and x.axes == 1 for batch in batches for x in batch.filters)
    if not alike or "groups" in ids or any(term.inner for term in plans[0].computation.terms):
        return None
    levels = [x.levels for plan in plans for x in plan.inputs.each]
    strata = _room(ids["strata"], batches[0].length) if "strata" in ids else 1
    return CategorySampler.if_quicker(levels, 1 << (strata - 1).bit_length(), n_rows)


def _room(ids: Column, length: int) -> int:
    """No fewer than the distinct ids."""
    return int(ids.values.max(initial=0)) + 1 if ids.on_host else length


# --------------------------------------------------------------------------------------------------
# Pair models whose tables hold the same groups in other orders, or with other rows.
#
# Two retrieval runs answer the same queries, each with documents of its own. A resample draws whole
# queries, so it is enough to give the models common rows, of which each masks those that it lacks:
#
#     first's ids    a a b         common rows    a a b b
#     second's ids   b b a         first's        0 1 2 -
#                                  second's       2 - 0 1
# --------------------------------------------------------------------------------------------------


class CommonRows(NamedTuple):
    rows: Int[np.ndarray, "models rows"]  # Where each model has them, or -1.
    ids: dict[str, Column]  # Their "groups", and any "strata".

    def mask_of_any(self, masks: Sequence[Column | None]) -> Column | None:
        """From each model's mask of its own rows."""
        given = [x.values for x in masks if x]
        if not given:
            return None
        kept = (
            reduced(x != 0)[places] & (places >= 0)
            for x, places in zip(given, self.rows, strict=True)
        )
        return Column("mask", functools.reduce(operator.or_, kept))


def paired_by_id(
    ids_by_model: Mapping[Any, Mapping[str, Data]],
    batches: Sequence[Batch],
    check_each: Callable[[], None],
) -> tuple[list[Batch], CommonRows | None]:
    """The batches on common rows, and those rows, or None if no row had to move.

    Each model's ids go by what errors call them: "strata", "groups", or the name of a unit's entry.
    `check_each` refuses any that would be wrong for one model alone.
    """
    first, *others = ids_by_model.values()
    differing = [name for name in first if any(x[name] is not first[name] for x in others)]
    if is_traced([x[name] for x in ids_by_model.values() for name in differing]):
        pairs = [(first[name], x[name]) for x in others for name in differing]
        return [_void_unless_equal(batch, pairs) for batch in batches], None
    codes = {name: _common_codes(name, ids_by_model) for name in (first if differing else ())}
    if all(np.array_equal(x, by_model[0]) for by_model in codes.values() for x in by_model):
        return list(batches), None

    check_each()
    strata, units = codes.get("strata"), [name for name in codes if name != "strata"]
    if not units:
        raise ValueError(
            "The models' tables differ in their strata. Rows are paired by position, so put them "
            "in one order, or pass groups= with the name of an id for each row."
        )
    drawn = "groups" if "groups" in codes else min(units, key=lambda name: codes[name][0].max())
    for name in codes:
        _check_same_groups(name, drawn, list(ids_by_model), codes)
    rows = _rows_in_common(codes[drawn])
    holder = (rows >= 0).argmax(axis=0)  # For each common row, a model that has it.

    def common(by_model: Sequence[np.ndarray]) -> np.ndarray:
        moved = np.stack([x[places] for x, places in zip(by_model, rows, strict=True)])
        return moved[holder, np.arange(len(holder))]

    columns = {"groups": Column(drawn, common(codes[drawn]))}
    if strata:
        columns["strata"] = Column("strata", common(strata))
    return list(map(on_rows, batches, rows)), CommonRows(rows, columns)


def on_rows(batch: Batch, rows: Int[np.ndarray, " rows"]) -> Batch:
    """The batch with these of its rows, where -1 stands for a masked one."""

    def taken(source: Incoming) -> Incoming:
        if isinstance(source, Deferred):
            return replace(source, x=source.x[np.maximum(rows, 0)])
        return jax.tree.map(lambda x: x[np.maximum(rows, 0)], source)

    filters = tuple(
        replace(
            x,
            masks=(Encoded(rows >= 0), *map(taken, x.masks)),
            weights=tuple(map(taken, x.weights)),
            uniform=False,
        )
        for x in batch.filters
    )
    return replace(batch, inputs=tuple(map(taken, batch.inputs)), filters=filters, length=len(rows))


def _common_codes(
    name: str, ids_by_model: Mapping[Any, Mapping[str, Data]]
) -> list[Int[np.ndarray, " rows"]]:
    """Each model's ids in the first one's numbering. A missing id, of a masked row, is -1."""
    given = (x[name] for x in ids_by_model.values())
    each = [HostIds.of(name, jax.device_get(x) if on_device(x) else x) for x in given]
    if all(_numbered_alike(ids, each[0]) for ids in each):
        return [ids.codes for ids in each]

    by_model = [ids.in_order() for ids in each]
    first_model, first_values, of_first = next(iter(ids_by_model)), by_model[0], set(by_model[0])
    codes = []
    for model, ids, values in zip(ids_by_model, each, map(set, by_model), strict=True):
        if strays := values ^ of_first:
            stray: Hashable = min(strays, key=repr)
            has, lacks = (model, first_model) if stray in values else (first_model, model)
            raise ValueError(
                f"Model {has!r} has {stray!r} in {name}, but model {lacks!r} has not. A comparison "
                "is paired, so give every model the same ids."
            )
        places = ids.places_among(first_values)
        codes.append(places if ids.missing is None else np.where(ids.missing, -1, places))
    return codes


def _numbered_alike(first: HostIds, second: HostIds) -> bool:
    """A quick test, which spares making a Python object of every id."""
    arrays = isinstance(first.distinct, np.ndarray) and isinstance(second.distinct, np.ndarray)
    return arrays and first.missing is None and np.array_equal(first.distinct, second.distinct)  # type: ignore[arg-type]


def _check_same_groups(
    name: str, drawn: str, models: Sequence[Any], codes: Mapping[str, Sequence[np.ndarray]]
) -> None:
    """Refuse a unit that is in other groups, or a group in other strata, from model to model."""
    pairs = (np.stack(x, axis=1) for x in zip(codes[name], codes[drawn], strict=True))
    first, *others = (np.unique(x[(x >= 0).all(axis=1)], axis=0) for x in pairs)
    for model, links in zip(models[1:], others, strict=True):
        if not np.array_equal(first, links):
            raise ValueError(
                f"{name} and {drawn} go together differently for the models {models[0]!r} and "
                f"{model!r}. Their rows differ, so pass each as the name of an entry."
            )


def _rows_in_common(groups: Sequence[np.ndarray]) -> Int[np.ndarray, "models rows"]:
    """A group's k-th rows in all the models make one row. The first model's keep their order."""
    longest, slots = max(map(len, groups)), []
    for codes in groups:
        order = np.argsort(codes, kind="stable")
        within = np.empty(len(codes), np.int64)
        within[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
        slots.append(codes.astype(np.int64) * longest + within)
    distinct, first_seen = np.unique(np.concatenate(slots), return_index=True)
    places = np.argsort(np.argsort(first_seen))
    rows = np.full((len(groups), len(distinct)), -1)
    for of_model, its_slots in zip(rows, slots, strict=True):
        of_model[places[np.searchsorted(distinct, its_slots)]] = np.arange(len(its_slots))
    return rows[:, (distinct >= 0)[np.argsort(places)]]


def _void_unless_equal(batch: Batch, pairs: Sequence[tuple[Data, Data]]) -> Batch:
    """Traced ids cannot move rows. Where they differ, they are a bad value, which gives NaN."""
    if any(np.shape(first) != np.shape(second) for first, second in pairs):
        raise ValueError(
            "The models have unlike numbers of rows, which cannot be matched by id inside jit. "
            "Call compare outside it, or put all the models on the same rows under a mask."
        )
    differs_by_pair = jnp.stack([jnp.not_equal(*x).ravel() for x in pairs])
    check = Encoded(np.ones(batch.length, bool), bad=differs_by_pair.any(axis=0))
    return replace(batch, filters=tuple(replace(x, masks=(*x.masks, check)) for x in batch.filters))


# --------------------------------------------------------------------------------------------------
# The study
# --------------------------------------------------------------------------------------------------


UNNAMED = object()  # The one model of a `bootstrap`.


class RowArguments(NamedTuple):
    """The options of a call that run along the rows. With a table they may be entries' names."""

    sample_weight: PerRow | None = None
    mask: PerRow | None = None
    strata: PerRow | None = None
    groups: PerRow | None = None
    block_size: int | None = None
    pairable: bool = True
    slice_codes: np.ndarray | None = None  # Each row's subgroup, for the metrics of `per_code`.

    @property
    def needs(self) -> list[Need]:
        """Strata and blocks ask for nothing, since a resample keeps as many rows as the data."""
        needs = row_needs(weights=self.sample_weight is not None, mask=self.mask is not None)
        return needs if self.groups is None else [*needs, Need("fewer rows", "groups=")]


Model: TypeAlias = tuple[CallData, Plan]  # One model's arguments, and what is computed of them.


@dataclass(frozen=True)
class Design:
    """The static part of a study, which is the key of its programs."""

    computations: tuple[Computation, ...]  # One for each stack of models.
    levels: tuple[tuple[int | None, ...], ...]  # The `levels` of each of their inputs.
    sampler: Sampler
    # Whether no unit and no stratum spans two slices, so that each slice is a study of its own.
    units_within_slices: bool


class Study(NamedTuple):
    """All that the programs of a bootstrap are given, but for the key."""

    design: Design
    stacks: list[list[Batch]]  # A batch for each model. Those of a stack share compiled code.
    population: PopulationData  # What the sampler draws from.
    places: list[int]  # Where each model stands when the stacks are laid end to end.
    paired_by_id: bool  # And not by position.


def planned_models(
    metrics: Collection[Metric],
    given: Mapping[Any, Sequence[Data]],
    options: RowArguments,
    shared: Shared,
) -> dict[Any, Model]:
    """`given` holds each model's arguments, under the name that errors give the model."""
    if len(given) > 1 and isinstance(options.mask, str):
        shared.same_mask = not any(has_entry(x[-1], options.mask) for x in given.values())

    def planned(name: object, data: CallData) -> Model:
        with blaming(name):
            return data, plan_for(metrics, data)

    models, label_counts = {}, set()  # How many classes and slices were known after each model.
    for name, arguments in given.items():
        data = call_data(metrics, arguments, options.sample_weight, options.mask, shared)
        if options.slice_codes is not None:
            data = data.with_slice_codes(options.slice_codes)
        models[name] = planned(name, data)
        label_counts.add(sum(map(len, shared.labels.values())))
    if len(label_counts) == 1:  # The classes did not grow after the first model.
        return models
    # A later model predicted a class that the earlier ones must have a place for too.
    return {name: planned(name, data) for name, (data, _) in models.items()}


def read_study(models: Mapping[Any, Model], options: RowArguments) -> Study:
    """Read each model's columns, pair their rows, choose the sampler, and stack the models."""
    batches = []
    for name, (data, plan) in models.items():
        with blaming(name):
            batches.append(plan.batch_of(data))
    batches, moved = _paired(models, options, batches)
    *_, (data, plan) = models.values()  # Unless rows moved, any one model's ids will do.
    masks = [x.mask for x, _ in models.values()]
    if moved:
        n_rows, ids, mask = batches[0].length, moved.ids, moved.mask_of_any(masks)
    else:
        n_rows = _common_rows(models)
        ids = sampling_ids(data, plan.unit_ids, options.strata, options.groups)
        common_length([data.column(plan.inputs.each[0].source), *ids.values()])
        mask = data.mask if data.shared.same_mask else _mask_of_any(masks)
    population = PopulationData.of(n_rows, mask, ids)
    within = (
        options.block_size is None
        and not moved
        and units_within_slices(list(models.values()), ids, population.host_mask)
    )

    # Padding lets data of a similar length reuse the programs. A caller's function must not see it.
    plans, opaque = [x for _, x in models.values()], plan.computation.opaque
    if not opaque:
        by_row = batches, population.mask, population.ids
        batches, padded_mask, padded_ids = padded(by_row, fine_bucket)
        population = population._replace(mask=padded_mask, ids=padded_ids)
    lists_rows = any(term.summary.needs_draws for term in plan.computation.terms)
    sampler = sampler_for(
        population,
        ids,
        batches[0].length,
        options.block_size,
        in_place=opaque,
        lists_rows=lists_rows,
    )
    if not flag({"pairable": options.pairable}, "pairable") and options.block_size is None:
        sampler = sampler_of_kinds(plans, batches, ids, n_rows) or sampler

    stacks = _stacks(plans, batches)
    stack_plans = [plans[members[0]] for members in stacks]
    levels = tuple(tuple(x.levels for x in plan.inputs.each) for plan in stack_plans)
    design = Design(tuple(plan.computation for plan in stack_plans), levels, sampler, within)
    places = np.argsort([i for members in stacks for i in members]).tolist()
    stacked = [[batches[i] for i in members] for members in stacks]
    return Study(design, stacked, population, places, moved is not None)


def _stacks(plans: Sequence[Plan], batches: Sequence[Batch]) -> list[list[int]]:
    """The models that differ only in their numbers, and so are compiled once, by their places."""
    stacks: dict[Hashable, list[int]] = {}
    for i, (plan, batch) in enumerate(zip(plans, batches, strict=True)):
        leaves, structure = jax.tree.flatten(batch)
        types = ((np.shape(x), getattr(x, "dtype", None)) for x in leaves)
        stacks.setdefault((plan.computation, structure, *types), []).append(i)
    return list(stacks.values())


def _mask_of_any(masks: Sequence[Column | None]) -> Column:
    """Of the rows that any model keeps, wholly or partly."""
    kept = (reduced(x.values != 0) for x in masks if x)
    return Column("mask", functools.reduce(operator.or_, kept))


def _paired(
    models: Mapping[Any, Model], options: RowArguments, batches: list[Batch]
) -> tuple[list[Batch], CommonRows | None]:
    """`paired_by_id`, if the models' own tables hold ids. Each model's are checked as if alone."""
    (data, plan), *others = models.values()
    given = {"strata": options.strata, "groups": options.groups}
    names = {*plan.unit_ids, *(x for x in given.values() if isinstance(x, str))}
    if not any(has_entry(x.given[-1], name) for x, _ in others for name in names):
        return batches, None
    ids_by_model = {}
    for name, (data, plan) in models.items():
        with blaming(name):
            ids_by_model[name] = {k: data.resolved(x) for k, x in given.items() if x is not None}
            ids_by_model[name] |= {repr(key): entry(data.given, key) for key in plan.unit_ids}
    check_each = functools.partial(_check_ids, models, options)
    return paired_by_id(ids_by_model, batches, check_each)


def _check_ids(models: Mapping[Any, Model], options: RowArguments) -> None:
    for name, (data, plan) in models.items():
        with blaming(name):
            ids = sampling_ids(data, plan.unit_ids, options.strata, options.groups)
            n_rows = common_length([data.column(plan.inputs.each[0].source), *ids.values()])
            on_host = {k: replace(x, values=jax.device_get(x.values)) for k, x in ids.items()}
            PopulationData.of(n_rows, data.mask, on_host)


@contextlib.contextmanager
def blaming(model: object) -> Iterator[None]:
    """Name the model, if it has a name, in errors about its data."""
    try:
        yield
    except ValueError as error:
        if model is UNNAMED:
            raise
        raise ValueError(f"Model {model!r}: {error}") from None


def _common_rows(models: Mapping[Any, Model]) -> int:
    """The number of rows, which must be the same for all the models."""
    (first, rows), *others = (
        (name, len(data.column(plan.inputs.each[0].source).values))
        for name, (data, plan) in models.items()
    )
    for name, its_rows in others:
        if its_rows != rows:
            raise ValueError(
                f"Model {name!r} has {its_rows} rows, but model {first!r} has {rows}. A comparison "
                "is paired, so every model needs one entry for each of the same rows."
            )
    return rows


def warn_of_unequal_rows(
    models: Mapping[Any, Model], metrics: Mapping[str, Metric], n_common_rows: int
) -> None:
    """A `mean_over` pairs tables by its units, which does not pair the rows of other metrics."""
    by_row = [name for name, metric in metrics.items() if not reads_whole_units(metric)]
    for name, (data, plan) in models.items() if by_row else ():
        if len(data.column(plan.inputs.each[0].source).values) < n_common_rows:
            warn(
                f"Model {name!r} has fewer rows of some unit than another, so {by_row[0]!r} scores "
                "them on different rows. Their difference then reflects which rows each has. To "
                "compare like with like, give them the same rows, or take its mean_over too."
            )
            return


def warn_of_unequal_masks(models: Mapping[Any, Model]) -> bool:
    """Whether the models' own masks may keep different rows. If the host sees it, it warns."""
    (first, (first_data, first_plan)), *others = models.items()
    unknown = False
    for name, (data, plan) in others:
        for ours, theirs in zip(first_plan.inputs.scopes, plan.inputs.scopes, strict=False):
            for a, b in zip(first_data.masks_of(ours), data.masks_of(theirs), strict=False):
                if a.values is b.values:
                    continue
                if not (a.on_host and b.on_host):
                    unknown = True
                elif not np.array_equal(a.values != 0, b.values != 0):
                    warn(
                        f"Models {first!r} and {name!r} are scored on different rows, since their "
                        f"{a.name} differs. Their difference then reflects which rows each keeps. "
                        "To compare like with like, pass one mask of the rows that they all have."
                    )
                    return True
    return unknown
