"""Two real processes, of two devices each, joined by `jax.distributed` on loopback."""

import json
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests.helpers import documents

pytestmark = pytest.mark.plumbing

METRICS = [jm.mcc, jm.auroc]
_RNG = np.random.default_rng(0)
TRUTH = (_RNG.random(64) < 0.4).astype(np.int32)
SCORES = (0.3 * TRUTH + 0.7 * _RNG.random(64)).astype(np.float32)
STRADDLING = np.arange(documents.ROWS, dtype=np.int32) % 20  # Both hosts have every document.
bootstrap = partial(jm.bootstrap, 0, jm.auroc, n_resamples=50, method="percentile")


def work_as(process, port):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((4,), ("data",))
    rows = NamedSharding(mesh, P("data"))

    def shared(x):
        """Each process holds only its own half of the rows."""
        return jax.make_array_from_process_local_data(rows, np.split(x, 2)[process])

    data = shared(TRUTH), shared(SCORES)

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=P("data"), out_specs=P())
    def accumulate(*batch):
        acc = jm.Accumulator.create(METRICS, *batch, capacity=64, axis_name="data")
        return acc.update(*batch).all_reduce().compute()

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=P("data"), out_specs=P())
    def by_document(batch):
        return documents.update(documents.created(axis_name="data"), batch).all_reduce()

    table = {"loss": documents.LOSS, "mask": documents.REAL, "groups": STRADDLING}
    grouped = by_document(jax.tree.map(shared, table))
    grouped.check()
    interval = jm.Accumulator.compare({"only": grouped}).scores["only"]["loss"]

    results = {
        "by document": interval.replicates,
        "documents": interval.n_units,
        "called": jm.auroc(*data),
        "accumulated": accumulate(*data),
        "from the host": bootstrap(TRUTH, SCORES, mesh=mesh).replicates,
        "from shards": bootstrap(*data, mesh=mesh).replicates,
    }
    print(json.dumps(jax.tree.map(lambda x: x.tolist(), results)))


@pytest.mark.slow
def test_both_processes_get_the_results_of_one():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(process), str(port)],
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            text=True,
        )
        for process in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]

    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    np.testing.assert_allclose(first["called"], jm.auroc(TRUTH, SCORES), 1e-6)
    for metric in METRICS:
        value = first["accumulated"][metric.__name__]
        np.testing.assert_allclose(value, metric(TRUTH, SCORES), 1e-6)
    np.testing.assert_allclose(
        first["by document"], documents.expected_replicates(STRADDLING), 2e-6
    )
    assert first["documents"] == 20
    for source in ("from the host", "from shards"):
        np.testing.assert_allclose(first[source], bootstrap(TRUTH, SCORES).replicates, 1e-6)


if __name__ == "__main__":
    work_as(*map(int, sys.argv[1:]))
