"""A metric as the engine sees it, whoever wrote it: what gives a `Recipe` for a call's data."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from jaxmetrics._src.core.types import Data, PerRow
from jaxmetrics._src.engine.plan import compute
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.inputs.arguments import Arguments

Function: TypeAlias = Callable[..., Any]
Metrics: TypeAlias = Function | Sequence[Function] | Mapping[str, Function]

ROW_OPTIONS = ("sample_weight", "mask")


@dataclass(frozen=True, eq=False, repr=False)
class Metric(abc.ABC):
    """It is called as the package's own metrics are."""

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
    def entries(self) -> list[Any]:
        """The names that it reads from a table."""
        return [name for part in self.parts for name in part.entries]

    def bound(self, options: Mapping[str, Any]) -> "Metric":
        return replace(self, options={**self.options, **options})

    def __call__(
        self,
        *data: Data,
        sample_weight: PerRow | None = None,
        mask: PerRow | None = None,
        **options: Any,
    ) -> Any:
        arguments = arguments_of([self], data).with_rows(sample_weight, mask)
        recipe = (self.bound(options) if options else self).recipe(arguments)
        recipe.check_usable(self.name, arguments.given)
        return compute([recipe], arguments)[0]

    def __post_init__(self) -> None:
        object.__setattr__(self, "__name__", self.name)

    def __repr__(self) -> str:
        return f"<metric {self.name}>"


def arguments_of(metrics: Iterable[Metric], data: Sequence[Data]) -> Arguments:
    if not data:
        raise ValueError("No data was given. Pass the metrics' arguments after the metrics.")
    numbered = [f"data[{i}]" for i in range(len(data))]
    names = next((m.data_names for m in metrics if len(m.data_names) == len(data)), numbered)
    return Arguments(tuple(data), tuple(names))
