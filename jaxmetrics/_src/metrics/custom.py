"""Metrics of the caller's own: of means over the rows, of other metrics, or any function."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxmetrics._src.core.fingerprints import by_description, by_value
from jaxmetrics._src.core.numerics import TreeShape, working_float
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.traces import RowFunction, ValueFunction
from jaxmetrics._src.core.types import HasDtype, bind
from jaxmetrics._src.engine.callers import (
    CallersCall,
    as_asked,
    as_metric,
    check_functions,
    check_real,
    unchanged,
)
from jaxmetrics._src.engine.metric import Function, Metric, MetricKey, name_of
from jaxmetrics._src.engine.plan import value_types
from jaxmetrics._src.engine.recipes import (
    PROPORTION,
    UNBOUNDED,
    Recipe,
    Traits,
    combined,
    declared_traits,
)
from jaxmetrics._src.engine.row_by_row import check_row_by_row
from jaxmetrics._src.inputs.arguments import Arguments, flag
from jaxmetrics._src.inputs.call import CallData, Scope, Source
from jaxmetrics._src.inputs.readers import as_bytes, as_given
from jaxmetrics._src.summaries.callers import PythonFunction
from jaxmetrics._src.summaries.means import DefinedMeans, means_of

# --------------------------------------------------------------------------------------------------
# Metrics of the caller's own: of means over the rows, and of other metrics.
# --------------------------------------------------------------------------------------------------


# The rows that `per_row` is traced with at each call, whatever the length of the data.
_TRACED_ROWS = 23


def define_metric(
    name: str,
    per_row: Function,
    formula: Function | None = None,
    *,
    bounds: tuple[float, float] = UNBOUNDED,
    higher_is_better: bool | None = None,
) -> Metric:
    """A metric that is a formula of weighted means, and works wherever the package's own do.

    It takes `mask`, `sample_weight`, `pooled` and `ignore_index`. Any other option goes to
    `per_row`. The axes that the first data argument shares with what `per_row` returns are
    positions or columns, by the rule of the other metrics.

    Args:
        name: For tables, and for a checkpoint, which opens with any metric of this name.
        per_row: A JAX function of the data that returns an array, or a tuple of arrays, with the
            rows first. Its arguments may be pytrees. One in which a row depends on others, or on
            their number, is refused. Floats come as float32 at least, and integers as they are.
        formula: A JAX function of their means. Without one, the mean is the value.
        bounds: The least and the greatest possible value, which intervals stay within.
        higher_is_better: For ranking models.

    >>> wape = jm.define_metric("wape", lambda y, p: (abs(y - p), abs(y)), lambda e, size: e / size)
    >>> print(wape([2.0, 6.0], [3.0, 5.0]))
    0.25
    """
    check_functions(name, per_row=per_row, formula=formula or unchanged)
    return Defined(name, per_row, formula, declared_traits(bounds, higher_is_better))


@dataclass(frozen=True, eq=False, repr=False)
class Defined(Metric):
    per_row: Function
    formula: Function | None
    traits: Traits

    @property
    def takes_sequences(self) -> bool:
        return True

    @property
    def key(self) -> MetricKey:
        key = super().key
        return key.within(key.text, by_value(self.per_row), by_value(self.formula), self.traits)

    def recipe(self, arguments: Arguments) -> Recipe:
        arguments = arguments.by_leaf()
        options = {k: x for k, x in self.options.items() if k not in ("pooled", "ignore_index")}
        call = CallersCall(
            f"per_row of {self.name}", as_asked(self.per_row, arguments), (), options
        )
        data = arguments.columns
        # Or (n, 1) less (n,) would broadcast to (n, n).
        if arguments.structure is None and all(x.ndim <= 2 for x in data):
            data = [x.squeezed() for x in data]
        trace = call.traced_on_rows(arguments, data, _TRACED_ROWS)
        function, operands = call.bound()
        check_row_by_row(call.name, function, trace)
        results = jax.tree.leaves(trace.result)
        shapes = [(_TRACED_ROWS, *x.shape[1:]) for x in data]
        axes, has_columns = self._axes(shapes, [x.shape for x in results])

        scope = arguments.scope(axes, has_columns, self.options.get("ignore_index"))
        if scope.ignored and data[0].ndim > scope.ndim:
            raise ValueError(
                f"ignore_index masks positions, but per_row of {self.name} has summed over them "
                "by then. Leave them out inside per_row."
            )
        summary = DefinedMeans(RowFunction(trace, function), axes, has_columns)
        inputs = (x.by_row(scope).read(bind(as_given, allows_missing=False)) for x in data)

        formula = None
        if self.formula is not None:
            means = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape[axes:], working_float()), trace.result
            )
            formula_call = CallersCall(f"formula of {self.name}", self.formula)
            formula = formula_call.of_values(arguments, _as_arguments(means))
        value = bind(_of_means, formula=formula, shape=TreeShape.of(trace.result, scope.ndim))
        return Recipe.of(
            value,
            summary.of(*inputs, operands=operands),
            traits=self._traits(results, has_columns),
            fills_in=formula is not None,
        )

    def _traits(self, results: Sequence[HasDtype], has_columns: bool) -> Traits:
        if self.formula is not None:
            return self.traits
        traits = replace(self.traits, by_column=has_columns and len(results) == 1)
        are_booleans = all(x.dtype == bool for x in results)
        if are_booleans and traits.bounds in (UNBOUNDED, PROPORTION.bounds):
            return replace(traits, bounds=PROPORTION.bounds, trials=PROPORTION.trials)
        return traits

    def _axes(
        self, data: list[tuple[int, ...]], results: list[tuple[int, ...]]
    ) -> tuple[int, bool]:
        """How many axes of the results are observations, and whether columns follow them."""
        truth = data[0]
        shared = max(
            n for n in range(1, len(truth) + 1) if all(x[:n] == truth[:n] for x in results)
        )
        has_classes = any(x[:-1] == truth for x in data)
        if has_classes or flag(self.options, "pooled") or shared < max(len(truth), 2):
            return shared, False
        return shared - 1, True


def _of_means(sums: Array, *, formula: ValueFunction | None, shape: TreeShape) -> PyTree:
    means = shape.unflatten(means_of(sums))
    return means if formula is None else formula(*_as_arguments(means))


def _as_arguments(means: PyTree) -> Sequence[PyTree]:
    """A formula takes a tuple of means as its arguments, and anything else as its one argument."""
    return means if isinstance(means, tuple | list) else [means]


def derive(
    name: str,
    formula: Function,
    *metrics: Function,
    bounds: tuple[float, float] = UNBOUNDED,
    higher_is_better: bool | None = None,
) -> Metric:
    """A metric that is a JAX formula of other metrics' values, and as fast as they are.

    They may be partials, or come from `on`. An option of the result goes to each of them. The
    other arguments are those of `define_metric`.

    >>> youden = jm.derive("youden", lambda r, s: r + s - 1, jm.recall, jm.specificity)
    >>> print(youden([0, 0, 1, 1], [0, 1, 1, 1]))
    0.5
    """
    check_functions(name, formula=formula)
    parts = tuple(map(as_metric, metrics))
    if len({bool(part.entries) for part in parts}) != 1:
        raise ValueError(
            f"{name} needs one or more metrics after its formula, of which either all or none "
            "name their data with on."
        )
    return Derived(name, formula, parts, declared_traits(bounds, higher_is_better))


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Metric):
    formula: Function
    metrics: tuple[Metric, ...]
    traits: Traits

    @property
    def data_names(self) -> Sequence[str]:
        return next((x.data_names for x in self.metrics if x.data_names), ())

    @property
    def parts(self) -> Sequence[Metric]:
        return [x.bound(self.options) for x in self.metrics]

    @property
    def key(self) -> MetricKey:
        keys = [x.key for x in self.parts]
        functions = by_value(self.formula), self.traits, *(x for key in keys for x in key.functions)
        return MetricKey(f"{self.name} of ({', '.join(key.text for key in keys)})", functions)

    def recipe(self, arguments: Arguments) -> Recipe:
        parts = [x.recipe(arguments) for x in self.parts]
        call = CallersCall(f"formula of {self.name}", self.formula)
        formula = call.of_values(arguments, value_types(parts, arguments))
        return combined(formula, *parts, traits=self.traits)


# --------------------------------------------------------------------------------------------------
# Any Python function of NumPy arrays as a metric.
# --------------------------------------------------------------------------------------------------


def python_metric(function: Function, *, name: str | None = None) -> Metric:
    """Let any Python function of NumPy arrays into `bootstrap`, `compare` and `subgroups`.

    It is given the drawn rows at their full precision, once for each replicate, and is as slow as
    it is. If it has a parameter named `sample_weight`, it gets those rows' weights. It returns a
    number, an array, or a named tuple or dict of them, and NaN where it has no value. Its
    intervals are percentile intervals.

    >>> import numpy as np
    >>> median = jm.python_metric(np.median)
    >>> print(jm.bootstrap(0, median, [1, 2, 3, 4, 9], n_resamples=99).estimate)
    3.0
    """
    name = name_of(getattr(function, "func", function)) if name is None else name
    check_functions(name, function=function)
    return PythonMetric(name, function)


@dataclass(frozen=True, eq=False, repr=False)
class PythonMetric(Metric):
    function: Function

    def recipe(self, arguments: Arguments) -> Recipe:
        arguments = arguments.by_leaf()
        scope, data = arguments.scope(), [x.with_nan() for x in arguments.columns]
        weighted = False
        with contextlib.suppress(ValueError):  # Some compiled functions have no signature.
            weighted = "sample_weight" in inspect.signature(self.function).parameters
        options = tuple((name, by_description(x)) for name, x in sorted(self.options.items()))
        dtypes = tuple(x.dtype if x.on_host else None for x in data)
        function = by_description(as_asked(self.function, arguments))
        summary = PythonFunction(function, options, dtypes, weighted)
        # A partial equals only itself, so each metric's function is asked.
        question = functools.partial(
            _result_shape,
            name=self.name,
            summary=summary,
            sources=arguments.sources,
            scope=scope,
            one_row=arguments.each_row_alone,
        )
        result = arguments.facts.ask(question)
        if result is not None:
            summary = replace(summary, result=result)
        inputs = (x.by_row(scope).read(as_bytes) for x in data)
        return Recipe.of(unchanged, summary.of(*inputs))


def _result_shape(
    data: CallData,
    name: str,
    summary: PythonFunction,
    sources: tuple[Source, ...],
    scope: Scope,
    one_row: bool,
) -> TreeShape | None:
    """Only a call shows what a function returns. Under a trace, that must be one number."""
    columns = [data.column(source).with_nan().values for source in sources]
    counted = data.counted(scope)
    if counted is None or not counted.any() or is_traced(columns):
        return None
    rows = np.flatnonzero(counted)[: 1 if one_row else None]
    value = summary.on_rows(jax.device_get(columns), np.ones(len(counted)), rows)
    value = jax.tree.map(np.asarray, value, is_leaf=lambda node: isinstance(node, list))
    check_real(name, value)
    return TreeShape.of(value)
