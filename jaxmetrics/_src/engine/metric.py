"""A metric as the engine sees it, whoever wrote it: what gives a `Recipe` for a call's data."""

import abc
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from jaxmetrics._src.core import backends
from jaxmetrics._src.core.types import AnyArray, Data, PerRow
from jaxmetrics._src.engine.keys import MetricKey, callables, options_text
from jaxmetrics._src.engine.plan import wanted_by_rows
from jaxmetrics._src.engine.planning import plan_for
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.call import CallData, Shared

Function: TypeAlias = Callable[..., Any]
Metrics: TypeAlias = Function | Sequence[Function] | Mapping[str, Function]

ROW_OPTIONS = ("sample_weight", "mask")


@dataclass(frozen=True, eq=False, repr=False)
class Metric(abc.ABC):
    """It is called as the package's own metrics are. Its fields are all that there is to it."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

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
        return MetricKey(
            f"defined {self.name}({options_text(self.options)})", callables(self.options)
        )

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
        if plan.traits[0].needs_float64 and not (jax.enable_x64.value or backends.is_tracing()):
            with backends.in_float64():
                wide = jax.device_get(plan_for([self.bound(options)], call).values(call)[0])
            return _narrowed_if_exact(wide)
        if plan.computation.opaque:
            plan.check_usable(
                [self.name], wanted_by_rows(weights=bool(call.sample_weight), mask=bool(call.mask))
            )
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
    if not count:
        raise ValueError("No data was given. Pass the metrics' arguments after the metrics.")
    return next((x.data_names for x in metrics if len(x.data_names) == count), ())


def _narrowed_if_exact(wide: np.ndarray) -> AnyArray:
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    return jax.device_put(narrow) if np.array_equal(narrow, wide, equal_nan=True) else wide[()]
