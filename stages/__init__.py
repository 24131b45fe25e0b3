"""One module for each stage. Planning imports them all, so they load slow libraries late."""

from rocm_jax_install.building.stage import Stage
from rocm_jax_install.manifests.stage_names import StageName
from rocm_jax_install.stages.jax import Jax
from rocm_jax_install.stages.jaxreqs import JaxRequirements
from rocm_jax_install.stages.manifest import Manifest
from rocm_jax_install.stages.maxtext import MaxText
from rocm_jax_install.stages.openmpi import OpenMpi
from rocm_jax_install.stages.primus import Primus
from rocm_jax_install.stages.rccl import Rccl
from rocm_jax_install.stages.rocm import Rocm
from rocm_jax_install.stages.te import TransformerEngine
from rocm_jax_install.stages.tf_cpu_fix import TensorFlowWheel
from rocm_jax_install.stages.tf_source import TensorFlowSource
from rocm_jax_install.stages.turbo import Turbo
from rocm_jax_install.stages.ucx import Ucx
from rocm_jax_install.stages.venv import Venv
from rocm_jax_install.stages.verify import Verify

STAGES: dict[StageName, type[Stage]] = {
    stage.name: stage
    for stage in (
        Venv,
        Rocm,
        MaxText,
        TensorFlowSource,
        TensorFlowWheel,
        Jax,
        TransformerEngine,
        Primus,
        Turbo,
        JaxRequirements,
        Rccl,
        Ucx,
        OpenMpi,
        Manifest,
        Verify,
    )
}
