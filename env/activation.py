"""Renders env.sh, and removes its variables from an inherited environment."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from rocm_jax_install.manifests.record import Activation

_TEMPLATE = Path(__file__).with_name("env.sh.in")
_USER_CACHE = '"${XDG_CACHE_HOME:-${HOME:-/tmp/rocm-jax-$$}/.cache}"'
_SYSTEM_FOLDERS = re.compile(r"/usr/(bin|lib|lib64|lib/.*-linux-gnu|include)")


def _quote(value: str) -> str:
    # Always in quotes: zsh expands a bare word that starts with "=".
    quoted = shlex.quote(value)
    return quoted if quoted.startswith("'") else f"'{quoted}'"


def _settings(activation: Activation) -> Iterator[str]:
    yield f"_rji_drops_rocm={'yes' if activation.drops_foreign_rocm else ''}"
    yield f"_rji_own_rocm={_quote(activation.own_rocm)}"
    for name in activation.unset:
        yield f"_rji_unset {name}"
    for name, value in sorted(activation.fixed.items()):
        yield f"_rji_set {name} {_quote(value)}"
    for name, value in sorted(activation.defaults.items()):
        yield f"_rji_default {name} {_quote(value)}"
    for name, folder in activation.per_user.items():
        yield f"_rji_default {name} {_USER_CACHE}/{_quote(folder)}"
    for name, word in sorted(activation.words.items()):
        yield f"_rji_word {name} {_quote(word)}"
    for name, entries in sorted(activation.paths.items()):
        line = f"_rji_path {name} {_quote(':'.join(entries))}"
        if name == "LD_LIBRARY_PATH" and activation.build_libraries:
            yield 'if [ "${PRIMUS_JAX_KEEP_ROCM_LD-}" = 1 ]; then'
            yield f"    _rji_path {name} {_quote(':'.join([*activation.build_libraries, *entries]))}"
            yield f"else\n    {line}\nfi"
        else:
            yield line


def render(activation: Activation, title: str) -> str:
    """Every value comes back from the shell byte for byte, and none is executed."""
    before, _, after = _TEMPLATE.read_text().partition("@SETTINGS@")
    return before.replace("@TITLE@", title) + "\n".join(_settings(activation)) + after


def without_activation(env: Mapping[str, str]) -> dict[str, str]:
    """The user's own variables: what `deactivate` would leave."""
    own = {name: value for name, value in env.items() if not name.startswith("_RJI_")}
    for name in filter(None, env.get("_RJI_NAMES", "").split(",")):
        old, new, added, word = (env.get(f"_RJI_{kind}_{name}", "") for kind in ("OLD", "NEW", "ADD", "WORD"))
        if (f"x:{env[name]}" if name in env else "") == new:
            own.pop(name, None)
            if old.startswith("x:"):
                own[name] = old[2:]
        elif added and name in env:
            own[name] = ":".join(entry for entry in env[name].split(":") if entry not in added.split(":"))
        elif word and name in env:
            own[name] = " ".join(each for each in env[name].split(" ") if each != word)
            if not own[name]:
                del own[name]
    return own


def is_rocm_folder(entry: str) -> bool:
    """Whether a search-path entry belongs to a ROCm install, by the same signs as env.sh uses."""
    if _SYSTEM_FOLDERS.fullmatch(entry):
        return False
    signs = [f"{'../' * depth}.info/version" for depth in (1, 2, 3)]
    signs += ["libamdhip64.so", "libhsa-runtime64.so.1"]
    in_opt = re.match(r"/opt/rocm($|/|-[0-9])", entry)
    return bool(in_opt) or any(os.path.exists(f"{entry}/{sign}") for sign in signs)


def inside(script: Path, command: list[str]) -> list[str]:
    """A command line that sources an env.sh, then becomes `command`."""
    return ["/bin/sh", "-c", '. "$0" && exec "$@"', str(script), *command]
