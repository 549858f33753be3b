"""From replicates to confidence intervals and p-values, for NumPy and JAX arrays alike."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np

from jaxmetrics._src.core.limits import check_choice, check_level
from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.engine.traits import Traits
from jaxmetrics._src.inference.distributions import normal_cdf, normal_quantile
from jaxmetrics._src.inference.evidence import Shape, Size
from jaxmetrics._src.inference.expanded import Expanded
from jaxmetrics._src.inference.replicated import Replicated
from jaxmetrics._src.inference.simultaneous import Families
from jaxmetrics._src.results.types import Interval

Method: TypeAlias = Literal["auto", "expanded", "bca", "percentile", "basic"]
Alternative: TypeAlias = Literal["two-sided", "less", "greater"]

# The ends that each alternative puts a limit on.
SIDES = {"two-sided": (-1, 1), "less": (1,), "greater": (-1,)}
# With a smaller share of the replicates on one side of the estimate, BCa asks for quantiles far
# beyond the most extreme of them, and its interval would shrink to that one.
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class IntervalRule:
    method: str
    level: float
    correction: str | None = None
    alternative: str = "two-sided"
    simultaneous: bool = False
    traits: Traits = field(default_factory=Traits)
    unit: str = "rows"

    @classmethod
    def checked(
        cls,
        method: Any,
        confidence_level: Any,
        correction: Any = None,
        alternative: Any = "two-sided",
        simultaneous: Any = False,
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
        return self.method in ("expanded", "bca")


@dataclass(frozen=True)
class Inference:
    """Of one metric, for a table of models or of pairs by outputs. Every array has that shape."""

    rule: IntervalRule
    drawn: Replicated
    size: Size
    shape: Shape
    scores: tuple[Any, Any] | None = None  # For pairs, what the differences were taken from.

    @cached_property
    def interval(self) -> Interval:
        """NaN replicates are left out."""
        rule, drawn, xp = self.rule, self.drawn, namespace(self.drawn.ordered)
        sides, ones = SIDES[rule.alternative], xp.ones_like(drawn.estimate)
        tail = (
            self._families.tail(rule.level) if rule.simultaneous else (1 - rule.level) / len(sides)
        )
        side, tail = xp.stack([-ones, ones]), (tail * ones)[None]
        if rule.method == "expanded":
            # An interval holds its estimate, so none is narrower than at z = 0.
            ends = self._expanded.ends(xp.maximum(-normal_quantile(tail), 0), side)
            bounds = self._expanded.bounds
        else:
            ends, bounds = self._textbook(tail, side), (-np.inf, np.inf)
        low, high = (
            end if bounded in sides else xp.where(xp.isnan(end), np.nan, bound * ones)
            for end, bounded, bound in zip(ends, (-1, 1), bounds, strict=True)
        )
        return Interval(
            estimate=drawn.estimate,
            low=low,
            high=high,
            std_error=drawn.std_error,
            replicates=drawn.replicates,
            n_undefined=len(drawn.replicates) - drawn.defined.astype(np.int32),
            degenerate=drawn.degenerate,
            method=rule.method,
            confidence_level=rule.level,
            n_units=self.size.n_units.astype(np.int32),
            unit=rule.unit,
            alternative=rule.alternative,
            simultaneous=rule.simultaneous,
        )

    @property
    def p_value(self) -> Any:
        """Against zero."""
        return self._inverted() if self.rule.method == "expanded" else self._counted()

    def _inverted(self) -> Any:
        """One less the level at which the interval just reaches zero."""
        rule, drawn, xp = self.rule, self.drawn, namespace(self.drawn.ordered)
        sides, p = SIDES[rule.alternative], normal_cdf(-self._expanded.reach_of_zero())
        if len(sides) == 2:
            p = 2 * p
        else:
            p = xp.where(sides[0] * drawn.estimate < 0, p, 1 - p)
            p = xp.where(drawn.degenerate & (drawn.estimate == 0) & ~xp.isnan(p), 1, p)
        if rule.simultaneous:
            p = self._families.p_values(p)
        # The search is good to several digits, which must not decide against the interval itself.
        alpha, found = 1 - rule.level, (self.interval.low > 0) | (self.interval.high < 0)
        return xp.where(found, xp.minimum(p, alpha * (1 - 1e-6)), xp.maximum(p, alpha * (1 + 1e-6)))

    def _counted(self) -> Any:
        drawn, xp = self.drawn, namespace(self.drawn.ordered)
        sides, dtype = SIDES[self.rule.alternative], drawn.estimate.dtype
        against = [(side * drawn.replicates >= 0).sum(axis=0, dtype=dtype) for side in sides]
        p = xp.minimum(1, len(sides) * (1 + xp.stack(against).min(axis=0)) / (drawn.defined + 1))
        return xp.where(xp.isnan(drawn.estimate) | (drawn.defined == 0), np.nan, p)

    def _textbook(self, tail: Any, side: Any) -> Any:
        drawn, xp, estimate = self.drawn, namespace(tail), self.drawn.estimate[None]
        if self.rule.method == "bca":
            ends = drawn.quantiles(self._bca_shares(-side * normal_quantile(tail)))
        else:
            ends = drawn.quantiles(xp.where(side < 0, tail, 1 - tail))
        if self.rule.method == "basic":
            ends = estimate + (estimate - ends[::-1])
        ends = xp.where(drawn.degenerate[None], drawn.point[None], ends)
        return xp.where(xp.isnan(estimate), np.nan, ends)

    def _bca_shares(self, z: Any) -> Any:
        """The quantiles of Efron's (1987) bias-corrected and accelerated interval."""
        xp, below, defined = namespace(z), self.drawn.count_below()[None], self.drawn.defined[None]
        share = (below + 1) / (defined + 2)
        usable = (xp.minimum(share, 1 - share) >= _LEAST_SHARE) & (defined > 0)
        # If all replicates lie on one side, the share is put at half a replicate to stay finite.
        bias = normal_quantile(xp.where(usable, xp.clip(below, 0.5, defined - 0.5) / defined, 0.5))
        # Past its pole the formula would turn back, and swap the two ends.
        stretch = xp.maximum(1 - self.shape.acceleration[None] * (bias + z), 1e-6)
        return xp.where(usable, normal_cdf(bias + (bias + z) / stretch), np.nan)

    @cached_property
    def _expanded(self) -> Expanded:
        return Expanded(self.drawn, self.size, self.shape, self.rule.traits, self.scores)

    @cached_property
    def _families(self) -> Families:
        """A model's entries are a family, and so are all the differences together."""
        count = len(self.drawn.estimate) if self.scores is None else 1
        return Families.of(self.drawn, self.size.n_units, SIDES[self.rule.alternative], count)
