"""Lets `jax.export` serialise a function that takes or returns one of this package's pytrees."""

import pickle
from typing import TypeVar

import jax

Kind = TypeVar("Kind", bound=type)


def exportable(kind: Kind) -> Kind:
    """Register a named tuple, or a class that JAX knows as a pytree already.

    What is not arrays, such as the names of metrics, is pickled.
    """
    name = f"jaxmetrics.{kind.__name__}"
    if issubclass(kind, tuple):
        jax.export.register_namedtuple_serialization(kind, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            kind, serialized_name=name, serialize_auxdata=_pickled, deserialize_auxdata=pickle.loads
        )
    return kind


def _pickled(static: object) -> bytes:
    try:
        return pickle.dumps(static)
    except (pickle.PicklingError, AttributeError) as error:
        raise ValueError(
            "An exported accumulator holds its metrics, and one of them cannot be pickled. Define "
            "its function at the top of a module, and not as a lambda, or export a function of "
            "the accumulator's jax.tree.leaves."
        ) from error
