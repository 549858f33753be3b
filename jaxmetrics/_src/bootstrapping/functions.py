"""The caller's own functions, among the metrics."""

import hashlib
import inspect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmetrics._src.indexing import take
from jaxmetrics._src.inputs.readers import Checks
from jaxmetrics._src.metric import Requested
from jaxmetrics._src.numerics import working_float
from jaxmetrics._src.types import AnyArray


class _ByIdentity:
    """Holds an unhashable option. It may change between calls, so it equals no other holder."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(frozen=True)
class _SameArray:
    """Equal for the same JAX array, which cannot change. Holding it keeps its id from reuse."""

    identity: int
    array: Array = field(compare=False)


@dataclass(frozen=True)
class OwnFunction:
    """A function and its bound options, by value, so that a new `partial` compiles nothing.

    Arrays among the options are left out, to be passed as arguments.
    """

    structure: Any
    leaves: tuple[tuple[type, Any] | None, ...]  # With the type, since 1 == 1.0 == True.
    weighted: bool
    # What it computes now. A global or an attribute that it reads may change between calls.
    fingerprint: Hashable = None

    @classmethod
    def of(
        cls, requested: Requested, data: Sequence[AnyArray], rows: int
    ) -> tuple["OwnFunction", list[AnyArray]]:
        parts = requested.function, requested.args, requested.options
        leaves, structure = jax.tree.flatten(parts)
        static = tuple(None if _is_array(x) else (type(x), _hashable(x)) for x in leaves)
        function = cls(structure, static, takes_weights(requested))
        arrays = list(filter(_is_array, leaves))
        try:  # Through a new partial, since JAX remembers the trace of an equal function.
            traced = jax.make_jaxpr(partial(function))(
                [_abstract(x.shape, x.dtype) for x in arrays],
                [_abstract((rows, *x.shape[1:]), x.dtype) for x in data],
                _abstract((rows,), working_float()),
                None,
            )
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                f"{requested.name} cannot run under jax.jit. Write it with jax.numpy, not NumPy or "
                "scikit-learn, and with jnp.where in place of `if` and boolean indexing."
            ) from error
        fingerprint = str(traced), *map(_constant, traced.consts)
        return replace(function, fingerprint=fingerprint), arrays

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
    checks.refuse_text(x)
    if isinstance(x, np.ndarray):
        narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        lost = np.isinf(narrow) & ~np.isinf(x) if x.dtype.kind == "f" else narrow != x
        checks.reject(lost, f"a value too large for {narrow.dtype}", "Enable JAX's x64 mode.")
    return x


def _abstract(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype, True))


def _constant(x: Any) -> Hashable:
    if isinstance(x, jax.Array):
        return _SameArray(id(x), x)
    return hashlib.sha256(np.asarray(x).tobytes()).digest()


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
