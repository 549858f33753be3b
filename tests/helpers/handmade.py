"""Results with chosen numbers, for the tests of tables and plots."""

import numpy as np

from jaxmetrics._src.results.types import (
    Comparison,
    Difference,
    Differences,
    Interval,
    Intervals,
    Scores,
)

AWKWARD_NAMES = [
    "a_b|c & 5%",
    "<b>",
    "$x$",
    "_hidden",
    "007",
    "1e5",
    "[1]",
    "*a* `b` ~~c~~ __d__",
    r"\hline {x} #^\|",
    "[a](b) &amp; <1@a.bc>",
    "a--b",
    "nan",
]


def interval(estimate, low, high, *, undefined=0, degenerate=False, method="bca", p=None):
    estimate, low, high = (np.asarray(x, float) for x in np.broadcast_arrays(estimate, low, high))
    with np.errstate(all="ignore"):
        replicates = np.linspace(low, high, 1000)
        fields = [estimate, low, high, (high - low) / 4, replicates]
    replicates[:undefined] = np.nan
    fields += [np.full(estimate.shape, x) for x in (undefined, degenerate)]
    if p is None:
        return Interval(*fields, method, 0.95)
    return Difference(*fields, method, 0.95, *(np.full(estimate.shape, x) for x in p))


def named(names):
    return Intervals({name: interval(0.5, 0.45, 0.55) for name in names})


def comparison():
    scores = {
        "old": {"mcc": interval(0.61, 0.48, 0.74), "auroc": interval(0.85, 0.81, 0.89)},
        "new": {
            "mcc": interval(0.82, 0.75, 0.88),
            "auroc": interval(0.95, 0.93, 0.97, undefined=12),
        },
    }
    gains = {
        "mcc": interval(0.21, -0.01, 0.42, p=(0.06, 0.12)),
        "auroc": interval(0.1, 0.06, 0.14, p=(0.0002, 0.0004)),
    }
    return Comparison(
        Scores({model: Intervals(own) for model, own in scores.items()}),
        Differences({("new", "old"): Intervals(gains)}),
        "holm",
    )
