"""Ways to see what a bootstrap drew, and what it compiled."""

import contextlib

import jax
import numpy as np

import jaxmetrics as jm


def counts(*data, sample_weight):
    """A metric whose replicates are the rows' weights."""
    return sample_weight


def drawn_counts(key, rows, n_resamples, **options):
    draws = jm.resamples(key, rows, n_resamples=n_resamples, **options)
    return np.asarray(draws.map(lambda counts, key: counts))


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program compiled."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def replicate_of(intervals, r):
    """Of an interval, or of any tree of them."""
    each, structure = jax.tree.flatten(intervals, lambda x: isinstance(x, jm.Interval))
    return structure.unflatten([x.replicates[r] for x in each])
