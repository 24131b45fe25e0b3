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

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.base.text import MIB, format_size
from rocm_jax_install.runs.folder import (
    BASE_MODEL,
    EVALUATION_DATA,
    TOKENIZER,
    TRAINING_DATA,
    RunFolder,
    remove_if_empty,
)
from rocm_jax_install.runs.records import Copy, Origin
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import models, paths, sources
from rocm_jax_install.training.configs import Table
from rocm_jax_install.training.corpus import Corpus
from rocm_jax_install.training.data_files import Part
from rocm_jax_install.training.helper import Helper
from rocm_jax_install.training.layers import USERS, Options
from rocm_jax_install.training.paths import absolute, is_on_the_hub

FLAGS = {
    BASE_MODEL: "--from",
    TOKENIZER: "--tokenizer",
    TRAINING_DATA: "--data",
    EVALUATION_DATA: "--eval-data",
}
# Up to this size, a dry run counts the tokens, and so knows the steps.
_COUNTED_IN_A_DRY_RUN = 16 * MIB
# These say where the same contents came from.
_INCIDENTAL = ("commits", "left_out")


@dataclass(frozen=True)
class Tokenizer:
    name: str
    # As MaxText's `tokenizer_type`.
    type: str
    size: int
    # Where the ranks read it, unless that is left to the user's own `tokenizer_path`.
    copy: Path | None


@dataclass(frozen=True)
class Source:
    """What the helper is asked, the local files that it will read, and a key for their state."""

    request: Table
    files: Sequence[str]
    stamp: str
    warnings: Sequence[str] = ()


def _part(name: str, options: Options) -> Part:
    """Only by the user's own options: Primus's name a folder of C4."""
    is_training = name == TRAINING_DATA
    keys = ("train_split" if is_training else "hf_eval_split", "hf_name", "hf_data_dir")
    own = (options[key] if options.is_from(key, *USERS) else None for key in keys)
    return Part(is_training, *(str(each) if each else None for each in own))


def _layout(name: str, options: Options) -> Table:
    """What decides the ids of a document, and its place in the rows."""
    key = "train_data_columns" if name == TRAINING_DATA else "eval_data_columns"
    columns = (options.get(key) if options.is_from(key, *USERS) else None) or [None]
    if isinstance(columns, list) and len(columns) != 1:
        raise BadInput(f"{key} must name one column, the text's, and not {columns}")
    column = columns[0] if isinstance(columns, list) else columns
    length, most = options.get("max_target_length", 2048), options.get("max_segments_per_seq")
    if not isinstance(length, int) or length < 1:
        raise BadInput(f"max_target_length must be a whole number above 0, and not {length}")
    if options.get("packing") is False:
        most = 1
    return {
        "column": column and str(column),
        "length": length,
        "most_segments": most if isinstance(most, int) and most > 0 else length,
        "shuffles": name == EVALUATION_DATA or options.get("enable_data_shuffling") is not False,
        "adds": [options.get(each) is not False for each in ("add_bos", "add_eos")],
        "part": _part(name, options),
    }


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


def has_own_cache(environ: Mapping[str, str]) -> bool:
    return bool(environ.keys() & {"HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"})


@contextlib.contextmanager
def copying_helper(
    generation: Generation, environ: Mapping[str, str], fetches_model: bool = False
) -> Iterator[Helper]:
    """Its downloads go when it does, unless the user keeps a cache of their own. A model is worth keeping."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (has_own_cache(environ) or fetches_model):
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
    # Whether data from the Hub goes to the user's cache. If not, it lies in the run's until it is copied.
    has_own_cache: bool
    origins: dict[str, Origin] = field(default_factory=dict)
    _staged: dict[str, Path] = field(default_factory=dict)
    # Where the helper loads the tokenizer from.
    tokenizer_path: str = ""

    def tokenizer(self, name: str, of_model: Source | None = None) -> Tokenizer:
        def find() -> Source:
            if of_model:
                return of_model
            source = _find_tokenizer(self.generation, name)
            parts = (f"{glob.escape(source)}/*{word}*" for word in ("token", "chat_template"))
            read = [source, *(each for pattern in parts for each in sorted(glob.glob(pattern)))]
            return Source({"tokenizer": source}, read, paths.stamp(read))

        origin = Origin(sources=[absolute(name) if of_model else paths.find(name) or name])
        answer = self._provide(TOKENIZER, origin, files.key_of(origin.sources[0]), find)
        copy, kept = self.folder.path / TOKENIZER / answer["file"], self.folder.copy(TOKENIZER)
        is_kept = TOKENIZER not in self._staged and kept is not None and kept.answer == answer
        self.tokenizer_path = str(copy) if is_kept else find().request["tokenizer"]
        return Tokenizer(name, answer["type"], answer["size"], copy)

    def corpus(
        self, name: str, given: Sequence[str], options: Options, held_out: Sequence[str] = ()
    ) -> Corpus | None:
        """None if it was only checked. `held_out` is what --eval-data names."""
        layout, began = _layout(name, options), (self.began_with or {}).get(name)
        is_fetched_here = self.writes and not self.has_own_cache
        request = {
            **layout,
            "tokenizer": self.tokenizer_path,
            "commits": began.contents.get("commits", {}) if began else {},
            "downloads": self.folder.downloads if is_fetched_here else None,
        }

        def find() -> Source:
            left_out: list[str] = []
            # A run that resumes may have only its copy of those.
            with contextlib.suppress(BadInput):
                part = _part(EVALUATION_DATA, options)
                left_out = sources.find(FLAGS[EVALUATION_DATA], held_out, part, self.folder, ()).files
            found = sources.find(FLAGS[name], given, layout["part"], self.folder, left_out)
            is_small = sum(map(os.path.getsize, found.files)) <= _COUNTED_IN_A_DRY_RUN
            asked = {**request, "sources": found.names, "reads_all": is_small and found.files == found.names}
            return Source(
                asked, found.files, files.key_of([found.names, paths.stamp(found.files)]), found.warnings
            )

        origin = Origin(sources=list(map(absolute, given)), column=layout["column"])
        asked = files.key_of([layout, origin.sources, self.origins[TOKENIZER].contents])
        return Corpus.of(self._provide(name, origin, asked, find))

    def keep_text(self, name: str, given: Sequence[str]) -> None:
        """For a run of the first release. Its copies hold text, and we can no longer make them."""
        kept, began = self.folder.copy(name), (self.began_with or {}).get(name)
        names = list(map(absolute, given))
        if not kept or (began and began.sources != names):
            problem = (
                "is not what this run began with" if kept else f"has no whole copy in {self.folder.path}"
            )
            raise BadInput(
                f"{FLAGS[name]} {problem}, and a run of release 0.1.0 can go on only with its own copies",
                hint="With another --output, load_parameters_path=CHECKPOINT/items starts from its weights.",
            )
        self.origins[name] = Origin(sources=names, contents=kept.answer)

    def commit(self) -> None:
        for name, made in self._staged.items():
            files.discard(self.folder.path / name)
            made.rename(self.folder.path / name)
        self._staged.clear()
        if self.writes and self.folder.downloads.exists():
            files.remove(self.folder.downloads)
            remove_if_empty(self.folder.downloads.parent)

    def close(self) -> None:
        """Take back what was not committed."""
        for made in self._staged.values():
            files.remove(made)
            if made.parent != self.folder.path:
                remove_if_empty(made.parent)

    def _provide(self, name: str, origin: Origin, asked: str, find: Callable[[], Source]) -> Table:
        """A new run follows its source. One that resumes keeps its copy, or gets an equal one."""
        kept, began = self.folder.copy(name), (self.began_with or {}).get(name)
        is_as_asked = kept is not None and kept.asked == asked
        if began and (began.sources, began.column) == (origin.sources, origin.column):
            # The launch has refused any other change to the training data. What is evaluated may change.
            is_gone = any(os.path.isabs(each) and not paths.find(each) for each in origin.sources)
            is_as_asked = is_as_asked or name != EVALUATION_DATA or is_gone
        if self.began_with is None and TOKENIZER in self._staged:
            is_as_asked = False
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

    def _match(self, name: str, kept: Copy | None, began: Origin | None, asked: str, source: Source) -> Table:
        """The checkpoint's place in the data, and its ids, mean something only in the same contents."""
        if kept or not self.writes:
            answer = self._ask(source, {"reads_all": True})
        else:
            answer = self._make(name, asked, source)
        contents = (
            {key: each for key, each in began.contents.items() if key not in _INCIDENTAL} if began else {}
        )
        if contents and contents.items() <= answer.items():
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

    def _make(self, name: str, asked: str, source: Source) -> Table:
        if not self.writes:
            self.folder.refuse_to_replace(name)
            return self._ask(source, {})
        with self.staging(name, source.files) as made:
            with console.step(FLAGS[name].lstrip("-"), "copying it into the run's folder") as step:
                answer = self._ask(source, {"folder": made}, step)
            self.folder.seal_copy(made, Copy(asked=asked, stamp=source.stamp, answer=answer))
        return answer

    @contextlib.contextmanager
    def staging(self, name: str, sources: Sequence[str]) -> Iterator[Path]:
        """A folder to fill, which lets in nobody who cannot read the `sources`."""
        self.folder.refuse_to_replace(name)
        place = self.folder.path / name
        for unfinished in place.parent.glob(files.TEMPORARY + 12 * "[0-9a-f]"):
            if unfinished not in self._staged.values():
                files.remove(unfinished)
        made = self._staged[name] = files.temporary_name(place)
        made.mkdir(parents=True)
        allowed = _permissions(sources, made.stat().st_gid)
        _restrict(made, allowed)
        try:
            yield made
        except (Failure, OSError) as error:
            if not re.search("No space left|quota exceeded|File too large", str(error)):
                raise
            raise Failure(
                f"{FLAGS[name]} does not fit on the disk that holds {self.folder.path}: {error}",
                details=[
                    f"That disk has {format_size(files.free_bytes(made))} free, without regard to quotas."
                ],
                hint="A model's download goes to HF_HOME. Free some space, or move that or --output."
                if name == BASE_MODEL
                else "The copy takes 4 bytes a token. Free some space, or choose another --output.",
            ) from None
        for path in made.rglob("*"):
            _restrict(path, allowed)

    def _ask(self, source: Source, more: Table, step: console.Step | None = None) -> Table:
        for warning in source.warnings:
            console.warn(warning)
        answer = self.helper.ask({**source.request, **more}, step)
        for warning in answer.pop("warnings", ()):
            console.warn(warning)
        return answer


def _restrict(path: Path, allowed: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o777 & ~allowed:
        path.chmod(mode & (allowed | stat.S_ISGID))


def _is_unchanged(kept: Copy, find: Callable[[], Source]) -> bool:
    try:
        return kept.stamp == find().stamp
    except BadInput:
        return False
