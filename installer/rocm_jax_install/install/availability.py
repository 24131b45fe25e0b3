"""How long a release's files will last, and whether the servers still have them."""

import datetime
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rocm_jax_install.base import process, tasks
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.env import child_env
from rocm_jax_install.host import interpreter
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import ANY_VERSION, Download, PinTable, Source

State = Literal["there", "gone", "unknown"]


def _indexed_pins(release: Release) -> Iterator[tuple[str, PinTable]]:
    yield from ((name, pin) for _, name, pin in release.pins())
    yield from release.build.packages.items()
    yield from ((name, pin) for _, name, pin in release.source_pins())


def nightly_parts(release: Release) -> list[str]:
    """The tables whose packages come from an index that is pruned."""
    pins = (*release.pins(), *release.source_pins())
    return sorted(
        {key.partition(".")[0] for key, _, pin in pins if pin.index and release.indexes[pin.index].nightly}
    )


def expiry(release: Release) -> datetime.date | None:
    """When the first pin is due to be pruned, by the build date in its version and its index's retention."""
    dates = []
    for _, pin in _indexed_pins(release):
        days = release.indexes[pin.index].retention_days if pin.index else None
        if days and (built := re.search(r"a(20\d{6})", pin.version)):
            dates.append(datetime.datetime.strptime(built[1], "%Y%m%d").date() + datetime.timedelta(days))
    return min(dates, default=None)


@dataclass(frozen=True)
class Answer:
    artefact: str
    state: State
    detail: str = ""


class Asker:
    """Asks for a page, a first byte or a commit without its files. Each artefact is asked for once."""

    def __init__(self, rules: Mapping[str, str], environ: Mapping[str, str], scratch: Path) -> None:
        from rocm_jax_install.fetching import git, mirrors
        from rocm_jax_install.fetching.network import Network
        from rocm_jax_install.python.uv import Uv

        timeout, certificates = child_env.http_timeout(environ), scratch / "ca-bundle.pem"
        self._env = child_env.clean(environ) | child_env.ca_bundle(environ, certificates)
        self._env |= git.configuration(rules, timeout) | {"TMPDIR": str(scratch)}
        self._scratch, self._git = scratch, git.Git(self._env)
        self._network = Network(rules, offline=False, certificates=certificates, timeout=timeout)
        index = mirrors.default_index(rules, environ)
        self._uv = Uv(
            self._env, cache=scratch / "uv", folder=scratch, index=index, offline=False, timeout=timeout
        )
        self._answers: dict[str, Answer] = {}

    def ask(self, release: Release) -> list[Answer]:
        questions = dict(self._questions(release))
        new = [item for item in questions.items() if item[0] not in self._answers]
        self._answers |= {each.artefact: each for each in tasks.each(lambda item: self._answer(*item), new)}
        return [self._answers[artefact] for artefact in questions]

    def _answer(self, artefact: str, question: Callable[[], object]) -> Answer:
        from rocm_jax_install.fetching.network import Gone

        try:
            question()
        except Failure as failure:
            said = " ".join([failure.summary, *failure.details])
            gone = isinstance(failure, Gone) or re.search(
                "not our ref|has no branch|not found|No solution", said
            )
            detail = (
                failure.details[-1].lstrip("| ")
                if isinstance(failure, process.CommandFailed)
                else failure.summary
            )
            return Answer(artefact, "gone" if gone else "unknown", detail)
        return Answer(artefact, "there")

    def _questions(self, release: Release) -> Iterator[tuple[str, Callable[[], object]]]:
        from functools import partial

        from rocm_jax_install.python import index

        # The newest host that AMD builds on, so that no file is missed for this machine's age.
        python = replace(interpreter.ourselves(self._env), version=release.host.python, glibc="2.99")
        for each in _parts(release):
            if isinstance(each, Download):
                yield public_url(each.url), partial(self._network.size_of, each.url)
            else:
                yield (
                    f"{public_url(each.repository)} {each.ref}",
                    partial(self._git.commit_of, each, self._scratch),
                )
        for name, pin in _indexed_pins(release):
            if pin.index:
                url = release.indexes[pin.index].url

                def find(url: str = url, name: str = name, version: str = pin.version) -> None:
                    self._network.size_of(index.look_up(self._network, url, name, version, python).url)

                yield f"{name} {pin.version}", find
            elif pin.version != ANY_VERSION:
                yield (
                    f"{name} {pin.version}",
                    partial(self._on_default_index, f"{name}=={pin.version}", python.minor),
                )

    def _on_default_index(self, requirement: str, python: str) -> None:
        import sys

        listing = self._scratch / f"{requirement}.in"
        listing.write_text(requirement)
        options = ("--quiet", "--no-deps", f"--python={sys.executable}", f"--python-version={python}")
        self._uv.run("pip", "compile", *options, listing, step=None)


def _parts(value: object) -> Iterator[Download | Source]:
    if isinstance(value, Download | Source):
        yield value
    if isinstance(value, dict):
        children = list(value.values())
    else:
        children = [getattr(value, name) for name in getattr(type(value), "model_fields", ())]
    for child in children:
        yield from _parts(child)
