"""The layout under a prefix, its generations, and the atomic switch between them."""

import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import Installed, Versioned, read_stored
from rocm_jax_install.state import history

# Each link under the prefix, and what it stands for in the active generation.
LINKS = {
    "env.sh": "env.sh",
    "installed.json": "installed.json",
    "modulefiles": "modulefiles",
    "rocm": "rocm",
    "venv": "venv",
    "workspace/.manifest": ".manifest",
    "workspace/maxtext": "maxtext",
    "workspace/Primus": "Primus",
}
_OURS_IN_A_GENERATION = (
    r"venv|modulefiles|env\.sh|installed\.json|constraints\.txt"
    r"|(pylock|release)\.toml|release\.lock|\.manifest|\.folders|\.tmp-\w+"
)
# A generation names its stages' folders in .folders. One without that file can have only these.
_FOLDERS_OF_FORMAT_1 = "rocm maxtext Primus ucx openmpi"
_FOLDERS = ("cache", "checkouts", "current", "generations", "logs", "python", "store", "workspace")
# AMD's variables that ask for a link somewhere else, and its target under the prefix.
LINK_VARIABLES = {
    "VENV_DIR": "venv",
    "ROCM_DIR": "rocm",
    "WORKSPACE_DIR": "workspace",
    "MAXTEXT_DIR": "workspace/maxtext",
}


@dataclass(frozen=True)
class Generation:
    """One whole environment. It is complete once it has its installed.json."""

    path: Path

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def prefix(self) -> "Prefix":
        return Prefix(self.path.parent.parent)

    @property
    def venv(self) -> Path:
        return self.path / "venv"

    @property
    def python(self) -> Path:
        return self.venv / "bin/python"

    @property
    def site_packages(self) -> Path:
        return next(self.venv.glob("lib/python*/site-packages"), self.venv / "lib/site-packages")

    @property
    def rocm(self) -> Path:
        return self.path / "rocm"

    @property
    def env_script(self) -> Path:
        return self.path / "env.sh"

    @property
    def activate_script(self) -> Path:
        return self.venv / "bin/activate"

    @property
    def record_path(self) -> Path:
        return self.path / "installed.json"

    @property
    def lock_path(self) -> Path:
        return self.path / "pylock.toml"

    @property
    def constraints_path(self) -> Path:
        """For pip's --constraint: our packages at their versions, and the excluded ones at none."""
        return self.path / "constraints.txt"

    @property
    def manifest_path(self) -> Path:
        return self.path / "release.toml"

    @property
    def complete(self) -> bool:
        return self.record_path.exists()

    @property
    def is_all_ours(self) -> bool:
        """False once the user has put something here: env.sh calls this folder WORKSPACE_DIR."""
        listing = self.path / ".folders"
        folders = (listing.read_text() if listing.exists() else _FOLDERS_OF_FORMAT_1).split()
        return all(
            name in folders or re.fullmatch(_OURS_IN_A_GENERATION, name) for name in os.listdir(self.path)
        )

    def create(self, folders: Sequence[str]) -> None:
        self.path.mkdir(parents=True)
        files.write_atomically(self.path / ".folders", "\n".join(folders))

    def record(self) -> Installed:
        return read_stored(
            Installed,
            self.record_path,
            hint="`rocm-jax-install rollback N` activates another generation. Or delete the link `current` "
            "in the prefix and install again: the store is reused, so nothing is compiled.",
        )


class State(Versioned):
    """What a prefix knows apart from its generations, so that a failed install does not lose it."""

    mirrors: dict[str, str] = {}
    cache: str | None = None
    commits: dict[str, str] = {}
    digests: dict[str, str] = {}


@dataclass(frozen=True)
class Prefix:
    path: Path

    @property
    def current(self) -> Path:
        return self.path / "current"

    @property
    def state_path(self) -> Path:
        return self.path / "state.json"

    @property
    def store(self) -> Path:
        return self.path / "store"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    @property
    def checkouts(self) -> Path:
        return self.path / "checkouts"

    @property
    def pythons(self) -> Path:
        return self.path / "python"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def python_launcher(self) -> Path:
        """Not in bin/: that may be on PATH, when the prefix is a folder such as ~/.local."""
        return self.path / "ide/python"

    @property
    def kernel_spec(self) -> Path:
        """Jupyter names a kernel after its folder."""
        return self.path / "ide/rocm-jax/kernel.json"

    @property
    def identity(self) -> str:
        """An id for this user, prefix and host. It names the scratch folder and marks child processes."""
        return f"{os.getuid()}-{files.key_of([str(self.path), os.uname().nodename])[:10]}"

    def generation(self, number: int) -> Generation:
        return Generation(self.path / "generations" / str(number))

    def generations(self) -> list[Generation]:
        names = [path.name for path in self.path.glob("generations/*") if path.name.isdecimal()]
        return [self.generation(number) for number in sorted(map(int, names))]

    def active(self) -> Generation | None:
        if not os.path.lexists(self.current):
            return None
        name = Path(os.readlink(self.current)).name if self.current.is_symlink() else ""
        if not name.isdecimal() or not self.generation(int(name)).complete:
            raise BadInput(
                f"{self.current} does not lead to a complete generation",
                hint="`rocm-jax-install rollback N` activates another. Or delete it and install again.",
            )
        return self.generation(int(name))

    def require_active(self) -> Generation:
        if generation := self.active():
            return generation
        raise BadInput(
            f"Nothing is installed in {self.path}",
            hint=f"Install it first: rocm-jax-install all --prefix {self.path}",
        )

    def state(self) -> State:
        if not self.state_path.exists():
            return State()
        hint = (
            'Restore it, or replace its text with {"format": 1}: that forgets mirrors and first-use digests.'
        )
        return read_stored(State, self.state_path, hint)

    def check_ours(self) -> None:
        """Refuse a folder where we would have to overwrite something."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"The prefix {self.path} is not a folder")
        taken = [
            name for name in (*_FOLDERS, *LINKS) if "/" not in name and os.path.lexists(self.path / name)
        ]
        if taken and not self.state_path.exists():
            from_script = (self.path / "venv/pyvenv.cfg").exists() and "generations" not in taken
            what = "an environment that AMD's setup.sh or another tool made" if from_script else "other files"
            raise BadInput(
                f"{self.path} holds {what} ({', '.join(sorted(taken))}); nothing was changed",
                hint=f"Install beside it with another --prefix, such as {self.path}/stack. "
                "MAXTEXT_DIR makes the new environment use a MaxText checkout of yours.",
            )

    def check_writable(self, *, by_trying: bool = True) -> None:
        """Write a test file, as permissions do not show NFS root squashing or a file system like /proc."""
        writable = files.can_write(self.path)
        if writable and by_trying and not self.state_path.exists():
            trial = files.temporary_name(files.nearest_existing(self.path) / "trial")
            try:
                trial.mkdir()
                trial.rmdir()
            except OSError:
                writable = False
        if not writable:
            raise BadInput(
                f"Cannot write to the prefix {self.path}", hint="Choose a folder of yours with --prefix."
            )

    def check_name(self, platform: Literal["rocm", "cpu"]) -> None:
        """TransformerEngine passes paths to a shell unquoted, so ROCm allows fewer characters."""
        forbidden = r"[^\w@%+=,./~-]" if platform == "rocm" else r"[\x00-\x1f\x7f:$`\"'\\\udc80-\udcff]"
        if found := re.search(forbidden, str(self.path)):
            raise BadInput(
                f"The prefix {str(self.path)!r} contains {found[0]!r}, "
                f"which {'ROCm tools' if platform == 'rocm' else 'search paths and scripts'} cannot handle",
                hint="Choose a --prefix of letters, digits, '-', '_' and '.'.",
            )

    def active_until(self) -> dict[int, float]:
        """By number, for the generations that are not active: when each last was, at the latest."""
        return history.active_until(self.current, [each.number for each in self.generations()])

    def switch_to(self, generation: Generation) -> None:
        """One rename makes the generation the active one."""
        times = self.active_until()
        leaving = self.current.resolve().name
        files.link_relative(self.current, generation.path)
        if leaving.isdecimal():
            times[int(leaving)] = time.time()
        history.record_switch(self.current, times)
        self.update_links()

    def update_links(self) -> None:
        """The links go through `current`, so they change only when a part comes or goes."""
        for name, inner in LINKS.items():
            link = self.path / name
            target = os.path.relpath(self.current / inner, link.parent)
            ours = link.is_symlink() and os.readlink(link) == target
            wanted = (self.current / inner).exists()
            if wanted and not os.path.lexists(link):
                link.parent.mkdir(exist_ok=True)
                files.set_link(link, target)
            elif wanted and not ours:
                console.warn(f"{link} is not our link, and is left as it is; use {self.current / inner}")
            elif ours and not wanted:
                link.unlink()

    def make_requested_links(self, environ: Mapping[str, str]) -> None:
        for variable, name in LINK_VARIABLES.items():
            link, target = Path(os.path.abspath(environ.get(variable) or self.path / name)), self.path / name
            if not target.exists() or os.path.realpath(link) == os.path.realpath(target):
                continue
            if os.path.lexists(link):
                console.warn(f"{variable}={link} exists, and is left as it is; ours is {target}")
            else:
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
                console.say(f"{variable}: {link} now leads to {target}")


class StateFile:
    """The prefix's state, saved at each change. Only the holder of the prefix's lock may make one."""

    def __init__(self, prefix: Prefix) -> None:
        self._path, self._changing = prefix.state_path, threading.RLock()
        self.state = prefix.state()

    def update(self, **fields: object) -> None:
        with self._changing:
            changed = self.state.model_copy(update=fields)
            if changed != self.state or not self._path.exists():
                changed.write(self._path)
                self.state = changed

    def add(self, table: Literal["commits", "digests"], key: str, value: str) -> None:
        with self._changing:
            self.update(**{table: {**getattr(self.state, table), key: value}})
