"""From the functions that a caller passes as metrics to `Metric`s.

`as_metric` knows the package's own functions, also inside a `functools.partial`. Any other becomes
a `PlainFunction`, which is given the whole data.

A caller's function may read a global or a closure that has changed since the last call. So
`CallersCall` makes its trace a question of the plan: it is traced at every call, and a kept plan is
used only if the trace is the same. The last section adapts a function to how the engine calls it.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxmetrics._src.core.numerics import namespace, working_float
from jaxmetrics._src.core.traces import BoundFunction, Trace, ValueFunction, occasion, wraps_easily
from jaxmetrics._src.core.types import AnyArray, Tree, bind
from jaxmetrics._src.engine.metric import ROW_OPTIONS, Function, Metric, Metrics, builtin, name_of
from jaxmetrics._src.engine.recipes import Recipe
from jaxmetrics._src.inputs.arguments import Argument, Arguments
from jaxmetrics._src.inputs.call import CallData, Source, rows_of
from jaxmetrics._src.inputs.columns import is_text
from jaxmetrics._src.inputs.readers import Checks, as_given, widened
from jaxmetrics._src.summaries.callers import WholeFunction


def as_metric(function: object) -> Metric:
    """The `Metric` of any function, with the keywords of any partials as its options."""
    if not callable(function):
        raise ValueError(f"A metric must be a function, such as jaxmetrics.f1; got {function!r}.")
    args: tuple[object, ...] = ()
    options: dict[str, object] = {}
    while isinstance(function, functools.partial):
        args, options = function.args + args, function.keywords | options
        function = function.func
    for name in ROW_OPTIONS:
        if name in options:
            raise ValueError(
                f"{name} is bound in a partial, where it would not follow the rows. "
                f"Pass {name}= beside the data instead, or name its entry with jaxmetrics.on."
            )
    known = function if isinstance(function, Metric) else builtin(function)
    if known is None:
        return PlainFunction(name_of(function), function, args, options=options)
    if args:
        raise ValueError(f"Bind only options of {known.name} in a partial, and pass it no data.")
    return known.bound(options)


def named_metrics(metrics: Metrics) -> dict[str, Metric]:
    """Name the metrics of one function, a list or a dict, in the caller's order."""
    if isinstance(metrics, Mapping):
        named = {name: as_metric(function) for name, function in metrics.items()}
    else:
        named = {}
        listed: Any = metrics if isinstance(metrics, Sequence) else [metrics]
        for each in map(as_metric, [metrics] if isinstance(metrics, str) else listed):
            if each.name in named:
                raise ValueError(
                    f"Two metrics are both named {each.name!r}. Name them in a dict instead."
                )
            named[each.name] = each
    if not named:
        raise ValueError("metrics is empty. Pass at least one function.")
    return named


@dataclass(frozen=True, eq=False, repr=False)
class PlainFunction(Metric):
    """A JAX function of the whole data, of which nothing more is known."""

    function: Function
    args: tuple[object, ...]  # Those that a partial puts before the data.

    def recipe(self, arguments: Arguments) -> Recipe:
        arguments = arguments.by_leaf()
        scope, data = arguments.scope(), [x.with_nan() for x in arguments.columns]
        rows = 1 if arguments.each_row_alone else arguments.facts.ask(rows_of, data[0].source) or 1
        weighted = "sample_weight" in inspect.signature(self.function).parameters
        asked = as_asked(self.function, arguments)
        call = CallersCall(self.name, asked, self.args, self.options, weighted)
        trace = call.traced_on_rows(arguments, data, rows)
        function, operands = call.bound()
        inputs = (x.by_row(scope).read(bind(as_given, allows_missing=True)) for x in data)
        use = WholeFunction(trace, weighted, function).of(*inputs, operands=operands)
        return Recipe.of(unchanged, use, fills_in=True)


# --------------------------------------------------------------------------------------------------
# Tracing a caller's function
# --------------------------------------------------------------------------------------------------


class CallersCall(NamedTuple):
    """A function of the caller's, with what is bound to it."""

    name: str  # What errors call it.
    function: Callable[..., object]
    args: tuple[object, ...] = ()  # They come before the data.
    options: Mapping[str, object] = MappingProxyType({})
    weighted: bool = False  # It is given `sample_weight` too.

    def bound(self) -> tuple[BoundFunction, tuple[AnyArray, ...]]:
        """The function, and apart from it the arrays that it is given as operands."""
        return BoundFunction.of(self.function, self.args, self.options, self.weighted)

    def traced_on_rows(self, arguments: Arguments, data: Sequence[Argument], rows: int) -> Trace:
        """On so many rows of the data, after the function's operands."""
        for x in data:
            Checks(x.name).refuse_text(x)
        like = [jax.ShapeDtypeStruct((rows, *x.shape[1:]), widened(x.dtype)) for x in data]
        sources, facts = [x.source for x in data], arguments.facts
        trace = facts.ask(functools.partial(self._trace_on, like, sources[0]))
        check_real(self.name, trace.result)
        wrapping = {_dtypes(facts.data, sources): trace.wrapping_dtype()}
        facts.check_every_call(functools.partial(self._warn_of_wrapping, like, sources, wrapping))
        return trace

    def of_values(self, arguments: Arguments, values: Sequence[PyTree]) -> ValueFunction:
        """As a formula of arrays of these types."""
        types = tuple(values)

        def traced(data: CallData) -> Trace:
            function, operands = self.bound()
            return Trace.of(functools.partial(function, operands), self.name, types)

        return ValueFunction(arguments.facts.ask(traced), *self.bound())

    def _trace_on(
        self, like: Sequence[jax.ShapeDtypeStruct], first: Source, data: CallData
    ) -> Trace:
        function, operands = self.bound()
        weights = jax.ShapeDtypeStruct(like[0].shape[:1], working_float())
        arrays = (operands, *like, weights) if self.weighted else (operands, *like)
        # A jitted part is run again for each length of the data, as it would be if the caller ran
        # it on them, and for each new accumulator.
        with occasion(len(data.column(first).values) if data.is_complete else object()):
            return Trace.of(function, self.name, arrays)

    def _warn_of_wrapping(
        self,
        like: Sequence[jax.ShapeDtypeStruct],
        sources: Sequence[Source],
        wrapping: dict[tuple[np.dtype, ...], np.dtype | None],
        data: CallData,
    ) -> str | None:
        """A warning, if the function does arithmetic in a narrow integer dtype.

        `wrapping` remembers that dtype by the data's, since an accumulator's batches may hold
        other integers than it was planned for.
        """
        dtypes = _dtypes(data, sources)
        if dtypes not in wrapping and any(map(wraps_easily, dtypes)):
            pairs = zip(like, dtypes, strict=True)
            like = [jax.ShapeDtypeStruct(x.shape, widened(dtype)) for x, dtype in pairs]
            wrapping[dtypes] = self._trace_on(like, sources[0], data).wrapping_dtype()
        if (dtype := wrapping.get(dtypes)) is None:
            return None
        return (
            f"{self.name} does arithmetic in {dtype}, which wraps around. Integers "
            "are passed on as they are, since they may be labels. Cast them first, with "
            ".astype(float)."
        )


def _dtypes(data: CallData, sources: Sequence[Source]) -> tuple[np.dtype, ...]:
    return tuple(data.column(source).values.dtype for source in sources)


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


# --------------------------------------------------------------------------------------------------
# Calling it on leaves, or on a perfect prediction
# --------------------------------------------------------------------------------------------------


def as_asked(function: Callable[..., PyTree], arguments: Arguments) -> Callable[..., PyTree]:
    """The function as one of the arguments' columns, predicting perfectly if they ask for that."""
    if arguments.predicts_perfectly and _has_perfect_prediction(arguments):
        function = _OfPerfectPrediction(function)
    return function if arguments.structure is None else _OfLeaves(function, arguments.structure)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _OfLeaves:
    """A function of pytrees, as one of their leaves."""

    function: Callable[..., PyTree]
    structure: PyTreeDef = field(metadata={"static": True})

    def __call__(self, *args: Any, **options: object) -> PyTree:
        bound = len(args) - self.structure.num_leaves  # type: ignore[attr-defined]
        data = jax.tree.unflatten(self.structure, args[bound:])
        return self.function(*args[:bound], *data, **options)


def _has_perfect_prediction(arguments: Arguments) -> bool:
    """Only a function of a truth and a prediction has: the truth itself, or its one-hot form."""
    columns, structure = arguments.columns, arguments.structure
    data = columns if structure is None else jax.tree.unflatten(structure, columns)
    if len(data) != 2 or len(set(map(jax.tree.structure, data))) > 1:
        return False
    return all(
        is_text(truth) == is_text(prediction)
        and truth.given_shape in (prediction.given_shape, prediction.given_shape[:-1])
        for truth, prediction in zip(*map(jax.tree.leaves, data), strict=True)
    )


@dataclass(frozen=True)
class _OfPerfectPrediction:
    """A function of a truth and a prediction, which is given the truth for both."""

    function: Callable[..., PyTree]

    def __call__(self, *args: Any, **options: object) -> PyTree:
        *bound, truth, prediction = args
        # A Python function might refuse data that it has never had.
        if isinstance(jax.tree.leaves(truth)[0], np.ndarray):
            value = self.function(*args, **options)
            if not any(np.isnan(x).any() for x in jax.tree.leaves(value)):
                return value
        return self.function(*bound, truth, jax.tree.map(_perfect, truth, prediction), **options)


def _perfect(truth: Any, prediction: Any) -> Any:
    perfect = truth
    if prediction.size > truth.size:
        classes = namespace(truth).arange(prediction.shape[-1]).reshape(*(1,) * truth.ndim, -1)
        perfect = truth[..., None] == classes
    perfect = perfect.reshape(prediction.shape)
    return perfect if is_text(perfect) else perfect.astype(prediction.dtype)
