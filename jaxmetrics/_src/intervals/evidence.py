"""What an interval needs to know of the data besides the replicates: a few numbers an entry."""

from typing import NamedTuple

from jaxtyping import Float, PyTree

from jaxmetrics._src.core.numerics import namespace
from jaxmetrics._src.core.types import AnyArray


class Sizes(NamedTuple):
    """How much data each entry rests on."""

    n_units: AnyArray  # The independent rows, groups or blocks that have any weight.
    # With h each unit's weight, Kish's count is sum(h)**2 / sum(h**2). The count of those that
    # carry the variance is sum(h**2)**3 / sum(h**3)**2, which heavy units lower further. Where a
    # metric ignores all but its trials, these two and the next count only those.
    effective: AnyArray
    carrying: AnyArray
    observations: AnyArray  # The rows, or the positions in them, that have any weight.
    trials: AnyArray  # How many the metric has among those, over `part`. NaN if it declares none.
    part: AnyArray  # How much of the metric's range those trials decide: half, of two recalls.
    # The share of the variance that resamples can show. They show none of a unit that is alone in
    # its stratum, and little of a class that has one or two rows.
    varying: AnyArray
    independent: AnyArray  # 1 if each observation is a unit, and all weigh the same. Otherwise 0.
    estimated: AnyArray  # 1 if `n_units` is an estimate, and 0 if it is a count.


class InfluenceMoments(NamedTuple):
    """How each entry's variance is spread over the units, from their influences u.

    Each field is 0 where it is not known.
    """

    acceleration: AnyArray  # sum(u**3) / (6 sum(u**2)**1.5), as BCa has it.
    # sum(u**4) / sum(u**2)**2. If m units carry equal shares of the variance, it is 1 / m.
    concentration: AnyArray
    widening: AnyArray  # By how much the replicates' variance falls short of the true one.
    df: AnyArray  # Satterthwaite's degrees of freedom over the strata.

    def of_sum(self, deviations: AnyArray) -> "InfluenceMoments":
        """For the sum of the entries along the first axis, if no two share a unit.

        `deviations` are the entries' standard errors, each times its coefficient in the sum.
        """
        xp = namespace(deviations)
        deviations = xp.nan_to_num(deviations / xp.abs(deviations).max(axis=0, keepdims=True))
        shares = deviations**2 / (deviations**2).sum(axis=0, keepdims=True)
        unbiased = shares * self.widening
        data_warning = xp.where(self.df > 0, unbiased**2 / self.df, 0)
        found = (
            (self.acceleration * xp.sign(deviations) * shares**1.5).sum(axis=0),
            (self.concentration * shares**2).sum(axis=0),
            unbiased.sum(axis=0),
            unbiased.sum(axis=0) ** 2 / data_warning.sum(axis=0),
        )
        return InfluenceMoments(*(xp.where(xp.isfinite(x), x, 0) for x in found))


class Evidence(NamedTuple):
    """Of one metric, as a compiled program leaves it. The fields lie along each last axis."""

    values: PyTree  # The estimates, in the metric's own container, with a first axis of models.
    sizes: Float[AnyArray, "models outputs 9"]
    # These take the rows, and a metric that has a derivative.
    moments: Float[AnyArray, "models outputs 4"] | None = None
    pair_moments: Float[AnyArray, "pairs _outputs 4"] | None = None
