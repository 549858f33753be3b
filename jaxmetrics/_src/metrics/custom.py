"""Metrics of the caller's own: of row means, of other metrics, and of any Python function."""

import contextlib
import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmetrics._src.core.compiling import bind, is_traced
from jaxmetrics._src.engine.metric import Function, Metric
from jaxmetrics._src.engine.recipe import Recipe, combined
from jaxmetrics._src.engine.requested import as_metric, check_real, name_of, unchanged
from jaxmetrics._src.engine.traits import PROPORTION, Traits
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.options import flag
from jaxmetrics._src.inputs.readers import Checks, InputSpec
from jaxmetrics._src.inputs.scopes import Observed
from jaxmetrics._src.inputs.values import as_bytes, as_given
from jaxmetrics._src.summaries.functions import CallersFunction, by_value
from jaxmetrics._src.summaries.means import DefinedMeans, means_of
from jaxmetrics._src.summaries.python import PythonFunction

# The rows that `per_row` is traced with. No other axis is likely to have this length, so it tells
# whether the rows come out first, and the trace is the same for batches of any size.
_TRACED_ROWS = 7919
_UNBOUNDED = (-math.inf, math.inf)


def define_metric(
    name: str,
    per_row: Function,
    formula: Function | None = None,
    *,
    bounds: tuple[float, float] = _UNBOUNDED,
    higher_is_better: bool | None = None,
) -> Metric:
    """A metric that is a formula of weighted means, and works wherever the package's own do.

    It takes `mask`, `sample_weight`, `pooled` and `ignore_index`. Any other option goes to
    `per_row`. The axes that the first data argument shares with what `per_row` returns are
    positions or columns, by the rule of the other metrics.

    Args:
        name: For tables, and for a checkpoint, which opens with any metric of this name.
        per_row: A JAX function of the data that returns an array, or a tuple of arrays, with the
            rows first. No row may depend on another.
        formula: A JAX function of their means. Without one, the mean is the value.
        bounds: The least and the greatest possible value, which intervals stay within.
        higher_is_better: For ranking models.

    >>> wape = jm.define_metric("wape", lambda y, p: (abs(y - p), abs(y)), lambda e, size: e / size)
    >>> print(wape([2.0, 6.0], [3.0, 5.0]))
    0.25
    """
    _check_functions(name, per_row=per_row, formula=formula or unchanged)
    return Defined(name, per_row, formula, _traits(bounds, higher_is_better))


@dataclass(frozen=True, eq=False, repr=False)
class Defined(Metric):
    per_row: Function
    formula: Function | None
    traits: Traits

    def recipe(self, arguments: Arguments) -> Recipe:
        own = {k: x for k, x in self.options.items() if k not in ("pooled", "ignore_index")}
        function, arrays = CallersFunction.of(self.per_row, **own)
        data = arguments.columns
        if all(x.ndim <= 2 for x in data):  # Or (n, 1) less (n,) would broadcast to (n, n).
            data = [x.squeezed() for x in data]
        for column in data:
            Checks(column.name).refuse_text(column.values)
        rows = [jax.ShapeDtypeStruct((_TRACED_ROWS, *x.shape[1:]), x.values.dtype) for x in data]
        function, result = function.traced(f"per_row of {self.name}", arrays, *rows)
        check_real(f"per_row of {self.name}", result)
        leaves, structure = jax.tree.flatten(result)
        axes, has_columns = self._axes([x.shape for x in rows], [x.shape for x in leaves])

        scope = arguments.scope(axes, has_columns, self.options.get("ignore_index"))
        if scope.ignore_index is not None and data[0].ndim > len(scope.shape):
            raise ValueError(
                f"ignore_index masks positions, but per_row of {self.name} has summed over them "
                "by then. Leave them out inside per_row."
            )
        reader = bind(as_given, allows_missing=False)
        inputs = (InputSpec(Observed.by_row(x, scope), reader) for x in data)
        use = DefinedMeans(function, axes, has_columns).of(*inputs, operands=tuple(arrays))
        shapes = tuple(x.shape[axes + has_columns :] for x in leaves)
        formula = self.formula and _held(self.formula)
        traits = replace(
            self.traits, by_column=has_columns and formula is None and len(leaves) == 1
        )
        of_booleans = formula is None and all(x.dtype == bool for x in leaves)
        if of_booleans and traits.bounds in (_UNBOUNDED, PROPORTION.bounds):
            traits = replace(traits, bounds=PROPORTION.bounds, trials=PROPORTION.trials)
        value = bind(_of_means, formula=formula, structure=structure, shapes=shapes)
        return Recipe(value, use, traits=traits)

    def _axes(
        self, data: list[tuple[int, ...]], results: list[tuple[int, ...]]
    ) -> tuple[int, bool]:
        """How many axes of the results are observations, and whether columns follow them."""
        for shape in results:
            if shape[:1] != (_TRACED_ROWS,) or _TRACED_ROWS in shape[1:]:
                shown = ", ".join("rows" if n == _TRACED_ROWS else str(n) for n in shape)
                raise ValueError(
                    f"per_row of {self.name} returned an array of shape ({shown}), but the rows "
                    "must be its first axis, and no other. Leave the averaging to the metric, and "
                    "put what follows it in formula."
                )
        truth = data[0]
        shared = max(
            n for n in range(1, len(truth) + 1) if all(x[:n] == truth[:n] for x in results)
        )
        has_classes = any(x[:-1] == truth for x in data)
        if has_classes or flag(self.options, "pooled") or shared < max(len(truth), 2):
            return shared, False
        return shared - 1, True


def _of_means(
    sums: Array, *, formula: Function | None, structure: Any, shapes: tuple[tuple[int, ...], ...]
) -> Any:
    ends = np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int)
    parts = zip(jnp.split(means_of(sums), ends, axis=-1), shapes, strict=True)
    means = jax.tree.unflatten(
        structure, [x.reshape((*x.shape[:-1], *shape)) for x, shape in parts]
    )
    if formula is None:
        return means
    value = formula(*means) if isinstance(means, tuple | list) else formula(means)
    return jax.tree.map(lambda x: jnp.asarray(x, sums.dtype), value)


def derive(
    name: str,
    formula: Function,
    *metrics: Function,
    bounds: tuple[float, float] = _UNBOUNDED,
    higher_is_better: bool | None = None,
) -> Metric:
    """A metric that is a JAX formula of other metrics' values, and as fast as they are.

    They may be partials, or come from `on`. An option of the result goes to each of them. The
    other arguments are those of `define_metric`.

    >>> youden = jm.derive("youden", lambda r, s: r + s - 1, jm.recall, jm.specificity)
    >>> print(youden([0, 0, 1, 1], [0, 1, 1, 1]))
    0.5
    """
    _check_functions(name, formula=formula)
    parts = tuple(map(as_metric, metrics))
    if len({bool(part.entries) for part in parts}) != 1:
        raise ValueError(
            f"{name} needs one or more metrics after its formula, of which either all or none "
            "name their data with on."
        )
    return Derived(name, formula, parts, _traits(bounds, higher_is_better))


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

    def recipe(self, arguments: Arguments) -> Recipe:
        parts = [x.recipe(arguments) for x in self.parts]
        return combined(_held(self.formula), *parts, traits=self.traits)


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
    _check_functions(name, function=function)
    return PythonMetric(name, function)


@dataclass(frozen=True, eq=False, repr=False)
class PythonMetric(Metric):
    function: Function

    def recipe(self, arguments: Arguments) -> Recipe:
        scope, data = arguments.scope(), [x.with_nan() for x in arguments.columns]
        weighted = False
        with contextlib.suppress(ValueError):  # Some compiled functions have no signature.
            weighted = "sample_weight" in inspect.signature(self.function).parameters
        options = tuple((name, by_value(x)) for name, x in sorted(self.options.items()))
        dtypes = tuple(x.values.dtype if x.on_host else None for x in data)
        summary = PythonFunction(by_value(self.function), options, dtypes, weighted)
        counted = arguments.counted(scope)
        # Only a call shows what it returns. Under a trace that must be one number.
        if counted is not None and counted.any() and not is_traced([x.values for x in data]):
            host = [np.asarray(x.values) for x in data]
            value = summary.on_rows(host, np.ones(len(counted)), np.flatnonzero(counted))
            leaves, structure = jax.tree.flatten(value, lambda node: isinstance(node, list))
            check_real(self.name, [np.asarray(x) for x in leaves])
            summary = replace(summary, structure=structure, shapes=tuple(map(np.shape, leaves)))
        inputs = (InputSpec(Observed.by_row(x, scope), bind(as_bytes)) for x in data)
        return Recipe(bind(unchanged), summary.of(*inputs))


def _held(formula: Function) -> Function:
    """Equal for calls in which it computes the same, so that they share a program."""
    function, arrays = CallersFunction.of(formula)
    return (
        functools.partial(function, arrays)
        if arrays
        else bind(_apply, held=function.with_closure())
    )


def _apply(*values: Any, held: CallersFunction) -> Any:
    return held((), *values)


def _check_functions(name: Any, **functions: Any) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"A metric's name comes first, and must be a string; got {name!r}.")
    for role, function in functions.items():
        if not callable(function):
            raise ValueError(f"{role} of {name} must be a function; got {function!r}.")


def _traits(bounds: Any, higher_is_better: Any) -> Traits:
    if np.shape(bounds) != (2,) or None in bounds or not float(bounds[0]) < float(bounds[1]):
        raise ValueError(f"bounds must be (least, greatest), such as (0, inf); got {bounds!r}.")
    if not isinstance(higher_is_better, bool | None):
        raise ValueError(f"higher_is_better must be True, False or None; got {higher_is_better!r}.")
    return Traits((float(bounds[0]), float(bounds[1])), higher_is_better)
