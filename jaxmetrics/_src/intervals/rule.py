"""What kind of interval the caller asked for."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeAlias, get_args

import numpy as np

from jaxmetrics._src.core.limits import check_choice, check_level
from jaxmetrics._src.distributions.textbook import SIDES
from jaxmetrics._src.engine.recipes import Traits

Method: TypeAlias = Literal["auto", "expanded", "bca", "percentile", "basic"]
Alternative: TypeAlias = Literal["two-sided", "less", "greater"]


@dataclass(frozen=True)
class IntervalRule:
    method: str
    level: float
    correction: str | None = None
    alternative: str = "two-sided"
    simultaneous: bool = False
    traits: Traits = field(default_factory=Traits)
    unit: str = "rows"
    shows_units: bool = False  # Tables state the number of rows, however many there are.
    estimates_units: bool = False  # Their number may be an estimate, as an accumulator's is.
    skew_from_replicates: bool = False  # And not from the units' influence, which is not at hand.

    @classmethod
    def checked(
        cls,
        method: str,
        confidence_level: float,
        correction: str | None = None,
        alternative: str = "two-sided",
        simultaneous: bool = False,
    ) -> Self:
        check_choice("method", method, get_args(Method))
        check_choice("correction", correction, ("holm", None))
        check_choice("alternative", alternative, get_args(Alternative))
        if not isinstance(simultaneous, bool | np.bool_):
            raise ValueError(f"simultaneous must be True or False, got {simultaneous!r}.")
        level = check_level("confidence_level", confidence_level)
        return cls(method, level, correction, alternative, bool(simultaneous))

    def of_metric(self, traits: Traits, opaque: bool = False) -> Self:
        """Nothing is known of how an `opaque` function varies, so its default assumes least."""
        default = "percentile" if opaque else "expanded"
        return replace(
            self, method=default if self.method == "auto" else self.method, traits=traits
        )

    @property
    def needs_influence(self) -> bool:
        return self.method in ("expanded", "bca") and not self.skew_from_replicates

    @property
    def counts_only_trials(self) -> bool:
        return self.method == "expanded" and bool(
            self.traits.trials and self.traits.trials.only_rows
        )

    @property
    def sides(self) -> tuple[int, ...]:
        return SIDES[self.alternative]
