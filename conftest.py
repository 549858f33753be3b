"""Set-up shared by the tests and the docstring examples."""

import gc
import os
from pathlib import Path

import jax
import jaxtyping
import pytest

import tests.helpers.shapes  # noqa: F401 (the hook finds it by name)

# The tests, and the processes that they start, never touch the user's own cache.
os.environ["JAXMETRICS_CACHE"] = "0"

# The reports take no arrays, and the hook's wrapper would take the blame for their warnings.
_LAYERS = (Path(__file__).parent / "jaxmetrics" / "_src").iterdir()
_CHECKED = [f"jaxmetrics._src.{x.name}" for x in _LAYERS if x.name != "compat"]

with jaxtyping.install_import_hook(_CHECKED, "tests.helpers.shapes.check"):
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


def pytest_addoption(parser):
    parser.addoption(
        "--hasty",
        action="store_true",
        help="turn XLA's optimiser off, which is meant for the tests that are marked `plumbing`",
    )
    parser.addoption(
        "--seeds",
        type=_seeds,
        help="of tests/test_combinations.py: one such as 137, or a range such as 100:400",
    )


def _seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def pytest_configure(config):
    if config.getoption("hasty"):
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
        # The package's own options would turn the optimiser on again.
        hasty = programs.compiler_options(programs.Effort.SET_UP, ())
        programs.compiler_options = lambda effort, leaves: hasty
        flags = hasty | {"xla_cpu_parallel_codegen_split_count": 1}
        words = (f"--{name}={value}".lower() for name, value in flags.items())
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *words])


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["jm"] = jaxmetrics
