"""The names of the stages, apart from their code, so that the command line and the schema load quickly."""

from typing import Literal, get_args

StageName = Literal[
    "venv",
    "rocm",
    "maxtext",
    "tf_source",
    "tf_cpu_fix",
    "jax",
    "te",
    "primus",
    "turbo",
    "jaxreqs",
    "rccl",
    "ucx",
    "openmpi",
    "manifest",
    "verify",
]
STAGE_NAMES: tuple[StageName, ...] = get_args(StageName)
TENSORFLOW_VARIANTS: tuple[StageName, ...] = ("tf_source", "tf_cpu_fix")

# AMD's name for `te --force-source`.
TE_SOURCE = "te_source"
STAGE_WORDS = ("all", *STAGE_NAMES, TE_SOURCE)
