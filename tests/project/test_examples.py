"""The code in the README, the manual and the notebooks runs as a reader would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.examples

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.py"))
QUICKSTART = ROOT / "notebooks" / "quickstart.py"  # It has a test of its own.
OFFLINE = [x for x in NOTEBOOKS if x.name != "language_model.py"]  # That one downloads a model.
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGE_BREAK = "\f"


def examples(page):
    """Each `python` block, with the `text` block that follows it, or None if none does."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return [x.groups() for x in re.finditer(pattern, page.read_text("utf-8"), re.M | re.S)]


def run(script, directory, **variables):
    process = subprocess.run(
        [sys.executable, "-W", "error::DeprecationWarning", script],
        cwd=directory,
        env=os.environ | {"MPLBACKEND": "agg", "PYTHONUTF8": "1"} | variables,
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_page_prints_the_output_that_it_shows(page, tmp_path):
    code, shown = zip(*examples(page), strict=True)
    script = tmp_path / "page.py"
    script.write_text(f"print(end={PAGE_BREAK!r})\n".join(code), "utf-8")
    for printed, expected in zip(run(script, tmp_path).split(PAGE_BREAK), shown, strict=True):
        assert expected != "", "an empty block of output"
        assert expected is None or printed == expected


@pytest.mark.parametrize("notebook", [x for x in OFFLINE if x != QUICKSTART], ids=lambda x: x.name)
def test_notebook_runs(notebook, tmp_path):
    run(notebook, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {"build"}


def test_a_second_run_of_the_quickstart_compiles_nothing_and_prints_the_same(tmp_path):
    def results_and_programs():
        printed = run(QUICKSTART, tmp_path, JAXMETRICS_CACHE=str(tmp_path))
        results, n_timings = re.subn(r"The first call took .*", "", printed)
        assert n_timings == 2
        # A program that is compiled again replaces its file with a new one.
        return results, {path.name: path.stat().st_ino for path in tmp_path.rglob("*.program")}

    results, programs = results_and_programs()
    assert programs
    assert results_and_programs() == (results, programs)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_notebook_opens_in_jupyter(notebook):
    import jupytext
    import nbformat

    opened = jupytext.read(notebook)
    nbformat.validate(opened)
    assert {cell.cell_type for cell in opened.cells} == {"markdown", "code"}
    for cell in opened.cells:
        if cell.cell_type == "code":
            compile(cell.source, notebook.name, "exec")
            assert "__file__" not in cell.source, "A Jupyter kernel does not define __file__."
