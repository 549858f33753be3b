"""Metrics that read their data from a table, by name."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from jaxmetrics._src.engine.keys import MetricKey
from jaxmetrics._src.engine.metric import Function, Metric
from jaxmetrics._src.engine.recipe import Recipe
from jaxmetrics._src.engine.requested import as_metric
from jaxmetrics._src.inputs.arguments import Arguments
from jaxmetrics._src.inputs.call import NameList


def on(
    metric: Function,
    *names: Hashable | list[Hashable],
    mask: Hashable | None = None,
    sample_weight: Hashable | None = None,
    **options: object,
) -> Metric:
    """A metric whose one data argument is a table, of which it reads these entries.

    A table is a pandas, polars or Arrow table, or a dict, named tuple or dataclass, which may nest.
    Entries that no metric names are not touched, so metrics of different data can share a call or
    an accumulator.

    Args:
        metric: Any metric.
        *names: The entries that are its arguments. A name that is no entry is a path, such as
            `"aux.loss"`. A list of names is one array, with a column for each.
        mask: The entry that is this metric's own mask. It multiplies the call's.
        sample_weight: The same for weights.
        **options: Options of the metric.

    >>> batch = {"depth": [1.0, 2.0, 0.0], "guess": [1.5, 2.5, 9.0], "known": [1, 1, 0]}
    >>> print(jm.on(jm.mae, "depth", "guess", mask="known")(batch))
    0.5
    """
    inner = as_metric(metric)
    # A list of numbers is far more likely the data itself.
    keys: tuple[Any, ...] = tuple(NameList(x) if _lists_text(x) else x for x in names)
    if not keys or not all(
        isinstance(x, str | int | tuple | None) for x in (*keys, mask, sample_weight)
    ):
        raise ValueError(
            "on takes the names of a table's entries, for the data and for mask and sample_weight, "
            'as in on(metric, "labels", "logits", mask="real"). Pass the table to the result.'
        )
    if inner.entries:
        raise ValueError(f"{inner.name} names its entries already. Pass it the table as it is.")
    if inner.data_names and len(inner.data_names) != len(names):
        raise ValueError(
            f"{inner.name} takes ({', '.join(inner.data_names)}), but on was given the names "
            f"{list(names)}. Name one entry for each."
        )
    return On(inner.name, inner, keys, sample_weight, mask, options=options)


def _lists_text(name: object) -> TypeGuard[list[Hashable]]:
    return isinstance(name, list) and bool(name) and all(isinstance(x, str | tuple) for x in name)


@dataclass(frozen=True, eq=False, repr=False)
class On(Metric):
    inner: Metric
    names: tuple[Hashable, ...]
    sample_weight: Hashable | None
    mask: Hashable | None

    @property
    def parts(self) -> Sequence[Metric]:
        return [self.inner.bound(self.options)]

    @property
    def entries(self) -> list[Hashable]:
        return [x for x in (*self.names, self.sample_weight, self.mask) if x is not None]

    @property
    def key(self) -> MetricKey:
        inner = self.parts[0].key
        return inner.within(f"{inner.text} on {(self.names, self.sample_weight, self.mask)}")

    def recipe(self, arguments: Arguments) -> Recipe:
        return self.parts[0].recipe(arguments.selected(self.names, self.sample_weight, self.mask))


def selections(metric: Metric) -> list[On]:
    """Every `on` in it, each of which reads the arguments of one metric."""
    if isinstance(metric, On):
        return [metric]
    return [read for part in metric.parts for read in selections(part)]
