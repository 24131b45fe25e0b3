"""The machine under examination: this one, or a capture of another's /sys, /proc and /dev."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.host import gpus
from rocm_jax_install.host.gpus import Gpu
from rocm_jax_install.host.resources import read_setting

LIVE = Path("/")


@dataclass(frozen=True)
class Machine:
    root: Path
    # The variables that a job would start with.
    env: Mapping[str, str]

    @property
    def is_live(self) -> bool:
        return self.root == LIVE

    @property
    def has_devices(self) -> bool:
        """A capture often leaves /dev out, which says nothing about the host."""
        return (self.root / "dev").is_dir()

    def read(self, path: str | Path) -> str:
        return read_setting(self.root / path)

    def glob(self, pattern: str) -> list[Path]:
        return sorted(self.root.glob(pattern))

    @functools.cached_property
    def gpus(self) -> list[Gpu]:
        return gpus.detect(self.env) if self.is_live else gpus.from_kfd(self.root)

    @functools.cached_property
    def open_gpus(self) -> list[Gpu]:
        return gpus.openable(self.gpus, self.root) if self.has_devices else self.gpus

    @functools.cached_property
    def visible_gpus(self) -> list[Gpu]:
        return gpus.visible(self.open_gpus, self.env)

    def settings(self, *names: str) -> tuple[str, ...]:
        """NAME=value, for those of these variables that are set."""
        return tuple(f"{name}={self.env[name]}" for name in names if name in self.env)


def captured_root(folder: Path) -> Path:
    if not any((folder / name).is_dir() for name in ("sys", "proc", "dev", "nodes")):
        hint = "The `host` folder in the archive of `doctor --report` is such a capture."
        raise BadInput(f"--sysroot: {folder} has no sys, proc or dev folder", hint=hint)
    return folder


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more if names else "none"
