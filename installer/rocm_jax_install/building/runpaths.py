"""Makes built libraries movable: no RUNPATH may lead into scratch, a throwaway venv or this prefix."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure


@dataclass(frozen=True)
class Relocation:
    """Places are given relative to the generation, where the built tree will lie at `home`."""

    home: str
    # A folder as the build saw it, to its place.
    places: Mapping[Path, str]
    # Folders that will not exist, or must not be used, when the library runs.
    forbidden: Sequence[Path]
    # Places that every library must search, because no variable will name them.
    always: Sequence[str] = ()


def _origin(place: str, folder: str) -> str:
    relative = os.path.relpath(os.path.join("/g", place), os.path.join("/g", folder))
    return "$ORIGIN" if relative == "." else f"$ORIGIN/{relative}"


def _is_forbidden(entry: str, relocation: Relocation) -> bool:
    paths = (Path(os.path.normpath(entry)), Path(os.path.realpath(entry)))
    inside = any(path.is_relative_to(folder) for path in paths for folder in relocation.forbidden)
    return not entry.startswith(("$ORIGIN", "${ORIGIN}")) and (
        inside or entry.startswith("/opt/rocm") or not os.path.isabs(entry)
    )


def _relocated(entries: list[str], folder: str, siblings: list[str], relocation: Relocation) -> Iterator[str]:
    places = sorted(relocation.places.items(), key=lambda item: -len(item[0].parts))
    for entry in entries:
        path = Path(os.path.realpath(entry)) if os.path.isabs(entry) else None
        known = ((base.resolve(), place) for base, place in places)
        moved = next(
            (f"{to}/{path.relative_to(base)}" for base, to in known if path and path.is_relative_to(base)),
            None,
        )
        if moved:
            yield _origin(moved, folder)
        elif _is_forbidden(entry, relocation):
            # It led to the build tree's copy of a library that now lies in the artefact.
            yield from (_origin(sibling, folder) for sibling in siblings)
        else:
            yield entry


def _patchelf() -> str:
    folders = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", "posix_user"),
        *os.get_exec_path(),
    ]
    if found := shutil.which("patchelf", path=":".join([os.path.dirname(sys.executable), *folders])):
        return found
    raise Failure("patchelf, a dependency of rocm-jax-install, is missing")


def relocate_tree(tree: Path, relocation: Relocation, env: Mapping[str, str], step: Step) -> bool:
    """Rewrite the RUNPATHs under `tree`, and check the result. Returns whether anything changed."""
    from rocm_jax_install.host.elf import read_library

    paths = [Path(parent, name) for parent, _, names in os.walk(tree) for name in names]
    homes = {path.name: f"{relocation.home}/{path.parent.relative_to(tree)}" for path in paths}
    changed = False
    for library in filter(None, (read_library(path) for path in paths if not path.is_symlink())):
        path, entries, needed, old_kind = (
            library.path,
            list(library.written_path),
            library.needed,
            not library.runpath,
        )
        folder = f"{relocation.home}/{path.parent.relative_to(tree)}"
        siblings = [homes[name] for name in needed if name in homes]
        always = [_origin(place, folder) for place in relocation.always if needed]
        wanted = list(dict.fromkeys([*_relocated(entries, folder, siblings, relocation), *always]))
        if wanted == entries:
            continue
        change = ["--set-rpath", ":".join(wanted)] if wanted else ["--remove-rpath"]
        if wanted and old_kind:
            change.append("--force-rpath")
        with files.staged(path) as patched:
            process.run([_patchelf(), *change, "--output", patched, path], env=env, step=step)
            patched.chmod(path.stat().st_mode)
        after = read_library(path)
        if left := [
            entry for entry in (after.written_path if after else ()) if _is_forbidden(entry, relocation)
        ]:
            raise Failure(f"{path.name} still looks for libraries in {left[0]}, which will not last")
        changed = True
    return changed


def relocate_wheel(
    wheel: Path, out: Path, relocation: Relocation, env: Mapping[str, str], step: Step
) -> Path:
    """Put the wheel into `out`, packed again only if a library in it had to change."""
    unpacked = files.temporary_name(Path(env["TMPDIR"], "wheel"))
    tool: list[str | Path] = [sys.executable, "-I", "-m", "wheel"]
    try:
        process.run([*tool, "unpack", "--dest", unpacked, wheel], env=env, step=step)
        tree = next(unpacked.iterdir())
        if relocate_tree(tree, relocation, env, step):
            process.run([*tool, "pack", "--dest-dir", out, tree], env=env, step=step)
        else:
            shutil.copyfile(wheel, out / wheel.name)
    finally:
        files.remove(unpacked)
    return next(out.glob("*.whl"))
