"""The caller's own functions, among the metrics."""

import inspect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmetrics._src.indexing import take
from jaxmetrics._src.inputs.columns import is_text
from jaxmetrics._src.inputs.readers import Checks
from jaxmetrics._src.metric import Requested
from jaxmetrics._src.numerics import working_float
from jaxmetrics._src.types import AnyArray


class _ByIdentity:
    """Holds an unhashable option. It may change between calls, so it equals no other holder."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(frozen=True)
class OwnFunction:
    """A function and its bound options, by value, so that a new `partial` compiles nothing.

    Arrays among the options are left out, to be passed as arguments.
    """

    structure: Any
    leaves: tuple[tuple[type, Any] | None, ...]  # With the type, since 1 == 1.0 == True.
    weighted: bool

    @classmethod
    def of(cls, requested: Requested) -> tuple["OwnFunction", list[AnyArray]]:
        parts = requested.function, requested.args, requested.options
        leaves, structure = jax.tree.flatten(parts)
        static = tuple(None if _is_array(x) else (type(x), _hashable(x)) for x in leaves)
        return cls(structure, static, takes_weights(requested)), list(filter(_is_array, leaves))

    def __call__(
        self,
        arrays: Sequence[Array],
        data: Sequence[Array],
        weights: Float[Array, " rows"],
        drawn: Int[Array, " rows"] | None,
    ) -> Float[Array, "*shape"]:
        remaining = iter(arrays)
        leaves = [next(remaining) if x is None else _unwrapped(x[1]) for x in self.leaves]
        function, args, options = jax.tree.unflatten(self.structure, leaves)
        if self.weighted:
            value = function(*args, *data, sample_weight=weights, **options)
        else:
            rows = data if drawn is None else [take(x, drawn) for x in data]
            value = function(*args, *rows, **options)
        if not (_is_array(value) or np.isscalar(value)) or jnp.iscomplexobj(value):
            raise ValueError(
                f"{getattr(function, '__name__', function)} returned a {type(value).__name__}, "
                "but a metric must return one real array. Stack the values, or list the metrics."
            )
        return jnp.asarray(value).astype(working_float())


def takes_weights(requested: Requested) -> bool:
    return "sample_weight" in inspect.signature(requested.function).parameters


def as_given(x: AnyArray, checks: Checks) -> AnyArray:
    """The reader of these functions' data. It refuses only what JAX could not hold."""
    if is_text(x):
        checks.numbers(x)
    if isinstance(x, np.ndarray):
        narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        lost = np.isinf(narrow) & ~np.isinf(x) if x.dtype.kind == "f" else narrow != x
        checks.reject(lost, f"a value too large for {narrow.dtype}", "Enable JAX's x64 mode.")
    return x


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _hashable(x: Any) -> Hashable:
    try:
        hash(x)
    except TypeError:
        return _ByIdentity(x)
    return x


def _unwrapped(x: Any) -> Any:
    return x.value if isinstance(x, _ByIdentity) else x
