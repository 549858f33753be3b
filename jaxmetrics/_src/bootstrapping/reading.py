"""From a call's arguments to a job: checked data, and the choice of how to resample it."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics._src.bootstrapping.scoring import Model, Scorer, read_model
from jaxmetrics._src.compiling import bind
from jaxmetrics._src.inputs.batch import Batch, Reading, fine_bucket, read_batch
from jaxmetrics._src.inputs.columns import Column
from jaxmetrics._src.inputs.readers import Read
from jaxmetrics._src.inputs.values import sort_keys
from jaxmetrics._src.metric import Requested
from jaxmetrics._src.resampling.ids import check_nested, id_column
from jaxmetrics._src.types import PerRow

# Drawing a cell costs about as much as drawing this many rows.
_ROWS_PER_CELL = 256
_MOST_CELLS = 4096


class RowOptions(NamedTuple):
    sample_weight: PerRow | None = None
    mask: PerRow | None = None
    strata: PerRow | None = None
    groups: PerRow | None = None


@dataclass(frozen=True)
class Design:
    """The static part of a job."""

    scorers: tuple[Scorer, ...]  # One for each family.
    masked: bool  # By the caller. Padding is masked too, but stands last already.
    weighted: bool
    # No fewer than the distinct ids, or None without that option.
    strata: int | None
    groups: int | None
    by_cells: bool


class Job(NamedTuple):
    design: Design
    frame: Batch  # The weights and the mask, and as inputs the ids of strata and of groups.
    families: list[list[Model]]  # Models of one family share a compiled program.
    places: list[int]  # Where each model stands when the families are laid end to end.


def read_job(
    metrics: Mapping[str, Requested], models: Mapping[Any, Sequence[Column]], rows: RowOptions
) -> Job:
    """`models` holds each model's data, under the name that errors give it, or under None."""
    strata, groups = id_column("strata", rows.strata), id_column("groups", rows.groups)
    ids = [column for column in (strata, groups) if column is not None]
    first = next(iter(models.values()))[0]

    def read(padded: bool) -> tuple[Batch, list[tuple[Scorer, Model]]]:
        bucket = fine_bucket if padded else None
        read_models = []
        for name, data in models.items():
            with blaming(name):
                read_models.append(read_model(metrics, data, rows.mask, bucket))
        reads = [Read(1 + i, bind(sort_keys)) for i in range(len(ids))]
        needs = (tuple(range(len(ids))),)
        frame = read_batch(reads, needs, [first, *ids], rows.sample_weight, rows.mask, bucket)
        return frame, read_models

    # The caller's own functions never see padding. Nor does anything, unless all is on the host.
    columns = [*ids, *(column for data in models.values() for column in data)]
    pad = all(m.is_ours for m in metrics.values()) and all(column.on_host for column in columns)
    frame, read_models = read(pad)
    if any(model.batch.length != frame.length for _, model in read_models):
        frame, read_models = read(False)
    if (
        strata
        and groups
        and strata.on_host
        and groups.on_host
        and isinstance(frame.mask, Reading | None)
    ):
        mask = np.ones(frame.length, bool) if frame.mask is None else frame.mask.value
        check_nested(groups, strata, mask[: len(first.values)])

    families: dict[Any, list[int]] = {}
    for i, (scorer, model) in enumerate(read_models):
        leaves, structure = jax.tree.flatten(model)
        families.setdefault((scorer, structure, *map(jax.typeof, leaves)), []).append(i)
    in_order = [i for members in families.values() for i in members]
    strata_room, groups_room = (_room(column, frame.length) for column in (strata, groups))
    cells = _cells([scorer for scorer, _ in read_models]) * (strata_room or 1)
    few_cells = cells <= min(_MOST_CELLS, len(first.values) // _ROWS_PER_CELL)
    design = Design(
        scorers=tuple(scorer for scorer, *_ in families),
        masked=rows.mask is not None,
        weighted=rows.sample_weight is not None,
        strata=strata_room,
        groups=groups_room and min(fine_bucket(groups_room), frame.length),
        by_cells=few_cells and groups is None and rows.sample_weight is None,
    )
    members = [[read_models[i][1] for i in family] for family in families.values()]
    return Job(design, frame, members, [in_order.index(i) for i in range(len(models))])


@contextlib.contextmanager
def blaming(model: Any) -> Iterator[None]:
    """Name the model, if it has a name, in errors about its data."""
    try:
        yield
    except ValueError as error:
        if model is None:
            raise
        raise ValueError(f"Model {model!r}: {error}") from None


def _room(ids: Column | None, rows: int) -> int | None:
    if ids is None:
        return None
    return 1 << int(ids.values.max(initial=0)).bit_length() if ids.on_host else rows


def _cells(scorers: Sequence[Scorer]) -> float:
    """How many kinds of row the metrics can tell apart."""
    levels = [math.inf if s.functions else n or math.inf for s in scorers for n in s.levels or [0]]
    return math.prod(map(float, levels))
