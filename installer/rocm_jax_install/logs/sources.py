"""Finds the logs in a folder, and tells which logs belong to one run."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.logs.reading import STDIN, read_blocks
from rocm_jax_install.logs.scan import Scan

_LOG_NAME = re.compile(r"(\.(log|out|err)(\.\d+)?|^log.*\.txt|^std(out|err))(\.gz)?$")
# `train` writes rank-N.log, and renames it to rank-N.log.1, .2, ... when another attempt starts.
_RANK_LOG = re.compile(r"rank-(?P<rank>\d+)\.log(?P<attempt>\.\d+)?(?:\.gz)?")
_RANK_FOLDER = re.compile(r"rank-(?P<rank>\d+)")
# Primus's debug.log holds every line of these.
_PRIMUS_EXTRACTS = ("info.", "warning.", "error.")


class Log:
    """One log. A caller that needs its text too takes `blocks()`, then gives the Log to `judge`: one pass."""

    def __init__(self, source: Path | str) -> None:
        self.name = "stdin" if str(source) == STDIN else str(source)
        self.rank = _rank_of(Path(source))
        self.scan = Scan()
        self._unread = read_blocks(source)

    def utf8_blocks(self) -> Iterator[bytes]:
        """The blocks of `read_blocks` that have not been read yet."""
        return map(self.scan.feed, self._unread)

    def blocks(self) -> Iterator[str]:
        return map(bytes.decode, self.utf8_blocks())

    def read(self) -> "Log":
        """Scan whatever is left."""
        for _ in self.utf8_blocks():
            pass
        self.scan.finish()
        return self


def log_files(path: Path | str) -> list[Path]:
    """The file itself, or the logs under a folder, by rank. In `train`'s, only the latest attempt counts."""
    if str(path) == STDIN or not os.path.isdir(path):
        return [Path(path)]
    logs: list[Path] = []
    for parent, _, names in os.walk(path):
        if _RANK_FOLDER.fullmatch(os.path.basename(parent)) and any(n.startswith("debug.") for n in names):
            names = [name for name in names if not name.startswith(_PRIMUS_EXTRACTS)]
        attempts = {name: found["attempt"] for name in names if (found := _RANK_LOG.fullmatch(name))}
        if None in attempts.values():
            names = [name for name, attempt in attempts.items() if not attempt]
        logs += filter(Path.is_file, (Path(parent, name) for name in names if _LOG_NAME.search(name)))
    if not logs:
        raise BadInput(f"There are no logs under {path}", hint="Logs end in .log, .out or .err.")
    return sorted(logs, key=lambda log: (_rank_of(log) or 0, log))


def by_run(paths: Iterable[Path | str]) -> list[list[Path]]:
    """Each file is a run of its own, except for the ranks of one attempt or of one Primus experiment."""
    files = list(dict.fromkeys(file for path in paths for file in log_files(path)))
    train_folders = {file.parent for file in files if _RANK_LOG.fullmatch(file.name)}
    runs: dict[tuple[Path, str | None], list[Path]] = {}
    for file in files:
        key: tuple[Path, str | None] = (file, None)
        if own := _RANK_LOG.fullmatch(file.name):
            key = (file.parent, own["attempt"])
        elif _rank_of(file) is not None:
            around = next(filter(train_folders.__contains__, file.parents), None)
            key = (around or file.parent.parent.parent, None)
        runs.setdefault(key, []).append(file)
    return list(runs.values())


def _rank_of(path: Path) -> int | None:
    found = _RANK_LOG.fullmatch(path.name) or _RANK_FOLDER.fullmatch(path.parent.name)
    return int(found["rank"]) if found else None
