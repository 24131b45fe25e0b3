"""Runs the installer itself on other nodes, and takes it there if they cannot see it."""

import os
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from rocm_jax_install import __version__
from rocm_jax_install.base import console
from rocm_jax_install.cluster import hosts, preview
from rocm_jax_install.cluster.session import Job, Node, Session
from rocm_jax_install.cluster.transport import PACKAGE

_LIBRARIES = (
    "click",
    "distro",
    "filelock",
    "hyperscan",
    "isal",
    "packaging",
    "pydantic",
    "pyelftools",
    "requests",
)
_LIBRARIES_FOR_TEXT = ("tomli", "tomli-w", "tqdm")
_INSTALLING_TOOLS = ("patchelf", "uv", "wheel")
_MINOR = f"{sys.version_info.major}.{sys.version_info.minor}"
_SITE = f"lib/python{_MINOR}/site-packages"
_UNPACK = Path(__file__).with_name("unpack_installer.sh")
_ARCHIVE = "installer.tar"
_SECONDS = 300


@dataclass(frozen=True)
class Reply:
    code: int
    how: str
    stdout: str
    stderr: list[str]

    @property
    def complaint(self) -> str:
        """The installer's own error if it gave one, else the last that was said."""
        start = next((i for i, line in enumerate(self.stderr) if line.startswith("error: ")), None)
        lines = self.stderr[-1:] if start is None else self.stderr[start : start + 4]
        said = " ".join(line.strip() for line in lines if not line.startswith(("hint: ", "      ")))
        return said.removeprefix("error: ") if start is not None else f"{self.how}{said and ': '}{said}"


def ask(session: Session, jobs: Mapping[int, Job], timeout: float | None) -> dict[int, Reply]:
    """Run jobs that do not depend on each other, and gather what they print."""
    output: dict[tuple[int, str], list[str]] = defaultdict(list)
    results = session.run(
        jobs,
        lambda node, stream, line: output[node.rank, stream].append(line),
        together=False,
        timeout=timeout,
    )
    return {
        rank: Reply(ending.code, ending.how, "\n".join(output[rank, "stdout"]), output[rank, "stderr"])
        for rank, ending in results.endings.items()
    }


def _distributions(names: Sequence[str]) -> Iterator[metadata.Distribution]:
    """These and all that they need."""
    waiting, seen = list(names), set()
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if distribution.name not in seen:
            seen.add(distribution.name)
            needs = map(Requirement, distribution.requires or ())
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
            yield distribution


def _pack(archive: Path, *, to_install: bool) -> None:
    with tarfile.open(archive, "w", dereference=True) as tar:
        for distribution in _distributions(
            (*_LIBRARIES, *_LIBRARIES_FOR_TEXT, *_INSTALLING_TOOLS * to_install)
        ):
            for file in distribution.files or ():
                is_program = file.parts[0] == ".." and file.parent.name == "bin"
                if is_program or (file.parts[0] != ".." and file.suffix != ".pyc"):
                    tar.add(file.locate(), f"bin/{file.name}" if is_program else f"{_SITE}/{file}")
        tar.add(
            PACKAGE,
            f"{_SITE}/{PACKAGE.name}",
            filter=lambda member: None if member.name.endswith("__pycache__") else member,
        )


def run(
    session: Session,
    arguments: Mapping[int, Sequence[str]],
    variables: Mapping[int, Mapping[str, str]],
    *,
    to_install: bool,
    timeout: float | None,
) -> dict[int, Reply]:
    """Each rank's reply to the installer's command line `arguments`."""
    own = preview.own_command()
    versions = ask(session, {rank: Job([*own, "--version"]) for rank in arguments}, _SECONDS)
    programs = {rank: own for rank, reply in versions.items() if reply.stdout.endswith(__version__)}
    replies = {}
    if lacking := [node for node in session.nodes if node.rank in arguments.keys() - programs.keys()]:
        for node, reply in _deliver(session, lacking, to_install):
            if reply.code:
                replies[node.rank] = reply
            else:
                programs[node.rank] = [str(node.scratch / "installer/bin/python"), "-I", "-m", PACKAGE.name]
    jobs = {
        rank: Job([*program, *arguments[rank]], variables[rank], Path.cwd())
        for rank, program in programs.items()
    }
    return dict(sorted((replies | ask(session, jobs, timeout)).items()))


def _deliver(session: Session, nodes: Sequence[Node], to_install: bool) -> list[tuple[Node, Reply]]:
    action = f"copying it to {hosts.fold(node.name for node in nodes)}"
    with console.step("installer", action) as step, tempfile.TemporaryDirectory() as folder:
        _pack(Path(folder, _ARCHIVE), to_install=to_install)
        session.upload(Path(folder, _ARCHIVE), _ARCHIVE, nodes, step)
        pythons = [os.path.realpath(sys.executable), f"python{_MINOR}", "python3"]
        jobs = {
            node.rank: Job(
                ["/bin/sh", _UNPACK.name, _ARCHIVE, "installer", _MINOR, *pythons],
                cwd=node.scratch,
                files={_UNPACK.name: _UNPACK.read_bytes()},
            )
            for node in nodes
        }
        replies = ask(session, jobs, _SECONDS)
    return [(node, replies[node.rank]) for node in nodes]
