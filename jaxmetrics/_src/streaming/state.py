"""An accumulator's arrays, and how two states merge, on one device or many.

A `State` holds sums, flags of bad input, and two things that not every accumulator needs:

- a `Buffer` of rows, for the metrics that sort;
- the sums of every bootstrap replicate, as `RowDraws` or as `GroupDraws`. Each has a small sketch
  beside it: `Streams` notices random numbers that were used twice, and `SeenGroups` counts groups.

Each of these has a `merge`. They come first here, then `State` with its own, and last what it takes
to count every row once when states live on the devices of a mapped axis.

Every field name here, and in the states of the summaries, is part of the stored format. To change
one, or what it means, raise `FORMAT_VERSION`.
"""

from collections.abc import Hashable
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from jaxmetrics._src.core.backends import varying_axes, varying_over
from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.numerics import namespace, working_float
from jaxmetrics._src.core.sums import ranks_among
from jaxmetrics._src.core.types import AnyArray, Tree
from jaxmetrics._src.inputs.batch import keep_rows
from jaxmetrics._src.inputs.readers import NO_LABEL
from jaxmetrics._src.sampling.bits import derived_key
from jaxmetrics._src.streaming.spec import Spec, signatures
from jaxmetrics._src.summaries.ranking import run_starts

# --------------------------------------------------------------------------------------------------
# The buffer
# --------------------------------------------------------------------------------------------------


@exportable
class Buffer(NamedTuple):
    """The unmasked rows so far, filled from the front up to a fixed capacity."""

    filled: Int[Array, ""]  # It stops at capacity + 1, which marks an overflow and cannot wrap.
    rows: dict[str, PyTree]  # Each array has a leading axis of the capacity.

    @classmethod
    def empty(cls, capacity: int, like: dict[str, PyTree]) -> "Buffer":
        rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), like)
        return cls(jnp.zeros((), jnp.int32), rows)

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    @property
    def overflowed(self) -> Bool[Array, ""]:
        return self.filled > self.capacity

    @property
    def contents(self) -> dict[str, PyTree]:
        """The rows, with zeros in the free places."""
        return keep_rows(self.taken, self.rows)

    def append(self, rows: dict[str, PyTree], mask: Bool[Array, " rows"]) -> "Buffer":
        """With the unmasked rows after the present ones. Any past the capacity are dropped."""
        ranks = ranks_among(mask)
        places = jnp.where(mask, self.filled + ranks, self.capacity)
        stored = jax.tree.map(lambda x, new: x.at[places].set(new, mode="drop"), self.rows, rows)
        return Buffer(self._add(self.filled, mask.sum(dtype=jnp.int32)), stored)

    def merge(self, other: "Buffer") -> "Buffer":
        rows = self.append(other.rows, other.taken).rows
        return Buffer(self._add(self.filled, other.filled), rows)

    def all_reduce(self, axes: tuple[Hashable, ...], filled: Int[Array, " devices"]) -> "Buffer":
        """Each device puts its rows after those of the devices before it, and zeros elsewhere.

        Their sum takes the memory of one buffer, where gathering would take one for each device.
        """
        ends = lax.associative_scan(self._add, filled)
        start = jnp.pad(ends, (1, 0))[lax.axis_index(axes)]
        placed = Buffer(start, jax.tree.map(jnp.zeros_like, self.rows)).merge(self)
        return Buffer(ends[-1], lax.psum(placed.rows, axes))

    @property
    def taken(self) -> Bool[Array, " capacity"]:
        """Which places hold a row."""
        return jnp.arange(self.capacity, dtype=jnp.int32) < self.filled

    def _add(self, first: Array, second: Array) -> Array:
        return jnp.minimum(first + second, self.capacity + 1)


# --------------------------------------------------------------------------------------------------
# Two sketches: of the random streams used, and of the groups seen
# --------------------------------------------------------------------------------------------------


_KEPT = 64  # Streams in a record.
_NONE = np.uint32(2**32 - 1)  # It marks a free place in either sketch, and sorts last.


def stream_of(key: UInt32[Array, " 2"], device: Int[Array, ""] | int) -> UInt32[Array, " 2"]:
    """The key from which one device draws the tickets of its rows."""
    # The constant keeps it apart from the keys that `jax.random.split` makes of the same key.
    return derived_key(key, np.uint32(0xACC00001), device)


@exportable
class Streams(NamedTuple):
    """A record of the random streams that an accumulator drew from, to notice one used twice.

    A row's ticket follows from the stream, the number of the update and its place in the batch. So
    two accumulators with one key give their rows the same tickets. Merged, those rows would be
    resampled together, which makes an interval too wide or too narrow.

    The record is a bottom-k sketch: it keeps the streams with the smallest fingerprints, so any two
    records keep the same ones of those that they share. A shared stream was used twice if its
    ranges of updates overlap: 0 to 3 and 2 to 5 do, and 0 to 3 and 4 to 5 do not.
    """

    fingerprint: UInt32[Array, " kept"]  # The first word of each stream's key, in order.
    first_update: UInt32[Array, " kept"]  # The first and last update that drew from it.
    last_update: UInt32[Array, " kept"]
    repeated: Bool[Array, ""]  # Some merge met such an overlap.

    @classmethod
    def empty(cls) -> "Streams":
        zeros = jnp.zeros(_KEPT, jnp.uint32)
        return cls(zeros + _NONE, zeros, zeros, jnp.zeros((), bool))

    def including(
        self, stream: UInt32[Array, " 2"], update: UInt32[Array, ""], drew: Bool[Array, ""]
    ) -> "Streams":
        fingerprint = jnp.where(drew, jnp.minimum(stream[0], _NONE - 1), _NONE)
        return self.merge(Streams(fingerprint[None], update[None], update[None], self.repeated))

    def merge(self, other: "Streams") -> "Streams":
        theirs = other.fingerprint[None]
        same = (self.fingerprint[:, None] == theirs) & (theirs != _NONE)
        first = jnp.where(same, other.first_update[None], _NONE).min(axis=1)
        last = jnp.where(same, other.last_update[None], 0).max(axis=1)
        overlap = same.any(axis=1) & (first <= self.last_update) & (self.first_update <= last)
        known = (
            self.fingerprint,
            jnp.minimum(first, self.first_update),
            jnp.maximum(last, self.last_update),
        )
        unknown = jnp.where(same.any(axis=0), _NONE, other.fingerprint)
        new = unknown, other.first_update, other.last_update
        joined = jnp.concatenate([jnp.stack(known), jnp.stack(new)], axis=1)
        fingerprint, first, last = joined[:, jnp.argsort(joined[0])[:_KEPT]]
        return Streams(fingerprint, first, last, self.repeated | other.repeated | overlap.any())


EXACT_GROUPS = 1024  # Fewer groups than this are counted exactly.


@exportable
class SeenGroups(NamedTuple):
    """Enough of the groups' random tickets to count them, and to tell two sets of them apart.

    It is a bottom-k sketch. The tickets are uniform, so if the k-th smallest lies a share u of the
    way through their range, there are about (k - 1) / u of them (Beyer et al. 2007, "On synopses
    for distinct-value estimation under multiset operations"). With k = 1,024 and u = 0.1, that is
    10,230 groups. Two accumulators saw the same ids if both fields are equal.
    """

    # The smallest distinct first words of the tickets, in order.
    smallest: UInt32[Array, " kept"]
    checksum: UInt32[Array, " 2"]  # The sum of the tickets of all the rows, or positions.

    @classmethod
    def empty(cls) -> Self:
        return cls(jnp.full(EXACT_GROUPS, _NONE), jnp.zeros(2, jnp.uint32))

    @classmethod
    def of(cls, tickets: UInt32[Array, "units 2"], sizes: Int[Array, " units"]) -> Self:
        """Of units with so many unmasked rows or positions. It is only fit to be merged."""
        words = jnp.where(sizes > 0, jnp.minimum(tickets[:, 0], _NONE - 1), _NONE)
        checksum = (tickets * sizes.astype(jnp.uint32)[:, None]).sum(axis=0, dtype=jnp.uint32)
        return cls(words, checksum)

    def merge(self, other: Self) -> Self:
        words = lax.sort(jnp.concatenate([self.smallest, other.smallest]), is_stable=False)
        is_new = run_starts(words[:, None])
        places = jnp.where(is_new, ranks_among(is_new), EXACT_GROUPS)
        smallest = jnp.full_like(self.smallest, _NONE).at[places].set(words, mode="drop")
        return self._replace(smallest=smallest, checksum=self.checksum + other.checksum)

    @property
    def n_groups(self) -> Float[Array, ""]:
        """Exact up to 1,023 groups, and then good to about 3%."""
        kept = (self.smallest != _NONE).sum().astype(working_float())
        estimate = (EXACT_GROUPS - 1) * 2.0**32 / self.smallest[-1].astype(kept.dtype)
        return jnp.where(kept < EXACT_GROUPS, kept, jnp.maximum(jnp.round(estimate), EXACT_GROUPS))


# --------------------------------------------------------------------------------------------------
# The state
# --------------------------------------------------------------------------------------------------


FORMAT_VERSION = 1


@exportable
class RowDraws(NamedTuple):
    """Replicates in which each row has a count of its own."""

    key: UInt32[Array, " 2"]  # The caller's, which never changes.
    next_update: UInt32[Array, ""]  # Its number. Only an update with unmasked rows advances it.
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
    sums: dict[str, PyTree]  # As `State.sums`, with a leading axis of replicates.

    @classmethod
    def empty(cls, key: Array, sums: dict[str, PyTree]) -> Self:
        return cls(key, SeenGroups.empty(), jnp.zeros((), bool), sums)

    def merge(self, other: Self, sums: dict[str, PyTree]) -> Self:
        spoiled = self.spoiled | other.spoiled | jnp.any(self.key != other.key)
        return self._replace(groups=self.groups.merge(other.groups), spoiled=spoiled, sums=sums)

    def without_rows(self, sums: dict[str, PyTree]) -> Self:
        return self._replace(groups=SeenGroups.empty(), sums=sums)


class State(NamedTuple):
    """All the arrays of an accumulator. Its flags have an entry for each `Tracked.slot`."""

    format_version: Int[Array, ""]  # The `FORMAT_VERSION` that it was made in.
    signature: UInt32[Array, " 2"]  # The hash of what its numbers mean, from `signatures`.
    invalid: Bool[Array, " metrics"]  # The metric met a bad value.
    negative_label: Int[Array, " metrics"]  # The one that a binary problem has used so far.
    # Rows that this device alone has, and rows from `all_reduce`, which every device has. Both
    # are set where it is not known which rows are which.
    has_local_rows: Bool[Array, ""]
    has_reduced_rows: Bool[Array, ""]
    sums: dict[str, PyTree]  # The state of each term that merges, under its stored name.
    buffer: Buffer | None = None  # None without a capacity.
    bootstrap: RowDraws | GroupDraws | None = None  # None without `n_resamples`.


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


# --------------------------------------------------------------------------------------------------
# States on the devices of a mapped axis
#
# `all_reduce` adds up the devices' states, so each row must be in exactly one of them. After it,
# every device holds all the rows. Before more are added, `without_copies` therefore empties the
# state on all devices but the first. With 3 rows on one device and 2 on another:
#
#     (3, 2)  all_reduce  (5, 5)  without_copies  (5, 0)  one more each  (6, 1)  all_reduce  (7, 7)
# --------------------------------------------------------------------------------------------------


Axes: TypeAlias = tuple[Hashable, ...]


def is_mapped(axes: Axes) -> bool:
    """Whether this code runs inside a `shard_map`, `pmap` or `vmap` over these axes."""
    try:
        lax.axis_size(axes)
    except NameError:
        return False
    return bool(axes)


def device_index(axes: Axes) -> Int[Array, ""] | int:
    return lax.axis_index(axes) if is_mapped(axes) else 0


def varying(axes: Axes, state: State) -> State:
    """Typed as differing between devices, which a `scan` carry must be from its first step."""
    return varying_over(_replicated_over(axes, ()), state) if is_mapped(axes) else state


def without_copies(axes: Axes, state: State) -> State:
    """Leave rows that all devices hold to the first, or `all_reduce` would count them on each.

    `shard_map` knows from its types what is replicated. Elsewhere the state's own flags tell.
    """
    if not is_mapped(axes):
        return state
    replicated = _replicated_over(axes, state)
    spare = state.has_reduced_rows & (lax.axis_index(axes) > 0)
    if replicated:
        spare |= lax.axis_index(replicated) > 0
    # Sums that mix every device's rows with this one's own cannot be taken apart again.
    mixed = state.has_reduced_rows & state.has_local_rows & (replicated != axes)
    state = _emptied(spare, state)._replace(
        invalid=state.invalid | mixed,
        has_local_rows=state.has_local_rows | state.has_reduced_rows,
        has_reduced_rows=jnp.zeros((), bool),
    )
    return varying(axes, state)


def merge_on_devices(spec: Spec, first: State, second: State) -> State:
    """`merge`, where one state may hold rows that every device has, and the other may not."""
    axes = spec.settings.axes
    states = first, second
    if not is_mapped(axes):
        return merge(spec, *states)
    apart = without_copies(axes, first), without_copies(axes, second)
    if _replicated_over(axes, first) != _replicated_over(axes, second):
        states = apart
    elif not _replicated_over(axes, states):
        local = first.has_local_rows | second.has_local_rows
        states = jax.tree.map(lambda *either: jnp.where(local, *either), apart, states)
    return merge(spec, *states)


def all_reduce(spec: Spec, state: State) -> State:
    """The state of the rows of all devices, on each of them."""
    state = without_copies(spec.settings.axes, state)
    everyone, filled = lax.all_gather(
        (state._replace(buffer=None), state.buffer and state.buffer.filled),
        spec.settings.axes,
        # JAX 0.10 refuses "invarying" under vmap, where no type tells the two apart.
        to="invarying" if varying_axes(lax.axis_index(spec.settings.axes)) else "varying",
    )
    # Every device merges the same states in the same order, and so gets the same bits.
    first = jax.tree.map(lambda x: x[0], everyone)
    rest = jax.tree.map(lambda x: x[1:], everyone)
    total, _ = lax.scan(lambda total, other: (merge(spec, total, other), None), first, rest)
    return total._replace(
        has_reduced_rows=total.has_local_rows,
        has_local_rows=jnp.zeros((), bool),
        buffer=state.buffer and state.buffer.all_reduce(spec.settings.axes, filled),
    )


def _replicated_over(axes: Axes, tree: PyTree) -> Axes:
    """The axes over which the types prove `tree` equal. Only `shard_map` keeps such types."""
    varies = varying_axes(tree)
    return tuple(axis for axis in axes if axis in varying_axes(lax.axis_index(axes)) - varies)


def _emptied(spare: Bool[Array, ""], state: State) -> State:
    """The state without its rows where `spare` is set, and otherwise as it is."""

    def cleared(tree: Tree, empty: Tree | None = None) -> Tree:
        empty = jax.tree.map(jnp.zeros_like, tree) if empty is None else empty
        return jax.tree.map(lambda none, x: jnp.where(spare, none, x), empty, tree)

    buffer, bootstrap = state.buffer, state.bootstrap
    if buffer:  # Its rows are left in their places, since clearing them would cost O(capacity).
        buffer = buffer._replace(filled=cleared(buffer.filled))
    if bootstrap:
        zeros = jax.tree.map(jnp.zeros_like, bootstrap.sums)
        bootstrap = cleared(bootstrap, bootstrap.without_rows(zeros))
    return state._replace(sums=cleared(state.sums), buffer=buffer, bootstrap=bootstrap)
