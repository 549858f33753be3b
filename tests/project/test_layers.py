"""Imports point one way, and importing the package brings in no optional library."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# From the bottom up: the modules and packages under jaxmetrics/_src, and then the public modules.
LAYERS = [
    {"core"},
    {"inputs"},
    {"summaries"},
    {"engine", "sampling"},
    {"metrics"},
    {"results"},
    {"intervals"},
    {"inference", "delong"},
    {"suites"},
    {"streaming", "experiments", "leaderboards"},
    {"compat", "plotting"},
    {"public"},
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("jaxmetrics/**/*.py")
    if path.read_text("utf-8")
}


def imported_names(path):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import."
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in FILES else node.module


IMPORTS = {module: set(imported_names(path)) for module, path in FILES.items()}
# `Benchmark.across_tasks` only hands its call on, to a layer that is built on `compare`.
IMPORTS["jaxmetrics._src.results.benchmark"].remove("jaxmetrics._src.leaderboards.across_tasks")


def height(module):
    name = module.split(".")[2] if module.startswith("jaxmetrics._src.") else "public"
    heights = [i for i, layer in enumerate(LAYERS) if name in layer]
    assert heights, f"Give {module} a place in LAYERS."
    return heights[0]


def test_no_module_imports_from_a_higher_layer():
    upward = [
        (module, imported)
        for module, names in IMPORTS.items()
        for imported in names & FILES.keys()
        if height(imported) > height(module)
    ]
    assert upward == []


def test_imports_form_no_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("jaxmetrics._src.engine.plan") < order.index("jaxmetrics")


def test_the_oracles_are_never_imported():
    def users(library):
        return {x for x, names in IMPORTS.items() if library in {y.split(".")[0] for y in names}}

    assert users("jax") and not users("sklearn")
    # No metric may use SciPy. Leaderboards take Wilcoxon's test and graph algorithms from it.
    assert {module.split(".")[2] for module in users("scipy")} == {"leaderboards"}


def test_importing_the_package_loads_no_optional_library():
    script = (
        "import sys, jax; before = set(sys.modules); import jaxmetrics; "
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    libraries = {name.split(".")[0] for name in loaded}
    assert "jaxmetrics" in libraries
    optional = {"clu", "flax", "matplotlib", "orbax", "pandas", "polars", "scipy", "sklearn"}
    assert not libraries & optional
