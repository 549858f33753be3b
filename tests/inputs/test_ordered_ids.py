"""Ids that have an order of their own, as age bands do, keep it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxmetrics as jm

pytestmark = pytest.mark.plumbing

BANDS = ["young", "unused", "middle", "old"]
CODES = np.array([3, 0, 2, 0, 2, 3], np.int32)
NAMES = [BANDS[code] for code in CODES]
ARROW = pa.DictionaryArray.from_arrays(CODES, BANDS, ordered=True)
ORDERED = {
    "pandas": pd.Series(pd.Categorical(NAMES, BANDS, ordered=True)),
    "polars": pl.Series(NAMES, dtype=pl.Enum(BANDS)),
    "arrow": ARROW,
    "arrow chunks": pa.chunked_array([ARROW[:2], ARROW[2:]]),
    "arrow in pandas": pd.Series(pd.arrays.ArrowExtensionArray(ARROW)),
}
EXPECTED = [("young", 0), ("middle", 2), ("old", 3)]


def estimates(comparison):
    return [(name, own["mean"].estimate) for name, own in comparison.scores.items()]


@pytest.mark.parametrize("kind", ORDERED)
def test_subgroups_and_a_benchmark_s_models_come_in_that_order(kind):
    found = jm.subgroups(0, jm.mean, CODES, by=ORDERED[kind], n_resamples=9)
    assert estimates(found) == EXPECTED
    table = {"x": CODES, "band": ORDERED[kind], "seed": [0, 0, 0, 1, 1, 1]}
    assert estimates(jm.benchmark(0, jm.mean, table, "x", model="band", run="seed")) == EXPECTED


def test_a_dictionary_that_is_not_ordered_is_sorted():
    by = pa.DictionaryArray.from_arrays(CODES, BANDS)
    assert estimates(jm.subgroups(0, jm.mean, CODES, by=by, n_resamples=9)) == sorted(EXPECTED)
