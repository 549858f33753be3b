"""The code in the README, the manual and the notebooks runs as a reader would run it."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.examples

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.py"))


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", page.read_text("utf-8"), re.M | re.S)
    return [textwrap.dedent(code) for _, code in found]


def run(script, directory):
    process = subprocess.run(
        [sys.executable, "-W", "error::DeprecationWarning", script],
        cwd=directory,
        env=os.environ | {"MPLBACKEND": "agg", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_page(page, directory):
    script = directory / "page.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    return run(script, directory)


def test_readme_prints_the_output_that_it_shows(tmp_path):
    readme = ROOT / "README.md"
    assert run_page(readme, tmp_path) == "".join(blocks(readme, "text"))


@pytest.mark.parametrize(
    "page",
    [page for page in sorted(ROOT.glob("docs/*.md")) if blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_page_runs(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_notebook_runs(notebook, tmp_path):
    run(notebook, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {"build"}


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
