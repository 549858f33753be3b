"""The package's own metrics: plain functions to their callers, and `Metric`s to the engine."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, ParamSpec, TypeVar, get_args

import jax

from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.keys import MetricKey, options_text
from jaxmetrics._src.engine.metric import Function, Metric
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.arguments import (
    FLAGS,
    Arguments,
    class_axes,
    flag,
    soft_label_axes,
    value_axes,
)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Description(NamedTuple):
    describe: Callable[..., Recipe]
    data_names: tuple[str, ...]
    defaults: dict[str, object]  # Of every option. One that must be given has `Parameter.empty`.


_DESCRIPTIONS: dict[Function, _Description] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Builtin(Metric):
    function: Function

    @property
    def data_names(self) -> Sequence[str]:
        return _DESCRIPTIONS[self.function].data_names

    @property
    def defaults(self) -> Mapping[str, object]:
        """The options that a checkpoint's key leaves unsaid, such as that a mean is a score."""
        return {**_DESCRIPTIONS[self.function].defaults, "higher_is_better": True}

    @property
    def key(self) -> MetricKey:
        return MetricKey(f"{self.name}({options_text(self.options, self.defaults)})")

    def recipe(self, arguments: Arguments) -> Recipe:
        describe, names, defaults = _DESCRIPTIONS[self.function]
        options = self.options
        if options.keys() & set(names):
            raise ValueError(f"Bind only options of {self.name} in a partial, and pass it no data.")
        if len(arguments.sources) != len(names):
            raise ValueError(
                f"{self.name} takes ({', '.join(names)}), but {len(arguments.sources)} data "
                "arguments were given. All the metrics of one call take the same data, unless "
                "each names its entries of a table with jaxmetrics.on."
            )
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"{self.name}() got an unexpected keyword argument {min(unknown)!r}")
        if len(names) == 1 and "pooled" in defaults:
            stacked, paths = arguments.stacked()
            if paths:
                return self._of_leaves(stacked, paths)
        columns, pooled = arguments.columns, flag(options, "pooled")
        if pooled and flag(options, "multilabel"):
            raise ValueError("pooled and multilabel exclude each other. Try average='micro'.")
        if "multilabel" in defaults and not flag(options, "multilabel"):
            axes_of = soft_label_axes if flag(options, "soft_labels") else class_axes
            axes, has_columns = axes_of(columns[0], columns[1], pooled), False
        else:
            axes = value_axes(columns, pooled)
            # One output is as good as none, but a list of one candidate is still a list.
            single = [(1,)] if "pooled" in defaults else []
            has_columns = columns[0].shape[axes:] not in [(), *single]
        data = arguments.by_observation(axes, has_columns, options.get("ignore_index"))
        return describe(*data, **options)

    def _of_leaves(self, stacked: Arguments, paths: tuple[str, ...]) -> Recipe:
        """A metric of values has an entry for each leaf, which pools all that leaf's numbers."""
        axes, options = stacked.columns[0].ndim - 1, self.options
        data = stacked.by_observation(axes, True, options.get("ignore_index"))
        recipe = _DESCRIPTIONS[self.function].describe(*data, **options)
        if recipe.traits.slice_names:  # Each leaf has several entries.
            return replace(recipe, traits=replace(recipe.traits, slice_names=(paths,)))
        return replace(recipe, traits=replace(recipe.traits, entry_names=paths))


def builtin(function: object) -> Builtin | None:
    # By identity: a caller's wrapper copies a metric's attributes but may compute otherwise.
    if inspect.isfunction(function) and function in _DESCRIPTIONS:
        return Builtin(function.__name__, function)
    return None


def builtin_named(name: str) -> Builtin | None:
    return next((builtin(x) for x in _DESCRIPTIONS if x.__name__ == name), None)


def metric(describe: Callable[Parameters, Recipe]) -> Callable[Parameters, jax.Array]:
    """Make a public metric of a function that returns its `Recipe`.

    `describe` has the metric's signature and docstring. It is given its data as `Argument`s, of
    shape `(observations,)` or `(observations, columns)`. Masks and weights are applied for it.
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
            if len(args) == len(_DESCRIPTIONS[call].data_names):  # Binding them takes a while.
                return Builtin(call.__name__, call)(*args, **kwargs)
            given = signature.bind(*args, **kwargs)
            return Builtin(call.__name__, call)(*given.args, **given.kwargs)

        call.__signature__ = signature  # type: ignore[attr-defined]
        parameters = signature.parameters.values()
        call.__annotations__ = {x.name: x.annotation for x in parameters} | {"return": result}
        _DESCRIPTIONS[call] = _Description(
            describe,
            tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD),
            {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY},
        )
        return call

    return decorate


def _spelled_out(signature: inspect.Signature) -> inspect.Signature:
    """As callers see it: with any data, and a parameter for each option in place of `**options`."""
    *own, shared = signature.parameters.values()
    own = [x.replace(annotation=Data) if x.kind is x.POSITIONAL_OR_KEYWORD else x for x in own]
    for name, kind in get_args(shared.annotation)[0].__annotations__.items():
        default = False if name in FLAGS else None
        own.append(inspect.Parameter(name, shared.KEYWORD_ONLY, default=default, annotation=kind))
    return signature.replace(parameters=own)
