"""A value for each slice: which slices there are, and what each entry point makes of them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import metrics as sk

import jaxmetrics as jm
from tests.helpers import oracles

rng = np.random.default_rng(0)
ROWS = 240
Y = (rng.random(ROWS) < 0.4).astype(int)
P = special.expit(rng.normal(Y - 0.5)).round(2).astype(np.float32)
CODES = rng.choice(3, ROWS, p=[0.7, 0.2, 0.1])
NAMES = ["wiki", "code", "math"]
TABLE = {
    "y": Y,
    "p": P,
    "code": CODES,
    "domain": np.array(NAMES)[CODES],
    "sex": np.arange(ROWS) % 2,
}
NUMBERS = {name: x for name, x in TABLE.items() if name != "domain"}
MEAN, AUROC, RECALL = jm.on(jm.mean, "p"), jm.on(jm.auroc, "y", "p"), jm.on(jm.recall, "y", "p")
MEANS = np.array([P[i == CODES].mean() for i in range(3)])


def aurocs(p=P, weights=None):
    weights = np.ones(ROWS) if weights is None else weights
    return [sk.roc_auc_score(Y, p, sample_weight=weights * (i == CODES)) for i in range(3)]


def next_tokens(domains):
    tokens = np.random.default_rng(1)
    return {
        "labels": tokens.integers(5, size=(8, 6)),
        "logits": tokens.normal(size=(8, 6, 5)).astype(np.float32),
        "domain": tokens.integers(3, size=domains),
    }


PERPLEXITY = jm.on(jm.perplexity, "labels", "logits", from_logits=True)


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("ids", "values", "expected"),
    [
        (TABLE["domain"], None, MEANS[[1, 2, 0]]),
        (-10 * CODES, None, MEANS[::-1]),
        (
            pd.Categorical(TABLE["domain"], ["math", "unused", "wiki", "code"]),
            None,
            MEANS[[2, 0, 1]],
        ),
        (TABLE["domain"], ["math", "law", "wiki"], [MEANS[2], np.nan, MEANS[0]]),
        (CODES, NAMES, MEANS),
        (CODES - 1, NAMES, [*MEANS[1:], np.nan]),
        (CODES + 2**40, [2**40 + 2, 2, 2**40], [MEANS[2], np.nan, MEANS[0]]),
        (jnp.asarray(CODES - 1, jnp.int8), NAMES, [*MEANS[1:], np.nan]),
        (jnp.asarray(CODES), [2, 7, 0], [MEANS[2], np.nan, MEANS[0]]),
        (jnp.asarray(CODES), {"math": 2, "law": 7, "wiki": 0}, [MEANS[2], np.nan, MEANS[0]]),
        (CODES, {"math": 2, "law": 7, "wiki": 0}, [MEANS[2], np.nan, MEANS[0]]),
        (TABLE["domain"], {"code": "wiki", "wiki": "code", 3: "math"}, MEANS),
        (CODES, ["0", "1", "more"], MEANS),
        (CODES, dict.fromkeys(NAMES).keys(), MEANS),
        ((CODES + 1).astype(str), ["1", "2", "3"], MEANS),
        (CODES == 0, ["other", "wiki", "none"], [P[CODES > 0].mean(), MEANS[0], np.nan]),
    ],
)
def test_which_slices_there_are_and_in_what_order(ids, values, expected):
    assert_allclose(jm.per(MEAN, "ids", values)({"p": P, "ids": ids}), expected, 1e-6)


@pytest.mark.plumbing
def test_masked_rows_make_no_slice_and_may_have_no_id():
    ids = np.append(TABLE["domain"], ["law", None])
    table, mask = {"p": np.append(P, P[:2]), "ids": ids}, np.arange(ROWS + 2) < ROWS
    assert_allclose(jm.per(MEAN, "ids")(table, mask=mask), MEANS[[1, 2, 0]], 1e-6)


@pytest.mark.parametrize("domains", [(8,), (8, 6)], ids=["sequences", "tokens"])
def test_ids_may_have_any_leading_part_of_the_truth_s_shape(domains):
    batch, real = next_tokens(domains), np.arange(6) < np.arange(2, 10)[:, None]
    chances = special.softmax(batch["logits"].astype(float), axis=-1)
    losses = -np.log(np.take_along_axis(chances, batch["labels"][..., None], -1)[..., 0])
    expected = [
        np.exp(losses[real & (batch["domain"].reshape(8, -1) == i)].mean()) for i in range(3)
    ]
    assert_allclose(jm.per(PERPLEXITY, "domain")(batch, mask=real), expected, 1e-5)


def test_classes_are_those_of_all_the_rows():
    table = {"y": list("abcabb"), "p": list("abbaab"), "site": [0, 0, 0, 1, 1, 1]}
    recalls = jm.per(jm.on(jm.recall, "y", "p", average=None), "site")
    assert_allclose(recalls(table), [[1, 1, 0], [1, 0.5, np.nan]])


def test_a_zero_denominator_is_nan_unless_the_caller_says_what_it_is():
    table = {"y": [1, 1, 0, 0], "p": [1, 0, 0, 1], "site": [0, 0, 1, 1]}
    recalls = jm.per(RECALL, "site", range(3))
    assert_array_equal(recalls(table), [0.5, np.nan, np.nan])
    assert_array_equal(recalls(table, zero_division=0.0), [0.5, 0, np.nan])


def test_slices_nest_and_are_derived_from():
    nested = jm.per(jm.per(AUROC, "code", [0, 1]), "sex")
    expected = np.array([aurocs(weights=TABLE["sex"] == i)[:2] for i in range(2)])
    assert_allclose(nested(TABLE), expected, 1e-6)

    recalls = [sk.recall_score(Y, P > 0.5, sample_weight=i == CODES) for i in range(3)]
    gap = jm.derive("gap", lambda x: x.max() - x.min(), jm.per(RECALL, "domain"))
    assert_allclose(gap(TABLE), np.ptp(recalls), 1e-5)
    doubled = jm.per(jm.derive("twice", lambda x: 2 * x, RECALL), "code")
    assert_allclose(doubled(TABLE), 2 * np.array(recalls), 1e-6)


def test_bounds_on_auroc_by_slice():
    _, low, high = jm.per(jm.on(jm.binned_auroc, "y", "p"), "code")(TABLE)
    assert np.all((low <= np.array(aurocs())) & (np.array(aurocs()) <= high) & (high < low + 0.05))


@pytest.mark.plumbing
def test_an_empty_slice_leaves_the_gradients_of_the_others_alone():
    errors = jm.per(jm.on(jm.rmse, "y", "p"), "code", [0, 7])
    slopes = jax.jit(jax.grad(lambda p: errors(NUMBERS | {"p": p})[0]))(P)
    error = np.where(CODES == 0, P - Y, 0)
    assert_allclose(slopes, error / np.sqrt((error**2).sum() * (CODES == 0).sum()), 1e-5)


def test_each_entry_s_interval_is_that_of_its_slice_alone():
    """A slice with no mistake has replicates that are all 1, so only its own size can widen it."""
    table = TABLE | {"decided": np.where(CODES == 2, Y, P > 0.5)}
    metrics = [jm.on(jm.recall, "y", "decided"), MEAN]
    found = jm.bootstrap(0, [jm.per(x, "code", NAMES) for x in metrics], table)
    assert list(found) == ["recall", "mean"]
    assert found["recall"].entry_names == tuple(NAMES)
    for code in range(3):
        alone = jm.bootstrap(1, metrics, table, mask=code == CODES)
        for name, expected in alone.items():
            own = jax.tree.map(lambda x, code=code: np.asarray(x)[..., code], found[name])
            assert own.n_units == expected.n_units == (code == CODES).sum()
            room = 0.06 * (expected.high - expected.low)
            assert_allclose([own.low, own.high], [expected.low, expected.high], atol=room)
    assert found["recall"].low[2] < 0.8


@pytest.mark.plumbing
def test_models_are_compared_within_each_slice():
    other = np.where(CODES == 0, P, 1 - P)
    models = {"a": {"p": P}, "b": {"p": other}}
    truth = {"y": Y, "code": CODES}
    found = jm.compare(0, {"auroc": jm.per(AUROC, "code")}, truth, models, n_resamples=200)
    gaps = found.differences["b", "a"]["auroc"]
    assert_allclose(gaps.estimate, np.subtract(aurocs(other), aurocs()), atol=1e-6)
    assert not gaps.replicates[:, 0].any(), "the models are equal there, and the draws are paired"
    assert gaps.p_value[0] == 1 and gaps.p_value[1] < 0.05


@pytest.mark.plumbing
def test_an_accumulator_names_its_slices_and_needs_capacity_only_for_ranks():
    by_domain = jm.per(MEAN, "domain", [*NAMES, "law"])
    acc = jm.Accumulator.create([by_domain], TABLE)
    for rows in np.split(np.argsort(CODES), 3):  # Most batches lack some slices.
        acc = acc.update({name: x[rows] for name, x in TABLE.items()})
    found = acc.scalars()
    assert list(found) == ["mean/wiki", "mean/code", "mean/math", "mean/law"]
    assert_allclose(list(found.values()), [*MEANS, np.nan], 1e-6)
    with pytest.raises(ValueError, match="capacity"):
        jm.Accumulator.create([jm.per(AUROC, "domain", NAMES)], TABLE)


@pytest.mark.plumbing
def test_an_accumulator_reads_values_by_the_type_of_each_batch_s_ids():
    def accumulated(ids, values):
        batch = {"p": P, "ids": ids}
        return jm.Accumulator.create(jm.per(MEAN, "ids", values), batch).update(batch)

    by_name = accumulated(CODES, {"math": 2, "wiki": 0})
    assert by_name.scalars() == pytest.approx({"mean/math": MEANS[2], "mean/wiki": MEANS[0]})
    digits = accumulated((CODES + 1).astype(str), ["3", "1"])
    assert digits.scalars() == pytest.approx({"mean/3": MEANS[2], "mean/1": MEANS[0]})
    with pytest.raises(ValueError, match="'3' would name 0"):
        digits.update({"p": P, "ids": CODES + 1})

    listed = accumulated(CODES, ["math", "wiki"])
    with pytest.raises(ValueError, match="differ in metrics"):
        listed.merge(by_name)
    assert listed.merge(accumulated(CODES, {"math": 0, "wiki": 1})).scalars() == listed.scalars()


def length_of(function, *arrays):
    """The operations of its program, with those of every function and loop inside it."""
    return jax.jit(function).lower(*arrays).as_text().count("stablehlo.")


def updated(slices, batch):
    metrics = [PERPLEXITY, jm.on(jm.accuracy, "labels", "logits")]
    metrics = [jm.per(metric, "domain", range(slices)) for metric in metrics]
    return jm.Accumulator.create(metrics, batch).update(batch)


def resampled(slices, table):
    return jm.bootstrap(0, jm.per(AUROC, "code", range(slices)), table, n_resamples=64, batch=8)


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("work", "table"),
    [(updated, next_tokens((8,))), pytest.param(resampled, NUMBERS, marks=pytest.mark.slow)],
)
def test_a_program_is_as_long_for_200_slices_as_for_4(work, table):
    few, many = (length_of(partial(work, slices), table) for slices in (4, 200))
    # Slices are filled up to whole blocks, and a scan takes a further step for 4 times the blocks.
    assert 100 < many <= (1.05 * few if work is resampled else few)


def by(ids, values=None, metric=MEAN):
    return jm.per(metric, "ids", values)({"p": P[:3], "ids": ids})


@pytest.mark.plumbing
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: by(["a", None, "b"]), "'ids' has a missing value.*row 1.*mask="),
        (lambda: by(["a", None, "b"], ["a"]), "'ids' has a missing value.*row 1.*mask="),
        (lambda: by([1, np.nan, 2]), "'ids' has a missing value.*row 1.*mask="),
        (lambda: by(np.array([1.0, 2.5, 2.0])), r"'ids' holds floats.*into bins"),
        (lambda: by(np.array([1.0, 2.0, 2.0**53])), "too large for float64 to tell"),
        (lambda: by(np.float32([1, 2, 2**24])), "too large for float32 to tell"),
        (lambda: by([1, 2, 3], ["1", "2", "3"]), "'1' would name 0.*dict of name to id"),
        (lambda: by(jnp.arange(3), ["0", "2", "many"]), "'2' would name 1"),
        (lambda: by([1.0, 2.0, 3.0], ["1.0", "2.0"]), "'1.0' would name 0"),
        (lambda: by([0, 1, 2], {"wiki", "code"}), "a set, which has no order"),
        (lambda: by([0, 1, 2], {"wiki": 1, "code": 1}), "lists a slice twice"),
        (lambda: by([0, 1, 2], {"wiki": [0, 1]}), "each slice one id"),
        (lambda: by(list("abb"), {"a": 0, "b": 1}), "holds strings.*every slice would be empty"),
        (lambda: by(np.arange(3).astype("M8[D]"), ["1970-01-01"]), "holds dates.*empty"),
        (lambda: by(jnp.ones(3), [1]), r"'ids' holds floats.*astype\(int\)"),
        (lambda: by(jnp.arange(3)), r"from a JAX array.*values=\[...\]"),
        (lambda: by(jnp.arange(3), [0, "a"]), "values must list integers"),
        (lambda: by([0, 1]), "'ids' has 2"),
        (lambda: by(np.zeros((3, 2), int)), "'ids' has shape .*leading part"),
        (lambda: by([0, 1, 2], [0, 0]), "lists a slice twice"),
        (lambda: by([0, 1, 2], "abc"), "values must list the slices"),
        (lambda: by([0, 1, 2], []), "number of slices"),
        (lambda: by([0, 1, 2], metric=jm.on(jnp.median, "p")), "no sample_weight parameter"),
        (lambda: by([0, 1, 2], range(60_000), jm.per(MEAN, "ids", range(60_000))), "limit is"),
        (lambda: jm.per(jm.auroc, "site"), r"auroc reads no table.*per\(on\(auroc"),
        (lambda: jm.per(MEAN, CODES), "name of a table's entry"),
        (lambda: jm.per(MEAN, "site")(TABLE), "'site'"),
        (lambda: jm.Accumulator.create(jm.per(MEAN, "code"), TABLE), r"accumulator.*values=\["),
    ],
)
def test_refusals_name_the_cause_and_the_cure(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_slices_of_negative_numbers():
    table = {"x": [-1.0, -2, -3, -4, 10, 20, 30, 40], "y": [1, 1, 0, 0] * 2, "g": [0] * 4 + [1] * 4}
    middle, threshold = jm.on(jm.interquartile_mean, "x"), jm.on(jm.choose_threshold, "y", "x")
    assert_allclose(jm.per(middle, "g")(table), [-2.5, 25])
    assert_allclose(jm.mean_over(middle, "g")(table), 11.25)
    assert_allclose(jm.per(threshold, "g")(table), [-2.5, 40])


def test_a_slice_that_a_resample_misses_is_undefined_whatever_the_metric_would_fill_in():
    group = np.arange(400) // 10
    table = {"y": np.ones(400, int), "p": (np.arange(400) % 10 > group % 3) * 1, "g": group < 3}
    recall = jm.on(jm.recall, "y", "p", zero_division=0)
    metrics = {"bound": recall, "derived": jm.derive("filled", jnp.nan_to_num, recall)}
    by_slice = {name: jm.per(x, "g") for name, x in metrics.items()}
    for found in jm.bootstrap(0, by_slice, table, groups=group, n_resamples=999).values():
        assert 20 < found.n_undefined[1] < 80
        assert np.nanmin(found.replicates[:, 1]) == pytest.approx(0.7)


def test_an_empty_slice_has_no_total_however_it_is_wrapped():
    table = {"x": [1.0, 2.0, 4.0], "site": [0, 0, 1], "sex": [0, 1, 0]}
    by_sex = jm.per(jm.on(jm.total, "x"), "sex")
    assert_array_equal(jm.per(by_sex, "site")(table), [[1, 2], [4, np.nan]])
    assert_array_equal(jm.mean_over(by_sex, "site")(table), [2.5, 2])


def test_slices_of_unlike_scales_are_as_they_are_alone():
    """The squares of the small values, and the products of the small weights, are out of range."""
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    plain = {"x": x, "y": x + y, "positive": x > 0, "weight": 1 + (y > 0)}
    units = {"x": [2.0**70, 2.0**-64], "y": [2.0**70, 2.0**-64], "weight": [2.0**-45, 2.0**45]}
    table = {name: np.outer(units.get(name, [1, 1]), x).ravel() for name, x in plain.items()}
    table["slice"] = np.arange(40) // 20
    reads = dict.fromkeys(["rmse", "r2", "pearson", "kendall"], ("x", "y"))
    for name, names in (reads | {"std": ["x"], "auroc": ["positive", "y"]}).items():
        values = jm.per(jm.on(getattr(jm, name), *names), "slice")(table, sample_weight="weight")
        alone = getattr(oracles, name)(*(plain[x] for x in names), plain["weight"])
        unit = np.array(units["x"] if name in ("rmse", "std") else [1, 1])
        assert_allclose(values, alone * unit, 1e-5, err_msg=name)


@pytest.mark.parametrize("cell", [list, np.array])
def test_a_frame_may_list_the_slice_of_each_token(cell):
    frame = pd.DataFrame({"x": [[1.0, 2.0], [4.0, 6.0]], "g": [cell(["a", "b"]), cell(["b", "b"])]})
    assert_array_equal(jm.per(jm.on(jm.mean, "x", pooled=True), "g")(frame), [1, 4])


@pytest.mark.slow
def test_a_slice_of_a_metric_that_joins_slices_rests_on_its_own_rows():
    """Only one sex is read by the first part, and the sum is the plain mean."""
    first = jm.derive("first", lambda x, whole: 0 * x[0] + whole, jm.per(MEAN, "sex", [0]), MEAN)
    gap = jm.derive("gap", jnp.ptp, jm.per(MEAN, "sex", [0, 1]))
    metrics = {
        k: jm.per(x, "code", range(3))
        for k, x in {"mean": MEAN, "first": first, "gap": gap}.items()
    }
    intervals = jm.bootstrap(0, metrics, NUMBERS, n_resamples=99)
    assert_allclose(intervals["first"].high, intervals["mean"].high, 1e-5)
    assert_array_equal(intervals["gap"].n_units, np.bincount(CODES))
    acc = jm.Accumulator.create({"gap": metrics["gap"]}, NUMBERS, n_resamples=99, key=0)
    assert_array_equal(acc.update(NUMBERS).intervals()["gap"].n_units, np.bincount(CODES))
