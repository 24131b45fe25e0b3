"""Turns a lock into wheels on disk, and installs those with no network."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging import pylock
from packaging.utils import parse_wheel_filename

from rocm_jax_install.base import console, files, tasks
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.fetching.download import Downloader, Fetched
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.manifests.record import Package
from rocm_jax_install.python import linking, lock
from rocm_jax_install.python.lock import Locked
from rocm_jax_install.python.uv import Uv
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import with_older_glibcs


@dataclass(frozen=True)
class Wheel:
    path: Path
    # Of the wheel itself. The package's own digest is that of its download, which may be an sdist.
    sha256: str
    package: Package


def built_wheel(path: Path, sha256: str, url: str | None) -> Wheel:
    name, version = parse_wheel_filename(path.name)[:2]
    package = Package(
        name=name, version=str(version), origin="built", url=url, sha256=sha256, digest_source="built"
    )
    return Wheel(path, sha256, package)


class Wheelhouse:
    def __init__(self, python: Interpreter, uv: Uv, downloader: Downloader) -> None:
        self._python, self._uv, self._downloader = python, uv, downloader

    def fetch(self, package: Locked, step: Step) -> Fetched:
        pinned = None if package.digest_source == "first-use" else package.sha256
        return self._downloader.fetch(package.url, pinned, step, digest_source=package.digest_source)

    def gather(self, packages: Iterable[Locked], archives: Mapping[str, str], step: Step) -> list[Wheel]:
        """A wheel for each package, and for each `name: URL` of a source archive."""
        loose = [Locked(name, "", url, None, "first-use") for name, url in archives.items()]
        # Sources go first, so that building them overlaps with the downloads.
        ordered = sorted([*loose, *packages], key=lambda package: package.is_wheel)
        return tasks.each(lambda package: self._obtain(package, step), ordered)

    def _obtain(self, package: Locked, step: Step) -> Wheel:
        fetched = self.fetch(package, step)
        path = fetched.path if package.is_wheel else self._wheel_from(fetched, step)
        name, version = parse_wheel_filename(path.name)[:2]
        recorded = Package(
            name=name,
            version=str(version),
            origin="index" if package.version else "archive",
            url=fetched.url,
            sha256=fetched.sha256,
            digest_source=fetched.digest_source,
        )
        return Wheel(path, fetched.sha256 if package.is_wheel else path.parent.name, recorded)

    def _wheel_from(self, source: Fetched, step: Step) -> Path:
        """Build an sdist once. A wheel without compiled code serves any host."""
        cache = self._downloader.cache
        anywhere = {"source": source.sha256, "python": self._python.abi}
        here = {**anywhere, "glibc": self._python.glibc}
        for key in (anywhere, *with_older_glibcs(here)):
            if found := cache.find("wheel", key):
                return found[0]
        out = files.temporary_name(self._uv.folder / "wheel")
        python = f"--python={self._python.path}"
        self._uv.run("build", "--wheel", "--quiet", python, "--out-dir", out, source.path, step=step)
        wheel = next(out.glob("*.whl"))
        key = anywhere if wheel.name.endswith("-any.whl") else here
        with cache.keeping("wheel", key, wheel.name) as path:
            shutil.move(wheel, path)
        files.remove(out)
        if found := cache.find("wheel", key):
            return found[0]
        raise Failure(f"{wheel.name} vanished from the cache")

    def link(self, wheels: list[Wheel], generation: Generation, unpacked: Path, step: Step) -> None:
        """Install by hard links into a folder that other prefixes use too, then check the files."""
        self.install(wheels, generation.venv, step, f"--cache-dir={unpacked}")
        paths = {wheel.package.name: wheel.path for wheel in wheels}
        if altered := linking.altered(generation.site_packages, paths):
            console.warn(
                f"Shared files of {', '.join(sorted(altered))} do not match their digests, so this prefix "
                f"gets its own. To share them again, delete {unpacked}"
            )
            again = [wheel for wheel in wheels if wheel.package.name in altered]
            self.install(again, generation.venv, step, "--reinstall")

    def install(self, wheels: Iterable[Wheel], venv: Path, step: Step, *options: str) -> None:
        def entry(wheel: Wheel) -> pylock.Package:
            name, version = parse_wheel_filename(wheel.path.name)[:2]
            path, hashes = str(wheel.path), {"sha256": wheel.sha256}
            # Two builds can share a name and version, and uv tells only archives apart by their path.
            if wheel.package.origin == "built":
                return pylock.Package(
                    name=name, version=version, archive=pylock.PackageArchive(path=path, hashes=hashes)
                )
            return pylock.Package(
                name=name, version=version, wheels=[pylock.PackageWheel(path=path, hashes=hashes)]
            )

        if not (packages := list(map(entry, wheels))):
            return
        listing = lock.dumps(packages)
        path = self._uv.folder / f"pylock.{files.key_of([str(venv), listing])}.toml"
        path.write_text(listing)
        self._uv.run(
            "pip", "install", "--offline", "--no-deps", *options, "--python", venv, "-r", path, step=step
        )
        path.unlink()

    def install_editable(self, checkout: Path, venv: Path, step: Step) -> None:
        """Its build backend is in the venv already, so this needs no network either."""
        options = ("--offline", "--no-deps", "--no-build-isolation", "--no-sources", "--reinstall")
        self._uv.run("pip", "install", *options, "--python", venv, "--editable", checkout.as_uri(), step=step)
