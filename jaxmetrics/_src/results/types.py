"""What the bootstrap and a comparison return. All are pytrees that keep the caller's order.

    Comparison
        .scores[model][metric]          Scores, of Intervals, of an Interval
        .differences[b, a][metric]      Differences, of Intervals, of a Difference
        .ranks[model][metric]           Scores, of Intervals, of a Rank

They all print and export as `printing.Result` says. Stored pickles name these classes by this
module, and hold their fields by name, so neither may change.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxmetrics._src.core.exporting import exportable
from jaxmetrics._src.core.limits import check_choice, check_level, warn
from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.programs import on_host, placement_of, to_device
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.results.distributions import SIDES, agree, checked_replicates, interval_arrays
from jaxmetrics._src.results.entries import (
    MOST_METRICS_ACROSS,
    NamedInterval,
    NoValuesError,
    Style,
    as_table,
    by_metric,
    entries_of,
)
from jaxmetrics._src.results.printing import ENTRIES_SHOWN, Estimate, Result, as_tables
from jaxmetrics._src.results.standings import leaderboard, marked, ordered_by
from jaxmetrics._src.results.tables import Table

Name = TypeVar("Name")
Value = TypeVar("Value")

# The names along each axis of a value, where they differ from axis to axis.
AxisNames: TypeAlias = tuple[tuple[Hashable, ...] | None, ...]

_OPPOSITES = {"less": "greater", "greater": "less"}


# --------------------------------------------------------------------------------------------------
# One estimate with its interval
# --------------------------------------------------------------------------------------------------


@exportable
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
        degenerate: Whether all the other replicates are equal, and so say nothing about the
            uncertainty. The interval is then that point, unless `"expanded"` can widen it
            towards the metric's bounds.
        method: `"expanded"`, `"bca"`, `"percentile"` or `"basic"`. It is `"student"` for a
            benchmark of finished scores.
        confidence_level: The share of data sets for which the interval should hold the truth.
        n_units: How many independent units the metric rests on.
        unit: Which of those they are: `"rows"`, `"groups"`, `"blocks"`, `"runs"` or `"tasks"`.
        alternative: `"two-sided"`, or `"less"` or `"greater"` for a one-sided interval.
        simultaneous: Whether the level is that of all the entries at once.
        entry_names: The slices of a result from `per`. Otherwise the classes of a per-class result,
            unless their indices name them.

    >>> result = jm.bootstrap(0, jm.auroc, [0, 0, 1, 1], [1, 2, 3, 4], strata=[0, 0, 1, 1])
    >>> result
    1.00 [0.51, 1.00] (95% expanded, 4 rows, degenerate)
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
    _: KW_ONLY
    n_units: Int[Array, "*shape"] | None = None
    unit: str = field(default="rows", metadata={"static": True})
    alternative: str = field(default="two-sided", metadata={"static": True})
    simultaneous: bool = field(default=False, metadata={"static": True})
    entry_names: tuple[Hashable, ...] | None = field(default=None, metadata={"static": True})
    _axis_names: AxisNames | None = field(default=None, metadata={"static": True})
    _shows_units: bool = field(default=False, metadata={"static": True})
    _units_estimated: Bool[Array, "*shape"] | None = None  # Only an accumulator's can be.
    _run_sd: Float[Array, "*shape"] | None = None  # The standard deviation of a benchmark's runs.
    # What orders the models in place of their estimates, where those are of different data.
    _standing: Float[Array, "*shape"] | None = None

    @classmethod
    def from_replicates(
        cls,
        estimate: PyTree,
        replicates: PyTree,
        *,
        confidence_level: float = 0.95,
        method: Literal["percentile", "basic"] = "percentile",
        alternative: Literal["two-sided", "less", "greater"] = "two-sided",
    ) -> Any:
        """The interval of any estimate from its replicates, such as those of `Resamples.map`.

        `replicates` have a further first axis, and any that are NaN are left out. A pytree of
        estimates gives that pytree of intervals.

        >>> jm.Interval.from_replicates(50.0, range(101), confidence_level=0.9)
        50 [5, 95] (90% percentile)
        """
        check_choice("method", method, ("percentile", "basic"))
        check_choice("alternative", alternative, SIDES)
        level = check_level("confidence_level", confidence_level)

        def of_array(estimate: AnyArray, replicates: AnyArray) -> Interval:
            static = method, level, SIDES[alternative]
            arrays = on_host(interval_arrays, static, estimate, replicates)
            interval = Interval(
                **arrays, method=method, confidence_level=level, alternative=alternative
            )
            return to_device(interval, placement_of(replicates))

        return jax.tree.map(of_array, *checked_replicates(estimate, replicates))


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Difference(Interval):
    """One model's value less another's, on the same resamples.

    Attributes:
        p_value: Against no difference, on the side or sides of `alternative`.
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
            alternative=_OPPOSITES.get(self.alternative, self.alternative),
        )


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class DeLong(Estimate):
    """An AUROC or a difference of two, with its normal interval and p-value."""

    estimate: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    std_error: Float[Array, ""]
    p_value: Float[Array, ""]
    degenerate: Bool[Array, ""]
    method: str = field(metadata={"static": True})
    confidence_level: float = field(metadata={"static": True})
    alternative: str = field(default="two-sided", kw_only=True, metadata={"static": True})


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Rank(Estimate):
    """A model's place among those compared, where 1 is the best. It is NaN if its score is.

    Attributes:
        estimate: One more than the models whose score is better.
        low: One more than those that are significantly better, by `p_adjusted`.
        high: The number of models, less those that are significantly worse.
        confidence_level: One less the level of those tests.
    """

    estimate: Float[Array, "*shape"]
    low: Float[Array, "*shape"]
    high: Float[Array, "*shape"]
    confidence_level: float = field(metadata={"static": True})
    entry_names: tuple[Hashable, ...] | None = field(default=None, metadata={"static": True})
    _axis_names: AxisNames | None = field(default=None, metadata={"static": True})


# --------------------------------------------------------------------------------------------------
# Intervals by metric, by model and by pair of models
# --------------------------------------------------------------------------------------------------


class Ordered(Result, Mapping[Name, Value], Generic[Name, Value]):
    """A mapping that keeps its order through `jit`, which sorts the keys of a dict."""

    def __init__(self, items: Mapping[Name, Value]) -> None:
        self._items: Mapping[Name, Value] = dict(items)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)
        exportable(cls)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Any]:
        return [(jax.tree_util.DictKey(name), x) for name, x in self._all().items()], tuple(self)

    def _all(self) -> Mapping[Name, Value]:
        return self._items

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
        return f"{type(self).__name__}({self._all()!r})"


class Intervals(Ordered[str, Any]):
    """The `Interval` of each metric, by name. A metric that returns a tree has a tree of them."""

    def _named_intervals(self, most: int | None = None) -> list[NamedInterval]:
        return _named_by_metric(self)

    def to_dict(self) -> dict[str, Any]:
        """`{metric: {field: value}}`, in plain Python values and without the replicates."""
        return _metric_dicts(self)

    def scalars(self) -> dict[str, float]:
        """A flat dict for a logger, with `Accumulator.scalars`' keys and `/low` and `/high`.

        >>> jm.bootstrap(0, {"loss": jm.mean}, [2.0, 2.0, 2.0], method="percentile").scalars()
        {'loss': 2.0, 'loss/low': 2.0, 'loss/high': 2.0}
        """
        numbers: list[tuple[str, float]] = []
        for entry in entries_of(_named_by_metric(self, separator="/")):
            name = "/".join(map(str, (entry.source.metric, *entry.label)))
            numbers += zip((name, f"{name}/low", f"{name}/high"), entry.numbers, strict=True)
        return logged(numbers)


def logged(numbers: Iterable[tuple[str, float]]) -> dict[str, float]:
    """As a dict for a logger, in which no number may hide another."""
    scalars: dict[str, float] = {}
    for name, number in numbers:
        if name in scalars:
            raise ValueError(f"Two numbers would be logged as {name!r}. Rename a metric.")
        scalars[name] = number
    return scalars


class Scores(Ordered[str, Intervals]):
    """The `Intervals` of each model, by name."""

    def _named_intervals(self, most: int | None = None) -> list[NamedInterval]:
        return [
            named for model, scores in self.items() for named in _named_by_metric(scores, model)
        ]

    def _tables(self, style: Style) -> list[Table]:
        if style.bold:
            warn("Scores alone hold no tests, so none is bold. Export the whole comparison.")
        return super()._tables(style)

    def to_dict(self) -> dict[str, Any]:
        """`{model: {metric: {field: value}}}`, in plain Python values."""
        return {model: _metric_dicts(scores) for model, scores in self.items()}


Pair: TypeAlias = tuple[Any, Any]


class PendingPairs(Mapping[Pair, Intervals]):
    """Differences that stay in a few large arrays on the host, until a pair is looked up.

    A hundred models have 4,950 pairs, each with ten arrays of its own for every metric.
    """

    def __init__(
        self, pairs: Sequence[Pair], make: Callable[[int], Intervals], placement: Sharding | None
    ) -> None:
        self._places = {pair: place for place, pair in enumerate(pairs)}
        self._make, self.placement = make, placement
        self._on_device: dict[Pair, Intervals] = {}

    def on_host(self, pair: Pair) -> Intervals:
        return self._make(self._places[pair])

    def all_on_device(self) -> dict[Pair, Intervals]:
        pending = [pair for pair in self if pair not in self._on_device]
        moved = to_device([self.on_host(pair) for pair in pending], self.placement)
        self._on_device.update(zip(pending, moved, strict=True))
        return {pair: self._on_device[pair] for pair in self}

    def __getitem__(self, pair: Pair) -> Intervals:
        if pair not in self._on_device:
            self._on_device[pair] = to_device(self.on_host(pair), self.placement)
        return self._on_device[pair]

    def __contains__(self, pair: object) -> bool:
        return pair in self._places

    def __iter__(self) -> Iterator[Pair]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class Differences(Ordered[Pair, Intervals]):
    """`differences[b, a]` holds b less a, for each metric. Either order of a pair is found."""

    def __init__(self, items: Mapping[Pair, Intervals]) -> None:
        self._items = items if isinstance(items, PendingPairs) else dict(items)

    def __getitem__(self, pair: Pair) -> Intervals:
        swapped = pair[::-1] if isinstance(pair, tuple) else pair
        if pair in self._items or swapped not in self._items:
            return self._items[pair]
        if isinstance(self._items, PendingPairs):
            return to_device(self._to_read(pair), self._items.placement)
        return self._to_read(pair)

    def __getstate__(self) -> dict[str, Mapping[Pair, Intervals]]:
        return {"_items": self._all()}

    def _all(self) -> Mapping[Pair, Intervals]:
        return self._items.all_on_device() if isinstance(self._items, PendingPairs) else self._items

    def _to_read(self, pair: Pair) -> Intervals:
        """A pair in either order, wherever its arrays are."""
        if pair not in self._items:
            stored = self._to_read(pair[::-1])
            return jax.tree.map(Difference._reversed, stored, is_leaf=_is_estimate)
        if isinstance(self._items, PendingPairs):
            return self._items.on_host(pair)
        return self._items[pair]

    def _named_intervals(self, most: int | None = None) -> list[NamedInterval]:
        pairs = itertools.islice(self, most)
        by_pair = [_named_by_metric(self._to_read(pair), *pair) for pair in pairs]
        # Metric by metric, as the p-values are adjusted.
        return [named for of_metric in zip(*by_pair, strict=True) for named in of_metric]

    def _hidden(self) -> dict[str, int]:
        return super()._hidden() | {"Pairs": len(self) - ENTRIES_SHOWN}

    def to_dict(self) -> dict[str, Any]:
        """`{b: {a: {metric: {field: value}}}}` for b less a, in plain Python values."""
        nested: dict[str, Any] = {}
        for model, versus in self:
            nested.setdefault(model, {})[versus] = _metric_dicts(self._to_read((model, versus)))
        return nested


# --------------------------------------------------------------------------------------------------
# A comparison, and its ranks
# --------------------------------------------------------------------------------------------------


@exportable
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
    # For each metric that has a direction, its name and whether higher is better.
    _directions: tuple[tuple[str, bool], ...] = field(
        default=(), kw_only=True, metadata={"static": True}
    )

    @property
    def ranks(self) -> Scores:
        """`ranks[model][metric]` has the model's rank as `estimate`, `low` and `high`.

        The best is 1. `low` is one more than the models that are significantly better, by
        `p_adjusted` at the level of the intervals, and `high` leaves out those significantly
        worse. It needs two-sided tests of all pairs, and has the metrics that know whether higher
        is better.
        """
        return self._ranks("ranks")

    def _check_directions(self, asked: str) -> None:
        if not self._directions:
            raise no_direction(asked, next(iter(self.scores.values())))

    def _check_tests(self, asked: str) -> None:
        if len(self.differences) < len(self.scores) * (len(self.scores) - 1) // 2:
            raise ValueError(f"{asked} needs all pairs of models. Leave baseline= out.")
        scores = self.scores._named_intervals()
        if any(named.interval.alternative != "two-sided" for named in scores):
            raise ValueError(f"{asked} needs two-sided tests. Leave alternative= out.")

    def _ranks(self, asked: str) -> Scores:
        self._check_tests(asked)
        self._check_directions(asked)
        models = list(self.scores)

        def of_model(model: str) -> Intervals:
            others = [other for other in models if other != model]
            gains = [self.differences._to_read((model, other)) for other in others]
            ranks = {}
            for metric, higher_is_better in self._directions:
                scores = [self.scores[name][metric] for name in (model, *others)]
                differences = [gain[metric] for gain in gains]
                rank = functools.partial(_rank, higher_is_better)
                ranks[metric] = jax.tree.map(rank, *scores, *differences, is_leaf=_is_estimate)
            return Intervals(ranks)

        return Scores({model: of_model(model) for model in models})

    def _named_intervals(self, most: int | None = None) -> list[NamedInterval]:
        return self.scores._named_intervals() + self.differences._named_intervals(most)

    def _hidden(self) -> dict[str, int]:
        return super()._hidden() | {"Pairs": len(self.differences) - ENTRIES_SHOWN}

    def _named_scores(self, style: Style) -> list[NamedInterval]:
        """With their directions, and the marks that the style asks for."""
        directions = dict(self._directions)
        intervals = [
            named._replace(higher_is_better=directions.get(metric))
            for model, scores in self.scores.items()
            for metric, tree in scores.items()
            for named in _named_by_metric({metric: tree}, model)
        ]
        if not style.bold:
            return self._titled(intervals)
        self._check_tests(f"bold={style.bold!r}")

        @functools.cache
        def gains(model: Hashable, other: Hashable) -> dict[Hashable, Difference]:
            pair = self.differences._to_read((model, other))
            return {named.metric: named.interval for named in _named_by_metric(pair)}

        return self._titled(marked(intervals, gains, only_best=style.bold == "best"))

    def _tables(self, style: Style) -> list[Table]:
        if style.bold or style.sort:
            self._check_directions(f"bold={style.bold!r}" if style.bold else "sort=True")
        return self._score_tables(style) + self._pair_tables(style)

    def _pair_tables(self, style: Style) -> list[Table]:
        if not style.differences:
            return []
        intervals = self._titled(self.differences._named_intervals(style.most))
        return as_tables(intervals, Style(style.most, style.digits, scale=style.scale))

    def _titled(self, intervals: list[NamedInterval]) -> list[NamedInterval]:
        """With the metrics' names as tables and plots are to show them."""
        return intervals

    def _score_tables(self, style: Style) -> list[Table]:
        return as_tables(self._named_scores(style), style)

    def _printed_leaderboard(self) -> Table:
        """The scores alone, with the best first. It takes no test, and so no time for the pairs."""
        style = Style(ENTRIES_SHOWN, rows="models", sort=bool(self._directions))
        entries = entries_of(self._named_scores(style), style.most)
        columns = by_metric(entries)
        if len(columns) > MOST_METRICS_ACROSS:
            return as_table(entries, Style(ENTRIES_SHOWN))
        return leaderboard(columns, style)

    def to_dict(self) -> dict[str, Any]:
        """The dicts of `scores` and `differences` under those names, and `correction`."""
        return {
            "scores": self.scores.to_dict(),
            "differences": self.differences.to_dict(),
            "correction": self.correction,
        }


def no_direction(asked: str, metrics: Iterable[str]) -> ValueError:
    return ValueError(
        f"{asked} needs a metric that knows which way is better, and that is not known of "
        f"{', '.join(map(repr, metrics))}. Say so with higher_is_better=, as in "
        "functools.partial(jaxmetrics.mean, higher_is_better=False), or in define_metric or derive."
    )


def _rank(higher_is_better: bool, score: Interval, *rivals: Any) -> Rank:
    """`rivals` are the other models' scores, and then this one's difference from each."""
    others, gains = rivals[: len(rivals) // 2], rivals[len(rivals) // 2 :]
    tested = [(ordered_by(x), y.estimate, y.p_adjusted) for x, y in zip(others, gains, strict=True)]
    places = on_host(_places, (higher_is_better, score.confidence_level), ordered_by(score), tested)
    estimate, low, high = to_device(places, placement_of(score))
    return Rank(estimate, low, high, score.confidence_level, score.entry_names, score._axis_names)


def _places(
    static: tuple[bool, float], score: AnyArray, tested: list[tuple[AnyArray, AnyArray, AnyArray]]
) -> tuple[Any, Any, Any]:
    """The scores give the order, and the tests say how sure it is."""
    (higher_is_better, level), xp = static, namespace(score)
    first = xp.where(xp.isnan(score), np.nan, xp.ones_like(score))
    place, low, high = first, first, first + len(tested)
    for other, gain, p in tested:
        lead = xp.where(agree(score, other), 0, score - other)
        ahead, behind = (lead > 0, lead < 0) if higher_is_better else (lead < 0, lead > 0)
        is_sure = (p < 1 - level) & ((gain > 0) == (lead > 0))
        place = place + behind.astype(score.dtype)
        low = low + (behind & is_sure).astype(score.dtype)
        high = high - (ahead & is_sure).astype(score.dtype)
    return place, low, high


def _is_estimate(node: object) -> bool:
    return isinstance(node, Estimate)


def _named_by_metric(
    by_metric: Mapping[str, Any], *models: str, separator: str = "."
) -> list[NamedInterval]:
    intervals = []
    for metric, tree in by_metric.items():
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_estimate):
            if not _is_estimate(leaf):
                raise NoValuesError(f"{metric!r} holds {leaf!r}, where an Interval should be.")
            inner = jax.tree_util.keystr(path, simple=True, separator=separator)
            name = f"{metric}{separator}{inner}" if path else metric
            intervals.append(NamedInterval(leaf, name, models))
    return intervals


def _metric_dicts(by_metric: Mapping[str, Any]) -> dict[Any, Any]:
    return {named.metric: named.interval.to_dict() for named in _named_by_metric(by_metric)}
