"""Finds the runs that a path stands for, with the logs of each attempt. No log is read here."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.logs.log import Log
from rocm_jax_install.logs.reading import STDIN
from rocm_jax_install.runs.folder import LOG_NAME, RunFolder
from rocm_jax_install.runs.records import Attempt

# Where a bench keeps the runs that it has repeated since.
SUPERSEDED = "superseded-runs"

_LOG_NAME = re.compile(r"(\.(log|out|err)(\.\d+)?|^log.*\.txt|^std(out|err))(\.gz)?$")
# From Primus, or from CVS.
_RANK_FOLDER = re.compile(r"(?:rank-|out-node)(?P<rank>\d+)")
# Primus writes a log for each level, which holds the lines of the higher levels too. CVS's is training.log.
_FULLEST_FIRST = ("debug.", "info.", "warning.", "error.", "training.")
# At 10 MB, Primus's logger renames debug.log to debug.2026-01-31_23-59-59_123456.log, and starts a new one.
_PIECE = re.compile(
    r"(?P<stem>.+?)(?:\.(?P<time>\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_\d{6})(?:\.(?P<count>\d+))?)?\.log(?:\.gz)?"
)


@dataclass(frozen=True)
class AttemptLogs:
    """One start of the ranks: their logs by rank, and the record of `train`'s launcher if it was ours."""

    logs: list[Log]
    record: Attempt | None = None


@dataclass(frozen=True)
class Run:
    """`path` is the folder or the log that stands for it. It has at least one attempt, oldest first."""

    path: Path
    attempts: list[AttemptLogs]

    @property
    def latest(self) -> AttemptLogs:
        return self.attempts[-1]


def open_run(path: Path) -> Run:
    """One log, stdin for "-", or the folder of one run of `train`, of `bench`, of CVS or of Primus."""
    runs = open_runs([path])
    if path.is_dir():
        runs = [run for run in runs if run.path.is_dir()]
    if not runs:
        raise BadInput(
            f"{path} is a folder, and not that of a bench, a `train` run, a CVS run or a Primus experiment",
            hint="Name the log files themselves.",
        )
    if len(runs) > 1:
        raise BadInput(
            f"{path} holds {len(runs)} runs", details=[str(run.path) for run in runs], hint="Name each run."
        )
    return Run(path, runs[0].attempts)


def open_runs(paths: Iterable[Path]) -> list[Run]:
    """Every run among these logs, and under these folders. Each is there once."""
    runs: dict[Path, Run] = {}
    files: list[Path] = []
    for path in paths:
        if str(path) == STDIN or not path.is_dir():
            files.append(path)
            continue
        found = list(_search(path))
        if not found:
            raise BadInput(f"There are no logs under {path}", hint="Logs end in .log, .out or .err.")
        runs |= {each.path: each for each in found if isinstance(each, Run)}
        files += [each for each in found if isinstance(each, Path)]
    return [*runs.values(), *_runs_of_files(files)]


def _search(top: Path) -> Iterator[Run | Path]:
    """The runs of `train` under a folder, and the logs that lie outside them."""
    for parent, folders, names in os.walk(top):
        folder = Path(parent)
        if is_train_folder(folder):
            folders.clear()
            yield Run(folder, _attempts_in(folder))
            continue
        folders[:] = sorted(name for name in folders if name != SUPERSEDED)
        logs = [folder / name for name in sorted(names) if _LOG_NAME.search(name)]
        if _RANK_FOLDER.fullmatch(folder.absolute().name):
            logs = _fullest(logs)
        yield from filter(Path.is_file, logs)


def is_train_folder(folder: Path) -> bool:
    return any(LOG_NAME.fullmatch(path.name) for path in folder.glob("rank-*"))


def _attempts_in(folder: Path) -> list[AttemptLogs]:
    """Logs that no record names make attempts by their own names."""
    names = filter(None, (LOG_NAME.fullmatch(path.name) for path in folder.glob("rank-*")))
    by_rank = sorted(names, key=lambda name: int(name[1]))
    unrecorded = {name[0].removesuffix(".gz"): name for name in by_rank}
    recorded = []
    for record in RunFolder(folder).attempts():
        own = [unrecorded.pop(name) for name in record.logs if name in unrecorded]
        recorded.append(AttemptLogs([Log(folder / name[0], int(name[1])) for name in own], record))
    by_number: dict[float, list[Log]] = {}
    for name in unrecorded.values():
        number = int(name[2]) if name[2] else math.inf
        by_number.setdefault(number, []).append(Log(folder / name[0], int(name[1])))
    return [AttemptLogs(logs) for _, logs in sorted(by_number.items())] + recorded


def _runs_of_files(files: list[Path]) -> list[Run]:
    """Each log is a run of its own, except for the ranks of one attempt or of one experiment."""
    groups: dict[tuple[Path, str | None], dict[Path, Log]] = {}
    for file in files:
        *earlier_pieces, path = _pieces(file)
        rank = None
        key: tuple[Path, str | None] = (path, None)
        if name := LOG_NAME.fullmatch(path.name):
            key, rank = (path.parent, name[2]), int(name[1])
        elif name := _RANK_FOLDER.fullmatch(path.absolute().parent.name):
            key, rank = (path.absolute().parent.parent, None), int(name["rank"])
        groups.setdefault(key, {})[path] = Log(path, rank, earlier_pieces)
    runs = []
    for (place, _), by_path in groups.items():
        logs = sorted(by_path.values(), key=lambda log: log.rank or 0)
        runs.append(Run(place, [AttemptLogs(logs, _record_of(logs[0].path))]))
    return runs


def _record_of(log: Path) -> Attempt | None:
    """That of the attempt that wrote this log or metrics file, if `train` started it."""
    folder = RunFolder(log.parent)
    if log != folder.metrics and not LOG_NAME.fullmatch(log.name):
        return None
    for record in reversed(folder.attempts()):
        if log == folder.metrics or log.name.removesuffix(".gz") in record.logs:
            return record
    return None


def _fullest(logs: list[Path]) -> list[Path]:
    """Of the logs in a rank's folder, the pieces of the one that holds the most."""
    for start in _FULLEST_FIRST:
        if pieces := [log for log in logs if log.name.startswith(start)]:
            return pieces
    return logs


def _pieces(log: Path) -> list[Path]:
    """All the files of the log that this file is a part of, the oldest first."""
    own = _PIECE.fullmatch(log.name)
    if not own or not log.is_file():
        return [log]
    names = (_PIECE.fullmatch(path.name) for path in log.parent.glob("*.log*"))
    alike = [name for name in names if name and name["stem"] == own["stem"]]
    rotated = sorted((name["time"], int(name["count"] or 1), name[0]) for name in alike if name["time"])
    current = sorted(name[0] for name in alike if not name["time"])[:1] if own["time"] else [log.name]
    return [log.with_name(name) for name in (*(name for _, _, name in rotated), *current)]
