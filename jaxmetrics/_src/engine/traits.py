"""What a metric declares about its values, for those who put intervals and tables around them."""

import math
from dataclasses import dataclass

from jaxmetrics._src.core.types import Label


@dataclass(frozen=True)
class Traits:
    bounds: tuple[float, float] = (-math.inf, math.inf)
    higher_is_better: bool | None = None
    # The classes that each axis of the value runs over, unless their indices name them.
    entry_names: tuple[Label, ...] | None = None
    # The value's first axis is the data's columns, and each depends on no other's cells.
    by_column: bool = False


SHARE = Traits((0.0, 1.0), True)
CORRELATION = Traits((-1.0, 1.0), True)
LOSS = Traits((0.0, math.inf), False)
