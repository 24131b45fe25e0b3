"""Usage: python join_cpus.py MODULE ARGUMENT...

Joins the other ranks, then runs MaxText, which by itself can do that on CPUs only under Kubernetes.
"""

import os
import runpy
import sys

import jax

if __name__ == "__main__":
    jax.distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"],
        num_processes=int(os.environ["NNODES"]),
        process_id=int(os.environ["NODE_RANK"]),
        cluster_detection_method="deactivate",
    )
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
