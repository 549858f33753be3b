"""What the bootstrap and a comparison return. All are pytrees that keep the caller's order."""

import abc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmetrics._src.results.entries import (
    NoValuesError,
    Part,
    as_line,
    as_table,
    entries_of,
    host_fields,
)
from jaxmetrics._src.results.tables import Table, import_for_tables

if TYPE_CHECKING:
    import pandas

Name = TypeVar("Name")
Value = TypeVar("Value")

_ENTRIES_SHOWN = 30


class Result(abc.ABC):
    """Printing and exports, which every result has."""

    @abc.abstractmethod
    def _parts(self) -> list[Part]:
        """The intervals inside, in the caller's order."""

    @abc.abstractmethod
    def to_dict(self) -> dict[Any, Any]:
        """Nested dicts of plain Python values at full precision, without the replicates."""

    def to_pandas(self) -> "pandas.DataFrame":
        """A data frame with a row for each number, at full precision. Needs `jaxmetrics[tables]`.

        The columns `model`, `versus`, `metric` and `entry` (the index within a metric that has
        several values) come first, where they apply. The fields of `to_dict` follow.
        """
        pandas = import_for_tables("pandas")
        entries = entries_of(self._parts())
        names = {
            **{n: [getattr(e.part, n) for e in entries] for n in ("model", "versus", "metric")},
            "entry": [entry.index or None for entry in entries],
        }
        used = {n: column for n, column in names.items() if any(x is not None for x in column)}
        fields = pandas.DataFrame([entry.fields for entry in entries])
        return pandas.concat([pandas.DataFrame(used), fields], axis=1)

    def to_markdown(self) -> str:
        """The printed table in Markdown, with every row. Needs `jaxmetrics[tables]`."""
        return "\n\n".join(table.markdown() for table in self._tables())

    def to_latex(self) -> str:
        """The printed table as a `booktabs` tabular, with every row. Needs `jaxmetrics[tables]`."""
        return "\n\n".join(table.latex() for table in self._tables())

    def __repr__(self) -> str:
        try:
            tables = [table.text() for table in self._tables(_ENTRIES_SHOWN)]
            return "\n\n".join(tables + self._omissions()) or self._plain_repr()
        except NoValuesError:
            return self._plain_repr()

    def _repr_html_(self) -> str | None:
        try:
            tables = [table.html() for table in self._tables(_ENTRIES_SHOWN)]
            return "\n".join(tables + [f"<p>{line}</p>" for line in self._omissions()])
        except NoValuesError:
            return None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Or IPython would take a dataclass or a mapping apart by itself.
        printer.text(repr(self))

    def _plain_repr(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def _tables(self, most_of_each: int | None = None) -> list[Table]:
        entries = entries_of(self._parts(), most_of_each)
        return [as_table(entries)] if entries else []

    def _omissions(self) -> list[str]:
        hidden = sum(max(np.size(p.interval.estimate) - _ENTRIES_SHOWN, 0) for p in self._parts())
        return [f"Rows not shown: {hidden:,}. The exports have them all."] if hidden else []


class Estimate(Result):
    """A dataclass of an estimate and its interval. A single number prints on one line."""

    def _parts(self) -> list[Part]:
        return [Part(self)]

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain Python values, with `n_resamples` in place of the replicates."""
        fields = host_fields(self).items()
        return {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in fields}

    def __repr__(self) -> str:
        try:
            first = entries_of(self._parts(), 1)
        except NoValuesError:
            return self._plain_repr()
        return as_line(first[0]) if first and not first[0].index else super().__repr__()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Interval(Estimate):
    """A metric's value with its bootstrap confidence interval.

    It prints with two digits of the interval's half-width. Under `vmap`, every array gains
    the mapped axis in front.

    Attributes:
        estimate: The metric on all the rows.
        low: The lower end of the interval.
        high: The upper end.
        std_error: The standard deviation of the defined replicates.
        replicates: The metric on each resample, along the first axis.
        n_undefined: How many replicates are NaN. They are left out of the interval.
        degenerate: Whether all the other replicates are equal. The interval is then that
            point, and says nothing about the uncertainty.
        method: `"bca"`, `"percentile"` or `"basic"`.
        confidence_level: The share of data sets for which the interval should hold the truth.

    >>> result = jm.bootstrap(0, jm.auroc, [0, 0, 1, 1], [1, 2, 3, 4], strata=[0, 0, 1, 1])
    >>> result
    1.000 [1.000, 1.000] (95% BCa, degenerate)
    >>> result.to_dict()["n_resamples"]
    9999
    """

    estimate: Float[Array, "*shape"]
    low: Float[Array, "*shape"]
    high: Float[Array, "*shape"]
    std_error: Float[Array, "*shape"]
    replicates: Float[Array, "n_resamples *shape"]
    n_undefined: Int[Array, "*shape"]
    degenerate: Bool[Array, "*shape"]
    method: str = field(metadata={"static": True})
    confidence_level: float = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Difference(Interval):
    """One model's value less another's, on the same resamples.

    Attributes:
        p_value: Two-sided, against no difference.
        p_adjusted: The same, corrected for the other pairs of models. The interval is not.
    """

    p_value: Float[Array, "*shape"]
    p_adjusted: Float[Array, "*shape"]

    def _reversed(self) -> "Difference":
        return replace(
            self,
            estimate=-self.estimate,
            low=-self.high,
            high=-self.low,
            replicates=-self.replicates,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class DeLong(Estimate):
    """An AUROC or a difference of two, with its normal interval and two-sided p-value."""

    estimate: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    std_error: Float[Array, ""]
    p_value: Float[Array, ""]
    degenerate: Bool[Array, ""]
    method: str = field(metadata={"static": True})
    confidence_level: float = field(metadata={"static": True})


class _Ordered(Result, Mapping[Name, Value], Generic[Name, Value]):
    """A mapping that keeps its order through `jit`, which sorts the keys of a dict."""

    def __init__(self, items: Mapping[Name, Value]) -> None:
        self._items = dict(items)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Any]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self.items()], tuple(self)

    @classmethod
    def _unflatten(cls, names: Any, values: Any) -> Self:
        return cls(dict(zip(names, values, strict=True)))

    def __getitem__(self, name: Name) -> Value:
        return self._items[name]

    def __iter__(self) -> Iterator[Name]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def _plain_repr(self) -> str:
        return f"{type(self).__name__}({self._items!r})"


class Intervals(_Ordered[str, Any]):
    """The `Interval` of each metric, by name. A metric that returns a tree has a tree of them."""

    def _parts(self) -> list[Part]:
        return _metric_parts(self)

    def to_dict(self) -> dict[str, Any]:
        """`{metric: {field: value}}`, in plain Python values and without the replicates."""
        return _metric_dicts(self)


class Scores(_Ordered[str, Intervals]):
    """The `Intervals` of each model, by name."""

    def _parts(self) -> list[Part]:
        return [part for model, own in self.items() for part in _metric_parts(own, model)]

    def to_dict(self) -> dict[str, Any]:
        """`{model: {metric: {field: value}}}`, in plain Python values."""
        return {model: _metric_dicts(own) for model, own in self.items()}


class Differences(_Ordered[tuple[str, str], Intervals]):
    """`differences[b, a]` holds b less a, for each metric. Either order of a pair is found."""

    def __getitem__(self, pair: tuple[str, str]) -> Intervals:
        if pair in self._items or not isinstance(pair, tuple) or pair[::-1] not in self._items:
            return self._items[pair]
        other_way = self._items[pair[::-1]]
        return jax.tree.map(Difference._reversed, other_way, is_leaf=_is_estimate)

    def _parts(self) -> list[Part]:
        # Metric by metric, as the p-values are adjusted.
        by_pair = [_metric_parts(own, *pair) for pair, own in self.items()]
        return [part for of_metric in zip(*by_pair, strict=True) for part in of_metric]

    def to_dict(self) -> dict[str, Any]:
        """`{b: {a: {metric: {field: value}}}}` for b less a, in plain Python values."""
        nested: dict[str, Any] = {}
        for (model, versus), own in self.items():
            nested.setdefault(model, {})[versus] = _metric_dicts(own)
        return nested


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Several models' scores, and their paired differences. It prints as two tables.

    Attributes:
        scores: `scores[model][metric]` is an `Interval`.
        differences: `differences[b, a][metric]` is b less a: an `Interval` that also has a
            `p_value` and a `p_adjusted`.
        correction: How the p-values were adjusted: `"holm"` or `None`.
    """

    scores: Scores
    differences: Differences
    correction: str | None = field(metadata={"static": True})

    def _parts(self) -> list[Part]:
        return self.scores._parts() + self.differences._parts()

    def _tables(self, most_of_each: int | None = None) -> list[Table]:
        return self.scores._tables(most_of_each) + self.differences._tables(most_of_each)

    def to_dict(self) -> dict[str, Any]:
        """The dicts of `scores` and `differences` under those names, and `correction`."""
        return {
            "scores": self.scores.to_dict(),
            "differences": self.differences.to_dict(),
            "correction": self.correction,
        }


def _is_estimate(node: Any) -> bool:
    return isinstance(node, Estimate)


def _metric_parts(by_metric: Mapping[str, Any], *models: str) -> list[Part]:
    parts = []
    for metric, tree in by_metric.items():
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_estimate):
            if not _is_estimate(leaf):
                raise NoValuesError(f"{metric!r} holds {leaf!r}, where an Interval should be.")
            inner = jax.tree_util.keystr(path, simple=True, separator=".")
            parts.append(Part(leaf, f"{metric}.{inner}" if path else metric, *models))
    return parts


def _metric_dicts(by_metric: Mapping[str, Any]) -> dict[Any, Any]:
    return {part.metric: part.interval.to_dict() for part in _metric_parts(by_metric)}
