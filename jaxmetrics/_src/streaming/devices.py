"""States on the devices of a mapped axis, where every row must be counted by exactly one."""

from collections.abc import Hashable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jaxmetrics._src.core.backends import varying_axes, varying_over
from jaxmetrics._src.core.types import Tree
from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import State, merge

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
    state = without_copies(spec.settings.axes, state)
    everyone, filled = lax.all_gather(
        (state._replace(buffer=None), state.buffer and state.buffer.filled),
        spec.settings.axes,
        # JAX 0.10 refuses "invarying" under vmap, where no type tells the two apart.
        to="invarying" if varying_axes(lax.axis_index(spec.settings.axes)) else "varying",
    )
    # Every device merges the same states in the same order, and so gets the same bits.
    first, rest = (jax.tree.map(lambda x, i=i: x[i], everyone) for i in (0, slice(1, None)))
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
    def cleared(tree: Tree, empty: Tree | None = None) -> Tree:
        empty = jax.tree.map(jnp.zeros_like, tree) if empty is None else empty
        return jax.tree.map(lambda none, x: jnp.where(spare, none, x), empty, tree)

    buffer, bootstrap = state.buffer, state.bootstrap
    if buffer:  # Its rows are left in their places, since clearing them would cost O(capacity).
        buffer = buffer._replace(filled=cleared(buffer.filled))
    if bootstrap:
        bootstrap = cleared(
            bootstrap, bootstrap.without_rows(jax.tree.map(jnp.zeros_like, bootstrap.sums))
        )
    return state._replace(sums=cleared(state.sums), buffer=buffer, bootstrap=bootstrap)
