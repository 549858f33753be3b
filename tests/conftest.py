"""Profiles. `pytest --hypothesis-profile=long` also takes every option, and optimises all code."""

import jax
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=300)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _optimisation(request):
    """Most tests spend their time compiling, and the optimiser is half of that."""
    long = settings.default is settings.get_profile("long")
    wanted = long or request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not wanted)
