"""What an accumulator was created for, as plain values that compare, hash and pickle."""

import hashlib
import inspect
import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics._src.engine.metric import Builtin, Function, Metric
from jaxmetrics._src.inputs.columns import Column, is_floating, is_text


class Tracked(NamedTuple):
    """One of our metrics, with the options that differ from its defaults."""

    function: Function
    options: str  # As JSON, which copies lists and arrays, and in which NaN equals NaN.

    @classmethod
    def of(cls, requested: Metric) -> "Tracked":
        parameters = inspect.signature(requested.function).parameters
        changed = {
            name: value
            for name, value in requested.options.items()
            if _as_json(value) != _as_json(parameters[name].default)
        }
        return cls(requested.function, _as_json(changed))

    @property
    def requested(self) -> Metric:
        return Builtin(self.function, (), json.loads(self.options))

    def __str__(self) -> str:
        options = ", ".join(f"{name}={x!r}" for name, x in json.loads(self.options).items())
        return f"{self.function.__name__}({options})"


class Argument(NamedTuple):
    """As much of a data argument as decides how the metrics read it."""

    name: str
    row_shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, column: Column) -> "Argument":
        x = column.values
        dtype = "str" if is_text(x) else "float32" if is_floating(x) else "int32"
        return cls(column.name, x.shape[1:], dtype)

    @property
    def stand_in(self) -> Column:
        return Column(self.name, np.zeros((1, *self.row_shape), self.dtype))


@dataclass(frozen=True)
class Spec:
    metrics: tuple[tuple[str, Tracked], ...]  # By the caller's names, in the caller's order.
    arguments: tuple[Argument, ...]
    capacity: int | None
    n_resamples: int | None
    axes: tuple[Hashable, ...]
    precision: str

    @property
    def distinct(self) -> list[Tracked]:
        """The metrics in their stored order, which ignores the caller's names and order."""
        return sorted({tracked for _, tracked in self.metrics}, key=str)

    @property
    def meaning(self) -> dict[str, Any]:
        """Everything that decides what the stored numbers mean. Its hash is stored with them."""
        return {
            "metrics": [str(tracked) for tracked in self.distinct],
            "row shapes": [argument.row_shape for argument in self.arguments],
            "capacity": self.capacity,
            "n_resamples": self.n_resamples,
            "precision": self.precision,
        }

    @property
    def signature(self) -> np.ndarray:
        digest = hashlib.sha256(json.dumps(self.meaning, sort_keys=True).encode()).digest()
        return np.frombuffer(digest[:8], ">u4").astype(np.uint32)

    def check_alike(self, other: "Spec") -> None:
        ours, theirs = (
            spec.meaning | {"names": {name: str(tracked) for name, tracked in spec.metrics}}
            for spec in (self, other)
        )
        for what in ours:
            if ours[what] != theirs[what]:
                raise ValueError(
                    f"Cannot merge accumulators that differ in {what}: {ours[what]} against "
                    f"{theirs[what]}. Create both with the same arguments, apart from key."
                )


def concrete(requested: Metric, columns: Sequence[Column]) -> Tracked:
    """Check a metric and its options against the data, and fix them for good."""
    for name, value in requested.options.items():
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            raise ValueError(
                f"{name} of {requested.name} is traced, but an accumulator keeps its options for "
                "life. Pass a Python number, and track one partial for each value."
            )
    requested.recipe(columns).check_usable(repr(requested.name), ["an Accumulator"])
    return Tracked.of(requested)


def _as_json(value: Any) -> str:
    def parse_float(text: str) -> float | int:
        return int(float(text)) if float(text).is_integer() else float(text)

    # Read back once, so that 1 and 1.0 are one option.
    text = json.dumps(value, default=lambda array: np.asarray(array).tolist())
    return json.dumps(json.loads(text, parse_float=parse_float), sort_keys=True)
