"""Any Python function of NumPy arrays as a metric."""

import contextlib
import inspect
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxmetrics._src.core.fingerprints import by_description
from jaxmetrics._src.core.numerics import TreeShape
from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.engine.callers import check_functions, check_real, unchanged
from jaxmetrics._src.engine.keys import name_of
from jaxmetrics._src.engine.metric import Function, Metric
from jaxmetrics._src.engine.perfect import as_asked
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.call import CallData, Scope, Source
from jaxmetrics._src.inputs.readers import as_bytes
from jaxmetrics._src.summaries.callers import PythonFunction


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
        question = _ResultShape(
            self.name, summary, arguments.sources, scope, arguments.each_row_alone
        )
        if result := arguments.facts.ask(question):
            summary = replace(summary, result=result)
        inputs = (x.by_row(scope).read(as_bytes) for x in data)
        return Recipe.of(unchanged, summary.of(*inputs))


@dataclass(frozen=True, eq=False)
class _ResultShape:
    """Only a call shows what a function returns. Under a trace, that must be one number."""

    name: str
    summary: PythonFunction
    sources: tuple[Source, ...]
    scope: Scope
    one_row: bool

    def answer(self, data: CallData) -> TreeShape | None:
        columns = [data.column(source).with_nan().values for source in self.sources]
        counted = data.counted(self.scope)
        if counted is None or not counted.any() or is_traced(columns):
            return None
        rows = np.flatnonzero(counted)[: 1 if self.one_row else None]
        value = self.summary.on_rows(jax.device_get(columns), np.ones(len(counted)), rows)
        value = jax.tree.map(np.asarray, value, is_leaf=lambda node: isinstance(node, list))
        check_real(self.name, value)
        return TreeShape.of(value)
