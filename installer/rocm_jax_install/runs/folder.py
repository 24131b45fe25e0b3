"""Names every file of a run, reads and writes its records, and knows what we made and so may replace."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.runs import format_1, lock
from rocm_jax_install.runs.records import FORMAT, Attempt, Attempts, Copy, RunRecord

# The rank, and the number that an earlier attempt's log was given.
LOG_NAME = re.compile(r"rank-(\d+)\.log(?:\.(\d+))?(?:\.gz)?")
COPIES = ("base-model", "tokenizer", "corpus/train", "corpus/eval")
BASE_MODEL, TOKENIZER, TRAINING_DATA, EVALUATION_DATA = COPIES
COPY_RECORD = "copy.json"
# What a launch writes over, or renames.
_REPLACED = re.compile(
    r"rank-\d+\.log|variables-\d+\.json|(run|attempts|installed)\.json|launch\.txt|metrics\.jsonl"
)
_ELSEWHERE = "Move it away, or choose another --output."


class _Format(Versioned):
    format: int = FORMAT


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def attempts_file(self) -> Path:
        return self.path / "attempts.json"

    @property
    def installed(self) -> Path:
        return self.path / "installed.json"

    @property
    def launch(self) -> Path:
        return self.path / "launch.txt"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def output(self) -> Path:
        """MaxText's `base_output_directory`, unless the user names another."""
        return self.path / "output"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    @property
    def downloads(self) -> Path:
        """Data from the Hub, until it has been copied."""
        return self.cache / ".downloads"

    def log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def variables(self, rank: int) -> Path:
        return self.path / f"variables-{rank}.json"

    def logs(self, attempt: Attempt) -> list[Path]:
        return [self.path / name for name in attempt.logs]

    def relative(self, path: Path) -> str:
        """As a record names it."""
        return str(path.relative_to(self.path) if path.is_relative_to(self.path) else path)

    @staticmethod
    def rank_of(log: Path) -> int | None:
        found = LOG_NAME.fullmatch(log.name)
        return int(found[1]) if found else None

    @property
    def is_run(self) -> bool:
        return self.record_file.exists() or self.attempts_file.exists()

    def is_locked(self) -> bool:
        """Whether a launcher is at work here."""
        return lock.is_held(self.path / ".lock")

    def attempts(self) -> list[Attempt]:
        if not self.attempts_file.exists():
            return []
        hint = f"If it is the run's, delete it: nothing depends on it. Else: {_ELSEWHERE}"
        stored = read_stored(Attempts, self.attempts_file, hint)
        return [format_1.attempt(each) if stored.format == 1 else each for each in stored.attempts]

    def record(self) -> RunRecord | None:
        """With its paths as they are now, if the folder has been moved."""
        if not self.record_file.exists():
            return None
        hint = f"If it is not a run's record: {_ELSEWHERE}"
        if read_stored(_Format, self.record_file, hint).format == 1:
            record = format_1.run(self.record_file, self.launch, hint)
        else:
            record = read_stored(RunRecord, self.record_file, hint)
        if record.folder == str(self.path):
            return record
        return RunRecord.model_validate(_moved(record.model_dump(), record.folder, self.path.absolute()))

    def checkpoints(self) -> Path | None:
        """Their folder, unless they are off or in a bucket."""
        record = self.record()
        if not record or not record.checkpoints or "://" in record.checkpoints:
            return None
        return self.path / record.checkpoints

    def begin(self, attempt: Attempt, keeps_metrics: bool) -> None:
        """Record a new attempt, and give the files of the one before a number."""
        earlier = self.attempts()
        outdated = [self.installed, self.launch, *sorted(self.path.glob("rank-*.log"))]
        if not keeps_metrics:
            # MaxText empties it at step 0.
            outdated.append(self.metrics)
        renamed = {path.name: set_aside(path, path).name for path in outdated if path.exists()}
        earlier = [
            each.model_copy(update={"logs": [renamed.get(log, log) for log in each.logs]}) for each in earlier
        ]
        Attempts(attempts=[*earlier, attempt]).write(self.attempts_file)

    def update(self, **fields: object) -> Attempt:
        """Add to the latest attempt's record."""
        *earlier, latest = self.attempts()
        latest = latest.model_copy(update=fields)
        Attempts(attempts=[*earlier, latest]).write(self.attempts_file)
        return latest

    def copy(self, name: str) -> Copy | None:
        """The record of one of `COPIES`, if that copy is there and whole."""
        record = self._copy_record(name)
        sizes = _sizes(self.path / name)
        if record and sizes and all(sizes.get(file) == size for file, size in (record.files or {}).items()):
            return record
        return None

    def _copy_record(self, name: str) -> Copy | None:
        path = self.path / name / COPY_RECORD
        return read_stored(Copy, path, f"{path.parent}: {_ELSEWHERE}") if path.exists() else None

    def seal_copy(self, made: Path, record: Copy) -> None:
        record.model_copy(update={"files": _sizes(made)}).write(made / COPY_RECORD)

    def refuse_to_replace(self, name: str) -> None:
        """A copy may take the place only of one that we made, and to which nothing was added."""
        place, record = self.path / name, self._copy_record(name)
        if place.is_file() or place.is_symlink() or place.parent.is_file():
            strangers = [place.parent if place.parent.is_file() else place]
        elif record is None:
            strangers = [place] if place.exists() and any(place.iterdir()) else []
        elif record.files is None:
            sealed = (place / COPY_RECORD).stat().st_mtime
            strangers = [place / file for file in _sizes(place) if (place / file).stat().st_mtime > sealed]
        else:
            strangers = [place / file for file in _sizes(place) if file not in record.files]
        if strangers:
            raise BadInput(f"The run would replace {strangers[0]}, which it did not make", hint=_ELSEWHERE)

    def is_own_file(self, path: Path) -> bool:
        """Whether a run made this, so that it is no part of data that lies around it."""
        if not path.is_relative_to(self.path):
            return False
        if any(path.is_relative_to(self.path / name) and self._copy_record(name) for name in COPIES):
            return True
        is_written = path.parent == self.path and bool(_REPLACED.match(path.name))
        return self.is_run and (is_written or any(map(path.is_relative_to, (self.output, self.cache))))

    def refuse_strangers(self) -> None:
        """A folder that holds no run may not hold files with the names of ours."""
        # A bench of the first release left these three, and no record.
        if (
            self.record()
            or self.attempts()
            or all(map(Path.exists, (self.launch, self.installed, self.log(0))))
        ):
            return
        for name in filter(_REPLACED.fullmatch, sorted(path.name for path in self.path.glob("*"))):
            raise BadInput(
                f"The run would replace {self.path / name}, which it did not make", hint=_ELSEWHERE
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder and lock it. If the command is then refused, a new folder goes again."""
        if not files.can_write(self.path):
            raise BadInput(f"Cannot write to {self.path}", hint="Choose another --output.")
        new = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        was_empty = not any(self.path.iterdir())
        try:
            with lock.held(self.path / ".lock"):
                self.refuse_strangers()
                try:
                    yield
                except BadInput:
                    if was_empty and not self.is_run:
                        self._remove_copies()
                    raise
        finally:
            remove_if_empty(*new)

    def _remove_copies(self) -> None:
        for name in filter(self._copy_record, COPIES):
            files.remove(self.path / name)
        remove_if_empty((self.path / TRAINING_DATA).parent)


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def set_aside(path: Path, name: Path) -> Path:
    """Rename it to the first of NAME.1, NAME.2... that is free."""
    numbered = (name.with_name(f"{name.name}.{number}") for number in itertools.count(1))
    return path.rename(next(each for each in numbered if not each.exists()))


def _sizes(copy: Path) -> dict[str, int]:
    found = (path for path in sorted(copy.rglob("*")) if path.is_file() and path != copy / COPY_RECORD)
    return {str(path.relative_to(copy)): path.stat().st_size for path in found}


def _moved(value: Any, old: str, new: Path) -> Any:
    """A path follows the run's folder if it lay within it, or if it has been moved along with it."""
    if isinstance(value, dict):
        return {key: _moved(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, old, new) for each in value]
    if not isinstance(value, str) or not os.path.isabs(value):
        return value
    there = os.path.normpath(new / os.path.relpath(value, old))
    return there if Path(value).is_relative_to(old) or (exists(there) and not exists(value)) else value


def exists(pattern: str) -> bool:
    """Whether there is such a file, or any that it matches as a glob."""
    return os.path.exists(pattern) or next(glob.iglob(pattern, recursive=True), None) is not None
