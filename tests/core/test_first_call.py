"""What a first call compiles, counted in a new process, since that is what a script waits for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

README_EXAMPLE = """
import json, sys
import jax, numpy as np
import jaxmetrics as jm

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jm.enable_compilation_cache(sys.argv[1])

rng = np.random.default_rng(0)
y_true = rng.random(1000) < 0.3
y_prob = 1 / (1 + np.exp(-rng.normal(1.5 * y_true - 1)))
metrics = [jm.auroc, jm.f1, jm.mcc, jm.log_loss]
tables = [str(jm.bootstrap(0, metrics, y_true[:rows], y_prob[:rows])) for rows in (1000, 600)]

programs = [x.hlo_modules()[0].to_string() for x in jax.devices()[0].client.live_executables()]
found = {"tables": tables, "fusions": [x.count(" fusion(") for x in programs]}
for kind in "hits", "misses":
    found[kind] = events.count(f"/jax/compilation_cache/cache_{kind}")
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    command = [sys.executable, "-c", README_EXAMPLE, tmp_path_factory.mktemp("cache")]
    ours = "XLA_FLAGS", "JAX_DISABLE_MOST_OPT", "JAX_COMPILATION_CACHE", "JAX_PERSISTENT_CACHE"
    settings = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
    settings["JAX_PLATFORMS"] = "cpu"
    root = Path(__file__).parents[2]
    return [json.loads(subprocess.check_output(command, cwd=root, env=settings)) for _ in range(2)]


def test_the_readme_s_example_compiles_three_small_programs_that_other_lengths_share(two_processes):
    first, _ = two_processes
    assert first["misses"] == len(first["fusions"]) == 3
    # Each takes about 10 ms to compile. There are 194 on the newest JAX.
    assert 100 < sum(first["fusions"]) <= 215


def test_a_second_process_compiles_nothing(two_processes):
    first, second = two_processes
    assert (second["hits"], second["misses"]) == (3, 0)
    assert second["tables"] == first["tables"]
