"""One server's view of the world: the shared files, with its own additions, removals and commits."""

import hashlib
import shutil
from pathlib import Path
from urllib.parse import quote

from .archives import as_bytes, canonical
from .releases import INDEXES, INDEXES_WITH_DIGESTS
from .world import location


def project_name(filename):
    return canonical(filename.split("-")[0])


class View:
    """Its methods take `HOST/PATH`."""

    def __init__(self, world, private):
        self.world = world
        self.private = private
        self.overlays = {}
        self.removed = set()

    def content(self, name):
        """Bytes, the Path of a file, or None when there is nothing."""
        if name in self.removed or name.rstrip("/") in self.removed or ".." in name.split("/"):
            return None
        if name in self.overlays:
            return self.overlays[name]
        for index in INDEXES:
            if name.startswith(location(index)) and name.endswith("/"):
                return self.project_page(index, name.removeprefix(location(index)).rstrip("/"))
        path = self.world.root / "www" / name.lstrip("/")
        return path if path.is_file() else None

    def project_page(self, index, project):
        folder = location(index)
        # A published digest outlives an overlay, as it would outlive a corrupted file.
        files = {
            name.removeprefix(folder): data for name, data in self.overlays.items() if name.startswith(folder)
        }
        files |= {path.name: path for path in self.world.path(index).iterdir()}
        files = {name: data for name, data in files.items() if "/" not in name}
        if not project:
            links = {f"{name}/": name for name in map(project_name, files)}
        elif project in map(project_name, files):
            links = {
                f"../{quote(name)}{digest_fragment(data) if index in INDEXES_WITH_DIGESTS else ''}": name
                for name, data in files.items()
                if project_name(name) == project and folder + name not in self.removed
            }
        else:
            return None
        anchors = "".join(f'<a href="{href}">{text}</a><br/>\n' for href, text in sorted(links.items()))
        return (
            f"<!DOCTYPE html>\n<html><body>\n<h1>Links for {project}</h1>\n{anchors}</body></html>\n".encode()
        )

    def repository(self, repo):
        if {f"github.com/{repo}", f"github.com/{repo}.git"} & self.removed:
            return None
        candidates = (self.private / f"{repo}.git", self.world.repository(repo))
        return next((path for path in candidates if path.is_dir()), None)

    def writable_repository(self, repo):
        copy = self.private / f"{repo}.git"
        if not copy.exists():
            shutil.copytree(self.world.repository(repo), copy)
        return copy


def digest_fragment(content):
    data = content.read_bytes() if isinstance(content, Path) else as_bytes(content)
    return f"#sha256={hashlib.sha256(data).hexdigest()}"
