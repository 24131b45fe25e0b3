"""The variables that tell each rank about the others, its GPUs and its network, and where each came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster import fabric
from rocm_jax_install.cluster.facts import Facts
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.env.activation import without_activation
from rocm_jax_install.host import gpu_models, gpus
from rocm_jax_install.host.gpus import Gpu

# The user's variables that matter to a job. SSH, which passes none by itself, is given these.
OF_THE_STACK = (
    *("NCCL_", "RCCL_", "GLOO_", "UCX_", "UCCL_", "MSCCLPP_", "IONIC_", "TORCH_NCCL_", "FI_", "OFI_NCCL_"),
    *("XLA_", "JAX_", "TF_CPP_", "NVTE_", "TE_HIPBLASLT_", "CK_", "HF_", "WANDB_", "M_", "PRIMUS_"),
    *(
        "HIP_",
        "HSA_",
        "ROCR_",
        "GPU_",
        "DEBUG_HIP_",
        "ROCPROFILER_",
        "AMD_",
        "HIPBLASLT_",
        "ROCBLAS_",
        "MIOPEN_",
    ),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_", "MASTER_", "GPUS_PER_NODE", "NNODES", "NODE_RANK"),
    *("DECOUPLE_GCLOUD", "DATA_PATH", "DUMP_HLO", "PYTHONUNBUFFERED"),
    # Primus's hooks read these.
    *("USING_", "ANP_HOME_DIR", "MPI_HOME_DIR", "NET_OPTIONAL_RECV_COMPLETION", "IP_INTERFACE"),
    *("ENABLE_NUMA_BINDING", "SDMA_ALL_GATHER"),
)
_ROCR, _HIP, _CUDA = gpus.VISIBILITY_VARIABLES


@dataclass(frozen=True)
class Setting:
    value: str
    source: str


Settings = dict[str, Setting]


def values(settings: Settings) -> dict[str, str]:
    return {name: setting.value for name, setting in settings.items()}


def default(settings: Settings, name: str, value: object, source: str) -> str:
    """Set a variable unless the user has. Returns the value that holds."""
    return settings.setdefault(name, Setting(str(value), source)).value


def _labelled(table: Mapping[str, str], source: str) -> Settings:
    return {name: Setting(value, source) for name, value in table.items()}


def _of_the_stack(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(env.items()) if name.startswith(OF_THE_STACK)}


def set_by_user(request: Nodes, node: Node, environ: Mapping[str, str], extra: Mapping[str, str]) -> Settings:
    """What the user set, from the weakest place to the strongest."""
    own = without_activation(node.facts.environment)
    launcher = launcher_for(request, environ)
    settings = _labelled(
        _of_the_stack(own), "your shell" if launcher.passes_variables else "the node's shell"
    )
    if not launcher.passes_variables:
        settings |= _labelled(_of_the_stack(environ), "your shell")
    if launcher.chose_gpus(own):
        settings |= _labelled(
            {name: own[name] for name in (_ROCR, _CUDA) if name in own}, str(launcher.scheduler)
        )
    filled = {name: Template(text).safe_substitute(own) for name, text in request.file_variables.items()}
    settings |= _labelled(filled, "the cluster file") | _labelled(extra, "the job's config")
    if request.gpus_per_node:
        settings["GPUS_PER_NODE"] = Setting(str(request.gpus_per_node), "--gpus-per-node")
    return settings | _labelled(request.variables, "--env")


def _whole_number(settings: Settings, name: str, lowest: int = 1) -> int | None:
    if name not in settings:
        return None
    text = settings[name].value
    if not text.isdecimal() or int(text) < lowest:
        raise BadInput(f"{name}, from {settings[name].source}, must be {lowest} or more, not `{text}`")
    return int(text)


def _add_gpus(settings: Settings, node: Node) -> None:
    """HIP's variable indexes into what ROCR's leaves, and MaxText reads CUDA's as indexes into HIP's."""
    wanted = _whole_number(settings, "GPUS_PER_NODE")
    if node.facts.gpus is None:
        default(settings, "GPUS_PER_NODE", "<count>", "the node's GPUs")
        for name in (_HIP, _CUDA, "JAX_LOCAL_DEVICE_IDS"):
            default(settings, name, "<numbers>", "the node's GPUs")
        return
    given = values(settings)
    allocated = gpus.selected(node.facts.gpus, given.get(_ROCR))
    # Slurm writes one list into several of these, and applied twice it would hide GPUs.
    copies = [given.get(_ROCR)] if "SLURM_JOB_ID" in node.facts.environment else []
    picker = gpus.hip_variable({name: value for name, value in given.items() if value not in copies})
    chosen = gpus.selected(allocated, given[picker], by_hip=True) if picker else allocated
    if not chosen:
        return
    if wanted and wanted > len(chosen):
        raise BadInput(
            f"{settings['GPUS_PER_NODE'].source} asks for {wanted} GPUs, and {node} has {len(chosen)}"
        )
    chosen = chosen[:wanted]
    source = (
        f"{picker or _ROCR} from {settings[picker or _ROCR].source}" if picker or _ROCR in given else None
    )
    places = {id(gpu): str(index) for index, gpu in enumerate(allocated)}
    settings[_HIP] = Setting(",".join(places[id(gpu)] for gpu in chosen), source or "the node's GPUs")
    settings[_CUDA] = Setting(",".join(map(str, range(len(chosen)))), f"{_HIP}, numbered from 0 for MaxText")
    if any(gpu.model == "MI300A" for gpu in chosen):
        default(
            settings,
            "XLA_PYTHON_CLIENT_MEM_FRACTION",
            gpu_models.APU_MEMORY_FRACTION,
            "MI300A's memory is the host's too",
        )
    default(settings, "GPUS_PER_NODE", len(chosen), source or "the node's GPUs")
    default(settings, "JAX_LOCAL_DEVICE_IDS", settings[_CUDA].value, "one process has all the node's GPUs")


def _add_cpus(settings: Settings) -> None:
    if wanted := _whole_number(settings, "GPUS_PER_NODE"):
        default(settings, "JAX_NUM_CPU_DEVICES", wanted, "GPUS_PER_NODE")
    default(settings, "GPUS_PER_NODE", _whole_number(settings, "JAX_NUM_CPU_DEVICES") or 1, "CPU devices")


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "localhost")


def _address(facts: Facts, *, alone: bool) -> str:
    """Where the other nodes reach this one. Loopback serves only if all are on one machine."""
    if facts.address and ":" not in facts.address and (alone or not _is_loopback(facts.address)):
        return facts.address
    outer = (address for address in facts.addresses if not _is_loopback(address))
    return "127.0.0.1" if alone else next(outer, facts.hostname)


def _rdma_ports(speeds: Mapping[str, float]) -> str:
    """The fastest live ports: slower ones serve storage or management."""
    chosen = [port for port, speed in speeds.items() if speed and speed == max(speeds.values())]
    # RCCL matches names by their start, so mlx5_1 would bring in mlx5_10.
    starts = tuple(port.partition(":")[0] for port in chosen)
    if any(port.startswith(starts) for port in speeds if port not in chosen):
        return "=" + ",".join(chosen)
    return ",".join(chosen)


def _add_network(settings: Settings, node: Node, nodes: Sequence[Node], one_network: bool) -> None:
    count = _whole_number(settings, "NNODES")
    alone = one_network and count == len(nodes)
    master = default(
        settings, "MASTER_ADDR", _address(nodes[0].facts, alone=alone), f"the address of {nodes[0]}"
    )
    port = settings.get("JAX_COORDINATOR_PORT") or Setting(nodes[0].facts.free_port, f"free on {nodes[0]}")
    default(settings, "MASTER_PORT", port.value, port.source)
    host = default(settings, "JAX_COORDINATOR_IP", master, "MASTER_ADDR")
    number = default(settings, "JAX_COORDINATOR_PORT", settings["MASTER_PORT"].value, "MASTER_PORT")
    default(settings, "JAX_COORDINATOR_ADDRESS", f"{host}:{number}", "the two above")
    address = _address(node.facts, alone=alone)
    if interface := "lo" if _is_loopback(address) else node.facts.addresses.get(address):
        default(settings, "NCCL_SOCKET_IFNAME", interface, f"the node's interface for {address}")
    if ports := _rdma_ports(node.facts.rdma):
        default(settings, "NCCL_IB_HCA", ports, "the node's fastest live RDMA ports")
    # gRPC would send the ranks' traffic to a web proxy.
    env = node.facts.environment | values(settings)
    direct = [
        *(env.get("no_proxy") or env.get("NO_PROXY", "")).split(","),
        "localhost",
        "127.0.0.1",
        master,
        host,
    ]
    listed = "*" if "*" in direct else ",".join(dict.fromkeys(filter(None, direct)))
    settings |= _labelled({"no_proxy": listed, "NO_PROXY": listed}, "yours, and the coordinator")


def for_nodes(
    request: Nodes,
    nodes: Sequence[Node],
    environ: Mapping[str, str],
    platform: str,
    extra: Mapping[str, str] | None = None,
) -> list[Settings]:
    """Each node's variables. The user's win, except that only we can number the ranks that we start."""
    one_network = len({node.facts.network for node in nodes}) == 1
    result = []
    for rank, node in enumerate(nodes):
        settings = set_by_user(request, node, environ, extra or {})
        if not request.is_local:
            settings.pop("NNODES", None)
            settings.pop("NODE_RANK", None)
        default(settings, "NNODES", len(nodes), "the number of nodes")
        default(settings, "NODE_RANK", rank, "the node's place")
        if platform == "cpu":
            _add_cpus(settings)
        else:
            _add_gpus(settings, node)
        if platform != "cpu" and settings["NNODES"].value != "1":
            for name, value in fabric.defaults(node, values(settings)).items():
                default(settings, name, value, "the node's Slingshot network")
        _add_network(settings, node, nodes, one_network)
        result.append(settings)
    return result


def gpus_of(node: Node, settings: Settings) -> list[Gpu]:
    """The GPUs that a job with these variables gets."""
    return gpus.visible(node.facts.gpus or [], values(settings))
