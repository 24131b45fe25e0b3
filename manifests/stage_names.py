"""The one table of stages. It names their classes, so that the command line starts without loading them."""

import functools
import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rocm_jax_install.building.stage import Stage

# In the order of an install: each stage's name, which is also its file's, and its class.
BUILT_IN = {
    "venv": "Venv",
    "rocm": "Rocm",
    "maxtext": "MaxText",
    "tf_source": "TensorFlowSource",
    "tf_cpu_fix": "TensorFlowWheel",
    "jax": "Jax",
    "te": "TransformerEngine",
    "primus": "Primus",
    "turbo": "Turbo",
    "jaxreqs": "JaxRequirements",
    "rccl": "Rccl",
    "rccl_ofi": "RcclOfi",
    "ucx": "Ucx",
    "openmpi": "OpenMpi",
    "manifest": "Manifest",
    "verify": "Verify",
}
# What `build` may say in a site's own stage. An installed package adds more, through the entry points.
BUILDERS = {"wheel": "WheelBuild", "cmake": "CMakeBuild", "autotools": "AutotoolsBuild"}
ENTRY_POINTS = "rocm_jax_install.stages"

STAGE_NAMES = tuple(BUILT_IN)
TENSORFLOW_VARIANTS = ("tf_source", "tf_cpu_fix")
# AMD's name for `te --force-source`.
TE_SOURCE = "te_source"
# Beside the stages, [estimates] has te_source and these: ROCm from wheels, and the work on all packages.
ROCM_WHEELS, PACKAGES = "rocm_wheels", "packages"
# The site's ROCm costs nothing, and must not borrow the tarball's figures.
ROCM_SYSTEM = "rocm_system"
STAGE_WORDS = ("all", *STAGE_NAMES, TE_SOURCE)


def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"rocm_jax_install.{module}"), name)


@functools.cache
def built_in_stages() -> dict[str, "type[Stage[Any]]"]:
    return {name: _load(f"stages.{name}", class_name) for name, class_name in BUILT_IN.items()}


@functools.cache
def builder(name: str) -> "type[Stage[Any]]":
    """The class behind `build = NAME`. Raises ValueError if there is none."""
    if name in BUILDERS:
        found = _load(f"stages.builders.{name}", BUILDERS[name])
    else:
        from importlib.metadata import entry_points

        installed = entry_points(group=ENTRY_POINTS)
        if name not in installed.names:
            choices = ", ".join([*BUILDERS, *sorted(installed.names)])
            raise ValueError(
                f"there is no builder `{name}`, only {choices}. "
                "Install the package that supplies it beside rocm-jax-install"
            )
        try:
            found = installed[name].load()
        except Exception as error:  # Someone else's code may raise anything.
            raise ValueError(f"the builder `{name}` cannot be loaded: {error!r}") from None
    if not (isinstance(found, type) and issubclass(found, _load("building.stage", "Stage"))):
        raise ValueError(f"the builder `{name}` is not a subclass of Stage")
    return found


def command_names() -> list[str]:
    """Each public module under commands/ is a command."""
    files = os.listdir(_load("commands", "__path__")[0])
    return sorted(name[:-3] for name in files if name.endswith(".py") and not name.startswith("_"))
