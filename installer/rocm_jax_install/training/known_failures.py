"""Recipes that are known to fail: each is corrected, or refused before any node is queued."""

import re
from collections.abc import Mapping

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.stages import rocm_system
from rocm_jax_install.training.defaults import PLAIN_EXPERTS, TE_ATTENTION
from rocm_jax_install.training.layers import Layer, Options
from rocm_jax_install.training.models import Model
from rocm_jax_install.training.target import Target

# With XLA's autotuning off, their experts' fp8 products overflow (Primus, backends/maxtext/env_spec.py).
_NEED_AUTOTUNING = ("deepseek2-16b", "qwen3-30b-a3b")


def avoid_missing_kernels(options: Options, has_te: bool) -> list[str]:
    """For GPUs. Returns notes. MaxText's own attention is a Pallas kernel, too large for gfx90a's memory."""
    if options.get("num_experts", 1) != 1 and all(options.is_from(key, Layer.BASE) for key in PLAIN_EXPERTS):
        options.add(Layer.DEFAULT, "MaxText's kernels for experts are for TPUs", PLAIN_EXPERTS)
    if has_te:
        return []
    options.add(Layer.DEFAULT, "there is no TransformerEngine", {"attention": "dot_product"})
    if options.is_from("attention", Layer.DEFAULT):
        return [
            "Attention: dot_product, which is slower and needs more memory, as there is no TransformerEngine."
        ]
    return []


def refuse_missing_kernels(options: Options, target: Target, record: Installed) -> None:
    quantization = str(options.get("quantization"))
    if "fp8" in quantization and not target.has_fp8:
        source = options.choices["quantization"].source
        raise BadInput(
            f"There is no fp8 on {target.arch} GPUs here, for quantization={quantization} (from {source})",
            hint="Train in bf16: --precision bf16, and no quantization.",
        )
    key = "quantization" if quantization.startswith("te_") else "attention"
    if not target.has_te and (key == "quantization" or options.get(key) == TE_ATTENTION):
        summary = f"{key}={options[key]} needs TransformerEngine"
        if "te" in record.stages or target.arch == "gfx90a":
            raise BadInput(f"{summary}, which is not built for {target.arch}", hint=f"Leave {key} out.")
        raise BadInput(f"{summary}, which is not installed", hint="Run the `te` stage: rocm-jax-install te")


def xla_flags_on_top(record: Installed, settings: Settings) -> list[str]:
    """Primus replaces env.sh's XLA_FLAGS with its own, which assume a ROCm of AMD's."""
    required = [] if "XLA_FLAGS" in settings else rocm_system.required_flags(record)
    return [*required, *single_xla_flags(settings)]


def single_xla_flags(settings: Settings) -> list[str]:
    """The user's flags that beat XLA_FLAGS. Primus's two variables serve in every release."""
    given, flags = variables.values(settings), []
    if level := given.get("XLA_GPU_AUTOTUNE_LEVEL"):
        flags.append(f"--xla_gpu_autotune_level={level}")
    return [*flags, *given.get("XLA_FLAGS_APPEND", "").split()]


def needs_autotuning(model: Model, options: Mapping[str, object], settings: Settings) -> bool:
    """Refuses if the user has turned it off: their own flags are never replaced."""
    if not (
        model.preset and model.preset.stem in _NEED_AUTOTUNING and "fp8" in str(options.get("quantization"))
    ):
        return False
    flags = " ".join([variables.values(settings).get("XLA_FLAGS", ""), *single_xla_flags(settings)])
    if re.findall(r"--xla_gpu_autotune_level=(\S*)", flags)[-1:] == ["0"]:
        raise BadInput(
            f"{model.name} in fp8 gives NaN losses with --xla_gpu_autotune_level=0, which you have set",
            hint="Set XLA_GPU_AUTOTUNE_LEVEL=3, or train in bf16.",
        )
    return True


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
