"""What a release computed and stored, this version computes and opens.

Resamples of `bootstrap` may differ between versions, so they are compared as distributions. Those
of an accumulator may not: a restored one must go on with the draws that it has stored.
"""

import functools
import json
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.released import record, record_studies, record_tables

pytestmark = pytest.mark.plumbing

RELEASES = sorted(path.parent for path in Path(record.__file__).parent.glob("*/values.json"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release):
    return json.loads((release / "values.json").read_text())


def unpickled(release):
    return pickle.loads((release / "results.pickle").read_bytes())


@functools.cache
def results_now(program):
    return program.results()


def assert_finishes_its_epoch(program, name, release, expected):
    stored = np.load(release / f"{name.replace(' ', '_')}.npz")
    fresh = program.halfway(name)
    ours = record.stored(fresh)
    assert {k: (x.shape, x.dtype) for k, x in ours.items()} == {
        k: (x.shape, x.dtype) for k, x in stored.items()
    }
    restored = jax.tree.unflatten(jax.tree.structure(fresh), [stored[key] for key in ours])
    for acc in (restored, fresh):
        assert_same_results(program.finished(acc, name), expected, name)


def assert_same_results(found, expected, name):
    """The replicates of a total are now rescaled to a fixed number of units. Its draws are not."""
    for metric, (estimate, replicates) in expected.items():
        np.testing.assert_allclose(found[metric][0], estimate, 1e-5, 1e-6, err_msg=metric)
        if (name, metric) == ("sums", "total"):
            rows_drawn = record.MASK.sum() * np.divide(replicates, found[metric][1])
            np.testing.assert_allclose(rows_drawn, np.round(rows_drawn), 1e-5)
        else:
            np.testing.assert_allclose(found[metric][1], replicates, 1e-5, 1e-6, err_msg=metric)


@every_release
@pytest.mark.parametrize("name", record.WORK)
def test_a_stored_accumulator_finishes_its_epoch(release, name):
    assert_finishes_its_epoch(record, name, release, recorded(release)[name])


@every_release
def test_pickled_results_open_whole(release):
    results = unpickled(release)
    for name, printed in recorded(release)["printed"].items():
        assert str(results[name]) == printed
        assert str(jax.jit(lambda x: x)(results[name])) == printed
    board = results["comparison"]
    assert board.differences["first", "second"]["auroc"].replicates.shape == (999,)
    assert len(board.to_pandas()) == 15
    assert results["bounds"].low <= board.scores["first"]["auroc"].estimate


@every_release
@pytest.mark.slow
def test_the_same_program_gives_the_same_results(release):
    then, now = unpickled(release), results_now(record)
    for name in ("delong", "bounds"):
        np.testing.assert_allclose(*(jax.tree.leaves(x[name]) for x in (now, then)), 1e-5)
    before, after = (x["comparison"].to_pandas() for x in (then, now))
    assert after[["model", "metric"]].equals(before[["model", "metric"]])
    np.testing.assert_allclose(after["estimate"], before["estimate"], 1e-5, 1e-6)
    # Of 999 replicates, an end is good to about a tenth of a standard error.
    for field in ("low", "high", "std_error"):
        assert (abs(after[field] - before[field]) < 0.5 * before["std_error"]).all()


SINCE_TABLES = [release for release in RELEASES if (release / "tables.json").exists()]
since_tables = pytest.mark.parametrize("release", SINCE_TABLES, ids=lambda path: path.name)


@since_tables
@pytest.mark.parametrize("name", record_tables.WORK)
def test_a_stored_accumulator_of_tables_tokens_or_cells_finishes_its_epoch(release, name):
    expected = json.loads((release / "tables.json").read_text())[name]
    assert_finishes_its_epoch(record_tables, name, release, expected)


@since_tables
def test_pickled_ranks_subgroups_and_bands_open_whole(release):
    results = pickle.loads((release / "tables.pickle").read_bytes())
    for name, printed in json.loads((release / "tables.json").read_text())["printed"].items():
        assert str(results[name]) == printed
        assert str(jax.jit(lambda x: x)(results[name])) == printed
    assert str(results["comparison"].ranks) == str(results["ranks"])
    assert results["calibration"].observed.shape == (3,)


@since_tables
@pytest.mark.slow
def test_the_same_program_of_subgroups_and_bands_gives_the_same_results(release):
    then = pickle.loads((release / "tables.pickle").read_bytes())
    for name, result in results_now(record_tables).items():
        before, after = then[name].to_pandas(), result.to_pandas()
        assert list(after.columns) == list(before.columns)
        np.testing.assert_allclose(after["estimate"], before["estimate"], 1e-5, 1e-6)
        if name != "ranks":
            np.testing.assert_allclose(after["std_error"], before["std_error"], 0.15)


SINCE_STUDIES = [release for release in RELEASES if (release / "studies.json").exists()]
since_studies = pytest.mark.parametrize("release", SINCE_STUDIES, ids=lambda path: path.name)


@since_studies
@pytest.mark.parametrize("name", record_studies.WORK)
def test_a_stored_accumulator_of_slices_units_or_groups_finishes_its_epoch(release, name):
    expected = json.loads((release / "studies.json").read_text())[name]
    assert_finishes_its_epoch(record_studies, name, release, expected)


@since_studies
def test_pickled_benchmarks_and_slices_open_whole(release):
    results = pickle.loads((release / "studies.pickle").read_bytes())
    for name, printed in json.loads((release / "studies.json").read_text())["printed"].items():
        assert str(results[name]) == printed
        assert str(jax.jit(lambda x: x)(results[name])) == printed
    board = results["items"]
    assert board.by_task["law"].differences["base", "ours"]["f1"].replicates.shape == (999,)
    assert board.ranks["ours"]["auroc"].estimate == 1
    assert len(board.to_pandas()) == 18


@since_studies
@pytest.mark.slow
def test_the_same_program_of_benchmarks_and_slices_gives_the_same_results(release):
    then = pickle.loads((release / "studies.pickle").read_bytes())
    for name, result in results_now(record_studies).items():
        before, after = then[name].to_pandas(), result.to_pandas()
        assert list(after.columns) == list(before.columns)
        np.testing.assert_allclose(after["estimate"], before["estimate"], 1e-5, 1e-6)
        # The tasks share their item ids and their seeds, which now make their means vary more.
        rows = before["task"].notna() if name in ("items", "tasks") else before.index
        if name == "tasks":
            assert (after["std_error"] >= 0.999 * before["std_error"]).all()
        np.testing.assert_allclose(after["std_error"][rows], before["std_error"][rows], 0.15, 1e-8)


def test_the_changelog_carries_over_an_accumulator_that_0_3_pickled():
    release, name = Path(record.__file__).parent / "6c212ee", record_studies.PICKLED
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8")
    (lines,) = re.findall(r"### Pickled accumulators.*?```python\n(.*?)```", changelog, re.S)
    variables = {"path": release / "accumulator.pickle", "fresh": record_studies.created(name)}
    exec(lines, variables)
    expected = json.loads((release / "studies.json").read_text())[name]
    assert_same_results(record_studies.finished(variables["acc"], name), expected, name)
