"""An all-reduce over devices, local or not."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .measure import Array, Device, timed
from .report import CheckResult


def sum_over(devices: list[Device], local_rows: list[Array], on_gpu: bool) -> tuple[list[Array], float]:
    """Each local device's copy of the sum of all the devices' rows, and the seconds that it takes."""
    mesh, split = Mesh(np.array(devices), ("devices",)), PartitionSpec("devices")
    local = [device for device in devices if device.process_index == jax.process_index()]
    rows = jax.make_array_from_single_device_arrays(
        (len(devices) * len(local_rows[0]),), NamedSharding(mesh, split), jax.device_put(local_rows, local)
    )
    reduce = jax.shard_map(
        lambda row: jax.lax.psum(row, "devices"), mesh=mesh, in_specs=split, out_specs=split
    )
    sums, seconds = timed(jax.jit(reduce), rows, on_gpu=on_gpu)
    by_device = {shard.device: shard.data for shard in sums.addressable_shards}
    return [by_device[device] for device in local], seconds


def check_all_reduce(devices: list[Device], on_gpu: bool) -> CheckResult:
    count = len(devices)
    # Small whole numbers, so the sum is exact in any order. They vary by position and by device.
    pattern: Array = np.resize(np.arange(251, dtype=np.float32), 2**26 if on_gpu else 2**18)
    offsets = {device: place % 61 + 1 for place, device in enumerate(devices)}
    rows = [jax.device_put(pattern, device) + offsets[device] for device in jax.local_devices()]
    sums, seconds = sum_over(devices, rows, on_gpu)
    expected = pattern * count + sum(offsets.values())
    wrong = [str(index) for index, result in enumerate(sums) if not np.array_equal(result, expected)]
    bus_gbps = pattern.nbytes / seconds * 2 * (count - 1) / count / 1e9
    metrics = {"bus_gbps": bus_gbps, "devices": count, "bytes": pattern.nbytes}
    if wrong:
        return CheckResult(
            "failed", f"the sum over {count} devices is wrong on device {', '.join(wrong)}", metrics
        )
    if count == 1:
        return CheckResult("passed", "one device, so nothing crossed a link", metrics)
    return CheckResult(
        "passed", f"{count} devices, {pattern.nbytes >> 20} MiB, bus {bus_gbps:.1f} GB/s", metrics
    )
