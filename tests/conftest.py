"""Profiles. `pytest --hypothesis-profile=long` also takes every option of every metric."""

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
