"""What a package needs in order to supply a stage. docs/site-stages.md has an example."""

from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building.build_context import BuildContext
from rocm_jax_install.building.stage import Description, Provided, Stage
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Activation, CheckCommand, Component
from rocm_jax_install.manifests.schema import SiteSettings
from rocm_jax_install.stages.builders.source import BuildSettings, SourceBuild
from rocm_jax_install.state.store import Entry, Facts, Inputs

__all__ = [
    "Activation",
    "BuildContext",
    "BuildSettings",
    "CheckCommand",
    "Component",
    "Description",
    "Entry",
    "Facts",
    "Failure",
    "Inputs",
    "Needs",
    "Provided",
    "SiteSettings",
    "SourceBuild",
    "Stage",
    "Step",
]
