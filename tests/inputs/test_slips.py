"""Ordinary slips keep their values, and warn with the cause and the cure.

The tests turn warnings into errors, so most of these calls stop before they compile anything.
"""

import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm
from tests.helpers import entry_points

pytestmark = pytest.mark.plumbing

RNG = np.random.default_rng(0)
ROWS = 200
TRUTH = (RNG.random(ROWS) < 0.4).astype(int)
SEEDS = 1 / (1 + np.exp(-RNG.normal(1.5 * TRUTH[:, None] - 0.7, size=(ROWS, 3))))
Y, P = pd.Series(TRUTH), pd.Series(SEEDS[:, 0])
ORDER = RNG.permutation(ROWS)
REORDERED = r"in another order.*\.reindex"


def reordered(values):
    return pd.Series(values).iloc[ORDER]


def test_series_in_another_order_are_matched_by_position():
    with pytest.warns(UserWarning, match=REORDERED):
        value = jm.auroc(Y, reordered(P))
    assert value == jm.auroc(TRUTH, SEEDS[ORDER, 0]) != jm.auroc(Y, P)


def test_series_in_one_order_or_with_other_labels_are_no_slip():
    expected = jm.auroc(TRUTH, SEEDS[:, 0])
    assert jm.auroc(reordered(Y), reordered(P)) == pytest.approx(expected)
    assert jm.auroc(Y, P.set_axis(P.index + 7)) == expected


@pytest.mark.parametrize("entry", entry_points.ENTRY_POINTS)
@pytest.mark.parametrize("which", ["y_pred", "sample_weight", "mask"])
def test_every_entry_point_notices_another_order(entry, which):
    given = {"y_pred": SEEDS[:, 0], "sample_weight": SEEDS[:, 1], "mask": SEEDS[:, 2] > 0.1}
    given[which] = reordered(given[which])
    with pytest.raises(UserWarning, match=REORDERED):
        entry(jm.brier, Y, given.pop("y_pred"), **given)


IDS = pd.Series(np.arange(ROWS) // 2)
LONG = {"y": Y, "p": P, "model": pd.Series(np.arange(ROWS) % 2), "item": IDS}
ON_TABLE = jm.on(jm.brier, "y", "p")


def grouped(metric, *data):
    return jm.Accumulator.create(metric, *data, n_resamples=9, key=0, grouped=True)


def benchmark(table, **options):
    return jm.benchmark(0, ON_TABLE, table, model="model", item="item", **options)


OTHER_PLACES = {
    "delong": lambda: jm.delong(Y, P, reordered(P)),
    "influence": lambda: jm.influence(jm.brier, Y, reordered(P)),
    "a frame of models": lambda: jm.compare(0, jm.brier, Y, pd.DataFrame(SEEDS).iloc[ORDER]),
    "two models": lambda: jm.compare(0, jm.mean, None, {"a": P, "b": reordered(P)}),
    "groups": lambda: jm.bootstrap(0, jm.mean, P, groups=reordered(IDS)),
    "strata": lambda: jm.bootstrap(0, jm.mean, P, strata=reordered(Y)),
    "by": lambda: jm.subgroups(0, jm.mean, P, by=reordered(Y)),
    "entries": lambda: ON_TABLE({"y": Y, "p": reordered(P)}),
    "slices": lambda: jm.per(ON_TABLE, "model")(LONG | {"model": reordered(LONG["model"])}),
    "units": lambda: jm.mean_over(ON_TABLE, "item")(LONG | {"item": reordered(IDS)}),
    "an update's groups": lambda: grouped(jm.mean, P).update(P, groups=reordered(IDS)),
    "a benchmark's ids": lambda: benchmark(LONG | {"y": reordered(Y), "p": reordered(P)}),
    "a benchmark's groups": lambda: benchmark(pd.DataFrame(LONG), groups=reordered(IDS)),
}


@pytest.mark.parametrize("place", OTHER_PLACES)
def test_another_order_is_noticed_in_every_argument(place):
    with pytest.raises(UserWarning, match=REORDERED):
        OTHER_PLACES[place]()


NOT_CLASSES = "do not sum to 1.*one at a time"


@pytest.mark.parametrize("entry", entry_points.ENTRY_POINTS)
@pytest.mark.parametrize(("metric", "seeds"), [(jm.mcc, 3), (jm.accuracy, 2), (jm.auroc, 2)])
def test_a_column_for_each_seed_warns(entry, metric, seeds):
    with pytest.raises(UserWarning, match=NOT_CLASSES):
        entry(metric, TRUTH, SEEDS[:, :seeds])


def test_a_column_for_each_seed_is_still_read_as_classes():
    with pytest.warns(UserWarning, match=NOT_CLASSES):
        assert jm.auroc(TRUTH, SEEDS[:, :2]) == jm.auroc(TRUTH, SEEDS[:, 1])
    with pytest.warns(UserWarning, match=NOT_CLASSES):
        assert jm.accuracy(TRUTH, SEEDS) == pytest.approx(np.mean(SEEDS.argmax(1) == TRUTH))


def test_scores_of_classes_are_no_slip():
    expected = pytest.approx(np.mean(SEEDS.argmax(1) == TRUTH))
    assert jm.accuracy(TRUTH, SEEDS / SEEDS.sum(axis=1, keepdims=True)) == expected
    assert jm.accuracy(TRUTH, np.log(SEEDS)) == expected
    assert jm.accuracy(SEEDS.argmax(1), SEEDS) == 1
    short_batch = entry_points.accumulator(jm.accuracy, [0, 1], [[0.9, 0.4, 0.3], [0.2, 0.8, 0.7]])
    assert short_batch == 1


def test_models_that_keep_different_rows_warn_and_the_table_counts_them():
    right = SEEDS[:, 0] > 0.5
    models = {"all": np.ones(ROWS, bool), "picky": right | (np.arange(ROWS) % 2 == 0)}
    tables = {name: {"right": right, "answered": x} for name, x in models.items()}
    with pytest.warns(UserWarning, match="'all' and 'picky' are scored on different rows.*mask"):
        found = jm.compare(0, jm.on(jm.mean, "right", mask="answered"), None, tables)
    assert found.scores["picky"]["mean"].estimate == pytest.approx(right[models["picky"]].mean())
    for name, kept in models.items():
        line = next(x for x in str(found).splitlines() if x.lstrip().startswith(name))
        assert str(kept.sum()) in line.split()


def test_other_ways_to_give_a_model_its_own_rows_warn_too():
    answered = np.arange(ROWS) != 3
    tables = {"a": {"p": P, "answered": answered}, "b": {"p": P, "answered": answered[::-1]}}
    with pytest.raises(UserWarning, match="different rows"):
        jm.compare(0, jm.on(jm.mean, "p"), None, tables, mask="answered")
    long = LONG | {"answered": answered}
    with pytest.raises(UserWarning, match="different rows"):
        jm.benchmark(0, jm.on(jm.mean, "p", mask="answered"), long, model="model", item="item")


@pytest.mark.parametrize(
    ("metric", "truth", "message"),
    [
        (jm.mean, None, "Model 'short' has 5 rows, but model 'long' has 200"),
        (jm.brier, TRUTH, "Model 'short': y_pred has 5 rows"),
    ],
)
def test_models_of_unequal_length_are_named(metric, truth, message):
    with pytest.raises(ValueError, match=message):
        jm.compare(0, metric, truth, {"long": SEEDS[:, 0], "short": SEEDS[:5, 0]})
