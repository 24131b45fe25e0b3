"""Decides how a training is started: the route, the config, and what each layer of options holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import secret_values
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.runs.folder import EVALUATION_DATA, TRAINING_DATA, RunFolder
from rocm_jax_install.runs.records import RunRecord
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import (
    choices,
    defaults,
    epochs,
    known_failures,
    learning,
    models,
    paths,
    routes,
    tuning,
    unread,
)
from rocm_jax_install.training.copies import Tokenizer
from rocm_jax_install.training.corpus import Corpus
from rocm_jax_install.training.defaults import tiny_options as tiny_options
from rocm_jax_install.training.layers import INHERITED, USERS, Layer, Options
from rocm_jax_install.training.models import Model
from rocm_jax_install.training.target import Target, find_target

BATCH = "per_device_batch_size"
FITTED = "the largest that fits the GPUs"


@dataclass(frozen=True)
class Training:
    """What to train. Text in `overrides` is as on MaxText's command line; other values are as in JSON."""

    folder: Path
    # A name or a MAD tag, or the path of a MaxText config. None: MaxText's base.yml and the overrides alone.
    model: str | None = None
    # What --from names, and that model once it has been looked at.
    source: str | None = None
    base: tuning.Base | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    # "bf16" or "fp8".
    precision: str | None = None
    tiny: bool = False
    direct: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    # None follows the run's rhythm, and 0 waits for ever.
    hang_timeout: float | None = None
    screens: bool = True
    # Files, folders, globs or the name of a data set on the Hugging Face Hub.
    data: Sequence[str] = ()
    eval_data: Sequence[str] = ()
    epochs: float | None = None
    # What their copies hold, once that has been counted.
    corpus: Corpus | None = None
    eval_corpus: Corpus | None = None
    # A path, or a name on the Hub.
    tokenizer: str | None = None
    restarts: int = 0
    mllog: Path | None = None
    # A measurement keeps nothing of its own, may restore checkpoints that were made from another folder,
    # and fetches its tokenizer after the checks.
    benchmark: bool = False
    # Whether to ask MaxText about the options before anything starts.
    validate: bool = True
    # For JAX's compiled programs. None keeps them in `folder`, so that a new run starts cold.
    compilation_cache: Path | None = None
    # The command's flags, for the run to remember.
    flags: Mapping[str, Any] = field(default_factory=dict)
    # The launch whose options this one takes up, and whether it left checkpoints to go on from.
    earlier: RunRecord | None = None
    resumes: bool = False
    # The model of GPU that the nodes are said to have, and the batch that the checks have chosen for it.
    expected_gpu: str | None = None
    fitted_batch: float | None = None


@dataclass(frozen=True)
class Recipe:
    name: str
    # MaxText's config, or Primus's experiment.
    config: Path
    # None if it goes through Primus.
    why_direct: str | None
    options: Options
    target: Target
    # Keys of Primus's experiment that are left out.
    dropped: Sequence[str] = ()
    # The options that must beat MaxText's preset for the model.
    shape_keys: Sequence[str] = ()
    needs_autotuning: bool = False
    # What differs from what the user may expect, in sentences.
    notes: Sequence[str] = ()
    lora: tuning.Lora | None = None
    # What --from changes in the training step.
    base: Mapping[str, Any] | None = None

    @property
    def route(self) -> str:
        return "direct" if self.why_direct else "primus"

    @property
    def on_gpus(self) -> bool:
        return not self.target.on_cpu and self.options.get("hardware") != "cpu"

    @property
    def arguments(self) -> dict[str, object]:
        """The options that we pass, by the names that this route knows them by."""
        renamed = self.shape_keys if self.route == "primus" else ()
        passed = self.options.passed().items()
        return {f"override_model.{key}" if key in renamed else key: value for key, value in passed}

    @property
    def secrets(self) -> list[str]:
        return secret_values({key: str(value) for key, value in self.options.items()})

    @property
    def planned_steps(self) -> int | None:
        return defaults.planned_steps(self.options)

    @property
    def evaluates(self) -> bool:
        return self.options.get("eval_interval") not in (None, -1, 0)

    @property
    def target_loss(self) -> float | None:
        loss = self.options.get("target_eval_loss")
        return loss if isinstance(loss, int | float) and loss > 0 else None

    @property
    def keeps_checkpoints(self) -> bool:
        return self.options.get("enable_checkpointing") is True

    @property
    def saves_on_sigterm(self) -> bool:
        """MaxText hears of the signal from JAX's distributed runtime, which we start ourselves on a CPU."""
        hears = self.options.get("hardware") == "cpu" or not self.options.get("skip_jax_distributed_system")
        return self.keeps_checkpoints and self.options.get("enable_autocheckpoint") is True and hears

    @property
    def checkpoints_place(self) -> str | None:
        """A path or a URL, unless they are off."""
        output = str(self.options["base_output_directory"]).rstrip("/")
        return f"{output}/{self.options['run_name']}/checkpoints" if self.keeps_checkpoints else None

    @property
    def checkpoints(self) -> Path | None:
        """Their folder, unless they are off or in a bucket."""
        place = self.checkpoints_place
        return Path(place).absolute() if place and "://" not in place else None


def subject(generation: Generation, training: Training) -> tuple[Model | None, Path, str | None]:
    """The model, MaxText's config and the precision. Fails on a wrong name, before any node is reached."""
    shipped = models.maxtext_configs(generation)
    if training.precision not in (None, "bf16", "fp8"):
        raise BadInput(f"The precision must be bf16 or fp8, not `{training.precision}`")
    model, implied, name = None, None, str(training.overrides.get("base_config") or "")
    if training.model and not is_config(training.model):
        model, implied = models.find(generation, training.model)
    elif training.model and name:
        raise BadInput(
            f"base_config={name} does not go with the config {training.model}",
            hint=f"Write `base_config: {name}` in that file.",
        )
    else:
        name = training.model or name
    config = Path(name).expanduser().absolute()
    if not config.is_file() or training.overrides.get("base_config") == "base.yml":
        config = shipped / (name or "base.yml")
    if not config.is_file():
        raise BadInput(f"There is no MaxText config {name}, here or in {shipped}")
    if config.suffix != ".yml":
        raise BadInput(f"MaxText reads a config only if its name ends in .yml, and {name} does not")
    return model, config, training.precision or implied


def is_config(model: str) -> bool:
    return model.endswith((".yml", ".yaml"))


def build(
    generation: Generation,
    record: Installed,
    training: Training,
    node: Node,
    settings: Settings,
    tokenizer: Tokenizer | None = None,
) -> Recipe:
    """`node` and `settings` are the first rank's."""
    named, config, precision = subject(generation, training)
    tuning.refuse_mixed_flags(training)
    if base := training.base:
        named = None if training.model else tuning.tuned_like(generation, base)
    options, notes = Options(), list[str]()
    choices.add(options, config, models.maxtext_configs(generation), training, settings)
    stated = str(options.get("model_name", "default"))
    model = named or models.catalogue(generation).get(stated) or Model(stated)
    choices.add_preset(options, model, models.maxtext_configs(generation))

    target = find_target(record, node, settings, named, precision, training.expected_gpu)
    experiment = named.primus_config(target.gpu, target.arch, precision) if named else None
    why_direct, dropped = routes.why_direct(record, training, named, experiment), list[str]()
    if why_direct:
        routes.add_direct(options, named, target, record, why_direct)
    else:
        assert experiment
        config, dropped = experiment, routes.add_primus(options, experiment, generation, target)
        notes += [f"Left out, as only ROCm's MaxText has it: {key}." for key in dropped]
        if model.precision_of(experiment) == (models.quantization(precision, target.arch) or precision):
            # A config for this precision has its own way to get it, such as Turbo's.
            precision = None

    if precision:
        options.add(Layer.FLAG, "--precision", {"quantization": models.quantization(precision, target.arch)})
    nodes = int(settings["NNODES"].value)
    if base:
        notes += tuning.add_shape(options, base, target, named, bool(why_direct))
        model = replace(model, name=base.name)
    _add_size(options, training, model, tokenizer)
    _add_fitted_batch(options, training)
    if base:
        tuning.limit_batch(options, training, nodes * (target.devices_per_node or epochs.USUAL_GPUS))
    _add_data(options, training, tokenizer)
    _add_defaults(options, training, model, target)
    paths.make_absolute(options, training.earlier.directory if training.earlier else None)
    if tokenizer and tokenizer.copy:
        options.add(Layer.COPY, f"the tokenizer {tokenizer.name}", {"tokenizer_path": tokenizer.copy})
    notes += epochs.add(options, training, nodes, target.devices_per_node, target.on_cpu)
    _add_long_run(options, training, target, is_direct=bool(why_direct))
    if not training.benchmark:
        notes += _add_learning(options, training, models.maxtext_configs(generation).parent, settings)
    if base:
        notes += tuning.add_learning(options, training)
    on_gpus = not target.on_cpu and options.get("hardware") != "cpu"
    if on_gpus:
        notes += known_failures.avoid_missing_kernels(options, target.has_te)
        known_failures.refuse_missing_kernels(options, target, record)
    shape_keys = sorted(options.passed().keys() & {*model.shape(), *defaults.TINY_SHAPE})
    if shape_keys:
        options.add(Layer.FLAG, "options that change the model's shape", {"override_model_config": True})

    needs_autotuning = on_gpus and known_failures.needs_autotuning(model, options, settings)
    if needs_autotuning:
        notes.append("XLA's autotuning is kept on: without it, this model's loss is NaN in fp8.")
    known_failures.refuse_bad_turbo(model.name, options, record)
    notes += options.replaced_by_flags()
    return Recipe(
        model.name,
        config,
        why_direct,
        options,
        target,
        dropped,
        shape_keys,
        needs_autotuning,
        notes,
        tuning.lora_of(training),
        tuning.for_the_step(training),
    )


def _add_size(options: Options, training: Training, model: Model, tokenizer: Tokenizer | None) -> None:
    if training.tiny:
        tiny = tiny_options(model, tokenizer.size if tokenizer else None)
        options.add(Layer.DEFAULT, "--tiny", {key: tiny.pop(key) for key in defaults.TINY_DEFAULTS})
        options.add(Layer.FLAG, "--tiny", tiny)
    # Only one axis of the mesh may take the remaining devices, and the user's comes first.
    open_axes = [key for key in options.shown() if key.startswith("ici_") and options[key] == -1]
    ours = [key for key in open_axes if not options.is_from(key, *USERS)]
    if ours != open_axes:
        for key in ours:
            options.restate(key, 1)


def _add_fitted_batch(options: Options, training: Training) -> None:
    if not options.is_from(BATCH, *INHERITED):
        return
    began_with = training.earlier.options.get(BATCH) if training.earlier and training.resumes else None
    if training.fitted_batch:
        options.add(Layer.DEFAULT, FITTED, {BATCH: training.fitted_batch})
    elif began_with not in (None, options[BATCH]):
        options.add(Layer.DEFAULT, "as the run began", {BATCH: began_with})


def _add_data(options: Options, training: Training, tokenizer: Tokenizer | None) -> None:
    if training.eval_data and not training.data:
        raise BadInput("--eval-data needs --data")
    flags: dict[str, Mapping[str, object]] = {}
    if training.data:
        flags["--data"] = epochs.reading(training, TRAINING_DATA)
    if training.eval_data:
        flags["--eval-data"] = epochs.reading(training, EVALUATION_DATA)
    if training.tokenizer and tokenizer:
        flags["--tokenizer"] = {"tokenizer_path": tokenizer.copy, "tokenizer_type": tokenizer.type}
    for flag, values in flags.items():
        if both := sorted(values.keys() & training.overrides.keys()):
            raise BadInput(f"{flag} sets {both[0]} itself", hint=f"Leave out {flag}, or {both[0]}=.")
        options.add(Layer.FLAG, flag, values)
    if tokenizer:
        options.add(Layer.DEFAULT, f"the tokenizer {tokenizer.name}", {"tokenizer_type": tokenizer.type})


def _add_defaults(options: Options, training: Training, model: Model, target: Target) -> None:
    options.add(Layer.DEFAULT, "our default", {"dataset_type": "synthetic", "run_name": model.name})
    options.add(Layer.DEFAULT, "the run's folder", defaults.in_folder(RunFolder(training.folder)))
    # On CPUs only rank 0 finds its programs there, and it gives up on the others while they compile.
    if training.compilation_cache and (target.is_one_node or not target.on_cpu):
        options.add(Layer.DEFAULT, "shared by your runs", {"jax_cache_dir": training.compilation_cache})
    options.add(Layer.DEFAULT, "our default", {"enable_tensorboard": False})
    if not any(key.startswith("dump_hlo") and options[key] for key in options.within(*USERS)):
        options.add(
            Layer.DEFAULT,
            "or MaxText dumps HLO without being asked",
            {"dump_hlo_local_module_name": "no_module"},
        )


def _add_learning(options: Options, training: Training, maxtext: Path, settings: Settings) -> list[str]:
    """Sees to it that every step learns, and that every option has its effect. Returns notes."""
    earlier = training.earlier.options if training.earlier and training.resumes else None
    if options["dataset_type"] != "synthetic":
        learning.add_defaults(options, earlier)
    # With --data, the steps follow from the copy.
    if not training.data or training.corpus or options.is_from("steps", *USERS):
        learning.refuse_steps_past_the_schedule(options)
    decoupled = settings.get("DECOUPLE_GCLOUD")
    return unread.check(options, maxtext, not decoupled or decoupled.value.upper() == "TRUE", earlier)


def _add_long_run(options: Options, training: Training, target: Target, is_direct: bool) -> None:
    """The defaults that depend on other options. Those that this MaxText lacks are left out."""

    def default(source: str, values: Mapping[str, object]) -> None:
        known = options.within(*INHERITED, Layer.DEFAULT)
        options.add(Layer.DEFAULT, source, {key: value for key, value in values.items() if key in known})

    has_work_to_keep = training.resumes or (options["dataset_type"] != "synthetic" and not training.benchmark)
    if training.data or training.restarts or (has_work_to_keep and not options.get("enable_checkpointing")):
        earlier = training.earlier.options if training.earlier and training.resumes else None
        default("so that the run can resume", defaults.checkpoints(options, earlier))
    if training.eval_data:
        default("--eval-data", defaults.evaluation(options))
    if isinstance(interval := options.get("eval_interval"), int) and interval > 0 and not training.benchmark:
        default("as before MaxText 0.2.4: after each whole interval", {"eval_start_step": interval - 1})
    if options.get("enable_checkpointing") is True:
        default("so that a run saves when it is told to stop", {"enable_autocheckpoint": True})
    elif training.restarts:
        raise BadInput("--restarts needs checkpoints, and enable_checkpointing is off")
    if target.is_one_node and (target.on_cpu or (is_direct and not options.get("enable_autocheckpoint"))):
        options.add(Layer.DEFAULT, "one node", {"skip_jax_distributed_system": True})
