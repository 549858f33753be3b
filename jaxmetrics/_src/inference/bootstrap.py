"""Bootstrap confidence intervals for any metrics of one data set."""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack, overload

from jax.sharding import Mesh

from jaxmetrics._src.core.types import Data, Key, PerRow
from jaxmetrics._src.engine.callers import named_metrics
from jaxmetrics._src.engine.metric import Function, Metrics
from jaxmetrics._src.inference.replicates import Schedule
from jaxmetrics._src.inference.resampling import resample
from jaxmetrics._src.inference.study import UNNAMED, RowArguments
from jaxmetrics._src.intervals.rule import Alternative, IntervalRule, Method
from jaxmetrics._src.results.types import Interval, Intervals
from jaxmetrics._src.sampling.keys import key_words


class _Options(TypedDict, total=False):
    n_resamples: int
    confidence_level: float
    method: Method
    sample_weight: PerRow | None
    mask: PerRow | None
    strata: PerRow | None
    groups: PerRow | None
    block_size: int | None
    simultaneous: bool
    alternative: Alternative
    batch: int | None
    mesh: Mesh | None
    progress: bool
    pairable: bool


@overload
def bootstrap(
    key: Key, metrics: Function, *data: Data, **options: Unpack[_Options]
) -> Interval: ...
@overload
def bootstrap(
    key: Key,
    metrics: Sequence[Function] | Mapping[str, Function],
    *data: Data,
    **options: Unpack[_Options],
) -> Intervals: ...
def bootstrap(
    key: Key,
    metrics: Metrics,
    *data: Data,
    n_resamples: int = 9999,
    confidence_level: float = 0.95,
    method: Method = "auto",
    sample_weight: PerRow | None = None,
    mask: PerRow | None = None,
    strata: PerRow | None = None,
    groups: PerRow | None = None,
    block_size: int | None = None,
    simultaneous: bool = False,
    alternative: Alternative = "two-sided",
    batch: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
    pairable: bool = True,
) -> Interval | Intervals:
    """Estimate metrics with confidence intervals, all from the same resamples.

    A replicate draws n of the n unmasked rows, uniformly with replacement. The key fixes which:
    they are those of `resamples`, whatever the metrics and the data. Replicates on which a metric
    is undefined are left out of its interval and counted in `n_undefined`.

    Args:
        key: A PRNG key or an integer seed.
        metrics: One function, a list of them, or a dict of name to function. Bind options with
            `functools.partial`. A JAX function of your own is given the counts if it has a
            parameter named `sample_weight`. Otherwise it is given the drawn rows, which rules out
            `mask`, `groups`, `sample_weight`, and the methods `"expanded"` and `"bca"`.
        *data: The arguments of every metric, such as `y_true, y_pred`.
        n_resamples: The number of replicates.
        confidence_level: The share of data sets in which the interval should hold the true value.
        method: `"expanded"` is BCa, widened where few units, few mistakes or a bias make that too
            narrow. `"bca"`, `"percentile"` and `"basic"` are the textbook's. `"auto"` is
            `"expanded"`, but percentile for a plain function of your own.
        sample_weight: Multiplies each row's count. A row is one observation whatever its weight.
        mask: False for rows that do not exist.
        strata: An id for each row. Every replicate keeps the size of each stratum.
        groups: An id for each row. Rows that share one are drawn together, within strata if both
            are given.
        block_size: For rows in time order: draw circular blocks of this many consecutive rows.
        simultaneous: Make all the entries of each metric, such as a curve's, hold at once.
        alternative: `"less"` gives only an upper limit, and `"greater"` only a lower one.
        batch: The most replicates that run at once on a device. It changes no resample.
        mesh: Devices to spread the replicates over. It changes no resample.
        progress: Show a bar, and let Ctrl-C stop the run. Not under `jit` or `vmap`.
        pairable: With False, the draws may depend on the data, which makes metrics of decisions
            many times faster. The intervals are as valid, but pair with no other call's.

    Returns:
        An `Interval` for one function. Otherwise a mapping of name to `Interval`, which prints as
        a table.

    >>> y_true = [0, 1, 1, 0, 1, 0, 1, 1]
    >>> y_pred = [0.2, 0.9, 0.4, 0.6, 0.7, 0.1, 0.8, 0.3]
    >>> auroc = jm.bootstrap(0, jm.auroc, y_true, y_pred, strata=y_true)
    >>> print(f"{auroc.estimate:.2f} up to {auroc.high:.2f}")
    0.87 up to 1.00
    """
    key = key_words(key)
    schedule = Schedule.checked(n_resamples, batch, mesh, progress)
    rows = RowArguments(sample_weight, mask, strata, groups, block_size, pairable)
    rule = IntervalRule.checked(method, confidence_level, None, alternative, simultaneous)
    found = resample(key, named_metrics(metrics), {UNNAMED: data}, rows, schedule, rule)
    (intervals,) = found.report().scores([0])
    return intervals if isinstance(metrics, Sequence | Mapping) else next(iter(intervals.values()))
