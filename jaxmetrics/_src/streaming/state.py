"""The arrays of an accumulator, and how two states combine.

Every field name here, and in the states of the summaries, is part of the stored format. To change
one, or what it means, raise `FORMAT_VERSION`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from jaxmetrics._src.inputs.readers import NO_LABEL
from jaxmetrics._src.streaming.buffer import Buffer
from jaxmetrics._src.streaming.layout import layout_of, signature
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.streams import Streams

FORMAT_VERSION = 1


class Bootstrap(NamedTuple):
    key: UInt32[Array, " 2"]
    next_update: UInt32[Array, ""]
    streams: Streams
    sums: dict[str, Any]  # As `State.sums`, with a leading axis of replicates.


class State(NamedTuple):
    format_version: Int[Array, ""]
    signature: UInt32[Array, " 2"]
    invalid: Bool[Array, " metrics"]  # The metric met a bad value.
    negative_label: Int[Array, " metrics"]  # The one that a binary task has used so far.
    # Rows that this device alone has, and rows from `all_reduce`, which every device has. Both
    # are set where it is not known which rows are which.
    has_local_rows: Bool[Array, ""]
    has_reduced_rows: Bool[Array, ""]
    sums: dict[str, Any]
    buffer: Buffer | None = None
    bootstrap: Bootstrap | None = None


def stored_fields(spec: Spec) -> list[str]:
    absent = {"buffer": spec.capacity is None, "bootstrap": spec.n_resamples is None}
    return [name for name in State._fields if not absent.get(name)]


def is_foreign(spec: Spec, state: State) -> Bool[Array, ""]:
    """Whether the state was restored from a checkpoint in which its numbers meant other things."""
    return (state.format_version != FORMAT_VERSION) | jnp.any(state.signature != signature(spec))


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
    layout = layout_of(spec)
    state = with_findings(first, second.invalid | is_foreign(spec, second), second.negative_label)
    state = state._replace(
        has_local_rows=first.has_local_rows | second.has_local_rows,
        has_reduced_rows=first.has_reduced_rows | second.has_reduced_rows,
        sums=layout.merge(first.sums, second.sums),
    )
    if first.buffer and second.buffer:
        state = state._replace(buffer=first.buffer.merge(second.buffer))
    if first.bootstrap and second.bootstrap:
        ours, theirs = first.bootstrap, second.bootstrap
        bootstrap = Bootstrap(
            ours.key,
            jnp.maximum(ours.next_update, theirs.next_update),
            ours.streams.merge(theirs.streams),
            jax.vmap(layout.merge)(ours.sums, theirs.sums),
        )
        state = state._replace(bootstrap=bootstrap)
    return state
