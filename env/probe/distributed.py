"""The all-reduce across nodes.

It has a process of its own, because JAX aborts when a peer is missing, and this node's results must survive.
"""

import json
import math
import os
import subprocess
from dataclasses import asdict
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from .child import run_python
from .collectives import check_all_reduce
from .report import CheckResult
from .spec import Cluster, Spec

# For starting Python, compiling and the transfers, on top of the wait for the other nodes.
WORKING_SECONDS = 120


def check_across_nodes(spec: Spec, cluster: Cluster) -> CheckResult:
    result = Path(f"rank-{cluster.rank}.json").resolve()
    program = str(Path(__file__).with_name("__main__.py"))
    limit = cluster.timeout + WORKING_SECONDS
    # gRPC would send the ranks' traffic through a web proxy.
    variables = {
        name: "" for name in os.environ if name.lower() in ("grpc_proxy", "http_proxy", "https_proxy")
    }
    where = f"rank {cluster.rank} of {cluster.processes}, coordinator {cluster.coordinator}"
    try:
        rank = run_python(program, "--rank", str(spec.path), str(result), variables=variables, timeout=limit)
    except subprocess.TimeoutExpired:
        return CheckResult("failed", f"{where}: no result within {limit:.0f} s")
    if rank.code:
        return CheckResult("failed", f"{where}: {rank.cause}")
    return CheckResult(**json.loads(result.read_bytes()))


def run_rank(spec: Spec, cluster: Cluster, result: Path) -> None:
    jax.distributed.initialize(
        cluster.coordinator,
        num_processes=cluster.processes,
        process_id=cluster.rank,
        initialization_timeout=math.ceil(cluster.timeout),
        # Under Slurm, JAX would otherwise give each process one GPU.
        cluster_detection_method="deactivate",
    )
    own = jax.local_device_count() if spec.devices is None else spec.devices
    expected = int(np.sum(process_allgather(np.int32(own))))
    outcome = check_all_reduce(jax.devices(), spec.on_gpu)
    if jax.device_count() != expected:
        detail = f"{cluster.processes} nodes have {jax.device_count()} devices, but {expected} expected"
        outcome = CheckResult("failed", detail, outcome.metrics)
    result.write_text(json.dumps(asdict(outcome)))
    jax.distributed.shutdown()
