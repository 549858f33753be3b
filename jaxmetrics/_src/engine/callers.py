"""Planning with the caller's own JAX functions, whose traces are asked for at every call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.traces import BoundFunction, Trace, ValueFunction, occasion, wraps_easily
from jaxmetrics._src.core.types import AnyArray, Tree
from jaxmetrics._src.inputs.arguments import Argument, Arguments
from jaxmetrics._src.inputs.call import CallData, Source
from jaxmetrics._src.inputs.readers import Checks, widened


class CallersCall(NamedTuple):
    """A function of the caller's, with what is bound to it."""

    name: str
    function: Callable[..., object]
    args: tuple[object, ...] = ()
    options: Mapping[str, object] = MappingProxyType({})
    weighted: bool = False  # It is given `sample_weight` too.

    def bound(self) -> tuple[BoundFunction, tuple[AnyArray, ...]]:
        return BoundFunction.of(self.function, self.args, self.options, self.weighted)

    def traced_on_rows(self, arguments: Arguments, data: Sequence[Argument], rows: int) -> Trace:
        """On so many rows of the data, after the function's operands."""
        for x in data:
            Checks(x.name).refuse_text(x)
        like = [jax.ShapeDtypeStruct((rows, *x.shape[1:]), widened(x.dtype)) for x in data]
        question = _RowsTrace(self, like, data[0].source)
        trace = arguments.facts.ask(question)
        check_real(self.name, trace.result)
        sources = [x.source for x in data]
        planned_for = _dtypes(arguments.facts.data, sources)
        data_warning = _WrapsAround(question, sources, {planned_for: trace.wrapping_dtype()})
        arguments.facts.data_warnings.append(data_warning)
        return trace

    def of_values(self, arguments: Arguments, values: Sequence[PyTree]) -> ValueFunction:
        """As a formula of arrays of these types."""
        return ValueFunction(arguments.facts.ask(_ValuesTrace(self, tuple(values))), *self.bound())


@dataclass(frozen=True, eq=False)
class _RowsTrace:
    call: CallersCall
    like: Sequence[jax.ShapeDtypeStruct]
    source: Source  # Of the first argument.

    def answer(self, data: CallData) -> Trace:
        function, operands = self.call.bound()
        weights = [jax.ShapeDtypeStruct(self.like[0].shape[:1], working_float())]
        arrays = operands, *self.like, *weights * self.call.weighted
        # A jitted part is run again for each length of the data, as it would be if the caller ran
        # it on them, and for each new accumulator.
        with occasion(len(data.column(self.source).values) if data.is_complete else object()):
            return Trace.of(function, self.call.name, arrays)


@dataclass(frozen=True, eq=False)
class _WrapsAround:
    """An accumulator's batches may hold other integers than it was planned for."""

    rows_trace: _RowsTrace
    sources: Sequence[Source]
    found: dict[tuple[np.dtype, ...], np.dtype | None]  # The one that wraps, by the data's dtypes.

    def answer(self, data: CallData) -> str | None:
        dtypes = _dtypes(data, self.sources)
        if dtypes not in self.found and any(map(wraps_easily, dtypes)):
            pairs = zip(self.rows_trace.like, dtypes, strict=True)
            like = [jax.ShapeDtypeStruct(x.shape, widened(dtype)) for x, dtype in pairs]
            self.found[dtypes] = replace(self.rows_trace, like=like).answer(data).wrapping_dtype()
        if (dtype := self.found.get(dtypes)) is None:
            return None
        return (
            f"{self.rows_trace.call.name} does arithmetic in {dtype}, which wraps around. Integers "
            "are passed on as they are, since they may be labels. Cast them first, with "
            ".astype(float)."
        )


def _dtypes(data: CallData, sources: Sequence[Source]) -> tuple[np.dtype, ...]:
    return tuple(data.column(source).values.dtype for source in sources)


@dataclass(frozen=True, eq=False)
class _ValuesTrace:
    call: CallersCall
    values: tuple[PyTree, ...]

    def answer(self, data: CallData) -> Trace:
        function, operands = self.call.bound()
        return Trace.of(functools.partial(function, operands), self.call.name, self.values)


def unchanged(statistics: Tree) -> Tree:
    return statistics


def check_real(name: str, result: PyTree) -> None:
    leaves = jax.tree.leaves(result)
    if not leaves or any(x.dtype.kind in "cOUS" for x in leaves):
        raise ValueError(f"{name} must return one real array, or a tuple or dict of them.")


def check_functions(name: object, **functions: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"A metric's name comes first, and must be a string; got {name!r}.")
    for role, function in functions.items():
        if not callable(function):
            raise ValueError(f"{role} of {name} must be a function; got {function!r}.")
