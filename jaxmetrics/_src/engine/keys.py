"""The key that a checkpoint knows a metric by."""

import json
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxmetrics._src.core.fingerprints import by_value


class MetricKey(NamedTuple):
    text: str  # The same in every process and every release. It leaves out the caller's code.
    functions: tuple[Hashable, ...] = ()  # That code, which tells metrics of one text apart.

    def within(self, text: str, *functions: Hashable) -> "MetricKey":
        """The key of a metric that wraps this one."""
        return MetricKey(text, (*self.functions, *functions))


def options_text(
    options: Mapping[str, object], defaults: Mapping[str, object] | None = None
) -> str:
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
