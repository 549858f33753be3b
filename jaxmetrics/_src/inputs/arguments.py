"""The data of one call, which its metrics share: converted once, and looked up by name."""

import functools
import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from jaxmetrics._src.core.compiling import is_traced
from jaxmetrics._src.core.numerics import along_rows
from jaxmetrics._src.core.types import PerRow
from jaxmetrics._src.inputs.columns import Column, as_column, common_length
from jaxmetrics._src.inputs.readers import reduced
from jaxmetrics._src.inputs.scopes import Observed, Scope
from jaxmetrics._src.inputs.tables import entry


@dataclass(frozen=True, eq=False)
class Arguments:
    data: tuple[Any, ...]
    names: tuple[str, ...]  # What errors call the data.
    sample_weight: Column | None = None
    mask: Column | None = None
    own_weights: tuple[Column, ...] = ()  # Those of the metric at hand, besides the call's.
    own_masks: tuple[Column, ...] = ()
    # The labels found so far in each argument. None where classes must not be learnt from data.
    seen: dict[Hashable, set[Any]] | None = field(default_factory=dict)
    # Summaries must be those that version 1 of the checkpoint format names, even if larger.
    first_format: bool = False
    cache: dict[Hashable, Any] = field(default_factory=dict)

    def with_rows(self, sample_weight: PerRow | None, mask: PerRow | None) -> Self:
        if sample_weight is None and mask is None:
            return self
        weights, mask = self.optional("sample_weight", sample_weight), self.optional("mask", mask)
        return replace(self, sample_weight=weights, mask=mask)

    @property
    def given(self) -> list[str]:
        return ["sample_weight="] * bool(self.sample_weight) + ["mask="] * bool(self.mask)

    @functools.cached_property
    def columns(self) -> list[Column]:
        columns = [self._column(*pair) for pair in zip(self.names, self.data, strict=True)]
        for column in columns:
            if 0 in column.shape[1:]:
                raise ValueError(
                    f"{column.name} has shape {column.shape}. Only the axis of rows may be empty."
                )
        return columns

    def resolved(self, given: Any) -> Any:
        """The value of an option such as `groups`, which may be the name of an entry."""
        return entry(self.data, given) if isinstance(given, str) else given

    def optional(self, name: str, given: PerRow | None) -> Column | None:
        return None if given is None else as_column(name, self.resolved(given))

    def selected(self, names: Sequence[Any], sample_weight: Any, mask: Any) -> Self:
        """The arguments of a metric that reads these entries of a table."""

        def columns(*names: Any) -> tuple[Column, ...]:
            return tuple(self._column(repr(x), entry(self.data, x)) for x in names if x is not None)

        data = columns(*names)
        return replace(
            self,
            data=data,
            names=tuple(x.name for x in data),
            own_weights=self.own_weights + columns(sample_weight),
            own_masks=self.own_masks + columns(mask),
        )

    def scope(self, axes: int = 1, has_columns: bool = False, ignore_index: Any = None) -> Scope:
        if not isinstance(ignore_index, numbers.Integral | None) or isinstance(ignore_index, bool):
            raise ValueError(
                f"ignore_index must be one integer, and static under jit; got {ignore_index!r}."
            )
        common_length(self.columns)
        ignored = None if ignore_index is None else int(ignore_index)
        return Scope(self.columns[0], axes, has_columns, self.own_masks, self.own_weights, ignored)

    def counted(self, scope: Scope) -> np.ndarray | None:
        """Which observations no mask leaves out, or None if that is only known inside a trace."""
        masks = [scope.fitted(x) for x in scope.masks]
        masks += [scope.fitted(self.mask, longer=True)] if self.mask else []
        ignored = scope.truth.values if scope.ignore_index is not None else None
        if is_traced(([x.values for x in masks], ignored)):
            return None
        counted = np.ones(scope.shape[: scope.axes], bool)
        flags = [np.asarray(x.values) != 0 for x in masks]
        flags += [] if ignored is None else [np.asarray(ignored) != scope.ignore_index]
        for x in flags:
            counted &= along_rows(reduced(x, scope.axes), counted)
        return counted

    def _column(self, name: str, data: Any) -> Column:
        if name not in self.cache:
            self.cache[name] = as_column(name, data)
        return self.cache[name]


def observed(
    arguments: Arguments, axes: int, has_columns: bool, ignore_index: Any = None
) -> list[Observed]:
    scope = arguments.scope(axes, has_columns, ignore_index)
    return [
        Observed.by_observation(x, scope, arguments, keep_single=has_columns)
        for x in arguments.columns
    ]
