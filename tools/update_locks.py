"""Rewrites the committed locks: versions and hashes, without URLs.

Usage: python tools/update_locks.py [installer] [cpu]     (a Python under .venvs/ has what it needs)
"""

import subprocess
import sys
import tempfile
from email.parser import Parser
from pathlib import Path

import tomli
from packaging.requirements import Requirement
from uv import find_uv_bin

ROOT = Path(__file__).resolve().parent.parent


def uv(*arguments: str | Path) -> None:
    subprocess.run([find_uv_bin(), "--quiet", "--no-config", *map(str, arguments)], check=True, cwd=ROOT)


def compile_lock(output: Path, *arguments: str | Path) -> None:
    uv("pip", "compile", "--generate-hashes", "--no-annotate", "--no-header", "-o", output, *arguments)


def lock_installer() -> None:
    common = ("pyproject.toml", "--universal", "--python-version", "3.10")
    compile_lock(ROOT / "requirements.lock", *common)
    compile_lock(ROOT / "tests/requirements.lock", *common, "--group", "test", "-c", "requirements.lock")
    # The floors that pyproject.toml declares, which the tests try.
    (ROOT / "tests/lowest.lock").unlink(missing_ok=True)
    compile_lock(
        ROOT / "tests/lowest.lock", *common, "--resolution", "lowest-direct", "--only-binary", ":all:"
    )


def lock_cpu(scratch: Path) -> None:
    """MaxText's floors are its lock, so they are the resolver's first choice."""
    release = tomli.loads((ROOT / "manifests/cpu.toml").read_text())
    maxtext, python = release["maxtext"], release["python"]
    uv(
        "pip",
        "install",
        "--no-deps",
        "--python-version",
        "3.12",
        "--target",
        scratch,
        f"maxtext=={maxtext['version']}",
    )
    metadata = Parser().parsestr(next(scratch.glob("maxtext-*/METADATA")).read_text())
    floors = [
        f"{requirement.name}=={next(iter(requirement.specifier)).version}"
        for requirement in map(Requirement, metadata.get_all("Requires-Dist", []))
        if requirement.marker
        and requirement.specifier
        and requirement.marker.evaluate({"extra": maxtext["extra"]})
    ]
    pins = {
        n: v
        for part in (release, *release.values())
        if isinstance(part, dict)
        for n, v in part.get("packages", {}).items()
    }
    pins["tensorflow-cpu"] = release["tensorflow"]["version"]
    pins[f"maxtext[{maxtext['extra']}]"] = maxtext["version"]
    files = {
        "wanted.in": [name if version == "*" else f"{name}=={version}" for name, version in pins.items()],
        "overrides.in": [f"{name}=={pins[name]}" for name in python["overrides"]],
        "excludes.in": list(python["excludes"]),
        "cpu.txt": floors,
    }
    for name, lines in files.items():
        (scratch / name).write_text("\n".join(lines))
    compile_lock(
        scratch / "cpu.txt",
        scratch / "wanted.in",
        *("--overrides", scratch / "overrides.in", "--excludes", scratch / "excludes.in"),
        *("--prerelease=explicit", "--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28"),
    )
    (ROOT / "manifests" / python["lock"]).write_text((scratch / "cpu.txt").read_text())


if __name__ == "__main__":
    which = sys.argv[1:] or ["installer", "cpu"]
    if "installer" in which:
        lock_installer()
    if "cpu" in which:
        with tempfile.TemporaryDirectory() as folder:
            lock_cpu(Path(folder))
