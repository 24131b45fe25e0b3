"""A user's place of work in front of the stand-in servers: a prefix, a home and a scratch folder."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import tomli_w

import cli
from rocm_jax_install.host import interpreter
from rocm_jax_install.manifests import loader
from standins import Control

SOURCES = {
    "maxtext": "ROCm/maxtext",
    "te": "ROCm/TransformerEngine",
    "primus": "AMD-AGI/Primus",
    "rccl": "ROCm/rocm-systems",
    "turbo": "AMD-AGI/Primus-Turbo",
}


@functools.cache
def python312():
    found = interpreter.find("3.12", [], cli.environment(), os.environ).path
    assert found, "The tests need a Python 3.12 on PATH, or under pyenv, conda or uv"
    return found


def standin_pins(world, release):
    """The commits and digests of the stand-ins, in place of the real ones."""
    shipped = loader.load(release).release
    pins = {
        part: {"source": {"ref": world.commit(repository, release)[: len(getattr(shipped, part).source.ref)]}}
        for part, repository in SOURCES.items()
        if getattr(shipped, part)
    }
    pins |= {
        part: {"archive": {"sha256": world.digest(getattr(shipped, part).archive.url)}}
        for part in ("ucx", "openmpi")
    }
    pins["rccl_ofi"] = {"source": {"ref": world.commit("aws/aws-ofi-nccl", release)}}
    if shipped.tensorflow.llvm_sha256:
        pins["tensorflow"] = {"llvm_sha256": world.digest(world.llvm_archive)}
    if tarball := shipped.rocm.tarball:
        pinned = {
            arch: {"sha256": world.digest(each.url)} for arch, each in tarball.families.items() if each.sha256
        }
        pins["rocm"] = {"tarball": {"families": pinned}}
    return pins


def wait_for(condition, what="the condition", seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Running(subprocess.Popen):
    """An install in the background, with its messages in a file."""

    def __init__(self, command, env, log):
        self.log = log
        with log.open("w") as file:
            super().__init__(command, env=env, stdout=file, stderr=file, start_new_session=True)

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, condition, what="the condition"):
        def reached():
            ended = self.poll() is not None
            result = condition()
            assert result or not ended, f"it ended before {what}:\n{self.output}"
            return result

        return wait_for(reached, what)

    def kill9(self):
        self.send_signal(signal.SIGKILL)
        self.wait()


class Site(contextlib.ExitStack):
    def __init__(self, world, server, folder, prefix="stack"):
        super().__init__()
        self.world, self.server, self.folder = world, server, Path(folder)
        self.prefix, self.home, self.scratch = (self.folder / name for name in (prefix, "home", "scratch"))
        self.home.mkdir(parents=True, exist_ok=True)
        self.control = self.enter_context(Control(self.folder))
        # Preflight asks for these, which only the real builds use.
        unused = self.folder / "unused-tools"
        if not unused.exists():
            unused.mkdir()
            for name in ("pkg-config", "unzip", "xxd", "zip"):
                (unused / name).symlink_to("/bin/true")
        self.env = {
            "HOME": self.home,
            "SRC_DIR": self.scratch,
            # Without pyenv's shims, which need the real home and are slow.
            "PATH": f"{python312().parent}:{unused}:/usr/local/bin:/usr/bin:/bin",
            "PIP_INDEX_URL": None,
            "UV_DEFAULT_INDEX": None,
            "no_proxy": "127.0.0.1",
        }
        self.mirrors = ["--mirror", server.mirror, "--mirror", f"pypi={server.index_url}"]
        self.wrapper = ()

    def without_flock(self, refusal):
        """From now on the prefix has neither flock nor hard links. It needs root."""
        library, etc = self.folder / "like-lustre.so", self.folder / "etc"
        source = cli.ROOT / "tests/faults/like_lustre.c"
        subprocess.run(
            [
                "gcc",
                "-shared",
                "-fPIC",
                f'-DPREFIX="{self.prefix}"',
                f"-DREFUSAL={refusal}",
                "-o",
                library,
                source,
            ],
            check=True,
        )
        # Through a private /etc/ld.so.preload it reaches uv too, whose environment is scrubbed.
        etc.mkdir()
        (etc / "ld.so.preload").write_text(f"{library}\n")
        mount = '/bin/mount -t overlay -o "lowerdir=$0:/etc" overlay /etc && exec "$@"'
        self.wrapper = [shutil.which("unshare"), "--mount", "sh", "-c", mount, etc]

    def beside(self, prefix):
        """Another prefix of the same user."""
        return self.enter_context(Site(self.world, self.server, self.folder, prefix))

    def manifest(self, release="v26.5", extra=None):
        """A manifest that extends the shipped one; `extra` is TOML for a file that extends that in turn."""
        path = self.folder / f"{release}.toml"
        path.write_text(tomli_w.dumps({"extends": release, **standin_pins(self.world, release)}))
        if extra is None:
            return path
        own = self.folder / "own" / path.name
        own.parent.mkdir(exist_ok=True)
        own.write_text(f'extends = "../{path.name}"\n{extra}')
        return own

    def cpu_manifest(self):
        """The cpu release, over the stand-in index's small packages, whose digests are not in its lock."""
        path = self.folder / "cpu.toml"
        path.write_text('extends = "cpu"\nremove = ["python.lock"]\n')
        return path

    def run(self, *arguments, env=None, **options):
        """Any command, on this prefix."""
        options.setdefault("wrapper", self.wrapper)
        return cli.run(*arguments, "--prefix", self.prefix, env=self.env | (env or {}), **options)

    def arguments(self, words, release, arch):
        """A first install names its release and GPU; later ones rely on what the prefix remembers."""
        first = not (self.prefix / "current").is_symlink()
        needs_arch = first and getattr(release, "stem", None) != "cpu"
        release, arch = release or ("v26.5" if first else None), arch or ("gfx942" if needs_arch else None)
        manifest = self.manifest(release) if isinstance(release, str) else release
        chosen = [*(["--release", manifest] if manifest else []), *(["--arch", arch] if arch else [])]
        return [*(words or ["all"]), *chosen, *self.mirrors]

    def install(self, *words, release=None, arch=None, **options):
        """`release` is a shipped name or a manifest's path."""
        return self.run(*self.arguments(words, release, arch), **options)

    def start(self, *words, release=None, arch=None, env=None):
        arguments = [
            *self.wrapper,
            *cli.PROGRAM,
            *self.arguments(words, release, arch),
            "--prefix",
            self.prefix,
        ]
        log = self.folder / f"run-{time.monotonic_ns()}.log"
        running = Running(list(map(str, arguments)), cli.environment(self.env | (env or {})), log)
        self.callback(lambda: (running.terminate(), running.wait()))
        return running

    def plan(self, *words, **options):
        """The dry run, as {stage: action}."""
        result = self.install(*(words or ["all"]), "--dry-run", "--json", **options).json
        return {each["stage"]: each["action"] for each in result["actions"]}

    @property
    def record(self):
        return json.loads((self.prefix / "installed.json").read_text())

    @property
    def generation(self):
        return (self.prefix / "current").resolve()

    @property
    def site_packages(self):
        return self.generation / "venv/lib/python3.12/site-packages"

    def versions(self):
        return {package["name"]: package["version"] for package in self.record["packages"]}

    def shell(self, script, *arguments, env=None, expect=0):
        """Run a script in a clean shell that has sourced env.sh, and return what it prints."""
        command = [*self.wrapper, "/bin/bash", "-ec", f'. "$0"; {script}', self.prefix / "env.sh", *arguments]
        clean = {"PATH": "/usr/bin:/bin", "HOME": str(self.home), "DECOUPLE_GCLOUD": "TRUE", **(env or {})}
        done = subprocess.run(list(map(str, command)), env=clean, cwd="/", capture_output=True, text=True)
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout.strip()

    def python(self, code, **options):
        return self.shell('python -c "$1"', code, **options)

    def pip(self, *arguments, held=False, expect=0):
        """Unless `held`, without the generation's constraints, so that a test can spoil the venv."""
        env = {"PIP_INDEX_URL": self.server.index_url, "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1"}
        pip = "pip" if held else "env -u PIP_CONSTRAINT pip"
        return self.shell(f'{pip} --disable-pip-version-check "$@"', *arguments, env=env, expect=expect)

    def rccl_origin(self):
        """Which RCCL the real loader gives the plugin."""
        extension = next(name for name in self.record["imports"] if name.endswith("rocm_plugin_extension"))
        return self.python(f"from {extension} import rccl_origin; print(rccl_origin())")

    def assert_works(self):
        """The active environment imports all that it has, and ROCm's compiler runs."""
        self.python("; ".join(f"import {module}" for module in ["pip", *self.record["imports"]]))
        if "rocm" in self.record["stages"]:
            self.shell("hipcc --version")
