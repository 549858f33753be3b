"""Descriptions of Python values, which are equal only if the values mean the same.

A metric's options are described to find its plan again, and the static part of a program is
described to find that program on disk.

`describe` takes a value apart into nested tuples: `[1, True]` gives
`("builtins.list", ("int", 1), ("bool", True))`. What it cannot see into is the caller's, and the
three `by_` functions are the ways to compare such an object, mostly by a `Held` token.
"""

import dataclasses
import enum
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.tree_util import PyTreeDef

_PLAIN = (bool, int, str, bytes, range, type(None))
# The disk cache knows the version of these packages, so their functions can go by name.
_KNOWN_PACKAGES = ("jaxmetrics", "jax", "numpy", "builtins")
# A larger array is data, which is not worth hashing at every call.
_LARGEST_ARRAY = 4096


@dataclass(frozen=True)
class Held:
    """An object that is compared by a token, which means nothing to another process.

    Holding the object keeps its `id` from being used again.
    """

    token: Hashable  # All that is compared.
    value: Any = field(compare=False)


def by_value(x: object) -> Held:
    """An object that goes by its own `==`, if it can be hashed."""
    try:
        hash(x)
    except TypeError:  # It may change between calls, so it equals nothing else.
        return Held(object(), x)
    return Held((type(x), x), x)  # With the type, since 1 == 1.0 == True.


class UndescribableError(Exception):
    """A value holds an array that is on a device or large, or an object that can change."""


def by_identity(x: object) -> Hashable:
    """An object of the caller's, whose own `==` may overlook what a function reads of it."""
    is_text_or_set = isinstance(x, str | frozenset)
    if hasattr(x, "__array__") or (isinstance(x, Iterable) and not is_text_or_set):
        raise UndescribableError  # Planning reads its items, which can change.
    is_standard = type(x).__module__.partition(".")[0] in sys.stdlib_module_names
    if not is_standard:
        return Held(id(x), x)
    try:
        hash(x)
    except TypeError:
        raise UndescribableError from None
    return type(x), x  # Such as a date or a bound method, which is a new object at each call.


def by_description(x: object) -> Held:
    """Stricter than `by_value`, for an object that no trace looks into."""
    try:
        hash(x)
        return Held(describe(x, by_identity), x)
    except (TypeError, UndescribableError):
        return Held(object(), x)


def describe(x: object, unknown: Callable[[object], Hashable]) -> Hashable:
    """Nested tuples of plain values. `unknown` describes what is not ours, JAX's or plain data."""
    kind = type(x)
    if kind in _PLAIN:
        return kind.__name__, x
    if isinstance(x, float | np.generic | np.dtype):
        return _name_of(kind), repr(x)  # As text, since NaN does not equal itself.
    if isinstance(x, np.ndarray | jax.Array):
        if isinstance(x, jax.Array) or x.size > _LARGEST_ARRAY:
            raise UndescribableError
        items = describe(x.tolist(), unknown) if x.dtype == object else x.tobytes()
        return "array", str(x.dtype), x.shape, items
    if (contents := _contents_of(x)) is not None:
        # A caller's named tuple may be defined again, with the same name and other fields.
        is_callers = isinstance(x, tuple | list | dict) and not _is_known_by_name(kind)
        name = unknown(kind) if is_callers else _name_of(kind)
        return name, *(describe(item, unknown) for item in contents)
    return _name_of(x) if x is types.NoneType or _is_known_by_name(x) else unknown(x)


def _contents_of(x: object) -> Iterable[object] | None:
    """What decides the meaning of a container, or None if `x` is not one that we can see into."""
    if isinstance(x, tuple | list | dict) and not getattr(x, "__dict__", None):
        return x.items() if isinstance(x, dict) else x
    if isinstance(x, PyTreeDef):
        return x.node_data(), x.children()
    if isinstance(x, Mesh):
        return x.axis_names, str(x.axis_types), x.device_ids.tolist()
    if isinstance(x, NamedSharding):
        return x.mesh, str(x.spec), x.memory_kind
    if isinstance(x, Sharding) and len(x.device_set) == 1:
        devices: Iterable[Any] = x.device_set
        return [(device.platform, device.id) for device in devices], x.memory_kind
    if isinstance(x, Held | type) or not _is_known_by_name(type(x)):
        return None
    if isinstance(x, enum.Enum):
        return (x.name,)
    if isinstance(x, str):
        return (str(x),)
    if dataclasses.is_dataclass(x):
        return [getattr(x, each.name) for each in dataclasses.fields(x) if each.compare]
    return None


def _is_known_by_name(x: object) -> bool:
    """Whether importing its name gives this very object. A wrapper copies a function's name."""
    module = getattr(x, "__module__", None) or ""
    name = getattr(x, "__qualname__", "")
    known = module.partition(".")[0] in _KNOWN_PACKAGES
    return known and getattr(sys.modules.get(module), name, None) is x


def _name_of(x: Any) -> str:
    return f"{x.__module__}.{x.__qualname__}"
