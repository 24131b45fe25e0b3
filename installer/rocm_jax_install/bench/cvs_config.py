"""Reads a CVS `jaxmaxtext` config, in either layout, into a suite."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import read_object
from rocm_jax_install.bench.cvs_schema import (
    CONTAINER_ONLY,
    DEFAULT_STEPS,
    JAX_VARIABLES,
    NCCL_VARIABLES,
    UNSET,
    Newer,
    Older,
    Options,
    Root,
    XlaFlags,
    refuse_unset,
    resolve_placeholders,
    validated,
)
from rocm_jax_install.report import sweeps, thresholds
from rocm_jax_install.report.rules import Rules
from rocm_jax_install.report.thresholds import Thresholds

# The launcher works these out for each node. CVS overrides them as well.
_LAUNCHER_VARIABLES = ("NNODES", "NODE_RANK", "JAX_COORDINATOR_IP", "JAX_PROCESS_INDEX")


@dataclass(frozen=True)
class Sweep:
    name: str
    options: Options
    # "fp8" asks for the eight-bit format of the nodes' own GPUs, unless this sweep's options name one.
    precision: str | None = None


@dataclass(frozen=True)
class Suite:
    """What to run and how to judge it, whether it came from a config or from the command line."""

    model: str
    sweeps: list[Sweep]
    selected: list[Sweep]
    options: Options = field(default_factory=dict)
    rules: Rules = field(default_factory=Rules)
    variables: dict[str, str] = field(default_factory=dict)
    config: Path | None = None
    gpu: str | None = None
    gpus_per_node: int | None = None
    distributed: bool | None = None
    tokenizer: str = ""
    root: Root = field(default_factory=Root)
    ignored: list[str] = field(default_factory=list)


def load(path: Path, *, to_run: bool = True) -> Suite:
    """The suite of a config. Only one that is `to_run` needs its cluster's details filled in."""
    data = resolve_placeholders(read_object(path))
    if "train_params" not in data and "training" not in data:
        raise BadInput(
            f"{path} is not a CVS jaxmaxtext config: it has neither `train_params` nor `training`",
            hint="A thresholds file goes after --thresholds, and a cluster file after --hosts.",
        )
    if to_run:
        refuse_unset(path, data)
    return _newer(path, data) if "train_params" in data else _older(path, data)


def choose_thresholds(given: Path | None, suite: Suite | None, *, recording: bool) -> Thresholds | None:
    """The given file, which is always enforced; else the config's, unless a new one is being recorded."""
    if not (suite and suite.config):
        return thresholds.load(given) if given else None
    if recording and not given:
        console.say(f"The thresholds of {suite.config} are not applied, as --record makes new ones.")
        return None
    limits = thresholds.load(given or _thresholds_path(suite))
    return replace(
        limits,
        enforce=bool(given) or suite.root.enforce_thresholds,
        declared=[each.name for each in suite.sweeps],
    )


def _thresholds_path(suite: Suite) -> Path:
    """The file that the config names, or else its one neighbour that is called *threshold.json."""
    assert suite.config
    hint = "Set threshold_json, or pass --thresholds FILE. --record FILE makes one from a good run."
    if UNSET.search(suite.root.threshold_json):
        raise BadInput(f"{suite.config}: threshold_json still holds <changeme>", hint=hint)
    if suite.root.threshold_json.strip():
        path = suite.config.parent / Path(suite.root.threshold_json.strip()).expanduser()
        if not path.exists():
            raise BadInput(f"{suite.config}: threshold_json names {path}, which does not exist", hint=hint)
        return path
    found = sorted(suite.config.parent.glob("*threshold.json"))
    if len(found) != 1:
        summary = f"{suite.config} names no threshold_json, and has {len(found)} *threshold.json beside it"
        raise BadInput(summary, details=[str(path) for path in found], hint=hint)
    return found[0]


def select(declared: list[Sweep], wanted: list[str], source: str) -> list[Sweep]:
    """The sweeps with these names, however they are spelt; all of them for no names."""
    by_name = {sweeps.canonical(sweep.name): sweep for sweep in declared}
    for name in wanted:
        if sweeps.canonical(name) not in by_name:
            raise BadInput(
                f"{source} names `{name}`, a sweep that does not exist",
                hint=f"The sweeps are: {'; '.join(sweep.name for sweep in declared)}",
            )
    return [by_name[name] for name in dict.fromkeys(map(sweeps.canonical, wanted))] or declared


def sweep_of(name: str, shape: sweeps.Shape, overrides: Options) -> Sweep:
    options = {"per_device_batch_size": shape.batch_size, "max_target_length": shape.sequence_length}
    stated = {key: value for key, value in options.items() if value is not None}
    return Sweep(name, stated | overrides, shape.precision)


def _newer(path: Path, data: dict[str, Any]) -> Suite:
    config = validated(Newer, data, path)
    params = config.train_params
    declared = []
    for name, overrides in config.sweeps.items():
        shape = sweeps.parse(name, str(path))
        if shape.precision not in (None, "bf16", "fp8"):
            console.warn(f"{path}: `{name}` runs unquantized, as in CVS, which knows BF16 and FP8 only")
            shape = replace(shape, precision="bf16")
        declared.append(sweep_of(name, shape, _with_base_found(path, overrides or {})))
    declared = _checked(path, declared, config)
    variables = _variables(config.container.env, params.xla_flags)
    return Suite(
        model=params.model_id or str(params.maxtext_config.get("model_name", sweeps.DEFAULT)),
        sweeps=declared,
        selected=select(declared, config.runs, f"{path}: runs"),
        options={"steps": DEFAULT_STEPS, "enable_checkpointing": False}
        | _with_base_found(path, params.maxtext_config),
        rules=config,
        variables=variables,
        gpu=config.gpu_name or None,
        gpus_per_node=config.gpus_per_node,
        # Left empty, the ports are detected, and the nodes that are named decide.
        distributed=("NCCL_IB_HCA" in variables or None) if "NCCL_IB_HCA" in config.container.env else False,
        tokenizer=params.hf_model_id,
        config=path,
        root=config,
        ignored=_ignored(data, "train_params"),
    )


def _older(path: Path, data: dict[str, Any]) -> Suite:
    config = validated(Older, data, path)
    training = config.training
    declared = _checked(
        path,
        [Sweep(each.name, _with_base_found(path, each.maxtext_overrides)) for each in training.sweeps],
        training,
    )
    variables = {**config.container.env, **training.env_vars}
    if training.distributed:
        for block, names in ((training.nccl, NCCL_VARIABLES), (training.jax_distributed, JAX_VARIABLES)):
            variables |= {variable: block[key] for key, variable in names.items() if block.get(key)}
    else:
        variables["NCCL_IB_DISABLE"] = "1"
    # CVS keeps these two beside `maxtext_config`. Where it has only the defaults, the user's value counts.
    own = {"steps": training.steps, "enable_checkpointing": training.enable_checkpointing}
    stated = {key: value for key, value in own.items() if key in training.model_fields_set}
    options: Options = own | _with_base_found(path, training.maxtext_config) | stated
    if training.tokenizer.get("tokenizer_path"):
        options["tokenizer_path"] = training.tokenizer["tokenizer_path"]
    return Suite(
        model=str(config.model.get("id") or options.get("model_name", sweeps.DEFAULT)),
        sweeps=declared,
        selected=select(declared, training.enabled_sweep_list, f"{path}: enabled_sweep_list"),
        options=options,
        rules=training,
        variables=_variables(variables, training.xla_flags),
        gpu=config.gpu_arch or None,
        gpus_per_node=training.gpus_per_node,
        distributed=training.distributed,
        tokenizer=training.tokenizer.get("hf_model_id", ""),
        config=path,
        root=config,
        ignored=_ignored(data, "training"),
    )


def _with_base_found(path: Path, options: Options) -> Options:
    """A `base_config` beside the CVS config comes before MaxText's own of that name."""
    beside = path.absolute().parent / os.path.expanduser(str(options.get("base_config", "")))
    return options | {"base_config": str(beside)} if os.path.isfile(beside) else options


def _ignored(data: dict[str, Any], section: str) -> list[str]:
    ignored = [f"container.{key}" for key in data.get("container", {}) if key != "env"]
    ignored += [f"{section}.{key}" for key in CONTAINER_ONLY if key in data[section]]
    if "temp_dir" in data.get("paths", {}):
        ignored.append("paths.temp_dir")
    return ignored


def _checked(path: Path, declared: list[Sweep], rules: Rules) -> list[Sweep]:
    seen: dict[str, Sweep] = {}
    for sweep in declared:
        twin = seen.setdefault(sweeps.canonical(sweep.name), sweep)
        if twin is not sweep:
            raise BadInput(f"{path} has the same sweep twice: `{twin.name}` and `{sweep.name}`")
    declared = declared or [Sweep(sweeps.DEFAULT, {})]
    if rules.checkpoint_resume.enabled and rules.checkpoint_resume.sweep:
        select(declared, [rules.checkpoint_resume.sweep], f"{path}: checkpoint_resume.sweep")
    return declared


def _variables(given: dict[str, str], xla_flags: XlaFlags) -> dict[str, str]:
    variables = {name: value for name, value in given.items() if name not in _LAUNCHER_VARIABLES}
    if xla_flags:
        flags = {f"--{name.lstrip('-')}": value for name, value in xla_flags.items()}
        others = [flag for flag in given.get("XLA_FLAGS", "").split() if flag.partition("=")[0] not in flags]
        variables["XLA_FLAGS"] = " ".join([*others, *(f"{name}={value}" for name, value in flags.items())])
    # Left empty, a device name is detected on each node.
    return {name: value for name, value in variables.items() if value or name not in NCCL_VARIABLES.values()}
