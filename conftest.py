"""Set-up shared by the tests and the docstring examples."""

from pathlib import Path

import jax
import jaxtyping
import pytest

import tests.shapes  # noqa: F401 (the hook finds it by name)

# The reports take no arrays, and the hook's wrapper would take the blame for their warnings.
_LAYERS = (Path(__file__).parent / "jaxmetrics" / "_src").iterdir()
_CHECKED = [f"jaxmetrics._src.{x.name}" for x in _LAYERS if x.name != "compat"]

with jaxtyping.install_import_hook(_CHECKED, "tests.shapes.check"):
    import jaxmetrics

jax.config.update("jax_num_cpu_devices", 4)

try:
    import flax.nnx  # noqa: F401
except ImportError:  # Flax can lag behind the newest JAX.
    collect_ignore = ["jaxmetrics/nnx.py"]


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["jm"] = jaxmetrics
