"""Keeps the import paths of earlier releases working. Nothing else in the package uses these names."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PACKAGE = "rocm_jax_install."

# Where each released module is now, and each name that left its module or was renamed.
MOVED = {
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
