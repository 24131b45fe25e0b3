"""What every fault test asserts: the old environment works, the user's files are whole, a re-run heals."""

import hashlib
import io
import json
import os
from pathlib import Path

from elftools.elf.elffile import ELFFile

from sites import Site
from standins import Server

NOTES = "my notes\n"


def _content(path):
    if path.is_symlink():
        return f"-> {os.readlink(path)}"
    data = path.read_bytes()
    if data.startswith(b"\x7fELF"):
        # The rest of a library differs with the length of its build folder's name.
        elf = ELFFile(io.BytesIO(data))
        data = b"".join(each.data() for each in elf.iter_sections() if each.name in (".text", ".rodata"))
    return hashlib.sha256(data).hexdigest()


def fingerprint(site):
    """All that two installs of the same thing must have in common, wherever they lie."""
    record, files = site.record, {}
    for name, root in {"venv": site.site_packages, "rocm": site.generation / "rocm"}.items():
        for parent, folders, names in os.walk(root):
            folders[:] = [each for each in folders if each != "__pycache__"]
            for path in (Path(parent, each) for each in names):
                holds_paths = path.suffix == ".pth" or path.parent.suffix == ".dist-info"
                files[f"{name}/{path.relative_to(root)}"] = "" if holds_paths else _content(path)
    variables = (
        json.dumps(record["variables"]).replace(str(site.generation), "G").replace(str(site.prefix), "P")
    )
    return {
        "release": record["release"],
        "arch": record["arch"],
        "packages": {
            each["name"]: [each["version"], each["origin"] != "built" and each["sha256"]]
            for each in record["packages"]
        },
        "commits": {name: each["commit"] for name, each in record["components"].items()},
        "variables": json.loads(variables),
        "files": files,
    }


def clean_fingerprint(world, folder, words, release, arch):
    with Server(world) as server, Site(world, server, folder) as site:
        site.install(*words, release=release, arch=arch)
        return fingerprint(site)


class Trial:
    def __init__(self, site, once):
        self.site, self._once = site, once
        self._files = {}

    def begin(self, *words, **options):
        """Install something, and leave files of the user's in it."""
        site = self.site
        site.install(*(words or ["venv"]), **options)
        self.generation = site.generation
        self.write(site.prefix / "notes.txt")
        if (site.prefix / "workspace/maxtext").exists():
            self.write((site.prefix / "workspace/maxtext").resolve() / "my_config.yml")
        return self

    def write(self, path, text=NOTES):
        path.write_text(text)
        self._files[path] = text

    def assert_whole(self):
        self.site.assert_works()
        assert {path: path.read_text() for path in self._files} == self._files

    def assert_unharmed(self):
        assert self.site.generation == self.generation
        self.assert_whole()

    def fail(self, *words, expect=1, **options):
        """Run an install that must fail and harm nothing. Returns its messages."""
        messages = self.site.install(*words, expect=expect, **options).stderr
        assert "hint: " in messages or expect == 2, messages
        self.assert_unharmed()
        return messages

    def clean(self, words, release, arch):
        def make(folder):
            found = clean_fingerprint(self.site.world, folder, words, release, arch)
            (folder / "fingerprint.json").write_text(json.dumps(found))

        folder = self._once("-".join(["clean", *words, release, arch]), make)
        return json.loads((folder / "fingerprint.json").read_text())

    def assert_as_clean(self, *words, release="v26.5", arch="gfx942"):
        self.assert_whole()
        assert fingerprint(self.site) == self.clean(words, release, arch)

    def finish(self, *words, release="v26.5", arch="gfx942", **options):
        """A plain re-run ends equal to a clean install. Returns its messages."""
        messages = self.site.install(*words, release=release, arch=arch, **options).stderr
        self.assert_as_clean(*words, release=release, arch=arch)
        return messages
