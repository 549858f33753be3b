"""Ratings against a logistic regression, and what `ratings` reads and refuses."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

import jaxmetrics as jm
from jaxmetrics._src.leaderboards import bradley_terry

POINTS = 400 / np.log(10)
NAMES = np.array(["ant", "bee", "cat", "dog", "eel"])
SIDES = {"first": "a", "second": "b", "outcome": "share"}


def votes(count, skills=(1.5, 0.2, 0, -0.4, -1.3), seed=0):
    """Lopsided and shuffled, with ties, weights and groups."""
    rng, size = np.random.default_rng(seed), len(skills)
    first = rng.choice(size, count, p=np.arange(1, size + 1) / sum(range(size + 1)))
    second = (first + rng.integers(1, size, count)) % size
    wins = rng.random(count) < special.expit(np.take(skills, first) - np.take(skills, second))
    return pd.DataFrame(
        {
            "a": NAMES[first],
            "b": NAMES[second],
            "share": np.where(rng.random(count) < 0.2, 0.5, wins),
            "weight": rng.lognormal(size=count),
            "prompt": rng.integers(60, size=count),
        }
    )


VOTES = votes(600)


def rated(table=VOTES, **options):
    return jm.ratings(0, table, **SIDES | {"n_resamples": 499} | options)


def field(board, name):
    return np.array([getattr(x["rating"], name) for x in board.scores.values()])


def regression(table, weights=1.0):
    names = sorted({*table.a, *table.b})
    x = 1.0 * (table[["a"]].to_numpy() == names) - (table[["b"]].to_numpy() == names)
    both = np.concatenate([weights * table.share, weights * (1 - table.share)])
    fit = LogisticRegression(C=np.inf, fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    # scikit-learn 1.10 prefers alpha to C, and earlier versions lack it.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        fit.fit(np.tile(x[:, 1:], (2, 1)), np.repeat([1, 0], len(x)), both)
    strengths = np.append(0, fit.coef_[0])
    return 1000 + POINTS * (strengths - strengths.mean())


@pytest.fixture(scope="module")
def board():
    return rated()


def test_ratings_are_those_of_a_logistic_regression(board):
    assert list(board.scores) == list(NAMES)
    np.testing.assert_allclose(field(board, "estimate"), regression(VOTES), atol=1e-3)
    for scale in (1, 1e-20):
        weighted = rated(sample_weight=scale * VOTES.weight)
        expected = regression(VOTES, VOTES.weight)
        np.testing.assert_allclose(field(weighted, "estimate"), expected, atol=1e-3)
    soft = VOTES.assign(share=special.expit(VOTES.weight * (VOTES.share - 0.4)))
    np.testing.assert_allclose(field(rated(soft), "estimate"), regression(soft), atol=1e-3)


def test_a_replicate_is_the_fit_to_the_groups_that_the_key_draws():
    many = votes(20_000)
    found = rated(many, groups="prompt", sample_weight="weight")
    draws = jm.resamples(0, len(many), groups=many.prompt)
    for r in (0, 498):
        expected = regression(many, many.weight * np.asarray(draws.counts(r)))
        # The virtual ties move a rating by about its distance from the mean over its votes.
        np.testing.assert_allclose(field(found, "replicates")[:, r], expected, atol=0.3)
    assert "60 groups" in str(found) and field(found, "std_error").min() > 2


@pytest.mark.parametrize("count", [600, 50_000], ids=["vote by vote", "in bundles"])
def test_standard_errors_are_the_sandwich_formulas(count):
    table = VOTES if count == len(VOTES) else votes(count).assign(weight=lambda x: 1 + x.prompt % 2)
    weights = np.ones(count) if table is VOTES else table.weight.to_numpy()
    found = rated(table, sample_weight=weights)
    x = 1.0 * (table[["a"]].to_numpy() == NAMES) - (table[["b"]].to_numpy() == NAMES)
    p = special.expit(x @ regression(table, weights) / POINTS)
    bread = np.linalg.pinv((x.T * weights * p * (1 - p)) @ x, 1e-10)
    meat = (x.T * (weights * (table.share.to_numpy() - p)) ** 2) @ x
    covariance = POINTS**2 * bread @ meat @ bread
    errors = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(field(found, "std_error"), errors, 0.1)
    bias = field(found, "replicates").mean(axis=1) - field(found, "estimate")
    assert (abs(bias) < 0.25 * errors).all()

    gap = found.differences["bee", "cat"]["rating"]
    error = np.sqrt(covariance[1, 1] + covariance[2, 2] - 2 * covariance[1, 2])
    assert gap.std_error == pytest.approx(error, rel=0.1)
    assert gap.p_value == pytest.approx(
        2 * stats.norm.sf(abs(gap.estimate / gap.std_error)), abs=5e-3
    )
    assert gap.high - gap.low == pytest.approx(2 * 1.96 * float(gap.std_error), rel=0.01)
    replicates = field(found, "replicates")
    np.testing.assert_allclose(gap.replicates, replicates[1] - replicates[2], atol=1e-3)


def test_bundles_are_drawn_as_poisson_counts():
    means = np.repeat(np.array([0, 1, 7, 64], np.int32), 50_000)
    counts = np.asarray(bradley_terry._poisson(jax.random.key(0), means)).reshape(4, -1)
    for mean, drawn in zip(means[::50_000], counts, strict=True):
        shares = np.bincount(drawn, minlength=150).cumsum() / len(drawn)
        np.testing.assert_allclose(shares, stats.poisson.cdf(range(150), mean), atol=0.007)


def test_a_long_chain_with_one_weak_link_is_fitted_in_every_resample():
    """Each of 30 models meets only the next, and wins 3 of 4. One pair has 4 votes for 4,000."""
    link = np.repeat(range(29), np.where(np.arange(29) == 14, 4, 4000))
    found = rated({"a": link, "b": link + 1, "share": np.arange(len(link)) % 4 > 0}, anchor=0)
    expected = 1000 - 400 * np.log10(3) * np.arange(30)
    np.testing.assert_allclose(field(found, "estimate"), expected, atol=2e-3)
    assert not field(found, "n_undefined").any()
    weak, strong = (found.differences[i, i + 1]["rating"] for i in (14, 15))
    assert weak.low < 0 < strong.low
    assert strong.std_error == pytest.approx(POINTS / np.sqrt(750), rel=0.1)


def test_an_anchor_moves_the_scale_and_no_difference(board):
    anchored = rated(anchor="cat")
    cat = anchored.scores["cat"]["rating"]
    assert cat.estimate == cat.low == cat.high == 1000
    gap = board.differences["ant", "cat"]["rating"]
    np.testing.assert_allclose(anchored.scores["ant"]["rating"].low, 1000 + gap.low, 1e-5)
    same = anchored.differences["ant", "cat"]["rating"]
    np.testing.assert_allclose(same.p_value, gap.p_value, 1e-4)


def test_tests_follow_the_options_of_compare(board):
    p = np.array([x["rating"].p_value for x in board.differences.values()])
    adjusted = np.array([x["rating"].p_adjusted for x in board.differences.values()])
    assert adjusted[p.argmin()] == pytest.approx(10 * p.min(), rel=1e-5)
    assert board.ranks["ant"]["rating"].high == 1
    found = rated(baseline="dog", alternative="greater", correction=None, confidence_level=0.975)
    gain, both = (x.differences["cat", "dog"]["rating"] for x in (found, board))
    assert len(found.differences) == 4 and gain.high == np.inf
    assert gain.low == pytest.approx(float(both.low), abs=1e-3)
    assert gain.p_adjusted == pytest.approx(float(both.p_value) / 2, rel=1e-4)


def test_a_model_that_never_loses_has_a_finite_rating_a_note_and_no_false_finding():
    others = VOTES[(VOTES.a != "ant") & (VOTES.b != "ant")]
    lucky = pd.DataFrame({"a": "ant", "b": ["bee", "cat", "bee"], "share": 1.0})
    found = rated(pd.concat([others, lucky]))
    estimates = field(found, "estimate")
    assert np.isfinite(field(found, "high")).all() and estimates.argmax() == 0
    assert "Never lost: ant." in str(found) and "Never lost: ant." in found.to_latex()
    assert found.differences["ant", "bee"]["rating"].p_value > 0.2
    np.testing.assert_allclose(np.diff(estimates[1:]), np.diff(regression(others)), atol=2)
    assert "virtual" not in str(rated())


def test_one_sided_results_count_by_the_group_and_not_by_the_vote():
    def gap(groups):
        table = {"a": ["x"] * 300, "b": ["y"] * 300, "share": [True] * 300}
        return rated(table, groups=np.arange(300) % groups).differences["x", "y"]["rating"]

    few, many = gap(3), gap(30)
    assert few.estimate == pytest.approx(400 * np.log10(3.5 / 0.5)) and few.p_value > 0.25
    assert many.estimate == pytest.approx(400 * np.log10(30.5 / 0.5)) and many.p_value < 0.01
    assert np.isnan(gap(1).low)


def test_a_model_that_one_group_has_rated_makes_the_mean_uncertain():
    """x and y tie over 400 groups. Whatever z's one voter says moves x by a third as much."""
    table = {"a": ["x"] * 400 + ["y"] * 400, "b": ["y"] * 400 + ["z"] * 400}
    table["share"] = np.r_[np.arange(400) % 2, np.arange(400) % 4 > 0]
    groups = np.minimum(np.arange(800), 400)
    about_the_mean, anchored = (
        rated(table, groups=groups, anchor=anchor).scores["x"]["rating"] for anchor in (None, "y")
    )
    assert about_the_mean.estimate == pytest.approx(1000 + POINTS * np.log(3) / 3, abs=0.1)
    assert about_the_mean.low < 900 and anchored.low > 900


def test_a_gap_between_two_pools_rests_on_the_groups_that_link_them():
    def gaps(links):
        table = {"a": list("w" * 200 + "y" * 200 + "w" * 60), "b": list("x" * 200 + "z" * 200)}
        table["b"] += ["y"] * 60
        table["share"] = np.r_[np.arange(400) % 2, np.arange(60) >= 12]
        board = rated(table, groups=np.r_[np.arange(400), 400 + np.arange(60) % links])
        return board.differences["w", "y"]["rating"], board.differences["w", "x"]["rating"]

    (by_one, within_a_pool), (by_two, _), (by_many, _) = map(gaps, (1, 2, 60))
    assert np.isnan(by_one.p_value) and by_two.p_value > 0.1 and by_many.p_value < 0.001
    assert -100 < within_a_pool.low < 0 < within_a_pool.high < 100


def winners(x):
    return np.select([x.share == 1, x.share == 0], [x.a, x.b], "Tie (both bad)")


def numbered(x):
    x = x.assign(a=NAMES.searchsorted(x.a), b=NAMES.searchsorted(x.b))
    return x.assign(share=x.a.where(x.share == 1, x.b).astype(object).mask(x.share == 0.5, "tie"))


@pytest.mark.plumbing
@pytest.mark.parametrize(
    "held",
    [
        lambda x: x.assign(share=winners(x)),
        lambda x: x.assign(share=x.share.map({1: "a", 0: "b", 0.5: "tie"})).astype("category"),
        lambda x: x.assign(share=x.a.astype(object).where(x.share == 1, x.share)),
        lambda x: x.assign(a=x.b, b=x.a, share=1 - x.share),
        numbered,
        lambda x: {name: x[name].tolist() for name in x},
        pl.from_pandas,
        pa.Table.from_pandas,
    ],
    ids=["names", "sides", "mixed", "swapped", "numbered", "lists", "polars", "arrow"],
)
def test_any_table_and_any_form_of_outcome_give_the_same_result(board, held):
    found = rated(held(VOTES))
    for name in ("estimate", "low"):
        np.testing.assert_array_equal(field(found, name), field(board, name))


@pytest.mark.plumbing
def test_masked_rows_may_hold_anything(board):
    junk = pd.DataFrame({"a": ["fox", None], "b": ["fox", "ant"], "share": [7, None]})
    table = pd.concat([junk, VOTES], ignore_index=True)
    assert rated(table, mask=table.index > 1).to_dict() == board.to_dict()


def changed(row, **values):
    return VOTES.assign(
        **{k: VOTES[k].astype(object).mask(VOTES.index == row, x) for k, x in values.items()}
    )


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (changed(7, share="draw"), {}, "'share' is 'draw' in row 7.*starts with \"tie\""),
        (changed(7, share=2), {}, "'share' is 2 in row 7.*from 0 to 1"),
        (changed(7, a="ant", b="bee", share="cat"), {}, "'cat' in row 7, a vote between 'ant'"),
        (changed(7, share=None), {}, "'share' has a missing value.*row 7"),
        (changed(9, a="bee", b="bee"), {}, "Row 9 sets 'bee' against itself.*mask="),
        (changed(9, a="fox", b="gnu"), {}, "No chain of votes joins 'fox', 'gnu' to 'ant', "),
        (changed(9, a="fox"), {"sample_weight": VOTES.index != 9}, "No chain.*'fox'"),
        ({"a": [0, 0], "b": [1, 1], "share": [1, 0]}, {}, "could name the winner.*booleans"),
        ({"a": ["b"], "b": ["a"], "share": ["a"]}, {}, "could name the winner"),
        ({"a": [5, 2, 1], "b": [2, 5, 2], "share": [5, 1, 1]}, {}, "is 1 in row 1"),
        ({"a": ["tiex", "y"], "b": ["y", "z"], "share": ["tiex"] * 2}, {}, "'tiex' in row 1"),
        (VOTES, {"anchor": "fox"}, "anchor is 'fox'.*'ant'"),
        (VOTES, {"baseline": "fox"}, "baseline is 'fox'"),
        (VOTES, {"first": VOTES.a}, "first takes the name"),
        (VOTES, {"outcome": "winner"}, "no entry 'winner'"),
        (VOTES, {"groups": [0, 1]}, "groups has 2 rows"),
        (VOTES, {"sample_weight": -VOTES.weight}, "negative weight"),
        (VOTES[:0], {}, "no vote"),
        (VOTES.to_numpy(), {}, "one table"),
    ],
)
def test_bad_input_is_explained(table, options, message):
    with pytest.raises(ValueError, match=message):
        rated(table, **options)


@pytest.mark.plumbing
def test_it_prints_best_first_and_survives_pickling_and_jit():
    board = rated(VOTES.replace({"ant": "zebra"}))
    ranks, names = zip(*(row.split()[:2] for row in str(board).splitlines()[1:6]), strict=True)
    assert ranks == tuple("12345") and names[0] == "zebra"
    assert list(names) == np.array([*board.scores])[np.argsort(-field(board, "estimate"))].tolist()
    assert str(pickle.loads(pickle.dumps(board))) == str(board) == str(jax.jit(lambda x: x)(board))
    assert len(board.to_pandas()) == 5 + 10
