import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.helpers.catalogue import TASKS
from tests.helpers.resamples import counts

Y, SCORE = TASKS["binary"].data(120)
NOISE = np.random.default_rng(1).random((3, 120))
# Of three families: float64 on the host, on the device, and integer labels.
MODELS = {
    "good": SCORE,
    "on device": jnp.array(0.6 * SCORE + 0.4 * NOISE[0]),
    "weak": 0.4 * SCORE + 0.6 * NOISE[1],
    "labels": (NOISE[2] > 0.5).astype(int),
}


@pytest.fixture(scope="module")
def board():
    metrics = {"f1": jm.f1, "counts": counts, "auroc": jm.auroc}
    return jm.compare(0, metrics, Y, MODELS, n_resamples=999, method="percentile")


def test_every_model_is_scored_on_the_same_resamples(board):
    assert list(board.scores) == list(MODELS)
    weights = board.scores["good"]["counts"].replicates[5]
    for name, y_pred in MODELS.items():
        assert list(board.scores[name]) == ["f1", "counts", "auroc"]
        for metric in (jm.f1, jm.auroc):
            found = board.scores[name][metric.__name__]
            assert found.estimate == pytest.approx(metric(Y, y_pred))
            assert found.replicates[5] == pytest.approx(metric(Y, y_pred, sample_weight=weights))


def test_differences_and_p_values_follow_their_definitions(board):
    assert len(board.differences) == 6
    for (b, a), metrics in board.differences.items():
        found, reverse = metrics["auroc"], board.differences[a, b]["auroc"]
        d = np.asarray(board.scores[b]["auroc"].replicates - board.scores[a]["auroc"].replicates)
        np.testing.assert_allclose(found.replicates, d, atol=1e-6)
        assert found.p_value == pytest.approx(min(1, (1 + min(sum(d <= 0), sum(d >= 0))) / 500))
        assert (reverse.low, reverse.estimate) == (-found.high, -found.estimate)
        assert reverse.p_adjusted == found.p_adjusted


def test_holm_runs_over_the_pairs_of_each_metric(board):
    for metric in ("f1", "auroc"):
        found = sorted((d[metric] for d in board.differences.values()), key=lambda d: d.p_value)
        steps = [(6 - i) * float(d.p_value) for i, d in enumerate(found)]
        expected = np.minimum(1, np.maximum.accumulate(steps))
        np.testing.assert_allclose([d.p_adjusted for d in found], expected, rtol=1e-6)


def test_bca_of_a_difference_is_that_of_the_rows_differences():
    errors = np.random.default_rng(0).exponential(size=(2, 50)) ** [[2], [1]]
    board = jm.compare(0, jm.mae, np.zeros(50), dict(zip("ab", errors, strict=True)), "b", None)
    found, expected = (
        board.differences["a", "b"]["mae"],
        jm.bootstrap(0, jm.mean, -np.diff(errors.T)),
    )
    assert list(board.differences) == [("a", "b")]
    np.testing.assert_allclose([found.low, found.high], [expected.low, expected.high], atol=1e-4)
    assert found.p_adjusted == found.p_value


@pytest.mark.parametrize("rows", [120, 5000])
def test_a_model_does_not_differ_from_itself(rows):
    y, score = TASKS["binary"].data(rows)
    metrics = [jm.mcc] if rows > 120 else [jm.auroc, jm.log_loss]
    board = jm.compare(0, metrics, y, {"a": score, "b": jnp.array(score)}, n_resamples=99)
    for found in board.differences["b", "a"].values():
        assert (found.estimate, found.low, found.p_value) == (0, -found.high, 1)
        # Within bounds, there is room for the few rows on which they might yet differ.
        assert found.degenerate and 0 <= found.high < 8 / rows


def test_two_models_by_cells_agree_with_the_rows():
    y, score = TASKS["binary"].data(5000)
    models = {"a": score, "b": np.where(np.arange(5000) % 50, score, 1 - score)}
    compare = functools.partial(jm.compare, 0, jm.accuracy, y, models, method="percentile")
    cells, rows = (
        compare(sample_weight=w).differences["b", "a"]["accuracy"] for w in (None, np.ones(5000))
    )
    np.testing.assert_allclose([cells.low, cells.high], [rows.low, rows.high], atol=4.5e-4)


@pytest.mark.slow
def test_under_jit_a_void_model_spoils_no_other_pair():
    @jax.jit
    def compare(scores):
        models = dict(zip("cba", scores, strict=True))
        return jm.compare(0, jm.auroc, Y, models, n_resamples=99, groups=np.arange(120) // 2)

    board = compare(np.stack([SCORE, NOISE[0], np.append(np.nan, SCORE[1:])]))
    assert list(board.scores) == ["c", "b", "a"]
    assert np.isnan(board.differences["a", "b"]["auroc"].p_adjusted)
    sound = board.differences["b", "c"]["auroc"]
    assert sound.p_adjusted == sound.p_value < 0.001


def test_the_program_does_not_grow_with_the_models():
    def loops(count):
        def compare(scores):
            return jm.compare(0, jm.auroc, Y, dict(enumerate(scores)), baseline=0)

        return jax.jit(compare).lower(np.tile(SCORE, (count, 1))).as_text().count("stablehlo.while")

    assert loops(12) == loops(3)


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        ([SCORE, SCORE], {}, "dict of model name"),
        ({}, {}, "not empty"),
        ({"a": SCORE}, {"baseline": "b"}, "one of the models"),
        ({"a": SCORE}, {"correction": "bonferroni"}, "correction must"),
        ({"a": SCORE, "b": SCORE[1:]}, {}, "Model 'b': y_pred has 119 rows"),
        ({"a": SCORE, "b": SCORE * np.nan}, {}, "Model 'b': y_pred has a missing value"),
        ({"a": SCORE, "b": [object()] * 120}, {}, "Model 'b': y_pred holds objects"),
        ({"a": SCORE, "b": 10 * NOISE.T}, {}, "differ in shape"),
    ],
)
def test_refusals(predictions, options, message):
    with pytest.raises(ValueError, match=message):
        jm.compare(0, jm.confusion_matrix, Y, predictions, **options)


@pytest.mark.plumbing
def test_each_model_may_bring_its_own_mask():
    scores = {"score": np.array([1.0, 1.0, 1.0, 5.0]), "site": np.array([0, 1, 2, 3])}
    models = {name: scores | {"done": np.arange(4) < n} for name, n in [("all", 4), ("half", 2)]}
    for groups in (None, "site"):
        with pytest.warns(UserWarning, match="'all' and 'half' are scored on different rows"):
            board = jm.compare(
                0, [jm.on(jm.mean, "score")], None, models, mask="done", groups=groups
            )
        found = [x["mean"] for x in board.scores.values()]
        assert [(x.estimate, x.n_units) for x in found] == [(2, 4), (1, 2)]
