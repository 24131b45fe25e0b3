"""Finds the user's data and tokenizer, and copies them into the run's folder before any node is queued."""

import contextlib
import functools
import glob
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.runs.folder import EVALUATION_DATA, TOKENIZER, TRAINING_DATA, RunFolder, remove_if_empty
from rocm_jax_install.runs.records import Copy, Origin
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import models, paths
from rocm_jax_install.training.configs import Table
from rocm_jax_install.training.helper import Helper
from rocm_jax_install.training.paths import DATA_FILE, absolute, is_on_the_hub

FLAGS = {TOKENIZER: "--tokenizer", TRAINING_DATA: "--data", EVALUATION_DATA: "--eval-data"}
_FORMATS = "Files must end in .jsonl, .json, .parquet or .txt, then perhaps .gz, .bz2, .xz or .zst."
# A longer document is cut: Grain refuses one of over 2048 sequences, and shuffles only whole ones.
_CHARACTERS_PER_SEQUENCE_TOKEN = 64


@dataclass(frozen=True)
class Tokenizer:
    name: str
    # As MaxText's `tokenizer_type`.
    type: str
    size: int
    # Where the ranks read it, unless that is left to the user's own `tokenizer_path`.
    copy: Path | None


@dataclass(frozen=True)
class Corpus:
    documents: int
    size: int


@dataclass(frozen=True)
class _Source:
    """What the helper is asked, the local files that it will read, and a key for their state."""

    request: Table
    files: Sequence[str]
    stamp: str


def options(run: Path, name: str) -> Table:
    """What makes MaxText read a copy. In its patterns, a semicolon would start a mixture."""
    pattern = Path(glob.escape(str(run / name)).replace(";", "?"), "*.array_record")
    if name == EVALUATION_DATA:
        return {"grain_eval_files": pattern}
    return {"dataset_type": "grain", "grain_file_type": "arrayrecord", "grain_train_files": pattern}


def _files_named(flag: str, text: str, folder: RunFolder) -> list[str]:
    path = absolute(text)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(os.path.expanduser(text), recursive=True))
    if not matches:
        raise BadInput(
            f"{flag}: there is no {path}", hint="A data set on the Hugging Face Hub is OWNER/NAME."
        )
    within = (
        glob.glob(f"{glob.escape(each)}/**", recursive=True) if os.path.isdir(each) else [each]
        for each in matches
    )
    found = sorted({os.path.abspath(name) for names in within for name in names if not os.path.isdir(name)})
    found = [name for name in found if not folder.is_own_file(Path(name))]
    known = [name for name in found if DATA_FILE.search(name.lower())]
    if not known:
        raise BadInput(f"{flag}: {path} has no data in a format that we read", hint=_FORMATS)
    if others := [Path(name).name for name in found if not DATA_FILE.search(name.lower())]:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        console.warn(f"{flag} leaves out {', '.join(others[:3])}{more}. {_FORMATS}")
    return known


def _find_corpus(
    name: str, given: Sequence[str], values: Mapping[str, Any], folder: RunFolder
) -> list[Table]:
    sources: dict[str, Table] = {}
    for text in given:
        if is_on_the_hub(text):
            wanted = {"name": values.get("hf_name"), "data_dir": values.get("hf_data_dir")}
            if name == TRAINING_DATA:
                wanted["split"] = values.get("train_split") or "train"
            else:
                wanted["split"] = values.get("hf_eval_split") or "validation"
            chosen = {key: each for key, each in wanted.items() if each}
            sources[text] = {"path": text, "kind": "hub", "options": chosen}
            continue
        for path in _files_named(FLAGS[name], text, folder):
            sources[path] = {"path": path, "kind": paths.KINDS[DATA_FILE.findall(path.lower())[0][0]]}
    return list(sources.values())


def _find_tokenizer(generation: Generation, name: str) -> str:
    """A path, or a name on the Hub. Those that MaxText ships go by their bare names."""
    if path := paths.find(name):
        return path
    if (shipped := models.maxtext_configs(generation).parent / "assets/tokenizers" / name).exists():
        return str(shipped)
    if is_on_the_hub(name) or re.fullmatch(r"\w[\w-]*", name):
        return name
    raise BadInput(
        f"There is no tokenizer {absolute(name)}", hint="One on the Hugging Face Hub is OWNER/NAME."
    )


def _stamp(names: Sequence[str]) -> str:
    found = ((name, os.stat(name)) for name in names if os.path.exists(name))
    return files.key_of([(name, status.st_size, status.st_mtime_ns) for name, status in found])


def _permissions(sources: Sequence[str], group: int) -> int:
    """The mode bits that let in nobody who cannot read all these files. `group` is that of the copy."""
    allowed, real = 0o777, {Path(each).resolve() for each in sources if os.path.exists(each)}
    for path in real | {parent for each in real for parent in each.parents}:
        status = path.stat()
        needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        if not status.st_mode & needed:
            allowed &= ~stat.S_IRWXO
        if not status.st_mode & (needed << 3 if status.st_gid == group else needed):
            allowed &= ~stat.S_IRWXG
    return allowed


@contextlib.contextmanager
def copying_helper(generation: Generation, environ: Mapping[str, str]) -> Iterator[Helper]:
    """Its downloads go when it does, unless the user keeps a cache of their own."""
    with tempfile.TemporaryDirectory() as scratch:
        if not environ.keys() & {"HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"}:
            environ = {
                **environ,
                **dict.fromkeys(("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"), scratch),
            }
        with contextlib.closing(Helper(generation, "copies", environ)) as helper:
            yield helper


@functools.cache
def inspect_tokenizer(generation: Generation, environ: tuple[tuple[str, str], ...], name: str) -> Tokenizer:
    """Without a copy, and once for all the trainings of a bench."""
    with copying_helper(generation, dict(environ)) as helper:
        answer = helper.ask({"tokenizer": _find_tokenizer(generation, name)})
    return Tokenizer(name, answer["type"], answer["size"], None)


@dataclass
class Copier:
    """Makes each copy under a temporary name, until `commit`. With `writes` off, it only checks."""

    generation: Generation
    helper: Helper
    folder: RunFolder
    writes: bool
    # The copies of the run that is being resumed. None for a new run.
    began_with: Mapping[str, Origin] | None
    origins: dict[str, Origin] = field(default_factory=dict)
    _staged: dict[str, Path] = field(default_factory=dict)

    def tokenizer(self, name: str) -> Tokenizer:
        def find() -> _Source:
            source = _find_tokenizer(self.generation, name)
            read = glob.glob(f"{glob.escape(source)}/*token*") if os.path.isdir(source) else []
            return _Source({"tokenizer": source}, [source, *read], _stamp([source]))

        origin = Origin(sources=[paths.find(name) or name])
        answer = self._provide(TOKENIZER, origin, files.key_of(origin.sources[0]), find)
        return Tokenizer(name, answer["type"], answer["size"], self.folder.path / TOKENIZER / answer["file"])

    def corpus(self, name: str, given: Sequence[str], values: Mapping[str, Any]) -> Corpus | None:
        """None if it was only checked."""
        key = "train_data_columns" if name == TRAINING_DATA else "eval_data_columns"
        columns = values.get(key) or "text"
        if isinstance(columns, list) and len(columns) != 1:
            raise BadInput(f"{key} must name one column, the text's, and not {columns}")
        column = str(columns[0] if isinstance(columns, list) else columns)
        longest = _CHARACTERS_PER_SEQUENCE_TOKEN * int(values.get("max_target_length", 2048))
        request = {"column": column, "longest": longest}

        def find() -> _Source:
            sources = _find_corpus(name, given, values, self.folder)
            read = [each["path"] for each in sources]
            return _Source({**request, "sources": sources}, read, files.key_of([sources, _stamp(read)]))

        origin = Origin(sources=list(map(absolute, given)), column=column)
        answer = self._provide(name, origin, files.key_of([request, origin.sources]), find)
        return Corpus(answer["documents"], answer["size"]) if answer else None

    def commit(self) -> None:
        for name, made in self._staged.items():
            files.discard(self.folder.path / name)
            made.rename(self.folder.path / name)
        self._staged.clear()

    def close(self) -> None:
        """Take back what was not committed."""
        for name, made in self._staged.items():
            files.remove(made)
            if name != TOKENIZER:
                remove_if_empty(made.parent)

    def _provide(self, name: str, origin: Origin, asked: str, find: Callable[[], _Source]) -> Table:
        """A new run follows its source. One that resumes keeps its copy, or gets an equal one."""
        kept, began = self.folder.copy(name), (self.began_with or {}).get(name)
        is_as_asked = kept is not None and kept.asked == asked
        if began and began.sources == origin.sources and began.column in (None, origin.column):
            is_as_asked = True
        if kept and is_as_asked and self.began_with is not None:
            answer = kept.answer
            if name != TOKENIZER and not _is_unchanged(kept, find):
                names = ", ".join(origin.sources)
                console.warn(
                    f"{names} has changed or moved. The run goes on with the copy that it began with."
                )
        elif self.began_with is not None and name != EVALUATION_DATA:
            answer = self._match(name, kept, began, asked, find())
        elif (source := find()) and kept and is_as_asked and kept.stamp == source.stamp:
            answer = kept.answer
        else:
            answer = self._make(name, asked, source)
        self.origins[name] = origin.model_copy(update={"contents": answer})
        return answer

    def _match(
        self, name: str, kept: Copy | None, began: Origin | None, asked: str, source: _Source
    ) -> Table:
        """The checkpoint's place in the data, and its ids, mean something only in the same contents."""
        if kept or not self.writes:
            answer = self.helper.ask({**source.request, "reads_all": True})
        else:
            answer = self._make(name, asked, source)
        if began and began.contents and began.contents.items() <= answer.items():
            return kept.answer if kept else answer
        then = ", ".join(began.sources) if began else "none"
        if kept or not began:
            raise BadInput(
                f"{FLAGS[name]} is not what this run began with, which was {then}",
                hint=f"Leave out {FLAGS[name]} to resume the run, or choose another --output.",
            )
        raise BadInput(
            f"The copy in {self.folder.path / name} is gone or damaged, and its source has changed since",
            hint=f"The run can resume only with the contents that {then} had. Or choose another --output.",
        )

    def _make(self, name: str, asked: str, source: _Source) -> Table:
        self.folder.refuse_to_replace(name)
        if not self.writes:
            return self.helper.ask(source.request)
        place = self.folder.path / name
        for unfinished in place.parent.glob(files.TEMPORARY + 12 * "[0-9a-f]"):
            if unfinished not in self._staged.values():
                files.remove(unfinished)
        made = self._staged[name] = files.temporary_name(place)
        made.mkdir(parents=True)
        allowed = _permissions(source.files, made.stat().st_gid)
        _restrict(made, allowed)
        with console.step(FLAGS[name].lstrip("-"), "copying it into the run's folder") as step:
            answer = self.helper.ask({**source.request, "folder": made}, step)
        self.folder.seal_copy(made, Copy(asked=asked, stamp=source.stamp, answer=answer))
        for path in made.rglob("*"):
            _restrict(path, allowed)
        return answer


def _restrict(path: Path, allowed: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o777 & ~allowed:
        path.chmod(mode & (allowed | stat.S_ISGID))


def _is_unchanged(kept: Copy, find: Callable[[], _Source]) -> bool:
    try:
        return kept.stamp == find().stamp
    except BadInput:
        return False
