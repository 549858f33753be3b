"""From what a caller passes as metrics to `Metric`s."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxmetrics._src.core.types import bind
from jaxmetrics._src.engine.builtin import builtin
from jaxmetrics._src.engine.callers import CallersCall, unchanged
from jaxmetrics._src.engine.keys import name_of
from jaxmetrics._src.engine.metric import ROW_OPTIONS, Function, Metric, Metrics
from jaxmetrics._src.engine.perfect import as_asked
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.call import RowsOf
from jaxmetrics._src.inputs.readers import as_given
from jaxmetrics._src.summaries.callers import WholeFunction


@dataclass(frozen=True, eq=False, repr=False)
class PlainFunction(Metric):
    """A JAX function of the whole data, of which nothing more is known."""

    function: Function
    args: tuple[object, ...]

    def recipe(self, arguments: Arguments) -> Recipe:
        arguments = arguments.by_leaf()
        scope, data = arguments.scope(), [x.with_nan() for x in arguments.columns]
        rows = 1 if arguments.each_row_alone else arguments.facts.ask(RowsOf(data[0].source)) or 1
        weighted = "sample_weight" in inspect.signature(self.function).parameters
        asked = as_asked(self.function, arguments)
        call = CallersCall(self.name, asked, self.args, self.options, weighted)
        trace = call.traced_on_rows(arguments, data, rows)
        function, operands = call.bound()
        inputs = (x.by_row(scope).read(bind(as_given, allows_missing=True)) for x in data)
        use = WholeFunction(trace, weighted, function).of(*inputs, operands=operands)
        return Recipe.of(unchanged, use, fills_in=True)


def as_metric(function: object) -> Metric:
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
