"""The slow steps of an evaluation section, each against what one would otherwise run.

Both sides start from the same NumPy arrays, and all intervals are 95% percentile ones unless the
row says otherwise. The two sides' values are checked against each other.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import stats
from sklearn import metrics

import jaxmetrics as jm
from benchmarks import timing

SPECIFICITIES = np.linspace(0, 1, 101)


def race(
    work: str, ours: Callable[[], Any], peer: str, theirs: timing.Timing, repeats: int
) -> list[str]:
    mine = timing.measure(lambda: jax.block_until_ready(ours()), repeats)
    seconds = theirs.cold if theirs.warm is None else theirs.warm
    times = map(timing.duration, (mine.cold, mine.warm))
    return [work, *times, peer, timing.duration(seconds), f"{seconds / mine.warm:.3g}x"]


def classifier(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    truth = rng.random(rows) < 0.3
    return truth, rng.normal(size=rows) + truth


def band_by_loop(truth: np.ndarray, scores: np.ndarray, resamples: int) -> np.ndarray:
    rng, curves = np.random.default_rng(0), []
    for _ in range(resamples):
        drawn = rng.integers(len(truth), size=len(truth))
        fpr, tpr, _ = metrics.roc_curve(truth[drawn], scores[drawn])
        curves.append(tpr[np.searchsorted(fpr, 1 - SPECIFICITIES + 1e-12) - 1])
    return np.quantile(curves, [0.025, 0.975], axis=0)


def roc_band(rows: int, resamples: int, repeats: int) -> list[list[str]]:
    data, found = classifier(rows), functools.partial(jm.bootstrap, 0, n_resamples=resamples)
    curve = functools.partial(jm.recall_at_specificity, specificity=SPECIFICITIES)
    band = functools.partial(found, curve, *data, method="percentile")
    loop = timing.measure(lambda: band_by_loop(*data, resamples), 0)
    area = timing.measure(
        lambda: np.asarray(found(jm.auroc, *data, method="percentile").low), repeats
    )
    work = f"ROC band at 101 points, {rows:,} rows"
    results = [
        race(work, band, "scikit-learn loop", loop, repeats),
        race("the same again", band, "our AUROC bootstrap", area, repeats),
        race(
            "by the default method", lambda: found(curve, *data), "scikit-learn loop", loop, repeats
        ),
    ]
    agree(band(), loop.value, resamples)
    return results


def agree(ours: jm.Interval, theirs: Any, resamples: int) -> None:
    """Up to the chance of the draws."""
    gap = np.abs(np.array([ours.low, ours.high]) - np.array(theirs))
    assert gap.mean() < 15 * np.mean(ours.std_error) / np.sqrt(resamples), gap


def kendall(rows: int, resamples: int, repeats: int) -> list[str]:
    x, noise = np.random.default_rng(0).normal(size=(2, rows))
    data, options = (x, x + noise), {"n_resamples": resamples, "method": "percentile"}
    ours = functools.partial(jm.bootstrap, 0, jm.kendall, *data, **options)

    def tau(x: np.ndarray, y: np.ndarray) -> float:
        return stats.kendalltau(x, y).statistic

    theirs = timing.measure(lambda: stats.bootstrap(data, tau, paired=True, rng=0, **options), 0)
    row = race(f"Kendall's tau, {rows:,} rows", ours, "scipy.stats.bootstrap", theirs, repeats)
    agree(ours(), theirs.value.confidence_interval, resamples)
    return row


def main() -> None:
    quick = timing.options(__doc__).parse_args().quick
    rows, resamples, repeats = (600, 50, 1) if quick else (10_000, 2_000, 5)
    print(timing.environment(timing.device()[1], ["scikit-learn", "scipy"]))
    print(f"{resamples:,} replicates. A speed-up below 1 is a cost.\n")
    results = [
        *roc_band(rows, resamples, repeats),
        kendall(rows // 2, resamples, repeats),
    ]
    print(
        timing.markdown_table(["work", "cold", "warm", "against", "its time", "speed-up"], results)
    )


if __name__ == "__main__":
    main()
