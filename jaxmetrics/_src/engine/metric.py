"""A metric as the engine sees it, whoever wrote it: what gives a `Recipe` for some data."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias, TypeVar, get_args

import jax
import jax.numpy as jnp

from jaxmetrics._src.core.compiling import bind
from jaxmetrics._src.core.numerics import working_float
from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.plan import Recipe, compute
from jaxmetrics._src.inputs.columns import Column, as_column
from jaxmetrics._src.inputs.readers import InputSpec
from jaxmetrics._src.summaries.functions import CallersFunction, WholeFunction, as_given

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Function: TypeAlias = Callable[..., Any]
Metrics: TypeAlias = Function | Sequence[Function] | Mapping[str, Function]

_ROW_OPTIONS = ("sample_weight", "mask")
_FLAGS = ("from_logits", "multilabel")  # False by default, where other shared options are None.
_DESCRIPTIONS: dict[Function, Callable[..., Recipe]] = {}


@dataclass(frozen=True)
class Metric:
    """A function that a caller asked for, with any `functools.partial` taken apart."""

    function: Function
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def data_names(self) -> Sequence[str]:
        """What errors call its data, if it has names for them."""
        return ()

    def recipe(self, data: Sequence[Column]) -> Recipe:
        function, arrays = CallersFunction.of(self.function, *self.args, **self.options)
        weighted = "sample_weight" in inspect.signature(self.function).parameters
        rows = [
            jax.ShapeDtypeStruct((len(x.values) or 1, *x.shape[1:]), x.values.dtype) for x in data
        ]
        weights = jax.ShapeDtypeStruct(rows[0].shape[:1], working_float())
        more = {"sample_weight": weights} if weighted else {}
        function, result = function.traced(self.name, arrays, *rows, **more)
        if not isinstance(result, jax.ShapeDtypeStruct) or result.dtype.kind == "c":
            raise ValueError(f"{self.name} must return one real array.")
        inputs = (InputSpec(column, bind(as_given)) for column in data)
        summary = WholeFunction(function, weighted)
        return Recipe(bind(jnp.asarray), summary.of(*inputs, operands=(arrays,)))


class Builtin(Metric):
    @property
    def data_names(self) -> Sequence[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def recipe(self, data: Sequence[Column]) -> Recipe:
        names = self.data_names
        if self.args or set(names) & set(self.options):
            raise ValueError(f"Bind only options of {self.name} in a partial, and pass it no data.")
        if len(data) != len(names):
            raise ValueError(
                f"{self.name} takes ({', '.join(names)}), but {len(data)} data arguments were "
                "given. All the metrics of one call take the same data."
            )
        inspect.signature(self.function).bind(*data, **self.options)
        return _DESCRIPTIONS[self.function](*(x.squeezed() for x in data), **self.options)


def metric(describe: Callable[Parameters, Recipe]) -> Callable[Parameters, jax.Array]:
    """Make a public metric of a function that returns its `Recipe`.

    `describe` has the metric's signature and docstring. It is given its data as `Column`s, and
    `sample_weight` and `mask` are applied for it.
    """
    return metric_returning(jax.Array)(describe)


def metric_returning(
    result: type[Result],
) -> Callable[[Callable[Parameters, Recipe]], Callable[Parameters, Result]]:
    """`metric`, for one whose formula gives something other than an array."""

    def decorate(describe: Callable[Parameters, Recipe]) -> Callable[Parameters, Result]:
        signature = _spelled_out(inspect.signature(describe)).replace(return_annotation=result)

        @functools.wraps(describe)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            given = signature.bind(*args, **kwargs)
            options = dict(given.kwargs)
            sample_weight, mask = (options.pop(name, None) for name in _ROW_OPTIONS)
            (recipe,) = recipes([Builtin(call, (), options)], given.args)
            return compute([recipe], sample_weight, mask)[0]

        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__annotations__ = {**describe.__annotations__, "return": result}
        _DESCRIPTIONS[call] = describe
        return call

    return decorate


def _spelled_out(signature: inspect.Signature) -> inspect.Signature:
    """With a parameter for each of the shared options, in place of `**options`."""
    *own, shared = signature.parameters.values()
    for name, kind in get_args(shared.annotation)[0].__annotations__.items():
        default = False if name in _FLAGS else None
        own.append(inspect.Parameter(name, shared.KEYWORD_ONLY, default=default, annotation=kind))
    return signature.replace(parameters=own)


def as_metric(function: Any) -> Metric:
    if not callable(function):
        raise ValueError(f"A metric must be a function, such as jaxmetrics.f1; got {function!r}.")
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        args, options = function.args + args, function.keywords | options
        function = function.func
    for name in _ROW_OPTIONS:
        if name in options:
            raise ValueError(
                f"{name} is bound in a partial, where it would not follow the rows. "
                f"Pass {name}= beside the data instead."
            )
    # By identity: a caller's wrapper copies a metric's attributes but may compute otherwise.
    ours = inspect.isfunction(function) and function in _DESCRIPTIONS
    return (Builtin if ours else Metric)(function, args, options)


def named_metrics(metrics: Metrics) -> dict[str, Metric]:
    """Name the metrics of one function, a list or a dict, in the caller's order."""
    if isinstance(metrics, Mapping):
        named = {name: as_metric(function) for name, function in metrics.items()}
    else:
        named = {}
        listed: Any = metrics if isinstance(metrics, Sequence) else [metrics]
        for each in map(as_metric, [metrics] if isinstance(metrics, str) else listed):
            if named.setdefault(each.name, each) is not each:
                raise ValueError(
                    f"Two metrics are both named {each.name!r}. Name them in a dict instead."
                )
    if not named:
        raise ValueError("metrics is empty. Pass at least one function.")
    return named


def data_columns(metrics: Iterable[Metric], data: Sequence[Data]) -> list[Column]:
    if not data:
        raise ValueError("No data was given. Pass the metrics' arguments after the metrics.")
    names = next((m.data_names for m in metrics if len(m.data_names) == len(data)), None)
    return [as_column(names[i] if names else f"data[{i}]", x) for i, x in enumerate(data)]


def recipes(metrics: Collection[Metric], data: Sequence[Data]) -> list[Recipe]:
    columns = data_columns(metrics, data)
    return [each.recipe(columns) for each in metrics]
