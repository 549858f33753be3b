"""The door: from a call's arguments to clean rows inside a compiled program.

`read_batch` runs outside the program. It reads and checks host data at once, and defers JAX
arrays. `Batch.rows` runs inside, finishes the deferred reads and zeroes what must not count.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.numerics import along_rows, pad_rows, working_float
from jaxmetrics._src.core.types import PerRow
from jaxmetrics._src.inputs import values
from jaxmetrics._src.inputs.columns import Column, as_column, common_length
from jaxmetrics._src.inputs.readers import (
    NO_LABEL,
    BadValueError,
    InputSpec,
    negative_range,
    reduced,
)
from jaxmetrics._src.inputs.scopes import Observed, Scope, scope_of
from jaxmetrics._src.inputs.sources import (
    Deferred,
    Reading,
    Source,
    aligned,
    keep_rows,
    read_source,
)


class Rows(NamedTuple):
    """What a kernel sees, with the rows on every array's first axis. What is masked is zero."""

    values: tuple[Any, ...]  # One for each input.
    weights: tuple[Array, ...]  # For each scope: by observation, or else by cell.
    mask: Bool[Array, " rows"]  # Whether anything of the row counts, in any scope.
    # For each metric, False if it met a bad value. It is by column if the metric has columns.
    valid: tuple[Array, ...] = ()
    negative_label: Any = None  # For each metric, that of its binary task, or else `NO_LABEL`.
    operands: Any = ()
    intact: tuple[Array, ...] = ()  # As `valid`, for each input.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filter:
    """The masks and weights of one scope."""

    masks: tuple[Source, ...]
    weights: tuple[Source, ...]
    shape: tuple[int, ...] = field(metadata={"static": True})  # Of the weights of one row.
    axes: int = field(metadata={"static": True})
    # Whether every row of the call has weight 1 throughout.
    uniform: bool = field(metadata={"static": True})

    @property
    def by_cell(self) -> bool:
        return len(self.shape) == self.axes

    def resolve(self, length: int) -> tuple[Array, Array, Array]:
        """The mask, the weights, and whether both are sound."""
        given = [source.resolve(None) for source in self.masks]
        # Behind a barrier, or the compiler would work through constant weights itself, slowly.
        masks = [jnp.asarray(x.value) for x in given] or [
            lax.optimization_barrier(jnp.ones(length, bool))
        ]
        mask = functools.reduce(operator.and_, aligned(masks))
        sound = _all(~jnp.any(x.bad) for x in given if x.bad is not None)
        factors = [mask.astype(working_float())]
        for source in self.weights:
            ndim = (source.value if isinstance(source, Reading) else source.x).ndim
            reading, bad = _cleaned(source, reduced(mask, ndim), bool(given))
            factors.append(reading.value)
            sound &= ~jnp.any(bad)
        weights = functools.reduce(operator.mul, aligned(factors))
        weights = weights.reshape(weights.shape + (1,) * (1 + len(self.shape) - weights.ndim))
        return mask, jnp.broadcast_to(weights, (length, *self.shape)), sound


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    inputs: tuple[Source, ...]
    filters: tuple[Filter, ...]
    length: int = field(metadata={"static": True})
    # For each input, the place of its scope's filter and its `Observed.depth`.
    places: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    # For each metric, the inputs that it reads.
    needs: tuple[tuple[int, ...], ...] = field(metadata={"static": True})
    operands: Any = ()  # Arrays that do not run along the rows.

    @property
    def sources(self) -> list[Source]:
        return [*self.inputs, *(x for f in self.filters for x in (*f.masks, *f.weights))]

    def rows(self) -> Rows:
        masks, weights, sound = zip(*(x.resolve(self.length) for x in self.filters), strict=True)
        cleaned, intact, negatives = [], [], []
        for source, (scope, depth) in zip(self.inputs, self.places, strict=True):
            mask, axes = reduced(masks[scope], depth), self.filters[scope].axes
            reading, bad = _cleaned(source, mask, bool(self.filters[scope].masks))
            cleaned.append(reading.value)
            intact.append(sound[scope] & ~bad.any(axis=tuple(range(min(axes, bad.ndim)))))
            negatives.append(reading.negatives and (reading.negatives, mask))

        def verdict(need: tuple[int, ...]) -> tuple[Array, Array]:
            least, most = negative_range([x for i in need if (x := negatives[i])])
            scopes = dict.fromkeys(self.places[i][0] for i in need)
            if len(scopes) == 1:
                return _all(intact[i] for i in need) & (least >= most), jnp.int32(most)
            # A metric of several scopes has several tasks, each with its own negative label.
            parts = (verdict(tuple(i for i in need if self.places[i][0] == s)) for s in scopes)
            return _all(valid.all() for valid, _ in parts), jnp.int32(NO_LABEL)

        valid, negative = zip(*map(verdict, self.needs), strict=True)
        present = functools.reduce(operator.or_, map(reduced, masks))
        found = valid, jnp.array(negative), self.operands, tuple(intact)
        return Rows(tuple(cleaned), weights, present, *found)


def _all(flags: Iterable[Array]) -> Array:
    return functools.reduce(operator.and_, flags, jnp.array(True))


def _cleaned(source: Source, mask: Array, masked: bool) -> tuple[Reading, Array]:
    """Its reading with zeros where it is masked or bad, and where it is bad and not masked."""
    reading = source.resolve(mask if masked else None)
    mask, bad = aligned([mask, jnp.zeros_like(mask) if reading.bad is None else reading.bad])
    return reading._replace(value=keep_rows(mask & ~bad, reading.value)), mask & bad


def read_batch(
    specs: Sequence[InputSpec],
    needs: tuple[tuple[int, ...], ...],
    sample_weight: PerRow | None = None,
    mask: PerRow | None = None,
    *,
    streaming: bool = False,
    by_cell: bool = False,
) -> Batch:
    """Read a call's arguments.

    With `streaming`, they stay comparable with other batches. With `by_cell`, scopes that have
    columns get a weight for each cell even if nothing tells the cells apart.
    """
    plain = Scope(specs[0].column)
    columns = [
        x if isinstance(x := spec.column, Observed) else Observed.by_row(x, plain) for spec in specs
    ]
    length = common_length(columns)
    weight_column = None if sample_weight is None else as_column("sample_weight", sample_weight)
    mask_column = None if mask is None else as_column("mask", mask)
    scopes = {x.scope.identity: x.scope for x in columns}
    places = tuple((list(scopes).index(x.scope.identity), x.depth) for x in columns)
    filters, counted = zip(
        *(_read_filter(x, weight_column, mask_column, by_cell) for x in scopes.values()),
        strict=True,
    )
    inputs = []
    for spec, column, (scope, _) in zip(specs, columns, places, strict=True):
        inputs.append(read_source(_unless_empty(spec, column), counted[scope], streaming))
    for need in dict.fromkeys(needs):
        for scope, flags in enumerate(counted):
            task = [(columns[i], inputs[i]) for i in need if places[i][0] == scope]
            if flags is not None and length:
                _check_two_classes(task, flags)

    on_host = all(isinstance(x, Reading) for x in inputs) and all(x is not None for x in counted)
    if on_host and not streaming:
        inputs = [Reading(x.resolve(None).value) for x in inputs]  # Their labels are compared.
    return Batch(tuple(inputs), filters, length or 1, places, needs)


def check_mask_fits(specs: Sequence[InputSpec], mask: Column | None) -> None:
    """A mask of tokens serves a metric of whole sequences too, but only beside one of tokens."""
    if mask and mask.ndim > 1:
        max((scope_of(x.column) for x in specs), key=lambda scope: len(scope.shape)).fitted(mask)


def _unless_empty(spec: InputSpec, column: Column) -> InputSpec:
    """One masked row stands for none, since reductions need something to reduce."""
    if not len(column.values):
        column = replace(column, values=pad_rows(column.values, 1), missing=None)
    return spec if column is spec.column else replace(spec, column=column)


def _read_filter(
    scope: Scope, sample_weight: Column | None, mask: Column | None, by_cell: bool
) -> tuple[Filter, np.ndarray | None]:
    """The filter, and its mask if the host knows it."""
    length, deepest = len(scope.truth.values), len(scope.shape)
    masks = [scope.fitted(x) for x in scope.masks]
    masks += [scope.fitted(mask, longer=True)] if mask else []
    weights = [scope.fitted(x) for x in (*scope.weights, sample_weight) if x]
    specs = [InputSpec(x, bind(values.row_mask, ndim=deepest)) for x in masks]
    if scope.ignore_index is not None:
        reader = bind(values.other_than, label=scope.ignore_index, ndim=deepest)
        specs.append(InputSpec(scope.truth, reader))
    ndim = min(deepest, max([1, *(x.ndim for x in weights), *(x.column.ndim for x in specs)]))
    shape = scope.shape[1 : deepest if by_cell else max(ndim, scope.axes)]
    own = scope.masks or scope.ignore_index is not None
    static = shape, scope.axes, not (weights or own or ndim > 1 or len(shape) == scope.axes)
    if not length:
        return Filter((Reading(np.zeros(1, bool)),), (), *static), np.zeros(1, bool)

    counted: np.ndarray | None = np.ones(length, bool)
    sources = tuple(read_source(spec, counted) for spec in specs)
    if any(isinstance(x, Deferred) for x in sources):
        counted = None
    elif sources:
        counted = functools.reduce(operator.and_, aligned([x.resolve(None).value for x in sources]))
        sources = (Reading(counted),)
    reader = bind(values.row_weights)
    read = (read_source(InputSpec(Observed.by_row(x, scope), reader), counted) for x in weights)
    return Filter(sources, tuple(read), *static), counted


def _check_two_classes(sources: Sequence[tuple[Column, Source]], counted: np.ndarray) -> None:
    binary = [
        (column, source.negatives)
        for column, source in sources
        if isinstance(source, Reading) and source.negatives is not None
    ]
    least, most = negative_range([(negatives, counted) for _, negatives in binary])
    if least < most:
        found = {
            x.name: np.unique(
                x.values[np.broadcast_to(along_rows(counted, x.values), x.values.shape)]
            )
            for x, _ in binary
        }
        listing = " and ".join(f"{name} has labels {x[:6].tolist()}" for name, x in found.items())
        raise BadValueError(
            listing,
            "A binary task has pos_label (1 by default) and one other. Check pos_label. For more "
            "classes choose an average; an accumulator also needs labels or num_classes.",
        )
