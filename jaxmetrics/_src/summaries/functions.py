"""The caller's own JAX function of the whole data, as a summary whose statistics are its value."""

import functools
import hashlib
import inspect
import numbers
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmetrics._src.core.indexing import take
from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.units import Resamples
from jaxmetrics._src.summaries.base import Summary

NOT_ACCUMULATED = (
    "is not one of jaxmetrics' metrics, so there is no telling how its batches combine. Bind "
    "options with functools.partial rather than a lambda. If it is a mean over rows, track its "
    "value for each row with jaxmetrics.mean, or make it with define_metric or derive."
)
_KEEP_THE_SIZE = ("strata=", "block_size=")  # Every replicate then has as many rows as the data.


@dataclass(frozen=True)
class _Held:
    """An object that is compared by a token. Holding it keeps its id from reuse."""

    token: Any
    value: Any = field(compare=False)


@dataclass(frozen=True)
class CallersFunction:
    """A function and its bound options, by value, so that a new `partial` compiles nothing.

    Arrays among the options are left out, to be passed as arguments.
    """

    structure: Any
    leaves: tuple[_Held | None, ...]
    # What it computes now. A global or an attribute that it reads may change between calls.
    fingerprint: Hashable = None

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any, **options: Any) -> tuple[Self, list[Any]]:
        leaves, structure = jax.tree.flatten((function, args, options))
        static = tuple(None if _is_array(x) else by_value(x) for x in leaves)
        return cls(structure, static), list(filter(_is_array, leaves))

    def __call__(self, arrays: Sequence[Array], *data: Any, **more: Any) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if x is None else x.value for x in self.leaves]
        function, args, options = jax.tree.unflatten(self.structure, leaves)
        return function(*args, *data, **options, **more)

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """A summary's inputs as the data, and the function's own arrays, which follow it."""
        count = len(inputs) - self.leaves.count(None)
        return inputs[:count], inputs[count:]

    def with_closure(self) -> Self:
        """Itself with a fingerprint of the plain values that it reads from outside.

        It serves for a function whose arguments' shapes are not known until the program is traced.
        """
        functions = [x.value for x in self.leaves if x and inspect.isfunction(x.value)]
        read = [
            x for f in functions for names in inspect.getclosurevars(f)[:2] for x in names.values()
        ]
        plain = (x for x in jax.tree.leaves(read) if isinstance(x, numbers.Number) or _is_array(x))
        return replace(self, fingerprint=tuple(map(_constant, plain)))

    def traced(self, name: str, *args: Any, **more: Any) -> tuple[Self, Any]:
        """Itself with the fingerprint of a call on arrays like these, and the result's shapes."""
        try:  # Through a new partial, since JAX remembers the trace of an equal function.
            trace = jax.make_jaxpr(functools.partial(self), return_shape=True)
            jaxpr, shapes = trace(*jax.tree.map(_abstract, args), **jax.tree.map(_abstract, more))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                f"{name} cannot run under jax.jit. Write it with jax.numpy, not NumPy or "
                "scikit-learn, and with jnp.where in place of `if` and boolean indexing. To "
                "bootstrap it as it is, wrap it in jaxmetrics.python_metric."
            ) from error
        return replace(self, fingerprint=(str(jaxpr), *map(_constant, jaxpr.consts))), shapes


@dataclass(frozen=True)
class WholeFunction(Summary):
    """It is given the counts as weights if it is `weighted`, and otherwise the drawn rows."""

    function: CallersFunction
    weighted: bool
    opaque = True

    def prepare(self, weights: Array, /, *inputs: Any) -> tuple[Sequence[Array], list[Array]]:
        # Rows that do not count copy one that does: a function may divide by a masked row's zero.
        (data, arrays), counts = self.function.split(inputs), weights > 0
        return arrays, [jnp.where(along_rows(counts, x), x, x[counts.argmax()][None]) for x in data]

    def finish(self, prepared: Any, weights: Array) -> Any:
        arrays, data = prepared
        value = self.function(arrays, *data, **{"sample_weight": weights} if self.weighted else {})
        return jax.tree.map(lambda x: jnp.asarray(x).astype(weights.dtype), value)

    def replicates(self, ready: Any, drawn: Resamples) -> Any:
        if self.weighted:
            return super().replicates(ready, drawn)
        (arrays, data), units = ready
        return jax.vmap(
            lambda rows: self.finish((arrays, [take(x, rows) for x in data]), units.weights)
        )(drawn.rows)

    @property
    def needs_draws(self) -> bool:
        return not self.weighted

    def refusal(self, wanted: Collection[str]) -> str | None:
        if "an Accumulator" in wanted:
            return NOT_ACCUMULATED
        if self.weighted or not (refused := [x for x in wanted if x not in _KEEP_THE_SIZE]):
            return None
        return (
            "has no sample_weight parameter, so it is given the drawn rows, which does not work "
            f"with {' or '.join(refused)}. Add that parameter, and weight each row by it."
        )


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))


def _constant(x: Any) -> Hashable:
    if isinstance(x, jax.Array):  # It cannot change.
        return _Held(id(x), x)
    return hashlib.sha256(np.asarray(x).tobytes()).digest()


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def by_value(x: Any) -> _Held:
    try:
        hash(x)
    except TypeError:  # It may change between calls, so it equals nothing else.
        return _Held(object(), x)
    return _Held((type(x), x), x)  # With the type, since 1 == 1.0 == True.
