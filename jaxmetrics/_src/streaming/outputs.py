"""What the Flax and CLU adapters share: both are fed all of a model's outputs by keyword."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxmetrics._src.engine.metric import ROW_OPTIONS
from jaxmetrics._src.inputs.tables import entry
from jaxmetrics._src.streaming.accumulator import Accumulator
from jaxmetrics._src.streaming.batches import spread_scalars

_USUAL_NAMES = {1: ("values",), 2: ("labels", "logits")}


@dataclass(frozen=True)
class Keywords:
    """Which of a model's outputs hold the data."""

    argnames: tuple[str, ...]  # Empty if the outputs themselves are the table.
    entries: tuple[Hashable, ...]
    scalars: tuple[Hashable, ...] = ()  # The entries that may be one number.

    @classmethod
    def of(cls, accumulator: Accumulator, argnames: str | Sequence[str] | None) -> "Keywords":
        spec = accumulator._spec
        entries, scalars = spec.entries, spec.scalars
        count = 1 if entries else len(spec.arguments)
        if argnames is None and entries:
            return cls((), entries, scalars)
        names = (
            (argnames,) if isinstance(argnames, str) else argnames or _USUAL_NAMES.get(count, ())
        )
        if len(names) != count:
            raise ValueError(
                f"argnames is {argnames!r}. Name one keyword for each of the {count} arguments."
            )
        return cls(tuple(names), entries, scalars)

    def pick(self, outputs: Mapping[str, Any]) -> "Outputs":
        if missing := [name for name in self.argnames if name not in outputs]:
            raise ValueError(
                f"This metric reads the keywords {list(self.argnames)}, but {missing} were not "
                f"passed. Pass them, or set argnames= to some of {list(outputs)}."
            )
        data = tuple(outputs[name] for name in self.argnames)
        # An output that a metric names as its own must not be applied a second time.
        own = () if self.argnames else self.entries
        sample_weight, mask = (None if x in own else outputs.get(x) for x in ROW_OPTIONS)
        if self.entries:
            table = {name: entry(data or [outputs], name) for name in self.entries}
            data = (spread_scalars(table, self.scalars, sample_weight, mask),)
        return Outputs(data, sample_weight, mask)


class Outputs(NamedTuple):
    """The arguments of one update."""

    data: tuple[Any, ...]
    sample_weight: Any
    mask: Any

    def added_to(self, accumulator: Accumulator) -> Accumulator:
        return accumulator.update(*self.data, sample_weight=self.sample_weight, mask=self.mask)


def as_requested(results: Mapping[str, Any], single: bool) -> Any:
    """As in `bootstrap`, one function gives one result, and a list or dict gives a mapping."""
    return next(iter(results.values())) if single else results
