"""Rewrites the committed locks: versions and hashes, without URLs.

Usage: python tools/update_locks.py [installer] [cpu] [system] [MANIFEST]
A Python under .venvs/ has what it needs.
"""

import re
import subprocess
import sys
import tempfile
from email.parser import Parser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "installer"))

from rocm_jax_install.manifests import loader  # noqa: E402
from rocm_jax_install.stages.maxtext import MaxText  # noqa: E402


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


def maxtext_floors(version: str, extra: str, scratch: Path) -> list[str]:
    uv("pip", "install", "--no-deps", "--python-version", "3.12", "--target", scratch, f"maxtext=={version}")
    metadata = Parser().parsestr(next(scratch.glob("maxtext-*/METADATA")).read_text())
    return [
        f"{requirement.name}=={next(iter(requirement.specifier)).version}"
        for requirement in map(Requirement, metadata.get_all("Requires-Dist", []))
        if requirement.marker and requirement.specifier and requirement.marker.evaluate({"extra": extra})
    ]


def lock_release(manifest: loader.Manifest, scratch: Path, first_choices: list[str]) -> None:
    """MaxText's floors are its lock, so they come before the newest versions."""
    release, maxtext = manifest.release, MaxText.spec_in(manifest.release)
    assert manifest.lock_path and maxtext and maxtext.version and maxtext.extra
    pins = {name: pin.version for _, name, pin in release.pins()}
    wanted = [name if version == "*" else f"{name}=={version}" for name, version in pins.items()]
    floors = maxtext_floors(maxtext.version, maxtext.extra, scratch)
    preferred = {canonicalize_name(line.partition("==")[0]): line for line in (*floors, *first_choices)}
    files = {
        "wanted.in": [*wanted, f"maxtext[{maxtext.extra}]"],
        "overrides.in": [f"{name}=={pins[name]}" for name in release.python.overrides],
        "excludes.in": list(release.python.excludes),
        "lock.txt": list(preferred.values()),
    }
    for name, lines in files.items():
        (scratch / name).write_text("\n".join(lines))
    compile_lock(
        scratch / "lock.txt",
        scratch / "wanted.in",
        *("--overrides", scratch / "overrides.in", "--excludes", scratch / "excludes.in"),
        *("--prerelease=explicit", "--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28"),
    )
    manifest.lock_path.write_text((scratch / "lock.txt").read_text())


def lock_releases(name: str) -> None:
    """One with the MaxText of `cpu` gets its versions, which are those that the tests train with."""
    cpu = loader.load("cpu")
    assert cpu.lock_path
    for version in loader.load(name).rocm_versions or [None]:
        manifest = loader.load(name, version)
        like_cpu = name != "cpu" and MaxText.spec_in(manifest.release) == MaxText.spec_in(cpu.release)
        tested = re.findall(r"^\S+==\S+", cpu.lock_path.read_text(), re.M) if like_cpu else []
        with tempfile.TemporaryDirectory() as folder:
            lock_release(manifest, Path(folder), tested)


if __name__ == "__main__":
    for word in sys.argv[1:] or ["installer", "cpu", "system", str(ROOT / "tests/data/releases/newest.toml")]:
        if word == "installer":
            lock_installer()
        else:
            lock_releases(word)
