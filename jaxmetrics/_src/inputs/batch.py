"""The arrays that go into a compiled program, and the clean rows that it makes of them."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxmetrics._src.core.loops import Mapper, each_apart
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.readers import NO_LABEL, reduced
from jaxmetrics._src.inputs.readings import Incoming, Reading, aligned, keep_rows


class Rows(NamedTuple):
    """What a kernel sees, with the rows on every array's first axis. What is masked is zero."""

    values: tuple[PyTree, ...]  # One for each input.
    weights: tuple[Array, ...]  # For each scope: by observation, or else by cell.
    mask: Bool[Array, " rows"]  # Whether anything of the row counts, in any scope.
    operands: Sequence[Sequence[AnyArray]] = ()  # Arrays that do not run along the rows.

    def map(self, function: Callable[[Array], Array]) -> Self:
        """With a function applied to each array that runs along the rows."""
        values, weights, mask = jax.tree.map(function, (self.values, self.weights, self.mask))
        return self._replace(values=values, weights=weights, mask=mask)


class Findings(NamedTuple):
    """What the device found wrong with a batch. On the host, it would have raised."""

    # For each input, False if it had a bad value. It is by column if the input has columns.
    intact: tuple[Array, ...]
    # For each input of binary labels, the least and the greatest label that is not the positive.
    negatives: tuple[tuple[Array, Array] | None, ...]

    def verdict(self, by_scope: Sequence[Sequence[int]]) -> tuple[Array, Array | np.int32]:
        """Whether a metric of these inputs is valid, and its negative label or else `NO_LABEL`."""
        if len(by_scope) > 1:  # Each scope is a task of its own, with its own negative label.
            verdicts = (self.verdict([inputs]) for inputs in by_scope)
            return _all([valid.all() for valid, _ in verdicts]), np.int32(NO_LABEL)
        (inputs,) = by_scope
        flags = [self.intact[i] for i in inputs]
        label: Array | np.int32 = np.int32(NO_LABEL)
        if ranges := [found for i in inputs if (found := self.negatives[i])]:
            leasts, greatests = zip(*ranges, strict=True)
            label = functools.reduce(jnp.maximum, greatests)
            flags.append(functools.reduce(jnp.minimum, leasts) >= label)
        return _all(flags), label


class Resolved(NamedTuple):
    mask: Bool[Array, "rows *more"]
    weights: Float[Array, "rows *positions_and_columns"]
    sound: list[Array]  # They are all set, unless the mask or the weights had a bad value.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filter:
    """The masks and weights of one scope."""

    masks: tuple[Incoming, ...]
    weights: tuple[Incoming, ...]
    shape: tuple[int, ...] = field(metadata={"static": True})  # Of the weights of one row.
    axes: int = field(metadata={"static": True})
    # Whether every row of the call has weight 1 throughout.
    uniform: bool = field(metadata={"static": True})
    # Whether all the rows are copies of one scalar, of which only the first is to count.
    counts_once: bool = field(default=False, metadata={"static": True})

    @property
    def by_cell(self) -> bool:
        return len(self.shape) == self.axes

    def resolve(self, length: int) -> Resolved:
        given = [source.resolve(None) for source in self.masks]
        # Behind a barrier, or the compiler would work through constant weights itself, slowly.
        masks = [jnp.asarray(x.value) for x in given] or [
            lax.optimization_barrier(jnp.ones(length, bool))
        ]
        mask = functools.reduce(operator.and_, aligned(masks))
        sound = [~jnp.any(x.bad) for x in given if x.bad is not None]
        counts = mask & (jnp.arange(length) == mask.argmax()) if self.counts_once else mask
        factors = [counts.astype(working_float())]
        for source in self.weights:
            ndim = (source.value if isinstance(source, Reading) else source.x).ndim
            reading, bad = _cleaned(source, reduced(mask, ndim), masked=bool(given))
            factors.append(reading.value)
            sound += [] if bad is None else [~jnp.any(bad)]
        weights = functools.reduce(operator.mul, aligned(factors))
        weights = weights.reshape(weights.shape + (1,) * (1 + len(self.shape) - weights.ndim))
        return Resolved(mask, jnp.broadcast_to(weights, (length, *self.shape)), sound)


class Place(NamedTuple):
    """How an input meets its mask."""

    scope: int
    depth: int
    zeroed_where_masked: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    inputs: tuple[Incoming, ...]
    filters: tuple[Filter, ...]  # One for each scope.
    length: int = field(metadata={"static": True})
    places: tuple[Place, ...] = field(metadata={"static": True})  # One for each input.
    operands: Sequence[Sequence[AnyArray]] = ()

    @property
    def incoming(self) -> list[Incoming]:
        return [*self.inputs, *(x for f in self.filters for x in (*f.masks, *f.weights))]

    @property
    def is_weighted(self) -> bool:
        return any(x.weights for x in self.filters)

    def rows(self, each: Mapper = each_apart) -> tuple[Rows, Findings]:
        """Finish the deferred reads, and zero what must not count."""
        filters = each(_resolved, [(self.length, x) for x in self.filters])
        pairs = zip(self.inputs, self.places, strict=True)
        items = [(self._cleaning(place), (source, filters[place.scope])) for source, place in pairs]
        values, intact, negatives = zip(*each(_clean_input, items), strict=True)
        masks = {id(x.mask): x.mask for x in filters}.values()
        present = functools.reduce(operator.or_, map(reduced, masks))
        rows = Rows(values, tuple(x.weights for x in filters), present, self.operands)
        return rows, Findings(intact, negatives)

    def _cleaning(self, place: Place) -> "_Cleaning":
        scope = self.filters[place.scope]
        return _Cleaning(scope.axes, place.depth, bool(scope.masks), place.zeroed_where_masked)

    def checked_rows(self) -> tuple[Rows, Bool[Array, ""]]:
        """`rows`, and whether they are all valid, for a batch of one scope."""
        rows, findings = self.rows()
        valid, _ = findings.verdict([range(len(self.inputs))])
        return rows, valid


class _Cleaning(NamedTuple):
    axes: int
    depth: int
    masked: bool
    zeroed_where_masked: bool


def _resolved(length: int, scope: Filter) -> Resolved:
    return scope.resolve(length)


def _clean_input(
    how: _Cleaning, arrays: tuple[Incoming, Resolved]
) -> tuple[PyTree, Array, tuple[Array, Array] | None]:
    """An input's values, and its part of the `Findings`."""
    source, scope = arrays
    mask = reduced(scope.mask, how.depth)
    reading, bad = _cleaned(source, mask, how.masked, how.zeroed_where_masked)
    own = [] if bad is None else [~bad.any(axis=tuple(range(min(how.axes, bad.ndim))))]
    return (
        reading.value,
        _all(scope.sound + own),
        reading.negatives and reading.negatives.range(mask),
    )


def _all(flags: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, flags) if flags else jnp.array(True)


def _cleaned(
    source: Incoming, mask: Array, masked: bool, zeroed: bool = True
) -> tuple[Reading, Array | None]:
    """Its reading with zeros where it is masked or bad, and where it is bad and not masked."""
    reading = source.resolve(mask if masked else None)
    kept, bad = mask, None
    if reading.bad is not None:
        mask, bad = aligned([mask, reading.bad])
        kept, bad = (mask & ~bad, mask & bad) if masked else (~bad, bad)
    if zeroed and (masked or bad is not None):
        return reading._replace(value=keep_rows(kept, reading.value)), bad
    return reading._replace(value=jax.tree.map(jnp.asarray, reading.value)), bad
