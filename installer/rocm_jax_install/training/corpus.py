"""Finds the user's data and tokenizer, and copies them into the run's folder before any node is queued."""

import functools
import glob
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.env.activation import inside
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import models

Table = dict[str, Any]
Split = Literal["train", "eval"]

_SCRIPT = Path(__file__).with_name("in_venv") / "prepare.py"
_RECORD = "copy.json"
_KINDS = {
    "jsonl": "json",
    "ndjson": "json",
    "json": "json",
    "parquet": "parquet",
    "txt": "text",
    "text": "text",
}
_FILE_NAME = re.compile(rf"\.({'|'.join(_KINDS)})(\.(gz|bz2|xz|zst))?$")
_FORMATS = "Files must end in .jsonl, .json, .parquet or .txt, then perhaps .gz, .bz2, .xz or .zst."
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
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


class _Copy(Versioned):
    """Kept with a copy. `asked` is a key for the user's arguments, and `stamp` for their files."""

    asked: str
    stamp: str
    answer: Table


def folder_of(run: Path, split: Split) -> Path:
    return run / "corpus" / split


def options(run: Path, split: Split) -> dict[str, object]:
    """What makes MaxText read a copy. In its patterns, a semicolon would start a mixture."""
    pattern = Path(glob.escape(str(folder_of(run, split))).replace(";", "?"), "*.array_record")
    pipeline = {"dataset_type": "grain", "grain_file_type": "arrayrecord"} if split == "train" else {}
    return {**pipeline, f"grain_{split}_files": pattern}


def is_on_the_hub(text: str) -> bool:
    is_path = _FILE_NAME.search(text.lower()) or os.path.exists(text.partition("/")[0])
    return bool(_HUB_NAME.fullmatch(text)) and not is_path


def absolute(text: str) -> str:
    """The same for every spelling of a path."""
    return text if is_on_the_hub(text) else os.path.abspath(os.path.expanduser(text))


def _files_named(flag: str, text: str) -> list[str]:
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
    known = [name for name in found if _FILE_NAME.search(name.lower())]
    if not known:
        raise BadInput(f"{flag}: {path} has no data in a format that we read", hint=_FORMATS)
    if others := [Path(name).name for name in found if not _FILE_NAME.search(name.lower())]:
        more = f" and {len(others) - 3} more" * (len(others) > 3)
        console.warn(f"{flag} leaves out {', '.join(others[:3])}{more}. {_FORMATS}")
    return known


def _sources(split: Split, given: Sequence[str], effective: Mapping[str, Any], run: Path) -> list[Table]:
    sources: dict[str, Table] = {}
    for text in given:
        if is_on_the_hub(text):
            part = effective.get("train_split") if split == "train" else effective.get("hf_eval_split")
            wanted = {"name": effective.get("hf_name"), "data_dir": effective.get("hf_data_dir")}
            wanted["split"] = part or {"train": "train", "eval": "validation"}[split]
            sources[text] = {
                "path": text,
                "kind": "hub",
                "options": {key: each for key, each in wanted.items() if each},
            }
            continue
        for path in _files_named("--data" if split == "train" else "--eval-data", text):
            # The run's folder may lie within the data's.
            if (suffix := _FILE_NAME.search(path.lower())) and not Path(path).is_relative_to(run):
                sources[path] = {"path": path, "kind": _KINDS[suffix[1]]}
    if not sources:
        raise BadInput(f"The data lies in the run's own folder, {run}", hint="Choose another --output.")
    return list(sources.values())


def _stamp(paths: Sequence[str]) -> str:
    found = ((path, os.stat(path)) for path in paths if os.path.exists(path))
    return files.key_of([(path, status.st_size, status.st_mtime_ns) for path, status in found])


@dataclass(frozen=True)
class Copier:
    """With `writes` off it only checks. With `resuming` on, a copy stays even if its source has changed."""

    generation: Generation
    env: Mapping[str, str]
    run: Path
    writes: bool
    resuming: bool

    def _ask(self, request: Table, step: console.Step | None = None) -> Table:
        answers: list[str] = []
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "request.json").write_text(json.dumps(request))
            has_cache = self.env.keys() & {"HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"}
            caches = dict.fromkeys(
                () if has_cache else ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"), scratch
            )
            command = [str(self.generation.python), "-B", str(_SCRIPT), f"{scratch}/request.json"]
            process.run(
                inside(self.generation.env_script, command),
                env={**self.env, **caches, "JAX_PLATFORMS": "cpu"},
                step=step,
                on_line=lambda line: answers.append(line[1:]) if line.startswith("={") else None,
            )
        answer: Table = json.loads(answers[-1])
        if "refusal" in answer:
            raise BadInput(answer["refusal"][0], hint=answer["refusal"][1])
        return answer

    def _kept(self, folder: Path, asked: object) -> _Copy | None:
        if not (folder / _RECORD).exists():
            return None
        kept = read_stored(_Copy, folder / _RECORD, hint=f"Delete {folder}, and it is made again.")
        return kept if kept.asked == files.key_of(asked) else None

    def _copy(
        self, folder: Path, request: Table, asked: object, stamp: str, step: console.Step | None = None
    ) -> Table:
        RunFolder(self.run).refuse_to_replace(str(folder.relative_to(self.run)))
        folder.parent.mkdir(exist_ok=True)
        for unfinished in folder.parent.glob(f"{files.TEMPORARY}*"):
            files.remove(unfinished)
        with files.staged(folder) as temporary:
            temporary.mkdir()
            answer = self._ask({**request, "folder": str(temporary)}, step)
            _Copy(asked=files.key_of(asked), stamp=stamp, answer=answer).write(temporary / _RECORD)
            files.discard(folder)
        return answer

    def locate_tokenizer(self, name: str) -> str:
        """A path, or a name on the Hub. Those that MaxText ships go by their bare names."""
        shipped = models.maxtext_configs(self.generation).parent / "assets/tokenizers" / name
        if not os.path.exists(absolute(name)) and shipped.exists():
            return str(shipped)
        if not is_on_the_hub(name) and not os.path.exists(absolute(name)):
            if re.fullmatch(r"\w[\w-]*", name):
                return name
            raise BadInput(
                f"There is no tokenizer {absolute(name)}", hint="One on the Hugging Face Hub is OWNER/NAME."
            )
        return absolute(name)

    def tokenizer(self, name: str, *, copy: bool) -> Tokenizer:
        folder = self.run / "tokenizer"
        kept = self._kept(folder, absolute(name)) if copy else None
        if kept and (self.resuming or kept.stamp == _stamp([self.locate_tokenizer(name)])):
            answer = kept.answer
        elif copy and self.writes:
            source = self.locate_tokenizer(name)
            answer = self._copy(folder, {"source": source}, absolute(name), _stamp([source]))
        else:
            answer = _inspect_tokenizer(self.generation, tuple(self.env.items()), self.locate_tokenizer(name))
        return Tokenizer(name, answer["type"], answer["size"], folder / answer["file"] if copy else None)

    def corpus(self, split: Split, given: Sequence[str], effective: Mapping[str, Any]) -> Corpus | None:
        """None if it was only checked."""
        columns = effective.get(f"{split}_data_columns") or "text"
        if isinstance(columns, list) and len(columns) != 1:
            raise BadInput(f"{split}_data_columns must name one column, the text's, and not {columns}")
        request = {
            "column": str(columns[0] if isinstance(columns, list) else columns),
            "longest": _CHARACTERS_PER_SEQUENCE_TOKEN * int(effective.get("max_target_length", 2048)),
        }
        folder, asked = folder_of(self.run, split), [request, list(map(absolute, given))]
        kept = self._kept(folder, asked)
        try:
            sources = _sources(split, given, effective, self.run)
        except BadInput:
            if not (kept and self.resuming):
                raise
            sources = []
        stamp = files.key_of([sources, _stamp([each["path"] for each in sources])])
        if kept and self.resuming and kept.stamp != stamp:
            console.warn(f"{', '.join(given)} has changed. The run goes on with the copy that it began with.")
        if kept and (self.resuming or kept.stamp == stamp):
            return Corpus(**kept.answer)
        if not self.writes:
            self._ask({**request, "sources": sources, "folder": None})
            return None
        with console.step("data", f"copying {', '.join(given)} into the run's folder") as step:
            return Corpus(**self._copy(folder, {**request, "sources": sources}, asked, stamp, step))


@functools.cache
def _inspect_tokenizer(generation: Generation, env: tuple[tuple[str, str], ...], source: str) -> Table:
    """Once, for all the trainings of a bench."""
    with tempfile.TemporaryDirectory() as scratch:
        return Copier(generation, dict(env), Path(scratch), False, False)._ask(
            {"source": source, "folder": scratch}
        )
