"""What the bootstrap and a comparison return. All are pytrees that keep the caller's order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import jax
from jaxtyping import Array, Bool, Float, Int

Name = TypeVar("Name")
Value = TypeVar("Value")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Interval:
    """A metric's value with its bootstrap confidence interval."""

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
@dataclass(frozen=True, eq=False)
class Difference(Interval):
    """One model's value less another's, on the same resamples."""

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


class _Ordered(Mapping[Name, Value], Generic[Name, Value]):
    """A mapping that keeps its order through `jit`, which sorts the keys of a dict."""

    def __init__(self, items: Mapping[Name, Value]) -> None:
        self._items = dict(items)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls,
            lambda self: (tuple(self.values()), tuple(self)),
            lambda names, values: cls(dict(zip(names, values, strict=True))),
        )

    def __getitem__(self, name: Name) -> Value:
        return self._items[name]

    def __iter__(self) -> Iterator[Name]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


class Intervals(_Ordered[str, Any]):
    """The `Interval` of each metric, by name."""


class Scores(_Ordered[str, Intervals]):
    """The `Intervals` of each model, by name."""


class Differences(_Ordered[tuple[str, str], Intervals]):
    """`differences[b, a]` holds b less a, for each metric. Either order of a pair is found."""

    def __getitem__(self, pair: tuple[str, str]) -> Intervals:
        if pair in self._items or not isinstance(pair, tuple) or pair[::-1] not in self._items:
            return self._items[pair]
        return Intervals({name: d._reversed() for name, d in self._items[pair[::-1]].items()})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Comparison:
    """Several models' scores, and their paired differences."""

    scores: Scores
    differences: Differences
    correction: str | None = field(metadata={"static": True})
