"""One launcher at a time for a run. Where the file system has no flock, the holder's record is the lock."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import Versioned, read_stored


class _Holder(Versioned):
    host: str
    pid: int
    pid_namespace: str
    since: str
    slurm_job: str | None
    slurm_restarts: str | None

    @classmethod
    def this_process(cls) -> "_Holder":
        return cls(
            host=os.uname().nodename,
            pid=os.getpid(),
            pid_namespace=process.pid_namespace(),
            since=time.strftime("%Y-%m-%d %H:%M:%S"),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            slurm_restarts=os.environ.get("SLURM_RESTART_COUNT"),
        )

    def is_gone(self) -> bool:
        """Whether that is certain. Slurm runs a job again only once it has given up the earlier run."""
        us = self.this_process()
        if self.slurm_job and self.slurm_job == us.slurm_job and self.slurm_restarts != us.slurm_restarts:
            return True
        return self.pid_namespace == us.pid_namespace and not os.path.exists(f"/proc/{self.pid}")


def _holder(path: Path) -> _Holder | None:
    if not path.exists() or not path.stat().st_size:
        return None
    return read_stored(_Holder, path, hint="If it is not yours, delete it. Else choose another folder.")


def _take(path: Path, descriptor: int, kind: int) -> bool:
    if not files.has_flock(path.parent):
        holder = _holder(path)
        return holder is None or holder.is_gone()
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        # The last holder deletes the file as it leaves.
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _take(path, file.fileno(), fcntl.LOCK_SH)
    except (OSError, BadInput):
        return False


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Refuses if another launcher has it."""
    is_new = not path.exists()
    with path.open("a") as file:
        is_ours, holder = _take(path, file.fileno(), fcntl.LOCK_EX), _holder(path)
        if not is_ours:
            hint = "Stop that one first, or choose another folder."
            if not files.has_flock(path.parent):
                hint += f" If it is gone, delete {path}."
            details = [f"process {holder.pid} on {holder.host}, since {holder.since}"] if holder else []
            raise BadInput(f"Another launch is using {path.parent}", details=details, hint=hint)
        file.truncate(0)
        print(_Holder.this_process().model_dump_json(), file=file, flush=True)
        try:
            yield
        finally:
            file.truncate(0)
            if is_new or holder:
                path.unlink(missing_ok=True)
