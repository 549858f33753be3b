"""Input as users hold it gives the result of clean NumPy arrays."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import jaxmetrics as jm
from tests.helpers.catalogue import TASKS
from tests.helpers.together import together

pytestmark = pytest.mark.plumbing

TRUTH, SCORES = TASKS["binary"].data()  # The scores are exact in bfloat16.
WEIGHTS, MASK = np.arange(64) % 5 / 2, np.arange(64) % 7 > 0
METRICS = {"f1": jm.f1, "auroc": jm.auroc, "log_loss": jm.log_loss, "mse": jm.mse}


def values(truth=TRUTH, scores=SCORES, weights=WEIGHTS, mask=MASK):
    results = together(METRICS, truth, scores, sample_weight=weights, mask=mask)
    return [float(x) for x in results.values()]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


class LikeAFrame:
    """As in scikit-learn's own tests."""

    def __init__(self, array):
        self.iloc, self.shape, self.ndim = array, array.shape, array.ndim

    def __len__(self):
        return len(self.iloc)

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.iloc, dtype)


CONTAINERS = {
    "list": np.ndarray.tolist,
    "tuple": tuple,
    "objects": lambda x: x.astype(object),
    "read-only": read_only,
    "strided": lambda x: np.repeat(x[::-1], 2)[::-2],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "column": lambda x: x[:, None],
    "masked array": np.ma.array,
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(jnp.bfloat16),
    "long double": lambda x: x.astype(np.longdouble),
    "pandas": pd.Series,
    "shuffled index": lambda x: pd.Series(x, np.random.default_rng(0).permutation(64)),
    "nullable": lambda x: pd.Series(x).convert_dtypes(),
    "categorical": lambda x: pd.Series(x, dtype="category"),
    "pandas frame": pd.DataFrame,
    "polars": pl.Series,
    "polars frame": lambda x: pl.DataFrame({"x": x}),
    "arrow dictionary": lambda x: pa.array(x).dictionary_encode(),
    "iloc without an index": LikeAFrame,
}


@pytest.mark.parametrize("hold", CONTAINERS.values(), ids=CONTAINERS)
def test_containers(hold):
    assert values(*map(hold, (TRUTH, SCORES, WEIGHTS, MASK))) == pytest.approx(values())


def test_boolean_labels():
    assert values(TRUTH == 1) == pytest.approx(values())


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_torch_tensors(dtype):
    torch = pytest.importorskip("torch")
    scores = torch.tensor(SCORES, dtype=getattr(torch, dtype), requires_grad=True)
    truth, weights, mask = map(torch.tensor, (TRUTH, WEIGHTS, MASK))
    assert values(truth, scores, weights, mask) == pytest.approx(values())
    assert values(list(truth), list(scores), weights, mask) == pytest.approx(values())
    with pytest.raises(ValueError, match="y_pred has a missing value"):
        values(truth, scores * np.nan)


@pytest.mark.parametrize(
    "hold",
    [
        list,
        np.asarray,
        lambda x: x.astype("S"),
        lambda x: x.astype(np.dtypes.StringDType()),
        pd.Series,
        pd.Categorical,
        pl.Series,
        lambda x: pl.Series(x, dtype=pl.Categorical),
    ],
)
def test_string_labels(hold):
    truth, decided = (hold(np.where(x, "ill", "well")) for x in (TRUTH, SCORES > 0.5))
    assert jm.f1(truth, decided, pos_label="ill") == jm.f1(TRUTH, SCORES)


@pytest.mark.parametrize(
    ("labels", "positive"),
    [
        ([0, None, 1], 0),
        (["a", np.nan, "b"], "a"),
        ([0, np.ma.masked, 1], 0),
        (np.ma.array([0, 0, 1], mask=[0, 1, 0]), 0),
        (np.ma.array(["a", "a", "b"], mask=[0, 1, 0], dtype=object), "a"),
        (pd.Series([0, None, 1], dtype="Int64"), 0),
        (pd.array([0, None, 1], dtype="Int64"), 0),
        (pd.Series([False, None, True], dtype="boolean"), False),
        (pd.Series(["a", None, "b"], dtype="string"), "a"),
        (pd.Series(pd.Categorical([0, None, 1])), 0),
        (pl.Series([0, None, 1]), 0),
        (pl.Series(["a", None, "b"]), "a"),
        (pl.Series([0, None, 1], dtype=pl.Int128), 0),
        (pl.Series([0, None, 1], dtype=pl.Int128).to_frame(), 0),
        (pa.chunked_array([pa.array(["a", None, "b"]).dictionary_encode()]), "a"),
        (pa.array([0, None, 1]).dictionary_encode("encode"), 0),
        (pc.run_end_encode(pa.array([0, None, 1])), 0),
    ],
)
def test_a_missing_label_is_an_error_unless_masked(labels, positive):
    with pytest.raises(ValueError, match=r"y_true has a missing value.*row 1"):
        jm.accuracy(labels, labels, pos_label=positive)
    # Were the predictions turned into floats, they would be read as scores of class 0.
    assert jm.accuracy(labels, labels, pos_label=positive, mask=[True, False, True]) == 1


@pytest.mark.parametrize("frame", [pl.DataFrame, lambda x: pd.DataFrame(x, dtype="Int64")])
def test_a_frame_of_labels_with_a_gap_is_not_read_as_scores(frame):
    predicted = frame({"a": [0, 1, None, 1]})
    assert jm.accuracy([0, 1, 0, 1], predicted, pos_label=0, mask=[1, 1, 0, 1]) == 1


def test_a_masked_array_is_never_read_without_its_mask():
    holed = np.ma.array(WEIGHTS, mask=~MASK)
    for name, call in {
        "x": lambda: jm.mean(holed),
        "y_pred": lambda: jm.mse(np.ones((2, 64)), [holed, holed]),
        "sample_weight": lambda: jm.mean(SCORES, sample_weight=holed),
        "mask": lambda: jm.mean(SCORES, mask=np.ma.array(MASK, mask=~MASK)),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} has a missing value"):
            call()


def arrow_of_fixed_size(rows):
    kind = pa.array(rows).type
    sizes = np.shape(rows[-1])
    for _ in sizes:
        kind = kind.value_type
    for size in reversed(sizes):
        kind = pa.list_(kind, size)
    return pa.array(rows, kind)


def arrow_tensors(rows):
    shape = np.shape(rows[-1])

    def flat(x, shape):
        return (
            [y for part in x or [None] * shape[0] for y in flat(part, shape[1:])] if shape else [x]
        )

    storage = arrow_of_fixed_size([row and flat(row, shape) for row in rows])
    kind = pa.fixed_shape_tensor(storage.type.value_type, shape)
    return pa.ExtensionArray.from_storage(kind, storage)


COLUMNS_OF_LISTS = {
    "lists": list,
    "arrow": pa.array,
    "arrow, sliced": lambda rows: pa.array(rows[-1:] + rows)[1:],
    "arrow, chunked": lambda rows: pa.chunked_array([pa.array(rows)[:1], pa.array(rows)[1:]]),
    "arrow, large": lambda rows: pl.Series(rows).to_arrow(),
    "arrow, fixed size": arrow_of_fixed_size,
    "polars": pl.Series,
    "polars, fixed size": lambda rows: pl.Series(arrow_of_fixed_size(rows)),
    "arrow tensors": arrow_tensors,
    "arrow tensors, chunked": lambda rows: pa.chunked_array(
        [arrow_tensors(rows)[:1], arrow_tensors(rows)[1:]]
    ),
    "arrow tensors in polars": lambda rows: pl.Series(arrow_tensors(rows)),
    "arrow tensors in pandas": lambda rows: pd.Series(
        pd.arrays.ArrowExtensionArray(arrow_tensors(rows))
    ),
    "pandas": pd.Series,
    "pandas of arrow": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(rows))),
}
OF_ARRAYS = {"pandas of arrays": lambda rows: pa.array(rows).to_pandas()}  # As from read_parquet.
TOKENS = np.random.default_rng(0).integers(4, size=(5, 3))
LOGITS = np.random.default_rng(0).normal(size=(5, 3, 4))


def with_null(array, place):
    """Its lists with a null at `place`, and the mask of tokens that leaves the null out."""
    rows = parent = array.tolist()
    for index in place[:-1]:
        parent = parent[index]
    parent[place[-1]] = None
    mask = np.ones(TOKENS.shape, bool)
    mask[place[:2]] = False
    return rows, mask


def token_loss(tokens, logits, mask=None):
    return jm.log_loss(tokens, logits, from_logits=True, mask=mask)


@pytest.mark.parametrize("kind", COLUMNS_OF_LISTS | OF_ARRAYS)
def test_columns_of_token_logits(kind):
    hold = (COLUMNS_OF_LISTS | OF_ARRAYS)[kind]
    assert token_loss(hold(TOKENS.tolist()), hold(LOGITS.tolist())) == token_loss(TOKENS, LOGITS)
    for place in [(1,), (1, 2), (1, 2, 0)]:  # A sequence, a token and one logit.
        rows, mask = with_null(LOGITS, place)
        assert token_loss(TOKENS, hold(rows), mask) == token_loss(TOKENS, LOGITS, mask)
        with pytest.raises(ValueError, match=r"y_pred has a missing value.*row 1"):
            token_loss(TOKENS, hold(rows))


@pytest.mark.parametrize("hold", [lambda x: x, pl.Series])
def test_arrow_tensors_may_be_stored_with_their_axes_in_another_order(hold):
    cubes = np.arange(48.0).reshape(2, 2, 3, 4)
    stored = pa.FixedShapeTensorArray.from_numpy_ndarray(cubes)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[2, 0, 1])
    tensors = pa.ExtensionArray.from_storage(kind, stored.storage)
    assert jm.mae(hold(tensors), cubes.transpose(0, 3, 1, 2)) == 0


@pytest.mark.parametrize("hold", COLUMNS_OF_LISTS.values(), ids=COLUMNS_OF_LISTS)
@pytest.mark.parametrize("place", [(1,), (1, 2)])
def test_lists_of_labels_with_a_null_are_not_read_as_scores(hold, place):
    rows, mask = with_null(TOKENS % 2, place)
    assert jm.accuracy(TOKENS % 2, hold(rows), pos_label=0, pooled=True, mask=mask) == 1


@pytest.mark.parametrize("hold", [list, pa.array, pl.Series, pd.Series])
@pytest.mark.parametrize("rows", [[[1.0, 2.0, 3.0], [4.0]], [[[1.0], [2.0, 3.0]], [[4.0], []]]])
def test_lists_of_unequal_length_are_refused_even_if_they_would_fill_a_rectangle(hold, rows):
    with pytest.raises(ValueError, match="x is not rectangular"):
        jm.mean(hold(rows))


@pytest.mark.parametrize("hold", [pa.array, pl.Series])
def test_a_column_of_only_null_lists_is_missing(hold):
    with pytest.raises(ValueError, match="x has a missing value"):
        jm.mean(hold([None, None, [1.0]])[:2])


@pytest.mark.parametrize("table", [pa.table, pl.DataFrame, pd.DataFrame])
def test_an_accumulator_reads_a_table_of_token_logits(table):
    rows, mask = with_null(LOGITS, (1, 2))
    batch = table({"tokens": np.where(mask, TOKENS, -100).tolist(), "logits": rows})
    loss = jm.on(jm.log_loss, "tokens", "logits", from_logits=True, ignore_index=-100)
    found = jm.Accumulator.create(loss, batch).update(batch).compute()
    assert found["log_loss"] == pytest.approx(token_loss(TOKENS, LOGITS, mask))
