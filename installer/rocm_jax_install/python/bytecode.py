"""Bytecode for what is really imported, so that no rank compiles it at each start.

Compiling everything takes longer than the install. Verification's imports write what matters; a later
generation links those files, and compiles only the ones whose source changed.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.env.activation import inside
from rocm_jax_install.state.prefix import Generation

_IMPORT_EACH = Path(__file__).parent.parent / "env/import_each.py"
_TIMEOUT_SECONDS = 600


def _same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def inherit(old: Generation, new: Generation, env: Mapping[str, str], step: Step) -> bool:
    """Returns whether the old generation had any bytecode to pass on."""
    old_site, new_site = str(old.site_packages), str(new.site_packages)
    if old.site_packages.parent.name != new.site_packages.parent.name:
        return False
    changed, linked = [], 0
    for folder, _, names in os.walk(old_site):
        if not folder.endswith("/__pycache__"):
            continue
        twin = new_site + folder[len(old_site) :]
        for name in names:
            source = f"{name.partition('.')[0]}.py"
            new_source = os.path.join(os.path.dirname(twin), source)
            if _same_file(os.path.join(os.path.dirname(folder), source), new_source):
                os.makedirs(twin, exist_ok=True)
                if not os.path.exists(f"{twin}/{name}"):
                    files.link_or_copy(f"{folder}/{name}", f"{twin}/{name}")
                linked += 1
            elif os.path.exists(new_source):
                changed.append(new_source)
    if changed:
        listing = Path(env["TMPDIR"], "changed-sources.txt")
        listing.write_text("\n".join(changed))
        process.run(
            [new.python, "-I", "-m", "compileall", "-q", "-i", listing], env=env, step=step, check=False
        )
    return bool(linked or changed)


def warm_up(generation: Generation, modules: list[str], env: Mapping[str, str], step: Step) -> None:
    command = inside(
        generation.env_script, ["env", "JAX_PLATFORMS=cpu", "python", "-I", str(_IMPORT_EACH), *modules]
    )
    quiet = {**env, "DECOUPLE_GCLOUD": "TRUE"}
    process.run(command, env=quiet, cwd=Path(env["TMPDIR"]), step=step, timeout=_TIMEOUT_SECONDS, check=False)
