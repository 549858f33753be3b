"""The type aliases that the whole package shares, and its hashable partial functions."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

# What users pass: a JAX or NumPy array, a list, a pandas or polars object, a CPU tensor.
Data: TypeAlias = Any
PerRow: TypeAlias = Any  # The same, for what goes with the rows: weights, masks and ids.

# The same after conversion. A NumPy array is "on the host", a JAX array "on the device".
AnyArray: TypeAlias = jax.Array | np.ndarray

Label: TypeAlias = bool | int | float | str
Average: TypeAlias = Literal["auto", "binary", "micro", "macro", "weighted", "samples"] | None
Key: TypeAlias = jax.Array | np.ndarray | np.integer | int


Tree = TypeVar("Tree")  # Any pytree of arrays, where a function returns one like its argument.


class HasDtype(Protocol):
    """An array, or a description of one."""

    @property
    def dtype(self) -> np.dtype: ...


Returned = TypeVar("Returned", covariant=True)


@dataclass(frozen=True)
class HashablePartial(Generic[Returned]):
    """A function with keyword options. Unlike `functools.partial`, equal ones compare equal."""

    function: Callable[..., Returned]
    options: tuple[tuple[str, Hashable], ...]  # Sorted by name.

    def __call__(self, *args: object) -> Returned:
        return self.function(*args, **dict(self.options))


def bind(function: Callable[..., Returned], **options: Hashable) -> HashablePartial[Returned]:
    """`functools.partial` for a function that is in the key of a compiled program."""
    return HashablePartial(function, tuple(sorted(options.items())))
