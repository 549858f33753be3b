"""A metric as the engine sees it, and the decorator that makes the package's own.

A `Metric` is a name, some options and one method, `recipe`, which looks at the types of a call's
arguments and says what to compute. Calling one plans it and runs the plan.

The package's metrics are written as functions that return a `Recipe`. `@metric` turns such a
function into the public one that takes data, and remembers the original, so that `builtin` can give
the engine a `Metric` for it when it is passed to `bootstrap` or an accumulator.

The last section writes a metric's options as the text that a checkpoint knows it by.
"""

import abc
import functools
import inspect
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, ParamSpec, Self, TypeAlias, TypeVar, get_args

import jax
import numpy as np

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.fingerprints import by_value
from jaxmetrics._src.core.types import AnyArray, Data, PerRow
from jaxmetrics._src.engine.plan import plan_for, row_needs
from jaxmetrics._src.engine.recipes import Recipe
from jaxmetrics._src.inputs.arguments import (
    FLAGS,
    Arguments,
    class_axes,
    flag,
    soft_label_axes,
    value_axes,
)
from jaxmetrics._src.inputs.call import CallData, Shared

Function: TypeAlias = Callable[..., Any]
Metrics: TypeAlias = Function | Sequence[Function] | Mapping[str, Function]

ROW_OPTIONS = ("sample_weight", "mask")


class MetricKey(NamedTuple):
    """What a checkpoint knows a metric by."""

    text: str  # The same in every process and every release. It leaves out the caller's code.
    functions: tuple[Hashable, ...] = ()  # That code, which tells metrics of one text apart.

    def within(self, text: str, *functions: Hashable) -> "MetricKey":
        """The key of a metric that wraps this one."""
        return MetricKey(text, (*self.functions, *functions))


@dataclass(frozen=True, eq=False, repr=False)
class Metric(abc.ABC):
    """It is called as the package's own metrics are. Its fields are all that there is to it."""

    name: str  # What results and errors call it.
    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # Its bound keywords.

    @abc.abstractmethod
    def recipe(self, arguments: Arguments) -> Recipe:
        """Check the data's shapes and the options, and say what to compute."""

    @property
    def data_names(self) -> Sequence[str]:
        """What errors call its data, if it has names for them."""
        return ()

    @property
    def parts(self) -> Sequence["Metric"]:
        """The metrics that it is made of, with the options that it hands down."""
        return ()

    @property
    def takes_sequences(self) -> bool:
        """Whether an accumulator of it reads a tuple of arrays as a pytree, and not as rows."""
        return any(part.takes_sequences for part in self.parts)

    @property
    def entries(self) -> list[Hashable]:
        """The names that it reads from a table."""
        return [name for part in self.parts for name in part.entries]

    @property
    def id_entries(self) -> list[Hashable]:
        """The names of the ids that it splits a table by."""
        return [name for part in self.parts for name in part.id_entries]

    @property
    def key(self) -> MetricKey:
        """By default it is the caller's own, and goes by its name and its options."""
        text = f"defined {self.name}({options_text(self.options)})"
        return MetricKey(text, callables(self.options))

    def bound(self, options: Mapping[str, object]) -> Self:
        return replace(self, options={**self.options, **options}) if options else self

    def __call__(
        self,
        *data: Data,
        sample_weight: PerRow | None = None,
        mask: PerRow | None = None,
        **options: object,
    ) -> Any:
        call = call_data([self], data, sample_weight, mask)
        plan = plan_for([self.bound(options)], call)
        # A threshold chosen among float64 scores may be no float32 number.
        if plan.traits[0].needs_float64 and not (jax.enable_x64.value or backends.is_tracing()):
            with backends.in_float64():
                wide = jax.device_get(plan_for([self.bound(options)], call).values(call)[0])
            return _narrowed_if_exact(wide)
        if plan.computation.opaque:
            needs = row_needs(weights=bool(call.sample_weight), mask=bool(call.mask))
            plan.check_usable([self.name], needs)
        return plan.values(call)[0]

    def __post_init__(self) -> None:
        object.__setattr__(self, "__name__", self.name)

    def __repr__(self) -> str:
        return f"<metric {self.name}>"


def call_data(
    metrics: Iterable[Metric],
    data: Sequence[Data],
    sample_weight: PerRow | None = None,
    mask: PerRow | None = None,
    shared: Shared | None = None,
) -> CallData:
    return CallData(data, data_names(metrics, len(data)), sample_weight, mask, shared)


def data_names(metrics: Iterable[Metric], count: int) -> Sequence[str]:
    """What errors call so many data arguments: the names of the first metric that has as many."""
    if not count:
        raise ValueError("No data was given. Pass the metrics' arguments after the metrics.")
    return next((x.data_names for x in metrics if len(x.data_names) == count), ())


def _narrowed_if_exact(wide: np.ndarray) -> AnyArray:
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    return jax.device_put(narrow) if np.array_equal(narrow, wide, equal_nan=True) else wide[()]


# --------------------------------------------------------------------------------------------------
# The package's own metrics
# --------------------------------------------------------------------------------------------------


Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Description(NamedTuple):
    """What `@metric` remembers of a function."""

    describe: Callable[..., Recipe]  # The function as it was written.
    data_names: tuple[str, ...]  # Its positional parameters.
    defaults: dict[str, object]  # Of every option. One that must be given has `Parameter.empty`.


_DESCRIPTIONS: dict[Function, _Description] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Builtin(Metric):
    """One of the package's metrics."""

    function: Function  # The public one, such as `jaxmetrics.f1`.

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
        """Find which axes are observations, and give the arguments to the metric's function.

        Its options say what family it is of. One with `multilabel` is a classifier's, whose scores
        may have an axis of classes that the truth lacks. The others' arguments have one shape.
        """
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
    Its last parameter must be `**options: Unpack[...]`, whose fields become the shared options.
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
    *parameters, shared = signature.parameters.values()
    parameters = [
        x.replace(annotation=Data) if x.kind is x.POSITIONAL_OR_KEYWORD else x for x in parameters
    ]
    for name, kind in get_args(shared.annotation)[0].__annotations__.items():
        default = False if name in FLAGS else None
        parameters.append(
            inspect.Parameter(name, shared.KEYWORD_ONLY, default=default, annotation=kind)
        )
    return signature.replace(parameters=parameters)


# --------------------------------------------------------------------------------------------------
# Options as text
# --------------------------------------------------------------------------------------------------


def options_text(
    options: Mapping[str, object], defaults: Mapping[str, object] | None = None
) -> str:
    """Such as `average='macro', beta=2`. Checkpoints hold this text, so it must not change."""
    changed = changed_options(options, defaults or {})
    return ", ".join(f"{name}={value!r}" for name, value in changed.items())


def changed_options(
    options: Mapping[str, object], defaults: Mapping[str, object]
) -> dict[str, object]:
    """Those that differ from their defaults, as plain values."""
    given = {name: _plain(value) for name, value in sorted(options.items())}
    return {
        name: value
        for name, value in given.items()
        if name not in defaults or repr(value) != repr(_plain(defaults[name]))
    }


def callables(options: Mapping[str, object]) -> tuple[Hashable, ...]:
    return tuple(by_value(x) for x in jax.tree.leaves(options) if callable(x))


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _plain(value: object) -> object:
    """Read back from JSON, so that a list, a tuple and an array are one, and so are 1 and 1.0."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.loads(json.dumps(value, default=_for_json), parse_float=number)


def _for_json(x: object) -> object:
    if callable(x):
        return name_of(x)
    array = np.asarray(x)
    return array.tolist() if array.ndim or array.dtype != object else repr(x)
