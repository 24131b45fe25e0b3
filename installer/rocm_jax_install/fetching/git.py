"""Fetches single commits, and only the paths that are needed. Never changes a checkout once it is made."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.manifests.schema import Source

_ATTEMPTS = 4
_TRANSIENT = re.compile(
    r"error: (429|5\d\d)|RPC failed|early EOF|too slow|timed out|hung up|Connection reset"
)


def is_commit(ref: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", ref))


def source_key(source: Source) -> str:
    return f"{public_url(source.repository)} {source.ref}"


def configuration(rules: Mapping[str, str], timeout: float) -> dict[str, str]:
    """Variables that send every git, a build's own too, through the mirrors. No secret reaches a file."""
    settings = [
        (f"url.{destination}.insteadOf", source) for source, destination in rules.items() if ":" in source
    ]
    settings += [("http.lowSpeedLimit", "1"), ("http.lowSpeedTime", str(int(10 * timeout)))]
    settings += [("core.autocrlf", "false"), ("core.hooksPath", "/dev/null"), ("core.fsmonitor", "false")]
    settings += [("gc.auto", "0"), ("maintenance.auto", "false"), ("advice.detachedHead", "false")]
    settings += [("http.sslVerify", "true"), ("safe.directory", "*")]
    if any(destination.startswith("file://") for destination in rules.values()):
        settings.append(("protocol.file.allow", "always"))
    variables = {
        "GIT_CONFIG_COUNT": str(len(settings)),
        "GIT_TERMINAL_PROMPT": "0",
        "GIT_LFS_SKIP_SMUDGE": "1",
    }
    for number, (key, value) in enumerate(settings):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


class Git:
    def __init__(self, env: Mapping[str, str], *, offline: bool = False) -> None:
        self._env, self._offline = env, offline

    def _run(self, folder: Path, *arguments: str, step: Step | None = None) -> list[str]:
        return process.output_of(["git", *arguments], env=self._env, cwd=folder, step=step)

    def _is_local(self, folder: Path) -> bool:
        return self._run(folder, "ls-remote", "--get-url", "origin")[0].startswith(("file://", "/"))

    def _remote(self, folder: Path, repository: str, *arguments: str, step: Step | None) -> list[str]:
        """A command that talks to the server. The repository's credentials travel in the environment."""
        if self._offline:
            raise Failure(f"{public_url(repository)} is not in the cache, and this run is offline")
        env = dict(self._env)
        if repository != public_url(repository):
            number = int(env["GIT_CONFIG_COUNT"])
            env["GIT_CONFIG_COUNT"] = str(number + 1)
            env[f"GIT_CONFIG_KEY_{number}"] = f"url.{repository}.insteadOf"
            env[f"GIT_CONFIG_VALUE_{number}"] = public_url(repository)
        if arguments[0] != "submodule" and self._is_local(folder):
            # A repository on disk would otherwise send every file, whatever the fetch leaves out.
            allowed = "-c uploadpack.allowFilter=true -c uploadpack.allowAnySHA1InWant=true"
            arguments = ("-c", f"remote.origin.uploadpack=git {allowed} upload-pack", *arguments)
        attempt = 1
        while True:
            try:
                return process.output_of(["git", *arguments], env=env, cwd=folder, step=step)
            except process.CommandFailed as failure:
                if attempt == _ATTEMPTS or not _TRANSIENT.search("\n".join(failure.finished.tail)):
                    failure.summary = f"git could not get what is needed from {public_url(repository)}"
                    raise
            process.cancelled.wait(2 ** (attempt - 1))
            attempt += 1

    def _start(self, folder: Path, repository: str, step: Step | None) -> None:
        folder.mkdir(parents=True)
        self._run(folder, "init", "--quiet", "--template=", "--initial-branch=main", step=step)
        self._run(folder, "remote", "add", "origin", public_url(repository), step=step)

    def _fetch(self, folder: Path, repository: str, *arguments: str, step: Step | None) -> None:
        self._remote(folder, repository, "fetch", "--no-write-fetch-head", "--no-tags", *arguments, step=step)

    def commit_of(self, source: Source, scratch: Path, step: Step | None = None) -> str:
        """Ask the server which commit a ref means. A branch wins over a tag of the same name."""
        repository, ref = source.repository, source.ref
        folder = files.temporary_name(scratch / "git")
        try:
            self._start(folder, repository, step)
            if not is_commit(ref):
                names = [f"refs/heads/{ref}", f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}"]
                listing = self._remote(folder, repository, "ls-remote", "origin", *names, step=step)
                found = {line.partition("\t")[2]: line[:40] for line in listing}
                if commit := next((found[name] for name in names if name in found), None):
                    return commit
            if is_commit(ref):
                self._fetch(folder, repository, "--depth=1", "--filter=tree:0", "origin", ref, step=step)
                return ref
            if re.fullmatch(r"[0-9a-f]{7,39}", ref):
                # A server resolves no short ids, so take the history without any files.
                everything = ("+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")
                self._fetch(folder, repository, "--filter=tree:0", "origin", *everything, step=step)
                matches = [each for each in self._run(folder, "rev-list", "--all") if each.startswith(ref)]
                if len(matches) == 1:
                    return matches[0]
        finally:
            files.remove(folder)
        raise Failure(f"{public_url(repository)} has no branch, tag or single commit `{ref}`")

    def check_out(
        self,
        repository: str,
        commit: str,
        folder: Path,
        step: Step,
        *,
        only: str | Sequence[str] | None = None,
        submodules: Sequence[str] | None = (),
    ) -> None:
        """Make `folder`, whole or not at all. `submodules=None` takes all of them, recursively."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.staged(folder) as temporary:
            self._start(temporary, repository, step)
            if only:
                self._run(temporary, "sparse-checkout", "init", "--cone", step=step)
                folders = [only] if isinstance(only, str) else only
                self._run(temporary, "sparse-checkout", "set", *folders, step=step)
            partial = ["--filter=blob:none"] if only else []
            self._fetch(temporary, repository, "--depth=1", *partial, "origin", commit, step=step)
            self._remote(temporary, repository, "checkout", "--quiet", "--detach", commit, step=step)
            if submodules is None or submodules:
                which = ["--recursive"] if submodules is None else ["--", *submodules]
                update = ("submodule", "update", "--init", "--depth=1", "--jobs=4", *which)
                self._remote(temporary, repository, *update, step=step)

    def read(self, checkout: Path, commit: str, path: str) -> str | None:
        """A file as it was committed, whatever the user has since done to the checkout."""
        if not self._run(checkout, "ls-tree", commit, "--", path):
            return None
        return "\n".join(self._run(checkout, "show", f"{commit}:{path}"))

    def has_changes(self, checkout: Path, commit: str) -> bool:
        try:
            edited = self._run(checkout, "--no-optional-locks", "status", "--porcelain")
            return bool(
                edited or self._run(checkout, "rev-list", "--all", "HEAD", "--max-count=1", f"^{commit}")
            )
        except Failure:
            return True

    def archive(self, checkout: Path, commit: str, top_folder: str, output: Path, step: Step) -> None:
        arguments = ("--format=tar.gz", f"--prefix={top_folder}/", f"--output={output}", commit)
        self._run(checkout, "archive", *arguments, step=step)
