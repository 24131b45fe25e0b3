"""Released functions that the package itself no longer needs, in terms of what replaced them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from rocm_jax_install.base.console import Step
from rocm_jax_install.building import target as building
from rocm_jax_install.cluster import transport
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.slurm import Slurm
from rocm_jax_install.cluster.launchers.ssh import Ssh
from rocm_jax_install.fetching.download import Downloader
from rocm_jax_install.host import resources
from rocm_jax_install.manifests.record import Installed, Route
from rocm_jax_install.manifests.release import release_model
from rocm_jax_install.manifests.stage_names import built_in_stages
from rocm_jax_install.python import bytecode
from rocm_jax_install.stages import te
from rocm_jax_install.state.prefix import Generation


def in_allocation(user: Mapping[str, str]) -> bool:
    return bool(user.get("SLURM_JOB_ID"))


def own_job(on_node: Mapping[str, str], user: Mapping[str, str]) -> str | None:
    job, step = on_node.get("SLURM_JOB_ID"), on_node.get("SLURM_STEP_ID")
    return (job and step and f"{job}.{step}") if in_allocation(user) else job


def allocation_options(nodes: Nodes) -> list[str]:
    return Slurm(nodes, os.environ).allocation_options()


def launchers(nodes: Nodes, user: Mapping[str, str]) -> list[list[str]]:
    launcher = launcher_for(nodes, user)
    if isinstance(launcher, Ssh):
        return [launcher.command(host.name) for host in nodes.hosts]
    return [[word for command in launcher.preview() for word in command]]


def commands(nodes: Nodes, user: Mapping[str, str], python: Path | None) -> list[list[str]]:
    launcher = launcher_for(nodes, user)
    salloc = launcher.preview()[0] if launcher.scheduler and not in_allocation(user) else []
    return [[*salloc, *link.command] for link in transport.links(launcher, python)]


Release, STAGES, StageName = release_model(), built_in_stages(), str


def canonical(package: str) -> str:
    return canonicalize_name(package)


@dataclass(frozen=True)
class Target(building.Target):
    """With TransformerEngine's route in two fields of its own."""

    te_source_reason: str | None = None
    te_undecided: bool = False

    def __init__(
        self,
        prefix: Any,
        manifest: Any,
        python: Any,
        arch: Any,
        stages: Any,
        choices: Any,
        commits: Any,
        te_source_reason: str | None = None,
        te_undecided: bool = False,
        versions: Any = None,
        routes: Any = None,
    ) -> None:
        route = Route(code=te.HOST if te_source_reason else te.PREBUILT, reason=te_source_reason or "")
        super().__init__(
            prefix, manifest, python, arch, stages, choices, commits, versions, routes or {"te": route}
        )
        vars(self).update(te_source_reason=te_source_reason, te_undecided=te_undecided)


def _with_route(target: building.Target, route: Route) -> Target:
    old = {"te_source_reason": route.reason or None, "te_undecided": not route.confirmed}
    return Target(**{**vars(target), **old, "routes": {"te": route}})


def choose_route(target: building.Target, baseline: Installed | None, *, reconsider: bool) -> Target:
    earlier = baseline.stages.get("te") if baseline else None
    return _with_route(target, te.TransformerEngine(target).choose_route(earlier, reconsider=reconsider))


def confirm_route(target: building.Target, downloader: Downloader) -> Target:
    return _with_route(target, te.TransformerEngine(target).confirm_route(downloader))


def warm_up(generation: Generation, modules: list[str], env: Mapping[str, str], step: Step) -> None:
    bytecode.compile_imports(generation, modules, resources.jobs_that_fit(), env, step)
