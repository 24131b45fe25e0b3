"""Finds the model that --from, `export` and `sample` name: a run, a folder, or a name on the Hub."""

import os
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.runs import checkpoints
from rocm_jax_install.runs.folder import BASE_MODEL, TOKENIZER, RunFolder
from rocm_jax_install.runs.records import RunRecord
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import configs, models, paths, tuning
from rocm_jax_install.training.configs import Table


def locate(text: str, generation: Generation, step: int | None = None) -> Table:
    """For `in_venv/weights.py`. Its `stamp` changes when the files do."""
    path = Path(paths.absolute(text))
    if path.is_absolute() and (record := RunFolder(path).record()):
        return {"title": text, **_trained(RunFolder(path), record, generation, step)}
    if step is not None:
        raise BadInput(f"--step picks a checkpoint of a run, and {text} is no run")
    if not path.is_absolute():
        return {"title": text, "hub": text, "stamp": ""}
    if path.is_file():
        raise BadInput(f"{text} is a file", hint="Name the model's folder, with config.json and safetensors.")
    if not path.is_dir():
        raise BadInput(f"There is no {path}", hint="A model on the Hugging Face Hub is OWNER/NAME.")
    return {"title": text, "folder": str(path), "stamp": paths.stamp(sorted(map(str, path.iterdir())))}


def _step(folder: RunFolder, wanted: int | None) -> int:
    attempts, place = folder.attempts(), folder.checkpoints()
    found = checkpoints.survey(place, attempts[-1] if attempts else None)
    if found.good is None:
        raise BadInput(
            f"{folder.path} has no good checkpoint here",
            details=[f"That of step {step} {fault}." for step, fault in found.faults().items()],
        )
    good = [step for step in checkpoints.saved_steps(place) if step <= found.good]
    if wanted is not None and wanted not in good:
        problem = found.faults().get(wanted, "is not there")
        raise BadInput(
            f"The checkpoint of step {wanted} {problem}", hint=f"--step takes {', '.join(map(str, good))}."
        )
    return found.good if wanted is None else wanted


def _options(record: RunRecord, generation: Generation) -> Table:
    """A record of format 1 leaves out what was inherited."""
    preset = models.catalogue(generation).get(
        str(record.options.get("model_name", record.options.get("model")))
    )
    options = configs.read(models.maxtext_configs(generation) / "base.yml") | (
        preset.shape() if preset else {}
    )
    options |= record.options
    if str(options.get("model_name")).startswith("llama3.1"):
        options["rope_type"] = "llama3.1"
    return options


def _tokenizer(folder: RunFolder, record: RunRecord) -> str | None:
    if BASE_MODEL in record.copies and not record.command.flags.get("tokenizer"):
        return str(folder.path / BASE_MODEL)
    if copy := folder.copy(TOKENIZER):
        return str(folder.path / TOKENIZER / copy.answer["file"])
    own = (record.command.configured | record.command.overrides).get("tokenizer_path")
    return str(own) if own else None


def _trained(folder: RunFolder, record: RunRecord, generation: Generation, step: int | None) -> Table:
    step, options = _step(folder, step), _options(record, generation)
    tuning.refuse_other_arithmetic(options, "A model that transformers loads")
    base, began = folder.path / BASE_MODEL, record.copies.get(BASE_MODEL)
    if began and not folder.copy(BASE_MODEL):
        raise BadInput(
            f"{base}, which holds the model that the run began with, is gone or damaged",
            hint=f"This brings it back: rocm-jax-install train --output {folder.path}",
        )
    lora = {key: options[name] for key, name in tuning.LORA_FLAGS.items() if name in options}
    checkpoint = f"{folder.checkpoints()}/{step}/items"
    source = {
        "checkpoint": checkpoint,
        "step": step,
        "stamp": files.key_of([record.id, step, os.stat(f"{checkpoint}/_METADATA").st_mtime_ns]),
        "options": options,
        "dtype": "float32" if lora else options["weight_dtype"],
        "lora": lora or None,
        "base": str(base) if began else None,
        "tokenizer": _tokenizer(folder, record),
    }
    if began:
        name = began.sources[0] if began.contents["step"] is None else str(base)
        source["origin"] = {"name": name.partition("@")[0], "commit": began.contents["model"]["commit"]}
    return source
