"""Decides how a training is started: the route, the config and MaxText's options."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster import variables
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.host import gpu_models
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import configs, known_failures, models, options, primus
from rocm_jax_install.training.corpus import Tokenizer
from rocm_jax_install.training.models import Model
from rocm_jax_install.training.options import COMMAND_LINE, Chosen, Options
from rocm_jax_install.training.options import tiny_options as tiny_options

_PRIMUS_GPUS = 8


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
    # Files, folders, globs or the name of a data set on the Hugging Face Hub.
    data: Sequence[str] = ()
    eval_data: Sequence[str] = ()
    # A path, or a name on the Hub.
    tokenizer: str | None = None
    # Whether a `tokenizer_path` must be there already. A bench fetches its own after the checks.
    needs_tokenizer_now: bool = False
    restarts: int = 0
    # A measurement keeps nothing of its own, and may restore checkpoints that were made from another folder.
    benchmark: bool = False
    # Whether to ask MaxText about the options before anything starts.
    validate: bool = True
    # For JAX's compiled programs. None keeps them in `folder`, so that a new run starts cold.
    compilation_cache: Path | None = None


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
    # Where each of `options` comes from.
    sources: Mapping[str, str] = field(default_factory=dict)
    # What the user's config and M_ variables set, and where.
    configured: Mapping[str, tuple[object, str]] = field(default_factory=dict)
    # Every option as MaxText will see it, as far as the files that we read tell.
    effective: Mapping[str, Any] = field(default_factory=dict)

    @property
    def keeps_checkpoints(self) -> bool:
        return self.effective.get("enable_checkpointing") is True

    @property
    def saves_on_sigterm(self) -> bool:
        """MaxText hears of the signal from JAX's distributed runtime, which we start ourselves on a CPU."""
        hears = self.effective.get("hardware") == "cpu" or not self.effective.get(
            "skip_jax_distributed_system"
        )
        return self.keeps_checkpoints and self.effective.get("enable_autocheckpoint") is True and hears

    @property
    def checkpoints(self) -> Path | None:
        """Their folder, unless they are off or in a bucket."""
        output = str(self.effective["base_output_directory"])
        if not self.keeps_checkpoints or "://" in output:
            return None
        return Path(output, str(self.effective["run_name"]), "checkpoints")


def subject(generation: Generation, training: Training) -> tuple[Model | None, Path, str | None]:
    """The model, MaxText's config and the precision. Fails on a wrong name, before any node is reached."""
    shipped = models.maxtext_configs(generation)
    if training.precision not in (None, "bf16", "fp8"):
        raise BadInput(f"The precision must be bf16 or fp8, not `{training.precision}`")
    model, implied, name = None, None, str(training.overrides.get("base_config") or "")
    if training.model and not training.model.endswith((".yml", ".yaml")):
        model, implied = models.find(generation, training.model)
    elif training.model and name:
        raise BadInput(
            f"base_config={name} does not go with the config {training.model}",
            hint=f"Write `base_config: {name}` in that file.",
        )
    name = name if model or not training.model else training.model
    own = [Path(name).expanduser().absolute()] * (name != "base.yml" or name == training.model)
    config = next(filter(Path.is_file, (*own, shipped / (name or "base.yml"))), None)
    if not config:
        raise BadInput(f"There is no MaxText config {name}, here or in {shipped}")
    if config.suffix != ".yml":
        raise BadInput(f"MaxText reads a config only if its name ends in .yml, and {name} does not")
    return model, config, training.precision or implied


def decide(
    generation: Generation,
    record: Installed,
    training: Training,
    node: Node,
    settings: Settings,
    tokenizer: Tokenizer | None = None,
) -> Recipe:
    """`node` and `settings` are the first rank's."""
    named, config, precision = subject(generation, training)
    shipped = models.maxtext_configs(generation)
    chain = configs.lineage(config, shipped)
    chosen = Chosen(options.configured_by_user(chain, shipped, settings))
    configured = {key: value for key, (value, _) in chosen.configured.items()}
    own = {
        key: value
        for key, value in training.overrides.items()
        if key not in ("base_config", "hf_access_token")
    }
    stated = str((configured | own).get("model_name", "default"))
    model = named or models.catalogue(generation).get(stated) or Model(stated)
    gpus = variables.gpus_of(node, settings) if record.platform == "rocm" else []
    gpu, arch = (gpus[0].model, gpus[0].arch) if gpus else (None, next(iter(record.arch), None))
    on_cpu, alone = record.platform == "cpu", settings["NNODES"].value == "1"
    tuned = named.primus_config(gpu, arch, precision) if named else None
    if named and not tuned and node.facts.gpus is None:
        # The nodes are not known yet, so any GPU that the prefix is for may be theirs.
        known_gpus = (each for each in gpu_models.MODELS if each.arch in record.arch)
        found = ((each.arch, named.primus_config(each.name, each.arch, precision)) for each in known_gpus)
        arch, tuned = next((pair for pair in found if pair[1]), (arch, None))
    reasons = {
        "as asked": training.direct,
        "the config is MaxText's own": not named or "base_config" in training.overrides,
        "Primus is not installed": "primus" not in record.stages,
        "Primus has no config for this model and GPU": not tuned,
    }
    reason = next((text for text, applies in reasons.items() if applies), None)
    inherited, dropped = configs.merged(chain), []
    if reason is None:
        assert named and tuned
        config, theirs = tuned, primus.overrides(tuned)
        if on_cpu or devices_per_node(settings) not in (None, _PRIMUS_GPUS):
            mesh = {"ici_fsdp_parallelism": -1, "ici_expert_parallelism": 1, "ici_data_parallelism": 1}
            chosen.default(mesh, f"Primus's config is for {_PRIMUS_GPUS} GPUs a node")
        if on_cpu:
            chosen.default({"hardware": "cpu", "attention": "dot_product"}, "the cpu release")
            dropped = [key for key in theirs if key not in (*inherited, "override_model")]
            chosen.notes += [f"Left out, as only ROCm's MaxText has it: {key}." for key in dropped]
        if named.precision_of(tuned) == (models.quantization(precision, arch) or precision):
            # A config for this precision has its own way to get it, such as Turbo's.
            precision = None
        inherited |= {key: value for key, value in theirs.items() if key not in dropped}
    else:
        if named and not (named.preset and named.preset.stem == named.name):
            raise BadInput(
                f"`{named.name}` runs only through Primus, which is not used here: {reason}",
                hint="Its configs: " + ", ".join(f"{gpu} in {each or 'bf16'}" for gpu, each in named.primus),
            )
        can_run = str(configured.get("hardware")).startswith(("cpu",) if on_cpu else ("cpu", "gpu"))
        chosen.replace(
            {} if can_run else {"hardware": "cpu" if on_cpu else "gpu"}, f"the {record.release} release"
        )
        if named:
            chosen.replace({"model_name": named.name}, "the model's name")
            chosen.default(options.untuned(named, record), "our default, untuned")
    chosen.default({"dataset_type": "synthetic", "run_name": model.name}, "our default")
    places = options.in_folder(training.folder)
    # On CPUs only rank 0 finds its programs there, and it gives up on the others while they compile.
    if training.compilation_cache and (alone or not on_cpu):
        del places["jax_cache_dir"]
        chosen.default({"jax_cache_dir": training.compilation_cache}, "shared by your runs")
    chosen.default(places, "the run's folder")
    chosen.default({"enable_tensorboard": False}, "its files would hold every option, tokens included")
    if not any(key.startswith("dump_hlo") and value for key, value in (configured | own).items()):
        chosen.default(
            {"dump_hlo_local_module_name": "no_module"}, "or MaxText dumps HLO without being asked"
        )
    if training.tiny:
        options.choose_size(chosen, model, tokenizer)
    chosen.replace({"quantization": models.quantization(precision, arch)} if precision else {}, "--precision")
    wishes = {key: value for key, value in configured.items() if key not in chosen.values} | own
    if any(key.startswith("ici_") and str(value) == "-1" for key, value in wishes.items()):
        rest = [key for key, value in chosen.values.items() if key.startswith("ici_") and value == -1]
        chosen.set(dict.fromkeys(rest, 1), "only one axis may take the remaining devices")
    chosen.set(own, COMMAND_LINE)
    options.choose_data(chosen, training, tokenizer)

    def so_far() -> dict[str, Any]:
        return (
            inherited
            | configured
            | (configs.read(model.preset) if model.preset else {})
            | options.parsed(chosen.values)
        )

    options.choose_for_long_run(chosen, training, so_far(), on_cpu)
    if alone and (on_cpu or (reason and not so_far().get("enable_autocheckpoint"))):
        chosen.default(
            {} if "skip_jax_distributed_system" in own else {"skip_jax_distributed_system": True}, "one node"
        )
    output = str(so_far()["base_output_directory"])
    if "://" not in output and not os.path.isabs(output):
        chosen.set(
            {"base_output_directory": Path(output).expanduser().absolute()}, "yours, made absolute for Orbax"
        )
    shape_keys = chosen.values.keys() & {*model.shape(), *options.TINY_SHAPE}
    if shape_keys and "override_model_config" not in own:
        chosen.replace({"override_model_config": True}, "options that change the model's shape")
    effective = so_far()
    on_gpus = not on_cpu and effective.get("hardware") != "cpu"
    known_failures.refuse_bad_turbo(model.name, effective, record)
    autotune = on_gpus and known_failures.needs_autotuning(
        model.preset.stem if model.preset else "", effective
    )
    if autotune:
        own_flags = settings["XLA_FLAGS"].value if "XLA_FLAGS" in settings else ""
        known_failures.refuse_autotuning_off(
            model.name, " ".join([own_flags, *xla_flags(training, settings)])
        )
        chosen.notes.append("XLA's autotuning is kept on: without it, this model's loss is NaN in fp8.")
    names = {
        key: f"override_model.{key}" if key in shape_keys and not reason else key for key in chosen.values
    }
    return Recipe(
        route="direct" if reason else "primus",
        reason=reason,
        name=model.name,
        config=config,
        options={names[key]: value for key, value in chosen.values.items()},
        gpu=gpu,
        arch=arch,
        on_gpus=on_gpus,
        dropped=dropped,
        needs_autotuning=autotune,
        notes=chosen.notes,
        sources={names[key]: source for key, source in chosen.sources.items()},
        configured={key: each for key, each in chosen.configured.items() if key not in chosen.values},
        effective=effective,
    )


def devices_per_node(settings: Settings) -> int | None:
    """None where only the node can tell."""
    count = settings["GPUS_PER_NODE"].value if "GPUS_PER_NODE" in settings else ""
    return int(count) if count.isdecimal() else None


def xla_flags(training: Training, settings: Settings) -> list[str]:
    """The user's single flags, which beat XLA_FLAGS. Primus's two variables serve in every release."""
    given = variables.values(settings)
    flags = [f"--{name.lstrip('-')}={value}" for name, value in training.xla_flags.items()]
    if level := given.get("XLA_GPU_AUTOTUNE_LEVEL"):
        flags.append(f"--xla_gpu_autotune_level={level}")
    return [*flags, *given.get("XLA_FLAGS_APPEND", "").split()]
