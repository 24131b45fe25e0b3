"""Runs the bundled uv, ignoring the user's uv configuration."""

from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step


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

    def make_venv(self, venv: Path, python: Path, step: Step) -> None:
        # uv refuses to clear what a killed `uv venv` left.
        files.remove(venv)
        self.run("venv", "--no-project", "--no-python-downloads", "--python", python, venv, step=step)
