"""Decides what a bench will run. Nothing here reaches a node or writes a file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import read_text
from rocm_jax_install.bench import cvs_config
from rocm_jax_install.bench.cvs_config import Suite, Sweep
from rocm_jax_install.bench.cvs_schema import DEFAULT_STEPS, Options
from rocm_jax_install.bench.folder import RUNS
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.report import sweeps
from rocm_jax_install.report.rules import CheckpointResume, Rules
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import models, recipe
from rocm_jax_install.training.recipe import Training

RDMA_CHECK, TOKENIZER = "RDMA check", "tokenizer"
# CVS sets these itself, whatever the config says.
_OURS = ("run_name", "base_output_directory")
_SMOKE_PRECISION = {"dtype": "bfloat16", "weight_dtype": "bfloat16", "quantization": ""}
# The resumed run repeats steps 6 and 7, so the two runs' losses can be compared at the same step.
_OVERLAPPING = CheckpointResume(
    enabled=True, steps_before_ckpt=8, smoke_model_overrides={"save_checkpoint_on_completion": False}
)


@dataclass(frozen=True)
class Request:
    """The command line."""

    config: Path | None
    model: str | None
    sweeps: Sequence[str]
    overrides: Mapping[str, str]
    nodes: Nodes
    tiny: bool
    direct: bool
    smoke: bool | None
    checkpoint: bool | None
    hang_timeout: float | None


@dataclass(frozen=True)
class Launch:
    """One training. Its folder is relative to the bench's."""

    name: str
    training: Training

    def within(self, folder: Path) -> Training:
        return replace(self.training, folder=folder / self.training.folder)


@dataclass(frozen=True)
class Plan:
    suite: Suite
    nodes: Nodes
    variables: Mapping[str, str]
    # Each folder that needs the config's tokenizer.
    tokenizer_folders: list[str]
    smoke: Launch | None
    sweeps: list[Launch]
    checkpoint: tuple[Launch, Launch] | None
    notes: list[str]

    @property
    def launches(self) -> list[Launch]:
        return [*filter(None, [self.smoke]), *self.sweeps, *(self.checkpoint or ())]

    @property
    def stages(self) -> list[str]:
        gates = [RDMA_CHECK] if self.nodes.count > 1 else []
        if self.tokenizer_folders:
            gates.append(TOKENIZER)
        return gates + [launch.name for launch in self.launches]

    @property
    def log_dir(self) -> Path:
        """Where its folder goes by default."""
        return Path(self.suite.root.paths.get("log_dir", "")).expanduser().absolute()


def make(request: Request, generation: Generation, environ: Mapping[str, str]) -> Plan:
    suite = _from_config(request) if request.config else _from_model(request, generation)
    rules, notes = suite.rules, []
    if suite.ignored:
        notes.append(f"Ignored, as they concern only the container: {', '.join(suite.ignored)}.")
    if request.tiny:
        notes.append("The model is shrunk by --tiny: these figures say nothing about the real one.")
    nodes = _nodes(suite, request, notes)
    on_cpu = generation.record().platform == "cpu"

    def options_of(sweep: Sweep, extra: Options) -> Options:
        # A sweep's precision beats the quantization that a config gives all its sweeps.
        shared = {
            key: value for key, value in suite.options.items() if key != "quantization" or not sweep.precision
        }
        options = {**shared, **sweep.options, **extra}
        if suite.config:
            options = {key: value for key, value in options.items() if key not in _OURS}
            options = _without_size(options, on_cpu) if request.tiny else options
        return options

    def launch(name: str, folder: str, sweep: Sweep, first: Options, last: Options) -> Launch:
        """The command line's options beat `first`, and give way to `last`."""
        training = Training(
            folder=Path(RUNS, folder),
            model=request.model,
            overrides={**options_of(sweep, first), **request.overrides, **last},
            precision=None if "quantization" in sweep.options else sweep.precision,
            tiny=request.tiny,
            direct=request.direct,
            variables=variables,
            hang_timeout=request.hang_timeout,
            benchmark=True,
        )
        recipe.subject(generation, training)
        return Launch(name, training)

    every = [{**options_of(sweep, {}), **request.overrides} for sweep in suite.selected]
    real_data = [each for each in every if str(each.get("dataset_type", "synthetic")).lower() != "synthetic"]
    variables = {**(_hugging_face(suite, environ) if real_data else {}), **suite.variables}
    tokenizer_folders = sorted(
        {str(each["tokenizer_path"]) for each in real_data if each.get("tokenizer_path")}
    )

    smoke = None
    if rules.smoke.enabled if request.smoke is None else request.smoke:
        small: Options = rules.smoke.model_dump(exclude={"enabled"})
        small = _without_size(small, on_cpu) if request.tiny else small
        smoke = launch("smoke run", "smoke", Sweep("", {}, "bf16"), {}, small | _SMOKE_PRECISION)
    checkpoint = None
    if rules.checkpoint_resume.enabled if request.checkpoint is None else request.checkpoint:
        rule = rules.checkpoint_resume
        named = rule.sweep and cvs_config.select(suite.sweeps, [rule.sweep], "checkpoint_resume.sweep")
        sweep, total = (named or suite.selected)[0], rule.steps_before_ckpt + rule.steps_after_resume
        shared = {"enable_checkpointing": True, "async_checkpointing": False}
        saving = {**shared, "steps": rule.steps_before_ckpt, "checkpoint_period": rule.checkpoint_period}
        resuming = {**shared, "steps": total, "checkpoint_period": total + 1000}
        checkpoint = (
            launch("checkpoint save", "checkpoint-save", sweep, rule.smoke_model_overrides, saving),
            launch("checkpoint resume", "checkpoint-resume", sweep, rule.smoke_model_overrides, resuming),
        )
    selected = [launch(each.name, _folder_name(each, suite), each, {}, {}) for each in suite.selected]
    return Plan(
        suite,
        nodes,
        variables,
        tokenizer_folders if suite.tokenizer else [],
        smoke,
        selected,
        checkpoint,
        notes,
    )


def _from_config(request: Request) -> Suite:
    assert request.config
    suite = cvs_config.load(request.config)
    if request.sweeps:
        return replace(suite, selected=cvs_config.select(suite.sweeps, list(request.sweeps), "--sweep"))
    return suite


def _from_model(request: Request, generation: Generation) -> Suite:
    model, config, implied = recipe.subject(generation, Training(Path(), request.model))
    chosen: dict[str, Sweep] = {}
    for text in request.sweeps or [sweeps.DEFAULT]:
        shape = sweeps.parse(text, "--sweep", strict=True)
        shape = replace(shape, precision=shape.precision or implied)
        chosen[shape.name] = cvs_config.sweep_of(shape.name, shape, {})
    return Suite(
        model=model.name if model else config.stem,
        sweeps=list(chosen.values()),
        selected=list(chosen.values()),
        options={"steps": DEFAULT_STEPS},
        rules=Rules(checkpoint_resume=_OVERLAPPING) if request.checkpoint else Rules(),
    )


def _folder_name(sweep: Sweep, suite: Suite) -> str:
    name = f"sweep-{sweeps.slug(sweep.name)}"
    alike = [each for each in suite.sweeps if sweeps.slug(each.name) == sweeps.slug(sweep.name)]
    return name if len(alike) == 1 else f"{name}-{alike.index(sweep) + 1}"


def _without_size(options: Options, on_cpu: bool) -> Options:
    """Leaves room for --tiny's own settings, which a config's would beat."""
    shrunk = recipe.tiny_options(models.Model("")).keys() - {"steps"}
    if on_cpu:
        shrunk.add("hardware")
    return {
        key: value
        for key, value in options.items()
        if key not in shrunk and not re.fullmatch(r"ici_\w+_parallelism", key)
    }


def _nodes(suite: Suite, request: Request, notes: list[str]) -> Nodes:
    nodes = request.nodes
    if suite.distributed and nodes.is_local and not request.tiny:
        raise BadInput(
            f"{suite.config} is a distributed config, and no nodes were named",
            hint="Add --hosts CLUSTER_FILE, or --nodes N under Slurm.",
        )
    if suite.distributed is False and nodes.count > 1:
        nodes = nodes.first(1)
        notes.append(f"{suite.config} is a single-node config, so only the first node is used.")
    if suite.gpus_per_node and not nodes.gpus_per_node and not request.tiny:
        nodes = replace(nodes, gpus_per_node=suite.gpus_per_node)
    return nodes


def _hugging_face(suite: Suite, environ: Mapping[str, str]) -> dict[str, str]:
    variables = {"HF_HOME": suite.root.paths["models_dir"]} if suite.root.paths.get("models_dir") else {}
    token_file = Path(os.path.expanduser(suite.root.paths.get("hf_token_file", "")))
    if token_file.is_file():
        variables["HF_TOKEN"] = read_text(token_file).strip()
    elif not environ.get("HF_TOKEN") and environ.get("MAD_SECRETS_HFTOKEN"):
        variables["HF_TOKEN"] = environ["MAD_SECRETS_HFTOKEN"]
    return variables


def refuse_gpu_job_on_cpu(plan: Plan, generation: Generation) -> None:
    wanted = {str(launch.training.overrides.get("hardware")) for launch in plan.launches}
    if generation.record().platform == "cpu" and any(each.startswith("gpu") for each in wanted):
        raise BadInput(
            f"{plan.suite.config or 'This bench'} asks for GPUs, and the prefix holds the cpu release",
            hint="--tiny rehearses it here with a shrunk model.",
        )
