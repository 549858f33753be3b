"""Result types and their tables. Stored pickles look these names up here."""

from jaxmetrics._src.results.types import (
    Comparison,
    Difference,
    Differences,
    Interval,
    Intervals,
    Scores,
)

__all__ = ["Comparison", "Difference", "Differences", "Interval", "Intervals", "Scores"]
