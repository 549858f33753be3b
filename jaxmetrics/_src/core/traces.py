"""What a function of the caller's computes right now, as JAX's trace of it says.

A function may read globals, attributes and other functions, all of which can change between two
calls. Only tracing it tells. So it is traced at every call, and programs go by the trace.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun, subjaxprs
from jax.extend.linear_util import WrappedFun
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.fingerprints import Held, by_value
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.types import AnyArray

# A larger constant is the caller's data, so a program that holds one is not written to disk.
_LARGEST_PLAIN_CONSTANT = 32
# These say where an operation runs, and not what it computes.
_PLACEMENT = ("sharding", "mesh", "layout")
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


@dataclass(frozen=True)
class BoundFunction:
    """A function with its options, by value, so that a new `partial` equals an earlier one.

    Arrays among the options are left out, to be passed as operands.
    """

    structure: PyTreeDef
    leaves: tuple[Held | None, ...]  # None in the place of each operand.

    @classmethod
    def of(
        cls, function: Callable[..., object], *args: object, **options: object
    ) -> tuple[Self, tuple[AnyArray, ...]]:
        leaves, structure = jax.tree.flatten((function, args, options))
        static = tuple(None if isinstance(x, AnyArray) else by_value(x) for x in leaves)
        return cls(structure, static), tuple(x for x in leaves if isinstance(x, AnyArray))

    def __call__(self, operands: Sequence[AnyArray], *data: object, **more: object) -> PyTree:
        remaining = iter(operands)
        leaves = [next(remaining) if x is None else x.value for x in self.leaves]
        function, args, options = jax.tree.unflatten(self.structure, leaves)
        return function(*args, *data, **options, **more)

    def split(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """A summary's inputs as the data, and the function's operands, which follow it."""
        count = len(inputs) - self.leaves.count(None)
        return inputs[:count], inputs[count:]


@dataclass(frozen=True)
class Trace:
    """Two traces are equal if they compute the same, whichever functions they came from."""

    digest: str
    structure: PyTreeDef  # Of the result.
    held: tuple[Held, ...]  # What the digest cannot tell, such as a callback or a device's array.
    jaxpr: ClosedJaxpr = field(compare=False, repr=False)
    arguments: PyTree[jax.ShapeDtypeStruct] = field(compare=False, repr=False)

    @classmethod
    def of(
        cls, function: Callable[..., object], name: str, args: PyTree, keywords: PyTree = None
    ) -> Self:
        """Of `function(*args, **keywords)`, whose arrays need only have shapes and dtypes."""
        args, keywords = jax.tree.map(abstract, (args, keywords or {}))
        try:  # Through a new partial, since JAX remembers the trace of an equal function.
            with jax.disable_jit(False):
                trace = jax.make_jaxpr(functools.partial(function), return_shape=True)
                jaxpr, result = trace(*args, **keywords)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                f"{name} cannot run under jax.jit. Write it with jax.numpy, not NumPy or "
                "scikit-learn, and with jnp.where in place of `if` and boolean indexing. To "
                "bootstrap it as it is, wrap it in jaxmetrics.python_metric."
            ) from error
        writer = _Writer(function)
        digest = hashlib.sha256(repr(writer.text(jaxpr)).encode()).hexdigest()
        return cls(digest, jax.tree.structure(result), tuple(writer.held), _detached(jaxpr), args)

    @property
    def result(self) -> PyTree[jax.ShapeDtypeStruct]:
        return jax.tree.unflatten(self.structure, map(abstract, self.jaxpr.out_avals))

    def is_current(self, function: Callable[..., object]) -> bool:
        """Whether the function still computes this."""
        now = Trace.of(function, "The function", self.arguments)
        return (now.digest, now._device_arrays) == (self.digest, self._device_arrays)

    @property
    def _device_arrays(self) -> list[Held]:
        """The rest of what is held may be new at every trace, as a callback's closure is."""
        return [x for x in self.held if isinstance(x.value, jax.Array)]

    def replay(self, *args: object) -> PyTree:
        """What the function gave when it was traced, for arrays of the shapes that it had then."""
        pairs = zip(jax.tree.leaves(args), self.jaxpr.in_avals, strict=True)
        leaves = [jnp.asarray(x, like.dtype) for x, like in pairs]
        return jax.tree.unflatten(self.structure, jaxpr_as_fun(self.jaxpr)(*leaves))

    def wrapping_dtype(self) -> np.dtype | None:
        """A dtype of integers in which it does arithmetic that easily wraps around, if any."""
        risky = {x.dtype for x in jax.tree.leaves(self.arguments) if wraps_easily(x.dtype)}
        return next((x for x in _arithmetic_dtypes(self.jaxpr.jaxpr) if x in risky), None)


def wraps_easily(dtype: np.dtype) -> bool:
    return dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4)


def abstract(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype that an array has inside a program."""
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))


def _detached(closed: ClosedJaxpr) -> ClosedJaxpr:
    """With copies of the NumPy arrays that the function read, which the caller may write to.

    A trace would otherwise change with a float32 array. And while it held JAX's float32 form of a
    float64 array, JAX would give that old form to every later trace.
    """

    def copied(x: Any) -> Any:
        if isinstance(x, Literal) and isinstance(x.val, np.ndarray):
            return Literal(np.array(x.val), x.aval)
        return np.array(x) if isinstance(x, np.ndarray) else x

    equations = [x.replace(invars=list(map(copied, x.invars))) for x in closed.eqns]
    return ClosedJaxpr(closed.jaxpr.replace(eqns=equations), list(map(copied, closed.consts)))


def _arithmetic_dtypes(jaxpr: Jaxpr) -> Iterator[np.dtype]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("add", "sub", "mul", "neg", "integer_pow", "square"):
            yield equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
    for inner in subjaxprs(jaxpr):
        yield from _arithmetic_dtypes(inner)


class _Writer:
    """Writes a trace out in full. JAX's own printing leaves out the values of constants."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.held: list[Held] = []

    def text(self, x: object) -> object:
        if isinstance(x, ClosedJaxpr | Jaxpr):
            constants = [self._constant(value) for value in getattr(x, "consts", ())]
            return self._equations(getattr(x, "jaxpr", x)), constants
        if isinstance(x, AnyArray):
            return self._constant(x)
        if isinstance(x, tuple | list):
            return [self.text(part) for part in x]
        if isinstance(x, WrappedFun):  # A custom derivative, which JAX traces only when needed.
            return self._source(x.debug_info.func_src_info)
        text = repr(x)
        # Two callbacks may print alike, whatever they do.
        is_opaque = " at 0x" in text or (callable(x) and not isinstance(x, type))
        return self._hold(by_value(x)) if is_opaque else text

    def _source(self, source: str) -> object:
        """JAX's own functions go by their place. Any other ties the trace to the whole function."""
        if _JAX_FOLDER in source:
            return source
        return self._hold(by_value(getattr(self.function, "func", self.function)))

    def _equations(self, jaxpr: Jaxpr) -> object:
        numbers: dict[Var, int] = {}

        def named(atoms: Iterable[Any]) -> list[object]:
            return [
                (
                    self._constant(x.val)
                    if isinstance(x, Literal)
                    else numbers.setdefault(x, len(numbers)),
                    str(getattr(x.aval, "dtype", None)),
                    getattr(x.aval, "shape", None),
                )
                for x in atoms
            ]

        lines: list[object] = [named(jaxpr.constvars), named(jaxpr.invars)]
        for equation in jaxpr.eqns:
            options = [
                (name, self.text(value))
                for name, value in sorted(equation.params.items())
                if not any(word in name for word in _PLACEMENT)
            ]
            if equation.primitive.name == "custom_jvp_call":
                # JAX wraps the rules of `defjvps` in its own function, which hides whose they are.
                source = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info
                options.append(("source", self._source(source)))
            inputs, outputs = named(equation.invars), named(equation.outvars)
            lines.append((equation.primitive.name, options, inputs, outputs))
        return lines, named(jaxpr.outvars)

    def _constant(self, x: object) -> object:
        if isinstance(x, jax.Array):  # It cannot change, and reading it would wait for the device.
            return self._hold(Held(id(x), x))
        values = np.asarray(x)
        digest = hashlib.sha256(values.tobytes()).hexdigest()
        if values.size > _LARGEST_PLAIN_CONSTANT:
            self._hold(Held(digest, None))
        return str(values.dtype), digest

    def _hold(self, held: Held) -> str:
        self.held.append(held)
        return "held"


@dataclass(frozen=True)
class RowFunction:
    """A function that works row by row, as a part of a program. It goes by its trace."""

    trace: Trace
    function: BoundFunction = field(compare=False)
    # A trace of two rows, for an accumulator, which must go on as the function was at first.
    kept: Trace | None = field(default=None, compare=False)

    def __call__(self, *inputs: Array) -> PyTree:
        data, operands = self.function.split(inputs)
        if self.kept is None or self.trace.is_current(self.function):
            return self.function(operands, *data)
        kept, (_, *like) = self.kept, self.kept.arguments
        if [x.shape[1:] for x in data] != [x.shape[1:] for x in like]:
            raise ValueError(
                "A per_row now computes something else than when this accumulator was created, "
                "and this batch has other positions than that one. Create the accumulator again."
            )

        def of_row(*row: Array) -> PyTree:
            twice = kept.replay(operands, *(jnp.stack([x, x]) for x in row))
            return jax.tree.map(lambda x: x[0], twice)

        return jax.vmap(of_row)(*data)


@dataclass(frozen=True)
class ValueFunction:
    """A formula of values whose shapes are fixed, as a part of a program. It goes by its trace."""

    trace: Trace
    function: BoundFunction = field(compare=False)
    operands: tuple[AnyArray, ...] = field(compare=False)  # The trace holds them as constants.

    def __call__(self, *values: PyTree) -> PyTree:
        # Inside `shard_map`, only the function itself gives the types that JAX needs there.
        unchanged = self.trace.is_current(functools.partial(self.function, self.operands))
        value = self.function(self.operands, *values) if unchanged else self.trace.replay(*values)
        return jax.tree.map(lambda x: jnp.asarray(x, working_float()), value)
