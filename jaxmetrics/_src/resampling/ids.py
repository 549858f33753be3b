"""Read the ids of strata and groups, and number them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmetrics._src.indexing import take
from jaxmetrics._src.inputs.batch import per_row_column
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.values import Keys
from jaxmetrics._src.summaries.ranking import Ranking
from jaxmetrics._src.types import PerRow


def id_column(name: str, ids: PerRow | None) -> Column | None:
    """On the host, ids of any kind become codes from 0. Missing ones stay missing."""
    if (objects := _as_objects(ids)) is not None:
        codes: dict[object, int] = {}
        coded = [None if _is_missing(x) else codes.setdefault(x, len(codes)) for x in objects.flat]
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


def _is_missing(x: object) -> bool:
    # NaN and NaT differ from themselves. So do NA and a masked entry, without saying so as a bool.
    return x is None or not isinstance(same := x == x, bool | np.bool_) or not same


def check_nested(groups: Column, strata: Column, mask: np.ndarray) -> None:
    """Refuse host groups that span strata."""
    rows = np.flatnonzero(mask)
    group, stratum = (np.asarray(column.values)[rows] for column in (groups, strata))
    _, first, inverse = np.unique(group, return_index=True, return_inverse=True)
    strays = np.flatnonzero(stratum != stratum[first][inverse])
    if len(strays):
        raise ValueError(
            f"Rows {rows[first[inverse[strays[0]]]]} and {rows[strays[0]]} share an id in groups "
            "but not in strata. A group is drawn whole, so give all its rows the same stratum."
        )


def numbered(ids: Keys, mask: Bool[Array, " rows"]) -> tuple[Int[Array, " rows"], Int[Array, ""]]:
    """Number ids as they first appear in unmasked rows, so that their spelling does not matter.

    Returns each row's number, which means nothing if it is masked, and how many ids there are.
    """
    ranking = Ranking.of(ids)
    rows = jnp.arange(len(mask), dtype=jnp.int32)
    run = ranking.answering_by_row().first
    leader = take(
        jnp.full_like(rows, len(mask) - 1).at[run].min(jnp.where(mask, rows, len(mask))), run
    )
    so_far = jnp.cumsum(mask & (leader == rows), dtype=jnp.int32)
    return jnp.where(mask, take(so_far, leader) - 1, 0), so_far[-1]
