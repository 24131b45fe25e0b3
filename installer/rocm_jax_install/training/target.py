"""What the ranks will run on, and which kernels the generation has for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.host import gpu_models
from rocm_jax_install.install import verification
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.training.models import Model

GPU_VARIABLE = "ROCM_JAX_GPU"


@dataclass(frozen=True)
class Target:
    """`gpu` and `devices_per_node` are None where only the nodes can tell."""

    gpu: str | None
    arch: str | None
    on_cpu: bool
    has_fp8: bool
    has_te: bool
    is_one_node: bool
    devices_per_node: int | None


def expected_gpu(record: Installed, request: Nodes, environ: Mapping[str, str]) -> str | None:
    """The nodes' model of GPU, if the user or the scheduler tells it before they are reached."""
    if record.platform == "cpu":
        return None
    usable = [each.name for each in gpu_models.MODELS if each.arch in record.arch]
    named = environ.get(GPU_VARIABLE)
    model = gpu_models.by_name(named) if named else launcher_for(request, environ).expected_gpu_model()
    if model and model.name in usable:
        return model.name
    if named:
        raise BadInput(
            f"{GPU_VARIABLE} is `{named}`, which is no GPU that this environment is for",
            hint=f"It is for {', '.join(usable or record.arch)}.",
        )
    return None


def find_target(
    record: Installed,
    node: Node,
    settings: Settings,
    model: Model | None,
    precision: str | None,
    expected: str | None = None,
) -> Target:
    """`node` and `settings` are the first rank's."""
    on_cpu, without_fp8 = record.platform == "cpu", verification.without_fp8(record)
    gpus = [] if on_cpu else variables.gpus_of(node, settings)
    # Any GPU that the prefix is for may be the nodes', so nothing is refused that one of them could run.
    archs = sorted(record.arch, key=lambda arch: arch in without_fp8)
    known = (each for arch in archs for each in gpu_models.MODELS if each.arch == arch)
    tuned = [each.arch for each in known if model and model.primus_config(each.name, each.arch, precision)]
    arch = gpus[0].arch if gpus else next(iter(tuned or archs), None)
    name = gpus[0].model if gpus else expected
    if not gpus and (said := gpu_models.by_name(expected or "")):
        arch = said.arch
    count = variables.values(settings).get("GPUS_PER_NODE", "")
    return Target(
        gpu=name,
        arch=arch,
        on_cpu=on_cpu,
        has_fp8=arch is None or (gpu_models.has_fp8(arch) and arch not in without_fp8),
        has_te=arch is not None and verification.has_transformer_engine(record, arch),
        is_one_node=settings["NNODES"].value == "1",
        devices_per_node=int(count) if count.isdecimal() else None,
    )
