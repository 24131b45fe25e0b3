"""Recipes that are known to fail: each is corrected, or refused before any node is queued."""

import re
from collections.abc import Mapping

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import Installed

# With XLA's autotuning off, their experts' fp8 products overflow (Primus, backends/maxtext/env_spec.py).
_NEED_AUTOTUNING = ("deepseek2-16b", "qwen3-30b-a3b")


def needs_autotuning(preset: str, options: Mapping[str, object]) -> bool:
    return preset in _NEED_AUTOTUNING and "fp8" in str(options.get("quantization"))


def refuse_autotuning_off(name: str, flags: str) -> None:
    """`flags` are the user's own, which are never replaced."""
    if re.findall(r"--xla_gpu_autotune_level=(\S*)", flags)[-1:] == ["0"]:
        raise BadInput(
            f"{name} in fp8 gives NaN losses with --xla_gpu_autotune_level=0, which you have set",
            hint="Set XLA_GPU_AUTOTUNE_LEVEL=4, or train in bf16.",
        )


def refuse_bad_turbo(name: str, options: Mapping[str, object], record: Installed) -> None:
    if str(options.get("use_turbo_grouped_gemm")).lower() != "true":
        return
    if options.get("quantization"):
        raise BadInput(
            f"{name} uses Primus-Turbo, which does not go with quantization={options['quantization']}",
            hint="Its own eight-bit mode is turbo_grouped_gemm_quant=fp8, on gfx950.",
        )
    if "turbo" not in record.stages:
        raise BadInput(
            f"{name} uses Primus-Turbo, which is not installed",
            hint="It is the `turbo` stage of the releases that have one.",
        )
