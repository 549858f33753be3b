"""Set-up shared by the tests and the docstring examples."""

import jax
import pytest

import jaxmetrics

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["jm"] = jaxmetrics
