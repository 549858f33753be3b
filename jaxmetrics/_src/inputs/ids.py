"""Read the ids of strata and groups."""

from dataclasses import replace

import jax
import numpy as np

from jaxmetrics._src.core.types import PerRow
from jaxmetrics._src.inputs.columns import Column, is_missing, per_row_column


def id_column(name: str, ids: PerRow | None) -> Column | None:
    """On the host, ids of any kind become codes from 0. Missing ones stay missing."""
    if (objects := _as_objects(ids)) is not None:
        codes: dict[object, int] = {}
        coded = [None if is_missing(x) else codes.setdefault(x, len(codes)) for x in objects.flat]
        ids = np.array(coded, object).reshape(objects.shape)
    column = per_row_column(name, ids)
    if column is None or not column.on_host:
        return column
    values = np.asarray(column.values)
    missing = (values != values) | (False if column.missing is None else column.missing)
    return replace(
        column, values=np.unique(values, return_inverse=True)[1].astype(np.int32), missing=missing
    )


def _as_objects(ids: PerRow | None) -> np.ndarray | None:
    """Dates, UUIDs and the like, which no metric would take, and lists, which NumPy may round."""
    if isinstance(ids, list | tuple):
        nested = any(isinstance(x, list) or hasattr(x, "__dlpack__") for x in ids[:1])
        return None if nested else np.fromiter(ids, object)
    if ids is None or isinstance(ids, jax.Array) or hasattr(ids, "detach"):
        return None
    return np.ma.asarray(ids).astype(object) if np.asarray(ids).dtype.kind in "OMm" else None
