"""The decorator that makes a metric of a recipe, and the way back from a metric to its recipe."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax

from jaxmetrics._src.inputs.columns import Column, as_column
from jaxmetrics._src.plan import Recipe, compute

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Function: TypeAlias = Callable[..., Any]
Metrics: TypeAlias = Function | Sequence[Function] | Mapping[str, Function]

_ROW_OPTIONS = ("sample_weight", "mask")
_RECIPES: dict[Function, Callable[..., Recipe]] = {}


def metric(describe: Callable[Parameters, Recipe]) -> Callable[Parameters, jax.Array]:
    """Make a public metric of a function that returns its `Recipe`.

    `describe` has the metric's signature and docstring. It may look at the shapes and dtypes of
    its data but not at the values, and `sample_weight` and `mask` are applied for it.
    """
    return _public(describe, jax.Array)


def metric_returning(
    result: type[Result],
) -> Callable[[Callable[Parameters, Recipe]], Callable[Parameters, Result]]:
    """`metric`, for one whose formula gives something other than an array."""
    return lambda describe: _public(describe, result)


def _public(
    describe: Callable[Parameters, Recipe], result: type[Result]
) -> Callable[Parameters, Result]:
    signature = inspect.signature(describe)

    @functools.wraps(describe)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        given = signature.bind(*args, **kwargs)
        options = dict(given.kwargs)
        sample_weight, mask = (options.pop(name, None) for name in _ROW_OPTIONS)
        data = [
            as_column(name, x).squeezed()
            for name, x in zip(signature.parameters, given.args, strict=False)
        ]
        recipe = _RECIPES[call](*(column.values for column in data), **options)
        return compute([recipe], data, sample_weight, mask)[0]

    call.__signature__ = signature.replace(return_annotation=result)  # type: ignore[attr-defined]
    call.__annotations__ = {**describe.__annotations__, "return": result}
    _RECIPES[call] = describe
    return call


@dataclass(frozen=True)
class Requested:
    """A function that a caller asked for, with any `functools.partial` taken apart."""

    function: Function
    args: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, function: Function) -> "Requested":
        if not callable(function):
            raise ValueError(
                f"A metric must be a function, such as jaxmetrics.f1; got {function!r}."
            )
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
        return cls(function, args, options)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def is_ours(self) -> bool:
        # By identity: a caller's wrapper copies a metric's attributes but may compute otherwise.
        return inspect.isfunction(self.function) and self.function in _RECIPES

    @property
    def data_names(self) -> list[str]:
        """The names of the data arguments of one of our metrics."""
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
        return _RECIPES[self.function](*(column.values for column in data), **self.options)


def requested_metrics(metrics: Metrics) -> dict[str, Requested]:
    """Name the metrics of one function, a list or a dict, in the caller's order."""
    if isinstance(metrics, Mapping):
        named = {name: Requested.of(function) for name, function in metrics.items()}
    else:
        named = {}
        listed = isinstance(metrics, Sequence) and not isinstance(metrics, str)
        for function in metrics if listed else [metrics]:  # type: ignore[union-attr]
            requested = Requested.of(function)  # type: ignore[arg-type]
            if named.setdefault(requested.name, requested) is not requested:
                raise ValueError(
                    f"Two metrics are both named {requested.name!r}. Name them in a dict instead."
                )
    if not named:
        raise ValueError("metrics is empty. Pass at least one function.")
    return named
