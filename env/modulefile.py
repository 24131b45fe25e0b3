"""Renders the modulefile: env.sh's twin, in the Tcl that both Lmod and Environment Modules read."""

import re
from collections.abc import Iterator
from pathlib import Path

from rocm_jax_install.manifests.record import Activation

# With no version in its name, a loaded module can still be unloaded after the prefix changes its release.
PLACE = "modulefiles/rocm-jax"
_TEMPLATE = Path(__file__).with_name("modulefile.tcl.in")


def _quote(value: str) -> str:
    return '"' + re.sub(r'[\\"$\[\]{}]', r"\\\g<0>", value).replace("\n", r"\n") + '"'


def _settings(activation: Activation) -> Iterator[str]:
    yield f"set ::rji_drops_rocm {int(activation.drops_foreign_rocm)}"
    yield f"set ::rji_own_rocm {_quote(activation.own_rocm)}"
    for name in activation.unset:
        yield f"rji_unset {name}"
    tables = {
        "set": activation.fixed,
        "default": activation.defaults,
        "per_user": activation.per_user,
        "word": activation.words,
    }
    for verb, table in tables.items():
        yield from (f"rji_{verb} {name} {_quote(value)}" for name, value in sorted(table.items()))
    for name, entries in sorted(activation.paths.items()):
        line = f"rji_path {name} {_quote(':'.join(entries))}"
        if name == "LD_LIBRARY_PATH" and activation.build_libraries:
            yield 'if {[rji_get PRIMUS_JAX_KEEP_ROCM_LD] eq "1"} {'
            yield f"    rji_path {name} {_quote(':'.join([*activation.build_libraries, *entries]))}"
            yield from ("} else {", f"    {line}", "}")
        else:
            yield line


def render(activation: Activation, title: str) -> str:
    before, _, after = _TEMPLATE.read_text().partition("@SETTINGS@")
    settings = "\n".join(f"    {line}" for line in _settings(activation))
    return before.replace("@TITLE@", _quote(title)) + settings + after
