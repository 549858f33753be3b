"""Pair models whose tables hold the same groups in other orders, or with other rows.

Two retrieval runs answer the same queries, each with documents of its own. A resample draws whole
queries, so it is enough to give the models common rows, of which each masks those that it lacks:

    first's ids    a a b         common rows    a a b b
    second's ids   b b a         first's        0 1 2 -
                                 second's       2 - 0 1
"""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import Data
from jaxmetrics._src.inputs.batch import Batch, Deferred, Incoming, Reading
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.ids import HostIds, on_device
from jaxmetrics._src.inputs.readers import reduced


class CommonRows(NamedTuple):
    rows: Int[np.ndarray, "models rows"]  # Where each model has them, or -1.
    ids: dict[str, Column]  # Their "groups", and any "strata".

    def mask_of_any(self, masks: Sequence[Column | None]) -> Column | None:
        """From each model's mask of its own rows."""
        given = [x.values for x in masks if x]
        if not given:
            return None
        kept = (reduced(x != 0)[own] & (own >= 0) for x, own in zip(given, self.rows, strict=True))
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
        return np.stack([x[own] for x, own in zip(by_model, rows, strict=True)])[
            holder, np.arange(len(holder))
        ]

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
            masks=(Reading(rows >= 0), *map(taken, x.masks)),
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
    first, values = each[0], functools.cache(lambda i: each[i].in_order())
    codes = []
    for i, (model, ids) in enumerate(zip(ids_by_model, each, strict=True)):
        if ids.missing is None and all(map(_numbered_alike, each, [first] * len(each))):
            codes.append(ids.codes)
            continue
        if strays := set(values(0)) ^ set(values(i)):
            stray: Hashable = min(strays, key=repr)
            has, lacks = (model, next(iter(ids_by_model)))[:: 1 if stray in values(i) else -1]
            raise ValueError(
                f"Model {has!r} has {stray!r} in {name}, but model {lacks!r} has not. A comparison "
                "is paired, so give every model the same ids."
            )
        places = ids.places_among(values(0))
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
    for of_model, own in zip(rows, slots, strict=True):
        of_model[places[np.searchsorted(distinct, own)]] = np.arange(len(own))
    return rows[:, (distinct >= 0)[np.argsort(places)]]


def _void_unless_equal(batch: Batch, pairs: Sequence[tuple[Data, Data]]) -> Batch:
    """Traced ids cannot move rows. Where they differ, they are a bad value, which gives NaN."""
    if any(np.shape(first) != np.shape(second) for first, second in pairs):
        raise ValueError(
            "The models have unlike numbers of rows, which cannot be matched by id inside jit. "
            "Call compare outside it, or put all the models on the same rows under a mask."
        )
    differ: Bool[jax.Array, " rows"] = jnp.stack([jnp.not_equal(*x).ravel() for x in pairs]).any(
        axis=0
    )
    check = Reading(np.ones(batch.length, bool), bad=differ)
    return replace(batch, filters=tuple(replace(x, masks=(*x.masks, check)) for x in batch.filters))
