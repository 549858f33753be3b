"""What an accumulator needs to pass through Orbax's and Flax's checkpoints."""

import sys
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxmetrics._src.streaming.spec import Spec
from jaxmetrics._src.streaming.state import State


@dataclass(frozen=True)
class Static:
    """The part of an accumulator's pytree that is not arrays."""

    spec: Spec
    template: bool = field(compare=False)


def free_to_move(state: State) -> State:
    """Orbax commits what it restores to its template's device, though the template was not.

    A batch on other devices could then not be added, and inside the caller's `jit` nothing of
    ours could move the state.
    """

    def is_pinned(x: Any) -> bool:
        concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return concrete and x.committed and x.devices() == {jax.local_devices()[0]}

    if is_pinned(state.format_version) and all(map(is_pinned, jax.tree.leaves(state))):
        return jax.device_put(jax.device_get(state))
    return state


def register_with_flax(kind: type) -> None:
    """`flax.serialization` looks inside no unknown pytree. Importing it would take a second."""
    if serialization := sys.modules.get("flax.serialization"):
        serialization.register_serialization_state(kind, named_leaves, from_named_leaves, True)


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def from_named_leaves(like: Any, stored: dict[str, Any]) -> Any:
    leaves = sys.modules["flax.serialization"].from_state_dict(named_leaves(like), stored)
    return jax.tree.unflatten(jax.tree.structure(like), leaves.values())
