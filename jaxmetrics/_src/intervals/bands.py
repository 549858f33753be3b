"""How much wider intervals must be for a whole family of them to hold at once."""

import math
from typing import NamedTuple, Self

import numpy as np

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray
from jaxmetrics._src.distributions.distribution import Distribution, ascending
from jaxmetrics._src.distributions.quantiles import normal_cdf, normal_quantile
from jaxmetrics._src.results.entries import FEW_UNITS

_TAIL = 0.01  # About as far out as the ends of a band lie.
_TAIL_Z = float(normal_quantile(np.array(1 - _TAIL)))


class Band(NamedTuple):
    """The sup-t band: each replicate's greatest standardised deviation within a family.

    It is never wider than Bonferroni's, which is also used for a small sample, since so few units
    cannot show how the entries go together.
    """

    greatest: AnyArray  # `(families, n_resamples)`
    members: AnyArray  # `(families, 1)`: how many entries are defined.
    sides: tuple[int, ...]  # The ends that are bounded.

    @classmethod
    def of(cls, drawn: Distribution, n_units: AnyArray, sides: tuple[int, ...], count: int) -> Self:
        """The entries, in their order, are cut into `count` families."""
        xp = namespace(drawn.ordered)
        # Each side has a scale of its own, or a skewed entry's long tail would widen them all.
        shares = xp.stack([xp.full_like(drawn.estimate, x) for x in (_TAIL, 0.5, 1 - _TAIL)])
        low, median, high = drawn.quantiles(shares)[:, None]
        deviations = drawn.replicates - median
        deviations = _TAIL_Z * deviations / xp.where(deviations < 0, median - low, high - median)
        deviations = abs(deviations) if len(sides) == 2 else -sides[0] * deviations
        deviations = xp.where(xp.isfinite(deviations), deviations, -np.inf)
        greatest = deviations.reshape(len(deviations), count, -1).max(axis=2).T
        defined = ~xp.isnan(drawn.estimate)
        few = (defined & (n_units < FEW_UNITS)).reshape(count, -1).any(axis=1, keepdims=True)
        members = defined.reshape(count, -1).sum(axis=1, keepdims=True, dtype=greatest.dtype)
        return cls(xp.where(few, np.inf, greatest), members, sides)

    def joined(self, other: Self) -> Self:
        """The band of the entries of both."""
        greatest = namespace(self.greatest).maximum(self.greatest, other.greatest)
        return self._replace(greatest=greatest, members=self.members + other.members)

    def tail(self, level: float) -> AnyArray:
        """The chance that one end of one entry may miss."""
        xp, n_resamples = namespace(self.greatest), self.greatest.shape[1]
        alone, place = (1 - level) / len(self.sides), math.ceil(level * (n_resamples + 1)) - 1
        bonferroni = alone / xp.maximum(self.members, 1)
        if place >= n_resamples:
            return bonferroni
        return xp.clip(normal_cdf(-ascending(self.greatest)[:, place, None]), bonferroni, alone)

    def p_values(self, p: AnyArray) -> AnyArray:
        """For one family, from the p-values of its entries alone."""
        xp, greatest = namespace(p), ascending(self.greatest[0])
        z = -normal_quantile(xp.clip(xp.nan_to_num(p) / len(self.sides), 1e-30, 1 - 1e-6))
        beyond = (len(greatest) - xp.searchsorted(greatest, z)).astype(p.dtype)
        return xp.clip((1 + beyond) / (len(greatest) + 1), p, xp.minimum(1, self.members * p))
