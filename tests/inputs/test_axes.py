"""Positions within a row, and masks of single cells."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxmetrics as jm
from tests.helpers import oracles
from tests.helpers.accumulating import scanned
from tests.helpers.breadth import LONG
from tests.helpers.catalogue import COLUMNS, TASKS
from tests.helpers.resamples import counts
from tests.helpers.together import together

pytestmark = pytest.mark.plumbing

rng = np.random.default_rng(0)
SEQUENCES, LENGTH = 120, 12
TOKENS = rng.integers(5, size=(SEQUENCES, LENGTH))
# Some sequences are easy and others hard, so that their tokens are far from independent.
SKILL = rng.exponential(2, size=(SEQUENCES, 1, 1))
LOGITS = (rng.normal(size=(*TOKENS.shape, 5)) + SKILL * np.eye(5)[TOKENS]).astype(np.float32)
REAL = np.arange(LENGTH) < rng.integers(1, LENGTH + 1, size=(SEQUENCES, 1))
PADDED = np.where(REAL, TOKENS, -100)
OF_TOKENS = [
    partial(metric, from_logits=True, ignore_index=-100) for metric in (jm.accuracy, jm.perplexity)
]


def test_token_intervals_are_those_of_a_cluster_bootstrap_by_sequence():
    right = ((LOGITS.argmax(axis=-1) == TOKENS) * REAL).sum(axis=1)
    logs = np.take_along_axis(special.log_softmax(LOGITS, -1), TOKENS[..., None], -1)[..., 0]
    drawn = rng.multinomial(SEQUENCES, np.full(SEQUENCES, 1 / SEQUENCES), 20_000)
    by_hand = {
        "accuracy": drawn @ right / (drawn @ REAL.sum(axis=1)),
        "perplexity": np.exp(-drawn @ (logs * REAL).sum(axis=1) / (drawn @ REAL.sum(axis=1))),
    }
    acc = jm.Accumulator.create(OF_TOKENS, PADDED, LOGITS, n_resamples=5000, key=0)
    # The second batch is cut to its longest sequence, as a loader would.
    short = REAL.sum(axis=1) <= 6
    acc = acc.update(PADDED[~short], LOGITS[~short]).update(PADDED[short, :6], LOGITS[short, :6])
    whole = jm.bootstrap(0, OF_TOKENS, PADDED, LOGITS)
    grouped = jm.bootstrap(0, OF_TOKENS, TOKENS[REAL], LOGITS[REAL], groups=np.nonzero(REAL)[0])
    for name, replicates in by_hand.items():
        for found in (whole[name], acc.intervals()[name]):
            ends = np.quantile(
                np.stack([found.replicates[:5000], replicates[:5000]]), [0.025, 0.975], 1
            )
            np.testing.assert_allclose(*ends.T, atol=0.2 * replicates.std())
            assert found.std_error == pytest.approx(replicates.std(), rel=0.04)
        for field in ("estimate", "low", "high"):
            np.testing.assert_allclose(*(getattr(x[name], field) for x in (whole, grouped)), 1e-4)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_ignore_index_is_a_mask_and_weights_may_have_any_leading_part_of_the_shape(place):
    right = LOGITS.argmax(axis=-1) == TOKENS
    by_row = rng.random(SEQUENCES)
    expected = np.average(right, weights=REAL * by_row[:, None])
    logits = place(np.where(REAL[..., None], LOGITS, np.nan))
    assert OF_TOKENS[0](place(PADDED), logits, sample_weight=by_row) == pytest.approx(expected)
    weights = np.where(REAL, by_row[:, None], np.nan)
    found = jm.accuracy(place(PADDED), logits, mask=place(REAL), sample_weight=weights)
    assert found == pytest.approx(expected)


def test_the_last_axis_of_values_is_outputs_unless_they_are_pooled():
    np.testing.assert_allclose(jm.mean(LOGITS, mask=REAL), LOGITS[REAL].mean(axis=0), 1e-5)
    assert jm.mean(LOGITS, mask=REAL, pooled=True) == pytest.approx(LOGITS[REAL].mean(), 1e-5)
    assert jm.mean(LOGITS[..., :1]).shape == ()


def test_a_defined_metric_sees_whole_rows_and_pools_the_positions_that_it_returns():
    hits = jm.define_metric("hits", lambda y, logits: logits.argmax(axis=-1) == y)
    right = LOGITS.argmax(axis=-1) == TOKENS
    assert hits(PADDED, LOGITS, ignore_index=-100) == pytest.approx(right[REAL].mean())
    flawless = jm.define_metric("flawless", lambda y, logits: (logits.argmax(-1) == y).all(axis=1))
    assert flawless(TOKENS, LOGITS) == pytest.approx(right.all(axis=1).mean())
    with pytest.raises(ValueError, match="mask has shape"):
        flawless(TOKENS, LOGITS, mask=REAL)


def by_column(task):
    """The cases that are a metric of each column, or their plain mean."""
    mixing = ("micro", "weighted", "samples", "variance_weighted", "(1.0", "zero_division")
    whole = (jm.accuracy, jm.perplexity, jm.binned_auroc)
    usual = task.core().cases
    task = task.where(lambda x: LONG or x in usual or x.metric in (jm.f1, jm.auroc, jm.r2))
    return task.where(lambda x: x.metric not in whole and not any(w in x.name for w in mixing))


def of_one_column(case, data, weights, column):
    """As column 0 of a task in which every column is this one."""
    copies = [np.repeat(x[:, [column]], COLUMNS, axis=1) for x in data]
    value = case.expected(*copies, sample_weight=weights[:, column])
    return value[0] if value.ndim else value


@pytest.mark.parametrize("name", ["multilabel", "multioutput", "value_columns"])
@pytest.mark.slow
def test_each_column_uses_its_own_cells_at_every_entry_point(name):
    task = by_column(TASKS[name])
    data = task.data(60)
    kept, weights = rng.random(data[0].shape) < 0.7, rng.integers(1, 4, data[0].shape)
    spoiled = [np.where(kept, x, np.nan if x.dtype.kind == "f" else -100) for x in data]

    def check(actual, weights):
        for case in task.cases:
            values = np.array([of_one_column(case, data, weights, k) for k in range(COLUMNS)])
            case.check(actual[case.name], values if np.ndim(actual[case.name]) else values.mean())

    functions, rows = task.functions(), {"mask": kept, "sample_weight": weights}
    check(together(functions, *spoiled, **rows), kept * weights)
    acc = jm.Accumulator.create(functions, *data, capacity=60, cell_masks=True)
    batches = jax.tree.map(lambda x: x.reshape(3, 20, COLUMNS), (spoiled, rows))
    check(scanned(acc, *batches[0], **batches[1]).compute(), kept * weights)
    metrics = functions | {"counts": counts}
    found = jm.bootstrap(0, metrics, *spoiled, mask=kept, n_resamples=2, method="percentile")
    drawn = np.asarray(found["counts"].replicates[1])
    check({name: x.replicates[1] for name, x in found.items()}, kept * drawn[:, None])


def test_metrics_of_a_whole_row_or_of_all_cells_leave_out_masked_cells():
    y, p = TASKS["multilabel"].data(60)
    kept = rng.random(y.shape) < 0.7
    functions = {
        "subset": partial(jm.accuracy, multilabel=True),
        "micro": partial(jm.auroc, multilabel=True, average="micro"),
    }
    found = together(functions, y, p, mask=kept)
    assert found["subset"] == pytest.approx(((y == (p > 0.5)) | ~kept).all(1)[kept.any(1)].mean())
    assert found["micro"] == pytest.approx(oracles.auroc(y[kept], p[kept], np.ones(kept.sum())))


def test_an_accumulator_makes_room_for_cell_masks_only_while_it_is_empty():
    x, kept = np.array([[1.0, 2.0], [3.0, 8.0]]), np.array([[1, 0], [1, 1]])
    empty = jm.Accumulator.create(jm.mean, x)
    assert empty.update(x, mask=kept).update(x).compute()["mean"].tolist() == [2, 6]
    assert empty.update(x, mask=[[1, 0], [1, 0]]).scalars() == pytest.approx(
        {"mean/0": 2, "mean/1": np.nan}, nan_ok=True
    )
    with pytest.raises(ValueError, match="cell_masks=True"):
        empty.update(x).update(x, mask=kept)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jm.accuracy(TOKENS, LOGITS.swapaxes(1, 2)),
            "classes seem to come first.*moveaxis",
        ),
        (lambda: jm.accuracy(np.eye(5)[TOKENS], LOGITS), r"argmax\(-1\).*multilabel.*pooled"),
        (lambda: jm.accuracy(TOKENS, LOGITS[:, 1:]), "must have the shape of the labels"),
        (lambda: jm.accuracy(PADDED, LOGITS), r"row 0 at position \[\d+\] is -100.*ignore_index"),
        (lambda: jm.accuracy(TOKENS, LOGITS, mask=REAL[:, 1:]), "a leading part"),
        (lambda: jm.accuracy(TOKENS[:, 0], LOGITS[:, 0], mask=REAL), "one value per row"),
        (lambda: jm.accuracy(TOKENS, LOGITS, ignore_index=[0, 1.5]), "one integer"),
        (lambda: jm.mse(LOGITS, LOGITS[..., 0]), "Nothing is broadcast"),
        (
            lambda: jm.Accumulator.create(jm.accuracy, TOKENS, LOGITS).update(
                TOKENS, LOGITS[:, 1:]
            ),
            "same rows and positions",
        ),
        (
            lambda: jm.Accumulator.create(jm.accuracy, TOKENS, LOGITS).update(
                TOKENS, LOGITS[..., 1:]
            ),
            r"created for \(rows, positions, 5\)",
        ),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
