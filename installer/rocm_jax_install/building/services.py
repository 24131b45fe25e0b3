"""The services of one install: its scratch folder, cache, downloader, git and uv."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Problem, from_os_error
from rocm_jax_install.env import child_env
from rocm_jax_install.fetching import git, mirrors
from rocm_jax_install.fetching.cache import Cache
from rocm_jax_install.fetching.download import Downloader
from rocm_jax_install.fetching.network import Network
from rocm_jax_install.logs.explain import add_causes
from rocm_jax_install.python.uv import Uv
from rocm_jax_install.state.prefix import Prefix, StateFile
from rocm_jax_install.state.store import Store


class Services:
    """Children get a home and a TMPDIR in scratch, so that they write nowhere else."""

    def __init__(
        self,
        prefix: Prefix,
        memory: StateFile,
        environ: Mapping[str, str],
        *,
        rules: Mapping[str, str],
        cache: Cache,
        offline: bool,
        accepted_digests: Collection[str] = (),
        libraries: Collection[str] = (),
    ) -> None:
        self.prefix, self.memory, self.environ, self.cache = prefix, memory, environ, cache
        self.store = Store(prefix.store)
        self.seconds: dict[str, float] = {}
        self.scratch = child_env.scratch_path(prefix, environ)
        child_env.make_private(self.scratch)
        self._transient = self.scratch / "run"
        files.remove(self._transient)
        for folder in (self._transient / "tmp", self.scratch / "home", prefix.logs):
            folder.mkdir(parents=True, exist_ok=True)
        timeout, certificates = child_env.http_timeout(environ), self._transient / "ca-bundle.pem"
        own = child_env.prepend(child_env.clean(environ), "LD_LIBRARY_PATH", list(libraries))
        own |= child_env.ca_bundle(environ, certificates) | git.configuration(rules, timeout)
        own |= {process.OWNER_VARIABLE: prefix.identity, "TMPDIR": str(self._transient / "tmp")}
        self.git = git.Git(own, offline=offline)
        home = Path(environ.get("HOME", "/nonexistent"))
        settings = {"NETRC": home / ".netrc", "GIT_CONFIG_GLOBAL": home / ".gitconfig"}
        self.env = {name: str(path) for name, path in settings.items() if os.path.exists(path)} | own
        self.env["HOME"] = str(self.scratch / "home")
        self.env.pop("XDG_CONFIG_HOME", None)
        self.network = Network(rules, offline=offline, certificates=certificates, timeout=timeout)
        self.downloader = Downloader(self.network, cache, memory, accepted_digests)
        index = mirrors.default_index(rules, environ)
        self.network.learn_credentials(index or "")
        # A folder of our own even under the user's UV_CACHE_DIR: --force empties it.
        uv_cache = prefix.cache / "uv"
        if environ.get("UV_CACHE_DIR"):
            uv_cache = Path(os.path.abspath(environ["UV_CACHE_DIR"]), self.scratch.name)
        # uv cannot work in a cache without flock.
        if not files.has_flock(uv_cache):
            uv_cache = self.scratch / "uv"
        self.uv = Uv(
            self.env, cache=uv_cache, folder=self._transient, index=index, offline=offline, timeout=timeout
        )

    @contextlib.contextmanager
    def step(self, stage: str, action: str) -> Iterator[Step]:
        """Show, time and log a step of a stage. A failure then names the stage and the step."""
        log, started = self.prefix.logs / f"{stage}.log", time.monotonic()
        try:
            with console.step(stage, action, log) as step:
                try:
                    yield step
                except Problem as problem:
                    with contextlib.suppress(OSError):
                        step.log(f"error: {problem.summary}")
                    raise
        except (Problem, OSError) as error:
            blamed = error if isinstance(error, Problem) else from_os_error(error)
            blamed.summary = f"{stage} failed while {action}: {blamed.summary}"
            add_causes(blamed)
            blamed.details.append(f"log: {log}")
            raise blamed from None
        finally:
            self.seconds[stage] = self.seconds.get(stage, 0) + time.monotonic() - started

    def stop_children(self) -> None:
        process.stop_strays(self.prefix.identity)

    def tidy(self) -> None:
        """An unfinished build's folder stays, to resume from, until `clean`."""
        self.stop_children()
        builds = any(self.scratch.glob("build-*"))
        with contextlib.suppress(OSError):
            files.remove(self._transient if builds else self.scratch)
