"""Turn whatever a user holds into a NumPy or JAX array, losing no digit and no missing value.

`as_column` is the way in. A JAX array stays on its device. All else becomes a NumPy array in its
own precision, with the missing entries marked beside it, so that integers need not become floats:

    [3, None, 5]    values [3, 0, 5]    missing [False, True, False]

That matters since a metric reads integers as labels and floats as scores. The second half of the
file handles the containers that `numpy.asarray` alone would misread. It knows pandas, polars, Arrow
and PyTorch by their attributes, and imports none of them.
"""

import functools
import itertools
import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics._src.core.limits import MAX_ROWS
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.types import AnyArray, Data, HasDtype, PerRow

_NESTED = list, tuple, np.ndarray
_TENSOR = "arrow.fixed_shape_tensor"


@dataclass(frozen=True)
class Column:
    """One argument of a call, under the name that errors give it."""

    name: str
    values: AnyArray
    missing: np.ndarray | None = None  # Entries that were None, NA or masked; a filler stands in.

    @property
    def on_host(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    def squeezed(self, ndim: int = 2) -> "Column":
        """Without its last axis, if it has `ndim` axes and that one has length 1."""
        if self.values.shape[ndim - 1 :] != (1,):
            return self
        missing = None if self.missing is None else self.missing[..., 0]
        return replace(self, values=self.values[..., 0], missing=missing)

    def rows(self, index: np.ndarray) -> "Column":
        missing = None if self.missing is None else self.missing[index]
        return replace(self, values=self.values[index], missing=missing)

    def with_nan(self) -> "Column":
        """With NaN in place of the numbers that are missing."""
        if self.missing is None or is_text(self.values):
            return self
        return replace(self, values=np.where(self.missing, np.nan, self.values), missing=None)


def is_floating(x: HasDtype) -> bool:
    # NumPy's own kind is quicker to ask, but bfloat16 and its like have none.
    kind = x.dtype.kind
    return kind == "f" or (kind == "V" and bool(jnp.issubdtype(x.dtype, jnp.floating)))


def is_text(x: HasDtype) -> bool:
    return x.dtype.kind == "U"


def is_dataclass_table(data: Data) -> bool:
    """Whether it is a dataclass whose fields are columns, and not one that is itself an array."""
    return is_dataclass(data) and not (isinstance(data, Column) or hasattr(data, "__array__"))


def as_column(name: str, data: Data) -> Column:
    """Convert `data`. JAX arrays stay where they are, and everything else stays on the host."""
    if isinstance(data, Column):
        return data
    if isinstance(data, Mapping) or is_dataclass_table(data):
        entries = list(data) if isinstance(data, Mapping) else [x.name for x in fields(data)]
        raise ValueError(
            f"{name} is a table with the entries {entries}. Say which of them a metric reads, "
            'as in jaxmetrics.on(metric, "labels", "logits").'
        )
    shape = getattr(data, "shape", (len(data),) if isinstance(data, Sequence) else ())
    if shape and shape[0] > MAX_ROWS:
        raise ValueError(
            f"{name} has {shape[0]:,} rows; the limit for one call is {MAX_ROWS:,}. "
            "Feed an Accumulator in batches."
        )
    if _lists(data, jax.Array):
        data = jnp.asarray(data)
    column = Column(name, data) if isinstance(data, jax.Array) else _from_host(name, data)
    values = column.values
    if values.ndim == 0:
        raise ValueError(
            f"{name} must be an array with one entry per row, got a single {type(data).__name__}."
        )
    if values.dtype.kind == "m":  # NumPy calls these integers, and NaT the least of them.
        raise ValueError(
            f"{name} holds durations, whose unit would be lost. Divide them by one, as in "
            'x / np.timedelta64(1, "D").'
        )
    integral = jnp.issubdtype(values.dtype, jnp.integer) or values.dtype == bool
    if not (integral or is_floating(values) or is_text(values)):
        raise ValueError(f"{name} has dtype {values.dtype}. Convert it to real numbers or strings.")
    return column


def per_row_column(name: str, data: PerRow | None) -> Column | None:
    if data is None:
        return None
    column = as_column(name, data).squeezed()
    if column.ndim != 1:
        raise ValueError(f"{name} has shape {column.shape}. Pass one value per row.")
    return column


def common_length(columns: Sequence[Column]) -> int:
    first = columns[0]
    for column in columns:
        if len(column.values) != len(first.values):
            raise ValueError(
                f"{column.name} has {len(column.values)} rows, but {first.name} has "
                f"{len(first.values)}. Every argument needs one entry per row."
            )
    return len(first.values)


def side_by_side(named: Mapping[str, Data]) -> AnyArray:
    """Like arrays, or scalars, stacked along a last axis. Any missing entries are masked."""
    columns = [as_column(name, x) for name, x in zip(named, as_rows(named.values()), strict=True)]
    first = columns[0]
    for column in columns:
        if column.shape != first.shape or is_text(column.values) != is_text(first.values):
            raise ValueError(
                f"{column.name} is {column.values.dtype}{list(column.shape)}, but {first.name} is "
                f"{first.values.dtype}{list(first.shape)}. To be read together they need one "
                "shape, and must all be numbers. Name those that you want with jaxmetrics.on."
            )
    if not all(x.on_host for x in columns):
        return _stacked_on_device([x.with_nan().values for x in columns])
    values = np.stack([x.values for x in columns], axis=-1)
    if all(x.missing is None for x in columns):
        return values
    gaps = (np.zeros(x.shape, bool) if x.missing is None else x.missing for x in columns)
    return np.ma.masked_array(values, np.stack(list(gaps), axis=-1))


@jax.jit
def _stacked_on_device(arrays: Sequence[AnyArray]) -> jax.Array:
    # JAX's own promotion would round an integer to the bfloat16 beside it.
    alike = len({x.dtype for x in arrays}) == 1
    return jnp.stack(arrays, axis=-1, dtype=None if alike else working_float())


def is_scalar(x: Data) -> bool:
    return isinstance(x, int | float | str) or getattr(x, "ndim", None) == 0


def as_rows(data: Iterable[Data], rows: int = 1) -> list[Data]:
    """Each as it is, but a single number, such as a step's loss, stands for so many rows."""
    data = list(data)
    on_device = {i: x for i, x in enumerate(data) if isinstance(x, jax.Array) and x.ndim == 0}
    spread = _broadcast(on_device, rows) if on_device else {}  # One call, however many they are.

    def on_host(x: Data) -> Data:
        one_row = [x] if isinstance(x, int | float | str) else x[None]
        return one_row if rows == 1 else np.broadcast_to(_from_host("", one_row).values, rows)

    return [
        spread[i] if i in spread else on_host(x) if is_scalar(x) else x for i, x in enumerate(data)
    ]


@functools.partial(jax.jit, static_argnums=1)
def _broadcast(scalars: dict[int, jax.Array], rows: int) -> dict[int, jax.Array]:
    return {i: jnp.broadcast_to(x, rows) for i, x in scalars.items()}


def with_stand_in(like: Data) -> Data:
    """A `ShapeDtypeStruct` as an array of no rows. Other data stays as it is."""
    if not isinstance(like, jax.ShapeDtypeStruct):
        return like
    return np.zeros((0, *like.shape[1:]) if like.shape else (), like.dtype)


def is_pandas(data: Data) -> bool:
    """Whether it is a series or a frame. Other array-likes have an `iloc` too, but no labels."""
    return hasattr(data, "iloc") and hasattr(getattr(data, "index", None), "equals")


def _lists(data: Any, kind: type | tuple[type, ...]) -> bool:
    """Whether `data` is a list or tuple with an item of this kind. One of each type is asked."""
    if not isinstance(data, list | tuple):
        return False
    examples = dict(zip(map(type, data), data, strict=True))
    return any(isinstance(item, kind) for item in examples.values())


# --------------------------------------------------------------------------------------------------
# Host containers
# --------------------------------------------------------------------------------------------------


def _from_host(name: str, data: Any) -> Column:
    """Nested columns go to their own readers, and the rest through NumPy, with care for gaps."""
    data = arrow_backing(data)
    if _is_tensors(data):
        return _from_tensors(name, data)
    if _is_arrow_lists(data):
        return _from_arrow(name, data)
    if _is_polars_lists(data):
        return _from_polars(name, data)
    data = _with_nones(decoded(_detached(data)))
    if _lists(data, type(np.ma.masked)):  # It is a float, and would turn labels into scores.
        data = [None if item is np.ma.masked else item for item in data]
    if _lists(data, np.ma.MaskedArray):
        data = np.ma.stack(data)
    if isinstance(data, np.ma.MaskedArray) and data.mask.any():
        if data.dtype.kind in "OT":
            return _from_objects(name, np.where(data.mask, np.array(None), data.data))
        return replace(_from_host(name, data.data), missing=np.asarray(data.mask))
    try:
        values = np.asarray(data)
    except ValueError as error:
        if not _lists(data, _NESTED):
            raise _not_rectangular(name) from error
        return _from_nested(name, np.fromiter(data, object))
    if values.dtype.kind in "OT" or (is_text(values) and not isinstance(data, np.ndarray)):
        # NumPy would turn the NaN in ["cat", nan] into the string "nan".
        return _from_objects(name, np.asarray(data, dtype=object))
    if not isinstance(data, np.ndarray) and values.dtype.kind == "f" and np.isnan(values).any():
        # A series turns its integers into floats to make room for NaN, and floats are scores.
        exact = _from_objects(name, _as_objects(data, values.ndim))
        if not is_floating(exact.values):
            return exact
    if values.dtype.kind == "S":
        values = values.astype(str)
    return Column(name, values.astype(values.dtype.newbyteorder("="), copy=False))


def _detached(data: Any) -> Any:
    """NumPy refuses a tensor that has a gradient or is in bfloat16, alone or in a list."""
    if isinstance(data, list | tuple) and data and hasattr(data[0], "detach"):
        return [_detached(item) for item in data]
    if not hasattr(data, "detach"):
        return data
    narrow = data.is_floating_point() and data.element_size() < 4
    return (data.float() if narrow else data).detach().numpy()


def arrow_backing(data: Any) -> Any:
    """The Arrow array inside a pandas column that has one. Other data stays as it is."""
    backed = hasattr(getattr(data, "dtype", None), "pyarrow_dtype")
    return getattr(data, "array", data).__arrow_array__() if backed else data


def decoded(data: Any) -> Any:
    """As lists, the columns and frames of Arrow and polars that NumPy would misread or refuse."""
    if not (hasattr(data, "itercolumns") or hasattr(data, "get_columns")):
        return _items(data) if _is_misread(data) else data
    columns = data.get_columns() if hasattr(data, "get_columns") else data.columns
    if not any(map(_is_misread, columns)):
        return data
    return list(map(list, zip(*map(_items, columns), strict=True)))


def _is_misread(column: Any) -> bool:
    """NumPy has no 128-bit integers, and sees the bytes of a UUID. Where a dictionary's index is
    null it reads some other entry, and a null among the entries is not in `null_count`.
    """
    if not hasattr(column, "null_count"):
        return False
    if not hasattr(column, "to_pylist"):  # polars
        return type(getattr(column, "dtype", None)).__name__ in ("Int128", "UInt128")
    kind = getattr(column, "type", None)
    if hasattr(kind, "index_type") or hasattr(kind, "run_end_type"):
        return bool(np.asarray(column.is_null()).any())
    return hasattr(kind, "storage_type") and not _is_tensors(column)


def _items(column: Any) -> list[Any]:
    return column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()


def _with_nones(data: Any) -> Any:
    """Arrow data, as lists if it has nulls, for which NumPy would make its integers floats."""
    if not hasattr(data, "to_pylist"):
        return data
    if not hasattr(data, "column_names"):
        return data.to_pylist() if data.null_count else np.asarray(data)
    if any(column.null_count for column in data.columns):
        return list(zip(*map(_items, data.columns), strict=True))
    return np.asarray(data)


def _is_tensors(data: Any) -> bool:
    """Whether it is of Arrow's `fixed_shape_tensor`, which polars passes on."""
    if hasattr(dtype := getattr(data, "dtype", None), "ext_name"):
        return bool(dtype.ext_name() == _TENSOR)  # type: ignore[union-attr]
    return getattr(getattr(data, "type", None), "extension_name", None) == _TENSOR


def _from_tensors(name: str, data: Any) -> Column:
    """Each is stored flat. Its type gives the stored shape, and the order to put those axes in."""
    if hasattr(data, "ext"):  # polars
        layout, flat = json.loads(data.dtype.ext_metadata()), data.ext.storage()
        shape, order = layout["shape"], layout.get("permutation")
    else:
        flat = (data.combine_chunks() if hasattr(data, "chunks") else data).storage
        shape, order = data.type.shape, data.type.permutation
    axes = 0, *(1 + axis for axis in order or range(len(shape)))
    column = _from_host(name, flat)
    values, missing = jax.tree.map(
        lambda x: x.reshape(len(x), *shape).transpose(axes), (column.values, column.missing)
    )
    return Column(name, values, missing)


def _is_arrow_lists(data: Any) -> bool:
    return hasattr(data, "null_count") and hasattr(getattr(data, "type", None), "value_field")


def _is_polars_lists(data: Any) -> bool:
    return hasattr(getattr(data, "dtype", None), "inner")


def _from_arrow(name: str, array: Any) -> Column:
    """Read lists one level at a time, so that no number becomes a Python object."""
    array = array.combine_chunks() if hasattr(array, "chunks") else array
    nulls = np.asarray(array.is_null())
    known = array.drop_null() if array.null_count else array
    if not _is_arrow_lists(array):
        return _with_gaps(_from_host(name, known), nulls)
    size = getattr(array.type, "list_size", None) or _list_size(name, known.value_lengths())
    return _with_gaps(_reshaped(_from_arrow(name, known.flatten()), len(known), size), nulls)


def _from_polars(name: str, series: Any) -> Column:
    """As `_from_arrow`, which polars could only reach with pyarrow installed."""
    nulls, known = np.asarray(series.is_null()), series.drop_nulls()
    if not _is_polars_lists(series):
        return _with_gaps(_from_host(name, known), nulls)
    size = getattr(series.dtype, "size", None) or _list_size(name, known.list.len())
    items = known.explode().head(len(known) * size)  # An empty list may explode to a null.
    return _with_gaps(_reshaped(_from_polars(name, items), len(known), size), nulls)


def _from_nested(name: str, objects: np.ndarray) -> Column:
    """Read an array of lists, any of which may be missing or hold lists that are."""
    gaps = np.array([not isinstance(x, _NESTED) and is_missing(x) for x in objects.flat])
    lists = objects.ravel()[~gaps].tolist()
    if not all(isinstance(x, _NESTED) and getattr(x, "ndim", 1) for x in lists):
        raise _not_rectangular(name)
    size = _list_size(name, list(map(len, lists)))
    if all(isinstance(x, np.ndarray) for x in lists) and len({x.shape for x in lists}) == 1:
        known = _from_host(name, lists)  # NumPy stacks these much faster than item by item.
    else:
        items = list(itertools.chain.from_iterable(lists))
        known = _reshaped(_from_host(name, items), len(lists), size)
    return _reshaped(_with_gaps(known, gaps), *objects.shape)


def _list_size(name: str, lengths: Any) -> int:
    sizes = np.unique(lengths)
    if len(sizes) > 1:
        raise _not_rectangular(name)
    return int(sizes[0]) if len(sizes) else 1  # If all are null, each is one missing value.


def _not_rectangular(name: str) -> ValueError:
    return ValueError(f"{name} is not rectangular. Give every row the same length.")


def _reshaped(column: Column, *leading: int) -> Column:
    """With its first axis split into these."""
    shape = (*leading, *column.shape[1:])
    missing = None if column.missing is None else column.missing.reshape(shape)
    return replace(column, values=column.values.reshape(shape), missing=missing)


def _with_gaps(known: Column, gaps: np.ndarray) -> Column:
    """The rows of `known` in their order, with a missing row wherever `gaps` is set."""
    if not gaps.any():
        return known
    values = np.zeros((len(gaps), *known.shape[1:]), known.values.dtype)
    missing = np.ones(values.shape, bool)
    values[~gaps] = known.values
    missing[~gaps] = False if known.missing is None else known.missing
    return Column(known.name, values, missing)


def _as_objects(data: Any, ndim: int) -> np.ndarray:
    if ndim == 1 and isinstance(data, Iterable):
        return np.fromiter(data, object)
    if hasattr(data, "iter_rows"):  # polars
        return np.array(data.rows(), object)
    return data.to_numpy(object) if is_pandas(data) else np.asarray(data, object)


def _from_objects(name: str, objects: np.ndarray) -> Column:
    types = set(map(type, objects.flat))
    if types == {str}:
        return Column(name, objects.astype(str))
    if types and types.issubset(_NESTED) and objects.ndim == 1:  # A frame's column of vectors.
        return _from_host(name, objects.tolist())
    if types.intersection(_NESTED):
        return _from_nested(name, objects)
    missing = np.array([is_missing(item) for item in objects.flat], bool).reshape(objects.shape)
    present = objects[~missing].tolist()
    if all(isinstance(item, numbers.Real | np.bool_) for item in present):
        known = np.array(present)
    elif all(isinstance(item, str) for item in present):
        known = np.array(present, str)
    else:
        kinds = ", ".join(sorted({type(item).__name__ for item in present}))
        raise ValueError(
            f"{name} holds objects of type {kinds}. Pass an array of only numbers or only strings."
        )
    values = np.zeros(objects.shape, known.dtype)
    values[~missing] = known
    return Column(name, values, missing if missing.any() else None)


def is_missing(item: Any) -> bool:
    if (same := item == item) is True:
        return item is None
    # NaN and NaT differ from themselves. So do NA and a masked entry, without saying so as a bool.
    return np.ndim(same) == 0 and same is not np.True_
