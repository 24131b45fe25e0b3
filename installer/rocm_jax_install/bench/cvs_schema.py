"""The schema of a CVS `jaxmaxtext` config in its two layouts, and the placeholders in it."""

import getpass
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, PositiveInt

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import Block, validate, variable_value, warn_of_unknown_keys
from rocm_jax_install.report.rules import Rules

DEFAULT_STEPS = 30
UNSET = re.compile("<changeme>", re.IGNORECASE)
CONTAINER_ONLY = (
    *("train_script", "train_script_paths", "rdma_lib", "nic_type"),
    *("maxtext_branch", "maxtext_root", "maxtext_install_cmd"),
)
NCCL_VARIABLES = {
    "ib_hca": "NCCL_IB_HCA",
    "ib_hca_list": "NCCL_IB_HCA_LIST",
    "socket_ifname": "NCCL_SOCKET_IFNAME",
    "gloo_socket_ifname": "GLOO_SOCKET_IFNAME",
    "ib_gid_index": "NCCL_IB_GID_INDEX",
}
JAX_VARIABLES = {
    "coordinator_port": "JAX_COORDINATOR_PORT",
    "initialization_timeout_seconds": "JAX_DISTRIBUTED_INITIALIZATION_TIMEOUT_SECONDS",
    "heartbeat_timeout_seconds": "JAX_DISTRIBUTED_HEARTBEAT_TIMEOUT_SECONDS",
}

Options = dict[str, Any]
XlaFlags = dict[str, str | bool]
_Variables = dict[str, Annotated[str, BeforeValidator(variable_value)]]


class _Container(Block):
    env: _Variables = {}


class Root(Rules):
    enforce_thresholds: bool = True
    threshold_json: str = ""
    paths: dict[str, str] = {}
    container: _Container = _Container()


class _TrainParams(Block):
    maxtext_config: Options
    xla_flags: XlaFlags = {}
    hf_model_id: str = ""
    model_id: str = ""


class Newer(Root):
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
    env_vars: _Variables = {}
    xla_flags: XlaFlags = {}
    nccl: dict[str, str] = {}
    jax_distributed: dict[str, str] = {}
    sweeps: list[_OlderSweep] = []
    enabled_sweep_list: list[str] = []


class Older(Root):
    schema_version: Literal[1, "1"] = 1
    framework: Literal["jaxmaxtext"] = "jaxmaxtext"
    gpu_arch: str = ""
    model: dict[str, Any] = {}
    training: _Training


_Config = TypeVar("_Config", bound=Root)
# By block: the keys that it has beyond its model's fields, or that a plain table may have.
_OTHER_KEYS = {
    "train_params": CONTAINER_ONLY,
    "training": CONTAINER_ONLY,
    "container": ("lifetime", "name", "image", "runtime"),
    "paths": ("shared_fs", "models_dir", "log_dir", "hf_token_file", "temp_dir"),
    "training.tokenizer": ("hf_model_id", "tokenizer_path"),
    "training.nccl": (*NCCL_VARIABLES, "ib_tc", "ib_sl"),
    "training.jax_distributed": (*JAX_VARIABLES, "coordinator_ip"),
}


def validated(layout: type[_Config], data: dict[str, Any], path: Path) -> _Config:
    """The config, with a warning for each key that means nothing where it stands."""
    config = validate(layout, data, path)
    _warn_of_strays(config, data, path, "")
    return config


def _warn_of_strays(parsed: object, data: Any, path: Path, place: str) -> None:
    if isinstance(parsed, list):
        for index, item in enumerate(parsed):
            _warn_of_strays(item, data[index], path, f"{place}.{index}")
    elif isinstance(parsed, Block) or place in _OTHER_KEYS:
        fields = [*type(parsed).model_fields] if isinstance(parsed, Block) else []
        if isinstance(parsed, Older):
            # There the check blocks belong under `training`.
            fields = [name for name in fields if name not in Rules.model_fields]
        warn_of_unknown_keys(data, [*fields, *_OTHER_KEYS.get(place, ())], path, place)
        for name in fields:
            if name in data:
                _warn_of_strays(getattr(parsed, name), data[name], path, f"{place}.{name}".lstrip("."))


def resolve_placeholders(data: dict[str, Any]) -> dict[str, Any]:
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


def refuse_unset(path: Path, data: dict[str, Any]) -> None:
    unused = [r"container\.(?!env\.)", r"paths\.(temp_dir|shared_fs)", "threshold_json"]
    unused += [rf"\w+\.{key}\b" for key in CONTAINER_ONLY]
    if isinstance(data.get("training"), dict) and not data["training"].get("distributed"):
        unused.append(r"training\.nccl\.")
    unset = [
        place for place, text in _texts(data) if UNSET.search(text) and not re.match("|".join(unused), place)
    ]
    if unset:
        hint = "Fill in your site's values."
        if any("nccl" in place.lower() or "ifname" in place.lower() for place in unset):
            hint += ' A network device left as "" is detected on each node.'
        raise BadInput(f"{path} still holds <changeme> in {', '.join(unset)}", hint=hint)
