"""AMD Instinct models: how to recognise them, and their published figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuModel:
    """Figures are for one unpartitioned device, and None where none is published."""

    name: str
    arch: str
    device_ids: tuple[int, ...]
    compute_units: int | None = None
    peak_bf16_tflops: float | None = None
    peak_fp8_tflops: float | None = None
    # The best shape in PyTorch; expect less from JAX.
    best_bf16_gemm_tflops: float | None = None
    # AMD's pass mark for the bus bandwidth of 8 GPUs and an 8 GB message.
    all_reduce_gbps: float | None = None
    memory_gib: int | None = None
    # The runtime shows each die of a card as a device of its own.
    devices_per_card: int = 1


# What JAX may take of an MI300A, whose memory is the host's too. LLNL's HPC-launcher uses the same.
APU_MEMORY_FRACTION = "0.8"

# The peaks of MI300A and MI350X are derived from their clocks and compute units.
MODELS = (
    GpuModel("MI300A", "gfx942", (0x74A0,), 228, 981, 1961, memory_gib=128),
    GpuModel("MI300X", "gfx942", (0x74A1, 0x74A9, 0x74B5, 0x74BD), 304, 1307, 2615, 668, 304, 192),
    GpuModel("MI308X", "gfx942", (0x74A2, 0x74A8, 0x74B6, 0x74BC), 80, memory_gib=192),
    GpuModel("MI325X", "gfx942", (0x74A5, 0x74B9), 304, 1307, 2615, 785, 304, 256),
    GpuModel("MI350X", "gfx950", (0x75A0, 0x75B0), 256, 2307, 4614, None, 350, 288),
    GpuModel("MI355X", "gfx950", (0x75A3, 0x75B3), 256, 2500, 5000, 1565, 350, 288),
    GpuModel("MI350P", "gfx950", (0x75A8, 0x75B8)),
    # MI250X comes first, as rocminfo calls both "MI250X/MI250".
    GpuModel("MI250X", "gfx90a", (0x7408, 0x740C), 110, 191.5, memory_gib=64, devices_per_card=2),
    GpuModel("MI250", "gfx90a", (0x740C,), 104, 181, memory_gib=64, devices_per_card=2),
    GpuModel("MI210", "gfx90a", (0x740F,), 104, 181, memory_gib=64),
)


def has_fp8(arch: str) -> bool:
    return arch != "gfx90a"


def by_device_id(device_id: int | None, compute_units: int | None = None) -> GpuModel | None:
    """MI250X and MI250 share an id, and differ in their compute units."""
    models = [model for model in MODELS if device_id in model.device_ids]
    exact = [model for model in models if model.compute_units == compute_units]
    return next(iter(exact or models), None)


def by_name(text: str) -> GpuModel | None:
    """The model that a text such as "mi300x" or "AMD Instinct MI300X" names."""
    return next((model for model in MODELS if model.name in text.upper()), None)
