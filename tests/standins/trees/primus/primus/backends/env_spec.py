"""From v26.6, variables are set inside the training process. v26.8's way was read, not run."""

import os
from pathlib import Path

MINOR = int((Path(__file__).parents[2] / "RELEASE").read_text().removeprefix("v26."))


def apply(config):
    if MINOR < 6:
        return
    block = config.get("env", {})
    os.environ.update(block)
    os.environ.setdefault("NVTE_CK_IS_V3_ATOMIC_FP32", "0")
    level = os.environ.get("XLA_GPU_AUTOTUNE_LEVEL", "4")
    flags = os.environ.get("XLA_FLAGS", "").split()
    managed = ["--xla_gpu_enable_triton_gemm=false", f"--xla_gpu_autotune_level={level}"]
    if MINOR < 8:
        flags = {flag.partition("=")[0]: flag for flag in [*flags, *managed]}.values()
    else:
        flags += managed * ("XLA_FLAGS" not in block) + os.environ.pop("XLA_FLAGS_APPEND", "").split()
    os.environ["XLA_FLAGS"] = " ".join(flags)
