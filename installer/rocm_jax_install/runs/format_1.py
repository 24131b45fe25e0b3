"""Reads the records of format 1, which kept in words some of what is now data."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from rocm_jax_install.base import files
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.runs.records import Attempt, Command, Copy, Origin, RunRecord

_ENDINGS = {
    "not a number, at step": "nan",
    "The data ran out": "out-of-data",
    "Checkpointing failed": "save-failed",
    "was ended by SIGKILL": "killed",
}
_OPTION = re.compile(r"^  (?:override_model\.)?([a-z][\w.]*)=(.*?) +# (.*)$", re.MULTILINE)


class _Run(Versioned):
    generation: str
    checkpoints: str | None
    fixed: dict[str, Any]


def attempt(old: Attempt) -> Attempt:
    """It had one ending, "failed", for several causes."""
    reason = old.reason or ""
    if old.ending != "failed":
        return old
    ending = next((ending for words, ending in _ENDINGS.items() if words in reason), "failed")
    step = re.search(r"not a number, at step (\d+)", reason)
    return old.model_copy(update={"ending": ending, "diverged_at": int(step[1]) if step else None})


def run(path: Path, launch: Path, hint: str) -> RunRecord:
    """run.json had only what must not change. The other options are in the last launch.txt."""
    old, folder = read_stored(_Run, path, hint), path.parent
    text = launch.read_text(errors="replace") if launch.exists() else ""
    rows = [row for row in _OPTION.findall(text) if "***" not in row[1]]
    names = {key: old.fixed.get(key, "none") for key in ("--data", "tokenizer")}
    sources = {key: name.split(", ") for key, name in names.items() if name != "none"}
    # A tokenizer that MaxText ships was recorded as if it lay in the current folder.
    named = re.search(r"^Tokenizer: ([^/\n]+) \(", text, re.MULTILINE)
    if named and not Path(names["tokenizer"]).exists():
        sources["tokenizer"] = [named[1]]
    copies = {
        place: Origin(sources=sources[key], contents=_contents(folder / place))
        for key, place in (("--data", "corpus/train"), ("tokenizer", "tokenizer"))
        if key in sources and ("--data" in sources or (folder / place / "copy.json").exists())
    }
    began_in, checkpoints = folder, old.checkpoints
    if checkpoints and folder.joinpath(*Path(checkpoints).parts[-3:]).is_dir():
        began_in = Path(checkpoints).parents[2]
        checkpoints = str(Path(checkpoints).relative_to(began_in))
    options = {key: _value(value) for key, value, _ in rows}
    options |= {key: value for key, value in old.fixed.items() if key not in names}
    for place in (folder / (checkpoints or "")).glob("*/iter/process_0-of-*.json"):
        options["nodes"] = int(place.stem.rpartition("-")[2])
    return RunRecord(
        id=files.key_of(old.model_dump()),
        generation=old.generation,
        folder=str(began_in),
        checkpoints=checkpoints,
        command=_command(old.fixed.get("model"), text, rows, copies),
        options=options,
        copies=copies,
    )


def _command(
    model: str | None, text: str, rows: list[tuple[str, str, str]], copies: dict[str, Origin]
) -> Command:
    sources = {source for _, _, source in rows}
    overrides = {key: value for key, value, source in rows if source in ("the command line", "--precision")}
    configured = {key: _value(value) for key, value, source in rows if source.startswith(("/", "M_"))}
    flags: dict[str, Any] = {"tiny": "--tiny" in sources, "direct": "MaxText (as asked)" in text}
    if "corpus/train" in copies:
        flags["data"] = copies["corpus/train"].sources
    if "tokenizer" in copies:
        flags["tokenizer"] = copies["tokenizer"].sources[0]
        overrides.pop("tokenizer_path", None)
    is_whole = rows and not configured and "--eval-data" not in sources
    return Command(model=model if is_whole else None, flags=flags, overrides=overrides, configured=configured)


def _value(text: str) -> object:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def _contents(copy: Path) -> dict[str, Any]:
    return read_stored(Copy, copy / "copy.json").answer if (copy / "copy.json").exists() else {}
