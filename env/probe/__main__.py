"""Usage: python FOLDER/__main__.py SPEC.json RESULTS.jsonl

`python FOLDER` works too, but then Python caches this file's bytecode in the folder before it runs.
"""

import os
import sys
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from typing import Any


class UncachedLoader(SourceFileLoader):
    """Writes no bytecode beside the probe. The venv's modules keep the usual loader, and get theirs."""

    def set_data(self, *arguments: Any, **options: Any) -> None:
        pass


def mount_package(name: str) -> None:
    """Make this folder a package, and take it off sys.path, where its files could shadow the venv's."""
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    sys.path_importer_cache[folder] = FileFinder(folder, (UncachedLoader, [".py"]))
    package = ModuleSpec(name, None, is_package=True)
    package.submodule_search_locations = [folder]
    sys.modules[name] = module_from_spec(package)


if __name__ == "__main__":
    __package__, __spec__ = "rocm_jax_probe", None
    mount_package(__package__)

    from .sequence import main

    main(sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    # The results are complete: a GPU runtime that hangs or crashes while it unloads must not void them.
    os._exit(0)
