"""What each rank is given: its variables, its command, and the files that go with them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.redact import is_secret_name
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.session import Job, Node
from rocm_jax_install.cluster.variables import Setting, Settings
from rocm_jax_install.env.activation import inside
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.runs.folder import BASE_MODEL, RunFolder
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import compilation_cache, epochs, known_failures, primus
from rocm_jax_install.training.helper import IN_VENV
from rocm_jax_install.training.recipe import Recipe, Training

TRAINER = "maxtext.trainers.pre_train.train"
# Starts each line in which the training process tells the launcher something, as JSON.
EVENT_MARK = "@rocm-jax-event "
_SCRIPTS = (
    *("start.py", "patches.py", "monitoring.py", "feed.py", "batches.py", "through_primus.py"),
    *("published.py", "lora.py", "families.py", "tensors.py", "stacks.py"),
)


def argument(key: str, value: object) -> str:
    if isinstance(value, Path):
        is_plain = re.fullmatch(r"[\w/.+-]+", str(value))
        value = str(value) if is_plain else json.dumps(str(value), ensure_ascii=False)
    return f"{key}={value if isinstance(value, str) and value else json.dumps(value)}"


def add_variables(
    settings: Settings, generation: Generation, record: Installed, training: Training, recipe: Recipe
) -> None:
    cache, source = RunFolder(training.folder).cache, "the run's folder"
    if token := training.overrides.get("hf_access_token"):
        settings["HF_TOKEN"] = Setting(str(token), "hf_access_token, kept off the command line")
    variables.default(settings, "PYTHONUNBUFFERED", 1, "so that steps show as they come")
    variables.default(settings, "DECOUPLE_GCLOUD", "TRUE", "keeps MaxText from looking for Google Cloud")
    # Both write their settings as soon as they are imported.
    variables.default(settings, "KERAS_HOME", cache / "keras", source)
    variables.default(settings, "MPLCONFIGDIR", cache / "matplotlib", source)
    if "HF_HOME" not in settings:
        variables.default(settings, "HF_HUB_CACHE", cache / "huggingface/hub", source)
        variables.default(settings, "HF_DATASETS_CACHE", cache / "huggingface/datasets", source)
    # Compiled kernels take minutes, so they outlive the run where they can.
    shared = compilation_cache.kernels_folder(generation)
    for name, folder in record.activation.per_user.items():
        place = (shared, "the prefix") if files.can_write(shared) else (cache, source)
        variables.default(settings, name, place[0] / folder, place[1])
    if recipe.saves_on_sigterm and settings["NNODES"].value == "1":
        address = settings["JAX_COORDINATOR_ADDRESS"].value
        variables.default(
            settings, "JAX_COORDINATOR_BIND_ADDRESS", address, "no other node needs to reach it"
        )
    if recipe.route == "primus":
        variables.default(settings, "DATA_PATH", cache / "primus", source)
        variables.default(settings, "DUMP_HLO_DIR", cache / "xla_dump", source)
    if recipe.route == "primus" and recipe.on_gpus:
        share = primus.variables(recipe.config).get(primus.MEMORY_FRACTION, primus.USUAL_MEMORY_FRACTION)
        variables.default(settings, primus.MEMORY_FRACTION, share, "Primus's own, which env.sh would hide")


def _there(path: Path, generation: Generation, node: Node) -> Path:
    """The node may hold this generation under another number."""
    ours = path.is_relative_to(generation.path)
    return node.generation.path / path.relative_to(generation.path) if ours else path


def command(recipe: Recipe, generation: Generation, node: Node, arguments: Sequence[str]) -> list[str]:
    """Through Primus, MaxText's `arguments` travel in the config."""
    words: list[Path | str]
    if recipe.route == "primus":
        words = [node.scratch / "through_primus.py", node.generation.path / "Primus"]
        words.append(node.scratch / recipe.config.name)
    else:
        words = [node.scratch / "start.py", _there(recipe.config, generation, node), *arguments]
    return list(map(str, [node.generation.python, *words]))


def job(recipe: Recipe, generation: Generation, training: Training, node: Node, settings: Settings) -> Job:
    # Primus prints what --env gives it, and overwrites no secret.
    kept = [name for name in settings if not is_secret_name(name) and "proxy" not in name.lower()]
    values, has_peers = recipe.options, not recipe.target.is_one_node
    devices = int(settings["NNODES"].value) * (recipe.target.devices_per_node or 1)
    copies = epochs.our_batches(training)
    record = generation.record()
    on_top = known_failures.xla_flags_on_top(record, settings)
    instructions = {
        "copies": copies and {**copies, "global_batch": epochs.global_batch(values, devices)},
        "primus": recipe.route == "primus",
        "trainer": TRAINER,
        "joins_cpus": values.get("hardware") == "cpu" and (has_peers or recipe.saves_on_sigterm),
        "saves_on_sigterm": recipe.saves_on_sigterm,
        "keeps_checkpoints": recipe.keeps_checkpoints,
        "replays_data": recipe.keeps_checkpoints and values["dataset_type"] in ("hf", "tfds") and not copies,
        "ranks_share_data": has_peers and values["dataset_type"] != "synthetic" and not copies,
        "logs_rate": not training.benchmark,
        "base": recipe.base,
        "base_folder": str(training.folder / BASE_MODEL),
        "has_target": bool(recipe.target_loss),
        "writes_mllog": bool(training.mllog),
        "evaluates": recipe.evaluates,
        "evaluates_at_both_ends": recipe.evaluates and not training.benchmark,
        "writes_tensorboard": values.get("enable_tensorboard") is True,
        "kept": kept,
        "xla_flags": {flag.partition("=")[0]: flag for flag in on_top},
        "needs_autotuning": recipe.needs_autotuning,
        "reported": [*variables.OF_THE_STACK, *settings, *record.variables],
        "mark": EVENT_MARK,
    }
    texts = {name: (IN_VENV / name).read_text() for name in _SCRIPTS}
    texts["job.json"] = json.dumps(instructions)
    options = recipe.arguments
    if settings["NODE_RANK"].value != "0":
        # Every rank would empty the one metrics file, and then append to it.
        options["metrics_file"] = ""
    if recipe.route == "primus":
        folder = _there(recipe.config.parent, generation, node)
        texts[recipe.config.name] = primus.experiment(recipe.config, folder, options, recipe.dropped, kept)
    arguments = [argument(key, value) for key, value in options.items()]
    return Job(
        inside(node.generation.env_script, command(recipe, generation, node, arguments)),
        variables.values(settings),
        Path.cwd(),
        folders=[training.folder],
        files={name: text.encode() for name, text in texts.items()},
        handles_sigterm=recipe.saves_on_sigterm,
        # A step that is logged after an error would look like a recovery from it.
        one_stream=True,
    )
