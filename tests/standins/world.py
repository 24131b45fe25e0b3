"""Everything that the stand-in servers offer, as files under one folder. Read-only once built."""

import gzip
import hashlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

from . import accelerated, default_index, github, rocm
from .archives import EPOCH, Package
from .native import Libraries
from .releases import DEFAULT_INDEX, ON_A_SITES_ROCM, RELEASES


def location(url):
    """`https://HOST/PATH` as `HOST/PATH`."""
    return unquote(url.removeprefix("https://"))


class World:
    def __init__(self, root, commits):
        self.root = Path(root)
        self.commits = commits

    @classmethod
    def build(cls, root):
        """Fill `root`, which is new or empty. Its `world.json` is written last."""
        world = cls(root, {})
        with ThreadPoolExecutor() as pool, tempfile.TemporaryDirectory() as scratch:
            real_wheels = pool.submit(default_index.download_real_wheels, world.path(DEFAULT_INDEX))
            libraries = {each.name: Libraries(Path(scratch, each.name), each.rocm) for each in RELEASES}
            for url, data in (*rocm.tarballs(libraries["v26.5"]), *github.downloads()):
                world.publish(url, data)
            commits = github.GitHub(world).commits
            real_wheels.result()
            for index, package in world.packages(libraries):
                world.publish(index + package.filename, package.data)
        (world.root / "world.json").write_text(json.dumps({"format": 1, "commits": commits}, indent=2))
        return cls.open(root)

    @classmethod
    def open(cls, root):
        return cls(root, json.loads(Path(root, "world.json").read_text())["commits"])

    def packages(self, libraries_by_release):
        yield from ((DEFAULT_INDEX, package) for package in default_index.packages())
        setuptools = self.path(DEFAULT_INDEX + "setuptools-80.10.2-py3-none-any.whl")
        for release in ON_A_SITES_ROCM:
            yield from accelerated.plugin_pair(release, libraries_by_release[release.name])
        for release in RELEASES:
            libraries = libraries_by_release[release.name]
            yield from accelerated.plugin_pair(release, libraries)
            yield from accelerated.transformer_engine(release, libraries)
            if release.rocm_index:
                yield from ((release.rocm_index, package) for package in rocm.packages(release, libraries))
                # `pip install --index-url` has nowhere else to find what builds the `rocm` sdist.
                yield release.rocm_index, Package(setuptools.name, setuptools.read_bytes())

    def publish(self, url, data):
        self.path(url).parent.mkdir(parents=True, exist_ok=True)
        self.path(url).write_bytes(data)

    def path(self, url):
        return self.root / "www" / location(url)

    def digest(self, url):
        return hashlib.sha256(self.path(url).read_bytes()).hexdigest()

    def repository(self, repo):
        return self.root / "git" / f"{repo}.git"

    def commit(self, repo, release="v26.5"):
        return self.commits[repo][release]

    @property
    def llvm_archive(self):
        """The URL of the LLVM archive that TensorFlow pins."""
        return github.LLVM_ARCHIVE.format(commit=self.commit("llvm/llvm-project"))

    def recompressed(self, url):
        """The same tar in another gzip stream, as GitHub sometimes serves it."""
        return gzip.compress(gzip.decompress(self.path(url).read_bytes()), 1, mtime=EPOCH)
