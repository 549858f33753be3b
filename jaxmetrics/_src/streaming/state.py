"""The arrays of an accumulator, and how two states combine.

Every field name here, and in the states of the summaries, is part of the stored format. To change
one, or what it means, raise `FORMAT_VERSION`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree, UInt32

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.inputs.readers import NO_LABEL
from jaxmetrics._src.streaming.buffer import Buffer
from jaxmetrics._src.streaming.groups import SeenGroups
from jaxmetrics._src.streaming.signatures import signatures
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.streams import Streams

FORMAT_VERSION = 1


@exportable
class RowDraws(NamedTuple):
    """Replicates in which each row has a count of its own."""

    key: UInt32[Array, " 2"]
    next_update: UInt32[Array, ""]
    streams: Streams
    sums: dict[str, PyTree]  # As `State.sums`, with a leading axis of replicates.

    @classmethod
    def empty(cls, key: Array, sums: dict[str, PyTree]) -> Self:
        return cls(key, jnp.uint32(0), Streams.empty(), sums)

    @property
    def spoiled(self) -> Bool[Array, ""]:
        """Whether the replicates are no bootstrap, as after a merge of two that shared a key."""
        return self.streams.repeated

    def merge(self, other: Self, sums: dict[str, PyTree]) -> Self:
        next_update = jnp.maximum(self.next_update, other.next_update)
        return self._replace(
            next_update=next_update, streams=self.streams.merge(other.streams), sums=sums
        )

    def without_rows(self, sums: dict[str, PyTree]) -> Self:
        return self._replace(streams=Streams.empty(), sums=sums)


@exportable
class GroupDraws(NamedTuple):
    """Replicates in which a group's count follows from its id and the key."""

    key: UInt32[Array, " 2"]
    groups: SeenGroups
    spoiled: Bool[Array, ""]  # It was merged with one that had another key.
    sums: dict[str, PyTree]

    @classmethod
    def empty(cls, key: Array, sums: dict[str, PyTree]) -> Self:
        return cls(key, SeenGroups.empty(), jnp.zeros((), bool), sums)

    def merge(self, other: Self, sums: dict[str, PyTree]) -> Self:
        spoiled = self.spoiled | other.spoiled | jnp.any(self.key != other.key)
        return self._replace(groups=self.groups.merge(other.groups), spoiled=spoiled, sums=sums)

    def without_rows(self, sums: dict[str, PyTree]) -> Self:
        return self._replace(groups=SeenGroups.empty(), sums=sums)


class State(NamedTuple):
    format_version: Int[Array, ""]
    signature: UInt32[Array, " 2"]
    invalid: Bool[Array, " metrics"]  # The metric met a bad value.
    negative_label: Int[Array, " metrics"]  # The one that a binary task has used so far.
    # Rows that this device alone has, and rows from `all_reduce`, which every device has. Both
    # are set where it is not known which rows are which.
    has_local_rows: Bool[Array, ""]
    has_reduced_rows: Bool[Array, ""]
    sums: dict[str, PyTree]
    buffer: Buffer | None = None
    bootstrap: RowDraws | GroupDraws | None = None


def stored_fields(spec: Spec) -> list[str]:
    absent = {
        "buffer": spec.settings.capacity is None,
        "bootstrap": spec.settings.n_resamples is None,
    }
    return [name for name in State._fields if not absent.get(name)]


def is_foreign(spec: Spec, state: State) -> Bool[AnyArray, ""]:
    """Whether the state was restored from a checkpoint in which its numbers meant other things."""
    known = (state.signature[None] == signatures(spec)).all(axis=1).any()
    return namespace(known).asarray((state.format_version != FORMAT_VERSION) | ~known)


def with_findings(
    state: State, invalid: Bool[Array, " metrics"], negative_label: Int[Array, " metrics"]
) -> State:
    """Take in what was found of other rows. A second negative label makes three classes."""
    pair = state.negative_label, negative_label
    differ = (jnp.minimum(*pair) != NO_LABEL) & (state.negative_label != negative_label)
    return state._replace(
        invalid=state.invalid | invalid | differ, negative_label=jnp.maximum(*pair)
    )


def merge(spec: Spec, first: State, second: State) -> State:
    state = with_findings(first, second.invalid | is_foreign(spec, second), second.negative_label)
    state = state._replace(
        has_local_rows=first.has_local_rows | second.has_local_rows,
        has_reduced_rows=first.has_reduced_rows | second.has_reduced_rows,
        sums=spec.layout.merge(first.sums, second.sums),
    )
    if first.buffer and second.buffer:
        state = state._replace(buffer=first.buffer.merge(second.buffer))
    if first.bootstrap and second.bootstrap:
        sums = jax.vmap(spec.layout.merge)(first.bootstrap.sums, second.bootstrap.sums)
        state = state._replace(bootstrap=first.bootstrap.merge(second.bootstrap, sums))  # type: ignore[arg-type]
    return state
