"""Decides how a training is started: the route, the config, MaxText's options and the variables."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rocm_jax_install import files
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.session import Job, Node
from rocm_jax_install.cluster.variables import Setting, Settings
from rocm_jax_install.env.activation import inside
from rocm_jax_install.errors import BadInput
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.prefix import Generation
from rocm_jax_install.redact import is_secret_name
from rocm_jax_install.training import models
from rocm_jax_install.training.models import Model

Options = dict[str, object]

TRAINER = "maxtext.trainers.pre_train.train"
_SCRIPTS = Path(__file__).with_name("on_node")
_PRIMUS_GPUS = 8
_TINY_SHAPE: Options = {
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 16,
    "base_num_decoder_layers": 2,
    "vocab_size": 256,
}
# These shrink only in the models that have them.
_TINY_PARTS: Options = {
    "base_moe_mlp_dim": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "first_num_dense_layers": 1,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
_TINY_RUN: Options = {
    "steps": 10,
    "per_device_batch_size": 1,
    "max_target_length": 64,
    "learning_rate": 0.01,
    "attention": "dot_product",
    "sharding_tolerance": 0.9,
    # Unlike sharded weights, this suits any number of devices.
    "ici_data_parallelism": -1,
    "ici_fsdp_parallelism": 1,
    "ici_expert_parallelism": 1,
}
# MaxText's default kernels for experts are for TPUs.
_PLAIN_EXPERTS: Options = {"megablox": False, "sparse_matmul": False}


@dataclass(frozen=True)
class Training:
    """What to train. Text in `overrides` is as on MaxText's command line; other values are as in JSON."""

    folder: Path
    # A name or a MAD tag, or the path of a MaxText config. None: MaxText's base.yml and the overrides alone.
    model: str | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    # "bf16" or "fp8".
    precision: str | None = None
    tiny: bool = False
    direct: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    # Each replaces the flag of its name in XLA_FLAGS, or is added.
    xla_flags: Mapping[str, str] = field(default_factory=dict)
    hang_timeout: float | None = 1800
    timeout: float | None = None


@dataclass(frozen=True)
class Recipe:
    route: Literal["primus", "direct"]
    # Why it does not go through Primus.
    reason: str | None
    name: str
    config: Path
    options: Options
    gpu: str | None
    arch: str | None
    on_gpus: bool


def subject(generation: Generation, training: Training) -> tuple[Model | None, Path, str | None]:
    """The model, MaxText's config and the precision. Fails on a wrong name, before any node is reached."""
    configs = models.maxtext_configs(generation)
    if training.precision not in (None, "bf16", "fp8"):
        raise BadInput(f"The precision must be bf16 or fp8, not `{training.precision}`")
    if training.model and not training.model.endswith((".yml", ".yaml")):
        model, implied = models.find(generation, training.model)
        return model, configs / "base.yml", training.precision or implied
    name = training.model or str(training.overrides.get("base_config") or "base.yml")
    own = Path(training.model).expanduser().absolute() if training.model else configs / name
    config = next(filter(Path.is_file, (own, configs / name)), None)
    if not config:
        raise BadInput(f"There is no MaxText config {name}, here or in {configs}")
    return None, config, training.precision


def _named_in(generation: Generation, config: Path, overrides: Mapping[str, object]) -> Model:
    """The model that a bare config trains, as far as it says."""
    stated = Model(config.stem, config).shape().get("model_name", "default").strip("'\"")
    name = str(overrides.get("model_name", stated))
    return models.catalogue(generation).get(name) or Model(name)


def tiny_options(model: Model) -> Options:
    shape = model.shape()
    parts = {key: value for key, value in _TINY_PARTS.items() if key in shape}
    return _TINY_SHAPE | parts | _TINY_RUN | (_PLAIN_EXPERTS if "num_experts" in shape else {})


def _untuned(model: Model, record: Installed) -> Options:
    """Modest settings for a model that AMD has no config for."""
    options: Options = {
        "model_name": model.preset.stem if model.preset else model.name,
        "steps": 30,
        "per_device_batch_size": 1,
        "max_target_length": models.LISTED.get(model.name, 4096),
        "attention": "dot_product",
    }
    if "te" in record.stages:
        options |= {"attention": "cudnn_flash_te", "max_segments_per_seq": 32}
    if "num_experts" in model.shape():
        options |= _PLAIN_EXPERTS | {"capacity_factor": 1.0}
    return options | {"enable_checkpointing": False, "dataset_type": "synthetic"}


def decide(
    generation: Generation, record: Installed, training: Training, node: Node, settings: Settings
) -> Recipe:
    """`node` and `settings` are the first rank's."""
    named, config, precision = subject(generation, training)
    model = named or _named_in(generation, config, training.overrides)
    gpus = variables.gpus_of(node, settings) if record.platform == "rocm" else []
    gpu, arch = (gpus[0].model, gpus[0].arch) if gpus else (None, next(iter(record.arch), None))
    tuned = named.primus_config(gpu, arch, precision) if named else None
    reasons = {
        "as asked": training.direct,
        "the config is MaxText's own": not named,
        "this release has no Primus": "primus" not in record.stages,
        "Primus has no config for this model and GPU": not tuned,
    }
    reason = next((text for text, applies in reasons.items() if applies), None)
    options: Options = {}
    if reason is None:
        assert tuned
        config = tuned
        options["dataset_type"] = "synthetic"
        if gpus and len(gpus) != _PRIMUS_GPUS:
            options |= {"ici_fsdp_parallelism": -1, "ici_expert_parallelism": 1, "ici_data_parallelism": 1}
    else:
        if named and not (named.preset and named.preset.stem == named.name):
            raise BadInput(
                f"`{named.name}` runs only through Primus, which is not used here: {reason}",
                hint="Its configs: " + ", ".join(f"{gpu} in {each or 'bf16'}" for gpu, each in named.primus),
            )
        options["hardware"] = "gpu" if record.platform == "rocm" else "cpu"
        if named:
            options |= _untuned(named, record)
        elif config.name == "base.yml" or "dataset_type" not in Model("", config).shape():
            options["dataset_type"] = "synthetic"
        if settings["NNODES"].value == "1":
            options["skip_jax_distributed_system"] = True
    folder = training.folder
    options |= {
        "run_name": model.name,
        "base_output_directory": folder / "output",
        "metrics_file": folder / "metrics.jsonl",
        "jax_cache_dir": folder / "cache/jax",
        "dump_hlo_local_dir": folder / "cache/xla_dump",
        # Its event files would hold every option, tokens included.
        "enable_tensorboard": False,
    }
    if not any(key.startswith("dump_hlo") for key in training.overrides):
        # Without XLA_FLAGS, MaxText dumps the training step whether it was asked to or not.
        options["dump_hlo_local_module_name"] = "no_module"
    options |= tiny_options(model) if training.tiny else {}
    options |= {"quantization": models.quantization(precision, arch)} if precision else {}
    own = {
        key: value
        for key, value in training.overrides.items()
        if key not in ("base_config", "hf_access_token")
    }
    if any(key.startswith("ici_") and str(value) == "-1" for key, value in own.items()):
        # Only one axis may take up the remaining devices.
        options |= {key: 1 for key, value in options.items() if key.startswith("ici_") and value == -1}
    options |= own
    shape_keys = options.keys() & {*model.shape(), *_TINY_SHAPE}
    if shape_keys:
        options.setdefault("override_model_config", True)
    if reason is None:
        options = {f"override_model.{key}" if key in shape_keys else key: options[key] for key in options}
    on_gpus = record.platform == "rocm" and options.get("hardware") != "cpu"
    return Recipe("direct" if reason else "primus", reason, model.name, config, options, gpu, arch, on_gpus)


def _argument(key: str, value: object) -> str:
    if isinstance(value, Path):
        value = (
            str(value)
            if re.fullmatch(r"[\w/.+-]+", str(value))
            else json.dumps(str(value), ensure_ascii=False)
        )
    return f"{key}={value if isinstance(value, str) and value else json.dumps(value)}"


def add_variables(
    settings: Settings, generation: Generation, record: Installed, training: Training, recipe: Recipe
) -> None:
    cache, source = training.folder / "cache", "the run's folder"
    if token := training.overrides.get("hf_access_token"):
        settings["HF_TOKEN"] = Setting(str(token), "hf_access_token, kept off the command line")
    if training.xla_flags:
        given = settings.get("XLA_FLAGS", Setting(record.activation.defaults.get("XLA_FLAGS", ""), "")).value
        added = {f"--{name.lstrip('-')}": value for name, value in training.xla_flags.items()}
        kept = [flag for flag in given.split() if flag.partition("=")[0] not in added]
        flags = [*kept, *(f"{name}={value}" for name, value in added.items())]
        settings["XLA_FLAGS"] = Setting(" ".join(flags), "the job's config")
    variables.default(settings, "PYTHONUNBUFFERED", 1, "so that steps show as they come")
    variables.default(settings, "DECOUPLE_GCLOUD", "TRUE", "keeps MaxText from looking for Google Cloud")
    # Both write their settings as soon as they are imported.
    variables.default(settings, "KERAS_HOME", cache / "keras", source)
    variables.default(settings, "MPLCONFIGDIR", cache / "matplotlib", source)
    if "HF_HOME" not in settings:
        variables.default(settings, "HF_HUB_CACHE", cache / "huggingface/hub", source)
        variables.default(settings, "HF_DATASETS_CACHE", cache / "huggingface/datasets", source)
    # Compiled kernels take minutes, so they outlive the run where they can.
    shared = generation.path.parent.parent / f"cache/kernels-{os.getuid()}"
    for name, folder in record.activation.per_user.items():
        place = (shared, "the prefix") if files.can_write(shared) else (cache, source)
        variables.default(settings, name, place[0] / folder, place[1])
    if recipe.route == "primus":
        variables.default(settings, "DATA_PATH", training.folder / "data", source)
        variables.default(settings, "DUMP_HLO_DIR", cache / "xla_dump", source)


def command(recipe: Recipe, generation: Generation, node: Node, settings: Settings) -> list[str]:
    def there(path: Path) -> str:
        ours = path.is_relative_to(generation.path)
        return str(node.generation.path / path.relative_to(generation.path) if ours else path)

    options = dict(recipe.options)
    if settings["NODE_RANK"].value != "0":
        # Every rank would empty this one file, and then append to it.
        options["metrics_file"] = ""
    arguments = [there(recipe.config), *(_argument(key, value) for key, value in options.items())]
    start: Sequence[str] = ["-m", TRAINER]
    if recipe.route == "primus":
        # Primus prints what --env gives it, and overwrites no secret.
        kept = ",".join(name for name in settings if not is_secret_name(name) and "proxy" not in name.lower())
        start = [str(node.scratch / "through_primus.py"), there(generation.path), kept]
    elif recipe.options.get("hardware") == "cpu" and settings["NNODES"].value != "1":
        start = [str(node.scratch / "join_cpus.py"), TRAINER]
    return [there(generation.python), *start, *arguments]


def job(recipe: Recipe, generation: Generation, training: Training, node: Node, settings: Settings) -> Job:
    return Job(
        inside(node.generation.env_script, command(recipe, generation, node, settings)),
        variables.values(settings),
        Path.cwd(),
        folders=[training.folder],
        files={path.name: path.read_bytes() for path in _SCRIPTS.glob("*.py")},
    )
