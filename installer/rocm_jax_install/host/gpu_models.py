"""AMD Instinct models: how to recognise them, and their published figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuModel:
    """Figures are for a whole, unpartitioned GPU, and None where none is published."""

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


# The peaks of MI300A and MI350X are derived from their clocks and compute units.
MODELS = (
    GpuModel("MI300A", "gfx942", (0x74A0,), 228, 981, 1961),
    GpuModel("MI300X", "gfx942", (0x74A1, 0x74A9, 0x74B5, 0x74BD), 304, 1307, 2615, 668, 304),
    GpuModel("MI308X", "gfx942", (0x74A2, 0x74A8, 0x74B6, 0x74BC), 80),
    GpuModel("MI325X", "gfx942", (0x74A5, 0x74B9), 304, 1307, 2615, 785, 304),
    GpuModel("MI350X", "gfx950", (0x75A0, 0x75B0), 256, 2307, 4614, None, 350),
    GpuModel("MI355X", "gfx950", (0x75A3, 0x75B3), 256, 2500, 5000, 1565, 350),
    GpuModel("MI350P", "gfx950", (0x75A8, 0x75B8)),
)


def by_device_id(device_id: int | None) -> GpuModel | None:
    return next((model for model in MODELS if device_id in model.device_ids), None)


def by_name(text: str) -> GpuModel | None:
    """The model that a text such as "mi300x" or "AMD Instinct MI300X" names."""
    return next((model for model in MODELS if model.name in text.upper()), None)
