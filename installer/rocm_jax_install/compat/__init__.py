"""Keeps the import paths of earlier releases working. Nothing else in the package uses these names."""

import importlib
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PACKAGE = "rocm_jax_install."

# Where each released module is now, and each name that left its module or was renamed.
MOVED = {
    "assemble": "install.assemble",
    "audit.drift:Finding": "audit.drift:Drift",
    "availability": "install.availability",
    "bench.json_files": "base.json_files",
    "bench.maxtext_tests": "unit_tests.maxtext",
    "bench.maxtext_tests:Outcome": "unit_tests.maxtext:PytestResult",
    "bench.mlperf": "mlperf.scoring",
    "bench.rcps": "mlperf.rcps",
    "bundle": "install.bundle",
    "choose": "install.request",
    "cluster.preview:imagined": "cluster.preview:placeholder_nodes",
    "cluster.proving": "cluster.verify",
    "cluster.spreading": "cluster.distribute",
    "cluster.transport:PATIENCE_VARIABLE": "cluster.launchers.base:TIMEOUT_VARIABLE",
    "cluster.transport:allocation_options": "compat.replaced:allocation_options",
    "cluster.transport:commands": "compat.replaced:commands",
    "cluster.transport:in_allocation": "compat.replaced:in_allocation",
    "cluster.transport:launchers": "compat.replaced:launchers",
    "cluster.transport:own_job": "compat.replaced:own_job",
    "cluster.transport:patience": "cluster.launchers.base:node_timeout",
    "console": "base.console",
    "decide": "install.lookups",
    "env.variables": "building.variables",
    "errors": "base.errors",
    "files": "base.files",
    "lock": "state.prefix_lock",
    "logs.explain:Finding": "logs.explain:LogFinding",
    "logs.signatures:Sieve": "compat.log_shapes:Sieve",
    "logs.signatures:shape_of": "compat.log_shapes:shape_of",
    "manifests.loader:canonical": "compat.replaced:canonical",
    "manifests.schema:Autotools": "stages.ucx:MpiSettings",
    "manifests.schema:Jax": "stages.jax:JaxSettings",
    "manifests.schema:MaxText": "stages.maxtext:MaxTextSettings",
    "manifests.schema:Plugin": "stages.jax:Plugin",
    "manifests.schema:Primus": "stages.primus:PrimusSettings",
    "manifests.schema:Rccl": "stages.rccl:RcclSettings",
    "manifests.schema:Release": "compat.replaced:Release",
    "manifests.schema:Rocm": "stages.rocm:RocmSettings",
    "manifests.schema:RocmWheels": "stages.rocm:RocmWheels",
    "manifests.schema:Tarball": "stages.rocm:Tarball",
    "manifests.schema:Te": "stages.te:TeSettings",
    "manifests.schema:TensorFlow": "stages.tf_cpu_fix:TensorFlowSettings",
    "manifests.schema:Turbo": "stages.turbo:TurboSettings",
    "plan": "install.plan",
    "prefix": "state.prefix",
    "prefix:Memory": "state.prefix:StateFile",
    "process": "base.process",
    "python.bytecode:warm_up": "compat.replaced:warm_up",
    "redact": "base.redact",
    "runner": "install.runner",
    "runner:Outcome": "install.preparation:InstallResult",
    "runner:active_record": "install.preparation:active_record",
    "runner:cache_for": "install.options:cache_for",
    "runner:check_host": "install.preparation:check_host",
    "runner:forced_stages": "install.options:forced_stages",
    "runner:jobs_for": "install.options:jobs_for",
    "runner:mirrors_for": "install.options:mirrors_for",
    "runner:remember": "install.options:remember",
    "runner:toolbox": "install.transaction:services",
    "runner:verify_only": "install.transaction:verify_only",
    "runpaths": "building.runpaths",
    "stage": "building.stage",
    "stage_names": "manifests.stage_names",
    "stage_names:StageName": "compat.replaced:StageName",
    "stages.autotools": "stages.ucx",
    "stages.autotools:Autotools": "stages.ucx:MpiLibrary",
    "stages.extension:only_wheel": "stages.builders.wheel:only_wheel",
    "stages.te:choose_route": "compat.replaced:choose_route",
    "stages.te:confirm_route": "compat.replaced:confirm_route",
    "stages:STAGES": "compat.replaced:STAGES",
    "store": "state.store",
    "surroundings": "env.child_env",
    "surroundings:trust": "env.child_env:ca_bundle",
    "target": "building.target",
    "target:Target": "compat.replaced:Target",
    "tasks": "base.tasks",
    "text": "base.text",
    "toolbox": "building.services",
    "toolbox:Toolbox": "building.services:Services",
    "training.launch:Outcome": "training.launch:TrainingResult",
    "training.recipe:TRAINER": "training.ranks:TRAINER",
    "training.recipe:add_variables": "training.ranks:add_variables",
    "training.recipe:command": "training.ranks:command",
    "training.recipe:job": "training.ranks:job",
    "upkeep": "install.generations",
    "verification": "install.verification",
    "work": "building.build_context",
    "work:Work": "building.build_context:BuildContext",
}
_LOST_A_NAME = {old.partition(":")[0] for old in MOVED if ":" in old}


def _old_name(module: str, name: str) -> object:
    if new := MOVED.get(f"{module}:{name}") or (module in MOVED and f"{MOVED[module]}:{name}"):
        home, _, attribute = new.partition(":")
        return getattr(importlib.import_module(_PACKAGE + home), attribute)
    raise AttributeError(f"module {_PACKAGE + module!r} has no attribute {name!r}")


class _Loader(SourceFileLoader):
    """Gives a module its old names. One that has moved is made of nothing else."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = lambda name: _old_name(self.name.removeprefix(_PACKAGE), name)


class Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        inner = name.removeprefix(_PACKAGE) if name.startswith(_PACKAGE) else ""
        if inner in MOVED:
            return ModuleSpec(name, _Loader(name, ""))
        spec = PathFinder.find_spec(name, path) if inner in _LOST_A_NAME else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
