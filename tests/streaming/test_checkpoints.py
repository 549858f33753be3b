"""Checkpoints written by Orbax, today's and those of every released format."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics._src.streaming.state import FORMAT_VERSION
from tests.helpers import checkpointing
from tests.helpers.accumulating import assert_close, device_mesh
from tests.helpers.checkpointing import SCORES, TRUTH
from tests.helpers.together import together

pytestmark = pytest.mark.plumbing

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def uninterrupted():
    results = checkpointing.finished(checkpointing.halfway())
    for name, (metrics, data, _) in checkpointing.EPOCHS.items():
        expected = together(dict(enumerate(metrics)), *data)
        actual = [value for key, value in results.items() if key.startswith(name)]
        assert_close(dict(enumerate(actual)), expected)
    return results


@pytest.mark.slow
def test_a_new_process_finishes_the_epoch_with_the_same_result(tmp_path, uninterrupted):
    checkpointing.save(tmp_path / "halfway", {"regression": checkpointing.halfway()["regression"]})
    command = [sys.executable, "-m", "tests.helpers.checkpointing", "finish", tmp_path / "halfway"]
    # With XLA's defaults and a time limit, since this update can hang LLVM: see `derived_key`.
    variables = os.environ | {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    output = subprocess.check_output(command, cwd=ROOT, env=variables, text=True, timeout=300)
    results = json.loads(output.splitlines()[-1])
    assert len(results) == 8
    assert_close(results, {name: uninterrupted[name] for name in results})


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_every_format_opens_whole(version, uninterrupted):
    directory = ROOT / "tests" / "checkpoints" / f"format_{version}"
    restored = checkpointing.restored(directory, checkpointing.created())
    assert_close(checkpointing.finished(restored), uninterrupted)


def test_a_checkpoint_made_with_other_options_gives_nan(tmp_path):
    saved, like = (
        jm.Accumulator.create(partial(jm.f1, threshold=x), TRUTH, SCORES) for x in (0.3, 0.7)
    )
    checkpointing.save(tmp_path / "saved", saved.update(TRUTH, SCORES))
    restored = checkpointing.restored(tmp_path / "saved", like)
    for acc in (restored, restored.update(TRUTH, SCORES), like.merge(restored)):
        assert np.isnan(acc.compute()["f1"])


def test_a_restored_accumulator_takes_a_sharded_batch(tmp_path):
    acc = jm.Accumulator.create(jm.mean, SCORES).update(SCORES)
    checkpointing.save(tmp_path / "saved", acc)
    restored = checkpointing.restored(tmp_path / "saved", acc.reset())
    sharded = jax.device_put(SCORES + 1, jax.NamedSharding(device_mesh(), jax.P("data")))
    for update in (jm.Accumulator.update, jax.jit(jm.Accumulator.update)):
        assert update(restored, sharded).compute()["mean"] == pytest.approx(1)
