"""Ids of any type, such as those of groups, strata, slices and users, as numbers."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Int, UInt32

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray, HasDtype, PerRow
from jaxmetrics._src.inputs.columns import Column, as_column, is_missing, is_text
from jaxmetrics._src.inputs.readers import MISSING, Checks, reduced


@dataclass(frozen=True)
class HostIds:
    """Ids on the host, each as its place among the distinct ones."""

    name: str
    codes: Int[np.ndarray, "rows *positions"]  # They mean nothing where an id is missing.
    missing: np.ndarray | None
    distinct: Sequence[Hashable] | np.ndarray  # In no particular order.
    categories: Sequence[Hashable] = ()  # A categorical has an order of its own, as age bands do.

    @classmethod
    def of(cls, name: str, ids: PerRow) -> Self:
        if isinstance(ids, cls):
            return ids
        if isinstance(ids, Column):
            ids = ids.values if ids.missing is None else np.ma.masked_array(ids.values, ids.missing)
        codes, distinct, missing = _factorised(name, ids)
        if codes.ndim > 1 and codes.shape[-1] == 1:
            codes, missing = codes[..., 0], missing[..., 0]
        found = missing if missing.any() else None
        return cls(name, codes.astype(np.int32, copy=False), found, distinct, _categories(ids))

    @property
    def column(self) -> Column:
        return Column(self.name, self.codes, self.missing)

    @property
    def are_floats(self) -> bool:
        sample = self.distinct[:1] if isinstance(self.distinct, np.ndarray) else self.distinct
        floats = (isinstance(x, float | np.floating) and x == x for x in sample)
        return not self.categories and any(floats)

    def value(self, code: int) -> Hashable:
        x = self.distinct[code]
        return x.item() if isinstance(x, np.number | np.bool_ | np.str_) else x

    def in_order(self, counted: np.ndarray | None = None) -> tuple[Hashable, ...]:
        """The ids of the counted rows: sorted, or in a categorical's own order."""
        kept = np.ones(self.codes.shape, bool) if self.missing is None else ~self.missing
        codes = self.codes[kept if counted is None else kept & counted]
        found = [self.value(code) for code in np.flatnonzero(np.bincount(codes)).tolist()]
        return self._sorted(found)

    def renumbered(self, kept: np.ndarray) -> Self:
        """The ids of these rows, with codes that follow the order of `in_order`."""
        codes = self.codes[kept]
        present = np.flatnonzero(np.bincount(codes))
        values = (
            np.asarray(self.distinct)[present] if isinstance(self.distinct, np.ndarray) else None
        )
        if values is not None and values.dtype.kind != "O" and not self.categories:
            order = np.argsort(values)  # Items may be many, and NumPy sorts these at once.
            distinct: Sequence[Hashable] | np.ndarray = values[order]
        else:
            found = {self.value(code): i for i, code in enumerate(present.tolist())}
            distinct = self._sorted(found)
            order = np.array([found[x] for x in distinct], np.intp)
        ranks = np.zeros(len(self.distinct), np.int32)
        ranks[present[order]] = np.arange(len(order))
        return replace(self, codes=ranks[codes], missing=None, distinct=distinct)

    def places_among(self, values: Sequence[Hashable]) -> Int[np.ndarray, "rows *positions"]:
        """Each id's place among `values`, or one past the last if it is not there."""
        places = {x: i for i, x in enumerate(values)}
        table = [places.get(self.value(code), len(values)) for code in range(len(self.distinct))]
        return np.array([*table, len(values)], np.int32)[self.codes]

    def check_none_missing(self, counted: np.ndarray | None, cure: str) -> None:
        if self.missing is not None:
            found = self.missing if counted is None else self.missing & counted
            if found.any():
                raise ValueError(
                    f"{self.name} has {MISSING}: row {reduced(found).argmax()}. {cure}"
                )

    def _sorted(self, values: Iterable[Hashable]) -> tuple[Hashable, ...]:
        places = {x: i for i, x in enumerate(self.categories)}
        return tuple(sorted(values, key=places.__getitem__ if places else _sort_key))

    def rows(self, index: np.ndarray) -> Self:
        missing = None if self.missing is None else self.missing[index]
        return replace(self, codes=self.codes[index], missing=missing)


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


def _sort_key(x: Any) -> tuple[Any, ...]:
    """Numbers come before strings, also inside the tuples that name a crossing."""
    if isinstance(x, tuple):
        return 2, tuple(map(_sort_key, x))
    return int(isinstance(x, str)), x


def _factorised(
    name: str, ids: PerRow
) -> tuple[np.ndarray, Sequence[Hashable] | np.ndarray, np.ndarray]:
    """Each id's place among the distinct ones, those, and which ids are missing."""
    if hasattr(ids, "factorize"):  # pandas does it without making an object of every string.
        codes, found = ids.factorize()
        return np.maximum(codes, 0), np.asarray(found), codes < 0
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
            return (
                (np.cumsum(occurs, dtype=np.int32) - 1)[offsets],
                np.flatnonzero(occurs) + least,
                missing,
            )
    distinct, codes = np.unique(values, return_inverse=True)
    return codes.reshape(values.shape), distinct, missing


def _factorised_objects(objects: np.ndarray) -> tuple[np.ndarray, list[Hashable], np.ndarray]:
    items = [None if x is np.ma.masked else x for x in objects.ravel().tolist()]
    places = {x: i for i, x in enumerate(dict.fromkeys(items))}
    codes = np.fromiter(map(places.__getitem__, items), np.int32, len(items)).reshape(objects.shape)
    return codes, list(places), np.array([is_missing(x) for x in places], bool)[codes]


def _as_objects(ids: PerRow) -> np.ndarray | None:
    """UUIDs and the like, which no metric would take, and lists, which NumPy may round."""
    if isinstance(ids, list | tuple):
        nested = any(isinstance(x, list) or hasattr(x, "__dlpack__") for x in ids[:1])
        return None if nested else np.fromiter(ids, object)
    if hasattr(ids, "detach") or (array := np.asarray(ids)).dtype.kind != "O" or not array.ndim:
        return None
    if any(isinstance(x, list | np.ndarray) for x in array.flat[:1]):  # A column of lists.
        return None
    return (
        np.where(np.ma.getmaskarray(ids), np.array(None), array) if np.ma.is_masked(ids) else array
    )


def _as_dates(ids: PerRow) -> Any:
    if isinstance(ids, list | tuple) or hasattr(ids, "detach"):
        return None
    array = np.ma.asarray(ids)
    if array.dtype.kind not in "Mm":
        return None
    return np.where(np.ma.getmaskarray(array), np.array("NaT", array.dtype), array.data)


def _categories(ids: PerRow) -> list[Hashable]:
    """Those of a pandas categorical, a polars `Enum` or an ordered Arrow dictionary."""
    if hasattr(getattr(ids, "dtype", None), "pyarrow_dtype"):  # pandas, backed by Arrow
        backing: Any = getattr(ids, "array", ids)
        ids = backing.__arrow_array__()
    if getattr(getattr(ids, "type", None), "ordered", False):
        whole = ids.combine_chunks() if hasattr(ids, "chunks") else ids
        return whole.dictionary.to_pylist()
    listed: Any = getattr(getattr(ids, "dtype", None), "categories", None)
    return listed.to_list() if hasattr(listed, "to_list") else []
