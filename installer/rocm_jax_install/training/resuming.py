"""What a run remembers of its command, and which changes its checkpoints can take."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import is_secret_name, redact
from rocm_jax_install.host import site_rocm
from rocm_jax_install.runs import checkpoints
from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.runs.records import Command, RunRecord
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import configs, paths, tuning
from rocm_jax_install.training.layers import INHERITED, USERS, Layer
from rocm_jax_install.training.recipe import Recipe, Training, is_config

_ANOTHER_FOLDER = "Give this run an --output of its own."
# What decides which arrays a checkpoint holds.
_SHAPE = (
    *("model", "decoder_block", "vocab_size", "base_emb_dim", "base_mlp_dim", "base_num_decoder_layers"),
    *("head_dim", "base_num_query_heads", "base_num_kv_heads", "global_parameter_scale", "mlp_activations"),
    *("num_experts", "shared_experts", "base_moe_mlp_dim", "first_num_dense_layers", "logits_via_embedding"),
    *("attention_type", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("use_qk_norm", "fused_qkv", "fused_mlp", "scan_layers", "param_scan_axis", "quantization", "opt_type"),
    *("--lora", "--lora-alpha", "--lora-targets"),
)
# What gives its place in the data a meaning.
_DATA = (
    *("tokenizer_path", "max_target_length", "packing", "use_truncation", "train_data_columns"),
    *("add_bos", "add_eos"),
    *("enable_data_shuffling", "data_shuffle_seed", "train_split", "dataset_name", "dataset_path"),
    *("grain_file_type", "grain_train_files", "grain_train_mixture_config_path", "grain_packing_type"),
    *("grain_worker_count", "hf_path", "hf_name", "hf_data_dir", "hf_train_files"),
)
# Where that place is a count of batches.
_BATCH = ("per_device_batch_size", "gradient_accumulation_steps", "devices")
_INCIDENTAL = ("base_config", "override_model_config", "skip_jax_distributed_system")


def has_checkpoints(folder: RunFolder, record: RunRecord) -> bool:
    """Those in a bucket, or on the nodes' own disks, are taken to be there once the run has trained."""
    place = folder.checkpoints()
    if place and place.exists():
        return bool(checkpoints.saved_steps(place))
    unseen = (each for each in folder.attempts() if each.last_step is not None and each.saved is None)
    return bool(record.checkpoints) and any(unseen)


def generation_for(record: RunRecord, active: Generation) -> Generation:
    """The one that the run has used so far, whatever has been installed since, for as long as it is there."""
    used = Generation(Path(record.generation))
    if used == active:
        return active
    change = site_rocm.change_since(used.record()) if used.complete else None
    if used.complete and not (change and change.breaks_it):
        console.say(f"This run stays on the generation that it began with, {used.path}.")
        return used
    loss = "whose ROCm has been replaced" if change else "which is gone"
    console.warn(f"This run began with {used.path}, {loss}. It goes on with {active.path}.")
    return active


def with_earlier_paths(training: Training) -> Training:
    """Finds the files of a command that is repeated from another directory, and the config of the last."""
    assert training.earlier
    earlier, overrides = training.earlier, dict(training.overrides)

    def found(text: str) -> str:
        return text if paths.find(text) else paths.find(text, earlier.directory) or text

    def config(text: str, remembered: object) -> str:
        if text == remembered and os.path.isabs(text) and not os.path.exists(text):
            console.warn(f"{text} is gone. The run goes on with the options that it had from there.")
            return "base.yml"
        return found(text)

    model, base = training.model, earlier.command.overrides.get("base_config")
    if model and is_config(model):
        model = config(model, earlier.command.model)
    elif own := overrides.get("base_config") or base:
        overrides["base_config"] = config(str(own), base)
    for name in earlier.command.withheld:
        if name not in overrides and not any(each.startswith(name) for each in training.flags["env"]):
            console.warn(
                f"{name} is a secret, so the run has not remembered it. Give it again if it is needed."
            )
    return replace(
        training,
        model=model,
        overrides=overrides,
        data=list(map(found, training.data)),
        eval_data=list(map(found, training.eval_data)),
        source=training.source and found(training.source),
        tokenizer=training.tokenizer and found(training.tokenizer),
    )


def is_secret(key: str, value: object) -> bool:
    text = f"{key}={value}"
    is_word = isinstance(value, str) and bool(value) and not value.lstrip("-").isdecimal()
    return (is_secret_name(key) and is_word) or redact(text) != text


def _storable(values: Mapping[str, object]) -> dict[str, Any]:
    public = {key: value for key, value in values.items() if not is_secret(key, value)}
    return dict(json.loads(json.dumps(public, default=str)))


def command_of(training: Training, recipe: Recipe) -> Command:
    """As it can be repeated from any directory."""
    overrides = {key: each.value for key, each in recipe.options.within(Layer.COMMAND_LINE).items()}
    if base := str(training.overrides.get("base_config") or ""):
        overrides["base_config"] = paths.find(base) or base
    configured = recipe.options.within(Layer.REMEMBERED_CONFIG, Layer.CONFIG)
    flags = {
        **training.flags,
        "data": list(map(paths.absolute, training.data)),
        "eval_data": list(map(paths.absolute, training.eval_data)),
        "tokenizer": training.tokenizer,
        "source": training.source and paths.absolute(training.source),
    }
    for name in ("tokenizer", "hosts", "ssh_config"):
        flags[name] = paths.find(flags.get(name) or "") or flags.get(name)
    secrets = [key for key, value in training.overrides.items() if is_secret(key, value)]
    for name in ("env", "slurm"):
        words = {word: word.partition("=") for word in flags.get(name, ())}
        flags[name] = [word for word, (key, _, value) in words.items() if not is_secret(key, value)]
        secrets += [key for word, (key, _, _) in words.items() if word not in flags[name] and name == "env"]
    model = training.model
    return Command(
        model=(paths.find(model) or model) if model and is_config(model) else model,
        flags=flags,
        overrides=_storable(overrides),
        configured=_storable({key: each.value for key, each in configured.items()}),
        withheld=secrets,
    )


def _in_effect(recipe: Recipe, nodes: int) -> dict[str, Any]:
    """Without the places that we choose ourselves, which follow the run's folder."""
    options, per_node = recipe.options, recipe.target.devices_per_node
    values = {
        key: value
        for key, value in options.items()
        if key not in _INCIDENTAL and (options.is_from(key, *USERS) or not isinstance(value, Path))
    }
    values |= {"model": recipe.name, "nodes": nodes}
    if recipe.lora:
        values |= {flag: getattr(recipe.lora, name) for name, flag in tuning.LORA_FLAGS.items()}
    if per_node:
        values["devices"] = nodes * per_node
    return values


def options_of(recipe: Recipe, nodes: int) -> dict[str, Any]:
    return _storable(_in_effect(recipe, nodes))


def _plain(value: object) -> object:
    value = configs.parse_value(value) if isinstance(value, str) else value
    return None if value in ("", "None", "none") else value


def changes(earlier: RunRecord, recipe: Recipe, nodes: int, has_our_batches: bool) -> list[str]:
    """A line for each option that differs from the last launch's. Refuses what the checkpoint cannot take."""
    inherited = {key: choice.value for key, choice in recipe.options.within(*INHERITED).items()}
    # A record of format 1 leaves out what was inherited. The number of devices is not always known.
    then = {"devices": None, "nodes": nodes} | inherited | earlier.options
    changed = {}
    for key, now in options_of(recipe, nodes).items():
        before = _plain(then.get(key))
        if before and isinstance(recipe.options.get(key), Path):
            before = os.path.abspath(os.path.expanduser(str(before)))
        if before != _plain(now) and (key != "devices" or before):
            changed[key] = f"{key}: {_shown(before)} then, {_shown(_plain(now))} now"
    kind = recipe.options["dataset_type"]
    fixed = [*_SHAPE, "dataset_type"]
    if kind != "synthetic":
        fixed += _DATA
    # Each node of MaxText's own pipelines has a share of the data, and a place in it.
    if kind != "synthetic" and not has_our_batches:
        fixed.append("nodes")
    if kind in ("hf", "tfds") and not has_our_batches:
        fixed += _BATCH
    if refused := [line for key, line in changed.items() if key in fixed]:
        raise BadInput(
            "This run's checkpoints are of another model, or of other data",
            details=refused,
            hint=f"{_ANOTHER_FOLDER} "
            "--from RUN, or load_parameters_path=CHECKPOINT/items, starts it from these weights.",
        )
    if "steps" in changed and recipe.options.get("learning_rate_schedule_steps") == -1:
        changed["steps"] += ", and the learning rate's schedule follows"
    return list(changed.values())


def _shown(value: object) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)


def refuse_leaving_checkpoints(folder: RunFolder, earlier: RunRecord, recipe: Recipe) -> None:
    if not recipe.keeps_checkpoints:
        raise BadInput(
            f"{folder.path} has checkpoints, and this command would train from the start without any",
            hint=f"Leave enable_checkpointing on to resume the run. Or: {_ANOTHER_FOLDER}",
        )
    then = str(folder.checkpoints() or earlier.checkpoints)
    if (now := str(recipe.checkpoints or recipe.checkpoints_place)) != then:
        raise BadInput(
            f"This run's checkpoints are in {then}, and this command would start again in {now}",
            hint=f"Leave run_name and base_output_directory as they were. Or: {_ANOTHER_FOLDER}",
        )
