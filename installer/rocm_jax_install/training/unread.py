"""Finds the options that MaxText accepts and its trainer never reads, from that MaxText's own source."""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.training import configs
from rocm_jax_install.training.layers import USERS, Layer, Options

_TRAINER = "trainers/pre_train"
# MaxText's other programs share the trainer's options.
_OTHER_PROGRAMS = (
    *("checkpoint_conversion", "eval", "examples", "experimental", "inference", "integration"),
    *("scratch_code", "trainers/post_train", "trainers/tokenizer", "configs/pyconfig_deprecated.py"),
)
# Options of other ways to train. MaxText checks their values, which does not make them work.
_OTHER_METHODS = ("distill_", "dpo.", "rl.")
_GOOGLE_CLOUD = (
    *("enable_goodput_recording", "gcs_metrics", "managed_mldiagnostics", "monitor_goodput"),
    *("report_heartbeat_metric_for_gcp_monitoring", "report_performance_metric_for_gcp_monitoring"),
    "use_vertex_tensorboard",
)


def check(
    options: Options, package: Path, is_decoupled: bool, earlier: Mapping[str, Any] | None
) -> list[str]:
    """Refuses them, or returns a note: for a run that began with one, and for a config, which may serve
    other programs too. `package` is MaxText's folder, and `earlier` the options of the resumed launch.
    """
    notes, base = [], configs.read(package / "configs/base.yml")
    for name, choice in options.within(*USERS).items():
        if name in base and base[name] == choice.parsed:
            continue
        for key, value in _flattened(name, choice.parsed):
            if not (why := _why_ignored(key, value, options, package, is_decoupled)):
                continue
            changes_the_method = key.startswith(("lora.", *_OTHER_METHODS))
            is_new = earlier is None or name not in earlier or choice.source == "the command line"
            if is_new and (changes_the_method or choice.layer == Layer.COMMAND_LINE):
                raise BadInput(f"{key} would be ignored: {why}", hint=f"Leave it out of {choice.source}.")
            notes.append(f"{key} is ignored: {why}.")
    return notes


def _flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    """A config nests what the command line writes with a dot."""
    if isinstance(value, dict):
        yield from ((f"{name}.{key}", each) for key, each in value.items())
    else:
        yield name, value


def _why_ignored(key: str, value: object, options: Options, package: Path, is_decoupled: bool) -> str | None:
    name, declarations = key.partition(".")[0], package / "configs/types.py"
    # MaxText itself refuses an option that it does not declare.
    if not value or not declarations.exists() or f"\n  {name}: " not in _text(declarations):
        return None
    if name == "lora":
        if "enable_lora" not in _text(package / _TRAINER / "train.py") or options.get("pure_nnx") is False:
            return "this MaxText's trainer has no LoRA, and would train all the weights"
        is_on = options.get("lora.enable_lora", (options.get("lora") or {}).get("enable_lora"))
        return None if is_on else "lora.enable_lora is off, so all the weights would be trained"
    if key in _GOOGLE_CLOUD and is_decoupled:
        return "it needs Google Cloud, which DECOUPLE_GCLOUD=TRUE keeps MaxText from"
    if key.startswith(_OTHER_METHODS) or not _is_read(name, package):
        return "this MaxText's trainer never reads it"
    return None


@functools.cache
def _is_read(name: str, package: Path) -> bool:
    """As an attribute, or by its name in quotes. Most are found in the first few files."""
    use = re.compile(rf"""[."']{re.escape(name)}\b""")
    return any(name in _text(path) and use.search(_text(path)) for path in _sources(package))


def _sources(package: Path) -> Iterator[Path]:
    yield package / "configs/types.py"
    for folder in (_TRAINER, "utils", "common", "input_pipeline", "layers", "."):
        for path in (package / folder).rglob("*.py"):
            if not any(path.is_relative_to(package / other) for other in _OTHER_PROGRAMS):
                yield path


@functools.cache
def _text(path: Path) -> str:
    return path.read_text(errors="replace")
