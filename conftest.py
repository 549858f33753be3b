"""Set-up shared by the tests and the docstring examples."""

import gc
import os
from pathlib import Path

import jax
import jaxtyping
import pytest

import tests.shapes  # noqa: F401 (the hook finds it by name)

# The tests, and the processes that they start, never touch the user's own cache.
os.environ["JAXMETRICS_CACHE"] = "0"

# The reports take no arrays, and the hook's wrapper would take the blame for their warnings.
_LAYERS = (Path(__file__).parent / "jaxmetrics" / "_src").iterdir()
_CHECKED = [f"jaxmetrics._src.{x.name}" for x in _LAYERS if x.name != "compat"]

with jaxtyping.install_import_hook(_CHECKED, "tests.shapes.check"):
    import jaxmetrics
    from jaxmetrics._src.core import programs

jax.config.update("jax_num_cpu_devices", 4)

# Most of the tests' time is Python's tracing and lowering. These spare some, and change no program.
gc.set_threshold(200_000)
jax.config.update("jax_traceback_in_locations_limit", 0)

try:
    import flax.nnx  # noqa: F401
except ImportError:  # Flax can lag behind the newest JAX.
    collect_ignore = ["jaxmetrics/nnx.py"]


# Tests of the numbers, which must hold under the compiler settings that users have.
_VALUES = {
    "test_accumulator_intervals.py",
    "test_accumulator_splits.py",
    "test_bootstrap_values.py",
    "test_first_call.py",
    "test_known_faults.py",
    "test_large_data.py",
    "test_metric_properties.py",
    "test_releases.py",
}


def pytest_addoption(parser):
    parser.addoption(
        "--part",
        choices=["values", "plumbing"],
        help="the tests of values, with XLA's defaults; or all the others, compiled in haste",
    )
    parser.addoption("--slow", action="store_true", help="of a part, the tests that it leaves out")


def pytest_configure(config):
    if config.getoption("part") == "plumbing":
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
        # The package's own options would turn the optimiser on again.
        hasty = programs.compiler_options(programs.Effort.SET_UP, ())
        programs.compiler_options = lambda effort, leaves: hasty
        flags = hasty | {"xla_cpu_parallel_codegen_split_count": 1}
        words = (f"--{name}={value}".lower() for name, value in flags.items())
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *words])


def pytest_collection_modifyitems(config, items):
    def chosen(item):
        part = "values" if item.path.name in _VALUES else "plumbing"
        slow = item.get_closest_marker("slow") is not None
        return (part, slow) == (config.getoption("part"), config.getoption("slow"))

    if config.getoption("part"):
        items[:] = filter(chosen, items)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["jm"] = jaxmetrics
