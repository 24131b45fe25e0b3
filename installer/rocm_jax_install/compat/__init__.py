"""Keeps the import paths of earlier releases working. Nothing else in the package uses these names."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PACKAGE = "rocm_jax_install."

# Where each released module is now, and each name that left its module or was renamed.
MOVED = {
    "assemble": "install.assemble",
    "availability": "install.availability",
    "bench.json_files": "base.json_files",
    "bench.maxtext_tests": "unit_tests.maxtext",
    "bench.mlperf": "mlperf.scoring",
    "bench.rcps": "mlperf.rcps",
    "bundle": "install.bundle",
    "choose": "install.request",
    "cluster.proving": "cluster.verify",
    "cluster.spreading": "cluster.distribute",
    "console": "base.console",
    "decide": "install.lookups",
    "env.variables": "building.variables",
    "errors": "base.errors",
    "files": "base.files",
    "lock": "state.prefix_lock",
    "plan": "install.plan",
    "prefix": "state.prefix",
    "process": "base.process",
    "redact": "base.redact",
    "runner": "install.runner",
    "runpaths": "building.runpaths",
    "stage": "building.stage",
    "stage_names": "manifests.stage_names",
    "store": "state.store",
    "surroundings": "env.child_env",
    "target": "building.target",
    "tasks": "base.tasks",
    "text": "base.text",
    "toolbox": "building.services",
    "upkeep": "install.generations",
    "verification": "install.verification",
    "work": "building.build_context",
    "audit.drift:Finding": "audit.drift:Drift",
    "bench.maxtext_tests:Outcome": "unit_tests.maxtext:PytestResult",
    "cluster.preview:imagined": "cluster.preview:placeholder_nodes",
    "logs.explain:Finding": "logs.explain:LogFinding",
    "logs.signatures:Sieve": "compat.log_shapes:Sieve",
    "logs.signatures:shape_of": "compat.log_shapes:shape_of",
    "prefix:Memory": "state.prefix:StateFile",
    "runner:Outcome": "install.runner:InstallResult",
    "surroundings:trust": "env.child_env:ca_bundle",
    "toolbox:Toolbox": "building.services:Services",
    "training.recipe:TRAINER": "training.ranks:TRAINER",
    "training.recipe:add_variables": "training.ranks:add_variables",
    "training.recipe:command": "training.ranks:command",
    "training.recipe:job": "training.ranks:job",
    "training.launch:Outcome": "training.launch:TrainingResult",
    "work:Work": "building.build_context:BuildContext",
    "cluster.transport:PATIENCE_VARIABLE": "cluster.launchers.base:TIMEOUT_VARIABLE",
    "cluster.transport:patience": "cluster.launchers.base:node_timeout",
    "cluster.transport:allocation_options": "compat.replaced:allocation_options",
    "cluster.transport:commands": "compat.replaced:commands",
    "cluster.transport:in_allocation": "compat.replaced:in_allocation",
    "cluster.transport:launchers": "compat.replaced:launchers",
    "cluster.transport:own_job": "compat.replaced:own_job",
}
_WITH_OLD_NAMES = {MOVED.get(old, old) for old, colon, _ in (key.partition(":") for key in MOVED) if colon}


def _old_name(module: str, name: str) -> object:
    for old in (module, *(old for old, new in MOVED.items() if new == module)):
        if new := MOVED.get(f"{old}:{name}"):
            home, _, attribute = new.partition(":")
            return getattr(importlib.import_module(_PACKAGE + home), attribute)
    raise AttributeError(f"module {_PACKAGE + module!r} has no attribute {name!r}")


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        name = self.name.removeprefix(_PACKAGE)
        if name in MOVED:
            # The very same module, so that its classes and its state exist once.
            sys.modules[self.name] = importlib.import_module(_PACKAGE + MOVED[name])
        else:
            super().exec_module(module)
            vars(module)["__getattr__"] = lambda attribute: _old_name(name, attribute)


class Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        inner = name.removeprefix(_PACKAGE) if name.startswith(_PACKAGE) else ""
        if inner in MOVED:
            return ModuleSpec(name, _Loader(name, ""))
        spec = PathFinder.find_spec(name, path) if inner in _WITH_OLD_NAMES else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
