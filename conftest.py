"""Set-up shared by the tests and the docstring examples."""

import jax
import jaxtyping
import pytest

import tests.shapes  # noqa: F401 (the hook finds it by name)

with jaxtyping.install_import_hook("jaxmetrics", "tests.shapes.check"):
    import jaxmetrics

jax.config.update("jax_num_cpu_devices", 4)

try:
    import flax.nnx  # noqa: F401
except ImportError:  # Flax can lag behind the newest JAX.
    collect_ignore = ["jaxmetrics/nnx.py"]


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["jm"] = jaxmetrics
