"""What the parts of the coverage study share."""

from typing import Any, NamedTuple

import numpy as np

Ends = tuple[np.ndarray, np.ndarray]


class Effort(NamedTuple):
    data_sets: int
    replicates: int
    seed: int


def summary(ends: Ends, true: Any) -> tuple[float, float]:
    """The percentage of intervals that hold `true`, which NaN does not, and their mean width."""
    low, high = ends
    held = (low <= np.float32(true)) & (np.float32(true) <= high)
    return 100 * held.reshape(len(held), -1).all(axis=1).mean(), np.nanmean(high - low)
