"""Devices that are not there, for which the real ROCm plugin compiles all the same."""

import importlib
import pkgutil

from jax._src import hardware_utils
from jax.experimental import topologies

from .measure import Device
from .spec import Target

# XLA's GpuTargetConfigProto. The figures that no target states are an MI250's, and only steer heuristics.
_DESCRIPTION = """
gpu_device_info {{
  rocm_compute_capability {{ gcn_arch_name: "{arch}:sramecc+:xnack-" }}
  core_count: {compute_units}
  device_memory_size: {memory_bytes}
  shared_memory_per_block: {shared_bytes}
  shared_memory_per_block_optin: {shared_bytes}
  shared_memory_per_core: {shared_bytes}
  threads_per_warp: 64
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  fpus_per_core: 128
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 2147483647
  block_dim_limit_z: 2147483647
  memory_bandwidth: 1638400000000
  l2_cache_size: 8388608
  clock_rate_ghz: 1.7
}}
platform_name: "ROCM"
dnn_version_info {{}}
device_description_str: "{arch}"
"""


def _let_the_plugin_register() -> None:
    """It refuses unless the kernel lists a GPU. Up to 0.10.0 it counts them itself, and then JAX does."""

    def one_gpu(stop_at: int | None = None) -> int:
        return 1

    hardware_utils.num_available_amd_gpus = one_gpu
    for plugin in pkgutil.iter_modules(importlib.import_module("jax_plugins").__path__, "jax_plugins."):
        if "xla_rocm" in plugin.name:
            vars(importlib.import_module(plugin.name))["count_amd_gpus"] = one_gpu


def devices(target: Target, nodes: int = 1, per_node: int = 8) -> list[Device]:
    """Call it before JAX starts a backend, and with JAX_PLATFORMS=cpu, so that it opens no GPU."""
    _let_the_plugin_register()
    description = _DESCRIPTION.format(
        arch=target.arch,
        compute_units=target.compute_units,
        memory_bytes=target.memory_gib << 30,
        shared_bytes=(160 if target.arch == "gfx950" else 64) << 10,
    )
    shape = f"1x{nodes}x{per_node}"
    return list(
        topologies.get_topology_desc(platform="rocm", target_config=description, topology=shape).devices
    )
