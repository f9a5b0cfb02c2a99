"""One program on two processes, each of which holds only its own shard of the data.

Run with no arguments, it starts both on this computer's CPU. On a cluster, start it once on each host, give
the first host's address, and leave out the two lines that choose the CPU.
"""

import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import expfam_jax as ef

PROCESS_COUNT = 2


def run_worker(address, process_index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=PROCESS_COUNT,
        process_id=process_index,
        cluster_detection_method="deactivate",
    )
    ef.enable_x64()
    row_sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec("data"))

    def get_local_rows(array):
        """Return this process's rows of `array`. A real program would read them from a file."""
        return np.split(array, PROCESS_COUNT)[process_index]

    def create_global_array(array):
        return jax.make_array_from_process_local_data(row_sharding, get_local_rows(array))

    def print_difference(name, actual, expected):
        difference = np.abs(actual - expected).max()
        print(f"process {process_index}: {name} differs from the single-process result by {difference:.1e}")

    rng, gamma = np.random.default_rng(0), ef.Family(lambda x: [jax.numpy.log(x), x], ef.Positive())
    batch, X = rng.gamma(3, 2, (400, 100)), rng.normal(size=(4000, 3))
    y = rng.poisson(np.exp(X @ [0.5, 0, -0.3]))

    # Each device fits its own data sets, and keeps their results.
    eta = ef.fit(gamma, create_global_array(batch)).eta
    local_eta = np.concatenate([shard.data for shard in eta.addressable_shards])
    print_difference("a batch", local_eta, ef.fit(gamma, get_local_rows(batch)).eta)

    # Each device reduces its own rows, and every process gets the same result.
    print_difference(
        "one long data set",
        ef.fit(gamma, create_global_array(batch.ravel())).eta,
        ef.fit(gamma, batch.ravel()).eta,
    )
    poisson = ef.named.Poisson()
    print_difference(
        "a regression",
        ef.glm(poisson, create_global_array(X), create_global_array(y)).coef,
        ef.glm(poisson, X, y).coef,
    )


if len(sys.argv) == 3:
    run_worker(sys.argv[1], int(sys.argv[2]))
else:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(index)]) for index in range(PROCESS_COUNT)
    ]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419
