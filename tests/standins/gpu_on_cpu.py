"""Gives a stand-in ROCm install a GPU: the real JAX, with its CPU client registered as the `rocm` backend.

A .pth file imports this in the installed venv. Kernels really run, but at the CPU's smaller sizes.
"""

import os
import sys
from functools import partial
from pathlib import Path

REAL_PACKAGES = "@REAL@"


def initialize():
    """JAX calls this at start-up, as it does the real plugin's."""
    import jax
    from jax._src import xla_bridge

    if "rocm" not in os.environ.get("JAX_PLATFORMS", "") or not os.path.exists("/dev/kfd"):
        return
    present = len(list(Path("/sys/class/kfd/kfd/topology/nodes").iterdir()))
    jax.config.update("jax_num_cpu_devices", present - int(Path(REAL_PACKAGES, "lose-one").exists()))
    xla_bridge.register_backend_factory("rocm", xla_bridge.make_cpu_client, priority=500, fail_quietly=False)
    for name, module in list(sys.modules.items()):
        for function in {
            "kernels": ["check_gemm"],
            "attention": ["run_and_judge"],
            "compute": ["check_all_reduce"],
        }.get(name.rpartition("probe.")[2], []):
            setattr(module, function, partial(_at_cpu_size, getattr(module, function)))


def _at_cpu_size(check, *arguments):
    return check(*arguments[:-1], False)


sys.path.insert(0, REAL_PACKAGES)
