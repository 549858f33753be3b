"""What the Flax and CLU adapters share: both are fed all of a model's outputs by keyword."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
from jax import lax

from jaxmetrics._src.core.types import Data
from jaxmetrics._src.engine.metric import ROW_OPTIONS
from jaxmetrics._src.inputs.call import entry
from jaxmetrics._src.streaming.accumulator import Accumulator
from jaxmetrics._src.streaming.reading import Update

_USUAL_NAMES = {1: ("values",), 2: ("labels", "logits")}


@dataclass(frozen=True)
class Keywords:
    """Which of a model's outputs hold the data."""

    argnames: tuple[str, ...]  # Empty if the outputs themselves are the table.
    entries: tuple[Hashable, ...]  # Those of the table that the metrics read, if they read one.
    grouped: bool = False  # The output `groups` is read too.

    @classmethod
    def of(cls, accumulator: Accumulator, argnames: str | Sequence[str] | None) -> Self:
        settings = accumulator._spec.settings
        examples = settings.examples
        entries = *examples.entries, *(key for key, _ in examples.ids)
        count = 1 if entries else len(examples.names)
        if argnames is None and entries:
            return cls((), entries, settings.grouped)
        given = (argnames,) if isinstance(argnames, str) else argnames
        names = given or _USUAL_NAMES.get(count, ())
        if len(names) != count:
            raise ValueError(
                f"argnames is {argnames!r}. Name one keyword for each of the {count} arguments."
            )
        return cls(tuple(names), entries, settings.grouped)

    def pick(self, outputs: Mapping[str, Data]) -> Update:
        if missing := [name for name in self.argnames if name not in outputs]:
            raise ValueError(
                f"This metric reads the keywords {list(self.argnames)}, but {missing} were not "
                f"passed. Pass them, or set argnames= to some of {list(outputs)}."
            )
        data = tuple(outputs[name] for name in self.argnames)
        # An output that a metric names as its own must not be applied a second time.
        named = () if self.argnames else self.entries
        sample_weight, mask = (None if x in named else outputs.get(x) for x in ROW_OPTIONS)
        if self.entries:
            data = ({name: entry(data or [outputs], name) for name in self.entries},)
        return Update(data, sample_weight, mask, outputs.get("groups") if self.grouped else None)


def updated(accumulator: Accumulator, update: Update) -> Accumulator:
    data, sample_weight, mask, groups = update
    return accumulator.update(*data, sample_weight=sample_weight, mask=mask, groups=groups)


class Updates(NamedTuple):
    """Several batches along a first axis, such as those of the devices."""

    stacked: Update

    @classmethod
    def of(cls, stacked: Update) -> "Updates | Update":
        """They are one batch, unless a table's scalars have to stay with their own rows."""
        tables = [x for x in stacked.data if isinstance(x, Mapping)]
        if any(x.ndim == 1 for x in jax.tree.leaves((tables, stacked.groups))):
            return cls(stacked)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), stacked)

    def added_to(self, accumulator: Accumulator) -> Accumulator:
        return lax.scan(lambda total, x: (updated(total, x), None), accumulator, self.stacked)[0]


def as_requested(results: Mapping[str, Any], single: bool) -> Any:
    """As in `bootstrap`, one function gives one result, and a list or dict gives a mapping."""
    return next(iter(results.values())) if single else results
