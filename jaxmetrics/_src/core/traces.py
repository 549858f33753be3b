"""What a function of the caller's computes right now, as JAX's trace of it says.

A function may read globals, attributes and other functions, all of which can change between two
calls. Only tracing it tells. So it is traced at every call, and programs go by the trace.

A program must then compute just what the trace that it goes by does. That takes a check, since a
program calls the function later, perhaps at another size, and JAX does not run a jitted part of it
again for shapes that it has seen. `Trace.call` makes the check, and replays the trace if it fails.

`BoundFunction` is the function with its options, and `Trace` what it computes. `RowFunction` and
`ValueFunction` pair the two, for the `per_row` and the formula of a metric that the caller defines.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var, jaxpr_as_fun, subjaxprs
from jax.extend.linear_util import WrappedFun
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.fingerprints import Held, by_value
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.types import AnyArray

# A larger constant is the caller's data, so a program that holds one is not written to disk.
_LARGEST_PLAIN_CONSTANT = 32
# Parameters that say where an operation runs or how its results nest, and not what it computes.
_IGNORED = ("sharding", "mesh", "layout", "out_trees")
# The objects of these packages print all that there is to them.
_PRINTING_ALL = ("builtins", "jax", "jaxlib", "numpy", "ml_dtypes")
# Derivatives that are written in these folders, JAX's and ours, read nothing that can change.
_FIXED_FOLDERS = tuple(
    f"{x}{os.sep}" for x in (Path(jax.__file__).parent, Path(__file__).parent.parent)
)

# A context manager. What JAX remembers of a function under one value, it forgets under another.
occasion = jax.make_user_context(None)


@dataclass(frozen=True)
class BoundFunction:
    """A function with its options, by value, so that a new `partial` equals an earlier one.

    Arrays among the options are left out, to be passed as operands.
    """

    structure: PyTreeDef  # Of the function, its positional arguments and its options.
    leaves: tuple[Held | None, ...]  # None in the place of each operand.
    weighted: bool  # The last of the data goes to it as `sample_weight`.

    @classmethod
    def of(
        cls,
        function: Callable[..., object],
        args: Sequence[object],
        options: Mapping[str, object],
        weighted: bool,
    ) -> tuple[Self, tuple[AnyArray, ...]]:
        leaves, structure = jax.tree.flatten((function, args, dict(options)))
        static = tuple(None if isinstance(x, AnyArray) else by_value(x) for x in leaves)
        return cls(structure, static, weighted), tuple(x for x in leaves if isinstance(x, AnyArray))

    def __call__(self, operands: Sequence[AnyArray], *data: object) -> PyTree:
        remaining = iter(operands)
        leaves = [next(remaining) if x is None else x.value for x in self.leaves]
        function, args, options = jax.tree.unflatten(self.structure, leaves)
        if self.weighted:
            data, options = data[:-1], {**options, "sample_weight": data[-1]}
        return function(*args, *data, **options)

    def split(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """A summary's inputs as the data, and the function's operands, which follow it."""
        count = len(inputs) - self.leaves.count(None)
        return inputs[:count], inputs[count:]


@dataclass(frozen=True)
class Trace:
    """Two traces are equal if they compute the same, whichever functions they came from."""

    digest: str  # A hash of the equations and their constants, as `_Writer` spells them out.
    structure: PyTreeDef  # Of the result.
    held: tuple[Held, ...]  # What the digest cannot tell, such as a callback or a device's array.
    # Two may share a name. They also show the disk cache that here is code of the caller's.
    primitives: frozenset[Primitive]
    jaxpr: ClosedJaxpr = field(compare=False, repr=False)
    # What it was traced with.
    arguments: PyTree[jax.ShapeDtypeStruct] = field(compare=False, repr=False)

    @classmethod
    def of(cls, function: Callable[..., object], name: str, args: PyTree) -> Self:
        """Of `function(*args)`, whose arrays need only have shapes and dtypes."""
        args = jax.tree.map(abstract, args)
        cure = (
            "Write it with jax.numpy, not NumPy or scikit-learn, and with jnp.where in place of "
            "`if` and boolean indexing. To bootstrap it as it is, wrap it in "
            "jaxmetrics.python_metric."
        )
        jaxpr, result = jaxpr_of(function, args, name, cure)
        writer = _Writer()
        text = [writer.text(jaxpr)]
        if writer.has_custom_derivative:
            try:
                text.append(writer.text(_gradient(jaxpr)))
            except Exception:  # It has none, so the trace is tied to the function itself.
                writer.held.append(by_value(getattr(function, "func", function)))
        digest = hashlib.sha256(repr(text).encode()).hexdigest()
        held, primitives = tuple(writer.held), frozenset(writer.primitives)
        return cls(digest, jax.tree.structure(result), held, primitives, _detached(jaxpr), args)

    @property
    def result(self) -> PyTree[jax.ShapeDtypeStruct]:
        return jax.tree.unflatten(self.structure, map(abstract, self.jaxpr.out_avals))

    def call(
        self,
        function: Callable[..., object],
        *args: PyTree,
        otherwise: Callable[..., PyTree] | None = None,
    ) -> PyTree:
        """`function(*args)` if it still computes this, and if not, `replay` or `otherwise`.

        The function is preferred, since only it gives the types that JAX needs in `shard_map`.
        """
        # JAX thus runs any jitted part for both traces now, or remembers both from one moment.
        types = tuple(map(jax.typeof, jax.tree.leaves(args)))
        with occasion((self.digest, types, backends.platform.value)):
            now = Trace.of(function, "The function", self.arguments)
            if (now.digest, now._device_arrays) == (self.digest, self._device_arrays):
                return function(*args)
        return (otherwise or self.replay)(*args)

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


def jaxpr_of(
    function: Callable[..., object], args: PyTree, name: str, cure: str
) -> tuple[ClosedJaxpr, PyTree[jax.ShapeDtypeStruct]]:
    """What a caller's function computes now, for any platform, and the types of its results."""
    try:  # Through a new partial, since JAX remembers the trace of an equal function.
        with jax.disable_jit(False), backends.platform(None):
            return jax.make_jaxpr(functools.partial(function), return_shape=True)(*args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(f"{name} cannot run under jax.jit. {cure}") from error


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


def _gradient(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """It shows the rules of `custom_jvp` and `custom_vjp`, which JAX traces only when needed."""

    def total(inputs: Sequence[Array]) -> Array | float:
        results = jaxpr_as_fun(jaxpr)(*inputs)
        return sum((x.sum() for x in results if jnp.issubdtype(x.dtype, jnp.floating)), 0.0)

    with jax.disable_jit(False), backends.platform(None):
        return jax.make_jaxpr(jax.grad(total, allow_int=True))(list(map(abstract, jaxpr.in_avals)))


def _arithmetic_dtypes(jaxpr: Jaxpr) -> Iterator[np.dtype]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("add", "sub", "mul", "neg", "integer_pow", "square"):
            yield equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
    for inner in subjaxprs(jaxpr):
        yield from _arithmetic_dtypes(inner)


class _Writer:
    """Writes a trace out in full. JAX's own printing leaves out the values of constants."""

    def __init__(self) -> None:
        self.held: list[Held] = []
        self.primitives: set[Primitive] = set()
        self.has_custom_derivative = False

    def text(self, x: object) -> object:
        if isinstance(x, ClosedJaxpr | Jaxpr):
            constants = [self._constant(value) for value in getattr(x, "consts", ())]
            jaxpr: Any = getattr(x, "jaxpr", x)
            return self._equations(jaxpr), constants
        if isinstance(x, AnyArray):
            return self._constant(x)
        if isinstance(x, tuple | list):
            return [self.text(item) for item in x]
        if isinstance(x, dict):
            return self.text(list(x.items()))
        if isinstance(x, WrappedFun):
            return self._derivative(x.debug_info.func_src_info)
        # Two callbacks, or two objects of the caller's, may print alike whatever they do.
        text, package = repr(x), type(x).__module__.partition(".")[0]
        is_callback = " at 0x" in text or (callable(x) and not isinstance(x, type))
        return self._hold(by_value(x)) if is_callback or package not in _PRINTING_ALL else text

    def _derivative(self, source: str) -> str:
        """A custom one goes by the place where it is written if it is fixed."""
        if any(folder in source for folder in _FIXED_FOLDERS):
            return source
        self.has_custom_derivative = True
        return "custom"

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
                if not any(word in name for word in _IGNORED)
            ]
            if equation.primitive.name == "custom_jvp_call":
                # JAX wraps the rules of `defjvps` in its own function, which hides whose they are.
                source = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info
                options.append(("source", self._derivative(source)))
            self.primitives.add(equation.primitive)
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

    trace: Trace  # Of a few rows, so that it is the same for data of any length.
    function: BoundFunction = field(compare=False)

    def __call__(self, *inputs: Array) -> PyTree:
        data, operands = self.function.split(inputs)
        return self.trace.call(self.function, operands, *data, otherwise=self._replay_in_chunks)

    def _replay_in_chunks(self, operands: Sequence[Array], *data: Array) -> PyTree:
        _, *like = self.trace.arguments
        if [x.shape[1:] for x in data] != [x.shape[1:] for x in like]:
            raise ValueError(
                "A per_row now computes something else than when this accumulator was created, "
                "and this batch has other positions than that one. Create the accumulator again."
            )
        rows, size = len(data[0]), like[0].shape[0]
        places = jnp.arange(-(-rows // size) * size).reshape(-1, size) % rows
        chunks = lax.map(lambda i: self.trace.replay(operands, *(x[i] for x in data)), places)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:rows], chunks)


@dataclass(frozen=True)
class ValueFunction:
    """A formula of values whose shapes are fixed, as a part of a program. It goes by its trace."""

    trace: Trace
    function: BoundFunction = field(compare=False)
    operands: tuple[AnyArray, ...] = field(compare=False)  # The trace holds them as constants.

    def __call__(self, *values: PyTree) -> PyTree:
        value = self.trace.call(functools.partial(self.function, self.operands), *values)
        return jax.tree.map(lambda x: jnp.asarray(x, working_float()), value)
