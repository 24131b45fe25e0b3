"""Activation for fish and csh. Their scripts run env.sh in /bin/sh, so its rules are written only once."""

import os
import re
import shlex
from pathlib import Path

# In the files that we write, so that a user's own file of the same name is never replaced.
MARK = "Written by rocm-jax-install, which replaces any change."
_SUFFIXES = {"fish": ".fish", "csh": ".csh", "tcsh": ".csh", "bsd-csh": ".csh"}


def _quote(text: str) -> str:
    """For one line, in sh, fish and csh alike."""
    return "'" + re.sub(r"['\\!]", r"'\\\g<0>'", text) + "'"


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _fill(template: str, **values: str) -> str:
    return re.sub(r"@([A-Z]+)@", lambda found: {"MARK": MARK, **values}[found[1]], _read(template))


def render_fish(env_script: Path) -> str:
    translate = "'" + re.sub(r"['\\]", r"\\\g<0>", _read("translate.sh")) + "'"
    return _fill("env.fish.in", TRANSLATE=translate, SCRIPT=_quote(str(env_script)))


def render_csh(env_script: Path, file: Path) -> str:
    """`file` is where the text will lie: `deactivate` sources it again, and csh cannot find that out."""
    translate = _read("translate.sh").rstrip()
    return _fill("env.csh.in", TRANSLATE=translate, SCRIPT=_quote(str(env_script)), FILE=_quote(str(file)))


def is_ours(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file() and MARK.encode() in path.read_bytes()


def source_command(folder: Path) -> str:
    """The command that activates a prefix or a generation in the user's login shell."""
    suffix = _SUFFIXES.get(Path(os.environ.get("SHELL", "")).name)
    own = [folder / f"env{suffix}", folder / f"venv/bin/activate{suffix}"] if suffix else []
    path = str(next(filter(is_ours, own), folder / "env.sh"))
    return f"source {path if shlex.quote(path) == path else _quote(path)}"
