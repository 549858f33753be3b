"""Type aliases shared by the whole package."""

from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

# What users pass: a JAX or NumPy array, a list, a pandas or polars object, a CPU tensor.
Data: TypeAlias = Any
PerRow: TypeAlias = Any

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
