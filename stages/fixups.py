"""Work-arounds for upstream faults. The manifest switches on those that only some releases need.

Each checks that it applies before it writes, and replaces files by rename, as they are hard links.
"""

import re
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.python import site


def setting(release: Release, *names: str) -> dict[str, str]:
    return {f"fix-up {name}": "on" for name in names if getattr(release.fixups, name)}


def _with_item(path: Path, opening: str, item: str, *, fixed_upstream: str) -> str | None:
    """The file's text with `item` first in the list that `opening` begins; None if it needs no change."""
    text = path.read_text() if path.is_file() else ""
    if fixed_upstream in text:
        return None
    found = re.search(rf"({opening})([^\])]*)", text)
    if found is None:
        raise Failure(
            f"The fix-up plugin_names does not recognise {path}; nothing was changed",
            hint="If this version no longer needs it, set `fixups.plugin_names = false` in your manifest.",
        )
    if re.search(rf"""["']{re.escape(item)}["']""", found[2]):
        return None
    return f'{text[: found.end(1)]}"{item}", {text[found.end(1) :]}'


def _write(site_packages: Path, edits: dict[Path, str | None], step: Step) -> None:
    needed = {path: text for path, text in edits.items() if text is not None}
    for path, text in needed.items():
        files.write_atomically(path, text)
        step.log(f"patched {path}")
    site.note_changes(site_packages, list(needed))


def plugin_names(site_packages: Path, package: str, step: Step) -> None:
    """jaxlib 0.11.0 and its PJRT shim look for the plugin under older names only."""
    jaxlib = site_packages / "jaxlib/plugin_support.py"
    shim = site_packages / f"jax_plugins/xla_{package.split('_')[1]}/__init__.py"
    lists = {
        jaxlib: (r'"rocm"\s*:\s*\[', "_discovered_rocm_plugin_module_names"),
        shim: (r"for pkg_name in \[", "rpartition('xla_rocm')"),
    }
    # Both are worked out before either is written.
    edits = {
        path: _with_item(path, opening, package, fixed_upstream=marker)
        for path, (opening, marker) in lists.items()
    }
    _write(site_packages, edits, step)


def te_core_name(site_packages: Path, core: str, step: Step) -> None:
    """TransformerEngine finds its native core by the distribution's name."""
    path = site_packages / "transformer_engine/common/__init__.py"
    text = path.read_text() if path.is_file() else ""
    older = re.search(r"""te_core_packages\b.*?["']transformer-engine-rocm7["']""", text, re.S)
    if re.search(rf"""["']{re.escape(core)}["']""", text):
        return
    if older is None:
        # Whether TE still finds its core is for verification to say.
        step.note(f"the fix-up te_core_name does not recognise {path}, and leaves it alone")
        return
    _write(site_packages, {path: f'{text[: older.end()]}, "{core}"{text[older.end() :]}'}, step)


def single_comgr(site_packages: Path, step: Step) -> None:
    """Two copies of this library in one process register an LLVM option twice, and abort."""
    core, devel = (site_packages / f"_rocm_sdk_{part}/lib/libamd_comgr.so.3" for part in ("core", "devel"))
    if core.exists() and devel.exists() and not core.samefile(devel):
        files.link_relative(core, devel)
        site.note_changes(site_packages, [core])
        step.log(f"{core} now leads to {devel}")


def tensorflow_text_requirement(site_packages: Path, step: Step) -> None:
    """It names `tensorflow`, so `pip check` would fail, and pip would refuse whatever depends on it."""
    requirement = re.compile(r"^Requires-Dist: tensorflow(?![\w.-])", re.MULTILINE)
    for path in site_packages.glob("tensorflow_text-*.dist-info/METADATA"):
        text, count = requirement.subn(r"\g<0>-cpu", path.read_text("utf-8"))
        _write(site_packages, {path: text if count else None}, step)


def flaxlib_source(site_packages: Path, step: Step) -> None:
    """Unused source that flax ships, and that security scanners flag."""
    folder = site_packages / "flaxlib_src"
    if folder.is_dir():
        files.remove(folder)
        site.note_changes(site_packages, [folder])
        step.log(f"removed {folder}")
