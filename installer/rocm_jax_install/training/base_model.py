"""Puts the model of --from into the run's folder, and has its conversion proved: once for a user's runs."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput, Failure, Problem
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.runs.folder import BASE_MODEL, COPY_RECORD, RunFolder
from rocm_jax_install.runs.records import Copy, Origin
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import model_source, paths, validation
from rocm_jax_install.training.configs import Table
from rocm_jax_install.training.copies import Copier, Source, Tokenizer
from rocm_jax_install.training.helper import IN_VENV, Helper
from rocm_jax_install.training.tuning import Base

# Of the logits' spread. benchmarks/README.md has the errors of right conversions, and of wrong ones.
TOLERANCE = 2e-3
_CONVERTER = ("families.py", "published.py")


class _Imported(Versioned):
    """An entry of the cache: the proof's result, and the runs that have a copy to link to."""

    logit_error: float | None = None
    runs: list[str] = []


def prover(generation: Generation, environ: Mapping[str, str]) -> "contextlib.closing[Helper]":
    return contextlib.closing(Helper(generation, "proof", validation.neutral(environ)))


def prove(helper: Helper, folder: Path, options: Table, rope_scaling: Table | None) -> float | None:
    """The error of MaxText's logits. None if they cannot be computed here."""
    try:
        with console.step("proof", "comparing MaxText's logits with the reference's"):
            error = float(
                helper.ask({"folder": folder, "options": options, "rope_scaling": rope_scaling})["error"]
            )
    except Failure as failure:
        console.warn(f"The conversion was not proved, as MaxText failed here: {failure.summary}")
        return None
    if not error <= TOLERANCE:
        raise Failure(
            f"MaxText does not compute this model: its logits are off by {error:.2g} of their spread",
            hint="The weights may hold NaN, or the model a setting that we do not know. "
            "`rocm-jax-install audit` shows whether MaxText has been edited.",
        )
    return error


def proof_line(error: float) -> str:
    return f"Conversion: on a part of the model, MaxText's logits are the reference's within {error:.0e}"


@dataclass
class Importer:
    """`describe` is quick, and comes before the checks. `copy` moves the weights, and comes after them."""

    copier: Copier
    # None if the proof is skipped.
    prover: Helper | None
    cache: Path | None
    text: str
    _source: Table = field(default_factory=dict)
    _model: Table = field(default_factory=dict)
    _tokenizer: str | None = None
    _stamp: str = ""
    # The copy that the run has already, if it is to stay.
    _kept: Copy | None = None

    @property
    def _began(self) -> Origin | None:
        return (self.copier.began_with or {}).get(BASE_MODEL)

    @property
    def _name(self) -> str:
        return paths.absolute(self.text)

    def describe(self) -> Base:
        folder, began = self.copier.folder, self._began
        if self.copier.began_with is not None and not began:
            raise BadInput("This run began without --from", hint="Give the new run an --output of its own.")
        if Path(self._name) == folder.path:
            raise BadInput("--from and --output name the same folder", hint="--output alone resumes a run.")
        kept = folder.copy(BASE_MODEL)
        is_same = began is not None and began.sources == [self._name]
        if not (kept and is_same):
            self._locate(began.contents if began and is_same else {})
            if kept and (began or (kept.asked, kept.answer["source"]) != (self._name, self._source["stamp"])):
                kept = None
        if kept:
            self._kept, self._model, self._stamp = kept, kept.answer["model"], kept.stamp
            self._tokenizer = str(folder.path / BASE_MODEL)
        else:
            self._ask()
        name = Path(self._name.partition("@")[0] if paths.is_on_the_hub(self._name) else self._name).name
        return Base(began.contents["name"] if began else paths.safe_name(name), **self._model)

    def _locate(self, pinned: Mapping[str, Any]) -> None:
        self._source = model_source.locate(self.text, self.copier.generation, pinned.get("step"))
        if "hub" in self._source and pinned:
            self._source["commit"] = pinned["model"]["commit"]

    def _ask(self) -> None:
        # Its imports take ten seconds, in which the rest is checked.
        if self.prover and self.copier.writes:
            self.prover.start()
        answer = self.copier.helper.ask({"model": self._source})
        for warning in answer["warnings"]:
            console.warn(warning)
        self._model, self._tokenizer = answer["model"], answer["tokenizer"]
        self._stamp = self._model["commit"] or self._source["stamp"]
        if self.prover and self._imported().logit_error is not None:
            self.prover.close()

    def tokenizer(self, own: str | None) -> Tokenizer | None:
        """The model's, or the user's `own`, which may bring another template and no other vocabulary."""
        if own:
            found = self.copier.tokenizer(own)
            request = {"compared": [self.copier.tokenizer_path, self._tokenizer]}
            if self._tokenizer and not self._kept and not self.copier.helper.ask(request)["agree"]:
                raise BadInput(
                    f"The tokenizer {own} gives other ids than that of {self.text}",
                    hint="Leave out --tokenizer.",
                )
            return found
        if not self._tokenizer:
            return None
        source = Source({"tokenizer": self._tokenizer}, [self._tokenizer], self._stamp)
        return self.copier.tokenizer(self.text, source)

    def copy(self, name: str) -> None:
        answer = self._kept.answer if self._kept else self._make(name) if self.copier.writes else {}
        self.copier.origins[BASE_MODEL] = Origin(sources=[self._name], contents=answer)

    def _make(self, name: str) -> Table:
        known, run = self._imported(), str(self.copier.folder.path)
        with self.copier.staging(BASE_MODEL, [self._name]) as made:
            if not (
                digest := next(filter(None, (self._link(Path(each), made) for each in known.runs)), None)
            ):
                with console.step("from", f"copying {self.text} into the run's folder") as step:
                    digest = self.copier.helper.ask({"model": self._source, "folder": made}, step)["digest"]
            began = self._began
            if began and (began.contents["digest"], began.contents["model"]["options"]) != (
                digest,
                self._model["options"],
            ):
                raise BadInput(
                    f"{self.text} is not the model that this run began with, which was {began.sources[0]}",
                    hint="The run can go on only from those weights. Or choose another --output.",
                )
            error = known.logit_error
            if error is None and self.prover:
                error = prove(self.prover, made, self._model["options"], self._model["rope_scaling"])
            answer = {"name": name, "model": self._model, "digest": digest, "logit_error": error}
            answer |= {"source": self._source["stamp"], "step": self._source.get("step")}
            self.copier.folder.seal_copy(made, Copy(asked=self._name, stamp=self._stamp, answer=answer))
        if entry := self._entry():
            runs = [run, *(each for each in known.runs if each != run and os.path.exists(each))]
            with contextlib.suppress(OSError):
                entry.parent.mkdir(parents=True, exist_ok=True)
                _Imported(logit_error=error, runs=runs).write(entry)
        return answer

    def _link(self, run: Path, made: Path) -> str | None:
        """Shares the files of another run's copy, if it is whole and on this disk. Returns their digest."""
        with contextlib.suppress(Problem, OSError):
            if (copy := RunFolder(run).copy(BASE_MODEL)) and copy.stamp == self._stamp:
                for name in (copy.files or {}).keys() - {COPY_RECORD}:
                    os.link(run / BASE_MODEL / name, made / name)
                return str(copy.answer["digest"])
        for path in made.iterdir():
            path.unlink()
        return None

    def _entry(self) -> Path | None:
        converter = [files.sha256_of(IN_VENV / name) for name in _CONVERTER]
        key = files.key_of([self._stamp, self._model, converter])
        return self.cache / "models" / f"{key}.json" if self.cache else None

    def _imported(self) -> _Imported:
        with contextlib.suppress(Problem, OSError):
            if entry := self._entry():
                return read_stored(_Imported, entry)
        return _Imported()
