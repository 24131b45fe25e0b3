"""Runs the bundled uv, ignoring the user's uv configuration."""

import threading
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.python import contents, site

_LONGEST_UNZIP_SECONDS = 600


def _edited_files(wheel: Path) -> list[str]:
    """Of an unzipped wheel in uv's cache, the files that are not as its RECORD says."""
    # uv renames the folder once it is whole. A chmod or a copy moves that time too, hence the bound.
    renamed = wheel.stat().st_ctime
    claims = contents.claims_in(
        (each.name, each.rows(), min(renamed, each.record_time + _LONGEST_UNZIP_SECONDS))
        for each in site.distributions(wheel)
    )
    return [path for _, path, _ in contents.damage(wheel, claims, deep=False)]


class Uv:
    def __init__(
        self,
        env: Mapping[str, str],
        *,
        cache: Path,
        folder: Path,
        index: str | None,
        offline: bool,
        timeout: float,
    ) -> None:
        from uv import find_uv_bin

        self.cache, self.folder, self.index = cache, folder, index
        self._checking, self._cache_is_checked = threading.Lock(), False
        self._binary = find_uv_bin()
        # Naming a file keeps uv from finding a stray uv.toml.
        self._config = folder / "no-settings.toml"
        self._config.touch()
        self._env = {
            **env,
            "NO_COLOR": "1",
            "UV_CACHE_DIR": str(cache),
            "UV_HTTP_TIMEOUT": str(int(timeout)),
            "UV_LINK_MODE": "hardlink",
            "UV_NO_PROGRESS": "1",
            "UV_OFFLINE": "1" if offline else "0",
            "UV_PREVIEW_FEATURES": "pylock",
            # Otherwise uv's allocator gives a buffer back to the kernel after each file that it unzips.
            "_RJEM_MALLOC_CONF": "thp:always",
            # In a variable, its credentials are in no file and no process listing.
            **({"UV_DEFAULT_INDEX": index} if index else {}),
        }

    def run(
        self,
        *arguments: str | Path,
        step: Step | None,
        cwd: Path | None = None,
        config: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        command: list[str | Path] = [self._binary, "--config-file", config or self._config, *arguments]
        process.run(command, env={**self._env, **(env or {})}, cwd=cwd or self.folder, step=step)

    def _forget_edited_wheels(self, step: Step) -> None:
        """A venv's files are hard links into the cache, so an edit in place would reach each later venv."""
        with self._checking:
            if self._cache_is_checked:
                return
            wheels = self.cache.glob("archive-v*/*/")
            edited = {wheel: paths for wheel in wheels if (paths := _edited_files(wheel))}
            for wheel, paths in edited.items():
                more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
                step.note(f"changed in place, and not taken into the new generation: {paths[0]}{more}")
                # With no name, uv would empty the whole cache.
                if names := [each.name for each in site.distributions(wheel)]:
                    self.run("cache", "clean", *names, step=step)
                files.discard(wheel)
            self._cache_is_checked = True

    def make_venv(self, venv: Path, python: Path, step: Step) -> None:
        self._forget_edited_wheels(step)
        # uv refuses to clear what a killed `uv venv` left.
        files.remove(venv)
        self.run("venv", "--no-project", "--no-python-downloads", "--python", python, venv, step=step)
