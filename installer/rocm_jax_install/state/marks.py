"""Marks under PREFIX/in-use, by which jobs on any node tell `clean` that they need a generation."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.state.prefix import Generation, Prefix

HEARTBEAT_SECONDS = 60
_HEARTBEAT = Path(__file__).with_name("heartbeat.sh")


class Mark(Versioned):
    """A job's lasts while its file is being touched. A run's lasts while `run` has something to resume."""

    generation: int
    command: str
    user: str
    host: str
    pid: int
    pid_namespace: str
    slurm_job: str | None = None
    run: str | None = None
    checkpoints: str | None = None


def folder_of(prefix: Prefix) -> Path:
    return prefix.path / "in-use"


def read_all(prefix: Prefix) -> Iterator[tuple[Path, Mark]]:
    """Other users may write here, so a file that is no mark is passed over."""
    for path in filter(os.path.isfile, sorted(folder_of(prefix).glob("[!.]*.json"))):
        with contextlib.suppress(OSError, BadInput):
            yield path, read_stored(Mark, path)


def _write(generation: Generation, name: str, command: str, **more: str | None) -> Path | None:
    """None for a user who cannot write there: that must not stop a job."""
    path = folder_of(generation.prefix) / f"{name}.json"
    mark = Mark(
        generation=generation.number,
        command=command,
        user=process.user_name(os.getuid()),
        host=os.uname().nodename,
        pid=os.getpid(),
        pid_namespace=process.pid_namespace(),
    ).model_copy(update=more)
    try:
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir()
            # Whoever may write the prefix may mark it, whatever the umask of its first job.
            shutil.copymode(generation.prefix.path, path.parent)
        mark.write(path, 0o644)
    except OSError:
        return None
    return path


@contextlib.contextmanager
def in_use(generation: Generation, command: str) -> Iterator[None]:
    """Mark the generation for as long as the block, or a program that this process becomes, runs."""
    path = _write(generation, f"job-{os.urandom(6).hex()}", command, slurm_job=os.environ.get("SLURM_JOB_ID"))
    if path is None:
        yield
        return
    heartbeat = subprocess.Popen(
        ["/bin/sh", _HEARTBEAT, str(os.getpid()), path, str(HEARTBEAT_SECONDS)],
        env={"PATH": os.defpath},
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        heartbeat.wait()
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(heartbeat.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            path.unlink()


def _name_of_run(record: Path) -> str:
    return f"run-{files.key_of([str(record), os.getuid()])}"


def keep_for_run(generation: Generation, record: Path, checkpoints: Path) -> None:
    """Until `release_run`, or until the run's record or its checkpoints are deleted."""
    _write(generation, _name_of_run(record), "train", run=str(record), checkpoints=str(checkpoints))


def release_run(generation: Generation, record: Path) -> None:
    with contextlib.suppress(OSError):
        (folder_of(generation.prefix) / f"{_name_of_run(record)}.json").unlink()
