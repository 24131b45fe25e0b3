"""`rocm-sdk`: expands the development tree inside site-packages, writing in place where AMD's does."""

import argparse
import json
import os
import shutil
import sys
import tarfile
from importlib import metadata, util
from pathlib import Path

from . import __version__


def record_of(distribution):
    return next(file.locate() for file in distribution.files if file.name == "RECORD")


def expand(site, archive, root):
    shutil.rmtree(root, ignore_errors=True)
    file_links = []
    with (
        tarfile.open(archive) as tar,
        open(record_of(metadata.distribution("rocm-sdk-devel")), "a") as record,
    ):
        for member in tar:
            path = site / member.name
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
                continue
            record.write(f"{member.name},,\n")
            if member.isfile():
                path.write_bytes(tar.extractfile(member).read())
                path.chmod(member.mode)
                continue
            path.symlink_to(member.linkname)
            if not member.name.startswith(f"{root.name}/bin/amd"):
                file_links.append(path)
    for path, target in [(path, path.resolve()) for path in file_links if not path.is_dir()]:
        path.unlink()
        os.link(target, path)
    archive.unlink()


def link_device_files(site, root):
    for distribution in metadata.distributions(path=[str(site)]):
        name = distribution.metadata["Name"].replace("_", "-")
        if not name.startswith("rocm-sdk-device-"):
            continue
        if distribution.version != __version__:
            warning = (
                f"WARNING: skipping {name} {distribution.version}: does not match rocm-sdk {__version__}"
            )
            print(warning, file=sys.stderr)
            continue
        listing = next(file for file in distribution.files if file.parent.name == ".devel_links")
        for link in json.loads(listing.read_text())["links"]:
            path = root / link["relpath"]
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                os.link(path.parent / link["target"], path)
                record = record_of(distribution)
                record.write_text(record.read_text() + f"{path.relative_to(site)},,\n")
    (root / ".devel_reconcile.lock").touch()


def initialise():
    spec = util.find_spec("rocm_sdk_devel")
    if spec is None:
        sys.exit("ERROR: Could not load the `rocm[devel]` package, which is required for this command")
    site = Path(spec.origin).parent.parent
    archive, root = site / "rocm_sdk_devel/_devel.tar.xz", site / "_rocm_sdk_devel"
    if archive.exists() or not (root / "__init__.py").exists():
        expand(site, archive, root)
    link_device_files(site, root)
    return root


def main():
    parser = argparse.ArgumentParser(prog="rocm-sdk")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("init").add_argument("--quiet", action="store_true")
    commands.add_parser("version")
    paths = commands.add_parser("path").add_mutually_exclusive_group(required=True)
    for flag, folder in ("--root", "."), ("--bin", "bin"), ("--cmake", "lib/cmake"):
        paths.add_argument(flag, dest="folder", action="store_const", const=folder)
    options = parser.parse_args()
    if options.command == "version":
        print(__version__)
        return
    root = initialise()
    if options.command == "path":
        print(root / options.folder)
    elif not options.quiet:
        print(f"Devel contents expanded to '{root}'")


if __name__ == "__main__":
    main()
