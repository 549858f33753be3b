"""Time a contestant, and check that two of them agree."""

import math
import os
from collections.abc import Callable
from functools import partial
from importlib import metadata
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.speed import contestants
from benchmarks.speed.contestants import Answer, Work
from benchmarks.timing import Timing, in_fresh_process, measure, peak_gib


class Contestant(NamedTuple):
    label: str
    make: Callable[[int, int], Work]
    needs: tuple[str, ...] = ()  # The packages of a peer. Without any, it is ours.

    @property
    def missing(self) -> list[str]:
        return [x for x in self.needs if not any(metadata.distributions(name=x))]

    def run_apart(self, rows: int, replicates: int, repeats: int) -> Timing:
        """A peer keeps nothing on disk, so its second run is as its first."""
        work = partial(self.run, rows, replicates, repeats)
        if self.needs:
            first = in_fresh_process(work)
            return first._replace(second=first.cold)
        with TemporaryDirectory() as folder:
            first = in_fresh_process(_with_cache, folder, work)
            second = in_fresh_process(_with_cache, folder, partial(self.run, rows, replicates, 0))
        return first._replace(second=second.cold)

    def run(self, rows: int, replicates: int, repeats: int) -> Timing:
        # rapidstats overflows its threads' stacks on long runs.
        os.environ["RUST_MIN_STACK"] = str(2**30)
        return measure(self.make(rows, replicates), repeats)._replace(peak=peak_gib())


def _with_cache(folder: str, work: Callable[[], Timing]) -> Timing:
    os.environ["JAXMETRICS_CACHE"] = folder
    return work()


def ours(metric: str, label: str = "jaxmetrics", **options: object) -> Contestant:
    return Contestant(label, partial(contestants.jaxmetrics_bootstrap, metric=metric, **options))


def rapidstats(metric: str, label: str = "rapidstats", **options: str) -> Contestant:
    make = partial(contestants.rapidstats_bootstrap, metric=metric, **options)
    return Contestant(label, make, ("rapidstats", "pyarrow"))


def scipy(metric: str, label: str) -> Contestant:
    make = partial(contestants.scipy_bootstrap, metric=metric)
    return Contestant(label, make, ("scipy", "scikit-learn"))


GATHER_AND_SORT = Contestant("JAX, vmap of gather and sort", contestants.gather_and_sort, ("jax",))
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
