"""Time a contestant, and check that two of them agree."""

import math
import os
from collections.abc import Callable
from functools import partial
from importlib import metadata
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import contestants, release
from benchmarks.contestants import Answer, Work
from benchmarks.timing import Timing, in_fresh_process, measure


class Contestant(NamedTuple):
    label: str
    make: Callable[[int, int], Work]
    needs: tuple[str, ...] = ()
    released: bool = False  # It is run on the last release, and not on the working tree.
    cached: bool = False  # An earlier process has filled the compilation cache.

    @property
    def missing(self) -> list[str]:
        absent = [x for x in self.needs if not any(metadata.distributions(name=x))]
        return absent + ["the git history"] * (self.released and not release.is_available())

    @property
    def as_released(self) -> "Contestant":
        return self._replace(label=release.LABEL, released=True, cached=False)

    def run_apart(self, *sizes: int) -> Timing:
        work = partial(self.run, *sizes)
        if self.released:
            return in_fresh_process(release.with_release, work)
        if not self.cached:
            return in_fresh_process(work)
        with TemporaryDirectory() as folder:
            in_fresh_process(_with_cache, folder, work)
            return in_fresh_process(_with_cache, folder, work)

    def run(self, rows: int, replicates: int, repeats: int) -> Timing:
        # rapidstats overflows its threads' stacks on long runs.
        os.environ["RUST_MIN_STACK"] = str(2**30)
        return measure(self.make(rows, replicates), repeats)


def _with_cache(folder: str, work: Callable[[], Timing]) -> Timing:
    import jaxmetrics as jm

    jm.enable_compilation_cache(folder)
    return work()


def ours(metric: str, label: str = "jaxmetrics", **options: str) -> Contestant:
    return Contestant(label, partial(contestants.jaxmetrics_bootstrap, metric=metric, **options))


def rapidstats(metric: str, label: str = "rapidstats", **options: str) -> Contestant:
    make = partial(contestants.rapidstats_bootstrap, metric=metric, **options)
    return Contestant(label, make, ("rapidstats", "pyarrow"))


def scipy(metric: str, label: str) -> Contestant:
    make = partial(contestants.scipy_bootstrap, metric=metric)
    return Contestant(label, make, ("scipy", "scikit-learn"))


GATHER_AND_SORT = Contestant("JAX, vmap of gather and sort", contestants.gather_and_sort)
SCIPY_AUROC = scipy("auroc", "scipy.stats.bootstrap over scikit-learn")
RAPIDSTATS_POISSON = rapidstats("auroc", "rapidstats, Poisson approximation", sampling="poisson")


def check_estimates(label: str, reference: Answer, answer: Answer) -> None:
    for name, value in answer.estimates.items():
        expected = reference.estimates[name]
        if not math.isclose(value, expected, rel_tol=1e-5):
            raise SystemExit(f"{label} disagrees on {name}: {value} against {expected}.")


def check_intervals(label: str, reference: Answer, answer: Answer, *replicates: int) -> None:
    """The ends must be within four standard errors, given each side's number of replicates."""
    for name, ends in answer.intervals.items():
        low, high = reference.intervals[name]
        # Of B normal draws, the 2.5th percentile has a standard error of 0.68 widths / sqrt(B).
        error = 0.68 * (high - low) * math.sqrt(sum(1 / count for count in replicates))
        if not (abs(ends[0] - low) <= 4 * error and abs(ends[1] - high) <= 4 * error):
            raise SystemExit(f"{label} disagrees on {name}: {ends} against {(low, high)}.")
