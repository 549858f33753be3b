"""Ids of any type, such as those of groups, strata, slices and users, as numbers.

One id comes in many forms: a day as a `date` or a `datetime64` of any unit, and 7 as a NumPy
integer or as the 7.0 that `pd.concat` left. Results call it by its `id_name`, which is nearly what
the caller wrote. Whatever matches or hashes ids goes by its `identity`, which is the same for all.

`HostIds` numbers a column's ids: ["b", "a", "b"] may become the codes [0, 1, 0] and the distinct
ids ["b", "a"]. Ids in JAX arrays must be integers already, and `id_words` reads them.
"""

import datetime
import decimal
import enum
import hashlib
import itertools
import numbers
import uuid
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, UInt32

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray, HasDtype, PerRow
from jaxmetrics._src.inputs.call import entry_names
from jaxmetrics._src.inputs.columns import (
    Column,
    arrow_backing,
    as_column,
    decoded,
    is_floating,
    is_missing,
    is_text,
)
from jaxmetrics._src.inputs.readers import MISSING, Checks, reduced

# Ids of these types are their own identities, alone and in tuples.
_PLAIN = frozenset({str, int, bool, type(None), uuid.UUID})
_FLOATS = float, np.floating


@dataclass(frozen=True)
class HostIds:
    """Ids on the host, each as its place among the distinct ones."""

    name: str  # What errors call the column.
    codes: Int[np.ndarray, "rows *positions"]  # They mean nothing where an id is missing.
    missing: np.ndarray | None  # True where an id is missing, or None if none is.
    distinct: Sequence[Hashable] | np.ndarray  # In no particular order.
    categories: Sequence[Hashable] = ()  # A categorical has an order of its own, as age bands do.

    @classmethod
    def of(cls, name: str, ids: PerRow) -> Self:
        if isinstance(ids, cls):
            return ids
        if isinstance(ids, Column):
            ids = ids.values if ids.missing is None else np.ma.masked_array(ids.values, ids.missing)
        if len(columns := entry_names(ids) or []) == 1 and not isinstance(ids, Mapping):
            ids = ids[columns[0]]  # NumPy would lose the type of a frame's only column.
        codes, distinct, missing = _factorised(name, ids)
        if codes.ndim > 1 and codes.shape[-1] == 1:
            codes, missing = codes[..., 0], missing[..., 0]
        gaps = missing if missing.any() else None
        return cls(name, codes.astype(np.int32, copy=False), gaps, distinct, _categories(ids))

    @property
    def column(self) -> Column:
        return Column(self.name, self.codes, self.missing)

    def without_floats(self) -> Self:
        """With whole floats as integers. Other floats are measurements, unless they are categories.

        The codes stay, since distinct floats are distinct integers.
        """
        if self.categories:
            return self
        distinct = self.distinct
        if isinstance(distinct, np.ndarray) and distinct.dtype != object:
            if not is_floating(distinct):
                return self
            return replace(self, distinct=_whole(self.name, distinct))
        if not any(issubclass(kind, _FLOATS) for kind in set(map(type, distinct))):
            return self
        floats = {i: x for i, x in enumerate(distinct) if isinstance(x, _FLOATS) and x == x}
        integers = _whole(self.name, np.array([*floats.values()])).tolist()
        whole = dict(zip(floats, integers, strict=True))
        return replace(self, distinct=[whole.get(i, x) for i, x in enumerate(distinct)])

    def value(self, code: int) -> Hashable:
        return id_name(self.distinct[code])

    def examples(self) -> list[Hashable]:
        """An `identity` of each type, among the ids that are not missing."""
        used: Iterable[int] = range(len(self.distinct))
        if self.missing is not None:
            used = np.unique(self.codes[~self.missing])
        return list({type(x): x for x in (identity(self.distinct[i]) for i in used)}.values())

    def lasting_numbers(self) -> Int[np.ndarray, "rows *positions"]:
        """A number for each id that is the same in every batch: an integer itself, or else a hash.

        Checkpoints hold these numbers, so neither the hash nor an id's `identity` may change.
        """
        if isinstance(self.distinct, np.ndarray) and self.distinct.dtype.kind in "iub":
            return self.distinct.astype(np.int64)[self.codes] if len(self.distinct) else self.codes

        def number(x: Hashable) -> int:
            if isinstance(x, int) and -(2**63) <= x < 2**64:
                return x % 2**64
            return int.from_bytes(hashlib.blake2b(repr(x).encode(), digest_size=8).digest())

        table = [number(identity(x)) for x in self.distinct]
        return np.array(table or [0], np.uint64).view(np.int64)[self.codes]

    def in_order(self, counted: np.ndarray | None = None) -> tuple[Hashable, ...]:
        """The ids of the counted rows: sorted, or in a categorical's own order."""
        kept = np.ones(self.codes.shape, bool) if self.missing is None else ~self.missing
        codes = self.codes[kept if counted is None else kept & counted]
        names = [self.value(code) for code in np.flatnonzero(np.bincount(codes)).tolist()]
        return self._sorted(names)

    def renumbered(self, kept: np.ndarray) -> Self:
        """The ids of these rows, with codes that follow the order of `in_order`."""
        codes = self.codes[kept]
        present = np.flatnonzero(np.bincount(codes))
        values = self.distinct[present] if isinstance(self.distinct, np.ndarray) else None
        if values is not None and values.dtype.kind != "O" and not self.categories:
            order = np.argsort(values)  # Items may be many, and NumPy sorts these at once.
            distinct: Sequence[Hashable] | np.ndarray = values[order]
        else:
            places = {self.value(code): i for i, code in enumerate(present.tolist())}
            distinct = self._sorted(places)
            order = np.array([places[x] for x in distinct], np.intp)
        ranks = np.zeros(len(self.distinct), np.int32)
        ranks[present[order]] = np.arange(len(order))
        return replace(self, codes=ranks[codes], missing=None, distinct=distinct)

    def places_among(self, values: Sequence[Hashable]) -> Int[np.ndarray, "rows *positions"]:
        """Each id's place among `values`, or one past the last if it is not there."""
        places = {identity(x): i for i, x in enumerate(values)}
        table = [places.get(identity(x), len(values)) for x in self.distinct]
        return np.array([*table, len(values)], np.int32)[self.codes]

    def check_none_missing(self, counted: np.ndarray | None, cure: str) -> None:
        if self.missing is not None:
            gaps = self.missing if counted is None else self.missing & counted
            if gaps.any():
                raise ValueError(f"{self.name} has {MISSING}: row {reduced(gaps).argmax()}. {cure}")

    def _sorted(self, values: Iterable[Hashable]) -> tuple[Hashable, ...]:
        if not self.categories:
            return tuple(sorted(values, key=_sort_key))
        places = {identity(x): i for i, x in enumerate(self.categories)}

        def key(x: Hashable) -> tuple[Any, ...]:
            """Another model's table may have an id that is not among these categories."""
            place = places.get(identity(x))
            return (1, _sort_key(x)) if place is None else (0, place)

        return tuple(sorted(values, key=key))

    def rows(self, index: np.ndarray) -> Self:
        missing = None if self.missing is None else self.missing[index]
        return replace(self, codes=self.codes[index], missing=missing)


# --------------------------------------------------------------------------------------------------
# The forms of one id
# --------------------------------------------------------------------------------------------------


def id_name(x: Any) -> Hashable:
    """An id without the scalar type of its array library. A `datetime64` has no plainer form."""
    if type(x) in _PLAIN or isinstance(x, np.datetime64):
        return x
    if isinstance(x, np.timedelta64):
        return _duration(x)
    if hasattr(x, "as_py"):  # Arrow
        return x.as_py()
    if isinstance(x, tuple) and not _PLAIN.issuperset(map(type, x)):
        return getattr(x, "_make", tuple)(map(id_name, x))
    return x.item() if getattr(x, "ndim", None) == 0 else x


def identity(x: Any) -> Hashable:
    """The one form that an id has in every container and dtype. It is None for a missing one."""
    if type(x) in _PLAIN:
        return x
    x = _item_identity(x)
    if isinstance(x, float | decimal.Decimal) and abs(x) != np.inf and x == int(x):
        return int(x)
    return x.decode() if isinstance(x, bytes) and x.isascii() else x  # As NumPy's bytes are read.


def _item_identity(x: Any) -> Any:
    """Inside a tuple, Python's own numbers and bytes stay, since checkpoints hold their hashes."""
    if isinstance(x, tuple):
        if _PLAIN.issuperset(map(type, x)):
            return x
        return getattr(x, "_make", tuple)(map(_item_identity, x))
    if is_missing(x := id_name(x)):
        return None
    if isinstance(x, datetime.datetime | np.datetime64):
        return _moment(x)
    return _duration(x.to_timedelta64()) if hasattr(x, "to_timedelta64") else x


def _moment(x: Any) -> Hashable:
    """In UTC, and as the coarsest of a `date`, a `datetime` and nanoseconds that is exact."""
    if hasattr(x, "to_datetime64"):  # pandas
        x = x.to_datetime64()
    if isinstance(x, np.datetime64):
        rounded = x.astype("M8[us]")
        if rounded != x or not isinstance(rounded.item(), datetime.datetime):
            return x
        x = rounded.item()
    x = x.replace(tzinfo=None) - (x.utcoffset() or datetime.timedelta())
    return x.date() if x.time() == datetime.time() else x


def _duration(x: np.timedelta64) -> Hashable:
    """A `timedelta` where that is exact. Months and years have no fixed length."""
    exact = np.can_cast(x.dtype, "m8[us]", "same_kind") and x.astype("m8[us]") == x
    return x.astype("m8[us]").item() if exact else x


def id_kind(x: Any) -> str:
    """Ids of different kinds are never equal."""
    x = identity(x)
    if isinstance(x, datetime.date | np.datetime64):
        return "dates"
    if isinstance(x, datetime.timedelta | np.timedelta64):
        return "durations"
    if isinstance(x, numbers.Number):
        return "numbers"
    return "strings" if isinstance(x, str) else "tuples" if isinstance(x, tuple) else "objects"


def _sort_key(x: Any) -> tuple[Any, ...]:
    """Numbers come before strings, also inside the tuples that name a crossing."""
    if isinstance(x, tuple):
        return 2, tuple(map(_sort_key, x))
    if isinstance(x := identity(x), str):
        return 1, x
    if isinstance(x, datetime.date | np.datetime64):
        return 3, np.datetime64(x)
    if isinstance(x, datetime.timedelta | np.timedelta64):
        return 4, np.timedelta64(x)
    if isinstance(x, enum.Enum) and not isinstance(x, int):
        return 5, list(type(x)).index(x)
    return (6,) if x is None else (0, x)


def _whole(name: str, floats: np.ndarray) -> np.ndarray:
    """As integers, with 0 for NaN."""
    wide = np.where(floats == floats, floats, 0).astype(np.float64)
    if (wide != np.floor(wide)).any():
        raise not_integers(name, "floats")
    if (np.abs(wide) >= 2.0 ** min(jnp.finfo(floats.dtype).nmant + 1, 53)).any():
        raise ValueError(
            f"{name} holds floats too large for {floats.dtype} to tell neighbouring ids apart. "
            "Load the ids as integers or strings."
        )
    return wide.astype(np.int64)


# --------------------------------------------------------------------------------------------------
# Ids as columns
# --------------------------------------------------------------------------------------------------


def id_column(name: str, ids: PerRow) -> Column:
    """One id for each row. On the host, ids of any kind become codes from 0."""
    column = as_column(name, ids).squeezed() if on_device(ids) else HostIds.of(name, ids).column
    if column.ndim != 1:
        raise ValueError(f"{name} has shape {column.shape}. Pass one value per row.")
    return column


def on_device(ids: PerRow) -> bool:
    first = ids[0] if isinstance(ids, list | tuple) and ids else ids
    return isinstance(first, jax.Array)


def id_words(x: AnyArray, checks: Checks) -> UInt32[AnyArray, "rows 2"]:
    """A reader of integer ids as two words, which are the same whatever dtype held the id."""
    check_integers(checks.name, x)
    if x.dtype.itemsize > 4:
        high = x >> 32
    else:
        high = namespace(x).where(x < 0, -1, 0) if x.dtype.kind == "i" else x & x.dtype.type(0)
    return namespace(x).stack([high.astype(np.uint32), x.astype(np.uint32)], axis=-1)


def check_integers(name: str, x: HasDtype) -> None:
    if x.dtype.kind not in "iub":
        raise not_integers(name, "strings" if is_text(x) else "floats")


def not_integers(name: str, kind: str) -> ValueError:
    return ValueError(
        f"{name} holds {kind}, where ids are needed. Number them with integers: cast whole floats "
        "with .astype(int), and put measurements into bins."
    )


# --------------------------------------------------------------------------------------------------
# Numbering the ids in any container
# --------------------------------------------------------------------------------------------------


def _factorised(
    name: str, ids: PerRow
) -> tuple[np.ndarray, Sequence[Hashable] | np.ndarray, np.ndarray]:
    """Each id's place among the distinct ones, those, and which ids are missing."""
    backing = arrow_backing(ids)
    if (listed := decoded(backing)) is not backing:
        ids = listed
    # pandas does it without making an object of every string.
    if hasattr(ids, "factorize") and not _holds_lists(ids):
        codes, uniques = ids.factorize()
        return *_merged(np.maximum(codes, 0), np.asarray(uniques)), codes < 0
    if (objects := _as_objects(ids)) is not None:
        return _factorised_objects(objects)
    if getattr(dates := _as_dates(ids), "ndim", 0):
        values, missing = dates, np.isnat(dates)
    else:
        column = as_column(name, ids)
        values = np.asarray(column.values)
        missing = (values != values) | (False if column.missing is None else column.missing)
    if values.dtype.kind in "iu" and values.size:
        least, most = int(values.min()), int(values.max())
        if most - least < 4 * values.size and most < 2**63:  # Counting is quicker than sorting.
            offsets = values.astype(np.int64) - least
            occurs = np.bincount(offsets.ravel()) > 0
            places = np.cumsum(occurs, dtype=np.int32) - 1
            return places[offsets], np.flatnonzero(occurs) + least, missing
    distinct, codes = np.unique(values, return_inverse=True)
    return codes.reshape(values.shape), distinct, missing


def _factorised_objects(
    objects: np.ndarray,
) -> tuple[np.ndarray, Sequence[Hashable] | np.ndarray, np.ndarray]:
    items = [None if x is np.ma.masked else x for x in objects.ravel().tolist()]
    places = {x: i for i, x in enumerate(dict.fromkeys(items))}
    codes = np.fromiter(map(places.__getitem__, items), np.int32, len(items)).reshape(objects.shape)
    missing = np.array([is_missing(id_name(x)) for x in places], bool)[codes]
    return *_merged(codes, list(places)), missing


def _merged(
    codes: np.ndarray, distinct: Sequence[Any] | np.ndarray
) -> tuple[np.ndarray, Sequence[Hashable] | np.ndarray]:
    """With one code for objects that have one identity, though Python holds them unequal."""
    if isinstance(distinct, np.ndarray) and distinct.dtype != object:
        return codes, distinct
    types = set(map(type, distinct))
    if any(issubclass(kind, tuple) for kind in types):
        tuples = (x for x in distinct if isinstance(x, tuple))
        if _PLAIN.issuperset(map(type, itertools.chain.from_iterable(tuples))):
            return codes, distinct
    elif len(types) == 1 or types <= _PLAIN:
        return codes, distinct
    firsts: dict[Hashable, int] = {}
    first = [firsts.setdefault(identity(x), i) for i, x in enumerate(distinct)]
    kept, places = np.unique(first, return_inverse=True)
    return places[codes], [distinct[i] for i in kept.tolist()]


def _as_objects(ids: PerRow) -> np.ndarray | None:
    """UUIDs and the like, which no metric would take, and lists, which NumPy may round."""
    if isinstance(ids, list | tuple):
        first = (x for x in ids[:1] if not np.isscalar(x))  # NumPy's scalars may pass for arrays.
        nested = any(isinstance(x, list) or hasattr(x, "__array__") for x in first)
        return None if nested else np.fromiter(ids, object)
    if hasattr(ids, "detach") or (array := np.asarray(ids)).dtype.kind != "O" or not array.ndim:
        return None
    if _holds_lists(array.flat):
        return None
    if np.ma.is_masked(ids):
        return np.where(np.ma.getmaskarray(ids), np.array(None), array)
    return array


def _holds_lists(ids: Any) -> bool:
    """Whether a column has a list in each row, with an id for each position."""
    return any(isinstance(x, list | np.ndarray) for x in itertools.islice(ids, 1))


def _as_dates(ids: PerRow) -> Any:
    if isinstance(ids, list | tuple) or hasattr(ids, "detach"):
        return None
    array = np.ma.asarray(ids)
    if array.dtype.kind not in "Mm":
        return None
    return np.where(np.ma.getmaskarray(array), np.array("NaT", array.dtype), array.data)


def _categories(ids: PerRow) -> list[Hashable]:
    """Those of a pandas categorical, a polars `Enum` or an ordered Arrow dictionary."""
    ids = arrow_backing(ids)
    if getattr(getattr(ids, "type", None), "ordered", False):
        whole = ids.combine_chunks() if hasattr(ids, "chunks") else ids
        return whole.dictionary.to_pylist()
    listed: Any = getattr(getattr(ids, "dtype", None), "categories", None)
    return listed.to_list() if hasattr(listed, "to_list") else []
