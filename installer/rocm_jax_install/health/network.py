"""RDMA devices, interfaces and proxies, against the variables that choose among them."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import process
from rocm_jax_install.health.machine import Machine, listed
from rocm_jax_install.host import slingshot
from rocm_jax_install.host.preflight import Finding
from rocm_jax_install.logs.explain import explain_lines

# gRPC reads the lower-case ones only.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


@dataclass(frozen=True)
class Port:
    device: str
    number: str
    state: str
    rate: str
    folder: Path

    @property
    def is_up(self) -> bool:
        return self.state == "ACTIVE"

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


def rdma_ports(machine: Machine) -> list[Port]:
    return [
        Port(
            folder.parent.parent.name,
            folder.name,
            machine.read(folder / "state").rpartition(" ")[2] or "unknown",
            machine.read(folder / "rate").partition(" (")[0],
            folder,
        )
        for folder in machine.glob("sys/class/infiniband/*/ports/*")
    ]


def interfaces(machine: Machine) -> dict[str, str]:
    """Each interface, with its state."""
    return {
        path.name: machine.read(path / "operstate")
        for path in machine.glob("sys/class/net/*")
        if path.is_dir()
    }


@dataclass(frozen=True)
class DeviceChoice:
    """RCCL's list syntax: name prefixes, each with an optional :port; ^ excludes and = matches exactly."""

    entries: Sequence[str]
    excludes: bool
    exact: bool

    @classmethod
    def parse(cls, text: str) -> "DeviceChoice":
        entries = [entry for entry in text.lstrip("^=").split(",") if entry]
        return cls(entries, text.startswith("^"), text.removeprefix("^").startswith("="))

    def names(self, entry: str, name: str, port: str = "") -> bool:
        wanted, wanted_port, *_ = [*entry.split(":"), ""]
        return (name == wanted if self.exact else name.startswith(wanted)) and wanted_port in ("", port)

    def takes(self, name: str, port: str = "") -> bool:
        return not self.entries or any(self.names(each, name, port) for each in self.entries) != self.excludes


def check_rdma(machine: Machine) -> Iterator[Finding]:
    ports = rdma_ports(machine)
    choice = DeviceChoice.parse(machine.env.get("NCCL_IB_HCA", ""))
    chosen = [port for port in ports if choice.takes(port.device, port.number)]
    working = [port for port in chosen if port.is_up]
    up = sorted({port.device for port in ports if port.is_up})
    evidence = (*machine.settings("NCCL_IB_HCA"), f"devices that are up: {listed(up, 16)}")
    fix = f"export NCCL_IB_HCA={','.join(up)}" if up else "unset NCCL_IB_HCA, or use a node with RDMA."
    if machine.env.get("NCCL_IB_DISABLE") == "1":
        if up:
            disabled = machine.settings("NCCL_IB_DISABLE")
            yield Finding("warning", "RDMA is up, but turned off", "unset NCCL_IB_DISABLE", evidence=disabled)
        return
    absent = [e for e in choice.entries if not any(choice.names(e, p.device, p.number) for p in ports)]
    if choice.entries and not chosen and (ports or not choice.excludes):
        message = "NCCL_IB_HCA chooses none of this node's RDMA devices, so RCCL would fall back to TCP"
        yield Finding("error", message, fix, evidence=evidence)
    elif absent and not choice.excludes:
        message = f"NCCL_IB_HCA names {listed(absent)}, which this node lacks"
        yield Finding("warning", message, fix, evidence=evidence)
    elif not ports:
        yield Finding(
            "note",
            "This node has no RDMA device, so training on several nodes would use TCP",
            "If it has such a NIC, have its driver loaded.",
            evidence=("/sys/class/infiniband lists no port",),
        )
    if down := [port for port in chosen if not port.is_up]:
        # An unused port of a two-port card is commonly down.
        yield Finding(
            "note" if working and not choice.entries else "warning",
            "Some RDMA links are down" if working else "No chosen RDMA link is up, so RCCL would use TCP",
            "If they should be up, have the cables and the switch checked.",
            evidence=(listed([f"{port} is {port.state}" for port in down]),),
        )
    if len({port.rate for port in working}) > 1:
        fastest = max(working, key=lambda port: float(re.findall(r"\d+(?:\.\d+)?|$", port.rate)[0] or 0))
        yield Finding(
            "warning",
            "The RDMA links differ in speed, and a collective goes at the pace of the slowest",
            f"export NCCL_IB_HCA=={','.join(str(port) for port in working if port.rate == fastest.rate)}",
            evidence=(listed([f"{port} at {port.rate}" for port in working], 16),),
        )
    if working:
        yield from _check_gid(machine, working)
        yield from _check_verbs(machine)


def _check_gid(machine: Machine, ports: Sequence[Port]) -> Iterator[Finding]:
    index = machine.env.get("NCCL_IB_GID_INDEX", "")
    roce = [
        p
        for p in ports
        if machine.read(p.folder / "link_layer") == "Ethernet" and (p.folder / "gids").is_dir()
    ]
    if index.isdecimal() and (
        empty := [p for p in roce if not machine.read(p.folder / "gids" / index).strip("0:")]
    ):
        types = empty[0].folder.glob("gid_attrs/types/*")
        usable = sorted(path.name for path in types if machine.read(path) == "RoCE v2")
        yield Finding(
            "error",
            f"NCCL_IB_GID_INDEX={index} is an empty entry on {listed(list(map(str, empty)))}",
            f"export NCCL_IB_GID_INDEX={usable[-1]}" if usable else "The link needs an IP address.",
            evidence=(f"RoCE v2 entries of {empty[0]}: {listed(usable)}",),
        )


def _check_verbs(machine: Machine) -> Iterator[Finding]:
    if machine.has_devices and not machine.glob("dev/infiniband/uverbs*"):
        yield Finding(
            "warning",
            "The RDMA devices have no device files, so RCCL would use TCP",
            "In a container, pass --device=/dev/infiniband. On a host, ib_uverbs must be loaded.",
            evidence=("/dev/infiniband/uverbs* does not exist",),
            as_root=("sudo modprobe ib_uverbs",),
        )
    if machine.is_live and (lister := shutil.which("ibv_devices", path=machine.env.get("PATH"))):
        for found in explain_lines(process.run([lister], env=machine.env, timeout=10, check=False).tail):
            if found.known:
                yield Finding("warning", found.title, found.fix, evidence=(found.evidence,))


def check_slingshot(machine: Machine, generation: Path | None) -> Iterator[Finding]:
    """`machine` has the user's own variables: `run` and `train` override env.sh's default for the plugin."""
    env, found = machine.env, slingshot.plugins(machine.env, generation, machine.root)
    plugin = slingshot.chosen(found, env)
    if plugin == "none" or env.get("NCCL_NET", "").lower() == "socket":
        yield Finding(
            "warning",
            "This node has Slingshot, and these variables keep RCCL off it",
            "unset NCCL_NET_PLUGIN NCCL_NET",
            evidence=machine.settings("NCCL_NET_PLUGIN", "NCCL_NET"),
        )
    elif not plugin:
        yield Finding(
            "warning",
            "This node has Slingshot, and no libfabric plugin that fits, which jobs on several nodes need",
            slingshot.BUILD_IT,
            evidence=tuple(f"{path} {misfit}" for path, misfit in found.items())
            or ("LD_LIBRARY_PATH leads to no librccl-net.so",),
        )
    else:
        message = "`run` and `train` put jobs of several nodes on Slingshot"
        yield Finding(
            "note", message, "A run's launch.txt lists the variables that they set.", evidence=(plugin,)
        )
    states = interfaces(machine)
    if down := [name for name in slingshot.interfaces(machine.root) if states.get(name) == "down"]:
        yield Finding(
            "warning", "Some Slingshot links are down", "Have them checked.", evidence=(listed(down),)
        )


def check_interface(machine: Machine) -> Iterator[Finding]:
    choice = DeviceChoice.parse(machine.env.get("NCCL_SOCKET_IFNAME", ""))
    states = interfaces(machine)
    if not (choice.entries and states):
        return
    up = [name for name, state in states.items() if state != "down"]
    chosen = list(filter(choice.takes, up))
    evidence = (*machine.settings("NCCL_SOCKET_IFNAME"), f"interfaces that are up: {listed(up, 16)}")
    fix = "Set it to an interface on which the nodes reach each other."
    if not chosen:
        yield Finding("error", "NCCL_SOCKET_IFNAME names no interface that is up", fix, evidence=evidence)
    elif all(re.match(r"lo$|docker|virbr", name) for name in chosen):
        message = "NCCL_SOCKET_IFNAME names only interfaces that other nodes cannot reach"
        yield Finding("warning", message, fix, evidence=evidence)


def check_proxy(machine: Machine, host_name: str) -> Iterator[Finding]:
    env = machine.env
    proxies = [name for name in _PROXY_VARIABLES if env.get(name)]
    exempt = [entry.strip() for entry in (env.get("no_grpc_proxy") or env.get("no_proxy", "")).split(",")]
    peers = dict.fromkeys(filter(None, (env.get("JAX_COORDINATOR_IP"), env.get("MASTER_ADDR"), host_name)))
    proxied = [peer for peer in peers if not any(_exempts(entry, peer) for entry in exempt if entry)]
    if proxies and proxied:
        yield Finding(
            "warning",
            "The ranks of a job would try to reach each other through a proxy, and hang",
            f"In the job, run `unset {' '.join(proxies)}`, or add every node to no_proxy.",
            evidence=(f"{', '.join(proxies)} set; no_proxy does not cover {', '.join(proxied)}",),
        )


def _exempts(entry: str, peer: str) -> bool:
    import ipaddress

    try:
        return ipaddress.ip_address(peer) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return peer.endswith(entry.removeprefix("*"))
