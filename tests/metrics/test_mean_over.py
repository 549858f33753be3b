"""The mean over units: what a unit is, which ones count, and how they are drawn."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pytrec_eval
from numpy.testing import assert_allclose
from scipy import special
from sklearn import metrics as sk

import jaxmetrics as jm
from tests.helpers import oracles
from tests.helpers.together import together

rng = np.random.default_rng(0)
ROWS, USERS = 240, 30
USER = rng.permutation(np.append(np.arange(USERS), rng.geometric(0.15, ROWS - USERS) % USERS))
Y = (rng.random(ROWS) < 0.4).astype(int)
P = special.expit(rng.normal(Y - 0.5)).round(1).astype(np.float32)
CLICKS = {"y": Y, "p": P, "user": USER}
AUROC = jm.on(jm.auroc, "y", "p")
BY_USER = jm.mean_over(AUROC, "user")


def aurocs_of_users(kept=True):
    """NaN for a user with one class, or with no row."""
    own = ((user == USER) & kept for user in range(USERS))
    return np.array([sk.roc_auc_score(Y[x], P[x]) if len(set(Y[x])) == 2 else np.nan for x in own])


AUROCS = aurocs_of_users()

# The first image is empty and predicted so. The second is empty, but is not predicted so.
MASKS = rng.random((12, 5, 6)) < rng.random((12, 1, 1))
GUESSES = MASKS ^ (rng.random(MASKS.shape) < 0.2)
MASKS[:2], GUESSES[0] = False, False
DICE = jm.mean_over(partial(jm.f1, pooled=True))


def dice_of_images(weights=None, zero_division=np.nan):
    weights = np.ones(MASKS.shape) if weights is None else weights
    images = zip(*(x.reshape(12, -1) for x in (MASKS, GUESSES, weights)), strict=True)
    return [sk.f1_score(y, p, sample_weight=w, zero_division=zero_division) for y, p, w in images]


def test_an_empty_image_that_is_predicted_empty_counts_only_with_zero_division():
    assert np.isnan(dice_of_images()).tolist() == [True] + [False] * 11
    assert_allclose(DICE(MASKS, GUESSES), np.nanmean(dice_of_images()), 1e-6)
    as_right = jm.mean_over(partial(jm.f1, pooled=True, zero_division=1.0))
    assert_allclose(as_right(MASKS, GUESSES), np.mean(dice_of_images(zero_division=1.0)), 1e-6)


def test_images_count_equally_and_weights_act_within_them():
    weights = np.random.default_rng(1).random(MASKS.shape) * 10.0 ** np.arange(-6, 6)[:, None, None]
    expected = dice_of_images(weights)
    weights[5] = 0
    assert_allclose(
        DICE(MASKS, GUESSES, sample_weight=weights), np.nanmean(np.delete(expected, 5)), 1e-6
    )


def test_ranks_and_the_caller_s_own_metrics_on_each_row_alone():
    y, p = np.random.default_rng(1).normal(size=(2, 12, 9)).astype(np.float32)
    worst = jm.define_metric("largest", lambda y, p: (y - p) ** 4, lambda x: x**0.25)
    metrics = {
        "spearman": jm.mean_over(partial(jm.spearman, pooled=True)),
        "defined": jm.mean_over(partial(worst, pooled=True)),
        "plain": jm.mean_over(lambda y, p: jnp.median(y - p)),
    }
    expected = {
        "spearman": np.mean([oracles.spearman(*x, np.ones(9)) for x in zip(y, p, strict=True)]),
        "defined": np.mean(np.mean((y - p) ** 4, axis=1) ** 0.25),
        "plain": np.median(y - p, axis=1).mean(),
    }
    assert together(metrics, y, p) == pytest.approx(expected, abs=1e-6)


@pytest.mark.plumbing
@pytest.mark.parametrize(
    "ids",
    [USER, USER * 2**40 - 7, np.char.add("user ", USER.astype(str)), jnp.asarray(USER - 9)],
    ids=["codes", "wide", "strings", "JAX"],
)
def test_ids_of_any_kind_and_units_that_are_undefined(ids):
    assert 3 < np.isnan(AUROCS).sum() < USERS - 10
    assert_allclose(BY_USER(CLICKS | {"user": ids}), np.nanmean(AUROCS), 1e-6)


def test_flat_rows_match_trec_eval():
    """trec_eval breaks a tie by name, and these names put the less relevant first."""
    grades = np.where(Y, np.random.default_rng(1).integers(1, 4, ROWS), -(np.arange(ROWS) % 2))
    scores, kept = np.where(np.arange(ROWS) % 11, P, -np.inf), np.arange(ROWS) % 13 > 0
    judged, run = {}, {}
    for row in np.flatnonzero(kept):
        query, name = str(USER[row]), f"{9 - max(grades[row], 0)}-{row}"
        judged.setdefault(query, {})[name] = int(grades[row])
        if scores[row] > -np.inf:
            run.setdefault(query, {})[name] = float(scores[row])
    metrics = {
        "ndcg": jm.ndcg,
        "recip_rank": jm.mrr,
        "ndcg_cut_3": partial(jm.ndcg, k=3),
        "P_3": partial(jm.precision_at_k, k=3),
        "recall_3": partial(jm.recall_at_k, k=3),
        "map_cut_3": partial(jm.average_precision_at_k, k=3),
        "success_1": partial(jm.hit_rate_at_k, k=1),
    }
    by_query = pytrec_eval.RelevanceEvaluator(judged, set(metrics)).evaluate(run).values()
    expected = {name: sum(x[name] for x in by_query) / len(judged) for name in metrics}
    flat = {k: jm.mean_over(jm.on(x, "first", "second"), "ids") for k, x in metrics.items()}
    found = together(flat, USER, grades, scores.astype(np.float32), mask=kept)
    assert found == pytest.approx(expected, 1e-6)


def test_flat_rows_with_averaged_ties_match_scikit_learn_and_attempts_their_definition():
    query, grades = np.arange(ROWS) % 7, np.random.default_rng(1).integers(1, 4, ROWS) * Y
    ndcg = jm.on(jm.ndcg, "first", "second", k=5, gain="exponential", ties="average")
    lists = [(2.0 ** grades[None, query == i] - 1, P[None, query == i]) for i in range(7)]
    found = jm.mean_over(ndcg, "query")({"first": grades, "second": P, "query": query})
    assert_allclose(found, np.mean([sk.ndcg_score(*x, k=5) for x in lists]), 1e-6)

    pass_at_3, enough = jm.mean_over(jm.on(jm.pass_at_k, "y", k=3), "user"), np.bincount(USER) >= 3
    attempts = [Y[i == USER] for i in np.flatnonzero(enough)]
    assert_allclose(
        pass_at_3(CLICKS, mask=enough[USER]), oracles.pass_at_k(attempts, None, k=3), 1e-6
    )
    assert np.isnan(pass_at_3(CLICKS, mask=np.ones(ROWS, bool)))


def own_precision(y, p, sample_weight):
    return (y * p) @ sample_weight / (p @ sample_weight)


def test_giving_up_on_a_unit_never_pays():
    """The units: predicted well, given up, and one that no prediction could score."""
    y, p = (
        np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0] * 4]),
        np.array([[1, 1, 0, 0], [0] * 4, [0] * 4]),
    )
    harmonic = jm.derive("f", lambda p, r: 2 * p * r / (p + r), jm.precision, jm.recall)
    halved = {
        **{x.__name__: x for x in (jm.precision, jm.mcc, jm.pearson, jm.spearman, jm.kendall)},
        "left as NaN": partial(jm.precision, zero_division=np.nan),
        "derived": harmonic,
        "defined": jm.define_metric("precision", lambda y, p: (y * p, p), jnp.divide),
        "plain": own_precision,
        "Python": jm.python_metric(lambda y, p: y[p > 0].mean() if p.any() else np.nan),
    }
    others = {
        "bound": partial(jm.precision, zero_division=1),
        "matrix": partial(jm.confusion_matrix, normalize="pred"),
        # Here 0 would be the best score, so there is nothing to give such a unit.
        "loss": jm.define_metric("false discoveries", lambda y, p: ((1 - y) * p, p), jnp.divide),
    }
    by_unit = {
        k: jm.mean_over(jm.on(x, "first", "second"), "ids") for k, x in (halved | others).items()
    }
    found = together(by_unit, np.arange(12) // 4, y.ravel(), p.ravel())
    assert {name: found[name] for name in halved} == pytest.approx(dict.fromkeys(halved, 0.5))
    assert found["bound"] == 1 and np.isnan(found["loss"])
    assert_allclose(found["matrix"], [[2.5 / 3, 0], [0.5 / 3, 0.5]], 1e-6)


def test_an_average_within_a_unit_is_over_the_classes_that_are_defined_in_it():
    images = np.array([[0, 1, 1, 0], [0, 2, 2, 0], [1, 2, 0, 0], [0, 0, 0, 0]])
    dice = partial(jm.f1, pooled=True, average="macro", labels=[1, 2])
    assert jm.mean_over(dice)(images, images) == 1
    precision = partial(jm.precision, pooled=True, average="macro", labels=[1, 2])
    assert_allclose(jm.mean_over(precision)(images, images % 2), (1 + 0 + 0.5) / 3, 1e-6)
    assert jm.mean_over(jm.auroc)(images, np.eye(3)[images]) == 1

    outputs = np.stack([images, images % 2], axis=-1).astype(float)
    assert_allclose(jm.mean_over(jm.pearson)(outputs, outputs * [0, 1]), (0.5 + 0 + 0.5) / 3, 1e-6)


def test_a_unit_that_spans_slices_is_a_unit_in_each():
    table = CLICKS | {"day": np.arange(ROWS) % 2}
    by_day = np.array([aurocs_of_users(table["day"] == day) for day in range(2)])
    assert_allclose(jm.per(BY_USER, "day")(table), np.nanmean(by_day, axis=1), 1e-6)
    inside = jm.mean_over(jm.per(AUROC, "day"), "user")
    assert_allclose(inside(table), np.nanmean(by_day, axis=1), 1e-6)


def test_means_nest():
    images = {"y": MASKS, "p": GUESSES, "patient": np.array([0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2])}
    dice = np.array(dice_of_images())
    by_patient = [np.nanmean(dice[images["patient"] == i]) for i in range(3)]
    by_image = jm.on(DICE, "y", "p")
    assert_allclose(jm.per(by_image, "patient")(images), by_patient, 1e-6)
    assert_allclose(jm.mean_over(by_image, "patient")(images), np.mean(by_patient), 1e-6)


def test_a_row_whose_positions_span_slices_is_a_unit_in_each():
    loss, domain = np.arange(12.0).reshape(3, 4), np.array([[0, 0, 0, 1], [1] * 4, [0, 1, 1, 1]])
    by_sequence = jm.mean_over(jm.on(jm.mean, "loss", pooled=True))
    found = jm.per(by_sequence, "domain")({"loss": loss, "domain": domain})
    assert_allclose(found, [(1 + 8) / 2, (3 + 5.5 + 10) / 3], 1e-6)


def row_counts(user, sample_weight):
    return sample_weight


@pytest.mark.parametrize("groups", [None, USER // 3], ids=["units", "groups of units"])
def test_units_are_drawn_whole_for_every_metric_and_count_as_often_as_drawn(groups):
    metrics = {"by user": BY_USER, "counts": jm.on(row_counts, "user")}
    found = jm.bootstrap(0, metrics, CLICKS, groups=groups, n_resamples=20, method="percentile")
    by_row, defined = np.asarray(found["counts"].replicates), ~np.isnan(AUROCS)
    by_user = by_row[:, np.unique(USER, return_index=True)[1]]
    assert (by_row == by_user[:, USER]).all() and by_user.max() > 1
    assert (by_user.sum(axis=1) == USERS).all()
    expected = [np.average(AUROCS[defined], weights=x[defined]) for x in by_user]
    assert_allclose(found["by user"].replicates, expected, 1e-6)
    drawn = np.flatnonzero(defined) // (1 if groups is None else 3)
    assert found["by user"].n_units == len(set(drawn))


@pytest.mark.slow
def test_the_interval_is_that_of_the_mean_of_the_units_values():
    found = jm.bootstrap(0, BY_USER, CLICKS)
    expected = jm.bootstrap(0, partial(jm.mean, bounds=(0, 1)), AUROCS[~np.isnan(AUROCS)])
    assert found.n_units == expected.n_units
    room = 0.05 * (expected.high - expected.low)
    assert_allclose([found.low, found.high], [expected.low, expected.high], atol=room)


@pytest.mark.plumbing
def test_models_are_compared_on_the_same_images():
    models = {"guess": GUESSES, "truth": MASKS}
    found = jm.compare(0, [DICE], MASKS, models, n_resamples=200)
    gap = found.differences["truth", "guess"]["f1"]
    assert_allclose(gap.estimate, 1 - np.nanmean(dice_of_images()), 1e-5)
    assert found.scores["guess"]["f1"].n_units == 11
    assert found.scores["truth"]["f1"].n_units == MASKS.any(axis=(1, 2)).sum() < 11
    assert 0 < gap.low < gap.estimate < gap.high


@pytest.mark.plumbing
def test_models_are_paired_by_the_ids_of_their_units_whatever_their_rows():
    first = {"v": P + USER, "user": USER, "team": USER // 3}
    rows = np.random.default_rng(1).permutation(np.append(np.arange(ROWS), np.arange(50)))
    second = {name: x[rows] for name, x in first.items()} | {"v": first["v"][rows] + 0.5}
    by_user = jm.mean_over(jm.on(jm.mean, "v"), "user")
    compare = partial(jm.compare, 0, by_user, None, n_resamples=200)
    for design in ({}, {"groups": "team"}, {"strata": "team"}):
        board = compare({"a": first, "b": second}, **design)
        for name, table in {"a": first, "b": second}.items():
            assert_allclose(board.scores[name]["mean"].estimate, by_user(table), 1e-6)
        alone = jm.bootstrap(0, by_user, first, n_resamples=200, **design)
        assert_allclose(board.scores["a"]["mean"].replicates, alone.replicates, 1e-5)
        assert board.differences["b", "a"]["mean"].std_error < 0.02

    with pytest.raises(ValueError, match="Model 'a' has 0 in 'user', but model 'b' has not"):
        compare({"a": first, "b": first | {"user": USER + 1}})
    with pytest.raises(ValueError, match="'user' and groups go together differently"):
        compare({"a": first, "b": first | {"team": USER % 10}}, groups="team")
    in_jit = jax.jit(lambda b: compare({"a": first, "b": b}).scores["b"]["mean"].estimate)
    assert_allclose(in_jit(first), by_user(first), 1e-6)
    assert np.isnan(in_jit({name: x[::-1] for name, x in first.items()}))


@pytest.mark.plumbing
def test_rows_as_units_accumulate_with_no_capacity():
    acc = jm.Accumulator.create([DICE], MASKS, GUESSES)
    for rows in np.split(np.arange(12), [1, 8]):
        acc = acc.update(MASKS[rows], GUESSES[rows])
    assert_allclose(acc.compute()["f1"], np.nanmean(dice_of_images()), 1e-6)


@pytest.mark.plumbing
def test_named_units_span_batches_and_accumulators():
    """Each batch numbers its strings in its own way, and they must still find one another."""
    table = CLICKS | {"user": np.char.add("user ", USER.astype(str))}
    empty = jm.Accumulator.create([BY_USER], table, capacity=ROWS)
    first, second, third = (
        {name: x[rows] for name, x in table.items()} for rows in np.split(np.arange(ROWS), 3)
    )
    acc = empty.update(first).update(second).merge(empty.update(third))
    assert_allclose(acc.compute()["auroc"], np.nanmean(AUROCS), 1e-6)


@pytest.mark.plumbing
def test_groups_that_split_a_unit_give_nan_where_nothing_can_be_raised():
    by_user = jm.mean_over(jm.on(jm.mean, "p"), "user")

    @jax.jit
    def estimate(table, groups):
        options = {"n_resamples": 2, "method": "percentile"}
        return jm.bootstrap(0, by_user, table, groups=groups, **options).estimate

    assert_allclose(
        estimate(CLICKS, USER // 3), np.mean(np.bincount(USER, P) / np.bincount(USER)), 1e-6
    )
    assert np.isnan(estimate(CLICKS, np.arange(ROWS) // 3))


def by(ids):
    return BY_USER({"y": Y[:3], "p": P[:3], "user": ids})


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: by(["a", None, "b"]), "'user' has a missing value.*row 1.*mask="),
        (lambda: by([1, np.nan, 2]), "'user' has a missing value.*row 1.*mask="),
        (lambda: by([0.5, 1.0, 1.0]), r"'user' holds floats.*astype\(int\)"),
        (lambda: by(jnp.ones(3)), r"'user' holds floats.*astype\(int\)"),
        (lambda: by(np.zeros((3, 2), int)), "one id for each row"),
        (lambda: jm.mean_over(jm.auroc, "user"), r"auroc reads no table.*mean_over\(on\(auroc"),
        (lambda: jm.ndcg(Y, P), "use jaxmetrics.mean_over"),
        (lambda: jm.bootstrap(0, BY_USER, CLICKS, groups=Y), "in 'user' but not in groups.*split"),
        (lambda: jm.bootstrap(0, BY_USER, CLICKS, strata=Y), "in 'user' but not in strata.*split"),
        (lambda: jm.bootstrap(0, BY_USER, CLICKS, block_size=4), "block_size does not work"),
        (
            lambda: jm.Accumulator.create(jm.mean_over(jm.on(jm.mean, "p"), "user"), CLICKS),
            "capacity",
        ),
    ],
)
def test_refusals_name_the_cause_and_the_cure(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("metric", [jm.log_loss, jm.brier, jm.calibration_error])
def test_a_unit_skips_a_label_that_was_not_measured_in_it(metric):
    truth, p = np.ones((2, 2), int), np.array([[0.5, 0.5], [0.25, np.nan]])
    loss = {jm.log_loss: -np.log(p), jm.brier: (1 - p) ** 2, jm.calibration_error: 1 - p}[metric]
    by_row = jm.mean_over(partial(metric, multilabel=True))
    assert_allclose(by_row(truth, p, mask=~np.isnan(p)), loss[:, 0].mean(), 1e-6)


def test_an_accumulator_takes_lists_of_float64_scores_unless_float32_would_tie_them():
    table = {"grade": [1, 0, 0, 1], "score": np.array([0.9, 0.1, 0.6, 0.3]), "query": [0, 0, 1, 1]}
    table["classes"] = np.array([[0.1, 0.7, 0.2]] * 4)
    metrics = [jm.on(jm.mrr, "grade", "score"), jm.on(jm.top_k_accuracy, "grade", "classes", k=2)]
    acc = jm.Accumulator.create([jm.mean_over(x, "query") for x in metrics], table, capacity=8)
    assert acc.update(table).scalars() == {"mrr": 0.75, "top_k_accuracy": 0.5}
    with pytest.raises(ValueError, match=r"only float64 tells apart.*Cast"):
        acc.update(table | {"score": 1 - 1e-12 * table["score"]})


SPEND = rng.choice([0, 0.001, 0.004, 0.02], USERS)
SPENDERS = CLICKS | {"spend": SPEND[USER]}
BY_SPEND = jm.mean_over(AUROC, "user", weight="spend")


def test_users_that_weigh_nothing_are_no_units_and_small_weights_narrow_no_interval():
    counted = ~np.isnan(AUROCS) & (SPEND > 0)
    found = jm.bootstrap(0, BY_SPEND, SPENDERS)
    acc = jm.Accumulator.create(BY_SPEND, SPENDERS, capacity=ROWS, n_resamples=999, key=0)
    accumulated = acc.update(SPENDERS).intervals()["auroc"]
    expected = np.average(AUROCS[counted], weights=SPEND[counted])
    assert_allclose([found.estimate, accumulated.estimate], expected, 1e-6)
    assert found.n_units == counted.sum()
    assert_allclose(accumulated.high - accumulated.low, found.high - found.low, 0.25)


def test_a_weight_that_varies_within_a_unit_is_refused_or_nan():
    varying = SPENDERS | {"spend": np.where(np.arange(ROWS) == 7, 5, SPEND[USER])}
    with pytest.raises(ValueError, match=r"'spend' is both .* within one id of 'user'"):
        BY_SPEND(varying)
    assert np.isnan(jax.jit(BY_SPEND)(varying))
    assert np.isfinite(BY_SPEND(varying, mask=np.arange(ROWS) != 7))


def test_a_unit_has_a_weight_of_its_own_in_each_slice():
    day = np.arange(ROWS) % 3
    table = CLICKS | {"day": day, "spend": np.choose(day, [USER, 1, np.arange(ROWS)])}
    first, second = (np.ma.masked_invalid(aurocs_of_users(day == i)) for i in (0, 1))
    expected = np.ma.average(first, weights=range(USERS)), second.mean()
    assert_allclose(jm.per(BY_SPEND, "day", [0, 1])(table), expected, 1e-6)


@pytest.mark.parametrize(
    ("metric", "weight", "message"),
    [
        (AUROC, SPEND[USER], "the name of an entry"),
        (jm.auroc, "spend", "the name of an entry"),
        (AUROC, "debt", "'debt' has a negative weight"),
        (AUROC, "pair", "one weight for each row"),
    ],
)
def test_bad_weights_of_units_are_refused(metric, weight, message):
    with pytest.raises(ValueError, match=message):
        jm.mean_over(metric, weight=weight)(CLICKS | {"debt": -P, "pair": np.ones((ROWS, 2))})
