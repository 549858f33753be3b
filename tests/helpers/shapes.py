"""The type checker behind jaxtyping's import hook, which enforces every annotated shape."""

import typing

import jaxtyping
from beartype import beartype


def check(function):
    """Only shapes are checked, since a bad option must reach the package's own refusal."""
    # JAX rebuilds a pytree's dataclass around mapped axes and placeholders, which fit no shape.
    annotations = {} if function.__name__ == "__init__" else function.__annotations__
    function.__annotations__ = {name: x for name, x in annotations.items() if _has_shape(x)}
    return beartype(function) if function.__annotations__ else function


def _has_shape(annotation):
    if isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray):
        return True
    parts = typing.get_args(annotation)
    return any(not isinstance(part, list) and _has_shape(part) for part in parts)
