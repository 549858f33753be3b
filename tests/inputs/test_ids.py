"""An id is the same in every container and dtype, and a missing one is never taken for another."""

import datetime as dt
import decimal
import hashlib
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmetrics as jm
from jaxmetrics._src.inputs.ids import HostIds

pytestmark = pytest.mark.plumbing

CODES = np.array([2, 0, 1, 0, 2, 2])
X = np.array([1.0, 2.0, 4.0, 8.0, 16.0, 64.0])
MEANS, MEAN = [5, 4, 27], jm.on(jm.mean, "x")
EPOCH = dt.datetime(2024, 2, 28)

# Three ids of each kind, in their order.
KINDS = {
    "integers": [-3, 7, 2**40],
    "strings": ["10", "9", "b"],
    "days": [(EPOCH + dt.timedelta(days=i)).date() for i in range(3)],
    "times": [EPOCH + dt.timedelta(hours=12 * i) for i in range(3)],
    "durations": [dt.timedelta(hours=12 * i) for i in range(3)],
    "uuids": [uuid.UUID(int=i) for i in range(3)],
    "tuples": [(1, "a"), (1, "b"), (2, "a")],
}


def arrow_backed(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


def masked(dtype):
    def hold(ids):
        filled = [ids[0] if x is None else x for x in ids]
        return np.ma.array(np.array(filled, dtype), mask=[x is None for x in ids])

    return hold


def each(convert):
    return lambda ids: [None if x is None else convert(x) for x in ids]


ANYWHERE = {"list": list, "pandas": pd.Series, "objects": lambda x: np.fromiter(x, object)}
TYPED = {
    "categorical": lambda x: pd.Series(x).astype("category"),
    "arrow of a categorical": lambda x: pa.table(pd.DataFrame({"x": x}).astype("category"))["x"],
    "arrow": pa.array,
    "arrow scalars": lambda x: list(pa.array(x)),
    "dictionary": lambda x: pa.chunked_array(
        [pa.array(x[:3]), pa.array(x[3:])]
    ).dictionary_encode(),
    "dictionary with a null entry": lambda x: pa.array(x).dictionary_encode("encode"),
    "runs": lambda x: pc.run_end_encode(pa.array(x)),
    "arrow in pandas": lambda x: arrow_backed(pa.array(x)),
    "dictionary in pandas": lambda x: arrow_backed(pa.array(x).dictionary_encode("encode")),
    "polars": pl.Series,
    "pandas frame": lambda x: pd.DataFrame({"x": x}),
    "polars frame": lambda x: pl.DataFrame({"x": x}),
    "arrow table": lambda x: pa.table({"x": pa.array(x).dictionary_encode()}),
}
FORMS = {
    "integers": TYPED
    | {
        "int64": masked(np.int64),
        "floats": lambda x: np.array(x, float),
        "Python floats": each(float),
        "NumPy scalars": each(np.int64),
        "decimals": each(lambda x: decimal.Decimal(f"{x}.0")),
        "nullable": lambda x: pd.Series(x, dtype="Int64"),
        "nullable floats": lambda x: pd.Series(x, dtype="Float64"),
        "Int128": lambda x: pl.Series(x, dtype=pl.Int128),
    },
    "strings": TYPED
    | {
        "unicode": masked(str),
        "NumPy bytes": masked("S"),
        "bytes": each(str.encode),
        "StringDType": masked(np.dtypes.StringDType()),
        "polars categorical": lambda x: pl.Series(x, dtype=pl.Categorical),
        "Enum": lambda x: pl.Series(x, dtype=pl.Enum(KINDS["strings"])),
    },
    "days": TYPED
    | {unit: masked(f"M8[{unit}]") for unit in ("D", "s", "ns")}
    | {"timestamps": each(pd.Timestamp)},
    "times": TYPED
    | {unit: masked(f"M8[{unit}]") for unit in ("h", "s", "us", "ns")}
    | {
        "NumPy scalars": each(lambda x: np.datetime64(x, "ns" if x.hour else "D")),
        "zoned": lambda x: pd.Series(x).dt.tz_localize("UTC").dt.tz_convert(dt.timezone.min),
        "zoned in polars": lambda x: pl.Series(x).dt.replace_time_zone("UTC"),
    },
    "durations": TYPED
    | {unit: masked(f"m8[{unit}]") for unit in ("h", "us", "ns")}
    | {"pandas scalars": each(pd.Timedelta)},
    "uuids": {"arrow": lambda x: pa.array(each(lambda y: y.bytes)(x), pa.uuid())},
    "tuples": {
        "NumPy scalars": each(lambda x: (np.int32(x[0]), np.str_(x[1]))),
        "categorical": TYPED["categorical"],
    },
}
FORMS = {kind: ANYWHERE | forms for kind, forms in FORMS.items()}
EVERY_FORM = pytest.mark.parametrize(
    ("kind", "form"), [(kind, form) for kind, forms in FORMS.items() for form in forms]
)


def ids_of(kind, form, missing=()):
    return FORMS[kind][form](
        [None if i in missing else KINDS[kind][c] for i, c in enumerate(CODES)]
    )


def resampled(**ids):
    return jm.bootstrap(0, jm.mean, X, n_resamples=9, method="percentile", **ids)


@EVERY_FORM
def test_ids_split_the_rows_alike(kind, form):
    ids = ids_of(kind, form)
    table = {"x": X, "id": ids}
    assert_allclose(jm.per(MEAN, "id")(table), MEANS)
    assert_allclose(jm.per(MEAN, "id", KINDS[kind][::-1])(table), MEANS[::-1])
    assert_allclose(jm.mean_over(MEAN, "id")(table), 12)
    assert resampled(groups=ids).n_units == 3


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("days", "categorical"),
        ("durations", "arrow of a categorical"),
        ("integers", "Int128"),
        ("integers", "floats"),
        ("tuples", "NumPy scalars"),
    ],
)
def test_every_entry_point_reads_them(kind, form):
    ids = ids_of(kind, form)
    table = {"x": X, "id": ids}
    assert_allclose(
        jm.bootstrap(0, jm.mean, CODES, strata=ids, n_resamples=9).replicates, 7 / 6, 1e-6
    )
    scores = jm.subgroups(0, jm.mean, X, by=ids, n_resamples=9, method="percentile").scores
    assert_allclose([x["mean"].estimate for x in scores.values()], MEANS)
    board = jm.benchmark(
        0, jm.mean, table | {"m": [0] * 6, "r": range(6)}, "x", model="m", task="id", run="r"
    )
    assert_allclose([x.scores[0]["mean"].estimate for x in board.by_task.values()], MEANS)


@EVERY_FORM
def test_an_accumulator_knows_an_id_in_another_form(kind, form):
    first, second = ({"x": X, "id": ids_of(kind, x)} for x in ("list", form))
    acc = jm.Accumulator.create(jm.mean_over(jm.on(jm.total, "x"), "id"), first, capacity=12)
    assert_allclose(acc.update(first).update(second).compute()["total"], 2 * X.sum() / 3, 1e-6)


@EVERY_FORM
def test_a_missing_id_is_an_error_unless_masked(kind, form):
    table, kept = {"x": X, "id": ids_of(kind, form, missing=[4, 5])}, np.arange(6) < 4
    for call in (
        lambda: jm.per(MEAN, "id")(table),
        lambda: jm.mean_over(MEAN, "id")(table),
        lambda: resampled(groups=table["id"]),
        lambda: resampled(strata=table["id"]),
        lambda: jm.subgroups(0, MEAN, table, by="id"),
        lambda: jm.benchmark(0, jm.mean, table, "x", model="id", run="x"),
    ):
        with pytest.raises(ValueError, match=r"has a missing value.*row 4"):
            call()
    assert_allclose(jm.per(MEAN, "id")(table, mask=kept), [5, 4, 1])


@pytest.mark.parametrize("form", ["floats", "Int128", "categorical", "pandas", "nullable floats"])
def test_an_accumulator_s_groups_are_integers_in_any_form(form):
    new = jm.Accumulator.create(jm.mean, X, n_resamples=9, key=0, grouped=True)
    plain, other = (new.update(X, groups=ids_of("integers", x)) for x in ("list", form))
    assert_array_equal(*(x.intervals()["mean"].replicates for x in (plain, other)))


def test_models_may_hold_their_slices_in_different_forms():
    models = {form: {"x": X, "id": ids_of("days", form)} for form in ("list", "ns", "categorical")}
    board = jm.compare(0, [jm.per(MEAN, "id")], None, models, n_resamples=9, method="percentile")
    assert_allclose([x["mean"].estimate for x in board.scores.values()], [MEANS] * 3)


def test_tuples_are_compared_by_the_values_of_their_parts():
    torch = pytest.importorskip("torch")
    for ids in zip(torch.tensor(CODES), "aaaaaa", strict=True), ((c, float("nan")) for c in CODES):
        assert_allclose(jm.per(MEAN, "id")({"x": X, "id": list(ids)}), MEANS)


def test_ids_that_are_nearly_alike_stay_apart():
    for ids in (
        np.datetime64("2024-02-28", "ns") + CODES.astype("m8[ns]"),
        CODES.astype("m8[ns]"),
        pl.Series([2**100 + c for c in CODES.tolist()], dtype=pl.Int128),
        pl.Series([2**62 + c for c in CODES.tolist()], dtype=pl.Int128),
    ):
        table = {"x": X, "id": ids}
        assert_allclose(jm.per(MEAN, "id")(table), MEANS)
        assert len(set(HostIds.of("id", ids).lasting_numbers())) == 3


@pytest.mark.parametrize(
    "given",
    ["7", 2**70, (1, "a", 2.0, True, None, b"b"), *(x[1] for x in KINDS.values() if x[1] != 7)],
)
def test_python_s_own_ids_keep_the_numbers_that_checkpoints_hold(given):
    digest = hashlib.blake2b(repr(given).encode(), digest_size=8).digest()
    assert HostIds.of("id", [given]).lasting_numbers() == [int.from_bytes(digest, signed=True)]
