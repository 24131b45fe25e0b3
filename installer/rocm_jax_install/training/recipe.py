"""Decides how a training is started: the route, the config, MaxText's options and the variables."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import is_secret_name
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.session import Job, Node
from rocm_jax_install.cluster.variables import Setting, Settings
from rocm_jax_install.env.activation import inside
from rocm_jax_install.host import gpu_models
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import configs, known_failures, models, primus
from rocm_jax_install.training.models import Model

Options = dict[str, object]

TRAINER = "maxtext.trainers.pre_train.train"
# Starts each line in which the training process gives one of its variables.
VARIABLE_MARK = "@rocm-jax-variable "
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
    # Keys of Primus's config that are left out.
    dropped: Sequence[str] = ()
    needs_autotuning: bool = False
    # What differs from what the user may expect, in sentences.
    notes: Sequence[str] = ()


def subject(generation: Generation, training: Training) -> tuple[Model | None, Path, str | None]:
    """The model, MaxText's config and the precision. Fails on a wrong name, before any node is reached."""
    shipped = models.maxtext_configs(generation)
    if training.precision not in (None, "bf16", "fp8"):
        raise BadInput(f"The precision must be bf16 or fp8, not `{training.precision}`")
    if training.model and not training.model.endswith((".yml", ".yaml")):
        model, implied = models.find(generation, training.model)
        return model, shipped / "base.yml", training.precision or implied
    name = training.model or str(training.overrides.get("base_config") or "base.yml")
    own = Path(training.model).expanduser().absolute() if training.model else shipped / name
    config = next(filter(Path.is_file, (own, shipped / name)), None)
    if not config:
        raise BadInput(f"There is no MaxText config {name}, here or in {shipped}")
    return None, config, training.precision


def _named_in(generation: Generation, config: Path, overrides: Mapping[str, object]) -> Model:
    """The model that a bare config trains, as far as it says."""
    stated = configs.merged(configs.lineage(config, models.maxtext_configs(generation))).get(
        "model_name", "default"
    )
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
    on_cpu = record.platform == "cpu"
    tuned = named.primus_config(gpu, arch, precision) if named else None
    if named and not tuned and node.facts.gpus is None:
        # The nodes are not known yet, so any GPU that the prefix is for may be theirs.
        known_gpus = (each for each in gpu_models.MODELS if each.arch in record.arch)
        found = ((each.arch, named.primus_config(each.name, each.arch, precision)) for each in known_gpus)
        arch, tuned = next((pair for pair in found if pair[1]), (arch, None))
    reasons = {
        "as asked": training.direct,
        "the config is MaxText's own": not named,
        "Primus is not installed": "primus" not in record.stages,
        "Primus has no config for this model and GPU": not tuned,
    }
    reason = next((text for text, applies in reasons.items() if applies), None)
    options: Options = {}
    theirs, dropped, notes = primus.overrides(tuned) if tuned and not reason else {}, [], []
    if reason is None:
        assert named and tuned
        config = tuned
        options["dataset_type"] = "synthetic"
        if on_cpu or (gpus and len(gpus) != _PRIMUS_GPUS):
            options |= {"ici_fsdp_parallelism": -1, "ici_expert_parallelism": 1, "ici_data_parallelism": 1}
        if on_cpu:
            options |= {"hardware": "cpu", "attention": "dot_product"}
            options |= {"skip_jax_distributed_system": True} if settings["NNODES"].value == "1" else {}
            known = {*configs.read(models.maxtext_configs(generation) / "base.yml"), "override_model"}
            dropped = [key for key in theirs if key not in known]
            notes += [f"Left out, as only ROCm's MaxText has it: {key}." for key in dropped]
        if named.precision_of(tuned) == (models.quantization(precision, arch) or precision):
            # A config for this precision has its own way to get it, such as Turbo's.
            precision = None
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
    on_gpus = not on_cpu and options.get("hardware") != "cpu"
    effective = {key: value for key, value in theirs.items() if key not in dropped} | options
    known_failures.refuse_bad_turbo(model.name, effective, record)
    autotune = on_gpus and known_failures.needs_autotuning(
        model.preset.stem if model.preset else "", effective
    )
    if autotune:
        own_flags = settings["XLA_FLAGS"].value if "XLA_FLAGS" in settings else ""
        known_failures.refuse_autotuning_off(
            model.name, " ".join([own_flags, *_xla_flags(training, settings)])
        )
        notes.append("XLA's autotuning is kept on: without it, this model's loss is NaN in fp8.")
    if reason is None:
        options = {f"override_model.{key}" if key in shape_keys else key: options[key] for key in options}
    route: Literal["primus", "direct"] = "direct" if reason else "primus"
    return Recipe(route, reason, model.name, config, options, gpu, arch, on_gpus, dropped, autotune, notes)


def _xla_flags(training: Training, settings: Settings) -> list[str]:
    """The user's single flags, which beat XLA_FLAGS. Primus's two variables serve in every release."""
    given = variables.values(settings)
    flags = [f"--{name.lstrip('-')}={value}" for name, value in training.xla_flags.items()]
    if level := given.get("XLA_GPU_AUTOTUNE_LEVEL"):
        flags.append(f"--xla_gpu_autotune_level={level}")
    return [*flags, *given.get("XLA_FLAGS_APPEND", "").split()]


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


def _there(path: Path, generation: Generation, node: Node) -> Path:
    """The node may hold this generation under another number."""
    ours = path.is_relative_to(generation.path)
    return node.generation.path / path.relative_to(generation.path) if ours else path


def _options_of_rank(recipe: Recipe, settings: Settings) -> Options:
    # Every rank would empty the one metrics file, and then append to it.
    return recipe.options | ({} if settings["NODE_RANK"].value == "0" else {"metrics_file": ""})


def command(recipe: Recipe, generation: Generation, node: Node, settings: Settings) -> list[str]:
    words: list[Path | str] = [node.generation.python]
    if recipe.route == "primus":
        words += [node.scratch / "through_primus.py", node.generation.path / "Primus"]
        words.append(node.scratch / recipe.config.name)
    else:
        words += [node.scratch / "start.py", _there(recipe.config, generation, node)]
        words += [_argument(key, value) for key, value in _options_of_rank(recipe, settings).items()]
    return list(map(str, words))


def job(recipe: Recipe, generation: Generation, training: Training, node: Node, settings: Settings) -> Job:
    # Primus prints what --env gives it, and overwrites no secret.
    kept = [name for name in settings if not is_secret_name(name) and "proxy" not in name.lower()]
    instructions = {
        "primus": recipe.route == "primus",
        "trainer": TRAINER,
        "joins_cpus": recipe.options.get("hardware") == "cpu" and settings["NNODES"].value != "1",
        "kept": kept,
        "xla_flags": {flag.partition("=")[0]: flag for flag in _xla_flags(training, settings)},
        "needs_autotuning": recipe.needs_autotuning,
        "reported": [*variables.OF_THE_STACK, *settings, *generation.record().variables],
        "mark": VARIABLE_MARK,
    }
    texts = {path.name: path.read_text() for path in _SCRIPTS.glob("*.py")}
    texts["job.json"] = json.dumps(instructions)
    if recipe.route == "primus":
        folder, options = _there(recipe.config.parent, generation, node), _options_of_rank(recipe, settings)
        texts[recipe.config.name] = primus.experiment(recipe.config, folder, options, recipe.dropped, kept)
    return Job(
        inside(node.generation.env_script, command(recipe, generation, node, settings)),
        variables.values(settings),
        Path.cwd(),
        folders=[training.folder],
        files={name: text.encode() for name, text in texts.items()},
    )
