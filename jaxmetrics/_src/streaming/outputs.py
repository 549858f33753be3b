"""What the Flax and CLU adapters share: both are fed all of a model's outputs by keyword."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmetrics._src.streaming.accumulator import Accumulator

_USUAL_NAMES = {1: ("values",), 2: ("labels", "logits")}


class Outputs(NamedTuple):
    """The arguments of one update."""

    data: tuple[Any, ...]
    sample_weight: Any
    mask: Any

    @classmethod
    def pick(cls, argnames: Sequence[str], outputs: Mapping[str, Any]) -> "Outputs":
        if missing := [name for name in argnames if name not in outputs]:
            raise ValueError(
                f"This metric reads the keywords {list(argnames)}, but {missing} were not passed. "
                f"Pass them, or set argnames= to some of {list(outputs)}."
            )
        data = tuple(outputs[name] for name in argnames)
        return cls(data, outputs.get("sample_weight"), outputs.get("mask"))

    def added_to(self, accumulator: Accumulator) -> Accumulator:
        return accumulator.update(*self.data, sample_weight=self.sample_weight, mask=self.mask)


def checked_argnames(argnames: str | Sequence[str] | None, count: int) -> tuple[str, ...]:
    if argnames is None:
        return _USUAL_NAMES[count]
    names = (argnames,) if isinstance(argnames, str) else tuple(argnames)
    if len(names) != count:
        raise ValueError(
            f"argnames is {argnames!r}. Name one keyword for each of the {count} data arguments."
        )
    return names


def as_requested(results: Mapping[str, Any], single: bool) -> Any:
    """As in `bootstrap`, one function gives one result, and a list or dict gives a mapping."""
    return next(iter(results.values())) if single else results
