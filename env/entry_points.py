"""The ways into an environment besides env.sh and the modulefile: other shells, IDEs and Jupyter."""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.env import shells
from rocm_jax_install.state.prefix import Generation, Prefix


def _launcher(env_script: Path) -> str:
    return (
        f"#!/bin/sh\n# {shells.MARK}\n# Starts the active generation's Python inside its environment.\n"
        f'. {shlex.quote(str(env_script))} && exec "$VIRTUAL_ENV/bin/python" "$@"\n'
    )


def _kernel_spec(prefix: Prefix) -> str:
    spec = {
        "argv": [str(prefix.python_launcher), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": f"ROCm JAX ({prefix.path.name})",
        "language": "python",
        "metadata": {"debugger": True, "comment": shells.MARK},
    }
    return json.dumps(spec, indent=2) + "\n"


def _update(path: Path, text: str) -> None:
    wanted, found = os.fsencode(text), path.read_bytes() if path.exists() else None
    mode = 0o755 if text.startswith("#!") else None
    if found == wanted and (not mode or os.access(path, os.X_OK)):
        return
    if found and not shells.is_ours(path):
        console.warn(f"{path} is not our file, and is left as it is; move it away to get ours")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, wanted, mode)


def update_prefix(prefix: Prefix) -> None:
    """These lead through `current` and belong to no generation, so they serve whichever one is active."""
    if not files.can_write(prefix.path):
        return
    env_script, csh = prefix.current / "env.sh", prefix.path / "env.csh"
    texts = {
        prefix.path / "env.fish": shells.render_fish(env_script),
        csh: shells.render_csh(env_script, csh),
        prefix.python_launcher: _launcher(env_script),
        prefix.kernel_spec: _kernel_spec(prefix),
    }
    for path, text in texts.items():
        try:
            _update(path, text)
        except OSError as error:
            console.warn(f"Cannot write {path}: {error.strerror}")


def write_python_defaults(generation: Generation, defaults: Mapping[str, str]) -> None:
    """A Python that is started without env.sh must not train on the CPU, or without the guard against NaN."""
    # One line, as Python runs only those lines of such a file that start with `import`.
    update = f"os.environ.update({dict(defaults)!a} | dict(os.environ))"
    text = f'import os; "_RJI_NAMES" in os.environ or {update}\n'
    (generation.site_packages / "rocm-jax-defaults.pth").write_text(text)


def replace_activate_scripts(generation: Generation) -> None:
    """IDEs source these in their terminals, and the venv's own would set none of the release's variables."""
    env_script, activate = generation.env_script, generation.activate_script
    csh = activate.with_suffix(".csh")
    texts = {
        activate: f". {shlex.quote(str(env_script))}\n",
        activate.with_suffix(".fish"): shells.render_fish(env_script),
        csh: shells.render_csh(env_script, csh),
    }
    for path, text in texts.items():
        path.write_bytes(os.fsencode(text))
