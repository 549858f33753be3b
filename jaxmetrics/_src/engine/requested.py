"""From what a caller passes as metrics to `Metric`s."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.engine.builtin import builtin
from jaxmetrics._src.engine.metric import ROW_OPTIONS, Function, Metric, Metrics
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.readers import Checks, InputSpec
from jaxmetrics._src.inputs.scopes import Observed
from jaxmetrics._src.inputs.values import as_given
from jaxmetrics._src.summaries.functions import CallersFunction, WholeFunction


@dataclass(frozen=True, eq=False, repr=False)
class PlainFunction(Metric):
    """A JAX function of the whole data, of which nothing more is known."""

    function: Function
    args: tuple[Any, ...]

    def recipe(self, arguments: Arguments) -> Recipe:
        function, arrays = CallersFunction.of(self.function, *self.args, **self.options)
        weighted = "sample_weight" in inspect.signature(self.function).parameters
        scope, data = arguments.scope(), [x.with_nan() for x in arguments.columns]
        for column in data:
            Checks(column.name).refuse_text(column.values)
        rows = [
            jax.ShapeDtypeStruct((len(x.values) or 1, *x.shape[1:]), x.values.dtype) for x in data
        ]
        weights = jax.ShapeDtypeStruct(rows[0].shape[:1], working_float())
        more = {"sample_weight": weights} if weighted else {}
        function, result = function.traced(self.name, arrays, *rows, **more)
        check_real(self.name, result)
        reader = bind(as_given, allows_missing=True)
        inputs = (InputSpec(Observed.by_row(x, scope), reader) for x in data)
        use = WholeFunction(function, weighted).of(*inputs, operands=tuple(arrays))
        return Recipe(bind(unchanged), use)


def unchanged(statistics: Any) -> Any:
    return statistics


def check_real(name: str, result: Any) -> None:
    leaves = jax.tree.leaves(result)
    if not leaves or any(x.dtype.kind in "cOUS" for x in leaves):
        raise ValueError(f"{name} must return one real array, or a tuple or dict of them.")


def as_metric(function: Any) -> Metric:
    if not callable(function):
        raise ValueError(f"A metric must be a function, such as jaxmetrics.f1; got {function!r}.")
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = {}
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
    return known.bound(options) if options else known


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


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
