"""Reads a CVS `jaxmaxtext` config, in either layout, into a suite."""

import getpass
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import Block, read_object, validate
from rocm_jax_install.bench import sweeps
from rocm_jax_install.bench.rules import Rules

DEFAULT_STEPS = 30
_UNSET = re.compile("<changeme>", re.IGNORECASE)
_CONTAINER_ONLY = (
    *("train_script", "train_script_paths", "rdma_lib", "nic_type"),
    *("maxtext_branch", "maxtext_root", "maxtext_install_cmd"),
)
# The launcher works these out for each node. CVS overrides them as well.
_LAUNCHER_VARIABLES = ("NNODES", "NODE_RANK", "JAX_COORDINATOR_IP", "JAX_PROCESS_INDEX")
_NCCL_VARIABLES = {
    "ib_hca": "NCCL_IB_HCA",
    "ib_hca_list": "NCCL_IB_HCA_LIST",
    "socket_ifname": "NCCL_SOCKET_IFNAME",
    "gloo_socket_ifname": "GLOO_SOCKET_IFNAME",
    "ib_gid_index": "NCCL_IB_GID_INDEX",
}
_JAX_VARIABLES = {
    "coordinator_port": "JAX_COORDINATOR_PORT",
    "initialization_timeout_seconds": "JAX_DISTRIBUTED_INITIALIZATION_TIMEOUT_SECONDS",
    "heartbeat_timeout_seconds": "JAX_DISTRIBUTED_HEARTBEAT_TIMEOUT_SECONDS",
}

Options = dict[str, Any]
_Texts = dict[str, str | bool]


@dataclass(frozen=True)
class Sweep:
    name: str
    options: Options
    # "fp8" asks for the GPU's own eight-bit format, unless the options name one.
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
    enforce: bool = True
    threshold_json: str = ""
    tokenizer: str = ""
    paths: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)


class _Container(Block):
    env: _Texts = {}


class _Root(Rules):
    enforce_thresholds: bool = True
    threshold_json: str = ""
    paths: dict[str, str] = {}
    container: _Container = _Container()


class _TrainParams(Block):
    maxtext_config: Options
    xla_flags: _Texts = {}
    hf_model_id: str = ""
    model_id: str = ""


class _Newer(_Root):
    gpu_name: str = ""
    gpus_per_node: PositiveInt = 8
    train_params: _TrainParams
    sweeps: dict[str, Options | None] = {}
    runs: list[str] = []


class _OlderSweep(Block):
    name: str
    maxtext_overrides: Options = {}


class _Training(Rules):
    distributed: bool = False
    gpus_per_node: PositiveInt = 8
    steps: PositiveInt = DEFAULT_STEPS
    enable_checkpointing: bool = False
    maxtext_config: Options
    tokenizer: dict[str, str] = {}
    env_vars: _Texts = {}
    xla_flags: _Texts = {}
    nccl: dict[str, str] = {}
    jax_distributed: dict[str, str] = {}
    sweeps: list[_OlderSweep] = []
    enabled_sweep_list: list[str] = []


class _Older(_Root):
    schema_version: Literal[1, "1"] = 1
    framework: Literal["jaxmaxtext"] = "jaxmaxtext"
    gpu_arch: str = ""
    model: dict[str, Any] = {}
    training: _Training


def load(path: Path, *, to_run: bool = True) -> Suite:
    """The suite of a config. Only one that is `to_run` needs its cluster's details filled in."""
    data = _resolve_placeholders(read_object(path))
    if "train_params" not in data and "training" not in data:
        raise BadInput(
            f"{path} is not a CVS jaxmaxtext config: it has neither `train_params` nor `training`",
            hint="A thresholds file goes after --thresholds, and a cluster file after --hosts.",
        )
    if to_run:
        _refuse_unset(path, data)
    return _newer(path, data) if "train_params" in data else _older(path, data)


def thresholds_path(suite: Suite) -> Path:
    """The file that the config names, or else its one neighbour that is called *threshold.json."""
    assert suite.config
    hint = "Set threshold_json, or pass --thresholds FILE. --record FILE makes one from a good run."
    if _UNSET.search(suite.threshold_json):
        raise BadInput(f"{suite.config}: threshold_json still holds <changeme>", hint=hint)
    if suite.threshold_json.strip():
        path = suite.config.parent / Path(suite.threshold_json.strip()).expanduser()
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
    config = validate(_Newer, data, path)
    params = config.train_params
    declared = []
    for name, overrides in config.sweeps.items():
        shape = sweeps.parse(name, source=str(path))
        if shape.precision not in (None, "bf16", "fp8"):
            console.warn(f"{path}: `{name}` runs unquantized, as in CVS, which knows BF16 and FP8 only")
        eight_bits = "fp8" if config.gpu_name.strip().lower().startswith("mi35") else "nanoo_fp8"
        quantization = (
            {"quantization": eight_bits if shape.precision == "fp8" else ""} if shape.precision else {}
        )
        declared.append(sweep_of(name, shape, quantization | (overrides or {})))
    declared = _checked(path, declared, config)
    variables = _variables(config.container.env, params.xla_flags)
    return Suite(
        model=params.model_id or str(params.maxtext_config.get("model_name", sweeps.DEFAULT)),
        sweeps=declared,
        selected=select(declared, config.runs, f"{path}: runs"),
        options={"steps": DEFAULT_STEPS, "enable_checkpointing": False, **params.maxtext_config},
        rules=config,
        variables=variables,
        gpu=config.gpu_name or None,
        gpus_per_node=config.gpus_per_node,
        # Left empty, the ports are detected, and the nodes that are named decide.
        distributed=("NCCL_IB_HCA" in variables or None) if "NCCL_IB_HCA" in config.container.env else False,
        tokenizer=params.hf_model_id,
        **_shared(path, config, data, "train_params"),
    )


def _older(path: Path, data: dict[str, Any]) -> Suite:
    config = validate(_Older, data, path)
    training = config.training
    declared = _checked(
        path, [Sweep(each.name, each.maxtext_overrides) for each in training.sweeps], training
    )
    variables: _Texts = {**config.container.env, **training.env_vars}
    if training.distributed:
        for block, names in ((training.nccl, _NCCL_VARIABLES), (training.jax_distributed, _JAX_VARIABLES)):
            variables |= {variable: block[key] for key, variable in names.items() if block.get(key)}
    else:
        variables["NCCL_IB_DISABLE"] = "1"
    options = {**training.maxtext_config, "steps": training.steps}
    options["enable_checkpointing"] = training.enable_checkpointing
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
        **_shared(path, config, data, "training"),
    )


def _shared(path: Path, config: _Root, data: dict[str, Any], section: str) -> dict[str, Any]:
    ignored = [f"container.{key}" for key in data.get("container", {}) if key != "env"]
    ignored += [f"{section}.{key}" for key in _CONTAINER_ONLY if key in data[section]]
    ignored += ["paths.temp_dir"] * ("temp_dir" in config.paths)
    return {
        "config": path,
        "enforce": config.enforce_thresholds,
        "threshold_json": config.threshold_json,
        "paths": config.paths,
        "ignored": ignored,
    }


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


def _variables(given: _Texts, xla_flags: _Texts) -> dict[str, str]:
    variables = {name: str(value) for name, value in given.items() if name not in _LAUNCHER_VARIABLES}
    if xla_flags:
        variables["XLA_FLAGS"] = " ".join(
            f"--{name.lstrip('-')}={value}" for name, value in xla_flags.items()
        )
    # Left empty, a device name is detected on each node.
    return {name: value for name, value in variables.items() if value or name not in _NCCL_VARIABLES.values()}


def _resolve_placeholders(data: dict[str, Any]) -> dict[str, Any]:
    """{user-id} first, then the names within `paths`, then {paths.NAME}. Unknown ones stay."""

    def fill(value: Any, known: dict[str, Any]) -> Any:
        if isinstance(value, dict):
            return {key: fill(item, known) for key, item in value.items()}
        if isinstance(value, list):
            return [fill(item, known) for item in value]
        if isinstance(value, str):
            return re.sub(r"\{([\w.-]+)\}", lambda found: str(known.get(found[1], found[0])), value)
        return value

    filled: dict[str, Any] = fill(data, {"user-id": getpass.getuser()})
    paths = filled.get("paths")
    if isinstance(paths, dict):
        for _ in range(3):
            paths = fill(paths, paths)
        filled = fill({**filled, "paths": paths}, {f"paths.{name}": value for name, value in paths.items()})
    return filled


def _texts(value: Any, place: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{place}.{key}" if place else str(key))
    elif isinstance(value, str):
        yield place, value


def _refuse_unset(path: Path, data: dict[str, Any]) -> None:
    unused = [r"container\.(?!env\.)", r"paths\.(temp_dir|shared_fs)", "threshold_json"]
    unused += [rf"\w+\.{key}\b" for key in _CONTAINER_ONLY]
    if isinstance(data.get("training"), dict) and not data["training"].get("distributed"):
        unused.append(r"training\.nccl\.")
    unset = [
        place for place, text in _texts(data) if _UNSET.search(text) and not re.match("|".join(unused), place)
    ]
    if unset:
        devices = any("nccl" in place.lower() or "ifname" in place.lower() for place in unset)
        raise BadInput(
            f"{path} still holds <changeme> in {', '.join(unset)}",
            hint="Fill in your site's values."
            + ' A network device left as "" is detected on each node.' * devices,
        )
